"""Which alerts the Overview shows first."""

from kernwatch.alerts.listing import _rank
from kernwatch.model.alert import Alert
from kernwatch.web.overview import worst_first


def order(*alerts):
    return [alert.id for alert in worst_first(list(alerts))]


def slowdown(name, ratio, **more):
    return Alert(id=name, kind="regression", ratio=ratio, **more)


def test_no_lesser_alert_comes_before_a_slowdown():
    slowdowns = [slowdown(f"slow{n}", 1.5) for n in range(5)]
    lesser = [slowdown("size", 3, metric="binary_bytes")]
    lesser += [Alert(id=kind, kind=kind) for kind in ("codegen", "machine", "improvement")]
    assert order(*slowdowns, *lesser) == [alert.id for alert in (*slowdowns, *lesser)]


def test_many_of_one_sort_hide_no_other():
    failures = [Alert(id=f"fails{n}", kind="failure") for n in range(9)]
    costly = [slowdown(f"costly{n}", 1.1) for n in range(9)]
    overdue = [Alert(id=f"overdue{n}", kind="stale") for n in range(9)]
    ids = order(*failures, *costly, slowdown("largest", 2.41), slowdown("sum", None), *overdue)
    assert ids[:6] == ["fails0", "costly0", "largest", "overdue0", "fails1", "costly1"]
    assert len(ids) == len(set(ids)) == 29


def test_a_broken_build_ranks_with_the_failures_although_its_kind_is_codegen():
    failures = [Alert(id=f"fails{n}", kind="failure") for n in range(9)]
    size, worse = slowdown("size", 3, metric="binary_bytes"), Alert(id="worse", kind="codegen")
    broken = Alert(id="broken", kind="codegen", verdict="broken")
    listed = sorted([worse, size, broken, *failures], key=_rank)
    assert listed[-3:] == [broken, size, worse]
    assert order(*listed)[:3] == ["fails0", "broken", "fails1"]
