"""Reads a history for `kernwatch detect`: a CSV of series, position and value."""

import gzip
import warnings
import zlib
from pathlib import Path

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.formats.table import Cells, Columns, decode, read_tables

MAX_ROWS = 50_000_000
MAX_SAVED_BYTES = 128 << 20
_LABELS = ("series", "group", "machine")
_NEEDED = {"series", "position", "value"}
_GAPS = ["", "nan", "NaN", "NA", "null", "#N/A"]


def read_history(path: Path) -> pd.DataFrame:
    """It may be gzipped. Labels stay text, so the series `007` and `NA` keep their names."""
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}. Give a CSV with series, position and value.")
    try:
        if (saved := _read_irregular(path)) is not None:
            return saved
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                path,
                compression="gzip" if path.suffix == ".gz" else None,
                dtype=dict.fromkeys(_LABELS, "category"),
                index_col=False,
                keep_default_na=False,
                na_values={"series": [""], "value": _GAPS},
                skipinitialspace=True,
                nrows=MAX_ROWS + 1,
            )
    except (OSError, ValueError, EOFError, zlib.error, pd.errors.ParserWarning) as error:
        raise InputError(
            f"Cannot read {path} as a history: {str(error).strip().rstrip('.')}. It must be a "
            "CSV with the columns series, position and value."
        ) from error
    if len(frame) > MAX_ROWS:
        raise InputError(f"{path} has over {MAX_ROWS:,} rows. Split it by machine.")
    return frame.rename(columns=str.strip)


def _is_header(columns: Columns) -> bool:
    return _NEEDED.issubset(columns)


def _read_irregular(path: Path) -> pd.DataFrame | None:
    """None for a plain CSV, which pandas reads far faster, and for one with no such header."""
    if not path.is_file():
        return None  # A pipe can be read only once.
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        first = file.readline(1 << 16)
        if _is_header(tuple(name.strip() for name in first.decode("latin-1").split(","))):
            return None
        data = first + file.read(MAX_SAVED_BYTES)
    if len(data) > MAX_SAVED_BYTES:
        return None
    rows = []
    for table in read_tables(decode(data), _is_header):
        for line, cells in table.rows:
            try:
                table.require_width(cells)
                rows.append(_row(table.named(cells), table.columns))
            except InputError as error:
                raise InputError(f"{path}, line {line}: {error}") from error
    return pd.DataFrame(rows) if rows else None


def _row(cells: Cells, columns: Columns) -> dict[str, object]:
    labels = {name: cells.get(name, "") for name in _LABELS if name in columns}
    value = None if cells.get("value", "") in _GAPS else cells.number("value")
    return {
        **labels,
        "series": cells["series"],
        "position": cells.whole("position"),
        "value": value,
    }
