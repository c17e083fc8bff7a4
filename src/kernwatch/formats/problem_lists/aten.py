"""The problems that a call of one of torch's operators computes, from its recorded inputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from kernwatch.formats.problem_lists.calls import (
    CONV_OPS,
    TRANSPOSED_CONV_OPS,
    axis_params,
    gemm_problem,
    known_dtype,
    stated,
    untransposed,
)
from kernwatch.formats.problem_lists.listed import CallTally, Unstated
from kernwatch.model.dtypes import FP4
from kernwatch.ops import Problem
from kernwatch.ops.conv_base import ConvAxis

_C_TYPES = {"signed char": "i8", "int": "i32"}
# By their numbers in torch's ScalarType.
_SCALAR_TYPES = {
    **{"5": "f16", "6": "f32", "15": "bf16", "23": "f8E5M2", "24": "f8E4M3FN"},
    **{"25": "f8E5M2FNUZ", "26": "f8E4M3FNUZ"},
}


class AtenCall(NamedTuple):
    """All but the name are JSON lists with an entry for each input, or empty if not recorded."""

    name: str
    dims: bytes
    types: bytes
    strides: bytes
    values: bytes


class _Inputs:
    def __init__(self, call: AtenCall, tally: CallTally) -> None:
        self.dims, self.types, self._strides, self._values = (
            msgspec.json.decode(text or b"[]") for text in call[1:]
        )
        self.assume = tally.assume
        if not self.dims:
            raise Unstated("no shapes were recorded")

    def is_tensor(self, at: int) -> bool:
        return at < len(self.dims) and bool(self.dims[at])

    def dtype(self, at: int) -> str:
        name = self.types[at].removeprefix("c10::")
        return _C_TYPES.get(name) or known_dtype(name)

    def value(self, at: int) -> str:
        if not self._values:
            raise Unstated("its arguments are not recorded before torch 2.1")
        return str(self._values[at])

    def flag(self, at: int) -> bool:
        return self.value(at) == "True"

    def items(self, at: int) -> list[str]:
        return self.value(at).strip("[]").replace(",", " ").split()

    def named_dtype(self, at: int) -> str | None:
        return _SCALAR_TYPES[self.value(at)] if self.value(at) else None

    def strides(self, at: int) -> list[int]:
        if self._strides:
            return list(self._strides[at])
        self.assume(
            "The trace has no strides, so transposes and channels-last are unknown and taken as "
            "absent. A newer torch records them."
        )
        return [math.prod(self.dims[at][axis + 1 :]) for axis in range(len(self.dims[at]))]

    def product(self, at: int) -> dict[str, Any]:
        """Of the matrices at `at` and after it."""
        *batch, m, k = self.dims[at]
        a, b = (self.strides(place)[-2:] for place in (at, at + 1))
        return {
            **{"batch": math.prod(batch), "m": m, "n": self.dims[at + 1][-1], "k": k},
            **{"trans_a": int(a[0] == 1 < a[1]), "trans_b": int(b[0] == 1 < b[1])},
            **{"dtype": self.dtype(at), "dtype_b": self.dtype(at + 1)},
        }


def call_problems(call: AtenCall, tally: CallTally) -> list[Problem]:
    try:
        return OPERATORS[call.name](_Inputs(call, tally))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise Unstated("its inputs are not those of a known version of torch") from None


def _mm(inputs: _Inputs, at: int = 0, **epilogue: Any) -> list[Problem]:
    """One overload has the result's type after the matrices, and `addmm` two scalars more."""
    has_type = inputs.types[at + 2 :].count("Scalar") == 1 + 2 * at
    out_dtype = inputs.named_dtype(at + 2) if has_type else None
    return [gemm_problem(**inputs.product(at), out_dtype=out_dtype, **epilogue)]


def _addmm(inputs: _Inputs) -> list[Problem]:
    added = inputs.dims[0]
    is_row = added[-1:] == inputs.dims[2][-1:] and (len(added) == 1 or added[-2] == 1)
    # Inductor expands a bias to the result's size.
    if is_row or (len(added) == 2 and inputs.strides(0) == [0, 1]):
        return _mm(inputs, 1, bias=1)
    return _baddbmm(inputs)


def _baddbmm(inputs: _Inputs) -> list[Problem]:
    inputs.assume("A matrix that addmm or baddbmm adds to its product is no part of the problem.")
    return _mm(inputs, 1)


