"""The page of a link that cannot be shown: why not, and the pickers that lead on from it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from kernwatch.errors import KernwatchError, NotFoundError
from kernwatch.history.runs import matching_commits
from kernwatch.model.selection import SELECTION_KEYS
from kernwatch.web import controls
from kernwatch.web.markup import link, notice, show, tag
from kernwatch.web.picker import Option
from kernwatch.web.view import SCOPE_KEYS, View

_COMMITS = {"base": "Base", "head": "Head", "commit": "Commit"}


def has_runs(view: View) -> bool:
    """Whether the link's project, branch and device have any."""
    try:
        # Of a copy, so that the view has read nothing before its page starts.
        return not replace(view).runs.empty
    except KernwatchError:
        return False


def is_elsewhere(view: View, reference: str) -> bool:
    """Whether a commit or a run is stored, but not on the link's project, branch and device."""
    is_stored, is_here = (
        (runs["run"] == reference).any() or bool(matching_commits(runs, reference))
        for runs in (view.all_runs, view.runs)
    )
    return bool(is_stored and not is_here)


def explain(view: View, error: KernwatchError, title: str) -> None:
    if not view.has_headline:
        show(tag("h1", "This view cannot be shown"))
    reason = isinstance(error, NotFoundError) and _misplaced(view, str(error))
    notice(reason or str(error), " ", link(f"Open {title} without filters.", f"./{view.page}"))


def _misplaced(view: View, message: str) -> str | None:
    """A commit that is unknown among a page's runs may well have others."""
    for name in _COMMITS:
        is_meant = message.startswith(f"Unknown commit {view.get(name)!r}")
        if is_meant and (commit := controls.commit_of(view, name)):
            runs = view.all_runs[view.all_runs["commit"] == commit]
            places = runs["device"] + " (" + runs["branch"] + ")"
            return (
                f"The commit {commit[:8]} has no run that this view can show. "
                f"It ran on {', '.join(places.unique())}."
            )
    return None


def choices(view: View, known: Collection[str]) -> None:
    """Every parameter of the link can be changed or left out. `known` are the page's."""
    # A store that cannot be read has nothing to choose from.
    with suppress(KernwatchError), controls.bar():
        if "q" in known:
            controls.search_box(view, "Find a problem", "q", "", ["problem", "variant", "commit"])
        view = replace(view, pins={}, defaults={})
        _choose_scope(view)
        runs = view.runs if has_runs(view) else view.all_runs
        # Two devices, or two variants, are left out together.
        pair = [name for name in view.parameters if name.startswith(("base_", "head_"))]
        sides = view.page == "compare" and not pair
        for name, label in _COMMITS.items():
            if name in known and (view.get(name) or sides == (name != "commit")):
                controls.choose_commit(view, runs, label, name, blank="Default")
        if "op" in known:
            given = {key: view.parameters[key] for key in SELECTION_KEYS if view.get(key)}
            controls.choose_filters(view, given)
        for name in view.parameters:
            label = name.replace("_", " ").capitalize()
            clears = pair if name in pair else []
            controls.choose(label, name, {"": "Default"}, view.get(name), clears=clears)


def _choose_scope(view: View) -> None:
    """All that the store has, as the link's own may be the mistake."""
    places = view.all_runs[list(SCOPE_KEYS)].drop_duplicates()
    for name in SCOPE_KEYS:
        others = [key for key in SCOPE_KEYS if key != name and view.get(key)]
        fits = places
        for key in others:
            fits = fits[fits[key].str.lower() == str(view.get(key)).lower()]
        fitting, options = set(fits[name].tolist()), {"": Option("Default")}
        for own in sorted(places[name].unique()):
            options[own] = Option(own, {} if own in fitting else dict.fromkeys(others, ""))
        if len(options) > 2 or view.get(name):
            controls.choose(name.capitalize(), name, options, view.get(name))
