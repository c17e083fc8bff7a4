"""Comparing two commits, two devices or two variants."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis import gate as verdicts
from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.compare import Judged, findings, judge_sides, judge_variants
from kernwatch.analysis.gate import Coverage
from kernwatch.errors import InputError, unknown
from kernwatch.github import Proposal, is_checked_out
from kernwatch.history.baselines import match_runs
from kernwatch.history.lines import load_sides
from kernwatch.history.results import require_known_names, select_rows, with_problem_keys
from kernwatch.history.runs import Scope, find_runs, list_runs
from kernwatch.history.sides import load_filled_sides
from kernwatch.model.alert import VERDICTS
from kernwatch.model.metric import count_of
from kernwatch.model.selection import Selection
from kernwatch.report.links import page_url
from kernwatch.settings import Settings, load_settings, unused_settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import INTO
from kernwatch.store.queries import runs_in

# Whether the head of a comparison did all that it set out to do.


def unfinished_jobs(store: Store, base: pd.DataFrame, head: pd.DataFrame) -> list[str]:
    """A sentence for each job of `head` that fell short, and that no other has made good.

    A job is a run, or the runs that are shards of one selection, a shard's second try included.
    """
    if ((head["state"] == "complete") & (head["kernels"] >= head["planned"])).all():
        return []
    parts = _read_parts(store, pd.concat([base, head]))
    of_base, of_head = (parts[parts["run_key"].isin(side["run_key"])] for side in (base, head))
    jobs = [(own, _missing_shards(own, of_base)) for _, own in of_head.groupby("job")]
    finished = [own for own, missing in jobs if not missing and _unfinished_parts(own).empty]
    sentences = []
    for own, missing in jobs:
        if not any(other is own or _makes_good(store, other, own, missing) for other in finished):
            sentences.append(_shortfall(own, missing, head["device"].iloc[0]))
    return sentences + _refusals(store, of_base, of_head, head["device"].iloc[0])


def _refusals(store: Store, base: pd.DataFrame, head: pd.DataFrame, device: str) -> list[str]:
    """A refused row names no kernel, so it may be any that the base has and the head lacks."""
    totals = head[head["joined"] & head["finished"]].groupby("run")[["planned", "results"]].sum()
    short = totals.index[totals["planned"] > totals["results"]]
    if short.empty or base.empty or _kernels(store, base) <= _kernels(store, head):
        return []
    return [
        f"The head's run {run} on {device} lacks kernels of the base, and its import refused rows. "
        "Mend those, and import the whole file again."
        for run in short
    ]


def _read_parts(store: Store, runs: pd.DataFrame) -> pd.DataFrame:
    """Files that were imported into one run are its shards, in their order of arrival."""
    query = f"""SELECT run_key, run, coalesce(run_group, run) AS job, shards, planned, results,
                    coalesce(starts_with(run_group, '{INTO}'), false) AS joined,
                    complete AND (joined OR results >= planned) AS finished,
                    CASE WHEN coalesce(starts_with(run_group, '{INTO}'), true)
                              AND count(*) OVER (PARTITION BY run_key) = shards
                         THEN row_number() OVER (PARTITION BY run_key ORDER BY parts.rowid)
                         ELSE shard END AS shard
                FROM parts JOIN runs USING (run_key) WHERE {runs_in(runs["run_key"])}"""
    with store.read() as connection:
        return connection.execute(query).df()


def _missing_shards(job: pd.DataFrame, base: pd.DataFrame) -> set[int]:
    """All are expected, unless the base was split alike and has only some of them."""
    count = int(job["shards"].max())
    expected = set(range(1, count + 1))
    if len(base):
        largest = base.groupby("job")["results"].sum().idxmax()
        if base.loc[base["job"] == largest, "shards"].max() == count:
            expected = set(base.loc[base["shards"] == count, "shard"])
    return expected - set(job["shard"])


def _unfinished_parts(job: pd.DataFrame) -> pd.DataFrame:
    return job[~job["shard"].isin(job.loc[job["finished"], "shard"])]


def _planned(job: pd.DataFrame) -> int:
    return int(job.groupby("shard")["planned"].max().sum())


def _makes_good(store: Store, finished: pd.DataFrame, job: pd.DataFrame, missing: set[int]) -> bool:
    """A plan's kernels are not stored, so this goes by their number and by those that ran."""
    more, ran = _planned(finished) - _planned(job), _kernels(store, job)
    if more < (1 if missing else 0):
        return False
    return ran <= _kernels(store, finished) if ran else more == 0


