"""Where kernwatch's files are, in a checkout and in an installed wheel."""

import os
from pathlib import Path

from kernwatch.errors import JobError

PACKAGE = Path(__file__).resolve().parent
IN_CHECKOUT = not (PACKAGE / "_bundled").is_dir()

# The folder that holds app.py, pages/, kernels/ and data/.
ROOT = PACKAGE.parents[1] if IN_CHECKOUT else PACKAGE / "_bundled"
KERNELS = ROOT / "kernels"
DATA = ROOT / "data"


def _user_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).absolute() / "kernwatch"


def cache_folder() -> Path:
    """Builds, toolchains and computed alerts: everything here can be made again."""
    return _user_folder("XDG_CACHE_HOME", ".cache")


def config_folder() -> Path:
    return _user_folder("XDG_CONFIG_HOME", ".config")


def default_store() -> Path:
    folder = DATA if IN_CHECKOUT else _user_folder("XDG_DATA_HOME", ".local/share")
    return folder / "kernwatch.duckdb"


def in_workspace(file: Path) -> bool:
    """Whether it is in a GitHub workflow's workspace, which each checkout step cleans."""
    workspace = os.environ.get("GITHUB_WORKSPACE")
    return bool(workspace and file.resolve().is_relative_to(Path(workspace).resolve()))


def require_writable(file: Path) -> None:
    """Asked before a long job, so that it does not end with nowhere to write."""
    folder = next(path for path in file.absolute().parents if path.exists())
    if file.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise JobError(f"Cannot write {file}. Give a file in a folder that you may write to.")
