"""What a workload costs at a commit, and what a comparison and an alert say that it lost."""

import json

import pytest

import kernwatch
from kernwatch.model.workload import ONLY_TRACKED, Call, Workload
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.workloads import add_workloads
from made_up import gemm, result, run, sha
from made_up_models import (
    CALLS,
    MLP,
    NAME,
    QKV,
    STEP,
    UNCALLED,
    USUAL_COST,
    add,
    night,
    slowed_store,
)

SENTENCE = "llama3-70b decode on iree: 31.2 → 109 ms a token (78.1 ms more)"
SIDES = sha(f"c{STEP - 1}"), sha(f"c{STEP}")
BROKEN = {"status": "build_failed", "reason": "no lowering"}


@pytest.fixture
def store(db):
    return Store(db)


def by_backend(rows):
    return {row["backend"]: row for row in rows}


def costs(cli, *flags, name=NAME):
    return by_backend(cli("workload", "cost", name, *flags, "--format", "json").json())


def regressions(cli):
    return [a for a in cli("alerts", "--format", "json").json() if a["kind"] != "stale"]


def test_an_alert_says_what_a_token_lost_and_ranks_by_it(cli, store):
    slowed_store(store)
    assert [a["kernels"][0]["problem"] for a in regressions(cli)] == [UNCALLED, QKV]
    add(store)
    first, second = regressions(cli)
    (cost,) = first["workloads"]
    assert (cost["workload"], cost["backend"]) == (NAME, "iree")
    assert cost["base_us"] == pytest.approx(USUAL_COST)
    assert cost["head_us"] - cost["base_us"] == pytest.approx(80 * (1050 - 74), abs=1)
    assert second["ratio"] > first["ratio"] and second["workloads"] == []
    listed = cli("alerts")
    assert SENTENCE in listed.out and ONLY_TRACKED in listed.err
    for words in (
        cli("alerts", first["id"]).out,
        json.dumps(json.loads(cli("notify", "--dry-run").out), ensure_ascii=False),
    ):
        assert SENTENCE in words and ONLY_TRACKED in words
    selected = cli("alerts", "--workload", NAME).out
    assert first["id"] in selected and second["id"] not in selected


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_a_comparison_says_it(cli, store, form):
    add(slowed_store(store))
    text = cli("compare", *SIDES, "--format", form).out
    assert SENTENCE in text and ONLY_TRACKED in text
    assert "on torch: 25.0 → 25.0 ms a token (no clear change)" in text


def test_the_cost_is_calls_times_time(cli, store):
    add(slowed_store(store))
    before, now = costs(cli, "--commit", SIDES[0]), costs(cli)
    assert (before["iree"]["time_us"], before["torch"]["time_us"]) == (USUAL_COST, 0.8 * USUAL_COST)
    assert now["iree"]["time_us"] == USUAL_COST + 80 * (1050 - 74)
    assert (now["iree"]["calls"], now["iree"]["calls_measured"]) == (161, 161)
    assert "109 ms  a token" in cli("workload", "cost", NAME).out
    frame = kernwatch.open_store(store.path).workload_cost(NAME)
    assert frame["time_us"].tolist() == [own["time_us"] for own in now.values()]
    rows = cli("results", "--workload", NAME, "--format", "json").json()
    assert {row["problem"] for row in rows} == set(CALLS)


@pytest.mark.parametrize(
    "missing",
    [None, BROKEN, {"suspect": "too fast", "time_us": 1}, {"clock": "events", "time_us": 1}],
)
def test_a_missing_kernel_is_never_a_speed_up(cli, store, missing):
    add(store)
    ingest(store, [night(1), night(2), night(3, {MLP: missing})])
    cost = costs(cli)["iree"]
    assert (cost["time_us"], cost["calls_measured"]) == (USUAL_COST - 80 * 300, 81)
    assert "only 81 of 161" in cli("workload", "cost", NAME).out
    change = by_backend(
        cli("compare", "latest~1", "latest", "--format", "json").json()["workloads"]
    )
    assert (change["iree"]["ratio"], change["iree"]["calls_measured"]) == (1, 81)
    text = cli("compare", "latest~1", "latest").out
    broken = "80 of its 161 calls stopped working, and took 24.0 ms a token; the rest 7.20 → 7.20"
    assert (broken if missing == BROKEN else "in only 81 of its 161 calls") in text
    assert cost["missing"] == [MLP]
    assert not [own for a in regressions(cli) for own in a["workloads"] if own["ratio"]]


def test_an_alert_leads_with_the_kernel_that_costs_most(cli, store):
    add(store)
    ingest(
        store, [night(day, {QKV: 1050, UNCALLED: 9000} if day > 8 else {}) for day in range(1, 13)]
    )
    (alert,) = regressions(cli)
    assert [(row["problem"], row["calls"]) for row in alert["kernels"]] == [
        (QKV, 80),
        (UNCALLED, None),
    ]
    assert QKV in alert["reproduce"]


def test_a_failure_says_how_many_calls_it_stops(cli, store):
    add(store)
    ingest(store, [night(1), night(2), night(3, {MLP: BROKEN})])
    assert "80 of its 161 calls stopped working, and took 24.0 ms a token" in cli("alerts").out


def test_a_kernel_that_was_skipped_as_identical_keeps_its_time(cli, store):
    add(store)
    skipped = {"status": "built", "clock": None, "code_hash": f"{MLP}300"}
    ingest(store, [night(1), night(2, {MLP: skipped, QKV: 1050})])
    assert SENTENCE + "." in cli("compare", "latest~1", "latest").out


def test_a_tuning_variant_is_no_part_of_the_cost(cli, store):
    add(store)
    data = night(1, {MLP: None})
    data.measurements += [result(problem, 1, variant="tile=64x64x32") for problem in CALLS]
    ingest(store, [data])
    cost = costs(cli)["iree"]
    assert (cost["variant"], cost["time_us"]) == ("default", USUAL_COST - 80 * 300)


def test_each_device_counts_its_own_fp8(cli, store):
    ocp, fnuz = (f"gemm-64x64x64-nt-{own}-f32-f16" for own in ("f8E4M3FN", "f8E4M3FNUZ"))
    calls = (Call(ocp, 3, fnuz), Call(gemm(64), 1))
    add_workloads(store, [Workload(name="w", time="2025-01-01", problems=calls, per="step")])
    for device, own, other in (("H200", ocp, fnuz), ("MI300X", fnuz, ocp)):
        results = [result(own, 10), result(other, status="unsupported"), result(gemm(64), 5)]
        ingest(store, [run("a", results, id=device, device=device)])
    rows = cli("workload", "cost", "w", "--format", "json").json()
    assert [(row["time_us"], row["calls_measured"]) for row in rows] == [(35, 4)] * 2


def test_shapes_without_counts_are_no_cost_per_token_and_rank_nothing(cli, store):
    add(slowed_store(store), dict.fromkeys(CALLS, 1), per=None)
    for command in (["workload", "cost", NAME], ["compare", *SIDES], ["alerts"]):
        text = cli(*command).out
        assert "for one call of each listed shape" in text and "token" not in text
    assert regressions(cli)[0]["kernels"][0]["problem"] == UNCALLED


def test_a_name_stays_text(cli, store):
    add(slowed_store(store), name="<b>@all</b> [x](y)|")
    markdown = cli("compare", *SIDES, "--format", "markdown").out
    slack = cli("notify", "--dry-run").out
    assert "109 ms" in markdown and "109 ms" in slack
    assert not any(raw in text for raw in ("<b>", "@all") for text in (markdown, slack))
