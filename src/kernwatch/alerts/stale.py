"""Alerts for a collector that is overdue. They depend on the clock, so they are not stored."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pandas as pd

from kernwatch.history.runs import main_branches
from kernwatch.model.alert import Alert, AlertSettings
from kernwatch.model.kernel import digest
from kernwatch.model.metric import format_duration
from kernwatch.model.run import iso

MIN_DAYS = 5
"""On how many days a device must have had results before it is taken to have a schedule."""
_RECENT = 20


def stale_alerts(runs: pd.DataFrame, now: datetime, settings: AlertSettings) -> Iterator[Alert]:
    """One for each gap on a main branch. Those that a later run ended are `recovered`."""
    for _, own in _runs_with_results(runs).groupby(["project", "device"]):
        days = own[~own["at"].dt.floor("D").duplicated(keep="last")]
        seconds = days["at"].diff().dt.total_seconds().rolling(_RECENT, min_periods=MIN_DAYS - 1)
        # A schedule that pauses at weekends is not overdue on Sunday.
        limits = (1.5 * seconds.quantile(0.85, interpolation="lower")).clip(lower=36 * 3600)
        if settings.overdue_hours:
            limits[:] = settings.overdue_hours * 3600
        ends = days["at"].shift(-1)
        gaps = (ends.fillna(now) - days["at"]).dt.total_seconds()
        for index in days.index[gaps > limits]:
            gap = timedelta(seconds=gaps[index])
            yield _alert(days.loc[index], gap, limits[index], pd.notna(ends[index]))


def filled_gap(runs: pd.DataFrame, alert_id: str) -> Alert | None:
    """For an id that is no longer listed, since runs that arrived late have filled its gap."""
    runs = _runs_with_results(runs)
    ids = map(_id, runs["project"], runs["device"], runs["run"])
    found = runs.loc[[name == alert_id.strip().lower() for name in ids]]
    if found.empty:
        return None
    last = found.iloc[0]
    title = f"The results from {last['device']} are no longer overdue"
    why = (
        f"Closed: none had arrived after the run of {last['at']:%Y-%m-%d %H:%M} UTC, but runs "
        "that were stored later have filled the gap."
    )
    return _after(last, "recovered", title, why)


def _runs_with_results(runs: pd.DataFrame) -> pd.DataFrame:
    runs = main_branches(runs[(runs["ok"] > 0) | (runs["kind"] == "built")])
    # A backfill measures old commits today; an import brings old measurements today.
    runs = runs.assign(at=runs["date"].where(runs["kind"] == "imported", runs["started"]))
    return runs.sort_values(["at", "run_key"])


def _id(project: str, device: str, run: str) -> str:
    return digest("stale", project, device, run)[:10]


def _alert(last: pd.Series, gap: timedelta, limit: float, ended: bool) -> Alert:
    title = f"No results from {last['device']} for {format_duration(gap.total_seconds())}"
    why = (
        f"Its last run with results was at {last['at']:%Y-%m-%d %H:%M} UTC, and the next was "
        f"due within {format_duration(limit)}. Check the collector's schedule and its log."
    )
    return _after(last, "recovered" if ended else "open", title, why)


def _after(last: pd.Series, state: str, title: str, evidence: str) -> Alert:
    return Alert(
        id=_id(last["project"], last["device"], last["run"]),
        kind="stale",
        state=state,
        confirmed=True,
        cause="unknown",
        title=title,
        evidence=[evidence],
        project=last["project"],
        branch=last["branch"],
        device=last["device"],
        base_commit=last["commit"],
        commit=last["commit"],
        base_run=last["run"],
        run=last["run"],
        date=iso(last["at"].to_pydatetime().replace(tzinfo=UTC, microsecond=0)),
    )
