"""Widgets that read the URL and write it. They keep no state of their own."""

from collections.abc import Callable, Iterable, Mapping

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from kernwatch.history.results import filter_names, stored_problems
from kernwatch.store.workloads import load_workloads
from kernwatch.web.view import View

_FILTERS = {"op": "Op", "dtype": "Type", "backend": "Backend", "tag": "Tag", "workload": "Workload"}


def bar() -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall")


def _bound(name: str, value: object, others: Mapping[str, str]) -> tuple[str, Callable[[], None]]:
    """A widget's key, with its value set from the URL, and the callback that writes it back.

    The callback also sets the parameters in `others`, or clears those that are "".
    """
    key = f"control-{name}"
    st.session_state[key] = value

    def write() -> None:
        given = {own: st.query_params.get_all(own) for own in st.query_params}
        parameters = {**given, **others, name: st.session_state[key]}
        st.query_params.from_dict({own: texts for own, texts in parameters.items() if texts})

    return key, write


def choose(
    label: str,
    name: str,
    options: Mapping[str, str],
    value: str | None,
    *,
    clears: Iterable[str] = (),
    keeps: Mapping[str, str] | None = None,
) -> None:
    """`options` maps what is in the URL to what is shown; "" leaves the parameter out."""
    value = value or ""
    labels = {**options, value: options.get(value, value)}
    if len(labels) > 1:
        key, write = _bound(name, value, {**dict.fromkeys(clears, ""), **(keeps or {})})
        width = min(300, max(110, 56 + 7 * len(labels[value])))
        st.selectbox(label, labels, 0, labels.__getitem__, key, on_change=write, width=width)


def search_box(view: View, label: str, name: str, example: str, clears: Iterable[str]) -> None:
    key, write = _bound(name, view.get(name) or "", dict.fromkeys(clears, ""))
    st.text_input(label, key=key, on_change=write, placeholder=example, width=280)


def choose_scope(view: View, shown: pd.Series | None = None, clears: Iterable[str] = ()) -> None:
    """`shown` is a run of what the page shows. Without it, the choices start with "All"."""
    runs = view.all_runs
    for name, narrower in (("project", ["branch", "device"]), ("branch", []), ("device", [])):
        names = {own: own for own in sorted(runs[name].unique())}
        value = view.get(name) if shown is None else shown[name]
        if len(names) > 1 or (view.get(name) and shown is None):
            has_default = name == "branch" or name in view.defaults
            blank = {"": "Default" if has_default else "All"} if shown is None else {}
            choose(name.capitalize(), name, blank | names, value, clears=[*narrower, *clears])
        if name == "project" and value:
            runs = runs[runs[name].str.lower() == value.lower()]


def commit_labels(runs: pd.DataFrame) -> dict[str, str]:
    """The newest first. Where there are several branches, each commit names its own."""
    commits, branched = runs.drop_duplicates("commit").iloc[::-1], runs["branch"].nunique() > 1
    columns = commits["commit"], commits["commit_date"].dt.date, commits["branch"]
    return {
        commit: f"{commit[:8]} · {date}" + f" · {branch}" * branched
        for commit, date, branch in zip(*(column.tolist() for column in columns), strict=True)
    }


def choose_commit(view: View, runs: pd.DataFrame) -> None:
    choose("Commit", "commit", commit_labels(runs), view.pins["commit"])


def choose_filters(view: View) -> None:
    """A filter shows if there is something to choose, or if the link uses it."""
    selection = view.selection
    names = view.remember("names", lambda: filter_names(view.query(stored_problems)))
    names = names | {"workload": [own.name for own in view.query(load_workloads)]}
    others = {key: key.capitalize() for key in selection.parameters() if key not in _FILTERS}
    for name, label in (_FILTERS | others).items():
        chosen = list(getattr(selection, name))
        options = sorted({*names.get(name, []), *chosen})
        if chosen or len(options) > (name != "workload"):
            key, write = _bound(name, chosen, {})
            width = 190 if chosen else 105
            st.multiselect(label, options, key=key, on_change=write, placeholder="All", width=width)
