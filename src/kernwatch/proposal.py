"""A change under review, such as a pull request, and a file as it stood before that change."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kernwatch import paths
from kernwatch.errors import InputError
from kernwatch.formats.github_event import current_event
from kernwatch.model.run import MAIN_BRANCHES

_MAIN_NAMES = ("origin/HEAD", *(f"origin/{name}" for name in MAIN_BRANCHES), *MAIN_BRANCHES)


@dataclass(frozen=True)
class Proposal:
    """Each side is a name that git may know, or empty."""

    base: str
    head: str

    def may_have_written(self, file: Path, *, named: bool) -> bool:
        """`file` is in the working directory, or else the user has `named` it."""
        folder = file.parent
        if named and not _is_tracked(file):
            return False
        if _find(folder, self.head):
            return True
        # A shallow checkout may lack the head, and an unpacked archive has no commits at all.
        outside = os.environ.get("GITHUB_WORKSPACE") and not paths.in_workspace(file)
        return not outside and folder != paths.ROOT and file.is_relative_to(Path.cwd())

    def merge_base(self, folder: Path) -> str:
        """The base itself if the history is too shallow; empty if the checkout lacks that too."""
        base, head = _find(folder, self.base), _find(folder, self.head)
        return (base and head and _git(folder, "merge-base", base, head).decode().strip()) or base

    def read_before(self, file: Path) -> bytes | None:
        """None if the merge base has no such file, or cannot be read."""
        if not (commit := self.merge_base(file.parent)):
            return None
        name = os.fsencode(f"{commit}:./{file.name}\n")
        answer = _git(file.parent, "cat-file", "--batch", "--follow-symlinks", given=name)
        header, _, content = answer.partition(b"\n")
        return content[:-1] if header.split()[1:2] == [b"blob"] else None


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
    if not _is_tracked(file):
        return None
    under_test = not head or is_checked_out(folder, head)
    for name in (*[base] * under_test, *_MAIN_NAMES):
        if fork := (proposal := Proposal(name, "HEAD")).merge_base(folder):
            changed = _git(folder, "diff-tree", "--name-only", "-r", fork, "HEAD", "--", file.name)
            return proposal if changed else None
    return Proposal("", "HEAD") if under_test else None


def is_checked_out(folder: Path, name: str) -> bool:
    return bool(commit := _find(folder, name)) and commit == _find(folder, "HEAD")


def _is_tracked(file: Path) -> bool:
    return bool(_git(file.parent, "ls-files", "--", file.name))


def _find(folder: Path, name: str) -> str:
    flags = "--verify", "--quiet", "--end-of-options"
    return name and _git(folder, "rev-parse", *flags, f"{name}^{{commit}}").decode().strip()


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    """Empty where there is no git, no checkout or no answer."""
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], input=given, capture_output=True)
    except FileNotFoundError:
        return b""
    return b"" if done.returncode else done.stdout
