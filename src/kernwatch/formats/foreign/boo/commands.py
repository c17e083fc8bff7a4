"""The commands of iree-turbine's BOO driver, which only resemble MIOpenDriver's."""

import ast
import json
import shlex
from typing import NamedTuple

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign.sheet import OmittedError
from kernwatch.formats.problem_lists.aten import OPERATORS, AtenCall, call_problems
from kernwatch.formats.problem_lists.listed import Assuming, CallTally
from kernwatch.formats.problem_lists.miopen import conv_problems, read_command
from kernwatch.formats.table import read_whole
from kernwatch.ops import Problem, make_problem

_LONGEST = 4096
# These say how it is timed, and what the inputs hold.
_DRIVER_FLAGS = ("--iter", "-i", "--time", "-t", "--timing", "--splat-input-value")
_GEMM_TYPES = {"gemm": "f32", "gemmfp16": "f16", "gemmbfp16": "bf16"}
# A is a_w × a_h, so -k gives the rows and -m the inner size.
_GEMM_FLAGS = {
    **{"--a_w": "m", "-k": "m", "--a_h": "k", "-m": "k", "--b_w": "n", "-n": "n"},
    **{"--transA": "trans_a", "-u": "trans_a", "--transB": "trans_b", "-v": "trans_b"},
    **{"--forw": "forw", "-F": "forw"},
}


class BooCommand(NamedTuple):
    problem: Problem
    iterations: int
    # No convolution's problem has one, so it goes into the variant.
    has_bias: bool = False


def read_boo_command(text: str, notes: Assuming) -> BooCommand:
    if len(text) > _LONGEST:
        raise InputError(f"The command is over the limit of {_LONGEST:,} characters.")
    try:
        given = shlex.split(" ".join(text.strip("`*").split()))
    except ValueError:
        raise InputError("The command has a quote that is never closed.") from None
    parts = (part for word in given for part in word.split("=", int(word.startswith("-"))))
    words, iterations = [], 100
    for word in parts:
        if word not in _DRIVER_FLAGS:
            words.append(word)
        elif (value := next(parts, "")) and word in ("--iter", "-i"):
            iterations = max(1, read_whole(value, word))
    if words and "MIOpenDriver" in words[0]:
        del words[0]
    operator = words[0].lower() if words else ""
    if operator.startswith("conv"):
        return _conv(operator, words[1:], iterations, notes)
    if operator in _GEMM_TYPES:
        return BooCommand(_gemm(operator, words[1:], notes), iterations)
    if operator in OPERATORS:
        return BooCommand(_aten(operator, words[1:]), iterations)
    if not operator.replace("::", "_").isidentifier():
        raise InputError(f"{text[:40]!r} is no command such as `convbfp16 -n 8 -c 64`.")
    raise OmittedError(f"no problem states the operator {operator:.40}")


def _conv(operator: str, words: list[str], iterations: int, notes: Assuming) -> BooCommand:
    """Here -F is 1 by default and is no mask, and a layout's letters decide the rank."""
    _, flags = read_command(" ".join(["MIOpenDriver", operator, "-F", "1", *words]))
    if flags["forw"] in ("6", "7", "8", "9", "10"):
        raise OmittedError("it times several gradients together, or a bias's, which no op does")
    if flags["forw"] not in ("1", "2", "4"):
        raise InputError(f"The BOO driver's -F must be 1, 2 or 4, not {flags['forw']!r:.40}.")
    if any("D" in flags[f"{name}_layout"] for name in ("in", "fil", "out")):
        flags["spatial_dim"] = "3"
    (problem,) = conv_problems(operator, flags, notes).values()
    has_bias = flags["bias"] not in ("", "0") and flags["forw"] == "1"
    if has_bias:
        notes.assume("A convolution whose time includes adding a bias is the variant bias=1.")
    return BooCommand(problem, iterations, has_bias)


def _gemm(operator: str, words: list[str], notes: Assuming) -> Problem:
    values = {"m": 256, "n": 256, "k": 256, "forw": 1}
    for flag, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if flag not in _GEMM_FLAGS:
            raise unknown("flag of BOO's gemm", flag, _GEMM_FLAGS)
        values[_GEMM_FLAGS[flag]] = read_whole(value, flag)
    if values.pop("forw") != 1:
        raise OmittedError("it is a GEMM's gradient, whose operands the command does not give")
    notes.assume("In BOO's gemm command, -k (--a_w) is the rows, m, and -m (--a_h) is k.")
    return make_problem("gemm", {**values, "dtype": _GEMM_TYPES[operator]})


def _aten(operator: str, words: list[str]) -> Problem:
    """Its arguments are a profiler's dims, types, strides and values, as Python's lists."""
    try:
        dims, types, strides, values = (json.dumps(ast.literal_eval(w)).encode() for w in words)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{operator} needs four lists: its inputs' dims, types, strides and values."
        ) from None
    problems = call_problems(AtenCall(operator, dims, types, strides, values), tally := CallTally())
    if len(problems) != 1 or tally.assumed:
        raise OmittedError(f"this call of {operator} does other work than any one problem")
    return problems[0]
