"""What nearly all series of a machine did: bad spells that passed, and shifts that stayed."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise, product

import numpy as np

from kernwatch.analysis.arrays import Array, filled, median, median_of_three, members, quantile
from kernwatch.analysis.detect.levels import MIN_RUN, cost
from kernwatch.analysis.detect.noise import MIN_SERIES
from kernwatch.analysis.detect.types import NEARLY_ALL, Change, Inputs, MachineShift

LASTING = 5
"""Nights that a move of a whole machine must last, since bad spells last up to four."""
LONGEST_SPELL = 14
"""A move of several families that is undone within this many nights is a long bad spell."""
UNUSUAL = 4
"""How many times its usual jump the median series must make, to start or end a spell."""
WINDOW = 9
ALIKE = 0.25
"""How far a series' move may differ from the common one, as a share of it."""
SAMPLE = 500
SMALLEST = 0.01


@dataclass(frozen=True, eq=False)
class BroadMove:
    """A move of nearly all `rows`, with each one's log level around it (NaN if unmeasured)."""

    rows: Array
    night: int
    before: Array
    after: Array
    size: float
    alike: bool
    """All moved by about the same factor, as they do when the machine is the cause."""
    lasted: bool


@dataclass(frozen=True)
class CohortMoves:
    """What the series `rows` of one machine did together."""

    rows: Array
    offsets: Array
    """By night, how far off the machine was during a spell, else 0."""
    spells: list[tuple[BroadMove, BroadMove]]
    """The start and the end of each spell that is long enough to look like a level."""
    shifts: list[BroadMove]


