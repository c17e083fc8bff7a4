"""What does a model cost on each backend, and where is the most to be won?"""

from kernwatch.web import workloads
from kernwatch.web.shell import run_page
from kernwatch.web.view import View

# To add a section, write a function and name it here.
SECTIONS = (
    workloads.summary,
    workloads.over_time,
    workloads.backend_tabs,
    workloads.last_change,
    workloads.to_win,
    workloads.breakdown,
    workloads.not_measured,
    workloads.about,
)


def page(view: View) -> None:
    if not (name := view.get("name")):
        workloads.listing(view)
    elif shown := workloads.load(view, name):
        for draw in SECTIONS:
            draw(view, shown)


run_page("workloads", page, ["name", "version", "commit", "backend", "last"], filters=())
