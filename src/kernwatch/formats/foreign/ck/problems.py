"""The problem of one call of ckProfiler, from its command, its tensors and its result."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError, OmittedError, Sheet
from kernwatch.formats.problem_lists.calls import axis_params, gemm_problem, stated
from kernwatch.formats.table import read_whole
from kernwatch.model.dtypes import DTYPES
from kernwatch.ops import Problem
from kernwatch.ops.conv_base import ConvAxis

T = TypeVar("T")
_ECHO = "Put its ckProfiler command above it, as `set -x` does."

# By the command's first number: the types of A, B and the result, and any other to compute in.
_PLAIN = ("f32 f32 f32", "f16 f16 f16", "bf16 bf16 bf16", "i8 i8 i8")
_MIXED = (*_PLAIN, "fp8 f16 f16", "f16 fp8 f16", "f16 f16 f16 fp8", "fp8 fp8 bf16")
_UNIVERSAL = (*_MIXED, "f16 i4 f16", "bf16 i4 bf16")
_ROW_SCALED = (*_MIXED, "i8 i8 bf16", "i8 i8 f16", "fp8 fp8 f16")
_FLAGS = "type layout verify init log time"
_SIZES = "m n k stridea strideb stridec"
_BATCH = f"{_FLAGS} {_SIZES} batch_a batch_b batch_c b"
# Each operation's types, and the names of its first arguments.
_GEMMS = {
    "gemm": ((*_PLAIN, "fp8 fp8 fp8"), f"{_FLAGS} {_SIZES}"),
    "gemm_splitk": (_MIXED, f"{_FLAGS} {_SIZES} split"),
    "gemm_streamk": (_PLAIN, f"{_FLAGS} {_SIZES} blocks"),
    "gemm_universal": (_UNIVERSAL, f"{_FLAGS} {_SIZES} split"),
    "gemm_universal_streamk": (_MIXED, f"{_FLAGS} {_SIZES} strategy grid"),
    "batched_gemm": (_PLAIN, _BATCH),
    "gemm_universal_batched": (("bf16 bf16 bf16", "fp8 fp8 bf16"), f"{_BATCH} split"),
    "gemm_multiply_multiply": (_ROW_SCALED, f"{_FLAGS} m n k stridea strideb d0 d1 stridee split"),
    "gemm_ab_scale": (_MIXED, f"type layout tile verify init log time {_SIZES}"),
}
_SCALINGS = {"gemm_multiply_multiply": "row", "gemm_ab_scale": "block"}
# These are the only or the first search for their problems, and so the default variant.
_DEFAULTS = ("gemm", "batched_gemm", *_SCALINGS)
_SCALED_TENSORS = {
    frozenset(("a_m_k", "b_k_n", "d0_m_n", "d1_m_n", "e_m_n")): "gemm_multiply_multiply",
    frozenset(("a0_m_k", "a1_m_k", "b0_k_n", "b1_k_n", "e_m_n")): "gemm_ab_scale",
}
_PLAIN_TENSORS = {"a_m_k", "b_k_n", "c_m_n", "a_g_m_k", "b_g_k_n", "c_g_m_n"}
_CONV_TENSORS = {"input", "weight", "output", "in", "wei", "out"}
_FIELDS = {
    *("datatype", "alayout", "blayout", "b", *_SIZES.split(), "stridee"),
    *("kbatch", "grid_size", "strategy"),
}
_LAYOUTS = ("gnhwc_fhwc", "nhwc_fhwc", "nchw_fhwc", "nchw_fchw")
_FP8_CONVS = ("fp8 fp8 fp8", "bf8 bf8 fp8", "fp8 bf8 fp8", "bf8 fp8 fp8")
_TF32 = "f32 f32 f32 tf32"
_CONVS = {
    "grouped_conv_fwd": ("conv", (*_PLAIN, *_FP8_CONVS, _TF32), _LAYOUTS),
    "grouped_conv_bwd_data": ("conv_backward_data", (*_PLAIN[:3], _TF32), _LAYOUTS),
    "grouped_conv_bwd_weight": (
        "conv_backward_weights",
        (*_PLAIN[:2], "bf16 bf16 f32", "f16 f16 f16 fp8", "i8 i8 i8", "bf16 bf16 bf16", _TF32),
        ("gnchw_fchw", *_LAYOUTS),
    ),
}
_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "i8": 1, "fp8": 1, "i4": 0.5}
# Of a product of two numbers of six digits.
_PRINTED_ERROR = 2e-5


class Tensor(NamedTuple):
    lengths: list[int]
    strides: list[int]


@dataclass
class CkCall:
    line: int
    # The operation and its arguments, if the log echoes them.
    command: list[str] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # The `name = value` pairs of its Best Perf line, and the instance that it names.
    fields: dict[str, str] = field(default_factory=dict)
    winner: str = ""
    # What its time and GB/s give.
    bytes: float = 0.0


class Search(NamedTuple):
    """What a call searched its instances for."""

    op: str
    problem: Problem
    settings: dict[str, object]
    # The command's split of k: 0 if each is tried, and None if the log has no command.
    split: int | None = None
    suspect: str | None = None


def search_of(sheet: Sheet, call: CkCall) -> Search:
    op, *words = call.command or [_likely_op(call)]
    settings: dict[str, object] = {}
    if "--instance" in words[:-1]:
        at = words.index("--instance")
        settings["instance"] = read_whole(words[at + 1], "--instance")
        del words[at : at + 2]
    if op not in _GEMMS and op not in _CONVS:
        raise OmittedError(f"ckProfiler's {op[:60]} is not read")
    numbers = [-1 if word == "all" else read_whole(word, f"An argument of {op}") for word in words]
    search = (_gemm if op in _GEMMS else _conv)(sheet, call, op, numbers)
    return search._replace(settings=search.settings | settings)


def _likely_op(call: CkCall) -> str:
    names, winner = set(call.tensors), call.winner
    if names & _CONV_TENSORS or "conv" in winner:
        raise InputError(f"The output does not give a convolution's stride or padding. {_ECHO}")
    if re.search("preshuffle|reduce|v3r1|gemmmx|grouped", winner):
        raise OmittedError("it is of an operation of ckProfiler's that is not read")
    if "stridee" in call.fields and (op := _SCALED_TENSORS.get(frozenset(names))):
        return op
    if names - _PLAIN_TENSORS:
        raise OmittedError("it is of an operation of ckProfiler's that is not read")
    if "stridee" in call.fields or not (names or call.fields):
        raise InputError(f"The result does not say which problem it is of. {_ECHO}")
    if "a_g_m_k" in names or "b" in call.fields:
        return "gemm_universal_batched" if "kbatch" in call.fields else "batched_gemm"
    if "grid_size" in call.fields:
        return "gemm_universal_streamk"
    if "kbatch" in call.fields:
        return "gemm_splitk" if "splitk" in winner else "gemm_universal"
    return "gemm_streamk" if "streamk" in winner else "gemm"


def _chosen(choices: tuple[T, ...], number: int, what: str) -> T:
    if not 0 <= number < len(choices):
        raise InputError(f"kernwatch does not know the {what} {number} of this operation.")
    return choices[number]


def _other_problem(call: CkCall) -> InputError:
    return InputError(
        f"The result is of another problem than line {call.line} starts. Keep each call's lines "
        "together, below its command."
    )


def _gemm(sheet: Sheet, call: CkCall, op: str, numbers: list[int]) -> Search:
    types, names = _GEMMS[op]
    given = dict(zip(names.split(), numbers, strict=False))
    if call.command and ("k" not in given or ("batched" in op and "b" not in given)):
        raise InputError(f"The command at line {call.line} has too few arguments.")
    if unknown := call.fields.keys() - _FIELDS:
        raise InputError(f"kernwatch does not know {min(unknown)[:40]!r} in a Best Perf line.")
    shape = _shape(call, given)
    suspect = None
    if call.command:
        a, b, out, *math_type = _chosen(types, given["type"], "data type").split()
        if _printed_type(call) not in (None, out):
            raise _other_problem(call)
    else:
        (a, b, out, *math_type), suspect = _likely_types(sheet, call, op, shape)
    if "i4" in (a, b):
        raise OmittedError("no problem has the type i4")
    scales = call.tensors.get("a1_m_k")
    if given.get("tile", 1) != 1 or (scales and scales.lengths[0] != shape["m"]):
        raise OmittedError("no problem has one scale for 128 rows of A")
    m, n, k = shape["m"], shape["n"], shape["k"]
    settings: dict[str, object] = {} if op in _DEFAULTS else {"op": op}
    settings |= {"math": math_type[0]} if math_type else {}
    settings |= {
        key: given[key] for key in ("blocks", "strategy", "grid") if given.get(key, -1) >= 0
    }
    packed = (m if shape["trans_a"] else k, k if shape["trans_b"] else n, n)
    strides = tuple(
        max(shape.get(f"stride{own}", 0), size) for own, size in zip("abc", packed, strict=True)
    )
    if strides != packed:
        settings["ld"] = "x".join(map(str, strides))
    problem = gemm_problem(
        **{name: shape[name] for name in ("m", "n", "k", "trans_a", "trans_b")},
        **{"dtype": sheet.parse_dtype(a), "dtype_b": sheet.parse_dtype(b)},
        **{"out_dtype": sheet.parse_dtype(out), "batch": shape["b"], "scaling": _SCALINGS.get(op)},
    )
    split = max(given.get("split", 1), 0) if call.command else None
    return Search(op, problem, settings, split, suspect)


def _printed_type(call: CkCall) -> str | None:
    name = call.fields.get("datatype")
    if name and (name := name.replace("int8", "i8")) not in _BYTES:
        raise InputError(f"kernwatch does not know the datatype {name[:40]!r}.")
    return name


def _shape(call: CkCall, given: dict[str, int]) -> dict[str, int]:
    """The Best Perf line comes first: gemm_universal may swap the command's M and N."""
    tensors, printed = _tensor_shape(call), {}
    for name, text in call.fields.items():
        if name.endswith("layout"):
            if text not in ("rowmajor", "columnmajor"):
                raise InputError(f"A layout must be RowMajor or ColumnMajor, not {text[:40]!r}.")
            printed[f"trans_{name[0]}"] = int(text == "columnmajor")
        elif name in ("b", "stridee", *_SIZES.split()):
            printed[name.replace("stridee", "stridec")] = read_whole(text, name.upper())
    if given:
        layout = _chosen((0, 1, 2, 3), given["layout"], "layout")
        given = given | {"trans_a": layout >> 1, "trans_b": layout & 1}
    if any(given.get(name, printed[name]) != printed[name] for name in printed if "trans" in name):
        raise _other_problem(call)
    shape = {"b": 1} | tensors | given | printed
    if not all(name in shape for name in ("m", "n", "k", "trans_a", "trans_b")):
        raise InputError(f"The result lacks a size or a layout. {_ECHO}")
    if min(shape[name] for name in "mnkb") < 1:
        raise InputError("A size is less than 1.")
    for own in (shape | tensors, shape | given):
        if {own["m"], own["n"]} != {shape["m"], shape["n"]} or any(
            own[x] != shape[x] for x in "kb"
        ):
            raise _other_problem(call)
    return shape


