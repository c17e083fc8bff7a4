"""The labels that put a run in a history, and corrections to them."""

from dataclasses import dataclass, field
from typing import Any

from kernwatch.errors import InputError
from kernwatch.model.commit import Commit
from kernwatch.model.run import ORDER_SOURCES, Run, parse_commit, parse_date

# What `amend` takes a flag for.
LABELS = ("project", "branch", "commit", "date", "device")


@dataclass(frozen=True, kw_only=True)
class Labels:
    """What a run says of itself and of its commit. In a correction, None is no change."""

    project: str | None = None
    branch: str | None = None
    commit: str | None = None
    date: str | None = None
    device: str | None = None
    # Only for a start that was as wrong as the date.
    started: str | None = None
    commit_date: str | None = None
    order_source: str | None = None
    ancestors: list[str] | None = None
    git_tags: dict[str, str] | None = None
    log: list[Commit] | None = None
    repository: str | None = None

    def __post_init__(self) -> None:
        """A correction may come from another store."""
        if "" in (self.project, self.branch, self.device):
            raise InputError("A project, branch or device needs a name.")
        if self.order_source not in (None, *ORDER_SOURCES):
            raise InputError(f"{self.order_source!r} is no source of a commit's date.")
        for date in (self.date, self.started, self.commit_date):
            if date is not None and parse_date(date) != date:
                raise InputError(f"{date!r} is not in UTC.")
        if self.commit is not None and parse_commit(self.commit) != self.commit:
            raise InputError(f"{self.commit!r} is not a commit SHA.")


def labels_of(run: Run) -> dict[str, Any]:
    """With every field of `Labels`."""
    own = vars(run) | vars(run.revision)
    return {name: own[name] for name in Labels.__annotations__}


@dataclass(frozen=True)
class Amendment:
    """Each dictionary has some fields of `Labels`. For each field, a run's newest applies."""

    run: str
    time: str
    labels: dict[str, Any]
    was: dict[str, Any] = field(default_factory=dict)


def format_labels(labels: dict[str, str] | None) -> str:
    pairs = (labels or {}).items()
    return ", ".join(f"{name} {text[:12] if name == 'commit' else text}" for name, text in pairs)
