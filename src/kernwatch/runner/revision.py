"""Whose commit a job builds and measures, and its place in history."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kernwatch import git
from kernwatch.errors import InputError
from kernwatch.github import PullRequest, WorkflowEvent, current_event
from kernwatch.model.kernel import LOCAL_BUILD
from kernwatch.model.run import (
    DEFAULT_BRANCH,
    DEFAULT_PROJECT,
    DIRTY,
    MAIN_BRANCHES,
    Revision,
    is_now,
    now,
    parse_date,
    parse_new_commit,
    parse_new_date,
)
from kernwatch.runner.checkout import Checkout
from kernwatch.runner.placing import Placer, UnknownBranchError

IREE, TRITON = "iree", "triton"
# A backend's compiler versions, by the backend's name.
VersionsOf = Callable[[str], dict[str, str]]

_UNCOMMITTED = "uncommitted changes"
_WHEEL_COMMIT = "iree-compiler-commit"
# As in 3.6.0+git1234abcd and 3.9.0.dev5+g1234abc.
_COMMIT_IN_VERSION = re.compile(r"\+.*?g(?:it)?([0-9a-f]{7,40})")


@dataclass(frozen=True)
class RevisionFlags:
    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    repo: Path | None = None
    # The settings' `repo`.
    usual_repo: Path | None = None


def resolve_revision(
    flags: RevisionFlags, placer: Placer, versions_of: VersionsOf, backends: Collection[str]
) -> tuple[Revision, str]:
    """The revision, and where its commit came from, in words. `backends` are those that compile."""
    event, versions_of = current_event(), cache(versions_of)
    usual_repo = flags.usual_repo if placer.is_usual(flags.project) else None
    repo = flags.repo or usual_repo
    if event and (pull := event.pull_request):
        revision, source = _of_pull_request(replace(flags, repo=repo), placer, event, pull)
        folder = checkout_with(revision.commit, repo, event)
        built = {revision.commit, os.environ.get("GITHUB_SHA")}
        for tool in _tools(folder, versions_of, backends):
            if tool.commit not in built:
                raise _mismatch(tool, revision.commit)
        if revision.pull_request is None and (changes := _changes(repo, revision.commit)):
            return _kept_out(revision, changes, _UNCOMMITTED)
        return revision, source

    if usual_repo and not (flags.commit or flags.repo) and IREE in backends:
        versions = versions_of(IREE)
        if _is_wheel_under_test(
            versions, Checkout(usual_repo), placer.named_project(flags.project)
        ):
            return _of_own_wheel(flags, placer, versions_of, backends)
    if flags.commit or repo:
        name = flags.commit or "HEAD"
        source = "from --commit" if flags.commit else f"the HEAD of {repo}"
    elif event and (event.name == "push" or not _tracks_iree(flags, placer, event.commit)):
        # A schedule only happens to start on a commit, perhaps of another project than IREE.
        name, source = event.commit, "from GitHub Actions"
    else:
        return _of_installed_iree(flags, placer, versions_of, backends)

    # A workflow may edit its own checkout to build it, so only a named one can be dirty.
    folder = repo or (checkout_with(name, None, event) if event and not flags.commit else None)
    checkout = Checkout(folder) if folder else None
    revision = _dated(flags, placer, name, checkout)
    revision = replace(revision, project=placer.project(flags.project, revision.commit, checkout))
    changes, why = _changes(repo, revision.commit), _UNCOMMITTED
    for tool in _tools(folder, versions_of, backends):
        if tool.commit != revision.commit:
            if not tool.is_local_build:
                raise _mismatch(tool, revision.commit)
            changes, why = changes + tool.commit, f"{tool.name} built from {tool.commit[:12]}"
    checked_out = git.current_branch(folder) if folder and _is_head(folder, revision.commit) else ""
    try:
        branch = _branch(flags, placer, revision, checkout, event, checked_out)
    except UnknownBranchError:
        if not changes:
            raise
        branch = "detached"
    revision = replace(revision, branch=branch)
    return _kept_out(revision, changes, why) if changes else (revision, source)


def checkout_with(commit: str, repo: Path | None, event: WorkflowEvent | None) -> Path | None:
    """`repo`, or else the workflow's own checkout, if it has the commit."""
    workspace = event.workspace if event and shutil.which("git") else None
    # A job need not check anything out.
    folders = (repo, workspace if workspace and (workspace / ".git").exists() else None)
    return next((f for f in folders if f and git.find_commit(f, commit)), None)


def of_commit(flags: RevisionFlags, placer: Placer, project: str, name: str) -> Revision:
    """For what was installed from a wheel, so that no checkout's files were built."""
    checkout = Checkout(flags.repo) if flags.repo else None
    revision = replace(_dated(flags, placer, name, checkout), project=project)
    return replace(revision, branch=_branch(flags, placer, revision, checkout, None))


