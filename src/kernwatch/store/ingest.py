"""Storing runs. Storing one again adds only what it has gained since.

A statement costs as much as a thousand rows do. So what the store knows of its runs is read once,
kept up to date in memory, and written back in bulk.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.formats import format1
from kernwatch.formats.records import add_metrics, add_problem, describe
from kernwatch.formats.workloads import workloads_of
from kernwatch.model.commit import web_address
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import FAILURES, Measurement, Run, RunData
from kernwatch.model.workload import Workload
from kernwatch.store.commits import timestamp
from kernwatch.store.connecting import insert
from kernwatch.store.database import Connection, Store
from kernwatch.store.git_log import add_logs
from kernwatch.store.labels import add_labels
from kernwatch.store.logbook import add_events, event_of
from kernwatch.store.queries import INTO, read_metrics, read_problem_records

# Parts that start further apart are taken for different nights.
ONE_NIGHT = timedelta(hours=20)
_JSON_FIELDS = ("toolchain", "codegen")
_METRICS = pa.map_(pa.string(), pa.float64())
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
    batch = _Batch(connection)
    outcomes = [batch.add(data) for data in runs]
    try:
        batch.write()
    except duckdb.ConversionException as error:
        raise InputError(f"A number is too large to store. {error}") from None
    return outcomes


def require_definitions(
    store: Store, problems: Iterable[ProblemRecord], metrics: Iterable[Metric]
) -> None:
    """Refuses, before they are measured, what `ingest` would refuse afterwards."""
    with store.read() as connection:
        known, known_metrics = read_problem_records(connection), read_metrics(connection)
    add_metrics(known_metrics, metrics)
    for problem in problems:
        add_problem(known, problem)


class _Batch:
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

        self._new_parts: list[tuple[int, Run]] = []
        self._workloads: list[Workload] = []
        self._grown: dict[int, _Run] = {}
        self._run_rows: dict[int, _Row] = {}
        self._part_rows: dict[str, _Row] = {}
        self._peak_rows: list[_Row] = []
        self._checkpoint_rows: list[_Row] = []
        self._keys: list[int] = []
        self._results: list[Measurement] = []
        self._hash_kinds: list[str | None] = []
        self._stored_problems = read_problem_records(connection)
        self._problems = dict(self._stored_problems)
        self._metrics = read_metrics(connection)
        self._stored_metrics = len(self._metrics)

    def add(self, data: RunData) -> Ingested:
        """A run file only ever grows, so what is new is what lies past the stored counts."""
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
        self._results += (new := data.measurements[results:])
        self._hash_kinds += [_hash_kind(result, data.run) for result in new]
        self._define(data, {result.problem for result in new})
        return Ingested(run.name, len(new), self._parts[data.run.id] != known)

    def _define(self, data: RunData, problems: set[str]) -> None:
        try:
            add_metrics(self._metrics, data.run.metrics)
            for name in sorted(problems):
                if name in data.problems or name not in self._problems:
                    add_problem(self._problems, describe(name, data.problems))
        except InputError as error:
            raise InputError(f"Cannot store the run {data.run.id}. {error}") from error

    def _begin(self, part: Run) -> _Part:
        named = part.group.removeprefix(INTO) if part.group and part.group.startswith(INTO) else ""
        run = self._named.get(named) if named else self._lacking_shard(part)
        if run is None:
            self._highest_key += 1
            run = _Run(self._highest_key, named or part.id, part.group, part.shards)
            self._named[run.name] = run
            self._run_rows[run.key] = _run_row(run, part)
        elif named:
            run.shards += 1
            self._grown[run.key] = run
        run.parts.append((timestamp(part.started), part.shard))
        self._new_parts.append((run.key, part))
        self._workloads += workloads_of(part)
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
                if apart < least and not self._was_hidden(run, timestamp(part.started)):
                    nearest, least = run, apart
        return nearest

    def _was_hidden(self, run: _Run, moment: datetime) -> bool:
        """A shard that starts after a run was hidden is of a new try, and does not join it."""
        marks = [(time, hidden) for name, time, hidden in self._hiding if name == run.name]
        return max((mark for mark in marks if mark[0] < moment), default=(moment, False))[1]

    @cached_property
    def _hiding(self) -> list[tuple[str, datetime, bool]]:
        return self._connection.execute("SELECT run, time, hidden FROM hiding").fetchall()

    def write(self) -> None:
        connection = self._connection
        if self._workloads:
            add_events(connection, map(event_of, set(self._workloads)))
        for key, run in self._grown.items():
            if key in self._run_rows:
                self._run_rows[key]["shards"] = run.shards
            else:
                query = "UPDATE runs SET shards = ? WHERE run_key = ?"
                connection.execute(query, [run.shards, key])
        if self._part_rows:
            query = "DELETE FROM parts WHERE part IN (SELECT unnest(?::TEXT[]))"
            connection.execute(query, [list(self._part_rows)])
        stored = self._stored_problems
        problems = [one for name, one in self._problems.items() if one is not stored.get(name)]
        if corrected := [one.id for one in problems if one.id in stored]:
            query = "DELETE FROM problems WHERE problem IN (SELECT unnest(?::TEXT[]))"
            connection.execute(query, [corrected])
        for table, rows in {
            "runs": [*self._run_rows.values()],
            "parts": [*self._part_rows.values()],
            "peaks": self._peak_rows,
            "checkpoints": self._checkpoint_rows,
            "problems": [*map(_problem_row, problems)],
        }.items():
            insert(connection, table, pa.Table.from_pylist(rows))
        for metric in [*self._metrics.values()][self._stored_metrics :]:
            connection.execute("INSERT INTO metrics VALUES (?, ?, ?, ?)", astuple(metric))
        if self._results:
            _add_results(connection, self._keys, self._results, self._hash_kinds)
        add_logs(connection, ((part.id, part.revision.log) for _, part in self._new_parts))
        if self._part_rows:
            grown = {row["run_key"] for row in self._part_rows.values()}
            add_labels(connection, self._new_parts, grown)


def _run_row(run: _Run, part: Run) -> _Row:
    tags = {"git_tags": part.revision.git_tags} if part.revision.git_tags else {}
    return {
        "run_key": run.key,
        "run": run.name,
        "kind": part.kind,
        "project": part.revision.project,
        "branch": part.revision.branch,
        "commit": part.revision.commit,
        "device": part.device,
        "target": part.target,
        "method": part.method,
        "date": timestamp(part.date),
        "run_group": part.group,
        "shards": part.shards,
        "pull_request": part.revision.pull_request,
        "merge_base": next(iter(part.revision.base_line), None),
        "selection": None if part.selection is None else json.dumps(part.selection),
        "attributes": json.dumps(part.attributes | tags),
        "repository": web_address(part.revision.repository or ""),
    }


def _problem_row(problem: ProblemRecord) -> _Row:
    return {
        "problem": problem.id,
        "op": problem.op,
        "family": problem.family,
        "params": json.dumps(problem.params, separators=(",", ":")),
        "dtype": problem.dtype,
        "flops": None if problem.flops is None else float(problem.flops),
        "bytes": problem.bytes,
        "file": problem.file,
    }


def _hash_kind(result: Measurement, run: Run) -> str | None:
    """Other tools' files and format 1's built folders do not say it."""
    if result.code_hash_kind is None and (result.artifact or run.kind == "imported"):
        return format1.code_hash_kind(result)
    return result.code_hash_kind if result.code_hash else None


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


def _add_results(
    connection: Connection, keys: list[int], rows: list[Measurement], hash_kinds: list[str | None]
) -> None:
    """A field that none of the rows has set is left to the column's default."""
    names = sorted({"variant"}.union(*map(vars, rows)))
    columns: dict[str, Any] = {name: [*map(attrgetter(name), rows)] for name in names}
    for name in set(_JSON_FIELDS).intersection(names):
        columns[name] = [v if v is None else json.dumps(v, sort_keys=True) for v in columns[name]]
    if any(metrics := columns.pop("metrics", ())):
        columns["metrics"] = pa.array([sorted(own.items()) for own in metrics], _METRICS)
    columns |= {"run_key": keys, "line": range(len(rows)), "code_hash_kind": hash_kinds}
    connection.register("arriving", pa.table(columns))
    connection.execute(
        """INSERT INTO kernels
           SELECT (SELECT coalesce(max(kernel_key), 0) FROM kernels) + row_number() OVER (), *
           FROM (SELECT problem, backend, variant FROM arriving
                 EXCEPT SELECT problem, backend, variant FROM kernels ORDER BY ALL);
           INSERT INTO results BY NAME
           SELECT * EXCLUDE (problem, backend, variant, line)
           FROM arriving JOIN kernels USING (problem, backend, variant) ORDER BY line"""
    )
