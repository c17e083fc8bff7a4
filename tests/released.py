"""The fixtures that releases wrote, and what a store made of them must hold."""

import gzip
import json
from pathlib import Path

from kernwatch.store.anchors import read_anchors, unpack

FIXTURES = Path(__file__).with_name("fixtures")
HISTORY = FIXTURES / "format1/history"
NVIDIA = "Made-up NVIDIA card"
# What torch's `default` was on that card, and is called now.
PINNED = {
    **{f"attention-b{n}-h1x1-s1024x1024-d64x64-f16": "sdpa=flash" for n in (4, 8, 16, 32)},
    "attention-b4-h1x1-s1024x1024-d64x64-f32": "sdpa=efficient",
    "attention-b4-h1x1-s1024x1024-d128x64-f16": "sdpa=efficient",
}
# Keys depend on how the runs were batched.
_MAY_DIFFER = {"all_measurements": ("kernel_key",)}


def _as_called_now(record):
    if record.get("device") == NVIDIA:
        if record.get("backend") == "torch" and record["problem"] in PINNED:
            record["variant"] = PINNED[record["problem"]]
        for problem in PINNED.keys() & record.get("reproduce", "").split():
            named = f"--variant {PINNED[problem]} --device"
            record["reproduce"] = record["reproduce"].replace("--device", named)
    return record


def _read(path):
    return json.loads(gzip.decompress(path.read_bytes()), object_hook=_as_called_now)


TOLD = _read(HISTORY / "answers.json.gz")
IDS = TOLD["ids"]


def require_rows(store, folder, tables=None):
    """A later format may add columns."""
    expected = _read(folder / "expected.json.gz")
    with store.read() as connection:
        for table in tables or expected.keys() - {"alerts", "alert_kernels"}:
            texts = connection.execute(f"SELECT to_json(entry) FROM {table} AS entry").fetchall()
            rows, wanted = [json.loads(text) for (text,) in texts], expected[table]
            if table == "ancestry":  # What only a hidden run says of its commit no longer counts.
                hidden = {run["commit"] for run in expected["all_runs"] if run["hidden_at"]}
                rows, wanted = (
                    [r for r in own if r["commit"] not in hidden] for own in (rows, wanted)
                )
            columns = [column for column in wanted[0] if column not in _MAY_DIFFER.get(table, ())]
            found, wanted = (
                sorted(([row[c] for c in columns] for row in side), key=str)
                for side in (rows, wanted)
            )
            assert found == wanted, table
        if not tables and "alerts" in expected:
            _require_anchors(read_anchors(connection), expected)
    return expected


def _require_anchors(anchors, expected):
    """Each of format 1's alerts, with all its kernels, is an anchor that is dated as it was."""
    found = {(anchor.alert, anchor.time): anchor for anchor in anchors}
    by_id = {alert["id"]: alert for alert in expected["alerts"]}
    for name, own in by_id.items():
        alert = by_id[own["merged_into"] or name]
        anchor = found[name, alert["date"]]
        shown = vars(anchor.shown)
        assert all(shown[key] == alert[key] for key in shown.keys() & alert.keys())
        assert [kernel[:3] + kernel[4:6] for kernel in unpack(anchor)] == [
            tuple(row[key] for key in ("problem", "backend", "variant", "base_us", "head_us"))
            for row in expected["alert_kernels"]
            if row["alert"] == alert["id"]
        ]
