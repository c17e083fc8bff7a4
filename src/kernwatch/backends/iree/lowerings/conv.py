"""Convolution."""

from kernwatch.backends.iree.mlir import (
    Lowering,
    Program,
    accumulation,
    template,
    tensor_type,
    zero_of,
)
from kernwatch.ops import Conv


def _forward(problem: Conv) -> Program:
    image, filters, out = signature = (*problem.inputs, problem.output)
    pad = problem.pad
    padded = problem.image_shape(problem.h_in + 2 * pad, problem.w_in + 2 * pad, problem.c)
    text = template("conv").substitute(
        accumulation(problem.dtype, problem.acc_dtype, problem.out_dtype),
        image=tensor_type(*image),
        padded=tensor_type(padded, problem.dtype),
        filters=tensor_type(*filters),
        acc=tensor_type(out.shape, problem.acc_dtype),
        out=tensor_type(*out),
        in_zero=zero_of(problem.dtype),
        pads=f"0, {pad}, {pad}, 0" if problem.channels_last else f"0, 0, {pad}, {pad}",
        layout=problem.layout,
        stride=problem.stride,
    )
    return Program(text, signature)


LOWERINGS = (Lowering("conv", _forward),)
