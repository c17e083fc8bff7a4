"""The jobs that only the dashboard's server has: no command does them."""

import gzip
import io
import logging
import zlib
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from kernwatch.alerts.stale import stale_alerts
from kernwatch.errors import InputError
from kernwatch.formats.runfile import is_run_file
from kernwatch.formats.sources import File
from kernwatch.history.as_of import load_as_of
from kernwatch.history.compare import compare_devices, compare_variants
from kernwatch.history.runs import Scope
from kernwatch.model.selection import Selection
from kernwatch.report.comparison import ComparisonReport, describe_comparison
from kernwatch.report.records import to_records
from kernwatch.secrecy import redact
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.workloads import load_workloads
from kernwatch.workflows.context import Context
from kernwatch.workflows.import_reports import Report
from kernwatch.workflows.importing import Import, import_files

_GZIP = b"\x1f\x8b"


class UploadTooLarge(InputError):
    """Packed or unpacked."""


def compare_at_commit(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    kind: str,
    sides: tuple[str, str],
    *,
    settings: Settings,
) -> ComparisonReport:
    """`kind` says whether the base and the head in `sides` are `devices` or `variants`."""
    compare = compare_devices if kind == "devices" else compare_variants
    as_of = load_as_of(store, settings)
    comparison = compare(store, scope, selection, commit, sides, settings)
    return describe_comparison(comparison, settings, load_workloads(store), as_of=as_of)


def health(runs: pd.DataFrame, settings: Settings) -> dict[str, Any]:
    """`runs` are all that the store has."""
    now = datetime.now(UTC).replace(tzinfo=None)
    newest = runs.sort_values(["started", "run_key"]).tail(1)
    ages = [int((now - started).total_seconds()) for started in newest["started"]]
    records = to_records(newest[["run", "commit", "device", "started"]].assign(age_seconds=ages))
    silences = stale_alerts(runs, now, settings.alerts)
    return {
        "status": "ok",
        "runs": len(runs),
        "newest": next(iter(records), None),
        "overdue": sorted({alert.device for alert in silences if alert.state == "open"}),
    }


def store_upload(body: bytes, max_bytes: int, context: Context) -> Report:
    """As `kernwatch import` would, but only a run file, plain or gzipped."""
    if body.startswith(_GZIP):
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"The body is a damaged gzip file ({error}). Send it again.") from None
    require_within(max_bytes, len(body))
    # The importer would unpack a second gzip layer, past this limit.
    if body.startswith(_GZIP) or not is_run_file(body[:4096]):
        raise InputError(
            "The body is not a run file. Send one from `kernwatch collect --output` as it is, "
            "with `curl --data-binary @FILE`; other tools' files go through `kernwatch import`."
        )
    imported = import_files(Import([File.in_memory("Run file", body)]), context)
    (report,) = imported.files
    if report.error:
        raise report.error
    if imported.alerts_error:  # The results are stored, and the next reader tries again.
        logging.getLogger(__name__).error(redact(str(imported.alerts_error)))
    return report


def require_within(max_bytes: int, size: int) -> None:
    if size > max_bytes:
        raise UploadTooLarge(
            f"An upload holds {max_bytes >> 20} MiB, packed or unpacked. Send one run at a time, "
            "or use `kernwatch import` on the server."
        )
