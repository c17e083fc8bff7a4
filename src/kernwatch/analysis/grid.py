"""Results as matrices of series by points, in which repeats count once.

A point is a night of one commit: its runs of one day that have equal fingerprints.
"""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array, median, members
from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Detection, Timings
from kernwatch.analysis.traits import Traits
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.kernel import runtime_of
from kernwatch.model.metric import Metric
from kernwatch.model.run import FAILURES, STATUSES

STATES = ("not_run", "suspect", *STATUSES)
NOT_RUN, OK, BUILT, WRONG = map(STATES.index, ("not_run", "ok", "built", "wrong"))
SUSPECT, INVALID, UNSUPPORTED = map(STATES.index, ("suspect", "invalid", "unsupported"))
FAILED = [STATES.index(status) for status in FAILURES]
# Texts are in the matrices as 32-bit codes, with 0 for none. `checked` is 1 if false, 2 if true.
CODED = ("code", "source", "flags", "setup", "card", "reason", "stats", "checked")
_FINGERPRINT = ("setup", "source", "flags", "code")
# The columns that name a kernel, and one of its series.
KERNEL = ["problem", "backend", "variant"]
SERIES = [*KERNEL, "clock"]
HOST_NOISE = 0.07
"""The least noise between runs on a host's clock, until a series has enough nights of its own."""


@dataclass(frozen=True)
class GridCells:
    """Stored results, as one array for each column."""

    # run_key, kernel_key, status (an index into STATES), time, noise, scatter, clock, cached,
    # CODED, and `values` with a column for each of `metrics`.
    columns: dict[str, Array]
    # problem, op, dtype, backend, variant, the newest tags and `record`, by kernel_key.
    kernels: pd.DataFrame
    # The text of each clock, card and reason; and each setup's versions, with the driver's.
    names: dict[int, Any]
    # One row a checkpoint, by run_key, card, part and setup (clock and torch); a column a canary.
    canaries: pd.DataFrame
    # The JSON of the code's statistics. The column `stats` counts its rows from 1.
    codegen: pd.Series
    metrics: tuple[Metric, ...]

    def take(self, rows: Array) -> "GridCells":
        return replace(self, columns={name: own[rows] for name, own in self.columns.items()})

    def of_runs(self, runs: pd.DataFrame) -> "GridCells":
        return self.take(np.isin(self.columns["run_key"], runs["run_key"]))


