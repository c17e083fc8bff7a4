"""The parts of the Report page."""

import time

from kernwatch.model.owners import NOBODY
from kernwatch.report.document import document_markdown
from kernwatch.report.links import page_url
from kernwatch.report.offline import offline_html
from kernwatch.report.period import PeriodReport, period_document
from kernwatch.web import controls
from kernwatch.web.documents import save_html, show_sections
from kernwatch.web.headline import headline
from kernwatch.web.markup import link, notice
from kernwatch.web.view import View
from kernwatch.workflows.report import WEEK, ReportRequest, report

PARAMETERS = ("since", "until", "owner")
_LENGTHS = {"1d": "1 day", WEEK: "7 days", "14d": "14 days", "30d": "30 days", "90d": "90 days"}


def load(view: View) -> PeriodReport:
    """A period moves on without the store changing, so an answer lasts a minute."""
    period, owner = (view.get("since") or WEEK, view.get("until")), view.parameters.get("owner", ())
    request = ReportRequest(*period, view.scope, view.selection, tuple(owner))
    return view.remember((request, time.time() // 60), lambda: report(request, view.context))


def draw(view: View) -> None:
    found = load(view)
    document = period_document(found)
    view.pins |= found.pins
    markdown = document_markdown(document, page_url("", {}, settings=view.settings))
    headline(view, document.title, document.subject, markdown=markdown)
    if found.devices and not found.has_runs:
        day = f"{max(own.newest_run for own, _ in found.devices):%Y-%m-%d}"
        week = link("See the week up to then.", view.here(since=WEEK, until=day))
        notice(f"The newest run is of {day}. ", week)
    with controls.bar():
        since = view.get("since") or WEEK
        controls.choose(
            "Period", "since", _LENGTHS | {since: _LENGTHS.get(since, since[:10])}, since
        )
        if until := view.get("until"):
            controls.choose("Until", "until", {"": "Now", until: until[:10]}, until)
        if owners := {own.name: own.name for own in view.settings.owners}:
            options = {"": "All", **owners, NOBODY: "Unowned"}
            controls.choose("Owner", "owner", options, ",".join(view.parameters.get("owner", ())))
        controls.choose_scope(view)
        controls.choose_filters(view)
        save_html(f"report-{found.until:%Y-%m-%d}", lambda: offline_html(document))
    show_sections(document.sections)
