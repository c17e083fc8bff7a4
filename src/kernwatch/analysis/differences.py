"""What differs between two results besides their times, and whether the commits explain it.

A backend records a tool's version under its name. `NAME-commit` is the revision that it was built
from, `NAME-files` a hash of a local build, and `NAME-channel` marks a nightly release.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

import pandas as pd

from kernwatch.analysis.grid import Grid
from kernwatch.model.alert import AlertSettings

Versions = Mapping[str, str]

_DRIVER = "driver"
_COMMIT, _FILES, _CHANNEL = "-commit", "-files", "-channel"
# Also inside a version, as in 3.6.0+git1234abcd.
_REVISION = re.compile(r"[0-9a-f]{7,}")


@dataclass(frozen=True)
class Difference:
    kind: Literal["tool", "driver", "card", "source", "flags"]
    # Of a tool or the driver; a card has only its `new` name.
    name: str = ""
    old: str = ""
    new: str = ""
    # Whether it is a tool of the project's own, so that the commits changed it.
    own: bool = False

    @property
    def of_machine(self) -> bool:
        """Then it cannot have changed the compiled code."""
        return self.kind in ("driver", "card")


def version_differences(grid: Grid, base_setup: int, head_setup: int) -> Iterator[Difference]:
    """A tool's revision is left out if its version changed too."""
    base, head = (grid.names.get(setup, {}) for setup in (base_setup, head_setup))
    changed = [name for name in base if name in head and base[name] != head[name]]
    for name in changed:
        tool, old, new = _tool_of(name, head), base[name], head[name]
        if name == _DRIVER:
            yield Difference("driver", name, old, new)
        elif name != tool + _COMMIT:
            yield Difference("tool", name, old, new, tool in grid.own_tools)
        elif tool not in changed:
            yield Difference("tool", name, old[:12], new[:12], tool in grid.own_tools)


def with_own_tools(grid: Grid, settings: AlertSettings, past: Grid | None = None) -> Grid:
    """A tool is the project's own if the settings say so, or the runs show it.

    They do if its revision is a run's commit, or if it is a local build that most commits rebuilt.
    """
    own: set[str] = set()
    commits, builds = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for commit, versions in (*_setups(grid), *(_setups(past) if past else ())):
        for name, version in versions.items():
            tool = _tool_of(name, versions)
            if name == tool + _FILES:
                commits[tool].add(commit)
                builds[tool].add(version)
            elif _matches(tool, settings.own_tools) or _names_commit(version, commit):
                own.add(tool)
    own |= {tool for tool in builds if 2 * (len(builds[tool]) - 1) >= len(commits[tool]) - 1 > 0}
    return replace(grid, own_tools=frozenset(own))


def _setups(grid: Grid) -> Iterator[tuple[str, Versions]]:
    for commit, setups in zip(grid.points["commit"], grid.setup.T, strict=True):
        yield from ((commit, grid.names[code]) for code in pd.unique(setups).tolist() if code)


def _tool_of(name: str, versions: Versions) -> str:
    stems = (name.removesuffix(end) for end in (_COMMIT, _FILES, _CHANNEL) if name.endswith(end))
    return next((stem for stem in stems if stem in versions), name)


def _matches(tool: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(tool, pattern) for pattern in patterns)


def _names_commit(version: str, commit: str) -> bool:
    """Either SHA may be short."""
    return any(commit.startswith(own[: len(commit)]) for own in _REVISION.findall(version))
