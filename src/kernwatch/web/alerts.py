"""The parts of the Alerts page: the list, and the sections of one alert."""

import time
from dataclasses import replace
from operator import attrgetter

import pandas as pd
import streamlit as st
from markupsafe import Markup

from kernwatch.alerts.listing import alert_kernels, get_alert, list_alerts
from kernwatch.alerts.people import People
from kernwatch.errors import NotFoundError
from kernwatch.history.as_of import AS_OF
from kernwatch.history.code import alert_change
from kernwatch.history.runs import Scope
from kernwatch.model.alert import ACTIVE_STATES, KINDS, STATES, Alert, shown_kind
from kernwatch.model.kernel import KernelKey
from kernwatch.model.metric import TIME, count_of, format_growth, metric_label
from kernwatch.model.owners import NOBODY
from kernwatch.report import suspects as words
from kernwatch.report.alert_records import since_dates
from kernwatch.report.issue import issue_url
from kernwatch.report.links import follow_ups, reproduce_alert
from kernwatch.report.markdown import alert_markdown
from kernwatch.report.style import KIND_WORDS, counted, kind_words
from kernwatch.store.past import PastStore
from kernwatch.web import controls, history_charts
from kernwatch.web.code import code_change
from kernwatch.web.documents import save_html
from kernwatch.web.headline import headline
from kernwatch.web.markup import (
    Tile,
    cards,
    commands,
    joined,
    jump_to,
    link,
    muted,
    notice,
    outside_link,
    section,
    show,
    tag,
)
from kernwatch.web.tables import (
    CALLS,
    CAUSE_NAMES,
    CHANGE_COLUMNS,
    METRIC_COLUMNS,
    Column,
    Row,
    change,
    number,
    sha,
    signed_time,
    source_link,
    table,
    text,
    workload_changes,
)
from kernwatch.web.view import SCOPE_KEYS, View
from kernwatch.workflows.alert_file import alert_html

PEOPLE_KEYS = ("owner", "unowned", "assignee")
STATE_NAMES = {
    "open": "Open",
    "acknowledged": "Acknowledged",
    "accepted": "Accepted",
    "false_alarm": "False alarm",
    "fixed": "Fixed",
    "recovered": "Recovered",
}

_KIND_CSS = {
    "failure": "kw-slower",
    "broken_build": "kw-slower",
    "regression": "kw-slower",
    "improvement": "kw-faster",
}


