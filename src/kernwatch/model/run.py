"""Runs and what they record. These fields are the run file's keys: add to them, never rename."""

import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any

from kernwatch.errors import InputError
from kernwatch.model.commit import Commit
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel, KernelKey
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord

# Raise this when a change to the measuring method moves times: it starts new series.
METHOD = 1

DEFAULT_PROJECT = "iree"
DEFAULT_BRANCH = "main"
MAIN_BRANCHES = (DEFAULT_BRANCH, "master")
# The `--date` of a commit that is the newest.
NOW = "now"
# Ends the branch of a run whose code is not its commit's, as with uncommitted changes.
DIRTY = "+dirty"
# Of a commit that is being stored. Reading takes fewer, and an older store may hold fewer.
COMMIT_DIGITS = 7

FAILURES = ("build_failed", "run_failed", "timeout", "wrong")
STATUSES = ("ok", "built", "unsupported", *FAILURES, "invalid")
RUN_KINDS = ("measured", "built", "imported")
# How a commit found its place in history, the most trusted first.
ORDER_SOURCES = ("git", "date", "wheel", "measured")
# What a code hash is of: the binary that ran, or the version of a library that declares it enough.
CODE_HASH_KINDS = ("binary", "library")


@dataclass(frozen=True, kw_only=True)
class Revision:
    """A commit of the project under test."""

    project: str
    branch: str
    commit: str
    commit_date: str
    order_source: str
    # First-parent ancestors, nearest first, where a checkout was given.
    ancestors: list[str] = field(default_factory=list)
    # A pull request's runs are in no branch's history.
    pull_request: int | None = None
    # Its merge base, followed by that commit's first-parent ancestors.
    base_line: list[str] = field(default_factory=list)
    # The git tags of the commit and its ancestors, each with its SHA.
    git_tags: dict[str, str] = field(default_factory=dict)
    # The commit and its ancestors: the nearest, and any others that the store lacked.
    log: list[Commit] = field(default_factory=list)
    # The web address of the checkout's remote.
    repository: str | None = None

    @property
    def is_dirty(self) -> bool:
        """Its SHA is then made up, and the commit that was checked out is its merge base."""
        return self.pull_request == 0 and self.branch.endswith(DIRTY)


@dataclass(frozen=True, kw_only=True)
class Run:
    """One collection on one device, or one part of it: parts with the same `group` join."""

    id: str
    kind: str
    revision: Revision
    device: str
    # The user's `--date`, else the start.
    date: str
    started: str
    target: str | None = None
    host: str | None = None
    method: int = METHOD
    planned: int = 0
    group: str | None = None
    shard: int = 1
    shards: int = 1
    cards: list[Card] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    # Identifies the list of kernels, so that `--resume` finishes the same job.
    plan_hash: str | None = None
    # The command line, or the imported file's name.
    origin: str | None = None
    # The definition of each name in its results' `metrics`.
    metrics: list[Metric] = field(default_factory=list)
    # The options that chose its kernels, as JSON values; None where they are not known.
    selection: dict[str, Any] | None = None
    # Whatever else describes it, as JSON values.
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What became of one kernel in one run."""

    problem: str
    backend: str
    variant: str = DEFAULT_VARIANT
    tags: list[str] = field(default_factory=list)
    status: str
    reason: str | None = None
    # What a reader should know of a valid time, such as a conversion that it includes.
    note: str | None = None
    log: str | None = None

    clock: str | None = None
    time_us: float | None = None
    samples_us: list[float] = field(default_factory=list)
    # Half the width of the median's 95% interval, as a share of the median.
    noise: float | None = None
    settled: bool | None = None
    suspect: str | None = None
    # The largest error in the checked output, as a share of what is allowed.
    check_error: float | None = None
    # False if it ran with no reference. None if it did not run, or its file does not say.
    checked: bool | None = None
    events: int | None = None
    span_us: float | None = None
    device_kernels: list[str] = field(default_factory=list)
    card: str | None = None
    # Numbers besides the time, by the names in `Run.metrics`.
    metrics: dict[str, float] = field(default_factory=dict)

    toolchain: dict[str, str] = field(default_factory=dict)
    driver: str | None = None
    source_hash: str | None = None
    flags_hash: str | None = None
    code_hash: str | None = None
    # One of `CODE_HASH_KINDS`. With None, an equal hash proves nothing of the code.
    code_hash_kind: str | None = None
    codegen: dict[str, Any] | None = None
    # The name of the built kernel's folder, in the build cache and in a built folder.
    artifact: str | None = None
    # True if an earlier job built it, so that its compile time is that build's.
    cached: bool | None = None

    @property
    def key(self) -> KernelKey:
        return KernelKey(self.problem, self.backend, self.variant)

    @classmethod
    def of(cls, kernel: Kernel, status: str, **values: Any) -> "Measurement":
        return cls(
            problem=kernel.problem.id,
            backend=kernel.backend,
            variant=kernel.variant,
            tags=list(kernel.tags),
            status=status,
            **values,
        )


# As `Measurement.key`, but fast enough for every row of an import.
key_of = attrgetter("problem", "backend", "variant")


@dataclass(frozen=True)
class StoredResult:
    """A result with what its run says of it."""

    result: Measurement
    commit: str
    run: str
    target: str | None


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state of one card at the start, middle or end of a run."""

    card: str
    phase: str
    time: str
    canaries_us: dict[str, float] = field(default_factory=dict)
    telemetry: dict[str, Any] = field(default_factory=dict)