class _Cohort:
    """The log times of a machine's series on the nights when most ran, less the moves found."""

    def __init__(self, inputs: Inputs, rows: Array, swaps: Array, noise: Array) -> None:
        self.rows, self.noise = rows, noise[rows]
        self.sample = slice(None, None, len(rows) // SAMPLE + 1)
        logs = inputs.logs[rows]
        sample = logs[self.sample]
        self.nights = np.flatnonzero(2 * np.isfinite(sample).sum(axis=0) > _active(sample))
        self.logs = logs[:, self.nights]
        kinds = np.where(inputs.control[rows], -1, inputs.group[rows])
        self.kinds = kinds if kinds.min() < kinds.max() else None
        self.swapped = (swaps[rows].mean(axis=0) > 0.25)[self.nights]
        self.excused = self.swapped | inputs.all_rebuilt(rows)[self.nights]

        jumps = np.diff(self.logs[self.sample], axis=1, prepend=np.float32(np.nan)).T
        self.jump = filled(median(jumps))
        count = np.isfinite(jumps).sum(axis=1).clip(1)
        along = (jumps * self.jump[:, None] > 0).sum(axis=1) / count
        usual = filled(quantile(np.abs(self.jump)[None], 0.5, lower=True))
        self.least = max(SMALLEST / 2, UNUSUAL * float(usual[0]))
        self.broad = (along >= NEARLY_ALL) & ~self.swapped

    @property
    def clear(self) -> Array:
        """The nights on which nearly all series jumped one way, and much further than usual."""
        clear: Array = self.broad & (np.abs(self.jump) >= self.least)
        return clear

    def since(self, night: int, later: slice) -> Array:
        """The median series' move from `night` to each `later` one."""
        sample = self.logs[self.sample]
        return filled(median((sample[:, later] - sample[:, night, None]).T))

    def move(self, first: int, at: int, stop: int, size: float) -> BroadMove | None:
        """The move by `size` from the nights since `first` to those since `at`, if broad."""
        before, after = median(self.logs[:, first:at]), median(self.logs[:, at:stop])
        error = 1.25 * self.noise * np.sqrt(1 / (at - first) + 1 / (stop - at))
        if not _is_broad(after - before, size, error, self.kinds):
            return None
        misfit = np.abs(after - before - size) - ALIKE * abs(size) - 2 * error
        alike = bool(np.mean(misfit[~np.isnan(misfit)] <= 0) >= NEARLY_ALL)
        night = int(self.nights[at])
        return BroadMove(self.rows, night, before, after, size, alike, stop - at >= LASTING)


def take_out_shifts(inputs: Inputs, rows: Array, swaps: Array, noise: Array) -> CohortMoves:
    """Finds a cohort's broad moves, and subtracts from `inputs.logs` the shifts that were alike.

    One family alone is no proof that the machine shifted: that takes another, or a control.
    """
    offsets = np.zeros(inputs.logs.shape[1], np.float32)
    if len(rows) < MIN_SERIES:
        return CohortMoves(rows, offsets, [], [])
    cohort = _Cohort(inputs, rows, swaps, noise)
    offsets[cohort.nights], spells = _spells(cohort)
    shifts = (
        [] if cohort.kinds is None or len(cohort.nights) < 2 else list(_shifts(cohort, offsets))
    )
    for move in shifts:
        inputs.logs[rows, move.night :] -= move.size * move.alike
    return CohortMoves(rows, offsets, spells, shifts)


def _spells(cohort: _Cohort) -> tuple[Array, list[tuple[BroadMove, BroadMove]]]:
    """Pairs clear jumps with their returns, the briefest first, so that overlaps come apart."""
    offsets, spells = np.zeros(len(cohort.nights), np.float32), []
    for length in range(1, LASTING if cohort.kinds is None else LONGEST_SPELL + 1):
        clear = cohort.clear
        for at in np.flatnonzero((clear & ~cohort.excused)[:-length] & clear[length:]).tolist():
            stop = at + length
            least = min(abs(cohort.jump[at]), abs(cohort.jump[stop]))
            if abs(cohort.jump[at : stop + 1].sum()) >= least:
                continue
            path = cohort.since(at - 1, slice(at, stop + 1))
            if abs(path[-1]) >= least / 2:
                continue
            if length >= MIN_RUN:
                size = float(np.median(path[:-1]))
                if abs(size) < cohort.least or not (start := cohort.move(at - 1, at, stop, size)):
                    continue
                night, after = int(cohort.nights[stop]), cohort.logs[:, stop].copy()
                end = replace(start, night=night, before=start.after, after=after, size=-size)
                spells.append((start, end))
            offsets[at:stop] += path[:-1]
            cohort.logs[:, at:stop] -= path[:-1]
            cohort.jump[at:stop], cohort.jump[stop] = 0, path[-1]
    return offsets, spells


def _shifts(cohort: _Cohort, offsets: Array) -> Iterator[BroadMove]:
    jump, clear = cohort.jump.tolist(), np.flatnonzero(cohort.clear).tolist()
    stints = [0, *np.flatnonzero(cohort.swapped).tolist(), len(jump)]
    for at in _suspects(cohort).tolist():
        stint = bisect_right(stints, at)
        first, end = max(at - WINDOW, stints[stint - 1]), stints[stint]
        # The nights that show a clear jump end where the machine jumped about as far again.
        again = (n for n in clear if n > at and abs(jump[n]) > abs(jump[at]) / 2)
        stop = min(at + WINDOW, end, next(again, end) if at in clear else end)
        if min(path / jump[at] for path in accumulate(jump[at:stop][:LASTING])) < 0.25:
            continue
        size = _common_move(cohort.logs[:, first:at], cohort.logs[:, at:stop])
        if size and (move := cohort.move(first, at, stop, size)):
            # Odd first nights are a spell if they were slow, or if the machine has such fast ones.
            alike = move.alike or (at - first < LASTING and size < -2 * offsets.min())
            yield replace(move, alike=alike, lasted=bool(end - at >= LASTING))
            cohort.logs[:, at:] -= size * alike


def _active(logs: Array) -> Array:
    """How many series are, on each night, between their first and last measurement."""
    measured = ~np.isnan(logs)
    begun = np.logical_or.accumulate(measured, axis=1)
    unfinished = np.logical_or.accumulate(measured[:, ::-1], axis=1)[:, ::-1]
    active: Array = (begun & unfinished).sum(axis=0)
    return active


def _suspects(cohort: _Cohort) -> Array:
    """The nights worth a closer look: the median series jumped, and most stayed on that side."""
    jump = cohort.jump
    nights = np.flatnonzero((np.abs(jump) >= SMALLEST / 2) & ~cohort.excused)
    sample = np.pad(cohort.logs[cohort.sample], ((0, 0), (3, 3)), mode="edge")
    # Each side is the middle one of the nights 1, 2 and 3 away.
    before, after = (
        median_of_three(*(sample[:, nights + first + step] for step in range(3)))
        for first in (0, 4)
    )
    moves = ((after - before) * np.sign(jump[nights])).T
    stayed = (median(moves) >= 0.7 * SMALLEST) & (quantile(moves, 0.3) > 0.2 * np.abs(jump[nights]))
    suspects: Array = nights[stayed | cohort.clear[nights] | (nights >= len(jump) - LASTING)]
    return suspects


def _common_move(earlier: Array, later: Array) -> float:
    """The median move, if it came at once and held on each of the next nights, else 0."""
    before = median(earlier)
    moves = median(later) - before
    size = float(median(moves[None])[0])
    if np.isfinite(moves).sum() < MIN_SERIES or abs(size) < SMALLEST:
        return 0.0
    trace = median((np.hstack([earlier, later[:, :LASTING]]) - before[:, None]).T) / size
    was, now = trace[: earlier.shape[1]], trace[earlier.shape[1] :]
    return size if was[-1] < 0.5 and (now > 0.5).all() else 0.0


def _is_broad(moves: Array, size: float, error: Array, kinds: Array | None) -> bool:
    """Whether nearly all series and families took part, and the controls did."""
    known = ~np.isnan(moves)
    shares, slack = moves[known] / size, error[known] / abs(size)
    if not len(shares) or np.mean(shares > 0) < 0.7 or np.mean(shares + slack > 0.25) < NEARLY_ALL:
        return False
    if kinds is None:
        return True
    kinds = kinds[known]
    families = members(kinds)
    moved = np.array([np.median(shares[family]) > 0.25 for family in families])
    controls_held = kinds.min() < 0 and not moved[0]
    return len(families) > 1 and moved.mean() >= NEARLY_ALL and not controls_held


# Reports what a whole machine did, apart from the changes of single series.


def apart_from(cohorts: list[CohortMoves], changes: list[Change], smallest: Array) -> list[Change]:
    """The changes that broad moves do not explain, with the shifts put back in their levels."""
    cohort_of = {row: cohort for cohort in cohorts for row in cohort.rows.tolist()}
    kept: list[Change] = []
    for series, own in groupby(changes, key=lambda change: change.series):
        cohort = cohort_of[series]
        for change in _beyond_spells(cohort.spells, list(own)):
            kept += filter(None, [_beside(cohort.shifts, change, smallest[series])])
    return kept


def _is_at(change: Change, move: BroadMove) -> bool:
    return change.end is None and change.previous - 1 <= move.night <= change.position + 1


def _beyond_spells(
    spells: list[tuple[BroadMove, BroadMove]], changes: list[Change]
) -> list[Change]:
    """Without the pairs of steps by which a series only felt a spell more than the others."""
    felt = set()
    for (one, other), (start, end) in product(pairwise(changes), spells):
        if _is_at(one, start) and _is_at(other, end):
            out, back = math.log(one.ratio), -math.log(other.ratio)
            if -1.5 < out / start.size < 4 and abs(out - back) < abs(out) / 2:
                felt |= {one, other}
    return [change for change in changes if change not in felt] if felt else changes


def _beside(shifts: list[BroadMove], change: Change, smallest: float) -> Change | None:
    if not shifts:
        return change
    size = math.log(change.ratio)
    for move in shifts:
        if _is_at(change, move):
            if not move.alike:
                change = replace(change, confirmed=change.confirmed and move.lasted)
            elif abs(size) < abs(move.size) / 2 or (size + move.size) * np.sign(size) < smallest:
                # The shift moved it a little more or less than the others, or not at all.
                return None
    shift = math.exp(sum(m.size for m in shifts if m.alike and m.night <= change.position))
    return replace(change, before=change.before * shift, after=change.after * shift)


def describe_shifts(
    cohort: CohortMoves, levels: Array, inputs: Inputs, noise: Array, smallest: Array
) -> Iterator[MachineShift]:
    """Reports the shifts that were alike and the long spells, and puts them back in `levels`."""
    alike = [move for move in cohort.shifts if move.alike]
    spells = [move for spell in cohort.spells if spell[0].lasted for move in spell]
    for move in alike + spells:
        levels[move.rows, move.night :] += move.size
        known = ~np.isnan(move.after - move.before)
        if known.any() and abs(move.size) >= smallest[move.rows].min():
            earlier = sum(m.size for m in alike if m.night < move.night) * (move in alike)
            sides = move.before[known] + earlier, move.after[known] + earlier
            changes = _moves(move.rows[known], move.night, *sides, move.lasted, inputs, noise)
            yield _summary(changes, inputs, swap=False)


def describe_swaps(swaps: Array, levels: Array, inputs: Inputs, noise: Array) -> list[MachineShift]:
    """One report for each machine that took series over, on each night that it did."""
    rows, nights = np.nonzero(swaps)
    reports: list[MachineShift] = []
    for event in members(inputs.machine[rows, nights].astype(int) * swaps.shape[1] + nights):
        series, night = rows[event], int(nights[event[0]])
        before = levels[series, _last_measured(inputs.logs[series, :night])]
        changes = _moves(series, night, before, levels[series, night], True, inputs, noise)
        report = _summary(changes, inputs, swap=True)
        last = reports[-1] if reports else None
        if last and last.machine == report.machine and report.previous < last.position:
            # These series only missed the first night on the new machine.
            reports[-1] = _summary(last.changes + changes, inputs, swap=True)
        else:
            reports.append(report)
    return reports


def _last_measured(logs: Array) -> Array:
    last: Array = logs.shape[1] - 1 - np.isnan(logs)[:, ::-1].argmin(axis=1)
    return last


def _moves(
    rows: Array, night: int, before: Array, after: Array, lasted: bool, inputs: Inputs, noise: Array
) -> tuple[Change, ...]:
    since = ~np.isnan(inputs.logs[rows, night : night + 4 * WINDOW])
    columns = (
        rows,
        night + since.argmax(axis=1),
        _last_measured(inputs.logs[rows, :night]),
        np.full(len(rows), None),
        np.exp(inputs.centre[rows] + before),
        np.exp(inputs.centre[rows] + after),
        noise[rows],
        cost((after - before) / noise[rows]) * since[:, :WINDOW].sum(axis=1),
        np.full(len(rows), lasted),
    )
    return tuple(Change(*fields) for fields in zip(*(c.tolist() for c in columns), strict=True))


def _summary(changes: tuple[Change, ...], inputs: Inputs, *, swap: bool) -> MachineShift:
    first = min(changes, key=lambda change: change.position)
    return MachineShift(
        machine=inputs.machine_names[inputs.machine[first.series, first.position]],
        position=first.position,
        previous=max(change.previous for change in changes),
        ratio=float(np.median([change.ratio for change in changes])),
        confirmed=first.confirmed,
        swap=swap,
        changes=changes,
    )
