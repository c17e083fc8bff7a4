"""How has one problem fared, on every backend and variant?"""

from kernwatch.web import code, kernel, search
from kernwatch.web.shell import run_page
from kernwatch.web.view import View

# To add a section, write a function and name it here.
SECTIONS = (
    kernel.summary,
    kernel.choices,
    kernel.history_chart,
    kernel.all_backends,
    kernel.definition,
    kernel.metrics,
    kernel.samples,
    code.code,
    code.last_code_change,
    kernel.reproduce,
)


def page(view: View) -> None:
    if len(view.selection.problem) != 1:
        search.search(view)
        return
    shown = kernel.load(view, view.selection.problem[0])
    for draw in SECTIONS:
        draw(view, shown)


run_page("kernel", page, ["commit", "q", "history"])
