"""Bisecting on time. Hashes come first, and a binary is timed in turns with both ends."""

from collections.abc import Sequence
from math import log

from kernwatch.collect.bisection.search import Side, code_changes, narrow
from kernwatch.collect.bisection.session import Finding, Session
from kernwatch.collect.interleave import Interleaver, Ratio, Timed, ratio_of
from kernwatch.errors import JobError
from kernwatch.model.units import format_ratio, format_time

# A step with less than this share of the whole change is not its only cause.
_MOST = 0.8


class TimeBisection:
    def __init__(self, session: Session, timer: Interleaver, min_change: float) -> None:
        self._session, self._timer, self._min_change = session, timer, min_change
        self._steps, self._first, self._last = session.steps, 0, session.last
        # How the new end compares with the old: `slower`, `faster`, or None if one of them fails.
        self._direction: str | None = None

    def run(self, *, fewest_builds: bool = False) -> Finding:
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

    def _verified(self, step: tuple[int, int], overall: Ratio | None) -> Finding | None:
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

    def _not_reproduced(self, ratio: Ratio) -> Finding:
        session = self._session
        ends = " and ".join(map(session.label, (self._first, self._last)))
        summary = (
            f"Does not reproduce: {session.kernel} measures the same with {ends}. No "
            f"{session.line.noun} is blamed."
        )
        return Finding("not_reproduced", summary, ratio=ratio.value)

    def _unclear(self, pair: str, ratio: Ratio | None) -> Finding:
        seen = f" (their ratio lies between {ratio.low:.3f} and {ratio.high:.3f})" if ratio else ""
        summary = (
            f"Unclear: {pair} do not differ beyond the noise{seen} on {self._session.kernel}. No "
            f"{self._session.line.noun} is blamed. Try again on a quiet machine."
        )
        return Finding("unclear", summary, ratio=ratio.value if ratio else None)
