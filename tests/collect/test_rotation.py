"""Short nights take the least recently measured kernels first, and between them measure all.

No test waits for a clock: a budget runs out when a given number of kernels has been measured.
"""

from dataclasses import replace
from itertools import groupby

import pytest

from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.ops import kernel_of, parse_problem
from kernwatch.runner.build.backlog import Backlog
from kernwatch.runner.build.pool import Build
from kernwatch.runner.measure.lane import Lane, card_for
from kernwatch.runner.progress import Budget, OutOfTime
from kernwatch.store import queries
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows import jobs
from kernwatch.workflows.night import MAX_AGES, Rotation, oldest_first
from made_up import gemm, run

PROBLEMS = [gemm(size, "f32") for size in range(8, 38)]
PLAN = [Kernel(parse_problem(p), b) for b in ("iree", "torch", "triton") for p in PROBLEMS]
CARDS = [Card("MI300X", "gfx942", index, f"card-{index}") for index in range(3)]
REVISION = run("tonight", []).run.revision


def stored(kernels, day, status="ok", **header):
    values = {"time_us": 1.0, "clock": "profiler"} if status == "ok" else {}
    results = [Measurement.of(kernel, status, **values) for kernel in kernels]
    return run(f"c{day}", results, day, **{"device": "MI300X"} | header)


def rotation_of(db, cards=CARDS[:1]):
    return Rotation(Store(db), "MI300X", lambda problem: card_for(problem, cards))


def workers(kernels):
    return len(list(groupby(kernels, lambda kernel: kernel.backend)))


def test_never_measured_comes_first_then_the_oldest_and_a_failure_counts(db):
    new, old, failed = PLAN[70], PLAN[40], PLAN[0]
    rest = [kernel for kernel in PLAN if kernel not in (new, old, failed)]
    # The oldest run arrives last.
    ingest(Store(db), [stored([failed], 3, "timeout"), stored(rest, 2), stored([old, *rest], 1)])
    order = rotation_of(db).order(REVISION, PLAN)
    assert (order[:2], set(order[2:-1]), order[-1]) == ([new, old], set(rest), failed)
    assert workers(order) == 5


def test_after_a_whole_night_the_order_is_the_plans(db):
    assert rotation_of(db).order(REVISION, PLAN) == PLAN
    ingest(Store(db), [stored(PLAN[:5], 1), stored(PLAN, 2)])
    assert rotation_of(db).order(REVISION, PLAN) == PLAN


@pytest.mark.parametrize(
    "other",
    [
        {"project": "triton"},
        {"branch": "topic"},
        {"pull_request": 7},
        {"device": "H100"},
        {"kind": "imported"},
        "hidden",
    ],
)
def test_only_visible_runs_of_this_line_count(db, cli, other):
    data = stored(PLAN[:1], 1)
    if other == "hidden":
        ingest(Store(db), [data])
        assert rotation_of(db).order(REVISION, PLAN)[-1] == PLAN[0]
        cli("hide", data.run.id, "--reason", "A hot day.")
    else:
        in_header = other.keys() <= {"device", "kind"}
        change = other if in_header else {"revision": replace(data.run.revision, **other)}
        ingest(Store(db), [replace(data, run=replace(data.run, **change))])
    assert rotation_of(db).order(REVISION, PLAN) == PLAN


def test_many_ages_do_not_make_workers_thrash():
    by_turns = sorted(PLAN, key=lambda kernel: kernel.problem.id)
    order = oldest_first(PLAN, {kernel.key: age for age, kernel in enumerate(by_turns)})
    assert order[:MAX_AGES] == by_turns[:MAX_AGES] and set(order) == set(PLAN)
    assert workers(order) <= MAX_AGES + 2


