"""An alert's decisions, and the form that adds one.

The form starts empty, and an empty field changes nothing. So nothing in it comes from the store,
and a colleague's save cannot alter it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import streamlit as st
from markupsafe import Markup

from kernwatch.alerts.listing import full_history, get_alert
from kernwatch.errors import InputError, KernwatchError
from kernwatch.model.alert import ACTIVE_STATES, TRIAGE_STATES, Alert, Assignment, Triage
from kernwatch.model.owners import NOBODY
from kernwatch.store.database import Store
from kernwatch.web.access import login_name, may_write, usual_name
from kernwatch.web.alerts import STATE_NAMES, as_it_is_now, changed_since
from kernwatch.web.markup import joined, muted, notice, outside_link, section, show, tag
from kernwatch.web.tables import moment
from kernwatch.web.view import View
from kernwatch.workflows import alerts as workflow
from kernwatch.workflows.context import Context

Entry = Triage | Assignment
_FIELDS = ("state", "note", "link", "assignee")


@dataclass
class _Form:
    """What a visitor's form remembers from one drawing of the page to the next."""

    key: str
    # The alert and its history when the form was opened or last saved.
    start: Alert
    known: Sequence[Entry]
    # The same, as the page last showed them. A decision is about what its author saw.
    seen: Alert
    seen_history: Sequence[Entry]
    follows_save: bool
    is_saved: bool = False
    refusal: str = ""


def triage(view: View, alert: Alert) -> None:
    # A decision covers the alert as it is now, whatever runs the link is pinned to.
    now = changed_since(view, alert)
    history = full_history(Store(view.store.path), alert := now or alert, settings=view.settings)
    section("Triage")
    with st.container():
        _history(history)
        if not may_write(view.settings):
            return
        if now:
            notice("Newer runs have changed this alert. You decide on: ", as_it_is_now(view, now))
        form = _form(view, alert, history)
        if theirs := [one for one in history if one not in form.known]:
            news = joined((_what(one) for one in theirs), "; ")
            notice("Saved since you opened this form: ", news, ". What you entered is unchanged.")
    _fields(view, form)
    if form.refusal:
        notice(form.refusal)
    elif form.follows_save:
        show(tag("p", "✓ Your last entry was saved.", role="status"))


def _what(one: Entry) -> Markup:
    if isinstance(one, Triage):
        return tag("b", STATE_NAMES[one.state]) + (one.by and f" by {one.by}")
    return tag("b", f"Assigned to {one.assignee or 'nobody'}") + (one.by and f" by {one.by}")


def _history(history: Sequence[Entry]) -> None:
    """A note or a link that a decision only kept is not shown again, under another name."""
    before = Triage("", "", "")
    for one in history:
        note, address = one.note, ""
        if isinstance(one, Triage):
            note, address = note * (note != before.note), one.link * (one.link != before.link)
            before = one
        facts = [
            _what(one),
            muted(moment(pd.Timestamp(one.time))),
            address.startswith(("http://", "https://")) and outside_link(address, address),
        ]
        show(joined(facts), tag("p", note))


def _form(view: View, alert: Alert, history: Sequence[Entry]) -> _Form:
    # By the link's id, since more runs may give the alert another.
    key = f"triage-{view.get('id')}"
    form: _Form | None = st.session_state.get("triage")
    if form is None or form.key != key or form.is_saved:
        follows_save = form is not None and form.key == key
        form = st.session_state["triage"] = _Form(key, alert, history, alert, history, follows_save)
    form.seen, form.seen_history = alert, history
    return form


def _fields(view: View, form: _Form) -> None:
    def text(label: str, name: str, placeholder: str, width: int | None = None) -> None:
        st.text_input(
            label, key=f"{form.key}-{name}", placeholder=placeholder, width=width or "stretch"
        )

    alert, is_back = form.seen, form.start.state == "recovered" or form.start.recovered_at
    states = [state for state in TRIAGE_STATES if not (is_back and state in ACTIVE_STATES)]
    names = {"": "Unchanged", **STATE_NAMES}
    with st.form(form.key, border=False):
        st.radio("State", ["", *states], 0, names.__getitem__, f"{form.key}-state", horizontal=True)
        with st.container(horizontal=True, vertical_alignment="bottom"):
            text("Note", "note", alert.note and "Empty keeps the last note")
            hint = "Empty keeps the last link" if alert.link else "https://"
            text("Link to an issue or a fix", "link", hint)
        with st.container(horizontal=True, vertical_alignment="bottom"):
            text("Assignee", "assignee", alert.assignee and f"{alert.assignee}, or {NOBODY}", 220)
            if not login_name():
                st.text_input("Your name", key="triage-by", placeholder=usual_name(), width=220)
            # A callback runs before the page does, so a click on a link cannot cut it short.
            st.form_submit_button("Save", type="primary", on_click=_save, args=(view, form))


def _save(view: View, form: _Form) -> None:
    keys = {name: f"{form.key}-{name}" for name in _FIELDS}
    try:
        # A double click saves once.
        if not form.is_saved:
            _store(
                view, form, **{name: st.session_state[key].strip() for name, key in keys.items()}
            )
    except KernwatchError as error:
        form.refusal = str(error)
    else:
        form.is_saved = True
        st.session_state.update(dict.fromkeys(keys.values(), ""))


def _store(view: View, form: _Form, state: str, note: str, link: str, assignee: str) -> None:
    if not (state or note or link or assignee):
        raise InputError("Nothing was entered, so nothing was saved.")
    # Not the view's, which a link may have pinned.
    store = Store(view.store.path)
    seen, alert = form.seen, get_alert(store, form.seen.id, settings=view.settings)
    if (seen.title, seen.confirmed) != (alert.title, alert.confirmed):
        raise InputError(
            "New results have changed this alert, so nothing was saved. Look, and save again."
        )
    if full_history(store, alert, settings=view.settings) != form.seen_history:
        raise InputError("Someone else saved first, so nothing was saved. Look, and save again.")
    # To assign it is not to decide again, which would cover what it has become since.
    if not state and (link or not assignee):
        state = alert.state
        if state not in TRIAGE_STATES:
            raise InputError("A note or a link goes with a state. Choose one, and save again.")
    if state:
        note, link = note or alert.note, link or alert.link
    by = login_name() or st.session_state["triage-by"].strip() or usual_name()
    context = Context(view.settings, view.store.path)
    workflow.triage(
        alert.id, state or None, context, note=note, link=link, by=by, assignee=assignee or None
    )
