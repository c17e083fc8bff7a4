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
from kernwatch.store.survey import StoredPart, Survey, part_named_by, read_stored_parts

_Row = dict[str, Any]
_RESULT_FIELDS = [item.name for item in fields(Measurement)]
_MOST_ANCESTORS = 2000


def salvage(connection: Connection, folder: Path, found: Survey) -> Iterator[str]:
    """Gives the name of each run as its files are written. Damaged ones are set aside."""
    runs: dict[str, list[StoredPart]] = {}
    for stored in read_stored_parts(connection):
        runs.setdefault(stored.run, []).append(stored)
    for run, parts in runs.items():
        sound = {part.part: found.parts[part.part].path for part in parts if found.covers(part)}
        if len(sound) == len(parts):
            continue
        at_hand = [d for name in sound for d in read_run_file(sound[name]) if d.run.id == name]
        for data in other_parts(connection, run, at_hand):
            name = data.run.id
            short = [found.parts[name].path] if name in found.parts else []
            for path in (*short, *found.unreadable):
                if part_named_by(path) in (name, digest(name)):
                    set_aside(path)
            write_packed(path := folder / packed_name(name), data)
            sync(path)
        yield run


def other_parts(connection: Connection, name: str, at_hand: list[RunData]) -> Iterator[RunData]:
    """A run's parts besides those at hand. Rows do not name their part, so they are dealt out."""
    query = """SELECT runs.*, commits.date AS commit_date, order_source
               FROM runs JOIN commits USING (project, commit) WHERE run = ?"""
    for run in _rows(connection, query, name)[:1]:
        key = run["run_key"]
        parts = _rows(connection, "FROM parts WHERE run_key = ? ORDER BY rowid", key)
        held = {_kernel(result) for data in at_hand for result in data.measurements}
        times = {(point.card, point.time) for data in at_hand for point in data.checkpoints}
        results = (one for kernel, one in _results(connection, key).items() if kernel not in held)
        points = (one for one in _checkpoints(connection, key) if (one.card, one.time) not in times)
        revision, peaks = _revision(connection, run), _peaks(connection, key)
        # An import adds parts to a run under such ids, and each counts as a shard.
        added = {part["part"] for part in parts if part["part"].startswith(f"{name}.")}
        for part in (p for p in parts if all(data.run.id != p["part"] for data in at_hand)):
            joins = part["part"] in added
            header = Run(
                **{item: run[item] for item in ("kind", "device", "date", "target", "method")},
                **{item: part[item] for item in ("started", "host", "planned", "shard", "origin")},
                id=part["part"],
                revision=revision,
                group=INTO + name if joins else run["run_group"],
                shards=1 if joins else max(part["shard"], run["shards"] - len(added)),
                cards=[from_record(Card, card) for card in json.loads(part["cards"])],
                peaks=peaks,
            )
            own = list(islice(results, part["results"])), list(islice(points, part["checkpoints"]))
            yield RunData(header, *own, part["finished"], part["complete"])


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
