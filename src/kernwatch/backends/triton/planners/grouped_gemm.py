"""The launches of grouped GEMM and MoE, and the settings that a variant leaves out."""

from collections.abc import Mapping

from kernwatch.backends.triton.plan import Planner, TritonLaunch, TritonPlan, needs_wide_offsets
from kernwatch.backends.triton.planners.gemm import BAND, gemm_settings
from kernwatch.backends.triton.tuning import ceil_div, padded
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Gemm, Unsupported
from kernwatch.ops.grouped_gemm import GroupedGemm
from kernwatch.ops.moe import Moe
from kernwatch.ops.routing import most_tiles

_COMBINE_TILE = 1024


def _grouped_gemm(problem: GroupedGemm, params: Mapping[str, str], target: str) -> TritonPlan:
    tensors = [*problem.inputs, problem.output]
    step = _product("grouped_gemm", tensors, [0, 1, 2, 3], params, target)
    return TritonPlan(target, tensors, [step])


def _moe(problem: Moe, params: Mapping[str, str], target: str) -> TritonPlan:
    """The first product gathers its tokens and applies the activation."""
    widths = (problem.inter_dim, problem.model_dim)
    inner, results = (TensorSpec((problem.rows, width), problem.dtype) for width in widths)
    tensors = [*problem.inputs, inner, results, problem.output]
    epilogue: dict[str, float | str] = {"ACTIVATION": problem.activation, "GATED": problem.gated}
    up = _product("expert_up", tensors, [0, 1, 4, 5, 7], params, target, epilogue)
    down = _product("grouped_gemm", tensors, [7, 2, 4, 8], params, target)
    tile = min(_COMBINE_TILE, padded(problem.model_dim))
    constants = {"N": problem.model_dim, "TOPK": problem.topk, "TILE": tile}
    programs = problem.tokens * ceil_div(problem.model_dim, tile)
    combine = TritonLaunch("combine", [8, 6, 3, 9], constants, {"num_warps": 4}, programs)
    return TritonPlan(target, tensors, [up, down, combine])


def _product(
    function: str,
    tensors: list[TensorSpec],
    places: list[int],
    params: Mapping[str, str],
    target: str,
    epilogue: Mapping[str, float | str] | None = None,
) -> TritonLaunch:
    """`places` has the weights second and the result last."""
    if "split_k" in params:
        raise Unsupported("triton's grouped GEMM has no split_k")
    (experts, n, k), dtype = tensors[places[1]]
    rows, busy = tensors[places[-1]].shape[0], min(experts, tensors[places[-1]].shape[0])
    # The settings suit an expert's mean load, since the routing is not known when compiling.
    mean = Gemm(batch=busy, m=ceil_div(rows, busy), n=n, k=k, trans_b=1, dtype=dtype)
    settings = gemm_settings(mean, params, target)
    tile_m, tile_n, tile_k = settings.tile
    constants: dict[str, float | str] = {
        "N": n,
        "K": k,
        "EXPERTS": experts,
        "PADDED_EXPERTS": padded(experts, 2),
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "TILE_K": tile_k,
        "BAND": BAND,
        "WIDE": needs_wide_offsets(tensors, max(settings.tile)),
        **(epilogue or {}),
    }
    programs = most_tiles(rows, experts, tile_m) * ceil_div(n, tile_n)
    return TritonLaunch(function, places, constants, settings.options, programs)


PLANNERS = (
    Planner("grouped_gemm", "grouped_gemm", _grouped_gemm),
    Planner("moe", "grouped_gemm", _moe, ("gated", "activation")),
)
