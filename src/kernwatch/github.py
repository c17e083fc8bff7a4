"""The GitHub workflow run and the change under review that this process is part of."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernwatch import git, paths
from kernwatch.errors import InputError, KernwatchError
from kernwatch.model.run import MAIN_BRANCHES, parse_commit

_T = TypeVar("_T")
_QUEUE_BRANCH = re.compile(r"gh-readonly-queue/(?P<base>.+)/pr-(?P<number>\d+)\b")
_MAIN_NAMES = ("origin/HEAD", *(f"origin/{name}" for name in MAIN_BRANCHES), *MAIN_BRANCHES)


@dataclass(frozen=True)
class PullRequest:
    number: int
    # With its owner in front, where the bare name could be taken for a branch that we track.
    branch: str
    base_branch: str
    # The tip of the base branch when the event fired, which may be past the merge base.
    base_commit: str
    # In a merge queue, the commit is the pull request merged onto `base_commit`, which may itself
    # be an entry that is still waiting. `number` is 0 if the queue's branch does not name it.
    queued: bool = False


@dataclass(frozen=True)
class WorkflowEvent:
    name: str
    # A pull request's head, not the merge commit that GITHUB_SHA names.
    commit: str
    # Empty for a tag, unless GitHub says which branch it was pushed from.
    branch: str
    workspace: Path | None
    pull_request: PullRequest | None = None
    tag: str = ""


def current_event() -> WorkflowEvent | None:
    """None outside GitHub Actions."""
    name, path = os.environ.get("GITHUB_EVENT_NAME", ""), os.environ.get("GITHUB_EVENT_PATH")
    folder = os.environ.get("GITHUB_WORKSPACE")
    workspace = Path(folder) if folder else None
    ref = os.environ.get("GITHUB_REF_NAME") or os.environ.get("GITHUB_REF", "")
    branch, commit = ref.removeprefix("refs/heads/"), os.environ.get("GITHUB_SHA", "")
    is_tag = os.environ.get("GITHUB_REF", "").startswith("refs/tags/")
    is_tag |= os.environ.get("GITHUB_REF_TYPE") == "tag"
    tag = ref.removeprefix("refs/tags/") if is_tag else ""
    try:
        payload = json.loads(Path(path).read_bytes()) if path else {}
        if tag:
            branch = (payload.get("base_ref") or "").removeprefix("refs/heads/")
        if name.startswith("pull_request") or "pull_request" in payload:
            head, pull_request = _read_pull_request(payload)
            return WorkflowEvent(name, head, pull_request.branch, workspace, pull_request)
        # The queue's branches also start the workflows that run on every push.
        if name == "merge_group" or (name == "push" and _QUEUE_BRANCH.match(branch)):
            group = payload[name] if name == "merge_group" else {"head_sha": commit}
            entry = _read_queue_entry(group, branch)
            return WorkflowEvent(
                name, parse_commit(group["head_sha"]), entry.branch, workspace, entry
            )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot read the pull request from GITHUB_EVENT_PATH={path or ''} ({error!r}). In a "
            "container, mount that file; outside GitHub Actions, unset the GITHUB_ variables."
        ) from error
    return WorkflowEvent(name, commit, branch, workspace, tag=tag) if name and commit else None


def _read_queue_entry(group: Any, branch: str) -> PullRequest:
    branch = (group.get("head_ref") or branch).removeprefix("refs/heads/")
    named = _QUEUE_BRANCH.match(branch)
    return PullRequest(
        number=int(named["number"]) if named else 0,
        branch=branch or "merge-queue",
        base_branch=named["base"] if named else "",
        base_commit=parse_commit(group["base_sha"]) if "base_sha" in group else "",
        queued=True,
    )


def _read_pull_request(payload: Any) -> tuple[str, PullRequest]:
    fields = payload["pull_request"]
    head, base = fields["head"], fields.get("base") or {}
    number = int(fields.get("number") or payload["number"])
    branch = str(head.get("ref") or os.environ.get("GITHUB_HEAD_REF") or f"pr-{number}")
    base_branch = str(base.get("ref") or os.environ.get("GITHUB_BASE_REF") or "")
    source, target = ((side.get("repo") or {}).get("full_name") for side in (head, base))
    if (source and target and source != target) or branch in (*MAIN_BRANCHES, base_branch):
        branch = f"{str(source or f'pr-{number}').partition('/')[0]}:{branch}"
    base_commit = parse_commit(base["sha"]) if base.get("sha") else ""
    return parse_commit(head["sha"]), PullRequest(number, branch, base_branch, base_commit)


@dataclass(frozen=True)
class Proposal:
    """A change under review, such as a pull request. Each side is a name for git, or empty."""

    base: str
    head: str
    # Any other branch, such as a release's, is trusted but for what it commits.
    is_pull_request: bool = True

    def may_have_written(self, file: Path, *, named: bool) -> bool:
        """`file` is in the working directory, or else the user has `named` it."""
        folder = file.parent
        if (named or not self.is_pull_request) and not _ask(git.is_tracked, file):
            return False
        if _find(folder, self.head):
            return True
        # A shallow checkout may lack the head, and an unpacked archive has no commits at all.
        outside = os.environ.get("GITHUB_WORKSPACE") and not paths.in_workspace(file)
        return not outside and folder != paths.ROOT and file.is_relative_to(Path.cwd())

    def merge_base(self, folder: Path) -> str:
        """The base itself if the history is too shallow; empty if the checkout lacks that too."""
        base = _find(folder, self.base)
        return base and (_ask(git.merge_base, folder, base, self.head) or base)

    def read_before(self, file: Path) -> bytes | None:
        """None if the merge base has no such file, or cannot be read."""
        commit = self.merge_base(file.parent)
        return _ask(git.file_at, file, commit) if commit else None


def of_workflow() -> Proposal | None:
    try:
        event = current_event()
    except InputError:  # Commands that need the event say what is wrong with it.
        return Proposal("", "")
    if not (event and (pull := event.pull_request)):
        return None
    return Proposal(pull.base_commit or f"origin/{pull.base_branch}", event.commit)


def of_checkout(file: Path, base: str, head: str) -> Proposal | None:
    """By git alone: the checked-out branch, if it may have changed `file`.

    `base` and `head` are the sides as the user gave them; a pull request needs neither.
    """
    folder = file.parent
    if not _ask(git.is_tracked, file):
        return None
    under_test = not head or is_checked_out(folder, head)
    for name in (*[base] * under_test, *_MAIN_NAMES):
        if fork := (proposal := Proposal(name, "HEAD")).merge_base(folder):
            return proposal if _ask(git.changed_since, file, fork) else None
    return Proposal("", "HEAD") if under_test else None


def is_checked_out(folder: Path, name: str) -> bool:
    return bool(commit := _find(folder, name)) and commit == _find(folder, "HEAD")


def _ask(question: Callable[..., _T], *arguments: object) -> _T | None:
    """None where there is no git or no checkout."""
    try:
        return question(*arguments)
    except KernwatchError:
        return None


def _find(folder: Path, name: str) -> str:
    return name and (_ask(git.find_commit, folder, name) or "")
