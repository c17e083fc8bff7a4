"""Filling the templates in `kernels/mlir/` for a problem."""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from string import Template
from typing import Any

from kernwatch import paths
from kernwatch.model.dtypes import DTYPES, is_integer
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Attention, Conv, Gemm, Problem


def signature(problem: Problem) -> tuple[TensorSpec, ...]:
    """The inputs and then the outputs as the MLIR has them: the same bytes, in fewer axes."""
    tensors = (*problem.inputs, *problem.outputs)
    if isinstance(problem, Gemm) and problem.batch == 1:
        return tuple(TensorSpec(shape[1:], dtype) for shape, dtype in tensors)
    if isinstance(problem, Attention):
        kv_heads = (problem.batch * problem.heads_kv,)
        group = problem.heads_q // problem.heads_kv
        q_heads = (*kv_heads, group) if group > 1 else kv_heads
        heads = (q_heads, kv_heads, kv_heads, q_heads)
        return tuple(
            TensorSpec((*leading, *shape[2:]), dtype)
            for leading, (shape, dtype) in zip(heads, tensors, strict=True)
        )
    return tensors


def gemm(problem: Gemm, *, dynamic_m: bool = False, attributes: str = "") -> str:
    a_dims, b_dims, out_dims = _gemm_dims(problem)
    read_m = f"%axis = arith.constant {a_dims.index('m')} : index\n%m = tensor.dim %a, %axis : !a"
    return _template("gemm").substitute(
        _gemm_fields(problem, "?" if dynamic_m else problem.m, attributes),
        prologue=read_m if dynamic_m else "",
        dynamic_sizes="%m" if dynamic_m else "",
        dims=", ".join([*out_dims, "k"]),
        a_dims=", ".join(a_dims),
        b_dims=", ".join(b_dims),
    )


def split_k_gemm(problem: Gemm, slices: int, *, attributes: str = "") -> str:
    """Written out, because the compiler's own switch for this skips a linalg.generic."""
    a_dims, b_dims, out_dims = _gemm_dims(problem)
    sizes = {"s": slices, "b": problem.batch, "m": problem.m, "n": problem.n}
    sizes["k"] = problem.k // slices
    fields = _gemm_fields(problem, problem.m, attributes)
    for name, dims in (("a", a_dims), ("b", b_dims)):
        sliced = dims.replace("k", "sk")
        shape = [sizes[dim] for dim in sliced]
        groups = [[sliced.index(part) for part in dim.replace("k", "sk")] for dim in dims]
        fields[f"{name}_dims"] = ", ".join(sliced)
        fields[f"sliced_{name}"] = _tensor(shape, problem.dtype)
        fields[f"slicing_{name}"] = f"{groups} output_shape {shape}"
    return _template("gemm_split_k").substitute(
        fields,
        parts=_tensor([sizes[dim] for dim in f"s{out_dims}"], problem.acc_dtype),
        add="arith.addi" if is_integer(problem.acc_dtype) else "arith.addf",
    )


def _gemm_dims(problem: Gemm) -> tuple[str, str, str]:
    """The axes of A, B and the result, a letter each."""
    batch = "b" if problem.batch > 1 else ""
    a_dims = "km" if problem.trans_a else "mk"
    b_dims = "nk" if problem.trans_b else "kn"
    return batch + a_dims, batch + b_dims, batch + "mn"


def _gemm_fields(problem: Gemm, m: int | str, attributes: str) -> dict[str, str]:
    a_dims, b_dims, out_dims = _gemm_dims(problem)
    sizes = {"b": problem.batch, "m": m, "n": problem.n, "k": problem.k}

    def tensor(dims: str, dtype: str) -> str:
        return _tensor([sizes[dim] for dim in dims], dtype)

    return _accumulation(problem.dtype, problem.acc_dtype, problem.out_dtype) | {
        "a": tensor(a_dims, problem.dtype),
        "b": tensor(b_dims, problem.dtype),
        "acc": tensor(out_dims, problem.acc_dtype),
        "out": tensor(out_dims, problem.out_dtype),
        "out_dims": ", ".join(out_dims),
        "parallel": ", ".join(['"parallel"'] * len(out_dims)),
        "attributes": f"attrs = {{{attributes}}}" if attributes else "",
        "multiply_add": _multiply_add(problem.dtype, problem.acc_dtype),
    }


