"""Noise: each series' own, and what the series of one machine share."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import (
    MAD_TO_SIGMA,
    Array,
    Packing,
    chunks,
    filled,
    median,
    members,
    pick,
    running_sum,
)
from kernwatch.analysis.detect.types import Inputs

# Each series' noise: from its own nights when it has many, else from series of like size.


FLOOR = 0.001
ROUNDING_STEP = 0.01
"""The coarsest step of a time rounded to three digits."""
ASSUMED = 0.02
"""The noise of a series about which nothing is known."""
PRIOR_NIGHTS = 6
PEERS = 50
SHORT = 12
SHORT_MARGIN = 6.0
"""Noise from n measurements is raised by SHORT_MARGIN / n, as it may be too low by chance."""
LARGE_MOVE = float(np.log(1.14))
"""Noise goes both ways. A larger jump is no noise unless the series has come half as far back."""
STRETCH = 31
"""The nights over which a series counts as quiet or noisy."""
CALMEST = 0.8
_JUMPS = NormalDist(0, 2**0.5)


class Noise:
    """Estimates noise as a standard deviation of log time, within levels."""

    def __init__(self, inputs: Inputs) -> None:
        logs, hint = inputs.logs, inputs.hint
        self.count: Array = np.count_nonzero(~np.isnan(logs), axis=1)
        parts = [_from_steps(logs[rows]) for rows in chunks(*logs.shape)]
        own, least, self.floor = (np.concatenate(part) for part in zip(*parts, strict=True))
        self._prior = np.fmax(_from_peers(own, inputs), hint)
        # Between a few releases, most of a series' jumps may be changes of its code.
        rebuilt = (self.count < SHORT) & (2 * inputs.new_code.sum(axis=1) >= self.count)
        self._own = np.where(rebuilt, np.minimum(own, np.maximum(least, 2 * self._prior)), own)
        self.first_guess = self._settle(self._own)

    def around(self, values: Array, levels: Array) -> Array:
        """The noise of `values` around fitted levels. Short series keep their first guess."""
        spread = np.concatenate(
            [_spread(values[rows] - levels[rows]) for rows in chunks(*values.shape)]
        )
        return self._settle(np.where(self.count >= SHORT, spread, self._own))

    def _settle(self, own: Array) -> Array:
        nights = np.maximum(self.count - 2, 0)
        # The prior fades quickly: a quiet series stays quiet among noisy neighbours.
        weight = (PRIOR_NIGHTS / (nights + PRIOR_NIGHTS)) ** 2
        noise = np.where(np.isnan(own), self._prior, (1 - weight) * own + weight * self._prior)
        noise *= 1 + SHORT_MARGIN / np.maximum(self.count, SHORT)
        settled: Array = np.maximum(noise, self.floor).astype(np.float32)
        return settled


def local_noise_factor(scores: Array) -> Array:
    """How much noisier than usual each series is in the weeks around each night."""
    jumps = np.abs(np.diff(scores, axis=1, prepend=np.float32(np.nan)))
    known = (~np.isnan(jumps)).astype(np.float32)
    # Square roots keep a spike from counting for much. Their mean is 0.978 for normal noise.
    roots = filled(np.sqrt(np.minimum(jumps, 16))) / 0.978
    total, weight = (running_sum(a, STRETCH) / STRETCH for a in (roots, known))
    # A short series has too few nights to have a quiet stretch.
    calmest = CALMEST + (1 - CALMEST) * STRETCH / np.maximum(known.sum(axis=1), STRETCH)
    factor: Array = np.maximum(np.square((total + 0.5) / (weight + 0.5)), calmest[:, None])
    return factor


def _spread(residuals: Array) -> Array:
    """A clipped root mean square: as robust as the median deviation, and steadier."""
    sizes = np.abs(residuals)
    limit = 2 * MAD_TO_SIGMA * median(sizes)
    clipped = filled(np.minimum(sizes, limit[:, None]))
    count = np.maximum(np.count_nonzero(~np.isnan(sizes), axis=1), 1)
    spread: Array = np.sqrt((clipped**2).sum(axis=1) / count) / 0.96
    return spread


def _from_steps(logs: Array) -> tuple[Array, Array, Array]:
    """Noise from the median jump between nights, from the smaller jumps, and from rounding."""
    jumps = np.diff(Packing(logs).pack(logs), axis=1, append=np.float32(np.nan))
    sizes = np.abs(jumps)
    tied = (sizes == 0).any(axis=1)
    smallest = np.where(sizes > 0, sizes, ROUNDING_STEP).min(axis=1)
    floor = np.maximum(np.where(tied, np.minimum(smallest, ROUNDING_STEP) / 2, 0), FLOOR)
    count = np.count_nonzero(~np.isnan(sizes), axis=1)
    both_ways = np.minimum(np.fmax.reduce(jumps, axis=1), -np.fmin.reduce(jumps, axis=1))
    sizes.sort(axis=1)
    plausible = np.count_nonzero(sizes <= np.maximum(2 * both_ways, LARGE_MOVE)[:, None], axis=1)

    def from_rank(rank: Array) -> Array:
        shares, index = np.unique(rank.clip(1) / (count.clip(1) + 1), return_inverse=True)
        expected = np.array([_JUMPS.inv_cdf(0.5 + share / 2) for share in shares])[index]
        size = pick(sizes, np.minimum(rank, plausible) - 1)
        # A single jump may be a change, and so may one of two.
        return np.where((count > 1) & (plausible > 0), size / expected, np.nan)

    return from_rank((count + 1) // 2), from_rank((count + 3) // 4), floor


def _from_peers(own: Array, inputs: Inputs) -> Array:
    """The typical noise of series that take about as long: short kernels are the noisy ones."""
    size, hint = inputs.centre, inputs.hint
    known = inputs.order[~np.isnan(own[inputs.order])]
    if len(known) < 5:
        return np.where(np.isnan(hint), ASSUMED, ASSUMED / 2)
    bands = np.array_split(known, max(len(known) // PEERS, 1))
    sizes = [np.median(size[band]) for band in bands]
    typical = [np.quantile(own[band], 0.6) for band in bands]
    typical_noise: Array = np.interp(size, sizes, typical)
    return typical_noise


# The passing noise that the series of one machine share on a night.


MIN_SERIES = 6
MAX_PATTERNS = 4
MIN_PATTERN_NIGHTS = 4.0
"""A pattern must recur. One that shows on a night or two may be a change in a family."""
CORRECTION_ERROR = 0.6
"""The share of a correction by which it may itself be wrong."""
ABOVE_CHANCE = 1.5
"""How far a pattern must be above the strongest that independent noise would show."""
RIDGE = 1.0
SPIKE = 3.5
TWIN_MARGIN = 0.8
"""In standard errors, how far twins must correlate beyond the most that chance would give."""


def shared_noise(residuals: Array, noise: Array) -> Array:
    """What the other series predict of each residual.

    A night is explained as one shift of all series plus a few recurring patterns, such as short
    kernels slowing together. The regression is robust, so series that really changed pull little.
    """
    measured = ~np.isnan(residuals)
    usable = measured & (measured.sum(axis=0) >= MIN_SERIES)
    scores = filled(residuals) / noise[:, None]
    uniform = 1 / noise
    typical = filled(median(np.ascontiguousarray(residuals.T)))
    loadings = np.column_stack([uniform / np.sqrt(np.mean(uniform**2)), _patterns(scores, usable)])
    size = loadings.shape[1]
    pairs = (loadings[:, :, None] * loadings[:, None, :]).reshape(len(loadings), -1)
    ridge = RIDGE * np.eye(size, dtype=np.float32)
    predicted = typical / noise[:, None]
    for _ in range(3):
        robust_weights = usable * (3 / (2 + np.square(scores - predicted)))
        inverse = np.linalg.inv((robust_weights.T @ pairs).reshape(-1, size, size) + ridge)
        strengths = np.einsum("nij,nj->ni", inverse, (robust_weights * scores).T @ loadings)
        predicted = loadings @ strengths.T
    leverage = np.minimum(robust_weights * (pairs @ inverse.reshape(len(inverse), -1).T), 0.9)
    from_others: Array = (predicted - leverage * scores) / (1 - leverage) * noise[:, None]
    return from_others


def twin_noise(residuals: Array, noise: Array) -> Array:
    """What each series' closest twin predicts of its residuals. `noise` is by cell.

    Two kernels may share noise that the rest of the machine does not, such as that of one library.
    """
    scores = filled(residuals / noise).clip(-2.5, 2.5)
    jumps = np.diff(scores, axis=1)
    jumps /= np.linalg.norm(jumps, axis=1, keepdims=True) + 1e-6
    correlations = jumps @ jumps.T
    np.fill_diagonal(correlations, 0)
    twin = correlations.argmax(axis=1)
    best = pick(correlations, twin)
    # The correlation of two series' jumps has a variance of 1.5 over their number.
    by_chance = np.sqrt(1.5 * 2 * np.log(len(scores))) + TWIN_MARGIN
    best[best * np.sqrt(scores.shape[1]) < by_chance] = 0
    predicted: Array = best[:, None] * scores[twin] * noise
    return predicted


def _patterns(scores: Array, usable: Array) -> Array:
    """Principal components of night-to-night differences, in which a missed step barely shows."""
    jumps = np.diff(scores, axis=1) * (usable[:, 1:] & usable[:, :-1])
    limit = 3 * np.maximum(median(np.ascontiguousarray(np.abs(jumps).T)), 1)
    jumps = np.clip(jumps, -limit, limit)
    lengths = np.linalg.norm(jumps, axis=0)
    jumps = jumps[:, lengths > 0] / lengths[lengths > 0]
    series, nights = jumps.shape
    if nights < 2 * MIN_PATTERN_NIGHTS:
        return np.empty((series, 0), np.float32)
    if series <= nights:
        power, patterns = np.linalg.eigh(jumps @ jumps.T)
    else:
        power, timing = np.linalg.eigh(jumps.T @ jumps)
        patterns = jumps @ timing[:, -MAX_PATTERNS:] / np.sqrt(np.abs(power[-MAX_PATTERNS:]) + 1e-9)
    by_chance = ABOVE_CHANCE * (1 + np.sqrt(nights / series)) ** 2
    real = power[-MAX_PATTERNS:] > max(by_chance, MIN_PATTERN_NIGHTS)
    found: Array = patterns[:, -MAX_PATTERNS:][:, real] * np.float32(np.sqrt(series))
    return found


def spike_rate(residuals: Array, noise: Array) -> float:
    """The share of residuals that normal noise would hardly give. No one series counts for much."""
    spikes = np.count_nonzero(np.abs(residuals) > SPIKE * noise[:, None], axis=1)
    count = np.count_nonzero(~np.isnan(residuals), axis=1)
    return float(np.minimum(spikes, 1 + count / 30).sum() / max(count.sum(), 1))


def night_noise(residuals: Array, shared: Array, noise: Array) -> Array:
    """Each cell's noise: more on a night that was rough for most, or needed a large correction."""
    sizes = np.ascontiguousarray(np.abs(residuals).T)
    enough = np.count_nonzero(~np.isnan(sizes), axis=1) >= MIN_SERIES
    rough = np.where(enough, np.maximum(median(sizes / noise) * MAD_TO_SIGMA, 1), 1)
    error = CORRECTION_ERROR * np.maximum(np.abs(shared), median(np.abs(shared).T))
    # A correction that left little on its night was not far wrong.
    np.minimum(error, np.where(enough, 1.5 * MAD_TO_SIGMA * median(sizes), np.inf), out=error)
    cells: Array = np.maximum(noise[:, None] * rough, np.sqrt(noise[:, None] ** 2 + error**2))
    return cells


