"""Backward attention. IREE has no fused op for it: five matmuls, with the scores in memory."""

from kernwatch.backends.iree.lowerings.attention import grouped_signature
from kernwatch.backends.iree.mlir import Function, Indexed, Lowering, Program, Value, converted
from kernwatch.ops.attention_backward import AttentionBackward


def _backward(problem: AttentionBackward) -> Program:
    q_spec, k_spec, v_spec, out_spec = grouped_signature(problem)
    lse_spec = out_spec._replace(shape=out_spec.shape[:-1], dtype="f32")
    function = Function(q_spec, k_spec, v_spec, out_spec, lse_spec, out_spec)
    dtype, rows = problem.dtype, "b, g, m" if problem.group > 1 else "b, m"
    pairs = f"{rows}, n"
    # d runs over a query or key, and e over a value.
    axes = (f"{rows}, d", "b, n, d", "b, n, e", f"{rows}, e", rows, f"{rows}, e")
    q, k, v, out, lse, d_out = tensors = list(zip(function.arguments, axes, strict=True))
    sizes = {
        name: size
        for value, names in tensors
        for name, size in zip(names.split(", "), value.shape, strict=True)
    }

    def loops(*indices: str) -> dict[str, int]:
        return {name: sizes[name] for names in indices for name in names.split(", ")}

    def product(left: Indexed, right: Indexed, result: str) -> Indexed:
        return function.contract(loops(result, left[1]), left, right, result), result

    def gradient(left: Indexed, right: Indexed, of: Indexed) -> Value:
        return function.convert(product(left, right, of[1])[0], dtype)

    scale = function.constant(problem.scale)
    body = f"""
        %scaled = arith.mulf %x0, {scale} : f32
        %shifted = arith.subf %scaled, %x1 : f32
        %weight = math.exp %shifted : f32
        {_masking(function, problem, len(lse_spec.shape)) if problem.causal else ""}
        {converted("%next", "%masked" if problem.causal else "%weight", "f32", dtype)}
    """
    weights = function.generic(loops(pairs), [product(q, k, pairs), lse], pairs, dtype, body), pairs
    body = f"""
        {converted("%weight", "%x0", dtype, "f32")}
        %centred = arith.subf %x1, %x2 : f32
        %weighted = arith.mulf %weight, %centred : f32
        %scaled = arith.mulf %weighted, {scale} : f32
        {converted("%next", "%scaled", "f32", dtype)}
    """
    parts = [weights, product(d_out, v, pairs), product(d_out, out, rows)]
    d_scores = function.generic(loops(pairs), parts, pairs, dtype, body), pairs
    return function.program(
        gradient(d_scores, k, q), gradient(d_scores, q, k), gradient(weights, d_out, v)
    )


def _masking(function: Function, problem: AttentionBackward, key_axis: int) -> str:
    offset = function.constant(problem.seq_kv - problem.seq_q, "index")
    return f"""
        %query = linalg.index {key_axis - 1} : index
        %key = linalg.index {key_axis} : index
        %last = arith.addi %query, {offset} : index
        %visible = arith.cmpi sle, %key, %last : index
        %masked = arith.select %visible, %weight, {function.zero("f32")} : f32
    """


LOWERINGS = (Lowering("attention_backward", _backward),)
