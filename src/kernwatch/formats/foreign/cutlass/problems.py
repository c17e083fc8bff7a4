"""The problem that the arguments of a CUTLASS profiler's result state."""

import math
import re
from typing import Any, NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import OmittedError
from kernwatch.formats.problem_lists.calls import CONV_OPS, axis_params, gemm_problem, stated
from kernwatch.formats.table import Cells
from kernwatch.ops import Problem
from kernwatch.ops.conv_base import ConvAxis

ARGUMENTS = {
    *("gemm_kind", "m", "n", "k", "a", "b", "c", "d", "batch_count", "accum"),
    *("runtime_input_datatype_a", "runtime_input_datatype_b"),
    *("num_groups", "problem_sizes", "problem_sizes_file"),
    *("conv_kind", "activation", "filter", "output", *"hwtrszpqg"),
    *(f"scale_vec_size_{axis}" for axis in "mnk"),
    *(f"{name}_{axis}" for name in ("pad", "stride", "dilation") for axis in "dhw"),
    # Of operations that are omitted.
    *("e", "side_mode", "fill_mode", "diag_type", "blas_mode"),
}
_TYPES = {
    **{"f16": "f16", "bf16": "bf16", "f32": "f32", "tf32": "f32", "s8": "i8", "s32": "i32"},
    **{"e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "e2m1": "f4E2M1FN"},
}
_OTHER_TYPE = re.compile(r"c?(b1|[usf]\d{1,2}|bf16|tf32)|f?u?e\dm\d")
_OTHER_KINDS = {
    **dict.fromkeys(("rank_k", "rank_2k", "trmm", "symm"), "no problem is a {}"),
    "spgemm": "no problem has a sparse matrix",
    "eq_gemm": "it is the GEMM that stands in for a convolution",
}
# In a kernel's name, a scale's type comes before its operand's: ue8m0xe4m3, or 1x128f32xe4m3.
_SCALE = re.compile(r"_(ue\dm\d|\d{1,4}x\d{1,4}f32)x[a-z]")
_CONV_KINDS = dict(zip(("fprop", "dgrad", "wgrad"), CONV_OPS, strict=True))
# The image's, the filter's and the result's size on each axis.
_AXES = {"d": "dtz", "h": "hrp", "w": "wsq"}


class CutlassProblem(NamedTuple):
    problem: Problem
    # As the profiler counts them, with two for each value of the result.
    flops: int


def counted_problem(cells: Cells) -> CutlassProblem:
    # The first releases ran only GEMMs, and name no kind.
    kind = cells.get("operationkind") or cells.get("operation_kind", "gemm")
    kernel = cells["operation"]
    if "spgemm" in kernel or "sptensorop" in kernel:
        kind = "spgemm"
    if kind in _OTHER_KINDS:
        raise OmittedError(_OTHER_KINDS[kind].format(kind))
    if cells.get("gemm_kind", "").startswith("planar"):
        raise OmittedError("no problem has complex numbers")
    if kind in ("conv2d", "conv3d"):
        return _conv(cells, "dhw" if kind == "conv3d" else "hw")
    if kind == "grouped_gemm":
        return _grouped(cells)
    if kind not in ("gemm", "block_scaled_gemm", "blockwise_gemm"):
        raise InputError(f"kernwatch does not know the OperationKind {kind[:40]!r}.")
    m, n, k = (_size(cells, name) for name in "mnk")
    batch = _size(cells, "batch_count") if "batch_count" in cells else 1
    params, is_turned = _operands(cells, m, n)
    scaling = _scaling(cells, kind, is_turned)
    accumulator = _dtype(cells["accum"])
    if not scaling and params["dtype"] == params["dtype_b"]:
        params["acc_dtype"] = accumulator
    problem = gemm_problem(**params, k=k, batch=batch, scaling=scaling)
    return CutlassProblem(problem, 2 * batch * m * n * (k + 1))


def _size(cells: Cells, name: str, least: int = 1) -> int:
    if (size := cells.whole(name)) < least:
        raise InputError(f"{name} must be at least {least}, not {size}.")
    return size


def _dtype(name: str) -> str:
    if dtype := _TYPES.get(name[1:] if name.startswith("fe") else name):
        return dtype
    if _OTHER_TYPE.fullmatch(name):
        raise OmittedError(f"no problem has the type {name}")
    raise InputError(f"{name[:40]!r} is no type of CUTLASS's.")


def _tensor(cells: Cells, name: str, *layouts: str) -> tuple[str, str]:
    element, _, layout = cells[name].partition(":")
    if (chosen := cells.get(f"runtime_input_datatype_{name}", "static")) != "static":
        element = chosen if element in ("f8", "f6", "f4") else element
    dtype = _dtype(element)
    if re.fullmatch(r"[nt]k\d+|nc\d+hw\d+|c\d+rsk\d+", layout):
        raise OmittedError(f"no problem has the interleaved layout {layout[:40]}")
    if layout not in layouts:
        raise InputError(f"{name} must be like f16:{layouts[0]}, not {cells[name][:40]!r}.")
    return dtype, layout


def _operands(cells: Cells, m: int, n: int) -> tuple[dict[str, Any], bool]:
    """A column-major result turns the problem round: it is the row-major Bᵀ Aᵀ."""
    names = ("a", "b", "d" if "d" in cells else "c")
    a, b, (out, order) = (_tensor(cells, name, "row", "column") for name in names)
    if is_turned := order == "column":
        a, b, m, n = b, a, n, m
    params = {"m": m, "n": n, "dtype": a[0], "dtype_b": b[0], "out_dtype": out}
    return params | {"trans_a": int(a[1] != order), "trans_b": int(b[1] != order)}, is_turned


def _scaling(cells: Cells, kind: str, is_turned: bool) -> str | None:
    kernel = cells["operation"]
    scales = _SCALE.findall(kernel)
    if kind == "blockwise_gemm":
        blocks = [cells.whole(f"scale_vec_size_{axis}") for axis in ("nmk" if is_turned else "mnk")]
        if blocks == [1, 128, 128]:
            return "block"
    elif scales == ["ue8m0", "ue8m0"] and "_vs16" not in kernel:
        return "mx"
    elif kind == "gemm" and not scales and not re.search(r"_scl(zr)?(_|$)", kernel):
        return None
    raise OmittedError("no problem has this kernel's kind of scales")


def _grouped(cells: Cells) -> CutlassProblem:
    text = cells["problem_sizes"].strip("'\"")
    if not re.fullmatch(r"(\[\d{1,9}x\d{1,9}x\d{1,9}\])++", text):
        raise InputError(f"problem-sizes must be like [64x32x16][64x32x16], not {text[:40]!r}.")
    groups = text[1:-1].split("][")
    if len(set(groups)) > 1:
        raise OmittedError("no problem has groups of such different sizes")
    m, n, k = map(int, groups[0].split("x"))
    params, _ = _operands(cells, m, n)
    if params["trans_a"] or params["dtype"] != params["dtype_b"]:
        raise OmittedError("no grouped problem has such layouts or types")
    if _SCALE.search(cells["operation"]):
        raise OmittedError("scaled grouped GEMMs are not read")
    problem = stated(
        "grouped_gemm",
        **{"m": params["m"] * len(groups), "n": params["n"], "k": k, "experts": len(groups)},
        **{"dtype": params["out_dtype"], "in_dtype": params["dtype"], "trans_b": params["trans_b"]},
    )
    return CutlassProblem(problem, 2 * len(groups) * m * n * (k + 1))


def _conv(cells: Cells, names: str) -> CutlassProblem:
    if (kind := cells["conv_kind"]) not in _CONV_KINDS:
        raise InputError(f"conv_kind must be fprop, dgrad or wgrad, not {kind[:40]!r}.")
    image, filters, result = (
        _tensor(cells, name, "nhwc", "ndhwc")[0] for name in ("activation", "filter", "output")
    )
    n, c, f = (_size(cells, name) for name in "nck")
    groups = _size(cells, "g") if "g" in cells else 1
    axes = [_axis(cells, name) for name in names]
    pixels, taps = n * math.prod(a.out for a in axes), math.prod(a.window for a in axes)
    weights = f * taps * c // groups
    if kind == "fprop":
        (dtype, other, out), products, values = (
            (image, filters, result),
            pixels * weights,
            pixels * f,
        )
    elif kind == "wgrad":
        (dtype, other, out), products, values = (image, result, filters), pixels * weights, weights
    else:
        pixels, strides = n * math.prod(a.size for a in axes), math.prod(a.stride for a in axes)
        dtype, other, out = result, filters, image
        products, values = pixels * weights // strides, pixels * c
    if dtype != other:
        raise OmittedError("no convolution has inputs of two types")
    problem = stated(
        _CONV_KINDS[kind],
        **{"n": n, "c": c, "f": f, "groups": groups, "layout": "nhwc_fhwc"},
        **{"dtype": dtype, "out_dtype": out},
        **axis_params(axes),
    )
    return CutlassProblem(problem, 2 * (products + values))


def _axis(cells: Cells, name: str) -> ConvAxis:
    size, window, out = (_size(cells, own) for own in _AXES[name])
    stride, dilation = _size(cells, f"stride_{name}"), _size(cells, f"dilation_{name}")
    axis = ConvAxis(name, size, window, stride, _size(cells, f"pad_{name}", 0), dilation)
    if axis.out != out:
        raise OmittedError("no convolution has a result of another size than its padding gives")
    return axis
