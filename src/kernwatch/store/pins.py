"""Pins, as events. For each problem and backend of a project and device, the newest applies."""

import json
from collections.abc import Iterable
from dataclasses import replace

from kernwatch.formats.records import from_record
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.store.commits import from_timestamp
from kernwatch.store.database import Connection, Store
from kernwatch.store.logbook import Pin, add_events, after, event_of

_Place = tuple[str, str, str, str]


def read_pins(store: Store) -> list[Pin]:
    """Those that apply. It neither makes a store nor upgrades one: format 1 has no pins."""
    if not store.exists:
        return []
    with store.read_unmigrated() as connection:
        if not connection.execute("FROM duckdb_tables() WHERE table_name = 'events'").fetchall():
            return []
        newest = _newest(connection)
    return [pin for _, pin in sorted(newest.items()) if pin.variant != DEFAULT_VARIANT]


def add_pins(store: Store, pins: Iterable[Pin]) -> list[Pin]:
    """Returns, for each, the pin that now applies. One that changes no variant is not stored."""
    with store.write() as connection:
        newest, applying = _newest(connection), []
        for pin in pins:
            if old := newest.get(_place(pin)):
                same = old.variant == pin.variant
                pin = old if same else replace(pin, time=after(pin.time, old.time))
            applying.append(pin)
        add_events(connection, (event_of(p) for p in applying if p is not newest.get(_place(p))))
    return applying


def _newest(connection: Connection) -> dict[_Place, Pin]:
    query = "SELECT subject, time, body FROM events WHERE kind = 'pin' ORDER BY time, id"
    pins = (
        from_record(Pin, json.loads(body) | {"problem": problem, "time": from_timestamp(time)})
        for problem, time, body in connection.execute(query).fetchall()
    )
    return {_place(pin): pin for pin in pins}


def _place(pin: Pin) -> _Place:
    return pin.project, pin.device, pin.problem, pin.backend
