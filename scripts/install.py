"""Make `.venv` and install kernwatch into it, with the right torch for this machine.

A ROCm or CUDA torch in `.venv`, or in the Python that runs this script, is used as it is.
Otherwise the tested torch is installed: its ROCm build on a host with /dev/kfd.
Where ROCm is installed, its amdsmi is added, for the cards' clocks, temperature and power.
"""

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
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
AMD_DRIVER = Path("/dev/kfd")
ROCM_INDEX = os.environ.get("KERNWATCH_ROCM_INDEX", "https://download.pytorch.org/whl/rocm7.2")

# Reads torch's version file, since importing torch is slow and may need a driver.
_PROBE = """
import importlib.metadata, importlib.util, json, os, runpy
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
facts = runpy.run_path(os.path.join(folder, "version.py"))
build = "rocm" if facts.get("hip") else "cuda" if facts.get("cuda") else "cpu"
print(json.dumps([build, importlib.metadata.version("torch")]))
"""


class Torch(NamedTuple):
    build: str
    version: str


def find_torch(python: Path) -> "Torch | None":
    done = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True)
    return None if done.returncode else Torch(*json.loads(done.stdout))


def pip(python: Path, *arguments: str) -> None:
    if subprocess.run([python, "-m", "pip", *arguments], cwd=CHECKOUT).returncode:
        sys.exit("pip failed; its message is above. docs/measuring.md covers ROCm builds of torch.")


def require_supported(torch: Torch, python: Path) -> Torch:
    """pip would report only a conflict."""
    (oldest,) = re.findall(r'"torch>=([\d.]+)"', (CHECKOUT / "pyproject.toml").read_text())
    has, needs = (
        [int(n) for n in re.findall(r"\d+", text)[:2]] for text in (torch.version, oldest)
    )
    if has < needs:
        sys.exit(
            f"{python} has torch {torch.version}, and kernwatch needs {oldest} or later. Upgrade "
            "it, or delete .venv and name a Python without torch: make install PYTHON=..."
        )
    return torch


def share_packages(environment: Path) -> None:
    """Let the environment see this Python's packages, behind its own."""
    ours = [*site.getsitepackages(), site.getusersitepackages()]
    line = "import site" + "".join(f"; site.addsitedir({path!r})" for path in ours)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(environment)})
    Path(packages, "zz_user_torch.pth").write_text(line + "\n")


def provide_torch(environment: Path, tested: str) -> "Torch | None":
    """The GPU build that the environment now has, or None if pip is to install the default one."""
    python, on_amd = environment / "bin/python", AMD_DRIVER.exists()
    usable = ("rocm",) if on_amd else ("rocm", "cuda")
    own = find_torch(python)
    if own and own.build in usable:
        return require_supported(own, python)
    if own and own.build == "cuda":
        sys.exit(
            f"{environment} has a CUDA torch, and this machine has an AMD GPU. Delete that folder "
            "and run `make install` again."
        )
    users = find_torch(Path(sys.executable))
    if users and users.build in usable:
        require_supported(users, Path(sys.executable))
        if own:
            pip(python, "uninstall", "--yes", "torch")
        share_packages(environment)
        return users
    if not on_amd:
        return None
    # Only this exact build will do, whatever other indexes pip is set up with.
    build = ROCM_INDEX.rstrip("/").rpartition("/")[2]
    pip(python, "install", f"torch=={tested}+{build}", "--index-url", ROCM_INDEX)
    return Torch("rocm", f"{tested}+{build}")


def provide_amdsmi(python: Path) -> None:
    """It has to match ROCm's own library, so it comes from there. Measuring works without it."""
    source = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "share/amd_smi")
    if not source.is_dir():
        return
    run_pip = [python, "-m", "pip", "--quiet"]
    try:
        # pip builds inside the folder, and ROCm's belongs to root.
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(source, Path(scratch, source.name))
            subprocess.run([*run_pip, "install", copy], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Cannot install amdsmi from {source}, so there will be no telemetry: {error}")
        return
    # ROCm's torch imports amdsmi, and one that cannot load its library can break that import.
    if subprocess.run([python, "-c", "import torch, amdsmi"]).returncode:
        subprocess.run([*run_pip, "uninstall", "--yes", "amdsmi"])
        print(f"amdsmi from {source} does not load beside this torch; there will be no telemetry.")
    else:
        print(f"Installed amdsmi from {source}.")


def install(environment: Path) -> None:
    python = environment / "bin/python"
    if not (environment / "bin/pip").exists():
        venv.create(environment, with_pip=True, symlinks=True)
        # The pip that comes with Python 3.11 takes twice as long to read an index.
        pip(python, "install", "--quiet", "--upgrade", "--constraint", "constraints.txt", "pip")
    constraints = (CHECKOUT / "constraints.txt").read_text()
    (tested,) = re.findall(r"^torch==(\S+)", constraints, re.MULTILINE)
    if kept := provide_torch(environment, tested):
        print(f"Using torch {kept.version}, a {kept.build} build.", flush=True)
        constraints = constraints.replace(f"torch=={tested}", f"torch=={kept.version}")
    print(f"Installing kernwatch into {environment}; the first time takes minutes.", flush=True)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write(constraints)
        file.flush()
        # The Makefile compiles the bytecode, on every core.
        options = "--quiet", "--no-compile", "--constraint", file.name
        pip(python, "install", *options, "--editable", ".[dev]")
    provide_amdsmi(python)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("kernwatch needs Python 3.11 or later. Name one: make install PYTHON=python3.12")
    install(CHECKOUT / ".venv")