def _addmm_activation(inputs: _Inputs) -> list[Problem]:
    activation = "gelu_tanh" if inputs.flag(5) else "relu"
    return [gemm_problem(**inputs.product(1), bias=1, activation=activation)]


def _scaled_mm(inputs: _Inputs, scales: tuple[int, int], bias: int, out: int) -> list[Problem]:
    params = inputs.product(0)
    params["k"] *= 2 if params["dtype"] == FP4 else 1
    for name, at, size in zip(("scaling", "scaling_b"), scales, "mn", strict=True):
        params[name] = _scaling(inputs, at, params[size], params["k"])
    out_dtype = inputs.named_dtype(out) or params["dtype"]
    return [gemm_problem(**params, bias=int(inputs.is_tensor(bias)), out_dtype=out_dtype)]


def _scaling(inputs: _Inputs, at: int, rows: int, k: int) -> str:
    """From how many scales there are. Libraries pad those of blocks."""
    is_list = inputs.types[at] == "TensorList"
    shapes = inputs.dims[at] if is_list else [inputs.dims[at]]
    count = math.prod(shapes[0])
    if "e8m0" in inputs.types[at]:
        return "mx"
    if len(shapes) == 1 and "e4m3" not in inputs.types[at]:
        if count == 1:
            # A single row's scale is a matrix.
            return "row" if rows == 1 and len(shapes[0]) == 2 else "tensor"
        if count == rows:
            return "row"
        for scaling, block in (("block", 128), ("mx", 32)):
            if count <= -(-rows // 128) * 128 * -(-k // block // 4) * 4:
                return scaling
    raise Unstated("its scales are not by tensor, row, block or mx")


def _grouped_mm(inputs: _Inputs, ends: int = 2) -> list[Problem]:
    params, ranks = inputs.product(0), tuple(map(len, inputs.dims[:2]))
    if ends > 2:
        scaling = "mx" if "e8m0" in inputs.types[2] else "row"
        if ranks == (3, 3):
            return [gemm_problem(**params, scaling=scaling)]
        params |= {"scaling": scaling, "in_dtype": params["dtype"], "dtype": "bf16"}
    if ranks == (3, 3):
        return [gemm_problem(**params)]
    inputs.assume("A trace does not hold how rows are split among experts; evenly is assumed.")
    split = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}[len(inputs.dims[0]), len(inputs.dims[1])]
    return [stated("grouped_gemm", **params, experts=inputs.dims[ends][0], split=split)]


def _convolution(inputs: _Inputs, at: int = 0) -> list[Problem]:
    """The backward pass has the same inputs from `at` 1 on, and then a mask of its results."""
    (n, c, *sizes), (f, per_group, *windows) = inputs.dims[at : at + 2]
    rank, is_transposed, groups = len(sizes), inputs.flag(at + 6), int(inputs.value(at + 8))
    # One value stands for every axis.
    strides, pads, dilations, extras = (
        [int(item) for item in (inputs.items(at + place) * rank)[:rank]] for place in (3, 4, 5, 7)
    )
    given = zip("dhw"[-rank:], sizes, windows, strides, pads, dilations, strict=True)
    axes = [ConvAxis(*axis) for axis in given]
    if is_transposed:
        if any(extra >= stride for extra, stride in zip(extras, strides, strict=True)):
            raise Unstated("its output padding is not less than its stride")
        axes, c = list(map(untransposed, axes, extras)), per_group * groups
    # torch runs channels-last if either tensor is, but never in 1-D.
    both = inputs.strides(at), inputs.strides(at + 1)
    is_last = rank > 1 and any(own[1] == 1 < max(own[2:]) for own in both)
    params = {
        **axis_params([ConvAxis("h", 1, 1, 1, 0, 1)] * (rank == 1) + axes),
        **{"n": n, "c": c, "f": f, "groups": groups},
        **{"dtype": inputs.dtype(at), "out_dtype": inputs.dtype(at)},
        "layout": "nhwc_fhwc" if is_last else "nchw_fchw",
    }
    mask = [item == "True" for item in inputs.items(10)] if at else []
    if mask[2] if at else inputs.is_tensor(2):
        inputs.assume("A convolution's bias, and its gradient, are no part of the problem.")
    ops = TRANSPOSED_CONV_OPS if is_transposed else CONV_OPS
    wanted = [False, *mask[:2]] if at else [True, False, False]
    return [stated(op, **params) for op, is_run in zip(ops, wanted, strict=True) if is_run]