def load_alerts(view: View, *, closed: bool = False) -> list[Alert]:
    """A run becomes overdue without the store changing, so an answer lasts a minute."""
    return view.remember(
        ("alerts", view.scope, view.selection, closed, time.time() // 60),
        lambda: list_alerts(
            view.store, view.scope, view.selection, settings=view.settings, include_closed=closed
        ),
    )


def chosen_alerts(view: View, *, closed: bool = False) -> list[Alert]:
    """Those of the URL's `state`, `kind` and people."""
    state = view.get("state") and view.one_of("state", ("all", *STATES), "")
    kind = view.get("kind") and view.one_of("kind", KINDS, "")
    alerts = load_alerts(view, closed=closed or bool(state))
    alerts = _people(view).choose(
        alerts, view.settings.owners, include_closed=closed or bool(state)
    )
    return [a for a in alerts if state in (None, "all", a.state) and kind in (None, a.kind)]


def _people(view: View) -> People:
    unowned = view.one_of("unowned", ("1", "true", "0", "false"), "0") in ("1", "true")
    owners, assignees = (view.parameters.get(key, []) for key in ("owner", "assignee"))
    return People((*owners, *[NOBODY] * unowned), tuple(assignees))


def no_alerts(runs: pd.DataFrame, all_clear: str = "No open alerts") -> str:
    """Having nothing to compare with is not good news."""
    if len(runs) and runs["pull_request"].notna().all():
        return "No history yet: these runs are on no branch, and raise no alerts"
    commits = runs.groupby(["project", "device", "kind"])["commit"].nunique()
    return all_clear if commits.max() > 1 else "No baseline yet: one commit so far"


def _kind_label(alert: Alert) -> object:
    sign, name, _ = kind_words(alert)
    return tag("span", f"{sign} {name}", css=_KIND_CSS.get(shown_kind(alert)))


def _state_label(state: str, confirmed: bool) -> object:
    remark = None if confirmed or state not in ACTIVE_STATES else muted("unconfirmed")
    return joined([STATE_NAMES[state], remark], ", ")


def inbox(view: View) -> None:
    states = {"": "Open or acknowledged", "all": "All", **STATE_NAMES}
    alerts, state, kind = chosen_alerts(view), view.get("state") or "", view.get("kind")
    if alerts:
        verdict = counted(alerts)
    elif state or kind or view.selection.parameters() or _people(view) != People():
        verdict = "No alert fits these filters"
    else:
        verdict = no_alerts(view.runs)
    order = "the time that a change costs"
    if any(alert.workloads for alert in alerts):
        order = "what a change costs the tracked kernels of a workload"
    headline(view, verdict, states[state], f"failures first, then by {order}")
    with controls.bar():
        controls.choose("State", "state", states, state)
        kinds = {"": "All", **{key: KIND_WORDS[key].name for key in KINDS}}
        kinds["codegen"] += " or broken build"
        controls.choose("Kind", "kind", kinds, kind)
        _choose_people(view, load_alerts(view, closed=bool(state)))
        controls.choose_scope(view)
        controls.choose_filters(view)
    alert_table(view, alerts, first=25)
    if not alerts:
        show(muted("An alert opens when kernels slow down beyond their noise, or start to fail."))


def _choose_people(view: View, alerts: list[Alert]) -> None:
    """Each shows only if there is someone to choose, or if the link uses it."""
    owners, assignees = (owner.name for owner in view.settings.owners), (a.assignee for a in alerts)
    for key, known, nobody in (("owner", owners, "Unowned"), ("assignee", assignees, "Unassigned")):
        names = {name: name for name in sorted({*known} - {"", NOBODY}, key=str.casefold)}
        if (chosen := ",".join(getattr(_people(view), key))) or names:
            options, clears = {"": "All", NOBODY: nobody, **names}, ["unowned"] * (key == "owner")
            controls.choose(key.capitalize(), key, options, chosen, clears=clears)


def alert_table(view: View, alerts: list[Alert], first: int) -> None:
    def title(row: Row) -> object:
        why = tag("div", muted(row["explanation"])) if row["explanation"] else ""
        cost = tag("div", row["cost"]) if row["cost"] else ""
        who = tag("div", muted(who)) if (who := words.authors(by_id[row["id"]])) else ""
        return link(row["title"], view.to("alerts", id=row["id"])) + cost + why + who

    def since(row: Row) -> object:
        day = f"{row['since']:%Y-%m-%d}"
        if not (row["blames_commits"] or row["bisected"]):
            return day
        return _range_link(by_id[row["id"]]) + tag("div", muted(day))

    def whose(row: Row) -> object:
        assignee = row["assignee"] and tag("div", muted(f"assigned to {row['assignee']}"))
        return joined([", ".join(row["owners"]), assignee], "")

    def state(row: Row) -> object:
        back = row["state"] in ACTIVE_STATES and row["recovered_count"]
        some = f"{back:,} of {row['kernel_count']:,} recovered" if back else None
        return joined([_state_label(row["state"], row["confirmed"]), tag("div", muted(some))], "")

    def cause(row: Row) -> object:
        return None if row["kind"] == "stale" else CAUSE_NAMES[row["cause"]]

    has_costs, by_id = any(alert.workloads for alert in alerts), {a.id: a for a in alerts}
    columns = [
        Column("Kind", lambda row: _kind_label(by_id[row["id"]]), ("kind",)),
        Column("Alert", title, ("title", "id", "ratio", "explanation", "cost"), "kw-prose"),
        *(
            text(key.capitalize(), key)
            for key in SCOPE_KEYS
            if len({getattr(a, key) for a in alerts}) > 1
            or (key == "device" and view.runs[key].nunique() > 1)
        ),
        Column("Since", since, ("date", "since", "base_commit", "commit"), value="since"),
        Column("Cause", cause, ("cause",)),
        number("Lost per call" if has_costs else "Time lost", "time_lost_us", signed_time),
        Column("Owner", whose, ("owner", "owners", "assignee")),
        Column("State", state, ("state", "confirmed")),
    ]
    rows = (vars(a) | {"cost": a.workloads[0].sentence if a.workloads else None} for a in alerts)
    dates = since_dates(alerts, view.all_runs)
    table(view, "alerts", pd.DataFrame(rows).assign(since=dates), columns, first)


def _range_link(alert: Alert) -> Markup:
    base, head = words.ends(alert)
    is_one = alert.bisected and alert.suspect_count == 1
    return source_link(alert.project, head, None if is_one else base, alert.repository)


def load(view: View, alert_id: str) -> Alert:
    alert = view.remember(
        ("alert", alert_id), lambda: get_alert(view.store, alert_id, settings=view.settings)
    )
    view.pins["id"] = alert.id
    if not alert.id.startswith(alert_id.strip().lower()):
        notice(f"More runs showed that the alert {alert_id} is part of this one.")
    return alert


def _kernels(view: View, alert: Alert) -> pd.DataFrame:
    return view.remember(
        ("kernels", alert.id), lambda: alert_kernels(view.store, [alert], settings=view.settings)
    )


def _place(alert: Alert) -> dict[str, str]:
    return {"project": alert.project, "branch": alert.branch, "device": alert.device}


def changed_since(view: View, alert: Alert) -> Alert | None:
    """The alert as it is now, if the runs that a pinned link leaves out have changed it."""
    if not isinstance(store := view.store, PastStore):
        return None
    try:
        now = view.remember(
            ("now", alert.id), lambda: get_alert(store.present, alert.id, settings=view.settings)
        )
    except NotFoundError:  # Its id was never recorded.
        return replace(alert, state="recovered", title="The results no longer show it")
    shown = attrgetter("id", "title", "state", "confirmed", "recovered_count")
    return now if shown(now) != shown(alert) else None


def as_it_is_now(view: View, now: Alert) -> Markup:
    state = _state_label(now.state, now.confirmed)
    return joined([link(now.title, view.here(id=now.id, **{AS_OF: None})), state])


def summary(view: View, alert: Alert) -> None:
    as_of = view.as_of.with_time(view.store) if alert.kind == "stale" else view.as_of
    headline(
        view,
        alert.title,
        _kind_label(alert),
        _state_label(alert.state, alert.confirmed),
        f"{alert.project} {alert.branch} on {alert.device}",
        *words.people(alert),
        markdown=alert_markdown(alert, _kernels(view, alert), as_of, settings=view.settings),
        as_of=as_of,
    )
    if now := changed_since(view, alert):
        notice("With the newer runs: ", as_it_is_now(view, now))
    with st.container(horizontal=True, vertical_alignment="center"):
        jump_to("Triage")
        if url := issue_url(alert, _kernels(view, alert)):
            about = "The repository's form, with the numbers, suspects and reproducer filled in."
            st.link_button("Open an issue", url, help=about)
        save_html(f"alert-{alert.id}", lambda: alert_html(alert.id, view.context))
    if alert.kind == "stale":
        return
    blamed = "Commits" if alert.blames_commits else "First seen at"
    sides = {"base": alert.base_run, "head": alert.run}
    if alert.metric != TIME.name:
        sides["metric"] = alert.metric
    comparison = link("Compare the two runs", view.to("compare", **sides, **_place(alert)))
    lost = signed_time(alert.time_lost_us)
    recovered = f"{alert.recovered_count:,} recovered" if alert.recovered_count else None
    items = [
        Tile("Kernels", f"{alert.kernel_count:,}", recovered),
        Tile("Cause", CAUSE_NAMES[alert.cause], joined(alert.changed, Markup("<br>"))),
        Tile("Bisected to" if alert.bisected else blamed, _range_link(alert), comparison),
    ]
    if alert.metric != TIME.name:
        size = format_growth(alert.ratio) if alert.ratio and not lost else lost
        size = f"+{size}" if alert.time_lost_us > 0 else size
        label = f"Change in {metric_label(alert.metric)}"
        items[:0] = [Tile(label, size, "in total" if lost else "median")] * bool(size)
    elif alert.ratio:
        items.insert(0, Tile("Median change", change(alert.ratio), lost and f"{lost} in total"))
    cards(items)


def suspects(view: View, alert: Alert) -> None:
    def linked(label: object, url: str | None) -> object:
        return outside_link(label, url) if url else label

    def pull_request(row: Row) -> object:
        number = row["pull_request"]
        return number and linked(f"#{number}", row["pull_request_url"])

    if not alert.suspects:
        return
    about: object = words.left_out(alert, len(alert.suspects))
    if about and (url := words.range_url(alert)):
        about = joined([about, outside_link("See the whole range.", url)], " ")
    section(words.heading(alert), about)
    rows = pd.DataFrame(words.suspect_records(alert), dtype=object)
    rows["bare_subject"] = [*map(words.bare_subject, alert.suspects)]
    columns = [
        Column("Commit", lambda row: linked(sha(row["commit"]), row["url"]), ("commit",)),
        Column("Subject", lambda row: row["bare_subject"], ("subject",), "kw-prose"),
        text("Author", "author"),
        Column("Pull request", pull_request, ("pull_request",)),
    ]
    table(view, "suspects", rows, columns, first=8)


def workloads(view: View, alert: Alert) -> None:
    workload_changes(view, alert.workloads, alert.commit)


def evidence(view: View, alert: Alert) -> None:
    if alert.evidence:
        section("Evidence")
        show(tag("ul", *(tag("li", sentence) for sentence in alert.evidence)))


def step_chart(view: View, alert: Alert) -> None:
    """The history of the worst kernel that has not recovered."""
    if (rows := _kernels(view, alert)).empty:
        return
    worst = rows.iloc[0]
    if alert.metric != TIME.name:
        kernel = KernelKey(worst["problem"], worst["backend"], worst["variant"])
        if (
            nights := history_charts.load_metrics(view, alert.run, kernel, alert.base_commit).get(
                alert.metric
            )
        ) is not None:
            title = f"The {metric_label(alert.metric)}" + " of the worst kernel" * (len(rows) > 1)
            section(title, f"{kernel.problem} on {kernel.backend}. The alert's range is shaded.")
            marked = alert.base_commit, alert.commit
            history_charts.metric_chart(view, alert.metric, nights, kernel.backend, marked)
        return
    every = history_charts.load_history(
        view, Scope(**_place(alert)), worst["problem"], alert.base_commit, alert.commit
    )
    if focus := history_charts.pick_series(
        every, worst["backend"], worst["variant"], worst["clock"]
    ):
        title = "The step" if alert.ratio else "The history"
        section(
            title if len(rows) == 1 else f"{title} of the worst kernel",
            f"{focus.problem} on {focus.backend}. The alert's range is shaded.",
        )
        history_charts.history_chart(view, focus, [], (alert.base_commit, alert.commit))


def kernels(view: View, alert: Alert) -> None:
    if len(rows := _kernels(view, alert)):
        section(count_of(len(rows), "kernel"))
        back = Column(
            "Since then", lambda row: "Recovered" if row["recovered"] else None, ("recovered",)
        )
        linked = view.with_kernel_links(rows, **_place(alert), commit=alert.commit)
        columns = CHANGE_COLUMNS if alert.metric == TIME.name else METRIC_COLUMNS
        table(view, "kernels", linked, [*columns[:2], CALLS, *columns[2:], back], first=8)


def code(view: View, alert: Alert) -> None:
    if alert.cause == "code" and len(rows := _kernels(view, alert)):
        found = view.remember(
            ("code", alert.id), lambda: alert_change(view.store, alert, rows.iloc[0])
        )
        code_change("The code" if len(rows) == 1 else "The code of the worst kernel", found)


def next_steps(view: View, alert: Alert) -> None:
    if command := reproduce_alert(rows := _kernels(view, alert)):
        section("Next steps")
        steps = {"To reproduce it": command} | follow_ups(alert, rows, view.all_runs)
        show(*(tag("p", muted(purpose)) + commands([line]) for purpose, line in steps.items()))
