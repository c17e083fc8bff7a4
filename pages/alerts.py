"""What got slower or broke, and what is being done about it?"""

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
    triage.triage,
)


def page(view: View) -> None:
    if not (alert_id := view.get("id")):
        alerts.inbox(view)
        return
    shown = alerts.load(view, alert_id)
    for draw in SECTIONS:
        draw(view, shown)


run_page("alerts", page, ["id", "state", "kind", "history", *alerts.PEOPLE_KEYS])
