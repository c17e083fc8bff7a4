"""Alerts, their triage, and the settings that control them."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

# In the order in which alerts are listed.
KINDS = ("failure", "regression", "codegen", "machine", "stale", "improvement")
TRIAGE_STATES = ("open", "acknowledged", "accepted", "false_alarm", "fixed")
STATES = (*TRIAGE_STATES, "recovered")
ACTIVE_STATES = ("open", "acknowledged")
CAUSES = ("code", "machine", "noise", "unknown")
# In the order in which rows are listed. `worse` is of code that was only built.
VERDICTS = ("broken", "worse", "slower", "faster", "fixed", "unclear", "removed", "added", "same")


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

    def mutes(self, problem: str, backend: str) -> bool:
        names = problem, f"{backend}:{problem}"
        return any(fnmatchcase(name, pattern) for pattern in self.mute for name in names)


@dataclass(frozen=True, kw_only=True)
class Alert:
    """The changes that share a commit range and a cause."""

    id: str = ""
    kind: str
    state: str = "open"
    confirmed: bool
    cause: str
    title: str
    # Sentences: what was seen, and what points to the cause.
    evidence: list[str] = field(default_factory=list)
    # What changed in the code, where that is the cause and its statistics show it.
    explanation: str | None = None

    project: str
    branch: str
    device: str
    # The last commit and run before the change, and the first after it; `date` is that run's.
    base_commit: str
    commit: str
    base_run: str
    run: str
    date: str
    # The parts of the fingerprint that differ between the two, such as "triton 3.5 → 3.6".
    changed: list[str] = field(default_factory=list)
    # False where something else explains it: then do not show the commit range as the culprit.
    blames_commits: bool = False
    # Small changes that added up over the range, and no one step.
    drift: bool = False

    # The median over the kernels, and the sum of head time less base time.
    ratio: float | None = None
    time_lost_us: float = 0.0
    kernel_count: int = 0
    recovered_count: int = 0
    # The commit at which its kernels were back.
    recovered_at: str | None = None

    # The history that it was found in: see `history.runs.Line`.
    line: str = ""
    # The alert whose kernels only came back here. This one is listed if that one was accepted.
    undoes: str | None = None
    # Where more data regrouped the kernels: the alert that took these over, or gave them up.
    merged_into: str | None = None
    split_from: str | None = None


@dataclass(frozen=True)
class Confirmation:
    """What running an alert's binaries again showed."""

    alert: str
    # The alert's `run` at the time.
    run: str
    time: str
    cause: str
    evidence: list[str]
    # The newest run in the store at the time: those after it may overrule `noise`.
    last_run_key: int


@dataclass(frozen=True)
class Triage:
    """One decision about an alert. The newest counts, and all are kept."""

    alert: str
    time: str
    state: str
    note: str = ""
    link: str = ""