def _tensor_shape(call: CkCall) -> dict[str, int]:
    a, b = (
        next((call.tensors[name] for name in names if name in call.tensors), None)
        for names in (("a_m_k", "a_g_m_k", "a0_m_k"), ("b_k_n", "b_g_k_n", "b0_k_n"))
    )
    if not a or not b or min(len(part) for part in (*a, *b)) < 2:
        return {}
    *batch, m, k = a.lengths
    shape = {"b": math.prod(batch), "m": m, "n": b.lengths[-1], "k": k}
    for name, (_, strides) in (("a", a), ("b", b)):
        shape |= {f"trans_{name}": int(strides[-1] != 1), f"stride{name}": max(strides[-2:])}
    return shape


def _likely_types(
    sheet: Sheet, call: CkCall, op: str, shape: dict[str, int]
) -> tuple[list[str], str | None]:
    """A line names at most the result's type, but its GB/s show how wide the inputs are."""
    out = _printed_type(call)
    choices = [own.split() for own in _GEMMS[op][0] if own.count(" ") == 2]
    choices = [own for own in choices if out in (None, own[2])]
    if op in _SCALINGS:
        choices = [own for own in choices if own[0] == own[1] != own[2]]
    if not choices:
        raise InputError(f"The result does not say which types it is of. {_ECHO}")
    if len(choices) == 1:
        return choices[0], None
    if not call.bytes:
        raise OmittedError("no instance was timed")
    m, n, k, batch = (shape[name] for name in "mnkb")

    def error(types: list[str]) -> float:
        a, b, c = (_BYTES[name] for name in types)
        return abs(batch * (a * m * k + b * k * n + c * m * n) / call.bytes - 1)

    best = min(map(error, choices))
    if not best < 0.01:
        if not out or op in _SCALINGS:
            raise InputError(f"Its GB/s fit no type of its sizes. {_ECHO}")
        return choices[0], "its GB/s fit no type of its sizes"
    fitting = [own for own in choices if error(own) <= best + _PRINTED_ERROR]
    if len({own[0] for own in fitting}) > 1 and all(own[0] == own[1] for own in fitting):
        return _flagged(sheet, fitting), None
    if len(fitting) > 1 and fitting[0][0] != fitting[0][1]:
        raise InputError(f"The result does not say which input is the narrower one. {_ECHO}")
    if out and fitting[0][:2] != [out, out]:
        sheet.assume("A Best Perf line names only the result's type; its GB/s give the inputs'.")
    return fitting[0], None


