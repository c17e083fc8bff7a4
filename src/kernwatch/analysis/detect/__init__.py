"""Finds the nights on which kernels changed speed. docs/reference/thresholds.md states the rule."""

import math
from collections.abc import Iterator

import numpy as np

from kernwatch.analysis.arrays import Array, Packing, chunks, members
from kernwatch.analysis.detect import noise as shared
from kernwatch.analysis.detect.drifts import Move, added_up, leaning, with_drifts, with_landings
from kernwatch.analysis.detect.evidence import Fit, SeriesBlock, Steps, fit_steps, is_confirmed
from kernwatch.analysis.detect.flips import folds
from kernwatch.analysis.detect.large import by_family, latest_moves, split_at_gaps
from kernwatch.analysis.detect.levels import MIN_RUN, NEW_CODE_RUN
from kernwatch.analysis.detect.noise import (
    Machines,
    Noise,
    arrange,
    local_noise_factor,
    pool_offsets,
)
from kernwatch.analysis.detect.priors import Priors, required_alone
from kernwatch.analysis.detect.shifts import (
    CohortMoves,
    apart_from,
    describe_shifts,
    describe_swaps,
    take_out_shifts,
)
from kernwatch.analysis.detect.types import Change, Detection, Inputs, Timings, prepare
from kernwatch.model.alert import AlertSettings

# Alternates between the levels of each series and the noise that a machine's series share.


MAX_PANEL = 2000
ROUGH_NIGHT = 2.0
"""Flips are not sought on nights whose shared noise was this many times the series' own."""


