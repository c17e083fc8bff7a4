"""Several cards. Each is this machine's CPU under another id, with real workers."""

from collections import Counter
from dataclasses import replace

import pytest

from kernwatch.errors import JobError
from kernwatch.model.run import Checkpoint, Measurement
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.lane import CardLost, LaneContext, Scheduler, card_for
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from made_up import gemm

CARDS = [replace(cpu_card(), index=i, uuid=f"card-{i}", compute_units=1) for i in range(5)]
# torch refuses to open it.
DEAD = replace(CARDS[2], compute_units=0)


def test_a_problem_keeps_its_card_unless_that_card_goes():
    problems = [gemm(size) for size in range(1, 1001)]
    before = {problem: card_for(problem, CARDS) for problem in problems}
    assert min(Counter(before.values()).values()) > 150
    renumbered = [replace(card, index=i) for i, card in enumerate(CARDS[1:])]
    moved = {p for p in problems if card_for(p, renumbered).uuid != before[p].uuid}
    assert moved == {p for p in problems if before[p] == CARDS[0]}


def test_partitions_that_share_a_uuid_share_the_work():
    partitions = [replace(card, uuid="same") for card in CARDS]
    assert len({card_for(gemm(size), partitions) for size in range(1, 100)}) == 5


def measure_on(cards, problems, tmp_path, chosen=None):
    recorded = []
    shared = LaneContext(Toolchains(chosen or {}, print), tmp_path, timeout=120)
    entries = [Measurement(problem=p, backend="torch", status="built") for p in problems]
    Scheduler(cards, shared, recorded.append, Progress()).run(entries)
    return recorded


@pytest.mark.slow
def test_a_dead_card_hands_its_work_on(tmp_path):
    cards, problems = [*CARDS[:2], DEAD], [gemm(size, "f32") for size in range(1, 10)]
    assert {card_for(problem, cards) for problem in problems} == set(cards)
    recorded = measure_on(cards, problems, tmp_path)
    results = [item for item in recorded if isinstance(item, Measurement)]
    assert sorted((r.problem, r.status, r.card) for r in results) == [
        (problem, "ok", card_for(problem, CARDS[:2]).uuid) for problem in problems
    ]
    checkpoints = {(item.card, item.phase) for item in recorded if isinstance(item, Checkpoint)}
    assert checkpoints >= {(c.uuid, phase) for c in CARDS[:2] for phase in ("start", "end")}


def test_losing_the_last_card_ends_the_run(tmp_path):
    with pytest.raises(JobError, match="cannot be used"):
        measure_on([DEAD], [gemm(8)], tmp_path)


def test_a_broken_toolchain_is_not_taken_for_a_dead_card(tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 'no torch here'\nexit 1\n")
    python.chmod(0o755)
    recorded = measure_on(CARDS[:1], [gemm(8), gemm(9)], tmp_path, {"torch": str(python)})
    assert [(r.status, r.reason.endswith("no torch here")) for r in recorded] == [
        ("run_failed", True)
    ] * 2


def test_the_given_order_outlasts_changes_of_backend_and_a_lost_card(tmp_path):
    class Recording(Scheduler):
        def _serve(self, lane):
            if lane.card == CARDS[1]:
                self._fail_over(lane, CardLost("gone"))

    backends = ["torch", "iree", "torch"]
    entries = [
        Measurement(problem=gemm(size), backend=backends[size // 10], status="built")
        for size in range(1, 30)
    ]
    scheduler = Recording(CARDS[:2], LaneContext(None, tmp_path, 1), None, Progress())
    scheduler.run(entries)
    in_flight, *waiting = scheduler._queues[CARDS[0]]
    assert waiting == [entry for entry in entries if entry != in_flight]
