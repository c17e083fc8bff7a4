"""The parts of one alert's page. Each takes the view and the alert, and stands alone."""

import pandas as pd
import streamlit as st
from markupsafe import Markup

from kernwatch.alerts.listing import alert_kernels, get_alert, set_triage, triage_history
from kernwatch.errors import KernwatchError
from kernwatch.history.code import alert_change
from kernwatch.history.runs import Scope
from kernwatch.model.alert import TRIAGE_STATES, Alert
from kernwatch.model.metric import count_of
from kernwatch.report.links import follow_ups, reproduce_alert
from kernwatch.report.markdown import alert_markdown
from kernwatch.web import charts
from kernwatch.web.access import may_write
from kernwatch.web.alerts import STATE_NAMES, kind_label, signed_time, state_label
from kernwatch.web.code import code_change
from kernwatch.web.markup import (
    Tile,
    cards,
    commands,
    joined,
    link,
    muted,
    notice,
    outside_link,
    section,
    show,
    tag,
)
from kernwatch.web.shell import headline
from kernwatch.web.tables import (
    CAUSE_NAMES,
    CHANGE_COLUMNS,
    Column,
    change,
    moment,
    source_link,
    table,
)
from kernwatch.web.view import View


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


def summary(view: View, alert: Alert) -> None:
    headline(
        view,
        alert.title,
        kind_label(alert.kind),
        state_label(alert.state, alert.confirmed),
        f"{alert.project} {alert.branch} on {alert.device}",
        markdown=alert_markdown(alert, _kernels(view, alert), settings=view.settings),
    )
    if alert.kind == "stale":
        return
    commits = source_link(alert.project, alert.commit, alert.base_commit)
    sides = {"base": alert.base_run, "head": alert.run}
    comparison = link("Compare the two runs", view.to("compare", **sides, **_place(alert)))
    lost = signed_time(alert.time_lost_us)
    items = [
        Tile("Kernels", f"{alert.kernel_count:,}", _recovered(alert)),
        Tile("Cause", CAUSE_NAMES[alert.cause], joined(alert.changed, Markup("<br>"))),
        Tile("Commits" if alert.blames_commits else "First seen at", commits, comparison),
    ]
    if alert.ratio:
        items.insert(0, Tile("Median change", change(alert.ratio), lost and f"{lost} in all"))
    cards(items)


def _recovered(alert: Alert) -> str | None:
    return f"{alert.recovered_count:,} recovered" if alert.recovered_count else None


def evidence(view: View, alert: Alert) -> None:
    if alert.evidence:
        section("Evidence")
        show(tag("ul", *(tag("li", sentence) for sentence in alert.evidence)))


def step_chart(view: View, alert: Alert) -> None:
    """The history of the kernel that lost most."""
    if (rows := _kernels(view, alert)).empty:
        return
    worst = rows.iloc[0]
    every = charts.load_history(view, Scope(**_place(alert)), worst["problem"])
    if focus := charts.pick(every, worst["backend"], worst["variant"], worst["clock"]):
        title = "The step" if alert.ratio else "The history"
        section(
            title if len(rows) == 1 else f"{title} of the first kernel",
            f"{focus.problem} on {focus.backend}. The alert's range is shaded.",
        )
        charts.draw(view, focus, [], (alert.base_commit, alert.commit))


def kernels(view: View, alert: Alert) -> None:
    if len(rows := _kernels(view, alert)):
        section(count_of(len(rows), "kernel"))
        back = Column("Since then", lambda row: "Recovered" if row["recovered"] else None)
        linked = view.with_kernel_links(rows, **_place(alert), commit=alert.commit)
        table(view, "kernels", linked, [*CHANGE_COLUMNS, back], first=8)


def code(view: View, alert: Alert) -> None:
    if alert.cause == "code" and len(rows := _kernels(view, alert)):
        found = view.remember(
            ("code", alert.id), lambda: alert_change(view.store, alert, rows.iloc[0])
        )
        code_change("The code" if len(rows) == 1 else "The code of the first kernel", found)


def next_steps(view: View, alert: Alert) -> None:
    if command := reproduce_alert(rows := _kernels(view, alert)):
        section("Next steps")
        steps = {"To reproduce it": command} | follow_ups(alert, rows, view.all_runs)
        show(*(tag("p", muted(purpose)) + commands([line]) for purpose, line in steps.items()))


def triage(view: View, alert: Alert) -> None:
    section("Triage")
    for decision in triage_history(view.store, alert, settings=view.settings):
        facts = [
            tag("b", STATE_NAMES[decision.state]),
            muted(moment(pd.Timestamp(decision.time))),
            decision.link.startswith(("http://", "https://"))
            and outside_link(decision.link, decision.link),
        ]
        show(joined(facts), tag("p", decision.note))
    if may_write(view.settings):
        _triage_form(view, alert)


def _triage_form(view: View, alert: Alert) -> None:
    start = TRIAGE_STATES.index(alert.state) if alert.state in TRIAGE_STATES else 0
    with st.form(f"triage-{alert.id}", border=False):
        name = STATE_NAMES.__getitem__
        state = st.radio("State", TRIAGE_STATES, start, name, horizontal=True)
        with st.container(horizontal=True, vertical_alignment="bottom"):
            note = st.text_input("Note")
            address = st.text_input("Link to an issue or a fix", placeholder="https://")
            saved = st.form_submit_button("Save", type="primary")
    if saved:
        try:
            set_triage(view.store, alert.id, state, note, address, settings=view.settings)
        except KernwatchError as error:
            notice(str(error))
        else:
            st.rerun()
