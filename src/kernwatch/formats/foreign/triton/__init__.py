"""Triton's tools: the CSVs and the printed tables of perf_report, and tune_gemm.

Most reports state TFLOP/s and no time, so the time is computed from the script's own FLOP count.
"""

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import (
    Format,
    LogReader,
    Sheet,
    TableReader,
    UnknownFormatError,
)
from kernwatch.formats.foreign.triton import attention, gemm, tune_gemm
from kernwatch.formats.foreign.triton.captions import Caption, caption_of, title_in
from kernwatch.formats.foreign.triton.lines import lines_in
from kernwatch.formats.table import Columns, Table

PERF_REPORT = "triton-perf-report"


def _is_header(columns: Columns) -> bool:
    return attention.fits(columns) or gemm.fits(columns) or _is_of_one_size(columns)


def _is_of_one_size(columns: Columns) -> bool:
    """As the reports of the other tutorials are."""
    first, *others = [name for name in columns if name] or [""]
    return (
        first in ("size", "n")
        and "k" not in others
        and any(line.backend == "triton" for line in lines_in(tuple(others)))
    )


def _claims(sheet: Sheet, table: Table) -> bool:
    caption = caption_of(sheet, table)
    if attention.fits(table.columns):
        return attention.claims(table, caption)
    if gemm.fits(table.columns):
        return gemm.claims(table, caption)
    return caption.is_known or caption.is_printed


def _read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(PERF_REPORT)
    before: tuple[Columns, Caption] | None = None
    titles: set[str] = set()
    scripts: dict[tuple[str, str, str], str] = {}
    unread: list[tuple[Table, UnknownFormatError]] = []
    for table in tables:
        table.rows = [row for row in table.rows if not _is_title(row[1])]
        repeated = before[1] if before and before[0] == table.columns else None
        caption = caption_of(sheet, table, repeated)
        is_repeat = caption.is_printed and caption is not repeated and caption.title in titles
        before, first = (table.columns, caption), len(sheet.rows)
        titles.add(caption.title)
        try:
            script = _read_table(sheet, table, caption, is_repeat)
        except UnknownFormatError as why:
            unread.append((table, why))
            continue
        for row in sheet.rows[first:]:
            if (other := scripts.setdefault(row.key, script)) != script:
                raise InputError(
                    f"{other} and {script} both time {row.problem.id} on {row.backend}, with "
                    "kernels of their own. Split the file, and give each part its own --project."
                )
    if len(unread) == len(tables):
        raise unread[0][1]
    for table, reason in unread:
        sheet.read += len(table.rows)
        sheet.omitted += [(line, str(reason).rstrip(".")) for line, _ in table.rows]


def _is_title(cells: list[str]) -> bool:
    """That of the next table, where CSVs are joined."""
    return not "".join(cells[1:]).strip() and bool(title_in("".join(cells).lower()))


def _read_table(sheet: Sheet, table: Table, caption: Caption, is_repeat: bool) -> str:
    if attention.fits(table.columns):
        return attention.read(sheet, table, caption, is_repeat)
    if gemm.fits(table.columns):
        return gemm.read(sheet, table, caption)
    raise UnknownFormatError(
        f"{caption.title[:100]} is a report of Triton's that gives no problem of kernwatch's ops. "
        "Of the tutorials, it reads the matrix multiplication and the fused attention."
    )


FORMATS = [
    Format(
        tune_gemm.NAME,
        about="""The CSV or the printed table of `--benchmark`, or a tuning run's log or YAML. Taken
        as f16, unless the log or `--dtype` names the type.""",
        table=TableReader.of(tune_gemm.HEADERS, tune_gemm.read_tables),
        log=LogReader(tune_gemm.fits_log, tune_gemm.read_log),
    ),
    Format(
        PERF_REPORT,
        about="""The CSV or the printed tables of Triton's matmul and attention tutorials, ROCm's
        `flash-attention.py` and `gemm.py`, and aiter's `bench_mha.py` and `bench_gemm_*.py`. Keep
        the title or the file's name, which holds the type, the mask and the head size; a command
        above the title is read too. `--dtype`, `--causal` and `--head-dim` give what those do not.
        The time is computed from TFLOP/s. With no unit, the one that fits the device is taken, or
        `--unit` is asked for. `thd` draws random lengths, so its times are suspect without
        `--equal-seqlens`.""",
        table=TableReader(_is_header, _read, _claims),
    ),
]
