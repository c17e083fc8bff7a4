"""What got slower or broke, and what is being done about it?"""

from kernwatch.web import alert, alerts
from kernwatch.web.shell import run_page
from kernwatch.web.view import View

# To add a section, write a function and name it here.
SECTIONS = (
    alert.summary,
    alert.evidence,
    alert.step_chart,
    alert.kernels,
    alert.code,
    alert.next_steps,
    alert.triage,
)


def page(view: View) -> None:
    if not (alert_id := view.get("id")):
        alerts.inbox(view)
        return
    shown = alert.load(view, alert_id)
    for draw in SECTIONS:
        draw(view, shown)


run_page("alerts", page, ["id", "state", "kind"])
