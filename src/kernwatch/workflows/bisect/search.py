"""Searching for the revision that changed a statistic of the compiled code, or its time.

A place is a position in the line of revisions, the oldest first.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from kernwatch.errors import InputError, JobError
from kernwatch.model.metric import BINARY_SIZE
from kernwatch.model.occupancy import is_unrounded
from kernwatch.runner.measure.interleave import Interleaver, Ratio, Timed, ratio_of
from kernwatch.workflows.bisect.state import Bisection, BisectResult, BisectStep, Outcome, Side

STATISTICS = (
    *("builds", "matrix_instructions", "spills", "occupancy", "code_hash", "vgprs", "sgprs"),
    *("lds_bytes", "scratch_bytes", "occupancy_limit", "instructions", "matrix_kind", "threads"),
    *("dispatches", "workgroups", "pipeline", "tile", "reduction_tile"),
)
BISECTABLE = (*STATISTICS, BINARY_SIZE.name)
# Where none is named: the first of these that differs between the ends.
_DEFAULT_STATISTICS = STATISTICS[:5]


def narrow(places: Sequence[int], side: Callable[[int], Side]) -> tuple[int, int]:
    """The last old and the first new place, given that the first is old and the last new.

    Any places between the two were skipped.
    """
    low, high = 0, len(places) - 1
    skipped: set[int] = set()
    while (middle := _untried(low, high, skipped)) is not None:
        found = side(places[middle])
        if found is None:
            skipped.add(middle)
        elif found == "old":
            low = middle
        else:
            high = middle
    return places[low], places[high]


def code_changes(low: int, high: int, code: Callable[[int], str | None]) -> list[tuple[int, int]]:
    """Each pair of neighbours whose code differs, skipping places that have no code.

    A stretch with the same code at both ends is not searched: any change in it was undone.
    """
    if code(low) == code(high):
        return []
    skipped: set[int] = set()
    while (middle := _untried(low, high, skipped)) is not None:
        if code(middle) is not None:
            return code_changes(low, middle, code) + code_changes(middle, high, code)
        skipped.add(middle)
    return [(low, high)]


def _untried(low: int, high: int, skipped: set[int]) -> int | None:
    """The middle of the widest untried gap: commits that do not build come in stretches."""
    tried = sorted({low, high, *(place for place in skipped if low < place < high)})
    start, end = max(pairwise(tried), key=lambda gap: gap[1] - gap[0])
    return (start + end) // 2 if end - start > 1 else None


def bisect_statistic(session: Bisection, statistic: str | None) -> BisectResult:
    """Nothing is run."""
    # A resumed step with such an occupancy is built again, so that all steps count LDS alike.
    for place, saved in list(session.steps.items()):
        if saved.entry and is_unrounded(saved.entry.codegen or {}):
            del session.steps[place]
    about_building = statistic in (None, "builds")
    session.require_ends(lambda step: step.entry if about_building else step.code_hash)
    first, last = session.steps[0], session.steps[session.last]
    if statistic is None:
        statistic = next(
            (name for name in _DEFAULT_STATISTICS if _differs(first, last, name)), "code_hash"
        )
        session.require_ends(lambda step: step.value(statistic) is not None)
        session.say(f"Bisecting on {statistic}; --codegen chooses another statistic.")
    old, new = first.value(statistic), last.value(statistic)
    if old is None or new is None:
        known = [name for name in BISECTABLE if first.value(name) is not None]
        raise InputError(
            f"Code for {session.target} has no statistic {statistic}. "
            f"Choose from: {', '.join(known)}."
        )
    if old == new:
        return BisectResult(session, "not_reproduced", (0, session.last), statistic=statistic)
    first.side, last.side = "old", "new"

    def side(place: int) -> Side:
        step = session.build(place)
        step.side = _nearer(step.value(statistic), old, new)
        return step.side

    step = narrow(range(session.last + 1), side)
    return BisectResult(session, _blame(step), step, statistic=statistic)


def _blame(step: tuple[int, int]) -> Outcome:
    return "found" if step[1] - step[0] == 1 else "range"


def _differs(first: BisectStep, last: BisectStep, statistic: str) -> bool:
    old, new = first.value(statistic), last.value(statistic)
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


class TimeBisection:
    """Hashes are compared first, and a binary is timed interleaved with both ends."""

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
        if verdict in ("same", "unclear"):
            outcome: Outcome = "not_reproduced" if verdict == "same" else "unclear"
            return BisectResult(session, outcome, (self._first, self._last), ratio=overall)
        first.side, last.side = "old", "new"
        self._direction = verdict if overall else None
        if first.code != last.code:
            step = self._search_by_code(fewest_builds)
            if result := self._verified(step, overall):
                return result
        session.say("The kernel's code does not explain it, so equal code is timed too.")
        step = self._search_every_step()
        return self._verified(step, overall) or BisectResult(
            session, "unclear", step, overall=overall
        )

    def _compare_ends(self) -> tuple[Ratio | None, str]:
        """An `unsupported` revision has no time, so the search starts after such revisions."""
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
            self._record(place, *self._timer.time([self._session.binary(place)]))
        return "old" if step.status == "unsupported" else "new"

    def _search_by_code(self, fewest_builds: bool) -> tuple[int, int]:
        first, last = self._first, self._last
        # With no hash, every toolchain counts as other code, so making them all would show nothing.
        if fewest_builds or (self._steps[first].stand_in and self._session.line.installs):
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
        placed = (other for other in self._steps.values() if other.status and other.side)
        if equal := next((other for other in placed if other.code == step.code), None):
            return equal.side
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
        self._record(place, timed[0])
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
        self._record(place, timed)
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
        # A timeout is evidence of a slowdown, and a crash is not.
        if ratio is None and self._direction and "timeout" not in (before.status, after.status):
            return None
        before.side, after.side = "old", "new"
        return BisectResult(self._session, _blame(step), step, ratio=ratio, overall=overall)

    def _compare(self, low: int, high: int) -> tuple[Ratio | None, str]:
        """The verdict is `fails` if just one of the two runs."""
        session = self._session
        session.say(f"Timing {session.label(low)} and {session.label(high)}, interleaved.")
        old, new, ratio = self._timer.compare(
            session.binary(low), session.binary(high), self._min_change
        )
        self._record(low, old)
        self._record(high, new)
        session.save()
        if ratio is None:
            return None, "fails" if old.ok != new.ok else "unclear"
        return ratio, ratio.verdict(self._min_change)

    def _record(self, place: int, timed: Timed) -> None:
        step, result = self._steps[place], timed.result
        step.status, step.remark, step.time_us = result.status, result.reason, timed.time_us
