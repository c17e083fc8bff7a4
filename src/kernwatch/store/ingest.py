"""Storing runs. Storing one again adds only what it has gained since.

A statement costs as much as a thousand rows do. So what the store knows of its runs is read once,
kept up to date in memory, and written back in bulk.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from kernwatch.formats import sdpa_rename
from kernwatch.model.run import FAILURES, Measurement, Run, RunData
from kernwatch.ops import parse_problem
from kernwatch.store import commits
from kernwatch.store.commits import timestamp
from kernwatch.store.database import Connection, Store

# Parts that start further apart are taken for different nights.
ONE_NIGHT = timedelta(hours=20)
# A group that starts so names the run that its parts make up, however many they become.
INTO = "run:"
_JSON_FIELDS = ("toolchain", "codegen")
_EMPTY = {"tags": "[]", "samples_us": "[]", "device_kernels": "[]", "toolchain": "'{}'"}
_Row = dict[str, Any]


@dataclass(frozen=True)
class Ingested:
    # The run that the data became or joined.
    run: str
    added: int
    # Also where the part is new but empty, or has only gained its end.
    changed: bool = False


@dataclass
class _Run:
    key: int
    name: str
    group: str | None
    shards: int
    # When each part started, and its shard.
    parts: list[tuple[datetime, int]] = field(default_factory=list)


class _Part(NamedTuple):
    run: _Run
    results: int = 0
    checkpoints: int = 0
    complete: bool = False


def ingest(store: Store, runs: Iterable[RunData]) -> list[Ingested]:
    """In one transaction."""
    with store.write() as connection:
        return add_runs(connection, runs)


def add_runs(connection: Connection, runs: Iterable[RunData]) -> list[Ingested]:
    arrivals = _Arrivals(connection)
    outcomes = [arrivals.add(data) for data in runs]
    arrivals.write()
    return outcomes


class _Arrivals:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        query = "SELECT run_key, run, run_group, shards FROM runs"
        runs = {row[0]: _Run(*row) for row in connection.execute(query).fetchall()}
        self._highest_key = max(runs, default=0)
        self._named = {run.name: run for run in runs.values()}
        self._parts: dict[str, _Part] = {}
        query = "SELECT part, run_key, started, shard, results, checkpoints, complete FROM parts"
        for part, key, started, shard, *counts in connection.execute(query).fetchall():
            self._parts[part] = _Part(runs[key], *counts)
            runs[key].parts.append((started, shard))

        self._projects: set[str] = set()
        self._revision: tuple[object, str] = (None, "")
        self._grown: dict[int, _Run] = {}
        self._run_rows: dict[int, _Row] = {}
        self._part_rows: dict[str, _Row] = {}
        self._peak_rows: list[_Row] = []
        self._checkpoint_rows: list[_Row] = []
        self._keys: list[int] = []
        self._results: list[Measurement] = []

    def add(self, data: RunData) -> Ingested:
        """A run file only ever grows, so what is new is what lies past the stored counts."""
        self._projects.add(data.run.revision.project)
        known = self._parts.get(data.run.id)
        run, results, checkpoints, complete = known or self._begin(data.run)
        counts = len(data.measurements), len(data.checkpoints)
        if complete or counts[0] < results or counts[1] < checkpoints:
            return Ingested(run.name, 0)
        self._parts[data.run.id] = _Part(run, *counts, data.complete)
        self._part_rows[data.run.id] = _part_row(run.key, data)
        self._checkpoint_rows += [
            {
                "run_key": run.key,
                "card": checkpoint.card,
                "phase": checkpoint.phase,
                "time": timestamp(checkpoint.time),
                "canaries_us": json.dumps(checkpoint.canaries_us),
                "telemetry": json.dumps(checkpoint.telemetry),
            }
            for checkpoint in data.checkpoints[checkpoints:]
        ]
        self._keys += [run.key] * (counts[0] - results)
        self._results += data.measurements[results:]
        return Ingested(run.name, counts[0] - results, self._parts[data.run.id] != known)

    def _begin(self, part: Run) -> _Part:
        if part.revision != self._revision[0]:
            self._revision = part.revision, commits.add_commit(self._connection, part.revision)
        named = part.group.removeprefix(INTO) if part.group and part.group.startswith(INTO) else ""
        run = self._named.get(named) if named else self._lacking_shard(part)
        if run is None:
            self._highest_key += 1
            run = _Run(self._highest_key, named or part.id, part.group, part.shards)
            self._named[run.name] = run
            self._run_rows[run.key] = _run_row(run, part, self._revision[1])
        elif named:
            run.shards += 1
            self._grown[run.key] = run
        run.parts.append((timestamp(part.started), part.shard))
        self._peak_rows += [
            {"run_key": run.key, "dtype": p.dtype, "tflops": p.tflops}
            | {"bandwidth_gbs": p.bandwidth_gbs}
            for p in part.peaks
        ]
        return _Part(run)

    def _lacking_shard(self, part: Run) -> _Run | None:
        """The run of the same group, nearest in time, that still lacks this shard."""
        if not part.group:
            return None
        nearest, least = None, ONE_NIGHT
        for run in self._named.values():
            if run.group == part.group and all(shard != part.shard for _, shard in run.parts):
                apart = min(abs(started - timestamp(part.started)) for started, _ in run.parts)
                if apart < least:
                    nearest, least = run, apart
        return nearest

    def write(self) -> None:
        connection = self._connection
        for key, run in self._grown.items():
            if key in self._run_rows:
                self._run_rows[key]["shards"] = run.shards
            else:
                connection.execute(
                    "UPDATE runs SET shards = ? WHERE run_key = ?", [run.shards, key]
                )
        if self._run_rows:
            # A later run may have given the full form of an earlier one's short SHA.
            connection.register("new_runs", pa.Table.from_pylist([*self._run_rows.values()]))
            connection.execute(
                """INSERT INTO runs BY NAME
                   SELECT new_runs.* REPLACE (commits.commit AS commit) FROM new_runs JOIN commits
                   ON commits.project = new_runs.project
                       AND starts_with(commits.commit, new_runs.commit) ORDER BY run_key"""
            )
        if self._part_rows:
            query = "DELETE FROM parts WHERE part IN (SELECT unnest(?::TEXT[]))"
            connection.execute(query, [list(self._part_rows)])
        _insert(connection, "parts", [*self._part_rows.values()])
        _insert(connection, "peaks", self._peak_rows)
        _insert(connection, "checkpoints", self._checkpoint_rows)
        _add_results(connection, self._keys, self._results)
        for project in self._projects:
            commits.renumber(connection, project)


def _run_row(run: _Run, part: Run, commit: str) -> _Row:
    return {
        "run_key": run.key,
        "run": run.name,
        "kind": part.kind,
        "project": part.revision.project,
        "branch": part.revision.branch,
        "commit": commit,
        "device": part.device,
        "target": part.target,
        "method": part.method,
        "date": timestamp(part.date),
        "run_group": part.group,
        "shards": part.shards,
        "pull_request": part.revision.pull_request,
        "merge_base": next(iter(part.revision.base_line), None),
    }


def _part_row(run_key: int, data: RunData) -> _Row:
    run, statuses = data.run, [result.status for result in data.measurements]
    return {
        "part": run.id,
        "run_key": run_key,
        "shard": run.shard,
        "host": run.host,
        "started": timestamp(run.started),
        "finished": timestamp(data.finished) if data.finished else None,
        "complete": data.complete,
        "planned": run.planned,
        "results": len(statuses),
        "checkpoints": len(data.checkpoints),
        "ok": statuses.count("ok"),
        "failed": sum(map(statuses.count, FAILURES)),
        "cards": json.dumps([asdict(card) for card in run.cards]),
        "origin": run.origin,
    }


def _insert(connection: Connection, table: str, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        connection.register("new_rows", pa.table(columns))
        connection.execute(f"INSERT INTO {table} BY NAME FROM new_rows")


def _add_results(connection: Connection, keys: Sequence[int], rows: Sequence[Measurement]) -> None:
    """A field that none of the rows has set gets no column."""
    if not rows:
        return
    names = sorted({"variant"}.union(*map(vars, rows)) - {"metrics", "code_hash_kind"})
    columns = {name: [*map(attrgetter(name), rows)] for name in names}
    for name in set(_JSON_FIELDS).intersection(names):
        columns[name] = [v if v is None else json.dumps(v, sort_keys=True) for v in columns[name]]
    sdpa_rename.mark_store(connection)
    _add_problems(connection, set(columns["problem"]))
    connection.register(
        "arriving", pa.table({"run_key": keys, "line": range(len(rows)), **columns})
    )
    empty = "".join(f", {value} AS {name}" for name, value in _EMPTY.items() if name not in names)
    connection.execute(
        f"""INSERT INTO kernels
            SELECT (SELECT coalesce(max(kernel_key), 0) FROM kernels) + row_number() OVER (), *
            FROM (SELECT problem, backend, variant FROM arriving
                  EXCEPT SELECT problem, backend, variant FROM kernels ORDER BY ALL);
            INSERT INTO results BY NAME
            SELECT * EXCLUDE (problem, backend, variant, line) {empty}
            FROM arriving JOIN kernels USING (problem, backend, variant) ORDER BY line"""
    )


def _add_problems(connection: Connection, ids: set[str]) -> None:
    stored = {row[0] for row in connection.execute("SELECT problem FROM problems").fetchall()}
    rows = [
        problem.columns() | {"flops": float(problem.flops), "bytes": problem.bytes}
        for problem in map(parse_problem, sorted(ids - stored))
    ]
    _insert(connection, "problems", rows)
