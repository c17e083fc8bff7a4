"""The ops beyond GEMM, convolution and attention, in lists, imports, exports and alerts."""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest

from kernwatch.formats.foreign.cells import problem_in
from kernwatch.formats.problem_lists.shapes import read_shapes
from kernwatch.formats.suites import MODEL_SUITES, suite_problems
from kernwatch.ops import built_in_ops
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import result, run

PROBLEMS = list(suite_problems(MODEL_SUITES))


def test_a_lists_columns_say_which_gemm_a_row_is(cli, write):
    rows = """m,n,k,dtype,bias,activation,scaling,experts
        64,32,128,f16,0,none,,
        64,32,128,f16,1,,,
        64,32,128,f16,0,silu,,
        64,32,128,fp4,,,mx,
        64,32,128,f16,,,,4"""
    listed = cli("problems", "--problems", write("p.csv", rows), "--format", "json").json()
    assert [row["problem"] for row in listed] == [
        "gemm-64x32x128-nn-f16-f32-f16",
        "fused_gemm-64x32x128-nn-none-f16",
        "fused_gemm-64x32x128-nn-silu-f16-bias=0",
        "scaled_gemm-64x32x128-mx-f4E2M1FN-bf16",
        "grouped_gemm-e4-64x32x128-even-f16",
    ]


@pytest.mark.parametrize(
    ("rows", "notes"),
    [
        ("m,n,k,dtype,scaling\n8,8,64,fp8,row\n8,8,64,fp8,", ["1 scaled_gemm, 1 gemm"]),
        ("m,n,k,bias,activation\n8,8,8,1,relu\n8,8,8,0,none", ["1 fused_gemm, 1 gemm"]),
        ("op,m,n,k,experts\ngrouped_gemm,8,8,8,2\ngemm,8,8,8,", []),
        ("m,n,k,experts\n8,8,8,2\n8,8,8,4", []),
        ("m,n,k,bias\n8,8,8,0", []),
    ],
)
def test_a_list_says_when_its_cells_chose_several_ops(rows, notes):
    said = read_shapes(rows, Path("p.csv")).notes
    assert len(said) == len(notes) and all(map(str.__contains__, said, notes))


def test_an_imported_row_with_a_bias_is_no_plain_gemm(load, stored, write):
    rows = "op,m,n,k,bias,tokens,time_us\n,64,32,16,0,9,5\n,64,32,16,1,,6\n"
    load(write("t.csv", rows), "--backend", "own", "--date", "2025-01-01")
    assert {row["problem"]: row["time_us"] for row in stored()} == {
        "gemm-64x32x16-nn-f16-f32-f16": 5,
        "fused_gemm-64x32x16-nn-none-f16": 6,
    }


def test_a_models_time_may_have_a_column_of_tokens(load, stored, write):
    rows = "name,tokens,window,time_ms\nllama,128,4096,5\n"
    load(write("t.csv", rows), "--backend", "own", "--date", "2025-01-01")
    assert [row["op"] for row in stored()] == ["model"]


def test_a_file_may_be_named_after_any_id():
    assert [problem_in(f"moe-run-{problem.id}.json") for problem in PROBLEMS] == PROBLEMS


@pytest.mark.parametrize("command", ["export", "results"])
def test_every_op_comes_back_from_a_csv(command, cli, db, write, tmp_path):
    ingest(Store(db), [run("a", [result(problem.id, 1e5) for problem in PROBLEMS])])
    other = "--db", tmp_path / "other.duckdb"
    cli("import", write("all.csv", cli(command, "--format", "csv").out), *other)
    rows = cli("results", *other, "--format", "json").json()
    found = {row["problem"]: (row["family"], row["params"], row["flops"]) for row in rows}
    assert found == {own.id: (own.family, own.params, own.flops) for own in PROBLEMS}


@pytest.mark.parametrize(
    ("op", "name", "value", "title"),
    [
        ("scaled_gemm", "scaling", "block", "scaled GEMM with scaling block: 20 of 20"),
        ("grouped_gemm", "routing", "skewed", "grouped GEMM with routing skewed: 20 of 20"),
        ("paged_attention", "page_size", 16, "paged attention with page_size = 16: 7 of 7"),
        ("conv_backward_weights", "kh", 1, "backward-weights conv with kh = 1: 17 of 17"),
    ],
)
def test_an_alerts_title_says_what_the_slower_kernels_share(op, name, value, title, cli, db):
    def night(day):
        own = (problem for problem in PROBLEMS if type(problem) is built_in_ops()[op])
        slow = {problem.id: day > 7 and problem.params[name] == value for problem in own}
        results = [result(id_, 1e5 * (1 + slow[id_]), code_hash=f"{slow[id_]}") for id_ in slow]
        return run(f"c{day}", results, day)

    ingest(Store(db), [night(day) for day in range(1, 11)])
    titles = [alert["title"] for alert in cli("alerts", "--format", "json").json()]
    assert f"IREE {title} kernels, 2.00× slower" in titles


def test_the_results_of_a_kernel_file_with_an_ops_name_come_back(cli, stored, write):
    row = {"problem": "moe-rows=8", "op": "moe", "family": "other", "params": {"rows": 8}}
    row |= {"run": "r", "date": "2025-01-01", "project": "own", "branch": "main", "time_us": 5}
    row |= {"commit": "a" * 40, "device": "MI300X", "clock": "host", "backend": "torch"}
    cli("import", write("results.json", json.dumps([row | {"status": "ok"}])))
    assert [(row["problem"], row["time_us"]) for row in stored()] == [("moe-rows=8", 5)]


def test_a_bundle_says_that_zeros_are_no_routing(cli, tmp_path):
    def readme(problem):
        for commit in ("a" * 40, "b" * 40):
            cli(
                "build",
                "--target",
                "gfx942",
                "--backend",
                "iree",
                "--problem",
                problem,
                "--commit",
                commit,
            )
        cli("diff", "a" * 40, "b" * 40, "--problem", problem, "--bundle", tmp_path / problem)
        return ZipFile(tmp_path / problem).read("README.md").decode()

    assert "other work than was timed" in readme("grouped_gemm-e2-32x32x32-even-f16")
    assert "other work than was timed" not in readme("gemm-32x32x32-nn-i8-i32-i32")


def test_a_filter_says_which_suite_has_what_nightly_lacks(cli):
    assert "--suite moe has more" in cli("problems", "--op", "moe").err
    assert "has more" not in cli("problems", "--op", "moe", "--suite", "moe").err
    assert "has more" not in cli("problems", "--tag", "square").err
    assert "Give --suite moe." in cli("problems", "--tag", "gpt-oss-20b", status=2).err
