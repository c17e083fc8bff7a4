"""Paged attention's launches, and the settings that a variant leaves out."""

import math
from collections.abc import Mapping

from kernwatch.backends.triton.plan import Planner, TritonLaunch, TritonPlan, needs_wide_offsets
from kernwatch.backends.triton.planners.attention import merge_step, padded_heads, slice_results
from kernwatch.backends.triton.tuning import (
    TritonSettings,
    ceil_div,
    checked,
    compute_units,
    named_numbers,
    named_tile,
    padded,
)
from kernwatch.model.device import vendor_of
from kernwatch.model.dtypes import DTYPES
from kernwatch.ops.paged_attention import PagedAttention


def _paged(problem: PagedAttention, params: Mapping[str, str], target: str) -> TritonPlan:
    padded_qk, padded_v = padded_heads(problem)
    settings = _settings(problem, params, target)
    heads, slices = problem.batch * problem.heads_kv, settings.split_k
    partial = slice_results(heads, slices, problem.group, problem.head_dim_v)
    tensors = [*problem.inputs, *[partial] * (slices > 1), problem.output]
    constants: dict[str, float] = {
        "HEADS": problem.heads_kv,
        "GROUP": problem.group,
        "PAGE": problem.page_size,
        "TABLE_WIDTH": problem.pages_for(problem.seq_kv),
        "POOL_ROWS": math.prod(problem.inputs[1].shape[:3]),
        "DIM_QK": problem.head_dim_qk,
        "DIM_V": problem.head_dim_v,
        "PADDED_QK": padded_qk,
        "PADDED_V": padded_v,
        "SCALE": problem.scale * math.log2(math.e),
        "TILE_M": settings.tile[0],
        "TILE_N": settings.tile[1],
        "SLICES": slices,
        "OUT_WIDTH": partial.shape[-1],
        "WIDE": needs_wide_offsets(tensors, max(settings.tile)),
    }
    programs = heads * slices * ceil_div(problem.group, settings.tile[0])
    steps = [TritonLaunch("paged_attention", [*range(6)], constants, settings.options, programs)]
    return TritonPlan(target, tensors, [*steps, merge_step(tensors)] if slices > 1 else steps)


def _settings(problem: PagedAttention, params: Mapping[str, str], target: str) -> TritonSettings:
    named = named_numbers(params, target)
    if "tile" in params:
        m, n = named_tile(params["tile"], "MxN", problem.dtype)
    else:
        row_bytes = max(padded_heads(problem)) * DTYPES[problem.dtype].bits // 8
        m, n = min(64, padded(problem.group)), 64 if row_bytes <= 256 else 32
        # It is bound by memory, so each compute unit needs several programs' loads in flight.
        tiles = problem.batch * problem.heads_kv * ceil_div(problem.group, m)
        wanted = 4 * compute_units(target) // tiles
        named.setdefault("split_k", max(1, min(wanted, problem.seq_kv // (2 * n), 64)))
    chosen = {"stages": 1 if vendor_of(target) == "amd" else 3, "warps": 4}
    return checked(TritonSettings((m, n), **chosen | named), problem.seq_kv, target)


PLANNERS = (Planner("paged_attention", "attention", _paged),)
