"""The run file: the journal of a collection, and its transport between machines.

One JSON object a line; docs/reference/schema.md describes them. A `run` line starts a run, and a
file may hold several. Each line ends in a checksum of its own, so that a file can be cut, resumed
and joined to another at any line end. An `end` line counts and sums the checksums of its run's
other lines, which shows a line that is missing or is another run's. Format 1 has no checksums, and
describes no problems.
"""

import codecs
import contextlib
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Self

from kernwatch import files
from kernwatch.errors import InputError, JobError
from kernwatch.formats import format1
from kernwatch.formats.records import (
    add_metrics,
    add_problem,
    describe,
    from_json,
    from_record,
    problem_json,
    read_problem,
    to_json,
    to_record,
    without_empty,
)
from kernwatch.model.kernel import digest
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import (
    CODE_HASH_KINDS,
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

FORMAT = 2
MAX_BYTES = 1 << 30
_MAX_LINE = 16 << 20
# What the store's columns hold.
_MAX_INTEGER = 2**31 - 1
_MAX_BIG_INTEGER = 2**63 - 1
_MAX_SAMPLE = 3e38
_GZIP = b"\x1f\x8b"
# A line's last key is the CRC-32 of the bytes before its comma.
_CHECKSUM = b',"crc":"%08x"}'
_CHECKSUM_SIZE = len(_CHECKSUM % 0)
_CHECKSUM_DIGITS = slice(-10, -2)
_RUN_START = b'{"kernwatch":"run",'
_END_START = b'{"kernwatch":"end",'
_PROBLEM_START = b'{"kernwatch":"problem",'
_RESULT_START = b'{"kernwatch":"result",'

Item = Run | Metric | ProblemRecord | Measurement | Checkpoint
_TYPES = {Metric: "metric", Measurement: "result", Checkpoint: "checkpoint"}
# Each problem's line, since every run of a history repeats it.
_problem_lines: dict[str, tuple[ProblemRecord, bytes]] = {}


class DamagedLineError(InputError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem} Nothing of the file was stored; copy it again, or delete that line if it "
            "is damaged."
        )
        self.problem = problem


def _line(kind: str, record: Mapping[str, Any]) -> bytes:
    start = to_json({"kernwatch": kind, **record})[:-1]
    return start + _CHECKSUM % zlib.crc32(start) + b"\n"


def _totals(checksums: set[bytes]) -> dict[str, Any]:
    """A line that is doubled or moved changes neither."""
    return {"lines": len(checksums), "sum": f"{zlib.crc32(b''.join(sorted(checksums))):08x}"}


def _end_line(run: bytes, time: str, complete: bool) -> bytes:
    """`run` is its lines so far."""
    own = (line.strip() for line in run.splitlines() if not line.startswith(_END_START))
    totals = _totals({line[_CHECKSUM_DIGITS] for line in own if line})
    return _line("end", {"time": time, "complete": complete} | totals)


def _problem_line(problem: ProblemRecord) -> bytes:
    kept = _problem_lines.get(problem.id)
    if kept is None or kept[0] is not problem:
        kept = _problem_lines[problem.id] = problem, _line("problem", problem_json(problem))
    return kept[1]


def _encoded(item: Item) -> bytes:
    if isinstance(item, Run):
        # An empty selection is not an unknown one.
        header = to_record(replace(item, metrics=[])) | {"selection": item.selection}
        return _line("run", {"format": FORMAT} | header) + b"".join(map(_encoded, item.metrics))
    if isinstance(item, ProblemRecord):
        return _problem_line(item)
    # Not `to_record`, whose deep copy of the samples would keep the card waiting.
    return _line(_TYPES[type(item)], without_empty(vars(item)))


