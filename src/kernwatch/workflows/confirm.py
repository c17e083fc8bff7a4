"""Settling a change in time as code, machine or noise, by running its binaries now.

This needs no store and no compiler: pairs of binaries and their stored times are enough.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernwatch.model.device import Card
from kernwatch.model.metric import format_ratio, format_time
from kernwatch.model.run import Measurement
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

# How many of an alert's kernels are run, the worst first.
USUAL_KERNELS = 3
# As for alerts, a kernel is back once no more than this share of its move remains.
_REMAINS = 1 / 3
# The code is the cause if it makes a third of the stored move, or this much.
_ENOUGH = math.log(1.1)
_LEVEL_ROUNDS = 3
_TURN_SECONDS = 0.45


@dataclass(frozen=True)
class Suspect:
    """A kernel's binary and its stored level, before and after a change."""

    base: Binary
    head: Binary
    base_us: float
    head_us: float

    @property
    def move(self) -> float:
        return math.log(self.head_us / self.base_us)

    @property
    def same_binary(self) -> bool:
        base, head = self.base.entry, self.head.entry
        names = (base.code_hash, head.code_hash), (base.artifact, head.artifact)
        return any(old and old == new for old, new in names)

    @property
    def seconds(self) -> float:
        """About how long the fewest rounds take, without starting workers."""
        turns = (MIN_ROUNDS + _LEVEL_ROUNDS) * (1 if self.same_binary else 2)
        return turns * max(_TURN_SECONDS, 4e-6 * max(self.base_us, self.head_us))


@dataclass(frozen=True)
class ConfirmVerdict:
    # `code`, `machine`, `noise`, or `unknown` if it was not settled.
    cause: str
    why: str
    # The times now, and their ratio round by round. One binary alone gives only `head_us`.
    base_us: float | None = None
    head_us: float | None = None
    ratio: float | None = None


def overall(verdicts: Sequence[ConfirmVerdict]) -> str:
    """One kernel proves the code guilty. To clear it takes all that were timed."""
    causes = {verdict.cause for verdict in verdicts}
    return next((c for c in ("code", "unknown", "machine", "noise") if c in causes), "unknown")


