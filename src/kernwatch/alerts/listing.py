"""Alerts, always up to date with everything stored, and their triage."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from kernwatch.alerts.update import current_alerts, update_alerts
from kernwatch.alerts.wording import outcome
from kernwatch.analysis.cause import MACHINE_TITLE, NO_HASH, UNCONFIRMED
from kernwatch.errors import InputError, unknown
from kernwatch.history.compare import row_records
from kernwatch.history.lines import main_branches
from kernwatch.history.results import select_rows
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import (
    ACTIVE_STATES,
    KINDS,
    TRIAGE_STATES,
    Alert,
    AlertSettings,
    Confirmation,
    Triage,
)
from kernwatch.model.kernel import digest
from kernwatch.model.metric import format_duration
from kernwatch.model.run import iso, now
from kernwatch.model.selection import Selection
from kernwatch.report.links import build_command, page_url, reproduce_command
from kernwatch.settings import Settings, load_settings
from kernwatch.store import events
from kernwatch.store.database import Store
from kernwatch.store.events import read_confirmations, read_hidden_names


def with_confirmations(alert: Alert, tries: Sequence[Confirmation], last_run_key: int) -> Alert:
    """The newest try that settled anything stands. `last_run_key` is of the alert's branch."""
    # Clearing two binaries says nothing of another two, should the alert's range have moved.
    tries = [one for one in tries if one.cause == "code" or one.run == alert.run]
    if not tries:
        return alert
    found = next((one for one in reversed(tries) if one.cause != "unknown"), tries[-1])
    told = [f"Run again at {found.time[:16].replace('T', ' ')} UTC: {outcome(found.cause)}."]
    told += found.evidence
    if found.cause == "unknown":
        return replace(alert, evidence=[*alert.evidence, *told])
    lasts = alert.state == "open" and alert.confirmed and last_run_key > found.last_run_key
    if found.cause == "noise" and lasts:
        return replace(alert, evidence=[*alert.evidence, *told, "Later runs show the move again."])
    kept = [line for line in alert.evidence if line not in (UNCONFIRMED, NO_HASH)]
    title = alert.title.removeprefix(MACHINE_TITLE)
    moved = "regression" if (alert.ratio or 1) > 1 else "improvement"
    return replace(
        alert,
        kind="machine" if found.cause == "machine" else moved,
        title=MACHINE_TITLE + title if found.cause == "machine" else title,
        state="recovered" if found.cause == "noise" else alert.state,
        confirmed=found.cause != "noise",
        cause=found.cause,
        evidence=[*told, *kept],
        blames_commits=found.cause == "code" and (alert.blames_commits or _only_commits(alert)),
    )


def _only_commits(alert: Alert) -> bool:
    """Whether nothing but the project's commits can have changed the code."""
    harmless = (alert.project.lower(), "driver ", "the card")
    own = all(part.lower().startswith(harmless) for part in alert.changed)
    return own and alert.base_commit != alert.commit


# Alerts for a collector that has gone quiet. They depend on the clock, so they are not stored.


MIN_DAYS = 5
"""On how many days a device must have had results before it is taken to have a schedule."""
_RECENT = 20


def stale_alerts(runs: pd.DataFrame, now: datetime, settings: AlertSettings) -> Iterator[Alert]:
    """One for each silence on a main branch. Those that a later run ended are `recovered`."""
    for _, own in _signs_of_life(runs).groupby(["project", "device"]):
        days = own[~own["at"].dt.floor("D").duplicated(keep="last")]
        seconds = days["at"].diff().dt.total_seconds().rolling(_RECENT, min_periods=MIN_DAYS - 1)
        # A schedule that rests at weekends is not overdue on Sunday.
        limits = (1.5 * seconds.quantile(0.85, interpolation="lower")).clip(lower=36 * 3600)
        if settings.overdue_hours:
            limits[:] = settings.overdue_hours * 3600
        ends = days["at"].shift(-1)
        silences = (ends.fillna(now) - days["at"]).dt.total_seconds()
        for index in days.index[silences > limits]:
            silence = timedelta(seconds=silences[index])
            yield _alert(days.loc[index], silence, limits[index], pd.notna(ends[index]))


def filled_silence(runs: pd.DataFrame, alert_id: str) -> Alert | None:
    """For an id that is no longer listed, since runs that arrived late have filled its gap."""
    runs = _signs_of_life(runs)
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


def _signs_of_life(runs: pd.DataFrame) -> pd.DataFrame:
    runs = main_branches(runs[(runs["ok"] > 0) | (runs["kind"] == "built")])
    # A backfill measures old commits today; an import brings old measurements today.
    runs = runs.assign(at=runs["date"].where(runs["kind"] == "imported", runs["started"]))
    return runs.sort_values(["at", "run_key"])


def _id(project: str, device: str, run: str) -> str:
    return digest("stale", project, device, run)[:10]


def _alert(last: pd.Series, silence: timedelta, limit: float, ended: bool) -> Alert:
    title = f"No results from {last['device']} for {format_duration(silence.total_seconds())}"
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


