"""The pickers that several pages have.

Each offers only what has runs, and keeps the visitor's other choices wherever they still apply.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from kernwatch.history.results import filter_names, stored_problems
from kernwatch.history.runs import LATEST, matching_commits
from kernwatch.store.workloads import load_workloads
from kernwatch.web.picker import Option, choose_many, text_box
from kernwatch.web.picker import choose as choose
from kernwatch.web.view import View

FILTERS = {"op": "Op", "dtype": "Type", "backend": "Backend", "tag": "Tag", "workload": "Workload"}
TYPED = "Or type any commit, run, tag or branch."
# A picker lists this many of the newest commits, and as many on each side of the chosen one.
_NEAR = 30
_COMMIT_KEYS = ("head", "commit", "base")


def bar() -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall")


def search_box(view: View, label: str, name: str, example: str, clears: Iterable[str]) -> None:
    text_box(label, name, view.get(name) or "", example, clears)


def on_any_device(view: View, among: pd.DataFrame | None = None) -> pd.DataFrame:
    """The runs of the URL's project and branch, with what the branch inherits."""
    scope = replace(view.scope, device=None)
    runs = view.remember(("runs", scope), lambda: view.history.in_scope(scope))
    return runs if among is None else among[among.index.isin(runs.index)]


def on_this_device(view: View, among: pd.DataFrame, shown: pd.DataFrame) -> pd.DataFrame:
    """Those of the URL's branch that have the project and device of `shown`."""
    runs, last = on_any_device(view, among), shown.iloc[-1]
    return runs[(runs["project"] == last["project"]) & (runs["device"] == last["device"])]


def commit_of(view: View, name: str) -> str | None:
    """The stored commit that a parameter stands for."""
    reference, runs = view.pins.get(name) or view.get(name) or "", view.all_runs
    exact = runs.loc[(runs["run"] == reference) | (runs["commit"] == reference), "commit"].tolist()
    return next(iter(exact or matching_commits(runs, reference)), None)


def choose_scope(
    view: View,
    shown: pd.Series | None = None,
    clears: Collection[str] = (),
    among: pd.DataFrame | None = None,
) -> None:
    """`shown` is a run of what the page shows. Without it, the choices start with "All".

    `clears` belong to one scope, though another device keeps the commits that it has too.
    `among` are the runs that the page can show.
    """
    runs = among = view.all_runs if among is None else among
    for name, narrower in (("project", ["branch"]), ("branch", [])):
        value = view.get(name) if shown is None else shown[name]
        device = (view.scope.device or "").lower()
        has_device = set(runs.loc[runs["device"].str.lower() == device, name].tolist())
        options = {
            own: Option(own, {} if own in has_device or not device else {"device": ""})
            for own in sorted(runs[name].unique())
        }
        _choose_place(view, name, options, shown, [*narrower, *clears])
        if name == "project" and (value := value or view.scope.project):
            runs = runs[runs[name].str.lower() == value.lower()]
    choose_device(view, among, shown, clears)


def _choose_place(
    view: View,
    name: str,
    options: dict[str, Option],
    shown: pd.Series | None,
    clears: list[str],
    blank_sets: Mapping[str, str] | None = None,
) -> None:
    if shown is not None:
        choose(name.capitalize(), name, options, shown[name], clears=clears)
    elif len(options) > 1 or view.get(name):
        label = "Default" if name == "branch" or name in view.defaults else "All"
        options = {"": Option(label, blank_sets or {})} | options
        choose(name.capitalize(), name, options, view.get(name), clears=clears)


def choose_device(
    view: View,
    among: pd.DataFrame,
    shown: pd.Series | None,
    clears: Collection[str],
    sets: Mapping[str, Mapping[str, str]] | None = None,
) -> None:
    """`sets` has what else some of the devices change, and under "" what "All" does."""
    runs = on_any_device(view, among)
    runs = runs if shown is None else runs[runs["project"] == shown["project"]]
    names = [name for name in _COMMIT_KEYS if name in clears]
    given = [name for name in names if view.get(name) not in (None, LATEST)]
    # A base that was chosen goes with the head that it was chosen for.
    given += ["head"] * (given == ["base"] and "head" in names)
    commits = {name: commit_of(view, name) for name in given}
    options, sets = {}, sets or {}
    for device in sorted(runs["device"].unique()):
        changes, lost = _commits_on(view, runs[runs["device"] == device], commits)
        label = f"{device} · other commits" if lost else device
        options[device] = Option(label, changes | dict(sets.get(device, {})))
    others = [name for name in clears if name not in names]
    _choose_place(view, "device", options, shown, others, sets.get(""))


