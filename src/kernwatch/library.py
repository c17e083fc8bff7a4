"""The commands as Python functions: keywords in, DataFrames out."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
import pandas as pd

from kernwatch.alerts.listing import all_decisions
from kernwatch.alerts.people import People
from kernwatch.errors import InputError, JobError, unknown
from kernwatch.formats.foreign.sheet import Hints
from kernwatch.history.references import load_references
from kernwatch.history.results import load_results
from kernwatch.history.runs import LATEST, RUN_KEYS, Scope, list_runs
from kernwatch.model.alert import Triage
from kernwatch.model.metric import TIME
from kernwatch.model.owners import NOBODY
from kernwatch.model.selection import Selection
from kernwatch.model.workload import WorkloadCost
from kernwatch.report import records
from kernwatch.report.comparison import ComparisonReport
from kernwatch.runner import timings
from kernwatch.runner.progress import Progress
from kernwatch.secrecy import redact
from kernwatch.settings import checkout_proposal, load_settings
from kernwatch.store.database import Store
from kernwatch.workflows import ab as trying
from kernwatch.workflows import alerts as alerting
from kernwatch.workflows import amend as amending
from kernwatch.workflows import collect as collecting
from kernwatch.workflows import compare as comparing
from kernwatch.workflows import import_reports, importing, maintain, workloads
from kernwatch.workflows.context import Context

PathLike = str | os.PathLike[str]
Filter = str | Iterable[str] | None

# Fields of requests that only kernwatch itself sets.
_NOT_FLAGS = ("origin", "lenient", "likely_backend", "workloads")
# Flags whose text may be a number, or a list of them.
_SPELT_WITH_NUMBERS = ("gpus", "time_budget")
_ALERT_COLUMNS = (
    *("id", "kind", "state", "confirmed", "base_commit", "commit", "ratio", "cause", "title"),
    *("url", "kernels", "metric", "workloads", "owner", "assignee", "suspects", "issue_url"),
)
_DATES = ("date", "commit_date", "started", "finished", "time")
_NUMBERS = (
    *("time_us", "tflops", "base_us", "head_us", "ratio", "noise", "threshold"),
    *("base_value", "head_value", "threshold_value", "ratio_low", "ratio_high"),
)


def collect(*, db: PathLike | None = None, **flags: Any) -> pd.DataFrame:
    """Builds, checks, times and stores kernels. One row for each kernel and run."""
    timings.restart()
    context = _context(db)
    (request,) = _parse(context, "flag", flags, collecting.Collect)
    collected = collecting.collect(replace(request, origin="kernwatch.collect"), context)
    if collected.error:
        raise JobError(collected.error)
    store = context.open_store(for_reading=True)
    runs = list_runs(store, Scope())
    own = runs[runs["run"].isin([run.id for run in collected.runs])]
    return _results_frame(load_results(store, own, Selection(), detail=True))


def import_files(
    *paths: PathLike | Iterable[PathLike],
    db: PathLike | None = None,
    dry_run: bool = False,
    replace: bool = False,
    repo: PathLike | None = None,
    **flags: Any,
) -> pd.DataFrame:
    """Stores run files and other tools' results. One row for each file.

    If it refuses a row or a file, it stores the rest and then raises `InputError`.
    """
    context = _context(db)
    (hints,) = _parse(context, "flag", flags, Hints)
    sources = [path for some in paths for path in _convert("paths", some, list[str])]
    if not sources:
        raise InputError("Give at least one file, folder or URL to import.")
    request = importing.Import(sources, hints, dry_run, replace, Path(repo) if repo else None)
    imported = importing.import_files(request, context)
    for remark in import_reports.remarks(imported.files):
        context.say(remark)
    imported.require_success()
    read = [report.record() for report in imported.files if not report.skipped]
    return _frame(read, import_reports.Report("").record())


def compare(
    base: PathLike,
    head: PathLike = LATEST,
    *,
    db: PathLike | None = None,
    metric: str = TIME.name,
    **filters: Filter,
) -> pd.DataFrame:
    """Compares two commits, or two result files with no store. One row for each kernel.

    `.attrs` holds the other JSON keys, such as `verdict`, `gate`, `geomean_ratio` and `url`.
    `metric` compares another number than the time, such as `binary_bytes`.
    """
    base, head = _text("base", base), _text("head", head)
    return _compare(base, head, metric, filters, _context(db, base, head))


def ab(*, db: PathLike | None = None, **flags: Any) -> pd.DataFrame:
    """Compares two set-ups here and now, with the result of `compare`.

    `base` and `head` are dictionaries, as in `head={"iree": "3.13.0"}`.
    """
    (request,) = _parse(context := _context(db), "flag", flags, trying.Ab)
    return _comparison_frame(trying.ab(request, context))


def open_store(path: PathLike | None = None) -> "StoreClient":
    """A store to query, triage and correct; by default, the one that the commands use."""
    context = _context(path)
    if not context.store_path.exists():
        raise InputError(
            f"There is no store at {context.store_path}. `kernwatch collect` or `kernwatch "
            "import` makes one."
        )
    # The working directory may change while this is in use.
    return StoreClient(Context(context.settings, context.store_path.absolute(), context.progress))


class StoreClient:
    """Nothing stays open between calls, so a notebook never holds up the collector."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __repr__(self) -> str:
        return f"kernwatch.open_store({str(self._context.db)!r})"

    def _whole_store(self) -> Store:
        """A command warns of a lost history, but a call has nowhere to."""
        store = self._context.open_store(for_reading=True)
        store.require_history()
        return store

    def runs(
        self, *, project: str | None = None, branch: str | None = None, device: str | None = None
    ) -> pd.DataFrame:
        """One row for each run, in the order of history."""
        scope, _ = _filters(self._context, project=project, branch=branch, device=device)
        store = self._whole_store()
        runs = amending.with_amendments(store, list_runs(store, scope)[list(RUN_KEYS)])
        return _frame(records.to_records(runs), runs.columns)

    def results(self, commit: str | None = LATEST, **filters: Filter) -> pd.DataFrame:
        """One row for each kernel and run of a commit; with `commit=None`, of every commit."""
        scope, selection = _filters(self._context, **filters)
        store = self._whole_store()
        if commit:
            chosen = load_references(store, self._context.settings).find(
                scope, _text("commit", commit)
            )
        else:
            chosen = list_runs(store, scope)
        return _results_frame(load_results(store, chosen, selection, detail=True))

    def compare(
        self, base: str, head: str = LATEST, *, metric: str = TIME.name, **filters: Filter
    ) -> pd.DataFrame:
        """As `kernwatch.compare`, on this store."""
        return _compare(_text("base", base), _text("head", head), metric, filters, self._context)

    def alerts(
        self,
        *,
        all: bool = False,
        owner: Filter = None,
        unowned: bool = False,
        assignee: Filter = None,
        **filters: Filter,
    ) -> pd.DataFrame:
        """One row for each open or acknowledged alert; `all=True` adds the rest."""
        (people,) = _parse(self._context, "filter", {"owner": owner, "assignee": assignee}, People)
        people = replace(people, owner=(*people.owner, *[NOBODY] * unowned))
        request = alerting.ListAlerts(*_filters(self._context, **filters), all, people)
        return _frame(alerting.alerts(request, self._context), _ALERT_COLUMNS)

    def workload_cost(
        self, name: str, commit: str | None = None, **filters: Filter
    ) -> pd.DataFrame:
        """One row for each device and backend; by default at the last commit that ran it."""
        (scope,) = _parse(self._context, "filter", filters, Scope)
        self._whole_store()
        costs = workloads.workload_cost(_text("name", name), scope, commit, self._context)
        return _frame(list(map(vars, costs)), (field.name for field in fields(WorkloadCost)))

    def triage(
        self,
        alert: str,
        state: str | None = None,
        *,
        note: str | None = None,
        link: str | None = None,
        by: str | None = None,
        assign: str | None = None,
    ) -> pd.DataFrame:
        """Decides or assigns. One row for each decision about that alert, the oldest first."""
        _, decisions = alerting.triage(
            _text("alert", alert),
            _convert("state", state, str | None),
            self._context,
            note=_text("note", note or ""),
            link=_text("link", link or ""),
            by=_text("by", by or ""),
            assignee=_convert("assign", assign, str | None),
        )
        return _decisions_frame(decisions)

    def decisions(self) -> pd.DataFrame:
        """One row for each decision about any alert, the oldest first."""
        return _decisions_frame(all_decisions(self._whole_store()))

    def amend(self, run: str, **flags: Any) -> pd.DataFrame:
        """Corrects a run's labels. One row for each label, with `before` and `after`."""
        (request,) = _parse(
            self._context, "flag", flags | {"run": _text("run", run)}, amending.Amend
        )
        return pd.DataFrame(amending.amend(request, self._context).records())

    def hide(self, run: str, reason: str = "") -> str:
        """Takes a bad run out of results, comparisons and alerts, and returns its id."""
        return maintain.hide(_text("run", run), _text("reason", reason), self._context).run

    def unhide(self, run: str) -> str:
        """Brings a hidden run back, and returns its id."""
        return maintain.unhide(_text("run", run), self._context).run


