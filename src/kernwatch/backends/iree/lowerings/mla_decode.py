"""Absorbed MLA decode: attention whose V is a slice of its K."""

from kernwatch.backends.iree.lowerings.attention import attend
from kernwatch.backends.iree.mlir import Function, Lowering, Program
from kernwatch.ops.mla_decode import MlaDecode


def _decode(problem: MlaDecode) -> Program:
    function = Function(*problem.inputs)
    q, cache = function.arguments
    shape = [problem.batch, problem.seq_kv, problem.latent_dim]
    op = f"tensor.extract_slice {cache}[0, 0, 0] {shape} [1, 1, 1] : {cache.type} to"
    values = function.tensor(op, shape, problem.dtype)
    tensors = (q, "b, m, k1"), (cache, "b, k2, k1"), (values, "b, k2, n")
    return function.program(attend(function, "b, m, n, k1, k2", *tensors, problem.scale))


LOWERINGS = (Lowering("mla_decode", _decode),)
