"""How far a kernel must move between two runs to count as slower or faster.

docs/reference/thresholds.md states the rule. Noise and thresholds are of the log of the ratio.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import bdtrc, stdtrit

from kernwatch.analysis.arrays import Array, members, pick, quantile
from kernwatch.analysis.grid import Grid, fit_grid
from kernwatch.analysis.pairs import Pairs
from kernwatch.model.alert import AlertSettings

FALSE_ALARMS = 0.01
"""The chance that noise takes any kernel of a comparison past its threshold."""
TAIL, HEAVY_TAIL = 25, 4
"""The degrees of freedom of that noise, and of noise that is seen to have heavy tails."""
MIN_NIGHTS = 6
MIN_PEERS, BAND = 8, 40
FLOOR, ASSUMED, MOVED_CAP = 0.008, 0.03, 0.04
HOST_FLOOR = 0.12
HOST_THRESHOLD, HOST_THRESHOLD_WITH_HISTORY, HOST_CAP = np.log([1.5, 1.15, 1.8])
SPIKE_CAP, SPIKE_RATE = np.log(1.5), 0.02
TOO_LARGE_FOR_NOISE = float(np.log(1.8))
"""A changed kernel that slows this much passes only with an excuse, whatever its past."""
_SLOW_NIGHT = 1.25
MIN_FAMILY, FAMILY_MOVE = 5, 0.03
MAX_REPEATS = 3
"""Repeats share a night and a machine, so more of them add little."""


@dataclass(frozen=True)
class Past:
    """Each series' fit over the nights up to the base: NaN where they are too few."""

    noise: Array
    residuals: Array
    """Series by nights: the log of time over level."""
    level: Array
    """The fitted time at the base."""


def fit_past(pairs: Pairs, past: Grid | None, settings: AlertSettings) -> Past:
    grid = pairs.grid
    unknown = np.full(len(grid.kernels), np.nan)
    if past is None or past.time.shape[1] < MIN_NIGHTS or not len(past.kernels):
        return Past(unknown, np.empty((len(unknown), 0)), unknown)
    rows = past.rows_of(grid.kernels)
    past = _without_unrelated_spikes(pairs, past, rows)
    fit = fit_grid(past, settings)
    known = (rows >= 0) & (np.isfinite(past.time).sum(axis=1)[rows] >= MIN_NIGHTS)
    ends_with_base = past.points["commit"].iloc[-1] == grid.points["commit"].iloc[0]
    return Past(
        np.where(known, fit.noise[rows], np.nan),
        np.where(known[:, None], np.log(past.time / fit.levels)[rows], np.nan),
        np.where(known & ends_with_base, fit.levels[rows, -1], np.nan),
    )


def _without_unrelated_spikes(pairs: Pairs, past: Grid, rows: Array) -> Grid:
    """The slow nights of other code, or of a slow machine, do not excuse a much slower kernel."""
    seen = rows >= 0
    if not (~pairs.unchanged & (pairs.move >= TOO_LARGE_FOR_NOISE))[seen].any():
        return past
    # Its peers lose theirs too, since a short history uses their noise.
    rows, time = rows[seen], past.time.copy()
    code, own_code = past.code[rows], pairs.base(pairs.grid.code)[seen, None]
    unrelated = (code != own_code) & (code > 0) & (own_code > 0)
    unrelated |= (past.canaries > _SLOW_NIGHT * past.canaries.min()).to_numpy(bool).any(axis=1)
    slow = time[rows] > _SLOW_NIGHT * pairs.base_us[seen, None]
    time[rows] = np.where(unrelated & slow, np.nan, time[rows])
    return replace(past, time=time)


def ratio_noise(pairs: Pairs, past: Past) -> Array:
    """From a kernel's history, else from kernels of like size; never less than its samples show."""
    grid = pairs.grid
    floor = np.where(grid.jittery, HOST_FLOOR, FLOOR)
    single = np.where(
        np.isnan(past.noise), np.fmax(_of_peers(pairs), floor) / np.sqrt(2), past.noise
    )
    variance = np.zeros(len(single))
    for side, time_us in ((pairs.base, pairs.base_us), (pairs.head, pairs.head_us)):
        repeats = side(grid.repeats)
        # Some tools round to whole microseconds.
        rounding = np.where(grid.imported & (time_us % 1 == 0), 0.3 / time_us, 0)
        between = np.where(repeats >= MAX_REPEATS, side(grid.spread), np.nan)
        own = np.fmax.reduce([single, side(grid.noise) / 2, between, rounding])
        variance += own**2 / np.sqrt(repeats.clip(1, MAX_REPEATS))
    return np.sqrt(variance)