@pytest.mark.parametrize("cards", [CARDS[:1], CARDS])
def test_short_nights_cover_everything_again_and_again_around_kernels_that_hang(
    db, cards, monkeypatch
):
    hanging, fits = {PLAN[0], PLAN[44]}, 30 // len(cards)
    nights = []
    for day in range(1, 19):
        rotation, queues = rotation_of(db, cards), {card: [] for card in cards}
        for kernel in rotation.order(REVISION, PLAN):
            queues[card_for(kernel.problem.id, cards)].append(kernel)
        nights.append(measured := [])
        for queue in queues.values():
            measured += queue[: min([fits, *(queue.index(k) for k in hanging if k in queue)])]
        if measured:
            ingest(Store(db), [stored(measured, day)])
        monkeypatch.setattr(queries, "now", lambda day=day: f"2025-01-{day:02}T03:00:00Z")
        rotation.record_unfinished()
    for first in range(len(nights) - 7):
        assert set().union(*nights[first : first + 8]) == set(PLAN) - hanging


def test_a_librarys_kernels_do_not_overtake_unbuilt_ones(tmp_path):
    def build(batch):
        """One compiled kernel a batch."""
        kernels = batch.kernels
        late = [kernel for kernel in kernels if kernel.backend == "iree"][1:]
        entries = [Measurement.of(kernel, "built") for kernel in kernels if kernel not in late]
        return Build("gfx942", entries, tmp_path)

    order = [PLAN[30], PLAN[0], PLAN[1], PLAN[31]]
    waiting = Backlog(order, build, Budget(3600))
    batches = [[kernel_of(entry) for entry in waiting.build_next().entries] for _ in range(2)]
    assert (batches, waiting.kernels) == ([order[:2], order[2:]], [])


@pytest.fixture
def night(cli, monkeypatch, tmp_path):
    """Collects until `fits` kernels are measured, and gives the problems of the stored run."""
    measure, output = Lane.measure, tmp_path / "runs.jsonl"

    def collect(*options, fits, budget=("--time-budget", "1h"), status=0):
        started = []

        def until_the_budget_ends(lane, entry):
            started.append(entry)
            if len(started) > fits:
                raise OutOfTime
            return measure(lane, entry)

        monkeypatch.setattr(Lane, "measure", until_the_budget_ends)
        monkeypatch.setattr(Lane, "checkpoint", lambda *_: None)  # For speed.
        command = ["collect", "--device", "cpu", "--commit", "abcd1234", "--output", output]
        collect.said = cli(*command, *budget, *options, status=status).err
        if status == 0:
            collect.data = read_run_file(output)[-1]
            return [PROBLEMS.index(result.problem) for result in collect.data.measurements]
        return None

    return collect


def test_collect_rotates_only_with_a_budget(night):
    torch = ["--backend", "torch", "--problem", ",".join(PROBLEMS[:5])]
    assert night(*torch, fits=2) == [0, 1]
    night(*torch, fits=0, status=3)  # Kernel 2 outlasts a whole night.
    assert night(*torch, fits=3) == [3, 4, 0]
    assert night(*torch, "--resume", fits=1) == [3, 4, 0, 1]
    assert night(*torch, fits=5, budget=()) == [0, 1, 2, 3, 4]


def test_a_budget_shorter_than_the_builds_still_measures_everything(night, monkeypatch):
    # Half of the budget is always over, so each batch ends with its first build.
    monkeypatch.setattr(jobs, "Backlog", lambda *given, **_: Backlog(*given[:2], Budget(0)))
    iree = ["--backend", "iree", "--problem", ",".join(PROBLEMS[:3]), "--cold", "--jobs", 1]
    assert night(*iree, fits=1) == [0]
    assert (night.data.complete, night.data.run.planned) == (False, 3)
    assert night.said.count("Building 1 kernel took") == 2
    assert night(*iree, fits=3) == [1, 2, 0]
    assert night.data.complete and night.said.count("Building 1 kernel took") == 3
    assert {result.status for result in night.data.measurements} == {"ok"}
