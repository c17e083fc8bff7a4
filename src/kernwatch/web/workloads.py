"""The parts of the Workloads page, and the table that the Overview leads with."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from kernwatch.errors import NotFoundError, unknown
from kernwatch.formats.problem_lists.built_in import built_in_names
from kernwatch.history.runs import is_latest
from kernwatch.history.trends import comparable, load_roofline
from kernwatch.history.workloads import (
    CostSeries,
    cost_series,
    find_workload,
    load_commits,
    most_to_win,
    runs_with,
)
from kernwatch.model.metric import count_of, format_time
from kernwatch.model.selection import Selection
from kernwatch.model.workload import ONLY_TRACKED, Workload, format_calls, partial_words, per_words
from kernwatch.report.figures import cost_figure
from kernwatch.report.links import collect_workload
from kernwatch.report.style import STATUS_NAMES, implementation
from kernwatch.runner.revision import IREE
from kernwatch.store.workloads import applying, load_versions
from kernwatch.web import controls
from kernwatch.web.charts import chart, choose_window, window
from kernwatch.web.headline import headline
from kernwatch.web.markup import (
    Tile,
    cards,
    commands,
    facts,
    joined,
    link,
    muted,
    notice,
    section,
    show,
    tabs,
    tag,
)
from kernwatch.web.picker import Option
from kernwatch.web.tables import (
    CALLS,
    OP,
    PROBLEM,
    Column,
    Row,
    change,
    commit_link,
    number,
    signed_time,
    table,
    text,
    time_column,
)
from kernwatch.web.view import View, timed_runs

_ADDING = (
    "kernwatch workload add my-model trace.json.gz --per token",
    "kernwatch workload add my-model config.json --phase decode --tp 8 --per token",
)
_FIRST_ON_OVERVIEW = 5
# Of the largest kernel's part. A kernel that added less did not make the change.
_PART_OF_A_CHANGE = 0.02


def _stored(view: View) -> list[Workload]:
    return applying(view.query(load_versions))


def _timed_runs(view: View, runs: pd.DataFrame, workloads: Sequence[Workload]) -> pd.DataFrame:
    return timed_runs(runs[runs["run_key"].isin(view.query(runs_with, tuple(workloads)))])


def _series(view: View, last: pd.DataFrame, workloads: Sequence[Workload]) -> list[CostSeries]:
    """Along the history that leads to `last`, the runs of one commit on one device."""
    runs = comparable(_timed_runs(view, view.line_of(last), workloads), last)
    # Of the last commit, a link may name one run.
    runs = runs[(runs["commit"] != last["commit"].iloc[0]) | runs["run"].isin(last["run"])]
    runs = runs if len(runs) else last
    runs = runs[runs["commit"].isin(runs["commit"].unique()[-window(view) :])]

    def compute() -> list[CostSeries]:
        grid, device = load_commits(view.store, runs, workloads), last["device"].iloc[0]
        return [series for own in workloads for series in cost_series(grid, own, device)]

    return view.remember(("costs", tuple(runs["run_key"]), tuple(workloads)), compute)


def _last_change(series: CostSeries) -> object:
    if not ((step := series.last_change()) and step.is_whole):
        return None
    commit = series.grid.points["commit"].iloc[step.head]
    return change(step.head_us / step.base_us) + muted(f" at {commit[:8]}")


def _partial(series: CostSeries) -> object:
    words = partial_words(series.cost.calls_measured, series.cost.calls)
    return words and series.cost.time_us and tag("span", f"◐ {words}", css="kw-slower")


def _cost_table(view: View, every: list[CostSeries], workloads: list[Workload], first: int) -> None:
    """A row for each workload and device, and a column for each backend."""
    timed = {(s.cost.workload, s.device, s.cost.backend): s for s in every if s.cost.time_us}

    def name(row: Row) -> object:
        place = {key: row.get(key) for key in ("device", "commit")}
        address = view.to("workloads", name=row["workload"], **place)
        return link(row["workload"], address) + tag("div", muted(per_words(row["per"])))

    def cost(backend: str, row: Row) -> object:
        if not (series := timed.get((row["workload"], row["device"], backend))):
            return None
        remarks = (tag("div", own) for own in (_last_change(series), _partial(series)) if own)
        return joined([tag("b", format_time(row[f"{backend}_us"])), *remarks], "")

    rows: dict[tuple[str, str | None], dict[str, object]] = {}
    order = [own.name for own in workloads]
    for own in sorted((s.cost for s in timed.values()), key=lambda own: order.index(own.workload)):
        facts = {key: getattr(own, key) for key in ("workload", "per", "device", "commit")}
        rows.setdefault((own.workload, own.device), facts)[f"{own.backend}_us"] = own.time_us
    for workload in (own for own in workloads if all(own.name != key[0] for key in timed)):
        rows[workload.name, None] = {"workload": workload.name, "per": workload.per, "device": None}
    backends = sorted({key[2] for key in timed})
    columns = [
        Column("Workload", name, ("workload", "per")),
        *([text("Device", "device")] if len({key[1] for key in timed}) > 1 else []),
        *(Column(own, partial(cost, own), (f"{own}_us",)) for own in backends),
        Column(
            "",
            lambda row: None if row["device"] else muted("Not measured at this commit"),
            css="kw-prose",
        ),
    ]
    table(view, "costs", pd.DataFrame(rows.values()), columns, first)


def overview(view: View, runs: pd.DataFrame) -> None:
    workloads = list(view.selection.workloads) or _stored(view)
    if not workloads or (runs := _timed_runs(view, runs, workloads)).empty:
        return
    lasts = [own[own["commit"] == own["commit"].iloc[-1]] for _, own in runs.groupby("device")]
    every = [series for last in lasts for series in _series(view, last, workloads)]
    where = ", ".join(f"{last['device'].iloc[0]} at {last['commit'].iloc[0][:8]}" for last in lasts)
    section("Workloads", f"On {where}. {ONLY_TRACKED}")
    _cost_table(view, every, workloads, _FIRST_ON_OVERVIEW)


def listing(view: View) -> None:
    workloads = _stored(view)
    last = _last_runs(view, workloads) if workloads else view.runs[:0]
    if last.empty:
        count = f"{count_of(len(workloads), 'workload')}, not measured here yet"
        about = "A workload is a model's kernels, each with how often it is called."
        headline(view, count if workloads else "No workloads yet", about)
        if workloads:
            with controls.bar():
                controls.choose_any_place(view, _timed_runs(view, view.all_runs, workloads))
    else:
        where = last["device"].iloc[0], commit_link(view, *last[["project", "commit"]].iloc[0])
        headline(view, count_of(len(workloads), "workload"), *where, ONLY_TRACKED)
        with controls.bar():
            _choose_place(view, last, workloads)
    if workloads:
        _cost_table(view, _series(view, last, workloads) if len(last) else [], workloads, 40)
    section("Add a workload", "From a torch.profiler trace, a library's log or a config.json.")
    stored = {own.name for own in workloads}
    built_in = [name for name in built_in_names() if name not in stored]
    lines = [*_ADDING, *(f"kernwatch workload add {name}" for name in built_in[:1])]
    show(
        commands(lines), (built_in and tag("p", muted(f"Built in: {', '.join(built_in)}."))) or None
    )


def _last_runs(view: View, workloads: Sequence[Workload]) -> pd.DataFrame:
    """Of the link's commit, or the last that timed any of their kernels, on one device."""
    runs = _timed_runs(view, view.runs, workloads)
    if (commit := view.get("commit")) and not is_latest(commit):
        runs = runs[runs["run"].isin(view.find(view.runs, commit)["run"])]
    return view.commit_runs(runs) if len(runs) else runs