def thresholds(pairs: Pairs, past: Past, smallest: float) -> Array:
    """Each kernel's threshold, on the side to which it moved."""
    jittery, way = pairs.grid.jittery, np.where(pairs.move < 0, -1, 1)
    # An unchanged kernel cannot fail the gate, so it does not raise the bar for the others.
    tested = pairs.timed & ~pairs.unchanged
    count = np.where(tested, tested.sum(), pairs.timed.sum()).clip(1)
    groups = list(_families(pairs))
    families = list(_moved_families(pairs, past, groups, smallest))
    alone = -stdtrit(TAIL, FALSE_ALARMS / 2 / count) * pairs.noise
    spike = _usual_spike(past, tested) * past.noise
    if _has_heavy_tails(pairs, past, [rows for rows, _ in families]):
        heavy = -stdtrit(HEAVY_TAIL, FALSE_ALARMS / 2 / count) * pairs.noise
        spike = np.where(np.isnan(past.noise), heavy, spike)
    lone = ~_moved_with_siblings(pairs, past, groups, np.abs(pairs.move) >= alone)
    alone = np.fmax(alone, np.minimum(spike, SPIKE_CAP) * lone)
    host_least = np.where(np.isnan(past.noise), HOST_THRESHOLD, HOST_THRESHOLD_WITH_HISTORY)
    on_host = np.clip(alone, host_least, np.maximum(HOST_CAP, 3 * pairs.noise))
    threshold = np.where(jittery, on_host, alone)
    for rows, move in families:
        rows = rows[way[rows] * move > 0]
        with_family = np.clip(abs(move) / 3, 1.5 * pairs.noise[rows], 3 * pairs.noise[rows])
        with_family = np.maximum(with_family, np.where(jittery, host_least, 0)[rows])
        threshold[rows] = np.minimum(threshold[rows], with_family)
    return np.asarray(
        np.fmax(np.maximum(threshold, smallest), _beyond_usual_range(pairs, past, way))
    )


