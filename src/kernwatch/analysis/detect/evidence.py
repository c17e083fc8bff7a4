"""Which proposed steps to keep, and which are drifts or too recent to confirm."""

from dataclasses import dataclass, replace

import numpy as np

from kernwatch.analysis.arrays import Array, median, median_of_three, members, quantile, window
from kernwatch.analysis.detect.levels import MIN_RUN, best_levels, cost, fit_levels

# Weighs each proposed step against the series' own outliers, and drops the weak ones.


MIN_SCORE = 1.0
"""A step smaller than this many times the noise is the slow wander that all timings have."""
PROPOSE = 0.7
"""The share of the required evidence from which a step is proposed."""
REACH = 0.6
"""An earlier outlier of this share of a step's size weakens the evidence for it."""
BRIEF = 1.5
"""A level of n measurements needs 1 + BRIEF / n times the evidence."""
NOISY = 3.0
"""Noisy series wander more than chance has it: 10% noise needs 30% more evidence."""
VERY_NOISY = 0.2
"""Around this much noise, a series needs evidence of its own whatever its siblings did."""
AUTOCORRELATION_WEIGHT = 0.5
"""How much the correlation of successive residuals discounts evidence."""


@dataclass(frozen=True)
class SeriesBlock:
    """Some series, packed: log times, 1 / noise, and the evidence required in each cell."""

    values: Array
    weights: Array
    count: Array
    required_up: Array
    required_down: Array
    swaps: Array


@dataclass(frozen=True)
class Steps:
    """The steps of a block. Each parts the segment [left, at) from the segment [at, right)."""

    row: Array
    left: Array
    at: Array
    right: Array

    @classmethod
    def of(cls, starts: Array, count: Array, swaps: Array) -> "Steps":
        row, at = np.nonzero(starts)
        following = np.roll(at, -1)
        right = np.where(following > 0, following, count[row])
        real = (at > 0) & ~swaps[row, at]
        return cls(row[real], np.roll(at, 1)[real], at[real], right[real])


@dataclass(frozen=True)
class Fit:
    """A block's levels, where they start, and the evidence for each start."""

    starts: Array
    levels: Array
    evidence: Array


def fit_steps(block: SeriesBlock) -> Fit:
    """Proposes steps generously, then drops each series' weakest until all that remain pass."""
    penalty = PROPOSE * np.minimum(block.required_up, block.required_down)
    penalty[np.arange(penalty.shape[1]) > block.count[:, None] - MIN_RUN] = np.inf
    penalty[block.swaps] = 0
    rough = best_levels(block.values, block.weights, penalty, block.count)
    starts = (np.diff(rough, axis=1, prepend=np.float32(np.inf)) != 0) | block.swaps
    fit = Fit(starts, np.empty_like(block.values), np.zeros_like(block.values))
    rows = np.arange(len(starts))
    while len(rows):
        fit.levels[rows] = fit_levels(block.values[rows], block.weights[rows], starts[rows])
        local = Steps.of(starts[rows], block.count[rows], block.swaps[rows])
        steps = Steps(rows[local.row], local.left, local.at, local.right)
        if not len(steps.row):
            break
        evidence, margin = _weigh(block, fit.levels, steps)
        fit.evidence[steps.row, steps.at] = evidence
        weakest = _weakest(steps.row, margin)
        starts[steps.row[weakest], steps.at[weakest]] = False
        rows = np.unique(steps.row[weakest])
    return fit


def _weakest(row: Array, margin: Array) -> Array:
    """The failing steps that are weaker than their neighbours, which may pass without them."""
    same = row[1:] == row[:-1]
    weakest: Array = margin < 0
    weakest[1:] &= ~same | (margin[1:] < margin[:-1])
    weakest[:-1] &= ~same | (margin[:-1] <= margin[1:])
    return weakest


