"""The store with only the results that it had at an earlier time.

Results are only ever added, so such a state is how far each part went. Its mark is a hash of that,
which is the same in a backup and after a rebuild. The logbook's arrivals lead from a mark back to
its state.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from kernwatch.model.run import FAILURES
from kernwatch.store import labels, logbook
from kernwatch.store.commits import from_timestamp
from kernwatch.store.database import Connection, Store
from kernwatch.store.logbook import Extent

State = Mapping[str, Extent]
# The events that can change an answer about an earlier state.
EVENT_GROUPS = {
    "corrections": "run_events SEMI JOIN runs USING (run)",
    "decisions": "events WHERE kind IN ('triage', 'confirmation', 'bisection')",
    "workloads": "events WHERE kind = 'workload'",
}


def read_mark(connection: Connection) -> str:
    total = sum(_hash(*arrival) for arrival in logbook.stored_extents(connection).items())
    return _mark(total)


def read_event_ids(connection: Connection, group: str) -> list[str]:
    rows = connection.execute(f"SELECT id FROM {EVENT_GROUPS[group]} ORDER BY id").fetchall()
    return [name for (name,) in rows]


def last_start(store: Store) -> datetime:
    """Of a store that has runs."""
    with store.read() as connection:
        ((last,),) = connection.execute("SELECT max(started) FROM parts").fetchall()
    return datetime.fromisoformat(from_timestamp(last))


def _hash(part: str, extent: Extent) -> int:
    text = f"{part} {extent.results} {extent.checkpoints} {extent.complete:d}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4])


def _mark(total: int) -> str:
    return f"{total % (1 << 32):08x}"


def _state_with(mark: str, arrivals: Iterable[tuple[str, Extent]]) -> State | None:
    state, total = dict[str, Extent](), 0
    for part, extent in arrivals:
        total += _hash(part, extent) - (_hash(part, state[part]) if part in state else 0)
        state[part] = extent
        if _mark(total) == mark:
            return state
    return None


class Snapshot(NamedTuple):
    # What stands in for each table: its rows, or a query.
    tables: dict[str, pa.Table | str]
    # How many runs have arrived since, and how many of its own have gained results.
    new_runs: int
    grown_runs: int


class PastStore(Store):
    """For reading. Events are the present ones, so hiding, amending and deciding still count."""

    def __init__(self, present: Store, mark: str, snapshot: Snapshot) -> None:
        super().__init__(present.path)
        self.present, self.mark, self.snapshot = present, mark, snapshot

    def require_up_to_date(self) -> None:
        self.present.require_up_to_date()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self.present.read() as connection:
            yield _shadowed(connection, self.snapshot.tables)


def store_at(store: Store, mark: str) -> Store | None:
    """A `PastStore`, or `store` if it has gained nothing. None if it never had that state."""
    is_present, snapshot = _find(store.path, store.revision, mark)
    return PastStore(store, mark, snapshot) if snapshot else store if is_present else None


def _shadowed(connection: Connection, tables: Mapping[str, pa.Table | str]) -> Connection:
    """A temporary view hides the table of its name, from this connection and the store's views."""
    for name, rows in tables.items():
        if isinstance(rows, str):
            connection.execute(f"CREATE TEMP VIEW {name} AS {rows}")
        else:
            connection.register(name, rows)
    return connection


@lru_cache(maxsize=16)
def _find(path: Path, _revision: tuple[int, ...], mark: str) -> tuple[bool, Snapshot | None]:
    with (store := Store(path)).read() as connection:
        now = logbook.stored_extents(connection)
        # The store's own order serves a file that was copied without its logbook.
        state = _state_with(mark, now.items())
        state = state or _state_with(mark, logbook.read_arrivals(store.logbook_folder).rows)
        if not state or not all(part in now and now[part] >= state[part] for part in state):
            return False, None
        return (True, None) if state == now else (False, _snapshot(connection, state))


