"""How far a kernel's time moves between two runs when nothing changed.

docs/reference/thresholds.md states the rule. Noise is of the log of the ratio.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import MAD_TO_SIGMA, Array, Packing, filled, median, pick, window
from kernwatch.analysis.grid import Grid, fit_grid
from kernwatch.analysis.pairs import Pairs
from kernwatch.model.alert_settings import AlertSettings

MIN_NIGHTS = 6
PRIOR_NIGHTS = 6
"""The noise of kernels of like size counts for as much as this many of a kernel's own nights."""
MIN_PEERS, BAND = 8, 40
FLOOR, ASSUMED, LEAST_MOVED_CAP, MOVED_CAP = 0.008, 0.03, 0.015, 0.04
HISTORY_FLOOR, HOST_FLOOR = 0.002, 0.12
TOO_LARGE_FOR_NOISE = float(np.log(1.8))
"""A changed kernel that slows this much passes only with an excuse, whatever its past."""
_SLOW_NIGHT = 1.25
CROWD, CROWD_SHARE = 5, 0.08
PROCESS_FLOOR, PROCESS_FLOOR_WITH_HISTORY = 0.0095, 0.008
LONG_FLOOR, LONG_US = 0.0125, 500
JUMP_US, JUMP_CAP, SHORT_US = 0.27, 0.06, 8
WANDER_US, WANDER_CAP = 50, 0.035
_UNSETTLED = 0.01
MAX_REPEATS = 3
"""Repeats share a night and a machine, so more of them add little."""


@dataclass(frozen=True)
class Past:
    """Each series' fit over the nights up to the base: NaN where they are too few."""

    noise: Array
    """Of one time, not of a ratio."""
    residuals: Array
    """Series by nights: the log of time over level."""
    scores: Array
    """The residuals, each over the noise of a ratio as the other nights show it."""
    level: Array
    """The fitted time at the base."""
    dip: Array
    """How much faster the base alone was than the two nights before, unless it changed the code."""
    usual_range: Array
    """How far it has often been from its level; with few nights, how far the same code moved."""


def stated_noise(pairs: Pairs) -> Array:
    """The "usual noise" that users see, wherever they see it: of the move between two runs."""
    return np.asarray(np.fmax(np.fmax(pairs.noise, _least_noise(pairs)), pairs.usual_range / 2))


def shared_noise(grid: Grid, past: Past) -> Array:
    """For each series, the part of a move's noise that its backend's kernels have in common."""
    nightly = pd.DataFrame(past.residuals).groupby(grid.backends).median()
    return np.asarray(np.sqrt(2 * (nightly**2).mean(axis=1)).reindex(grid.backends), float)


def noise_of_fit(grid: Grid, time_us: Array, noise: Array) -> Array:
    """The same for a fit of a history, whose `noise` is of one time."""
    return np.asarray(np.fmax(np.sqrt(2) * noise, between_processes(grid, time_us)))


def has_short_history(pairs: Pairs) -> Array:
    """Whether the noise rests on other kernels' and on the samples, for lack of its own nights."""
    nights = np.isfinite(pairs.grid.time).sum(axis=1) if pairs.nights is None else pairs.nights
    return np.asarray(nights < MIN_NIGHTS)


def _least_noise(pairs: Pairs) -> Array:
    grid = pairs.grid
    samples = np.fmax(pairs.base(grid.noise), pairs.head(grid.noise))
    # Samples that never settle mostly have two levels, and the median may land on either.
    unsettled = np.where(samples > _UNSETTLED, 1.5 * samples, 0)
    least = np.maximum(unsettled, PROCESS_FLOOR * has_short_history(pairs))
    least = np.fmax(least, _clock_wander(pairs))
    time_us = np.fmin(pairs.base_us, pairs.head_us)
    return np.asarray(np.fmax(between_processes(grid, time_us), least * (not grid.imported)))


def _clock_wander(pairs: Pairs) -> Array:
    """At the power limit the clock wanders, and a run's median lands anywhere among its samples.

    A short kernel's samples scatter for other reasons, which average out.
    """
    scatter = np.fmax(pairs.base(pairs.grid.scatter), pairs.head(pairs.grid.scatter))
    return np.where(pairs.base_us > WANDER_US, np.minimum(scatter, WANDER_CAP), 0)


def between_processes(grid: Grid, time_us: Array) -> Array:
    """The least noise of a time from `collect`, however quiet its samples and its nights so far.

    In some processes a very short kernel takes 0.3 to 1 µs more throughout. A long one may run
    into the power limit, and then settles about 4% slower.
    """
    jump = np.minimum(JUMP_US / time_us, JUMP_CAP) * np.clip(3 - 2 * time_us / SHORT_US, 0, 1)
    floor = np.fmax(jump, np.where(time_us > LONG_US, LONG_FLOOR, PROCESS_FLOOR_WITH_HISTORY))
    return np.asarray(floor * (not grid.imported))


def with_noise(pairs: Pairs, past: Past) -> Pairs:
    nights = np.isfinite(past.residuals).sum(axis=1)
    pairs = replace(pairs, nights=nights, usual_range=past.usual_range)
    return replace(pairs, noise=np.fmax(_ratio_noise(pairs, past), _least_noise(pairs)))


