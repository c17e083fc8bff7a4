"""Stored runs as their run files had them."""

import json
from contextlib import suppress
from dataclasses import fields, replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.packed_runs import packed_name
from kernwatch.formats.published import Progress, progress_of
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import Card, Peak
from kernwatch.model.run import Checkpoint, Measurement, Revision, Run, RunData, iso
from kernwatch.query.lines import ancestors
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Connection, Store
from kernwatch.store.ingest import INTO

_Row = dict[str, Any]
_MAX_ANCESTORS = 2000


def stored_parts(store: Store) -> dict[str, dict[str, Progress]]:
    """Each run's parts."""
    query = "SELECT run, part, complete, results, checkpoints FROM parts JOIN runs USING (run_key)"
    runs: dict[str, dict[str, Progress]] = {}
    with store.read() as connection:
        for run, part, *progress in connection.execute(query).fetchall():
            runs.setdefault(run, {})[part] = Progress(*progress)
    return runs


def run_names(store: Store) -> dict[str, str]:
    """The run that each id means: its own, or that of one of its parts."""
    return {name: run for run, parts in stored_parts(store).items() for name in (*parts, run)}


def whole_run(store: Store, name: str) -> list[RunData]:
    """Its parts, the first stored first. The tables stand in for journals that are not here."""
    with store.read() as connection:
        query = """SELECT runs.*, commits.date AS commit_date, order_source
                   FROM runs JOIN commits USING (project, commit) WHERE run = ?"""
        (run,) = _rows(connection, query, name)
        query = "FROM parts WHERE run_key = ? ORDER BY part <> ?, rowid"
        parts = _rows(connection, query, run["run_key"], name)
    journals = [data for part in parts if (data := _from_journal(store, part))]
    if len(journals) == len(parts):
        return journals
    with store.read() as connection:
        return _from_tables(connection, run, parts)


def _from_journal(store: Store, part: _Row) -> RunData | None:
    name = part["part"]
    stored = {name: Progress(part["complete"], part["results"], part["checkpoints"])}
    for file in (packed_name(name).removesuffix(".gz"), packed_name(name)):
        with suppress(InputError):
            runs = read_run_file(store.journal_folder / file)
            if data := next((data for data in runs if progress_of([data]) == stored), None):
                return data
    return None


def _from_tables(connection: Connection, run: _Row, parts: list[_Row]) -> list[RunData]:
    """Rows do not name their part, so they are dealt out in the order in which they came."""
    key, revision = run["run_key"], _revision(connection, run)
    query = "FROM results JOIN kernels USING (kernel_key) WHERE run_key = ? ORDER BY results.rowid"
    results = (_made(Measurement, row) for row in _rows(connection, query, key))
    query = "FROM checkpoints WHERE run_key = ? ORDER BY rowid"
    checkpoints = (_made(Checkpoint, row) for row in _rows(connection, query, key))
    query = "SELECT *, 'measured' AS source FROM peaks WHERE run_key = ?"
    peaks = [_made(Peak, row) for row in _rows(connection, query, key)]
    added = {part["part"] for part in parts if part["part"].startswith(f"{run['run']}.")}
    whole: list[RunData] = []
    for part in parts:
        own = {"id": part["part"], "revision": revision, "peaks": [] if whole else peaks}
        header = _made(Run, run | part | own | {"group": run["run_group"]})
        header = replace(header, cards=[_made(Card, card) for card in json.loads(part["cards"])])
        if header.id in added:
            header = replace(header, group=INTO + run["run"], shards=1)
        else:
            header = replace(header, shards=max(header.shard, header.shards - len(added)))
        whole.append(
            RunData(
                header,
                list(islice(results, part["results"])),
                list(islice(checkpoints, part["checkpoints"])),
                part["finished"],
                part["complete"],
            )
        )
    return whole


def _revision(connection: Connection, run: _Row) -> Revision:
    parents, base = read_parents(connection, run["project"]), run["merge_base"]
    lines = {
        "ancestors": list(islice(ancestors(run["commit"], parents), 1, _MAX_ANCESTORS)),
        "base_line": list(islice(ancestors(base, parents), _MAX_ANCESTORS)) if base else [],
    }
    revision: Revision = _made(Revision, run | lines)
    return revision


def _made(kind: Any, row: _Row) -> Any:
    values = {item.name: row[item.name] for item in fields(kind) if item.name in row}
    for name in {"toolchain", "codegen", "canaries_us", "telemetry"}.intersection(values):
        values[name] = values[name] and json.loads(values[name])
    return kind(**values)


def _rows(connection: Connection, query: str, *parameters: object) -> list[_Row]:
    """With times as ISO 8601."""
    answer = connection.execute(query, parameters)
    names = [column[0] for column in answer.description]
    return [dict(zip(names, map(_plain, row), strict=True)) for row in answer.fetchall()]


def _plain(value: Any) -> Any:
    return iso(value.replace(tzinfo=UTC)) if isinstance(value, datetime) else value