@dataclass(frozen=True)
class Grid:
    # One row a series: problem, op, dtype, backend, variant, tags, record, clock.
    kernels: pd.DataFrame
    # One row a point: commit, date, run and host, of its first run.
    points: pd.DataFrame
    point_of_run: dict[str, int]
    imported: bool
    # Whether the runs timed kernels: then one that is only `built` was skipped as identical.
    measured: bool
    on_cpu: bool
    names: dict[int, Any]
    # One row a point, and one column a canary.
    canaries: pd.DataFrame
    codegen: pd.Series

    status: Array
    # NaN unless the time may be used.
    time: Array
    # Half the width of the samples' interval, their own relative scatter if that was read, and
    # the spread of the log times of repeats.
    noise: Array
    scatter: Array
    spread: Array
    repeats: Array
    # Whether it worked in some runs, and failed in more.
    flaky: Array
    code: Array
    source: Array
    flags: Array
    setup: Array
    card: Array
    reason: Array
    stats: Array
    checked: Array

    # Of sides: `canaries` for each run, shard and card that timed kernels, by point and setup.
    card_canaries: pd.DataFrame
    # See `differences.with_own_tools`.
    own_tools: frozenset[str]

    metrics: tuple[Metric, ...] = ()
    # By series, point and each of `metrics`; NaN where a result lacks it.
    values: Array = field(default_factory=lambda: np.empty((0, 0, 0)))
    # Whether the build, and so its metrics, came from the cache.
    cached: Array = field(default_factory=lambda: np.empty((0, 0), bool))

    def rows_of(self, kernels: pd.DataFrame) -> Array:
        """For each of another table's series, its row here, or -1."""
        known, wanted = (
            zip(*(table[name].tolist() for name in SERIES), strict=True)
            for table in (self.kernels, kernels)
        )
        rows = {series: row for row, series in enumerate(known)}
        return np.array([rows.get(series, -1) for series in wanted], np.intp)

    def values_of(self, metric: Metric) -> Array:
        return self.values[:, :, self.metrics.index(metric)]

    def stats_text(self, code: int) -> str:
        """For an entry of `stats`."""
        return str(self.codegen.iat[code - 1]) if code else "{}"

    def stats_of(self, code: int) -> dict[str, Any]:
        return dict(json.loads(self.stats_text(code)))

    @cached_property
    def backends(self) -> Array:
        return np.asarray(self.kernels["backend"], str)

    @cached_property
    def traits(self) -> Traits:
        return Traits(self.kernels)

    @cached_property
    def families(self) -> Array:
        """A number for each backend, op and type."""
        return np.asarray(self.kernels.groupby(["backend", "op", "dtype"], dropna=False).ngroup())

    @cached_property
    def op_groups(self) -> list[Array]:
        """The series of each backend and op."""
        return members(self.kernels.groupby(["backend", "op"]).ngroup().to_numpy())

    @cached_property
    def jittery(self) -> Array:
        """The series whose clock also sees the host, and so moves far more between runs."""
        return np.asarray(self.kernels["clock"].isin(("host", "events")) & (not self.imported))


def grid_of_nights(cells: GridCells, runs: pd.DataFrame) -> Grid:
    points = _night_of_runs(cells, runs)
    return _make_grid(cells, runs, points, int(points.max(initial=-1)) + 1)


def grid_of_sides(cells: GridCells, runs: pd.DataFrame, side_of_run: Array, count: int) -> Grid:
    grid = _make_grid(cells, runs, side_of_run, count)
    return replace(grid, card_canaries=_card_canaries(cells, runs, side_of_run))


def _night_of_runs(cells: GridCells, runs: pd.DataFrame) -> Array:
    """The point of each of `runs`, which are in the order of history."""
    day = runs["date"].dt.floor("D")
    fresh = np.array((runs["commit"] != runs["commit"].shift()) | (day != day.shift()))
    night, order = fresh.cumsum(), _run_index(cells, runs)
    crowded = np.bincount(night)[night] > 1
    rows = np.flatnonzero(crowded[order] & (cells.columns["status"] == OK))
    rows = rows[np.lexsort((order[rows], cells.columns["kernel_key"][rows]))]
    earlier, later = rows[:-1], rows[1:]
    again = cells.columns["kernel_key"][earlier] == cells.columns["kernel_key"][later]
    again &= night[order[earlier]] == night[order[later]]
    fresh[order[later[again & _differ(cells, earlier, later)]]] = True
    points: Array = fresh.cumsum() - 1
    return points


