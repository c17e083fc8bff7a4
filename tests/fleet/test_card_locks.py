"""A cluster's workers lock their cards like any command on their machine."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from kernwatch.runner.measure.cards import lock_cards
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.lane import card_for
from made_up import gemm


def test_workers_wait_for_a_local_command_and_take_turns_on_one_cpu(cli, cluster):
    cards = [replace(cpu_card(), uuid=name) for name in ("left", "right")]
    home = {card_for(gemm(size, "f32"), cards).uuid: gemm(size, "f32") for size in range(8, 20)}
    for card in cards:
        cluster.add(card.uuid)
    cluster.ready()
    command = [sys.executable, "-m", "kernwatch", *cluster.collect, "--backend", "torch"]
    command += ["--problem", ",".join(home.values()), "--time-budget", "1h"]

    def waiting_collector():
        process = cleanup.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        )
        cleanup.callback(process.kill)
        assert any("Waiting for CPU" in line and "(process " in line for line in process.stderr)
        return process

    with ExitStack() as cleanup:
        with lock_cards([cpu_card()], pytest.fail):
            first = waiting_collector()
            first.send_signal(signal.SIGALRM)  # The alarm that the hour's end would ring.
            assert "before anything was measured" in first.stderr.read()
            second = waiting_collector()
        log = second.stderr.read()
        assert second.wait() == 0 and "2 ok" in log, log
    with lock_cards([cpu_card()], pytest.fail):
        assert [run["state"] for run in cli("runs", "--format", "json").json()] == ["complete"]