class Rounds:
    """The state of the fit. All matrices are by series and night, in log time."""

    def __init__(
        self, inputs: Inputs, machines: Machines, noise: Noise, cohorts: list[CohortMoves]
    ) -> None:
        self._inputs, self._machines, self._estimator = inputs, machines, noise
        self.noise = noise.first_guess
        self.clean = inputs.logs.copy()
        self.levels = np.empty_like(self.clean)
        self.folds = np.zeros(self.clean.shape, np.float32)
        self._cell_noise = np.repeat(self.noise[:, None], self.clean.shape[1], axis=1)
        self._priors = Priors(inputs)
        self._spikes = np.zeros(len(self.clean))
        for cohort in cohorts:
            self.clean[cohort.rows] -= cohort.offsets
            self._cell_noise[cohort.rows] += np.abs(cohort.offsets)

    def fit(self) -> Iterator[tuple[slice, Packing, SeriesBlock, Fit]]:
        """Fits the levels anew, a few series at a time."""
        for rows in chunks(*self.clean.shape):
            packing = Packing(self.clean[rows])
            up, down = self._priors.required(rows, packing)
            quick = self._inputs.new_code[rows] & ~self._inputs.canaries_moved
            block = SeriesBlock(
                values=packing.pack(self.clean[rows], 0),
                weights=packing.pack(1 / self._cell_noise[rows], 0),
                count=packing.count,
                required_up=up,
                required_down=down,
                swaps=packing.pack(self._machines.swaps[rows], False),
                needed=np.where(packing.pack(quick, False), np.int8(NEW_CODE_RUN), MIN_RUN),
                spikes=self._spikes[rows],
            )
            fit = fit_steps(block)
            self.levels[rows] = packing.unpack(fit.levels)
            yield rows, packing, block, fit

    def learn(self, *, fold: bool = False) -> None:
        """Fits the levels, then updates the noise and the evidence that a step needs from them.

        With `fold`, two-level series lose their flips. That needs the shared noise well known.
        """
        steps = np.empty_like(self.clean)
        for part, packing, block, fit in self.fit():
            sizes = np.diff(fit.levels, axis=1, prepend=fit.levels[:, :1]) * ~block.swaps
            steps[part] = packing.unpack(sizes, 0)
        self._priors.learn(steps, self.noise)
        logs, pooled = self._inputs.logs, self._machines.pooled
        self.noise = self._estimator.around(self.clean, self.levels)
        if len(pooled):
            machine = self._inputs.machine[pooled]
            logs[pooled] -= pool_offsets(logs[pooled], machine, self.levels[pooled])
        self.clean[:] = logs
        for rows in self._panels():
            residuals = self._settled(rows, logs[rows] - self.levels[rows])
            self.clean[rows] -= shared.shared_noise(residuals, self.noise[rows])
            residuals = self._settled(rows, self.clean[rows] - self.levels[rows])
            self.clean[rows] -= shared.twin_noise(residuals, self._cell_noise[rows])
        if fold:
            self._fold()
        self._weigh_cells()

    def _settled(self, rows: Array, residuals: Array) -> Array:
        """Without the first nights of a rebuild, which may show its code and not the machine."""
        for night in np.flatnonzero(self._inputs.rebuilds(rows)).tolist():
            residuals[self._inputs.new_code[rows, night], night : night + MIN_RUN] = np.nan
        return residuals

    def _fold(self) -> None:
        required = np.empty_like(self.clean)
        for rows in chunks(*required.shape):
            packing = Packing(self.clean[rows])
            required[rows] = packing.unpack(np.minimum(*self._priors.required(rows, packing)))
        required[self._machines.swaps] = 0
        rough = np.abs(self._inputs.logs - self.clean) > ROUGH_NIGHT * self.noise[:, None]
        calm = np.where(rough, np.nan, self.clean)
        self.folds = folds(
            calm, self.levels, self._estimator.floor, required, self._inputs.new_code
        )
        self.clean -= self.folds

    def _weigh_cells(self) -> None:
        self.noise = self._estimator.around(self.clean, self.levels)
        self._cell_noise[:] = self.noise[:, None]
        for rows in self._panels():
            clean = self.clean[rows]
            removed = self._inputs.logs[rows] - self.folds[rows] - clean
            residuals = self._settled(rows, clean - self.levels[rows])
            self._cell_noise[rows] = shared.night_noise(residuals, removed, self.noise[rows])
            self._spikes[rows] = shared.spike_rate(residuals / self._cell_noise[rows])
        for part in chunks(*self.clean.shape):
            scores = (self.clean[part] - self.levels[part]) / self._cell_noise[part]
            self._cell_noise[part] *= local_noise_factor(scores)

    def _panels(self) -> Iterator[Array]:
        """The cohorts that are large enough to share noise, the largest dealt into parts."""
        for rows in self._machines.cohorts:
            if len(rows) >= shared.MIN_SERIES:
                parts = len(rows) // MAX_PANEL + 1
                yield from (rows[part::parts] for part in range(parts))


