"""A copy, beside the run files, of what they do not hold: events and arrival order.

Each transaction brings it up to date, after its commit. It is append-only, so that a new store in
the place of a lost one cannot wipe it, and an old one shows by what it lacks.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.files import sync
from kernwatch.formats.records import from_record, to_json
from kernwatch.model.alert import Anchor, Assignment, Bisected, Confirmation, Triage
from kernwatch.model.kernel import digest
from kernwatch.model.labels import Amendment, Labels
from kernwatch.model.run import RunData, iso, parse_date
from kernwatch.model.workload import Workload
from kernwatch.store.commits import from_timestamp
from kernwatch.store.connecting import Connection, insert
from kernwatch.store.labels import apply_labels

T = TypeVar("T")
EVENTS, ARRIVALS, AGREEMENTS = "events.jsonl", "arrivals.jsonl", "checksums.jsonl"
# In `meta`: the parts that a rebuild could not bring back whole.
_MISSING = "missing_parts"
_ANCHOR_LINE = re.compile(rb'\{[^{]*"kind": ?"anchor"')
# A run has the name of the part that came first.
_ARRIVALS = """SELECT part, results, checkpoints, complete FROM parts JOIN runs USING (run_key)
               ORDER BY run_key, part <> run, parts.rowid"""


@dataclass(frozen=True, kw_only=True)
class Event:
    id: str
    time: str
    author: str | None = None
    kind: str
    subject: str
    body: dict[str, Any]

    @property
    def is_sound(self) -> bool:
        return self.id == self.sealed().id

    def sealed(self) -> "Event":
        """The id is of the content alone, so the same fact is one event however it arrives."""
        return replace(self, id=digest(self.time, self.kind, self.subject, self.body))

    def line(self) -> bytes:
        return to_json(vars(self))


class Extent(NamedTuple):
    """How far a copy of a part goes."""

    results: int = 0
    checkpoints: int = 0
    complete: bool = False

    @classmethod
    def of(cls, data: RunData) -> "Extent":
        return cls(len(data.measurements), len(data.checkpoints), data.complete)


class Agreement(NamedTuple):
    """The checksums of a run file and of its run's rows, which were found to be equal."""

    part: str
    extent: Extent
    file: str
    rows: str


@dataclass(frozen=True)
class Hiding:
    run: str
    time: str
    hidden: bool
    reason: str


@dataclass(frozen=True)
class Notification:
    channel: str
    alert: str
    time: str


@dataclass(frozen=True, kw_only=True)
class Pin:
    """A variant that is tracked beside the default. Pinning the default ends a pin."""

    project: str
    device: str
    target: str | None
    problem: str
    backend: str
    variant: str
    # Where it won, and its time there over the default's.
    commit: str
    ratio: float
    time: str


OfAlert = Triage | Assignment | Bisected | Confirmation | Notification
Fact = OfAlert | Hiding | Amendment | Anchor | Pin | Workload
# The kinds of event that change which runs there are, or their labels.
CORRECTIONS = ("hiding", "amend")
# The kind of each event that kernwatch acts on, and the field that is its subject.
_KINDS: dict[type, tuple[str, str]] = {
    Triage: ("triage", "alert"),
    Assignment: ("assignment", "alert"),
    Bisected: ("bisection", "alert"),
    Confirmation: ("confirmation", "alert"),
    Hiding: ("hiding", "run"),
    Amendment: ("amend", "run"),
    Notification: ("notification", "alert"),
    Anchor: ("anchor", "alert"),
    Pin: ("pin", "problem"),
    Workload: ("workload", "name"),
}
# Format 1 had a table and a file for each.
FORMAT1_TABLES: dict[str, type[Fact]] = {
    "triage": Triage,
    "confirmations": Confirmation,
    "hiding": Hiding,
    "notifications": Notification,
}


def event_of(fact: Fact) -> Event:
    kind, key = _KINDS[type(fact)]
    body = asdict(fact)
    subject, time = body.pop(key), parse_date(body.pop("time"))
    if not (author := body.get("by") or None):
        body.pop("by", None)  # As in format 1, whose decisions must keep their ids.
    return Event(id="", time=time, author=author, kind=kind, subject=subject, body=body).sealed()


