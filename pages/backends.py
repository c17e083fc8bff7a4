"""How far is each backend from the vendor's library, and from the best?"""

from kernwatch.web import backends, controls
from kernwatch.web.headline import nothing_timed
from kernwatch.web.shell import run_page
from kernwatch.web.view import View, timed_runs


def page(view: View) -> None:
    if (runs := view.timed_commit()).empty:
        nothing_timed(view)
        with controls.bar():
            controls.choose_any_place(view, timed_runs(view.all_runs))
        return
    shown = backends.load(view, runs)
    backends.summary(view, shown)
    backends.choices(view, shown)
    if not shown.pairs.empty:
        backends.against_reference(view, shown)
        backends.over_time(view, shown)
        backends.losses(view, shown)
    backends.coverage(view, shown)
    backends.sweeps(view, runs)


run_page("backends", page, ["commit", "reference", "last"])
