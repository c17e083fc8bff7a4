"""Python files with real torch on the CPU. Two commits serve every test."""

import shlex
import shutil

import pytest

from kernel_project import ON_CPU, Project, at, place, write
from kernwatch.store.database import Store
from kernwatch.store.queries import read_problem_records
from made_up import sha

BUILT_IN = "gemm-8x8x8-nn-f32-f32-f32"
RELU = """
    import pathlib
    import torch

    pathlib.Path({mark!r}).touch()
    SHAPES = [{{"n": 64}}]
    def inputs(n): return [torch.randn(n)]
    def reference(x): return x.clamp(min=0)
    def run(x): return torch.relu(x)
    def run_where(x): return torch.where(x > 0, x, 0)
"""
FILES = {
    "aborts.py": """
        import os
        SHAPES = [{}]
        os.abort()
    """,
    "faults.py": """
        import ctypes
        import threading
        import torch

        SHAPES = [{"cols": 65536}]
        def inputs(cols): return [torch.randn(2, cols).half()]
        def reference(x): return torch.softmax(x.double(), -1)
        def run_crash(x):
            ctypes.string_at(0)
        def run_hang(x):
            threading.Event().wait()
        def run_zeros(x): return torch.zeros_like(x)
        def run_fp8_zeros(x): return torch.zeros(x.shape, dtype=torch.float8_e4m3fn)
        def run_flat(x): return torch.full_like(x, 1 / 65536)
        def run_raises(x):
            return x.no_such_method()
        def run_writes(x):
            x[0, 0] = 0
            return torch.softmax(x, -1)
        def run_right(x): return torch.softmax(x, -1)
    """,
    # Its shape has exactly the built-in op's parameters.
    "gemm.py": """
        import torch

        SHAPES = [dict(batch=1, m=8, n=8, k=8, trans_a=0, trans_b=0, dtype="f32", acc_dtype="f32",
                       out_dtype="f32")]
        def inputs(m, **_): return [torch.randn(m, m)]
        def run(x): return x @ x
    """,
    # Its clock stands still, but for 7 µs in a call and a second in each copy.
    "model.py": """
        import time
        import torch

        SHAPES = [{"n": 64}]
        IN_PLACE = True
        now, copy = [0], torch.Tensor.copy_

        def slow_copy(*tensors):
            now[0] += 10**9
            return copy(*tensors)

        def inputs(n):
            time.perf_counter_ns, torch.Tensor.copy_ = lambda: now[0], slow_copy
            return [torch.ones(n)]

        def reference(x): return x + 1

        def run(x):
            assert x.max() == 1
            now[0] += 7000
            x.add_(1)
    """,
    "no_run.py": """
        SHAPES = [{"n": 1}]
        def inputs(n): return []
    """,
    # It runs just before relu.py.
    "patches.py": """
        import torch

        torch.relu = torch.abs
        SHAPES = [{"n": 64}]
        def inputs(n): return [torch.randn(n)]
        def reference(x): return x.clamp(min=0)
        def run(x): return torch.relu(x)
    """,
    "syntax.py": """
        SHAPES = [{"n": 1}]
        def run(x) return x
    """,
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("python"))
    relu = RELU.format(mark=str(project.folder / "ran"))
    write(project.folder / "bench", FILES | {"relu.py": relu})
    write(project.folder, {"shapes.csv": f"problem\n{BUILT_IN}\n"})
    selection = "--kernels", "bench", "--problems", "shapes.csv", "--backend", "torch"
    project.run("collect", *selection, "--timeout", 8, *ON_CPU, *at(1))

    # The second commit moves and edits one file, breaks another, and has both in its settings.
    edited = "# A comment.\n" + relu.replace("\n    ", "\n").replace("x > 0, x, 0", "x < 0, 0, x")
    write(project.folder / "conf/it's moved", {"relu.py": edited, "model.py": "SHAPES = ["})
    write(project.folder, {"conf/kernwatch.toml": """kernels = ["it's moved"]"""})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNWATCH_CONFIG", str(project.folder / "conf/kernwatch.toml"))
        project.run("collect", "--op", "relu,model", *ON_CPU, *at(2))
    return project


@pytest.fixture(scope="module")
def first(project):
    return project.results(1, "--kernels", "bench")


@pytest.mark.parametrize(
    ("op", "variant", "status", "line", "words"),
    [
        ("syntax", "default", "build_failed", "def run", "SyntaxError"),
        ("aborts", "default", "build_failed", "os.abort", "imported, the worker crashed"),
        ("faults", "crash", "run_failed", "string_at", "SIGSEGV"),
        ("faults", "hang", "timeout", "wait()", "no answer in 8 s"),
        ("faults", "raises", "run_failed", "no_such_method", "AttributeError"),
        ("faults", "zeros", "wrong", "def run_zeros", "values are off"),
        ("faults", "fp8_zeros", "wrong", "def run_fp8_zeros", "values are off"),
        ("faults", "flat", "wrong", "def run_flat", "values are off"),
        ("faults", "writes", "wrong", "def run_writes", "set IN_PLACE = True"),
        ("patches", "default", "wrong", "def run", "values are off"),
    ],
)
def test_a_fault_names_its_file_and_line(project, first, op, variant, status, line, words):
    result = first[op, variant]
    assert (result["status"], result["time_us"]) == (status, None)
    assert result["reason"].startswith(place(project.folder / f"bench/{op}.py", line))
    assert words in result["reason"]


