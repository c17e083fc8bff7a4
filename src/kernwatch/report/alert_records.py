"""The JSON of `kernwatch alerts` and of /api/alerts."""

from typing import Any

from kernwatch.alerts.listing import alert_kernels
from kernwatch.model.alert import Alert
from kernwatch.report.issue import issue_url
from kernwatch.report.links import alert_url, reproduce_alert
from kernwatch.report.records import row_records
from kernwatch.report.suspects import suspect_records
from kernwatch.settings import Settings
from kernwatch.store.database import Store

_ALERT_KEYS = (
    *("id", "kind", "state", "confirmed", "base_commit", "commit", "ratio", "cause", "title"),
    *("project", "branch", "device", "date", "time_lost_us", "changed", "evidence", "explanation"),
    "metric",
)


def alert_records(store: Store, alerts: list[Alert], *, settings: Settings) -> list[dict[str, Any]]:
    rows = alert_kernels(store, alerts, settings=settings)
    by_alert = dict(list(rows.groupby("alert", sort=False)))
    records = []
    for alert in alerts:
        kernels = by_alert.get(alert.id, rows[:0])
        records.append(
            {key: getattr(alert, key) for key in _ALERT_KEYS}
            | {
                "url": alert_url(alert, settings=settings),
                "reproduce": reproduce_alert(kernels),
                "note": alert.note or None,
                "link": alert.link or None,
                "workloads": list(map(vars, alert.workloads)),
                "kernels": row_records(kernels, "recovered", "calls"),
                "owner": alert.owner or None,
                "owners": alert.owners,
                "assignee": alert.assignee or None,
                "suspects": suspect_records(alert),
                "suspect_count": alert.suspect_count,
                "bisected": bool(alert.bisected),
                "issue_url": issue_url(alert, kernels),
            }
        )
    return records
