"""The pickers of the Compare page."""

import pandas as pd

from kernwatch.history.baselines import variant_runs, variants_of
from kernwatch.history.results import metric_units
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import TIME, metric_label
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.documents import comparison_document
from kernwatch.report.offline import offline_html
from kernwatch.web import controls
from kernwatch.web.compare import PICKERS, SIDES, runs_at_head
from kernwatch.web.documents import save_html
from kernwatch.web.markup import section, tabs
from kernwatch.web.picker import Option
from kernwatch.web.view import View


def choices(view: View, comparison: ComparisonReport) -> None:
    section(PICKERS)
    if comparison.kind == "ab":
        with controls.bar():
            _choose_metric(view, comparison)
            controls.choose_filters(view)
            _save(comparison)
        return
    at_head = runs_at_head(view, comparison)
    runs = view.all_runs[view.all_runs["project"] == at_head["project"].iloc[-1]]
    at_head = controls.on_any_device(view, at_head)
    devices = at_head.loc[at_head["kind"] != "built", "device"].unique().tolist()
    variants = view.query(variants_of, at_head[at_head.index.isin(view.runs.index)])
    _kinds(view, comparison, devices, variants)
    with controls.bar():
        if comparison.kind == "commits":
            _choose_commits(view, runs)
            _choose_metric(view, comparison)
            controls.choose_scope(view, clears=["head", "commit", "base"])
        elif comparison.kind == "devices":
            _choose_devices(view, runs, devices)
        else:
            _choose_variants(view, runs, variants, comparison.head)
        controls.choose_filters(view)
        _save(comparison)


def without_baseline(view: View) -> None:
    head = view.references.find(view.scope_of(view.pins["head"]), view.pins["head"]).iloc[-1]
    with controls.bar():
        _choose_commits(view, view.all_runs[view.all_runs["project"] == head["project"]])
        controls.choose_scope(view, clears=["head", "commit"])


def _choose_devices(view: View, runs: pd.DataFrame, known: list[str]) -> None:
    sides = _choose_sides(view, SIDES["devices"], known)
    timed = controls.on_any_device(view, runs[runs["kind"] != "built"])
    both = _with_both(["commit"], *(timed[timed["device"] == own] for own in sides))
    controls.choose_commit(view, both, clears=["device"])


def _choose_variants(view: View, runs: pd.DataFrame, known: list[str], commit: str) -> None:
    sides, runs = _choose_sides(view, SIDES["variants"], known), controls.on_any_device(view, runs)
    having = (runs[runs["run_key"].isin(view.query(variant_runs, own))] for own in sides)
    both = _with_both(["commit", "device"], *having)
    controls.choose_commit(view, both[both.index.isin(view.runs.index)])
    # A device's latest commit may lack them, so each names one that has both.
    sets = {"": {"commit": commit}}
    for device, own in both.groupby("device")["commit"]:
        sets[device] = {"commit": commit if (own == commit).any() else own.iloc[-1]}
    controls.choose_device(view, both, None, ["commit"], sets)


def _choose_sides(view: View, names: tuple[str, str], known: list[str]) -> list[str]:
    """To choose what the other side has is to swap the two."""
    sides = [str(view.get(name)) for name in names]
    for own, label in enumerate(("Base", "Head")):
        swap = {names[1 - own]: sides[own]}
        options = {name: Option(name, swap if name == sides[1 - own] else {}) for name in known}
        controls.choose(label, names[own], options, sides[own])
    return sides


def _with_both(place: list[str], base: pd.DataFrame, head: pd.DataFrame) -> pd.DataFrame:
    """The head's runs at each place that the base has a run at too."""
    return head[head.set_index(place).index.isin(base.set_index(place).index)]


def _save(comparison: ComparisonReport) -> None:
    name = f"compare-{comparison.head[:8]}"
    save_html(name, lambda: offline_html(comparison_document(comparison)))


def _choose_metric(view: View, comparison: ComparisonReport) -> None:
    names = {name: metric_label(name) for name in view.query(metric_units)}
    options = {"": metric_label(TIME.name), **names}
    chosen = comparison.metric.name * (comparison.metric != TIME)
    controls.choose("Metric", "metric", options, chosen, clears=["verdict", "outcome", "sort"])


def _kinds(
    view: View, comparison: ComparisonReport, devices: list[str], variants: list[str]
) -> None:
    links = {"commits": view.filtered("compare", head=comparison.head)}
    ordered = sorted(variants, key=lambda name: name != DEFAULT_VARIANT)
    for kind, names in (("devices", devices), ("variants", ordered)):
        if len(names) > 1:
            sides = dict(zip(SIDES[kind], names, strict=False))
            links[kind] = view.filtered("compare", commit=comparison.head, variant=None, **sides)
    links[comparison.kind] = view.here()
    if len(links) > 1:
        tabs((f"Two {kind}", href, kind == comparison.kind) for kind, href in links.items())


def _choose_commits(view: View, runs: pd.DataFrame) -> None:
    """Each side keeps the other. The base may be of any branch."""
    heads = runs[runs.index.isin(view.runs.index)]
    bases = runs[runs["device"].isin(heads["device"].unique())]
    base, head = view.pins.get("base", ""), view.pins["head"]
    options = controls.commit_options(view, bases, "base", single_runs=True)
    options.pop(head, None)
    if options:
        options = options if base else {"": Option("None"), **options}
        controls.choose(
            "Base",
            "base",
            options,
            base,
            clears=["commit"],
            keeps={"head": head},
            typed=controls.TYPED,
        )
    options = controls.commit_options(view, heads, "head", single_runs=True)
    if base in options:
        # It is then compared with the commit before it.
        options[base] = options[base]._replace(sets={"base": ""})
    controls.choose(
        "Head", "head", options, head, clears=["commit"], keeps={"base": base}, typed=controls.TYPED
    )
