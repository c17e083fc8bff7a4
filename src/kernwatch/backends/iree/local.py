"""An IREE that is no wheel: a CMake build folder, an installation, or a bare `iree-compile`."""

import os
import re
import subprocess
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from kernwatch.backends.content import content_hash

# Gives a worker its compiler. IREE_TOOL_PATH would take only one that is named iree-compile.
COMPILER_VARIABLE = "_IREE_COMPILE"

# Each is the place in a build folder, then in what `cmake --install` makes.
COMPILER_PLACES = ("tools/iree-compile", "bin/iree-compile", "iree-compile")
_RUNTIME_PLACES = ("runtime/bindings/python/iree", "python_packages/iree_runtime/iree")
_LOADED = re.compile(r"(?:calling init|initialize program): (.+)")
_COMPILER_PART = re.compile("iree|mlir|llvm", re.IGNORECASE)


def find_compiler(folder: Path) -> Path | None:
    return next((folder / place for place in COMPILER_PLACES if (folder / place).is_file()), None)


def find_runtime(compiler: Path) -> Path | None:
    """The folder `iree` of the Python bindings that were built with the compiler."""
    real = compiler.resolve()
    # A compiler of another name was put aside, and the bindings have been rebuilt since.
    folders = (
        real.parent.parent / place for place in _RUNTIME_PLACES * (real.name == "iree-compile")
    )
    return next(
        (folder for folder in folders if any(folder.glob("_runtime_libs/_runtime.*"))), None
    )


def fits_this_python(runtime: Path) -> bool:
    return any((runtime / f"_runtime_libs/_runtime{end}").exists() for end in EXTENSION_SUFFIXES)


def link_runtime(runtime: Path, packages: Path) -> None:
    """Makes the bindings part of an environment, given its folder of packages.

    PYTHONPATH would not do: a build's `_runtime_libs` has no `__init__.py`, so Python would take
    the wheel's in its place.
    """
    (libraries := packages / "iree/_runtime_libs").mkdir(parents=True)
    (libraries / "__init__.py").write_text(f"__path__ = [{str(runtime / libraries.name)!r}]\n")
    for name in ("runtime", "_runtime"):
        (packages / "iree" / name).symlink_to(runtime / name)


def ask_version(tool: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [tool, "--version"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | variables,
        timeout=120,
    )


def stated_versions(said: str) -> dict[str, str]:
    """From the output of `--version`. A build from source may state nothing."""
    stated = re.search(r"IREE compiler version (\d\S*)(?: @ ([0-9a-f]{40}))?", said)
    version, commit = stated.groups() if stated else ("unversioned", None)
    return {"iree-compiler": version} | ({"iree-compiler-commit": commit} if commit else {})


def compiler_hash(compiler: Path) -> str:
    """`iree-compile` is a small front for libIREECompiler.so, and may be a script that runs one.

    So glibc's loader is asked which files it loads. Where it names none, those nearby count.
    """
    traced = map(Path, _LOADED.findall(ask_version(compiler, LD_DEBUG="libs").stderr))
    parts = [file for file in traced if _COMPILER_PART.search(file.name) and file.is_file()]
    folder = compiler.resolve().parent
    nearby = [*folder.glob("libIREECompiler*"), *folder.parent.glob("lib*/libIREECompiler*")]
    return content_hash([compiler, *(parts or nearby)])