def _weigh(block: SeriesBlock, levels: Array, steps: Steps) -> tuple[Array, Array]:
    """Each step's evidence, and by how much that exceeds what it needs."""
    row, at = steps.row, steps.at
    before, size = levels[row, at - 1], levels[row, at] - levels[row, at - 1]
    lead, trail = at - steps.left, steps.right - at
    shorter, length = np.minimum(lead, trail), lead + trail

    # The cells on both sides of every step, laid end to end.
    first = np.cumsum(length) - length
    cells = np.arange(length.sum()) + np.repeat(row * levels.shape[1] + steps.left - first, length)
    values, weights = block.values.take(cells), block.weights.take(cells)

    def offsets(share: Array | float) -> Array:
        result: Array = values - np.repeat((before + share * size).astype(np.float32), length)
        return result

    # Without the step there would be one level: that of the longer side, or the mean of both.
    merged = np.minimum(
        np.add.reduceat(cost(offsets(trail > lead) * weights), first),
        np.add.reduceat(cost(offsets(trail / length) * weights), first),
    )
    evidence = merged - np.add.reduceat(cost((values - levels.take(cells)) * weights), first)
    most_per_night, nights_per_sample = _outlier_discounts(
        block, levels, row, np.where(trail <= lead, size, -size)
    )
    evidence = np.minimum(evidence, shorter * most_per_night) / nights_per_sample

    noise = length / np.add.reduceat(weights, first)
    required = np.where(size > 0, block.required_up[row, at], block.required_down[row, at])
    margin = evidence - (required + (noise / VERY_NOISY) ** 2) * (1 + BRIEF / shorter) * (
        1 + NOISY * noise
    )
    sides = np.column_stack([first, first + lead]).ravel()
    high = np.add.reduceat(offsets(0.5) > 0, sides, dtype=np.int32)
    held_before = np.where(size > 0, lead - high[::2], high[::2])
    held_after = np.where(size > 0, high[1::2], trail - high[1::2])
    # Two nights may be the baseline of a slowdown, but two bad first nights are no improvement.
    valid = held_before >= np.where((steps.left == 0) & (size > 0), 2, MIN_RUN)
    valid &= (held_after >= MIN_RUN) & (np.abs(size) >= MIN_SCORE * noise)
    return evidence, np.where(valid, margin, np.minimum(margin, 0) - 1e-3)


def _outlier_discounts(
    block: SeriesBlock, levels: Array, row: Array, distance: Array
) -> tuple[Array, Array]:
    """The most that a night at `distance` proves, and how many nights count as one.

    A night proves little if the series is often that far from its level.
    """
    rows, index = np.unique(row, return_inverse=True)
    weights = block.weights[rows]
    residuals = (block.values[rows] - levels[rows]) * (weights > 0)
    reach = REACH * np.square(distance)
    outliers = np.count_nonzero(residuals[index] * distance[:, None] > reach[:, None], axis=1)
    # The first outlier does not count, so that one bad night never raises the bar.
    rate = np.maximum(outliers - 1, 1e-4) / block.count[row]
    return -np.log(rate), _nights_per_sample(residuals * weights)[index]


def _nights_per_sample(scores: Array) -> Array:
    scores = np.clip(scores, -3, 3)
    correlation = (scores[:, 1:] * scores[:, :-1]).sum(axis=1) / (np.square(scores).sum(axis=1) + 1)
    nights: Array = 1 + AUTOCORRELATION_WEIGHT * np.maximum(correlation, 0)
    return nights


# How much evidence a step needs: much if it is alone, little if siblings moved too.
# Siblings are the series of one `History.group`.


ALONE = 4.0
FEWEST = 200
SLOPE = 1.5
"""A step needs SLOPE times the log of one over the share of siblings that stepped with it."""
CHANCE = 1


def required_alone(series: int) -> float:
    """The evidence that a step needs if no sibling shares it, allowing for the number of series."""
    return ALONE + float(np.log(max(series, FEWEST)))


def required_evidence(group: Array, measured: Array, stepped: Array) -> Array:
    """The evidence required in each cell, given the cells that `stepped` in the same direction."""
    alone = required_alone(len(group))
    result = np.full(stepped.shape, alone, np.float16)
    for rows in members(group):
        own = stepped[rows]
        steps = own.sum(axis=0)
        nights = np.flatnonzero(steps > CHANCE)
        if not len(nights):
            continue
        # A series is not its own sibling, and one other step on a night is chance.
        others = steps[nights].astype(np.float32) - own[:, nights] - CHANCE
        share = np.maximum(others, 1e-9) / measured[rows][:, nights].sum(axis=0, dtype=np.float32)
        result[np.ix_(rows, nights)] = np.minimum(-SLOPE * np.log(share), alone)
    return result


# Separates gradual drifts from steps, and adds up steps that are each too small to report.


