"""The metrics besides the time: compared, gated and alerted on."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest

import kernwatch
from kernwatch.alerts import current, timeline
from kernwatch.alerts.listing import alert_kernels, get_alert, set_triage
from kernwatch.alerts.pending import new_suspects, unsent_alerts
from kernwatch.alerts.update import update_alerts
from kernwatch.errors import InputError
from kernwatch.history.runs import Scope
from kernwatch.model.metric import BUILT_IN_METRICS, Metric
from kernwatch.report.alert_records import alert_records
from kernwatch.report.markdown import comparison_markdown
from kernwatch.report.records import comparison_record
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.collect import may_fail_the_gate
from made_up import sha
from nights import alerts, compare, kernels, mark_sent, night

SOME = kernels(6)
FIRST = SOME[0]
USUAL = {"compile_s": 0.5, "binary_bytes": 12_000, "idle_us": 20}
NOISE = {"compile_s": 0.05, "binary_bytes": 0, "idle_us": 0.15}
SCORE = Metric("score", "points", lower_is_better=False, exact=True)


def one(day, change=None, *, of=SOME, fields=None, noise=NOISE, factor=None, built=False, **header):
    """`change` gives some of a kernel's metrics from their usual values, or None to drop them."""
    luck = np.random.default_rng(day)

    def values(kernel):
        own = {name: USUAL[name] * np.exp(luck.normal(0, noise[name])) for name in USUAL}
        own |= change(kernel, own) if change else {}
        if built:
            del own["idle_us"]
        own = {name: float(value) for name, value in own.items() if value is not None}
        result = {"code_hash": kernel.problem, "toolchain": {"cc": "1"}, "metrics": own}
        result |= {"status": "built", "clock": None} if built else {}
        return result | (fields(kernel) if fields else {})

    header |= {"metrics": [*BUILT_IN_METRICS, SCORE], "kind": "built" if built else "measured"}
    return night(day, factor, values, of=of, noise=0.002, **header)


def times(name, ratio, which=lambda kernel: True):
    return lambda kernel, own: {name: own[name] * ratio} if which(kernel) else {}


def first_at(name, value):
    return lambda kernel, own: {name: value} if kernel == FIRST else {}


def new_compiler(kernel):
    return {"toolchain": {"cc": "2"}, "code_hash": f"{kernel.problem}2"}


def quiet(count, **options):
    return [one(day, **options) for day in range(1, count + 1)]


def compared(store, base, head, metric="time_us"):
    return compare(store, f"c{base}", f"c{head}", metric)


def last_two(store, runs, metric="time_us"):
    ingest(store, runs)
    return compared(store, len(runs) - 1, len(runs), metric)


# The gate.


@pytest.mark.parametrize("base_idle", [0, 2])
def test_a_stall_fails_the_gate_with_the_same_code_and_time(store, base_idle, cli):
    runs = [one(1, first_at("idle_us", base_idle)), one(2, first_at("idle_us", 901))]
    report = last_two(store, runs)
    assert report.verdict.startswith("Regression: 1 kernel with worse idle time;")
    assert may_fail_the_gate(report.rows) == {(FIRST.problem, "iree", "default")}
    assert "→ 901 µs** (fails the gate)" in comparison_markdown(report)

    sides = "compare", sha("c1"), sha("c2"), "--fail-on-regression"
    assert "worse idle time  idle time" in cli(*sides, status=1).out
    row = cli(*sides, "--format", "json", status=1).json()["rows"][0]
    assert (row["verdict"], row["gate"]) == ("same", "regression")
    assert [(own["metric"], own["head_value"]) for own in row["metric_changes"]] == [
        ("idle_us", 901)
    ]
    row = cli(*sides, "--metric", "idle_us", "--format", "json", status=1).json()["rows"][0]
    assert (row["base_value"], row["head_value"]) == (base_idle, 901)
    assert row["ratio"] == (450.5 if base_idle else None)


def test_results_from_before_idle_time_was_recorded_have_it_in_their_span(store):
    def spans(day, gap):
        data = night(day, of=SOME)
        data.measurements[:] = [replace(r, span_us=r.time_us + gap) for r in data.measurements]
        return data

    report = last_two(store, [spans(1, 2), spans(2, 900)], "idle_us")
    assert report.gate == "regression" and set(report.rows["head_value"]) == {900}


