"""Many kernels at once: their trends, the backends against each other, and the roofline."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.roofline import ceilings, one_time_each, place, raise_to_best, types_of
from kernwatch.analysis.trends import (
    BEST,
    VENDOR,
    family_steps,
    in_reference,
    one_series_each,
    reference_times,
    trends,
)
from kernwatch.errors import InputError, unknown
from kernwatch.history.results import (
    load_grid,
    load_sides,
    require_known_names,
    select_rows,
    usable,
)
from kernwatch.model.device import Peak, listed_peaks
from kernwatch.model.kernel import KernelKey
from kernwatch.model.run import FAILURES
from kernwatch.model.selection import Selection
from kernwatch.store import queries
from kernwatch.store.database import Store


@dataclass(frozen=True)
class Times:
    """The part of a `Grid` that these questions need, which is small enough to keep."""

    kernels: pd.DataFrame
    points: pd.DataFrame
    time: Array


def comparable(line: pd.DataFrame, last: pd.DataFrame) -> pd.DataFrame:
    """The runs of `line` that have times of the kind and method of the fullest of `last`."""
    like = last.loc[last["ok"].idxmax()]
    same = (line["kind"] == like["kind"]) & (line["method"] == like["method"])
    return line[same & (line["ok"] > 0)]


def load_times(store: Store, runs: pd.DataFrame, commits: int) -> Times:
    """The nights of the last `commits` commits of comparable runs."""
    grid = load_grid(store, runs[runs["commit"].isin(runs["commit"].unique()[-commits:])])
    return Times(grid.kernels, grid.points, grid.time)


def load_commit_times(store: Store, runs: pd.DataFrame) -> Times:
    """The comparable runs of one commit, as one point."""
    with store.read() as connection:
        grid = load_sides(connection, runs)
    return Times(grid.kernels, grid.points, grid.time)


def time_trends(times: Times, selection: Selection) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`analysis.trends.trends` and `family_steps` of the selected kernels."""
    kernels = select_rows(times.kernels, selection)
    values = times.time[kernels.index]
    return trends(kernels, values, from_first=True), family_steps(kernels, values)


def usual_reference(times: Times) -> str:
    has_vendor = in_reference(times.kernels["backend"], VENDOR)
    return VENDOR if has_vendor.any() and not has_vendor.all() else BEST


def backend_pairs(times: Times, selection: Selection, reference: str) -> pd.DataFrame:
    """The selected kernels of one point that the reference also ran, the most time lost first.

    Adds time_us, reference_us, ratio, lost_us, and `to_best`, the ratio to the fastest backend.
    """
    names = [VENDOR, BEST, *times.kernels["backend"]]
    if reference not in names:
        raise unknown("reference", reference, names)
    series = one_series_each(times.kernels, times.time)
    own = times.time[series.index, 0]
    theirs = reference_times(series, times.time, reference)[:, 0]
    best = reference_times(series, times.time, BEST)[:, 0]
    pairs = series.assign(
        time_us=own, reference_us=theirs, ratio=own / theirs, lost_us=own - theirs
    ).assign(to_best=own / best)
    pairs = select_rows(pairs[np.isfinite(theirs)], selection)
    return pairs.sort_values("lost_us", ascending=False)


def coverage(results: pd.DataFrame) -> pd.DataFrame:
    """For each op and backend: its kernels by their last outcome, its clock, and its `notes`."""
    last = results.sort_values("date").drop_duplicates(list(KernelKey._fields), keep="last")
    last = last.assign(
        timed=last.index.isin(usable(last).index),
        failed=last["status"].isin(FAILURES),
        unsupported=last["status"] == "unsupported",
    )

    def counted(notes: pd.Series) -> str:
        return "; ".join(f"{count:,}: {note}" for note, count in notes.value_counts().items())

    return last.groupby(["op", "backend"], as_index=False).agg(
        **{name: (name, "sum") for name in ("timed", "failed", "unsupported")},
        clock=("clock", lambda clocks: ", ".join(clocks.dropna().unique()) or None),
        notes=("note", counted),
    )


def backend_trends(times: Times, selection: Selection, reference: str) -> pd.DataFrame:
    series = one_series_each(times.kernels, times.time)
    ratios = times.time[series.index] / reference_times(series, times.time, reference)
    chosen = select_rows(series.reset_index(drop=True), selection)
    return trends(chosen, ratios[chosen.index], from_first=False)


@dataclass(frozen=True)
class Roofline:
    """Of one commit on one device."""

    device: str
    # One row for each kernel, as `analysis.roofline.place` gives it.
    points: pd.DataFrame
    # Only those of the points' types.
    peaks: list[Peak]
    # Selected kernels whose time is missing or suspect, or whose FLOPs, bytes or type are unknown.
    left_out: int

    @property
    def dtypes(self) -> list[str]:
        return types_of(self.points)

    @property
    def without_peak(self) -> list[str]:
        return [dtype for dtype in self.dtypes if dtype not in {p.dtype for p in self.peaks}]

    @property
    def median_shares(self) -> dict[str, float]:
        """Each backend's median share of the ceiling, the highest first."""
        medians = self.points.groupby("backend")["share"].median().dropna()
        return dict(medians.sort_values(ascending=False))

    @property
    def type_groups(self) -> list[tuple[str, ...]]:
        """The types that share a ceiling, the group with the most kernels first."""
        groups = [line.dtypes for line in ceilings(self.peaks)]
        groups += [(dtype,) for dtype in self.without_peak]
        return sorted(groups, key=lambda group: -self.points["dtype"].isin(group).sum())


def load_roofline(store: Store, runs: pd.DataFrame, selection: Selection) -> Roofline:
    """`runs` are those of one commit, or have a `file` column, by which they are kept apart."""
    devices = runs["device"].unique().tolist()
    if len(devices) != 1:
        raise InputError(
            f"A roofline is of one device, and these results are of {', '.join(devices)}. "
            "Choose one with --device."
        )
    with store.read() as connection:
        require_known_names(connection, selection)
        results = queries.read_results(connection, runs["run_key"])
        measured = queries.read_measured_peaks(connection, devices[0], runs["run_key"].max())
    # The ceilings come from all results, so that a filter does not move them.
    peaks = listed_peaks(devices[0]) or raise_to_best(measured, usable(results))
    selected = select_rows(results, selection)
    sources = dict(zip(runs["run_key"], runs.get("file", runs["commit"]), strict=True))
    selected = selected.assign(source=selected["run_key"].map(sources))
    timed = usable(selected).dropna(subset="dtype").astype({"flops": float, "bytes": float})
    timed = timed[(timed["flops"] > 0) & (timed["bytes"] > 0)]
    points = place(one_time_each(timed), peaks)
    dtypes = types_of(points)
    peaks = [peak for dtype in dtypes for peak in peaks if peak.dtype == dtype]
    kernel = ["problem", "backend", "variant", "source"]
    left_out = len(selected.drop_duplicates(kernel)) - len(points.drop_duplicates(kernel))
    return Roofline(devices[0], points, peaks, left_out)