def detect(history: Timings, min_change: float = AlertSettings.min_change) -> Detection:
    """Finds the changes in a history. The answer depends on nothing but the arguments."""
    inputs = prepare(history)
    logs = inputs.logs
    if not logs.size:
        return Detection((), (), np.full(len(logs), np.nan), logs, np.zeros(len(logs), bool))
    smallest = float(np.log1p(min_change))
    machines = arrange(inputs)
    if len(pooled := machines.pooled):
        logs[pooled] -= pool_offsets(logs[pooled], inputs.machine[pooled], None)
    estimator = Noise(inputs)
    cohorts = [
        take_out_shifts(inputs, rows, machines.swaps, estimator.first_guess)
        for rows in machines.cohorts
    ]
    rounds = Rounds(inputs, machines, estimator, cohorts)
    rounds.learn()
    rounds.learn(fold=True)
    unstable = np.ptp(rounds.folds, axis=1) > smallest
    logs -= rounds.folds
    noise = np.maximum(estimator.around(logs, rounds.levels), rounds.noise)

    changes: list[Change] = []
    for cohort in cohorts:
        logs[cohort.rows] -= cohort.offsets.clip(0)
    rare = 2 * inputs.new_code.sum(axis=1) < estimator.count
    blamed = inputs.canaries_held | inputs.rebuilds(np.arange(len(logs)))
    for rows, packing, block, fit in rounds.fit():
        raw = packing.pack(logs[rows])
        rebuilt = packing.pack(inputs.new_code[rows] & blamed, False)
        own = np.minimum(noise[rows], estimator.first_guess[rows])
        split = split_at_gaps(raw, block, fit, rebuilt, own, smallest)
        noise[rows][split] = own[split]
        moves = _moves(
            block,
            fit,
            required_alone(len(logs)),
            (block.needed < MIN_RUN) & rare[rows, None],
            smallest,
        )
        _add_latest(moves, raw, block, fit, noise[rows], smallest)
        rounds.levels[rows] = packing.unpack(fit.levels)
        changes += _changes(moves, rows.start, packing, inputs.centre, noise)
    levels = rounds.levels
    del rounds

    shifts = [
        shift
        for cohort in cohorts
        for shift in describe_shifts(cohort, levels, inputs, noise, smallest)
    ]
    shifts += describe_swaps(machines.swaps, levels, inputs, noise)
    levels += inputs.centre[:, None]
    with np.errstate(over="ignore"):
        np.exp(levels, out=levels)
    return Detection(
        changes=tuple(apart_from(cohorts, by_family(changes, inputs), smallest)),
        shifts=tuple(sorted(shifts, key=lambda shift: shift.position)),
        noise=np.where(estimator.count > 0, noise, np.nan),
        levels=levels,
        unstable=unstable,
    )


def _moves(
    block: SeriesBlock, fit: Fit, alone: float, rebuilt: Array, smallest: float
) -> dict[int, list[Move]]:
    """The steps and drifts to report, by row."""
    steps = Steps.of(fit.starts, block.count, block.swaps)
    row, at = steps.row, steps.at
    numbers = fit.levels[row, at - 1], fit.levels[row, at], fit.evidence[row, at]
    leans = leaning(steps, block, fit.levels)
    confirmed = is_confirmed(block, fit, steps, alone, rebuilt)
    spans = steps.left, at, steps.right
    columns = (column.tolist() for column in (*spans, *numbers, confirmed, leans))
    every = [Move(*fields) for fields in zip(*columns, strict=True)]
    moves = {}
    for own in members(row):
        index = int(row[own[0]])
        kept = [every[step] for step in own]
        for refine in (with_drifts, with_landings):
            kept = refine(kept, block.values[index], block.weights[index], fit.levels[index])
        moves[index] = added_up(kept, smallest)
    return moves


def _add_latest(
    moves: dict[int, list[Move]],
    raw: Array,
    block: SeriesBlock,
    fit: Fit,
    noise: Array,
    smallest: float,
) -> None:
    """Adds the unconfirmed moves. They are judged on raw times, as the night may be an event."""
    settled = raw.shape[1] - 1 - fit.starts[:, ::-1].argmax(axis=1)
    for row, move in latest_moves(raw, block.count, settled, noise, smallest).items():
        moves.setdefault(row, []).append(move)
        if np.ptp(fit.levels[row, move.left : move.at]) == 0:
            fit.levels[row, move.left : move.at] = move.before
        fit.levels[row, move.at :] = move.after


def _changes(
    moves: dict[int, list[Move]], first_row: int, packing: Packing, centre: Array, noise: Array
) -> Iterator[Change]:
    nights = packing.nights()
    for row in sorted(moves):
        series = first_row + row
        for move in moves[row]:
            yield Change(
                series=series,
                position=int(nights[row, move.at]),
                previous=int(nights[row, move.at - 1]),
                end=None if move.end is None else int(nights[row, move.end]),
                before=math.exp(centre[series] + move.before),
                after=math.exp(centre[series] + move.after),
                noise=float(noise[series]),
                evidence=move.evidence,
                confirmed=move.confirmed,
            )
