"""Asking git about a checkout."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.model.run import COMMIT_DIGITS, parse_commit, parse_date, parse_new_commit
from kernwatch.secrecy import redact

_MAX_ANCESTORS = 2000
# A hook is given these, and they would overrule the folder that git is run in.
_OF_ONE_REPOSITORY = (
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"),
    *("GIT_SHALLOW_FILE", "GIT_PREFIX"),
)


def environment() -> dict[str, str]:
    """For whatever runs git in a folder of our choice."""
    return {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}


def run_git(
    repo: Path,
    *arguments: str,
    may_lack: bool = False,
    given: str = "",
    variables: Mapping[str, str] | None = None,
    strip: bool = True,
) -> str:
    """`may_lack` is for a look-up that finds nothing with status 1, and makes that empty."""
    try:
        done = subprocess.run(
            ["git", "-C", repo, *arguments],
            input=os.fsencode(given),
            capture_output=True,
            env={**environment(), **(variables or {})},
        )
    except FileNotFoundError:
        raise JobError("--repo needs git, which is not on PATH. Install it.") from None
    if done.returncode and not (may_lack and done.returncode == 1):
        why = redact(done.stderr.decode(errors="replace").strip()) or f"status {done.returncode}"
        raise InputError(f"`git {arguments[0]}` failed in {repo}: {why}")
    return os.fsdecode(done.stdout.strip() if strip else done.stdout)


def find_commit(repo: Path, name: str) -> str:
    """The full SHA of a commit, branch or tag; empty if the checkout has none."""
    flags = "--verify", "--quiet", "--end-of-options"
    return run_git(repo, "rev-parse", *flags, f"{name}^{{commit}}", may_lack=True)


def checkout_commit(repo: Path, name: str) -> str:
    if re.fullmatch("0{40,}", name):
        parse_commit(name)
    require_checkout(repo)
    if not (commit := find_commit(repo, name)):
        raise InputError(f"{repo} has no one commit {name!r}. Fetch it, or give more of its SHA.")
    return commit


def new_commit(repo: Path, name: str) -> str:
    """As `checkout_commit`, for a commit that is about to be stored."""
    is_short = re.fullmatch(f"[0-9a-fA-F]{{1,{COMMIT_DIGITS - 1}}}", name)
    if is_short and not run_git(repo, "show-ref", "--", name, may_lack=True):
        parse_new_commit(name)
    return checkout_commit(repo, name)


def require_checkout(repo: Path) -> None:
    """In a folder that is no checkout, git answers for whichever one is around it."""
    try:
        inside = run_git(repo, "rev-parse", "--show-prefix").rstrip("/")
    except InputError as error:
        raise InputError(
            f"{error}\n{repo} is not a git checkout that git will read. Fix that, or give the "
            "checkout of the project under test in --repo."
        ) from error
    if not inside:
        return
    kind = run_git(repo, "ls-tree", "--full-tree", "HEAD", "--", inside).split()[1:2]
    if kind != ["tree"]:
        outer = run_git(repo, "rev-parse", "--show-toplevel")
        what = "an uninitialised submodule of" if kind else "not tracked by the checkout"
        fix = f"Run `git submodule update --init` in {outer}, or give" if kind else "Give"
        raise InputError(
            f"{repo} is {what} {outer}, and has no commit of its own. {fix} the checkout of the "
            "project under test in --repo."
        )


def commit_date(repo: Path, commit: str) -> str:
    return parse_date(_describe(repo, commit, "%cI"))


def commit_subject(repo: Path, commit: str) -> str:
    return as_text(_describe(repo, commit, "%s"))


def current_branch(repo: Path) -> str:
    """Empty if the checkout is detached."""
    return as_text(run_git(repo, "branch", "--show-current"))


def as_text(output: str) -> str:
    """`git` decodes as file names are, which may leave what cannot be stored or printed."""
    return os.fsencode(output).decode(errors="replace")


def _describe(repo: Path, commit: str, form: str) -> str:
    """Not with `git show`, which would fetch the trees that a partial clone lacks."""
    return run_git(repo, "log", "-1", "--no-show-signature", f"--format={form}", commit, "--")


def is_shallow(repo: Path) -> bool:
    return run_git(repo, "rev-parse", "--is-shallow-repository") == "true"


def merge_base(repo: Path, one: str, other: str) -> str:
    """Empty if the checkout lacks either, or a history that joins them."""
    commits = [find_commit(repo, name) for name in (one, other)]
    return run_git(repo, "merge-base", *commits, may_lack=True) if all(commits) else ""


def first_parents(repo: Path, commit: str) -> list[str]:
    """The commit and its first-parent ancestors, the nearest first."""
    limit = f"--max-count={_MAX_ANCESTORS + 1}"
    return run_git(repo, "rev-list", "--first-parent", limit, commit, "--").split()


def tags_on(repo: Path, line: Collection[str]) -> dict[str, str]:
    """The tags of these commits, each with its SHA."""
    listed = as_text(run_git(repo, "show-ref", "--tags", "--dereference", may_lack=True))
    # An annotated tag is listed twice, the second time with its commit.
    pairs = (row.removesuffix("^{}").split(" refs/tags/", 1) for row in listed.split("\n") if row)
    commits, tags = set(line), {name: commit for commit, name in pairs}
    return {name: commit for name, commit in tags.items() if commit in commits}


def fork_line(repo: Path, base: str, head: str) -> list[str]:
    """The merge base and its ancestors; empty if the checkout is too shallow."""
    fork = merge_base(repo, base, head)
    return first_parents(repo, fork) if fork else []


def is_tracked(file: Path) -> bool:
    return bool(run_git(file.parent, "ls-files", "--", file.name))


def changed_since(file: Path, commit: str) -> bool:
    """Whether the file differs between that commit and HEAD."""
    arguments = "diff-tree", "--name-only", "-r", commit, "HEAD", "--", file.name
    return bool(run_git(file.parent, *arguments))


def file_at(file: Path, commit: str) -> bytes | None:
    """None if the commit has no such file."""
    batch, name = ("cat-file", "--batch", "--follow-symlinks"), f"{commit}:./{file.name}\n"
    header, _, content = run_git(file.parent, *batch, given=name, strip=False).partition("\n")
    return os.fsencode(content)[:-1] if header.split()[1:2] == ["blob"] else None
