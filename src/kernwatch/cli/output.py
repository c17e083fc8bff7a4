"""Data goes to stdout; progress and warnings go to stderr."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernwatch.formats.csv_writer import write_csv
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
