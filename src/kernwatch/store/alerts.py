"""The alerts as last worked out, with a marker of what they cover."""

from dataclasses import fields
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from kernwatch.model.alert import Alert
from kernwatch.store.connecting import Connection, insert

_FIELDS = [item.name for item in fields(Alert)]


class Cover(NamedTuple):
    """A hash of the settings and the method, and a mark for each run of a line, in order."""

    rules: str
    runs: list[str]


def read_covers(connection: Connection) -> dict[str, Cover]:
    rows = connection.execute("SELECT line, rules, runs FROM alert_cover").fetchall()
    return {line: Cover(rules, runs) for line, rules, runs in rows}


def read_alerts(connection: Connection) -> tuple[list[Alert], pd.DataFrame]:
    """The alerts of every line, and their rows of `alert_kernels`."""
    names = [column[0] for column in connection.execute("FROM alerts ORDER BY rowid").description]
    rows = [dict(zip(names, row, strict=True)) for row in connection.fetchall()]
    kernels = connection.execute("FROM alert_kernels ORDER BY rowid").df()
    alerts = [Alert(**{name: row[name] for name in _FIELDS}) for row in rows]
    return alerts, kernels.assign(tags=kernels["tags"].map(list))


def write_line(
    connection: Connection, line: str, alerts: list[Alert], kernels: pd.DataFrame, cover: Cover
) -> None:
    """Replaces the line's alerts."""
    for statement in (
        "DELETE FROM alert_kernels WHERE alert IN (SELECT id FROM alerts WHERE line = ?)",
        "DELETE FROM alerts WHERE line = ?",
        "DELETE FROM alert_cover WHERE line = ?",
    ):
        connection.execute(statement, [line])
    connection.execute("INSERT INTO alert_cover VALUES (?, ?, ?)", [line, *cover])
    columns = {name: [getattr(alert, name) for alert in alerts] for name in _FIELDS}
    insert(connection, "alerts", pa.table(columns))
    insert(connection, "alert_kernels", pa.Table.from_pandas(kernels, preserve_index=False))
