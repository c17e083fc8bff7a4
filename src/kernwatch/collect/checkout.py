"""Asking git about a checkout of the project under test."""

import re
import subprocess
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.model.run import parse_commit, parse_date

_MAX_ANCESTORS = 2000


def git(repo: Path, *arguments: str) -> str:
    """Empty if the command fails."""
    try:
        done = subprocess.run(
            ["git", "-C", repo, *arguments], capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise JobError("--repo needs git, which is not on PATH. Install it.") from None
    return "" if done.returncode else done.stdout.strip()


def find_commit(repo: Path, name: str) -> str:
    """The full SHA of a commit, branch or tag; empty if the checkout has none."""
    return git(repo, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")


def checkout_commit(repo: Path, name: str) -> str:
    if re.fullmatch("0{40,}", name):
        parse_commit(name)
    if not git(repo, "rev-parse", "--git-dir"):
        raise InputError(
            f"--repo {repo} is not a git checkout that this user may read. Give the checkout of "
            "the project under test."
        )
    if not (commit := find_commit(repo, name)):
        raise InputError(f"{repo} has no one commit {name!r}. Fetch it, or give more of its SHA.")
    return commit


def commit_date(repo: Path, commit: str) -> str:
    return parse_date(
        git(repo, "show", "--no-patch", "--no-show-signature", "--format=%cI", commit)
    )


def first_parents(repo: Path, commit: str) -> list[str]:
    """The commit and its first-parent ancestors, the nearest first."""
    limit = f"--max-count={_MAX_ANCESTORS + 1}"
    return git(repo, "rev-list", "--first-parent", limit, commit, "--").split()


def fork_line(repo: Path, base: str, head: str) -> list[str]:
    """The merge base and its ancestors; empty if the checkout is too shallow to tell."""
    merge_base = git(repo, "merge-base", "--end-of-options", base, head)
    return first_parents(repo, merge_base) if merge_base else []