def after(time: str, earlier: str | None) -> str:
    """A run's newest hiding applies, so a clock that is behind must not put a later one first."""
    moment = datetime.fromisoformat(parse_date(time))
    if earlier is not None:
        moment = max(moment, datetime.fromisoformat(earlier) + timedelta(microseconds=1))
    return iso(moment)


def format1_events(facts: Iterable[Fact]) -> Iterator[Event]:
    """In the order of their table or file, where a run's last hiding applied whatever its time."""
    last: dict[str, str] = {}
    for fact in facts:
        if isinstance(fact, Hiding):
            last[fact.run] = after(fact.time, last.get(fact.run))
            fact = replace(fact, time=last[fact.run])
        yield event_of(fact)


def stored_events(connection: Connection) -> list[Event]:
    """In order of arrival."""
    rows = connection.execute("FROM events ORDER BY rowid").fetchall()
    return [
        Event(
            id=name,
            time=from_timestamp(time),
            author=author,
            kind=kind,
            subject=subject,
            body=json.loads(body),
        )
        for name, time, author, kind, subject, body in rows
    ]


def add_events(connection: Connection, events: Iterable[Event]) -> list[Event]:
    """Returns those that were new."""
    known = {name for (name,) in connection.execute("SELECT id FROM events").fetchall()}
    new = list({event.id: event for event in events if event.id not in known}.values())
    rows = [vars(e) | {"time": e.time.removesuffix("Z"), "body": json.dumps(e.body)} for e in new]
    insert(connection, "events", pa.Table.from_pylist(rows))
    if any(event.kind in CORRECTIONS for event in new):
        apply_labels(connection)
    return new


def mirror(connection: Connection, folder: Path) -> None:
    with mirroring(connection, folder):
        pass