def _choose_place(view: View, last: pd.DataFrame, workloads: Sequence[Workload]) -> None:
    runs = _timed_runs(view, view.all_runs, workloads)
    controls.choose_scope(view, last.iloc[-1], ["commit"], runs)
    controls.choose_commit(view, controls.on_this_device(view, runs, last))


def _choose_workload(view: View, name: str) -> None:
    """The device and the commit stay where the other workload has a time there."""
    options = {}
    for own in _stored(view):
        runs = _timed_runs(view, view.runs, [own])
        sets = {} if len(runs) else {"device": "", "commit": ""}
        if not (runs["commit"] == controls.commit_of(view, "commit")).any():
            sets["commit"] = ""
        options[own.name] = Option(own.name, sets)
    controls.choose("Workload", "name", options, name, clears=["version"])


@dataclass(frozen=True)
class WorkloadPage:
    workload: Workload
    runs: pd.DataFrame
    every: list[CostSeries]
    # That of the backend whose kernels the tables show.
    chosen: CostSeries


def load(view: View, name: str) -> WorkloadPage | None:
    """None, after saying so, if none of its kernels was timed."""
    version, versions = view.get("version"), view.query(load_versions)
    workload = view.remember(
        ("workload", name, version),
        lambda: find_workload(versions, f"{name}@{version}" if version else name),
    )
    view.pins |= {"name": workload.name, "version": workload.version}
    last = _last_runs(view, [workload])
    every = _series(view, last, [workload]) if len(last) else []
    if not (timed := {own.cost.backend: own for own in every if own.cost.time_us}):
        headline(view, f"{workload.name} has no time here", "To measure it now:")
        show(commands([collect_workload(workload.name)]))
        with controls.bar():
            _choose_workload(view, workload.name)
            controls.choose_any_place(view, _timed_runs(view, view.all_runs, [workload]))
        _about(workload)
        return None
    known = {own.cost.backend: own for own in every}
    usual = IREE if IREE in timed else next(iter(timed))
    if (backend := view.get("backend") or usual) not in known:
        if backend not in controls.stored_backends(view):
            raise unknown("backend", backend, known, error=NotFoundError)
        notice(f"{backend} ran none of its kernels here, so this shows {usual}.")
        backend = usual
    view.pins["backend"] = backend
    return WorkloadPage(workload, last, every, known[backend])