class RunWriter:
    """Appends to a run file, and holds a lock on it that marks it as still being written."""

    def __init__(self, path: Path, problems: Mapping[str, ProblemRecord] | None = None) -> None:
        """`problems` are those that no installed op describes."""
        self.path, self._problems = path, problems or {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(path.open("a+b", buffering=0))
            if not files.lock(self._file.fileno(), path):
                raise JobError(f"Another collector is writing {path}; wait for it to end.")
            on_failure.pop_all()
        self._drop_cut_line()
        files.sync(path.parent)
        self._described: set[str] = set()

    def write(self, *items: Item) -> None:
        """On disk when this returns. A result's problem is described first, if it is not yet."""
        lines = []
        for item in items:
            if isinstance(item, Run):
                self._described.clear()
            elif isinstance(item, ProblemRecord):
                self._described.add(item.id)
            elif isinstance(item, Measurement) and item.problem not in self._described:
                lines.append(_encoded(describe(item.problem, self._problems)))
                self._described.add(item.problem)
            lines.append(_encoded(item))
        self._append(b"".join(lines))

    def end(self, *, complete: bool) -> None:
        self._file.seek(0)
        content = self._file.read()
        self._append(_end_line(content[content.rfind(b"\n" + _RUN_START) + 1 :], now(), complete))

    def copy(self, path: Path) -> None:
        """Append another run file."""
        self._described.clear()
        self._append(path.read_bytes())

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            self._described.clear()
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


def is_run_file(start: bytes) -> bool:
    """By its first kilobyte or so."""
    if start.startswith(_GZIP):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, 100)
    return b"".join(start[:100].split()).removeprefix(codecs.BOM_UTF8).startswith(b'{"kernwatch":')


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
    """A last line that was cut short is ignored, and leaves its run partial."""
    start = file.read(4096)
    if not is_run_file(start):
        raise InputError(
            f"{name} is not a run file. `kernwatch collect --output` and `measure` write them."
        )
    file.seek(0)
    reader = _RunReader()
    for number, line in enumerate(_lines(file, name, start.startswith(_GZIP)), 1):
        try:
            reader.add(line.removeprefix(codecs.BOM_UTF8).strip())
        except (ValueError, RecursionError, InputError) as error:
            is_no_json = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
            if reader.runs and is_no_json and not line.endswith(b"\n"):
                break
            raise DamagedLineError(f"{name}, line {number}: {str(error).rstrip('.')}.") from error
    for data in reader.runs:
        data.measurements = _without_copies(data.measurements)
    return reader.runs


class _RunReader:
    def __init__(self) -> None:
        self.runs: list[RunData] = []
        self._format = FORMAT
        self._checksums: set[bytes] = set()
        self._all_checksummed = True

    def add(self, line: bytes) -> None:
        if self.runs and line.startswith(_PROBLEM_START):
            add_problem(self.runs[-1].problems, _cached_problem(line))
            self._count(line, b'"crc":' in line[-_CHECKSUM_SIZE:])
        elif self.runs and line.startswith(_RESULT_START) and _matches_checksum(line):
            self._add_result(from_json(Measurement, line))  # Three times as fast as the way below.
            self._count(line, True)
        elif line:
            record = json.loads(line)
            kind = record.get("kernwatch") if isinstance(record, dict) else None
            if kind == "run":
                # Before the checksum, which a later format may make in another way.
                self._format = _read_format(record)
                self._checksums, self._all_checksummed = set(), True
            elif not self.runs or kind is None:
                raise ValueError("this is not a record of a run")
            _verify(line, record)
            self._add(kind, record)
            if kind == "end":
                self._check_totals(record)
            else:
                self._count(line, "crc" in record)

    def _count(self, line: bytes, checksummed: bool) -> None:
        self._checksums.add(line[_CHECKSUM_DIGITS])
        self._all_checksummed &= checksummed
        self.runs[-1].verified = None if self._all_checksummed or self._format == 1 else False

    def _check_totals(self, end: dict[str, Any]) -> None:
        """Deleting a line, or its checksum, is how a user keeps the rest, so those are allowed."""
        data, totals = self.runs[-1], _totals(self._checksums)
        if self._format == 1:
            return
        if not (self._all_checksummed and "crc" in end):
            data.verified = False
        elif isinstance(end.get("lines"), int):
            data.verified = totals.items() <= end.items()
            if not data.verified and totals["lines"] >= end["lines"]:
                raise ValueError(
                    "the run that ends here has a line that is not its own (to keep an edit, "
                    'delete this line\'s "crc")'
                )

    def _add(self, kind: object, record: dict[str, Any]) -> None:
        """A line of an unknown type is ignored."""
        if kind == "run":
            self.runs.append(RunData(_read_run(record)))
        data = self.runs[-1]
        if kind == "result":
            if type(record.get("time_us")) not in (int, float):
                record["time_us"] = None
            result = from_record(Measurement, record)
            # A resumed journal of format 1 goes on in the present format.
            if self._format == 1 and "crc" not in record:
                result = _from_format1(result, data.run, format1.NAMING_KEY in record)
            self._add_result(result)
        elif kind == "problem":
            add_problem(data.problems, read_problem(record))
        elif kind == "metric":
            metrics: dict[str, Metric] = {}
            add_metrics(metrics, [*data.run.metrics, from_record(Metric, record)])
            data.run = replace(data.run, metrics=list(metrics.values()))
        elif kind == "checkpoint":
            checkpoint = from_record(Checkpoint, record)
            data.checkpoints.append(replace(checkpoint, time=parse_date(checkpoint.time)))
        elif kind == "end":
            data.finished = parse_date(str(record.get("time")))
            data.complete = record.get("complete") is True

    def _add_result(self, result: Measurement) -> None:
        data = self.runs[-1]
        data.problems[result.problem] = describe(result.problem, data.problems)
        data.measurements.append(_checked(result))
        data.complete = False


