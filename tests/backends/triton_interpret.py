"""Run kernels in Triton's interpreter and check them. Needs a Python that has Triton.

Usage: triton_interpret.py "PROBLEM VARIANT TARGET [wide]"...  Prints a JSON object of verdicts.
"""

import json
import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
from triton.runtime import interpreter

from kernwatch.backends.triton.compiler import kernel_module
from kernwatch.backends.triton.planners import BY_OP, make_plan
from kernwatch.backends.triton.runtime import all_tensors
from kernwatch.model.kernel import Kernel
from kernwatch.ops import parse_problem
from kernwatch.runner.measure.check import Checker

FLOATS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5": torch.float8_e5m2,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def convert_float(data, source, wanted, rounding=None):
    raw = torch.frombuffer(bytearray(data.tobytes()), dtype=FLOATS[source.scalar.name])
    converted = raw.to(FLOATS[wanted.scalar.name]).view(torch.uint8).numpy()
    return converted.view(f"uint{wanted.scalar.primitive_bitwidth}").reshape(data.shape)


def mend_interpreter():
    """It rounds to fp8 and bf16 wrongly and multiplies bf16 as integers, unlike any GPU."""
    builder, float32 = interpreter.InterpreterBuilder, interpreter.tl.float32
    create_dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor

    def widened(tile):
        if not tile.dtype.is_bf16():
            return tile
        data = convert_float(tile.data, tile.dtype, float32).view(np.float32)
        return interpreter.TensorHandle(data, float32)

    def patch_index(tensor, *rest):
        patch_tensor(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # For NumPy 2.4 and later.

    interpreter._convert_float = convert_float
    interpreter._patch_lang_tensor = patch_index
    builder.create_dot = lambda self, a, b, *rest: create_dot(self, widened(a), widened(b), *rest)


def verdict(problem_id, variant, target, wide=None):
    problem = parse_problem(problem_id)
    plan = make_plan(Kernel(problem, "triton", variant), target)
    checker = Checker(problem, "cpu", seed=1)
    inputs = checker.inputs
    tensors = all_tensors(plan, inputs)
    for step in plan.steps:
        function = getattr(kernel_module(BY_OP[problem.op].file), step.function)
        constants = step.constants | ({"WIDE": True} if wide else {})
        function[(step.programs,)](*(tensors[index] for index in step.tensors), **constants)
    checker.record(tensors[-1])
    return vars(checker.verdict())


if __name__ == "__main__":
    mend_interpreter()
    print(json.dumps({case: verdict(*case.split()) for case in sys.argv[1:]}))
