"""GEMM's launches, and the settings that a variant leaves out."""

from collections.abc import Mapping
from dataclasses import replace

from kernwatch.backends.triton.plan import Planner, TritonLaunch, TritonPlan, needs_wide_offsets
from kernwatch.backends.triton.tuning import (
    TritonSettings,
    ceil_div,
    checked,
    compute_units,
    least_depth,
    named_numbers,
    named_tile,
    padded,
    shared_memory_limit,
    slices_for,
)
from kernwatch.model.device import vendor_of
from kernwatch.model.dtypes import DTYPES, FP8
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Gemm

BAND = 8
_SUM_TILE = 512
# GEMM tiles, each with a rough speed relative to the best.
_GEMM_TILES = {(128, 256): 1.0, (128, 128): 0.85, (64, 128): 0.65, (64, 64): 0.5}


def _gemm(problem: Gemm, params: Mapping[str, str], target: str) -> TritonPlan:
    settings = gemm_settings(problem, params, target)
    tile_m, tile_n, tile_k = settings.tile
    slices = settings.split_k
    partial = TensorSpec((problem.batch, slices, problem.m, problem.n), problem.acc_dtype)
    tensors = [*problem.inputs, *[partial] * (slices > 1), problem.output]
    wide = needs_wide_offsets(tensors, max(tile_m, tile_n, tile_k * slices))
    constants: dict[str, float] = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        "TRANS_A": bool(problem.trans_a),
        "TRANS_B": bool(problem.trans_b),
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "TILE_K": tile_k,
        "BAND": BAND,
        "SLICES": slices,
        "SUM_IN_F16": problem.acc_dtype == "f16",
        "WIDE": wide,
    }
    programs = slices * _tile_count(problem, settings.tile)
    step = TritonLaunch("gemm", [0, 1, 2], constants, settings.options, programs)
    return with_sum_of_slices(TritonPlan(target, tensors, [step]))


def with_sum_of_slices(plan: TritonPlan) -> TritonPlan:
    """If its one step is split along K, add the step that sums its batch × slices × m × n parts."""
    (step,), last = plan.steps, len(plan.tensors) - 1
    if step.constants["SLICES"] == 1:
        return plan
    batch, slices, m, n = plan.tensors[last - 1].shape
    constants = {"SIZE": m * n, "SLICES": slices, "TILE": _SUM_TILE, "WIDE": step.constants["WIDE"]}
    programs = batch * ceil_div(m * n, _SUM_TILE)
    total = TritonLaunch("sum_slices", [last - 1, last], constants, {"num_warps": 4}, programs)
    return replace(plan, steps=[step, total])


def gemm_settings(problem: Gemm, params: Mapping[str, str], target: str) -> TritonSettings:
    named = named_numbers(params, target)
    if "tile" in params:
        tile, split_k = named_tile(params["tile"], "MxNxK", problem.dtype), 1
    else:
        tile = _gemm_tile(problem, target)
        split_k = slices_for(_tile_count(problem, tile), problem.k, target)
    m, n, k = tile
    named.setdefault("split_k", split_k)
    stage_bytes = (m + n) * k * DTYPES[problem.dtype].bits // 8
    # Half of the memory for a smaller tile, so that two programs share a multiprocessor.
    large = m * n * (2 if problem.dtype in (*FP8, "f32") else 1) > 128 * 128
    room = shared_memory_limit(target) // (1 if large else 2)
    stages = 2 if vendor_of(target) == "amd" else max(2, min(4, room // stage_bytes))
    chosen = {"stages": stages, "warps": 8 if large else 4}
    return checked(TritonSettings(tile, **chosen | named), problem.k, target)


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
        rounds = ceil_div(_tile_count(problem, tile), compute_units(target))
        return rounds * tile[0] * tile[1] / _GEMM_TILES[tile]

    m, n = min((tile for tile in _GEMM_TILES if tile[0] * tile[1] <= largest), key=cost)
    if min(problem.m, problem.n) <= 32:
        m = n = 64  # Bound by memory: many small programs keep the most loads in flight.
    m, n = min(m, padded(problem.m)), min(n, padded(problem.n))
    depth_bytes = 64 if register_heavy else 256 if min(m, n) < 64 else 128
    return m, n, min(depth_bytes // size, padded(problem.k, least_depth(problem.dtype)))


def _tile_count(problem: Gemm, tile: tuple[int, ...]) -> int:
    return problem.batch * ceil_div(problem.m, tile[0]) * ceil_div(problem.n, tile[1])


PLANNERS = (Planner("gemm", "gemm", _gemm),)
