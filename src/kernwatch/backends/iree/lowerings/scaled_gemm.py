"""Scaled GEMM, in the forms that IREE gives matrix instructions."""

from kernwatch.backends.iree.mlir import Function, Lowering, Program, Value, converted, operands
from kernwatch.model.dtypes import FP4
from kernwatch.model.problem import TensorSpec
from kernwatch.ops.scaled_gemm import ScaledGemm


def _scaled_gemm(problem: ScaledGemm) -> Program:
    if problem.scaling in ("tensor", "row"):
        return _scaled_afterwards(problem)
    a, b, *scales = problem.inputs
    blocks = problem.k // problem.block
    blocked = (
        TensorSpec((rows, blocks, width // blocks), dtype) for (rows, width), dtype in (a, b)
    )
    main = Function(*blocked, *scales)
    loops = {"m": problem.m, "n": problem.n, "kb": blocks, "k": problem.block}
    total = _mx(main, loops, problem.dtype) if problem.scaling == "mx" else _by_block(main, loops)
    if problem.bias:
        total = _biased(main, total)
    return main.program(main.convert(total, problem.out_dtype))


def _biased(main: Function, sums: Value) -> Value:
    bias, (m, n) = main.arguments[4], sums.shape
    body = f"{converted('%bias', '%x1', bias.dtype, 'f32')}\n%next = arith.addf %x0, %bias : f32"
    return main.generic({"m": m, "n": n}, [(sums, "m, n"), (bias, "n")], "m, n", "f32", body)


def _scaled_afterwards(problem: ScaledGemm) -> Program:
    by_row = problem.scaling == "row"
    scales = problem.inputs[2:4] if by_row else [TensorSpec((), "f32")] * 2
    main = Function(*problem.inputs[:2], *scales, *problem.inputs[4:])
    a, b, of_a, of_b = main.arguments[:4]
    loops = {"m": problem.m, "n": problem.n}
    sums = main.contract(loops | {"k": problem.k}, (a, "m, k"), (b, "n, k"), "m, n")
    dtype = "f32" if problem.bias else problem.out_dtype
    body = f"{_scaled(sums.dtype)}\n{converted('%next', '%scaled', 'f32', dtype)}"
    inputs = [(sums, "m, n"), (of_a, "m" * by_row), (of_b, "n" * by_row)]
    total = main.generic(loops, inputs, "m, n", dtype, body)
    if problem.bias:
        total = _biased(main, total)
    return main.program(main.convert(total, problem.out_dtype))


def _scaled(dtype: str) -> str:
    return f"""
        {converted("%sum", "%x0", dtype, "f32")}
        %scale = arith.mulf %x1, %x2 : f32
        %scaled = arith.mulf %sum, %scale : f32"""


def _by_block(main: Function, loops: dict[str, int]) -> Value:
    """A product for each block of K, then their scaled sum. As one op it gets no matrix unit."""
    a, b, of_a, of_b = main.arguments[:4]
    by_block = {name: loops[name] for name in ("kb", "m", "n", "k")}
    parts = main.contract(by_block, (a, "m, kb, k"), (b, "n, kb, k"), "kb, m, n")
    lookup = f"""
        %row = linalg.index 0 : index
        %block = linalg.index 1 : index
        %side = arith.constant {loops["k"]} : index
        %band = arith.divui %row, %side : index
        %next = tensor.extract {of_b}[%band, %block] : {of_b.type}"""
    of_rows = main.generic({"n": loops["n"], "kb": loops["kb"]}, [], "n, kb", "f32", lookup)
    inputs = [(parts, "kb, m, n"), (of_a, "kb, m"), (of_rows, "n, kb")]
    body = f"{_scaled(parts.dtype)}\n%next = arith.addf %partial, %scaled : f32"
    over_blocks = {name: loops[name] for name in ("m", "n", "kb")}
    return main.generic(over_blocks, inputs, "m, n", "f32", body)


def _mx(main: Function, loops: dict[str, int], dtype: str) -> Value:
    def cast(value: Value, shape: tuple[int, ...], wanted: str) -> Value:
        return main.tensor(f"iree_tensor_ext.bitcast {operands([value])} ->", shape, wanted)

    a, b = main.arguments[:2]
    if dtype == FP4:
        a, b = (cast(value, (*value.shape[:2], loops["k"]), FP4) for value in (a, b))
    of_a, of_b = (cast(value, value.shape, "f8E8M0FNU") for value in main.arguments[2:4])
    body = f"""
        %left = arith.scaling_extf %x0, %x2 : {dtype}, f8E8M0FNU to f32
        %right = arith.scaling_extf %x1, %x3 : {dtype}, f8E8M0FNU to f32
        %product = arith.mulf %left, %right : f32
        %next = arith.addf %partial, %product : f32"""
    inputs = [(a, "m, kb, k"), (b, "n, kb, k"), (of_a, "m, kb"), (of_b, "n, kb")]
    return main.generic(loops, inputs, "m, n", "f32", body)


LOWERINGS = (Lowering("scaled_gemm", _scaled_gemm, ("bias",)),)
