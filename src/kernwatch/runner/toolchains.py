"""Toolchains: the Python environments in which backends' workers run.

A toolchain that kernwatch makes holds only its own requirements. It sees the packages of
kernwatch's environment behind them, so the user's ROCm or CUDA torch is shared, never replaced.
A local build of IREE is such an environment with the right runtime, and the path of its compiler.
"""

import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernwatch import files, paths
from kernwatch.backends.iree import local
from kernwatch.backends.registry import get_backend
from kernwatch.errors import InputError, JobError
from kernwatch.model.kernel import digest
from kernwatch.runner.variables import redact_output
from kernwatch.secrecy import redact

# Written last, so that an interrupted installation is not taken for a toolchain.
_RECEIPT = "kernwatch-toolchain.json"
# The names under which torch's builds depend on Triton.
_TRITON = re.compile(r"(pytorch-)?triton(-rocm|-xpu)?")
_UNREAD_PAGE = re.compile(r"(?:Could not fetch URL|Skipping page) (.*?)(?: - skipping)?$", re.M)
# How an index says that it has no such package. torch's answers 403.
_NOT_ON_INDEX = re.compile(r": 40[34] Client Error")


@dataclass(frozen=True)
class Toolchain:
    name: str
    python: Path
    requirements: tuple[str, ...] = ()
    # Set for each of its workers.
    variables: tuple[tuple[str, str], ...] = ()


OWN = Toolchain("default", Path(sys.executable))


def _folder(name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII) or name == OWN.name:
        raise InputError(f"{name!r} cannot name a toolchain. Use a name like iree-3.9.")
    # Compiled packages fit one version of Python.
    return paths.cache_folder() / "toolchains" / str(sys.implementation.cache_tag) / name


def find(name: str) -> Toolchain | None:
    folder = _folder(name)
    try:
        requirements = json.loads((folder / _RECEIPT).read_text())["requirements"]
    except (OSError, ValueError):
        return None
    return Toolchain(name, folder / "bin/python", tuple(requirements))


def list_toolchains() -> list[Toolchain]:
    receipts = sorted(_folder("any").parent.glob(f"*/{_RECEIPT}"))
    return [toolchain for receipt in receipts if (toolchain := find(receipt.parent.name))]


def create(name: str, requirements: Sequence[str], find_links: Sequence[str] = ()) -> Toolchain:
    """Make a toolchain, or bring one up to these requirements' newest releases."""
    folder = _folder(name)
    if bad := [text for text in requirements if text.startswith("-")]:
        raise InputError(f"{bad[0]!r} is not a pip requirement. Write it like triton==3.6.0.")
    with _locked(folder):
        existed = find(name) is not None and not _has_unwanted_torch(folder, requirements)
        if not existed:
            venv.create(folder, clear=True, symlinks=True)
        toolchain = Toolchain(name, folder / "bin/python", tuple(requirements))
        _share_packages(folder)
        try:
            _install(toolchain, find_links)
        except JobError:
            if not existed:
                shutil.rmtree(folder)
            raise
        receipt = json.dumps({"requirements": list(requirements)})
        files.write_whole(folder / _RECEIPT, receipt.encode())
    return toolchain


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (lock := folder.with_name(f".{folder.name}.lock")).open("w") as file:
        files.lock(file.fileno(), lock, wait=True)
        yield


def create_empty(folder: Path) -> None:
    """An environment for the user's own build command to install into."""
    venv.create(folder, clear=True, symlinks=True)
    _share_packages(folder)
    # Without these, `pip` would be the user's, and install into the user's environment.
    for name in ("pip", "pip3"):
        script = folder / "bin" / name
        script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m pip "$@"\n')
        script.chmod(0o755)


def remove(name: str) -> None:
    if find(name) is None:
        raise InputError(f"There is no toolchain {name!r}; `kernwatch toolchain list` shows them.")
    shutil.rmtree(_folder(name))


def packages_of(folder: Path) -> str:
    """Where an environment has its own packages."""
    return sysconfig.get_path("purelib", "venv", {"base": str(folder)})


