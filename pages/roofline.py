"""How near do the kernels of a commit come to what the device could do?"""

from kernwatch.web import controls, roofline
from kernwatch.web.headline import nothing_timed
from kernwatch.web.shell import run_page
from kernwatch.web.view import View, timed_runs


def page(view: View) -> None:
    if (runs := view.timed_commit()).empty:
        nothing_timed(view)
        with controls.bar():
            controls.choose_any_place(view, timed_runs(view.all_runs))
        return
    base, drawn = roofline.base_runs(view, runs), roofline.load(view, runs)
    roofline.summary(view, runs, drawn)
    roofline.choices(view, runs)
    if len(drawn.points):
        roofline.picture(view, drawn, base)
        roofline.most_to_gain(view, runs, drawn)


run_page("roofline", page, ["commit", "base"])