def fit_past(pairs: Pairs, past: Grid | None, settings: AlertSettings) -> Past:
    grid = pairs.grid
    unknown = np.full(len(grid.kernels), np.nan)
    no_nights = np.empty((len(unknown), 0))
    nothing = Past(unknown, no_nights, no_nights, unknown, unknown, unknown)
    if past is None or not len(past.kernels):
        return nothing
    rows = past.rows_of(grid.kernels)
    if past.time.shape[1] < MIN_NIGHTS:
        return replace(nothing, usual_range=np.where(rows >= 0, _largest_step(past)[rows], np.nan))
    past = _without_unrelated_spikes(pairs, past, rows)
    levels = fit_grid(past, settings).levels
    residuals = _without_crowded_spikes(np.log(past.time / levels))
    residuals[np.isfinite(residuals).sum(axis=1) < MIN_NIGHTS] = np.nan
    noise, by_others = _of_history(past, residuals)
    known = (rows >= 0) & np.isfinite(noise[rows])
    residuals = np.where(known[:, None], residuals[rows], np.nan)
    ends_with_base = past.points["commit"].iloc[-1] == grid.points["commit"].iloc[0]
    return Past(
        np.where(known, noise[rows], np.nan),
        residuals,
        residuals / by_others[rows] / np.sqrt(2),
        np.where(known & ends_with_base, levels[rows, -1], np.nan),
        np.where(known & ends_with_base, _dip(past)[rows], np.nan),
        reach(np.abs(residuals)),
    )


def _without_crowded_spikes(residuals: Array) -> Array:
    """Many kernels that were far slower on one night show a sick machine or a reverted commit.

    Neither is their noise, and a head that does the same is no less slow for it.
    """
    slow = residuals > np.log(_SLOW_NIGHT)
    crowded = slow.sum(axis=0) >= np.maximum(
        CROWD, CROWD_SHARE * np.isfinite(residuals).sum(axis=0)
    )
    return np.where(slow & crowded, np.nan, residuals)


def _largest_step(past: Grid) -> Array:
    """Between two nights of the same code on the same runtime, beyond the machine's own step."""
    steps = np.diff(np.log(past.time))
    alike = np.all([np.diff(own) == 0 for own in (past.code, past.setup, past.card)], axis=0)
    steps[~alike | (past.code[:, 1:] == 0)] = np.nan
    sizes = np.abs(steps - median(steps.T))
    return np.asarray(np.where(sizes < np.log(_SLOW_NIGHT), sizes, 0).max(axis=1, initial=0))


def _dip(past: Grid) -> Array:
    before = Packing(past.time[:, :-1])
    usual = window(before.pack(past.time[:, :-1]), before.count - 2, before.count, 2).min(axis=1)
    last = Pairs.between(past, -2, -1)
    edited = last.new_code | last.new_runtime | last.differs(past.source) | last.differs(past.flags)
    return np.where(edited, 0, np.log(usual / past.time[:, -1]).clip(min=0))


def _of_history(grid: Grid, residuals: Array) -> tuple[Array, Array]:
    """The noise of each series' times; and for each night, what it is without that night."""
    sizes, measured = np.abs(residuals), np.isfinite(residuals)
    # The level uses up one night.
    nights = np.where(measured.any(axis=1), measured.sum(axis=1) - 1, np.nan)
    typical = MAD_TO_SIGMA * median(sizes)
    limit = 3 * np.fmax(typical, _of_like_size(grid, typical))
    squares = filled(np.minimum(sizes, limit[:, None]) ** 2)
    own = squares.sum(axis=1)
    total = own + PRIOR_NIGHTS * _of_like_size(grid, own / nights)
    noise = np.sqrt(total / (nights + PRIOR_NIGHTS))
    by_others = np.sqrt((total[:, None] - squares) / (nights[:, None] + PRIOR_NIGHTS - 1))
    floor = np.maximum(between_processes(grid, median(grid.time)) / np.sqrt(2), HISTORY_FLOOR)
    return np.maximum(noise, floor), np.maximum(by_others, floor[:, None])


def _of_like_size(grid: Grid, values: Array) -> Array:
    """The median among the series that take about as long, on the same kind of clock."""
    sizes, typical = np.log(median(grid.time)), np.full(len(values), np.nan)
    for clock in (grid.jittery, ~grid.jittery):
        if len(rows := np.flatnonzero(clock & np.isfinite(values))):
            bands = _bands(rows, sizes)
            size, value = ([np.median(own[band]) for band in bands] for own in (sizes, values))
            typical[rows] = np.interp(sizes[rows], size, value)
    return typical


def _bands(rows: Array, sizes: Array) -> list[Array]:
    return np.array_split(rows[np.argsort(sizes[rows])], max(len(rows) // BAND, 1))


def reach(residuals: Array) -> Array:
    """How far each row has often been above its level. One bad night does not count."""
    if residuals.shape[1] < 2:
        return np.full(len(residuals), np.nan)
    rank = np.maximum(np.isfinite(residuals).sum(axis=1) // 15, 1)
    furthest: Array = -pick(np.sort(-residuals, axis=1), rank)
    return furthest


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


def _ratio_noise(pairs: Pairs, past: Past) -> Array:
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
        bands = _bands(rows, sizes)
        scatter = np.array([_scatter(pairs, band, by_controls) for band in bands])
        # A band's scatter is itself noisy, and an underestimate is a false alarm.
        padded = np.pad(scatter, 1, mode="edge")
        scatter = np.maximum(scatter, np.median([padded[:-2], scatter, padded[2:]], axis=0))
        noise[own] = np.interp(sizes[own], [np.median(sizes[band]) for band in bands], scatter)
        if by_controls:
            of_controls[own] = noise[own]
    # A new compiler can move most kernels, both ways. On a device's clock that is no noise.
    changed = (pairs.new_code | pairs.new_runtime) & ~grid.jittery & ~np.asarray(grid.imported)
    most = np.where(of_controls > 0, (2 * of_controls).clip(LEAST_MOVED_CAP, MOVED_CAP), MOVED_CAP)
    return np.where(changed, np.minimum(noise, np.maximum(of_controls, most)), noise)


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
