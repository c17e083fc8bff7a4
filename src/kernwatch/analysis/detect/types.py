"""The detector's inputs and outputs. Series and nights are indexes into `times`."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kernwatch.analysis.arrays import Array, chunks, filled, median
from kernwatch.errors import InputError


@dataclass(frozen=True)
class Timings:
    """Times by series and night, oldest first. Anything not positive and finite is a gap."""

    times: ArrayLike
    group: ArrayLike | None = None
    """A family label per series. Siblings tend to change on the same night."""
    machine: ArrayLike | None = None
    """A label per series, or per cell if series move between machines."""
    noise_hint: ArrayLike | None = None
    """Relative noise per series from its samples (0.01 is 1%), NaN where unknown."""
    control: ArrayLike | None = None
    """True for series whose code never changes. If they hold still, the machine did too."""


@dataclass(frozen=True)
class Change:
    """A step or a drift in one series."""

    series: int
    position: int
    """The first night at the new level, or the first night of a drift."""
    previous: int
    """The last measured night before `position`."""
    end: int | None
    """The night on which a drift reached its new level; None for a step."""
    before: float
    after: float
    """Levels in the unit of the times, without the machine's passing noise."""
    noise: float
    evidence: float
    """Log-likelihood ratio against no change."""
    confirmed: bool

    @property
    def ratio(self) -> float:
        """Above 1 is slower."""
        return self.after / self.before


@dataclass(frozen=True)
class MachineShift:
    """Nearly all series of a machine moved alike and stayed there, or changed machine.

    By times alone, a slower machine looks like a commit that slows everything equally, so each
    series' own move is kept in `changes` for a caller who knows the code hashes.
    """

    machine: Hashable
    position: int
    previous: int
    ratio: float
    confirmed: bool
    swap: bool
    """The series moved to `machine` from another one. The ratio may then be 1."""
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Detection:
    """The changes, by series and night, and the fit behind them."""

    changes: tuple[Change, ...]
    shifts: tuple[MachineShift, ...]
    noise: Array
    """Per series: the relative night-to-night noise within a level, the machine's included."""
    levels: Array
    """Per cell: the fitted time, NaN in gaps. It follows shifts and unconfirmed changes."""
    unstable: Array
    """Per series: whether it flips between two levels."""


# Checks a history and turns it into log times and integer codes.


LARGEST = 1e30
"""No unit makes a time this large, or this small. Such values would overflow levels and ratios."""


@dataclass(frozen=True)
class Inputs:
    """A history ready for fitting. Log times are less their series' `centre`, to fit float32."""

    logs: Array
    centre: Array
    group: Array
    machine: Array
    machine_names: list[Hashable]
    hint: Array
    control: Array


def prepare(history: Timings) -> Inputs:
    """Raises `InputError` if the parts of `history` do not fit together."""
    times = np.asarray(history.times)
    if times.ndim != 2 or times.dtype.kind not in "fiu":
        raise InputError("Times must be numbers, with one row per series and one column per night.")
    logs, centre = np.empty(times.shape, np.float32), np.empty(len(times))
    for rows in chunks(*times.shape):
        part = times[rows].astype(float)
        part = np.log(np.where((part > 1 / LARGEST) & (part < LARGEST), part, np.nan))
        centre[rows] = filled(median(part))
        logs[rows] = part - centre[rows, None]
    series = (len(times),)
    group, _ = _codes(_shaped("group", history.group, 0, series))
    machine, names = _codes(_shaped("machine", history.machine, "", series, times.shape))
    hint = _shaped("noise_hint", history.noise_hint, np.nan, series).astype(float)
    return Inputs(
        logs=logs,
        centre=centre,
        group=group,
        machine=np.broadcast_to(machine if machine.ndim == 2 else machine[:, None], times.shape),
        machine_names=names,
        hint=np.where(np.isfinite(hint) & (hint >= 0), hint, np.nan),
        control=_shaped("control", history.control, False, series).astype(bool),
    )


def _shaped(name: str, given: ArrayLike | None, default: object, *shapes: tuple[int, ...]) -> Array:
    array = np.full(shapes[0], default) if given is None else np.asarray(given)
    if array.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"{name} has shape {array.shape}, but the times need {wanted}.")
    return array


def _codes(labels: Array) -> tuple[Array, list[Hashable]]:
    codes, names = pd.factorize(labels.ravel(), use_na_sentinel=False)
    return codes.astype(np.int32).reshape(labels.shape), names.tolist()
