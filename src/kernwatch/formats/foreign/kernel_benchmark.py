"""The CSVs of iree-kernel-benchmark (2024 and 2025) and rocm-gemm-benchmark.

They end in the same columns and come in buckets of nights, where one night's problems are the next
one's. So the cells that name a kernel are parsed once, and only the numbers are read for each row.
"""

import re
from collections.abc import Callable, Hashable
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import (
    backend_in,
    column_major_gemm,
    is_absent,
    is_transposed,
    read_truth,
    rounding_of,
    words_in,
)
from kernwatch.formats.foreign.sheet import Format, Row, Sheet, TableReader
from kernwatch.formats.table import Cells, Columns, Table, read_number, read_whole
from kernwatch.model.dtypes import DTYPES, accumulator_of, parse_dtype
from kernwatch.model.kernel import DEFAULT_VARIANT, variant_name
from kernwatch.ops import LAYOUTS, Problem, make_problem

IREE, ROCM = "iree-kernel-benchmark", "rocm-gemm-benchmark"
TIME = "mean_microseconds"
_OF_ONE_NIGHT = (
    *("", "index", "vmfb_hash", TIME, "arithmetic_intensity", "tflops", "ok"),
    *("roofline_tflops", "roofline_percent"),
)
_MOST_CACHED = 50_000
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
_CONV = {"b": "n", "c": "c", "p": "kh", "q": "kw", "f": "f", "s": "stride"}
_TYPES = {name.lower(): name for name in DTYPES}
# The smallest 64-bit integer, in full or as a spreadsheet rounds it.
_DYNAMIC = re.compile(r"'?-9[.,' ]?22[\d.,' ]*(e\+?18)?", re.I)


class _Parsed(NamedTuple):
    problem: Problem
    backend: str
    variant: str = DEFAULT_VARIANT
    assumption: str | None = None


class _File(NamedTuple):
    backend: str
    # Whether a GEMM's result has the accumulator's type.
    raw: bool