MIN_NIGHTS = 5
GRID = 16
LEAN_NIGHTS = 6
LEAN = 8.0
STEP_PRICE = 4.0
RAMP_PRICE = 6.0
LANDING = 6.0
"""In units of noise, how far from both levels a night must lie to be a level of its own."""


@dataclass(frozen=True)
class Move:
    """A change in one packed series, whose two levels reach from `left` up to `right`."""

    left: int
    at: int
    right: int
    before: float
    after: float
    evidence: float
    leans: bool = False
    end: int | None = None
    confirmed: bool = True

    @property
    def size(self) -> float:
        return self.after - self.before


def with_drifts(moves: list[Move], values: Array, weights: Array, levels: Array) -> list[Move]:
    """Replaces runs of steps by drifts where a ramp fits better, in `levels` too."""
    result = []
    for run in _runs(moves):
        result += _explain(run, values, weights, levels)
    return result


def with_landings(moves: list[Move], values: Array, weights: Array, levels: Array) -> list[Move]:
    """Splits a step in two, in `levels` too, where two like nights lay well between its levels."""
    result = []
    for move in moves:
        first = _landing(move, values, weights)
        if first is None:
            result.append(move)
            continue
        levels[first : first + 2] = level = float(values[first : first + 2].mean())
        result.append(replace(move, at=first, right=first + 2, after=level))
        result.append(replace(move, left=first, at=first + 2, before=level))
    return result


def _landing(move: Move, values: Array, weights: Array) -> int | None:
    if move.end is not None:
        return None
    low, high = sorted((move.before, move.after))
    for first in range(max(move.at - 2, move.left + 1), min(move.at + 1, move.right - 2)):
        one, other = sorted(values[first : first + 2].tolist())
        clearance = min(one - low, high - other)
        if clearance > 2 * (other - one) and clearance * weights[first] > LANDING:
            return first
    return None


def added_up(moves: list[Move], smallest: float) -> list[Move]:
    """The moves of at least `smallest`, after joining each run of smaller ones into a drift."""
    result = [move for move in moves if abs(move.size) >= smallest]
    for run in _runs([move for move in moves if abs(move.size) < smallest]):
        first, last = run[0], run[-1]
        if abs(last.after - first.before) >= smallest:
            evidence = sum(move.evidence for move in run)
            end = last.end or last.at
            result.append(
                replace(first, right=last.right, after=last.after, end=end, evidence=evidence)
            )
    return sorted(result, key=lambda move: move.at)


def _runs(moves: list[Move]) -> list[list[Move]]:
    """Splits moves into runs that follow each other in the same direction."""
    runs: list[list[Move]] = []
    for move in moves:
        if runs and runs[-1][-1].right == move.at and runs[-1][-1].size * move.size > 0:
            runs[-1].append(move)
        else:
            runs.append([move])
    return runs


def _explain(run: list[Move], values: Array, weights: Array, levels: Array) -> list[Move]:
    span = slice(run[0].left, run[-1].right)
    if span.stop - span.start < 2 * MIN_NIGHTS:
        return run
    if len(run) < 3 and not any(move.leans for move in run):
        return run
    first, last, ramp = _best_ramp(values[span], weights[span])
    as_steps, as_ramp = cost((values[span] - np.stack([levels[span], ramp])) * weights[span]).sum(1)
    if as_ramp + RAMP_PRICE < as_steps + STEP_PRICE * (len(run) - 1):
        levels[span] = ramp
        evidence = sum(move.evidence for move in run) + float(as_steps - as_ramp)
        # The foot of a ramp is lost in the noise, so the drift dates from when it begins to show.
        hidden = 1 / (abs(ramp[-1] - ramp[0]) * np.median(weights[span]) + 1e-9)
        at = span.start + first + 1 + int(min(hidden, 0.5) * (last - first))
        end = span.start + last
        before, after = float(ramp[0]), float(ramp[-1])
        return [Move(span.start, at, span.stop, before, after, evidence, end=end)]
    if len(run) <= 2:
        return run
    # The largest step may be a real one in the midst of a drift.
    cut = max(range(len(run)), key=lambda index: abs(run[index].size))
    earlier, later = (
        _explain(part, values, weights, levels) if part else []
        for part in (run[:cut], run[cut + 1 :])
    )
    return [*earlier, run[cut], *later]


