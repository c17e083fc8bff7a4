"""An alert's decisions, and the form that adds one."""

import pandas as pd
import streamlit as st

from kernwatch.alerts.listing import full_history
from kernwatch.errors import KernwatchError
from kernwatch.model.alert import ACTIVE_STATES, TRIAGE_STATES, Alert, Triage
from kernwatch.web.access import login_name, may_write, usual_name
from kernwatch.web.alerts import STATE_NAMES
from kernwatch.web.markup import (
    joined,
    muted,
    notice,
    outside_link,
    section,
    show,
    tag,
)
from kernwatch.web.tables import (
    moment,
)
from kernwatch.web.view import View
from kernwatch.workflows import alerts as workflow
from kernwatch.workflows.context import Context


def triage(view: View, alert: Alert) -> None:
    section("Triage")
    for one in full_history(view.store, alert, settings=view.settings):
        if isinstance(one, Triage):
            what, address = STATE_NAMES[one.state], one.link
        else:
            what, address = f"Assigned to {one.assignee or 'nobody'}", ""
        facts = [
            tag("b", what) + (one.by and f" by {one.by}"),
            muted(moment(pd.Timestamp(one.time))),
            address.startswith(("http://", "https://")) and outside_link(address, address),
        ]
        show(joined(facts), tag("p", one.note))
    if may_write(view.settings):
        _triage_form(view, alert)


def _triage_form(view: View, alert: Alert) -> None:
    is_back = alert.state == "recovered" or alert.recovered_at
    states = [state for state in TRIAGE_STATES if not (is_back and state in ACTIVE_STATES)]
    start = states.index(alert.state if alert.state in states else "fixed")
    with st.form(f"triage-{alert.id}", border=False):
        name = STATE_NAMES.__getitem__
        state = st.radio("State", states, start, name, horizontal=True)
        with st.container(horizontal=True, vertical_alignment="bottom"):
            note = st.text_input("Note")
            address = st.text_input("Link to an issue or a fix", placeholder="https://")
        with st.container(horizontal=True, vertical_alignment="bottom"):
            assignee = st.text_input("Assignee", alert.assignee, width=220).strip()
            if not (by := login_name()):
                usual = usual_name()
                by = st.text_input("Your name", placeholder=usual, width=220).strip() or usual
            saved = st.form_submit_button("Save", type="primary")
    # Saving reloads the page, and a night may have arrived since it was read.
    seen = st.session_state.get(key := f"seen-{alert.id}", alert)
    st.session_state[key] = alert
    if saved and (seen.title, seen.confirmed) != (alert.title, alert.confirmed):
        notice("New results have changed this alert, so nothing was saved. Look, and save again.")
    elif saved:
        try:
            context = Context(view.settings, view.store.path)
            new = assignee if assignee != alert.assignee else None
            # To assign it is not to decide again, which would cover what it has become since.
            only_assigns = new is not None and state == states[start] and not address
            decided = None if only_assigns else state
            workflow.triage(
                alert.id, decided, context, note=note, link=address, by=by, assignee=new
            )
        except KernwatchError as error:
            notice(str(error))
        else:
            st.rerun()
