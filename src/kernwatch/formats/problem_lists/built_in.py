"""The workloads of public models that come with kernwatch, in `kernels/workloads/`."""

import tomllib
from dataclasses import replace
from functools import cache
from typing import Any

from kernwatch import paths
from kernwatch.errors import unknown
from kernwatch.formats.problem_lists import read_problem_list
from kernwatch.formats.problem_lists.listed import ProblemList
from kernwatch.model.workload import Step

_FOLDER = paths.KERNELS / "workloads"


@cache
def _index() -> dict[str, dict[str, Any]]:
    return tomllib.loads((_FOLDER / "workloads.toml").read_text(encoding="utf-8"))


def built_in_names() -> list[str]:
    return list(_index())


def read_built_in(name: str) -> tuple[ProblemList, str]:
    """Its problems, and what one pass over them is called, such as `token`."""
    if name not in _index():
        raise unknown("built-in workload", name, _index())
    entry = _index()[name]
    listed = read_problem_list(_FOLDER / entry["file"], Step(**entry.get("step", {})))
    return replace(listed, notes=(entry["note"], *listed.notes)), entry["unit"]