def test_idle_time_is_judged_against_the_kernels_own_noise_and_its_call(store):
    jumpy, steady, edited, long = SOME[0], SOME[1], SOME[2], SOME[3]

    def history(day):
        return lambda kernel, own: {"idle_us": 20 + 120 * (day % 2) * (kernel == jumpy)}

    head = {jumpy: 190, steady: 190, edited: 100, long: 400, SOME[4]: 67}
    slow = {"factor": lambda kernel: 2000 if kernel == long else 1}
    runs = [one(day, history(day), **slow) for day in range(1, 11)]
    runs.append(
        one(
            11,
            lambda kernel, own: {"idle_us": head.get(kernel, 20)},
            fields=lambda kernel: {"code_hash": "new"} if kernel == edited else {},
            **slow,
        )
    )
    rows = last_two(store, runs).rows
    assert set(rows.loc[rows["regression"], "problem"]) == {steady.problem, edited.problem}


def test_a_slower_host_is_no_regression_but_hides_no_stall(store):
    def slower(stall):
        return lambda kernel, own: {"idle_us": own["idle_us"] + 100 + stall * (kernel == FIRST)}

    runtime = {"fields": lambda kernel: {"toolchain": {"cc": "2"}}}
    ingest(store, [one(1), one(2, slower(0)), one(3, slower(900)), one(4, slower(0), **runtime)])
    machine = compared(store, 1, 2)
    assert machine.gate == "passed"
    assert [(own.cause, fails) for own, fails in machine.metric_findings] == [("machine", False)]
    assert compared(store, 1, 3).rows["regression"].sum() == 1
    assert compared(store, 1, 4).rows["regression"].all()


def test_a_stall_that_every_kernel_shares_is_not_put_down_to_the_host(store):
    report = last_two(store, [*quiet(3), one(4, lambda kernel, own: {"idle_us": 901})])
    assert report.rows["regression"].all()
    assert [(a.metric, a.kind, a.kernel_count) for a in alerts(store)] == [
        ("idle_us", "regression", len(SOME))
    ]


def test_fusing_and_trading_time_for_idle_pass(store):
    def run(day, idle, factor):
        return one(day, first_at("idle_us", idle), factor=lambda k: factor if k == FIRST else 1)

    gained = FIRST.usual_us * 100
    ingest(store, [run(1, 300, 200), run(2, 0, 200), run(3, gained, 100), run(4, 3 * gained, 100)])
    fused = compared(store, 1, 2, "idle_us")
    assert fused.gate == "passed" and fused.rows.loc[0, ["verdict", "ratio"]].tolist() == [
        "faster",
        0,
    ]
    assert "−300 µs" in comparison_markdown(fused)
    assert compared(store, 2, 3).gate == "passed"
    assert compared(store, 2, 4).gate == "regression"
    assert [
        a.base_commit for a in alerts(store) if a.metric == "idle_us" and a.kind == "regression"
    ] == [sha("c3")]


@pytest.mark.parametrize("built", [False, True])
def test_size_and_compile_time_are_reported_and_fail_only_on_request(store, built, configure):
    def worse(kernel, own):
        return {"binary_bytes": 15_000, "compile_s": 3 * own["compile_s"]}

    report = last_two(store, [one(1, built=built), one(2, worse, fields=new_compiler, built=built)])
    text = comparison_markdown(report)
    assert report.gate == "passed" and text.count("(does not fail the gate)") == 2
    assert "12 of 12 kernels, binary size 11.7 KiB → 14.6 KiB (+25.0%)" in text
    for name in ("binary_bytes", "compile_s"):
        alone = compared(store, 1, 2, name)
        assert alone.rows["regression"].all() and f"metric={name}&" in alone.url
        assert compared(store, 2, 1, name).gate == "passed"
    configure('[alerts]\ngate_metrics = ["binary_bytes"]')
    assert "12 kernels with worse binary size" in compared(store, 1, 2).verdict
    configure('[alerts]\nmute = ["gemm-*"]\ngate_metrics = ["binary_bytes"]')
    assert compared(store, 1, 2).gate == "passed"
    configure('[alerts]\ngate_metrics = ["binary_size"]')
    with pytest.raises(InputError, match="binary_bytes"):
        compared(store, 1, 2)


