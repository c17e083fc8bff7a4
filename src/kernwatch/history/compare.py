"""Comparing two commits, two devices or two variants. `report.comparison` adds the words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.compare import (
    Judged,
    JudgingNote,
    change_groups,
    judge_sides,
    judge_variants,
    notes_on,
)
from kernwatch.analysis.decided import COLUMNS, KnownStep, may_be_known, with_standings
from kernwatch.analysis.earlier_results import (
    filled_sides,
    missing_on_base,
    without_bad_night,
    without_base_times,
)
from kernwatch.analysis.gate import ACCEPTED, KNOWN, Coverage, UnfinishedJob, failed_metrics
from kernwatch.analysis.grid import KERNEL, Grid, GridCells, grid_of_nights
from kernwatch.analysis.interleaved import by_intervals
from kernwatch.analysis.metric_compare import by_metric, metric_groups, with_metrics
from kernwatch.errors import InputError, NotFoundError, unknown
from kernwatch.history.baselines import (
    BaseCaveat,
    ComparedSides,
    Match,
    Matched,
    last_nights,
)
from kernwatch.history.references import read_references
from kernwatch.history.results import load_cells, load_sides, require_stored_names, select_rows
from kernwatch.history.runs import ALIKE, Scope
from kernwatch.model.alert import VERDICTS
from kernwatch.model.alert_settings import AlertSettings, Mute
from kernwatch.model.kernel import without_flags
from kernwatch.model.metric import TIME, Metric
from kernwatch.model.selection import Selection
from kernwatch.settings import Settings
from kernwatch.store.database import Connection, Store
from kernwatch.store.queries import read_job_parts, read_last_runs

# More than the few that count, since a short time budget leaves a kernel out of some nights.
_RECENT_NIGHTS_READ = 14
# Narrows a selection. It takes a problem and a backend.
KernelFilter = Callable[[str, str], bool]


@dataclass(frozen=True)
class Comparison:
    """`rows` has one row for each kernel, the worst first, with these columns:

    problem, record, op, dtype, tags, device, clock, backend, variant
    base_us, head_us, ratio   NaN where a side has no time that may be used
    verdict, cause            one of `model.alert.VERDICTS`, and one of `CAUSES`
    noise                     the usual noise of its move between two runs: 0.011 is ±1.1%
    shared_noise              the part of that which its backend's kernels have in common
    short_history             whether that rests on too few nights
    threshold                 the change that it takes to be slower: 0.05 is 5%
    reason                    why a side has no time, else None
    code_stats                where its code changed, the statistics of both sides; else None
    worse_code                with the verdict `worse`, the statistic that got worse
    base_status, head_status  a run's status, `suspect`, `not_run` or `identical`
    code                      "same" or "changed" by the code hash, else None
    gate                      "passed", "regression" or "unchecked"; None if the head lacks it
    unchecked                 why, as a `gate.Unchecked`, else None
    muted                     whether the settings keep it from failing the gate
    regression                whether it regressed, and is neither muted nor accepted
    standing                  of a regression or an accepted one, one of `gate.STANDINGS`
    alert, decision           the id and state of the alert that has it, else None
    beyond                    of a new regression, the alert that has only a part of it
    finding                   its index in `groups`, else -1
    checked                   False if the head ran it with no reference
    metric_changes            the other metrics that clearly moved, as in the JSON

    Of another `metric` than the time, `ratio`, `verdict` and `gate` are that metric's, and the
    rows have `metric`, `unit`, `base_value`, `head_value` and `threshold_value`.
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
    metric: Metric = TIME
    # The kernels whose other metrics moved, each group with whether it fails the gate.
    metric_groups: Sequence[tuple[ChangeGroup, bool]] = ()
    mutes: tuple[Mute, ...] = ()


