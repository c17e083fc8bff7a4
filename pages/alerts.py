"""What got slower or broke, and what is being done about it?"""

import streamlit as st

from kernwatch.web import alerts, triage
from kernwatch.web.shell import run_page
from kernwatch.web.view import View

# To add a section, write a function and name it here.
SECTIONS = (
    alerts.summary,
    alerts.suspects,
    alerts.workloads,
    alerts.evidence,
    alerts.step_chart,
    alerts.kernels,
    alerts.code,
    alerts.next_steps,
)


def page(view: View) -> None:
    if not (alert_id := view.get("id")):
        alerts.inbox(view)
        return
    # However many sections a refresh brings, the form keeps its place, and so the focus.
    with st.container():
        shown = alerts.load(view, alert_id)
        for draw in SECTIONS:
            draw(view, shown)
    triage.triage(view, shown)


run_page("alerts", page, ["id", "state", "kind", "history", *alerts.PEOPLE_KEYS])
