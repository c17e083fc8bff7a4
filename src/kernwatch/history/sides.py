"""The results of a comparison's two sides and of the nights before, and what the head lacks."""

from dataclasses import dataclass

import pandas as pd

from kernwatch.analysis.earlier_results import (
    filled_sides,
    missing_on_base,
    without_bad_night,
    without_base_times,
)
from kernwatch.analysis.gate import UnfinishedJob
from kernwatch.analysis.grid import Grid, GridCells, grid_of_nights
from kernwatch.history.baselines import Match, last_nights
from kernwatch.history.lines import load_cells
from kernwatch.store.database import Connection
from kernwatch.store.queries import read_job_parts, read_last_runs

# More than the few that count, since a short time budget leaves a kernel out of some nights.
_RECENT_NIGHTS_READ = 14


@dataclass(frozen=True)
class MatchData:
    """All that the store has to say about one match."""

    match: Match
    # Of the base, the head, and the earlier run of each kernel that the base has no time for.
    sides: GridCells
    run_of_kernel: dict[int, int]
    # Of `match.past` and of the `recent` runs before the base, which are mostly the same.
    history: GridCells | None
    recent: pd.DataFrame
    # The run files of both sides.
    parts: pd.DataFrame


def load_match(connection: Connection, match: Match) -> MatchData:
    both, earlier = pd.concat([match.base, match.head]), match.earlier
    sides = load_cells(connection, both)
    absent, untimed = (own.tolist() for own in missing_on_base(sides, match.base, match.head))
    if run_of_kernel := read_last_runs(connection, earlier["run_key"].tolist(), absent, untimed):
        used = earlier[earlier["run_key"].isin(run_of_kernel.values())]
        sides = load_cells(connection, pd.concat([used, both]))
    recent = last_nights(earlier, _RECENT_NIGHTS_READ)
    before = pd.concat([match.past, recent])
    history = load_cells(connection, before) if len(before) else None
    parts = read_job_parts(connection, both["run_key"])
    return MatchData(match, sides, run_of_kernel, history, recent, parts)


def grids_of(data: MatchData) -> tuple[Grid, Grid | None, int]:
    """The two sides, their past, and how many kernels took their base from an earlier night."""
    match, history, recent = data.match, data.history, data.recent
    grid, count = filled_sides(
        data.sides, match.base, match.head, match.earlier, data.run_of_kernel
    )
    past = None
    if history and len(match.past):
        past = grid_of_nights(history.of_runs(match.past), match.past)
    if not (history and len(recent)):
        return grid, past, count
    grid, replaced = without_bad_night(grid, grid_of_nights(history.of_runs(recent), recent))
    return grid, past and without_base_times(past, grid, replaced), count + int(replaced.sum())


def unfinished_jobs(data: MatchData) -> list[UnfinishedJob]:
    """The head's jobs that fell short, and whose kernels no other job has run since.

    A job is a run, or the runs that are shards of one selection, a shard's second try included.
    """
    runs, parts, cells = data.match.head, data.parts, data.sides
    if ((runs["state"] == "complete") & (runs["kernels"] >= runs["planned"])).all():
        return []
    base, head = (parts[parts["run_key"].isin(own["run_key"])] for own in (data.match.base, runs))
    jobs = [(own, _missing_shards(own, base)) for _, own in head.groupby("job")]
    finished = [own for own, missing in jobs if not missing and _is_finished(own)]
    device = data.match.device
    short = [
        _shortfall(own, missing, device)
        for own, missing in jobs
        if not any(other is own or _covers(cells, other, own, missing) for other in finished)
    ]
    if _kernels(cells, base) <= _kernels(cells, head):
        return short
    # A refused row names no kernel, so it may be any that the base has and the head lacks.
    totals = head[head["joined"] & head["finished"]].groupby("run")[["planned", "results"]].sum()
    refused = totals.index[totals["planned"] > totals["results"]]
    return short + [UnfinishedJob("refused_rows", run, device) for run in refused]


def _missing_shards(job: pd.DataFrame, base: pd.DataFrame) -> set[int]:
    """All are expected, unless the base was split alike and has only some of them."""
    count = int(job["shards"].max())
    expected = set(range(1, count + 1))
    if len(base):
        largest = base.groupby("job")["results"].sum().idxmax()
        if base.loc[base["job"] == largest, "shards"].max() == count:
            expected = set(base.loc[base["shards"] == count, "shard"])
    return expected - set(job["shard"])


def _is_finished(job: pd.DataFrame) -> bool:
    return bool(job.groupby("shard")["finished"].any().all())


def _planned(job: pd.DataFrame) -> int:
    return int(job.groupby("shard")["planned"].max().sum())


def _covers(cells: GridCells, finished: pd.DataFrame, job: pd.DataFrame, missing: set[int]) -> bool:
    """A plan's kernels are not stored, so this goes by their number and by those that ran."""
    more, ran = _planned(finished) - _planned(job), _kernels(cells, job)
    if more < (1 if missing else 0):
        return False
    return ran <= _kernels(cells, finished) if ran else more == 0


def _kernels(cells: GridCells, runs: pd.DataFrame) -> set[int]:
    return set(cells.of_runs(runs).columns["kernel_key"].tolist())


def _shortfall(job: pd.DataFrame, missing: set[int], device: str) -> UnfinishedJob:
    run = job["run"].iloc[0]
    if missing:
        shards = int(job["shards"].max())
        return UnfinishedJob("missing_shards", run, device, sorted(missing), planned=shards)
    done = int(job.groupby("shard")["results"].max().sum())
    return UnfinishedJob("partial", run, device, done=done, planned=_planned(job))