@dataclass(frozen=True)
class MatchData:
    """The stored results that one match is judged by."""

    match: Match
    # Of the base, the head, and the earlier run of each kernel that the base has no time for.
    sides: GridCells
    run_of_kernel: dict[int, int]
    # Of `match.past` and of the `recent` runs before the base, which are mostly the same.
    history: GridCells | None
    recent: pd.DataFrame
    # The run files of both sides.
    parts: pd.DataFrame


def load_matches(connection: Connection, matched: Matched, selection: Selection) -> list[MatchData]:
    require_stored_names(connection, selection)
    return [_load_match(connection, match) for match in matched.matches]


def _load_match(connection: Connection, match: Match) -> MatchData:
    both, earlier = pd.concat([match.base, match.head]), match.earlier
    sides = load_cells(connection, both, scatter=True)
    absent, untimed = (own.tolist() for own in missing_on_base(sides, match.base, match.head))
    if run_of_kernel := read_last_runs(connection, earlier["run_key"].tolist(), absent, untimed):
        used = earlier[earlier["run_key"].isin(run_of_kernel.values())]
        sides = load_cells(connection, pd.concat([used, both]), scatter=True)
    recent = last_nights(earlier, _RECENT_NIGHTS_READ)
    before = pd.concat([match.past, recent])
    history = load_cells(connection, before) if len(before) else None
    parts = read_job_parts(connection, both["run_key"])
    return MatchData(match, sides, run_of_kernel, history, recent, parts)


def with_partners(data: MatchData, base_keys: Sequence[int], head_keys: Sequence[int]) -> MatchData:
    """Each of these kernels of the base is held against that of the head, and takes its name."""
    cells, keys = data.sides, data.sides.columns["kernel_key"]
    partner = np.arange(keys.max(initial=0) + 1, dtype=keys.dtype)
    partner[list(base_keys)] = head_keys
    in_head = np.isin(cells.columns["run_key"], data.match.head["run_key"])
    columns = cells.columns | {"kernel_key": np.where(in_head, keys, partner[keys])}
    return replace(data, sides=replace(cells, columns=columns))


def across_flags(data: MatchData) -> tuple[MatchData, set[tuple[str, str]]]:
    """Pairs the kernels that differ only in their compiler flags, and names their variants."""
    kernels = data.sides.kernels.assign(settings=data.sides.kernels["variant"].map(without_flags))
    paired, pairs = _pair_leftovers(data, kernels, ["problem", "backend", "settings"])
    return paired, set(zip(pairs["variant_x"], pairs["variant_y"], strict=True))


def _across_backends(data: MatchData) -> MatchData:
    """A Python file's backend follows its imports, so a rewrite in Triton changes it."""
    kernels = data.sides.kernels
    of_files = kernels[np.array([bool(record.file) for record in kernels["record"]], bool)]
    return _pair_leftovers(data, of_files, ["problem", "variant"])[0] if len(of_files) else data


def _pair_leftovers(
    data: MatchData, kernels: pd.DataFrame, alike: list[str]
) -> tuple[MatchData, pd.DataFrame]:
    """Of `kernels`, those that only one side has, and that are `alike` with just one other."""
    base, head = (
        data.sides.of_runs(own).columns["kernel_key"] for own in (data.match.base, data.match.head)
    )
    old, new = (
        kernels[kernels.index.isin(np.setdiff1d(own, other))]
        .drop_duplicates(alike, keep=False)
        .reset_index()
        for own, other in ((base, head), (head, base))
    )
    pairs = old.merge(new, on=alike)
    base_keys, head_keys = pairs["kernel_key_x"].tolist(), pairs["kernel_key_y"].tolist()
    earlier = {key: data.run_of_kernel[key] for key in data.run_of_kernel.keys() - head_keys}
    return with_partners(replace(data, run_of_kernel=earlier), base_keys, head_keys), pairs


