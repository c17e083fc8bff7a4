"""The detector's inputs and outputs. Series and nights are indexes into `times`."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kernwatch.analysis.arrays import Array, Packing, chunks, filled, median, quantile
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
    code: ArrayLike | None = None
    runtime: ArrayLike | None = None
    """Per cell, a number for the code's hash and one for what ran it; 0 where unknown."""
    canaries: ArrayLike | None = None
    """The times of fixed kernels, by canary and night. They move only with the machine."""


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
NEARLY_ALL = 0.8
CANARY_MOVE = 0.02
"""The least jump of a canary that counts. One that often jumps more shows no steady machine."""


@dataclass(frozen=True)
class Inputs:
    """A history ready for fitting. Log times are less their series' `centre`, to fit float32."""

    logs: Array
    centre: Array
    order: Array
    """The series from fast to slow: an order that does not depend on that of the rows."""
    group: Array
    machine: Array
    machine_names: list[Hashable]
    hint: Array
    control: Array
    """The series whose code never changes. If they hold still, the machine did too."""
    new_code: Array
    """The cells whose code or runtime is not that of the series' last measurement."""
    canaries_moved: Array
    canaries_held: Array
    """By night. With no canaries, or noisy ones, neither is true."""

    def rebuilds(self, rows: Array) -> Array:
        """The nights on which far more of `rows` had new code than usual, on a steady machine."""
        count = self.new_code[rows].sum(axis=0)
        nights: Array = (count > 2 * count.mean()) & ~self.canaries_moved
        return nights

    def all_rebuilt(self, rows: Array) -> Array:
        """The nights on which a move of nearly all `rows` is their code's, not the machine's."""
        measured = np.count_nonzero(~np.isnan(self.logs[rows]), axis=0)
        nearly_all = self.new_code[rows].sum(axis=0) > NEARLY_ALL * measured
        nights: Array = nearly_all & (self.rebuilds(rows) | self.canaries_held)
        return nights


def prepare(history: Timings) -> Inputs:
    """Raises `InputError` if the parts of `history` do not fit together."""
    times = np.asarray(history.times)
    if times.ndim != 2 or times.dtype.kind not in "fiu":
        raise InputError("Times must be numbers, with one row per series and one column per night.")
    logs, centre = np.empty(times.shape, np.float32), np.empty(len(times))
    for rows in chunks(*times.shape):
        part = _logs(times[rows].astype(float))
        centre[rows] = filled(median(part))
        logs[rows] = part - centre[rows, None]
    series = (len(times),)
    group, _ = _codes(_shaped("group", history.group, 0, series))
    machine, names = _codes(_shaped("machine", history.machine, "", series, times.shape))
    hint = _shaped("noise_hint", history.noise_hint, np.nan, series).astype(float)
    code, runtime = (
        _shaped(name, given, 0, times.shape) if given is not None else None
        for name, given in (("code", history.code), ("runtime", history.runtime))
    )
    new_code, hashed = _changed(code, logs)
    new_runtime, _ = _changed(runtime, logs)
    # A runtime that is built anew with every commit says nothing about one night.
    rare = 2 * new_runtime.sum(axis=1) < np.count_nonzero(~np.isnan(logs), axis=1)
    moved, held = _canary_jumps(history.canaries, times.shape[1])
    course = (filled(logs) * np.arange(times.shape[1], dtype=np.float32)).sum(axis=1)
    return Inputs(
        logs=logs,
        centre=centre,
        order=np.lexsort((course, centre)),
        group=group,
        machine=np.broadcast_to(machine if machine.ndim == 2 else machine[:, None], times.shape),
        machine_names=names,
        hint=np.where(np.isfinite(hint) & (hint >= 0), hint, np.nan),
        control=hashed & ~new_code.any(axis=1),
        new_code=new_code | (new_runtime & rare[:, None]),
        canaries_moved=moved,
        canaries_held=held,
    )


def _changed(labels: Array | None, logs: Array) -> tuple[Array, Array]:
    """The cells whose label differs from the last measurement's, and the series that have all."""
    changed, complete = np.zeros(logs.shape, bool), np.zeros(len(logs), bool)
    if labels is None or not labels.any():
        return changed, complete
    for rows in chunks(*logs.shape):
        packing = Packing(logs[rows])
        own = packing.pack(labels[rows], 0)
        known, differs = own != 0, np.zeros(own.shape, bool)
        differs[:, 1:] = (own[:, 1:] != own[:, :-1]) & known[:, 1:] & known[:, :-1]
        changed[rows] = packing.unpack(differs, False)
        complete[rows] = known[:, 0] & (known.sum(axis=1) == packing.count)
    return changed, complete


def _canary_jumps(canaries: ArrayLike | None, nights: int) -> tuple[Array, Array]:
    """The nights on which a canary jumped, and those on which steady canaries all did not."""
    times = np.empty((0, nights)) if canaries is None else np.asarray(canaries, float)
    times = _shaped("canaries", times, np.nan, (len(times), nights))
    logs = _logs(times)
    packing = Packing(logs)
    jumps = np.abs(packing.unpack(np.diff(packing.pack(logs), axis=1, prepend=np.nan)))
    usual = quantile(jumps, 0.5, lower=True)[:, None]
    steady = usual <= CANARY_MOVE
    moved = (jumps > np.maximum(CANARY_MOVE, 4 * usual)).any(axis=0)
    return moved, (steady & ~np.isnan(jumps)).any(axis=0) & ~moved


def _logs(times: Array) -> Array:
    logs: Array = np.log(np.where((times > 1 / LARGEST) & (times < LARGEST), times, np.nan))
    return logs


def _shaped(name: str, given: ArrayLike | None, default: object, *shapes: tuple[int, ...]) -> Array:
    array = np.full(shapes[0], default) if given is None else np.asarray(given)
    if array.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"{name} has shape {array.shape}, but the times need {wanted}.")
    return array


def _codes(labels: Array) -> tuple[Array, list[Hashable]]:
    codes, names = pd.factorize(labels.ravel(), use_na_sentinel=False)
    return codes.astype(np.int32).reshape(labels.shape), names.tolist()
