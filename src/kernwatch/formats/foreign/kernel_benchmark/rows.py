"""The kernel that a row of kernel-benchmark, or of a tool that it grew from, names."""

import re
from collections.abc import Callable
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import (
    backend_in,
    column_major_gemm,
    is_transposed,
    read_truth,
    words_in,
)
from kernwatch.formats.foreign.sheet import OmittedError
from kernwatch.formats.table import Cells, Columns, read_whole
from kernwatch.model.dtypes import DTYPES, FP4, accumulator_of, parse_dtype
from kernwatch.model.kernel import DEFAULT_VARIANT, variant_name
from kernwatch.ops import LAYOUTS, Problem, make_problem

# Each problem column under the tool's name for it.
ATTENTION = {"b": "batch", "m": "seq_q", "n": "head_dim_v", "k1": "head_dim_qk", "k2": "seq_kv"}
GROUPED_ATTENTION = {
    "b": "batch",
    "h": "heads_q",
    "h_kv": "heads_kv",
    "n_q": "seq_q",
    "d_kv": "head_dim_v",
    "d_q": "head_dim_qk",
    "n_kv": "seq_kv",
}
_CONV = {"c": "c", "p": "kh", "q": "kw", "f": "f", "s": "stride"}
_TYPES = {name.lower(): name for name in DTYPES}
# The smallest 64-bit integer, in full or as a spreadsheet rounds it.
_DYNAMIC = re.compile(r"'?-9[.,' ]?22[\d.,' ]*(e\+?18)?", re.I)


class Parsed(NamedTuple):
    problem: Problem
    backend: str
    variant: str = DEFAULT_VARIANT
    assumptions: tuple[str, ...] = ()
    # Our FLOPs over each count that the tool may have used, if those are not ours.
    flop_scales: tuple[float, ...] = ()


class ResultsFile(NamedTuple):
    """What the flags and the file's name say."""

    # The backend where no row names one, and the user's name for any row's.
    backend: str
    label: str | None
    # Whether a GEMM's result has the accumulator's type.
    raw: bool
    causal: bool


def named_backend(text: str) -> str:
    """`wave_4wave` and `wave_8wave` are two kernels, so only a plain word is respelled."""
    name = text.strip().lower()
    return (backend_in(name) or name) if name.isalpha() else name


def _ran(cells: Cells, file: ResultsFile, *kinds: str) -> str:
    """The backend, of a row whose `kernel_type` must have no other words than `kinds`."""
    if not words_in(kind := cells.get("kernel_type", "")).issubset(kinds):
        raise InputError(
            f"kernwatch does not know the kernel_type {kind[:40]!r}. If it is a plain {kinds[0]}, "
            "write that."
        )
    return file.backend or named_backend(cells["backend"])


def _gemm(cells: Cells, file: ResultsFile) -> Parsed:
    dtype = parse_dtype(cells["dtype"])
    ran = _ran(cells, file, "gemm", *(("mxfp", "scaled") if dtype == FP4 else ()))
    dynamic = [name for name in "mnk" if _DYNAMIC.fullmatch(cells[name])]
    sizes = {name: _runtime_size(cells) if name in dynamic else cells.whole(name) for name in "mnk"}
    sizes |= _transposes(cells)
    variant = variant_name({"dynamic": "".join(dynamic)} if dynamic else {})
    notes, is_raw = [], file.raw
    if "kernel_type" in cells:
        if backend_in(ran) == "hipblaslt" or "rocroller" in ran:
            notes.append(
                f"{ran} reads the row's own operands, but may write the result column-major; M "
                "and N are stored as the row has them."
            )
        elif backend_in(ran) in ("iree", "wave"):
            notes.append(f"The result has the accumulator's type, as the tool's {ran} kernels do.")
            is_raw = True
    if dtype == FP4:
        out_dtype = "f32" if is_raw else "bf16"
        notes.append(f"mxfp4 is a scaled_gemm with an {out_dtype} result, and B in plain order.")
        problem = make_problem(
            "scaled_gemm", {**sizes, "scaling": "mx", "dtype": dtype, "out_dtype": out_dtype}
        )
    else:
        named = [_TYPES[w] for w in cells.get("name", "").lower().split("_") if w in _TYPES]
        acc_dtype = named[1] if len(named) > 1 else accumulator_of(dtype)
        out_dtype = named[2] if len(named) > 2 else acc_dtype if is_raw else dtype
        notes += [f"{dtype} GEMMs accumulate in {acc_dtype}."] * (len(named) < 2)
        problem = make_problem(
            "gemm", {**sizes, "dtype": dtype, "acc_dtype": acc_dtype, "out_dtype": out_dtype}
        )
    return Parsed(problem, file.label or ran, variant, tuple(notes))