def _grids_of(data: MatchData) -> tuple[Grid, Grid | None, Grid | None, pd.DataFrame]:
    """The sides, their past, the last nights, and the kernels that took their base from those."""
    match, history, recent = data.match, data.history, data.recent
    grid, filled = filled_sides(
        data.sides, match.base, match.head, match.earlier, data.run_of_kernel
    )
    past = None
    if history and len(match.past):
        past = grid_of_nights(history.of_runs(match.past), match.past)
    if not (history and len(recent)):
        return grid, past, None, filled
    nights = grid_of_nights(history.of_runs(recent), recent)
    grid, replaced = without_bad_night(grid, nights)
    past = past and without_base_times(past, grid, replaced)
    return grid, past, nights, pd.concat([filled, grid.kernels[replaced]])


def _metric_named(name: str, loaded: list[MatchData]) -> Metric:
    known = {own.name: own for own in (TIME, *loaded[0].sides.metrics)}
    if name not in known:
        raise unknown("metric", name, known)
    return known[name]


def compare_matches(
    matched: Matched,
    loaded: list[MatchData],
    selection: Selection,
    settings: AlertSettings,
    *,
    head_refused_rows: bool = False,
    metric: str = TIME.name,
    known_steps: Callable[[Match, Grid], list[KnownStep]] = lambda match, grid: [],
    only: KernelFilter | None = None,
) -> Comparison:
    """Of commits, of files, or of the sides of an A/B comparison."""
    sides, parts, caveats = matched.sides, [], list(matched.caveats)
    # A misspelt name in the settings must not turn its gate off. Only a whole store knows them all.
    gated = settings.gate_metrics if sides.kind == "commits" else ()
    chosen, *_ = [_metric_named(name, loaded) for name in (metric, *gated)]
    for data in loaded:
        grid, past, nights, filled = _grids_of(_across_backends(data))
        judge = partial(_judge, past, nights, settings, chosen, sides.kind == "ab")
        judged = judge(grid, pd.Series(dtype=float))
        if may_be_known(judged.rows):
            judged = with_standings(judged, known_steps(data.match, judged.pairs.grid), judge)
        parts.append((data.match.device, judged))
        if count := len(_chosen(filled, selection, only).drop_duplicates(KERNEL)):
            caveats.append(BaseCaveat("earlier_results", data.match.device, count=count))
    unfinished = [job for data in loaded for job in _unfinished_jobs(data)]
    if head_refused_rows and any(
        judged.rows["head_status"].eq("not_run").any() for _, judged in parts
    ):
        unfinished.append(UnfinishedJob("refused_file", sides.head))
    no_baseline = sorted({match.device for match in matched.matches if match.base.empty})
    coverage = Coverage(unfinished, no_baseline, matched.only_base)
    comparison = _selected(sides, selection, parts, only)
    # A device with no baseline stops the gate whatever is selected.
    devices = {"", *comparison.rows["device"]}
    caveats = [own for own in caveats if own.device in devices or own.kind == "no_run"]
    return replace(
        comparison, coverage=coverage, caveats=caveats, metric=chosen, mutes=settings.mute
    )


def _judge(
    past: Grid | None,
    nights: Grid | None,
    settings: AlertSettings,
    metric: Metric,
    is_ab: bool,
    grid: Grid,
    raised: pd.Series,
) -> Judged:
    """Where a base time was `raised` by a factor, so are the times that lead up to it."""
    if past and len(raised):
        rows, time = past.rows_of(grid.kernels.iloc[raised.index]), past.time.copy()
        time[rows[rows >= 0]] *= raised.to_numpy()[rows >= 0, None]
        past = replace(past, time=time)
    judged = judge_sides(grid, past, settings)
    if is_ab:
        judged = by_intervals(judged)
    # Runs that only build have no `past`.
    if metric == TIME:
        return with_metrics(judged, past or nights, settings)
    return by_metric(judged, past or nights, metric, settings)


