"""The union of some stores' events. An event's id hashes its content, which proves it right."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernwatch.store import logbook
from kernwatch.store.copies import UNREADABLE, is_trusted
from kernwatch.store.database import Store
from kernwatch.store.logbook import Event


class Damaged(NamedTuple):
    path: Path
    # Such as "line 4".
    where: str
    text: bytes
    # Whether no sound copy of it is known.
    lost: bool


class Conflict(NamedTuple):
    """A line of format 1, which has no id, and an event that it nearly equals."""

    old_path: Path
    old: Event
    path: Path
    event: Event

    def describe(self) -> str:
        ours, theirs = ((e.time, e.subject, e.body) for e in (self.old, self.event))
        one, other = next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1])
        return f"{self.old_path} has {one!r:.200} where {self.path} has {other!r:.200}."


@dataclass
class Events:
    # By id, in order of arrival.
    sound: dict[str, Event] = field(default_factory=dict)
    # The ids in each store's table, if it can be read, and in its logbook.
    stored: dict[Store, set[str]] = field(default_factory=dict)
    logged: dict[Store, set[str]] = field(default_factory=dict)
    damaged: list[Damaged] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)


def read_all(stores: Sequence[Store], trusted: Collection[Path] = ()) -> Events:
    found = Events()
    hashed: dict[str, Path] = {}
    unhashed: dict[Path, list[Event]] = {}
    bad: list[tuple[Store, Path, str, bytes]] = []
    for store in stores:
        rows, files = _read(store)
        for path, entries in files.items():
            found.sound |= {event.id: event for event in entries.rows}
            found.logged.setdefault(store, set()).update(event.id for event in entries.rows)
            bad += [(store, path, f"line {n}", text) for n, text in entries.damaged.items()]
            if path.name == logbook.EVENTS:
                hashed |= {event.id: path for event in entries.rows}
            else:
                unhashed[path] = entries.rows
        if rows is not None:
            own = {event.id: event for event in rows if event.is_sound}
            found.sound |= own
            found.stored[store] = set(own)
            hashed |= dict.fromkeys(own, store.path)
            changed = (event for event in rows if not event.is_sound)
            bad += [(store, store.path, f"event {e.id}", e.line()) for e in changed]
    for store, path, where, text in bad:
        is_known = any(_is_copy(event, text) for event in found.sound.values())
        # What is no event at all the store can replace.
        is_noise = store in found.stored and b'"time":' not in text
        found.damaged.append(Damaged(path, where, text, lost=not (is_known or is_noise)))
    for path, events in unhashed.items():
        _find_conflicts(found, path, events, hashed, trusted)
    return found


def _is_copy(event: Event, damaged: bytes) -> bool:
    """One damaged byte spares its id or its time. But an anchor has the time of its decision."""
    is_anchor, marks = event.kind == "anchor", [event.time]
    marks += [f'"subject":"{event.subject}"'] * is_anchor
    is_alike = is_anchor == (b'"kernels":' in damaged or b'"kind":"anchor"' in damaged)
    return event.id.encode() in damaged or (is_alike and all(m.encode() in damaged for m in marks))


def _read(store: Store) -> tuple[list[Event] | None, dict[Path, logbook.Entries[Event]]]:
    with suppress(*UNREADABLE, ValueError):
        store.require_duckdb_file()
        if store.exists:
            with store.read() as connection:
                rows = logbook.stored_events(connection)
                return rows, logbook.read_event_files(store.logbook_folder)
    return None, logbook.read_event_files(store.logbook_folder)


def _find_conflicts(
    found: Events, path: Path, old: list[Event], hashed: dict[str, Path], trusted: Collection[Path]
) -> None:
    own = {event.id for event in old}
    for line in (event for event in old if event.id not in hashed):
        for event in [e for e in found.sound.values() if e.id in hashed and e.id not in own]:
            same = (line.time == event.time, line.subject == event.subject, line.body == event.body)
            if line.kind != event.kind or sum(same) < 2:
                continue
            if is_trusted(hashed[event.id], trusted):
                found.sound.pop(line.id, None)
                found.damaged.append(Damaged(path, f"event {line.id}", line.line(), lost=False))
            elif is_trusted(path, trusted):
                found.sound.pop(event.id)
            else:
                found.conflicts.append(Conflict(path, line, hashed[event.id], event))
            break