def _has_unwanted_torch(folder: Path, requirements: Sequence[str]) -> bool:
    """One from earlier requirements, which would hide the user's."""
    own = metadata.distributions(name="torch", path=[packages_of(folder)])
    return any(True for _ in own) and "torch" not in map(_package_of, requirements)


def _share_packages(folder: Path) -> None:
    """Done at each use: the cache outlives the environment that first made the toolchain.

    Its own packages go first, or those on PYTHONPATH would run under its name.
    """
    known = {*site.getsitepackages(), site.getusersitepackages()}
    ours = [path for path in sys.path if path in known or path.endswith("-packages")]
    line = f"import site, sys; sys.path.insert(0, {packages_of(folder)!r})"
    line += "".join(f"; site.addsitedir({path!r})" for path in ours) + "\n"
    link = Path(packages_of(folder), "zz_kernwatch_shared.pth")
    if not link.exists() or link.read_text() != line:
        link.write_text(line)


def without_tool_path(toolchain: Toolchain) -> Toolchain:
    """IREE_TOOL_PATH would put another compiler in the place of the one that was asked for."""
    is_set = os.environ.get("IREE_TOOL_PATH")
    return replace(toolchain, variables=(("IREE_TOOL_PATH", ""),)) if is_set else toolchain


def is_path(reference: str) -> bool:
    return "/" in reference or reference.startswith((".", "~"))


def resolve(
    reference: str,
    backend: str = "iree",
    say: Callable[[str], None] = lambda _: None,
    find_links: Sequence[str] = (),
) -> Toolchain:
    """A toolchain by name, a release of the backend's tool, or an environment or its Python.

    For the backend `iree` also a build folder or an `iree-compile`, whose runtime may have to be
    installed.
    """
    if reference == OWN.name:
        return OWN
    if not is_path(reference):
        if toolchain := find(reference):
            _share_packages(_folder(reference))
            return toolchain
        from kernwatch.runner import releases  # It makes its toolchains with this module.

        if (tool := releases.tool_of(backend)) and re.match(r"v?\d+\.\d", reference):
            return releases.tool_toolchain(tool, reference, find_links, say)
        raise InputError(
            f"There is no toolchain {reference!r}. Make it with `kernwatch toolchain create "
            f"{reference} REQUIREMENT...`, or give a release, or a path like ./{reference}."
        )
    path = Path(os.path.expanduser(reference)).absolute()  # noqa: PTH111
    python = path / "bin/python" if path.is_dir() else path
    if python.name.startswith("python") and shutil.which(python):
        return Toolchain(reference, python)
    is_iree = backend == "iree"
    program = (local.find_compiler(path) if is_iree else None) if path.is_dir() else path
    said, fault = _version_of(program) if program else ("", "")
    if program and is_iree and "IREE" in said:
        runtime = _runtime_for(program, said, say, find_links)
        return replace(
            runtime, name=reference, variables=((local.COMPILER_VARIABLE, str(program)),)
        )
    if said.startswith("Python"):
        return Toolchain(reference, python)
    wanted = "a Python environment's folder or its interpreter"
    if is_iree:
        wanted += f", a build folder with {local.COMPILER_PLACES[0]}, or an iree-compile binary"
    fault = fault or f"{python} is not a Python interpreter"
    raise InputError(f"{reference} is no toolchain: {fault}. Give {wanted}.")


def _version_of(program: Path) -> tuple[str, str]:
    """What it says to `--version`, or else why it says nothing."""
    try:
        done = local.ask_version(program)
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", f"cannot run {program} ({getattr(error, 'strerror', 'it does not answer')})"
    if done.returncode:
        last_line = redact_output(done.stderr).strip().rpartition("\n")[2]
        return "", f"`{program} --version` fails ({last_line or f'status {done.returncode}'})"
    return done.stdout, ""


# A local build of IREE.


