"""The pages on a run of every op, in which some kernels fail and some are not supported."""

import pytest

from kernwatch.formats.suites import suite_problems
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import result, run
from web.test_pages import Visit

PROBLEMS = list(suite_problems(["quick"]))
MLA, PAGED, MOE = (
    next(problem for problem in PROBLEMS if problem.op == op)
    for op in ("mla_decode", "paged_attention", "moe")
)


def outcome(problem, backend, day):
    if (problem, backend) == (MLA, "iree"):
        return {"status": "wrong", "reason": "3 values are off"}
    if (problem, backend) == (PAGED, "torch"):
        return {"status": "unsupported", "reason": "torch has no paged_attention"}
    slower = 2 if (problem, backend, day) == (MOE, "iree", 2) else 1
    note = "includes a copy" if (problem, backend) == (MOE, "torch") else None
    return {"time_us": 1000 * slower, "note": note, "device_kernels": ["<matmul>"]}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("ops") / "store.duckdb")
    nights = (
        [result(p.id, backend=b, **outcome(p, b, day)) for p in PROBLEMS for b in ("iree", "torch")]
        for day in (1, 2)
    )
    ingest(store, [run(f"c{day}", own, day, device="H200") for day, own in enumerate(nights, 1)])
    return store


@pytest.fixture(autouse=True)
def db(stored, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(stored.path))


def test_backends_counts_what_is_in_no_mean():
    page = Visit("backends")
    assert "1 kernel failed, and in no mean" in page.text
    assert {"MLA decode iree 0 ✕ 1", "MoE torch 1 1: includes a copy"} < {*page.table("coverage")}


def test_backends_says_why_an_op_has_no_comparison():
    page = Visit("backends?op=paged_attention")
    assert page.table("coverage") == ["Paged attention iree 1", "Paged attention torch 0 1"]
    assert "failed" not in page.text


def test_the_overview_has_three_trends_in_a_row_and_only_the_families_that_moved():
    page = Visit("")
    assert {column.weight for column in page.app.columns} == {page.app.columns[0].weight}
    assert page.app.columns[0].weight == pytest.approx(1 / 3)
    assert page.traces[-1][0]["y"] == [f"iree MoE {MOE.dtype}"]


def test_failures_name_their_ops():
    assert "1 kernel on iree (MLA decode)" in Visit("runs").text


@pytest.mark.parametrize(
    ("query", "found"),
    [("paged iree", True), ("paged torch", False), ("mla attention", True), ("moe conv", False)],
)
def test_search_knows_families_and_which_backends_take_a_problem(query, found):
    assert Visit(f"kernel?q={query}").heading.startswith("1 problem") == found


def test_a_kernels_page_spells_out_its_problem():
    text = Visit(f"kernel?problem={MOE.id}").text
    assert f"experts {MOE.experts}" in text and "GB/s" in text and "Launches <matmul>" in text
