"""What counts as a change, and for which kernels."""

from dataclasses import dataclass
from fnmatch import fnmatchcase


def matches(pattern: str, problem: str, backend: str) -> bool:
    """`pattern` is a shell pattern for a problem id, or for BACKEND:PROBLEM."""
    return fnmatchcase(problem, pattern) or fnmatchcase(f"{backend}:{problem}", pattern)


@dataclass(frozen=True)
class AlertSettings:
    """The `[alerts]` table of kernwatch.toml."""

    # The smallest change to report: 0.015 is 1.5%.
    min_change: float = 0.015
    # Shell patterns for a problem id, or for BACKEND:PROBLEM.
    mute: tuple[str, ...] = ()
    # After how long a run is overdue. Zero learns it from the runs so far.
    overdue_hours: float = 0
    # Shell patterns for tools whose versions the project's commits set, where no run shows that.
    own_tools: tuple[str, ...] = ()
    # The metrics that fail the gate, besides the time and the idle time.
    gate_metrics: tuple[str, ...] = ()

    def mutes(self, problem: str, backend: str) -> bool:
        return any(matches(pattern, problem, backend) for pattern in self.mute)
