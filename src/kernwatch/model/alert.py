"""Alerts and their triage."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kernwatch.model.commit import Commit
from kernwatch.model.metric import TIME
from kernwatch.model.workload import WorkloadChange

KINDS = ("failure", "regression", "codegen", "machine", "stale", "improvement")
# The values of `shown_kind`, in the order in which alerts are listed.
SHOWN_KINDS = (KINDS[0], "broken_build", *KINDS[1:])
TRIAGE_STATES = ("open", "acknowledged", "accepted", "false_alarm", "fixed")
STATES = (*TRIAGE_STATES, "recovered")
ACTIVE_STATES = ("open", "acknowledged")
DISMISSED_STATES = ("accepted", "false_alarm")
CAUSES = ("code", "machine", "noise", "unknown")
# In the order in which rows are listed. `worse` is of code that was only built.
VERDICTS = ("broken", "worse", "slower", "faster", "fixed", "unclear", "removed", "added", "same")


def shown_kind(alert: "Alert") -> str:
    """Where kernels are only built, every alert is of the kind `codegen`, a failure too."""
    return "broken_build" if (alert.kind, alert.verdict) == ("codegen", "broken") else alert.kind


@dataclass(frozen=True, kw_only=True)
class Alert:
    """The changes that share a commit range and a cause."""

    id: str = ""
    kind: str = ""
    # That of its kernels: `slower`, `faster`, `broken`, `removed` or `worse`.
    verdict: str = ""
    # Of another metric than the time, `slower` means worse and `faster` better.
    metric: str = TIME.name
    state: str = "open"
    confirmed: bool = False
    cause: str = "unknown"
    title: str = ""
    # Sentences: what was seen, and what points to the cause.
    evidence: list[str] = field(default_factory=list)
    # What changed in the code, where that is the cause and its statistics show it.
    explanation: str | None = None
    # Why it is open in spite of a decision. It is among `evidence` too.
    remark: str = ""

    project: str = ""
    branch: str = ""
    device: str = ""
    # The last commit and run before the change, and the first after it; `date` is that run's.
    base_commit: str = ""
    commit: str = ""
    base_run: str = ""
    run: str = ""
    date: str = ""
    # The parts of the fingerprint that differ between the two, such as "triton 3.5 → 3.6".
    changed: list[str] = field(default_factory=list)
    # False where something else explains it: then do not show the commit range as the culprit.
    blames_commits: bool = False
    # What that would be, were the code shown to be the cause.
    code_blames_commits: bool = False
    # Small changes that added up over the range, and no one step.
    drift: bool = False

    # The median over the kernels, and the sum of head time less base time.
    ratio: float | None = None
    time_lost_us: float = 0.0
    kernel_count: int = 0
    recovered_count: int = 0
    # The commit at which its kernels were back.
    recovered_at: str | None = None

    # What it costs each workload, the most first. Worked out when it is shown.
    workloads: list[WorkloadChange] = field(default_factory=list)
    # The workload in whose sum it was found, if no one kernel shows it.
    found_in: str = ""

    # The history that it was found in: see `history.branches.Line`.
    line: str = ""
    # Those of the newest decision about it.
    note: str = ""
    link: str = ""

    # The rest is worked out when it is shown. The owner of most of its kernels, and all of them.
    owner: str = ""
    owners: list[str] = field(default_factory=list)
    has_unowned_kernels: bool = False
    # Not among `owners`: those whose kernels are all back while others' are not, with the commit.
    recovered_owners: dict[str, str] = field(default_factory=dict)
    assignee: str = ""
    # The newest commits of its range, and how many that has. None if git did not show its start.
    suspects: list[Commit] = field(default_factory=list)
    suspect_count: int | None = None
    # In place of `base_commit` and `commit`, those that a bisection has narrowed it to.
    bisected: tuple[str, ...] = ()
    repository: str = ""


class AnchorKernel(NamedTuple):
    problem: str
    backend: str
    variant: str
    clock: str
    base_us: float | None
    head_us: float | None
    noise: float | None
    threshold: float | None
    reason: str | None
    worse_code: str | None


@dataclass(frozen=True)
class Anchor:
    """What the id `alert` stood for at `time`."""

    alert: str
    time: str
    shown: Alert
    # The newest run of its history then.
    last_run: str
    # Its `AnchorKernel`s, as `store.anchors` packs them.
    kernels: str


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
    by: str = ""


@dataclass(frozen=True)
class Assignment:
    """The newest counts. It leaves the alert's state as it is."""

    alert: str
    time: str
    # Empty for nobody.
    assignee: str
    note: str = ""
    by: str = ""


@dataclass(frozen=True)
class Bisected:
    """The range that a bisection left. The newest counts."""

    alert: str
    time: str
    base_commit: str
    commit: str
    # Its newest commits, and how many it has, where a checkout was at hand.
    log: list[Commit]
    count: int
