"""How many waves of a kernel fit on each SIMD of an AMD compute unit."""

from collections.abc import Mapping
from math import ceil
from typing import Any

Stats = Mapping[str, Any]

# The bytes in which LDS is allocated. A compute unit has 128 such blocks.
LDS_GRANULARITY = {"gfx90a": 512, "gfx942": 512, "gfx950": 1280}
_LDS_BLOCKS = 128
_REGISTERS = 512
# Rounding LDS up to whole blocks costs at most one workgroup of three.
_LEAST_KEPT = 2 / 3


def occupancy(vgprs: int, lds_bytes: int, threads: int, granularity: int) -> tuple[float, str]:
    """Waves for each SIMD, and what limits them. A compute unit has 4 SIMDs of up to 8 waves."""
    waves_in_group = ceil(threads / 64)
    by_registers = min(8, _REGISTERS // max(8, ceil(vgprs / 8) * 8))
    groups = 4 * by_registers // waves_in_group
    limit = "registers" if by_registers < 8 else "hardware"
    if lds_bytes and (by_lds := _LDS_BLOCKS // ceil(lds_bytes / granularity)) < groups:
        groups, limit = by_lds, "lds"
    return groups * waves_in_group / 4, limit


def is_unrounded(stats: Stats) -> bool:
    """Whether its occupancy was worked out from the bytes of LDS, and so may be too high."""
    return "occupancy" in stats and "lds_granularity" not in stats


def comparable(base: Stats, head: Stats) -> tuple[Stats, Stats]:
    """Two builds for one target, with LDS rounded up on both sides if it is on one."""
    return _rounded_like(base, head), _rounded_like(head, base)


def _rounded_like(stats: Stats, other: Stats) -> Stats:
    granularity = other.get("lds_granularity", 0)
    if not is_unrounded(stats) or granularity not in LDS_GRANULARITY.values():
        return stats
    try:
        if stats["dispatches"] == 1:
            needs = stats["vgprs"], stats["lds_bytes"], stats["threads"]
            waves, limit = occupancy(*needs, granularity)
            return {**stats, "occupancy": waves, "occupancy_limit": limit}
        # The figures of each dispatch were not kept, so a gap that rounding can explain is none.
        if stats["lds_bytes"] and _LEAST_KEPT <= other["occupancy"] / stats["occupancy"] < 1:
            return {**stats, "occupancy": other["occupancy"]}
    except (KeyError, TypeError, ValueError, ArithmeticError):
        pass  # An imported run file may hold anything.
    return stats
