"""Alternates between the levels of each series and the noise that a machine's series share."""

from collections.abc import Iterator

import numpy as np

from kernwatch.analysis.arrays import Array, Packing, chunks
from kernwatch.analysis.detect import noise as shared
from kernwatch.analysis.detect.evidence import Fit, SeriesBlock, fit_steps
from kernwatch.analysis.detect.flips import folds
from kernwatch.analysis.detect.levels import MIN_RUN, NEW_CODE_RUN
from kernwatch.analysis.detect.noise import (
    Machines,
    Noise,
    local_noise_factor,
    pool_offsets,
)
from kernwatch.analysis.detect.priors import Priors
from kernwatch.analysis.detect.shifts import (
    CohortMoves,
)
from kernwatch.analysis.detect.types import Inputs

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
        # The cells that say nothing of outliers: bad spells, and young series of changing code.
        changing = inputs.new_code.any(axis=1) & (noise.count < shared.SHORT)
        self._explained = np.repeat(changing[:, None], self.clean.shape[1], axis=1)
        for cohort in cohorts:
            self._explained[cohort.rows] |= cohort.offsets != 0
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
            calm = ~self._explained[rows]
            self._spikes[rows] = shared.spike_rate(
                np.where(calm, residuals + removed, np.nan), self._estimator.first_guess[rows]
            )
        for part in chunks(*self.clean.shape):
            scores = (self.clean[part] - self.levels[part]) / self._cell_noise[part]
            self._cell_noise[part] *= local_noise_factor(scores)

    def _panels(self) -> Iterator[Array]:
        """The cohorts that are large enough to share noise, the largest dealt into parts."""
        for rows in self._machines.cohorts:
            if len(rows) >= shared.MIN_SERIES:
                parts = len(rows) // MAX_PANEL + 1
                yield from (rows[part::parts] for part in range(parts))
