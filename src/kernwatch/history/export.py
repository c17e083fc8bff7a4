"""Results and whole runs on their way out of the store."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat

import pandas as pd
import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.formats import format1, store_data
from kernwatch.formats.export_writer import SCHEMA
from kernwatch.formats.published import UploadState, progress_of
from kernwatch.formats.records import problem_json
from kernwatch.formats.runfile import packed_name, read_run_file
from kernwatch.history.results import load_results
from kernwatch.model.metric import Metric
from kernwatch.model.run import RunData
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store
from kernwatch.store.journal import read_stored_parts
from kernwatch.store.queries import read_metrics, read_problem_records
from kernwatch.store.stored_runs import read_run
from kernwatch.store.transfer import read_contents

_ROWS_AT_ONCE = 50_000
_OF_THE_RUN = ["run_key", "commit_date", "order_source", "state", "target", "host", "merge_base"]


def export_tables(
    store: Store, runs: pd.DataFrame, selection: Selection, cells: Sequence[str] = ()
) -> Iterator[pa.Table]:
    """In the order of history. A table has a few whole runs, so that any store fits in memory.

    The first rows get `cells` as their `store_data`.
    """
    left = chain(cells, repeat(None))
    pieces = runs["kernels"].cumsum() // _ROWS_AT_ONCE
    for _, some in runs.groupby(pieces):
        rows = load_results(store, some, selection, detail=True)
        rows = some[_OF_THE_RUN].merge(rows, on="run_key")
        if not rows.empty:
            rows = _with_definitions(store, rows).assign(**{format1.NAMING_KEY: format1.NAMING})
            rows[store_data.COLUMN] = list(islice(left, len(rows)))
            yield pa.table([_column(rows[field.name], field) for field in SCHEMA], schema=SCHEMA)


def pack_store(store: Store, rows: int) -> list[str]:
    """The cells that make an export of every visible result whole."""
    with store.read() as connection:
        contents = read_contents(connection)
    names, stored = dict.fromkeys(contents.run_of.values()), stored_parts(store)
    parts = (data for name in names for data in _whole_run(store, name, stored[name]))
    return store_data.pack(contents, (d for d in parts if d.run.id in contents.run_of), rows)


def _with_definitions(store: Store, rows: pd.DataFrame) -> pd.DataFrame:
    """Each is one cell of JSON, in which a spreadsheet rounds no number."""
    with store.read() as connection:
        problems, metrics = read_problem_records(connection), read_metrics(connection)
    defined = (problem for problem in problems.values() if not format1.fits_columns(problem))
    texts = {problem.id: json.dumps(problem_json(problem)) for problem in defined}
    return rows.assign(
        problem_definition=[texts.get(name) for name in rows["problem"]],
        metric_definitions=[_definitions(own, metrics) for own in rows["metrics"]],
        metrics=[json.dumps(own) for own in rows["metrics"]],
    )


def _definitions(values: Mapping[str, float], metrics: Mapping[str, Metric]) -> str | None:
    own = [vars(metrics[name]) for name in values if name in metrics]
    return json.dumps(own) if own else None


def _column(values: pd.Series, field: pa.Field) -> pa.Array:
    if values.isna().all():
        return pa.nulls(len(values), field.type)
    if pa.types.is_list(field.type):
        return pa.array([list(value) for value in values], field.type)
    return pa.array(values).cast(field.type)


def stored_parts(store: Store) -> dict[str, dict[str, UploadState]]:
    """Each run's parts."""
    runs: dict[str, dict[str, UploadState]] = {}
    with store.read() as connection:
        for part in read_stored_parts(connection):
            state = UploadState(part.complete, part.results, part.checkpoints)
            runs.setdefault(part.run, {})[part.part] = state
    return runs


def run_names(store: Store) -> dict[str, str]:
    """The run that each id means: its own, or that of one of its parts."""
    return {name: run for run, parts in stored_parts(store).items() for name in (*parts, run)}


def whole_run(store: Store, name: str) -> list[RunData]:
    """Its parts, the first stored first. One with no verified run file is read from the tables."""
    return _whole_run(store, name, stored_parts(store).get(name, {}))


def _whole_run(store: Store, name: str, parts: dict[str, UploadState]) -> list[RunData]:
    files = [data for part in parts if (data := _from_journal(store, part, parts[part]))]
    whole = [data for data in files if data.verified]
    if len(whole) < len(parts):
        found = {data.run.id for data in whole}
        with store.read() as connection:
            whole += [
                data for data in read_run(connection, name, files) if data.run.id not in found
            ]
    return sorted(whole, key=lambda data: (data.run.id != name, list(parts).index(data.run.id)))


def _from_journal(store: Store, name: str, stored: UploadState) -> RunData | None:
    for file in (packed_name(name).removesuffix(".gz"), packed_name(name)):
        with suppress(InputError):
            for data in read_run_file(store.journal_folder / file):
                if progress_of([data]) == {name: stored}:
                    return data
    return None
