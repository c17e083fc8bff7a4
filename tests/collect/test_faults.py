"""Whatever a kernel does, it costs that kernel alone and is stored with its reason."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

SMALL = "gemm-8x8x8-nn-f32-f32-f32"
# Its output alone is 16 TiB.
HUGE = "gemm-2097152x2097152x8-nn-f32-f32-f32"
COLLECT = ["collect", "--device", "cpu", "--commit", "abcd1234", "--backend", "faulty"]

pytestmark = pytest.mark.usefixtures("faulty")


def collect_faults(cli, faults, *more):
    variants = ",".join(f"fault={fault}" for fault in faults)
    cli(*COLLECT, "--problem", SMALL, "--variant", variants, *more)
    rows = cli("results", "--format", "json").json()
    return {row["variant"].removeprefix("fault="): row for row in rows}


def test_faults_while_measuring(cli):
    rows = collect_faults(cli, ["crash", "hang", "oom", "wrong", "raise", "none"], "--timeout", 5)
    assert {fault: row["status"] for fault, row in rows.items()} == {
        "wrong": "wrong",
        "crash": "run_failed",
        "hang": "timeout",
        "oom": "run_failed",
        "raise": "run_failed",
        "none": "ok",
    }
    assert "values are off" in rows["wrong"]["reason"]
    assert "SIGSEGV" in rows["crash"]["reason"]
    assert "5 s" in rows["hang"]["reason"]
    assert "lack of memory" in rows["oom"]["reason"]
    assert rows["raise"]["reason"] == "RuntimeError: launch failed"
    assert [fault for fault, row in rows.items() if row["time_us"]] == ["none"]
    (run,) = cli("runs", "--format", "json").json()
    assert (run["state"], run["ok"], run["failed"]) == ("complete", 1, 5)


def test_a_kernel_that_goes_wrong_while_it_is_timed_is_stored_as_wrong(cli):
    problem = ["--problem", "gemm-b48-127x96x80-nn-f32-f32-f32"]
    cli(*COLLECT[:-1], "miscomputing", *problem, "--variant", "fault=goes_quiet,fault=uses_atomics")
    rows = cli("results", "--format", "json").json()
    assert {row["variant"]: (row["status"], row["clock"]) for row in rows} == {
        "fault=goes_quiet": ("wrong", None),
        "fault=uses_atomics": ("ok", "host"),
    }


def test_faults_while_building(cli):
    rows = collect_faults(cli, ["build_error", "build_crash", "build_hang", "none"], "--timeout", 5)
    assert {fault: (row["status"], row["reason"]) for fault, row in rows.items()} == {
        "build_error": ("build_failed", "no such instruction"),
        "build_crash": ("build_failed", "while building, the worker crashed with SIGSEGV"),
        "build_hang": ("timeout", "while building, no answer in 5 s"),
        "none": ("ok", None),
    }


def test_a_kernel_too_big_for_memory(cli):
    cli(*COLLECT, "--problem", f"{HUGE},{SMALL}")
    rows = {row["problem"]: row for row in cli("results", "--format", "json").json()}
    assert (rows[HUGE]["status"], rows[SMALL]["status"]) == ("run_failed", "ok")
    assert rows[HUGE]["reason"].startswith("too big for memory: needs 64.0 TiB")


def test_a_run_in_which_nothing_works_is_stored_and_fails(cli):
    done = cli(*COLLECT, "--problem", SMALL, "--variant", "fault=wrong", status=3)
    assert "No kernel is ok" in done.err
    assert cli("results", "--format", "json").json()[0]["status"] == "wrong"


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_an_interrupted_run_keeps_what_it_measured_and_resumes(cli, tmp_path, monkeypatch, stop):
    gate = tmp_path / "gate"
    gate.touch()
    monkeypatch.setenv("FAULTY_GATE", str(gate))
    arguments = [*COLLECT, "--problem", SMALL, "--variant", "default,fault=stall,fault=none"]
    command = [sys.executable, "-m", "kernwatch", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as collector:
        try:
            wait_until(gate.read_text)
            # A run that is still going is nobody's to recover.
            assert cli("runs", "--format", "json").json() == []
        finally:
            os.kill(collector.pid, stop)
        assert "Traceback" not in collector.stderr.read()
    assert collector.returncode == (3 if stop == signal.SIGTERM else -9)
    wait_until(lambda: is_gone(int(gate.read_text())))

    (run,) = cli("runs", "--format", "json").json()
    assert (run["state"], run["kernels"], run["planned"]) == ("partial", 1, 3)
    (kept,) = cli("results", "--format", "json").json()

    gate.unlink()
    cli(*arguments, "--resume")
    (resumed,) = cli("runs", "--format", "json").json()
    assert (resumed["run"], resumed["state"], resumed["ok"]) == (run["run"], "complete", 3)
    assert kept in cli("results", "--format", "json").json()
