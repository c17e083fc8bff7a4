"""Triton's tools: the CSV and the printed table of perf_report, and the CSV of tune_gemm.

Most flash-attention reports state TFLOP/s and no time, so the time is computed from the script's
own FLOP count.
"""

import re
from dataclasses import dataclass
from functools import partial

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import backend_in, optional_number, rounding_of
from kernwatch.formats.foreign.sheet import (
    Format,
    MissingFlagError,
    Row,
    Sheet,
    TableReader,
)
from kernwatch.formats.table import Cells, Columns, Table
from kernwatch.model.kernel import variant_name
from kernwatch.ops import make_problem

PERF_REPORT = "triton-perf-report"
TUNE_GEMM = "triton-tune-gemm"
_SIZES = {
    "batch": "batch",
    "hq": "heads_q",
    "hk": "heads_kv",
    "n_ctx_q": "seq_q",
    "n_ctx_k": "seq_kv",
}
# Newer Tritons add the plot's y label, which in this script is always `ms`.
_UNITS = {"tflops": "tflops", "tflops_ms": "tflops", "time_ms": "ms", "time_ms_ms": "ms"}
_DEFAULT_HEAD = 128
_RANDOM_LENGTHS = "with the thd layout the sequence lengths are random, so this is not its time"


@dataclass(frozen=True)
class _Plot:
    # Each column of values, with its backend and unit.
    lines: dict[str, tuple[str, str]]
    head_dim: int | None
    dtype: str
    causal: bool
    variant: str
    suspect: str | None


def fits_report(columns: Columns) -> bool:
    return set(_SIZES).issubset(columns) and any(map(_is_value, columns))


def read_report(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(PERF_REPORT)
    name = sheet.file_name
    for table in tables:
        name = next((line for line in reversed(table.above) if "-layout" in line), name).lower()
        sheet.read_rows(table, partial(_report_rows, plot=_plot(sheet, table, name)))


def _is_value(column: str) -> bool:
    return column in _UNITS or (bool(backend_in(column)) and not re.search("_m(in|ax)", column))


def _plot(sheet: Sheet, table: Table, name: str) -> _Plot:
    hints = sheet.hints
    sheet.used |= {"causal", "equal_seqlens"}
    if not hints.causal:
        sheet.assume("The attention is not causal, the tool's default; --causal says that it is.")
    named = re.search(r"layout(bshd|thd)", name)
    random_lengths = named is not None and named[1] == "thd" and not hints.equal_seqlens
    if random_lengths:
        sheet.assume(
            "The thd layout drew random lengths, the tool's default, so its times are suspect; "
            "--equal-seqlens says that they were equal."
        )
    return _Plot(
        lines=_lines(sheet, [column for column in table.columns if _is_value(column)]),
        head_dim=None if "d_head" in table.columns else _head_dim(sheet, name),
        dtype=sheet.dtype("f16"),
        causal=hints.causal,
        variant=variant_name({"layout": named[1]} if named else {}),
        suspect=_RANDOM_LENGTHS if random_lengths else None,
    )


def _lines(sheet: Sheet, columns: list[str]) -> dict[str, tuple[str, str]]:
    if known := [column for column in columns if column in _UNITS]:
        return {known[0]: (sheet.backend("triton"), _UNITS[known[0]])}
    sheet.used.add("unit")
    if not sheet.hints.unit:
        sheet.assume("The values are TFLOP/s, the tool's default; --unit ms says they are times.")
    unit = sheet.hints.unit or "tflops"
    if len(columns) == 1 and sheet.hints.backend:
        return {columns[0]: (sheet.backend(), unit)}
    return {column: (column.removesuffix("_ms"), unit) for column in columns}


def _head_dim(sheet: Sheet, name: str) -> int:
    sheet.used.add("head_dim")
    if sheet.hints.head_dim:
        return sheet.hints.head_dim
    if named := re.search(r"(?<![a-z0-9])d(\d{1,4})(?![a-z0-9])", name, re.ASCII):
        sheet.assume(f"The head size is {named[1]}, by the report's name.")
        return int(named[1])
    if not sheet.hints.lenient:
        raise MissingFlagError(
            "Triton keeps the head size in the file's name, as in fused-attention-fwd-d128-…, and "
            "this name has none. Give --head-dim N."
        )
    sheet.assume(f"The head size is {_DEFAULT_HEAD}, the tool's default.")
    return _DEFAULT_HEAD


def _report_rows(line: int, cells: Cells, plot: _Plot) -> list[Row]:
    sizes = {ours: cells.whole(theirs) for theirs, ours in _SIZES.items()}
    head_dim = cells.whole("d_head") if plot.head_dim is None else plot.head_dim
    others = {"head_dim_qk": head_dim, "causal": int(plot.causal), "dtype": plot.dtype}
    problem = make_problem("attention", {**sizes, **others})
    pairs = sizes["seq_q"] * sizes["seq_kv"] / (2 if plot.causal else 1)
    flops = 4 * sizes["batch"] * sizes["heads_q"] * pairs * head_dim
    tags = (cells["model"],) if "model" in cells else ()
    rows = []
    for column, (backend, unit) in plot.lines.items():
        value = optional_number(cells, column)
        time_us = value and (value * 1000 if unit == "ms" else flops / value / 1e6)
        rows.append(
            Row(line, problem, backend, time_us, None, plot.variant, tags, suspect=plot.suspect)
        )
    return rows


def _read_tune_gemm(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(TUNE_GEMM)
    backend, dtype = sheet.backend("triton"), sheet.dtype("f16")
    for table in tables:
        sheet.read_rows(table, lambda line, cells: [_tune_gemm_row(line, cells, backend, dtype)])


def _tune_gemm_row(line: int, cells: Cells, backend: str, dtype: str) -> Row:
    """Here T is row-major, and N column-major."""
    trans = cells["trans"].upper()
    if trans not in ("NN", "NT", "TN", "TT"):
        raise InputError(f"trans must be NN, NT, TN or TT, not {cells['trans'][:40]!r}.")
    columns = {name: cells.whole(name) for name in "mnk"}
    columns |= {"trans_a": int(trans[0] == "N"), "trans_b": int(trans[1] == "N")}
    problem = make_problem("gemm", {**columns, "dtype": dtype})
    time_us, tflops = optional_number(cells, "us"), optional_number(cells, "tflops")
    rounding = rounding_of(cells.get("tflops", ""))
    return Row(line, problem, backend, time_us, tflops, rounding=rounding)


FORMATS = [
    Format(
        TUNE_GEMM,
        about="""Taken as f16, unless you give `--dtype`.""",
        table=TableReader.of([("us", "trans", "m", "n", "k")], _read_tune_gemm),
    ),
    Format(
        PERF_REPORT,
        about="""The CSV or the printed table. The time is computed from TFLOP/s. The head size
        comes from the report's name or `--head-dim`. It is taken as f16, not causal and in TFLOP/s,
        unless you give `--dtype`, `--causal` or `--unit ms`. The layouts `bshd` and `thd` are
        variants. `thd` draws random lengths, so its times are suspect without `--equal-
        seqlens`.""",
        table=TableReader(fits_report, read_report),
    ),
]