def _commits_on(
    view: View, runs: pd.DataFrame, commits: Mapping[str, str | None]
) -> tuple[dict[str, str], bool]:
    """How the chosen commits are named among one device's runs, and whether it lacks them."""
    changes, head = {}, commits.get("head") or commits.get("commit")
    if head and not (runs["commit"] == head).any():
        return dict.fromkeys(commits, ""), True
    for name, commit in commits.items():
        given = view.get(name)
        # Compare takes a measured ancestor in place of a base that has no run.
        is_there = view.page == "compare" or (runs["commit"] == commit).any()
        if not (commit and is_there) or (name == "base" and commit == head):
            changes[name] = ""
        elif given != commit:
            changes[name] = commit
    return changes, False


def choose_any_place(view: View, among: pd.DataFrame) -> None:
    """For a page that has nothing to show where the URL points. `among` are runs that it can."""
    choose_scope(view, clears=["commit"], among=among)
    runs = among[among.index.isin(view.runs.index)]
    choose_commit(view, runs, blank="Latest")


def commit_options(
    view: View, runs: pd.DataFrame, name: str, *, single_runs: bool = False
) -> dict[str, Option]:
    """The newest, and those around the chosen one. With several branches, each names its own.

    `single_runs` adds each run of a commit that has several on a device.
    """
    # Runs have many columns, and to copy them all would take most of the time.
    runs = runs[["run", "date", "commit", "commit_date", "branch", "device"]]
    commits, chosen = runs.drop_duplicates("commit").iloc[::-1], commit_of(view, name)
    back = np.arange(len(commits))
    at = back[(commits["commit"] == chosen).to_numpy()].max(initial=0)
    commits = commits[(back < _NEAR) | (abs(back - at) <= _NEAR) | (back == len(back) - 1)]
    branched = runs["branch"].nunique() > 1
    columns = commits["commit"], commits["commit_date"].dt.date, commits["branch"]
    labels = {
        commit: f"{commit[:8]} · {date}" + f" · {branch}" * branched
        for commit, date, branch in zip(*(column.tolist() for column in columns), strict=True)
    }
    listed = runs[runs["commit"].isin(labels)]
    single = listed.duplicated(["commit", "device"], keep=False) & single_runs
    listed = listed[single | (listed["run"] == view.pins.get(name))].iloc[::-1]
    for run in listed[["run", "commit", "date"]].itertuples():
        labels[run.run] = f"{run.commit[:8]} · run {run.date:%m-%d %H:%M} UTC"
    return {value: Option(label) for value, label in labels.items()}


def choose_commit(
    view: View,
    runs: pd.DataFrame,
    label: str = "Commit",
    name: str = "commit",
    *,
    blank: str = "",
    clears: Iterable[str] = (),
) -> None:
    """`blank` names the option that leaves the parameter out, if there is one."""
    options = ({"": Option(blank)} if blank else {}) | commit_options(view, runs, name)
    value = view.pins.get(name) or view.get(name)
    if value and value not in options and (commit := commit_of(view, name)):
        value = commit
        options.setdefault(commit, Option(commit[:8]))
    # The page chose the device, and might choose another at another commit.
    keeps = {"device": view.pins.get("device", "")}
    choose(label, name, options, value, clears=clears, keeps=keeps, typed=TYPED)


def filter_options(view: View) -> dict[str, list[str]]:
    names = view.remember("names", lambda: filter_names(view.query(stored_problems)))
    return names | {"workload": [own.name for own in view.query(load_workloads)]}


def stored_backends(view: View) -> set[str]:
    return set(filter_options(view)["backend"])


def choose_filters(view: View, chosen: Mapping[str, Collection[str]] | None = None) -> None:
    """A filter shows if there is something to choose, or if the link uses it."""
    names, chosen = filter_options(view), view.selection.parameters() if chosen is None else chosen
    others = {key: key.capitalize() for key in chosen if key not in FILTERS}
    for name, label in (FILTERS | others).items():
        own = list(chosen.get(name, ()))
        options = sorted({*names.get(name, []), *own})
        if own or len(options) > (name != "workload"):
            choose_many(label, name, options, own, view.parameters.get(name, []))