def summary(view: View, shown: WorkloadPage) -> None:
    cost, last = shown.chosen.cost, shown.runs.iloc[-1]
    newest = next((own for own in _stored(view) if own.name == cost.workload), shown.workload)
    headline(
        view,
        f"{cost.workload} on {cost.backend}: {cost.words}",
        cost.device,
        commit_link(view, last["project"], cost.commit),
        newest.version != cost.version and link("A newer version exists", view.here(version=None)),
        ONLY_TRACKED,
    )
    cards(
        Tile(
            implementation(own.cost.backend, own.cost.variant),
            format_time(own.cost.time_us) if own.cost.time_us else "No time",
            joined([_last_change(own), _partial(own)]),
        )
        for own in shown.every
    )
    with controls.bar():
        _choose_workload(view, cost.workload)
        _choose_place(view, shown.runs, [shown.workload])
        choose_window(view)


def over_time(view: View, shown: WorkloadPage) -> None:
    points, frames = shown.chosen.grid.points, []
    for series in shown.every:
        (times, calls), backend = series.over_time(), series.members.backend
        part = partial_words(calls, shown.workload.calls)
        hrefs = [
            view.here(**view.pins | {"commit": c, "backend": backend}) for c in points["commit"]
        ]
        values = {"backend": backend, "point": np.arange(len(times)), "time_us": times}
        label = f"{backend} ({part})" if part else backend
        frames += [pd.DataFrame(values | {"label": label, "href": hrefs})] * bool(calls)
    if len(points) > 1:
        dates = points["run"].map(view.all_runs.set_index("run")["commit_date"])
        section("Cost over time", "A commit that lacks one of a line's kernels is a gap.")
        title = f"Time {per_words(shown.workload.per)}" if shown.workload.per else "Time"
        draw = partial(cost_figure, pd.concat(frames), points.assign(commit_date=dates), title)
        chart(view, "The workload's cost at each commit", draw)


def backend_tabs(view: View, shown: WorkloadPage) -> None:
    if len(shown.every) > 1:
        names = [own.members.backend for own in shown.every]
        section("Kernels by backend")
        tabs(
            (name, view.here(**view.pins | {"backend": name}), name == view.pins["backend"])
            for name in names
        )


def _linked(view: View, rows: pd.DataFrame) -> pd.DataFrame:
    return view.with_kernel_links(rows, **view.place)