def runtime_requirement(version: str) -> str:
    """A patch release of IREE's compiler may come without a runtime of its number."""
    major, minor, *_ = version.split(".")
    return f"iree-base-runtime=={major}.{minor}.*,<={version}"


def _runtime_for(
    compiler: Path, said: str, say: Callable[[str], None], find_links: Sequence[str]
) -> Toolchain:
    """The build's own, else that of the release that the compiler states, else the installed."""
    if runtime := local.find_runtime(compiler):
        if local.fits_this_python(runtime):
            return _with_bindings(runtime)
        say(f"The bindings in {runtime} are for another Python than {OWN.python}, so are not used.")
    version = local.stated_versions(said)["iree-compiler"]
    stated = re.fullmatch(r"((\d+\.\d+\.)\d+)(rc\d{8})?", version)
    installed = next(iter(metadata.distributions(name="iree-base-runtime")), None)
    if not stated or (installed and installed.version.startswith(stated[2])):
        return OWN
    name = f"iree-runtime-{stated[1]}"
    try:
        if not find(name):
            say(f"Installing IREE's runtime {stated[1]} into the toolchain {name}, once.")
            create(name, [runtime_requirement(stated[1])], find_links)
    except JobError as error:
        say(f"{error}\nSo the installed runtime is used, which may refuse {compiler}'s modules.")
        return OWN
    return resolve(name)


def _with_bindings(runtime: Path) -> Toolchain:
    """It only links to them, so it follows every rebuild."""
    folder = _folder(f"iree-build-{digest(str(runtime))[:16]}")
    with _locked(folder):
        if not (made := folder / "made").exists():
            venv.create(folder, clear=True, symlinks=True)
            local.link_runtime(runtime, Path(packages_of(folder)))
            made.touch()
        _share_packages(folder)
    return Toolchain(folder.name, folder / "bin/python")


class Toolchains:
    """Which toolchain each backend uses: the user's choice, else where it is installed.

    `pass_env` is the setting of that name, for every worker that is started in one of them.
    """

    def __init__(
        self,
        chosen: Mapping[str, str | Toolchain],
        say: Callable[[str], None],
        pass_env: Collection[str] = (),
    ) -> None:
        self._say, self.pass_env = say, pass_env
        self._known = {}
        for backend, reference in chosen.items():
            get_backend(backend)
            self._known[backend] = (
                resolve(reference, backend, say) if isinstance(reference, str) else reference
            )

    def installed(self, backend: str) -> Toolchain | None:
        if backend not in self._known:
            # Looking for a top-level package does not import it.
            if importlib.util.find_spec(get_backend(backend).module.partition(".")[0]):
                self._known[backend] = OWN
            elif find(backend):
                self._known[backend] = resolve(backend)
        return self._known.get(backend)

    def ensure(self, backend: str) -> Toolchain:
        if toolchain := self.installed(backend):
            return toolchain
        needs = get_backend(backend)
        if not needs.requirements:
            raise JobError(
                f"The {backend} backend needs the Python package {needs.module}; install it."
            )
        self._say(f"Installing {' '.join(needs.requirements)} into the toolchain {backend}, once.")
        self._known[backend] = create(backend, needs.requirements)
        return self._known[backend]


# pip


def run_pip(
    *arguments: str,
    links: Sequence[str],
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    command = [python, "-m", "pip", *arguments, "--no-input"]
    command += [f"--find-links={link}" for link in links]
    environment = {**os.environ, **(variables or {})}
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=environment
    )


def pip_output(done: subprocess.CompletedProcess[str], failure: str) -> str:
    if done.returncode:
        lines = redact_output(done.stderr).splitlines()
        errors = [line for line in lines if not line.startswith("WARNING")]
        raise JobError("\n".join([f"{redact(failure)}:", *errors[-8:]]))
    return done.stdout


