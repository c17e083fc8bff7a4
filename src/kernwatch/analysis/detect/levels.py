"""Fits flat levels to each series, including those that flip between two."""

from collections import deque

import numpy as np

from kernwatch.analysis.arrays import (
    Array,
    Packing,
    chunks,
    filled,
    median,
    median_of_three,
    members,
    quantile,
)

# Fits flat levels to packed log times under a heavy-tailed cost.


DEGREES = 4.0
"""Degrees of freedom of the Student-t cost."""
CAP = 12.0
"""The most that one measurement can count, however far out it lies."""
MIN_RUN = 3
CANDIDATES = (8, 16, 48)
SPACING = 2.2
"""A series gets the fewest candidate levels that lie about this far apart, in units of noise."""


def cost(scores: Array) -> Array:
    """The capped negative log-likelihood of residuals given in units of noise."""
    costs: Array = np.square(scores)
    costs *= 1 / DEGREES
    costs += 1
    np.log(costs, out=costs)
    costs *= (DEGREES + 1) / 2
    return np.minimum(costs, CAP, out=costs)


def best_levels(
    values: Array,
    weights: Array,
    penalty: Array,
    count: Array,
    second: tuple[Array, Array] | None = None,
) -> Array:
    """Each cell's rough level in the split with the least cost plus a penalty for each step.

    `weights` is 1 / noise, and both it and `values` are 0 in the padding. Levels come from a few
    candidates per series, which makes the search exact and linear in the number of nights.
    `second` gives each series the distance to a second level, and the price of a night there.
    """
    levels = np.zeros_like(values)
    if values.shape[1] < MIN_RUN + 2:
        return levels
    ordered, length = _range(values, weights, count)
    tier = np.searchsorted(CANDIDATES[:-1], length[:, -1] / SPACING)
    for rows in members(tier):
        marks = np.linspace(0.02, 0.999, CANDIDATES[tier[rows[0]]])
        candidates = _at_marks(ordered[rows], length[rows], marks)
        other = (second[0][rows], second[1][rows]) if second else None
        value, weight, price = (np.ascontiguousarray(a[rows].T) for a in (values, weights, penalty))
        levels[rows] = _trace_back(_search(candidates, value, weight, price, other), candidates)
    return levels


def _search(
    candidates: Array,
    values: Array,
    weights: Array,
    penalty: Array,
    second: tuple[Array, Array] | None,
) -> Array:
    """Per night and series, how the best split up to there ends: its last start and candidate."""
    kinds = len(candidates)
    # total is the cost of all nights so far at each candidate. Adding entry gives the cost of the
    # best split that ends at that candidate, and origin says where it went there.
    total, entry = np.zeros_like(candidates), np.zeros_like(candidates)
    own = np.arange(kinds, dtype=np.int32)[:, None]
    origin = np.repeat(own, candidates.shape[1], axis=1)
    offers: deque[Array] = deque(maxlen=MIN_RUN)
    endings = np.empty(values.shape, np.int32)
    for night in range(len(values)):
        scores = (candidates - values[night]) * weights[night]
        costs = cost(scores)
        if second:
            np.minimum(costs, cost(scores + second[0] * weights[night]) + second[1], out=costs)
        total += costs
        if night > MIN_RUN:
            start = night - MIN_RUN + 1
            offer = offers[0] + penalty[start]
            np.maximum(origin, (offer < entry) * (own + start * kinds), out=origin)
            np.minimum(entry, offer, out=entry)
        splits = total + entry
        best = splits.min(axis=0)
        endings[night] = ((splits == best) * origin).max(axis=0)
        offers.append(best - total)
    return endings


def _trace_back(endings: Array, candidates: Array) -> Array:
    nights, series = endings.shape
    found = []
    rows, last = np.arange(series), np.full(series, nights - 1)
    while len(rows):
        first, level = np.divmod(endings[last, rows], len(candidates))
        found.append((rows * nights + first, last + 1 - first, candidates[level, rows]))
        rows, last = rows[first > 0], first[first > 0] - 1
    cells, lengths, levels = (np.concatenate(column) for column in zip(*found, strict=True))
    order = np.argsort(cells)
    return np.repeat(levels[order], lengths[order]).reshape(series, nights)


def _range(values: Array, weights: Array, count: Array) -> tuple[Array, Array]:
    """Each series' smoothed values in order, and a measure along them to space candidates by.

    It grows where most nights lie, and also across each gap to a brief, distant level.
    """
    smooth = median_of_three(values[:, :-2], values[:, 1:-1], values[:, 2:])
    ordered = np.sort(np.where(np.arange(smooth.shape[1]) < count[:, None] - 2, smooth, np.nan))
    gaps = np.diff(ordered, prepend=ordered[:, :1]) * weights.max(axis=1, keepdims=True)
    crowding = (4 / np.maximum(count, 1)[:, None]).astype(np.float32)
    return filled(ordered), np.cumsum(filled(np.minimum(gaps, 2) + crowding), axis=1)


def _at_marks(ordered: Array, length: Array, marks: Array) -> Array:
    """The values at given shares of each row's measure, with one column per row."""
    rows = np.arange(len(ordered))
    shares = length / (length[:, -1:] + np.float32(1e-9)) + 2.0 * rows[:, None]
    cells = np.searchsorted(shares.ravel(), marks[:, None] * (length[:, -1] > 0) + 2.0 * rows)
    values: Array = ordered.take(cells)
    return values


def fit_levels(values: Array, weights: Array, starts: Array) -> Array:
    """Each cell's level: the median of its segment, refined by one Student-t step."""
    first = np.flatnonzero(starts)
    lengths = np.diff(first, append=values.size)
    # One sort orders the values within every segment, with the padding last.
    offsets = np.cumsum(starts, axis=1) * 4096.0
    keys = np.sort(offsets + np.where(weights > 0, values, 2048), axis=1)
    ordered = (keys - offsets).ravel()
    count = np.add.reduceat((weights > 0).ravel(), first, dtype=np.int32)
    middle = (ordered[first + np.maximum(count - 1, 0) // 2] + ordered[first + count // 2]) / 2
    middle = np.where(count > 0, middle, 0).astype(np.float32)
    residuals = values.ravel() - np.repeat(middle, lengths)
    precision = np.square(weights.ravel())
    robust_weights = precision / (DEGREES + precision * np.square(residuals))
    pull = np.add.reduceat(robust_weights * residuals, first) / (
        np.add.reduceat(robust_weights, first) + 1e-20
    )
    return np.repeat(middle + pull, lengths).reshape(values.shape)


# Recognises series that flip between two levels, and folds the rarer level onto the other.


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


def folds(logs: Array, levels: Array, floor: Array, required: Array) -> Array:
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
    return result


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
        levels = best_levels(values, weights, penalty, count, (way, price))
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
