"""Files of results, recognised by content. Each reader's module is about one project's tools."""

import io
import json
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign import (
    blas_bench,
    google_benchmark,
    iree,
    kernel_benchmark,
    named,
    own_columns,
    pytest_benchmark,
    triton,
)
from kernwatch.formats.foreign.sheet import Hints, Sheet, UnknownFormatError
from kernwatch.formats.runfile import is_run_file, read_runs
from kernwatch.formats.sources import MAX_FILE_BYTES
from kernwatch.formats.table import MAX_LINES, Columns, Table, decode, read_tables


class _Reader(NamedTuple):
    fits: Callable[[Columns], bool]
    read: Callable[[Sheet, list[Table]], None]


_TOOLS = (
    kernel_benchmark.IREE,
    kernel_benchmark.ROCM,
    iree.DISPATCH_PROFILER,
    blas_bench.BENCH,
    triton.TUNE_GEMM,
)
_READERS = [
    *(_Reader(tool.fits, tool.read) for tool in _TOOLS),
    _Reader(triton.fits_report, triton.read_report),
    _Reader(named.fits, named.read),
    _Reader(own_columns.fits, own_columns.read),
    _Reader(own_columns.fits_notes, own_columns.read_notes),
]
# The other tools whose files are read, for the reference.
TOOL_NAMES = (
    *(tool.name for tool in _TOOLS),
    *(triton.PERF_REPORT, iree.BENCHMARK_MODULE, google_benchmark.TOOL, pytest_benchmark.TOOL),
)
_JSON_KEYS = ('"context"', '"benchmarks"', '"machine_info"', '"time_us"', '"BM_')
_UNKNOWN = (
    "It is in no format that kernwatch reads. A table of your own needs the columns time_us and "
    "problem, or time_us and the sizes. One with no sizes needs name, and time_us, time_ms or "
    "time_s. `kernwatch import --help` lists the other tools."
)


def read_sheet(name: str, data: bytes, hints: Hints) -> Sheet:
    sheet = Sheet(name, hints)
    if is_run_file(data[:4096]):
        sheet.format, sheet.is_run_file = "run file", True
        sheet.runs = read_runs(io.BytesIO(data), "Run file")
        sheet.read = sum(len(run.measurements) for run in sheet.runs)
        if any(run.verified is False for run in sheet.runs):
            sheet.assume(
                "A line or a checksum was deleted from it, so its results cannot be verified."
            )
    elif data.startswith(b"PAR1"):
        _read_json(sheet, _parquet_records(data))
    elif (text := decode(data)).lstrip()[:1] in ("{", "[") and (value := _json(text)) is not None:
        _read_json(sheet, value)
    else:
        _read_text(sheet, text)
    return sheet


def _reader_of(columns: Columns) -> _Reader | None:
    return next((reader for reader in _READERS if reader.fits(columns)), None)


def _read_text(sheet: Sheet, text: str) -> None:
    if not text.strip():
        raise UnknownFormatError("It is empty.")
    if tables := read_tables(text, _reader_of):
        for reader, own in groupby(tables, lambda table: _reader_of(table.columns)):
            assert reader is not None
            before = sheet.format
            reader.read(sheet, list(own))
            if before and before != sheet.format:
                raise InputError(f"It holds results of {before} and {sheet.format}; split it.")
    elif tables := iree.headless_profile(text):
        iree.DISPATCH_PROFILER.read(sheet, tables)
    elif iree.fits_console(text):
        iree.read_console(sheet, text)
    else:
        raise _why_unknown(text)


def _why_unknown(text: str) -> InputError:
    """A tool's file that has lost a column is an error even in a folder, unless it has no times."""
    tables = read_tables(text[:20_000], _nearest)
    if not tables or not (nearest := _nearest(tables[0].columns)):
        return UnknownFormatError(_UNKNOWN)
    tool, header, missing = nearest
    kind = UnknownFormatError if header[0] in missing else InputError
    return kind(
        f"Line {tables[0].line} is nearly a header of {tool}, but it lacks the column "
        f"{' and '.join(missing)}. Put that back."
    )


def _nearest(columns: Columns) -> tuple[str, Columns, list[str]] | None:
    layouts = (
        (tool.name, header, [name for name in header if name not in columns])
        for tool in _TOOLS
        for header in tool.headers
    )
    near = (layout for layout in layouts if len(layout[2]) <= len(layout[1]) // 3)
    return min(near, key=lambda layout: len(layout[2]), default=None)


def _json(text: str) -> Any:
    """None for a log that only starts with a bracket."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if any(key in text[:8192] for key in _JSON_KEYS):
            raise InputError(f"Its JSON is damaged or cut short: {error}.") from None
        return None


def _read_json(sheet: Sheet, value: Any) -> None:
    if pytest_benchmark.fits(value):
        pytest_benchmark.read(sheet, value)
    elif iree.fits_json(sheet, value):
        iree.read_json(sheet, value)
    elif google_benchmark.fits(value):
        google_benchmark.read(sheet, value)
    else:
        _read_records(sheet, value)


def _read_records(sheet: Sheet, value: Any) -> None:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict) or not (reader := _reader_of(tuple(first))):
        raise UnknownFormatError(_UNKNOWN if value else "It is empty.")
    sheet.counting = "entry"
    reader.read(sheet, [own_columns.table_of(value)])


def _parquet_records(data: bytes) -> list[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    too_large = InputError(
        f"It is over the limits of {MAX_LINES:,} rows and {MAX_FILE_BYTES >> 20} MiB unpacked; "
        "split it."
    )
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        stated = sum(group.total_byte_size for group in groups)
        if file.metadata.num_rows > MAX_LINES or stated > MAX_FILE_BYTES:
            raise too_large
        # The stated size counts a repeated value only once.
        batches, unpacked = [], 0
        for batch in file.iter_batches(256, use_threads=False):
            if (unpacked := unpacked + batch.nbytes) > MAX_FILE_BYTES:
                raise too_large
            batches.append(batch)
        return [record for batch in batches for record in batch.to_pylist()]
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"It is a damaged Parquet file ({error}). Copy it again.") from None