def compare_devices(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    devices: tuple[str, str],
    settings: Settings,
) -> Comparison:
    """The base's device and the head's at one commit. `scope.device` is not used."""
    with store.read() as connection:
        scope, runs = _runs_at(connection, replace(scope, device=None), commit, settings)
        runs = runs[runs["kind"] != "built"]
        _require_two("device", devices, set(runs["device"]))
        require_stored_names(connection, selection)
        grids = [
            load_sides(connection, *(alike[alike["device"] == device] for device in devices))
            for _, alike in runs.groupby(["kind", "method"])
        ]
    parts = [
        (devices[1], judge_sides(grid, None, settings.alerts, across_devices=True))
        for grid in grids
    ]
    sha = runs["commit"].iloc[0]
    sides = ComparedSides("devices", sha, sha, devices, scope)
    return _without_gate(sides, selection, parts)


def compare_variants(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str,
    variants: tuple[str, str],
    settings: Settings,
) -> Comparison:
    """The base's variant and the head's at one commit, on the kernels that have both."""
    if selection.variant:
        raise InputError("Two variants are being compared, so leave out the variant filter.")
    with store.read() as connection:
        scope, runs = _runs_at(connection, scope, commit, settings)
        require_stored_names(connection, selection)
        grids = [(key[0], load_sides(connection, alike)) for key, alike in runs.groupby(ALIKE)]
    _require_two("variant", variants, {v for _, grid in grids for v in grid.kernels["variant"]})
    parts = [(device, judge_variants(grid, *variants, settings.alerts)) for device, grid in grids]
    sha = runs["commit"].iloc[0]
    sides = ComparedSides("variants", sha, sha, variants, scope)
    return _without_gate(sides, selection, parts)


def _runs_at(
    connection: Connection, scope: Scope, commit: str, settings: Settings
) -> tuple[Scope, pd.DataFrame]:
    """Of one project. If `commit` is a branch, the scope gains it."""
    references = read_references(connection, settings)
    side = references.side(references.narrowed(scope, commit), commit)
    return replace(scope, branch=side.scope.branch), references.runs_of(side)


