"""Whose commit a run belongs to, and its place in history."""

import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kernwatch import git
from kernwatch.errors import InputError
from kernwatch.github import PullRequest, WorkflowEvent, current_event
from kernwatch.model.run import (
    DEFAULT_BRANCH,
    DEFAULT_PROJECT,
    MAIN_BRANCHES,
    Revision,
    now,
    parse_commit,
    parse_date,
)


@dataclass(frozen=True)
class RevisionFlags:
    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    repo: Path | None = None


def resolve_revision(
    flags: RevisionFlags, iree_versions: Callable[[], dict[str, str]]
) -> tuple[Revision, str]:
    """The revision, and where its commit came from, in words."""
    event = current_event()
    if event and event.pull_request:
        return _of_pull_request(flags, event, event.pull_request)
    is_iree = (flags.project or DEFAULT_PROJECT).lower() == DEFAULT_PROJECT
    if flags.commit or flags.repo:
        revision = _named(flags)
        source = "from --commit" if flags.commit else f"the HEAD of {flags.repo}"
    elif event and (event.name == "push" or not is_iree):
        # A schedule only happens to start on a commit, perhaps of another project than IREE.
        repo = checkout_with(event.commit, None, event)
        revision = _named(replace(flags, commit=event.commit, repo=repo))
        source = "from GitHub Actions"
    elif is_iree:
        return _of_wheel(flags, iree_versions())
    else:
        raise InputError(
            f"Which commit of {flags.project} is this? Give --commit SHA or --repo DIR."
        )
    if event and event.branch and event.commit.startswith(revision.commit):
        revision = replace(revision, branch=_branch(flags, event.branch))
    return revision, source


def checkout_with(commit: str, repo: Path | None, event: WorkflowEvent | None) -> Path | None:
    """`repo`, or else the workflow's own checkout, if it has the commit."""
    workspace = event.workspace if event and shutil.which("git") else None
    # A job need not check anything out.
    folders = (repo, workspace if workspace and (workspace / ".git").exists() else None)
    return next((f for f in folders if f and git.find_commit(f, commit)), None)


def _branch(flags: RevisionFlags, of_event: str) -> str:
    """A runner's settings may name main for its nights, which must not rename other branches."""
    return flags.branch if flags.branch and flags.branch not in MAIN_BRANCHES else of_event


def _named(flags: RevisionFlags) -> Revision:
    date = parse_date(flags.date) if flags.date else None
    order_source, branch = "date" if date else "measured", flags.branch
    if flags.repo:
        commit = git.checkout_commit(flags.repo, flags.commit or "HEAD")
        date, order_source = git.commit_date(flags.repo, commit), "git"
        branch = branch or git.current_branch(flags.repo)
    else:
        commit = parse_commit(flags.commit or "")
    line = git.first_parents(flags.repo, commit) if flags.repo else []
    return Revision(
        project=flags.project or DEFAULT_PROJECT,
        branch=branch or DEFAULT_BRANCH,
        commit=commit,
        commit_date=date or now(),
        order_source=order_source,
        ancestors=line[1:],
        git_tags=git.tags_on(flags.repo, line) if flags.repo else {},
    )


def _of_wheel(flags: RevisionFlags, versions: dict[str, str]) -> tuple[Revision, str]:
    if "iree-compiler-commit" not in versions:
        raise InputError("The IREE compiler names no commit. Give --commit SHA or --repo DIR.")
    revision = _named(replace(flags, commit=versions["iree-compiler-commit"]))
    if not flags.date and (stamp := re.search(r"rc(20\d{6})", versions["iree-compiler"])):
        revision = replace(revision, commit_date=parse_date(stamp[1]), order_source="wheel")
    return revision, f"from the IREE compiler {versions['iree-compiler']}"


def _of_pull_request(
    flags: RevisionFlags, event: WorkflowEvent, pull: PullRequest
) -> tuple[Revision, str]:
    """Only a commit that the base branch has may enter a history from here."""
    merge = os.environ.get("GITHUB_SHA") if event.name == "pull_request" else None
    repo = checkout_with(flags.commit or event.commit, flags.repo, event)
    name = flags.commit and ((repo and git.find_commit(repo, flags.commit)) or flags.commit)
    commit = name if name and name != merge else event.commit
    repo = checkout_with(commit, repo, event)
    revision = _named(replace(flags, commit=commit, repo=repo))
    base = pull.base_commit or f"origin/{pull.base_branch}"
    line = git.fork_line(repo, base, revision.commit) if repo else []
    if commit != event.commit and (line[0] if line else base).startswith(revision.commit):
        if pull.queued:  # Its base may be another entry, which may never be merged.
            base_run = replace(revision, branch=pull.branch, pull_request=pull.number)
            return base_run, "the base of the merge queue's entry"
        branch = flags.branch or pull.base_branch or DEFAULT_BRANCH
        return replace(revision, branch=branch), "from --commit"
    source = "of the merge queue" if pull.queued else f"of pull request #{pull.number}"
    if not line:
        source += "; its merge base is unknown, so check it out with `fetch-depth: 0`"
    if repo and merge and merge != event.commit and git.find_commit(repo, "HEAD") == merge:
        source += (
            "; the checkout is at GitHub's merge commit, which also has the base branch's newer "
            "changes, so give it `ref: ${{ github.event.pull_request.head.sha }}`"
        )
    return replace(
        revision,
        branch=_branch(flags, pull.branch),
        pull_request=pull.number,
        base_line=line or list(filter(None, [pull.base_commit])),
    ), source
