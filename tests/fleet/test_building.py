"""Builds on workers that go silent or die, and for a collector that is killed."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from kernwatch.model.metric import Metric

QUICK_TO_GIVE_UP = """
from kernwatch.cli.main import main
from kernwatch.runner.fleet import cluster
cluster._SILENT_SECONDS = 10
main()
"""
HANGING = ["--backend", "faulty", "--variant", "fault=build_hang"]
HANGING += ["--problem", "gemm-8x8x8-nn-f32-f32-f32"]


@pytest.mark.slow
def test_a_build_moves_on_from_a_silent_worker_and_ends_with_its_collector(faulty, cluster):
    def compiling(host):
        cluster.wait_until(lambda: cluster.builds(host))
        (child,) = psutil.Process(workers[host].pid).children()
        return child

    workers = {"builder": cluster.add("builder", gpus=0), "card": cluster.add("card")}
    cluster.ready()
    command = [sys.executable, "-c", QUICK_TO_GIVE_UP, *cluster.collect, *HANGING]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as collector:
        try:
            compiling("builder")
            workers["builder"].send_signal(signal.SIGSTOP)
            second = compiling("card")
        finally:
            collector.kill()
        assert "was lost while it built" in collector.stderr.read()
    cluster.wait_until(lambda: not second.is_running())


def test_the_collectors_cache_does_not_serve_a_build_with_other_metrics(
    faulty, cli, cluster, monkeypatch
):
    cluster.add("only")
    cluster.ready()
    command = [*cluster.collect, *HANGING[:2], "--variant", "fault=build_none", *HANGING[4:]]
    assert "0 were cached" in cli(*command).err
    shutil.rmtree(workers_cache := cluster.folder / "only/kernwatch/builds")
    assert "1 was cached" in cli(*command).err
    shutil.rmtree(workers_cache)
    monkeypatch.setattr("faulty_backend.Faulty.metrics", [Metric("size", "B")])
    assert "0 were cached" in cli(*command).err
