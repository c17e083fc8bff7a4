"""The store as DataFrames: what `kernwatch.open_store` gives."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kernwatch.alerts.listing import list_alerts
from kernwatch.errors import InputError, unknown
from kernwatch.history.results import load_results
from kernwatch.history.runs import LATEST, RUN_KEYS, Scope, find_runs, list_runs
from kernwatch.model.selection import SELECTION_KEYS, Selection
from kernwatch.report.records import (
    RESULT_KEYS,
    ROW_KEYS,
    alert_records,
    comparison_record,
    result_records,
    to_records,
)
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.workflows.compare import compare_commits

Filter = str | Iterable[str] | None

_SCOPE_KEYS = ("project", "branch", "device")
_ALERT_COLUMNS = (
    *("id", "kind", "state", "confirmed", "base_commit", "commit", "ratio", "cause", "title"),
    *("url", "kernels"),
)
_DATES = ("date", "commit_date", "started", "finished")
_NUMBERS = ("time_us", "tflops", "base_us", "head_us", "ratio", "noise", "threshold")


class Notebook:
    """Columns are the JSON keys of the command of the same name, and filters are its flags.

    Nothing stays open between calls, so a notebook never holds up the collector.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._settings = settings = load_settings()
        self._store = Store(settings.store_path(Path(path) if path else None))
        if not self._store.exists:
            raise InputError(
                f"There is no store at {self._store.path}. `kernwatch collect` or `kernwatch "
                "import` makes one."
            )

    def __repr__(self) -> str:
        return f"kernwatch.open_store({str(self._store.path)!r})"

    def runs(
        self, *, project: str | None = None, branch: str | None = None, device: str | None = None
    ) -> pd.DataFrame:
        """One row for each run, in the order of history."""
        scope, _ = self._split({"project": project, "branch": branch, "device": device})
        return _frame(to_records(list_runs(self._store, scope)[list(RUN_KEYS)]), RUN_KEYS)

    def results(self, commit: str | None = LATEST, **filters: Filter) -> pd.DataFrame:
        """One row for each kernel and run of a commit; with `commit=None`, of every commit."""
        scope, selection = self._split(filters)
        runs = list_runs(self._store, scope)
        chosen = find_runs(runs, commit) if commit else runs
        rows = load_results(self._store, chosen, selection, detail=True)
        return _frame(result_records(rows), ("problem", "op", *RESULT_KEYS))

    def compare(self, base: str, head: str = LATEST, **filters: Filter) -> pd.DataFrame:
        """One row for each kernel. `.attrs` holds `base`, `head`, `geomean_ratio` and `url`."""
        comparison = compare_commits(
            self._store, *self._split(filters), base, head, settings=self._settings
        )
        record = comparison_record(comparison)
        frame = _frame(record.pop("rows"), ("problem", "op", *ROW_KEYS))
        frame.attrs.update(record)
        return frame

    def alerts(self, *, all: bool = False, **filters: Filter) -> pd.DataFrame:
        """One row for each open or acknowledged alert; `all=True` adds the rest."""
        self._store.require_history()
        found = list_alerts(
            self._store, *self._split(filters), settings=self._settings, include_closed=all
        )
        return _frame(alert_records(self._store, found, settings=self._settings), _ALERT_COLUMNS)

    def _split(self, filters: dict[str, Any]) -> tuple[Scope, Selection]:
        known = (*_SCOPE_KEYS, *SELECTION_KEYS)
        if odd := sorted(set(filters) - set(known)):
            raise unknown("filter", odd[0], known)
        chosen: dict[str, Any] = {
            key: [value] if isinstance(value, str) else value
            for key, value in filters.items()
            if key in SELECTION_KEYS
        }
        scope = Scope(*map(filters.get, _SCOPE_KEYS)).with_default_project(self._settings.project)
        return scope, Selection.parse(**chosen)


def _frame(records: list[dict[str, Any]], columns_if_empty: Sequence[str]) -> pd.DataFrame:
    frame = pd.DataFrame(records) if records else pd.DataFrame(columns=columns_if_empty)
    for column in frame.columns.intersection(_DATES):
        frame[column] = pd.to_datetime(frame[column], utc=True, format="ISO8601")
    return frame.astype(dict.fromkeys(frame.columns.intersection(_NUMBERS), float))
