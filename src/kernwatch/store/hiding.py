"""Hiding runs and bringing them back. Rows are only ever added, and the newest stands."""

import pandas as pd

from kernwatch.model.run import now
from kernwatch.store.commits import timestamp
from kernwatch.store.database import Connection, Store


def read_hidden_runs(connection: Connection) -> pd.DataFrame:
    """As `read_runs`, with `hidden_at` and `hidden_reason`."""
    query = "FROM all_runs WHERE hidden_at IS NOT NULL ORDER BY project, position, date, run_key"
    return connection.execute(query).df()


def read_hidden_names(connection: Connection) -> set[str]:
    return {run for (run,) in connection.execute("SELECT run FROM hidden_runs").fetchall()}


def set_hidden(store: Store, run: str, *, hidden: bool, reason: str = "") -> None:
    with store.write() as connection:
        row = [run, timestamp(now()), hidden, reason]
        connection.execute("INSERT INTO hiding VALUES (?, ?, ?, ?)", row)