@dataclass
class RunData:
    """A run with everything recorded for it so far."""

    run: Run
    measurements: list[Measurement] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    finished: str | None = None
    complete: bool = False
    # By id. A result's problem that is not here is described by its op's code.
    problems: dict[str, ProblemRecord] = field(default_factory=dict)
    # Whether its file's checksums prove it unchanged, or changed. None where they prove neither.
    verified: bool | None = field(default=None, compare=False)


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"


def iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def now() -> str:
    return iso(datetime.now(UTC))


def parse_date(text: str) -> str:
    """An ISO 8601 date or time, in UTC. One that names no zone is taken as UTC."""
    try:
        moment = datetime.fromisoformat(text.strip())
        return iso(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        raise InputError(
            f"{text!r} is not a date. Write it like 2025-03-14 or 2025-03-14T02:00:00Z."
        ) from None


def parse_commit(text: str) -> str:
    commit = text.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{4,64}", commit):
        raise InputError(
            f"{text!r} is not a commit SHA. Give its hex digits, or add --repo DIR "
            "to use a branch or tag name."
        )
    if not commit.strip("0"):
        raise InputError("The all-zero SHA names no commit. Give the SHA that was really built.")
    return commit


def same_commit(one: str, other: str) -> bool:
    """Either may be short."""
    return one.startswith(other) or other.startswith(one)


def is_now(date: str | None) -> bool:
    return (date or "").strip().lower() == NOW


def is_future(date: str) -> bool:
    """Over a day ahead, which no time zone explains."""
    return datetime.fromisoformat(parse_date(date)) > datetime.now(UTC) + timedelta(days=1)


def parse_new_date(text: str, source: str = "--date") -> str:
    """A date that is about to be stored, or `now`. `source` says where it is from."""
    if is_now(text):
        return now()
    if is_future(date := parse_date(text)):
        raise InputError(
            f"{source} is {date}, which is over a day ahead: it is {now()[:10]} now. Correct the "
            "date, or the clock that is wrong."
        )
    if date < "1970":
        raise InputError(f"{source} is {date}, which is before 1970. Correct the year.")
    return date


def parse_new_commit(text: str, source: str = "--commit") -> str:
    """A commit that is about to be stored. `source` says where it is from."""
    if re.fullmatch(rf"[0-9a-f]{{1,{COMMIT_DIGITS - 1}}}", commit := text.strip().lower()):
        raise InputError(
            f"{source} is {commit}, which is too short to tell commits apart. Give at least "
            f"{COMMIT_DIGITS} digits of the SHA."
        )
    return parse_commit(text)
