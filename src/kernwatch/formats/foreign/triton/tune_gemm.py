"""tune_gemm: the table and the CSV of --benchmark, and a tuning run's log and YAML."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.aligned import bare
from kernwatch.formats.foreign.cells import optional_number, rounding_of
from kernwatch.formats.foreign.sheet import Row, Sheet
from kernwatch.formats.foreign.triton.captions import Caption, caption_of
from kernwatch.formats.foreign.triton.gemm import transposes
from kernwatch.formats.foreign.triton.lines import require_uncut
from kernwatch.formats.problem_lists.calls import gemm_problem
from kernwatch.formats.table import Cells, Table, split_lines

NAME = "triton-tune-gemm"
HEADERS = [("us", "trans", "m", "n", "k"), ("tflops", "trans", "m", "n", "k")]
_COLUMNS = ("trans", "m", "n", "k", "tflops", "us")
_FLAGS = (
    *("dtype_a", "dtype_b", "dtype_c", "col_a", "col_b", "gemm_size_file", "benchmark", "keep"),
    *("ngpus", "gpu_ids", "jobs", "iters", "num_threads", "compare", "verbose", "time_breakdown"),
    *("init_type", "rotating_tensor", "icache_flush", "no_warmup", "hack_triton_compiler"),
)
_BANNER = re.compile(r"benchmarking gemm with (\w{1,20}) inputs", re.I)
_SIZE = re.compile(r"SIZE: +(\S{1,20}) +(\S{1,20}) +(\S{1,20}) +(\w\w) +nConfigs", re.I)
_TIME = re.compile(r"TFLOPS: +([^\s;]{1,30});? +time\(us\): +(\S{1,30})", re.I)
_ENTRY = re.compile(r"'(M|N|K|rowMajorA|rowMajorB)': +'?(\w{1,20})", re.I)
_WRONG = re.compile(r"\bincorrect\b", re.I)


def read_tables(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(NAME)
    backend = sheet.backend("triton")
    for table in tables:
        sheet.require_known(table, _COLUMNS)
        caption = caption_of(sheet, table)
        types = _types(sheet, caption, table.above[-50:])
        first = len(sheet.rows)
        sheet.each_row(table, partial(_take, sheet, table, backend, types))
        _mark_wrong(sheet, first, table.below, table.line, {line for line, _ in table.rows})


def _types(sheet: Sheet, caption: Caption, above: Iterable[str]) -> dict[str, Any]:
    flags = caption.flag_settings(_FLAGS)
    banners = [banner[1] for line in above if (banner := _BANNER.search(line[:1000]))]
    named = banners[-1] if banners else flags.get("dtype_a")
    types = {"dtype": sheet.parse_dtype(named) if named else sheet.dtype("f16")}
    for flag, name in (("dtype_b", "dtype_b"), ("dtype_c", "out_dtype")):
        if flag in flags:
            types[name] = sheet.parse_dtype(flags[flag])
    return types


def _take(
    sheet: Sheet, table: Table, backend: str, types: dict[str, Any], line: int, row: list[str]
) -> None:
    require_uncut(table, line, row, least_decimals=1)
    sheet.rows.append(_row(line, table.named(row), backend, types))


def _row(line: int, cells: Cells, backend: str, types: dict[str, Any]) -> Row:
    sizes = {name: cells.whole(name) for name in "mnk"}
    problem = gemm_problem(**sizes, **transposes(cells["trans"], "trans"), **types)
    tflops = optional_number(cells, "tflops")
    if "us" not in cells.columns:
        time_us = tflops and (problem.flops or 0) / tflops / 1e6
        return Row(line, problem, backend, time_us, printed=tflops)
    rounding = rounding_of(cells.get("tflops", ""))
    return Row(line, problem, backend, optional_number(cells, "us"), tflops, rounding=rounding)


def _mark_wrong(
    sheet: Sheet, first: int, lines: list[str], lines_above: int, starts: set[int]
) -> None:
    """With --compare, a verdict follows each row."""
    places = {row.line: at for at, row in enumerate(sheet.rows[first:], first)}
    at = None
    for number, line in enumerate(lines, lines_above + 1):
        at = places.get(number) if number in starts else at
        if at is not None and _WRONG.search(line) and (row := sheet.rows[at]).status == "ok":
            why = "tune_gemm's comparison with torch failed"
            sheet.rows[at] = row._replace(
                status="wrong", reason=why, time_us=None, printed=row.time_us
            )


def fits_log(lower: str) -> bool:
    return "time(us):" in lower and ("nconfigs" in lower or "'rowmajora'" in lower)


def read_log(sheet: Sheet, text: str) -> None:
    """The best configuration is the default variant, so that it stays one series."""
    sheet.written_by(NAME)
    lines, backend = split_lines(text), sheet.backend("triton")
    starts = [at for at, line in enumerate(lines) if _sizes_in(line) is not None]
    above = lines[: starts[0]] if starts else []
    table = Table(_COLUMNS, 0, above=above)
    types = _types(sheet, caption_of(sheet, table), above)
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        with sheet.reading(start + 1):
            entry = "\n".join(map(bare, lines[start:end]))
            if not (timed := _TIME.search(entry)):
                raise InputError("No TFLOPS and time follow its sizes; it may be cut short.")
            cells = table.named([*(_sizes_in(lines[start]) or ()), *timed.groups()])
            sheet.rows.append(_row(start + 1, cells, backend, types))
    _mark_wrong(sheet, 0, lines, 0, {start + 1 for start in starts})


def _sizes_in(line: str) -> list[str] | None:
    if size := _SIZE.search(line := line[:2000]):
        return [size[4], *size.groups()[:3]]
    entry = {name.lower(): value for name, value in _ENTRY.findall(line)}
    trans = entry.get("rowmajora", "") + entry.get("rowmajorb", "")
    return [trans, *(entry.get(name, "") for name in "mnk")] if entry else None
