"""Explanations, and alerts and gates on code that was only built."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from kernwatch.alerts.listing import set_triage
from kernwatch.alerts.wording import explain, explain_group
from kernwatch.analysis.differences import fault_of
from kernwatch.model.run import Measurement
from kernwatch.ops import kernel_of
from kernwatch.report.alert_records import alert_records
from kernwatch.settings import load_settings
from kernwatch.store.ingest import ingest
from kernwatch.workflows.alerts import alert_detail
from kernwatch.workflows.bisect.search import bisect_statistic
from kernwatch.workflows.bisect.state import Bisection, BisectStep
from kernwatch.workflows.context import Context
from made_up import sha
from nights import LARGE, alerts, compare, kernels, large_by, night

GOOD = {
    **{"vgprs": 120, "spills": 0, "scratch_bytes": 0, "lds_bytes": 16384, "occupancy": 4},
    **{"matrix_instructions": 64, "tile": "128x128", "pipeline": "TileAndFuse"},
    **{"workgroups": 4096, "threads": 256},
}
SPILLS = {"spills": 48, "scratch_bytes": 192, "occupancy": 2}
SCALAR = {"matrix_instructions": 0}
# By the byte, three such workgroups fit 64 KiB of LDS. In blocks of 512 bytes, two do.
UNROUNDED = {"dispatches": 1, "lds_bytes": 21760, "occupancy": 3, "occupancy_limit": "lds"}
ROUNDED = UNROUNDED | {"occupancy": 2, "lds_granularity": 512}
SEVERAL = {"dispatches": 2}
FEW = kernels(18)
FEW_LARGE = LARGE & {kernel.problem for kernel in FEW}


def coded(changes, which=lambda kernel: kernel.large, **values):
    def fields(kernel):
        stats = GOOD | (changes if which(kernel) else {})
        return {"code_hash": f"{kernel}{stats}", "codegen": stats, **values}

    return fields


def built(day, changes=None, **options):
    fields = coded(changes or {}, status="built", clock=None, **options)
    return night(day, None, fields, of=FEW, kind="built", device="gfx942", target="gfx942")


@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        ({}, SCALAR, "matrix_instructions"),
        ({}, {"matrix_instructions": 8}, None),
        ({}, SPILLS, "spills"),
        ({}, SPILLS | {"tile": "256x256"}, "spills"),
        ({}, {"spills": 3}, None),
        ({}, {"spills": 3, "scratch_bytes": 12}, "spills"),
        (SPILLS, SPILLS | {"spills": 60}, None),
        (SPILLS, SPILLS | {"spills": 96}, "spills"),
        (SCALAR, SPILLS, None),
        ({}, {"occupancy": 2}, "occupancy"),
        ({}, {"occupancy": 2, "tile": "64x64"}, "occupancy"),
        ({}, {"occupancy": 3}, None),
        ({"occupancy": 8}, {}, None),
        ({}, {"occupancy": 2, "tile": "256x128"}, None),
        ({}, {"occupancy": 2, "pipeline": "VectorDistribute"}, None),
        ({}, {"occupancy": 2, "workgroups": 16}, None),
        (SPILLS, {"occupancy": 1}, None),
        ({"spills": None, "occupancy": None}, SPILLS, None),
        (UNROUNDED, ROUNDED, None),
        (UNROUNDED, ROUNDED | {"lds_bytes": 32768}, None),
        (UNROUNDED, ROUNDED | {"lds_bytes": 40000, "occupancy": 1}, "occupancy"),
        (UNROUNDED | {"lds_bytes": 21504}, ROUNDED, "occupancy"),
        (ROUNDED | {"lds_bytes": 21504, "occupancy": 3}, UNROUNDED, "occupancy"),
        (UNROUNDED | SEVERAL, ROUNDED | SEVERAL, None),
        (UNROUNDED | SEVERAL, ROUNDED | SEVERAL | {"occupancy": 1}, "occupancy"),
        (UNROUNDED | {"threads": 0, "occupancy": "some"}, ROUNDED, None),
        ({}, {"spills": "many", "matrix_instructions": None}, None),
    ],
)
def test_the_rule(before, after, fault):
    assert fault_of(GOOD | before, GOOD | after) == fault


def test_sentences():
    assert explain(GOOD, GOOD | SPILLS) == "spills 0 → 48; occupancy 4 → 2 waves"
    assert explain(GOOD, GOOD | SCALAR) == "no longer uses matrix instructions"
    assert "occupancy" not in explain(GOOD | UNROUNDED, GOOD | ROUNDED)
    assert "same statistics" in explain(GOOD, GOOD | {"vgprs": 122, "matrix_instructions": 32})
    assert explain({}, {}) == "the code changed" and explain_group([({}, {})]) is None
    heads = [{"spills": 8}, {"spills": 20}, {"spills": 90}, {"tile": "64x64"}]
    assert explain_group([(GOOD, GOOD | head) for head in heads]) == (
        "spills 0 → 20 (typical, 3 of 4)"
    )


def test_a_group_with_no_common_tile_names_none():
    sides = [(GOOD, GOOD | {"tile": tile}) for tile in ("64x64", "32x32", "16x16")]
    assert explain_group(sides) == "another tile"


def test_a_slowdown_says_what_changed_in_its_code(store, cli):
    ingest(store, [night(day, None, coded({}), of=FEW) for day in (1, 2, 3)])
    ingest(store, [night(4, large_by(1.5), coded(SPILLS), of=FEW)])
    sentence = "spills 0 → 48; occupancy 4 → 2 waves"
    (alert,) = alerts(store)
    assert (alert.kind, alert.explanation) == ("regression", sentence)
    assert set(alert_detail(alert.id, Context(load_settings())).follow_ups.values()) == {
        f"kernwatch confirm {alert.id}",
        f"kernwatch bisect --alert {alert.id}",
        f"kernwatch diff {alert.id} --bundle {alert.id}.zip",
    }
    assert sentence in cli("alerts").out
    for form in ("table", "markdown"):
        printed = cli("compare", "latest~1", "latest", "--format", form).out
        assert printed.count(sentence) == 1 + len(FEW_LARGE)
    found = cli("compare", "latest~1", "latest", "--format", "json").json()
    assert found["findings"][0]["explanation"] == sentence
    assert {row["problem"] for row in found["rows"] if row["explanation"]} == FEW_LARGE


def test_worse_code_is_one_alert_with_no_times_that_recovers(store):
    ingest(store, [built(1), built(2, SPILLS)])
    (alert,) = alerts(store)
    assert (alert.kind, alert.cause, alert.confirmed, alert.ratio) == (
        "codegen",
        "code",
        True,
        None,
    )
    assert alert.title.endswith("3 of 3 kernels gained spills") and alert.commit == sha("c2")
    (record,) = alert_records(store, [alert], settings=load_settings())
    assert record["reproduce"].startswith("kernwatch build") and "gfx942" in record["reproduce"]
    assert {(k["verdict"], k["worse_code"], k["head_us"]) for k in record["kernels"]} == {
        ("worse", "spills", None)
    }
    assert (
        alert_detail(alert.id, Context(load_settings()))
        .follow_ups["To find its commit"]
        .endswith("--codegen spills")
    )

    ingest(store, [built(3, SPILLS | {"spills": 40})])
    assert [(a.id, a.state) for a in alerts(store)] == [(alert.id, "open")]
    ingest(store, [built(4, {"vgprs": 100})])
    assert [(a.id, a.state) for a in alerts(store, include_closed=True)] == [
        (alert.id, "recovered")
    ]
    ingest(store, [built(5, SPILLS)])
    (again,) = alerts(store)
    assert again.id != alert.id and again.commit == sha("c5")


def test_each_fault_has_its_alert_and_a_backfill_narrows_it(store):
    ingest(store, [built(1), built(4, SCALAR)])
    (alert,) = alerts(store)
    assert alert.explanation == "no longer uses matrix instructions"
    set_triage(store, alert.id, "acknowledged", settings=load_settings())
    ingest(store, [built(2), built(3, SCALAR), built(5, SCALAR | SPILLS)])
    found = {a.title.partition("kernels ")[2]: a for a in alerts(store)}
    lost = found["lost matrix instructions"]
    assert (lost.id, lost.state) == (alert.id, "acknowledged")
    assert (lost.base_commit, lost.commit) == (sha("c2"), sha("c3"))
    assert found["gained spills"].commit == sha("c5") and len(found) == 2


def test_the_gate_fails_on_worse_code_alone(store, cli, configure):
    ingest(store, [built(1), built(2, {"occupancy": 2, "tile": "256x128"}), built(3, SCALAR)])
    gate = "compare", "--fail-on-regression"
    assert "new code" in cli(*gate, sha("c1"), sha("c2")).out
    table = cli(*gate, sha("c2"), sha("c3"), status=1).out
    markdown = cli(*gate, sha("c2"), sha("c3"), "--format", "markdown", status=1).out
    for text in (table, markdown):
        assert "Regression: 3 kernels with worse code" in text
        assert not any(word in text for word in ("slower", "µs", "Base", "geomean"))
    assert not compare(store, "c3", "c2").has_regression
    configure('[alerts]\nmute = ["*-f16-*"]')
    assert not compare(store, "c2", "c3").has_regression and not alerts(store)


@pytest.mark.parametrize("same_code", [True, False])
def test_rounding_lds_up_is_no_loss_of_occupancy(store, cli, same_code):
    old, new = built(1, UNROUNDED), built(2, ROUNDED)
    if same_code:
        pairs = zip(new.measurements, old.measurements, strict=True)
        new.measurements = [replace(ours, code_hash=its.code_hash) for ours, its in pairs]
    ingest(store, [old, new])
    assert not alerts(store)
    cli("compare", "--fail-on-regression", sha("c1"), sha("c2"))
    ingest(store, [built(3, ROUNDED | {"lds_bytes": 40000, "occupancy": 1})])
    (alert,) = alerts(store)
    assert alert.title.endswith("lost occupancy") and alert.commit == sha("c3")
    ingest(store, [built(4, ROUNDED | {"lds_bytes": 32768})])
    assert not alerts(store)


def test_a_resumed_bisection_does_not_blame_the_rounding_of_lds(monkeypatch):
    def entry(stats):
        values = {"status": "built", "code_hash": "same", "codegen": GOOD | stats}
        return Measurement(problem=FEW[0].problem, backend="iree", **values)

    line = SimpleNamespace(names=["old", "new"], identity=(), noun="release", label=str)
    session = Bisection(line, kernel_of(entry({})), "gfx942", None, 60, print)
    monkeypatch.setattr(session, "binary", lambda _: SimpleNamespace(entry=entry(ROUNDED)))
    session.steps[0] = BisectStep(entry(UNROUNDED))
    with session:
        assert bisect_statistic(session, "occupancy").outcome == "not_reproduced"
        session.finish()