def test_a_metric_prints_in_every_format_and_in_python(store, cli):
    ingest(store, [one(1), one(2, first_at("binary_bytes", 24_000))])
    sides = "compare", sha("c1"), sha("c2"), "--metric"
    assert "11.7 KiB  23.4 KiB   2.00×  360 bytes  higher" in cli(*sides, "binary_bytes").out
    assert (
        "| 2.00× | 360 bytes | ▲ higher |"
        in cli(*sides, "binary_bytes", "--format", "markdown").out
    )
    row = next(csv.DictReader(io.StringIO(cli(*sides, "binary_bytes", "--format", "csv").out)))
    assert (float(row["head_value"]), float(row["ratio"])) == (24_000, 2)
    frame = kernwatch.compare(sha("c1"), sha("c2"), metric="binary_bytes")
    assert frame["ratio"].tolist() == [2] + [1] * 11 and frame.attrs["metric"] == "binary_bytes"
    assert "compile_s" in cli(*sides, "compile", status=2).err


def test_a_metric_that_a_side_lacks_does_not_pass(store, configure):
    broken = {"status": "build_failed", "metrics": {}}
    runs = [
        one(1, lambda *_: {"binary_bytes": None}),
        one(2),
        one(3, first_at("binary_bytes", None)),
    ]
    ingest(store, [*runs, one(4, fields=lambda kernel: broken if kernel == FIRST else {})])
    gates = [compared(store, *sides, "binary_bytes").gate for sides in ((1, 2), (2, 3), (2, 4))]
    assert gates == ["no_baseline", "unchecked", "regression"]
    nowhere = compared(store, 1, 2, "score")
    assert nowhere.gate == "unchecked" and comparison_record(nowhere)["rows"] == []
    assert compared(store, 2, 3).gate == "passed"
    configure('[alerts]\ngate_metrics = ["binary_bytes"]')
    assert compared(store, 2, 3).gate == "unchecked"


def test_a_moment_on_a_busy_host_is_no_stall_unless_it_comes_again(store):
    """On an H200, one of six unchanged nights took a convolution's gaps from 18 to 104 µs."""
    assert last_two(store, [*quiet(5), one(6, first_at("idle_us", 104))]).gate == "passed"
    assert alerts(store) == []
    ingest(store, [one(7, first_at("idle_us", 104))])
    assert [(alert.metric, alert.confirmed) for alert in alerts(store)] == [("idle_us", True)]


def test_another_hosts_slower_builds_are_no_regression(store):
    slower, far = times("compile_s", 1.8), times("compile_s", 4)
    runs = [
        one(1, host="a"),
        one(2, slower, host="b"),
        one(3, slower, fields=new_compiler, host="b"),
    ]
    runs += [
        one(4, slower, fields=new_compiler, host="a"),
        one(5, far, fields=new_compiler, host="b"),
    ]
    ingest(store, runs)
    gates = [compared(store, 1, head, "compile_s").gate for head in (2, 3, 4, 5)]
    assert gates == ["passed", "unchecked", "regression", "regression"]


def test_cached_compile_times_are_no_evidence_of_low_noise_or_of_a_change(store):
    def run(day, seconds, cached, compiler="1"):
        values = {"cached": cached, "toolchain": {"cc": compiler}}
        return one(day, lambda *_: {"compile_s": seconds}, of=SOME[:1], fields=lambda k: values)

    ingest(store, [*(run(day, 1, day > 1) for day in range(1, 13)), run(13, 1.6, False)])
    assert compared(store, 12, 13, "compile_s").gate == "passed" and not alerts(store)
    # The same build, from the cache of a slower host.
    ingest(store, [run(14, 9, True), run(15, 1, True)])
    assert compared(store, 13, 14, "compile_s").gate == "passed"
    assert not compared(store, 13, 14).metric_findings and not alerts(store, include_closed=True)
    # A pull request built it first, so this history has it only from the cache.
    ingest(store, [run(day, 5, True, "2") for day in (16, 17, 18)])
    assert compared(store, 15, 16, "compile_s").gate == "regression"
    assert [(a.metric, a.confirmed) for a in alerts(store)] == [("compile_s", False)]


