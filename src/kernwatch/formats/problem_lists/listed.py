"""What every reader of a list of problems returns."""

from dataclasses import dataclass
from typing import NamedTuple

from kernwatch.ops import Problem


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
