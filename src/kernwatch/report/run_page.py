"""One run as an HTML page that needs no other file, no script and no network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
from markupsafe import Markup

from kernwatch.alerts.listing import list_alerts
from kernwatch.history.results import reason_patterns
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert
from kernwatch.model.run import FAILURES, now
from kernwatch.model.workload import ONLY_TRACKED
from kernwatch.report import cells
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.links import alert_url
from kernwatch.report.markdown import left_out_sentence
from kernwatch.report.records import to_records
from kernwatch.report.style import STATUS_NAMES, implementation
from kernwatch.report.templates import png_address, template
from kernwatch.settings import Settings
from kernwatch.store.database import Store

_MOST_ROWS, _MOST_GROUPS = 100, 20
_SIGNS = {
    **dict.fromkeys(("slower", "regression"), "▲"),
    **dict.fromkeys(("faster", "improvement"), "▼"),
    **dict.fromkeys(("broken", "failure"), "✖"),
    **dict.fromkeys(("worse", "codegen"), "◆"),
    "fixed": "✔",
}


@dataclass(frozen=True)
class Chart:
    heading: str
    description: str
    png: bytes

    @property
    def address(self) -> Markup:
        return png_address(self.png)


def run_page(
    store: Store,
    own: pd.DataFrame,
    results: pd.DataFrame,
    comparison: ComparisonReport | None,
    charts: Sequence[Chart],
    settings: Settings,
) -> str:
    """`own` is the run's row of `list_runs`."""
    (run,) = to_records(own)
    statuses = results["status"].mask(results["suspect"].notna(), "suspect")
    return template("run_page.html").render(
        run=run,
        comparison=comparison,
        **_changes(comparison),
        alerts=_alerts(store, run, settings),
        failures=_failures(results),
        statuses=statuses.value_counts().to_dict(),
        charts=charts,
        written=now(),
        most_groups=_MOST_GROUPS,
        signs=_SIGNS,
        status_names=STATUS_NAMES,
        implementation=implementation,
        cells=cells,
        only_tracked=ONLY_TRACKED,
        alert_url=partial(alert_url, settings=settings),
    )


def _changes(comparison: ComparisonReport | None) -> dict[str, Any]:
    if comparison is None:
        return {"mood": "unknown", "rows": [], "changed": 0, "notes": []}
    rows = comparison.rows[comparison.notable]
    mood = "good" if comparison.gate == "passed" else "unknown"
    return {
        "mood": "bad" if comparison.has_regression else mood,
        "rows": to_records(rows.head(_MOST_ROWS)),
        "changed": len(rows),
        "notes": list(filter(None, [*comparison.notes, left_out_sentence(comparison)])),
    }


def _alerts(store: Store, run: dict[str, Any], settings: Settings) -> list[Alert] | None:
    """A pull request has none. That the collector is overdue says nothing of this run."""
    if run["pull_request"] is not None:
        return None
    alerts = list_alerts(
        store, Scope(run["project"], run["branch"], run["device"]), settings=settings
    )
    return [alert for alert in alerts if alert.kind != "stale"]


def _failures(results: pd.DataFrame) -> list[dict[str, Any]]:
    """By reason, the commonest first."""
    failed = results[results["status"].isin([*FAILURES, "invalid"])]
    failed = failed.assign(reason=failed["reason"].fillna("").astype(str))
    groups = failed.groupby(["status", reason_patterns(failed["reason"])], sort=False)
    return [
        {
            "status": status,
            "reason": "The first: " * (rows["reason"].nunique() > 1) + rows["reason"].iloc[0],
            "count": len(rows),
            "kernels": to_records(rows[["problem", "backend", "variant"]].head(3)),
        }
        for (status, _), rows in sorted(groups, key=lambda group: -len(group[1]))
    ]
