"""Writing run files from the store, for the runs whose own are lost."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from kernwatch.formats.packed_runs import packed_name, write_packed
from kernwatch.formats.records import from_record
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import Card, Peak
from kernwatch.model.hashing import digest
from kernwatch.model.run import Checkpoint, Measurement, Revision, Run, RunData, iso
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Connection
from kernwatch.store.files import set_aside, sync
from kernwatch.store.ingest import INTO
from kernwatch.store.survey import Survey, part_named_by, read_stored_parts

_Row = dict[str, Any]
_RESULT_FIELDS = [item.name for item in fields(Measurement)]
_MOST_ANCESTORS = 2000


def salvage(connection: Connection, folder: Path, found: Survey) -> Iterator[str]:
    """Gives the name of each run as its files are written. Damaged ones are set aside."""
    lost: dict[str, set[str]] = {}
    for stored in read_stored_parts(connection):
        if not found.covers(stored):
            lost.setdefault(stored.run, set()).add(stored.part)
    for run, parts in lost.items():
        for data in _lost_parts(connection, run, parts, found):
            name = data.run.id
            short = [found.parts[name].path] if name in found.parts else []
            for path in (*short, *found.unreadable):
                if part_named_by(path) in (name, digest(name)):
                    set_aside(path)
            path = folder / packed_name(name)
            write_packed(path, data)
            sync(path)
        yield run


def _lost_parts(
    connection: Connection, name: str, lost: set[str], found: Survey
) -> Iterator[RunData]:
    """The store does not say which part a result came in, so the lost ones share what is left."""
    query = """SELECT runs.*, commits.date AS commit_date, order_source
               FROM runs JOIN commits USING (project, commit) WHERE run = ?"""
    for run in _rows(connection, query, name)[:1]:
        key = run["run_key"]
        parts = _rows(connection, "FROM parts WHERE run_key = ? ORDER BY rowid", key)
        results, checkpoints = _results(connection, key), _checkpoints(connection, key)
        sound = {part["part"] for part in parts} - lost
        files = {found.parts[part].path for part in sound}
        kept = [data for file in files for data in read_run_file(file) if data.run.id in sound]
        held = {_kernel(result) for data in kept for result in data.measurements}
        times = {(point.card, point.time) for data in kept for point in data.checkpoints}
        other_results = (result for kernel, result in results.items() if kernel not in held)
        other_points = (point for point in checkpoints if (point.card, point.time) not in times)
        revision, peaks = _revision(connection, run), _peaks(connection, key)
        for part in (part for part in parts if part["part"] in lost):
            yield RunData(
                _header(run, part, revision, peaks),
                list(islice(other_results, part["results"])),
                list(islice(other_points, part["checkpoints"])),
                part["finished"],
                part["complete"],
            )


def _header(run: _Row, part: _Row, revision: Revision, peaks: list[Peak]) -> Run:
    return Run(
        **{name: run[name] for name in ("kind", "device", "date", "target", "method")},
        **{name: part[name] for name in ("started", "host", "planned", "shard", "origin")},
        id=part["part"],
        revision=revision,
        group=run["run_group"],
        shards=1 if (run["run_group"] or "").startswith(INTO) else run["shards"],
        cards=[from_record(Card, card) for card in json.loads(part["cards"])],
        peaks=peaks,
    )


def _revision(connection: Connection, run: _Row) -> Revision:
    parents = read_parents(connection, run["project"])
    names = ("project", "branch", "commit", "commit_date", "order_source", "pull_request")
    return Revision(
        **{name: run[name] for name in names},
        ancestors=_line_from(parents.get(run["commit"]), parents),
        base_line=_line_from(run["merge_base"], parents),
    )


def _line_from(commit: str | None, parents: Mapping[str, str]) -> list[str]:
    line: list[str] = []
    while commit and len(line) < _MOST_ANCESTORS:
        line.append(commit)
        commit = parents.get(commit)
    return line


def _results(connection: Connection, key: int) -> dict[tuple[str, ...], Measurement]:
    query = f"""SELECT {", ".join(_RESULT_FIELDS)} FROM results JOIN kernels USING (kernel_key)
                WHERE run_key = ? ORDER BY results.rowid"""
    rows = _rows(connection, query, key, json_columns=("toolchain", "codegen"))
    return {_kernel(result): result for result in (Measurement(**row) for row in rows)}


def _checkpoints(connection: Connection, key: int) -> list[Checkpoint]:
    query = "SELECT * EXCLUDE (run_key) FROM checkpoints WHERE run_key = ? ORDER BY rowid"
    rows = _rows(connection, query, key, json_columns=("canaries_us", "telemetry"))
    return [Checkpoint(**row) for row in rows]


def _peaks(connection: Connection, key: int) -> list[Peak]:
    query = "SELECT DISTINCT * EXCLUDE (run_key) FROM peaks WHERE run_key = ? ORDER BY ALL"
    return [Peak(**row, source="measured") for row in _rows(connection, query, key)]


def _kernel(result: Measurement) -> tuple[str, ...]:
    return result.problem, result.backend, result.variant


def _rows(
    connection: Connection, query: str, value: object, json_columns: tuple[str, ...] = ()
) -> list[_Row]:
    def plain(name: str, cell: Any) -> Any:
        if isinstance(cell, datetime):
            return iso(cell.replace(tzinfo=UTC))
        return json.loads(cell) if name in json_columns and cell else cell

    names = [column[0] for column in connection.execute(query, [value]).description]
    return [
        {name: plain(name, cell) for name, cell in zip(names, row, strict=True)}
        for row in connection.fetchall()
    ]
