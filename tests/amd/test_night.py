"""`collector/run.py` on eight gfx942 cards: real builds, and IREE's real HIP driver."""

from itertools import groupby

import pytest

from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import Card
from kernwatch.runner.measure.lane import card_for

pytestmark = pytest.mark.usefixtures("forking")


def spread(machine, cards, wanted=None):
    """A problem for each entry of `wanted`, which goes to that card when `cards` are used."""
    offered = [Card("any", "gfx942", uuid=machine.uuids[card]) for card in cards]
    candidates = (f"gemm-{m}x32x48-nt-f32-f32-f32" for m in range(16, 1024))
    return [
        next(one for one in candidates if card_for(one, offered).uuid == machine.uuids[card])
        for card in wanted or cards
    ]


def sizes(problem):
    """As they stand in the name of a launch."""
    return f"_{problem.split('-')[1]}_"


def ran_on(machine, result):
    """The physical cards that got this kernel's launches."""
    mark = "main_dispatch" if result.backend == "iree" else "mm.default_torch.float32"
    launches = machine.logged("launch")
    return {
        one.card for one in launches if sizes(result.problem) in one.detail and mark in one.detail
    }


def require_right_cards(machine, data, cards):
    """Each result names the one card that ran it, and no worker reached for another card."""
    for result in data.measurements:
        assert ran_on(machine, result) == {machine.uuids.index(result.card)}
    assert {result.card for result in data.measurements} == {machine.uuids[card] for card in cards}
    assert not machine.logged("peer")


def outcomes(data):
    return sorted((one.problem, one.backend, one.status, one.clock) for one in data.measurements)


def all_ok(problems, **clocks):
    return sorted((problem, name, "ok", clocks[name]) for problem in problems for name in clocks)


def test_a_night_on_eight_cards(machine, cli, system_rocm):
    """Beside a system ROCm of another version, and with one kernel that computes nothing."""
    *problems, idle = spread(machine, range(8), [*range(8), 0])
    variables = {"LD_LIBRARY_PATH": system_rocm, "STAND_IN_IDLE": sizes(idle)}
    data, _ = machine.night([*problems, idle], "iree", "--gpus", "0-7", **variables)
    assert data.complete
    wrong = idle, "iree", "wrong", None
    assert outcomes(data) == sorted([*all_ok(problems, iree="profiler"), wrong])
    require_right_cards(machine, data, range(8))
    assert not machine.logged("race")
    assert {point.card for point in data.checkpoints if point.canaries_us} == set(machine.uuids)
    stored = {row["problem"]: row for row in cli("results", "--format", "json").json()}
    assert stored[idle]["time_us"] is None
    for row in (stored[problem] for problem in problems):
        # One launch, without the flush, the output's copy or the check.
        assert (row["time_us"], row["suspect"]) == (7, None)
        (name,) = row["device_kernels"]
        assert name.startswith("main_dispatch_0") and sizes(row["problem"]) in name
        assert row["codegen"]["vgprs"] > 0


@pytest.mark.parametrize(
    ("masks", "gpus", "cards", "backends"),
    [
        ({}, "3-7", [3, 4, 5, 6, 7], "iree,torch"),
        (
            {"ROCR_VISIBLE_DEVICES": "7,6,5,4", "HIP_VISIBLE_DEVICES": "3,0,2"},
            "1-2",
            [7, 5],
            "iree",
        ),
        ({"CUDA_VISIBLE_DEVICES": "6,2"}, "1", [2], "iree"),
        (
            {"HIP_VISIBLE_DEVICES": "GPU-57a2d12000000005", "CUDA_VISIBLE_DEVICES": "1"},
            "0",
            [5],
            "iree,rocblas,hipblaslt",
        ),
    ],
    ids=["no mask", "rocr and hip", "cuda", "uuid"],
)
def test_kernels_run_on_the_cards_that_were_asked_for(machine, masks, gpus, cards, backends):
    used = sorted({cards[0], cards[-1]})
    data, _ = machine.night(spread(machine, cards, used), backends, "--gpus", gpus, **masks)
    assert [card.uuid for card in data.run.cards] == [machine.uuids[card] for card in cards]
    assert {result.status for result in data.measurements} == {"ok"}
    require_right_cards(machine, data, used)


def test_a_lost_card_hands_its_work_on(machine):
    problems = spread(machine, [2, 5], [2, 2, 2, 5])
    data, said = machine.night(problems, "iree", "--gpus", "2,5", STAND_IN_FATAL=sizes(problems[1]))
    assert "GPU 2 is lost" in said
    assert "GPU 5 is lost" not in said
    assert data.complete
    assert outcomes(data) == all_ok(problems, iree="profiler")
    cards = {result.problem: machine.uuids.index(result.card) for result in data.measurements}
    assert [cards[problem] for problem in problems] == [2, 5, 5, 5]


def test_a_card_that_leaves_the_bus_does_not_lend_its_name_to_the_next(machine):
    """Its ordinal now means card 3, which was not asked for."""
    problems = spread(machine, [0, 2], [2, 2])
    faults = {"STAND_IN_FATAL": sizes(problems[0]), "STAND_IN_UNPLUG": 1}
    data, said = machine.night(problems, "iree", "--gpus", "0,2", **faults)
    assert "GPU 2 is lost" in said
    assert outcomes(data) == all_ok(problems, iree="profiler")
    assert {result.card for result in data.measurements} == {machine.uuids[0]}
    assert 3 not in {launch.card for launch in machine.logged("launch")}