@dataclass(frozen=True)
class Judge:
    timer: Interleaver
    card: Card
    min_change: float
    # The toolchain of a binary that the present runtime cannot run, if there is one.
    own_toolchain: Callable[[Measurement], Toolchain | None] = lambda _: None
    # On `time.monotonic`. After it, no more rounds are taken than a verdict needs.
    deadline: float = math.inf

    def settle(self, suspect: Suspect) -> ConfirmVerdict:
        if suspect.head.entry.artifact is None:
            return self._library(suspect)
        if suspect.same_binary:
            timed, now_us = self._time([suspect.head])
            if now_us is None:
                return _not_timed(timed)
            return self._by_level(suspect, timed[0], now_us, "the binary is the same on both sides")
        return self._two_binaries(suspect)

    def _two_binaries(self, suspect: Suspect) -> ConfirmVerdict:
        def decided(timed: Sequence[Timed]) -> bool:
            ratio = ratio_of(timed[1], timed[0])
            return ratio is not None and self._is_code(suspect, ratio) is not None

        (old, new), now_us = self._time([suspect.base, suspect.head], decided)
        if now_us is None or (ratio := ratio_of(new, old)) is None:
            return _not_timed([old, new])
        seen = (
            f"in turns, the old binary takes {format_time(old.time_us or 0)} and the new one "
            f"{format_time(new.time_us or 0)}: {format_ratio(ratio.value)} (95% interval "
            f"{ratio.low:.2f} to {ratio.high:.2f})"
        )
        runtimes = {timed.result.toolchain.get("iree-runtime") for timed in (old, new)}
        if len(runtimes) > 1:
            seen += ", each in its own runtime"
            seen += ", whose overhead this clock includes" * (new.result.clock != "profiler")
        is_code = self._is_code(suspect, ratio)
        if is_code is None:
            verdict = ConfirmVerdict(
                "unknown", f"{seen}; that neither shows nor rules out the change"
            )
        else:
            verdict = (
                ConfirmVerdict("code", seen)
                if is_code
                else self._by_level(suspect, new, now_us, seen)
            )
        return replace(verdict, base_us=old.time_us, head_us=new.time_us, ratio=ratio.value)

    def _is_code(self, suspect: Suspect, ratio: Ratio) -> bool | None:
        """None while the ratio may still account for half of the stored move."""
        size, slower = abs(suspect.move), suspect.move > 0
        wanted = max(self.min_change, math.expm1(min(size / 3, _ENOUGH)))
        limit = smallest_change(self.card, wanted)
        if ratio.verdict(limit) == ("slower" if slower else "faster"):
            return True
        value, furthest = (ratio.value, ratio.high) if slower else (1 / ratio.value, 1 / ratio.low)
        return False if value < 1 + limit and math.log(furthest) < size / 2 else None

    def _by_level(self, suspect: Suspect, timed: Timed, now_us: float, seen: str) -> ConfirmVerdict:
        """The code is cleared. What is left is the machine if the move lasts, and else noise."""
        stored, clock = suspect.head.entry, timed.result.clock
        if clock != stored.clock:
            why = f"{seen}, but the {clock} clock cannot be set against the stored {stored.clock}"
            return ConfirmVerdict("unknown", why, head_us=now_us)
        levels = f"{format_time(suspect.base_us)} → {format_time(suspect.head_us)}"
        seen += f"; against the stored {levels} it now takes {format_time(now_us)}"
        size = abs(suspect.move)
        left = math.log(now_us / suspect.base_us) * math.copysign(1, suspect.move)
        if size < math.log1p(self.min_change):
            return ConfirmVerdict(
                "noise", f"{seen}, and the stored times hardly differ", head_us=now_us
            )
        if left > _REMAINS * size:
            return ConfirmVerdict("machine", f"{seen}, so the move lasts", head_us=now_us)
        if stored.card and stored.card != self.card.uuid:
            why = f"{seen} on another card, so the move has passed or belongs to the first card"
            return ConfirmVerdict("machine", why, head_us=now_us)
        return ConfirmVerdict("noise", f"{seen}, so the move has passed", head_us=now_us)

    def _library(self, suspect: Suspect) -> ConfirmVerdict:
        """Only the installed version can be timed."""
        stored = suspect.head.entry
        (timed,), now_us = self._time([replace(suspect.head, entry=replace(stored, toolchain={}))])
        if now_us is None:
            return _not_timed([timed])
        lacking = f"{stored.backend} has no binary to keep"
        if timed.result.toolchain != stored.toolchain:
            why = f"{lacking}, and the version that was measured is no longer installed"
            return ConfirmVerdict("unknown", why, head_us=now_us)
        verdict = self._by_level(suspect, timed, now_us, f"{lacking}, so it ran as installed")
        if verdict.cause == "machine" and not suspect.same_binary:
            why = f"{verdict.why}; without the old code, the cause stays open"
            return replace(verdict, cause="unknown", why=why)
        return verdict

    def _time(
        self, binaries: list[Binary], decided: Callable[[Sequence[Timed]], bool] = lambda _: True
    ) -> tuple[list[Timed], float | None]:
        """With the last binary's level, taken as a run takes it; None if there is none.

        One runtime for both leaves only the code to differ, so that is tried first.
        """
        medians: list[float] = []

        def enough(timed: Sequence[Timed]) -> bool:
            if (latest := timed[-1].result).time_us and not latest.suspect:
                medians.append(latest.time_us)
            late = time.monotonic() > self.deadline
            return late or (len(medians) >= _LEVEL_ROUNDS and decided(timed))

        timed = self.timer.time(binaries, enough)
        retried = [self._rehoused(*pair) for pair in zip(binaries, timed, strict=True)]
        if retried != binaries:
            medians.clear()
            timed = self.timer.time(retried, enough)
        usable = medians and all(one.ok for one in timed)
        return timed, statistics.median(medians) if usable else None

    def _rehoused(self, binary: Binary, timed: Timed) -> Binary:
        if timed.ok or timed.result.status == "timeout":
            return binary
        return replace(binary, toolchain=self.own_toolchain(binary.entry) or binary.toolchain)


def _not_timed(timed: Sequence[Timed]) -> ConfirmVerdict:
    names = ("the old binary", "the new binary") if len(timed) > 1 else ("the kernel",)
    for name, one in zip(names, timed, strict=True):
        if not one.ok:
            why = f"{name} does not run here ({one.result.status}: {one.result.reason})"
            return ConfirmVerdict("unknown", why)
    return ConfirmVerdict("unknown", "the profiler lost events in too many rounds")