def _attention(
    inputs: _Inputs, name: str, dropout: int, causal: int, mask: int | None
) -> list[Problem]:
    is_backward = name.endswith("backward")
    if name == "flash_attention" and inputs.types[3] != "Scalar":  # After three fp8 scales.
        dropout, causal = dropout + 3, causal + 3
    q, k, v = ([1, 1, *dims] for dims in inputs.dims[is_backward:][:3])
    is_causal, seq_kv = inputs.flag(causal), k[-2]
    # Only flash attention on a GPU aligns its mask at the bottom right, as the problem does.
    if is_causal and name.removesuffix("_backward") != "flash_attention":
        if q[-2] > seq_kv:
            raise Unstated("its causal mask is aligned at the top left, over fewer keys")
        seq_kv = q[-2]
    if mask is not None and inputs.is_tensor(mask):
        inputs.assume("Attention with a mask or bias tensor is listed without it.")
    if float(inputs.value(dropout) or 0):
        inputs.assume("Attention with dropout is listed without it.")
    if "math" in name:
        inputs.assume("Attention that ran unfused, on the math path, is listed as one problem.")
    problem = stated(
        "attention_backward" if is_backward else "attention",
        **{"batch": math.prod(q[:-3]), "heads_q": q[-3], "heads_kv": k[-3]},
        **{"seq_q": q[-2], "seq_kv": seq_kv, "head_dim_qk": q[-1], "head_dim_v": v[-1]},
        **{"causal": int(is_causal), "dtype": inputs.dtype(is_backward)},
    )
    return [problem]


def _unread(inputs: _Inputs) -> list[Problem]:
    raise Unstated("no problem states this operator")


# The places of dropout_p, is_causal and the mask among each one's inputs.
_ATTENTIONS = {
    "flash_attention": (3, 4, None),
    "flash_attention_backward": (10, 11, None),
    "flash_attention_for_cpu": (3, 4, 5),
    "flash_attention_for_cpu_backward": (6, 7, 8),
    "efficient_attention": (5, 6, 3),
    "efficient_attention_backward": (9, 11, 4),
    "cudnn_attention": (5, 6, 3),
    "cudnn_attention_backward": (13, 14, 8),
    "fused_attention_overrideable": (4, 5, 3),
    "fused_attention_overrideable_backward": (12, 13, 4),
    "attention_math": (4, 5, 3),
    "attention_math_for_mps": (4, 5, 3),
}
# Products that are counted as skipped, unless they run within an operator that is read.
_UNREAD = (
    *("mv", "addmv", "addbmm", "_weight_int4pack_mm", "_weight_int8pack_mm", "_cslt_sparse_mm"),
    *("_scaled_grouped_mm_v2", "_flash_attention_forward", "_flash_attention_backward"),
    *("_efficient_attention_forward", "_efficient_attention_backward", "_cudnn_rnn", "miopen_rnn"),
    "mkldnn_rnn_layer",
)
_READERS: dict[str, Callable[[_Inputs], list[Problem]]] = {
    **dict.fromkeys(("mm", "bmm", "_int_mm"), _mm),
    **dict.fromkeys(("addmm", "addmm_"), _addmm),
    **dict.fromkeys(("baddbmm", "baddbmm_"), _baddbmm),
    "_addmm_activation": _addmm_activation,
    "_scaled_mm": partial(_scaled_mm, scales=(2, 3), bias=4, out=6),
    "_scaled_mm_v2": partial(_scaled_mm, scales=(2, 5), bias=8, out=9),
    "_grouped_mm": _grouped_mm,
    "_scaled_grouped_mm": partial(_grouped_mm, ends=4),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "convolution_backward": partial(_convolution, at=1),
    **{
        f"_scaled_dot_product_{name}": partial(
            _attention, name=name, dropout=dropout, causal=causal, mask=mask
        )
        for name, (dropout, causal, mask) in _ATTENTIONS.items()
    },
    **dict.fromkeys(_UNREAD, _unread),
}
OPERATORS = {f"aten::{name}": reader for name, reader in _READERS.items()}
