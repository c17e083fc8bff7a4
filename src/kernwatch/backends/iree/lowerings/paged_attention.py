"""Paged attention: a gather of each pool, which IREE may fuse into the attention."""

from kernwatch.backends.iree.lowerings.attention import attend
from kernwatch.backends.iree.mlir import Function, Lowering, Program
from kernwatch.ops.paged_attention import PagedAttention


def _paged(problem: PagedAttention) -> Program:
    queries, *others = problem.inputs
    shape = (problem.batch, problem.heads_kv, problem.group, problem.head_dim_qk)
    function = Function(queries._replace(shape=shape), *others)
    q, k, v, table, lengths = function.arguments
    slots = {"b": problem.batch, "page": table.shape[1], "k2": problem.page_size}
    body = f"""
        %page = linalg.index 1 : index
        %slot = linalg.index 2 : index
        %first = arith.muli %page, {function.constant(problem.page_size, "index")} : index
        %key = arith.addi %first, %slot : index
        %length = arith.index_cast %x0 : i32 to index
        %next = arith.cmpi slt, %key, %length : index
    """
    mask = function.generic(slots, [(lengths, "b")], "b, page, k2", "i1", body)
    out = attend(
        function,
        "b, h, m, n, k1, page, k2",
        (q, "b, h, m, k1"),
        (function.gather(k, table), "b, page, h, k2, k1"),
        (function.gather(v, table), "b, page, h, k2, n"),
        problem.scale,
        (mask, "b, page, k2"),
    )
    return function.program(out)


LOWERINGS = (Lowering("paged_attention", _paged),)
