"""Which Wave kernel computes a problem, its settings and its entry point. Needs no Wave.

Wave's own entry point takes the result as an argument, which IREE would copy before each call.
Ours has the form of the IREE backend's: inputs in, a fresh result out.
"""

from dataclasses import dataclass
from typing import Any

from kernwatch.backends import Unsupported
from kernwatch.backends.iree.tuning import sizes
from kernwatch.model.dtypes import DTYPES, FP8
from kernwatch.model.kernel import Kernel
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Attention, Conv, Gemm, Problem

# The schedules that Wave can give each file's kernel beside `none`, with Wave's names for them.
_GEMM_SCHEDULES = {"prefetch": "PREFETCH", "modulo": "MODULO", "four_stage": "FOUR_STAGE"}
_SCHEDULES = {
    "gemm": _GEMM_SCHEDULES,
    "batched_gemm": _GEMM_SCHEDULES,
    "attention": {"prefetch": "PREFETCH_ATTENTION", "modulo": "MODULO"},
}

# The first of each is the default.
_HALF_SHAPES = ("16x16x16", "32x32x8")
_FP8_SHAPES = ("16x16x32", "32x32x16")


@dataclass(frozen=True)
class WavePlan:
    # A file in kernels/wave/, and the arguments of its `describe`.
    file: str
    arguments: dict[str, Any]
    # The inputs and then the result, in the shapes and types of Wave's kernel.
    tensors: tuple[TensorSpec, ...]
    # True if the first input and the result have their two middle axes swapped there.
    swaps_axes: bool = False


def plan(kernel: Kernel) -> WavePlan:
    problem = kernel.problem
    if isinstance(problem, Gemm):
        return _gemm(kernel, problem)
    if isinstance(problem, Conv):
        return _conv(kernel, problem)
    assert isinstance(problem, Attention)
    return _attention(kernel, problem)


def schedule(kernel: Kernel, chosen: WavePlan) -> str:
    known = {"none": "NONE"} | _SCHEDULES.get(chosen.file, {})
    name = kernel.params.get("schedule", "none")
    what = chosen.file.replace("_", " ")
    _require(name in known, f"Wave's {what} has no schedule {name}, only {', '.join(known)}")
    return known[name]


def _gemm(kernel: Kernel, problem: Gemm) -> WavePlan:
    _require_matrix_type(problem.dtype, "GEMM")
    _require(problem.acc_dtype == "f32", "Wave's GEMM sums in f32 only")
    _require(problem.trans_a != problem.trans_b, "Wave's GEMM takes the layouts nt and tn only")
    instruction, unit = _instruction(kernel)
    tile = _tile(kernel, [64, 64, 32], unit, waves=(2, 2))
    shape = [problem.m, problem.n, problem.k]
    arguments = {"dtype": _torch(problem.dtype), "instruction": instruction, "tile": tile}
    tensors = (*problem.inputs, TensorSpec(problem.output.shape, "f32"))
    if problem.batch > 1:
        _require(not problem.trans_a, "the batched Wave GEMM takes the layout nt only")
        return WavePlan("batched_gemm", arguments | {"shape": [problem.batch, *shape]}, tensors)
    matrices = tuple(TensorSpec(spec.shape[1:], spec.dtype) for spec in tensors)
    return WavePlan("gemm", arguments | {"shape": shape, "trans_a": problem.trans_a}, matrices)


def _conv(kernel: Kernel, problem: Conv) -> WavePlan:
    _require(problem.dtype == "f16", f"Wave's conv takes f16, not {problem.dtype}")
    _require(problem.pad == 0, "Wave's conv has no padding")
    # The template splits both its row and its column index by the width.
    square = problem.h_in == problem.w_in and problem.kh == problem.kw
    _require(square, "Wave's conv is right for square images and filters only")
    _require("mfma" not in kernel.params, "Wave's conv has no choice of matrix instruction")
    arguments = {
        "layout": problem.layout,
        "images": problem.n,
        "side": problem.h_in,
        "channels": problem.c,
        "window": problem.kh,
        "filters": problem.f,
        "stride": problem.stride,
        "tile": _tile(kernel, [64, 128, 32], [16, 16, 16], waves=(2, 2)),
    }
    return WavePlan("conv", arguments, (*problem.inputs, TensorSpec(problem.output.shape, "f32")))