def _dated(flags: RevisionFlags, placer: Placer, name: str, checkout: Checkout | None) -> Revision:
    """With no project and no branch yet."""
    dated = flags.date and not is_now(flags.date)
    revision = Revision(
        project="",
        branch="",
        commit=git.new_commit(checkout.folder, name) if checkout else parse_new_commit(name),
        commit_date=parse_new_date(flags.date) if flags.date else now(),
        order_source="date" if dated else "measured",
    )
    return checkout.with_history(revision, placer.described) if checkout else revision


def _branch(
    flags: RevisionFlags,
    placer: Placer,
    revision: Revision,
    checkout: Checkout | None,
    event: WorkflowEvent | None,
    checked_out: str = "",
) -> str:
    """A workflow that says `--branch main` for its nights must not rename other branches."""
    project = revision.project
    own = event if event and event.commit.startswith(revision.commit) else None
    if flags.branch and not (own and own.branch and flags.branch in MAIN_BRANCHES):
        return placer.spelled_branch(project, flags.branch, by_flag=True)
    if own and own.branch:
        usual = placer.usual_branch if own.branch in MAIN_BRANCHES else ""
        renamed = usual and usual not in MAIN_BRANCHES and placer.is_usual(project)
        is_label = renamed and not (checkout and usual in checkout.branches)
        return placer.spelled_branch(project, usual if is_label else own.branch)
    tag = own.tag if own else ""
    return placer.branch(project, revision.commit, checkout, checked_out=checked_out, tag=tag)


# Code that is not the commit's: a dirty checkout, or a compiler of another commit.


@dataclass(frozen=True)
class _Tool:
    name: str
    commit: str
    # An incremental build may still name the commit at which it was configured.
    is_local_build: bool


def _tools(
    folder: Path | None, versions_of: VersionsOf, backends: Collection[str]
) -> Iterator[_Tool]:
    """The compilers that were built from a commit of this repository."""
    for versions in map(versions_of, backends if folder else ()):
        for key, value in versions.items():
            name, in_version = key.removesuffix("-commit"), _COMMIT_IN_VERSION.search(value)
            named = value if name != key else in_version and in_version[1]
            if folder and named and (commit := Checkout(folder).find(named)):
                yield _Tool(name, commit, f"{name}-files" in versions)


def _mismatch(tool: _Tool, commit: str) -> InputError:
    return InputError(
        f"{tool.name} was built from {tool.commit[:12]}, so this is no run of {commit[:12]}. Give "
        f"--commit {tool.commit[:12]}, or a --toolchain that was built from {commit[:12]}."
    )


def _is_head(repo: Path, commit: str) -> bool:
    return git.find_commit(repo, "HEAD") == commit


def _changes(repo: Path | None, commit: str) -> str:
    """The files of a checkout that is at another commit are not what was built."""
    return Checkout(repo).changes() if repo and _is_head(repo, commit) else ""


def _kept_out(revision: Revision, changes: str, why: str) -> tuple[Revision, str]:
    """Like a pull request onto the commit. Its own SHA keeps it out of that commit's results."""
    line = [revision.commit, *revision.ancestors]
    return replace(
        revision,
        commit=hashlib.sha256(f"{revision.commit}{changes}".encode()).hexdigest()[:40],
        branch=revision.branch + DIRTY,
        ancestors=line,
        pull_request=0,
        base_line=line,
        log=[],
    ), f"which stands for {revision.commit[:12]} with {why}, and joins no history"


# IREE's wheels, which name their own commits.


def _tracks_iree(flags: RevisionFlags, placer: Placer, commit: str) -> bool:
    named = placer.named_project(flags.project)
    projects = [named] if named else placer.projects_with(commit) or list(placer.projects)
    return not projects or DEFAULT_PROJECT in map(str.lower, projects)


def _is_wheel_under_test(versions: dict[str, str], checkout: Checkout, project: str) -> bool:
    """The settings' checkout then gives only the history, wherever its HEAD was left."""
    if _WHEEL_COMMIT not in versions or LOCAL_BUILD in versions:
        return False
    is_nightly = "iree-compiler-channel" in versions and project.lower() == DEFAULT_PROJECT
    return is_nightly or bool(checkout.find(versions[_WHEEL_COMMIT]))


def _of_installed_iree(
    flags: RevisionFlags, placer: Placer, versions_of: VersionsOf, backends: Collection[str]
) -> tuple[Revision, str]:
    named = placer.named_project(flags.project)
    projects = [named] if named else sorted(placer.projects) or [DEFAULT_PROJECT]
    is_iree = DEFAULT_PROJECT in map(str.lower, projects)
    if not (is_iree and (len(projects) == 1 or IREE in backends)):
        which = f"commit of {projects[0]}" if len(projects) == 1 else "project and commit"
        other = "" if named else f" For IREE's own wheel, give --project {DEFAULT_PROJECT}."
        also = "--project NAME, and " * (len(projects) > 1)
        raise InputError(f"Which {which} is this? Give {also}--commit SHA or --repo DIR.{other}")
    if _WHEEL_COMMIT not in versions_of(IREE):
        raise InputError("The IREE compiler names no commit. Give --commit SHA or --repo DIR.")
    return _of_own_wheel(flags, placer, versions_of, backends)