def last_change(view: View, shown: WorkloadPage) -> None:
    series = shown.chosen
    if not (step := series.last_change()):
        if (count := len(series.grid.points)) > 1:
            section("The last change", f"None stands out in these {count} commits.")
        return
    base, head = series.grid.points["commit"].iloc[[step.base, step.head]]
    rows = series.kernels(step.head).assign(base_us=series.kernels(step.base)["time_us"])
    rows = rows.dropna(subset=["base_us", "time_us"])
    rows["added_us"] = rows["calls"] * (rows["time_us"] - rows["base_us"])
    rows = rows.assign(ratio=rows["time_us"] / rows["base_us"])
    sides = {"base": base, "head": head, "device": series.device, "backend": series.members.backend}
    facts = [
        commit_link(view, shown.runs["project"].iloc[0], head, base),
        f"{format_time(step.base_us)} → {format_time(step.head_us)} "
        + per_words(shown.workload.per),
        partial_words(rows["calls"].sum(), shown.workload.calls),
        link("See the causes", view.to("compare", workload=shown.workload.name, **sides)),
    ]
    section("The last change", joined(facts))
    columns = [
        PROBLEM,
        CALLS,
        time_column("Before", "base_us"),
        time_column("After", "time_us"),
        number("Change", "ratio", change),
        number("In all calls", "added_us", signed_time),
    ]
    rows = rows[rows["added_us"].abs() >= _PART_OF_A_CHANGE * rows["added_us"].abs().max()]
    rows = rows.sort_values("added_us", ascending=step.head_us < step.base_us)
    linked = view.with_kernel_links(rows, device=series.device, commit=head)
    table(view, "change", linked, columns, first=5)


def to_win(view: View, shown: WorkloadPage) -> None:
    def best(row: Row) -> object:
        return f"{format_time(row['best_us'])} on {row['best']}" if row["to_best_us"] else None

    if not shown.chosen.cost.time_us:
        return
    selection = Selection(workload=(shown.workload.name,), workloads=(shown.workload,))
    gains = view.query(load_roofline, shown.runs, selection).points
    rows = most_to_win(shown.chosen, shown.every, gains)
    savings = {"the best backend's time": "to_best_us", "the roofline": "to_roofline_us"}
    totals = [
        f"{format_time(us)} at {at}" for at, key in savings.items() if (us := rows[key].sum())
    ]
    if not totals:
        return
    section("Most to win", f"What each kernel's calls would save. In all: {', '.join(totals)}.")
    columns = [
        PROBLEM,
        CALLS,
        time_column("Each", "time_us"),
        Column("Best", best, ("best_us", "best"), "kw-number"),
        number("To the best", "to_best_us", signed_time),
        number("To the roofline", "to_roofline_us", signed_time),
    ]
    table(view, "win", _linked(view, rows), columns, first=8)


def breakdown(view: View, shown: WorkloadPage) -> None:
    def share(value: float) -> object:
        return f"{value:.1%}" + tag("span", tag("i", style=f"width: {value:.1%}"), css="kw-bar")

    rows = shown.chosen.kernels().dropna(subset="time_us").sort_values("total_us", ascending=False)
    if rows.empty:
        return
    section("Where the time goes")
    columns = [
        PROBLEM,
        OP,
        CALLS,
        time_column("Each", "time_us"),
        time_column("In all calls", "total_us"),
        number("Share", "share", share),
    ]
    rows = rows.assign(share=rows["total_us"] / rows["total_us"].sum())
    table(view, "breakdown", _linked(view, rows), columns, first=8)


def not_measured(view: View, shown: WorkloadPage) -> None:
    def problem(row: Row) -> object:
        if row["status"] == "not_run":
            return row["problem"]
        place = {"backend": row["backend"], **view.place}
        return link(row["problem"], view.to("kernel", problem=row["problem"], **place))

    if len(rows := shown.chosen.not_measured()):
        section("Not in the cost", "These have no time at this commit.")
        columns = [
            Column("Problem", problem, ("problem",), "kw-id"),
            CALLS,
            Column("Status", lambda row: STATUS_NAMES.get(row["status"], "Not run"), ("status",)),
            text("Reason", "reason", prose=True),
        ]
        table(view, "missing", rows.sort_values("calls", ascending=False), columns, first=5)


def about(view: View, shown: WorkloadPage) -> None:
    _about(shown.workload)


def _about(workload: Workload) -> None:
    calls = f"{format_calls(workload.calls)} calls {per_words(workload.per)}"
    share = workload.device_share
    section("About this workload")
    facts(
        {
            "From": f"A {workload.source}",
            "Has": joined([count_of(len(workload.problems), "problem"), workload.per and calls]),
            "Counts": not workload.per and "None: its source lists shapes, and each counts once",
            "Covers": share and f"{share:.0%} of the trace's device time",
            "Version": tag("code", workload.version),
            "Notes": joined((tag("p", note) for note in workload.notes), ""),
        }
    )
