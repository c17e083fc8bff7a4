"""What a GPU kernel's assembly says of it. docs/reference/codegen.md describes every key."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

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
        stats["occupancy"], stats["occupancy_limit"] = min(
            occupancy(f["vgpr_count"], f["lds"], f["max_flat_workgroup_size"], granularity)
            for f in functions
        )
    return stats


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
    """PTX has virtual registers only, so it cannot tell registers, spills or occupancy."""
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
