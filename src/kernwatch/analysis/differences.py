"""What differs between two results besides their times: tools, the machine, and the code.

A backend records a tool's version under its name. `NAME-commit` is the revision that it was built
from, `NAME-files` a hash of a local build, and `NAME-channel` marks a nightly release.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import prod
from typing import Any, Literal

import pandas as pd

from kernwatch.analysis.grid import Grid
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.occupancy import LDS_GRANULARITY, comparable

Versions = Mapping[str, str]
# The statistics of compiled code.
Stats = Mapping[str, Any]

_DRIVER = "driver"
_COMMIT, _FILES, _CHANNEL = "-commit", "-files", "-channel"
# Also inside a version, as in 3.6.0+git1234abcd.
_REVISION = re.compile(r"[0-9a-f]{7,}")


@dataclass(frozen=True)
class Difference:
    kind: Literal["tool", "driver", "card", "source", "spec", "flags"]
    # Of a tool or the driver; a card has only its `new` name.
    name: str = ""
    old: str = ""
    new: str = ""
    # Whether it is a tool of the project's own, or a user's kernel file: the commits change those.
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
    tools, own = set[str](), set[str]()
    commits, builds = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for commit, versions in (*_setups(grid), *(_setups(past) if past else ())):
        for name, version in versions.items():
            tools.add(tool := _tool_of(name, versions))
            if name == tool + _FILES:
                commits[tool].add(commit)
                builds[tool].add(version)
            elif _names_commit(version, commit):
                own.add(tool)
    own |= {tool for tool in tools for pattern in settings.own_tools if fnmatchcase(tool, pattern)}
    own |= {tool for tool in builds if 2 * (len(builds[tool]) - 1) >= len(commits[tool]) - 1 > 0}
    return replace(grid, own_tools=frozenset(own))


def _setups(grid: Grid) -> Iterator[tuple[str, Versions]]:
    for commit, setups in zip(grid.points["commit"], grid.setup.T, strict=True):
        yield from ((commit, grid.names[code]) for code in pd.unique(setups).tolist() if code)


def _tool_of(name: str, versions: Versions) -> str:
    stems = (name.removesuffix(end) for end in (_COMMIT, _FILES, _CHANNEL) if name.endswith(end))
    return next((stem for stem in stems if stem in versions), name)


def _names_commit(version: str, commit: str) -> bool:
    """Either SHA may be short."""
    return any(commit.startswith(own[: len(commit)]) for own in _REVISION.findall(version))


# Whether a kernel's code got worse, from its statistics alone.


# docs/reference/thresholds.md states when code counts as worse.
MANY_SPILLS = 16
ENOUGH_WAVES = 4
"""With this many waves on a SIMD, more hide little more latency."""
_WAVES_KEPT = 2 / 3
# Compute units × SIMDs × threads in a wave. Statistics name no target, so an MI355X and a
# Radeon RX 7900 XTX stand for the targets that have their granularity of LDS.
_THREADS_FOR_ONE_WAVE_EACH: dict[float | None, int] = {
    LDS_GRANULARITY["gfx950"]: 256 * 4 * 64,
    LDS_GRANULARITY["gfx1100"]: 96 * 2 * 32,
}
_THREADS_ON_MI300X = 304 * 4 * 64


def number(stats: Stats, key: str) -> float | None:
    """None where it is not known. An imported run file may hold anything."""
    value = stats.get(key)
    return value if isinstance(value, int | float) and 0 <= value < 1 << 62 else None


def fault_of(base: Stats, head: Stats) -> str | None:
    """The statistic that got worse, the most serious first; None if `head` is no worse."""
    had, has = (number(side, "matrix_instructions") for side in (base, head))
    if had and has == 0:
        return "matrix_instructions"
    if had == 0 and has:
        return None  # They gain far more than the registers that they take can cost.
    if _more_spills(base, head):
        return "spills"
    fewer = _fewer_waves(*comparable(base, head))
    return "occupancy" if fewer and not _traded(base, head) else None


def _more_spills(base: Stats, head: Stats) -> bool:
    old, new = _costly_spills(base), _costly_spills(head)
    if old is None or not new:
        return False
    return old == 0 or new >= max(2 * old, old + MANY_SPILLS)


def _costly_spills(stats: Stats) -> float | None:
    """A few that take no scratch memory have only moved to other registers."""
    spills = number(stats, "spills")
    cheap = spills and spills < MANY_SPILLS and number(stats, "scratch_bytes") == 0
    return 0 if cheap else spills


def _fewer_waves(base: Stats, head: Stats) -> bool:
    old, new = (number(side, "occupancy") for side in (base, head))
    if not old or new is None or new >= ENOUGH_WAVES or new > _WAVES_KEPT * old:
        return False
    workgroups, threads = number(head, "workgroups"), number(head, "threads")
    full = _THREADS_FOR_ONE_WAVE_EACH.get(number(head, "lds_granularity"), _THREADS_ON_MI300X)
    return not (workgroups and threads) or workgroups * threads > new * full


def _traded(base: Stats, head: Stats) -> bool:
    """Whether the compiler spent the waves on purpose: on another plan, or on fewer spills."""
    if any(base.get(key) != head.get(key) for key in ("pipeline", "matrix_kind")):
        return True
    if any(_area(head.get(key)) > _area(base.get(key)) for key in ("tile", "reduction_tile")):
        return True
    return _more_spills(head, base)


def _area(tile: object) -> int:
    return prod(map(int, re.findall(r"[0-9]{1,9}", str(tile))))
