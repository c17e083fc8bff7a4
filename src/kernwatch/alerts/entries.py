"""An alert with its kernels and its nights, and when two of them are the same change."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernwatch.alerts.grouping import SHARP
from kernwatch.analysis.arrays import Array
from kernwatch.model.alert import Alert, Confirmation, Triage
from kernwatch.model.metric import TIME

NEVER = 1 << 30
SAME_EVENT = 3
"""By how many nights the range of a small step may be off."""
BEYOND_KERNEL, BEYOND_GROUP = 5, 3
"""By how many times its noise one kernel, or the median one, must pass a level to be beyond it."""
_WAYS = {"slower": 1, "faster": -1}

# One kernel of an alert. Years of them are read for each list, which data frames would slow.
# Of another metric than the time, the times are `metric_changes.to_levels`.
ROW = np.dtype(
    [
        ("series", "i4"),  # Its place in `Findings.series`.
        *((name, "f8") for name in ("base_us", "head_us", "noise", "threshold")),
        ("short_history", "?"),
        ("back", "i4"),  # The first night on which it had recovered, or NEVER.
        ("left", "f8"),  # The least that has been left of its move, as a log ratio.
        ("carried", "f8"),  # What shifts of the machine have added to the move since.
        *((name, "O") for name in ("reason", "explanation", "worse_code", "base_codegen")),
        ("checked", "O"),
        ("measured_us", "f8"),  # Where `head_us` has a move that kernels share, its own time.
    ]
)


_EMPTY = {"series": 0, "back": NEVER, "left": np.inf, "carried": 0, "short_history": False}


def empty_rows(count: int) -> Array:
    rows = np.zeros(count, ROW)
    for name in ROW.names or ():
        rows[name] = _EMPTY.get(name)
    return rows


def to_rows(table: pd.DataFrame) -> Array:
    """A column that `table` lacks is empty."""
    rows = empty_rows(len(table))
    for name in set(table.columns).intersection(ROW.names or ()):
        rows[name] = table[name].to_numpy(ROW[name])
    return rows


@dataclass(eq=False)
class Entry:
    """`base` is the last night before the change, and `head` the first after it."""

    alert: Alert
    base: int
    head: int
    rows: Array
    # Among a line's findings, the places of those whose kernels only came back here.
    undoes: tuple[int, ...] = ()
    # What has been said about it, the oldest first.
    decisions: list[Triage] = field(default_factory=list)
    confirmations: list[Confirmation] = field(default_factory=list)
    # The id under which the decision that holds for it was made.
    decided_as: str = ""
    # The time of a decision that later runs have overruled.
    overruled: str = ""
    # Whether it has recovered or was shown to be noise, whatever has been decided.
    has_passed: bool = False
    # Under a decision, each kernel's level as far as its author saw it.
    seen_us: Array | None = None

    @property
    def is_of_metric(self) -> bool:
        """Whether it is about another metric than the time."""
        return self.alert.metric != TIME.name

    @property
    def way(self) -> int:
        """1 for slower, -1 for faster, and 0 for a change that has no times."""
        return _WAYS.get(self.alert.verdict, 0)

    @property
    def size(self) -> Array:
        """Each kernel's move, as a positive log ratio; 1 where there are no times."""
        return self.progress(self.rows["head_us"]) if self.way else np.ones(len(self.rows))

    def progress(self, times: Array) -> Array:
        """How far along its move each kernel is at these times."""
        return np.asarray(self.way * np.log(times / self.rows["base_us"]))

    def level(self, progress: Array) -> Array:
        return np.asarray(self.rows["base_us"] * np.exp(self.way * progress))

    def only(self, kept: Array) -> "Entry":
        return replace(self, rows=self.rows[kept])

    def with_remark(self, remark: str) -> "Entry":
        evidence = [remark, *self.alert.evidence]
        return replace(self, alert=replace(self.alert, remark=remark, evidence=evidence))

    def with_evidence(self, *sentences: str) -> "Entry":
        return replace(self, alert=replace(self.alert, evidence=[*self.alert.evidence, *sentences]))


class Overlap(NamedTuple):
    """For each kernel of an entry: whether another has it, and the part of the move that it has."""

    shared: Array
    low: Array
    high: Array


def gap(one: Entry, other: Entry) -> int:
    """0 or less if their ranges overlap, 1 if one begins where the other ends, and so on."""
    heads = max(one.head, one.base + 1), max(other.head, other.base + 1)
    return max(one.base, other.base) - min(heads) + 1


def may_overlap(one: Entry, other: Entry) -> bool:
    is_alike = (one.alert.verdict, one.alert.metric) == (other.alert.verdict, other.alert.metric)
    return is_alike and gap(one, other) <= SAME_EVENT * abs(one.way)


def overlap(entry: Entry, other: Entry, smallest: Array) -> Overlap | None:
    """Where the two have the same series, the same way, at about the same nights and levels."""
    if not (may_overlap(entry, other) and len(other.rows)):
        return None
    order = other.rows["series"].argsort()
    at = other.rows["series"].searchsorted(entry.rows["series"], sorter=order)
    theirs, size = other.rows[order[at.clip(max=len(order) - 1)]], entry.size
    shared = theirs["series"] == entry.rows["series"]
    low, high = np.zeros(len(size)), size
    if entry.way:
        low, high = entry.progress(theirs["base_us"]), entry.progress(theirs["head_us"])
        common = np.minimum(high, size) - np.maximum(low, 0)
        shared &= common > np.minimum(high - low, size) / 4
        if (apart := gap(entry, other)) > 0:
            # The next step of the same kernels starts at about the level where this one ends.
            noise = slack(entry, smallest, BEYOND_KERNEL)
            shared &= (high > noise) | (size - high <= noise)
            shared &= (apart == 1) | (size < SHARP * entry.rows["noise"])
    return Overlap(shared, low, high) if shared.any() else None


def slack(entry: Entry, smallest: Array, times_noise: float) -> Array:
    """`smallest` is the log of `min_change`, for each of the line's series."""
    least = 2 * smallest[entry.rows["series"]]
    return np.asarray(np.fmax(times_noise * entry.rows["noise"], least))


def beyond(entry: Entry, covered: Array, high: Array, smallest: Array) -> Array:
    """Which of the `covered` kernels have moved further than `high`, by more than noise."""
    excess = np.where(covered, entry.size - high, 0)
    far = excess > slack(entry, smallest, BEYOND_KERNEL)
    if covered.any():
        usual = np.median(excess[covered])
        if usual > np.median(slack(entry, smallest, BEYOND_GROUP)[covered]):
            far |= excess > usual / 2
    return np.asarray(far)
