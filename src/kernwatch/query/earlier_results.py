"""A base that lacks a kernel must not turn the gate off for it, so an earlier result stands in."""

from dataclasses import replace

import numpy as np
import pandas as pd

from kernwatch.analysis.detect.arrays import Array
from kernwatch.analysis.grid import INVALID, OK, STATES, SUSPECT, Cells, Grid, make_grid
from kernwatch.store.database import Connection, Store
from kernwatch.store.history import USABLE, read_cells
from kernwatch.store.queries import runs_in

# A bad night can cause these. A kernel that works again is `fixed`, unless it is this much slower.
_CRASHES = [STATES.index(status) for status in ("run_failed", "timeout")]
_SLOWER_THAN_BEFORE = 1.25


def load_filled_sides(
    store: Store, base: pd.DataFrame, head: pd.DataFrame, earlier: pd.DataFrame
) -> tuple[Grid, int]:
    """The two sides, and how many kernels took their base from `earlier`, in order of history."""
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


def _results(cells: Cells, *sides: pd.DataFrame) -> list[pd.DataFrame]:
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
    crashed = works & ~_among(new, old[~old["status"].isin(_CRASHES)])
    ran, kernels = _among(new, old), new["kernel"]
    return kernels[~ran].unique(), kernels[ran & (clashes | doubted | crashed)].unique()


def _wanted(offers: pd.DataFrame, old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """The base's own time gives way only to one on the head's clock, as the usual one."""
    head_us = offers["series"].map(new.groupby("series")["time"].median())
    timed, crashed = (_among(offers, old[old["status"].isin(own)]) for own in ([OK], _CRASHES))
    slower = head_us >= _SLOWER_THAN_BEFORE * offers["time"]
    return offers[np.select([timed, crashed], [head_us.notna(), slower], True)]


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