@pytest.mark.parametrize("clock", ["events", "host"])
def test_another_clock_opens_no_profile(machine, clock):
    problems = spread(machine, [0])
    data, _ = machine.night(problems, "iree,torch", "--clock", clock)
    assert outcomes(data) == all_ok(problems, iree="host", torch=clock)
    assert not machine.logged("profile")


def test_a_profiler_that_crashes_at_its_start_costs_no_card(machine):
    problems = spread(machine, [0, 1], [1, 1])
    data, said = machine.night(problems, "iree,torch", "--gpus", "0-1", STAND_IN_CRASH="start")
    assert machine.logged("profile")
    assert "is lost" not in said
    assert outcomes(data) == all_ok(problems, iree="host", torch="events")
    assert not any(result.suspect for result in data.measurements)
    require_right_cards(machine, data, [1])


def test_a_profiler_that_crashes_on_one_kernel_keeps_timing_the_rest(machine):
    problems = spread(machine, [0], [0, 0, 0])
    data, said = machine.night(problems, "iree", STAND_IN_CRASH=sizes(problems[1]))
    assert "is lost" not in said
    # A suspect time stays in its series, under the series' clock, and says where it is from.
    assert outcomes(data) == all_ok(problems, iree="profiler")
    first, crashed, last = sorted(data.measurements, key=lambda one: problems.index(one.problem))
    assert "host clock" in crashed.suspect
    assert not crashed.device_kernels
    assert [(one.time_us, one.suspect) for one in (first, last)] == [(7, None)] * 2


def test_a_profiler_that_crashes_on_kernel_after_kernel_is_given_up(machine):
    problems = spread(machine, [0], [0] * 5)
    data, said = machine.night(problems, "iree", STAND_IN_CRASH="main_dispatch")
    clocks = [(one.status, one.clock, bool(one.suspect)) for one in data.measurements]
    assert clocks == [("ok", "profiler", True)] * 3 + [("ok", "host", False)] * 2
    assert "since the profiler crashes" in said


def test_interleaving_moves_both_sides_off_a_profiler_that_crashes(machine):
    (problem,) = spread(machine, [0])
    program = f"""
from pathlib import Path
from kernwatch.runner.measure.cards import visible_gpus
from kernwatch.runner.measure.interleave import Binary, Interleaver
from kernwatch.model.run import Measurement
from kernwatch.settings import load_settings
passed = load_settings().passed_names
side = Binary(Measurement(problem={problem!r}, backend="torch", status="built"), Path())
with Interleaver(visible_gpus(passed)[2], timeout=120, pass_env=passed) as timer:
    base, head, ratio = timer.compare(side, side, 0.05)
print(base.result.clock, head.result.clock, ratio.verdict(0.05))"""
    done = machine.python("-c", program, STAND_IN_CRASH=sizes(problem))
    assert done.stdout.split() == ["events", "events", "same"]


# The collector on a host with cores to spare. IREE builds only once the card has been unlocked.
_OVERLAPPING = """
import time
from kernwatch.cli.main import main
from kernwatch.runner.build import backlog, pool
from kernwatch.runner.measure import cards, host

backlog.LOOK_UP_SECONDS = 0.5
host.affordable_jobs = lambda: 8
host.gpu_evidence = lambda: {"amd": "/dev/kfd"}
build = pool.Pool.run

def late(self, kernels):
    for wanted in (True, False):
        while any(cards.lock_folders()[0].glob("kernwatch-gpu-*")) != wanted:
            time.sleep(0.05)
    build(self, kernels)

pool.Pool.run = late
main(command=["collect"])
"""


def test_a_library_is_timed_during_the_builds_and_the_card_is_free_while_they_last(
    machine, tmp_path
):
    problems, file = spread(machine, [0], [0, 0]), tmp_path / "overlapped.jsonl"
    selection = "--problem", ",".join(problems), "--backend", "iree,torch", "--commit", "abcdef1"
    machine.python("-c", _OVERLAPPING, *selection, "--output", file)
    (data,) = read_run_file(file)
    assert data.complete and data.run.planned == 4
    assert [result.backend for result in data.measurements] == ["torch", "torch", "iree", "iree"]
    assert outcomes(data) == all_ok(problems, iree="profiler", torch="profiler")
    # One worker at a time: the spare one launched nothing before its turn.
    launchers = [launch.pid for launch in machine.logged("launch")]
    assert len(list(groupby(launchers))) == len(set(launchers))


def test_a_signal_ends_the_builds_in_the_background_and_keeps_what_was_timed(machine, cli):
    # The signal comes once the library is timed, as the collector starts to wait for a slow build.
    slow = "import os; os.kill(os.getpid(), 15); self._config.stop.wait(); build(self, kernels)"
    script = _OVERLAPPING.replace("    build(self, kernels)", f"    {slow}")
    selection = "--problem", spread(machine, [0])[0], "--backend", "iree,torch"
    done = machine.python("-c", script, *selection, "--commit", "abcdef1", status=3)
    assert "Stopped by SIGTERM" in done.stderr
    (run,) = cli("runs", "--format", "json").json()
    assert (run["ok"], run["planned"]) == (1, 2) and run["state"] != "complete"
