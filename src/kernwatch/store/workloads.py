"""Workloads, as events. For each name, the newest applies."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from kernwatch.formats.records import from_record
from kernwatch.model.workload import Workload
from kernwatch.store.commits import from_timestamp
from kernwatch.store.database import Connection, Store
from kernwatch.store.logbook import add_events, after, event_of


def read_versions(connection: Connection) -> list[Workload]:
    """Every version and every removal, the oldest first. An import may bring an unsound one."""
    query = "SELECT subject, time, body FROM events WHERE kind = 'workload' ORDER BY time, id"
    versions = []
    for name, time, body in connection.execute(query).fetchall():
        with suppress(ValueError):
            record = json.loads(body) | {"name": name, "time": from_timestamp(time)}
            (version := from_record(Workload, record)).require_sound()
            versions.append(version)
    return versions


def load_versions(store: Store) -> list[Workload]:
    """It neither makes a store nor upgrades one: format 1 has no workloads."""
    if not store.exists:
        return []
    with store.read_unmigrated() as connection:
        has_events = connection.execute("FROM duckdb_tables() WHERE table_name = 'events'")
        return read_versions(connection) if has_events.fetchall() else []


def applying(versions: Iterable[Workload]) -> list[Workload]:
    """In the order in which their names were first added."""
    return [own for own in {own.name: own for own in versions}.values() if own.problems]


def read_workloads(connection: Connection) -> list[Workload]:
    return applying(read_versions(connection))


def load_workloads(store: Store) -> list[Workload]:
    return applying(load_versions(store))


def add_workloads(store: Store, workloads: Iterable[Workload]) -> None:
    """One that changes nothing is not stored."""
    with store.write() as connection:
        newest, new = {own.name: own for own in read_versions(connection)}, []
        for workload in workloads:
            old = newest.get(workload.name)
            if old is None or replace(old, time=workload.time) != workload:
                new.append(replace(workload, time=after(workload.time, old.time if old else None)))
        add_events(connection, map(event_of, new))


def read_runs_with(connection: Connection, problems: Iterable[str]) -> list[int]:
    """The keys of the runs that have a result for any of these problems."""
    rows = connection.execute(
        """SELECT DISTINCT run_key FROM results JOIN kernels USING (kernel_key)
           WHERE problem IN (SELECT unnest(?))""",
        [sorted(problems)],
    ).fetchall()
    return [key for (key,) in rows]
