"""The column `store_data` of a whole store's export: all that its rows of results do not say.

It is packed, so that a hidden run's times cannot pass for results, and cut into pieces that fit a
spreadsheet's cells. The rows stay the only copy of the visible results.
"""

import base64
import io
import lzma
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.records import from_json, to_json
from kernwatch.formats.runfile import MAX_BYTES, encoded, read_runs
from kernwatch.model.run import RunData

COLUMN = "store_data"
_CELL_SIZE = 30_000
_PIECE = re.compile(r"piece (\d{1,9}) of (\d{1,9}) (\S+)", re.ASCII)


@dataclass
class Contents:
    """Besides the runs."""

    # The run of each part, in order of arrival.
    run_of: dict[str, str] = field(default_factory=dict)
    # For each run that has rows: its labels in them. For each of its parts: which rows it has.
    labels: dict[str, list[str]] = field(default_factory=dict)
    kernels: dict[str, list[tuple[str, str, str]]] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    # The first part of the run with each key, by which format 1's confirmations count.
    first_parts: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StoreData:
    contents: Contents
    parts: list[RunData]


def pack(contents: Contents, parts: Iterable[RunData], rows: int) -> list[str]:
    """A cell for each of the first rows. `contents.labels` names the runs that have rows."""
    texts = {}
    for data in parts:
        if contents.run_of[data.run.id] in contents.labels:
            contents.kernels[data.run.id] = [result.key for result in data.measurements]
            data = replace(data, measurements=[])
        texts[data.run.id] = encoded([data])
    content = b"".join([to_json(contents), b"\n", *(texts[part] for part in contents.run_of)])
    text = base64.b64encode(lzma.compress(content, preset=1)).decode()
    size = max(_CELL_SIZE, math.ceil(len(text) / rows))
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return [f"piece {number} of {len(pieces)} {one}" for number, one in enumerate(pieces, 1)]


def unpack(cells: Iterable[str], of_rows: Sequence[RunData]) -> StoreData | None:
    """None unless the rows are those that were exported, in any order."""
    pieces = sorted((int(m[1]), int(m[2]), m[3]) for m in map(_PIECE.fullmatch, cells) if m)
    if not pieces or [p[:2] for p in pieces] != [(n + 1, len(pieces)) for n in range(len(pieces))]:
        return None
    try:
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=1 << 26)
        content = unpacker.decompress(base64.b64decode("".join(p[2] for p in pieces)), MAX_BYTES)
        if not unpacker.eof:
            raise ValueError("it is cut short, or too large")
        head, _, rest = content.partition(b"\n")
        contents, parts = from_json(Contents, head), read_runs(io.BytesIO(rest), COLUMN)
        if [data.run.id for data in parts] != [*contents.run_of]:
            raise ValueError("its runs are not those that it lists")
    except (ValueError, lzma.LZMAError, InputError) as error:
        raise InputError(
            f"its {COLUMN} is damaged ({error}), so only the rows are read. Export it again."
        ) from None
    rows = {data.run.id: data for data in of_rows}
    if contents.labels != {name: _labels(data) for name, data in rows.items()}:
        return None
    found = {(name, one.key) for name, data in rows.items() for one in data.measurements}
    wanted = [(contents.run_of.get(p), key) for p, own in contents.kernels.items() for key in own]
    if len(wanted) != len(found) or set(wanted) != found:
        return None
    return StoreData(contents, [*_with_results(contents, parts, rows)])


def _labels(data: RunData) -> list[str]:
    run, revision = data.run, data.run.revision
    return [revision.project, revision.branch, revision.commit, run.date, run.device]


def _with_results(
    contents: Contents, parts: list[RunData], rows: dict[str, RunData]
) -> Iterator[RunData]:
    for data in parts:
        if kernels := contents.kernels.get(data.run.id):
            run = rows[contents.run_of[data.run.id]]
            results: dict[tuple[str, ...], Any] = {one.key: one for one in run.measurements}
            data = replace(data, measurements=[results[k] for k in kernels], problems=run.problems)
        yield data
