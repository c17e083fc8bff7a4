"""Bisecting on a statistic of the compiled code, or on time."""

from collections.abc import Sequence
from math import log
from typing import Any

from kernwatch.errors import InputError, JobError, unknown
from kernwatch.model.device import is_unrounded
from kernwatch.model.metric import format_ratio, format_time
from kernwatch.runner.measure.interleave import Interleaver, Ratio, Timed, ratio_of
from kernwatch.workflows.bisect.state import (
    Bisection,
    BisectResult,
    BisectStep,
    Side,
    code_changes,
    narrow,
)

# Bisecting on a statistic of the compiled code. Nothing is run.


STATISTICS = (
    *("builds", "matrix_instructions", "spills", "occupancy", "code_hash", "vgprs", "sgprs"),
    *("lds_bytes", "scratch_bytes", "occupancy_limit", "instructions", "matrix_kind", "threads"),
    *("dispatches", "workgroups", "pipeline", "tile", "reduction_tile"),
)
# Where none is named: the first of these that differs between the ends.
_TELLING = STATISTICS[:5]
# For these, None is a value and not a lack of one.
_MAY_BE_NONE = ("matrix_kind", "pipeline", "tile", "reduction_tile")


def require_statistic(name: str) -> None:
    if name not in STATISTICS:
        raise unknown("statistic", name, STATISTICS)


def value_of(step: BisectStep, statistic: str) -> Any:
    """None if the revision cannot tell."""
    entry = step.entry
    if statistic == "builds":
        # A compiler that ran out of time has given no verdict on the source.
        return entry.status == "built" if entry and entry.status != "timeout" else None
    if statistic == "code_hash":
        return step.code
    if entry is None or statistic not in (entry.codegen or {}):
        return None
    value = (entry.codegen or {})[statistic]
    return "none" if value is None and statistic in _MAY_BE_NONE else value


def bisect_statistic(session: Bisection, statistic: str | None) -> BisectResult:
    # A resumed step with such an occupancy is built again, so that all steps count LDS alike.
    for place, saved in list(session.steps.items()):
        if saved.entry and is_unrounded(saved.entry.codegen or {}):
            del session.steps[place]
    about_building = statistic in (None, "builds")
    session.require_ends(lambda step: step.entry if about_building else step.code)
    first, last = session.steps[0], session.steps[session.last]
    if statistic is None:
        statistic = next((name for name in _TELLING if _differs(first, last, name)), "code_hash")
        session.require_ends(lambda step: value_of(step, statistic) is not None)
        session.say(f"Bisecting on {statistic}; --codegen chooses another statistic.")
    old, new = value_of(first, statistic), value_of(last, statistic)
    if old is None or new is None:
        known = [name for name in STATISTICS if value_of(first, name) is not None]
        raise InputError(
            f"Code for {session.target} does not tell {statistic}. Choose from: {', '.join(known)}."
        )
    if old == new:
        alike = f"has {statistic} {value_text(old)}"
        if statistic == "builds":
            alike = "builds" if old else "fails to build"
        return session.not_reproduced(f"{alike} both")
    first.side, last.side = "old", "new"

    def side(place: int) -> Side:
        step = session.build(place)
        step.side = _nearer(value_of(step, statistic), old, new)
        return step.side

    step = narrow(range(session.last + 1), side)
    before, after = (value_of(session.steps[place], statistic) for place in step)
    what = f"{statistic} {value_text(before)} → {value_text(after)}"
    if (before, after) != (old, new):
        what += f" (over the whole range {value_text(old)} → {value_text(new)})"
    return session.blame(step, what, statistic=statistic)


def _differs(first: BisectStep, last: BisectStep, statistic: str) -> bool:
    old, new = value_of(first, statistic), value_of(last, statistic)
    return old is not None and new is not None and old != new


def _nearer(value: Any, old: Any, new: Any) -> Side:
    """A count that leaves or reaches zero is a change in kind, however small."""
    if value is None:
        return None
    if isinstance(old, str):
        return "old" if value == old else "new"
    if not (old and new):
        return "old" if bool(value) == bool(old) else "new"
    return "old" if abs(value - old) < abs(value - new) else "new"


