"""Attention."""

from kernwatch.backends.iree.mlir import (
    Lowering,
    Program,
    f32_literal,
    finish,
    template,
    tensor_type,
)
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Attention


def _signature(problem: Attention) -> tuple[TensorSpec, ...]:
    kv_heads = (problem.batch * problem.heads_kv,)
    group = problem.heads_q // problem.heads_kv
    q_heads = (*kv_heads, group) if group > 1 else kv_heads
    heads = (q_heads, kv_heads, kv_heads, q_heads)
    return tuple(
        TensorSpec((*leading, *shape[2:]), dtype)
        for leading, (shape, dtype) in zip(heads, (*problem.inputs, problem.output), strict=True)
    )


def _forward(problem: Attention) -> Program:
    q, k, v, out = signature = _signature(problem)
    heads = "b, g" if len(q.shape) == 4 else "b"
    dims = f"{heads}, m, n, k1, k2"
    mask = tensor_type((problem.seq_q, problem.seq_kv), "i1")
    masking = {
        "mask": template("causal_mask").substitute(
            mask=mask, offset=problem.seq_kv - problem.seq_q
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


LOWERINGS = (Lowering("attention", _forward),)
