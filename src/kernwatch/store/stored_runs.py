"""Reading a run back from the tables, as its run files would have it."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

from kernwatch.formats.records import from_record
from kernwatch.model.device import Card, Peak
from kernwatch.model.run import Checkpoint, Measurement, Run, RunData
from kernwatch.store.commits import GitParents, from_timestamp
from kernwatch.store.connecting import Connection
from kernwatch.store.git_log import read_log
from kernwatch.store.labels import read_stated
from kernwatch.store.queries import INTO, read_metrics, read_problem_records

T = TypeVar("T")
_Row = dict[str, Any]
_RESULT_FIELDS = [item.name for item in fields(Measurement)]


def read_run(connection: Connection, name: str, files: Sequence[RunData] = ()) -> list[RunData]:
    """Its parts, as they were before any `amend`.

    Rows name no part. So a part gets the rows that its copy in `files` has, and the rest by count.
    """
    runs = _rows(connection, "FROM runs WHERE run = ?", name, ("selection", "attributes"))
    if not runs:
        return []
    run, key = runs[0], runs[0]["run_key"]
    parts = _rows(connection, "FROM parts WHERE run_key = ? ORDER BY rowid", key)
    results = _split(
        _results(connection, key),
        {part["part"]: part["results"] for part in parts},
        {data.run.id: data.measurements for data in files},
        attrgetter("problem", "backend", "variant", "time_us"),
    )
    checkpoints = _split(
        _checkpoints(connection, key),
        {part["part"]: part["checkpoints"] for part in parts},
        {data.run.id: data.checkpoints for data in files},
        attrgetter("card", "time"),
    )
    peaks, metrics, git = _peaks(connection, key), read_metrics(connection), GitParents(connection)
    stated = {row.part: row for row in read_stated(connection, key)}
    tags = run["attributes"].pop("git_tags", {})
    # An import adds parts to a run under such ids, and each counts as a shard.
    added = {part["part"] for part in parts if part["part"].startswith(f"{name}.")}
    rest = {name: run[name] for name in ("pull_request", "repository")} | {"git_tags": tags}
    whole = []
    for part in parts:
        joins, own = part["part"] in added, results[part["part"]]
        used = {metric for result in own for metric in result.metrics}
        labels = stated[part["part"]]
        line = [labels.commit, *git.line(labels.ancestors, labels.ancestor_count)]
        log = read_log(connection, part["part"], line) if run["pull_request"] is None else []
        header = Run(
            **{item: run[item] for item in ("kind", "target", "method", "selection", "attributes")},
            **{item: part[item] for item in ("started", "host", "planned", "shard", "origin")},
            **labels.header(git, **rest, log=log),
            id=part["part"],
            group=INTO + name if joins else run["run_group"],
            shards=1 if joins else max(part["shard"], run["shards"] - len(added)),
            cards=[from_record(Card, card) for card in json.loads(part["cards"])],
            peaks=peaks,
            metrics=[metric for metric in metrics.values() if metric.name in used],
        )
        problems = read_problem_records(connection, (result.problem for result in own))
        ending = part["finished"], part["complete"]
        whole.append(RunData(header, own, checkpoints[header.id], *ending, problems))
    return whole


def _split(
    rows: list[T],
    counts: dict[str, int],
    known: Mapping[str, Sequence[T]],
    key: Callable[[T], Hashable],
) -> dict[str, list[T]]:
    if len(counts) == 1:
        return dict.fromkeys(counts, rows)
    places: dict[Hashable, deque[int]] = defaultdict(deque)
    for place, row in enumerate(rows):
        places[key(row)].append(place)
    own = {
        part: [places[k].popleft() for k in map(key, known.get(part, ())[:count]) if places[k]]
        for part, count in counts.items()
    }
    rest = iter(sorted(place for left in places.values() for place in left))
    for part, count in counts.items():
        own[part] += islice(rest, count - len(own[part]))
    return {part: [rows[place] for place in sorted(own[part])] for part in counts}


def _results(connection: Connection, key: int) -> list[Measurement]:
    query = f"""SELECT {", ".join(_RESULT_FIELDS)} FROM results JOIN kernels USING (kernel_key)
                WHERE run_key = ? ORDER BY results.rowid"""
    return [Measurement(**row) for row in _rows(connection, query, key, ("toolchain", "codegen"))]


def _checkpoints(connection: Connection, key: int) -> list[Checkpoint]:
    query = "SELECT * EXCLUDE (run_key) FROM checkpoints WHERE run_key = ? ORDER BY rowid"
    rows = _rows(connection, query, key, ("canaries_us", "telemetry"))
    return [Checkpoint(**row) for row in rows]


def _peaks(connection: Connection, key: int) -> list[Peak]:
    query = "SELECT DISTINCT * EXCLUDE (run_key) FROM peaks WHERE run_key = ? ORDER BY ALL"
    return [Peak(**row, source="measured") for row in _rows(connection, query, key)]


def _rows(
    connection: Connection, query: str, value: object, json_columns: tuple[str, ...] = ()
) -> list[_Row]:
    columns = connection.execute(query, [value]).description
    names = [column[0] for column in columns]
    readers: dict[str, Callable[[Any], Any]] = dict.fromkeys(json_columns, json.loads)
    readers |= {name: _utc for name, kind, *_ in columns if str(kind) == "TIMESTAMP"}
    rows = [dict(zip(names, row, strict=True)) for row in connection.fetchall()]
    for name, read in readers.items():
        for row in rows:
            row[name] = row[name] and read(row[name])
    return rows


def _utc(moment: datetime) -> str:
    return from_timestamp(moment)