@contextmanager
def mirroring(connection: Connection, folder: Path) -> Iterator[None]:
    """Around a commit. What needs room on the disk is written before it, and only renamed after."""
    staged: dict[Path, Path] = {}

    def stage(path: Path, content: bytes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        staged[path] = folder / f"{len(staged)}.new"
        staged[path].unlink(missing_ok=True)
        staged[path].write_bytes(content)
        sync(staged[path])

    try:
        for name, new in _unlogged(connection, folder).items():
            if new:
                stage(folder / name, text_of([*_lines(folder / name), *new]))
        yield
        for path, unfinished in staged.items():
            unfinished.replace(path)
        if staged:
            sync(folder)
    finally:
        for unfinished in staged.values():
            unfinished.unlink(missing_ok=True)


def _unlogged(connection: Connection, folder: Path) -> dict[str, list[bytes]]:
    events, arrivals = (set(_lines(folder / name)) for name in (EVENTS, ARRIVALS))
    parts = map(arrival_line, stored_extents(connection).items())
    return {
        EVENTS: [
            e.line() for e in stored_events(connection) if e.line() not in events and e.is_sound
        ],
        ARRIVALS: [line for line in parts if line not in arrivals],
    }


def stored_extents(connection: Connection) -> dict[str, Extent]:
    return {part: Extent(*rest) for part, *rest in connection.execute(_ARRIVALS).fetchall()}


def arrival_line(arrival: tuple[str, Extent]) -> bytes:
    """A part that grows gets another."""
    return _with_checksum({"part": arrival[0], "extent": arrival[1]})


def _with_checksum(record: dict[str, Any]) -> bytes:
    return to_json(record | {"crc": f"{zlib.crc32(to_json(record)):08x}"})


def _require_checksum(record: Any) -> None:
    if record.pop("crc") != f"{zlib.crc32(to_json(record)):08x}":
        raise ValueError("it does not match its checksum")


def text_of(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)


def set_missing(connection: Connection, parts: list[str]) -> None:
    connection.execute("INSERT INTO meta VALUES (?, ?)", [_MISSING, json.dumps(parts)])


class Lacking(NamedTuple):
    """What only the logbook has."""

    parts: int
    events: int
    # The parts of which a rebuild found no copy. One that is cut short shows as a partial run.
    lost: list[str]


def find_lacking(connection: Connection, folder: Path) -> Lacking:
    stored = stored_extents(connection)
    rows = connection.execute("SELECT value FROM meta WHERE key = ?", [_MISSING]).fetchall()
    lost = {part for (text,) in rows for part in json.loads(text)}
    arrivals = read_arrivals(folder).rows
    parts = {part for part, extent in arrivals if part not in stored or stored[part] < extent}
    known = {name for (name,) in connection.execute("SELECT id FROM events").fetchall()}
    events = sum(event.id not in known for event in read_events(folder, anchors=False).rows)
    return Lacking(len(parts - lost), events, sorted(parts & lost - stored.keys()))


@dataclass
class Entries(Generic[T]):
    rows: list[T] = field(default_factory=list)
    # Each damaged line, by its number.
    damaged: dict[int, bytes] = field(default_factory=dict)


def read_event_files(folder: Path, *, anchors: bool = True) -> dict[Path, Entries[Event]]:
    """Format 1's, and then the present one."""
    found = {}
    for table, cls in FORMAT1_TABLES.items():
        facts = _read(path := folder / f"{table}.jsonl", partial(_fact, cls))
        found[path] = Entries([*format1_events(facts.rows)], facts.damaged)
    return found | {folder / EVENTS: _read(folder / EVENTS, parse_event, anchors=anchors)}


class Logged(NamedTuple):
    rows: list[Event]
    # Each as its file and its number.
    damaged: list[str]


def read_events(folder: Path, *, anchors: bool = True) -> Logged:
    """Anchors are most of the file, and take long to check."""
    files = read_event_files(folder, anchors=anchors)
    events = {event.id: event for own in files.values() for event in own.rows}
    damaged = [f"{path}, line {number}" for path, own in files.items() for number in own.damaged]
    return Logged([*events.values()], damaged)


def read_arrivals(folder: Path) -> Entries[tuple[str, Extent]]:
    """Each part that was ever stored, in order."""
    return _read(folder / ARRIVALS, _arrival)


def _arrival(record: Any) -> tuple[str, Extent]:
    """Format 1 has only the part."""
    if [*record] != ["part"]:
        _require_checksum(record)
    return str(record["part"]), Extent(*record.get("extent", ()))


def read_agreements(folder: Path) -> list[Agreement]:
    """One that is damaged is only found again."""
    return _read(folder / AGREEMENTS, _agreement).rows


def _agreement(record: Any) -> Agreement:
    _require_checksum(record)
    return Agreement(**record | {"extent": Extent(*record["extent"])})


def add_agreements(folder: Path, agreements: Iterable[Agreement]) -> None:
    """Without the store's lock, and only where the folder may be written."""
    known = set(read_agreements(folder))
    if new := [_with_checksum(one._asdict()) for one in agreements if one not in known]:
        with suppress(OSError), (folder / AGREEMENTS).open("ab") as file:
            file.write(text_of([b"", *new]))  # The last line may be cut short.


def _fact(cls: type[Fact], record: Any) -> Fact:
    fact = from_record(cls, record)
    parse_date(fact.time)
    return fact


def parse_event(record: Any) -> Event:
    """One of an unknown kind is taken as it is."""
    event = from_record(Event, record)
    for cls, (kind, key) in _KINDS.items():
        if event.kind == kind:
            if missing := cls.__annotations__.keys() - {key, "time", "by", *event.body}:
                raise ValueError(f"it lacks {missing}")
            from_record(cls, event.body | {key: event.subject, "time": event.time})
    if event.kind == "amend":
        from_record(list[Labels], [event.body["labels"], event.body["was"]])
    if not (event := replace(event, time=parse_date(event.time))).is_sound:
        raise ValueError("it does not match its id")
    return event


def _read(path: Path, parse: Callable[[Any], T], *, anchors: bool = True) -> Entries[T]:
    found: Entries[T] = Entries()
    for number, line in enumerate(_lines(path), 1):
        if not anchors and _ANCHOR_LINE.match(line):
            continue
        try:
            found.rows += [parse(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError, InputError):
            found.damaged[number] = line
    return found


def _lines(path: Path) -> list[bytes]:
    with suppress(FileNotFoundError):
        return path.read_bytes().splitlines()
    return []
