"""Weighs each proposed step against the series' own outliers, and drops the weak ones."""

from dataclasses import dataclass

import numpy as np

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.detect.levels import MIN_RUN, best_levels, cost, fit_levels
from kernwatch.analysis.detect.noise import LARGE_MOVE

MIN_SCORE = 1.0
"""A step smaller than this many times the noise is the slow wander that all timings have."""
PROPOSE = 0.7
"""The share of the required evidence from which a step is proposed."""
REACH = 0.6
"""An earlier outlier of this share of a step's size weakens the evidence for it."""
BRIEF = 1.5
"""A level of n measurements needs 1 + BRIEF / n times the evidence."""
VERY_NOISY = 0.12
"""Around this much noise, a series needs evidence of its own whatever its siblings did."""
SLACK = 8
DOUBT = 3.0
"""A step may lie SLACK nights off. The evidence for its night is divided by DOUBT."""
SHARP = 7.0
FAST_OUTLIER = 1.5
"""Bad nights are slow ones. In dating a step, a night SHARP times the noise too fast costs more."""
ROUGH = 1.5
"""An outlier shrinks if its night had over this many times the usual noise."""
WANDER = 0.025
"""The variance of a level's slow wander, as a share of the noise's. It never averages out."""
RECENT, RECENT_EXTRA = 20, 5.0
YOUNG = 450.0
"""A series of n nights needs YOUNG / n more evidence to confirm a step: its noise is in doubt.

A new step needs RECENT_EXTRA more, and nothing once it is RECENT nights old. Both count in full if
SPIKY of the machine's results are outliers.
"""
SPIKY = 0.025
LONG_RUN = 7
"""More nights than a run of outliers has."""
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
    needed: Array
    """How many nights a level that starts in each cell must last."""
    spikes: Array
    """For each series, the share of outliers among all results of its machine."""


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
    margin: Array
    """By how much the evidence exceeds what is required."""


def fit_steps(block: SeriesBlock) -> Fit:
    """Proposes steps generously, then drops each series' weakest until all that remain pass."""
    penalty = PROPOSE * np.minimum(block.required_up, block.required_down)
    penalty[np.arange(penalty.shape[1]) > block.count[:, None] - block.needed] = np.inf
    penalty[block.swaps] = 0
    rough = best_levels(block.values, block.weights, penalty, block.count, block.needed < MIN_RUN)
    starts = (np.diff(rough, axis=1, prepend=np.float32(np.inf)) != 0) | block.swaps
    fit = Fit(starts, np.empty_like(block.values), *np.zeros((2, *starts.shape), np.float32))
    rows = np.arange(len(starts))
    while len(rows):
        fit.levels[rows] = fit_levels(block.values[rows], block.weights[rows], starts[rows])
        local = Steps.of(starts[rows], block.count[rows], block.swaps[rows])
        steps = Steps(rows[local.row], local.left, local.at, local.right)
        if not len(steps.row):
            break
        evidence, margin = _weigh(block, fit.levels, steps)
        fit.evidence[steps.row, steps.at] = evidence
        fit.margin[steps.row, steps.at] = margin
        weakest = _weakest(steps.row, margin)
        starts[steps.row[weakest], steps.at[weakest]] = False
        rows = np.unique(steps.row[weakest])
    _centre_steps(block, fit)
    return fit


def is_confirmed(
    block: SeriesBlock, fit: Fit, steps: Steps, alone: float, rare_code: Array
) -> Array:
    """Whether each step has lasted, and is unlikely to be withdrawn when more nights are in.

    With heavy-tailed noise, a step that only just passes often is. `alone` is what a step needs
    without its family, and `rare_code` marks the series whose code seldom changes.
    """
    row, at = steps.row, steps.at
    count, size = block.count[row], fit.levels[row, at] - fit.levels[row, at - 1]
    large = np.abs(size) >= LARGE_MOVE
    required = np.where(size > 0, block.required_up[row, at], block.required_down[row, at])
    shared = required < alone / 2
    new_code = block.needed[row, at] < MIN_RUN
    share = np.select(
        [
            (new_code & rare_code[row]) | (large & (new_code | shared)),
            shared,
            large & (steps.right - at >= LONG_RUN),
        ],
        [0, 0.2, 0.7],
        1,
    )
    spiky = np.minimum(block.spikes[row] / SPIKY, 1)
    extra = YOUNG / count + RECENT_EXTRA * (1 - (count - at) / RECENT).clip(0)
    sure = fit.margin[row, at] >= extra * share * np.where(spiky > 0.25, spiky**2, 0)
    confirmed: Array = sure & (count - at >= block.needed[row, at])
    return confirmed


