"""Choosing a torch release's wheel of the same kind as the installed one: CPU, CUDA or ROCm."""

import platform
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from kernwatch.errors import JobError

INDEX = "https://download.pytorch.org/whl"
# By the start of the label in 2.10.0+cu128.
_LABELS = {"cpu": "CPU", "cu": "CUDA", "rocm": "ROCm", "xpu": "XPU"}


def kind_in(path: Sequence[str]) -> str:
    """Of the torch in these folders. Importing it would be slow, and may need a driver."""
    files = (Path(folder, "torch/version.py") for folder in path)
    text = next((file.read_text() for file in files if file.exists()), "")
    for name, kind in (("hip", "ROCm"), ("cuda", "CUDA"), ("xpu", "XPU")):
        if re.search(rf"^{name}\b.*= *['\"]\d", text, re.MULTILINE):
            return kind
    return "CPU"


def choose_build(release: str, listed: Sequence[str]) -> str:
    """Among the versions that pip lists: the installed torch's own label, or else the newest."""
    kind, own = kind_in(sys.path), Version(metadata.version("torch")).local
    builds = [build for build in map(Version, listed) if build.public == release]
    if fitting := [build for build in builds if _may_be(kind, build.local)]:
        return str(max(fitting, key=lambda build: (build.local == own, build)))
    raise no_build(release, f"pip finds only other kinds: {', '.join(map(str, builds))}")


def no_build(release: str, found: str) -> JobError:
    kind = kind_in(sys.path)
    folder = {"CPU": "cpu", "CUDA": "cuXYZ", "ROCm": "rocmX.Y", "XPU": "xpu"}[kind]
    return JobError(
        f"The installed torch is a {kind} build, and times of another kind would not compare. Of "
        f"torch {release}, {found}. Give pip an index with its {kind} build, as in "
        f"PIP_EXTRA_INDEX_URL={INDEX}/{folder}, or --find-links."
    )


def _may_be(kind: str, label: str | None) -> bool:
    """PyPI's wheels have no label. They are for CUDA on x86-64 Linux, and vary elsewhere."""
    if label:
        return any(label.startswith(start) and kind == own for start, own in _LABELS.items())
    is_cuda = (sys.platform, platform.machine()) == ("linux", "x86_64")
    return kind == "CUDA" or (kind == "CPU" and not is_cuda)
