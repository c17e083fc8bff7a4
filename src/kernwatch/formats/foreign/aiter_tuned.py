"""The tables that aiter's tuners write: for each GEMM or MoE layer, the best kernel, or all."""

import contextlib
import math
import re
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import is_absent, optional_number, rounding_of
from kernwatch.formats.foreign.checks import checked
from kernwatch.formats.foreign.sheet import (
    Format,
    MissingFlagError,
    OmittedError,
    Row,
    Sheet,
    TableReader,
)
from kernwatch.formats.foreign.tuned import (
    Chip,
    chip_in,
    named_variant,
    own_chip,
    require_own,
    require_whole_time,
    unended_line,
)
from kernwatch.formats.problem_lists.aiter import COLUMNS, WIDTHS, row_call
from kernwatch.formats.table import Cells, Columns, Table
from kernwatch.model.device import missing_type
from kernwatch.model.dtypes import FP4, WIDE_FLOATS
from kernwatch.ops import Problem

NAME = "aiter tuner"
_GEMM = {"m", "n", "k"}
_MOE = {"token", "model_dim", "inter_dim", "expert", "topk"}
# All in µs. The first that a table has is the whole call's.
_TIMES = ("total_us", "us", "soltimes")
_TELLING = {"cu_num", "kernelid", "solidx", "libtype", "block_m"}
_KERNEL = (
    *("libtype", "kernelid", "solidx", "splitk", "kernelname", "kernelname1", "kernelname2"),
    *("block_m", "ksplit", "run_1stage", "xbf16", "flat", "nt"),
)
_ERRORS = ("errratio", "err", "err1", "err2")
_KNOWN = {
    *(*COLUMNS, *_TIMES, *_KERNEL, *_ERRORS),
    *("gfx", "cu_num", "us1", "us2", "tflops", "bw", "stage", "tag"),
}
_SQUEEZED = {name.replace("_", ""): name for name in sorted(_KNOWN)}
# The share of a result's values that may be off. The first is the GEMM tuners' default. Quantised
# MoE layers that aiter ships are above that.
_MOST_OFF, _MOST_OFF_IN_MOE = 0.05, 0.5
# How the names of CK's kernels start, which is as their tuner's files are named.
_TUNER = re.compile(r"(a8w8|a4w4|bf16(?=_batched))(_blockscale)?(_bpreshuffle)?")


class _Candidate(NamedTuple):
    row: Row
    kernel: tuple[str, ...]


def _is_header(columns: Columns) -> bool:
    names = set(columns)
    if names.isdisjoint(_TIMES):
        return False
    if names >= _MOE:
        return bool(names & _TELLING)
    return names >= _GEMM and bool(
        names & _TELLING - {"block_m"} or names >= {"outdtype", "splitk"}
    )


def _read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(NAME)
    sheet.used.add("backend")
    chips = set()
    for table in tables:
        table.rows = [
            row for row in table.rows if not re.match(r"\s*#(?![A-Z/0]+[!?]|N/A)", row[1][0])
        ]
        table.columns = tuple(_SQUEEZED.get(name.replace("_", ""), name) for name in table.columns)
        sheet.require_known(table, _KNOWN)
        _fill_short_rows(table)
        for _, cells in table.rows:
            with contextlib.suppress(InputError):  # The row is refused when it is read.
                table.require_width(cells)
                chips.add(_chip(table.named(cells)))
    own = own_chip(sheet, chips)
    candidates, unended = [], unended_line(tables)
    for table in tables:
        tuner = _tuner(sheet, table)
        for line, cells in table.rows:
            with sheet.reading(line):
                table.require_width(cells)
                named = table.named(cells)
                if line == unended and table.columns[-1] in _TIMES:
                    require_whole_time([row[-1] for _, row in table.rows])
                require_own(sheet, _chip(named), own)
                row = _row(sheet, table, line, named, tuner)
                candidates.append(_Candidate(row, tuple(named.get(name, "") for name in _KERNEL)))
    _keep_winners(sheet, candidates)


def _fill_short_rows(table: Table) -> None:
    """Rows from before a tuner gained a column lack it. The last may be cut short instead."""
    needed = max(at for at, name in enumerate(table.columns) if name in (*COLUMNS, *_TIMES))
    for line, cells in table.rows:
        missing = table.columns[len(cells) :]
        if len(cells) > needed + 1 and (line != table.rows[-1][0] or missing == ("tag",)):
            cells += [""] * len(missing)


def _chip(cells: Cells) -> Chip:
    return chip_in(cells, "gfx", "cu_num")


def _tuner(sheet: Sheet, table: Table) -> str:
    """Words that say which tuner wrote it: the file's name, or what all its CK kernels say."""
    if WIDTHS.search(sheet.file_name):
        return sheet.file_name
    kinds = {_kind(table.named(cells)) for _, cells in table.rows} - {""}
    return f"{sheet.file_name} {kinds.pop() if len(kinds) == 1 else ''}"


def _kind(cells: Cells) -> str:
    found = _TUNER.match(cells.get("kernelname", "").lower())
    return found[0] if found else ""


