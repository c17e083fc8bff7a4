"""What counts as a change, and for which kernels."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase


def matches(pattern: str, problem: str, backend: str) -> bool:
    """`pattern` is a shell pattern for a problem id, or for BACKEND:PROBLEM."""
    return fnmatchcase(problem, pattern) or fnmatchcase(f"{backend}:{problem}", pattern)


@dataclass(frozen=True)
class Mute:
    kernels: tuple[str, ...]
    reason: str = ""
    # Its last day, in UTC.
    until: date | None = None

    @property
    def has_ended(self) -> bool:
        return self.until is not None and self.until < datetime.now(UTC).date()

    def covers(self, problem: str, backend: str) -> bool:
        return any(matches(pattern, problem, backend) for pattern in self.kernels)


@dataclass(frozen=True)
class AlertSettings:
    """The `[alerts]` table of kernwatch.toml."""

    # The smallest change to report: 0.015 is 1.5%.
    min_change: float = 0.015
    mute: tuple[Mute, ...] = ()
    # After how long a run is overdue. Zero learns it from the runs so far.
    overdue_hours: float = 0
    # Shell patterns for tools whose versions the project's commits set, where no run shows that.
    own_tools: tuple[str, ...] = ()
    # The metrics that fail the gate, besides the time and the idle time.
    gate_metrics: tuple[str, ...] = ()
    # The patterns that have a `min_change` of their own. The last match wins.
    min_changes: tuple[tuple[str, float], ...] = ()

    @property
    def muted_patterns(self) -> list[str]:
        """Today's. Whatever is cached must go by these, since a mute ends by itself."""
        return [pattern for mute in self.mute if not mute.has_ended for pattern in mute.kernels]

    def mutes(self, problem: str, backend: str) -> bool:
        return any(mute.covers(problem, backend) and not mute.has_ended for mute in self.mute)

    def min_change_of(self, problem: str, backend: str) -> float:
        own = (share for name, share in self.min_changes[::-1] if matches(name, problem, backend))
        return next(own, self.min_change)