def test_a_backends_own_metric_is_judged_in_its_own_direction(store):
    ingest(store, [one(day, first_at("score", value)) for day, value in enumerate([8, 8, 0], 1)])
    assert compared(store, 2, 3, "score").gate == "regression"
    assert compared(store, 3, 2, "score").rows["verdict"].tolist() == ["faster"]
    (alert,) = alerts(store)
    assert (alert.kind, alert.metric) == ("regression", "score")
    assert alert.title.endswith("score 8 points → 0 points")


# Alerts.


@pytest.mark.parametrize("seed", range(2))
def test_unchanged_nights_raise_no_alert_and_fail_no_gate(store, seed):
    """Compile times are as noisy as on a busy machine, and idle times jump by up to 47 µs."""
    luck, noise = np.random.default_rng(seed), NOISE | {"compile_s": 0.14}

    def tonight():
        host = np.exp(luck.normal(0, 0.1))
        return lambda kernel, own: {
            "compile_s": host * own["compile_s"],
            "idle_us": kernel.size % 5 + luck.uniform(0, 47) * (luck.random() < 0.2),
        }

    for day in range(1, 13):
        ingest(store, [one(day, tonight(), of=kernels(), noise=noise)])
        assert not [a for a in alerts(store, include_closed=True) if a.metric != "time_us"]
    last = compared(store, 11, 12)
    assert not last.metric_findings and last.gate == "passed"


def test_a_stall_opens_is_confirmed_is_sent_once_and_recovers(store):
    settings, stall = load_settings(), first_at("idle_us", 901)
    ingest(store, [*quiet(4, change=first_at("idle_us", 0)), one(5, stall)])
    update_alerts(store, settings=settings)
    (alert,) = alerts(store)
    assert (alert.metric, alert.kind, alert.confirmed) == ("idle_us", "regression", False)
    assert alert.title.endswith("1 kernel, idle time 0 µs → 901 µs") and alert.commit == sha("c5")
    (record,) = json.loads(
        json.dumps(alert_records(store, [alert], settings=settings), allow_nan=False)
    )
    (row,) = record["kernels"]
    assert (record["metric"], row["base_value"], row["head_value"], row["base_us"]) == (
        "idle_us",
        0,
        901,
        None,
    )

    mark_sent(store, "chat", alert)
    ingest(store, [one(6, first_at("idle_us", 1100))])
    assert [(a.id, a.confirmed) for a in alerts(store)] == [(alert.id, True)]
    assert {a.kind for a in unsent_alerts(store, Scope(), "chat", settings=settings)} <= {"stale"}
    ingest(store, [one(7, first_at("idle_us", 1))])
    assert not alerts(store)
    assert get_alert(store, alert.id, settings=settings).recovered_at == sha("c7")
    ingest(store, [one(8, first_at("idle_us", 1)), one(9, stall)])
    assert [a.commit for a in alerts(store)] == [sha("c9")]


def test_one_nights_stall_closes_as_noise_and_keeps_its_values(store):
    settings = load_settings()
    ingest(store, [*quiet(3), one(4, first_at("idle_us", 901))])
    update_alerts(store, settings=settings)
    (alert,) = alerts(store)
    assert not new_suspects(store, Scope(), [alert.run], settings=settings)
    ingest(store, [one(5)])
    closed = get_alert(store, alert.id, settings=settings)
    assert not alerts(store) and (closed.state, closed.cause) == ("recovered", "noise")
    assert alert_kernels(store, [closed], settings=settings)["head_value"][0] == pytest.approx(
        901, 1e-4
    )


def test_a_slower_host_raises_no_alert_coming_or_going(store):
    def slower(kernel, own):
        return {"idle_us": own["idle_us"] + 100, "compile_s": 2 * own["compile_s"]}

    runs = [*quiet(3), one(4, slower), one(5, slower), one(6, slower, fields=new_compiler)]
    ingest(store, [*runs, one(7, fields=new_compiler), one(8, fields=new_compiler)])
    assert not alerts(store, include_closed=True)


