"""The run file: the journal of a collection, and its transport between machines.

One JSON object a line; docs/store.md describes them. A `run` line starts a run, and a file may
hold several.
"""

import contextlib
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, Self

from kernwatch import files
from kernwatch.errors import InputError, JobError
from kernwatch.formats import sdpa_rename
from kernwatch.formats.records import from_record, to_record
from kernwatch.model.kernel import digest
from kernwatch.model.run import (
    ORDER_SOURCES,
    RUN_KINDS,
    STATUSES,
    Checkpoint,
    Measurement,
    Run,
    RunData,
    now,
    parse_commit,
    parse_date,
)
from kernwatch.ops import parse_problem

FORMAT = 1
MAX_BYTES = 1 << 30
_MAX_LINE = 16 << 20
# What the store's columns hold.
_MAX_INTEGER = 2**31 - 1
_MAX_SAMPLE = 3e38
_GZIP = b"\x1f\x8b"
# How each type's line starts.
STARTS: dict[type, dict[str, Any]] = {
    Run: {"kernwatch": "run", "format": FORMAT},
    Measurement: {"kernwatch": "result", sdpa_rename.KEY: sdpa_rename.NAMING},
    Checkpoint: {"kernwatch": "checkpoint"},
}


def _line(item: Run | Measurement | Checkpoint | dict[str, Any]) -> bytes:
    if not isinstance(item, dict):
        item = STARTS[type(item)] | to_record(item)
    return json.dumps(item, separators=(",", ":"), allow_nan=False).encode() + b"\n"