def _transposes(cells: Cells) -> dict[str, int]:
    both = cells["transpose"] if "transpose" in cells else cells["ta"] + cells["tb"]
    a, b = cells.get("ta", both[:1]), cells.get("tb", both[1:])
    if (a + b).upper() != both.upper():
        raise InputError(f"transpose is {both[:40]!r}, but tA and tB are {(a + b)[:40]!r}.")
    return {"trans_a": is_transposed(a, "tA"), "trans_b": is_transposed(b, "tB")}


def _runtime_size(cells: Cells) -> int:
    if "runtime_dim" not in cells:
        raise InputError("A size is dynamic, but runtime_dim does not give it, as D=512 would.")
    return read_whole(cells["runtime_dim"].rpartition("=")[2], "runtime_dim")


def _conv(cells: Cells, file: ResultsFile) -> Parsed:
    """H and W are the output's. The tool's input is H·stride + kh − 1, with no padding."""
    ran = _ran(cells, file, "conv")
    sizes = {ours: cells.whole(theirs) for theirs, ours in _CONV.items()}
    height, width = cells.whole("h"), cells.whole("w")
    if min(height, width) < 1:
        raise InputError(f"H and W must be 1 or more, not {height} and {width}.")
    name = cells.get("name", "").lower()
    operation = cells.get("op", name).lower()
    if "op" in cells and not re.fullmatch(r"conv_2d_[a-z]{4}_[a-z]{4}(_q)?", operation):
        raise InputError(f"OP must read like conv_2d_nhwc_hwcf, not {operation[:40]!r}.")
    layout = next((layout for layout in LAYOUTS if layout in operation), None)
    if layout is None and (other := re.search(r"n[chw]{3}_[fchw]{4}", operation)):
        raise InputError(f"The layout {other[0]} is not one of {' and '.join(LAYOUTS)}.")
    named = re.search(r"x(b?f16|f32|i8|i32)_stride", name) if "op" in cells else None
    out_dtype = cells.get("output_dtype") or (named and named[1])
    columns = {
        **sizes,
        "n": cells.whole("n" if "n" in cells else "b"),
        "h_in": height * sizes["stride"] + sizes["kh"] - 1,
        "w_in": width * sizes["stride"] + sizes["kw"] - 1,
        "layout": layout,
        "dtype": parse_dtype(cells.get("dtype") or cells["input_dtype"]),
        "out_dtype": parse_dtype(out_dtype) if out_dtype else None,
    }
    notes = () if layout else (f"A conv whose name gives no layout is {LAYOUTS[0]}.",)
    return Parsed(make_problem("conv", columns), file.label or ran, assumptions=notes)