@pytest.mark.parametrize(("name", "ratio"), [("binary_bytes", 1.1), ("compile_s", 1.7)])
def test_kernels_that_move_together_in_builds_are_one_alert(store, name, ratio):
    options = {"of": kernels(50, ("iree", "triton")), "built": True}
    options["noise"] = NOISE | {"compile_s": 0.12}
    later = [one(day, times(name, ratio), fields=new_compiler, **options) for day in range(6, 12)]
    ingest(store, [*quiet(5, **options), *later])
    (alert,) = alerts(store, include_closed=True)
    assert (alert.metric, alert.kernel_count, alert.commit) == (name, 200, sha("c6"))
    assert alert.confirmed and alert.ratio == pytest.approx(ratio, 0.05)


def test_small_growth_is_no_alert_until_it_adds_up(store):
    def grown(day):
        return one(day, times("binary_bytes", 1.003 ** (day - 1)), built=True)

    ingest(store, [grown(1), grown(2), grown(3)])
    assert not alerts(store)
    ingest(store, map(grown, range(4, 14)))
    (alert,) = alerts(store)
    assert alert.drift and alert.kernel_count == len(SOME)


def test_a_decision_covers_only_its_metric_its_kernels_and_its_level(store):
    def grown(day, size, others=12_000, factor=1.5):
        sizes = lambda kernel, own: {"binary_bytes": size if kernel == FIRST else others}  # noqa: E731
        return one(day, sizes, fields=new_compiler, factor=lambda k: factor if k == FIRST else 1)

    ingest(store, [*quiet(6), grown(7, 15_000)])
    by_metric = {alert.metric: alert for alert in alerts(store)}
    assert by_metric.keys() == {"time_us", "binary_bytes"}
    set_triage(store, by_metric["binary_bytes"].id, "accepted", settings=load_settings())
    ingest(store, [grown(8, 15_000)])
    assert [alert.id for alert in alerts(store)] == [by_metric["time_us"].id]
    ingest(store, [grown(9, 30_000)])
    (again,) = (alert for alert in alerts(store) if alert.metric == "binary_bytes")
    assert again.ratio == 2


def test_kernels_that_join_a_decided_change_get_an_alert_of_their_own(store):
    grown = times("binary_bytes", 1.5)
    ingest(store, [*quiet(2), one(3, grown, of=SOME[:1])])
    (first,) = (alert for alert in alerts(store) if alert.metric == "binary_bytes")
    set_triage(store, first.id, "accepted", settings=load_settings())
    ingest(store, [one(3, grown, of=SOME[1:], id="the-rest")])
    (rest,) = alerts(store)
    assert (rest.metric, rest.kernel_count, rest.ratio) == ("binary_bytes", len(SOME) - 1, 1.5)
    assert get_alert(store, first.id, settings=load_settings()).state == "accepted"


def test_alerts_depend_on_neither_blocks_nor_arrival_nor_the_cache(store, tmp_path, monkeypatch):
    def planted(day):
        def change(kernel, own):
            at = SOME.index(kernel)
            stalled = at % 2 and 0 <= day - 3 * at < 9
            size = 12_000 * (1.2 if day >= 3 * at + 2 else 1)
            return {"idle_us": own["idle_us"] + 500 * stalled, "binary_bytes": size}

        return one(day, change)

    def found(store):
        current._kept.clear()
        return [a for a in alerts(store, include_closed=True) if a.metric != "time_us"]

    runs = [planted(day) for day in range(1, 41)]
    ingest(store, runs)
    whole = found(store)
    assert sum(a.state == "recovered" for a in whole) == 5 and len(whole) == 18
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    for name, nights in {"BLOCK_NIGHTS": 8, "BEFORE_NIGHTS": 12, "AFTER_NIGHTS": 6}.items():
        monkeypatch.setattr(timeline, name, nights)
    other = Store(tmp_path / "other.duckdb")
    for some in (runs[25:], runs[:25:2], runs[1:25:2]):
        ingest(other, some)
        in_blocks = found(other)
    assert in_blocks == whole == found(other)
