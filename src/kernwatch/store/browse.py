"""Reading for the dashboard: questions across many runs, narrowed inside the database."""

from collections.abc import Iterable

import pandas as pd

from kernwatch.model.run import FAILURES
from kernwatch.store.database import Connection
from kernwatch.store.history import proven_hash
from kernwatch.store.queries import runs_in


def read_problems(connection: Connection) -> pd.DataFrame:
    """Every problem with its backends, and its tags as each device last had them."""
    latest = connection.execute(
        "SELECT arg_max(run_key, (position, run_key)) FROM run_summary GROUP BY project, device"
    ).fetchall()
    return connection.execute(
        f"""WITH tagged AS (
                SELECT problem, list_sort(list_distinct(flatten(list(tags)))) AS tags
                FROM results JOIN kernels USING (kernel_key)
                WHERE {runs_in(row[0] for row in latest)} GROUP BY problem
            )
            SELECT problem, op, dtype, flops, coalesce(tags, []) AS tags, backends, variants
            FROM problems LEFT JOIN tagged USING (problem) JOIN (
                SELECT problem, list_sort(list(DISTINCT backend)) AS backends,
                    list(DISTINCT variant) AS variants
                FROM kernels WHERE {_shown(connection)} GROUP BY problem
            ) USING (problem)
            ORDER BY flops DESC, problem"""
    ).df()


def _shown(connection: Connection) -> str:
    """A condition that leaves out the kernels which only hidden runs have."""
    query = "SELECT run_key FROM runs JOIN hidden_runs USING (run)"
    if not (hidden := [key for (key,) in connection.execute(query).fetchall()]):
        return "true"
    return f"kernel_key IN (SELECT kernel_key FROM results WHERE NOT ({runs_in(hidden)}))"


def read_parts(connection: Connection, run_key: int) -> pd.DataFrame:
    return connection.execute("FROM parts WHERE run_key = ? ORDER BY shard", [int(run_key)]).df()


def read_toolchains(connection: Connection, run_key: int) -> pd.DataFrame:
    return connection.execute(
        """SELECT DISTINCT backend, toolchain, driver, clock FROM all_measurements
           WHERE run_key = ? ORDER BY ALL""",
        [int(run_key)],
    ).df()


def read_troubles(connection: Connection, run_keys: Iterable[int]) -> pd.DataFrame:
    """The results that have no time to trust, though one was wanted."""
    return connection.execute(
        f"""SELECT problem, backend, variant, device, log,
                CASE WHEN status = 'ok' THEN 'suspect' ELSE status END AS status,
                coalesce(reason, suspect, '') AS reason, list_contains(?, status) AS failed
            FROM all_measurements
            WHERE {runs_in(run_keys)} AND (status NOT IN ('ok', 'built') OR suspect IS NOT NULL)
            ORDER BY problem, backend, variant""",
        [list(FAILURES)],
    ).df()


def read_problem_runs(
    connection: Connection, problem: str, backend: str | None, variant: str | None
) -> list[int]:
    rows = connection.execute(
        """SELECT DISTINCT run_key FROM results JOIN kernels USING (kernel_key)
           WHERE problem = ? AND backend = coalesce(?, backend)
               AND variant = coalesce(?, variant)""",
        [problem, backend, variant],
    ).fetchall()
    return [row[0] for row in rows]


def read_problem_results(
    connection: Connection, run_keys: Iterable[int], problem: str
) -> pd.DataFrame:
    return connection.execute(
        f"""FROM all_measurements WHERE {runs_in(run_keys)} AND problem = ?
            ORDER BY time_us NULLS LAST, backend, variant, date""",
        [problem],
    ).df()


def read_builds(connection: Connection, problem: str, backend: str, variant: str) -> pd.DataFrame:
    """A kernel's code hash and statistics in each run, in the order of history."""
    return connection.execute(
        f"""SELECT project, branch, device, commit, date, code_hash, codegen, artifact
           FROM results JOIN kernels USING (kernel_key) JOIN run_summary USING (run_key)
           WHERE problem = ? AND backend = ? AND variant = ?
               AND {proven_hash(connection)} IS NOT NULL
           ORDER BY position, date, run_key""",
        [problem, backend, variant],
    ).df()


def read_variants(connection: Connection, run_keys: Iterable[int]) -> list[str]:
    rows = connection.execute(
        f"""SELECT variant FROM results JOIN kernels USING (kernel_key) WHERE {runs_in(run_keys)}
            GROUP BY variant ORDER BY count(*) DESC, variant"""
    ).fetchall()
    return [row[0] for row in rows]
