"""The problem that states a call, whichever tool recorded it."""

import re
from collections.abc import Iterable
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.listed import Unstated
from kernwatch.model.dtypes import parse_dtype
from kernwatch.model.problem import Param
from kernwatch.ops import Problem, make_problem
from kernwatch.ops.conv_base import ConvAxis

# For the forward pass, the image's gradient and the filter's. A transposed convolution is the
# gradient of a plain one.
CONV_OPS = ("conv", "conv_backward_data", "conv_backward_weights")
TRANSPOSED_CONV_OPS = ("conv_backward_data", "conv", "conv_backward_weights")
_SWAPS = (("m", "n"), ("trans_a", "trans_b"), ("dtype", "dtype_b"), ("scaling", "scaling_b"))
# Types that the libraries compute in, and no op does.
_OTHER_TYPES = re.compile(
    r"(torch\.)?(f64|f(16|32|64)_c|bf16_c|b?f6|u?i(nt)?(4|8)|double|float64|c10::complex<\w+>)",
    re.I,
)


class UnknownWord(Unstated):
    """A type or a mode that its tool is not known to write, so the file may be damaged."""


def known_dtype(name: str) -> str:
    try:
        return parse_dtype(name)
    except InputError:
        raise Unstated(f"no problem has the type {name:.40}") from None


def library_dtype(name: str) -> str:
    """As `known_dtype`, but it tells a type that no op has from a word that is no type."""
    try:
        return known_dtype(name)
    except Unstated as why:
        raise why if _OTHER_TYPES.fullmatch(name) else UnknownWord(str(why)) from None


def stated(op: str, **params: Any) -> Problem:
    try:
        return make_problem(op, params)
    except InputError as error:
        raise Unstated(f"no {op} problem fits. {error}") from error


def gemm_problem(**params: Any) -> Problem:
    """Of the simplest op that has all of `params`, which are named as those of `scaled_gemm`."""
    if params.get("scaling"):
        return stated("scaled_gemm", **params)
    is_fused = params.get("bias") or params.get("activation", "none") != "none"
    is_mixed = params.get("dtype_b", params["dtype"]) != params["dtype"]
    if is_fused or is_mixed or params.get("preshuffled"):
        return stated("fused_gemm", **{"bias": 0} | params)
    return stated("gemm", **params)


def column_major_problem(**params: Any) -> Problem:
    """A column-major A B is the row-major B A."""
    for left, right in _SWAPS:
        params[left], params[right] = params.get(right), params.get(left)
    return gemm_problem(**params)


def axis_params(axes: Iterable[ConvAxis]) -> dict[str, Param]:
    params: dict[str, Param] = {}
    for name, size, window, stride, pad, dilation in axes:
        if (name, size, window, pad) != ("d", 1, 1, 0):  # Else it is 2-D.
            own = {"stride": stride, "pad": pad, "dilation": dilation if window > 1 else 1}
            params |= {f"{key}_{name}".removesuffix("_h"): value for key, value in own.items()}
            params |= {f"{name}_in": size, f"k{name}": window}
    return params


def untransposed(axis: ConvAxis, output_pad: int) -> ConvAxis:
    """That of the plain convolution whose image is the transposed one's result."""
    return axis._replace(size=(axis.size - 1) * axis.stride + axis.span - 2 * axis.pad + output_pad)
