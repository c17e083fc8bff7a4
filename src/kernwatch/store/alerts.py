"""The alerts as last worked out, with a marker of what they cover."""

from collections.abc import Mapping
from dataclasses import fields
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from kernwatch.alerts.ledger import Ledger
from kernwatch.model.alert import Alert
from kernwatch.store.database import Connection

_FIELDS = [item.name for item in fields(Alert)]


class Cover(NamedTuple):
    """A hash of the settings and the method, and a mark for each run of a line, in order."""

    rules: str
    runs: list[str]


def read_covers(connection: Connection) -> dict[str, Cover]:
    rows = connection.execute("SELECT line, rules, runs FROM alert_cover").fetchall()
    return {line: Cover(rules, runs) for line, rules, runs in rows}


def read_ledger(connection: Connection) -> Ledger:
    names = [column[0] for column in connection.execute("FROM alerts ORDER BY rowid").description]
    rows = [dict(zip(names, row, strict=True)) for row in connection.fetchall()]
    kernels = connection.execute("FROM alert_kernels ORDER BY rowid").df()
    alerts = [Alert(**{name: row[name] for name in _FIELDS}) for row in rows]
    return Ledger(alerts, kernels.assign(tags=kernels["tags"].map(list)))


def write_lines(
    connection: Connection, ledgers: Mapping[str, Ledger], covers: Mapping[str, Cover]
) -> None:
    """Replaces the alerts of these lines."""
    for line, ledger in ledgers.items():
        for statement in (
            "DELETE FROM alert_kernels WHERE alert IN (SELECT id FROM alerts WHERE line = ?)",
            "DELETE FROM alerts WHERE line = ?",
            "DELETE FROM alert_cover WHERE line = ?",
        ):
            connection.execute(statement, [line])
        connection.execute("INSERT INTO alert_cover VALUES (?, ?, ?)", [line, *covers[line]])
        if ledger.alerts:
            columns = {name: [getattr(a, name) for a in ledger.alerts] for name in _FIELDS}
            _append(connection, "alerts", pa.table(columns))
        if len(ledger.kernels):
            _append(connection, "alert_kernels", _arrow(ledger.kernels))


def _arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False)


def _append(connection: Connection, table: str, rows: pa.Table) -> None:
    connection.register("new_rows", rows)
    connection.execute(f"INSERT INTO {table} BY NAME FROM new_rows")
