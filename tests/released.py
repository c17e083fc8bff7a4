"""The fixtures that releases wrote, and what a store made of them must hold."""

import gzip
import json
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
HISTORY = FIXTURES / "format1/history"
TOLD = json.loads(gzip.decompress((HISTORY / "answers.json.gz").read_bytes()))
IDS = TOLD["ids"]


def require_rows(store, folder, tables=None):
    """A later format may add columns. `kernel_key` depends on how the runs were batched."""
    expected = json.loads(gzip.decompress((folder / "expected.json.gz").read_bytes()))
    with store.read() as connection:
        for table in tables or expected:
            texts = connection.execute(f"SELECT to_json(entry) FROM {table} AS entry").fetchall()
            rows, wanted = [json.loads(text) for (text,) in texts], expected[table]
            columns = [column for column in wanted[0] if column != "kernel_key"]
            found, wanted = ([[row[c] for c in columns] for row in side] for side in (rows, wanted))
            assert sorted(found, key=str) == sorted(wanted, key=str), table
    return expected
