"""A GEMM and its epilogue, which IREE fuses into one dispatch."""

from kernwatch.backends.iree.mlir import Function, Lowering, Program, converted, f32_literal
from kernwatch.ops.activations import GELU_CUBIC, GELU_LINEAR
from kernwatch.ops.fused_gemm import FusedGemm

_TIMES_SIGMOID = """
    %one = arith.constant 1.0 : f32
    %negative = arith.negf %argument : f32
    %power = math.exp %negative : f32
    %divisor = arith.addf %one, %power : f32
    %activated = arith.divf %value, %divisor : f32"""
# Lines of a body that define %activated from %value, in f32.
ACTIVATION_BODIES = {
    "none": converted("%activated", "%value", "f32", "f32"),
    "relu": """
        %floor = arith.constant 0.0 : f32
        %activated = arith.maximumf %value, %floor : f32""",
    "gelu": f"""
        %half = arith.constant 0.5 : f32
        %root_half = arith.constant {f32_literal(0.5**0.5)} : f32
        %argument = arith.mulf %value, %root_half : f32
        %erf = math.erf %argument : f32
        %share = math.fma %erf, %half, %half : f32
        %activated = arith.mulf %value, %share : f32""",
    "gelu_tanh": f"""
        %linear = arith.constant {f32_literal(GELU_LINEAR)} : f32
        %cubic = arith.constant {f32_literal(GELU_CUBIC)} : f32
        %square = arith.mulf %value, %value : f32
        %factor = math.fma %square, %cubic, %linear : f32
        %argument = arith.mulf %value, %factor : f32{_TIMES_SIGMOID}""",
    "silu": _TIMES_SIGMOID.replace("%argument", "%value"),
}


def _fused_gemm(problem: FusedGemm) -> Program:
    main, dtype = Function(*problem.inputs), problem.dtype
    a, b, *bias = main.arguments
    left, right = (
        (a, "k, m" if problem.trans_a else "m, k"),
        (b, "n, k" if problem.trans_b else "k, n"),
    )
    loops = {"m": problem.m, "n": problem.n}
    sums = main.contract(loops | {"k": problem.k}, left, right, "m, n")
    biased = f"{converted('%bias', '%x1', dtype, 'f32')}\n%value = arith.addf %x0, %bias : f32"
    body = f"""
        {biased if bias else converted("%value", "%x0", "f32", "f32")}
        {ACTIVATION_BODIES[problem.activation]}
        {converted("%next", "%activated", "f32", problem.out_dtype)}"""
    inputs = [(sums, "m, n"), *((values, "n") for values in bias)]
    return main.program(main.generic(loops, inputs, "m, n", problem.out_dtype, body))


LOWERINGS = (Lowering("fused_gemm", _fused_gemm, ("bias", "out_dtype")),)
