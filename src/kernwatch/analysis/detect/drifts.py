"""Separates gradual drifts from steps, and adds up steps that are each too small to report."""

from dataclasses import dataclass, replace

import numpy as np

from kernwatch.analysis.arrays import Array, median_of_three
from kernwatch.analysis.detect.evidence import SeriesBlock, Steps
from kernwatch.analysis.detect.levels import cost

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
    confirmed: bool = True
    leans: bool = False
    end: int | None = None

    @property
    def size(self) -> float:
        return self.after - self.before


def with_drifts(moves: list[Move], values: Array, weights: Array, levels: Array) -> list[Move]:
    """Replaces runs of steps by drifts where a ramp fits better, in `levels` too.

    `values` has two rows: the times without the shared noise, and the raw ones. Siblings on one
    ramp are all off their stairs alike, so taking out what they share makes the stairs look real.
    """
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
    for own in values[:, span]:
        first, last, ramp = _best_ramp(own, weights[span])
        as_steps, as_ramp = cost((own - np.stack([levels[span], ramp])) * weights[span]).sum(1)
        if as_ramp + RAMP_PRICE >= as_steps + STEP_PRICE * (len(run) - 1):
            continue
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