def value_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


# Bisecting on time. Hashes come first, and a binary is timed in turns with both ends.


# A step with less than this share of the whole change is not its only cause.
_MOST = 0.8


class TimeBisection:
    def __init__(self, session: Bisection, timer: Interleaver, min_change: float) -> None:
        self._session, self._timer, self._min_change = session, timer, min_change
        self._steps, self._first, self._last = session.steps, 0, session.last
        # How the new end compares with the old: `slower`, `faster`, or None if one of them fails.
        self._direction: str | None = None

    def run(self, *, fewest_builds: bool = False) -> BisectResult:
        session = self._session
        session.require_ends(lambda step: step.code)
        overall, verdict = self._compare_ends()
        first, last = self._steps[self._first], self._steps[self._last]
        if "ok" not in (first.status, last.status):
            raise JobError(f"Neither end runs here. The older: {first.remark}")
        if verdict == "same":
            assert overall is not None
            return self._not_reproduced(overall)
        if verdict == "unclear":
            return self._unclear("the two ends", overall)
        first.side, last.side = "old", "new"
        self._direction = verdict if overall else None
        if first.code != last.code:
            step = self._search_by_code(fewest_builds)
            if finding := self._verified(step, overall):
                return finding
        session.say("The kernel's code does not explain it, so equal code is timed too.")
        step = self._search_every_step()
        if finding := self._verified(step, overall):
            return finding
        return self._unclear(" and ".join(map(session.label, step)) + ", where it led,", None)

    def _compare_ends(self) -> tuple[Ratio | None, str]:
        """`unsupported` says nothing of the kernel, so the search starts after such revisions."""
        session = self._session
        compared = self._compare(0, self._last)
        first, last = self._steps[0], self._steps[self._last]
        if last.status == "unsupported":
            raise JobError(f"{session.label(self._last)} cannot be timed: {last.remark}.")
        if first.status != "unsupported":
            return compared
        session.say(f"Skipping {session.label(0)}: {first.remark}.")
        _, self._first = narrow(range(self._last + 1), self._side_of_support)
        if self._first == self._last:
            raise JobError(
                f"No {session.line.noun} before {session.label(self._last)} can be timed: "
                f"{first.remark}. --codegen bisects on the code alone."
            )
        return self._compare(self._first, self._last)

    def _side_of_support(self, place: int) -> Side:
        step = self._session.build(place)
        if not step.code:
            return None
        if not step.status:
            self._note(place, *self._timer.time([self._session.binary(place)]))
        return "old" if step.status == "unsupported" else "new"

    def _search_by_code(self, fewest_builds: bool) -> tuple[int, int]:
        first, last = self._first, self._last
        if fewest_builds:
            return narrow(range(first, last + 1), self._side_of_code)
        changes = code_changes(first, last, lambda place: self._session.build(place).code)
        self._session.say(f"The code changes at {len(changes):,} of {last - first:,} steps.")
        low, high = narrow([first, *(after for _, after in changes)], self._side_of_code)
        # The code of `low` lasts until the next change.
        return next(before for before, after in changes if after > low), high

    def _search_every_step(self) -> tuple[int, int]:
        """Starting from the revisions that were really timed."""
        sides = {place: step.side for place, step in self._steps.items() if step.status}
        high = min(place for place, side in sides.items() if side == "new")
        low = max(place for place, side in sides.items() if side == "old" and place < high)
        return narrow(range(low, high + 1), self._side)

    def _side_of_code(self, place: int) -> Side:
        step = self._session.build(place)
        twins = (other for other in self._steps.values() if other.status and other.side)
        if twin := next((other for other in twins if other.code == step.code), None):
            return twin.side
        return self._side(place)

    def _side(self, place: int) -> Side:
        step = self._session.build(place)
        if step.code and not step.side:
            self._session.say(f"Timing {self._session.label(place)}.")
            step.side = self._place(place) if self._direction else self._place_by_status(place)
            self._session.save()
        return step.side

    def _place(self, place: int) -> Side:
        """Slow is above the geometric mean of the ends, as they measure in the same rounds."""

        def decided(timed: Sequence[Timed]) -> bool:
            ratio = ratio_of(*timed)
            return ratio is not None and not ratio.low <= 1 <= ratio.high

        binaries = [self._session.binary(one) for one in (place, self._first, self._last)]
        timed = self._timer.time(binaries, decided)
        if broken := next((end for end in timed[1:] if not end.ok), None):
            raise JobError(
                f"An end that ran before now fails: {broken.result.reason}. Check the card, and "
                "give the same command again to resume."
            )
        self._note(place, timed[0])
        if timed[0].result.status == "timeout":
            slow = True
        elif ratio := ratio_of(*timed):
            slow = ratio.value > 1
        else:
            return None
        return "new" if slow == (self._direction == "slower") else "old"

    def _place_by_status(self, place: int) -> Side:
        """One end fails, and the question is where that began or ended."""
        (timed,) = self._timer.time([self._session.binary(place)])
        self._note(place, timed)
        ends = self._steps[self._first], self._steps[self._last]
        return next((end.side for end in ends if end.status == timed.result.status), None)

    def _verified(self, step: tuple[int, int], overall: Ratio | None) -> BisectResult | None:
        """Nothing is blamed until the step itself shows the change."""
        if step == (self._first, self._last):
            ratio = overall
        else:
            ratio, verdict = self._compare(*step)
            if verdict not in (self._direction, "fails"):
                return None
        before, after = (self._steps[place] for place in step)
        if "unsupported" in (before.status, after.status):
            return None
        if ratio is None:
            # A crash tells nothing of a slowdown; a timeout does.
            if self._direction and "timeout" not in (before.status, after.status):
                return None
            what = f"{before.status} → {after.status} ({after.remark or before.remark})"
        else:
            times = " → ".join(format_time(one.time_us or 0) for one in (before, after))
            what = f"{format_ratio(ratio.value)}, {times}"
            if overall and log(ratio.value) / log(overall.value) < _MOST:
                what += f" (over the whole range {format_ratio(overall.value)})"
        if before.code == after.code:
            what += "; its code is the same, so look at the runtime"
        before.side, after.side = "old", "new"
        return self._session.blame(step, what, ratio=ratio.value if ratio else None)

    def _compare(self, low: int, high: int) -> tuple[Ratio | None, str]:
        """The verdict is `fails` if just one of the two runs."""
        session = self._session
        session.say(f"Timing {session.label(low)} in turns with {session.label(high)}.")
        old, new, ratio = self._timer.compare(
            session.binary(low), session.binary(high), self._min_change
        )
        self._note(low, old)
        self._note(high, new)
        session.save()
        if ratio is None:
            return None, "fails" if old.ok != new.ok else "unclear"
        return ratio, ratio.verdict(self._min_change)

    def _note(self, place: int, timed: Timed) -> None:
        step, result = self._steps[place], timed.result
        step.status, step.remark, step.time_us = result.status, result.reason, timed.time_us

    def _not_reproduced(self, ratio: Ratio) -> BisectResult:
        session = self._session
        ends = " and ".join(map(session.label, (self._first, self._last)))
        summary = (
            f"Does not reproduce: {session.kernel} measures the same with {ends}. No "
            f"{session.line.noun} is blamed."
        )
        return BisectResult("not_reproduced", summary, ratio=ratio.value)

    def _unclear(self, pair: str, ratio: Ratio | None) -> BisectResult:
        seen = f" (their ratio lies between {ratio.low:.3f} and {ratio.high:.3f})" if ratio else ""
        summary = (
            f"Unclear: {pair} do not differ beyond the noise{seen} on {self._session.kernel}. No "
            f"{self._session.line.noun} is blamed. Try again on a quiet machine."
        )
        return BisectResult("unclear", summary, ratio=ratio.value if ratio else None)