def test_a_missing_function_is_named(first):
    assert first["no_run", "default"]["reason"].startswith("no_run.py: it has no function `run`")


def test_a_fault_costs_only_itself(first):
    working = {name: row["checked"] for name, row in first.items() if row["status"] == "ok"}
    assert working == {
        ("faults", "right"): True,
        ("gemm", "default"): False,
        ("model", "default"): True,
        ("relu", "default"): True,
        ("relu", "where"): True,
    }


def test_a_kernel_with_no_reference_is_timed_and_marked(project, first):
    assert first["gemm", "default"]["time_us"] > 0
    assert "unchecked" in project.run("results", "--commit", sha("c1"), "--op", "gemm")


def test_an_in_place_kernel_gets_fresh_inputs_outside_its_time(first):
    samples = first["model", "default"]["samples_us"]
    assert len(samples) > 1 and set(samples) == {7}


def test_an_edit_changes_the_code_hash_within_a_series_and_a_move_does_not(project, first):
    second = project.results(2)
    same, edited = (
        [(rows["relu", variant]["problem"], rows["relu", variant]["code_hash"]) for rows in sides]
        for variant in ("default", "where")
        for sides in [(first, second)]
    )
    assert same[0] == same[1] and same[0][1]
    assert edited[0][0] == edited[1][0] and edited[0][1] != edited[1][1]


def test_a_file_that_no_longer_loads_fails_its_known_kernels(project):
    result = project.results(2)["model", "default"]
    assert (result["problem"], result["status"]) == ("model-n=64", "build_failed")
    assert result["reason"].startswith("model.py:1: SyntaxError")
    gate = "compare", sha("c1"), sha("c2"), "--kernels", "bench/model.py", "--fail-on-regression"
    assert [row["verdict"] for row in project.json(*gate, status=1)["rows"]] == ["broken"]


def test_an_alert_gives_a_command_that_finds_the_file(project):
    (alert,) = project.json("alerts", "--kernels", "bench/model.py")
    assert alert["kind"] == "failure"
    words = shlex.split(alert["reproduce"])
    assert words[1:4] == ["collect", "--kernels", "conf/it's moved/model.py"]
    assert project.json("alerts", "--kernels", "bench/gemm.py") == []


def test_a_stem_may_be_a_built_in_op(project, first):
    def problems(*selection):
        return {
            row["problem"] for row in project.json("results", "--commit", sha("c1"), *selection)
        }

    own = first["gemm", "default"]["problem"]
    assert problems("--op", "gemm") == {own, BUILT_IN}
    assert problems("--kernels", "bench/gemm.py") == {own}
    assert problems("--problems", "shapes.csv") == {BUILT_IN}
    assert problems("--problems", "shapes.csv", "--kernels", "bench/gemm.py") == {own, BUILT_IN}


def test_a_file_that_is_gone_still_selects_its_history_and_a_typo_is_refused(project):
    assert {op for op, _ in project.results(1, "--kernels", "gone/relu.py")} == {"relu"}
    project.run("results", "--kernels", "bench/rleu.py", status=2)
    assert "no kernel file bench/rleu.py" in project.said
    write(project.folder, {"new.py": "SHAPES = []"})
    project.run("compare", sha("c1"), sha("c2"), "--kernels", "new.py", status=2)
    assert "No result is of new.py" in project.said


def test_problems_lists_a_files_shapes(project):
    (row,) = project.json("problems", "--kernels", "bench", "--op", "model")
    assert (row["problem"], row["op"], row["n"]) == ("model-n=64", "model", 64)


def records(db):
    with Store(db).read() as connection:
        return read_problem_records(connection)


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_an_export_brings_each_problems_file(project, tmp_path, form):
    project.run("export", "--format", form, "--output", tmp_path / f"all.{form}")
    project.run("import", tmp_path / f"all.{form}", db=tmp_path / "copy.duckdb")
    assert records(tmp_path / "copy.duckdb") == records(project.db)
    assert records(project.db)["relu-n=64"].file == "conf/it's moved/relu.py"
    assert records(project.db)[BUILT_IN].file is None


def test_reading_a_store_or_a_run_file_runs_no_kernel_file(project, tmp_path):
    (project.folder / "ran").unlink()
    own, copy = ("--kernels", "bench"), tmp_path / "store.duckdb"
    journal = shutil.copytree(Store(project.db).journal_folder, Store(copy).journal_folder)
    for command in (["rebuild"], ["check"], ["runs"], ["results", *own], ["alerts", *own]):
        project.run(*command, db=copy)
    assert records(copy) == records(project.db)
    assert "relu-n=64" in project.run("export", *own, "--format", "csv")
    assert "relu-n=64" in project.run("compare", sha("c1"), sha("c2"), *own, "--format", "csv")
    project.run("import", *journal.glob("*.jsonl*"), db=tmp_path / "imported.duckdb")
    assert not (project.folder / "ran").exists()
