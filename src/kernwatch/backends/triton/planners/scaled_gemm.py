"""Scaled GEMM's launches, and the settings that a variant leaves out."""

from collections.abc import Mapping

from kernwatch.backends.triton.plan import Planner, TritonLaunch, TritonPlan, needs_wide_offsets
from kernwatch.backends.triton.planners.gemm import BAND, gemm_settings, with_sum_of_slices
from kernwatch.backends.triton.tuning import TritonSettings, ceil_div
from kernwatch.model.device import vendor_of
from kernwatch.model.dtypes import FP4, FP8
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Gemm, Unsupported
from kernwatch.ops.scaled_gemm import MX_TARGETS, ScaledGemm

_MX_FORMATS = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2", FP4: "e2m1"}
# NVIDIA's matrix units sum fp8 products in about 14 bits. Over this many, that costs a third of
# what rounding to bf16 does. A finer result needs the sum moved to f32 at every step, which costs
# a quarter of the speed.
_FLUSH_TERMS = 1024


def _scaled_gemm(problem: ScaledGemm, params: Mapping[str, str], target: str) -> TritonPlan:
    settings = _settings(problem, params, target)
    (tile_m, tile_n, tile_k), slices = settings.tile, settings.split_k
    partial = TensorSpec((1, slices, problem.m, problem.n), "f32")
    tensors = [*problem.inputs, *[partial] * (slices > 1), problem.output]
    flush = _FLUSH_TERMS // tile_k if problem.out_dtype == "bf16" else 1
    is_imprecise = problem.dtype in FP8 and vendor_of(target) == "nvidia"
    constants: dict[str, float | str] = {
        "M": problem.m,
        "N": problem.n,
        "K": problem.k,
        "SCALING": problem.scaling,
        "BLOCK": problem.block,
        "FORMAT": _MX_FORMATS[problem.dtype] if problem.scaling == "mx" else "",
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "TILE_K": tile_k,
        "BAND": BAND,
        "SLICES": slices,
        "STAGES": settings.stages,
        "FLUSH": flush if is_imprecise and problem.k > flush * tile_k * slices else 0,
        "WIDE": needs_wide_offsets(tensors, max(tile_m, tile_n, tile_k * slices)),
        "BIAS": problem.bias,
    }
    programs = slices * ceil_div(problem.m, tile_m) * ceil_div(problem.n, tile_n)
    places = [0, 1, 2, 3, 5, 4] if problem.bias else [0, 1, 2, 3, 4]
    constants |= {} if problem.bias else {"bias": 0}
    step = TritonLaunch("scaled_gemm", places, constants, settings.options, programs)
    is_emulated = problem.scaling == "mx" and not target.startswith(MX_TARGETS)
    note = f"{target} has no MX instructions, so Triton widens the values to bf16"
    return with_sum_of_slices(TritonPlan(target, tensors, [step], note if is_emulated else None))


def _settings(problem: ScaledGemm, params: Mapping[str, str], target: str) -> TritonSettings:
    """Those of a plain fp8 GEMM, where the scales allow them."""
    plain = Gemm(m=problem.m, n=problem.n, k=problem.k, trans_b=1, dtype=FP8[0])
    if "tile" not in params:
        usual = gemm_settings(plain, {}, target)
        m, n, k = usual.tile
        if problem.scaling == "block":
            m, k = min(m, 64) if target == "sm_90" else m, problem.block
        elif problem.scaling == "mx":
            k = 128
        chosen = {"tile": f"{m}x{n}x{k}", "split_k": str(usual.split_k)}
        if target == "sm_90" and m * n == 128 * 128 and problem.scaling != "mx":
            chosen["stages"] = "5"
        params = chosen | dict(params)
    settings = gemm_settings(plain, params, target)
    _, n, k = settings.tile
    if problem.scaling == "block" and max(n, k) > problem.block:
        raise Unsupported(f"with block scaling, a tile's N and K are at most {problem.block}")
    if problem.scaling == "mx" and k < 64:
        raise Unsupported("with mx scaling, a tile's K is at least 64")
    return settings


PLANNERS = (Planner("scaled_gemm", "gemm", _scaled_gemm, ("bias",)),)
