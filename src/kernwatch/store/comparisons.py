"""What comparisons and filters ask of the store, besides the results themselves."""

from collections.abc import Iterable, Sequence

import pandas as pd

from kernwatch.store.database import Connection
from kernwatch.store.history import USABLE
from kernwatch.store.ingest import INTO
from kernwatch.store.queries import runs_in

_NAMES = {
    "op": "op FROM problems",
    "backend": "backend FROM kernels",
    "variant": "variant FROM kernels",
    "problem": "problem FROM kernels",
    "tag": "unnest(tags) FROM results",
}


def read_stored_names(connection: Connection, kind: str) -> set[str]:
    """Every op, backend, variant, problem or tag that the store has."""
    return {name for (name,) in connection.execute(f"SELECT DISTINCT {_NAMES[kind]}").fetchall()}


def read_job_parts(connection: Connection, run_keys: Iterable[int]) -> pd.DataFrame:
    """Files that were imported into one run are its shards, in their order of arrival."""
    return connection.execute(
        f"""SELECT run_key, run, coalesce(run_group, run) AS job, shards, planned, results,
                coalesce(starts_with(run_group, '{INTO}'), false) AS joined,
                complete AND (joined OR results >= planned) AS finished,
                CASE WHEN coalesce(starts_with(run_group, '{INTO}'), true)
                          AND count(*) OVER (PARTITION BY run_key) = shards
                     THEN row_number() OVER (PARTITION BY run_key ORDER BY parts.rowid)
                     ELSE shard END AS shard
            FROM parts JOIN runs USING (run_key) WHERE {runs_in(run_keys)}"""
    ).df()


def read_last_runs(
    connection: Connection, run_keys: Sequence[int], absent: Sequence[int], untimed: Sequence[int]
) -> dict[int, int]:
    """For each kernel, the last of the runs with a usable time; if `absent`, or with a failure."""
    if not (run_keys and (absent or untimed)):
        return {}
    query = f"""SELECT kernel_key, arg_max(run_key, place) FROM results
                JOIN (SELECT unnest($runs) AS run_key, generate_subscripts($runs, 1) AS place)
                    USING (run_key)
                WHERE {runs_in(run_keys)}
                    AND kernel_key IN (SELECT unnest($absent || $untimed))
                    AND ({USABLE} OR status NOT IN ('ok', 'invalid')
                                     AND kernel_key IN (SELECT unnest($absent::INTEGER[])))
                GROUP BY kernel_key"""
    values = {"runs": run_keys, "absent": absent, "untimed": untimed}
    return dict(connection.execute(query, values).fetchall())
