"""The inbox of alerts."""

import time
from dataclasses import asdict

import pandas as pd

from kernwatch.alerts.listing import list_alerts
from kernwatch.history.runs import Scope
from kernwatch.model.alert import ACTIVE_STATES, KINDS, Alert
from kernwatch.model.metric import format_time
from kernwatch.report.style import KIND_WORDS, counted
from kernwatch.web import controls
from kernwatch.web.markup import joined, link, muted, show, tag
from kernwatch.web.shell import headline
from kernwatch.web.tables import CAUSE_NAMES, Column, Row, number, source_link, table, text
from kernwatch.web.view import View

STATE_NAMES = {
    "open": "Open",
    "acknowledged": "Acknowledged",
    "accepted": "Accepted",
    "false_alarm": "False alarm",
    "fixed": "Fixed",
    "recovered": "Recovered",
}


def load(view: View, scope: Scope, *, closed: bool = False) -> list[Alert]:
    """A run becomes overdue without the store changing, so an answer lasts a minute."""
    return view.remember(
        ("alerts", scope, view.selection, closed, time.time() // 60),
        lambda: list_alerts(
            view.store, scope, view.selection, settings=view.settings, include_closed=closed
        ),
    )


def no_alerts(runs: pd.DataFrame, all_clear: str = "No open alerts") -> str:
    """Having nothing to compare with is not good news."""
    commits = runs.groupby(["project", "device", "kind"])["commit"].nunique()
    return all_clear if commits.max() > 1 else "No baseline yet: one commit so far"


def kind_label(kind: str) -> object:
    sign, name, _ = KIND_WORDS[kind]
    css = {"failure": "kw-slower", "regression": "kw-slower", "improvement": "kw-faster"}.get(kind)
    return tag("span", f"{sign} {name}", css=css)


def state_label(state: str, confirmed: bool) -> object:
    remark = None if confirmed or state not in ACTIVE_STATES else muted("unconfirmed")
    return joined([STATE_NAMES[state], remark], ", ")


def inbox(view: View) -> None:
    states = {"": "Open or acknowledged", "all": "All", **STATE_NAMES}
    state, kind = view.one_of("state", states, ""), view.one_of("kind", ["", *KINDS], "")
    alerts = [
        alert
        for alert in load(view, view.scope, closed=bool(state))
        if state in ("", "all", alert.state) and kind in ("", alert.kind)
    ]
    if alerts:
        verdict = counted(alerts)
    elif state or kind or view.selection.parameters():
        verdict = "No alert fits these filters"
    else:
        verdict = no_alerts(view.runs)
    headline(view, verdict, states[state], "failures first, then by the time that a change costs")
    with controls.bar():
        controls.choose("State", "state", states, state)
        kinds = {"": "All", **{key: words.name for key, words in KIND_WORDS.items()}}
        controls.choose("Kind", "kind", kinds, kind)
        controls.choose_scope(view)
        controls.choose_filters(view)
    alert_table(view, alerts, first=25)
    if not alerts:
        show(muted("An alert opens when kernels slow down beyond their noise, or start to fail."))


def alert_table(view: View, alerts: list[Alert], first: int) -> None:
    def title(row: Row) -> object:
        why = tag("div", muted(row["explanation"])) if row["explanation"] else ""
        return link(row["title"], view.to("alerts", id=row["id"])) + why

    def since(row: Row) -> object:
        if not row["blames_commits"]:
            return row["date"][:10]
        commits = source_link(row["project"], row["commit"], row["base_commit"])
        return commits + tag("div", muted(view.commit_days.get(row["commit"])))

    def state(row: Row) -> object:
        back = row["state"] in ACTIVE_STATES and row["recovered_count"]
        words = f"{back:,} of {row['kernel_count']:,} recovered" if back else None
        return joined([state_label(row["state"], row["confirmed"]), tag("div", muted(words))], "")

    def cause(row: Row) -> object:
        return None if row["kind"] == "stale" else CAUSE_NAMES[row["cause"]]

    columns = [
        Column("Kind", lambda row: kind_label(row["kind"]), ("kind",)),
        Column("Alert", title, ("title", "id", "ratio", "explanation"), "kw-prose"),
        *([text("Device", "device")] if len({alert.device for alert in alerts}) > 1 else []),
        Column("Since", since, ("date", "base_commit", "commit")),
        Column("Cause", cause, ("cause",)),
        number("Time lost", "time_lost_us", signed_time),
        Column("State", state, ("state",)),
    ]
    table(view, "alerts", pd.DataFrame(map(asdict, alerts)), columns, first)


def signed_time(time_us: float) -> str | None:
    return ("−" if time_us < 0 else "") + format_time(abs(time_us)) if time_us else None