def leaning(steps: Steps, block: SeriesBlock, levels: Array) -> Array:
    """Whether the nights around each step lie between its levels: a cheap sign of a drift."""
    offsets = np.arange(-LEAN_NIGHTS, LEAN_NIGHTS)
    near = steps.at[:, None] + offsets
    inside = (near >= steps.left[:, None]) & (near < steps.right[:, None])
    cells = steps.row[:, None], near.clip(0, levels.shape[1] - 1)
    scores = ((block.values[cells] - levels[cells]) * block.weights[cells]).clip(-3, 3) * inside
    way = np.sign(levels[steps.row, steps.at] - levels[steps.row, steps.at - 1])
    leans: Array = scores @ np.where(offsets < 0, 1, -1) * way > LEAN
    return leans


def _best_ramp(values: Array, weights: Array) -> tuple[int, int, Array]:
    """The flat, sloping, flat line nearest to the values: its two corners and its cells."""
    smooth = values.copy()
    smooth[1:-1] = median_of_three(values[:-2], values[1:-1], values[2:])
    smooth[[0, -1]] = smooth[[1, -2]]
    size = len(values)
    corners = np.linspace(0, size - 1, min(GRID, size)).astype(int)
    first, last, _ = _least_squares(smooth, weights, corners, corners)
    reach = size // GRID
    while True:
        # Trying every pair within reach costs the cube of the size, so years narrow in by stages.
        stride = 1 if reach < 2 * GRID else reach // (GRID // 2)
        near = np.arange(-(reach // stride), reach // stride + 1) * stride
        firsts, lasts = (np.unique((corner + near).clip(0, size - 1)) for corner in (first, last))
        first, last, ramp = _least_squares(smooth, weights, firsts, lasts)
        if (reach := stride) == 1:
            return first, last, ramp


def _least_squares(
    values: Array, weights: Array, firsts: Array, lasts: Array
) -> tuple[int, int, Array]:
    i, j = np.nonzero(lasts - firsts[:, None] >= MIN_NIGHTS)
    first, last = firsts[i].astype(np.float32)[:, None], lasts[j].astype(np.float32)[:, None]
    shapes = ((np.arange(len(values), dtype=np.float32) - first) / (last - first)).clip(0, 1)
    share = weights**2 / np.sum(weights**2)
    mean = values @ share
    shapes -= (shapes @ share)[:, None]
    covariance, variance = shapes @ (share * (values - mean)), shapes**2 @ share + 1e-12
    best = np.argmax(covariance**2 / variance)
    ramp = mean + shapes[best] * covariance[best] / variance[best]
    return int(firsts[i[best]]), int(lasts[j[best]]), ramp


# Large moves in the latest measurements, too recent to be confirmed.


MAX_NIGHTS = 5
BASELINE = 30
MIN_LATEST_SCORE = 5.0
MIN_SIZE = float(np.log(1.05))
BEYOND = 2.0
"""By how many times its noise a series must pass the far end of where it has often been."""


def latest_moves(
    logs: Array, count: Array, settled: Array, noise: Array, smallest: float
) -> dict[int, Move]:
    """By row, the longest run of latest measurements that all left the level begun at `settled`."""
    moves = {}
    limit = np.maximum(MIN_LATEST_SCORE * noise, max(MIN_SIZE, smallest))
    for length in range(1, MAX_NIGHTS + 1):
        at = count - length
        earlier = window(logs, np.maximum(settled, at - BASELINE), at, BASELINE)
        recent = window(logs, at, count, length)
        before, after = median(earlier), median(recent)
        low, high = -quantile(-earlier, 0.9, lower=True), quantile(earlier, 0.9, lower=True)
        slower = recent.min(axis=1) > np.maximum(before + limit, high + BEYOND * noise)
        faster = recent.max(axis=1) < np.minimum(before - limit, low - BEYOND * noise)
        # A return from one bad night is no improvement, even if little else came before.
        seen = at - settled
        faster &= (seen >= MAX_NIGHTS) | (recent.max(axis=1) < quantile(earlier, 0) - limit)
        faster &= (seen > 1) | (length == 1)
        slower &= (seen >= 3) | (recent.min(axis=1) > quantile(earlier, 1) + limit)
        evidence = cost((recent - before[:, None]) / noise[:, None]).sum(axis=1)
        for row in np.flatnonzero(slower | faster).tolist():
            span = int(settled[row]), int(at[row]), int(count[row])
            levels = float(before[row]), float(after[row])
            moves[row] = Move(*span, *levels, float(evidence[row]), confirmed=False)
    return moves