# Which series share a machine, where one was swapped, and how the machines of a pool differ.


MIN_STINT = 3
MIN_VISITS = 5


@dataclass(frozen=True)
class Machines:
    """How the series relate to their machines."""

    cohorts: list[Array]
    """Sets of series that are measured together."""
    swaps: Array
    """Cells where a series left a machine for good. Its level starts afresh there."""
    pooled: Array
    """The series that wander between machines."""


def arrange(inputs: Inputs) -> Machines:
    """Reads the machine code of every cell."""
    machine, logs, order = inputs.machine, inputs.logs, inputs.order
    swaps = np.zeros(logs.shape, bool)
    home = np.zeros(len(logs), int)
    pooled = np.zeros(len(logs), bool)
    for rows in chunks(*logs.shape):
        packing = Packing(logs[rows])
        codes = packing.pack(machine[rows], -1)
        home[rows] = pick(codes, np.maximum(packing.count - 1, 0))
        moves = np.zeros(codes.shape, bool)
        moves[:, 1:] = (codes[:, 1:] != codes[:, :-1]) & packing.used[:, 1:]
        lasting = _lasting(moves, packing.count)
        swaps[rows] = packing.unpack(moves & lasting[:, None], False)
        pooled[rows] = ~lasting
    cohorts = [order[own] for own in members(np.where(pooled, -2, home)[order])]
    return Machines(cohorts, swaps, np.flatnonzero(pooled))