def conv(problem: Conv) -> str:
    image, filters, out = signature(problem)
    pad = problem.pad
    padded = problem.image_shape(problem.h_in + 2 * pad, problem.w_in + 2 * pad, problem.c)
    return _template("conv").substitute(
        _accumulation(problem.dtype, problem.acc_dtype, problem.out_dtype),
        image=_tensor(*image),
        padded=_tensor(padded, problem.dtype),
        filters=_tensor(*filters),
        acc=_tensor(out.shape, problem.acc_dtype),
        out=_tensor(*out),
        in_zero=_zero(problem.dtype),
        pads=f"0, {pad}, {pad}, 0" if problem.channels_last else f"0, 0, {pad}, {pad}",
        layout=problem.layout,
        stride=problem.stride,
    )


def attention(problem: Attention) -> str:
    q, k, v, out = signature(problem)
    heads = "b, g" if len(q.shape) == 4 else "b"
    dims = f"{heads}, m, n, k1, k2"
    mask = _tensor((problem.seq_q, problem.seq_kv), "i1")
    masking = {
        "mask": _template("causal_mask").substitute(
            mask=mask, offset=problem.seq_kv - problem.seq_q
        ),
        "mask_operand": "%mask,",
        "mask_map": f"affine_map<({dims}) -> (m, k2)>,",
        "mask_type": f"{mask},",
    }
    return _template("attention").substitute(
        masking if problem.causal else dict.fromkeys(masking, ""),
        q=_tensor(*q),
        k=_tensor(*k),
        v=_tensor(*v),
        acc=_tensor(out.shape, "f32"),
        out=_tensor(*out),
        scale="0x" + struct.pack(">f", problem.scale).hex().upper(),
        dims=dims,
        heads=heads,
        finish=_finish("f32", out.dtype),
    )


# The ops that IREE has.
LOWERINGS: dict[str, Callable[[Any], str]] = {"gemm": gemm, "conv": conv, "attention": attention}
# The backend's `op_params`: a lowering that handles a parameter outside its op's stem lists it.
OP_PARAMS: dict[str, Sequence[str]] = {}


@cache
def _template(name: str) -> Template:
    return Template((paths.KERNELS / "mlir" / f"{name}.mlir").read_text(encoding="utf-8"))


def _tensor(shape: Sequence[object], dtype: str) -> str:
    return f"tensor<{'x'.join(map(str, (*shape, dtype)))}>"


def _zero(dtype: str) -> str:
    return "0" if is_integer(dtype) else "0.0"


def _accumulation(dtype: str, acc: str, out: str) -> dict[str, str]:
    return {"in_type": dtype, "acc_type": acc, "zero": _zero(acc), "finish": _finish(acc, out)}


def _multiply_add(dtype: str, acc: str) -> str:
    extend, kind = ("extsi", "i") if is_integer(dtype) else ("extf", "f")
    lines, operands = [], "%x, %y"
    if dtype != acc:
        lines = [f"%wide_{name} = arith.{extend} %{name} : {dtype} to {acc}" for name in "xy"]
        operands = "%wide_x, %wide_y"
    lines.append(f"%product = arith.mul{kind} {operands} : {acc}")
    lines.append(f"%next = arith.add{kind} %partial, %product : {acc}")
    return "\n    ".join(lines)


def _finish(acc: str, out: str) -> str:
    """Return %sum in the result type."""
    if acc == out:
        return "return %sum : !out"
    if is_integer(acc):
        convert = "trunci"
    else:
        convert = "extf" if DTYPES[out].bits > DTYPES[acc].bits else "truncf"
    return f"%result = arith.{convert} %sum : !acc to !out\n  return %result : !out"
