"""Machine shifts: the runs at which nearly all series of a machine moved and stayed."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kernwatch.analysis.arrays import Array, median, members, quantile, running_median
from kernwatch.analysis.detect.levels import cost
from kernwatch.analysis.detect.noise import MIN_SERIES
from kernwatch.analysis.detect.types import NEARLY_ALL, Change, Inputs, MachineShift

LASTING = 5
"""Nights that a move of a whole machine must last, since bad spells last up to four."""
WINDOW = 9
ALIKE = 0.25
"""How far a series' move may differ from the common one, as a share of it."""
SAMPLE = 500
SMALLEST = 0.01


@dataclass(frozen=True)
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
    kept: Array | None = None
    """If it began or ended a spell, how far each series moved from before that to after it."""

    @property
    def undone(self) -> bool:
        return self.kept is not None


def take_out_shifts(inputs: Inputs, rows: Array, swaps: Array, noise: Array) -> list[BroadMove]:
    """Finds a cohort's broad moves, and subtracts from `inputs.logs` those that were alike.

    One family alone is no proof of anything about the machine: that takes another, or a control.
    """
    logs = inputs.logs
    kinds = np.where(inputs.control[rows], -1, inputs.group[rows])
    if len(rows) < MIN_SERIES or len(np.unique(kinds)) < 2:
        return []
    sample = logs[rows[:: len(rows) // SAMPLE + 1]]
    nights = np.flatnonzero(2 * np.count_nonzero(~np.isnan(sample), axis=0) > _active(sample))
    moves, rebuilt = [], inputs.all_rebuilt(rows)
    for index in _suspects(sample[:, nights]):
        if rebuilt[nights[index]] or swaps[rows, nights[index]].mean() > 0.25:
            continue
        earlier = logs[np.ix_(rows, nights[max(index - WINDOW, 0) : index])]
        later = logs[np.ix_(rows, nights[index : index + WINDOW])]
        size = _common_move(earlier, later)
        if not size:
            continue
        before, after = median(earlier), median(later)
        error = 1.25 * noise[rows] * np.sqrt(1 / earlier.shape[1] + 1 / later.shape[1])
        if not _is_broad(after - before, size, error, kinds):
            continue
        misfit = np.abs(after - before - size) - ALIKE * abs(size) - 2 * error
        alike = bool(np.mean(misfit[~np.isnan(misfit)] <= 0) >= NEARLY_ALL)
        night = int(nights[index])
        moves.append(BroadMove(rows, night, before, after, size, alike, later.shape[1] >= LASTING))
        if alike:
            logs[rows, night:] -= size
    return _mark_spells(moves)


def _mark_spells(moves: list[BroadMove]) -> list[BroadMove]:
    """A broad move that is undone within days is a long bad spell, however unevenly it hit."""
    for index in range(1, len(moves)):
        start, end = moves[index - 1 : index + 1]
        if end.night - start.night < WINDOW and abs(start.size + end.size) < abs(start.size) / 2:
            kept = end.after - start.before - end.size * end.alike
            moves[index - 1 : index + 1] = replace(start, kept=kept), replace(end, kept=kept)
    return moves


def _active(logs: Array) -> Array:
    """How many series are, on each night, between their first and last measurement."""
    measured = ~np.isnan(logs)
    begun = np.logical_or.accumulate(measured, axis=1)
    unfinished = np.logical_or.accumulate(measured[:, ::-1], axis=1)[:, ::-1]
    active: Array = (begun & unfinished).sum(axis=0)
    return active


def _suspects(logs: Array) -> Array:
    """The nights worth a closer look: the median series jumped, and it was no passing spell."""
    if logs.shape[1] < 2:
        return np.empty(0, int)
    jump = median(np.diff(logs, axis=1).T)
    smooth = np.pad(running_median(logs), ((0, 0), (2, 2)), mode="edge")
    moves = (smooth[:, 5:] - smooth[:, :-5]).T * np.sign(jump)[:, None]
    stayed = (median(moves) >= 0.7 * SMALLEST) & (quantile(moves, 0.3) > 0.2 * np.abs(jump))
    stayed[-LASTING:] = True
    return np.flatnonzero((np.abs(jump) >= SMALLEST / 2) & stayed) + 1


def _common_move(earlier: Array, later: Array) -> float:
    """The median move, if it came at once and held on each of the next nights, else 0."""
    before = median(earlier)
    moves = median(later) - before
    if np.count_nonzero(~np.isnan(moves)) < MIN_SERIES:
        return 0.0
    size = float(np.nanmedian(moves))
    if abs(size) < SMALLEST:
        return 0.0
    trace = median((np.hstack([earlier, later[:, :LASTING]]) - before[:, None]).T) / size
    was, now = trace[: earlier.shape[1]], trace[earlier.shape[1] :]
    return size if was[-1] < 0.5 and (now > 0.5).all() else 0.0


def _is_broad(moves: Array, size: float, error: Array, kinds: Array) -> bool:
    """Whether nearly all series and families took part, and the controls did."""
    known = ~np.isnan(moves)
    shares, kinds, slack = moves[known] / size, kinds[known], error[known] / abs(size)
    if np.mean(shares > 0) < 0.7 or np.mean(shares + slack > 0.25) < NEARLY_ALL:
        return False
    families = members(kinds)
    moved = np.array([np.median(shares[family]) > 0.25 for family in families])
    controls_held = kinds.min() < 0 and not moved[0]
    return len(families) > 1 and moved.mean() >= NEARLY_ALL and not controls_held


# Reports what a whole machine did, apart from the changes of single series.


def apart_from(broad: list[BroadMove], changes: list[Change], smallest: float) -> Iterator[Change]:
    """The changes that broad moves do not explain, with the shifts put back in their levels."""
    by_series = defaultdict(list)
    changed = [change.series for change in changes]
    for move in broad:
        for series in np.intersect1d(move.rows, changed).tolist():
            by_series[series].append(move)
    for change in changes:
        if (kept := _beside(by_series[change.series], change, smallest)) is not None:
            yield kept


def _beside(moves: list[BroadMove], change: Change, smallest: float) -> Change | None:
    if not moves:
        return change
    size = math.log(change.ratio)
    for move in moves:
        if change.end is None and change.previous - 1 <= move.night <= change.position + 1:
            if move.kept is not None and abs(size) < 4 * abs(move.size):
                if move.kept[np.searchsorted(move.rows, change.series)] / size > 0.5:
                    continue
                return None
            if not move.alike:
                change = replace(change, confirmed=change.confirmed and move.lasted)
            elif abs(size) < abs(move.size) / 2 or (size + move.size) * np.sign(size) < smallest:
                # The shift moved it a little more or less than the others, or not at all.
                return None
    shift = math.exp(sum(m.size for m in moves if m.alike and m.night <= change.position))
    return replace(change, before=change.before * shift, after=change.after * shift)


def describe_shift(
    move: BroadMove, alike: list[BroadMove], inputs: Inputs, noise: Array
) -> MachineShift:
    """The report of one move, out of all those that were `alike`."""
    earlier = sum(m.size for m in alike if m.rows is move.rows and m.night < move.night)
    known = ~np.isnan(move.after - move.before)
    before, after = move.before[known] + earlier, move.after[known] + earlier
    changes = _moves(move.rows[known], move.night, before, after, move.lasted, inputs, noise)
    return _summary(changes, inputs, swap=False)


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
