"""Whether a stored change in time is due to the code, the machine or noise, by timing it again.

This needs no store and no compiler: pairs of binaries and their stored times are enough.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.metric import format_ratio, format_time
from kernwatch.model.run import Measurement
from kernwatch.runner.build.artifacts import versions_text
from kernwatch.runner.measure.interleave import (
    MIN_ROUNDS,
    Binary,
    Interleaver,
    Ratio,
    Timed,
    ratio_of,
    smallest_change,
)
from kernwatch.runner.toolchains import Toolchain

# As for alerts, a kernel has recovered once no more than this share of its change remains.
_REMAINS = 1 / 3
# The code is the cause if it makes a third of the stored change, or this much.
_ENOUGH = math.log(1.1)
_LEVEL_ROUNDS = 3
_ROUND_SECONDS = 0.45


@dataclass(frozen=True)
class Suspect:
    """A kernel's binary and its stored time, before and after a change."""

    base: Binary
    head: Binary
    base_us: float
    head_us: float
    # Whether it is a user's Python, whose code depends on the Triton or torch that runs it.
    is_python: bool = False

    @property
    def log_ratio(self) -> float:
        return math.log(self.head_us / self.base_us)

    @property
    def is_library(self) -> bool:
        return self.head.entry.artifact is None

    @property
    def same_binary(self) -> bool:
        base, head = self.base.entry, self.head.entry
        names = (base.code_hash, head.code_hash), (base.artifact, head.artifact)
        return any(old and old == new for old, new in names[: 1 if self.is_python else 2])

    @property
    def is_alone(self) -> bool:
        """Whether there is no old side to time. A library has one only in another toolchain."""
        one_toolchain = self.base.toolchain.python == self.head.toolchain.python
        return self.same_binary or (self.is_library and one_toolchain)

    def reran(self, stored: Measurement, timed: Timed) -> bool:
        """Whether what ran now is the code that was measured."""
        if self.is_python:
            return timed.result.code_hash == stored.code_hash
        return not self.is_library or timed.runtime == stored.toolchain

    @property
    def seconds(self) -> float:
        """About how long the fewest rounds take, without starting workers."""
        rounds = (MIN_ROUNDS + _LEVEL_ROUNDS) * (1 if self.is_alone else 2)
        return rounds * max(_ROUND_SECONDS, 4e-6 * max(self.base_us, self.head_us))


class Basis(Enum):
    """What a verdict is based on."""

    BINARIES_DIFFER = auto()
    PERSISTS = auto()
    GONE_ON_OTHER_CARD = auto()
    GONE = auto()
    NO_STORED_CHANGE = auto()
    WIDE_INTERVAL = auto()
    OTHER_CLOCK = auto()
    OTHER_VERSION = auto()
    OTHER_OLD_CODE = auto()
    OTHER_NEW_CODE = auto()
    NO_OLD_LIBRARY = auto()
    DOES_NOT_RUN = auto()
    LOST_EVENTS = auto()


_CAUSES = {
    Basis.BINARIES_DIFFER: "code",
    Basis.PERSISTS: "machine",
    Basis.GONE_ON_OTHER_CARD: "machine",
    Basis.GONE: "noise",
    Basis.NO_STORED_CHANGE: "noise",
}


@dataclass(frozen=True)
class ConfirmVerdict:
    suspect: Suspect
    basis: Basis
    # The old and the new binary, or the new one alone where there is no other to time.
    timed: Sequence[Timed]
    # The new binary's time, taken as a run takes it.
    level_us: float | None = None
    ratio: Ratio | None = None

    @property
    def cause(self) -> str:
        """`code`, `machine`, `noise` or `unknown`."""
        return _CAUSES.get(self.basis, "unknown")


def overall(causes: Sequence[str]) -> str:
    """One kernel is enough to blame the code. Clearing it takes all that were timed."""
    return next((c for c in ("code", "unknown", "machine", "noise") if c in causes), "unknown")