class RunWriter:
    """Appends to a run file, and holds a lock on it that tells others it is still growing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(path.open("a+b", buffering=0))
            if not files.lock(self._file.fileno(), path):
                raise JobError(f"Another collector is writing {path}; wait for it to end.")
            on_failure.pop_all()
        self._drop_cut_line()
        _sync_name(path)

    def write(self, *items: Run | Measurement | Checkpoint) -> None:
        """On disk when this returns."""
        self._append(b"".join(map(_line, items)))

    def end(self, *, complete: bool) -> None:
        self._append(_line({"kernwatch": "end", "time": now(), "complete": complete}))

    def copy(self, path: Path) -> None:
        """Append another run file."""
        self._append(path.read_bytes())

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            with contextlib.suppress(OSError):
                self._drop_cut_line()
            raise JobError(
                f"Cannot write {self.path}: {error.strerror}. What is in it is kept; make room, "
                "then finish the run with --resume."
            ) from error

    def _drop_cut_line(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        start = self._file.seek(max(0, size - _MAX_LINE))
        whole, newline, last = self._file.read().rpartition(b"\n")
        try:
            json.loads(last)
        except ValueError:
            self._file.truncate(start + len(whole + newline))
        else:  # Only its line end is missing, so a reader has counted it.
            self._file.write(b"\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def _sync_name(path: Path) -> None:
    """Syncing a new file does not save its name from a power cut."""
    with contextlib.suppress(OSError):  # Not every file system syncs folders.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def is_run_file(start: bytes) -> bool:
    """By its first kilobyte or so."""
    if start.startswith(_GZIP):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, 100)
    return b"".join(start[:100].split()).removeprefix(b"\xef\xbb\xbf").startswith(b'{"kernwatch":')


def read_run_file(path: Path) -> list[RunData]:
    try:
        with path.open("rb") as file:
            return read_runs(file, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def existing_runs(path: Path) -> list[RunData]:
    """Those of a file that is about to be added to. Any other file is refused, not overwritten."""
    if path.suffix == ".gz":
        raise InputError(f"A run file is written plain; give a name without .gz, not {path}.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return []
    try:
        return read_run_file(path)
    except InputError as error:
        raise InputError(f"Will not write to {path}; choose another --output. {error}") from error


def read_runs(file: IO[bytes], name: str) -> list[RunData]:
    """A last line that was cut short is passed over, and leaves its run partial."""
    start = file.read(4096)
    if not is_run_file(start):
        raise InputError(
            f"{name} is not a run file. `kernwatch collect --output` and `measure` write them."
        )
    file.seek(0)
    runs: list[RunData] = []
    for number, line in enumerate(_lines(file, name, start.startswith(_GZIP)), 1):
        try:
            if line.strip():
                _add(runs, json.loads(line))
        except (ValueError, RecursionError, InputError) as error:
            if runs and not line.endswith(b"\n"):
                break
            raise InputError(
                f"{name}, line {number}: {str(error).rstrip('.')}. Nothing of the file was stored; "
                "copy it again, or delete that line if it is damaged."
            ) from error
    for data in runs:
        data.measurements = _without_copies(data.measurements)
    return runs


def _without_copies(results: list[Measurement]) -> list[Measurement]:
    """A line that a bad copy has doubled is one result."""
    first: dict[tuple[str, str, str], int] = {}
    return [
        result
        for index, result in enumerate(results)
        if (at := first.setdefault((result.problem, result.backend, result.variant), index))
        == index
        or results[at] != result
    ]


def _lines(file: IO[bytes], name: str, compressed: bool) -> Iterable[bytes]:
    source = gzip.GzipFile(fileobj=file) if compressed else file
    size = 0
    try:
        while line := source.readline(_MAX_LINE):
            size += len(line)
            if size > MAX_BYTES or len(line) == _MAX_LINE:
                raise InputError(f"{name} is over a run file's limits: 1 GiB, and 16 MiB a line.")
            yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged gzip file ({error}). Copy it again.") from error


def _add(runs: list[RunData], record: Any) -> None:
    kind = record.get("kernwatch") if isinstance(record, dict) else None
    if kind == "run":
        runs.append(RunData(_read_run(record)))
    elif not runs or kind is None:
        raise ValueError("this is not a record of a run")
    elif kind == "result":
        result = _read_measurement(record)
        if sdpa_rename.KEY not in record:
            result = sdpa_rename.renamed(result, runs[-1].run)
        runs[-1].measurements.append(result)
        runs[-1].complete = False
    elif kind == "checkpoint":
        checkpoint = from_record(Checkpoint, record)
        runs[-1].checkpoints.append(replace(checkpoint, time=parse_date(checkpoint.time)))
    elif kind == "end":
        runs[-1].finished = parse_date(str(record.get("time")))
        runs[-1].complete = record.get("complete") is True


def _read_run(record: dict[str, Any]) -> Run:
    if record.get("format") != FORMAT:
        raise InputError(
            f"this kernwatch reads run files of format {FORMAT}, not {record.get('format')!r}; "
            "upgrade it"
        )
    run = from_record(Run, record)
    revision = run.revision
    if run.kind not in RUN_KINDS or revision.order_source not in ORDER_SOURCES:
        raise ValueError(f"unknown kind {run.kind!r} or order_source {revision.order_source!r}")
    if not 1 <= run.shard <= run.shards <= _MAX_INTEGER:
        raise ValueError(f"there is no shard {run.shard} of {run.shards}")
    if not (0 <= run.method <= _MAX_INTEGER and 0 <= run.planned <= _MAX_INTEGER):
        raise ValueError(f"method {run.method} or planned {run.planned} is out of range")
    revision = replace(
        revision, commit=parse_commit(revision.commit), commit_date=parse_date(revision.commit_date)
    )
    return replace(
        run, revision=revision, date=parse_date(run.date), started=parse_date(run.started)
    )


def _read_measurement(record: dict[str, Any]) -> Measurement:
    time_us = record.get("time_us")
    if record.get("status") == "ok" and not (
        isinstance(time_us, int | float) and 1e-15 < time_us < 1e15
    ):
        reason = f"{time_us!r:.40} µs cannot be a time"
        record = record | {"status": "invalid", "reason": reason, "time_us": None}
    result = from_record(Measurement, record)
    parse_problem(result.problem)
    if result.status not in STATUSES:
        raise ValueError(f"unknown status {result.status!r}")
    if max(map(abs, result.samples_us), default=0) > _MAX_SAMPLE:
        raise ValueError("samples_us: one is too large to be a time")
    return result


# A whole run at once, as a compressed run file. `RunWriter` syncs each row, which is too slow.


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
    text = "".join(_encode_lines(_records(data)) for data in runs)
    return gzip.compress(text.encode(), compresslevel=1, mtime=0)


def _records(data: RunData) -> list[dict[str, Any]]:
    records = [STARTS[Run] | to_record(data.run)]
    records += [STARTS[Measurement] | vars(result) for result in data.measurements]
    records += [STARTS[Checkpoint] | to_record(point) for point in data.checkpoints]
    if data.finished:
        records.append({"kernwatch": "end", "time": data.finished, "complete": data.complete})
    return records


def _encode_lines(records: list[dict[str, Any]]) -> str:
    """Encoding one list and cutting it up is twice as fast as encoding each record."""
    whole = _ENCODE(records)[1:-1]
    if whole.count(_BETWEEN) != len(records) - 1:  # A record holds the same mark inside it.
        return "\n".join(map(_ENCODE, records)) + "\n"
    return whole.replace(_BETWEEN, _BETWEEN.replace(",", "\n")) + "\n"
