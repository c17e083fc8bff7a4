"""A base that lacks a kernel must not turn the gate off for it, so an earlier result stands in."""

from dataclasses import replace

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.earlier_results import without_bad_night, without_base_times
from kernwatch.analysis.grid import INVALID, OK, SUSPECT, Grid, GridCells, make_grid
from kernwatch.history.baselines import Match, last_nights
from kernwatch.history.lines import load_grid
from kernwatch.store.database import Connection, Store
from kernwatch.store.history import USABLE, read_cells
from kernwatch.store.queries import runs_in

# More than the few that count, since a short time budget leaves a kernel out of some nights.
_NIGHTS_READ = 14


def load_filled_sides(store: Store, match: Match) -> tuple[Grid, Grid | None, int]:
    """The two sides, their past, and how many kernels took their base from an earlier night."""
    grid, lacking = _load_sides(store, match.base, match.head, match.earlier)
    past = None if match.past.empty else load_grid(store, match.past)
    if match.earlier.empty:
        return grid, past, lacking
    grid, lent = without_bad_night(grid, load_grid(store, last_nights(match.earlier, _NIGHTS_READ)))
    return grid, past and without_base_times(past, grid, lent), lacking + int(lent.sum())


def _load_sides(
    store: Store, base: pd.DataFrame, head: pd.DataFrame, earlier: pd.DataFrame
) -> tuple[Grid, int]:
    with store.read() as connection:
        cells = read_cells(connection, pd.concat([base, head])["run_key"])
        if lent := _nearest_runs(connection, earlier, *_lacking(*_results(cells, base, head))):
            earlier = earlier[earlier["run_key"].isin(lent.values())]
            cells = read_cells(connection, pd.concat([earlier, base, head])["run_key"])
    old, new, offers = _results(cells, base, head, earlier)
    offers = _wanted(offers[offers["run_key"] == offers["kernel"].map(lent)], old, new)
    rows = pd.concat([old[~old["kernel"].isin(offers["kernel"])], offers, new]).index
    cells = replace(cells, columns={name: values[rows] for name, values in cells.columns.items()})
    runs = pd.concat([base, earlier[earlier["run_key"].isin(offers["run_key"])], head])
    points = runs["run_key"].isin(head["run_key"]).to_numpy(int)
    return make_grid(cells, runs, points, 2), offers["kernel"].nunique()


def _results(cells: GridCells, *sides: pd.DataFrame) -> list[pd.DataFrame]:
    """Indexed by their places in `cells`."""
    kernel = cells.columns["kernel_key"].astype(np.int64)
    results = pd.DataFrame({name: cells.columns[name] for name in ("run_key", "status", "time")})
    results = results.assign(kernel=kernel, series=kernel << 32 | cells.columns["clock"])
    return [results[results["run_key"].isin(side["run_key"])] for side in sides]


def _lacking(old: pd.DataFrame, new: pd.DataFrame) -> tuple[Array, Array]:
    """The head's kernels that the base did not run, and those that it ran to no usable time."""
    timed, works = old[old["status"] == OK], new["status"] == OK
    clashes = works & _among(new, timed) & ~new["series"].isin(timed["series"])
    doubted = ~_among(new, old[~old["status"].isin((SUSPECT, INVALID))])
    ran, kernels = _among(new, old), new["kernel"]
    return kernels[~ran].unique(), kernels[ran & (clashes | doubted)].unique()


def _wanted(offers: pd.DataFrame, old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """The base's own time gives way only to one on the head's clock, as the usual one."""
    on_heads_clock = offers["series"].isin(new.loc[new["status"] == OK, "series"])
    return offers[on_heads_clock | ~_among(offers, old[old["status"] == OK])]


def _among(results: pd.DataFrame, others: pd.DataFrame) -> pd.Series:
    return results["kernel"].isin(others["kernel"])


def _nearest_runs(
    connection: Connection, earlier: pd.DataFrame, absent: Array, untimed: Array
) -> dict[int, int]:
    """For each kernel, its last run with a usable time; if it is `absent`, or with a failure."""
    if earlier.empty or not (len(absent) or len(untimed)):
        return {}
    query = f"""SELECT kernel_key, arg_max(run_key, place) FROM results
                JOIN (SELECT unnest($runs) AS run_key, generate_subscripts($runs, 1) AS place)
                    USING (run_key)
                WHERE {runs_in(earlier["run_key"])}
                    AND kernel_key IN (SELECT unnest($absent || $untimed))
                    AND ({USABLE} OR status NOT IN ('ok', 'invalid')
                                     AND kernel_key IN (SELECT unnest($absent::INTEGER[])))
                GROUP BY kernel_key"""
    lists = {"runs": earlier["run_key"], "absent": absent, "untimed": untimed}
    values = {name: keys.tolist() for name, keys in lists.items()}
    return dict(connection.execute(query, values).fetchall())
