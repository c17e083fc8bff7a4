"""Real kernels, built, checked and timed on this machine's CPU."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from kernwatch.ops import built_in_ops

CHECKOUT = Path(__file__).resolve().parents[2]
GEMM = "gemm-32x32x32-nn-f32-f32-f32"


def test_cron_collects_the_quick_suite_from_anywhere(cli, db, tmp_path):
    bare = {name: os.environ[name] for name in ("XDG_CACHE_HOME", "KERNWATCH_CONFIG")}
    command = [sys.executable, CHECKOUT / "collector/run.py", "--device", "cpu", "--db", db]
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "Using the quick suite, since this is a CPU" in done.stderr
    assert not re.search("[\x1b\r]", done.stderr)

    rows = cli("results", "--format", "json").json()
    timed = [row for row in rows if row["status"] != "unsupported"]
    without_torch = {"scaled_gemm", "paged_attention", "grouped_gemm", "moe"}
    assert {(row["op"], row["backend"]) for row in timed} == {
        *((op, "iree") for op in built_in_ops()),
        *((op, "torch") for op in built_in_ops().keys() - without_torch),
    }
    for row in timed:
        assert (row["status"], row["clock"], len(row["commit"])) == ("ok", "host", 40)
        assert min(row["samples_us"]) <= row["time_us"] <= max(row["samples_us"])
        assert row["code_hash"]  # For torch, its version stands in.
    with duckdb.connect(db, read_only=True) as connection:
        phases = connection.sql("SELECT phase FROM checkpoints ORDER BY time").fetchall()
        assert phases == [("start",), ("middle",), ("end",)]
        assert connection.sql("SELECT count(*) FROM peaks WHERE tflops > 0").fetchall() == [(4,)]
    assert rows[0]["problem"] in cli("results").out


def test_build_here_and_measure_where_there_is_no_compiler_or_store(cli, cli_process, tmp_path):
    problems = [
        "gemm-b3-33x17x65-tt-bf16-f32-bf16",
        "gemm-32x32x64-nt-f8E4M3FNUZ-f32-f16",
        "conv-2x9x11x4-3x2x8-s2p1-nchw-i8-i32",
        "attention-b2-h4x2-s16x48-d32x32-causal-f16",
    ]
    selection = ["--problem", ",".join(problems), "--db", tmp_path / "builds.duckdb"]
    cli("build", "--target", "cpu", *selection, "--commit", "abcd1234", "--out", tmp_path / "out")
    (tmp_path / "out").rename(tmp_path / "moved")
    missing = ["duckdb", "streamlit", "pandas", "pyarrow", "scipy", "plotly", "iree.compiler"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({missing}))"
    )
    runner = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "none")}
    output = tmp_path / "run.jsonl"
    cli_process("measure", tmp_path / "moved", "--output", output, env=runner)

    cli("import", output)
    cli("import", output)
    rows = cli("results", "--commit", "abcd", "--format", "json").json()
    assert [row["status"] for row in rows if row["backend"] == "iree"] == ["ok"] * 4
    assert [row["status"] for row in rows if row["backend"] == "torch"].count("ok") == 2


@pytest.mark.slow
def test_shards_join_and_repeats_stay_apart(cli, tmp_path):
    problems = ",".join(f"gemm-{size}x8x8-nn-f32-f32-f32" for size in range(1, 5))
    common = ["collect", "--device", "cpu", "--commit", "abcd1234", "--backend", "torch"]
    cli(*common, "--problem", problems, "--shard", "2/2")
    (run,) = cli("runs", "--format", "json").json()
    assert run["state"] == "partial"
    cli(*common, "--problem", problems, "--shard", "1/2")
    (run,) = cli("runs", "--format", "json").json()
    assert (run["state"], run["ok"]) == ("complete", 4)

    cli(*common, "--problem", GEMM, "--repeat", 2, "--output", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert len({row["run"] for row in csv.DictReader(file)}) == 2


@pytest.mark.slow
def test_the_documented_backend_works(cli, tmp_path, monkeypatch):
    from kernwatch.backends.registry import backend_classes

    page = (CHECKOUT / "docs/extending.md").read_text().partition("## Add a backend")[2]
    (tmp_path / "einsum_backend.py").write_text(re.search("```python\n(.*?)```", page, re.S)[1])
    (tmp_path / "pyproject.toml").write_text(re.search("```toml\n(.*?)```", page, re.S)[1])
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--quiet", "--target", tmp_path / "site", tmp_path], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    backend_classes.cache_clear()
    try:
        problems = f"{GEMM},gemm-b2-8x9x10-tt-f32-f32-f32,gemm-8x8x8-nn-i8-i32-i32"
        cli("collect", "--device", "cpu", "--backend", "einsum", "--problem", problems)
    finally:
        backend_classes.cache_clear()
    rows = cli("results", "--backend", "einsum", "--format", "json").json()
    assert sorted(row["status"] for row in rows) == ["ok", "ok", "unsupported"]


def test_doctor_tries_a_kernel_and_shows_a_failure(cli, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 'libfoo.so is missing'\nexit 1\n")
    python.chmod(0o755)
    arguments = ["doctor", "--device", "cpu", "--backend", "iree,torch", "--format", "json"]
    findings = cli(*arguments, "--toolchain", f"iree={python}", status=3).json()
    by_subject = {finding["subject"]: finding for finding in findings}
    assert by_subject["torch on CPU"]["state"] == "ok"
    assert by_subject["iree on CPU"]["state"] == "failed"
    assert "libfoo.so is missing" in by_subject["iree on CPU"]["detail"]


def test_an_output_that_cannot_be_written_is_refused_before_the_run(cli, tmp_path):
    (tmp_path / "file").touch()
    done = cli("collect", "--device", "cpu", "--output", tmp_path / "file/out.csv", status=3)
    assert done.err.startswith("Error: Cannot write")


def test_settings_name_paths_from_their_own_folder(cli, tmp_path, monkeypatch):
    (tmp_path / "kernwatch.toml").write_text('[toolchains]\niree = "./env"')
    monkeypatch.setenv("KERNWATCH_CONFIG", str(tmp_path / "kernwatch.toml"))
    assert f"{tmp_path}/env is no toolchain" in cli("doctor", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["problems", "--suite", "nightl"], "Unknown suite 'nightl'. Choose from:"),
        (["problems", "--op", "matmul"], "Unknown op"),
        (["problems", "--dtype", "f17"], "Unknown type"),
        (["problems", "--tag", "unett"], "The nearest are: unet"),
        (["problems", "--suite", "quick", "--dtype", "fp8"], "No problem fits"),
        (["problems", "--problems", "absent.csv"], "absent.csv"),
        (["collect", "--problem", "gemm-0x1x1-nn-f32-f32-f32"], "m must be a whole number"),
        (["collect", "--problem", "4096"], "not a problem id"),
        (["collect", "--backend", "ireee"], "Unknown backend"),
        (["collect", "--variant", "colour=red"], "No chosen backend has the variant"),
        (["collect", "--commit", "main"], "not a commit SHA"),
        (["collect", "--commit", "0" * 40], "all-zero"),
        (["collect", "--date", "yesterday"], "not a date"),
        (["collect", "--repo", "."], "not a git checkout"),
        (["collect", "--shard", "3/2"], "is not I/N"),
        (["collect", "--toolchain", "iree=absent"], "no toolchain 'absent'"),
        (["collect", "--output", "notes.txt"], "Will not write"),
        (["collect", "--db", "notes.txt"], "not a kernwatch store"),
        (["build", "--target", "mi999"], "Unknown target"),
        (["build", "--target", "gfx999"], "Unknown target"),
        (["measure", ".", "--output", "run.jsonl"], "not a built folder"),
        (["results", "--commit", "abcd"], "Unknown commit"),
        (["runs", "--db", "notes.txt"], "not a kernwatch store"),
        (["dashboard", "--db", "notes.txt"], "not a kernwatch store"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_clear_message(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    notes = tmp_path / "notes.txt"
    notes.write_text("my notes")
    on_cpu = ["--device", "cpu"] if arguments[0] == "collect" else []
    done = cli(*arguments, *on_cpu, status=2)
    assert (done.out, done.err.count("Error:")) == ("", 1)
    assert message in done.err.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "my notes"