@dataclass(frozen=True)
class Judge:
    timer: Interleaver
    settings: AlertSettings
    # The toolchain of a binary that the present runtime cannot run, if there is one.
    own_toolchain: Callable[[Measurement], Toolchain | None] = lambda _: None
    # On `time.monotonic`. After it, no more rounds are taken than a verdict needs.
    deadline: float = math.inf

    def settle(self, suspect: Suspect) -> ConfirmVerdict:
        alone = suspect.is_alone

        def decided(timed: Sequence[Timed]) -> bool:
            ratio = None if alone else ratio_of(timed[1], timed[0])
            return alone or (ratio is not None and self._is_code(suspect, ratio) is not None)

        timed, level_us = self._time([suspect.base] * (not alone) + [suspect.head], decided)
        if not all(one.ok for one in timed):
            return ConfirmVerdict(suspect, Basis.DOES_NOT_RUN, timed)
        ratio = None if alone else ratio_of(timed[1], timed[0])
        if level_us is None or not (alone or ratio):
            return ConfirmVerdict(suspect, Basis.LOST_EVENTS, timed)
        is_code = self._is_code(suspect, ratio) if ratio else False
        # In one toolchain, whichever it is, a difference can only be due to the files.
        in_files = is_code and timed[0].runtime == timed[1].runtime
        if not in_files and (other := _other_code(suspect, timed)):
            basis = other
        elif is_code is False:
            basis = self._by_level(suspect, timed[-1], level_us)
        else:
            basis = Basis.BINARIES_DIFFER if is_code else Basis.WIDE_INTERVAL
        return ConfirmVerdict(suspect, basis, timed, level_us, ratio)

    def _min_change(self, suspect: Suspect) -> float:
        return self.settings.min_change_of(suspect.head.entry.problem, suspect.head.entry.backend)

    def _is_code(self, suspect: Suspect, ratio: Ratio) -> bool | None:
        """None while the ratio may still account for half of the stored change."""
        size, slower = abs(suspect.log_ratio), suspect.log_ratio > 0
        wanted = max(self._min_change(suspect), math.expm1(min(size / 3, _ENOUGH)))
        limit = smallest_change(self.timer.card, wanted)
        if ratio.verdict(limit) == ("slower" if slower else "faster"):
            return True
        value, furthest = (ratio.value, ratio.high) if slower else (1 / ratio.value, 1 / ratio.low)
        return False if value < 1 + limit and math.log(furthest) < size / 2 else None

    def _by_level(self, suspect: Suspect, timed: Timed, level_us: float) -> Basis:
        """With no difference between binaries, a change that persists is the machine's."""
        stored, size = suspect.head.entry, abs(suspect.log_ratio)
        if timed.result.clock != stored.clock:
            return Basis.OTHER_CLOCK
        if size < math.log1p(self._min_change(suspect)):
            return Basis.NO_STORED_CHANGE
        left = math.log(level_us / suspect.base_us) * math.copysign(1, suspect.log_ratio)
        persists = left > _REMAINS * size
        if not persists and (not stored.card or stored.card == self.timer.card.uuid):
            return Basis.GONE
        if suspect.is_alone and not suspect.same_binary:
            return Basis.NO_OLD_LIBRARY
        return Basis.PERSISTS if persists else Basis.GONE_ON_OTHER_CARD

    def _time(
        self, binaries: list[Binary], decided: Callable[[Sequence[Timed]], bool]
    ) -> tuple[list[Timed], float | None]:
        """With the last binary's level, if it has one.

        One runtime for both leaves only the code to differ, so that is tried first.
        """
        medians: list[float] = []

        def enough(timed: Sequence[Timed]) -> bool:
            if (latest := timed[-1].result).time_us and not latest.suspect:
                medians.append(latest.time_us)
            late = time.monotonic() > self.deadline
            return late or (len(medians) >= _LEVEL_ROUNDS and decided(timed))

        timed = self.timer.time(binaries, enough)
        retried = [self._in_own_toolchain(*pair) for pair in zip(binaries, timed, strict=True)]
        if retried != binaries:
            medians.clear()
            timed = self.timer.time(retried, enough)
        return timed, statistics.median(medians) if medians else None

    def _in_own_toolchain(self, binary: Binary, timed: Timed) -> Binary:
        """Only for a binary that failed to run."""
        if timed.ok or timed.result.status == "timeout":
            return binary
        return replace(binary, toolchain=self.own_toolchain(binary.entry) or binary.toolchain)


