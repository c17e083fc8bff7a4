"""Builds on workers that go silent or die, and for a collector that is killed."""

import signal
import subprocess
import sys

import psutil
import pytest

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