def _attention(kernel: Kernel, problem: Attention) -> WavePlan:
    _require_matrix_type(problem.dtype, "attention")
    is_fp8 = problem.dtype in FP8
    _require(not is_fp8 or problem.dtype == "f8E4M3FNUZ", "Wave's fp8 attention is f8E4M3FNUZ")
    instruction, unit = _instruction(kernel)
    tile = _tile(kernel, [128, 64, 64], [unit[0], unit[1], max(unit)], waves=(4, 1))
    _require(
        problem.head_dim_qk % unit[2] == 0,
        f"Wave's attention needs a head size that is a multiple of {unit[2]}",
    )
    # The second product takes its weights as the first leaves them, four to a lane.
    settings: dict[str, Any] = {
        "instructions": [instruction, instruction.replace("_F8", "_K4_F8")],
        "tile": tile,
    }
    # A single query sees every key, so it needs no mask.
    causal = bool(problem.causal) and problem.seq_q > 1
    if causal:
        _check_mask(problem, tile)
    q, k, v, out = _attention_tensors(problem, causal)
    if problem.dtype == "f16" and not causal:
        q, k, v, out = (TensorSpec((*s[:2], s[3]), dtype) for s, dtype in (q, k, v, out))
        arguments = settings | {"queries": q.shape, "values": v.shape}
        return WavePlan("attention", arguments, (q, k, v, TensorSpec(out.shape, "f32")))
    types = {"dtype": _torch(problem.dtype), "out_dtype": _torch(problem.out_dtype)}
    arguments = {**settings, **types, "queries": q.shape, "values": v.shape, "causal": causal}
    return WavePlan("grouped_attention", arguments, (q, k, v, out), swaps_axes=q.shape[2] > 1)


def _attention_tensors(problem: Attention, causal: bool) -> tuple[TensorSpec, ...]:
    """As key heads × sequence × query heads for each × head size."""
    batch, group = problem.batch * problem.heads_kv, problem.heads_q // problem.heads_kv
    # Without a mask, the queries that share a key head are simply one longer sequence.
    rows = (problem.seq_q, group) if causal else (group * problem.seq_q, 1)
    return (
        TensorSpec((batch, *rows, problem.head_dim_qk), problem.dtype),
        TensorSpec((batch, problem.seq_kv, 1, problem.head_dim_qk), problem.dtype),
        TensorSpec((batch, problem.seq_kv, 1, problem.head_dim_v), problem.dtype),
        TensorSpec((batch, *rows, problem.head_dim_v), problem.out_dtype),
    )


def _check_mask(problem: Attention, tile: list[int]) -> None:
    _require(
        problem.seq_q == problem.seq_kv,
        "Wave aligns a causal mask at the top left, so seq_q and seq_kv must be equal",
    )
    _require(
        problem.seq_kv % tile[2] == 0 and tile[0] % tile[2] == 0,
        f"Wave's causal attention skips a partial block of keys, so {tile[2]} must divide the "
        "sequence and the tile's M",
    )


def _instruction(kernel: Kernel) -> tuple[str, list[int]]:
    """Wave's name for the matrix instruction, and its M, N and K. F16 stands for bf16 too."""
    dtype = kernel.problem.dtype
    shapes, suffix = (_FP8_SHAPES, "F8") if dtype in FP8 else (_HALF_SHAPES, "F16")
    shape = kernel.params.get("mfma", shapes[0])
    _require(shape in shapes, f"mfma for {dtype} is {' or '.join(shapes)}, not {shape}")
    return f"F32_{shape}_{suffix}", [int(size) for size in shape.split("x")]


