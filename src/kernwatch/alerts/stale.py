"""Alerts for a collector that is overdue. They depend on the clock, so they are not cached."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pandas as pd

from kernwatch.history.runs import main_branches
from kernwatch.model.alert import ACTIVE_STATES, Alert, Triage
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.kernel import digest
from kernwatch.model.metric import format_duration
from kernwatch.model.run import iso

MIN_DAYS = 5
"""On how many days a device must have had results before it is taken to have a schedule."""
_RECENT = 20


def stale_alerts(
    runs: pd.DataFrame, now: datetime, settings: AlertSettings, decisions: Iterable[Triage] = ()
) -> Iterator[Alert]:
    """One for each gap between runs of a main branch. Those that a run ended are `recovered`."""
    newest = {decision.alert: decision for decision in decisions}
    for _, own in _runs_with_results(runs).groupby(["project", "device"]):
        # The schedule is learnt from days, so that a burst of runs does not pass for one.
        days = own["at"][~own["at"].dt.floor("D").duplicated(keep="last")]
        seconds = days.diff().dt.total_seconds().rolling(_RECENT, min_periods=MIN_DAYS - 1)
        # A schedule that pauses at weekends is not overdue on Sunday.
        limits = (1.5 * seconds.quantile(0.85, interpolation="lower")).clip(lower=36 * 3600)
        limits = limits.reindex(own.index)
        if settings.overdue_hours:
            limits[:] = settings.overdue_hours * 3600
        ends = own["at"].shift(-1)
        gaps = (ends.fillna(now) - own["at"]).dt.total_seconds()
        for index in own.index[gaps > limits]:
            gap, limit = timedelta(seconds=gaps[index]), limits[index]
            alert = _alert(own.loc[index], gap, limit, pd.notna(ends[index]))
            yield _decided(alert, newest[alert.id], now, limit) if alert.id in newest else alert


def _decided(alert: Alert, decision: Triage, now: datetime, limit: float) -> Alert:
    """After a fix, the next run is due within the usual time."""
    alert = replace(alert, note=decision.note, link=decision.link)
    if alert.state == "recovered":
        return alert if decision.state in ACTIVE_STATES else replace(alert, state=decision.state)
    waited = now.replace(tzinfo=UTC) - datetime.fromisoformat(decision.time)
    if decision.state == "fixed" and waited.total_seconds() > limit:
        again = f"Open again: it was marked fixed on {decision.time[:10]}, but no run has come."
        return replace(alert, remark=again, evidence=[*alert.evidence, again])
    return replace(alert, state=decision.state)


def possible_ids(runs: pd.DataFrame) -> set[str]:
    """Of the gap after each run, whether or not there was one."""
    return set(map(_id, runs["project"], runs["device"], runs["run"]))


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


def end_of_gap(runs: pd.DataFrame, alert: Alert) -> datetime | None:
    """When results came again. In UTC, with no zone."""
    runs = _runs_with_results(runs)
    own = runs[(runs["project"] == alert.project) & (runs["device"] == alert.device)]
    after = own["at"][own["run"].shift() == alert.run]
    return after.iloc[0].to_pydatetime() if len(after) else None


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
        recovered_at=last["commit"] if state == "recovered" else None,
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
