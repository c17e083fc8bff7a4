"""How many waves of a kernel fit on each SIMD of an AMD GPU, by the rules of LLVM's backend."""

from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

Stats = Mapping[str, Any]


class _Limits(NamedTuple):
    # For each SIMD.
    waves: int
    # Vector registers for each of 64 lanes, and how many of them are allocated at a time.
    registers: int
    register_granularity: int
    # The bytes in which LDS is allocated.
    lds_granularity: int


_CDNA_LIMITS = {
    **dict.fromkeys(("gfx90a", "gfx942"), _Limits(8, 512, 8, 512)),
    "gfx950": _Limits(8, 512, 8, 1280),
}
# A kernel asks for LDS in 512 bytes, but RDNA allocates 1,024: ROCm/rocm-libraries pull 10078.
RDNA_LIMITS = {
    **dict.fromkeys(("gfx1103", "gfx1150"), _Limits(16, 512, 8, 1024)),
    **dict.fromkeys(
        ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"), _Limits(16, 768, 12, 1024)
    ),
}
_LIMITS = _CDNA_LIMITS | RDNA_LIMITS
LDS_GRANULARITY = {target: limits.lds_granularity for target, limits in _LIMITS.items()}
_LDS_BLOCKS_FOR_EACH_SIMD = 32
# Rounding LDS up to whole blocks costs at most one workgroup of three.
_LEAST_KEPT = 2 / 3


def occupancy(
    target: str, vgprs: int, lds_bytes: int, threads: int, wave_size: int = 64, simds: int = 4
) -> tuple[float, str]:
    """Waves for each SIMD, and what limits them.

    `simds` hold a workgroup and share their LDS: the 4 of a CDNA compute unit or of an RDNA
    workgroup processor, or 2 in RDNA's CU mode.
    """
    limits, waves_in_group = _LIMITS[target], ceil(threads / wave_size)
    # A wave of 32 takes half the room, so it has twice the registers, in steps twice as large.
    blocks = max(1, ceil(vgprs / (limits.register_granularity * 64 // wave_size)))
    by_registers = min(limits.waves, limits.registers // limits.register_granularity // blocks)
    groups = simds * by_registers // waves_in_group
    limit = "registers" if by_registers < limits.waves else "hardware"
    if lds_blocks := ceil(lds_bytes / limits.lds_granularity):
        by_lds = simds * _LDS_BLOCKS_FOR_EACH_SIMD // lds_blocks
        groups, limit = (by_lds, "lds") if by_lds < groups else (groups, limit)
    return groups * waves_in_group / simds, limit


def is_unrounded(stats: Stats) -> bool:
    """Whether its occupancy was worked out from the bytes of LDS, and so may be too high."""
    return "occupancy" in stats and "lds_granularity" not in stats


def comparable(base: Stats, head: Stats) -> tuple[Stats, Stats]:
    """Two builds for one target, with LDS rounded up on both sides if it is on one."""
    return _rounded_like(base, head), _rounded_like(head, base)


def _rounded_like(stats: Stats, other: Stats) -> Stats:
    # Only CDNA was ever left unrounded, and its targets differ in nothing else.
    granularity = other.get("lds_granularity")
    target = next((own for own in _CDNA_LIMITS if LDS_GRANULARITY[own] == granularity), None)
    if not is_unrounded(stats) or target is None:
        return stats
    try:
        if stats["dispatches"] == 1:
            needs = stats["vgprs"], stats["lds_bytes"], stats["threads"]
            waves, limit = occupancy(target, *needs)
            return {**stats, "occupancy": waves, "occupancy_limit": limit}
        # The figures of each dispatch were not kept, so a gap that rounding can explain is none.
        if stats["lds_bytes"] and _LEAST_KEPT <= other["occupancy"] / stats["occupancy"] < 1:
            return {**stats, "occupancy": other["occupancy"]}
    except (KeyError, TypeError, ValueError, ArithmeticError):
        pass  # An imported run file may hold anything.
    return stats
