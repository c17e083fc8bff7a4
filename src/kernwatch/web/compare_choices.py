"""The pickers of the Compare page."""

import pandas as pd

from kernwatch.history.baselines import variants_of
from kernwatch.history.results import metric_units
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import TIME, metric_label
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.documents import comparison_document
from kernwatch.report.offline import offline_html
from kernwatch.web import controls
from kernwatch.web.compare import SIDES, runs_at_head
from kernwatch.web.documents import save_html
from kernwatch.web.markup import tabs
from kernwatch.web.view import View


def choices(view: View, comparison: ComparisonReport) -> None:
    if comparison.kind == "ab":
        with controls.bar():
            _choose_metric(view, comparison)
            controls.choose_filters(view)
            _save(comparison)
        return
    at_head = runs_at_head(view, comparison)
    runs = view.all_runs[view.all_runs["project"] == at_head["project"].iloc[-1]]
    devices = at_head.loc[at_head["kind"] != "built", "device"].unique().tolist()
    variants = view.query(variants_of, at_head[at_head["run"].isin(view.runs["run"])])
    _kinds(view, comparison, devices, variants)
    with controls.bar():
        if comparison.kind == "commits":
            _choose_commits(view, runs)
            _choose_metric(view, comparison)
        else:
            options = {
                name: name for name in (devices if comparison.kind == "devices" else variants)
            }
            for label, name in zip(("Base", "Head"), SIDES[comparison.kind], strict=True):
                controls.choose(label, name, options, view.get(name))
            controls.choose_commit(view, runs)
        if comparison.kind != "devices":
            controls.choose_scope(view, clears=["base", "head"])
        controls.choose_filters(view)
        _save(comparison)


def _save(comparison: ComparisonReport) -> None:
    name = f"compare-{comparison.head[:8]}"
    save_html(name, lambda: offline_html(comparison_document(comparison)))


def _choose_metric(view: View, comparison: ComparisonReport) -> None:
    names = {name: metric_label(name) for name in view.query(metric_units)}
    options = {"": metric_label(TIME.name), **names}
    chosen = comparison.metric.name * (comparison.metric != TIME)
    controls.choose("Metric", "metric", options, chosen, clears=["verdict", "sort"])


def _kinds(
    view: View, comparison: ComparisonReport, devices: list[str], variants: list[str]
) -> None:
    links = {"commits": view.filtered("compare", head=comparison.head)}
    ordered = sorted(variants, key=lambda name: name != DEFAULT_VARIANT)
    for kind, names in (("devices", devices), ("variants", ordered)):
        if len(names) > 1:
            sides = dict(zip(SIDES[kind], names, strict=False))
            links[kind] = view.filtered("compare", commit=comparison.head, variant=None, **sides)
    if len(links) > 1:
        tabs((f"Two {kind}", href, kind == comparison.kind) for kind, href in links.items())


def _choose_commits(view: View, runs: pd.DataFrame) -> None:
    """Any commit of any branch, or one run of a commit that has several on a device."""
    options = controls.commit_labels(runs)
    repeated = runs[runs.duplicated(["commit", "device"], keep=False)].iloc[::-1]
    options |= {
        run.run: f"{run.commit[:8]} · run {run.date:%m-%d %H:%M} UTC"
        for run in repeated.itertuples()
    }
    for label, name, other in (("Base", "base", "head"), ("Head", "head", "base")):
        keeps = {other: view.pins[other]}
        controls.choose(label, name, options, view.pins[name], keeps=keeps)
