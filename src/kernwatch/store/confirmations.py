"""What `confirm` found. Rows are only ever added, so working the alerts out again loses none."""

from dataclasses import astuple

from kernwatch.model.alert import Confirmation
from kernwatch.store.database import Connection, Store


def read_confirmations(connection: Connection) -> list[Confirmation]:
    """The oldest first."""
    rows = connection.execute("FROM confirmations ORDER BY rowid").fetchall()
    return [Confirmation(*row) for row in rows]


def add_confirmation(store: Store, confirmation: Confirmation) -> None:
    with store.write() as connection:
        row = astuple(confirmation)
        connection.execute(f"INSERT INTO confirmations VALUES ({', '.join('?' * len(row))})", row)
