"""Results on their way out of the store, a few runs at a time, so that any store fits in memory."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from kernwatch.formats.export_writer import SCHEMA
from kernwatch.model import sdpa_rename
from kernwatch.model.selection import Selection
from kernwatch.query.results import load_results
from kernwatch.store.database import Store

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
