"""What the reading routes answer: the JSON of the commands, for the parameters of the pages."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from kernwatch.errors import InputError
from kernwatch.model.alert import KINDS, STATES, VERDICTS
from kernwatch.model.selection import SELECTION_KEYS
from kernwatch.query.alerts import alert_records, get_alert, list_alerts
from kernwatch.query.compare import comparison_record
from kernwatch.query.records import to_records
from kernwatch.query.results import commit_results, result_records
from kernwatch.query.staleness import stale_alerts
from kernwatch.settings import load_settings
from kernwatch.web import compare_sides
from kernwatch.web.view import SCOPE_KEYS, View

_FILTERS = (*SCOPE_KEYS, *SELECTION_KEYS)
_SWITCH = {"1": True, "true": True, "0": False, "false": False}


class Question(NamedTuple):
    answer: Callable[[View], Any]
    parameters: tuple[str, ...] = ()


def _results(view: View) -> list[dict[str, Any]]:
    commit, best = view.get("commit"), _is_on(view, "best")
    _, rows = commit_results(view.store, view.scope, view.selection, commit, best=best)
    return result_records(rows)


def _compare(view: View) -> dict[str, Any]:
    verdict = view.get("verdict") and view.one_of("verdict", ("all", *VERDICTS), "all")
    comparison = compare_sides.load(view)
    if comparison is None:
        raise InputError("There is no baseline: nothing was measured before the head.")
    record = comparison_record(comparison)
    rows = [row for row in record["rows"] if verdict in (None, "all", row["verdict"])]
    return record | {"rows": rows}


def _alerts(view: View) -> list[dict[str, Any]]:
    if alert_id := view.get("id"):
        return alert_records(view.store, [get_alert(view.store, alert_id)])
    state = view.get("state") and view.one_of("state", ("all", *STATES), "all")
    kind = view.get("kind") and view.one_of("kind", KINDS, "")
    closed = _is_on(view, "all") or bool(state)
    alerts = list_alerts(view.store, view.scope, view.selection, include_closed=closed)
    chosen = [a for a in alerts if state in (None, "all", a.state) and kind in (None, a.kind)]
    return alert_records(view.store, chosen)


def _health(view: View) -> dict[str, Any]:
    runs, now = view.all_runs, datetime.now(UTC).replace(tzinfo=None)
    newest = runs.sort_values(["started", "run_key"]).tail(1)
    newest = newest.assign(
        age_seconds=[int((now - at).total_seconds()) for at in newest["started"]]
    )
    records = to_records(newest[["run", "commit", "device", "started", "age_seconds"]])
    silences = stale_alerts(runs, now, load_settings().alerts)
    return {
        "status": "ok",
        "runs": len(runs),
        "newest": next(iter(records), None),
        "overdue": sorted({alert.device for alert in silences if alert.state == "open"}),
    }


def _is_on(view: View, name: str) -> bool:
    return _SWITCH[view.one_of(name, _SWITCH, "0")]


QUESTIONS = {
    "results": Question(_results, (*_FILTERS, "commit", "best")),
    "compare": Question(_compare, (*_FILTERS, *compare_sides.PARAMETERS, "verdict")),
    "alerts": Question(_alerts, (*_FILTERS, "id", "all", "state", "kind")),
    "health": Question(_health),
}
