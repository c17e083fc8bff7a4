"""The private clone in which a checkout's commits are built. It borrows the checkout's objects.

`git clone --shared` would not do: it loses a partial clone's remote, and does not share with a
shallow one.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kernwatch.collect.checkout import git
from kernwatch.errors import InputError, KernwatchError

_REMOTES = r"^remote\..*\.(url|promisor|partialclonefilter)$"
# How the checkout reaches its remotes. These may hold a token, so they are not written down.
_TRANSPORT = r"^(http|url|credential|protocol)\.|^core\.sshcommand$"


class CloneError(KernwatchError):
    """It is not the commit's fault, so it stops the bisection, where a `JobError` would skip."""


def check_out(repo: Path, commit: str, source: Path) -> None:
    """Untracked files stay from one commit to the next, so that builds are incremental."""
    try:
        if not (ready := source / ".git/kernwatch-ready").exists():
            shutil.rmtree(source, ignore_errors=True)
            _clone(repo, source)
            ready.touch()
        transport = _as_variables(_settings(repo, _TRANSPORT))
        git(source, "checkout", "--quiet", "--force", "--detach", commit, variables=transport)
    except InputError as error:
        raise CloneError(
            f"Cannot check out {commit[:12]} of {repo}. {error}\nA partial clone needs its remote "
            "for that. The same command resumes."
        ) from error


def _clone(repo: Path, source: Path) -> None:
    def path_of(name: str) -> Path:
        return (repo / git(repo, "rev-parse", "--git-path", name)).resolve()

    source.mkdir(parents=True)
    object_format = git(repo, "rev-parse", "--show-object-format")
    git(source, "init", "--quiet", f"--object-format={object_format}")
    (source / ".git/objects/info/alternates").write_bytes(bytes(path_of("objects")) + b"\n")
    with suppress(FileNotFoundError):
        shutil.copyfile(path_of("shallow"), source / ".git/shallow")
    # A build may take its version from a tag.
    refs = git(repo, "for-each-ref", "--format=create %(refname) %(objectname)")
    git(source, "update-ref", "--stdin", given=refs and f"{refs}\n")
    (source / ".git/config").chmod(0o600)  # A URL may hold a password.
    # Submodules' relative URLs start from the remote's, or with no remote from the checkout.
    top = (repo / git(repo, "rev-parse", "--show-cdup")).resolve()
    remotes = {"remote.origin.url": str(top)} | dict(reversed(_settings(repo, _REMOTES)))
    for key, value in remotes.items():
        is_folder = key.endswith(".url") and os.path.isdir(top / value)  # noqa: PTH112
        git(source, "config", key, str(top / value) if is_folder else value)


def _settings(repo: Path, pattern: str) -> list[tuple[str, str]]:
    """The checkout's own. A key with no value is true."""
    listing = git(
        repo, "config", "--local", "--includes", "--null", "--get-regexp", pattern, may_lack=True
    )
    entries = (entry.partition("\n") for entry in listing.split("\0") if entry)
    return [(key, value if newline else "true") for key, newline, value in entries]


def _as_variables(settings: list[tuple[str, str]]) -> dict[str, str]:
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(first + len(settings))}
    for place, (key, value) in enumerate(settings, first):
        variables |= {f"GIT_CONFIG_KEY_{place}": key, f"GIT_CONFIG_VALUE_{place}": value}
    return variables
