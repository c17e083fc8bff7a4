"""Runs the detector on a long table of measurements."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array, pick
from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Timings
from kernwatch.errors import InputError
from kernwatch.model.alert_settings import AlertSettings

REQUIRED = ("series", "position", "value")
MAX_CELLS = 50_000_000
MAX_POSITIONS = 100_000


@dataclass(frozen=True)
class NamedHistory:
    """A history with the names of its rows and the positions of its columns."""

    history: Timings
    series: Array
    positions: Array


def detect_frame(frame: pd.DataFrame, min_change: float = AlertSettings.min_change) -> pd.DataFrame:
    """The confirmed changes as `series, position, ratio`, ordered by series and position.

    `frame` has the columns series, position and value, and may have group and machine.
    """
    table = to_table(frame)
    changes = [change for change in detect(table.history, min_change).changes if change.confirmed]
    return pd.DataFrame(
        {
            "series": table.series[[change.series for change in changes]],
            "position": table.positions[[change.position for change in changes]],
            "ratio": np.array([change.ratio for change in changes], float),
        }
    )


def to_table(frame: pd.DataFrame) -> NamedHistory:
    """Spreads a long table into a matrix. Repeats of a position count once, by their median."""
    if missing := [name for name in REQUIRED if name not in frame.columns]:
        raise InputError(
            f"The history has no column {', '.join(missing)}. It needs series, position and "
            "value, and may have group and machine."
        )
    _refuse(frame, "series", frame["series"].isna(), "a name")
    position = pd.to_numeric(frame["position"], errors="coerce").astype(float)
    _refuse(frame, "position", ~((position % 1 == 0) & (position.abs() < 2**53)), "a whole number")
    row, labels = pd.factorize(frame["series"])
    rank, series = pd.factorize(np.asarray(labels).astype(str), sort=True)
    row = rank[row]
    column, positions = pd.factorize(position.astype("int64"), sort=True)
    shape = len(series), len(positions)
    if shape[0] * shape[1] > MAX_CELLS or shape[1] > MAX_POSITIONS:
        raise InputError(
            f"{shape[0]:,} series by {shape[1]:,} positions is over the limit of {MAX_CELLS:,} "
            f"cells and {MAX_POSITIONS:,} positions. Give the series of one night the same "
            "position, or split the history."
        )
    value = _times(frame)
    cell = row * shape[1] + column
    times = np.full(shape, np.nan)
    order = np.flatnonzero(value.notna())
    times.flat[cell[order]] = value.to_numpy()[order]
    repeated = np.bincount(cell)[cell] > 1
    typical = value[repeated].groupby(cell[repeated]).median()
    times.flat[typical.index.to_numpy()] = typical.to_numpy()
    group, machine = np.zeros(shape[0], np.int32), None
    if "group" in frame.columns:
        latest = _labels(frame["group"], cell, value, shape)
        last = np.where(latest >= 0, np.arange(shape[1]) + shape[1] * ~np.isnan(times), -1)
        group = pick(latest, last.argmax(axis=1)) if len(frame) else group
    if "machine" in frame.columns:
        machine = _labels(frame["machine"], cell, value, shape)
    return NamedHistory(
        Timings(times, group, machine), np.asarray(series, object), np.asarray(positions)
    )


def _labels(column: pd.Series, cell: Array, value: pd.Series, shape: tuple[int, int]) -> Array:
    """A number for the label of each cell, or -1. The order of the rows is no matter."""
    codes, labels = pd.factorize(column)
    rank = np.append(np.asarray(labels).astype(str).argsort().argsort(), -1).astype(np.int32)
    # The label of a row with a time beats that of a row without.
    matrix = np.full(shape[0] * shape[1], -1, np.int32)
    np.maximum.at(matrix, cell, rank[codes] + value.notna().to_numpy() * np.int32(len(rank)))
    return ((matrix + 1) % len(rank) - 1).reshape(shape)


def _times(frame: pd.DataFrame) -> pd.Series:
    """The values, with NaN for those that are no time. A column of only text is a mistake."""
    value = pd.to_numeric(frame["value"], errors="coerce").astype(float)
    if value.isna().all():
        _refuse(frame, "value", frame["value"].notna(), "a number")
    return value.where(np.isfinite(value) & (value > 0))


def _refuse(frame: pd.DataFrame, column: str, bad: pd.Series, wanted: str) -> None:
    if bad.any():
        index = int(np.argmax(bad.to_numpy()))
        raise InputError(
            f"Row {index + 1} of the history has {str(frame[column].iloc[index])[:40]!r} as its "
            f"{column}, which must be {wanted}."
        )