def _matches_checksum(line: bytes) -> bool:
    return line[-_CHECKSUM_SIZE:] == _CHECKSUM % zlib.crc32(line[:-_CHECKSUM_SIZE])


def _verify(line: bytes, record: dict[str, Any]) -> None:
    """A line that another program wrote or edited may leave the checksum out."""
    if "crc" not in record or _matches_checksum(line):
        return
    # It may only have been spaced or escaped in another way.
    start = to_json({key: record[key] for key in record if key != "crc"})[:-1]
    if record["crc"] != f"{zlib.crc32(start):08x}":
        raise ValueError('it does not match its checksum (to keep an edit, delete its "crc")')


@lru_cache(maxsize=65536)
def _cached_problem(line: bytes) -> ProblemRecord:
    _verify(line, record := json.loads(line))
    return read_problem(record)


def _from_format1(result: Measurement, run: Run, is_renamed: bool) -> Measurement:
    if result.code_hash and not result.code_hash_kind:
        result = replace(result, code_hash_kind=format1.code_hash_kind(result))
    return result if is_renamed else format1.with_true_variant(result, run)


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


def _lines(file: IO[bytes], name: str, compressed: bool) -> Iterator[bytes]:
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


def _read_format(record: dict[str, Any]) -> int:
    if record.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"this kernwatch reads run files up to format {FORMAT}, not {record.get('format')!r}; "
            "upgrade it"
        )
    return int(record["format"])


def _read_run(record: dict[str, Any]) -> Run:
    run = from_record(Run, record)
    revision = run.revision
    if run.kind not in RUN_KINDS or revision.order_source not in ORDER_SOURCES:
        raise ValueError(f"unknown kind {run.kind!r} or order_source {revision.order_source!r}")
    if not 1 <= run.shard <= run.shards <= _MAX_INTEGER:
        raise ValueError(f"there is no shard {run.shard} of {run.shards}")
    if not (0 <= run.method <= _MAX_INTEGER and 0 <= run.planned <= _MAX_INTEGER):
        raise ValueError(f"method {run.method} or planned {run.planned} is out of range")
    if not 0 <= (revision.pull_request or 0) <= _MAX_BIG_INTEGER:
        raise ValueError(f"there is no pull request {revision.pull_request}")
    revision = replace(
        revision, commit=parse_commit(revision.commit), commit_date=parse_date(revision.commit_date)
    )
    return replace(
        run, revision=revision, date=parse_date(run.date), started=parse_date(run.started)
    )


def _checked(result: Measurement) -> Measurement:
    if result.status == "ok" and not 1e-15 < (result.time_us or 0) < 1e15:
        reason = f"{result.time_us} µs cannot be a time"
        result = replace(result, status="invalid", reason=reason, time_us=None)
    if result.code_hash_kind not in (None, *CODE_HASH_KINDS):
        raise ValueError(f"unknown code_hash_kind {result.code_hash_kind!r}")
    if result.status not in STATUSES:
        raise ValueError(f"unknown status {result.status!r}")
    if not 0 <= (result.events or 0) <= _MAX_BIG_INTEGER:
        raise ValueError("events is out of range")
    if max(map(abs, result.samples_us), default=0) > _MAX_SAMPLE:
        raise ValueError("samples_us: one is too large to be a time")
    return result


def packed_name(run_id: str) -> str:
    """An id from a file is not trusted to be a file name."""
    safe = re.fullmatch(r"\w[\w.-]{0,100}", run_id, re.ASCII)
    return f"{run_id if safe else digest(run_id)}.jsonl.gz"


def write_packed(path: Path, data: RunData) -> None:
    """The file is whole, or it is not there."""
    files.write_whole(path, packed([data]))


def packed(runs: Iterable[RunData]) -> bytes:
    """Whole runs at once, compressed. `RunWriter` syncs each row, which is too slow for that."""
    return gzip.compress(encoded(runs), compresslevel=1, mtime=0)


def encoded(runs: Iterable[RunData]) -> bytes:
    texts = []
    for data in runs:
        problems = dict.fromkeys(result.problem for result in data.measurements)
        lines = [_encoded(data.run)]
        lines += [_problem_line(describe(name, data.problems)) for name in problems]
        lines += [_line("result", vars(result)) for result in data.measurements]
        lines += map(_encoded, data.checkpoints)
        texts.append(b"".join(lines))
        if data.finished:
            texts.append(_end_line(texts[-1], data.finished, data.complete))
    return b"".join(texts)