def _attention(cells: Cells, file: ResultsFile) -> Parsed:
    name = cells.get("name", "").lower()
    if "extend" in words_in(f"{name} {cells.get('kernel_type', '')}"):
        raise OmittedError("it is extend attention, whose cached prefix the row does not give")
    ran = _ran(cells, file, "attention", "bshd", "vanilla", "gqa")
    names = GROUPED_ATTENTION if "h_kv" in cells else ATTENTION
    sizes = {ours: cells.whole(theirs) for theirs, ours in names.items()}
    columns = {**sizes, "dtype": parse_dtype(cells["dtype"])}
    problem, notes = make_problem("attention", columns), []
    if column := next((column for column in _CAUSAL if column in cells), None):
        is_causal = read_truth(cells[column], column)
    elif "causal" in name:
        is_causal = not re.search(r"(?<![a-z])no[nt]?[_-]?causal|causal[_=-]?(0|false)", name)
    else:
        is_causal = file.causal
        if "kernel_type" in cells and "h_kv" in cells and not is_causal:
            notes.append("No column says if attention is causal, so it is not; --causal says so.")
    if not is_causal:
        return Parsed(problem, file.label or ran, assumptions=tuple(notes))
    causal = make_problem("attention", {**columns, "causal": 1})
    if sizes["seq_q"] != sizes["seq_kv"]:
        notes.append("A causal mask over unequal lengths is aligned at the bottom right.")
    # The tool's count may be of every pair, or of half of them.
    share = (causal.flops or 0) / (problem.flops or 1)
    return Parsed(causal, file.label or ran, DEFAULT_VARIANT, tuple(notes), (share, 2 * share, 1))


def _rocm_gemm(cells: Cells, name: str | None, label: str | None) -> Parsed:
    """What ran decides how the flags are read, whatever the user calls it."""
    name = name or cells["name"]
    ran = name.lower() if name.isalpha() else name
    dtype = parse_dtype(cells["dtype"])
    if backend_in(ran) != "iree":
        problem = column_major_gemm(cells, ("a", "b"), dtype=dtype)
        swapped = f"{ran} is column-major, so M and N, and the flags A and B, change places."
        return Parsed(problem, label or ran, assumptions=(swapped,))
    trans_a, trans_b = is_transposed(cells["a"], "A"), is_transposed(cells["b"], "B")
    columns = {name: cells.whole(name) for name in "mnk"}
    columns |= {"trans_a": int(trans_a and not trans_b), "trans_b": trans_b}
    notes = ("The tool's IREE backend runs TT as NT.",) if trans_a and trans_b else ()
    problem = make_problem("gemm", {**columns, "dtype": dtype})
    return Parsed(problem, label or ran, assumptions=notes)


def _rocm_attention(cells: Cells, backend: str) -> Parsed:
    columns = {
        "batch": cells.whole("batch"),
        "heads_q": cells.whole("nh"),
        "seq_q": cells.whole("seq_q"),
        "seq_kv": cells.whole("seq_kv"),
        "head_dim_qk": cells.whole("d_head"),
        "dtype": parse_dtype(cells["dtype"]),
    }
    return Parsed(make_problem("attention", columns), backend)


class Layout(NamedTuple):
    parse: Callable[..., Parsed]
    needs: Columns
    may_have: Columns = ()


_CAUSAL = ("causal", "is_causal")
_OF_CONV = ("dtype", "input_dtype", "output_dtype", "op")
IREE_LAYOUTS = (
    Layout(_gemm, ("m", "n", "k", "ta", "tb", "dtype"), ("transpose", "runtime_dim")),
    Layout(_gemm, ("m", "n", "k", "transpose", "dtype")),
    Layout(_conv, ("b", *_CONV, "h", "w"), _OF_CONV),
    Layout(_conv, ("n", *_CONV, "h", "w"), _OF_CONV),
    Layout(_attention, (*ATTENTION, "dtype"), _CAUSAL),
    Layout(_attention, (*GROUPED_ATTENTION, "dtype"), _CAUSAL),
)
ROCM_GEMM = Layout(_rocm_gemm, ("m", "n", "k", "dtype", "a", "b"))
ROCM_ATTENTION = Layout(_rocm_attention, ("batch", "nh", "seq_q", "seq_kv", "d_head", "dtype"))