def _of_peers(pairs: Pairs) -> Array:
    """The scatter of the ratios of kernels that take about as long."""
    noise = np.full(len(pairs.move), ASSUMED)
    of_controls = np.zeros(len(noise))
    grid = pairs.grid
    # A backend with enough kernels is judged by its own.
    kinds = [grid.jittery, ~grid.jittery]
    kinds += [clock & (grid.backends == name) for clock in kinds for name in set(grid.backends)]
    for index, kind in enumerate(kinds):
        own = pairs.timed & kind
        controls = own & pairs.unchanged
        by_controls = controls.sum() >= max(BAND, own.sum() / 4)
        rows = np.flatnonzero(controls if by_controls else own)
        if len(rows) < (MIN_PEERS if index < 2 else BAND // 2):
            continue
        sizes = np.log(pairs.base_us)
        bands = np.array_split(rows[np.argsort(sizes[rows])], max(len(rows) // BAND, 1))
        scatter = np.array([_scatter(pairs, band, by_controls) for band in bands])
        # A band's scatter is itself noisy, and an underestimate is a false alarm.
        padded = np.pad(scatter, 1, mode="edge")
        scatter = np.maximum(scatter, np.median([padded[:-2], scatter, padded[2:]], axis=0))
        noise[own] = np.interp(sizes[own], [np.median(sizes[band]) for band in bands], scatter)
        if by_controls:
            of_controls[own] = noise[own]
    # A new compiler can move most kernels, both ways. On a device's clock that is no noise.
    changed = (pairs.new_code | pairs.new_runtime) & ~grid.jittery & ~np.asarray(grid.imported)
    return np.where(changed, np.minimum(noise, np.maximum(of_controls, MOVED_CAP)), noise)


def _scatter(pairs: Pairs, rows: Array, by_controls: bool) -> float:
    """From the closest pairs, which a family that moved does not pull apart (the Qn estimator)."""
    moves, families = pairs.move[rows], pairs.grid.families[rows]
    first, second = np.triu_indices(len(moves), 1)
    if (siblings := families[first] == families[second]).sum() >= 2 * BAND:
        first, second = first[siblings], second[siblings]
    scatter = 2.22 * float(np.quantile(np.abs(moves[first] - moves[second]), 0.25))
    # Noise goes both ways. Where most kernels went one way, the scatter is that of a real change.
    lopsided = abs(np.sign(moves).sum()) > max(2.5 * np.sqrt(len(moves)), 0.4 * len(moves))
    return min(scatter, MOVED_CAP) if lopsided and not by_controls else scatter


def _has_heavy_tails(pairs: Pairs, past: Past, families: list[Array]) -> bool:
    """Whether more kernels lie just outside the noise than a bell curve would put there."""
    lone = pairs.timed & np.isnan(past.noise)
    for rows in families:
        lone[rows] = False
    scores = np.abs(pairs.move / pairs.noise)[lone]
    expected = 0.02 * len(scores)
    return bool(((scores > 2.5) & (scores < 6)).sum() > expected + 2 * np.sqrt(expected) + 0.5)


def _usual_spike(past: Past, tested: Array) -> float:
    """How many times its noise the furthest kernel is off, on a bad night in ten."""
    scores = np.abs(past.residuals[tested]) / past.noise[tested, None]
    furthest = np.fmax.reduce(scores, axis=0, initial=0)
    return float(np.quantile(furthest, 0.9, method="lower")) if len(furthest) else 0.0


def _reach(residuals: Array) -> Array:
    """How far each row has often been above its level. One bad night does not count."""
    if residuals.shape[1] < 2:
        return np.full(len(residuals), np.nan)
    rank = np.maximum(np.isfinite(residuals).sum(axis=1) // 15, 1)
    reach: Array = -pick(np.sort(-residuals, axis=1), rank)
    return reach


def _beyond_usual_range(pairs: Pairs, past: Past, way: Array) -> Array:
    """The move that takes a kernel past where it has often been, such as its other level."""
    base_off = np.nan_to_num(np.log(pairs.base_us / past.level))
    needed: Array = _reach(past.residuals * way[:, None]) + past.noise - way * base_off
    return needed


def _moved_with_siblings(pairs: Pairs, past: Past, families: list[Array], far: Array) -> Array:
    """Of the kernels that moved `far`, those with more such siblings than spikes would give."""
    together = np.zeros(len(far), bool)
    for way in (1, -1):
        hits = far & (way * pairs.move > 0)
        outlying = way * past.residuals > 4 * past.noise[:, None]
        # A bad night of the whole machine says nothing about one family.
        outlying &= outlying.sum(axis=0) < len(far) / 4
        for rows in (rows for rows in families if hits[rows].sum() >= 3):
            count, others = int(hits[rows].sum()), pairs.timed.sum() - len(rows)
            rate = max((hits.sum() - count) / max(others, BAND), SPIKE_RATE)
            nightly = outlying[rows].sum(axis=0)
            usual = np.nan_to_num(_reach(nightly[None].astype(float))[0])
            if count > 2 * usual and bdtrc(count - 1, len(rows), rate) < FALSE_ALARMS / len(
                families
            ):
                together[rows] |= hits[rows]
    return together


def _moved_families(
    pairs: Pairs, past: Past, families: list[Array], smallest: float
) -> Iterator[tuple[Array, float]]:
    """The families that moved as one, though each member's move may be within its noise."""
    scores = pairs.move / pairs.noise
    for rows in families:
        if len(rows) < MIN_FAMILY:
            continue
        move = float(np.median(pairs.move[rows]))
        own = scores[rows] * np.sign(move)
        score = float(np.median(own))
        if score < 1.5 or score * np.sqrt(len(rows)) < 6 or np.mean(own > 0.5) < 0.8:
            continue
        # A family shares its bad nights, so its members are not independent samples.
        nightly = quantile(past.residuals[rows].T, 0.5) * np.sign(move)
        reach = float(_reach(np.abs(nightly)[None])[0])
        if abs(move) >= max(smallest, FAMILY_MOVE if np.isnan(reach) else 2.5 * reach):
            yield rows, move


def _families(pairs: Pairs) -> Iterator[Array]:
    """Each backend's ops and types, and whatever rule fits the kernels that seem to have moved."""
    grid, timed, scores = pairs.grid, np.flatnonzero(pairs.timed), pairs.move / pairs.noise
    yield from (timed[rows] for rows in members(grid.families[timed]))
    for rows in members(grid.kernels.groupby(["backend", "op"]).ngroup().to_numpy()[timed]):
        yield timed[rows]
        among = np.zeros(len(scores), bool)
        among[timed[rows]] = True
        for way in (1, -1):
            yield np.flatnonzero(grid.traits.rule(among & (way * scores > 2), among).kernels)
