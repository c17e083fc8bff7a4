"""Recognises series that flip between two levels, and folds the rarer level onto the other."""

import numpy as np

from kernwatch.analysis.arrays import Array, Packing, chunks, filled, median, quantile
from kernwatch.analysis.detect.levels import best_levels, cost
from kernwatch.analysis.detect.noise import LARGE_MOVE

MIN_VISITS = 3
"""Two regressions that were both reverted do not make a series unstable."""
MIN_SHARE = 0.1
LARGE = 3.0
APART = 4.5
"""In units of noise, the least distance between two levels."""
LIKE = 0.6
"""The share of its large jumps that must be of one size."""
GAIN = 0.7
"""What a second level must save a night, for a series that never stays there."""
PRICE = 1.5
"""Scales the price of a night at the rarer level, which makes too long a stay a step."""
OUTLIER_COST = 3.0
MAX_OUTLIERS = 0.4
"""Nights at neither level, as a share of those at the rarer one. More is just a heavy tail."""


def folds(logs: Array, levels: Array, floor: Array, required: Array, new_code: Array) -> Array:
    """What to subtract from each cell to bring it to its series' commoner level.

    Both levels move together in this fit, so only a move beyond both is left as a step.
    """
    parts = [_flips(logs[rows], floor[rows]) for rows in chunks(*logs.shape)]
    flips = np.hstack(parts).astype(np.float32)
    suspects = np.flatnonzero(flips[0])
    result = np.zeros(logs.shape, np.float32)
    for part in chunks(len(suspects), logs.shape[1]):
        rows = suspects[part]
        result[rows] = _fold(logs[rows], levels[rows], required[rows], flips[:, rows])
    for row in suspects[result[suspects].any(axis=1)].tolist():
        measured = ~np.isnan(logs[row])
        result[row, measured] = _without_steps(result[row, measured], new_code[row, measured])
    return result


def _without_steps(fold: Array, new_code: Array) -> Array:
    """Flips that come with new code are steps, and so is a long last stay at a far slower level."""
    flips = np.flatnonzero(np.diff(fold)) + 1
    if not len(flips):
        return fold
    rare = 4 * new_code.sum() < len(fold)
    if rare and 2 * new_code[flips].sum() > len(flips):
        return np.zeros_like(fold)
    stays = np.diff(flips, prepend=0, append=len(fold))
    seldom = 2 * stays[-3::-2].sum() < flips[-1]
    long = seldom and stays[-1] > 2 * stays[-3::-2].max(initial=0) + 1
    long = long or (rare and new_code[flips[-1]])
    if long and fold[-1] - fold.min() >= LARGE_MOVE:
        fold = fold - fold.min()
        fold[flips[-1] :] = 0
    return fold


def _flips(logs: Array, floor: Array) -> Array:
    """Looks for many jumps of one size, both up and down.

    Gives that size or else 0, the noise within a level, and the chance that a night at the rarer
    level is followed by another.
    """
    packing = Packing(logs)
    jumps = np.diff(packing.pack(logs), axis=1)
    sizes = np.abs(jumps)
    # The lower quartile of the jumps holds even when half of them are flips.
    noise = np.fmax(quantile(sizes, 0.25) / 0.45, floor.astype(np.float32))
    large = sizes > LARGE * noise[:, None]
    gap = filled(median(np.where(large, sizes, np.nan)))
    like = large & (np.abs(sizes - gap[:, None]) < np.minimum(gap / 3, 4 * noise)[:, None])
    visits = np.minimum((like & (jumps > 0)).sum(axis=1), (like & (jumps < 0)).sum(axis=1))
    real = (visits >= MIN_VISITS) & (like.sum(axis=1) >= LIKE * large.sum(axis=1))
    real &= gap > (LARGE + 1) * noise
    jumps, like = jumps[real], like[real]
    latest = np.maximum.accumulate(like * np.arange(like.shape[1]), axis=1)
    side = np.take_along_axis(np.sign(filled(jumps)) * like, latest, axis=1) * ~np.isnan(jumps)
    rarer = np.ones(len(logs))
    rarer[real] = np.minimum((side > 0).sum(axis=1), (side < 0).sum(axis=1))
    return np.stack([gap * real, noise, np.clip(1 - visits / rarer, 0.3, 0.95)])


def _fold(logs: Array, fitted: Array, required: Array, flips: Array) -> Array:
    """Fits a rarer level above and below, and keeps one that clearly beats the `fitted` levels."""
    gap, noise, stay = flips
    packing = Packing(logs)
    values, weights, count = packing.pack(logs, 0), packing.used / noise[:, None], packing.count
    penalty, price = packing.pack(required.astype(np.float32), np.inf), -PRICE * np.log(stay)
    plain = packing.pack(fitted, 0)
    best = (
        _total(cost((values - plain) * weights), _steps(plain, packing), penalty)
        - GAIN * (1 - stay) * count
    )
    result = np.zeros_like(logs)
    for way in (gap, -gap):
        levels = best_levels(values, weights, penalty, count, second=(way, price))
        away = (np.abs(values - levels - way[:, None]) < np.abs(values - levels)) & packing.used
        misfit = np.abs(values - levels - way[:, None] * away)
        costs, visited = cost(misfit * weights), away.sum(axis=1)
        total = _total(costs + price[:, None] * away, _steps(levels, packing), penalty)
        better = (
            (total < best)
            & (visited >= MIN_SHARE * count)
            & (_steps(levels, packing).sum(axis=1) <= _steps(plain, packing).sum(axis=1))
            & ((costs > OUTLIER_COST).sum(axis=1) <= MAX_OUTLIERS * visited)
            & (gap > APART * quantile(np.where(packing.used, misfit, np.nan), 0.68))
        )
        result[better] = (way[:, None] * away)[better]
        best = np.minimum(best, total)
    return packing.unpack(result, 0)


def _steps(levels: Array, packing: Packing) -> Array:
    steps: Array = (levels[:, 1:] != levels[:, :-1]) & packing.used[:, 1:]
    return steps


def _total(costs: Array, steps: Array, penalty: Array) -> Array:
    total: Array = costs.sum(axis=1) + np.where(steps, penalty[:, 1:], 0).sum(axis=1)
    return total