def _problem(sheet: Sheet, table: Table, cells: Cells, tuner: str) -> Problem:
    if empty := sorted(COLUMNS.intersection(table.columns) - cells.keys()):
        raise InputError(f"{empty[0]} is empty.")
    kind = _kind(cells)
    if any(word not in sheet.file_name for word in kind.split("_")):
        sheet.assume("The kernels' names count as part of the file's name.")
    tuner = f"{tuner} {kind}"
    if not cells.keys() & {"dtype", "q_dtype_w", "token"}:
        if sheet.hints.dtype:
            dtype = sheet.dtype("bf16")
            cells["dtype" if dtype in WIDE_FLOATS else "q_dtype_w"] = dtype
            tuner += " a4w4" * (dtype == FP4)
        elif not WIDTHS.search(tuner):
            if "bf16" not in tuner:
                raise MissingFlagError(
                    "Neither its columns nor its name give a type. Name it as its tuner does, such "
                    "as a8w8_blockscale_tuned_gemm.csv, or give --dtype."
                )
            sheet.assume("By the file's name, the inputs are bf16.")
            cells["dtype"] = "bf16"
    problem = sheet.on_device(row_call(cells, tuner, sheet))
    if not any(_chip(cells)) and sheet.target:
        for value in problem.params.values():
            if why := missing_type(str(value), sheet.target):
                raise OmittedError(f"it is another card's, since {why}")
    return problem


def _row(sheet: Sheet, table: Table, line: int, cells: Cells, tuner: str) -> Row:
    problem = _problem(sheet, table, cells, tuner)
    variant = _variant(table, cells)
    row = Row(line, problem, sheet.hints.backend or "aiter", None, variant=variant)
    time_us = optional_number(cells, next(name for name in _TIMES if name in table.columns))
    if not time_us and cells.get("kernelid") != "-1":
        raise OmittedError("it was not timed")
    if not time_us or time_us == -1 or not math.isfinite(time_us):
        return row._replace(
            status="run_failed", reason="no kernel ran and passed the tuner's check"
        )
    most = _MOST_OFF_IN_MOE if "token" in cells else _MOST_OFF
    if (off := max(_share(cells, name) for name in _ERRORS)) > most:
        reason = f"the tuner's check found {off:.1%} of the values off"
        return row._replace(status="wrong", reason=reason, printed=time_us)
    row = row._replace(time_us=time_us)
    # Rows that are written by hand have 0.
    if (tflops := optional_number(cells, "tflops")) and tflops > 0:
        return row._replace(tflops=tflops, rounding=rounding_of(cells["tflops"]) or 0.005)
    return row


def _variant(table: Table, cells: Cells) -> str:
    settings = {}
    # The first MoE tuner named its kernel in `tag`. Later ones mark a second choice in `_tag`.
    is_old = "tag" in cells and table.heading(table.columns.index("tag")).lower() == "tag"
    is_old = is_old and "token" in cells and "us1" not in table.columns
    if is_old or re.search(r"stage[12]", cells.get("stage", "").lower()):
        raise OmittedError("its time is of only one of an MoE layer's two stages")
    for name in ("stage", "tag"):
        if not is_absent(cells.get(name, "")):
            settings[name] = cells[name].lower()
    return named_variant(settings)


def _share(cells: Cells, name: str) -> float:
    if cells.get(name, "").endswith("%"):
        cells[name] = cells[name][:-1]
        return cells.number(name) / 100
    share = optional_number(cells, name) or 0
    # Only tables that are written by hand leave out an MoE row's percent sign.
    return share / 100 if "token" in cells and share > 1 else share


def _keep_winners(sheet: Sheet, candidates: list[_Candidate]) -> None:
    """A profile lists every kernel that was tried, and a table only the best."""
    best: dict[tuple[str, str, str], tuple[tuple[bool, bool, float], tuple[str, ...]]] = {}
    for row, kernel in candidates:
        own = checked(row, sheet.device)
        rank = (own.status != "ok", bool(own.suspect), own.time_us or row.printed or math.inf)
        best[row.key] = min(best.get(row.key, (rank, kernel)), (rank, kernel))
    for row, kernel in candidates:
        if kernel == best[row.key][1]:
            sheet.rows.append(row)
        else:
            sheet.omitted.append((row.line, "another kernel is the tuner's best for its problem"))


FORMATS = [
    Format(
        NAME,
        about="""aiter's tuned GEMM and MoE tables, and its tuners' profiles. The backend is
        `aiter`, and each problem's best kernel is the variant `default`. Where no column gives the
        types, the file's name, the kernels' names or `--dtype` do. A time of -1 is `run_failed`,
        and an error ratio above 5% (MoE: 50%) is `wrong`. Left out are rows whose `gfx` or `cu_num`
        is another card's, rows with no time, kernels that lost, and single stages of an MoE
        layer.""",
        table=TableReader(
            _is_header, _read, headers=[("us", "m", "n", "k", "cu_num", "splitk", "kernelname")]
        ),
    )
]
