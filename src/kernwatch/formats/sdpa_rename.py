"""Giving the first release's torch attention on NVIDIA the name of the kernel that it ran.

That release pinned one kernel and called it `default`. Whatever is written since says `naming` 2:
a run file's result, an export's row, the logbook's alerts and a store's `meta`. Whatever does not
is renamed as it is read, and a store once, as it is upgraded.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from kernwatch.model.dtypes import FP8
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.run import Measurement, Run
from kernwatch.ops import Attention, parse_problem

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection as Connection

KEY, NAMING = "naming", 2
PINNED = FLASH, EFFICIENT = "sdpa=flash", "sdpa=efficient"

_RUNS = "FROM runs WHERE kind = 'measured' AND starts_with(target, 'sm_')"
_DEFAULT = f"backend = 'torch' AND variant = '{DEFAULT_VARIANT}'"
_MARK = f"FROM meta WHERE key = '{KEY}'"


def true_variant(problem_id: str) -> str:
    """What that release ran as torch's `default`. It ran no fp8 attention."""
    problem = parse_problem(problem_id)
    if not isinstance(problem, Attention) or problem.dtype in FP8:
        return DEFAULT_VARIANT
    flash = problem.dtype != "f32" and problem.head_dim_qk == problem.head_dim_v <= 256
    return FLASH if flash else EFFICIENT


def renamed(result: Measurement, run: Run) -> Measurement:
    """For a result that came without `naming`."""
    on_nvidia = run.kind == "measured" and (run.target or "").startswith("sm_")
    if on_nvidia and (result.backend, result.variant) == ("torch", DEFAULT_VARIANT):
        return replace(result, variant=true_variant(result.problem))
    return result


def variant_in_alert_id(variant: str) -> str:
    """So that the same run files give the same ids as in that release, which decisions name."""
    return DEFAULT_VARIANT if variant in PINNED else variant


def mark_store(connection: "Connection") -> None:
    """Before it takes any result that must not be renamed."""
    connection.execute(f"INSERT INTO meta SELECT '{KEY}', '{NAMING}' WHERE NOT EXISTS ({_MARK})")


def old_problems(connection: "Connection") -> list[str]:
    """Those whose results are still to be renamed. A store with none needs no upgrade."""
    if connection.execute(_MARK).fetchall():
        return []
    rows = connection.execute(
        f"""SELECT problem FROM kernels WHERE {_DEFAULT} AND kernel_key IN (
                SELECT kernel_key FROM results WHERE run_key IN (SELECT run_key {_RUNS})
            ) ORDER BY problem"""
    ).fetchall()
    return [problem for (problem,) in rows if true_variant(problem) != DEFAULT_VARIANT]


def rename_in_store(connection: "Connection") -> None:
    if problems := old_problems(connection):
        _name_table(connection, problems)
        connection.execute(
            f"""INSERT INTO kernels
                SELECT (SELECT max(kernel_key) FROM kernels) + row_number() OVER (), * FROM (
                    SELECT problem, 'torch', name FROM true_names
                    EXCEPT SELECT problem, backend, variant FROM kernels ORDER BY ALL);
                UPDATE results SET kernel_key = new.kernel_key
                FROM true_names JOIN (FROM kernels WHERE {_DEFAULT}) AS old USING (problem)
                    JOIN kernels AS new USING (problem, backend)
                WHERE new.variant = name AND results.kernel_key = old.kernel_key
                    AND run_key IN (SELECT run_key {_RUNS});
                DELETE FROM kernels
                WHERE {_DEFAULT} AND kernel_key NOT IN (SELECT kernel_key FROM results)"""
        )
        rename_in_alerts(connection, "SELECT id FROM alerts")
    mark_store(connection)


def rename_in_alerts(connection: "Connection", ids: str) -> None:
    """`ids` is a query for the alerts that were worked out under the old name."""
    old = f"""{_DEFAULT} AND alert IN ({ids})
              AND alert IN (SELECT id FROM alerts WHERE run IN (SELECT run {_RUNS}))"""
    rows = connection.execute(f"SELECT DISTINCT problem FROM alert_kernels WHERE {old}").fetchall()
    _name_table(connection, [problem for (problem,) in rows])
    connection.execute(
        f"""UPDATE alert_kernels SET variant = name FROM true_names
            WHERE alert_kernels.problem = true_names.problem AND {old}"""
    )


def _name_table(connection: "Connection", problems: list[str]) -> None:
    connection.execute(
        """CREATE OR REPLACE TEMP TABLE true_names AS
           SELECT unnest(?::TEXT[]) AS problem, unnest(?::TEXT[]) AS name""",
        [problems, [*map(true_variant, problems)]],
    )
