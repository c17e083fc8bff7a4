"""MLIR files, built folders and pins, with real IREE on the CPU."""

import json
import shutil

import pytest

from kernel_project import EXAMPLES, ON_CPU, Project, at, elementwise, place, write
from kernwatch.ops import built_in_ops
from kernwatch.runner.measure.host import cpu_card
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import result, run

FILES = {
    "add.mlir": elementwise(),
    "disputed.mlir": elementwise("arith.mulf"),
    "dynamic.mlir": elementwise(size="?"),
    "typo.mlir": elementwise("arith.adf"),
    "wrong.mlir": elementwise("arith.subf"),
    "wrong.py": """
        import torch
        def inputs(): return [torch.ones(64), torch.ones(64)]
        def reference(x, y): return x + y
    """,
    "scale.py": """
        import torch
        from parts.factor import FACTOR
        SHAPES = [{"n": 8}]
        def inputs(n): return [torch.randn(n)]
        def reference(x): return x + x
        def run(x): return x * FACTOR
    """,
    "parts/factor.py": "FACTOR = 2",
}
FLAGS = "flags=--iree-llvmcpu-disable-distribution"
ADD = "add-inputs=64xf32_64xf32"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its folder is built, and measured elsewhere once the sources have gone."""
    project = Project(tmp_path_factory.mktemp("mlir"))
    bench = write(project.folder / "bench", FILES)
    for file in EXAMPLES.glob("kernels/linear_relu.*"):
        shutil.copy(file, bench)
    project.run("build", "--kernels", "bench", "--target", "cpu", "--out", "out", *at(1))
    bench.rename(project.folder / "gone")
    built = (project.folder / "out").rename(project.folder / "moved")

    # As if the CPU backend had compiled the reference of one file wrongly.
    entries = json.loads((built / "build.json").read_text())["kernels"]
    folders = {own["problem"].partition("-")[0]: own.get("artifact") for own in entries}
    source, target = (built / "kernels" / folders[op] / "reference" for op in ("add", "disputed"))
    shutil.copytree(source, target, dirs_exist_ok=True)

    project.run("measure", "moved", "--output", "run.jsonl")
    project.run("import", "run.jsonl", db=project.folder / "measured.duckdb")
    return project


@pytest.fixture(scope="module")
def measured(project):
    rows = project.results(1, db=project.folder / "measured.duckdb")
    return {op: row for (op, _), row in rows.items()}


def test_a_built_folder_needs_none_of_the_sources(measured):
    working = {op: row["checked"] for op, row in measured.items() if row["status"] == "ok"}
    assert working == {"add": True, "linear_relu": True, "scale": True}
    assert measured["add"]["problem"] == ADD
    assert measured["add"]["code_hash_kind"] == "binary"
    assert measured["linear_relu"]["flops"] == 2 * 256 * 1024 * 512


@pytest.mark.parametrize(
    ("op", "status", "line", "words"),
    [
        ("dynamic", "build_failed", "func.func", "has a dynamic shape"),
        ("typo", "build_failed", "arith.adf", "arith.adf"),
        ("wrong", "wrong", "func.func", "the worst 0 at [0] where 2 is right"),
        ("disputed", "wrong", "func.func", "Either that or cpu's code is wrong"),
    ],
)
def test_a_fault_names_its_file_and_line(project, measured, op, status, line, words):
    assert measured[op]["status"] == status
    assert measured[op]["reason"].startswith(place(project.folder / f"gone/{op}.mlir", line))
    assert words in measured[op]["reason"]


def test_only_a_disagreement_with_the_cpu_backend_asks_for_a_reference(measured):
    reason = measured["disputed"]["reason"]
    assert "IREE's CPU backend" in reason and "Give a `reference` in disputed.py" in reason
    assert "CPU backend" not in measured["wrong"]["reason"]


def test_a_file_in_the_settings_that_is_gone_costs_only_itself(tmp_path, monkeypatch):
    files = {"kernwatch.toml": 'kernels = ["gone.py", "add.mlir"]', "add.mlir": elementwise()}
    monkeypatch.setenv("KERNWATCH_CONFIG", str(write(tmp_path / "conf", files) / "kernwatch.toml"))
    project = Project(tmp_path)
    listed = project.json("problems", "--suite", "quick")
    assert {row["op"] for row in listed} == {*built_in_ops(), "add"}
    assert f"no kernel file or folder {tmp_path}/conf/gone.py" in project.said


def test_a_sweeps_winner_is_found_and_its_pin_runs_beside_the_default(tmp_path):
    project, own = Project(write(tmp_path, {"add.mlir": elementwise()})), ("--kernels", "add.mlir")
    project.run("build", *own, "--target", "cpu", "--variant", f"default,{FLAGS}", *at(1))
    assert {*project.results(1)} == {("add", "default"), ("add", FLAGS)}
    assert {*project.results(1, "--variant", f"{FLAGS},default")} == {*project.results(1)}

    # The sweep's times are made up, so that its winner is certain. Each is in a run of its own.
    store, device = Store(project.db), cpu_card().device
    for name, time_us in {"default": 100, FLAGS: 50}.items():
        results = [result(ADD, time_us, variant=name, code_hash=name)]
        ingest(store, [run("c2", results, 2, id=f"run-{time_us}", device=device, target="cpu")])
    (best,) = project.json("results", "--best")
    assert (best["variant"], best["time_us"], best["default_us"]) == (FLAGS, 50, 100)
    assert [pin["variant"] for pin in project.json("pin", *own)] == [FLAGS]

    project.run("collect", *own, *ON_CPU, *at(3))
    statuses = {variant: row["status"] for (_, variant), row in project.results(3).items()}
    assert statuses == {"default": "ok", FLAGS: "ok"}
    assert len(project.json("results", "--best")) == 1
    project.run("build", *own, "--target", "cpu", *at(4))
    assert {*project.results(4)} == {("add", "default"), ("add", FLAGS)}

    project.run("pin", "--remove", *own)
    project.run("build", *own, "--target", "cpu", *at(5))
    assert {*project.results(5)} == {("add", "default")}
    assert project.json("alerts", "--device", "cpu") == []
