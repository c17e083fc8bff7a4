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
from kernwatch.store.late_anchors import add_missing_anchors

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
    rows = {row["id"]: row for row in alerts if rows_of[row["id"]]}
    if not (names := [name for name in rows if name not in known]):
        return
    own = {name: _anchor(row, rows_of[name], row["run"] in on_nvidia) for name, row in rows.items()}
    # The id of an alert that had merged into another led to that one, but its decisions did not.
    heirs = {name: own[_heir(name, rows)] for name in names}
    void = (
        replace(heirs[name], alert=name, time=from_timestamp(time), kernels=anchors.pack([]))
        for name, time in connection.execute("SELECT alert, time FROM triage").fetchall()
        if name in heirs and heirs[name].alert != name
    )
    anchors.add_anchors(connection, [*(replace(heirs[name], alert=name) for name in names), *void])
    seen = [replace(own[n], shown=replace(own[n].shown, id=heirs[n].alert)) for n in names]
    # What was decided or sent did hold for the alerts that had split off.
    parts = (
        replace(own[name], alert=rows[name]["split_from"])
        for name in names
        if rows[name]["split_from"] and not rows[name]["merged_into"]
    )
    add_missing_anchors(connection, [*seen, *parts])


def _heir(name: str, rows: dict[str, Row]) -> str:
    chain = [name]
    while (heir := rows[chain[-1]]["merged_into"]) in rows and heir not in chain:
        chain.append(heir)
    return chain[-1]


def _anchor(row: Row, kernels: list[Row], on_nvidia: bool) -> Anchor:
    def kernel(own: Row) -> AnchorKernel:
        values: Row = {name: own[name] for name in AnchorKernel._fields}
        values["clock"] = own["clock"] or ""
        if on_nvidia and (own["backend"], own["variant"]) == ("torch", DEFAULT_VARIANT):
            values["variant"] = format1.true_variant(own["problem"])
        return AnchorKernel(**values)

    alert = from_record(Alert, row | {"verdict": kernels[0]["verdict"]})
    return Anchor(alert.id, alert.date, alert, alert.run, anchors.pack(map(kernel, kernels)))
