"""What is bisected: a tool's releases, or the commits of a checkout.

Commits are built in a private clone that borrows the checkout's objects. `git clone --shared` would
not do: it loses a partial clone's remote, and does not share with a shallow one. Another build
command gets another clone, and so no stale CMakeCache.txt.
"""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernwatch import git
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.git import run_git
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement
from kernwatch.runner import toolchains
from kernwatch.runner.build import cache
from kernwatch.runner.release_revision import release_key
from kernwatch.runner.releases import Release, Releases, parse_release, require_supported
from kernwatch.runner.revision import IREE
from kernwatch.runner.toolchains import Toolchain
from kernwatch.runner.variables import redact_output
from kernwatch.workflows.bisect.own_files import OwnFiles

_LOG_LINES = 12
_REMOTES = r"^remote\..*\.(url|promisor|partialclonefilter)$"
# How the checkout reaches its remotes. These may hold a token, so they are not written to disk.
_TRANSPORT = r"^(http|url|credential|protocol)\.|^core\.sshcommand$"


class CloneError(KernwatchError):
    """It is not the commit's fault, so it stops the bisection, where a `JobError` would skip."""


class ReleaseLine:
    """The releases of IREE, Triton or torch, each installed with pip."""

    noun = "release"
    # Whether each revision has a toolchain of its own.
    installs = True
    # What else decides the outcome, so that only the same bisection is resumed.
    identity: Sequence[str] = ()

    def __init__(self, releases: Releases, given: Sequence[Release]) -> None:
        """Two releases stand for all between them, and more for just themselves."""
        if list(given) != sorted(set(given)):
            raise InputError("Give different releases, the oldest first.")
        require_supported(given[0])
        self._releases, self.tool = releases, given[0].tool
        if len(given) == 2:
            given = releases.between(*given)
        else:
            releases.require_links(self.tool)
        self.names = [str(release) for release in given]

    def toolchain(self, name: str, folder: Path) -> Toolchain:
        return self._releases.toolchain(parse_release(name, self.tool))

    def builds(self, name: str, folder: Path) -> Path:
        return cache.cache_root()

    def commit(self, name: str, entry: Measurement | None) -> str | None:
        if self.tool != IREE:
            return release_key(parse_release(name, self.tool))
        return entry.toolchain.get("iree-compiler-commit") if entry else None

    def label(self, name: str) -> str:
        return name


