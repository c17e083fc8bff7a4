"""A whole run at once, as a compressed run file. `RunWriter` syncs each row, which is too slow."""

import gzip
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernwatch.formats.records import to_record
from kernwatch.formats.runfile import STARTS
from kernwatch.model.hashing import digest
from kernwatch.model.run import Checkpoint, Measurement, Run, RunData

_BETWEEN = '},{"kernwatch":'
_ENCODE = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def packed_name(run_id: str) -> str:
    """An id from a file is not trusted to be a file name."""
    safe = re.fullmatch(r"\w[\w.-]{0,100}", run_id, re.ASCII)
    return f"{run_id if safe else digest(run_id)}.jsonl.gz"


def write_packed(path: Path, data: RunData) -> None:
    """The file is whole, or it is not there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    with unfinished.open("wb") as file:
        file.write(packed([data]))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def packed(runs: Iterable[RunData]) -> bytes:
    text = "".join(_lines(_records(data)) for data in runs)
    return gzip.compress(text.encode(), compresslevel=1, mtime=0)


def _records(data: RunData) -> list[dict[str, Any]]:
    records = [STARTS[Run] | to_record(data.run)]
    records += [STARTS[Measurement] | vars(result) for result in data.measurements]
    records += [STARTS[Checkpoint] | to_record(point) for point in data.checkpoints]
    if data.finished:
        records.append({"kernwatch": "end", "time": data.finished, "complete": data.complete})
    return records


def _lines(records: list[dict[str, Any]]) -> str:
    """Encoding one list and cutting it up is twice as fast as encoding each record."""
    whole = _ENCODE(records)[1:-1]
    if whole.count(_BETWEEN) != len(records) - 1:  # A record holds the same mark inside it.
        return "\n".join(map(_ENCODE, records)) + "\n"
    return whole.replace(_BETWEEN, _BETWEEN.replace(",", "\n")) + "\n"