def _other_code(suspect: Suspect, timed: Sequence[Timed]) -> Basis | None:
    """Why the times say nothing of the stored change, if a side is not what was measured."""
    head = suspect.head.entry
    # Only the profiler names the device's kernels, which are part of a Python kernel's hash.
    if suspect.is_python and timed[-1].result.clock != head.clock:
        return Basis.OTHER_CLOCK
    if len(timed) > 1 and not suspect.reran(suspect.base.entry, timed[0]):
        return Basis.OTHER_OLD_CODE
    if suspect.reran(head, timed[-1]):
        return None
    return Basis.OTHER_VERSION if len(timed) == 1 and suspect.is_library else Basis.OTHER_NEW_CODE


_LEVEL = "; against the stored {stored} it now takes {level}"
_CONCLUSIONS = {
    Basis.BINARIES_DIFFER: "",
    Basis.PERSISTS: f"{_LEVEL}, so the change persists",
    Basis.GONE_ON_OTHER_CARD: (
        f"{_LEVEL} on another card, so the change is gone or belongs to the first card"
    ),
    Basis.GONE: f"{_LEVEL}, so the change is gone",
    Basis.NO_STORED_CHANGE: f"{_LEVEL}, and the stored times hardly differ",
    Basis.WIDE_INTERVAL: "; that neither shows nor rules out the change",
    Basis.OTHER_CLOCK: ", but the {clock} clock cannot be compared with the stored {stored_clock}",
    Basis.OTHER_VERSION: ", but that is not the version that was measured",
    Basis.OTHER_OLD_CODE: (
        ", but the old side did not run the code that was measured, with {old_versions}, so the "
        "cause is not known; --old-toolchain gives it another toolchain"
    ),
    Basis.OTHER_NEW_CODE: (
        ", but the new side did not run the code that was measured, with {new_versions}, so the "
        "cause is not known; --toolchain gives it another toolchain"
    ),
    Basis.NO_OLD_LIBRARY: f"{_LEVEL}; without the old code, the cause stays open",
}


def explain(verdict: ConfirmVerdict) -> str:
    """What was seen and what follows from it, as one clause."""
    suspect, timed = verdict.suspect, verdict.timed
    if verdict.basis is Basis.LOST_EVENTS:
        return "the profiler lost events in too many rounds"
    if verdict.basis is Basis.DOES_NOT_RUN:
        names = ("the old binary", "the new binary") if len(timed) > 1 else ("the kernel",)
        name, result = next((n, t.result) for n, t in zip(names, timed, strict=True) if not t.ok)
        return f"{name} does not run here ({result.status}: {result.reason})"
    if ratio := verdict.ratio:
        old, new = timed
        seen = (
            f"interleaved, the old binary takes {format_time(old.time_us or 0)} and the new one "
            f"{format_time(new.time_us or 0)}: {format_ratio(ratio.value)} (95% interval "
            f"{ratio.low:.2f} to {ratio.high:.2f})"
        )
        if old.runtime != new.runtime:
            seen += ", each in its own runtime"
            seen += ", whose overhead this clock includes" * (new.result.clock != "profiler")
    elif suspect.is_library:
        seen = f"{suspect.head.entry.backend} has no binary to keep, so it ran as installed"
    else:
        seen = "the binary is the same on both sides"
    return seen + _CONCLUSIONS[verdict.basis].format(
        stored=f"{format_time(suspect.base_us)} → {format_time(suspect.head_us)}",
        level=format_time(verdict.level_us or 0),
        clock=timed[-1].result.clock,
        stored_clock=suspect.head.entry.clock,
        old_versions=versions_text(suspect.base.entry),
        new_versions=versions_text(suspect.head.entry),
    )


def verdict_record(verdict: ConfirmVerdict) -> dict[str, Any]:
    suspect, ratio, entry = verdict.suspect, verdict.ratio, verdict.suspect.head.entry
    return {
        "problem": entry.problem,
        "backend": entry.backend,
        "variant": entry.variant,
        "stored_base_us": suspect.base_us,
        "stored_head_us": suspect.head_us,
        "cause": verdict.cause,
        "why": explain(verdict),
        "base_us": verdict.timed[0].time_us if ratio else None,
        "head_us": verdict.timed[1].time_us if ratio else verdict.level_us,
        "ratio": ratio.value if ratio else None,
    }
