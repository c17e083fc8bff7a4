"""Toolchains: the Python environments in which backends' workers run.

A toolchain that kernwatch makes holds only its own requirements. It sees the packages of
kernwatch's environment behind them, so the user's ROCm or CUDA torch is shared, never replaced.
"""

import importlib.util
import json
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from kernwatch import flock, paths
from kernwatch.backends.registry import get_backend
from kernwatch.collect import pip
from kernwatch.errors import InputError, JobError

# Written last, so that an interrupted installation is not taken for a toolchain.
_RECEIPT = "kernwatch-toolchain.json"


@dataclass(frozen=True)
class Toolchain:
    name: str
    python: Path
    requirements: tuple[str, ...] = ()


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
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (lock := folder.with_name(f".{name}.lock")).open("w") as file:
        flock.lock(file.fileno(), lock, wait=True)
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
        (folder / _RECEIPT).write_text(json.dumps({"requirements": list(requirements)}))
    return toolchain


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
    return any(True for _ in own) and "torch" not in map(pip.package_of, requirements)


def _share_packages(folder: Path) -> None:
    """Done at each use: the cache outlives the environment that first made the toolchain."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    ours = [path for path in sys.path if path in known or path.endswith("-packages")]
    line = "import site" + "".join(f"; site.addsitedir({path!r})" for path in ours) + "\n"
    link = Path(packages_of(folder), "zz_kernwatch_shared.pth")
    if not link.exists() or link.read_text() != line:
        link.write_text(line)


def _install(toolchain: Toolchain, find_links: Sequence[str]) -> None:
    python = str(toolchain.python)
    if importlib.util.find_spec("pip") is None:
        subprocess.run([python, "-m", "ensurepip"], capture_output=True, check=False)
    asked = " ".join(toolchain.requirements)
    failure = f"pip could not install {asked} for the toolchain {toolchain.name}"
    pip.install(python, toolchain.requirements, find_links, failure)


def resolve(reference: str) -> Toolchain:
    """A toolchain by name, or the user's own: an environment's folder or its Python."""
    if reference == OWN.name:
        return OWN
    if "/" not in reference and not reference.startswith("."):
        if toolchain := find(reference):
            _share_packages(_folder(reference))
            return toolchain
        raise InputError(
            f"There is no toolchain {reference!r}. Make it with `kernwatch toolchain create "
            f"{reference} REQUIREMENT...`, or give an environment's path, as in ./{reference}."
        )
    path = Path(reference).expanduser().absolute()
    python = path / "bin/python" if path.is_dir() else path
    if shutil.which(python) is None:
        raise InputError(f"{reference} is no toolchain: {python} is not a Python interpreter.")
    return Toolchain(reference, python)


class Toolchains:
    """Which toolchain each backend uses: the user's choice, else where it is installed."""

    def __init__(self, chosen: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._say = say
        self._known = {}
        for backend, reference in chosen.items():
            get_backend(backend)
            self._known[backend] = resolve(str(reference))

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