def _make_grid(cells: GridCells, runs: pd.DataFrame, point_of_run: Array, width: int) -> Grid:
    """`runs` are of one project and kind; of those in one point, the newest comes last."""
    order = _run_index(cells, runs)
    series, kernels = _series(cells, order)
    cell = series * width + point_of_run[order]
    rows, repeated, mostly_failed, agreeing = _count_once(cells, cell, order)

    def spread_out(values: Array, empty: float) -> Array:
        matrix = np.full((len(kernels), width), empty, values.dtype)
        matrix.flat[cell[rows]] = values[rows]
        return matrix

    columns = cells.columns
    time = spread_out(columns["time"], np.nan)
    repeats, spread = np.isfinite(time).astype(np.int32), np.full(time.shape, np.nan, np.float32)
    for matrix, name in ((time, "median"), (repeats, "size"), (spread, "spread")):
        matrix.flat[repeated.index.to_numpy()] = repeated[name].to_numpy()
    values = np.full((time.size, len(cells.metrics)), np.nan)
    values[cell[rows]] = columns["values"][rows]
    if len(agreeing):
        medians = pd.DataFrame(columns["values"][agreeing]).groupby(cell[agreeing]).median()
        values[medians.index] = medians.to_numpy()
    points = runs.groupby(point_of_run)[["commit", "date", "run", "host"]].first()
    flaky = np.zeros(time.shape, bool)
    flaky.flat[cell[mostly_failed]] = True
    canaries = cells.canaries.groupby("run_key").median().reindex(runs["run_key"])
    return Grid(
        kernels=kernels,
        points=points.reindex(range(width)),
        point_of_run=dict(zip(runs["run"], point_of_run.tolist(), strict=True)),
        imported=bool((runs["kind"] == "imported").any()),
        measured=bool((runs["kind"] == "measured").any()),
        on_cpu=bool((runs["target"] == "cpu").any()),
        names=cells.names,
        canaries=canaries.groupby(point_of_run).median().reindex(range(width)),
        card_canaries=pd.DataFrame(),
        codegen=cells.codegen,
        status=spread_out(columns["status"], NOT_RUN),
        time=time,
        noise=spread_out(columns["noise"], np.nan),
        scatter=spread_out(columns["scatter"], np.nan),
        spread=spread,
        repeats=repeats,
        flaky=flaky,
        cached=spread_out(columns["cached"], False),
        values=values.reshape(*time.shape, len(cells.metrics)),
        metrics=cells.metrics,
        own_tools=frozenset(),
        **{name: spread_out(columns[name], 0) for name in CODED},
    )


def _card_canaries(cells: GridCells, runs: pd.DataFrame, point_of_run: Array) -> pd.DataFrame:
    """A result that names no card may have been timed by any of its run's."""
    columns = cells.columns
    keys = columns["run_key"].astype(np.int64) << 32 | columns["card"]
    keys = pd.unique(keys[columns["status"] == OK])
    used = pd.DataFrame({"run_key": keys >> 32, "used": keys & 0xFFFFFFFF})
    # Of two checkpoints, one slow one does not show that the whole run was slow.
    times = cells.canaries.groupby(cells.canaries.index.names).quantile(interpolation="lower")
    offered = used.merge(times.index.to_frame(index=False).assign(row=range(len(times))))
    own = used.merge(offered[offered["used"].eq(0) | offered["used"].eq(offered["card"])], "left")
    points = point_of_run[pd.Index(runs["run_key"]).get_indexer(own["run_key"])]
    index = pd.MultiIndex.from_arrays([points, own["setup"].fillna("")], names=["point", "setup"])
    return times.reset_index(drop=True).reindex(own["row"]).set_axis(index)


def _run_index(cells: GridCells, runs: pd.DataFrame) -> Array:
    index: Array = pd.Index(runs["run_key"]).get_indexer(cells.columns["run_key"])
    return index


def _differ(cells: GridCells, rows: Array, others: Array) -> Array:
    columns = (cells.columns[name] for name in _FINGERPRINT)
    return np.asarray(np.any([column[rows] != column[others] for column in columns], axis=0))


def _series(cells: GridCells, order: Array) -> tuple[Array, pd.DataFrame]:
    """Each row's series. A row without a time is a gap in the series of its kernel's last clock."""
    kernel, timed = cells.columns["kernel_key"].astype(np.int64), cells.columns["status"] == OK
    clock = cells.columns["clock"].astype(np.int64)
    newest = np.zeros(kernel.max(initial=0) + 1, np.int64)
    np.maximum.at(newest, kernel[timed], order[timed].astype(np.int64) << 32 | clock[timed])
    clock = np.where(timed, clock, newest[kernel] & 0xFFFFFFFF)
    series, keys = pd.factorize(kernel << 32 | clock)
    kernels = cells.kernels.loc[keys >> 32].reset_index(drop=True)
    kernels["clock"] = [cells.names.get(code, "") for code in (keys & 0xFFFFFFFF).tolist()]
    kernels = kernels.sort_values(["backend", "problem", "variant", "clock"])
    return np.argsort(kernels.index.to_numpy())[series], kernels.reset_index(drop=True)


