"""Comparing two commits, two devices or two variants. `report.comparison` adds the words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.compare import (
    Judged,
    JudgingNote,
    change_groups,
    judge_sides,
    judge_variants,
)
from kernwatch.analysis.gate import Coverage, UnfinishedJob
from kernwatch.errors import InputError, NotFoundError, unknown
from kernwatch.history.baselines import ALIKE, BaseCaveat, Match
from kernwatch.history.lines import load_sides
from kernwatch.history.results import require_stored_names, select_rows
from kernwatch.history.runs import Scope, find_runs, list_runs
from kernwatch.history.sides import grids_of, load_match, unfinished_jobs
from kernwatch.model.alert import VERDICTS, AlertSettings
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store


@dataclass(frozen=True)
class ComparedSides:
    kind: Literal["commits", "files", "devices", "variants"]
    # Full SHAs, or the files' names. `base` is the commit that was used, and None with no baseline.
    base: str | None
    head: str
    # What picks each side: a full SHA, a run's id, a file, a device or a variant.
    names: tuple[str, str]
    scope: Scope = field(default_factory=Scope)


@dataclass(frozen=True)
class Comparison:
    """`rows` has one row for each kernel, the worst first, with these columns:

    problem, record, op, dtype, tags, device, clock, backend, variant
    base_us, head_us, ratio   NaN where a side has no time that may be used
    verdict, cause            one of `model.alert.VERDICTS`, and one of `CAUSES`
    noise                     the usual run-to-run noise of its time: 0.011 is ±1.1%
    threshold                 the change that it takes to be slower: 0.05 is 5%
    reason                    why a side has no time, else None
    explanation               what changed in its code, else None
    worse_code                with the verdict `worse`, the statistic that got worse
    base_status, head_status  a run's status, `suspect`, `not_run` or `identical`
    code                      "same" or "changed" by the code hash, else None
    gate                      "passed", "regression" or "unchecked"; None if the head lacks it
    unchecked                 why, as a `gate.Unchecked`, else None
    muted                     whether the settings keep it from failing the gate
    regression                whether it regressed and is not muted
    finding                   its index in `groups`, else -1
    """

    sides: ComparedSides
    selection: Selection
    rows: pd.DataFrame = field(repr=False)
    # The kernels that moved or broke, grouped as in alerts, the worst first.
    groups: list[ChangeGroup] = field(repr=False)
    notes: list[JudgingNote]
    # None between devices or variants, which have no gate.
    coverage: Coverage | None = None
    caveats: Sequence[BaseCaveat] = ()


def compare_matches(
    store: Store,
    sides: ComparedSides,
    matches: list[Match],
    selection: Selection,
    settings: AlertSettings,
    *,
    caveats: Sequence[BaseCaveat],
    only_base: Sequence[str],
    head_refused_rows: bool = False,
) -> Comparison:
    """Of commits or files. `only_base` are the devices on which the head did not run."""
    with store.read() as connection:
        require_stored_names(connection, selection)
        loaded = [load_match(connection, match) for match in matches]
    parts, caveats = [], list(caveats)
    for data in loaded:
        grid, past, count = grids_of(data)
        parts.append((data.match.device, judge_sides(grid, past, settings)))
        if count:
            caveats.append(BaseCaveat("earlier_results", data.match.device, count=count))
    unfinished = [job for data in loaded for job in unfinished_jobs(data)]
    if head_refused_rows and any(judged.rows["gate"].isna().any() for _, judged in parts):
        unfinished.append(UnfinishedJob("refused_file", sides.head))
    no_baseline = sorted({match.device for match in matches if match.base.empty})
    coverage = Coverage(unfinished, no_baseline, only_base)
    return replace(_selected(sides, selection, parts), coverage=coverage, caveats=caveats)


def compare_devices(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    devices: tuple[str, str],
    settings: AlertSettings,
) -> Comparison:
    """The base's device and the head's at one commit. `scope.device` is not used."""
    runs = find_runs(list_runs(store, Scope(scope.project, scope.branch)), commit)
    runs = runs[runs["kind"] != "built"]
    _require_two("device", devices, set(runs["device"]))
    sha, parts = runs["commit"].iloc[0], []
    for _, alike in runs.groupby(["kind", "method"]):
        grid = load_sides(store, *(alike[alike["device"] == device] for device in devices))
        parts.append((devices[1], judge_sides(grid, None, settings, across_devices=True)))
    sides = ComparedSides("devices", sha, sha, devices, Scope(scope.project))
    return _without_gate(store, sides, selection, parts)


def compare_variants(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    variants: tuple[str, str],
    settings: AlertSettings,
) -> Comparison:
    """The base's variant and the head's at one commit, on the kernels that have both."""
    runs = find_runs(list_runs(store, scope), commit)
    grids = [(key[0], load_sides(store, alike)) for key, alike in runs.groupby(ALIKE)]
    _require_two("variant", variants, {v for _, grid in grids for v in grid.kernels["variant"]})
    if selection.variant:
        raise InputError("Two variants are being compared, so leave out the variant filter.")
    parts = [(device, judge_variants(grid, *variants, settings)) for device, grid in grids]
    sha = runs["commit"].iloc[0]
    sides = ComparedSides("variants", sha, sha, variants, scope)
    return _without_gate(store, sides, selection, parts)


def _require_two(kind: str, names: tuple[str, str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(f"{kind} at this commit", name, known, error=NotFoundError)
    if names[0] == names[1]:
        raise InputError(f"Both sides are the {kind} {names[0]}. Choose two different ones.")


def _without_gate(
    store: Store, sides: ComparedSides, selection: Selection, parts: list[tuple[str, Judged]]
) -> Comparison:
    with store.read() as connection:
        require_stored_names(connection, selection)
    no_gate = {"gate": None, "unchecked": None, "regression": False}
    parts = [(device, replace(own, rows=own.rows.assign(**no_gate))) for device, own in parts]
    return _selected(sides, selection, parts)


def _selected(
    sides: ComparedSides, selection: Selection, parts: list[tuple[str, Judged]]
) -> Comparison:
    """Kernels are judged before they are selected, so that a filter changes no verdict."""
    frames, groups, notes = [], list[ChangeGroup](), list[JudgingNote]()
    for device, judged in parts:
        rows = select_rows(judged.rows, selection).assign(device=device, finding=-1)
        for group, members in change_groups(judged, rows.index.to_numpy(), device):
            rows.loc[members, "finding"] = len(groups)
            groups.append(group)
        frames.append(rows)
        notes += judged.notes if len(rows) else ()
    rows = pd.concat(frames, ignore_index=True).drop(columns="base_codegen")
    order = sorted(range(len(groups)), key=lambda index: groups[index].rank)
    rows["finding"] = np.append(np.argsort(order), -1).astype(int)[rows["finding"].to_numpy(int)]
    return Comparison(sides, selection, _worst_first(rows), [groups[at] for at in order], notes)


def _worst_first(rows: pd.DataFrame) -> pd.DataFrame:
    lost = (rows["head_us"] - rows["base_us"]).abs().fillna(0).to_numpy(float)
    verdict = rows["verdict"].map(VERDICTS.index).to_numpy(int)
    checked = (rows["unchecked"].isna() | rows["muted"]).to_numpy(bool)
    order = np.lexsort((-lost, verdict, checked, ~rows["regression"].to_numpy(bool)))
    return rows.iloc[order].reset_index(drop=True)
