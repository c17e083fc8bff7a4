"""What to compile and launch for a kernel, as plain data that travels with its build."""

import json
import math
from dataclasses import asdict, dataclass

from kernwatch.backends import Unsupported
from kernwatch.backends.triton import tuning
from kernwatch.backends.triton.tuning import TritonSettings, ceil_div
from kernwatch.model.device import missing_type, vendor_of
from kernwatch.model.kernel import Kernel
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Attention, Gemm

MAX_HEAD_DIM = 256
_BAND = 8
_SUM_TILE = 512
# Triton's name for each type.
TYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "f8E4M3FNUZ": "fp8e4b8",
    "f8E4M3FN": "fp8e4nv",
    "f8E5M2FNUZ": "fp8e5b16",
    "f8E5M2": "fp8e5",
    "i8": "i8",
    "i32": "i32",
}


@dataclass(frozen=True)
class TritonLaunch:
    """One launch of a function in `kernels/triton/`."""

    function: str
    # The pointer arguments, as places in the plan's tensors.
    tensors: list[int]
    constants: dict[str, float]
    options: dict[str, int]
    programs: int


@dataclass(frozen=True)
class TritonPlan:
    target: str
    # The problem's inputs, then any workspace, then the output.
    tensors: list[TensorSpec]
    steps: list[TritonLaunch]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "TritonPlan":
        data = json.loads(text)
        tensors = [TensorSpec(tuple(shape), dtype) for shape, dtype in data["tensors"]]
        return cls(data["target"], tensors, [TritonLaunch(**step) for step in data["steps"]])


def make_plan(kernel: Kernel, target: str) -> TritonPlan:
    problem = kernel.problem
    if target == "cpu" or not isinstance(problem, Gemm | Attention):
        raise Unsupported("triton runs GEMM and attention on NVIDIA and AMD GPUs only")
    for dtype in (problem.dtype, problem.out_dtype):
        if dtype not in TYPES:
            raise Unsupported(f"triton has no {dtype}")
        if reason := missing_type(dtype, target):
            raise Unsupported(reason)
    if isinstance(problem, Gemm):
        plan = _gemm(problem, kernel.params, target)
    else:
        plan = _attention(problem, kernel.params, target)
    for step in plan.steps:
        # CUDA counts a grid in programs, HIP in threads.
        threads = step.options["num_warps"] * tuning.warp_size(target)
        if step.programs >= (2**32 // threads if vendor_of(target) == "amd" else 2**31):
            raise Unsupported(f"{step.programs:,} tiles are too many for one launch")
    return plan


def _gemm(problem: Gemm, params: dict[str, str], target: str) -> TritonPlan:
    settings = tuning.gemm_settings(problem, params, target)
    tile_m, tile_n, tile_k = settings.tile
    slices = settings.split_k
    partial = TensorSpec((problem.batch, slices, problem.m, problem.n), problem.acc_dtype)
    tensors = [*problem.inputs, *[partial] * (slices > 1), problem.output]
    wide = _needs_wide_offsets(tensors, max(tile_m, tile_n, tile_k * slices))
    constants: dict[str, float] = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        "TRANS_A": bool(problem.trans_a),
        "TRANS_B": bool(problem.trans_b),
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "TILE_K": tile_k,
        "BAND": _BAND,
        "SLICES": slices,
        "SUM_IN_F16": problem.acc_dtype == "f16",
        "WIDE": wide,
    }
    programs = problem.batch * slices * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    steps = [TritonLaunch("gemm", [0, 1, 2], constants, _options(settings), programs)]
    if slices > 1:
        size = problem.m * problem.n
        constants = {"SIZE": size, "SLICES": slices, "TILE": _SUM_TILE, "WIDE": wide}
        programs = problem.batch * ceil_div(size, _SUM_TILE)
        steps.append(TritonLaunch("sum_slices", [2, 3], constants, {"num_warps": 4}, programs))
    return TritonPlan(target, tensors, steps)


def _attention(problem: Attention, params: dict[str, str], target: str) -> TritonPlan:
    if problem.dtype == "i8":
        raise Unsupported("triton's attention takes float types only")
    if max(problem.head_dim_qk, problem.head_dim_v) > MAX_HEAD_DIM:
        raise Unsupported(f"triton's attention takes head sizes up to {MAX_HEAD_DIM}")
    causal = bool(problem.causal) and problem.seq_q > 1  # A single query sees every key.
    heads, rows, group = problem.heads_q, problem.seq_q, problem.heads_q // problem.heads_kv
    if not causal:
        # The heads of a group lie end to end, so they can be one long head. In decoding, that
        # fills a tile and reads the keys once for the group.
        heads, rows, group = problem.heads_kv, rows * group, 1
    settings = tuning.attention_settings(problem, params, target, rows)
    slices = settings.split_k
    # A slice's row ends in its weight, padded so that the next row stays aligned.
    width = problem.head_dim_v + 4 * (slices > 1)
    partial = TensorSpec((problem.batch * heads, slices, rows, width), "f32")
    tensors = [*problem.inputs, *[partial] * (slices > 1), problem.output]
    padded_qk, padded_v = tuning.padded_heads(problem)
    constants: dict[str, float] = {
        "SEQ_Q": rows,
        "SEQ_KV": problem.seq_kv,
        "DIM_QK": problem.head_dim_qk,
        "DIM_V": problem.head_dim_v,
        "PADDED_QK": padded_qk,
        "PADDED_V": padded_v,
        "GROUP": group,
        "CAUSAL": causal,
        "SCALE": problem.scale * math.log2(math.e),
        "TILE_M": settings.tile[0],
        "TILE_N": settings.tile[1],
        "SLICES": slices,
        "OUT_WIDTH": width,
        "WIDE": _needs_wide_offsets(tensors, max(settings.tile)),
    }
    programs = problem.batch * heads * slices * ceil_div(rows, settings.tile[0])
    step = TritonLaunch("attention", [0, 1, 2, 3], constants, _options(settings), programs)
    return TritonPlan(target, tensors, [step, _merge(problem, partial)] if slices > 1 else [step])


def _merge(problem: Attention, partial: TensorSpec) -> TritonLaunch:
    heads, slices, rows, width = partial.shape
    constants: dict[str, float] = {
        "SEQ_Q": rows,
        "DIM_V": problem.head_dim_v,
        "PADDED_V": tuning.padded(problem.head_dim_v),
        "WIDTH": width,
        "SLICES": slices,
        "PADDED_SLICES": tuning.padded(slices, 2),
    }
    return TritonLaunch(
        "merge_slices", [3, 4], constants, {"num_warps": 1 if slices <= 8 else 4}, heads * rows
    )


def _needs_wide_offsets(tensors: list[TensorSpec], overhang: int) -> bool:
    """Whether an offset can pass 31 bits, counting the tiles that hang over an edge."""
    return any(
        math.prod(shape) + overhang * (shape[-1] + 1) + _SUM_TILE >= 2**31 for shape, _ in tensors
    )


def _options(settings: TritonSettings) -> dict[str, int]:
    options = {"num_warps": settings.warps, "num_stages": settings.stages}
    return options | ({"waves_per_eu": settings.waves_per_eu} if settings.waves_per_eu else {})