def _lasting(moves: Array, count: Array) -> Array:
    """Whether a series moves so rarely that each stint can have a level of its own."""
    rare: Array = moves.sum(axis=1) <= np.maximum(count / (4 * MIN_STINT), 2)
    return rare


def pool_offsets(logs: Array, machine: Array, levels: Array | None) -> Array:
    """How much slower each cell's machine is for its series than the pool's other machines.

    A machine that a series seldom visits is taken to be as slow as it is for all series. A short
    series has no offsets, which would take its steps for machines.
    """
    measured = ~np.isnan(logs)
    measured &= measured.sum(axis=1, keepdims=True) >= SHORT
    if levels is None:
        weight = running_sum(measured.astype(np.float32), 13)
        levels = running_sum(filled(logs), 13) / np.maximum(weight, 1)
    cells = pd.DataFrame(
        {
            "series": np.nonzero(measured)[0],
            "machine": machine[measured],
            "residual": (logs - levels)[measured],
        }
    )
    own = cells.groupby(["series", "machine"])["residual"]
    common = cells.groupby("machine")["residual"]
    fallback = common.transform("median").where(common.transform("size") >= MIN_VISITS, 0)
    offsets = np.zeros_like(logs)
    offsets[measured] = own.transform("median").where(own.transform("size") >= MIN_VISITS, fallback)
    return offsets
