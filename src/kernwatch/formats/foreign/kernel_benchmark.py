"""iree-kernel-benchmark's GEMM, conv and attention CSVs, of 2024 and 2025."""

import re
from collections.abc import Callable
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.nightly import TIME, Spelled, read_nightly
from kernwatch.formats.foreign.sheet import Sheet, is_transposed, words_in
from kernwatch.formats.table import Cells, Columns, Table, read_whole
from kernwatch.model.dtypes import DTYPES, accumulator_of, parse_dtype
from kernwatch.model.kernel import variant_name
from kernwatch.ops import LAYOUTS, make_problem

NAME = "iree-kernel-benchmark"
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
HEADERS = [
    (TIME, "m", "n", "k", "ta", "tb", "dtype"),
    (TIME, *_CONV, "h", "w"),
    (TIME, *ATTENTION, "dtype"),
    (TIME, *GROUPED_ATTENTION, "dtype"),
]
_TYPES = {name.lower(): name for name in DTYPES}
# The smallest 64-bit integer, in full or as a spreadsheet rounds it.
_DYNAMIC = re.compile(r"'?-9[.,' ]?22[\d.,' ]*(e\+?18)?", re.I)


class _File(NamedTuple):
    backend: str
    # Whether a GEMM's result has the accumulator's type.
    raw: bool


def read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(NAME)
    for table in tables:
        _read_table(sheet, table)


def _read_table(sheet: Sheet, table: Table) -> None:
    spell = _speller(table.columns)
    words = words_in(sheet.file_name)
    file = _File(sheet.backend(), raw=spell is _gemm and ("accumulators" in words or "tk" in words))
    if file.raw:
        sheet.assume("The result has the accumulator's type, by the file's name.")
    read_nightly(sheet, table, lambda cells: spell(cells, file), (NAME, file))


def _speller(columns: Columns) -> Callable[[Cells, _File], Spelled]:
    spellers = zip(HEADERS, (_gemm, _conv, _attention, _attention), strict=True)
    return next(spell for header, spell in spellers if set(header).issubset(columns))


def _gemm(cells: Cells, file: _File) -> Spelled:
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
    return Spelled(make_problem("gemm", columns), file.backend, variant, assumption)


def _runtime_size(cells: Cells) -> int:
    if "runtime_dim" not in cells:
        raise InputError("A size is dynamic, but runtime_dim does not give it, as D=512 would.")
    return read_whole(cells["runtime_dim"].rpartition("=")[2], "runtime_dim")


def _conv(cells: Cells, file: _File) -> Spelled:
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
    return Spelled(make_problem("conv", columns), file.backend, assumption=assumption)


def _attention(cells: Cells, file: _File) -> Spelled:
    names = GROUPED_ATTENTION if "h_kv" in cells else ATTENTION
    sizes = {ours: cells.whole(theirs) for theirs, ours in names.items()}
    problem = make_problem("attention", {**sizes, "dtype": parse_dtype(cells["dtype"])})
    return Spelled(problem, file.backend)