def _count_once(
    cells: GridCells, cell: Array, order: Array
) -> tuple[Array, pd.DataFrame, Array, Array]:
    """The row chosen for each cell; the median, size and spread of repeated cells; the chosen rows
    of kernels that worked, though more of their runs failed; and the repeats like the chosen ones.

    A wrong answer is chosen first; else the newest time, with the times that share its fingerprint.
    """
    shared = np.bincount(cell)[cell] > 1
    rows, status = np.flatnonzero(shared), cells.columns["status"]
    weight = np.isin(status[rows], (OK, BUILT, WRONG))
    rows = rows[np.lexsort((order[rows], weight, cell[rows]))]
    _, group, size = np.unique(cell[rows], return_inverse=True, return_counts=True)
    chosen = rows[size.cumsum() - 1]
    alike = ~_differ(cells, rows, chosen[group])
    wrong = alike & (status[rows] == WRONG)
    chosen[group[wrong]] = rows[wrong]
    agreeing = rows[alike & (status[rows] == status[chosen[group]])]
    counted = agreeing[status[agreeing] == OK]
    times = pd.Series(cells.columns["time"][counted])
    repeated = times.groupby(cell[counted]).agg(["median", "size"])
    repeated["spread"] = np.log(times).groupby(cell[counted]).std()
    failed = np.bincount(group, np.isin(status[rows], (*FAILED, UNSUPPORTED)))
    agreed = np.bincount(group, status[rows] == status[chosen[group]])
    mostly_failed = chosen[np.isin(status[chosen], (OK, BUILT)) & (failed > agreed)]
    return np.concatenate([np.flatnonzero(~shared), chosen]), repeated, mostly_failed, agreeing


def fit_grid(grid: Grid, settings: AlertSettings, rows: slice = slice(None)) -> Detection:
    """Runs the detector, so that alerts, charts and comparisons share one fit."""
    samples = median(grid.noise[rows, -20:]) / 2
    history = Timings(
        times=grid.time[rows],
        group=grid.families[rows],
        machine=grid.card[rows],
        noise_hint=np.where(grid.jittery[rows], np.fmax(samples, HOST_NOISE), samples),
        code=grid.code[rows],
        runtime=_runtimes(grid.setup[rows], grid.names),
        canaries=grid.canaries.to_numpy(float).T,
    )
    return detect(history, min_changes(grid.kernels[rows], settings))


def _runtimes(setup: Array, names: dict[int, Any]) -> Array:
    """A number for each cell's runtime, or 0 if it names none."""
    index, setups = pd.factorize(setup.ravel())
    runtimes = [frozenset(runtime_of(names.get(code, {})).items()) for code in setups.tolist()]
    numbers = {runtime: number for number, runtime in enumerate(runtimes, 1) if runtime}
    cells: Array = np.array([numbers.get(runtime, 0) for runtime in runtimes], np.int32)[index]
    return cells.reshape(setup.shape)


def min_changes(kernels: pd.DataFrame, settings: AlertSettings) -> Array:
    """For each row of a table with `problem` and `backend`."""
    if not settings.min_changes:
        return np.full(len(kernels), settings.min_change)
    names = kernels["problem"].tolist(), kernels["backend"].tolist()
    return np.array(list(map(settings.min_change_of, *names)), float)


def muted(grid: Grid, settings: AlertSettings) -> Array:
    kernels = zip(grid.kernels["problem"].tolist(), grid.backends.tolist(), strict=True)
    return np.array([settings.mutes(*kernel) for kernel in kernels], bool)
