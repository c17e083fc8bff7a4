"""A variant's settings: checking those that it names, and choosing the rest.

`kernels/variants/triton.toml` includes ROCm Triton's GEMM and attention configurations for AMD.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kernwatch.backends import Unsupported
from kernwatch.model.device import vendor_of
from kernwatch.model.dtypes import DTYPES, FP8
from kernwatch.ops import Attention, Gemm

VARIANT_KEYS = ("tile", "stages", "warps", "split_k", "waves_per_eu")

_CHOICES = {
    "stages": range(1, 11),
    "warps": (1, 2, 4, 8, 16),
    "split_k": range(1, 65),
    "waves_per_eu": range(9),
}
_TILE_SIZES = ("16", "32", "64", "128", "256", "512")
# The most shared memory (LDS) for one program, in KiB. Other targets have 64.
_SHARED_KIB = {
    **dict.fromkeys(("sm_80", "sm_87"), 163),
    **dict.fromkeys(("sm_86", "sm_89", "sm_120", "sm_121"), 99),
    **dict.fromkeys(("sm_90", "sm_100", "sm_103", "sm_110"), 227),
    "sm_70": 96,
    "gfx950": 160,
}
# A build serves every card of a target, so defaults suit its best-known one.
_COMPUTE_UNITS = {"sm_90": 132, "gfx90a": 104, "gfx942": 304, "gfx950": 256}
# GEMM tiles, each with a rough speed relative to the best.
_GEMM_TILES = {(128, 256): 1.0, (128, 128): 0.85, (64, 128): 0.65, (64, 64): 0.5}


@dataclass(frozen=True)
class TritonSettings:
    tile: tuple[int, ...]
    stages: int
    warps: int
    split_k: int = 1
    # 0 leaves it to the compiler.
    waves_per_eu: int = 0


def shared_memory_limit(target: str) -> int:
    return 1024 * _SHARED_KIB.get(target, 64)


def warp_size(target: str) -> int:
    return 64 if re.fullmatch(r"gfx\w{3}", target) else 32


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def padded(size: int, least: int = 16) -> int:
    """Triton's tiles have sides that are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def least_depth(dtype: str) -> int:
    """The shortest sum that a matrix instruction takes."""
    return 32 if DTYPES[dtype].bits == 8 else 16


