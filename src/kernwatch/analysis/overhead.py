"""Launch overhead: the same microseconds on kernels of every size, for all or part of a run."""

import numpy as np

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.pairs import Pairs

MAX_OVERHEAD_US = 50
MIN_SMALL_KERNELS = 6
MIN_SHARE = 0.4
"""Of the kernels that are small enough to show an overhead, the share that must have gained it."""
MIN_SIZE_RANGE = 2
"""On kernels that are more alike in time than this factor, an overhead looks like a slowdown."""
_FITTING, _SMALLEST, _GUESSES = 0.8, 0.01, 32
_BY_SIZE = ("at_least", "at_most")


def added(overhead_us: float | Array, base_us: Array) -> Array:
    """The log ratio that it gives."""
    move: Array = np.log(np.maximum(1 + overhead_us / base_us, 0.05))
    return move


def shown_by(pairs: Pairs, overhead_us: float) -> Array:
    """The kernels that are small enough to show it through their noise."""
    size = np.abs(added(overhead_us, pairs.base_us))
    return np.asarray(pairs.timed & (size > np.maximum(1.5 * pairs.noise, _SMALLEST)))


def gained(pairs: Pairs, overhead_us: float) -> Array:
    """The kernels that show it, and whose move is nearer to it than to none."""
    expected = added(overhead_us, pairs.base_us)
    nearer = np.abs(pairs.move - expected) < np.abs(pairs.move)
    return np.asarray(shown_by(pairs, overhead_us) & nearer)


def overhead_of(pairs: Pairs, own: Array) -> float:
    """The microseconds that explain the moves of the kernels `own` better than a factor, else 0."""
    overhead = _best_guess(pairs, own)
    shows, followed = own & shown_by(pairs, overhead), own & gained(pairs, overhead)
    if followed.sum() < max(MIN_SMALL_KERNELS, MIN_SHARE * shows.sum()):
        return 0.0
    smallest, largest = np.quantile(pairs.base_us[own & pairs.timed], [0.05, 0.95])
    if largest < MIN_SIZE_RANGE * smallest:
        return 0.0
    if not fits(pairs, own, overhead) or _picked_by_a_trait(pairs, followed, shows):
        return 0.0
    # The factor is fitted to all that moved, so that choosing among them favours neither.
    moved = followed | (shows & (np.abs(pairs.move) > 2 * pairs.noise))
    moves, expected = pairs.move[moved], added(overhead, pairs.base_us[moved])
    one_factor = np.abs(moves - np.median(moves)).mean()
    return overhead if np.abs(moves - expected).mean() < 0.85 * one_factor else 0.0


def fits(pairs: Pairs, own: Array, overhead_us: float) -> bool:
    """Whether nearly all of `own` that could show it, and that moved at all, moved by that much."""
    expected = added(overhead_us, pairs.base_us)
    close = np.abs(pairs.move - expected) <= 0.25 * np.abs(expected) + 2 * pairs.noise
    moved = own & shown_by(pairs, overhead_us) & (np.abs(pairs.move) > 2 * pairs.noise)
    return bool(moved.any() and close[moved].mean() >= _FITTING)


def is_partial(pairs: Pairs, own: Array, overhead_us: float) -> bool:
    shows = own & shown_by(pairs, overhead_us)
    return bool(gained(pairs, overhead_us)[shows].mean() < _FITTING)


def _best_guess(pairs: Pairs, own: Array) -> float:
    """What leaves the least unexplained, if each kernel gained either that or nothing."""
    gains = pairs.head_us - pairs.base_us
    clear = own & (np.abs(pairs.move) > 2 * pairs.noise) & (np.abs(gains) <= MAX_OVERHEAD_US)
    if not clear.any():
        return 0.0
    guesses = np.quantile(gains[clear], np.linspace(0, 1, _GUESSES))
    moves, noise = pairs.move[own], pairs.noise[own].clip(_SMALLEST)
    misfits = np.abs(moves - added(guesses[:, None], pairs.base_us[own]))
    costs = np.log1p((np.minimum(misfits, np.abs(moves)) / noise) ** 2).sum(axis=1)
    return float(guesses[costs.argmin()])


def _picked_by_a_trait(pairs: Pairs, followed: Array, shows: Array) -> bool:
    """A compiler may add a dispatch to one type or to ragged shapes. The machine cannot choose."""
    if followed.sum() >= _FITTING * shows.sum():
        return False
    rule = pairs.grid.traits.rule(followed, shows)
    by_kind = any(condition.relation not in _BY_SIZE for condition in rule.conditions)
    return by_kind and bool((rule.kernels != followed).sum() <= 0.05 * shows.sum())