def _read_iree(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(IREE)
    words = words_in(sheet.file_name)
    for table in tables:
        parse = next(parse for header, parse in _IREE_PARSERS.items() if _has(table, header))
        file = _File(sheet.backend(), raw=parse is _gemm and bool(words & {"accumulators", "tk"}))
        if file.raw:
            sheet.assume("The result has the accumulator's type, by the file's name.")
        _read_rows(sheet, table, parse, file)


def _has(table: Table, header: Columns) -> bool:
    return set(header).issubset(table.columns)


def _gemm(cells: Cells, file: _File) -> _Parsed:
    dtype = parse_dtype(cells["dtype"])
    named = [_TYPES[w] for w in cells.get("name", "").lower().split("_") if w in _TYPES]
    acc_dtype = named[1] if len(named) > 1 else accumulator_of(dtype)
    dynamic = [name for name in "mnk" if _DYNAMIC.fullmatch(cells[name])]
    columns = {
        **{name: _runtime_size(cells) if name in dynamic else cells.whole(name) for name in "mnk"},
        "trans_a": is_transposed(cells["ta"], "tA"),
        "trans_b": is_transposed(cells["tb"], "tB"),
        "dtype": dtype,
        "acc_dtype": acc_dtype,
        "out_dtype": named[2] if len(named) > 2 else acc_dtype if file.raw else dtype,
    }
    variant = variant_name({"dynamic": "".join(dynamic)} if dynamic else {})
    assumption = None if len(named) > 1 else f"{dtype} GEMMs accumulate in {acc_dtype}."
    return _Parsed(make_problem("gemm", columns), file.backend, variant, assumption)


def _runtime_size(cells: Cells) -> int:
    if "runtime_dim" not in cells:
        raise InputError("A size is dynamic, but runtime_dim does not give it, as D=512 would.")
    return read_whole(cells["runtime_dim"].rpartition("=")[2], "runtime_dim")


def _conv(cells: Cells, file: _File) -> _Parsed:
    """H and W are the output's. The tool's input is H·stride + kh − 1, with no padding."""
    sizes = {ours: cells.whole(theirs) for theirs, ours in _CONV.items()}
    height, width = cells.whole("h"), cells.whole("w")
    if min(height, width) < 1:
        raise InputError(f"H and W must be 1 or more, not {height} and {width}.")
    name = cells.get("name", "").lower()
    layout = next((layout for layout in LAYOUTS if layout in name), None)
    if layout is None and (other := re.search(r"n[chw]{3}_[fchw]{4}", name)):
        raise InputError(f"The layout {other[0]} is not one of {' and '.join(LAYOUTS)}.")
    columns = {
        **sizes,
        "h_in": height * sizes["stride"] + sizes["kh"] - 1,
        "w_in": width * sizes["stride"] + sizes["kw"] - 1,
        "layout": layout,
        "dtype": parse_dtype(cells.get("dtype") or cells["input_dtype"]),
        "out_dtype": parse_dtype(cells["output_dtype"]) if "output_dtype" in cells else None,
    }
    assumption = None if layout else f"A conv whose name gives no layout is {LAYOUTS[0]}."
    return _Parsed(make_problem("conv", columns), file.backend, assumption=assumption)


def _attention(cells: Cells, file: _File) -> _Parsed:
    names = GROUPED_ATTENTION if "h_kv" in cells else ATTENTION
    sizes = {ours: cells.whole(theirs) for theirs, ours in names.items()}
    problem = make_problem("attention", {**sizes, "dtype": parse_dtype(cells["dtype"])})
    return _Parsed(problem, file.backend)


def _read_rocm(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(ROCM)
    sheet.used.add("backend")
    for table in tables:
        if not _has(table, _ROCM_GEMM):
            # Torch's and Triton's files copy `name` from IREE's, so it says nothing.
            _read_rows(sheet, table, _rocm_attention, sheet.backend())
        elif "name" in table.columns:
            _read_rows(sheet, table, _rocm_gemm, None, sheet.hints.backend)
        else:
            backend = sheet.backend(likely="rocblas")
            ran = backend_in(backend) or backend_in(sheet.file_name) or backend
            _read_rows(sheet, table, _rocm_gemm, ran, backend)


def _rocm_gemm(cells: Cells, name: str | None, label: str | None) -> _Parsed:
    """What ran decides how the flags are read, whatever the user calls it."""
    name = name or cells["name"]
    ran = name.lower() if name.isalpha() else name
    dtype = parse_dtype(cells["dtype"])
    if backend_in(ran) != "iree":
        problem = column_major_gemm(cells, ("a", "b"), dtype=dtype)
        swapped = f"{ran} is column-major, so M and N, and the flags A and B, change places."
        return _Parsed(problem, label or ran, assumption=swapped)
    trans_a, trans_b = is_transposed(cells["a"], "A"), is_transposed(cells["b"], "B")
    columns = {name: cells.whole(name) for name in "mnk"}
    columns |= {"trans_a": int(trans_a and not trans_b), "trans_b": trans_b}
    assumption = "The tool's IREE backend runs TT as NT." if trans_a and trans_b else None
    problem = make_problem("gemm", {**columns, "dtype": dtype})
    return _Parsed(problem, label or ran, assumption=assumption)


def _rocm_attention(cells: Cells, backend: str) -> _Parsed:
    columns = {
        "batch": cells.whole("batch"),
        "heads_q": cells.whole("nh"),
        "seq_q": cells.whole("seq_q"),
        "seq_kv": cells.whole("seq_kv"),
        "head_dim_qk": cells.whole("d_head"),
        "dtype": parse_dtype(cells["dtype"]),
    }
    return _Parsed(make_problem("attention", columns), backend)


@lru_cache(maxsize=32)
def _cache(*_key: Hashable) -> dict[Hashable, _Parsed]:
    return {}


def _read_rows(
    sheet: Sheet, table: Table, parse: Callable[..., _Parsed], *arguments: Hashable
) -> None:
    """`parse(cells, *arguments)` must depend on nothing else, since its answers are cached."""
    columns, mark, width = table.columns, table.mark, len(table.columns)
    known = _cache(parse, arguments, columns, mark)
    identity = itemgetter(*(i for i, name in enumerate(columns) if name not in _OF_ONE_NIGHT))
    # A column that the file lacks is read from one more cell, which is empty.
    values = itemgetter(
        *(
            columns.index(name) if name in columns else width
            for name in (TIME, "tflops", "ok", "tag", "vmfb_hash")
        )
    )

    def take(line: int, cells: list[str]) -> None:
        kernel = known.get(key := identity(cells))
        if kernel is None:
            kernel = parse(table.named(cells), *arguments)
            if len(known) < _MOST_CACHED:
                known[key] = kernel
        sheet.rows.append(_row(line, kernel, values([*cells, ""]), mark))
        if kernel.assumption:
            sheet.assume(kernel.assumption)

    sheet.each_row(table, take)


def _row(line: int, kernel: _Parsed, values: tuple[str, ...], mark: str | None) -> Row:
    problem, backend, variant, _ = kernel
    time, tflops, ok, tag, code_hash = values
    tags = (tag,) if (tag := tag.strip()) else ()
    binary = code_hash.strip().lower() or None
    if ok != "True" and ok.strip() and not read_truth(ok, "ok"):
        row = Row(line, problem, backend, None, None, variant, tags, binary)
        return row._replace(status="run_failed", reason="ok is False")
    time_us, stated = _number(time, TIME, mark), _number(tflops, "tflops", mark)
    rounding = rounding_of(tflops) if stated is not None and stated < 5 else 0.0
    return Row(line, problem, backend, time_us, stated, variant, tags, binary, "ok", None, rounding)


def _number(text: str, name: str, mark: str | None) -> float | None:
    if mark == "." and "_" not in text:
        try:
            return float(text)
        except ValueError:
            pass
    return None if is_absent(text) else read_number(text, name, mark)


_IREE_PARSERS: dict[Columns, Callable[[Cells, _File], _Parsed]] = {
    (TIME, "m", "n", "k", "ta", "tb", "dtype"): _gemm,
    (TIME, *_CONV, "h", "w"): _conv,
    (TIME, *ATTENTION, "dtype"): _attention,
    (TIME, *GROUPED_ATTENTION, "dtype"): _attention,
}
_ROCM_GEMM = (TIME, "m", "n", "k", "dtype", "a", "b")
_ROCM_ATTENTION = (TIME, "batch", "nh", "seq_q", "seq_kv", "d_head", "dtype")


FORMATS = [
    Format(
        IREE,
        about="""GEMM, convolution, attention and GQA files of 2024 and 2025. A convolution's H and
        W are output sizes. `_raw_accumulators` or `_tk` in the file's name gives a GEMM's result
        the accumulator's type. A dynamic M is the variant `dynamic=m`. `vmfb_hash` becomes
        `code_hash`.""",
        table=TableReader.of([*_IREE_PARSERS], _read_iree),
    ),
    Format(
        ROCM,
        about="""A GEMM's backend is its `name`. Rows are column-major, except IREE's. Attention
        takes its backend from the file's name.""",
        table=TableReader.of([_ROCM_GEMM, _ROCM_ATTENTION], _read_rocm),
    ),
]
