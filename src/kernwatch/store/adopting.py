"""Taking over the decisions in another store's logbook, as when its journal folder is imported."""

from pathlib import Path

from kernwatch.store import logbook
from kernwatch.store.database import Store

# A confirmation counts from a run's key, which is its own store's.
_TABLES = ("triage", "hiding", "notifications")


def adopt_decisions(store: Store, folder: Path) -> tuple[dict[str, int], list[str]]:
    """From the logbook in `folder`. Gives how many rows each table gained, and damaged lines."""
    gained, damaged = {}, []
    with store.write() as connection:
        for table in _TABLES:
            known = logbook.stored_rows(connection, table)
            texts = set(map(str, known))
            entries = logbook.read(connection, folder, table)
            damaged += [f"{entries.path}, line {number}" for number in entries.damaged_lines]
            rows = [row for row in entries.rows if str(row) not in texts]
            if table == "hiding":  # A run's last row stands, so an older one must not follow it.
                last = {row["run"]: row["time"] for row in known}
                rows = [row for row in rows if row["time"] >= last.get(row["run"], "")]
            logbook.restore(connection, table, rows)
            gained[table] = len(rows)
    return gained, damaged