def _require_two(kind: str, names: tuple[str, str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown(f"{kind} at this commit", name, known, error=NotFoundError)
    if names[0] == names[1]:
        raise InputError(f"Both sides are the {kind} {names[0]}. Choose two different ones.")


def _without_gate(
    sides: ComparedSides, selection: Selection, parts: list[tuple[str, Judged]]
) -> Comparison:
    no_gate = {"gate": None, "unchecked": None, "regression": False}
    parts = [(device, replace(own, rows=own.rows.assign(**no_gate))) for device, own in parts]
    return _selected(sides, selection, parts)


def _chosen(rows: pd.DataFrame, selection: Selection, only: KernelFilter | None) -> pd.DataFrame:
    rows = select_rows(rows, selection)
    return rows[np.fromiter(map(only, rows["problem"], rows["backend"]), bool)] if only else rows


def _selected(
    sides: ComparedSides,
    selection: Selection,
    parts: list[tuple[str, Judged]],
    only: KernelFilter | None = None,
) -> Comparison:
    """Kernels are judged before they are selected, so that a filter changes no verdict."""
    frames, groups, notes = [], list[ChangeGroup](), list[JudgingNote]()
    beside = []
    for device, judged in parts:
        if "standing" not in judged.rows:
            judged = replace(judged, rows=judged.rows.assign(**dict.fromkeys(COLUMNS)))
        rows = _chosen(judged.rows, selection, only).assign(device=device, finding=-1)
        own = list(change_groups(judged, rows.index.to_numpy(), device))
        if "metric" in rows:
            own += metric_groups(judged, rows, device)
        else:
            failed = failed_metrics(rows)
            for group, members in metric_groups(judged, rows, device):
                beside.append((group, any(group.metric_name in names for names in failed[members])))
        for group, members in own:
            rows.loc[members, "finding"] = len(groups)
            groups.append(group)
        frames.append(rows)
        notes += notes_on(judged, rows.index.to_numpy())
    rows = pd.concat(frames, ignore_index=True).drop(columns="base_codegen")
    accepted = set(rows.loc[rows["standing"] == ACCEPTED, "finding"])
    order = sorted(range(len(groups)), key=lambda at: (at in accepted, groups[at].rank))
    rows["finding"] = np.append(np.argsort(order), -1).astype(int)[rows["finding"].to_numpy(int)]
    groups = [groups[at] for at in order]
    beside.sort(key=lambda pair: (not pair[1], pair[0].rank))
    return Comparison(sides, selection, _worst_first(rows), groups, notes, metric_groups=beside)


def _worst_first(rows: pd.DataFrame) -> pd.DataFrame:
    unit = "value" if "metric" in rows else "us"
    lost = (rows[f"head_{unit}"] - rows[f"base_{unit}"]).abs().fillna(0).to_numpy(float)
    verdict = rows["verdict"].map(VERDICTS.index).to_numpy(int)
    checked = (rows["unchecked"].isna() | rows["muted"]).to_numpy(bool)
    known = rows["standing"].eq(KNOWN).to_numpy(bool)
    order = np.lexsort((-lost, verdict, known, checked, ~rows["regression"].to_numpy(bool)))
    return rows.iloc[order].reset_index(drop=True)


def _unfinished_jobs(data: MatchData) -> list[UnfinishedJob]:
    """The head's jobs that fell short, and whose kernels no other job has run since.

    A job is a run, or the runs that are shards of one selection, a shard's second try included.
    """
    runs, parts, cells = data.match.head, data.parts, data.sides
    if ((runs["state"] == "complete") & (runs["kernels"] >= runs["planned"])).all():
        return []
    base, head = (parts[parts["run_key"].isin(own["run_key"])] for own in (data.match.base, runs))
    jobs = [(own, _missing_shards(own, base)) for _, own in head.groupby("job")]
    finished = [own for own, missing in jobs if not missing and _is_finished(own)]
    device = data.match.device
    short = [
        _shortfall(own, missing, device)
        for own, missing in jobs
        if not any(other is own or _covers(cells, other, own, missing) for other in finished)
    ]
    if _kernels(cells, base) <= _kernels(cells, head):
        return short
    # A refused row names no kernel, so it may be any that the base has and the head lacks.
    totals = head[head["joined"] & head["finished"]].groupby("run")[["planned", "results"]].sum()
    refused = totals.index[totals["planned"] > totals["results"]]
    return short + [UnfinishedJob("refused_rows", run, device) for run in refused]


def _missing_shards(job: pd.DataFrame, base: pd.DataFrame) -> set[int]:
    """All are expected, unless the base was split alike and has only some of them."""
    count = int(job["shards"].max())
    expected = set(range(1, count + 1))
    if len(base):
        largest = base.groupby("job")["results"].sum().idxmax()
        if base.loc[base["job"] == largest, "shards"].max() == count:
            expected = set(base.loc[base["shards"] == count, "shard"])
    return expected - set(job["shard"])


def _is_finished(job: pd.DataFrame) -> bool:
    return bool(job.groupby("shard")["finished"].any().all())


def _planned(job: pd.DataFrame) -> int:
    return int(job.groupby("shard")["planned"].max().sum())


def _covers(cells: GridCells, finished: pd.DataFrame, job: pd.DataFrame, missing: set[int]) -> bool:
    """A plan's kernels are not stored, so this goes by their number and by those that ran."""
    more, ran = _planned(finished) - _planned(job), _kernels(cells, job)
    if more < (1 if missing else 0):
        return False
    return ran <= _kernels(cells, finished) if ran else more == 0


def _kernels(cells: GridCells, runs: pd.DataFrame) -> set[int]:
    return set(cells.of_runs(runs).columns["kernel_key"].tolist())


def _shortfall(job: pd.DataFrame, missing: set[int], device: str) -> UnfinishedJob:
    run = job["run"].iloc[0]
    if missing:
        shards = int(job["shards"].max())
        return UnfinishedJob("missing_shards", run, device, sorted(missing), planned=shards)
    done = int(job.groupby("shard")["results"].max().sum())
    return UnfinishedJob("partial", run, device, done=done, planned=_planned(job))
