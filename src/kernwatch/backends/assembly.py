"""The hash and statistics of a kernel's assembly. docs/reference/kernels.md has every key."""

import gzip
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from kernwatch.backends import Code
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import digest
from kernwatch.model.occupancy import LDS_GRANULARITY, occupancy

Stats = dict[str, Any]

_AMD_MATRIX = re.compile(r"^\s*(v_(?:s?mfma|s?wmma)\w*)", re.MULTILINE)
_AMD_INSTRUCTION = re.compile(
    r"^\s+(?:[sv]|ds|global|buffer|flat|scratch)_(?!nop|code_end)", re.MULTILINE
)
_PTX_MATRIX = re.compile(
    r"^\s*(?:@\S+\s+)?((?:mma|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)\.[\w.:]+)", re.MULTILINE
)
_PTX_SHARED = re.compile(r"\.shared\s+(?:\.align\s+\d+\s+)?\.[bfsu](\d+)\s+([\w$]+)\[(\d+)\]")


def amd_stats(listing: str, target: str, dynamic_lds: Mapping[str, int]) -> Stats | None:
    """Over several functions: the most registers and LDS, the sum of spills, the fewest waves."""
    functions = _amd_functions(listing, dynamic_lds)
    if not functions:
        return None

    def most(key: str) -> int:
        return max(function.get(key, 0) for function in functions)

    stats: Stats = {
        "dispatches": len(functions),
        "vgprs": most("vgpr_count"),  # Already includes the AGPRs.
        "sgprs": most("sgpr_count"),
        "spills": sum(f.get(f"{kind}gpr_spill_count", 0) for f in functions for kind in "sv"),
        "scratch_bytes": most("private_segment_fixed_size"),
        "lds_bytes": most("lds"),
        "threads": most("max_flat_workgroup_size"),
        "instructions": len(_AMD_INSTRUCTION.findall(listing)),
        **_matrix_stats(_AMD_MATRIX.findall(listing)),
    }
    if granularity := LDS_GRANULARITY.get(target):
        stats["lds_granularity"] = granularity
        stats["occupancy"], stats["occupancy_limit"] = min(_waves(f, target) for f in functions)
    return stats


def _waves(function: Mapping[str, int], target: str) -> tuple[float, str]:
    needs = function["vgpr_count"], function["lds"], function["max_flat_workgroup_size"]
    # Only RDNA states a mode.
    simds = 4 if function.get("workgroup_processor_mode", 1) else 2
    return occupancy(target, *needs, function.get("wavefront_size", 64), simds)


def _amd_functions(listing: str, dynamic_lds: Mapping[str, int]) -> list[dict[str, int]]:
    """The numbers in each function's metadata, and `lds`: what it declares and is launched with."""
    functions = []
    for block in re.findall(r"\.amdgpu_metadata(.*?)\.end_amdgpu_metadata", listing, re.DOTALL):
        for entry in re.split(r"^  - ", block, flags=re.MULTILINE):
            if symbol := re.search(r"\.symbol: *'?(\S+?)\.kd", entry):
                numbers = {key: int(n) for key, n in re.findall(r"\.(\w+): *(\d+)\n", entry)}
                lds = numbers["group_segment_fixed_size"] + dynamic_lds.get(symbol[1], 0)
                functions.append(numbers | {"lds": lds})
    return functions


def ptx_stats(listing: str, dynamic_lds: Mapping[str, int]) -> Stats | None:
    """PTX has virtual registers only, and so shows no registers, spills or occupancy."""
    modules = re.split(r"^\.version\s", listing, flags=re.MULTILINE)
    lds = [size for module in modules for size in _ptx_shared(module, dynamic_lds)]
    if not lds:
        return None
    shapes = re.findall(r"^\s*\.(?:max|req)ntid\s+([\d, ]+)", listing, re.MULTILINE)
    return {
        "dispatches": len(lds),
        "vgprs": None,
        "spills": None,
        "lds_bytes": max(lds),
        "threads": max((prod(map(int, shape.split(","))) for shape in shapes), default=None),
        "instructions": len(re.findall(r"^\s*[a-z@][^\n:]*(?:::[^\n]*)?;", listing, re.MULTILINE)),
        **_matrix_stats(_PTX_MATRIX.findall(listing)),
    }


def _ptx_shared(module: str, dynamic_lds: Mapping[str, int]) -> Iterator[int]:
    """For each function, the arrays that it names and what it is launched with."""
    sizes = {name: int(bits) // 8 * int(count) for bits, name, count in _PTX_SHARED.findall(module)}
    for name, body in re.findall(r"\.entry\s+([\w$]+)(.*?)(?=\.entry\s|\Z)", module, re.DOTALL):
        used = sizes.keys() & re.findall(r"[\w$]+", body)
        yield sum(sizes[array] for array in used) + dynamic_lds.get(name, 0)


def _matrix_stats(opcodes: list[str]) -> Stats:
    commonest = Counter(opcodes).most_common(1)
    return {
        "matrix_instructions": len(opcodes),
        "matrix_kind": commonest[0][0] if commonest else None,
    }


ASSEMBLY_FILE = "assembly.txt.gz"

_COMMENT = {"amd": ";", "nvidia": "//", "cpu": "# "}
_STAMP = re.compile(
    r"\.(ident|file|loc|version|amdgcn_target|amdhsa_code_object_version|cfi_\w+)\b"
)
_DEBUG_SECTION = re.compile(r"\.section\s+\.debug_")
_DISPATCH_NAME = re.compile(r"\w+_dispatch_(\d+)\w*")


def save(
    listing: str, launches: object, target: str, folder: Path, dynamic_lds: Mapping[str, int]
) -> Code:
    """Save a kernel's assembly in its folder, and describe it.

    `launches` is hashed with it. `dynamic_lds` has the bytes that a function gets at its launch.
    """
    write_compressed(folder / ASSEMBLY_FILE, listing.encode())
    vendor, stats = vendor_of(target), None
    if vendor == "amd":
        stats = amd_stats(listing, target, dynamic_lds)
    elif vendor == "nvidia":
        stats = ptx_stats(listing, dynamic_lds)
    return Code(digest(_instructions(listing, _COMMENT[vendor]), launches), stats)


def with_stats(code: Code, more: Stats) -> Code:
    """Add what only the backend knows. CPU code has no statistics, and gets none."""
    return replace(code, stats=code.stats and code.stats | more)


def write_compressed(path: Path, content: bytes) -> None:
    path.write_bytes(gzip.compress(content, 5, mtime=0))


def _instructions(listing: str, comment: str) -> list[str]:
    """The lines that decide what runs: no comments, version stamps, debug data or metadata."""
    code = re.sub(r"\.amdgpu_metadata.*?\.end_amdgpu_metadata", "", listing, flags=re.DOTALL)
    lines, in_debug_section = [], False
    for raw in _DISPATCH_NAME.sub(r"dispatch_\1", code).splitlines():
        line = " ".join(raw.partition(comment)[0].split())
        if line.startswith((".section", ".text")):
            in_debug_section = bool(_DEBUG_SECTION.match(line))
        if line and not in_debug_section and not _STAMP.match(line):
            lines.append(line)
    return lines + re.findall(r"\.max_flat_workgroup_size: *\d+", listing)
