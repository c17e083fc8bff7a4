"""Format 1 stored its alerts, in tables and in the logbook. Each becomes an anchor for its id."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kernwatch.formats import format1
from kernwatch.formats.records import from_record
from kernwatch.model.alert import Alert, Anchor, AnchorKernel
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.store import anchors
from kernwatch.store.commits import from_timestamp
from kernwatch.store.connecting import Connection

TABLES = ("alerts", "alert_kernels", "alert_cover")
# The runs that `format1.true_variant` applies to.
NVIDIA_RUNS = "FROM runs WHERE kind = 'measured' AND starts_with(target, 'sm_')"

Row = dict[str, Any]


def add_from_tables(connection: Connection) -> None:
    """From the store that is attached as `old`."""
    alerts, kernels = (
        connection.sql(f"FROM old.{table} ORDER BY rowid").to_arrow_table().to_pylist()
        for table in TABLES[:2]
    )
    _add(connection, alerts, kernels)


def add_from_logbook(connection: Connection, folder: Path) -> None:
    """The newest file of a line counts first. One that is damaged is passed over."""
    for path in sorted(folder.glob(f"*.{'[0-9]' * 8}.*.parquet"), reverse=True):
        with suppress(pa.ArrowException, OSError, ValueError, KeyError):
            file = pq.ParquetFile(path, page_checksum_verification=True)
            table = file.read(use_threads=False).sort_by("place")
            _add(connection, *(table[name].drop_null().to_pylist() for name in ("found", "kernel")))


def _add(connection: Connection, alerts: list[Row], kernels: Iterable[Row]) -> None:
    on_nvidia = {run for (run,) in connection.execute(f"SELECT run {NVIDIA_RUNS}").fetchall()}
    known, rows_of = {one.alert for one in anchors.read_anchors(connection)}, defaultdict(list)
    for row in kernels:
        rows_of[row["alert"]].append(row)
    new = {
        row["id"]: _anchor(row, rows_of[row["id"]], row["run"] in on_nvidia)
        for row in alerts
        if row["id"] not in known and rows_of[row["id"]]
    }
    # A decision about an alert that had merged into another did not hold for that one.
    merged = {row["id"] for row in alerts if row["merged_into"] and row["id"] in new}
    void = (
        replace(new[name], time=from_timestamp(time), kernels=anchors.pack([]))
        for name, time in connection.execute("SELECT alert, time FROM triage").fetchall()
        if name in merged
    )
    anchors.add_anchors(connection, [*new.values(), *void])
    # What was decided or sent did hold for the alerts that had split off.
    parts = (
        replace(new[row["id"]], alert=row["split_from"])
        for row in alerts
        if row["split_from"] and row["id"] in new and not row["merged_into"]
    )
    anchors.add_missing_anchors(connection, [*new.values(), *parts])


def _anchor(row: Row, kernels: list[Row], on_nvidia: bool) -> Anchor:
    def kernel(own: Row) -> AnchorKernel:
        values: Row = {name: own[name] for name in AnchorKernel._fields}
        values["clock"] = own["clock"] or ""
        if on_nvidia and (own["backend"], own["variant"]) == ("torch", DEFAULT_VARIANT):
            values["variant"] = format1.true_variant(own["problem"])
        return AnchorKernel(**values)

    alert = from_record(Alert, row | {"verdict": kernels[0]["verdict"]})
    return Anchor(alert.id, alert.date, alert, alert.run, anchors.pack(map(kernel, kernels)))
