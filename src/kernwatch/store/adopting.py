"""Taking over the decisions in another store's logbook, as when its journal folder is imported."""

from pathlib import Path

from kernwatch.store import logbook
from kernwatch.store.database import Store

# A confirmation counts from a run's key, which is its own store's.
_TABLES = ("triage", "hiding", "notifications")


def adopt_decisions(store: Store, folder: Path) -> dict[str, int]:
    """Gives how many rows each table gained. `folder` is the other logbook."""
    gained = {}
    with store.write() as connection:
        for table in _TABLES:
            known = logbook.stored_rows(connection, table)
            texts = set(map(str, known))
            rows = [r for r in logbook.read(connection, folder, table).rows if str(r) not in texts]
            if table == "hiding":  # A run's last row stands, so an older one must not follow it.
                last = {row["run"]: row["time"] for row in known}
                rows = [row for row in rows if row["time"] >= last.get(row["run"], "")]
            logbook.restore(connection, table, rows)
            gained[table] = len(rows)
    return gained