__all__ = [
    "alert_kernels",
    "alert_records",
    "alert_url",
    "follow_ups",
    "get_alert",
    "list_alerts",
    "outcome",
    "reproduce_alert",
    "selected_kernels",
    "set_triage",
    "triage_history",
    "triage_records",
    "update_alerts",
]

MAX_NOTE = 10_000
MAX_LINK = 2_000
_HIDDEN = "Closed: a run that it rests on is hidden."
_JSON_KEYS = (
    *("id", "kind", "state", "confirmed", "base_commit", "commit", "ratio", "cause", "title"),
    *("project", "branch", "device", "date", "time_lost_us", "changed", "evidence", "explanation"),
)


def list_alerts(
    store: Store,
    scope: Scope,
    selection: Selection | None = None,
    *,
    settings: Settings | None = None,
    include_closed: bool = False,
    every_branch: bool = False,
    today: datetime | None = None,
) -> list[Alert]:
    """Open and acknowledged alerts first, by kind and then by time lost.

    Unless `scope` names a branch, these are the alerts of each project's main branch.
    """
    runs = list_runs(store, scope)
    if not (scope.branch or every_branch):
        runs = main_branches(runs)
    places = set(runs[["project", "branch", "device"]].itertuples(index=False, name=None))
    every = _with_states(store, today, settings)
    alerts = [
        alert
        for alert in every.values()
        if (alert.project, alert.branch, alert.device) in places
        and (include_closed or alert.state in ACTIVE_STATES)
        and not alert.merged_into
        and _HIDDEN not in alert.evidence
        and (alert.undoes not in every or every[alert.undoes].state == "accepted")
    ]
    if selection and selection != Selection():
        selected = set(
            select_rows(alert_kernels(store, alerts, settings=settings), selection)["alert"]
        )
        alerts = [alert for alert in alerts if alert.id in selected or alert.kind == "stale"]
    return sorted(alerts, key=_rank)


def get_alert(store: Store, alert_id: str, *, settings: Settings | None = None) -> Alert:
    """By its id or a unique start of it. The id of an alert that was merged gives its heir."""
    every, wanted = _with_states(store, None, settings), alert_id.strip().lower()
    matches = [name for name in every if wanted and name.startswith(wanted)]
    if len(matches) > 1:
        listing = ", ".join(sorted(matches)[:12])
        raise InputError(f"{alert_id} fits several alerts: {listing}. Give more of the id.")
    if not matches:
        if silence := filled_silence(list_runs(store, Scope()), alert_id):
            return silence
        raise unknown("alert", alert_id, every)
    alert = every[matches[0]]
    while alert.merged_into:
        alert = every[alert.merged_into]
    return alert


def alert_kernels(
    store: Store, alerts: list[Alert], *, settings: Settings | None = None
) -> pd.DataFrame:
    """The kernels of these alerts, the most time lost first.

    The columns are `alert` (its id), `recovered`, problem, op, dtype, tags and `compare.ROW_KEYS`.
    `base_us` and `head_us` are the levels on the two sides.
    """
    rows = current_alerts(store, settings=settings).kernels
    causes = {alert.id: alert.cause for alert in alerts}
    rows = rows[rows["alert"].isin(causes)].reset_index(drop=True)
    return rows.assign(cause=rows["alert"].map(causes))


def selected_kernels(
    store: Store, alert: Alert, selection: Selection, *, settings: Settings | None = None
) -> pd.DataFrame:
    """At least one."""
    rows = select_rows(alert_kernels(store, [alert], settings=settings), selection)
    if rows.empty:
        where = " in this selection" * (selection != Selection())
        raise InputError(f"The alert {alert.id} has no kernel{where}.")
    return rows


def alert_url(alert: Alert, *, settings: Settings | None = None) -> str:
    return page_url("alerts", {"id": alert.id}, settings=settings)


def reproduce_alert(kernels: pd.DataFrame) -> str | None:
    """The command that runs the worst of an alert's kernels again."""
    if kernels.empty:
        return None
    row = kernels.iloc[0]
    # A run that only builds has its target as its device.
    if pd.isna(row.clock) and re.fullmatch(r"cpu|gfx\w+|sm_\d+", row.device):
        return build_command(row.problem, row.backend, row.variant, row.device)
    return reproduce_command(row.problem, row.backend, row.variant, on_cpu=row.on_cpu)


def follow_ups(store: Store, alert: Alert, *, settings: Settings | None = None) -> dict[str, str]:
    """The commands that take an alert further, each under what it does."""
    runs = list_runs(store, Scope())
    if alert.kind == "stale" or (runs.loc[runs["run"] == alert.run, "kind"] == "imported").any():
        return {}
    commands = {}
    if alert.ratio:
        commands["To prove it on the card"] = f"kernwatch confirm {alert.id}"
    if alert.blames_commits:
        worse = alert_kernels(store, [alert], settings=settings)["worse_code"].dropna()
        statistic = f" --codegen {worse.iloc[0]}" if len(worse) else ""
        commands["To find its commit"] = f"kernwatch bisect --alert {alert.id}{statistic}"
    if alert.cause == "code":
        commands["To report it"] = f"kernwatch diff {alert.id} --bundle {alert.id}.zip"
    return commands


