"""Collections on a cluster, whose workers measure their CPU in place of a GPU."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from kernwatch.formats.runfile import read_run_file
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.lane import card_for
from made_up import gemm

SMALL = "gemm-8x8x8-nn-f32-f32-f32"


def test_a_night_with_no_shared_files_and_unlike_devices(cli, cluster, tmp_path):
    cards = [replace(cpu_card(), uuid=name) for name in ("left", "right")]
    home = {card_for(gemm(size, "f32"), cards).uuid: gemm(size, "f32") for size in range(8, 20)}
    cluster.add("builder", gpus=0)
    cluster.add("left")
    cluster.add("right")
    cluster.add("odd", device="Another CPU")
    cluster.ready()
    night = [*cluster.collect, "--backend", "iree", "--problem", ",".join(home.values())]

    done = cli(*night, "--output", tmp_path / "run.jsonl")
    assert "different devices: 1 of 'Another CPU', 2 of 'MI300X'" in done.err
    (data,) = read_run_file(tmp_path / "run.jsonl")
    assert (data.complete, data.run.device) == (True, cluster.device)
    assert {r.card: r.problem for r in data.measurements if r.time_us} == home
    assert {(c.card, c.phase) for c in data.checkpoints if c.canaries_us} == {
        (name, phase) for name in home for phase in ("start", "end")
    }
    builds = {result.card: result.artifact for result in data.measurements}
    assert cluster.builds("collector") == cluster.builds("builder") == set(builds.values())
    assert [cluster.builds(name) for name in builds] == [{name} for name in builds.values()]
    assert not cluster.builds("odd")

    # A batch job's cache may be gone the next night, and the collector's then answers.
    (tmp_path / "builder").rename(tmp_path / "gone")
    done = cli(*night, "--commit", "bcde2345", "--changed-since", "abcd1234")
    assert "2 were cached" in done.err
    assert "Skipped 2 kernels" in done.err
    assert not cluster.builds("builder")

    # Only the peaks are measured here, since no backend has this kernel.
    softmax = ["--op", "attention", "--suite", "quick", "--backend", "rocblas"]
    other = tmp_path / "other.jsonl"
    cli(*cluster.collect, *softmax, "--model", "Another CPU", "--output", other, status=3)
    (data,) = read_run_file(other)
    assert [(card.device, card.uuid) for card in data.run.cards] == [("Another CPU", "odd")]
    assert {peak.source for peak in data.run.peaks} == {"measured"}


@pytest.fixture
def stalling(faulty, usual_workers, cluster, tmp_path, monkeypatch):
    """A collection whose second kernel waits for as long as the gate is there."""
    gate = tmp_path / "gate"
    gate.touch()
    monkeypatch.setenv("FAULTY_GATE", str(gate))
    arguments = [*cluster.collect, "--backend", "faulty", "--problem", SMALL]
    arguments += ["--variant", "default,fault=stall"]
    started, seen = [], {""}

    class Stalling:
        def start(self):
            command = [sys.executable, "-m", "kernwatch", *arguments]
            started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            return started[-1]

        def next_process(self):
            pid = cluster.wait_until(lambda: {gate.read_text()} - seen).pop()
            seen.add(pid)
            return psutil.Process(int(pid))

    Stalling.arguments, Stalling.gate = arguments, gate
    yield Stalling()
    for process in started:
        with process:
            process.kill()


def test_a_lost_worker_a_second_collector_and_a_stop(cli, cluster, stalling, tmp_path):
    workers = [cluster.add("same"), cluster.add("same")]
    cluster.ready()
    collector = stalling.start()

    first = stalling.next_process()
    assert sum(len(psutil.Process(worker.pid).children()) for worker in workers) == 1
    os.kill(first.ppid(), signal.SIGKILL)
    second = stalling.next_process()

    done = cli(*stalling.arguments, "--db", tmp_path / "other.duckdb", "--wait", 1, status=3)
    assert "Another collector has kept the cluster" in done.err

    collector.terminate()
    log = collector.communicate()[1]
    assert (collector.returncode, second.is_running()) == (3, False), log
    assert "1 card of MI300X" in log
    assert "is lost" in log
    assert "Traceback" not in log
    (run,) = cli("runs", "--format", "json").json()
    assert (run["state"], run["ok"]) == ("partial", 1)

    stalling.gate.unlink()
    cli(*stalling.arguments, "--resume", "--wait", 5)
    (resumed,) = cli("runs", "--format", "json").json()
    assert (resumed["run"], resumed["state"], resumed["kernels"], resumed["ok"]) == (
        (run["run"], "complete", 2, 2)
    )


@pytest.mark.slow
def test_a_kernel_that_kills_its_workers_ends_as_a_failure(cli, cluster, stalling, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    collector = stalling.start()
    assert "Waiting up to" in collector.stderr.readline()
    cluster.add("late", nanny=True)
    for _ in range(3):
        process = stalling.next_process()
        assert not {"OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"} & process.environ().keys()
        os.kill(process.ppid(), signal.SIGKILL)
    log = collector.stderr.read()
    assert collector.wait() == 0, log
    rows = cli("results", "--format", "json").json()
    assert {row["variant"]: (row["status"], row["reason"]) for row in rows} == {
        "default": ("ok", None),
        "fault=stall": ("run_failed", "3 workers were lost while they ran it"),
    }