def index_versions(package: str, links: Sequence[str], *, pre: bool) -> list[str]:
    """On pip's indexes and at `links`. pip itself skips a page that it cannot read."""
    done = run_pip("index", "versions", "-vv", package, *["--pre"] * pre, links=links)
    for page in _UNREAD_PAGE.findall(done.stdout + done.stderr):
        if not _NOT_ON_INDEX.search(page):
            raise JobError(
                f"pip cannot read {redact(page).rstrip('.')}. Check the network and pip's "
                "settings. With PIP_NO_INDEX=1 it looks only at --find-links."
            )
    return _listed(pip_output(done, f"pip lists no {package}"))


def linked_versions(package: str, links: Sequence[str], python: str = sys.executable) -> list[str]:
    """At `links` alone, each of which must answer."""
    for link in links:
        local = unquote(link.removeprefix("file://")) if link.startswith("file://") else link
        if "://" not in local and not Path(local).expanduser().exists():
            raise JobError(f"There is no file or folder {link}. Check --find-links.")
    arguments = "index", "versions", "-vv", "--pre", "--no-index", package
    # The variable overrules the links in pip's settings.
    done = run_pip(*arguments, links=links, python=python, variables={"PIP_FIND_LINKS": os.devnull})
    if page := _UNREAD_PAGE.search(done.stdout + done.stderr):
        why = redact(page[1]).rstrip(".")
        raise JobError(f"pip cannot read {why}. Check --find-links and the network.")
    return _listed(done.stdout)


def _listed(output: str) -> list[str]:
    names = output.partition("Available versions:")[2].partition("\n")[0]
    return names.replace(",", " ").split()


def _package_of(requirement: str) -> str:
    """Empty for a folder or a repository, whose name is known only after a build."""
    if requirement.endswith(".whl") and "@" not in requirement:
        return canonicalize_name(requirement.rpartition("/")[2].partition("-")[0])
    with suppress(InvalidRequirement):
        return canonicalize_name(Requirement(requirement).name)
    return ""


def _install(toolchain: Toolchain, links: Sequence[str]) -> None:
    """Into an environment that also sees kernwatch's packages."""
    python, requirements = str(toolchain.python), toolchain.requirements
    failure = f"pip could not install {' '.join(requirements)} for the toolchain {toolchain.name}"
    if importlib.util.find_spec("pip") is None:
        subprocess.run([python, "-m", "ensurepip"], capture_output=True, check=False)

    def add(*arguments: str, variables: Mapping[str, str] | None = None) -> None:
        flags = "--upgrade", "--no-compile", "--quiet", *["--pre"] * bool(links)
        done = run_pip(
            "install", *flags, *arguments, links=links, python=python, variables=variables
        )
        pip_output(done, failure)

    if links:  # pip would skip a dead one, and take what its index has.
        linked_versions("pip", links, python)
    tritons = [text for text in requirements if _TRITON.fullmatch(_package_of(text))]
    others = [text for text in requirements if text not in tritons]
    if "torch" in map(_package_of, others):
        add(*others)
    elif others:
        with _own_torch() as (pin, folder):
            path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
            add(*others, pin, variables={"PYTHONPATH": path})
    # pip keeps what is there if the version is the same, although a wheel's content may differ,
    # and a Triton that is kernwatch's own changes with its torch.
    if forced := tritons + [text for text in others if text.endswith(".whl")]:
        add("--no-deps", "--force-reinstall", *forced)


@contextmanager
def _own_torch() -> Iterator[tuple[str, str]]:
    """A pin that keeps a build for another GPU out, and a folder for the front of pip's path.

    The folder describes the installed torch with all its requirements but Triton, which torch needs
    only for `torch.compile`.
    """
    torch = metadata.distribution("torch")
    version = Version(torch.version)
    needs = [text for text in torch.requires or () if not _TRITON.fullmatch(_package_of(text))]
    lines = ["Metadata-Version: 2.1", "Name: torch", f"Version: {version}"]
    with tempfile.TemporaryDirectory(prefix="kernwatch-") as folder:
        (info := Path(folder, f"torch-{version}.dist-info")).mkdir()
        (info / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {n}" for n in needs]))
        # `==` would also take this version with another GPU's suffix.
        yield f"torch==={version}", folder
