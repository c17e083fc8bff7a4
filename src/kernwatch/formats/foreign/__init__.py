"""Files of results, recognised by content. Each reader's module is about one project's tools."""

import io
import json
from functools import cache
from itertools import groupby
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.foreign.own_columns import NAME as OWN
from kernwatch.formats.foreign.own_columns import table_of
from kernwatch.formats.foreign.registry import FORMATS, RUN_FILE, TOOLS
from kernwatch.formats.foreign.sheet import Hints, Row, Sheet, TableReader, UnknownFormatError
from kernwatch.formats.foreign.sizes import NAME as SIZES
from kernwatch.formats.foreign.titles import (
    banners_in,
    prose_of,
    remarks_in,
    require_one_title,
    titled_tables,
)
from kernwatch.formats.runfile import is_run_file, read_runs
from kernwatch.formats.sources import MAX_FILE_BYTES
from kernwatch.formats.table import MAX_LINES, Columns, Table, decode, read_tables, split_lines
from kernwatch.model.kernel import KernelKey

_Groups = list[tuple[TableReader | None, list[Table]]]
_TABLES = [own.table for own in FORMATS if own.table]
_JSON_KEYS = (
    *('"context"', '"benchmarks"', '"machine_info"', '"time_us"', '"BM_', '"kernelType"'),
)
_UNKNOWN = (
    "It is in no format that kernwatch reads. A table of your own needs time_us, or another time "
    "with its unit, and problem or the sizes. One with no sizes needs name, and time_us, time_ms "
    f"or time_s. The other formats are {', '.join(TOOLS)}."
)


def read_sheet(name: str, data: bytes, hints: Hints, named_device: str | None = None) -> Sheet:
    sheet = Sheet(name, hints, named_device, TOOLS)
    if is_run_file(data[:4096]):
        sheet.format, sheet.is_run_file = RUN_FILE, True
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


def _is_header(columns: Columns) -> bool:
    return any(reader.is_header(columns) for reader in _TABLES)


def _reader_of(sheet: Sheet, table: Table) -> TableReader | None:
    fitting = (reader for reader in _TABLES if reader.is_header(table.columns))
    return next((reader for reader in fitting if reader.claims(sheet, table)), None)


def _read_text(sheet: Sheet, text: str) -> None:
    if not text.strip():
        raise UnknownFormatError("It is empty.")
    tables = read_tables(text, _is_header)
    groups = _by_reader(sheet, tables)
    found = [own for own in FORMATS if own.table and any(own.table is r for r, _ in groups)]
    if [own.name for own in found] == [OWN, SIZES]:
        found.pop()
    # A table of the user's may quote a log in its cells.
    is_own = bool(found) and not found[0].is_tool and found[0].name != SIZES
    if not (is_own and len(tables[0].above) < 10):
        lower = text.lower()
        logs = [own for own in FORMATS if own not in found and own.log and own.log.fits(lower)]
        # And a log may have lines that look like a table of sizes.
        if logs and [own.name for own in found] == [SIZES] and tables[0].delimiter != "|":
            found, groups = [], []
        found += logs
    if not found:
        raise _why_unknown(text)
    if len(found) > 1:
        raise InputError(f"It holds results of {found[0].name} and {found[1].name}; split it.")
    if found[0].is_tool:
        sheet.prose = cache(lambda: remarks_in(split_lines(text)))
    else:
        parts = list(titled_tables(tables))
        tables = [table for table, _ in parts]
        sheet.titles = {title.line: title for _, title in parts}
        sheet.prose = lambda: prose_of(split_lines(text), tables)
        groups = _by_reader(sheet, tables)
    if found[0].log and not any(reader for reader, _ in groups):
        found[0].log.read(sheet, text)
    else:
        _read_tables(sheet, groups)
    if repeats := _repeats(sheet.rows):
        require_one_title(list(sheet.titles.values() or banners_in(split_lines(text))), repeats)


def _by_reader(sheet: Sheet, tables: list[Table]) -> _Groups:
    return [(r, list(own)) for r, own in groupby(tables, lambda table: _reader_of(sheet, table))]


def _read_tables(sheet: Sheet, groups: _Groups) -> None:
    for reader, own in groups:
        if not reader:
            raise InputError(f"The table at line {own[0].line} is in no known format; split it.")
        reader.read(sheet, own)
    for line in [line for _, own in groups for table in own for line in table.unknown_below][:10]:
        sheet.assume(f"The table at line {line} is in no known format, and is not read.")


def _repeats(rows: list[Row]) -> list[tuple[str, list[int]]]:
    lines: dict[tuple[tuple[str, str, str], object], list[int]] = {}
    for row in rows:
        lines.setdefault((row.key, row.stated), []).append(row.line)
    return [(str(KernelKey(*key)), own) for (key, _), own in lines.items() if len(own) > 1]


def _why_unknown(text: str) -> InputError:
    """A tool's file that has lost a column is an error even in a folder, unless it has no times."""
    tables = read_tables(text[:20_000], _nearest)
    if not tables or not (nearest := _nearest(tables[0].columns)):
        return UnknownFormatError(_UNKNOWN)
    tool, header, missing = nearest
    kind = UnknownFormatError if header[0] in missing else InputError
    return kind(
        f"Line {tables[0].line} is nearly a header of {tool}, but it lacks the column "
        f"{' and '.join(missing)}. Put that back. If another tool wrote it, keep the sizes and "
        "call the time's column time_us or time_ms."
    )


def _nearest(columns: Columns) -> tuple[str, Columns, list[str]] | None:
    layouts = (
        (own.name, header, [name for name in header if name not in columns])
        for own in FORMATS
        for header in (own.table.headers if own.table else ())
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
    for own in FORMATS:
        if own.json and own.json.fits(sheet, value):
            own.json.read(sheet, value)
            return
    first = value[0] if isinstance(value, list) and value else None
    table = table_of(value) if isinstance(first, dict) and _is_header(tuple(first)) else None
    if not table or not (reader := _reader_of(sheet, table)):
        raise UnknownFormatError(_UNKNOWN if value else "It is empty.")
    sheet.counting = "entry"
    reader.read(sheet, [table])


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