def _centre_steps(block: SeriesBlock, fit: Fit) -> None:
    """Moves each step from its likeliest night to the median of the nights that it may have."""
    steps = Steps.of(fit.starts, block.count, block.swaps)
    row, at, offsets = steps.row[:, None], steps.at[:, None], np.arange(-SLACK, SLACK + 1)
    cells = row, (at + offsets).clip(0, fit.levels.shape[1] - 1)
    before, after = fit.levels[row, at - 1], fit.levels[row, at]
    values, weights = block.values[cells], block.weights[cells]
    scores = (values - np.stack([before, after])) * weights
    gain = np.subtract(*(cost(scores) * np.where(scores < -SHARP, FAST_OUTLIER, 1)))
    costs = gain.cumsum(axis=1) - gain
    # The family's night came from such estimates too, so it counts half.
    costs += np.where(after > before, block.required_up[cells], block.required_down[cells]) / 2
    # Neighbours may move too, and must leave a level between them.
    earliest = at - (at - steps.left[:, None] - MIN_RUN).clip(0) // 2
    latest = at + (steps.right[:, None] - at - MIN_RUN).clip(0) // 2
    latest = np.where(steps.right[:, None] < block.count[row], latest, block.count[row] - 1)
    costs[(at + offsets < earliest) | (at + offsets > latest)] = np.inf
    chance = np.exp((costs.min(axis=1, keepdims=True) - costs) / DOUBT).cumsum(axis=1)
    middle = steps.at - SLACK + np.count_nonzero(2 * chance < chance[:, -1:], axis=1)
    for index in np.flatnonzero(middle != steps.at).tolist():
        own, old, new = steps.row[index], steps.at[index], middle[index]
        fit.starts[own, [old, new]] = False, True
        for matrix in (fit.evidence, fit.margin):
            matrix[own, new] = matrix[own, old]
        fit.levels[own, min(old, new) : max(old, new)] = (before if new > old else after)[index]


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
    nights_per_sample += WANDER * (lead * trail / length - MIN_RUN).clip(0)
    evidence = np.minimum(evidence, shorter * most_per_night) / nights_per_sample

    noise = length / np.add.reduceat(weights, first)
    required = np.where(size > 0, block.required_up[row, at], block.required_down[row, at])
    margin = evidence - (required + (noise / VERY_NOISY) ** 2) * (1 + BRIEF / shorter)
    sides = np.column_stack([first, first + lead]).ravel()
    high = np.add.reduceat(offsets(0.5) > 0, sides, dtype=np.int32)
    held_before = np.where(size > 0, lead - high[::2], high[::2])
    held_after = np.where(size > 0, high[1::2], trail - high[1::2])
    # Two nights may be the baseline of a slowdown, but two bad first nights are no improvement.
    baseline = np.where(size > 0, 2, block.needed[row, at])
    valid = held_before >= np.where(steps.left == 0, baseline, block.needed[row, steps.left])
    valid &= (held_after >= block.needed[row, at]) & (np.abs(size) >= MIN_SCORE * noise)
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
    calm = np.minimum(
        weights * (ROUGH * block.count[rows] / weights.sum(axis=1)).astype(np.float32)[:, None], 1
    )
    reach = REACH * np.square(distance)
    outliers = np.count_nonzero(
        (residuals * calm)[index] * distance[:, None] > reach[:, None], axis=1
    )
    # The first outlier does not count, so that one bad night never raises the bar.
    rate = np.maximum(outliers - 1, 1e-4) / block.count[row]
    return -np.log(rate), _nights_per_sample(residuals * weights)[index]


def _nights_per_sample(scores: Array) -> Array:
    scores = np.clip(scores, -3, 3)
    correlation = (scores[:, 1:] * scores[:, :-1]).sum(axis=1) / (np.square(scores).sum(axis=1) + 1)
    nights: Array = 1 + AUTOCORRELATION_WEIGHT * np.maximum(correlation, 0)
    return nights
