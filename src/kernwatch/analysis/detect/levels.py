"""Fits flat levels to packed log times under a heavy-tailed cost."""

from collections import deque

import numpy as np

from kernwatch.analysis.arrays import (
    Array,
    filled,
    median_of_three,
    members,
)

DEGREES = 4.0
"""Degrees of freedom of the Student-t cost."""
CAP = 12.0
"""The most that one measurement can count, however far out it lies."""
MIN_RUN = 3
NEW_CODE_RUN = 2
"""The nights that confirm a level, and those that do if it came with new code."""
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
    brief: Array | None = None,
    second: tuple[Array, Array] | None = None,
) -> Array:
    """Each cell's rough level in the split with the least cost plus a penalty for each step.

    `weights` is 1 / noise, and both it and `values` are 0 in the padding. Levels come from a few
    candidates per series, which makes the search exact and linear in the number of nights.
    `brief` marks the cells in which a level may start that lasts only NEW_CODE_RUN nights.
    `second` gives each series the distance to a second level, and the price of a night there.
    """
    levels = np.zeros_like(values)
    if values.shape[1] < NEW_CODE_RUN + 2:
        return levels
    ordered, length = _range(values, weights, count)
    tier = np.searchsorted(CANDIDATES[:-1], length[:, -1] / SPACING)
    for rows in members(tier):
        marks = np.linspace(0.001, 0.999, CANDIDATES[tier[rows[0]]])
        candidates = _at_marks(ordered[rows], length[rows], marks)
        other = (second[0][rows], second[1][rows]) if second else None
        value, weight, price = (np.ascontiguousarray(a[rows].T) for a in (values, weights, penalty))
        prices = {MIN_RUN: price}
        if brief is not None and brief.any():
            prices[NEW_CODE_RUN] = np.where(brief[rows].T, price, np.inf)
        levels[rows] = _trace_back(_search(candidates, value, weight, prices, other), candidates)
    return levels


def _search(
    candidates: Array,
    values: Array,
    weights: Array,
    penalties: dict[int, Array],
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
        for run, penalty in penalties.items():
            if (start := night - run + 1) >= 2:
                offer = offers[-run] + penalty[start]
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
