"""What GitHub Actions says of the workflow run that this process is part of."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernwatch.errors import InputError
from kernwatch.model.run import MAIN_BRANCHES, parse_commit

_QUEUE_BRANCH = re.compile(r"gh-readonly-queue/(?P<base>.+)/pr-(?P<number>\d+)\b")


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
class Event:
    name: str
    # A pull request's head, not the merge commit that GITHUB_SHA names.
    commit: str
    branch: str
    workspace: Path | None
    pull_request: PullRequest | None = None


def current_event() -> Event | None:
    """None outside GitHub Actions."""
    name, path = os.environ.get("GITHUB_EVENT_NAME", ""), os.environ.get("GITHUB_EVENT_PATH")
    folder = os.environ.get("GITHUB_WORKSPACE")
    workspace = Path(folder) if folder else None
    ref = os.environ.get("GITHUB_REF_NAME") or os.environ.get("GITHUB_REF", "")
    branch, commit = ref.removeprefix("refs/heads/"), os.environ.get("GITHUB_SHA", "")
    try:
        payload = json.loads(Path(path).read_bytes()) if path else {}
        if name.startswith("pull_request") or "pull_request" in payload:
            head, pull_request = _read_pull_request(payload)
            return Event(name, head, pull_request.branch, workspace, pull_request)
        # The queue's branches also start the workflows that run on every push.
        if name == "merge_group" or (name == "push" and _QUEUE_BRANCH.match(branch)):
            group = payload[name] if name == "merge_group" else {"head_sha": commit}
            entry = _read_queue_entry(group, branch)
            return Event(name, parse_commit(group["head_sha"]), entry.branch, workspace, entry)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"Cannot read the pull request from GITHUB_EVENT_PATH={path or ''} ({error!r}). In a "
            "container, mount that file; outside GitHub Actions, unset the GITHUB_ variables."
        ) from error
    return Event(name, commit, branch, workspace) if name and commit else None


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
