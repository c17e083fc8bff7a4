"""Results and whole runs on their way out of the store."""

from collections.abc import Iterator
from contextlib import suppress

import pandas as pd
import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.formats import sdpa_rename
from kernwatch.formats.export_writer import SCHEMA
from kernwatch.formats.published import UploadState, progress_of
from kernwatch.formats.runfile import packed_name, read_run_file
from kernwatch.history.results import load_results
from kernwatch.model.run import RunData
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store
from kernwatch.store.rebuild import other_parts

# Results on their way out of the store, a few runs at a time, so that any store fits in memory.


_ROWS_AT_ONCE = 50_000
_OF_THE_RUN = ["run_key", "commit_date", "order_source", "state", "target", "host", "merge_base"]


def export_tables(store: Store, runs: pd.DataFrame, selection: Selection) -> Iterator[pa.Table]:
    """In the order of history, with every run whole in one table."""
    pieces = runs["kernels"].cumsum() // _ROWS_AT_ONCE
    for _, some in runs.groupby(pieces):
        rows = load_results(store, some, selection, detail=True)
        rows = some[_OF_THE_RUN].merge(rows, on="run_key")
        rows[sdpa_rename.KEY] = sdpa_rename.NAMING
        if not rows.empty:
            yield pa.table([_column(rows[field.name], field) for field in SCHEMA], schema=SCHEMA)


def _column(values: pd.Series, field: pa.Field) -> pa.Array:
    if values.isna().all():
        return pa.nulls(len(values), field.type)
    if pa.types.is_list(field.type):
        return pa.array([list(value) for value in values], field.type)
    return pa.array(values).cast(field.type)


# Stored runs as their run files had them.


def stored_parts(store: Store) -> dict[str, dict[str, UploadState]]:
    """Each run's parts."""
    query = "SELECT run, part, complete, results, checkpoints FROM parts JOIN runs USING (run_key)"
    runs: dict[str, dict[str, UploadState]] = {}
    with store.read() as connection:
        for run, part, *progress in connection.execute(query).fetchall():
            runs.setdefault(run, {})[part] = UploadState(*progress)
    return runs


def run_names(store: Store) -> dict[str, str]:
    """The run that each id means: its own, or that of one of its parts."""
    return {name: run for run, parts in stored_parts(store).items() for name in (*parts, run)}


def whole_run(store: Store, name: str) -> list[RunData]:
    """Its parts, the first stored first. The tables stand in for journals that are not here."""
    query = """SELECT part, complete, results, checkpoints FROM parts JOIN runs USING (run_key)
               WHERE run = $1 ORDER BY part <> $1, parts.rowid"""
    with store.read() as connection:
        rows = connection.execute(query, [name]).fetchall()
    parts = {part: UploadState(*progress) for part, *progress in rows}
    whole = [data for part in parts if (data := _from_journal(store, part, parts[part]))]
    if len(whole) < len(parts):
        with store.read() as connection:
            whole += list(other_parts(connection, name, whole))
    return sorted(whole, key=lambda data: list(parts).index(data.run.id))


def _from_journal(store: Store, name: str, stored: UploadState) -> RunData | None:
    for file in (packed_name(name).removesuffix(".gz"), packed_name(name)):
        with suppress(InputError):
            for data in read_run_file(store.journal_folder / file):
                if progress_of([data]) == {name: stored}:
                    return data
    return None