def _kernels(store: Store, job: pd.DataFrame) -> set[tuple[int]]:
    query = f"SELECT DISTINCT kernel_key FROM results WHERE {runs_in(job['run_key'])}"
    with store.read() as connection:
        return set(connection.execute(query).fetchall())


def _shortfall(job: pd.DataFrame, missing: set[int], device: str) -> str:
    run = f"The head's run {job['run'].iloc[0]} on {device}"
    if missing:
        shards = ", ".join(f"{shard}/{job['shards'].max()}" for shard in sorted(missing)[:8])
        more = f" and {len(missing) - 8:,} more" * (len(missing) > 8)
        return f"{run} lacks the shards {shards}{more}. Collect or import them."
    done = int(job.groupby("shard")["results"].max().sum())
    return (
        f"{run} is partial: {done:,} of {_planned(job):,} kernels. Run its command again, with "
        "--resume."
    )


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
    findings: list[ChangeGroup] = field(repr=False)

    @property
    def has_regression(self) -> bool:
        """A real slowdown, worse code or a newly broken kernel: not noise, and not the machine."""
        return bool(self.rows["regression"].any())


def compare_commits(
    store: Store,
    scope: Scope,
    selection: Selection,
    base: str | None,
    head: str,
    *,
    settings: Settings | None = None,
) -> Comparison:
    """`base` and `head` are SHAs, run ids or `latest~N`. `base` may be an unmeasured ancestor.

    With no `base`, that is the head's merge base, or else its parent.
    """
    matched = match_runs(store, scope, base, head)
    under_review = matched.proposed or is_checked_out(Path.cwd(), matched.head_commit)
    proposal = Proposal(matched.asked or "", matched.head_commit) if under_review else None
    rules = (settings if settings and not proposal else load_settings(proposal)).alerts
    parts, notes = [], [*matched.notes, *unused_settings(proposal)]
    for match in matched.matches:
        device = match.head["device"].iloc[0]
        grid, past, filled = load_filled_sides(store, match)
        parts.append((device, judge_sides(grid, past, rules)))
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
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    base: str,
    head: str,
    *,
    settings: Settings | None = None,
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
        parts.append(
            (
                head,
                judge_sides(grid, None, (settings or load_settings()).alerts, across_devices=True),
            )
        )
    link = {"commit": sha, "base_device": base, "head_device": head, "project": scope.project}
    notes = [f"This compares two devices at {sha[:12]}, not two commits."]
    sides = Sides("devices", sha, sha, (base, head), link)
    return summarise(store, sides, selection, parts, notes)


def compare_variants(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    base: str,
    head: str,
    *,
    settings: Settings | None = None,
) -> Comparison:
    """The variants `base` and `head` at one commit, on the problems and backends that have both."""
    runs = find_runs(list_runs(store, scope), commit)
    sha, parts, known = runs["commit"].iloc[0], [], set()
    for (device, *_), alike in runs.groupby(["device", "kind", "method"]):
        grid = load_sides(store, alike)
        known |= set(grid.kernels["variant"])
        parts.append(
            (device, judge_variants(grid, base, head, (settings or load_settings()).alerts))
        )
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
    frames, found, caveats = [], list[ChangeGroup](), [*coverage.unfinished, *notes]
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
