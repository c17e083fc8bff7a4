"""Attention, and IREE's fused op for the lowerings that build on it."""

from kernwatch.backends.iree.mlir import (
    Function,
    Indexed,
    Lowering,
    Program,
    Value,
    affine_maps,
    f32_literal,
    finish,
    template,
    tensor_type,
)
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Attention
from kernwatch.ops.attention_base import DenseAttention

_WINDOW = """
    %window = arith.constant {} : index
    %distance = arith.subi %last, %key : index
    %near = arith.cmpi slt, %distance, %window : index
    %inside = arith.andi %visible, %near : i1"""


def grouped_signature(problem: DenseAttention) -> tuple[TensorSpec, ...]:
    """Q, K, V and the result, with one axis for all key heads, and one for a group of several."""
    kv_heads = (problem.batch * problem.heads_kv,)
    q_heads = (*kv_heads, problem.group) if problem.group > 1 else kv_heads
    heads = (q_heads, kv_heads, kv_heads, q_heads)
    return tuple(
        TensorSpec((*leading, *shape[2:]), dtype)
        for leading, (shape, dtype) in zip(heads, problem.forward_tensors, strict=True)
    )


def _forward(problem: Attention) -> Program:
    q, k, v, out = signature = grouped_signature(problem)
    heads = "b, g" if len(q.shape) == 4 else "b"
    dims = f"{heads}, m, n, k1, k2"
    mask = tensor_type((problem.seq_q, problem.seq_kv), "i1")
    masking = {
        "mask": template("causal_mask").substitute(
            mask=mask,
            offset=problem.seq_kv - problem.seq_q,
            window=_WINDOW.format(problem.window) if problem.window else "",
            result="%inside" if problem.window else "%visible",
        ),
        "mask_operand": "%mask,",
        "mask_map": f"affine_map<({dims}) -> (m, k2)>,",
        "mask_type": f"{mask},",
    }
    text = template("attention").substitute(
        masking if problem.causal else dict.fromkeys(masking, ""),
        q=tensor_type(*q),
        k=tensor_type(*k),
        v=tensor_type(*v),
        acc=tensor_type(out.shape, "f32"),
        out=tensor_type(*out),
        scale=f32_literal(problem.scale),
        dims=dims,
        heads=heads,
        finish=finish("f32", out.dtype),
    )
    return Program(text, signature)


def attend(
    function: Function, loops: str, q: Indexed, k: Indexed, v: Indexed, scale: float, *mask: Indexed
) -> Value:
    """The result has Q's type and axes, with V's last axis in place of Q's."""
    axes = f"{q[1].rpartition(', ')[0]}, {v[1].rpartition(', ')[2]}"
    init = function.empty((*q[0].shape[:-1], v[0].shape[-1]), "f32")
    operands = [(str(x), x.type, indices) for x, indices in (q, k, v, *mask, (init, axes))]
    operands.insert(3, (function.constant(scale), "f32", ""))
    names, types, indices = zip(*operands, strict=True)
    # The generic form: the op's own syntax differs between IREE releases.
    op = (
        f'"iree_linalg_ext.attention"({", ".join(names)}) <{{\n'
        f"  indexing_maps = {affine_maps(loops.split(', '), indices)}\n}}> ({{\n"
        '^bb0(%score: f32):\n  "iree_linalg_ext.yield"(%score) : (f32) -> ()\n'
        f"}}) : ({', '.join(types)}) ->"
    )
    return function.convert(function.tensor(op, init.shape, "f32"), q[0].dtype)


LOWERINGS = (Lowering("attention", _forward, params=("window",)),)
