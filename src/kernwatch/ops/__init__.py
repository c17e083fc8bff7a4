"""Ops, one module each.

`Problem`, `TensorSpec`, `param`, `Launch` and `Unsupported` are public, for ops in other packages.
"""

from kernwatch.model.problem import TensorSpec
from kernwatch.ops.attention import Attention
from kernwatch.ops.base import Launch, Problem, Unsupported, param
from kernwatch.ops.conv import Conv
from kernwatch.ops.conv_base import LAYOUTS
from kernwatch.ops.gemm import Gemm
from kernwatch.ops.registry import (
    built_in_ops,
    example_problem,
    get_op,
    kernel_of,
    make_problem,
    op_names,
    op_words,
    parse_problem,
    plugin_faults,
    sort_ops,
)

__all__ = [
    "LAYOUTS",
    "Attention",
    "Conv",
    "Gemm",
    "Launch",
    "Problem",
    "TensorSpec",
    "Unsupported",
    "built_in_ops",
    "example_problem",
    "get_op",
    "kernel_of",
    "make_problem",
    "op_names",
    "op_words",
    "param",
    "parse_problem",
    "plugin_faults",
    "sort_ops",
]