def alert_records(
    store: Store, alerts: list[Alert], *, settings: Settings | None = None
) -> list[dict[str, Any]]:
    """The JSON of `kernwatch alerts`."""
    rows = alert_kernels(store, alerts, settings=settings)
    by_alert = dict(list(rows.groupby("alert", sort=False)))
    decisions = {decision.alert: decision for decision in triage_history(store)}
    records = []
    for alert in alerts:
        kernels, decision = by_alert.get(alert.id, rows[:0]), decisions.get(alert.id)
        records.append(
            {key: getattr(alert, key) for key in _JSON_KEYS}
            | {
                "url": alert_url(alert, settings=settings),
                "reproduce": reproduce_alert(kernels),
                "note": decision and (decision.note or None),
                "link": decision and (decision.link or None),
                "kernels": row_records(kernels, "recovered"),
            }
        )
    return records


def set_triage(
    store: Store,
    alert_id: str,
    state: str,
    note: str = "",
    link: str = "",
    *,
    settings: Settings | None = None,
) -> Alert:
    """Adds a decision to the alert's history. The state `open` takes an earlier one back."""
    state = state.strip().lower().replace("-", "_").replace(" ", "_")
    if state not in TRIAGE_STATES:
        raise unknown("state", state, TRIAGE_STATES)
    if len(note) > MAX_NOTE:
        raise InputError(f"A note holds {MAX_NOTE:,} characters. Shorten it, and link to the rest.")
    if link := link.strip():
        _require_web_address(link)
    alert = get_alert(store, alert_id, settings=settings)
    note = note.encode(errors="replace").decode()
    events.add_triage(store, [Triage(alert.id, now(), state, note, link)])
    return get_alert(store, alert.id, settings=settings)


def triage_history(
    store: Store, alert: Alert | None = None, *, settings: Settings | None = None
) -> list[Triage]:
    """The decisions about one alert, or about all, the oldest first."""
    with store.read() as connection:
        decisions = events.read_triage(connection)
    if alert is None:
        return decisions
    known = current_alerts(store, settings=settings).alerts
    names = {alert.id, alert.split_from, *(a.id for a in known if a.merged_into == alert.id)}
    return [decision for decision in decisions if decision.alert in names]


def triage_records(store: Store) -> list[dict[str, Any]]:
    """Every decision as alert, time, state, note and link: for exports."""
    return [asdict(decision) for decision in triage_history(store)]


def _with_states(
    store: Store, today: datetime | None, settings: Settings | None
) -> dict[str, Alert]:
    """Every alert by its id, with its confirmations and its triage applied."""
    runs = list_runs(store, Scope())
    found = _as_they_stand(store, current_alerts(store, settings=settings).alerts, runs)
    moment = (today or datetime.now(UTC)).astimezone(UTC).replace(tzinfo=None)
    stale = stale_alerts(runs, moment, (settings or load_settings()).alerts)
    decided = {decision.alert: decision.state for decision in triage_history(store)}
    alerts = {}
    for alert in (*found, *stale):
        state = decided.get(alert.id) or decided.get(alert.split_from or "", "open")
        closed_itself = alert.state == "recovered" and state in ACTIVE_STATES
        alerts[alert.id] = alert if closed_itself else replace(alert, state=state)
    return alerts


def _as_they_stand(store: Store, alerts: list[Alert], runs: pd.DataFrame) -> list[Alert]:
    """With their confirmations, or closed where a run of theirs is hidden."""
    tries = defaultdict(list)
    with store.read() as connection:
        hidden = read_hidden_names(connection)
        for confirmation in read_confirmations(connection):
            tries[confirmation.alert].append(confirmation)
    newest = runs.groupby(["project", "branch", "device"])["run_key"].max().to_dict()
    return [
        replace(a, state="recovered", blames_commits=False, evidence=[_HIDDEN, *a.evidence])
        if a.run in hidden or a.base_run in hidden
        else with_confirmations(a, tries[a.id], newest.get((a.project, a.branch, a.device), 0))
        for a in alerts
    ]


def _rank(alert: Alert) -> tuple[bool, int, float, int, str]:
    closed = alert.state not in ACTIVE_STATES
    return closed, KINDS.index(alert.kind), -abs(alert.time_lost_us), -alert.kernel_count, alert.id


def _require_web_address(link: str) -> None:
    try:
        parts = urlsplit(link)
        sound = parts.scheme in ("http", "https") and bool(parts.netloc)
    except ValueError:
        sound = False
    if not sound or len(link) > MAX_LINK or " " in link or not link.isprintable():
        raise InputError(
            f"{link[:80]!r} is not a link. Give an http or https address of at most "
            f"{MAX_LINK:,} characters, or put the text in the note."
        )
