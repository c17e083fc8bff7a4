"""Attention's launches, and the settings that a variant leaves out."""

import math
from collections.abc import Mapping

from kernwatch.backends.triton.plan import Planner, TritonLaunch, TritonPlan, needs_wide_offsets
from kernwatch.backends.triton.tuning import (
    TritonSettings,
    ceil_div,
    checked,
    least_depth,
    named_numbers,
    named_tile,
    padded,
    shared_memory_limit,
    slices_for,
)
from kernwatch.model.device import vendor_of
from kernwatch.model.dtypes import DTYPES
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Attention, Unsupported
from kernwatch.ops.paged_attention import PagedAttention

MAX_HEAD_DIM = 256


def _attention(problem: Attention, params: Mapping[str, str], target: str) -> TritonPlan:
    if problem.dtype == "i8":
        raise Unsupported("triton's attention takes float types only")
    padded_qk, padded_v = padded_heads(problem)
    causal = bool(problem.causal) and problem.seq_q > 1  # A single query is after every key.
    heads, rows, group = problem.heads_q, problem.seq_q, problem.group
    if not causal:
        # The heads of a group lie end to end, so they can be one long head. In decoding, that
        # fills a tile and reads the keys once for the group.
        heads, rows, group = problem.heads_kv, rows * group, 1
    settings = _settings(problem, params, target, rows)
    slices = settings.split_k
    partial = slice_results(problem.batch * heads, slices, rows, problem.head_dim_v)
    tensors = [*problem.inputs, *[partial] * (slices > 1), problem.output]
    constants: dict[str, float] = {
        "SEQ_Q": rows,
        "SEQ_KV": problem.seq_kv,
        "DIM_QK": problem.head_dim_qk,
        "DIM_V": problem.head_dim_v,
        "PADDED_QK": padded_qk,
        "PADDED_V": padded_v,
        "GROUP": group,
        "CAUSAL": causal,
        "WINDOW": problem.window,
        "SCALE": problem.scale * math.log2(math.e),
        "TILE_M": settings.tile[0],
        "TILE_N": settings.tile[1],
        "SLICES": slices,
        "OUT_WIDTH": partial.shape[-1],
        "WIDE": needs_wide_offsets(tensors, max(settings.tile)),
    }
    programs = problem.batch * heads * slices * ceil_div(rows, settings.tile[0])
    step = TritonLaunch("attention", [0, 1, 2, 3], constants, settings.options, programs)
    return TritonPlan(target, tensors, [step, merge_step(tensors)] if slices > 1 else [step])


def slice_results(heads: int, slices: int, rows: int, head_dim_v: int) -> TensorSpec:
    """A slice's row ends in its weight, padded so that the next row stays aligned."""
    return TensorSpec((heads, slices, rows, head_dim_v + 4 * (slices > 1)), "f32")


def merge_step(tensors: list[TensorSpec]) -> TritonLaunch:
    """From the slices' results to the output, which are the last two of `tensors`."""
    heads, slices, rows, width = tensors[-2].shape
    head_dim_v, last = tensors[-1].shape[-1], len(tensors) - 1
    constants: dict[str, float] = {
        "SEQ_Q": rows,
        "DIM_V": head_dim_v,
        "PADDED_V": padded(head_dim_v),
        "WIDTH": width,
        "SLICES": slices,
        "PADDED_SLICES": padded(slices, 2),
    }
    options = {"num_warps": 1 if slices <= 8 else 4}
    return TritonLaunch("merge_slices", [last - 1, last], constants, options, heads * rows)


def _settings(
    problem: Attention, params: Mapping[str, str], target: str, rows: int
) -> TritonSettings:
    """`rows` is the number of queries that the kernel takes as one head."""
    named = named_numbers(params, target)
    qk, v = padded_heads(problem)
    if "tile" in params:
        m, n = named_tile(params["tile"], "MxN", problem.dtype)
    else:
        m, n = _attention_tile(problem, target)
        m, n = min(m, padded(rows)), min(n, padded(problem.seq_kv, least_depth(problem.dtype)))
        heads = problem.batch * problem.heads_q * problem.seq_q // rows
        keys = problem.window or problem.seq_kv
        named.setdefault("split_k", slices_for(heads * ceil_div(rows, m), keys, target))
    if vendor_of(target) == "amd":
        chosen = {"stages": 1, "warps": 4}
        if "tile" not in params and max(qk, v) <= 128:
            chosen["waves_per_eu"] = 2
    else:
        room = 8 * shared_memory_limit(target) // DTYPES[problem.dtype].bits - m * qk
        chosen = {"stages": max(1, min(3, room // (n * (qk + v)))), "warps": 8 if m >= 128 else 4}
    return checked(TritonSettings((m, n), **chosen | named), problem.seq_kv, target)


def padded_heads(problem: Attention | PagedAttention) -> tuple[int, int]:
    if max(problem.head_dim_qk, problem.head_dim_v) > MAX_HEAD_DIM:
        raise Unsupported(f"triton's attention takes head sizes up to {MAX_HEAD_DIM}")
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
    if 0 < problem.window <= 256:
        return 64, 64  # Most of a larger tile would be outside the window.
    # Masked loads of so large a tile would spill.
    full = problem.seq_q >= 128 and problem.seq_kv % 128 == 0
    return (128, 128) if large_lds and full and head == 128 and size == 2 else (128, 64)


PLANNERS = (Planner("attention", "attention", _attention, params=("window",)),)
