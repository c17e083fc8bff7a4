"""The store's format, and copying a store of format 1 into it."""

from contextlib import suppress
from pathlib import Path

import duckdb

from kernwatch.errors import InputError
from kernwatch.formats import format1
from kernwatch.formats.records import describe, from_json, to_json
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.store import checksums, format1_alerts, logbook
from kernwatch.store.connecting import Connection
from kernwatch.store.format1_alerts import NVIDIA_RUNS
from kernwatch.store.labels import apply_labels

# Once a format is released, any change to schema.sql needs a new one, with a migration.
FORMAT = 2

SCHEMA = Path(__file__).with_name("schema.sql")
_COPIED = ("runs", "parts", "kernels", "checkpoints", "peaks")
_TORCH_DEFAULT = f"backend = 'torch' AND variant = '{DEFAULT_VARIANT}'"
# Format 1 kept a commit's date, and not which run gave it. That is taken to be the run nearest to
# it. Of the others, a later one with a `--date` of its own said that date, and the rest said none.
_STATED_LABELS = """
INSERT INTO git_parents SELECT commit, arg_min(parent, rowid) FROM old.ancestry GROUP BY commit;
INSERT INTO stated_labels
WITH placed AS (
    SELECT runs.*, commits.date AS known, order_source AS source, parent,
        arg_min(run_key, (abs(epoch(runs.date - commits.date)), run_key))
            OVER (PARTITION BY project, commit) AS giver
    FROM runs JOIN old.commits AS commits USING (project, commit)
    LEFT JOIN old.ancestry USING (project, commit)
)
SELECT part, run_key, project, branch, commit, date, device,
    CASE WHEN run_key = giver OR source IN ('git', 'wheel') THEN known
        WHEN source = 'measured' THEN greatest(date, known) ELSE date END,
    CASE WHEN run_key = giver OR source <> 'date' THEN source
        WHEN run_key > giver AND if(
            kind = 'imported', NOT starts_with(run, 'import'), abs(epoch(date - started)) > 60
        ) THEN 'date' ELSE 'measured' END,
    if(parent IS NULL, [], [parent]), if(parent IS NULL, 0, 2000),
    if(merge_base IS NULL, [], [merge_base]), if(merge_base IS NULL, 0, 2001)
FROM parts JOIN placed USING (run_key) ORDER BY run_key, part <> run, parts.rowid"""


def initialise(connection: Connection) -> Connection:
    connection.execute(SCHEMA.read_text(encoding="utf-8"))
    connection.execute("INSERT INTO meta VALUES ('kernwatch_format', ?)", [str(FORMAT)])
    return connection


def read_format(connection: Connection) -> str | None:
    """None for a database that is not a store."""
    try:
        rows = connection.execute(
            "SELECT value FROM meta WHERE key = 'kernwatch_format'"
        ).fetchall()
    except duckdb.ProgrammingError:
        return None
    return str(rows[0][0]) if rows else None


def migrate(connection: Connection) -> None:
    """Fills an empty database from the store that is attached as `old`. Rows keep their order."""
    initialise(connection)
    for table in _COPIED:
        columns = ", ".join(_shared_columns(connection, table))
        connection.execute(f"INSERT INTO {table} BY NAME SELECT {columns} FROM old.{table}")
    connection.execute(_STATED_LABELS)
    _copy_problems(connection)
    is_renamed = connection.execute("FROM old.meta WHERE key = ?", [format1.NAMING_KEY]).fetchall()
    _copy_results(connection, {} if is_renamed else _pinned_kernels(connection))
    for table, cls in logbook.FORMAT1_TABLES.items():
        query = f"SELECT to_json(entry)::TEXT FROM old.{table} AS entry ORDER BY rowid"
        rows = connection.execute(query).fetchall()
        facts = (from_json(cls, text) for (text,) in rows)
        logbook.add_events(connection, logbook.format1_events(facts))
    with checksums.recording(connection):
        apply_labels(connection)
    format1_alerts.add_from_tables(connection)
    copy_what_users_added(connection)


def _shared_columns(connection: Connection, table: str) -> list[str]:
    old, new = (
        [f'"{row[0]}"' for row in connection.execute(f"DESCRIBE {name}").fetchall()]
        for name in (f"old.{table}", table)
    )
    return [column for column in new if column in old]