class GitLine:
    """Commits are built in a clone, so that the user's checkout is never touched."""

    noun = "commit"
    tool = None

    def __init__(self, repo: Path, old: str, new: str, command: str | None, timeout: float) -> None:
        """With no `command`, the commits differ only in the files that it is to `follow`."""
        self.repo, self._command, self._timeout = repo.absolute(), command, timeout
        self.names = _commits_between(repo, old, new)
        self.installs = bool(command)
        self.own_files: OwnFiles | None = None
        self._installed = toolchains.OWN

    @property
    def identity(self) -> Sequence[str | None]:
        return self._command, *map(str, self.own_files.paths if self.own_files else ())

    def follow(self, kernel: Kernel, installed: Toolchain) -> list[Path]:
        """The kernel's file and tuning spec, where both ends have them: each commit's are used."""
        self._installed = installed
        self.own_files = OwnFiles.find(kernel, self.repo, (self.names[0], self.names[-1]))
        return self.own_files.paths if self.own_files else []

    def check_out(self, name: str, folder: Path) -> Path:
        _check_out(self.repo, name, source := folder / "source")
        return source

    def toolchain(self, name: str, folder: Path) -> Toolchain:
        """Made once, in `folder`. Raises `JobError` if that fails."""
        if not self._command:
            return self._installed
        home, made = folder / name / "toolchain", folder / name / "made"
        if not made.exists():
            source = self.check_out(name, folder)
            toolchains.create_empty(home)
            untouched = set(home.rglob("*"))
            try:
                self._run_command(self._command, name, source, home)
                if not (added := set(home.rglob("*")) - untouched):
                    raise JobError(
                        "the build command put nothing into $KERNWATCH_TOOLCHAIN, so the "
                        "installed compiler would be tested instead"
                    )
                if links := sorted(path for path in added if _points_into(source, path)):
                    raise JobError(
                        f"the build command made an editable install or a link into the clone "
                        f"({links[0].relative_to(home)}), so another commit's compiler would be "
                        "tested. Install a copy instead"
                    )
            except JobError:
                shutil.rmtree(home, ignore_errors=True)
                raise
            made.touch()
        return toolchains.without_tool_path(toolchains.resolve(str(home)))

    def builds(self, name: str, folder: Path) -> Path:
        # Not the shared cache: compilers built from source may all carry one version.
        return folder / name / "builds" if self._command else cache.cache_root()

    def commit(self, name: str, entry: Measurement | None) -> str | None:
        return name

    def label(self, name: str) -> str:
        return f"{name[:12]} ({git.commit_subject(self.repo, name)[:80]})"

    def _run_command(self, command: str, commit: str, source: Path, home: Path) -> None:
        variables = {
            "KERNWATCH_TOOLCHAIN": str(home),
            "KERNWATCH_COMMIT": commit,
            "VIRTUAL_ENV": str(home),
            "PATH": f"{home / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        }
        log = home.parent / "build.log"
        log.touch(0o600)  # It is masked only once the command has ended.
        with log.open("wb") as file:
            process = subprocess.Popen(
                command,
                shell=True,
                cwd=source,
                env=git.environment() | variables,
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
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            output = redact_output(log.read_text(encoding="utf-8", errors="replace"))
            log.write_text(output, encoding="utf-8")
        if status:
            tail = output.splitlines()[-_LOG_LINES:]
            raise JobError("\n".join([f"the build command exited with status {status}", *tail]))


# Each has the `names` of its revisions, the oldest first, and for one of them its toolchain, the
# folder of its builds, its full SHA if that is known, and a label for people.
Revisions = ReleaseLine | GitLine


def _commits_between(repo: Path, old: str, new: str) -> list[str]:
    """Both ends, and the first parents between them."""
    first, last = git.checkout_commit(repo, old), git.checkout_commit(repo, new)
    fork = git.merge_base(repo, first, last)
    walk = "rev-list", "--first-parent", "--reverse", last, f"^{first}", "--"
    later = run_git(repo, *walk).split()
    # Where a shallow clone's history ends, a commit seems to have no parent.
    if later and git.is_shallow(repo) and not git.find_commit(repo, f"{later[0]}^"):
        raise InputError(
            f"{repo} is a shallow clone, whose history of {new} ends before it reaches {old}. Run "
            "`git fetch --unshallow` there."
        )
    if first == last or fork != first:
        raise InputError(f"{old} is not an ancestor of {new}. Give the older commit first.")
    return [first, *later]


def _points_into(source: Path, path: Path) -> bool:
    """Whether a toolchain's file makes it use what is in the clone, which moves on."""
    inside = source.resolve()
    if path.is_symlink():
        return path.resolve().is_relative_to(inside)
    if path.name == "direct_url.json":
        origin = json.loads(path.read_bytes())
        folder = Path(unquote(urlsplit(origin["url"]).path)).resolve()
        return origin.get("dir_info", {}).get("editable", False) and folder.is_relative_to(inside)
    if path.suffix in (".pth", ".egg-link") and path.parent.name == "site-packages":
        return any(bytes(name) in path.read_bytes() for name in (source, inside))
    return False


def _check_out(repo: Path, commit: str, source: Path) -> None:
    """Untracked files stay from one commit to the next, so that builds are incremental."""
    try:
        if not (ready := source / ".git/kernwatch-ready").exists():
            shutil.rmtree(source, ignore_errors=True)
            _clone(repo, source)
            ready.touch()
        transport = _as_variables(_settings(repo, _TRANSPORT))
        run_git(source, "checkout", "--quiet", "--force", "--detach", commit, variables=transport)
    except InputError as error:
        raise CloneError(
            f"Cannot check out {commit[:12]} of {repo}. {error}\nA partial clone needs its remote "
            "for that. The same command resumes."
        ) from error


def _clone(repo: Path, source: Path) -> None:
    def path_of(name: str) -> Path:
        return (repo / run_git(repo, "rev-parse", "--git-path", name)).resolve()

    source.mkdir(parents=True)
    object_format = run_git(repo, "rev-parse", "--show-object-format")
    run_git(source, "init", "--quiet", f"--object-format={object_format}")
    (source / ".git/objects/info/alternates").write_bytes(bytes(path_of("objects")) + b"\n")
    with suppress(FileNotFoundError):
        shutil.copyfile(path_of("shallow"), source / ".git/shallow")
    # A build may take its version from a tag.
    refs = run_git(repo, "for-each-ref", "--format=create %(refname) %(objectname)")
    run_git(source, "update-ref", "--stdin", given=refs and f"{refs}\n")
    (source / ".git/config").chmod(0o600)  # A URL may hold a password.
    # Submodules' relative URLs start from the remote's, or with no remote from the checkout.
    top = (repo / run_git(repo, "rev-parse", "--show-cdup")).resolve()
    remotes = {"remote.origin.url": str(top)} | dict(reversed(_settings(repo, _REMOTES)))
    for key, value in remotes.items():
        is_folder = key.endswith(".url") and os.path.isdir(top / value)  # noqa: PTH112
        run_git(source, "config", key, str(top / value) if is_folder else value)


def _settings(repo: Path, pattern: str) -> list[tuple[str, str]]:
    """The checkout's own. A key with no value is true."""
    listing = run_git(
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
