"""What goes into the detector and what comes out. Series and nights are indexes into `times`."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from numpy.typing import ArrayLike

from kernwatch.analysis.detect.arrays import Array
from kernwatch.errors import InputError


@dataclass(frozen=True)
class History:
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
class Settings:
    """The one choice a team makes: the smallest change worth telling (0.015 is 1.5%)."""

    min_change: float = 0.015

    def __post_init__(self) -> None:
        if not (math.isfinite(self.min_change) and self.min_change >= 0):
            raise InputError(
                f"The smallest change must be zero or more, not {self.min_change}. "
                "Give a fraction, such as 0.02 for 2%."
            )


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

    Times alone cannot tell a slower machine from a commit that slows everything equally, so each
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