def _copy_problems(connection: Connection) -> None:
    params = " ".join(
        f"WHEN '{op}' THEN to_json(struct_pack({', '.join(names)}))"
        for op, names in format1.PARAMS.items()
    )
    connection.execute(
        f"""INSERT INTO problems (problem, op, family, params, dtype, flops, bytes)
            SELECT problem, op, op, CASE op {params} END, dtype, flops, bytes FROM old.problems"""
    )
    # With the parameters that their ops have gained since, as their run files would give them.
    whole = {}
    for (name,) in connection.execute("SELECT problem FROM problems").fetchall():
        with suppress(InputError):
            whole[name] = to_json(describe(name, {}).params).decode()
    connection.execute(
        """UPDATE problems SET params = whole.params
           FROM (SELECT unnest(?::TEXT[]) AS problem, unnest(?::TEXT[]) AS params) AS whole
           WHERE problems.problem = whole.problem""",
        [list(whole), list(whole.values())],
    )


def _pinned_kernels(connection: Connection) -> dict[int, int]:
    """Adds the kernels that torch's `default` was on NVIDIA. Maps old keys to new ones."""
    rows = connection.execute(
        f"""SELECT kernel_key, problem FROM kernels WHERE {_TORCH_DEFAULT} AND kernel_key IN (
                SELECT kernel_key FROM old.results WHERE run_key IN (SELECT run_key {NVIDIA_RUNS})
            ) ORDER BY problem"""
    ).fetchall()
    kernels = {row[1:]: row[0] for row in connection.execute("FROM kernels").fetchall()}
    keys, highest = {}, max(kernels.values(), default=0)
    for old_key, problem in rows:
        if (variant := format1.true_variant(problem)) != DEFAULT_VARIANT:
            if (name := (problem, "torch", variant)) not in kernels:
                kernels[name] = highest = highest + 1
                connection.execute("INSERT INTO kernels VALUES (?, ?, ?, ?)", [highest, *name])
            keys[old_key] = kernels[name]
    return keys


def _copy_results(connection: Connection, pinned: dict[int, int]) -> None:
    """It looks values up in lists, by key: after a join, the rows would have to be sorted."""
    backends = dict(connection.execute("SELECT kernel_key, backend FROM kernels").fetchall())
    kernel_keys = range(1, max(backends, default=0) + 1)
    on_nvidia = {key for (key,) in connection.execute(f"SELECT run_key {NVIDIA_RUNS}").fetchall()}
    columns = [name for name in _shared_columns(connection, "results") if name != '"kernel_key"']
    connection.execute(
        f"""INSERT INTO results BY NAME SELECT {", ".join(columns)},
                coalesce(
                    CASE WHEN ($on_nvidia::BOOLEAN[])[run_key]
                    THEN ($pinned::INTEGER[])[source.kernel_key] END, source.kernel_key
                ) AS kernel_key,
                CASE WHEN code_hash IS NULL THEN NULL
                    WHEN artifact IS NOT NULL OR clock = 'imported' OR starts_with(clock, 'iree-')
                    THEN 'binary' ELSE ($kinds::TEXT[])[source.kernel_key]
                END AS code_hash_kind
            FROM old.results AS source""",
        {
            "on_nvidia": [key in on_nvidia for key in range(1, max(on_nvidia, default=0) + 1)],
            "pinned": [pinned.get(key) for key in kernel_keys],
            "kinds": [format1.HASH_KINDS.get(backends.get(key, "")) for key in kernel_keys],
        },
    )
    connection.execute(
        """DELETE FROM kernels WHERE list_contains(?::INTEGER[], kernel_key)
           AND kernel_key NOT IN (SELECT kernel_key FROM results)""",
        [list(pinned)],
    )


def copy_what_users_added(connection: Connection) -> None:
    """Their own tables and views. One that does not fit the new schema is left in the backup."""
    rows = connection.execute(
        """SELECT schema_name, name, sql FROM (
               SELECT database_name, schema_name, table_name AS name, NULL AS sql, 0 AS place
               FROM duckdb_tables()
               UNION ALL SELECT database_name, schema_name, view_name, sql, view_oid
               FROM duckdb_views() WHERE NOT internal
           ) WHERE database_name = 'old' AND (schema_name, name) NOT IN (
               SELECT (table_schema, table_name) FROM information_schema.tables
               WHERE table_catalog = current_database()
           ) ORDER BY place"""
    ).fetchall()
    for *names, view in (row for row in rows if row[1] not in format1_alerts.TABLES):
        schema, table = ('"' + name.replace('"', '""') + '"' for name in names)
        with suppress(duckdb.ProgrammingError):
            connection.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
            connection.execute(
                view or f"CREATE TABLE {schema}.{table} AS FROM old.{schema}.{table}"
            )
