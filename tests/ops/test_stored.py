"""An outside op and metrics are collected for real, and then read where no plug-in is installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import brief_measuring

EXAMPLE = Path(__file__).parents[1] / "plugins/example"
SMALL, WIDE = "softmax-rows=64-cols=256", "softmax-rows=4-cols=4096-dtype=f32"
LOOKUP = "lookup-entries=50-width=2000-picks=20"
BASE, HEAD = "a" * 40, "b" * 40
METRICS = {"source_bytes": 27, "scratch_bytes": 4 * 64 * 256}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    """Two commits. The second breaks one kernel, and is measured from a built folder."""
    folder = tmp_path_factory.mktemp("collected")
    plugin = shutil.copytree(EXAMPLE, folder / "plugin")
    folders = brief_measuring.FOLDER, str(plugin), os.environ.get("PYTHONPATH")
    paths = os.pathsep.join(filter(None, folders))
    environment = os.environ | {"PYTHONPATH": paths, "KERNWATCH_DB": str(folder / "store.duckdb")}

    def run(*arguments):
        command = [sys.executable, "-m", "kernwatch", *arguments]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    chosen = (
        "--op",
        "softmax,lookup",
        "--backend",
        "torch,stepwise",
        "--variant",
        "default,axis=0",
    )
    run("collect", *chosen, "--device", "cpu", "--commit", BASE, "--date", "2025-01-01")
    backend = plugin / "example_backend.py"
    backend.write_text(backend.read_text().replace("-1)", "-(kernel.problem.rows > 4))"))
    head = ("--commit", HEAD, "--date", "2025-01-02", "--db", "built.duckdb", "--out", "b")
    run("build", "--op", "softmax", "--backend", "stepwise", "--target", "cpu", *head)
    run("measure", "b", "--output", "head.jsonl")
    run("import", "head.jsonl")
    return folder / "store.duckdb"


@pytest.fixture
def results(cli):
    def read(store, commit=BASE, *flags):
        rows = cli("results", "--db", store, "--commit", commit, "--format", "json", *flags).json()
        return {(row["problem"], row["backend"], row["variant"]): row for row in rows}

    return read


def test_results_need_no_plugin(collected, results):
    rows = results(collected)
    assert {key: row["status"] for key, row in rows.items()} == {
        **{(problem, "torch", "default"): "ok" for problem in (SMALL, WIDE, LOOKUP)},
        **{(problem, "stepwise", "default"): "ok" for problem in (SMALL, WIDE)},
        **{(problem, "stepwise", "axis=0"): "wrong" for problem in (SMALL, WIDE)},
        **{(LOOKUP, "stepwise", variant): "unsupported" for variant in ("default", "axis=0")},
    }
    small, lookup = rows[SMALL, "stepwise", "default"], rows[LOOKUP, "torch", "default"]
    assert (small["op"], small["rows"], small["metrics"]) == ("softmax", 64, METRICS)
    assert small["tflops"] == pytest.approx(5 * 64 * 256 / small["time_us"] / 1e6, rel=1e-3)
    assert (lookup["tflops"], lookup["code_hash"]) == (None, None)
    assert results(collected, HEAD)[SMALL, "stepwise", "default"]["metrics"] == METRICS


def test_filters_need_no_plugin_and_a_typo_is_still_refused(collected, results, cli):
    assert {key[0] for key in results(collected, BASE, "--op", "softmax")} == {SMALL, WIDE}
    assert {key[0] for key in results(collected, BASE, "--problem", LOOKUP)} == {LOOKUP}
    for typo in (("--op", "sofmax"), ("--problem", "softmax-rows=64")):
        assert typo[1] in cli("results", "--db", collected, *typo, status=2).err


def test_compare_alerts_and_roofline_need_no_plugin(collected, cli, tmp_path):
    rows = cli("compare", BASE, HEAD, "--db", collected, "--format", "json").json()["rows"]
    assert [(row["problem"], row["cols"]) for row in rows if row["ratio"]] == [(SMALL, 256)]
    assert [row["problem"] for row in rows if row["verdict"] == "broken"] == [WIDE]
    alerts = cli("alerts", "--db", collected, "--format", "json").json()
    (failure,) = (alert for alert in alerts if alert["kind"] == "failure")
    assert [row["problem"] for row in failure["kernels"]] == [WIDE]
    assert WIDE in failure["title"]
    cli("roofline", "--db", collected, "--commit", BASE, "--plot", tmp_path / "roofline.html")
    drawn = (tmp_path / "roofline.html").read_text()
    assert (SMALL in drawn, LOOKUP in drawn) == (True, False)


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_they_survive_export_and_import(collected, results, cli, db, tmp_path, kind):
    cli("export", "--db", collected, "--format", kind, "--output", tmp_path / f"all.{kind}")
    cli("import", tmp_path / f"all.{kind}")
    assert results(db) == results(collected)


def test_they_survive_a_rebuild(collected, results, cli):
    before = results(collected)
    cli("rebuild", "--db", collected)
    assert results(collected) == before


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_the_output_of_results_imports_too(collected, results, cli, db, tmp_path, kind):
    printed = cli(
        "results", "--db", collected, "--commit", BASE, "--op", "lookup", "--format", kind
    )
    (tmp_path / "saved").write_text(printed.out)
    cli("import", tmp_path / "saved")
    assert results(db) == results(collected, BASE, "--op", "lookup")


def test_a_changed_default_is_refused_before_anything_is_measured(collected, install_op, cli):
    install_op(("scale: float = 1.0", "scale: float = 2.0"))
    chosen = ("--problem", SMALL, "--backend", "torch", "--device", "cpu", "--commit", HEAD)
    error = cli("collect", "--db", collected, *chosen, status=2).err
    assert "two definitions: params" in error and "Measuring" not in error
    assert not list(collected.with_suffix(".runs").glob("*.open"))


def test_a_mistake_in_an_op_is_named_with_its_line(install_op, cli):
    install_op((".softmax(-1)", ".sofmax(-1)"))
    chosen = ("--op", "softmax", "--backend", "torch", "--device", "cpu", "--commit", HEAD)
    error = cli("collect", *chosen, "--dtype", "f32", status=3).err
    assert "'sofmax' (in Softmax.reference, at edited_ops.py:31)" in error
