"""A verdict and a cause for each kernel of two sides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from kernwatch.analysis import cause, gate
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.differences import with_own_tools
from kernwatch.analysis.earlier_results import with_skipped_times, with_unreadable_files
from kernwatch.analysis.grid import (
    BUILT,
    FAILED,
    KERNEL,
    NOT_RUN,
    OK,
    STATES,
    SUSPECT,
    UNSUPPORTED,
    Grid,
    min_changes,
    muted,
)
from kernwatch.analysis.machine import MachineEvidence, MachineMove, canary_ratios, machine_move
from kernwatch.analysis.metrics import MetricMoves
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.run_noise import (
    TOO_LARGE_FOR_NOISE,
    Past,
    fit_past,
    shared_noise,
    stated_noise,
    with_noise,
)
from kernwatch.analysis.thresholds import thresholds
from kernwatch.model.alert_settings import AlertSettings

UNCLEAR_SCORE = 3.5
"""A move of this many times the noise is `unclear`, not `same`; so is any move of 10%."""
_UNCLEAR_MOVE = float(np.log(1.1))
_ABSENT = [NOT_RUN, UNSUPPORTED]
_GROUPED = ("slower", "faster", "worse", "broken", "fixed")


@dataclass(frozen=True)
class JudgingNote:
    """What a reader should know about how the kernels were judged."""

    kind: Literal[
        "only_built", "new_code", "short_history", "host_clock", "repeats", "clocks", "machine"
    ]
    # For each series of the grid, whether the note is about it.
    about: Array = field(repr=False, compare=False)
    machine: MachineEvidence | None = None

    @property
    def kernel_count(self) -> int:
        return int(self.about.sum())


@dataclass(frozen=True)
class Judged:
    """`rows` is indexed by the series of the grid."""

    pairs: Pairs
    machine: MachineMove
    rows: pd.DataFrame
    notes: list[JudgingNote]
    metrics: Sequence[MetricMoves] = ()


def judge_sides(
    grid: Grid, past: Grid | None, settings: AlertSettings, *, across_devices: bool = False
) -> Judged:
    """`grid` has two points, the base and the head; `past` has the nights up to the base."""
    grid = with_own_tools(with_skipped_times(grid, past), settings, past)
    pairs = Pairs.between(grid if across_devices else with_unreadable_files(grid), 0, 1)
    return _judge(pairs, fit_past(pairs, past, settings), settings, "machine" * across_devices)


def judge_variants(grid: Grid, base: str, head: str, settings: AlertSettings) -> Judged:
    """`grid` has one point. The rows are those of `head` that have a partner in `base`."""
    keys = list(grid.kernels[["problem", "backend"]].itertuples(index=False, name=None))
    variants = grid.kernels["variant"].to_numpy()
    partners = {keys[row]: row for row in np.flatnonzero(variants == base).tolist()}
    partner = np.array([partners.get(key, -1) for key in keys], int)
    paired = (variants == head) & (partner >= 0)
    clocks, times = grid.kernels["clock"].to_numpy(), grid.time[:, 0]
    base_us = np.where(paired & (clocks[partner] == clocks), times[partner], np.nan)
    only = np.zeros(len(keys), int)
    pairs = Pairs(grid, only, only, base_us, times, only, partner)
    judged = _judge(pairs, fit_past(pairs, None, settings), settings, "code")
    return replace(judged, rows=judged.rows[paired[judged.rows.index]])


def change_groups(
    judged: Judged, selected: Array, device: str
) -> Iterator[tuple[ChangeGroup, Array]]:
    """The groups among the `selected` rows, each with its rows."""
    pairs, every = judged.pairs, judged.rows.reindex(range(len(judged.pairs.move)))
    verdicts, causes = every["verdict"].to_numpy(), every["cause"].to_numpy()
    accepted = every["standing"].eq(gate.ACCEPTED).to_numpy(bool)
    among = np.zeros(len(verdicts), bool)
    among[selected] = True
    among &= ~np.isin(verdicts, ("added", "removed"))
    grouped = np.flatnonzero(
        among & np.isin(verdicts, ["broken"] if "metric" in every else _GROUPED)
    )
    for rows in cause.groups_of(pairs, grouped, verdicts, causes):
        verdict, why = verdicts[rows[0]], causes[rows[0]]
        peers = among & pairs.timed if verdict in ("slower", "faster") else among
        for own in filter(len, (rows[~accepted[rows]], rows[accepted[rows]])):
            group = cause.change_group(pairs, own, verdict, why, judged.machine, peers)
            yield replace(group, device=device), own


def _judge(pairs: Pairs, past: Past, settings: AlertSettings, given_cause: str) -> Judged:
    """Between devices or variants the cause is given, and a common move is the answer itself."""
    grid, smallest = pairs.grid, np.log1p(min_changes(pairs.grid.kernels, settings))
    pairs = with_noise(pairs, past)
    threshold = thresholds(pairs, past, smallest)
    moved = np.abs(pairs.move) >= threshold
    other_clock, spare = np.zeros((2, len(moved)), bool)
    doubts = {}
    if given_cause:
        machine = MachineMove(np.zeros(len(moved)))
        excused = pairs.same_code & (given_cause == "code")
        causes = np.where(moved & ~excused, given_cause, "noise")
    else:
        machine = machine_move(pairs, canary_ratios(grid), gating=True)
        repeated = ~grid.jittery & (
            np.minimum(pairs.base(grid.repeats), pairs.head(grid.repeats)) > 1
        )
        # Kernels that the machine moved together are no evidence that their code did.
        beyond = threshold
        if machine.evidence:
            beyond = thresholds(with_noise(machine.taken_out_of(pairs), past), past, smallest)
            threshold = np.where(machine.expected * pairs.move > 0, threshold, beyond)
            moved = np.abs(pairs.move) >= threshold
        causes = cause.causes_of(pairs, moved, repeated, beyond, machine)
        unexcused = gate.unexcused(pairs, machine, beyond)
        causes = np.where(moved & unexcused, np.where(pairs.new_code, "code", "unknown"), causes)
        too_noisy = unexcused & ~moved & (pairs.move >= np.maximum(TOO_LARGE_FOR_NOISE, smallest))
        # With nothing known to have changed, a history of such jumps is evidence.
        by_history = grid.imported & (pairs.noise < 2 * past.noise)
        too_noisy &= pairs.new_code | pairs.new_runtime | ~by_history
        other_clock, spare = gate.clock_rows(pairs)
        doubts = {
            gate.Unchecked.TOO_NOISY: too_noisy,
            gate.Unchecked.NO_RUNTIME: moved & gate.lacks_runtime(pairs, machine, beyond),
        }
    # On a host's clock the same code is often this far apart, so that proves nothing.
    verdicts = _verdicts(pairs, moved & ~(grid.jittery & (causes == "noise")), smallest)
    if given_cause:
        verdicts[(verdicts == "broken") & (pairs.head(grid.status) == UNSUPPORTED)] = "removed"
    verdicts[other_clock] = "unclear"
    failing = np.isin(verdicts, ("broken", "fixed"))
    causes = np.select(
        [failing, verdicts == "worse", ~pairs.timed],
        [cause.failure_causes(pairs), "code", "unknown"],
        causes,
    )
    outcomes = gate.outcomes(pairs, verdicts, causes, doubts, other_clock)
    is_muted = muted(grid, settings)
    head_status = np.array(STATES)[pairs.head(grid.status)]
    skipped = grid.measured & (head_status == "built") & pairs.unchanged
    rows = cause.row_table(pairs, np.arange(len(moved)), verdicts, causes, threshold).assign(
        code=pd.Series(np.select([pairs.same_code, pairs.new_code], [1, 2])).map(
            {1: "same", 2: "changed"}
        ),
        **outcomes,
        shared_noise=shared_noise(grid, past),
        muted=is_muted,
        regression=(outcomes["gate"] == gate.REGRESSION) & ~is_muted,
        base_status=np.array(STATES)[pairs.base(grid.status)],
        head_status=np.where(skipped, gate.IDENTICAL, head_status),
    )
    return Judged(pairs, machine, rows[~spare], list(_notes(pairs, past, machine)))


def _verdicts(pairs: Pairs, moved: Array, smallest: Array) -> Array:
    base, head = pairs.base(pairs.grid.status), pairs.head(pairs.grid.status)
    worked, works = np.isin(base, (OK, BUILT, SUSPECT)), np.isin(head, (OK, BUILT))
    failed, fails = np.isin(base, FAILED), np.isin(head, FAILED)
    unclear = np.maximum(np.minimum(UNCLEAR_SCORE * stated_noise(pairs), _UNCLEAR_MOVE), smallest)
    cases = {
        "slower": moved & (pairs.move > 0),
        "faster": moved & (pairs.move < 0),
        "broken": worked & (fails | (head == UNSUPPORTED)),
        "worse": pairs.faults != "",
        "fixed": failed & works & ~((head == BUILT) & pairs.same_code),
        "added": np.isin(base, _ABSENT) & ~np.isin(head, _ABSENT),
        "removed": np.isin(head, _ABSENT) & ~np.isin(base, _ABSENT),
        "same": (np.abs(pairs.move) < unclear)
        | (failed & fails)
        | np.isin(head, _ABSENT)
        | ((head == BUILT) & (pairs.unchanged if pairs.grid.measured else pairs.same_code)),
    }
    return np.select(list(cases.values()), list(cases), "unclear")


def _notes(pairs: Pairs, past: Past, machine: MachineMove) -> Iterator[JudgingNote]:
    grid = pairs.grid
    if not grid.measured and (grid.status == BUILT).any():
        yield JudgingNote("only_built", np.asarray((grid.status == BUILT).any(axis=1)))
        yield JudgingNote("new_code", pairs.new_code)
    yield JudgingNote("short_history", pairs.timed & np.isnan(past.noise))
    yield JudgingNote("host_clock", pairs.timed & grid.jittery)
    yield JudgingNote("repeats", np.asarray((grid.repeats > 1).any(axis=1)))
    yield JudgingNote("clocks", grid.kernels.duplicated(KERNEL, keep=False).to_numpy())
    for backend, why in machine.evidence.items():
        yield JudgingNote("machine", grid.backends == backend, why)


def notes_on(judged: Judged, selected: Array) -> list[JudgingNote]:
    """Those that are about any of the `selected` rows, and then only about these."""
    notes = (replace(note, about=note.about[selected]) for note in judged.notes)
    return [note for note in notes if note.kernel_count]