def _flagged(sheet: Sheet, fitting: list[list[str]]) -> list[str]:
    sheet.used.add("dtype")
    flag = sheet.hints.dtype
    name = flag if flag is None or (flag in DTYPES and not flag.startswith("f8")) else "fp8"
    if types := next((own for own in fitting if own[0] == name), None):
        return types
    flags = " or ".join(f"--dtype {own[0]}" for own in fitting)
    raise MissingFlagError(f"It does not say which type its inputs have. Give {flags}.")


def _conv(sheet: Sheet, call: CkCall, op: str, numbers: list[int]) -> Search:
    """Later releases put an index type into the forward command, and a split after the others."""
    name, types, layouts = _CONVS[op]
    is_forward = name == "conv"
    rank, extra = divmod(len(numbers) - 11, 6)
    at = 6 + extra * is_forward
    if not 1 <= rank <= 3 or extra > 1 or numbers[at] != rank:
        raise InputError(f"The command at line {call.line} has too few or too many arguments.")
    groups, n, f, c, *rest = numbers[at + 1 :]
    window, size, stride, dilation, left, right = (
        rest[i * rank : (i + 1) * rank] for i in range(6)
    )
    if min(groups, n, f, c, *window, *size, *stride, *dilation) < 1:
        raise InputError(f"The command at line {call.line} has a size that is less than 1.")
    printed = call.tensors.get("input") or call.tensors.get("in")
    if call.fields or (printed and printed.lengths != [groups, n, c, *size]):
        raise _other_problem(call)
    dtype, other, out, *math_type = _chosen(types, numbers[0], "data type").split()
    if dtype != other or left != right:
        raise OmittedError("no convolution has inputs of two types, or two pads on one axis")
    settings: dict[str, object] = {"math": math_type[0]} if math_type else {}
    if (layout := _chosen(layouts, numbers[1], "layout")).startswith("g"):
        settings["layout"], layout = layout[:5], layout[1:]
    if at == 7 and numbers[2]:
        settings["index"] = 64
    axes = list(map(ConvAxis, "dhw"[-rank:], size, window, stride, left, dilation))
    params: dict[str, Any] = {"n": n, "c": c * groups, "f": f * groups, "groups": groups}
    params |= axis_params([ConvAxis("h", 1, 1, 1, 0, 1)] * (rank == 1) + axes)
    params |= {"dtype": sheet.parse_dtype(dtype), "out_dtype": sheet.parse_dtype(out)}
    split = max(numbers[-1], 0) if extra and not is_forward else 1
    return Search(op, stated(name, **params, layout=layout), settings, split)