class _LoggedProgress(Progress):
    def say(self, message: str) -> None:
        # Python prints this level unasked, and some of these lines are warnings.
        logging.getLogger("kernwatch").warning(redact(message))


def _context(db: PathLike | None, *sides: str) -> Context:
    settings = load_settings(checkout_proposal(*sides)) if sides else load_settings()
    return Context(settings, Path(db) if db else None, _LoggedProgress())


def _compare(
    base: str, head: str, metric: str, filters: dict[str, Filter], context: Context
) -> pd.DataFrame:
    scope, selection = _parse(context, "filter", filters, Scope, Selection)
    request = comparing.Compare(base, head, None, scope, selection, _text("metric", metric))
    return _comparison_frame(comparing.compare(request, context))


def _comparison_frame(comparison: ComparisonReport) -> pd.DataFrame:
    record = records.comparison_record(comparison)
    frame = _frame(record.pop("rows"), ("problem", "op", *records.ROW_KEYS))
    frame.attrs.update(record)
    return frame


def _filters(context: Context, **filters: Filter) -> tuple[Scope, Selection]:
    scope, selection = _parse(context, "filter", filters, Scope, Selection)
    return scope.with_default_project(context.settings.project), selection


def _parse(context: Context, noun: str, given: dict[str, Any], *requests: type) -> list[Any]:
    """Makes each request, and the groups of options in it, from keywords named as the fields."""
    known: list[str] = []

    def make(request: type) -> Any:
        values = {}
        for name, kind in get_type_hints(request).items():
            if isinstance(kind, type) and is_dataclass(kind):
                values[name] = make(kind)
            elif name not in _NOT_FLAGS:
                known.append(name)
                if given.get(name) is not None:
                    values[name] = _convert(name, given[name], kind)
        if request is Selection:
            return context.resolved(Selection.parse(**values))
        return request(**values)

    made = [make(request) for request in requests]
    if odd := sorted(given.keys() - known):
        raise unknown(noun, odd[0], known)
    return made


