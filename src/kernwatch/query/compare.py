"""Comparing two commits, two devices or two variants."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis import verdicts
from kernwatch.analysis.cause import Finding
from kernwatch.analysis.compare import Judged, findings, judge_sides, judge_variants
from kernwatch.analysis.verdicts import Coverage
from kernwatch.errors import InputError, unknown
from kernwatch.model.alert import VERDICTS
from kernwatch.model.selection import Selection
from kernwatch.model.units import count_of
from kernwatch.proposal import Proposal, is_checked_out
from kernwatch.query.baselines import match_runs
from kernwatch.query.earlier_results import load_filled_sides
from kernwatch.query.lines import load_sides
from kernwatch.query.links import page_url
from kernwatch.query.results import require_known_names, select_rows, with_problem_keys
from kernwatch.query.runs import Scope, find_runs, list_runs
from kernwatch.query.unfinished import unfinished_jobs
from kernwatch.settings import load_settings, unused_settings
from kernwatch.store.database import Store

ROW_KEYS = (
    *("device", "clock", "backend", "variant", "base_us", "head_us", "ratio", "verdict", "cause"),
    *("noise", "threshold", "reason", "explanation", "worse_code"),
)
_JSON_KEYS = (
    *("base", "head", "geomean_ratio", "compared", "left_out", "verdict", "notes", "url"),
    *("has_baseline", "gate", "unchecked", "unfinished"),
)
_FINDING_KEYS = ("title", "device", "cause", "ratio", "kernel_count", "explanation", "evidence")
_ROW_COLUMNS = (
    *("problem", "op", "dtype", "tags", *ROW_KEYS),
    *("base_status", "head_status", "code", "gate", "unchecked", "muted", "regression", "finding"),
)


@dataclass(frozen=True)
class Comparison:
    """`rows` has one row for each kernel, the worst first, with these columns:

    problem, op, dtype, tags, device, clock, backend, variant
    base_us, head_us, ratio   NaN where a side has no time that may be used
    verdict, cause            one of `model.alert.VERDICTS`, and one of `CAUSES`
    noise                     the usual run-to-run noise of its time: 0.011 is ±1.1%
    threshold                 the change that it takes to be slower: 0.05 is 5%
    reason                    why a side has no time, else None
    explanation               what changed in its code, else None
    worse_code                with the verdict `worse`, a key of `analysis.codegen.FAULTS`
    base_status, head_status  a run's status, `suspect`, `not_run` or `identical`
    code                      "same" or "changed" by the code hash, else None
    gate                      "passed", "regression" or "unchecked"; None if the head lacks it
    unchecked                 why it is unchecked, else None
    muted                     whether the settings keep it from failing the gate
    regression                whether it regressed and is not muted
    finding                   its index in `findings`, else -1
    """

    # "commits", "files", "devices" or "variants".
    kind: str
    # Full SHAs. `base` is the commit that was really used, and None with no baseline.
    base: str | None
    head: str
    base_label: str
    head_label: str
    # Over the `compared` kernels that have a time on both sides; None if there is none.
    geomean_ratio: float | None
    compared: int
    # How many other kernels there are, by why they have no ratio.
    left_out: dict[str, int]
    # The answer in one sentence, and what else a reader should know.
    verdict: str
    notes: list[str]
    # Those of the notes that limit what the verdict covers.
    caveats: list[str]
    # False if some device's runs had nothing to be held against.
    has_baseline: bool
    # "passed", "regression", "unchecked" or "no_baseline"; None between devices or variants.
    gate: str | None
    # How many kernels keep the gate from passing, by why.
    unchecked: dict[str, int]
    # A sentence for each of the head's runs that did not finish.
    unfinished: list[str]
    url: str
    rows: pd.DataFrame = field(repr=False)
    # The kernels that moved or broke, grouped and titled as alerts are, the worst first.
    findings: list[Finding] = field(repr=False)

    @property
    def has_regression(self) -> bool:
        """A real slowdown, worse code or a newly broken kernel: not noise, and not the machine."""
        return bool(self.rows["regression"].any())


def compare_commits(
    store: Store, scope: Scope, selection: Selection, base: str | None, head: str
) -> Comparison:
    """`base` and `head` are SHAs, run ids or `latest~N`. `base` may be an unmeasured ancestor.

    With no `base`, that is the head's merge base, or else its parent.
    """
    matched = match_runs(store, scope, base, head)
    under_review = matched.proposed or is_checked_out(Path.cwd(), matched.head_commit)
    proposal = Proposal(matched.asked or "", matched.head_commit) if under_review else None
    settings = load_settings(proposal).alerts
    parts, notes = [], [*matched.notes, *unused_settings(proposal)]
    for match in matched.matches:
        device = match.head["device"].iloc[0]
        grid, past, filled = load_filled_sides(store, match)
        parts.append((device, judge_sides(grid, past, settings)))
        if filled:
            notes.append(
                f"The base has no result for {count_of(filled, 'kernel')} on {device}, or one from "
                "a bad night, so the last from an earlier night stands in."
            )
    link = {"base": matched.base_reference, "head": matched.head_reference} | vars(scope)
    labels = _short(matched.base_reference), _short(matched.head_reference)
    sides = Sides("commits", matched.base_commit, matched.head_commit, labels, link)
    coverage = coverage_of(store, [(match.base, match.head) for match in matched.matches])
    coverage = replace(coverage, only_base=matched.only_base)
    return summarise(store, sides, selection, parts, notes, coverage)


def coverage_of(store: Store, sides: list[tuple[pd.DataFrame, pd.DataFrame]]) -> Coverage:
    """`sides` are the base's and the head's runs of each device, kind and method."""
    return Coverage(
        [sentence for base, head in sides for sentence in unfinished_jobs(store, base, head)],
        sorted({head["device"].iloc[0] for base, head in sides if base.empty}),
    )


def compare_devices(
    store: Store, scope: Scope, selection: Selection, commit: str, base: str, head: str
) -> Comparison:
    """The devices `base` and `head` at one commit. `scope.device` is not used."""
    runs = find_runs(list_runs(store, Scope(scope.project, scope.branch)), commit)
    runs = runs[runs["kind"] != "built"]
    for device in (base, head):
        if device not in set(runs["device"]):
            raise unknown("device at this commit", device, runs["device"])
    sha, parts = runs["commit"].iloc[0], []
    for _, alike in runs.groupby(["kind", "method"]):
        grid = load_sides(store, alike[alike["device"] == base], alike[alike["device"] == head])
        parts.append((head, judge_sides(grid, None, load_settings().alerts, across_devices=True)))
    link = {"commit": sha, "base_device": base, "head_device": head, "project": scope.project}
    notes = [f"This compares two devices at {sha[:12]}, not two commits."]
    sides = Sides("devices", sha, sha, (base, head), link)
    return summarise(store, sides, selection, parts, notes)


def compare_variants(
    store: Store, scope: Scope, selection: Selection, commit: str, base: str, head: str
) -> Comparison:
    """The variants `base` and `head` at one commit, on the problems and backends that have both."""
    runs = find_runs(list_runs(store, scope), commit)
    sha, parts, known = runs["commit"].iloc[0], [], set()
    for (device, *_), alike in runs.groupby(["device", "kind", "method"]):
        grid = load_sides(store, alike)
        known |= set(grid.kernels["variant"])
        parts.append((device, judge_variants(grid, base, head, load_settings().alerts)))
    for variant in (base, head):
        if variant not in known:
            raise unknown("variant at this commit", variant, known)
    if selection.variant:
        raise InputError("Two variants are being compared, so leave out the variant filter.")
    link = {"commit": sha, "base_variant": base, "head_variant": head} | vars(scope)
    notes = [f"This compares two variants at {sha[:12]}, not two commits."]
    sides = Sides("variants", sha, sha, (base, head), link)
    return summarise(store, sides, selection, parts, notes)


def comparison_record(comparison: Comparison) -> dict[str, Any]:
    """The JSON of `kernwatch compare`."""
    return {key: getattr(comparison, key) for key in _JSON_KEYS} | {
        "regression": comparison.has_regression,
        "findings": [
            {key: getattr(finding, key) for key in _FINDING_KEYS} for finding in comparison.findings
        ],
        "rows": row_records(comparison.rows, "gate", "muted"),
    }


def row_records(rows: pd.DataFrame, *more_keys: str) -> list[dict[str, Any]]:
    return with_problem_keys(rows, (*ROW_KEYS, *more_keys))


@dataclass(frozen=True)
class Sides:
    """What is being compared."""

    kind: str
    base: str | None
    head: str
    labels: tuple[str, str]
    # The page's parameters; None where there is no page.
    link: dict[str, Any] | None


def summarise(
    store: Store,
    sides: Sides,
    selection: Selection,
    parts: list[tuple[str, Judged]],
    notes: list[str],
    coverage: Coverage | None = None,
) -> Comparison:
    """Kernels are judged before they are selected, so that a filter changes no verdict.

    Only commits and files have a `coverage`, and a gate.
    """
    require_known_names(store, selection)
    gated, coverage = coverage is not None, coverage or Coverage()
    frames, found, caveats = [], list[Finding](), [*coverage.unfinished, *notes]
    for device, judged in parts:
        rows = select_rows(judged.rows, selection).assign(device=device, finding=-1)
        for finding, members in findings(judged, rows.index.to_numpy(), device):
            rows.loc[members, "finding"] = len(found)
            found.append(finding)
        frames.append(rows)
        notes = [*notes, *(judged.notes if len(rows) else ())]
    rows = pd.concat(frames, ignore_index=True)[list(_ROW_COLUMNS)]
    if not gated:
        rows = rows.assign(gate=None, unchecked=None, regression=False)
    order = sorted(range(len(found)), key=lambda index: found[index].rank)
    rows["finding"] = np.append(np.argsort(order), -1).astype(int)[rows["finding"].to_numpy(int)]
    verdict = verdicts.summary(rows, coverage) if gated else verdicts.contrast(rows, *sides.labels)
    return Comparison(
        kind=sides.kind,
        base=sides.base,
        head=sides.head,
        base_label=sides.labels[0],
        head_label=sides.labels[1],
        geomean_ratio=verdicts.geomean(rows),
        compared=int(rows["ratio"].notna().sum()),
        left_out=dict(Counter(verdicts.left_out(rows)).most_common()),
        verdict=verdict,
        notes=list(dict.fromkeys([*caveats, *notes])),
        caveats=list(dict.fromkeys(caveats)),
        has_baseline=verdicts.has_baseline(rows, coverage),
        gate=verdicts.gate_of(rows, coverage) if gated else None,
        unchecked=verdicts.unchecked_counts(rows),
        unfinished=list(coverage.unfinished),
        url=page_url("compare", sides.link | selection.parameters()) if sides.link else "",
        rows=_worst_first(rows),
        findings=[found[index] for index in order],
    )


def _worst_first(rows: pd.DataFrame) -> pd.DataFrame:
    lost = (rows["head_us"] - rows["base_us"]).abs().fillna(0).to_numpy(float)
    verdict = rows["verdict"].map(VERDICTS.index).to_numpy(int)
    checked = (rows["unchecked"].isna() | rows["muted"]).to_numpy(bool)
    order = np.lexsort((-lost, verdict, checked, ~rows["regression"].to_numpy(bool)))
    return rows.iloc[order].reset_index(drop=True)


def _short(reference: str) -> str:
    """A run's id stays whole."""
    return reference[:12] if reference.isalnum() else reference
