"""Data goes to stdout; progress and warnings go to stderr. Both are UTF-8.

A stream's failure stops no command. A gate whose reader has gone, as after `| head -1`, must still
reach its verdict, and a night whose log is on a full disk must still store its run.
"""

import contextlib
import io
import json
import os
import re
import select
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TextIO

from kernwatch.formats.table import write_csv
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.secrecy import redact

Record = Mapping[str, Any]
# A table's columns: each heading with the text of its cell. `>` before a heading aligns right.
Columns = Mapping[str, Callable[[Record], object]]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from files must not steer the terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed terminal must not cost the run.
        print(printable(redact(message)), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_records(records: Sequence[Record], output_format: str, columns: Columns) -> None:
    if output_format == "json":
        print_json(records)
    elif output_format == "csv":
        write_csv(records, sys.stdout)
    elif records:
        print_table(records, columns)


def print_table(records: Sequence[Record], columns: Columns) -> None:
    """One line a row, never wrapped or cut, so that ids can be copied and rows piped to grep."""
    aligned = []
    for heading, cell in columns.items():
        values = (cell(record) for record in records)
        texts = [
            "" if value is None else printable(" ".join(str(value).split())) for value in values
        ]
        if any(texts):
            texts.insert(0, heading.removeprefix(">"))
            width = max(map(len, texts))
            pad = str.rjust if heading.startswith(">") else str.ljust
            aligned.append([pad(text, width) for text in texts])
    for row in zip(*aligned, strict=True):
        print("  ".join(row).rstrip())


class _Sink(io.FileIO):
    """After a failed write it keeps the error, and discards the rest."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                while (written := super().write(data)) is None:  # A full pipe that does not block.
                    select.select([], [self], [])
                return written
            except OSError as error:
                self.error = error
        return len(data)


def replace_streams() -> None:
    sys.stdout = _replacement(sys.stdout, "surrogateescape")
    sys.stderr = _replacement(sys.stderr, "backslashreplace")


def flush_stdout() -> OSError | None:
    """Why output was lost, if it was. A reader that closed its pipe wanted no more."""
    sys.stdout.flush()
    sink = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = sink.error if isinstance(sink, _Sink) else None
    return None if isinstance(error, BrokenPipeError) else error


def _replacement(stream: TextIO | None, errors: str) -> TextIO:
    """`stream` is None if the process was started with it closed."""
    descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
    by_line = any(getattr(stream, name, False) for name in ("line_buffering", "write_through"))
    buffer = io.BufferedWriter(_Sink(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffer, "utf-8", errors, line_buffering=by_line)


def as_they_are(*keys: str) -> Columns:
    return {key: itemgetter(key) for key in keys}


def variant_cell(row: Record) -> str | None:
    return row["variant"] if row["variant"] != DEFAULT_VARIANT else None