def _convert(name: str, value: Any, kind: Any) -> Any:
    """A flag that may be repeated takes one value, any collection, or a mapping for `KEY=VALUE`."""
    kinds = {kind, *get_args(kind)}
    if isinstance(value, Mapping):
        value = [f"{key}={_plain(one)}" for key, one in value.items()]
    several = isinstance(value, Iterable) and not isinstance(value, str)
    value = list(map(_plain, value)) if several else _plain(value)
    if kinds & {list[str], tuple[str, ...], tuple[Path, ...]}:
        value = value if several else [value]
        if not value and get_origin(kind) is tuple:
            raise InputError(f"{name} is empty. Name at least one, or give None for no filter.")
    elif name in _SPELT_WITH_NUMBERS:
        value = ",".join(map(str, value if several else [value]))
    choices = [one for own in kinds if get_origin(own) is Literal for one in get_args(own)]
    if choices and value not in choices:
        raise unknown(name, str(value), choices)
    try:
        return msgspec.convert(value, kind, dec_hook=lambda path_type, text: path_type(text))
    except msgspec.ValidationError as error:
        raise InputError(f"{name} is not valid: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.isoformat() if isinstance(value, date) else value


def _text(name: str, value: object) -> str:
    return str(_convert(name, value, str))


def _frame(rows: list[dict[str, Any]], columns_if_empty: Iterable[str]) -> pd.DataFrame:
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=list(columns_if_empty))
    for column in frame.columns.intersection(_DATES):
        frame[column] = pd.to_datetime(frame[column], utc=True, format="ISO8601")
    return frame.astype(dict.fromkeys(frame.columns.intersection(_NUMBERS), float))


def _results_frame(results: pd.DataFrame) -> pd.DataFrame:
    return _frame(records.result_records(results), ("problem", "op", *records.RESULT_KEYS))


def _decisions_frame(decisions: Sequence[Triage]) -> pd.DataFrame:
    return _frame([vars(one) for one in decisions], (field.name for field in fields(Triage)))
