"""What a page says when its link is pinned to the runs of an earlier time."""

from kernwatch.errors import KernwatchError
from kernwatch.history.as_of import AS_OF, AsOf
from kernwatch.model.metric import count_of
from kernwatch.store.past import PastStore
from kernwatch.web.markup import joined, link, muted, notice, show, tag
from kernwatch.web.view import View

_WITH_VERDICTS = ("", "alerts", "compare", "report")
# What a link cannot pin: the words, and the pages that it bears on if not on all.
_CHANGES = {
    "corrections": ("some of its runs were hidden, unhidden or amended", None),
    "decisions": ("there are new decisions on alerts", _WITH_VERDICTS),
    "workloads": ("the workloads changed", (*_WITH_VERDICTS, "workloads")),
    "settings": ("the alert settings are not the same", (*_WITH_VERDICTS, "kernel")),
}


def follow_link(view: View) -> None:
    """Call it before anything reads the view's store."""
    if not (given := view.get(AS_OF)):
        return
    try:
        view.go_back()
    except KernwatchError as error:
        del view.parameters[AS_OF]
        notice(tag("b", "This is the present view, which may not be what was shared. "), str(error))
        return
    changed = (_CHANGES[name] for name in AsOf.parse(given).changed_in(view.as_of))
    changes = [words for words, pages in changed if view.page in (pages or [view.page])]
    # The Overview's commit only says where history ended.
    latest = {"commit": None} if view.page == "" else {}
    present = link("See the present view.", view.here(**{AS_OF: None}, **latest))
    newer = _newer(view)
    if not (newer or changes):
        show(muted("This link is pinned to its runs, and no newer ones exist. "), present)
        return
    unpinned = changes and f"It may differ from what was shared, because {' and '.join(changes)}."
    notice(joined([newer, unpinned, present], " "))


def _newer(view: View) -> str:
    if not isinstance(view.store, PastStore):
        return ""
    _, new, grown = view.store.snapshot
    parts = [count_of(new, "newer run")] * bool(new)
    parts += [f"newer results in {count_of(grown, 'run')}"] * bool(grown)
    return f"This link is pinned, and leaves out {' and '.join(parts)}." if parts else ""
