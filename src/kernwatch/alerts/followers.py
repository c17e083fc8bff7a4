"""Which kernels of a family took part in its step: its evidence counts for the weaker members."""

import numpy as np

from kernwatch.analysis.arrays import MAD_TO_SIGMA, Array, median
from kernwatch.analysis.detect.types import Change
from kernwatch.analysis.grid import Grid

MIN_GROUP = 3
OWN_EVIDENCE = 12
"""About what a step needs when no related kernel shows it."""
WINDOW = 20
APART = 3
"""A kernel with another change within this many nights is left to that change."""
MIN_OTHERS = 6
LIKELY = 0.8
"""How probable it must be that a kernel moved, for it to join its family's step."""


def drop_weak_changes(changes: list[Change]) -> list[Change]:
    """Drops the steps that count only because related kernels moved, if those moved far more."""
    sizes = np.abs(np.log([change.ratio for change in changes]))
    small = sizes < np.median(sizes) / 3
    return [
        change
        for change, is_small in zip(changes, small, strict=True)
        if not (is_small and change.confirmed and change.evidence < OWN_EVIDENCE)
    ]


def followers(
    grid: Grid, steps: list[Change], night: int, noise: Array, changed: Array, smallest: Array
) -> list[Change]:
    """The steps of the siblings that probably moved too, though too little to show it alone.

    `changed` marks the cells of every known change, and gains theirs.
    """
    found = []
    for way in (1, -1):
        leaders = [step for step in steps if way * np.log(step.ratio) > 0]
        if len(leaders) >= MIN_GROUP:
            found += _followers(grid, leaders, night, noise, changed, smallest)
            changed[[step.series for step in found], night] = True
    return found


def _followers(
    grid: Grid, leaders: list[Change], night: int, noise: Array, changed: Array, smallest: Array
) -> list[Change]:
    led, way = [step.series for step in leaders], np.sign(np.log(leaders[0].ratio))
    old, new = _sides(grid, led, night, changed)
    before, after = median(old), median(new)
    move, related = after - before, np.isin(grid.families, grid.families[led])
    if np.count_nonzero(others := ~related & np.isfinite(move)) >= MIN_OTHERS:
        move -= np.median(move[others])
    # A move that was not reported counts as noise, so the nights before it count too.
    scatter = MAD_TO_SIGMA * median(np.abs(old - before[:, None]))
    own = np.minimum(noise, np.fmax(scatter, np.median(noise[led])))
    error = own * np.sqrt(_variance_of_median(old) + _variance_of_median(new))

    previous = night - 1 - np.isfinite(old).argmax(axis=1)
    position = night + np.isfinite(new).argmax(axis=1)
    every = np.arange(len(move))
    new_code = grid.code[every, previous] != grid.code[every, position]
    leads = np.isin(every, led)
    free = related & ~changed[:, max(night - APART + 1, 0) : night + APART].any(axis=1)
    move[led] = np.log([step.ratio for step in leaders])
    rows = np.flatnonzero((leads | free) & np.isfinite(move * error))
    if not leads[rows].any():
        return []
    kinds = 2 * grid.families[rows] + new_code[rows]
    rows = rows[_moved(way * move[rows], error[rows], leads[rows], kinds) & ~leads[rows]]
    confirmed = 2 * sum(step.confirmed for step in leaders) >= len(leaders)
    return [
        Change(
            series=row,
            position=int(position[row]),
            previous=int(previous[row]),
            end=None,
            before=float(np.exp(before[row])),
            after=float(np.exp(after[row])),
            noise=float(noise[row]),
            evidence=float((move[row] / error[row]) ** 2 / 2),
            confirmed=confirmed,
        )
        for row in rows[way * (after - before)[rows] >= smallest[rows]].tolist()
    ]


def _sides(grid: Grid, led: list[int], night: int, changed: Array) -> tuple[Array, Array]:
    """Log times back from `night` and on from it, up to a series' or the leaders' next change."""
    earlier = np.arange(night - 1, max(night - WINDOW, 0) - 1, -1)
    later = np.arange(night, min(night + WINDOW, changed.shape[1]))
    sides = []
    for nights, ends in ((earlier, changed[:, earlier + 1]), (later, changed[:, later])):
        ends[:, 0] = False
        beyond = np.logical_or.accumulate(ends, axis=1)
        beyond |= beyond[led].mean(axis=0) > 0.5
        sides.append(np.where(beyond, np.nan, np.log(grid.time[:, nights])))
    return sides[0], sides[1]


def _variance_of_median(logs: Array) -> Array:
    count = np.isfinite(logs).sum(axis=1)
    variance: Array = np.where(count > 2, 1.4, 1) / count.clip(1)
    return variance


def _moved(move: Array, error: Array, leads: Array, kinds: Array) -> Array:
    """Fits two groups: kernels that held still, and kernels that moved about as the leaders did.

    The share of each kind that moved is fitted too, so if few held still, a small move is enough.
    """
    chance = leads.astype(float)
    still = np.exp(-0.5 * (move / error) ** 2) / error
    _, kind, size = np.unique(kinds, return_inverse=True, return_counts=True)
    for _ in range(30):
        mean = np.average(move, weights=chance)
        spread = np.average((move - mean) ** 2 - error**2, weights=chance)
        width = np.sqrt(max(spread, 0) + error**2)
        share = (np.bincount(kind, chance) / (size + 0.5))[kind]
        moved = share * np.exp(-0.5 * ((move - mean) / width) ** 2) / width
        chance = np.where(leads, 1, moved / (moved + (1 - share) * still + 1e-300))
    likely: Array = chance > LIKELY
    return likely