def _of_own_wheel(
    flags: RevisionFlags, placer: Placer, versions_of: VersionsOf, backends: Collection[str]
) -> tuple[Revision, str]:
    """A local build may hold any patch, whatever commit it names, so it joins only a --branch."""
    revision, source = of_wheel(flags, placer, versions_of(IREE))
    if flags.branch:
        return revision, source
    builds = {"the compiler": versions_of(IREE).get(LOCAL_BUILD)}
    if TRITON in backends:
        builds["Triton"] = versions_of(TRITON).get("triton-files")
    if local := {name: files for name, files in builds.items() if files}:
        kept_out, why = _kept_out(
            revision, "".join(local.values()), f"a local build of {' and '.join(local)}"
        )
        return kept_out, f"{why} unless --branch names one"
    return revision, source


def of_wheel(
    flags: RevisionFlags, placer: Placer, versions: dict[str, str]
) -> tuple[Revision, str]:
    """`--commit` stands in for a wheel that names none. No checkout's files were built."""
    commit, usual = flags.commit or versions[_WHEEL_COMMIT], flags.usual_repo
    in_usual = usual and placer.is_usual(flags.project) and Checkout(usual).find(commit)
    folder = flags.repo or (usual if in_usual else None)
    checkout = Checkout(folder) if folder else None
    revision = _dated(flags, placer, commit, checkout)
    for tool in _tools(folder, lambda _: versions, [IREE]):
        if tool.commit != revision.commit:
            raise _mismatch(tool, revision.commit)
    stamp = re.search(r"rc(20\d{6})", versions["iree-compiler"])
    if stamp and not (checkout or flags.date):
        date = parse_new_date(parse_date(stamp[1]), "The date of IREE's wheel")
        revision = replace(revision, commit_date=date, order_source="wheel")

    project = placer.named_project(flags.project)
    # The settings may be about another project, which this commit is not of.
    if not (flags.project or project.lower() == DEFAULT_PROJECT or (project and in_usual)):
        owners = placer.projects_with(revision.commit)
        project = owners[0] if len(owners) == 1 else placer.spelled_project(DEFAULT_PROJECT)
    revision = replace(revision, project=project)
    branch = _branch(flags, placer, revision, checkout, current_event())
    source = "--commit" if flags.commit else f"the IREE compiler {versions['iree-compiler']}"
    return replace(revision, branch=branch), f"from {source}"


# Pull requests and merge queues.


def _of_pull_request(
    flags: RevisionFlags, placer: Placer, event: WorkflowEvent, pull: PullRequest
) -> tuple[Revision, str]:
    """Only a commit that the base branch has may enter a history from here."""
    merge = os.environ.get("GITHUB_SHA") if event.name == "pull_request" else None
    repo = checkout_with(flags.commit or event.commit, flags.repo, event)
    name = flags.commit and ((repo and git.find_commit(repo, flags.commit)) or flags.commit)
    commit = name if name and name != merge else event.commit
    repo = checkout_with(commit, repo, event)
    checkout = Checkout(repo) if repo else None
    revision = _dated(flags, placer, commit, checkout)
    base = pull.base_commit or f"origin/{pull.base_branch}"
    line = git.fork_line(repo, base, revision.commit) if repo else []
    fork = line[0] if line else pull.base_commit
    evidence = fork if placer.projects_with(fork) else revision.commit
    project = placer.project(flags.project, evidence, checkout)
    revision = replace(revision, project=project)
    if commit != event.commit and (fork or base).startswith(revision.commit):
        if pull.queued:  # Its base may be another entry, which may never be merged.
            base_run = replace(revision, branch=pull.branch, pull_request=pull.number, log=[])
            return base_run, "the base of the merge queue's entry"
        on_base = replace(event, commit=revision.commit, branch=pull.base_branch or DEFAULT_BRANCH)
        branch = _branch(flags, placer, revision, checkout, on_base)
        return replace(revision, branch=branch), "from --commit"
    source = "of the merge queue" if pull.queued else f"of pull request #{pull.number}"
    if not line:
        source += "; its merge base is unknown, so check it out with `fetch-depth: 0`"
    if repo and merge and merge != event.commit and _is_head(repo, merge):
        source += (
            "; the checkout is at GitHub's merge commit, which also has the base branch's newer "
            "changes, so give it `ref: ${{ github.event.pull_request.head.sha }}`"
        )
    return replace(
        revision,
        branch=flags.branch if flags.branch and flags.branch not in MAIN_BRANCHES else pull.branch,
        pull_request=pull.number,
        base_line=line or list(filter(None, [pull.base_commit])),
        log=[],
    ), source