def gemm_settings(problem: Gemm, params: Mapping[str, str], target: str) -> TritonSettings:
    named = _numbers(params, target)
    if "tile" in params:
        tile, split_k = _tile(params["tile"], "MxNxK", problem.dtype), 1
    else:
        tile = _gemm_tile(problem, target)
        split_k = _slices(_tile_count(problem, tile), problem.k, target)
    m, n, k = tile
    named.setdefault("split_k", split_k)
    stage_bytes = (m + n) * k * DTYPES[problem.dtype].bits // 8
    # Half of the memory for a smaller tile, so that two programs share a multiprocessor.
    large = m * n * (2 if problem.dtype in (*FP8, "f32") else 1) > 128 * 128
    room = shared_memory_limit(target) // (1 if large else 2)
    stages = 2 if vendor_of(target) == "amd" else max(2, min(4, room // stage_bytes))
    chosen = {"stages": stages, "warps": 8 if large else 4}
    return _checked(TritonSettings(tile, **chosen | named), problem.k, target)


def _gemm_tile(problem: Gemm, target: str) -> tuple[int, ...]:
    size = DTYPES[problem.dtype].bits // 8
    row_lengths = [spec.shape[-1] * size for spec in problem.inputs if spec.shape[-1] > 16]
    # These hold operands in registers: rows that cannot be copied in 16 bytes, and f32.
    register_heavy = any(length % 16 for length in row_lengths) or problem.dtype == "f32"
    transposes_bytes = size == 1 and (problem.trans_a or not problem.trans_b)
    largest = 128 * (
        64 if register_heavy else 128 if problem.dtype in FP8 or transposes_bytes else 256
    )

    def cost(tile: tuple[int, int]) -> float:
        rounds = ceil_div(_tile_count(problem, tile), _compute_units(target))
        return rounds * tile[0] * tile[1] / _GEMM_TILES[tile]

    m, n = min((tile for tile in _GEMM_TILES if tile[0] * tile[1] <= largest), key=cost)
    if min(problem.m, problem.n) <= 32:
        m = n = 64  # Bound by memory: many small programs keep the most loads in flight.
    m, n = min(m, padded(problem.m)), min(n, padded(problem.n))
    depth_bytes = 64 if register_heavy else 256 if min(m, n) < 64 else 128
    return m, n, min(depth_bytes // size, padded(problem.k, least_depth(problem.dtype)))


def _slices(tiles: int, depth: int, target: str) -> int:
    """Split a long sum when the tiles alone would leave most of the card idle."""
    if 2 * tiles > _compute_units(target) or depth < 2048:
        return 1
    most = min(16, 2 * _compute_units(target) // tiles, depth // 512)
    return 1 << (most.bit_length() - 1)


def _tile_count(problem: Gemm, tile: tuple[int, ...]) -> int:
    return problem.batch * ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1])


def _compute_units(target: str) -> int:
    return _COMPUTE_UNITS.get(target, 108)


def attention_settings(
    problem: Attention, params: Mapping[str, str], target: str, rows: int
) -> TritonSettings:
    """`rows` is the number of queries that the kernel takes as one head."""
    named = _numbers(params, target)
    qk, v = padded_heads(problem)
    if "tile" in params:
        m, n = _tile(params["tile"], "MxN", problem.dtype)
    else:
        m, n = _attention_tile(problem, target)
        m, n = min(m, padded(rows)), min(n, padded(problem.seq_kv, least_depth(problem.dtype)))
        heads = problem.batch * problem.heads_q * problem.seq_q // rows
        named.setdefault("split_k", _slices(heads * ceil_div(rows, m), problem.seq_kv, target))
    if vendor_of(target) == "amd":
        chosen = {"stages": 1, "warps": 4}
        if "tile" not in params and max(qk, v) <= 128:
            chosen["waves_per_eu"] = 2
    else:
        room = 8 * shared_memory_limit(target) // DTYPES[problem.dtype].bits - m * qk
        chosen = {"stages": max(1, min(3, room // (n * (qk + v)))), "warps": 8 if m >= 128 else 4}
    return _checked(TritonSettings((m, n), **chosen | named), problem.seq_kv, target)


def padded_heads(problem: Attention) -> tuple[int, int]:
    least = least_depth(problem.dtype)
    return padded(problem.head_dim_qk, least), padded(problem.head_dim_v, least)


def _attention_tile(problem: Attention, target: str) -> tuple[int, int]:
    size, head = DTYPES[problem.dtype].bits // 8, max(padded_heads(problem))
    large_lds = shared_memory_limit(target) > 200 * 1024
    if problem.dtype == "f32":
        return 32, 16
    if problem.head_dim_qk * size % 16 or problem.head_dim_v * size % 16:
        return 64, 32
    if head > 128 and (size == 1 or not large_lds):
        return 64, 32
    # Masked loads of so large a tile would spill.
    full = problem.seq_q >= 128 and problem.seq_kv % 128 == 0
    return (128, 128) if large_lds and full and head == 128 and size == 2 else (128, 64)


def _numbers(params: Mapping[str, str], target: str) -> dict[str, int]:
    if unknown := sorted(set(params) - set(VARIANT_KEYS)):
        raise Unsupported(f"triton has no setting {unknown[0]}; it has {', '.join(VARIANT_KEYS)}")
    if "waves_per_eu" in params and vendor_of(target) != "amd":
        raise Unsupported("waves_per_eu is for AMD targets only")
    for key, choices in _CHOICES.items():
        if key in params and params[key] not in map(str, choices):
            kind = "a power of two" if key == "warps" else "a whole number"
            raise Unsupported(
                f"{key} must be {kind} from {choices[0]} to {choices[-1]}, not {params[key]}"
            )
    return {key: int(params[key]) for key in _CHOICES if key in params}


def _tile(text: str, form: str, dtype: str) -> tuple[int, ...]:
    sides = text.split("x")
    if len(sides) != len(form.split("x")) or not set(sides) <= set(_TILE_SIZES):
        raise Unsupported(f"tile must be {form}, each a power of two from 16 to 512, not {text}")
    if int(sides[-1]) < least_depth(dtype):
        raise Unsupported(f"the {form[-1]} of a tile must be at least 32 for {dtype}")
    return tuple(map(int, sides))


def _checked(settings: TritonSettings, depth: int, target: str) -> TritonSettings:
    """`depth` is the length of the sum: k, or the number of keys."""
    if settings.split_k > ceil_div(depth, settings.tile[-1]):
        raise Unsupported(
            f"a sum of {depth} is too short for {settings.split_k} slices in steps of "
            f"{settings.tile[-1]}; lower split_k"
        )
    # This would spill so much that the compiler takes minutes over it.
    m, n = settings.tile[:2]
    if m * n > 256 * settings.warps * warp_size(target):
        raise Unsupported(
            f"a {m}x{n} tile does not fit the registers of {settings.warps} warps; use more warps"
        )
    return settings
