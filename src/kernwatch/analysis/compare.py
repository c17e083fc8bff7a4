"""A verdict and a cause for each kernel of two sides."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernwatch.analysis import cause, gate
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.grid import (
    BUILT,
    FAILED,
    IDENTICAL,
    NOT_RUN,
    OK,
    STATES,
    SUSPECT,
    UNSUPPORTED,
    Grid,
    muted,
    with_skipped_times,
)
from kernwatch.analysis.machine import MachineMove, canary_ratios, machine_move
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.thresholds import TOO_LARGE_FOR_NOISE, Past, ratio_noise, recall, thresholds
from kernwatch.model.alert import AlertSettings
from kernwatch.model.metric import count_of

DOUBTFUL = 3
"""A move of this many times the noise is `unclear`, not `same`; so is any move of 10%."""
_DOUBTFUL_MOVE = float(np.log(1.1))
_ABSENT = [NOT_RUN, UNSUPPORTED]
_TELLING = ("slower", "faster", "worse", "broken", "fixed")


@dataclass(frozen=True)
class Judged:
    """`rows` is indexed by the series of the grid."""

    pairs: Pairs
    machine: MachineMove
    rows: pd.DataFrame
    notes: list[str]


def judge_sides(
    grid: Grid, past: Grid | None, settings: AlertSettings, *, across_devices: bool = False
) -> Judged:
    """`grid` has two points, the base and the head; `past` has the nights up to the base."""
    grid = with_skipped_times(grid, past)
    first = np.zeros(len(grid.kernels), int)
    pairs = Pairs(grid, first, first + 1, grid.time[:, 0], grid.time[:, 1], first)
    return _judge(pairs, recall(pairs, past, settings), settings, "machine" * across_devices)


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
    judged = _judge(pairs, recall(pairs, None, settings), settings, "code")
    return replace(judged, rows=judged.rows[paired[judged.rows.index]])


def findings(judged: Judged, selected: Array, device: str) -> Iterator[tuple[ChangeGroup, Array]]:
    """The groups among the `selected` rows, each with its rows."""
    pairs, every = judged.pairs, judged.rows.reindex(range(len(judged.pairs.move)))
    verdicts, causes = every["verdict"].to_numpy(), every["cause"].to_numpy()
    among = np.zeros(len(verdicts), bool)
    among[selected] = True
    among &= ~np.isin(verdicts, ("added", "removed"))
    telling = np.flatnonzero(among & np.isin(verdicts, _TELLING))
    for rows in cause.groups_of(pairs, telling, verdicts, causes):
        verdict = verdicts[rows[0]]
        peers = among & pairs.timed if verdict in ("slower", "faster") else among
        finding = cause.describe(pairs, rows, verdict, causes[rows[0]], judged.machine, peers)
        yield replace(finding, device=device), rows


def _judge(pairs: Pairs, past: Past, settings: AlertSettings, given_cause: str) -> Judged:
    """Between devices or variants the cause is given, and a common move is the answer itself."""
    grid, smallest = pairs.grid, float(np.log1p(settings.min_change))
    pairs = replace(pairs, noise=ratio_noise(pairs, past))
    threshold = thresholds(pairs, past, smallest)
    moved = np.abs(pairs.move) >= threshold
    too_noisy, other_clock, spare = np.zeros((3, len(moved)), bool)
    if given_cause:
        machine = MachineMove(np.zeros(len(moved)), {}, None)
        excused = pairs.same_code & (given_cause == "code")
        causes = np.where(moved & ~excused, given_cause, "noise")
    else:
        machine = machine_move(pairs, canary_ratios(grid), gating=True)
        repeated = ~grid.jittery & (
            np.minimum(pairs.base(grid.repeats), pairs.head(grid.repeats)) > 1
        )
        causes = cause.causes_of(pairs, moved, repeated, threshold, machine)
        unexcused = gate.unexcused(pairs, machine, threshold)
        causes = np.where(moved & unexcused, np.where(pairs.new_code, "code", "unknown"), causes)
        too_noisy = unexcused & ~moved & (pairs.move >= max(TOO_LARGE_FOR_NOISE, smallest))
        other_clock, spare = gate.clock_rows(pairs)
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
    outcomes = gate.outcomes(pairs, verdicts, causes, too_noisy, other_clock)
    silent = muted(grid, settings)
    head_status = np.array(STATES)[pairs.head(grid.status)]
    skipped = grid.measured & (head_status == "built") & pairs.unchanged
    rows = cause.row_table(pairs, np.arange(len(moved)), verdicts, causes, threshold).assign(
        code=pd.Series(np.select([pairs.same_code, pairs.new_code], [1, 2])).map(
            {1: "same", 2: "changed"}
        ),
        **outcomes,
        muted=silent,
        regression=(outcomes["gate"] == gate.REGRESSION) & ~silent,
        base_status=np.array(STATES)[pairs.base(grid.status)],
        head_status=np.where(skipped, IDENTICAL, head_status),
    )
    rows["reason"] = rows["reason"].mask(other_clock & (head_status == "ok"), gate.OTHER_CLOCK)
    return Judged(pairs, machine, rows[~spare], list(_notes(pairs, past, machine)))


def _verdicts(pairs: Pairs, moved: Array, smallest: float) -> Array:
    base, head = pairs.base(pairs.grid.status), pairs.head(pairs.grid.status)
    worked, works = np.isin(base, (OK, BUILT, SUSPECT)), np.isin(head, (OK, BUILT))
    failed, fails = np.isin(base, FAILED), np.isin(head, FAILED)
    doubtful = np.clip(DOUBTFUL * pairs.noise, smallest, max(_DOUBTFUL_MOVE, smallest))
    cases = {
        "slower": moved & (pairs.move > 0),
        "faster": moved & (pairs.move < 0),
        "broken": worked & (fails | (head == UNSUPPORTED)),
        "worse": pairs.faults != "",
        "fixed": failed & works & ~((head == BUILT) & pairs.same_code),
        "added": np.isin(base, _ABSENT) & ~np.isin(head, _ABSENT),
        "removed": np.isin(head, _ABSENT) & ~np.isin(base, _ABSENT),
        "same": (np.abs(pairs.move) < doubtful)
        | (failed & fails)
        | np.isin(head, _ABSENT)
        | ((head == BUILT) & (pairs.unchanged if pairs.grid.measured else pairs.same_code)),
    }
    return np.select(list(cases.values()), list(cases), "unclear")


def _notes(pairs: Pairs, past: Past, machine: MachineMove) -> Iterator[str]:
    grid = pairs.grid
    if not grid.measured and (grid.status == BUILT).any():
        yield "Kernels that were only built have no times."
        if changed := int(pairs.new_code.sum()):
            yield f"The code of {count_of(changed, 'kernel')} changed."
    if guessed := int((pairs.timed & np.isnan(past.noise)).sum()):
        yield (
            f"With too little history, the noise of {count_of(guessed, 'kernel')} is judged from "
            "kernels of like size in these runs."
        )
    if (pairs.timed & grid.jittery).any():
        yield "Times on a host's clock move a lot between runs, so only large changes show."
    if (grid.repeats > 1).any():
        yield "Repeats count once, as the median of the runs that have the newest fingerprint."
    if grid.kernels.duplicated(["problem", "backend", "variant"]).any():
        yield "Some kernels were timed on different clocks; such times are never compared."
    yield from (f"The machine moved. {why}" for why in machine.evidence.values())
