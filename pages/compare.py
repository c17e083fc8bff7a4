"""What changed between two commits, two devices or two variants?"""

from kernwatch.web import compare, compare_choices
from kernwatch.web.shell import run_page
from kernwatch.web.view import View


def page(view: View) -> None:
    comparison = compare.load(view)
    if comparison is None:
        compare.no_baseline(view)
        compare_choices.without_baseline(view)
        return
    compare.summary(view, comparison)
    compare.findings(view, comparison)
    compare_choices.choices(view, comparison)
    compare.charts(view, comparison)
    compare.kernels(view, comparison)


run_page("compare", page, [*compare.PARAMETERS, "verdict"])