def _tile(kernel: Kernel, default: list[int], unit: list[int], waves: tuple[int, int]) -> list[int]:
    tile = sizes(kernel, "tile", "MxNxK") if "tile" in kernel.params else default
    steps = [unit[0] * waves[0], unit[1] * waves[1], unit[2]]
    _require(
        all(size % step == 0 and size <= 512 for size, step in zip(tile, steps, strict=True)),
        f"the tile must be a multiple of {'x'.join(map(str, steps))}, with no side over 512",
    )
    return tile


def _require_matrix_type(dtype: str, op: str) -> None:
    _require(dtype in ("f16", "bf16", *FP8), f"Wave's {op} takes f16, bf16 and fp8, not {dtype}")


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


def _torch(dtype: str) -> str:
    return DTYPES[dtype].torch_name


# The entry point that wraps a Wave kernel.


FUNCTION = "main"
WAVE_FUNCTION = "isolated_benchmark"


def signature(plan: WavePlan, problem: Problem) -> tuple[TensorSpec, ...]:
    """The inputs and then the result: the problem's bytes, in the entry point's shapes."""
    first, *others, result = plan.tensors
    if plan.swaps_axes:
        first, result = _swapped(first), _swapped(result)
    return first, *others, TensorSpec(result.shape, problem.output.dtype)


def note(plan: WavePlan, problem: Problem) -> str | None:
    """The work that is timed on top of Wave's kernel."""
    if plan.swaps_axes:
        return "includes transposing Q and the result to and from Wave's layout"
    if plan.tensors[-1].dtype != problem.output.dtype:
        return f"includes converting Wave's f32 result to {problem.output.dtype}"
    return None


def mlir(plan: WavePlan, problem: Problem) -> str:
    *inputs, result = signature(plan, problem)
    inner = plan.tensors[-1]
    names = [f"%input{i}" for i in range(len(inputs))]
    arguments = ", ".join(
        f"{name}: {_type(spec)}" for name, spec in zip(names, inputs, strict=True)
    )
    lines = []
    if plan.swaps_axes:
        lines += _transpose(names[0], inputs[0], "%swapped")
        names[0] = "%swapped"
    lines += [
        f"%empty = flow.tensor.empty : {_type(inner)}",
        f"%raw = func.call @{WAVE_FUNCTION}({', '.join(names)}, %empty) : "
        f"({', '.join(map(_type, plan.tensors))}) -> {_type(inner)}",
    ]
    if plan.swaps_axes:
        lines += _transpose("%raw", inner, "%result")
    elif inner != result:
        lines.append(f"%result = arith.truncf %raw : {_type(inner)} to {_type(result)}")
    lines.append(f"return {'%result' if note(plan, problem) else '%raw'} : {_type(result)}")
    body = "".join(f"    {line}\n" for line in lines)
    return f"  func.func @{FUNCTION}({arguments}) -> {_type(result)} {{\n{body}  }}\n"


def join(module: str, entry: str) -> str:
    """Wave's module with `entry` as its one public function."""
    body, brace, rest = module.rpartition("}")
    private = body.replace(f"func.func @{WAVE_FUNCTION}(", f"func.func private @{WAVE_FUNCTION}(")
    return private + entry + brace + rest


def _transpose(value: str, spec: TensorSpec, name: str) -> list[str]:
    swapped = _type(_swapped(spec))
    return [
        f"{name}_empty = tensor.empty() : {swapped}",
        f"{name} = linalg.transpose ins({value} : {_type(spec)}) "
        f"outs({name}_empty : {swapped}) permutation = [0, 2, 1, 3]",
    ]


def _swapped(spec: TensorSpec) -> TensorSpec:
    batch, first, second, width = spec.shape
    return TensorSpec((batch, second, first, width), spec.dtype)


def _type(spec: TensorSpec) -> str:
    return f"tensor<{'x'.join(map(str, spec.shape))}x{spec.dtype}>"
