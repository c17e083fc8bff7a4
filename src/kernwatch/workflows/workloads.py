"""Adding and removing workloads, and what they cost at a commit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from kernwatch.errors import InputError, NotFoundError, unknown
from kernwatch.formats.problem_lists.built_in import built_in_names
from kernwatch.formats.workloads import about_list, load_problem_list, make_workload
from kernwatch.history.references import load_references
from kernwatch.history.runs import ALIKE, LATEST, Scope, find_runs, list_runs, main_line
from kernwatch.history.workloads import (
    built_in_workload,
    cost_series,
    find_workload,
    load_commits,
    runs_with,
)
from kernwatch.model.run import now
from kernwatch.model.selection import Selection
from kernwatch.model.workload import ONLY_TRACKED, Step, Workload, WorkloadCost
from kernwatch.runner.plan import is_a_night
from kernwatch.store.database import Store
from kernwatch.store.workloads import add_workloads, applying, load_versions, load_workloads
from kernwatch.workflows.context import Context
from kernwatch.workflows.options import require_range

_LONGEST_NAME, _LONGEST_UNIT = 100, 40


@dataclass(frozen=True)
class AddWorkload:
    name: str
    # None for a built-in workload, or for an earlier version as NAME@VERSION.
    file: Path | None = None
    per: str | None = None
    # How many of `per` the file's calls cover, in place of what it says itself.
    steps: int | None = None
    step: Step = field(default_factory=Step)


def add_workload(request: AddWorkload, context: Context) -> tuple[Workload, Workload | None]:
    """The new version, and the one that applied before."""
    name = _word("A workload's name", request.name, _LONGEST_NAME)
    require_range("--steps", request.steps, 1)
    context.require_lasting_store()
    store = context.open_store()
    store.require_writable()
    versions = load_versions(store)
    if request.file:
        per = _word("--per", "step" if request.per is None else request.per, _LONGEST_UNIT)
        if request.step.phase == "prefill" and per.lower() == "token" and not request.steps:
            per = "prompt"
            context.say("A prefill's calls make a prompt, so that is the unit, and not a token.")
        listed = load_problem_list(request.file, request.step)
        context.say(about_list(request.file, listed))
        workload = make_workload(name, listed, per, request.steps)
        if not listed.counted and (request.per or request.steps):
            context.say(
                f"So its sum is no cost per {per}. A trace, a log or a column `calls` has counts."
            )
    elif request != AddWorkload(request.name):
        raise InputError("These options describe a file. Give FILE after the name, or no option.")
    elif name in built_in_names():
        workload = built_in_workload(name)
    elif "@" in name:
        workload = replace(find_workload(versions, name), time=now())
    else:
        known = unknown("built-in workload", name, built_in_names())
        raise InputError(f"{known} For your own, give a trace, log or config.json after the name.")
    before = next((own for own in applying(versions) if own.name == workload.name), None)
    add_workloads(store, [workload])
    context.refresh_alerts(store)
    return workload, before


def _word(what: str, text: str, longest: int) -> str:
    text = text.strip()
    if not (0 < len(text) <= longest and text.isprintable()) or "," in text:
        raise InputError(f"{what} must be one line of 1 to {longest} characters, with no comma.")
    return text


def remove_workload(name: str, context: Context) -> Workload:
    store = context.open_store(for_reading=True)
    stored = {own.name: own for own in load_workloads(store)}
    if name not in stored:
        raise unknown("workload", name, stored, error=NotFoundError)
    context.record_alert_ids(store)
    add_workloads(store, [Workload(name=name, time=now())])
    return stored[name]


def start_with_built_ins(store: Store, selection: Selection, target: str, context: Context) -> None:
    """A GPU's whole night in a store that never had a workload, so that it answers in models."""
    is_whole = is_a_night(selection) and not (selection.op or selection.dtype or selection.tag)
    if is_whole and target != "cpu" and not load_versions(store):
        add_workloads(store, map(built_in_workload, built_in_names()))
        context.say("Added the built-in workloads; `kernwatch workload remove NAME` drops one.")


def workload_cost(
    name: str, scope: Scope, commit: str | None, context: Context
) -> list[WorkloadCost]:
    """By default on each device at the last commit that ran any of its kernels."""
    store, settings = context.open_store(for_reading=True), context.settings
    workload = find_workload(load_versions(store), name)
    references = load_references(store, settings)
    scope, keys = scope.with_default_project(settings.project), runs_with(store, [workload])

    def having(runs: pd.DataFrame) -> pd.DataFrame:
        return runs[runs["run_key"].isin(keys) & (runs["kind"] != "built")]

    if commit:
        runs = having(references.find(references.narrowed(scope, commit), commit))
    elif len(runs := having(references.history.in_scope(scope))):
        line = references.history.reachable(main_line(runs, settings.branch))
        runs = pd.concat(find_runs(own, LATEST) for _, own in line.groupby("device"))
    return list(_costs(store, runs, [workload]))


def _costs(
    store: Store, runs: pd.DataFrame, workloads: Sequence[Workload]
) -> Iterator[WorkloadCost]:
    """`runs` are of one commit on each device."""
    for (device, *_), alike in runs.groupby(ALIKE):
        grid = load_commits(store, alike, workloads)
        for workload in workloads:
            yield from (series.cost for series in cost_series(grid, workload, device))


def say_costs(
    store: Store, workloads: Sequence[Workload], run_ids: list[str], context: Context
) -> None:
    if not workloads:
        return
    runs = list_runs(store, Scope())
    costs = _costs(store, runs[runs["run"].isin(run_ids)], workloads)
    if lines := [f"{own.workload} on {own.backend}: {own.words}." for own in costs if own.time_us]:
        context.say("\n".join([*lines, ONLY_TRACKED]))
