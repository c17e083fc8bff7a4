"""The JSON of `kernwatch alerts` and of /api/alerts."""

from datetime import UTC, datetime
from typing import Any

import pandas as pd

from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.listing import alert_kernels
from kernwatch.model.alert import Alert
from kernwatch.model.run import iso
from kernwatch.report.issue import issue_url
from kernwatch.report.links import alert_url, reproduce_alert
from kernwatch.report.records import row_records
from kernwatch.report.suspects import suspect_records
from kernwatch.settings import Settings
from kernwatch.store.commits import timestamp
from kernwatch.store.database import Store

_ALERT_KEYS = (
    *("id", "kind", "state", "confirmed", "base_commit", "commit", "ratio", "cause", "title"),
    *("project", "branch", "device", "date", "time_lost_us", "changed", "evidence", "explanation"),
    "metric",
)


def since_dates(alerts: list[Alert], runs: pd.DataFrame) -> list[datetime]:
    """Of each alert's commit if it blames commits, and else of its run. In UTC, with no zone."""
    runs = runs[runs["run"].isin([a.run for a in alerts if a.blames_commits or a.bisected])]
    dates = dict(zip(runs["run"], runs["commit_date"], strict=True))
    return [
        dates[alert.run].to_pydatetime()
        if alert.run in dates and (alert.blames_commits or alert.bisected)
        else timestamp(alert.date)
        for alert in alerts
    ]


def alert_records(store: Store, alerts: list[Alert], *, settings: Settings) -> list[dict[str, Any]]:
    rows = alert_kernels(store, alerts, settings=settings)
    by_alert = dict(list(rows.groupby("alert", sort=False)))
    records = []
    runs = current_alerts(store, settings=settings).history.runs
    for alert, since in zip(alerts, since_dates(alerts, runs), strict=True):
        kernels = by_alert.get(alert.id, rows[:0])
        records.append(
            {key: getattr(alert, key) for key in _ALERT_KEYS}
            | {
                "url": alert_url(alert, settings=settings),
                "since": iso(since.replace(tzinfo=UTC, microsecond=0)),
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
