"""What every reader of a list of problems returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kernwatch.errors import InputError
from kernwatch.ops import Problem

MAX_PROBLEMS = 100_000
_MOST_REASONS = 20


class Listed(NamedTuple):
    problem: Problem
    suite: str = ""
    tags: tuple[str, ...] = ()
    calls: int = 1
    # The source does not say which fp8 family it means, so the device decides.
    any_fp8: bool = False


@dataclass(frozen=True)
class ProblemList:
    """A problem may have several rows, whose calls add up."""

    rows: list[Listed]
    # What kind of file it is, as it reads after "a": "torch.profiler trace".
    source: str
    # False if the source lists shapes, and not how often each ran.
    counted: bool
    # How many steps of the model the calls cover, where the source says so.
    steps: int = 1
    # Of a trace's device time, the share that the problems took.
    device_share: float | None = None
    # Sentences that say what was not read and why, and what was assumed.
    notes: tuple[str, ...] = ()
    # The device time that a trace spent in all calls of each problem.
    device_us: dict[Problem, float] = field(default_factory=dict)


class Unstated(InputError):
    """A well-formed call that no problem states. The message is a clause that says why."""


class Assuming(Protocol):
    """Whatever collects a parser's assumptions: a `CallTally`, or an import's `Sheet`."""

    def assume(self, sentence: str) -> None: ...


@dataclass
class CallTally:
    """The calls of a file so far, with what was skipped and what was assumed."""

    # What the file counts, in the singular.
    unit: str = "call"
    calls: Counter[Listed] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    assumed: dict[str, None] = field(default_factory=dict)

    def add(self, row: Listed, calls: int = 1) -> None:
        self.calls[row] += calls
        if len(self.calls) > MAX_PROBLEMS:
            raise InputError(f"It is over the limit of {MAX_PROBLEMS:,} problems; split it.")

    def skip(self, why: str, calls: int = 1) -> None:
        is_named = why in self.skipped or len(self.skipped) < _MOST_REASONS
        self.skipped[why if is_named else "no problem states them, for other reasons"] += calls

    def assume(self, sentence: str) -> None:
        self.assumed[sentence] = None

    @property
    def rows(self) -> list[Listed]:
        return [row._replace(calls=calls) for row, calls in self.calls.items() if calls]

    @property
    def notes(self) -> tuple[str, ...]:
        skips = (
            f"Skipped {count:,} {self.unit}{'s' * (count != 1)}: {why.rstrip('.')}."
            for why, count in self.skipped.most_common()
        )
        return *skips, *self.assumed, *self._not_run()

    def _not_run(self) -> list[str]:
        reasons = [why for row in self.calls if (why := row.problem.why_undefined())]
        examples = "; ".join(list(dict.fromkeys(reasons))[:3])
        note = (
            f"Every backend answers unsupported for {len(reasons):,} of the problems: {examples}."
        )
        return [note] if reasons else []