def _snapshot(connection: Connection, state: State) -> Snapshot:
    ((database,),) = connection.execute("SELECT current_database()").fetchall()
    stored = f'"{database}".main'
    parts = connection.sql("SELECT *, rowid FROM parts ORDER BY rowid").to_arrow_table()
    kept, later = defaultdict(list), defaultdict(list)
    for row in parts.to_pylist():
        extent = Extent(row["results"], row["checkpoints"], row["complete"])
        if (was := state.get(row["part"])) != extent:
            later[row["run_key"]].append(row["part"])
        if was is not None:
            unfinished = {"ok": 0, "failed": 0, "finished": None} if was != extent else {}
            kept[row["run_key"]].append(row | was._asdict() | unfinished)
    grown = {key: kept[key] for key in later if key in kept}
    # Runs are numbered as they arrive, so there is seldom a gap.
    last = max(kept)
    gaps = (f"run_key <> {key}" for key in later.keys() - kept.keys() if key < last)
    own = " AND ".join([f"run_key <= {last}", *gaps])
    results, checkpoints = (
        " AND ".join([own, *(_first_rows(connection, table, *run) for run in grown.items())])
        for table in ("results", "checkpoints")
    )
    for key, rows in grown.items():
        query = f"""SELECT count(*) FILTER (status = 'ok'), count(*) FILTER (status IN ?)
                    FROM results WHERE run_key = {key} AND {results}"""
        (counts,) = connection.execute(query, [list(FAILURES)]).fetchall()
        for name, count in zip(("ok", "failed"), counts, strict=True):
            rows[0][name] += count - sum(row[name] for row in rows)

    stated = [row for row in labels.read_stated(connection) if row.part in state]
    commits, ancestry, firsts = labels.place_commits(connection, stated)
    runs = connection.sql(f"FROM runs WHERE {own}").to_arrow_table()
    run_rows = runs.to_pylist()
    for row in run_rows:
        row["commit"] = firsts[row["run_key"]].commit
        # Each file that an import adds to a run counts as a shard.
        added = (part for part in later.get(row["run_key"], ()) if part not in state)
        row["shards"] -= sum(part.startswith(f"{row['run']}.") for part in added)
    query = f"FROM kernels WHERE kernel_key IN (SELECT kernel_key FROM results WHERE {results})"
    tables: dict[str, pa.Table | str] = {
        "results": f"FROM {stored}.results WHERE {results}",
        "checkpoints": f"SELECT *, rowid FROM {stored}.checkpoints WHERE {checkpoints}",
        "kernels": connection.sql(query).to_arrow_table(),
        "parts": pa.Table.from_pylist([row for own in kept.values() for row in own], parts.schema),
        "runs": pa.Table.from_pylist(run_rows, runs.schema),
        "commits": _like(connection, "commits", commits),
        "ancestry": _like(connection, "ancestry", ancestry),
    }
    query = "SELECT run_key FROM runs JOIN hidden_runs USING (run)"
    visible = later.keys() - {key for (key,) in connection.execute(query).fetchall()}
    return Snapshot(tables, len(visible - grown.keys()), len(visible & grown.keys()))


def _first_rows(connection: Connection, table: str, key: int, parts: list[dict[str, Any]]) -> str:
    """A condition that leaves of one run what its `parts` had. Rows are in order of arrival."""
    query = f"SELECT rowid FROM {table} WHERE run_key = {key} ORDER BY rowid LIMIT 1 OFFSET ?"
    beyond = connection.execute(query, [sum(part[table] for part in parts)]).fetchall()
    return f"(run_key <> {key} OR rowid < {beyond[0][0]})" if beyond else "true"


def _like(connection: Connection, table: str, rows: list[tuple[Any, ...]]) -> pa.Table:
    schema = connection.sql(f"FROM {table} LIMIT 0").to_arrow_table().schema
    return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)
