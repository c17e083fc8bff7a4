"""A copy, beside the run files, of what they do not hold: events, arrival order and alerts.

Each transaction brings it up to date. It is append-only, so that a new store in the place of a
lost one cannot wipe it.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.files import sync
from kernwatch.formats.records import from_record, to_json
from kernwatch.model.alert import Confirmation, Triage
from kernwatch.model.kernel import digest
from kernwatch.model.labels import Amendment, Labels
from kernwatch.model.run import iso, parse_date
from kernwatch.store import logbook_alerts
from kernwatch.store.connecting import Connection, insert
from kernwatch.store.labels import apply_labels

T = TypeVar("T")
EVENTS, ARRIVALS = "events.jsonl", "arrivals.jsonl"
# A run has the name of the part that came first.
_ARRIVALS = """SELECT part FROM parts JOIN runs USING (run_key)
               ORDER BY run_key, part <> run, parts.rowid"""


@dataclass(frozen=True, kw_only=True)
class Event:
    id: str
    time: str
    author: str | None = None
    kind: str
    subject: str
    body: dict[str, Any]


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


Fact = Triage | Confirmation | Hiding | Amendment | Notification
# The kinds of event that change which runs there are, or their labels.
CORRECTIONS = ("hiding", "amend")
# The kind of each event that kernwatch acts on, and the field that is its subject.
_KINDS: dict[type, tuple[str, str]] = {
    Triage: ("triage", "alert"),
    Confirmation: ("confirmation", "alert"),
    Hiding: ("hiding", "run"),
    Amendment: ("amend", "run"),
    Notification: ("notification", "alert"),
}
# Format 1 had a table and a file for each.
FORMAT1_TABLES: dict[str, type[Fact]] = {
    "triage": Triage,
    "confirmations": Confirmation,
    "hiding": Hiding,
    "notifications": Notification,
}


def event_of(fact: Fact) -> Event:
    """The id is of the content alone, so the same fact is one event however it arrives."""
    kind, key = _KINDS[type(fact)]
    body = dict(vars(fact))
    subject, time = body.pop(key), parse_date(body.pop("time"))
    name = digest(time, kind, subject, body)
    return Event(id=name, time=time, kind=kind, subject=subject, body=body)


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
            time=iso(time.replace(tzinfo=UTC)),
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
        for path, stored in _stored_lines(connection, folder).items():
            kept = _lines(path)
            if len(merged := dict.fromkeys(kept + stored)) > len(set(kept)):
                stage(path, b"\n".join(merged) + b"\n")
        superseded = []
        for path, content, older in logbook_alerts.changed(connection, folder):
            stage(path, content)
            superseded += older
        yield
        for path, unfinished in staged.items():
            unfinished.replace(path)
        if staged:
            sync(folder)
        for path in superseded:
            path.unlink()
    finally:
        for unfinished in staged.values():
            unfinished.unlink(missing_ok=True)


def _stored_lines(connection: Connection, folder: Path) -> dict[Path, list[bytes]]:
    records = {
        EVENTS: [vars(event) for event in stored_events(connection)],
        ARRIVALS: [{"part": part} for (part,) in connection.execute(_ARRIVALS).fetchall()],
    }
    return {folder / name: [*map(to_json, records[name])] for name in records}


@dataclass
class Entries(Generic[T]):
    rows: list[T] = field(default_factory=list)
    # The numbers of each file's damaged lines.
    damaged: dict[Path, list[int]] = field(default_factory=dict)


def read_events(folder: Path) -> Entries[Event]:
    """With those in format 1's files. Of two lines with one id, the later (the store's) wins."""
    found: Entries[Event] = Entries()
    for table, cls in FORMAT1_TABLES.items():
        facts = _read(folder / f"{table}.jsonl", partial(_fact, cls), found.damaged)
        found.rows += format1_events(facts)
    found.rows += _read(folder / EVENTS, parse_event, found.damaged)
    found.rows = list({event.id: event for event in found.rows}.values())
    return found


def read_arrivals(folder: Path) -> Entries[str]:
    """The id of each part that was ever stored, in order."""
    found: Entries[str] = Entries()
    parts = _read(folder / ARRIVALS, lambda record: str(record["part"]), found.damaged)
    found.rows += dict.fromkeys(parts)
    return found


def _fact(cls: type[Fact], record: Any) -> Fact:
    fact = from_record(cls, record)
    parse_date(fact.time)
    return fact


def parse_event(record: Any) -> Event:
    """One of an unknown kind is taken as it is."""
    event = from_record(Event, record)
    for cls, (kind, key) in _KINDS.items():
        if event.kind == kind:
            if missing := cls.__annotations__.keys() - {key, "time", *event.body}:
                raise ValueError(f"it lacks {missing}")
            from_record(cls, event.body | {key: event.subject, "time": event.time})
    if event.kind == "amend":
        from_record(list[Labels], [event.body["labels"], event.body["was"]])
    return replace(event, time=parse_date(event.time))


def _read(path: Path, parse: Callable[[Any], T], damaged: dict[Path, list[int]]) -> list[T]:
    rows = []
    for number, line in enumerate(_lines(path), 1):
        try:
            rows += [parse(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, KeyError, RecursionError, InputError):
            damaged.setdefault(path, []).append(number)
    return rows


def _lines(path: Path) -> list[bytes]:
    with suppress(FileNotFoundError):
        return path.read_bytes().splitlines()
    return []
