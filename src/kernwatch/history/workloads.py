"""Workloads by name, and their costs along history. A cost is worked out from stored times."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import STATES, Grid, grid_of_sides
from kernwatch.analysis.workloads import (
    CLEAR_SCORE,
    SMALLEST_CHANGE,
    Members,
    last_timed,
    members,
    whole,
)
from kernwatch.errors import NotFoundError, unknown
from kernwatch.formats.problem_lists.built_in import built_in_names, read_built_in
from kernwatch.formats.workloads import make_workload
from kernwatch.history.results import load_cells
from kernwatch.model.selection import Selection
from kernwatch.model.workload import Workload, WorkloadCost, problem_ids
from kernwatch.store.database import Store
from kernwatch.store.workloads import applying, load_versions, read_runs_with

# A move of this much between two commits is a change, however much the others move.
_ALWAYS_A_CHANGE, _ON_A_HOST = 0.05, 0.25
_FEWEST_MOVES = 5


def built_in_workload(name: str) -> Workload:
    return make_workload(name, *read_built_in(name))


def find_workload(versions: Sequence[Workload], name: str) -> Workload:
    """A stored one, an earlier version as NAME@VERSION, or a built-in one."""
    known = {f"{own.name}@{own.version}": own for own in versions if own.problems}
    known |= {own.name: own for own in applying(versions)}
    if name in known:
        return known[name]
    plain = name.partition("@")[0]
    if plain in built_in_names():
        found = built_in_workload(plain)
        if name in (plain, f"{plain}@{found.version}"):
            return found
    names = [own.name for own in applying(versions)]
    raise unknown("workload", name, [*names, *built_in_names()], error=NotFoundError)


def resolved(store: Store, selection: Selection) -> Selection:
    versions = load_versions(store)
    found = (find_workload(versions, name) for name in selection.workload)
    return replace(selection, workloads=tuple(found))


def runs_with(store: Store, workloads: Iterable[Workload]) -> list[int]:
    """The keys of the runs that have any of their problems."""
    with store.read() as connection:
        return read_runs_with(connection, problem_ids(workloads))


def load_commits(store: Store, runs: pd.DataFrame, workloads: Iterable[Workload]) -> Grid:
    """Their kernels, with a point for each commit. `runs` are alike, in the order of history."""
    with store.read() as connection:
        cells = load_cells(connection, runs, problem_ids(workloads))
    points, commits = pd.factorize(runs["commit"])
    return grid_of_sides(cells, runs, points, len(commits))


@dataclass(frozen=True)
class CostStep:
    """Between two points, over the kernels that were timed at both."""

    base: int
    head: int
    base_us: float
    head_us: float
    # Whether those are all that the last point has, so that its ratio is one of that cost.
    is_whole: bool


@dataclass(frozen=True)
class CostSeries:
    """A workload on one backend and device, up to the last point of `grid`."""

    grid: Grid
    members: Members
    device: str

    @cached_property
    def cost(self) -> WorkloadCost:
        own, now = self.members, self.grid.time[:, -1]
        return WorkloadCost(
            workload=own.workload.name,
            version=own.workload.version,
            per=own.workload.per,
            device=self.device,
            commit=self.grid.points["commit"].iloc[-1],
            backend=own.backend,
            variant=own.variant,
            clock=own.clock,
            time_us=float(own.total(now)) or None,
            calls=whole(own.workload.calls),
            calls_measured=whole(float(own.measured(now))),
            missing=self.not_measured()["problem"].tolist(),
        )

    def over_time(self) -> tuple[Array, float]:
        """The cost of the kernels that were timed last, and their calls.

        A point that lacks one of them is a gap.
        """
        times = self.grid.time[self.members.rows]
        kept = np.isfinite(times[:, last_timed(times).max() - 1])
        calls = self.members.calls[kept]
        return np.where(kept.any(), calls @ times[kept], np.nan), float(calls.sum())

    def last_change(self) -> CostStep | None:
        times, calls = self.grid.time[self.members.rows], self.members.calls
        points = np.flatnonzero(np.isfinite(times).any(axis=0))
        before, after = times[:, points[:-1]], times[:, points[1:]]
        both = np.isfinite(before * after)
        base, head = (calls @ np.where(both, side, 0) for side in (before, after))
        moves = np.abs(np.log(np.maximum(head, 1e-30) / np.maximum(base, 1e-30)))
        on_host = self.grid.jittery[self.members.rows].any()
        least = _ON_A_HOST if on_host else _ALWAYS_A_CHANGE
        if len(moves) >= _FEWEST_MOVES and not on_host:
            least = np.clip(1.5 * CLEAR_SCORE * np.median(moves), SMALLEST_CHANGE, least)
        for at in np.flatnonzero(moves >= least)[-1:].tolist():
            is_whole = bool(both[np.isfinite(times[:, -1]), at].all())
            ends = points[at : at + 2].tolist()
            return CostStep(ends[0], ends[1], float(base[at]), float(head[at]), is_whole)
        return None

    def kernels(self, point: int = -1) -> pd.DataFrame:
        """problem, op, backend, variant, calls, status, reason, time_us and total_us."""
        grid, rows = self.grid, self.members.rows
        return grid.kernels.iloc[rows][["problem", "op", "backend", "variant"]].assign(
            calls=self.members.calls,
            status=np.array(STATES)[grid.status[rows, point]],
            reason=[grid.names.get(code) for code in grid.reason[rows, point].tolist()],
            time_us=grid.time[rows, point],
            total_us=self.members.calls * grid.time[rows, point],
        )

    def not_measured(self) -> pd.DataFrame:
        """As `kernels`: those with no time at the last point, and those that never ran."""
        rows, workload = self.kernels(), self.members.workload
        ran = set(rows["problem"])
        absent = [
            {"problem": call.problem, "calls": call.calls, "status": "not_run"}
            for call in workload.problems
            if ran.isdisjoint((call.problem, call.twin))
        ]
        untimed = rows[rows["time_us"].isna()].to_dict("records")
        return pd.DataFrame([*untimed, *absent], columns=rows.columns)


def cost_series(grid: Grid, workload: Workload, device: str) -> Iterator[CostSeries]:
    for own in members(workload, grid.kernels, last_timed(grid.time)):
        yield CostSeries(grid, own, device)


def most_to_win(own: CostSeries, every: Sequence[CostSeries], gains: pd.DataFrame) -> pd.DataFrame:
    """Its timed kernels, with what their calls would save at the best backend's time and at the
    roofline's: `best`, `best_us`, `to_best_us` and `to_roofline_us`.

    `gains` has each kernel's `gain_us`, as the points of a roofline do.
    """
    rows = own.kernels().dropna(subset="time_us")
    alike = (other for other in every if other.members.clock == own.members.clock)
    best = pd.concat(other.kernels() for other in alike).sort_values("time_us")
    best = best.drop_duplicates("problem").set_index("problem")
    keys = ["problem", "backend", "variant"]
    rows = rows.merge(gains[[*keys, "gain_us"]].drop_duplicates(keys, keep="last"), "left", keys)
    best_us = rows["problem"].map(best["time_us"])
    rows = rows.assign(
        best=rows["problem"].map(best["backend"]),
        best_us=best_us,
        to_best_us=rows["calls"] * (rows["time_us"] - best_us),
        to_roofline_us=rows["calls"] * rows["gain_us"],
    )
    return rows.sort_values(["to_best_us", "to_roofline_us"], ascending=False)
