"""What is bisected: IREE's releases, or the commits of a checkout. Each yields toolchains."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from kernwatch.collect import cache, toolchains
from kernwatch.collect.checkout import checkout_commit, git
from kernwatch.collect.releases import Release, Releases, parse_release
from kernwatch.collect.toolchains import Toolchain
from kernwatch.errors import InputError, JobError
from kernwatch.model.run import Measurement

_LOG_LINES = 12


class Line(Protocol):
    noun: str
    # The oldest first.
    names: list[str]
    # What else decides the outcome, so that only the same bisection is resumed.
    identity: Sequence[str]

    def toolchain(self, name: str, folder: Path) -> Toolchain:
        """Made once, in `folder` if it is of no use later. Raises `JobError` if that fails."""

    def builds(self, name: str, folder: Path) -> Path:
        """Where kernels are built."""

    def commit(self, name: str, entry: Measurement | None) -> str | None:
        """The full SHA, where it is known."""

    def label(self, name: str) -> str:
        """For people."""


class ReleaseLine:
    noun = "release"

    def __init__(self, releases: Releases, given: Sequence[Release]) -> None:
        """Two releases stand for all between them, and more for just themselves."""
        if list(given) != sorted(set(given)):
            raise InputError("Give different releases, the oldest first.")
        self._releases = releases
        listed = releases.between(*given) if len(given) == 2 else given
        self.names = [str(release) for release in listed]
        self.identity: Sequence[str] = ()

    def toolchain(self, name: str, folder: Path) -> Toolchain:
        return self._releases.toolchain(parse_release(name))

    def builds(self, name: str, folder: Path) -> Path:
        return cache.cache_root()

    def commit(self, name: str, entry: Measurement | None) -> str | None:
        return entry.toolchain.get("iree-compiler-commit") if entry else None

    def label(self, name: str) -> str:
        return name


class GitLine:
    """Commits are built in a clone, so that the user's checkout is never touched."""

    noun = "commit"

    def __init__(self, repo: Path, old: str, new: str, command: str, timeout: float) -> None:
        self._repo, self._command, self._timeout = repo.absolute(), command, timeout
        first, last = checkout_commit(repo, old), checkout_commit(repo, new)
        if first == last or git(repo, "merge-base", first, last) != first:
            raise InputError(f"{old} is not an ancestor of {new}. Give the older commit first.")
        later = git(repo, "rev-list", "--first-parent", "--reverse", last, f"^{first}")
        self.names = [first, *later.split()]
        self.identity: Sequence[str] = (command,)

    def toolchain(self, name: str, folder: Path) -> Toolchain:
        home = folder / name / "toolchain"
        made = folder / name / "made"
        if not made.exists():
            toolchains.create_empty(home)
            untouched = set(home.rglob("*"))
            try:
                self._run_command(name, self._check_out(name, folder / "source"), home)
                if set(home.rglob("*")) == untouched:
                    raise JobError(
                        "the build command put nothing into $KERNWATCH_TOOLCHAIN, so the "
                        "installed compiler would be tested instead"
                    )
            except JobError:
                shutil.rmtree(home, ignore_errors=True)
                raise
            made.touch()
        return toolchains.resolve(str(home))

    def builds(self, name: str, folder: Path) -> Path:
        # Not the shared cache: compilers built from source may all carry one version.
        return folder / name / "builds"

    def commit(self, name: str, entry: Measurement | None) -> str | None:
        return name

    def label(self, name: str) -> str:
        subject = git(self._repo, "show", "--no-patch", "--no-show-signature", "--format=%s", name)
        return f"{name[:12]} ({subject[:80]})"

    def _check_out(self, commit: str, source: Path) -> Path:
        """Untracked files stay from one commit to the next, so that builds are incremental."""
        top = git(self._repo, "rev-parse", "--show-toplevel") or str(self._repo)
        if not (source / ".git").exists():
            _must("git", "clone", "--quiet", "--shared", "--no-checkout", top, source)
        _must("git", "-C", source, "checkout", "--quiet", "--force", "--detach", commit)
        return source

    def _run_command(self, commit: str, source: Path, home: Path) -> None:
        variables = {
            "KERNWATCH_TOOLCHAIN": str(home),
            "KERNWATCH_COMMIT": commit,
            "VIRTUAL_ENV": str(home),
            "PATH": f"{home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        }
        log = home.parent / "build.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                self._command,
                shell=True,
                cwd=source,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise JobError(f"the build command took over {self._timeout:g} s") from None
        finally:
            # Nothing that it started may run beside the timings.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status:
            tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            raise JobError("\n".join([f"the build command exited with status {status}", *tail]))


def _must(*command: str | Path) -> None:
    """Git's own failure is not the commit's, so it stops the bisection rather than skips."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise OSError(f"git failed: {done.stderr.strip()}")
