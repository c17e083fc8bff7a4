"""One problem's series, with what a chart draws on them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernwatch.analysis import run_noise
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.detect.types import Detection
from kernwatch.analysis.differences import Difference, version_differences, with_own_tools
from kernwatch.analysis.grid import SERIES, STATES, Grid, fit_grid
from kernwatch.history.branches import History, Line
from kernwatch.history.results import load_grid
from kernwatch.history.runs import Scope, in_scope, main_branches
from kernwatch.history.window import window
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.store.database import Store

MIN_NIGHTS = 3
_NEAR = 2


class ChartStep(NamedTuple):
    point: int
    base_point: int
    before_us: float
    after_us: float
    ratio: float
    confirmed: bool
    alert: str | None


def _steps(
    grid: Grid, row: int, fit: Detection, alerts: list[Alert]
) -> tuple[Array, list[ChartStep]]:
    """The levels and steps of its own `fit` and of its `alerts`, which draw on related kernels."""
    times = grid.time[row]
    timed = np.flatnonzero(np.isfinite(times))
    # Each is the point of the new level, the point before, and whether that was a drift.
    found: dict[int, tuple[int, bool, bool, str | None]] = {}
    for alert in alerts:
        ends = [grid.point_of_run.get(run, -1) for run in (alert.base_run, alert.run)]
        earlier, later = timed[timed <= ends[0]], timed[timed >= ends[1]]
        if min(ends) >= 0 and len(earlier) and len(later):
            found[int(later[0])] = int(earlier[-1]), alert.drift, alert.confirmed, alert.id
    for change in fit.changes:
        point = change.position if change.end is None else change.end
        of_alerts = [(base, at) for at, (base, *_, name) in found.items() if name]
        near = _NEAR if change.confirmed else 0
        if not any(change.previous < at + near and base - near < point for base, at in of_alerts):
            found[point] = change.previous, change.end is not None, change.confirmed, None
    starts = {shift.position for shift in fit.shifts} | set(found)
    drifts = [(base, point) for point, (base, drift, *_) in found.items() if drift]
    levels = _levels(times, sorted(starts | {base + 1 for base, _ in drifts}), drifts)
    marks = [
        ChartStep(
            point, base, levels[base], levels[point], levels[point] / levels[base], sure, name
        )
        for point, (base, _, sure, name) in sorted(found.items())
    ]
    return levels, marks


def _levels(times: Array, starts: list[int], drifts: list[tuple[int, int]]) -> Array:
    levels = np.full(len(times), np.nan)
    for start, stop in pairwise([0, *starts, len(times)]):
        if np.isfinite(times[start:stop]).any():
            levels[start:stop] = np.nanmedian(times[start:stop])
    for base, point in drifts:
        levels[base : point + 1] = np.geomspace(levels[base], levels[point], point - base + 1)
    return np.where(np.isfinite(times), levels, np.nan)


def _machine_events(grid: Grid, row: int) -> Iterator[tuple[int, list[Difference]]]:
    """What changed besides the commit. Taking turns on several cards is no change of card."""
    timed = np.flatnonzero(np.isfinite(grid.time[row])).tolist()
    cards, setups = grid.card[row], grid.setup[row].tolist()
    for before, point in pairwise(timed):
        parts = [p for p in version_differences(grid, setups[before], setups[point]) if not p.own]
        if cards[before] and cards[point] and cards[before] not in cards[point:]:
            parts.insert(0, Difference("card", new=grid.names[int(cards[point])]))
        for part in (Difference("source"), Difference("flags")):
            old, new = getattr(grid, part.kind)[row, [before, point]]
            if old and new and old != new:
                parts.append(part)
        if parts:
            yield point, parts


@dataclass(frozen=True)
class Series:
    """A kernel on one device and clock, along a branch. `point` is an index into `points`.

    points    one row a night, in the order of history:
              commit, date, run, runs (how many repeats), status, reason, time_us,
              level_us (the fitted level), low_us and high_us (the noise band).
              Times are NaN in a gap, and `status` says why: a run's status, `suspect` or `not_run`.
    changes   point, base_point, before_us, after_us, ratio, confirmed, alert (an id, or None).
              A step's `base_point` is the measured point before it; a drift's is where it began.
    events    point, differences: what changed besides the commit, such as the card or the driver.
    """

    problem: str
    backend: str
    variant: str
    project: str
    branch: str
    device: str
    clock: str | None
    # "measured" or "imported".
    kind: str
    # The usual night-to-night noise: 0.011 is ±1.1%. None with too few nights.
    noise: float | None
    short_history: bool
    # Whether it flips between two levels.
    unstable: bool
    # How many runs of its line are outside `points`.
    runs_left_out: int
    points: pd.DataFrame = field(repr=False)
    changes: pd.DataFrame = field(repr=False)
    events: pd.DataFrame = field(repr=False)


def problem_series(
    store: Store,
    history: History,
    scope: Scope,
    problem: str,
    alerts_on: Callable[[Line], tuple[list[Alert], pd.DataFrame]],
    settings: AlertSettings,
    around: Collection[str] = (),
) -> list[Series]:
    """Every series of a problem, on the main branch unless `scope` names another.

    `alerts_on` gives a line's alerts, and their rows for this problem. Of a long history, only the
    nights near the commits `around` are read.
    """
    runs = in_scope(history.runs, scope)
    places = (runs if scope.branch else main_branches(runs)).groupby(["project", "branch"])
    lines = [
        line
        for (project, branch), own in places
        for line in history.projects[project].lines(branch)
        if line.device in set(own["device"])
    ]
    found = []
    for line in (line for line in lines if line.kind != "built"):
        grid = with_own_tools(load_grid(store, window(line.runs, around), problem), settings)
        alerts, members = alerts_on(line)
        for row, kernel in grid.kernels[SERIES].iterrows():
            names = set(members.loc[(members[SERIES] == kernel).all(axis=1), "alert"])
            own = [a for a in alerts if a.ratio and a.id in names]
            found.append(_series(line, grid, row, own, settings))
    return found


def _series(
    line: Line, grid: Grid, row: int, alerts: list[Alert], settings: AlertSettings
) -> Series:
    kernel = grid.kernels.iloc[row]
    fit = fit_grid(grid, settings, slice(row, row + 1))
    levels, steps = _steps(grid, row, fit, alerts)
    noise = None
    if len(times := grid.time[row, np.isfinite(grid.time[row])]) >= MIN_NIGHTS:
        noise = float(run_noise.noise_of_fit(grid, times[-1:], fit.noise)[0])
    band = np.exp(2 * noise) if noise else np.nan
    points = grid.points[["commit", "date", "run"]].assign(
        runs=grid.repeats[row],
        status=np.array(STATES)[grid.status[row]],
        reason=[grid.names.get(code) for code in grid.reason[row].tolist()],
        time_us=grid.time[row],
        level_us=levels,
        low_us=levels / band,
        high_us=levels * band,
    )
    return Series(
        problem=kernel["problem"],
        backend=kernel["backend"],
        variant=kernel["variant"],
        project=line.project,
        branch=line.branch,
        device=line.device,
        clock=kernel["clock"] or None,
        kind=line.kind,
        noise=noise,
        short_history=len(times) < run_noise.MIN_NIGHTS,
        unstable=bool(fit.unstable[0]),
        runs_left_out=len(line.runs) - len(grid.point_of_run),
        points=points,
        changes=pd.DataFrame(steps, columns=list(ChartStep._fields)),
        events=pd.DataFrame(_machine_events(grid, row), columns=["point", "differences"]),
    )
