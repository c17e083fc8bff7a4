"""The parts of a problem's page."""

from dataclasses import dataclass
from functools import partial

import pandas as pd
from markupsafe import Markup

from kernwatch.errors import unknown
from kernwatch.formats.format1 import PINNED
from kernwatch.history import results as details
from kernwatch.history.results import stored_problems, usable
from kernwatch.history.runs import LATEST, Scope, find_runs, is_latest
from kernwatch.history.series import Series
from kernwatch.history.trends import load_roofline
from kernwatch.model.kernel import DEFAULT_VARIANT, KernelKey
from kernwatch.model.metric import (
    COMPILE_TIME,
    NO_REFERENCE,
    count_of,
    format_bytes,
    format_time,
    format_value,
    metric_label,
    three_digits,
)
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import MAIN_BRANCHES
from kernwatch.model.selection import Selection
from kernwatch.report.history_figure import samples_figure
from kernwatch.report.links import reproduce_command
from kernwatch.report.style import STATUS_NAMES, implementation, op_name
from kernwatch.store.database import Store
from kernwatch.web import charts, controls, history_charts
from kernwatch.web.errors import is_elsewhere
from kernwatch.web.headline import headline
from kernwatch.web.markup import (
    Tile,
    cards,
    commands,
    facts,
    joined,
    link,
    notice,
    section,
    show,
    tag,
)
from kernwatch.web.search import search_box
from kernwatch.web.tables import (
    Column,
    Row,
    change,
    commit_link,
    moment,
    number,
    plus_minus,
    table,
    text,
    time_column,
)
from kernwatch.web.view import SCOPE_KEYS, View, timed_runs


@dataclass(frozen=True)
class KernelPage:
    """One kernel of a problem at one commit, among the problem's others."""

    problem: str
    record: ProblemRecord
    # Those of the commit and device that have the problem.
    runs: pd.DataFrame
    # Every backend and variant in `runs`; the kernel's own rows; and its newest.
    results: pd.DataFrame
    own: pd.DataFrame
    result: pd.Series
    series: list[Series]
    focus: Series | None


def load(view: View, problem: str) -> KernelPage:
    keys = _run_keys(view, problem)
    if not view.all_runs["run_key"].isin(keys).any():
        raise unknown("problem", problem, view.query(stored_problems)["problem"])
    having = _widened(view, keys)
    runs = view.commit_runs(_candidates(view, having, problem))
    results = view.query(details.problem_results, runs, problem)
    own = _own_rows(view, results)
    result = own.sort_values("date").iloc[-1]
    view.pins |= {"backend": result["backend"], "variant": result["variant"]}
    scope = Scope(result["project"], runs["branch"].iloc[-1], result["device"])
    series = history_charts.load_history(view, scope, problem, result["commit"])
    focus = history_charts.pick_series(
        series, result["backend"], result["variant"], result["clock"]
    )
    record = view.query(_record, problem)
    return KernelPage(problem, record, runs, results, own, result, series, focus)


def _run_keys(
    view: View, problem: str, backend: str | None = None, variant: str | None = None
) -> pd.Series:
    """Of the runs that have a problem, or one kernel of it."""
    rows = view.query(details.problem_runs, problem)
    for name, wanted in (("backend", backend), ("variant", variant)):
        rows = rows[rows[name] == wanted] if wanted else rows
    return rows["run_key"]


def _widened(view: View, keys: pd.Series) -> pd.DataFrame:
    """The runs that have the problem. If the link's scope has none, it moves to where they are."""
    if not view.runs["run_key"].isin(keys).any():
        every = view.all_runs[view.all_runs["run_key"].isin(keys)]
        asked = {key: own for key in SCOPE_KEYS if (own := getattr(view.scope, key))}
        for key, name in asked.items():
            same = every[key].str.lower() == name.lower()
            every = every[same] if same.any() else every
        last = view.one_device(every).iloc[-1]
        view.narrow(**{key: last[key] for key in asked})
        where = " and ".join(f"{key} {name}" for key, name in asked.items())
        notice(f"This problem has no run with {where}, so this shows where it did run.")
    return view.runs[view.runs["run_key"].isin(keys)]


def _record(store: Store, problem: str) -> ProblemRecord:
    with store.read() as connection:
        rows = details.with_records(connection, pd.DataFrame({"problem": [problem]}))
    record: ProblemRecord = rows["record"].iloc[0]
    return record


def _candidates(view: View, having: pd.DataFrame, problem: str) -> pd.DataFrame:
    """The runs among which to find the commit. A kernel that it lacks shows its last result."""
    names = view.get("backend"), view.get("variant") or (view.get("backend") and DEFAULT_VARIANT)
    own = having["run_key"].isin(_run_keys(view, problem, *names))
    with_kernel = having[own] if own.any() else having
    if not (commit := view.get("commit")):
        timed = timed_runs(with_kernel)
        last = view.find(timed if len(timed) else with_kernel, LATEST)
    elif not (asked := _asked(view, commit))["run"].isin(with_kernel["run"]).any():
        if (same := with_kernel["project"].isin(asked["project"])).any():
            with_kernel = with_kernel[same]
        before = with_kernel[with_kernel["position"] < asked["position"].iloc[0]]
        last = view.find(before if len(before) else with_kernel, LATEST)
        found = last["commit"].iloc[0]
        notice(f"This kernel did not run at {commit[:24]}, so this is its result at {found[:8]}.")
        view.parameters["commit"] = [found]
    else:
        last = asked[asked["run"].isin(with_kernel["run"])]
    place = ["project", "commit", "device"]
    return having[having[place].isin(last[place].to_dict("list")).all(axis=1)]


def _asked(view: View, commit: str) -> pd.DataFrame:
    if not is_latest(commit):
        return find_runs(view.all_runs if is_elsewhere(view, commit) else view.runs, commit)
    runs = view.find(view.runs, commit)
    view.narrow(commit=runs["commit"].iloc[0])
    return runs


def _own_rows(view: View, results: pd.DataFrame) -> pd.DataFrame:
    """The kernel that the link names; by default IREE's, or else the fastest, untuned."""
    for name, usual in (("backend", "iree"), ("variant", DEFAULT_VARIANT)):
        names = results[name].unique().tolist()
        wanted = view.one_of(name, names, usual if usual in names else names[0])
        results = results[results[name] == wanted]
    return results


def summary(view: View, shown: KernelPage) -> None:
    result, focus, name = shown.result, shown.focus, str(shown.record.params.get("name", ""))
    headline(
        view,
        shown.problem,
        # The id of a named time spells only some of its characters.
        name not in shown.problem and name,
        shown.record.file and tag("code", shown.record.file),
        f"{implementation(result['backend'], result['variant'])} on {result['device']}",
        focus and focus.branch not in MAIN_BRANCHES and focus.branch,
        commit_link(view, result["project"], result["commit"]),
        moment(result["date"]),
        ", ".join(result["tags"]),
    )
    for key, label in (("reason", STATUS_NAMES[result["status"]]), ("suspect", "Suspect time")):
        if pd.notna(result[key]):
            log = tag("pre", result["log"]) if pd.notna(result["log"]) else None
            notice(tag("b", f"{label}: "), result[key], log)
    if shown.own["checked"].isin([False]).any():
        fix = "To check it, add the function ", tag("code", "reference"), " to its kernel file."
        notice(tag("b", f"{NO_REFERENCE.capitalize()}. "), *fix)
    points = view.query(load_roofline, shown.runs, Selection()).points
    kernel = ["problem", "backend", "variant"]
    points = points[(points[kernel] == result[kernel]).all(axis=1)]
    if len(timed := usable(shown.own)):
        throughput = [_throughput(points.iloc[-1])] if len(points) else []
        noise = [_noise(focus), _last_change(view, focus)] if focus else []
        cards([_time(timed), *throughput, *noise])


def _time(timed: pd.DataFrame) -> Tile:
    """On the newest run's clock."""
    clock = timed.sort_values("date")["clock"].iloc[-1]
    times = timed.loc[timed["clock"].isin([clock]), "time_us"]
    repeats = f", median of {len(times)} runs" * (len(times) > 1)
    return Tile("Time", format_time(times.median()), f"{clock} clock{repeats}")


def _throughput(point: pd.Series) -> Tile:
    roof = pd.notna(point["share"]) and f"{point['share']:.1%} of its {point['bound']} ceiling"
    rate = f"{three_digits(point['bytes'] / point['time_us'] / 1e3)} GB/s"
    return Tile("Throughput", f"{three_digits(point['tflops'])} TFLOP/s", joined([rate, roof]))


def _noise(series: Series) -> Tile:
    if series.noise is None:
        return Tile("Usual noise", "Not known", "too few nights")
    remark = "unstable: it flips between two levels" if series.unstable else "from night to night"
    remark += ", on a short history" * series.short_history
    return Tile("Usual noise", plus_minus(series.noise), remark)


def _last_change(view: View, series: Series) -> Tile:
    if series.changes.empty:
        nights = count_of(int(series.points["time_us"].count()), "night")
        return Tile("Last change", "None found", f"in {nights}")
    last = series.changes.sort_values("point").iloc[-1]
    at = f"at {series.points['commit'].iloc[last['point']][:8]}"
    at += "" if last["confirmed"] else ", unconfirmed"
    remark = link(at, view.to("alerts", id=last["alert"])) if pd.notna(last["alert"]) else at
    return Tile("Last change", change(last["ratio"]), remark)


def choices(view: View, shown: KernelPage) -> None:
    def having(backend: str | None = None, variant: str | None = None) -> pd.DataFrame:
        keys = _run_keys(view, shown.problem, backend, variant)
        return view.all_runs[view.all_runs["run_key"].isin(keys)]

    every, own = having(), having(view.pins["backend"], view.pins["variant"])
    # A device that lacks this kernel shows another of the problem's.
    lacking = every[~every["device"].isin(own["device"])]
    other = {device: {"backend": "", "variant": ""} for device in lacking["device"].unique()}
    among = pd.concat([own, lacking]).sort_index()
    with controls.bar():
        search_box(view)
        controls.choose_device(view, among, shown.runs.iloc[-1], ["commit"], other)
        controls.choose_commit(view, controls.on_this_device(view, own, shown.runs))


def history_chart(view: View, shown: KernelPage) -> None:
    if shown.focus and any(len(series.points) > 1 for series in shown.series):
        untuned = (DEFAULT_VARIANT, *PINNED)
        others = [s for s in shown.series if s is not shown.focus and s.variant in untuned]
        commit = shown.result["commit"]
        section("History", "Click a point for its commit, or a triangle for its alert.")
        history_charts.history_chart(view, shown.focus, others, (commit, commit))


def all_backends(view: View, shown: KernelPage) -> None:
    def name(row: Row) -> object:
        words = implementation(row["backend"], row["variant"])
        if all(row[key] == view.pins[key] for key in ("backend", "variant")):
            return tag("b", words, " ◂")
        return link(words, row["href"])

    def status(row: Row) -> object:
        return STATUS_NAMES["suspect" if row["suspect"] else row["status"]]

    def run(row: Row) -> object:
        return link(moment(row["date"]), view.to("runs", run=row["run"]))

    def remark(row: Row) -> object:
        return joined([row["checked"] is False and NO_REFERENCE, row["reason"] or row["note"]])

    section("Backends and variants at this commit")
    columns = [
        Column("Backend", name, ("backend", "variant")),
        Column("Status", status, ("status", "suspect")),
        time_column("Time", "time_us"),
        number("95% interval", "noise", plus_minus),
        number("TFLOP/s", "tflops", three_digits),
        *([text("Clock", "clock")] if shown.results["clock"].nunique() > 1 else []),
        Column("Run", run, ("date", "run")),
        Column("Remark", remark, ("reason", "note", "checked"), "kw-prose"),
    ]
    table(view, "backends", view.with_kernel_links(shown.results, **view.place), columns)


def definition(view: View, shown: KernelPage) -> None:
    record, launched = shown.record, shown.result["device_kernels"]
    section("Problem")
    facts(
        {
            "Op": op_name(record.op),
            "Parameters": joined(f"{name} {value}" for name, value in record.params.items()),
            "Work": joined(
                [
                    record.flops and f"{three_digits(record.flops / 1e9)} GFLOP",
                    record.bytes and f"{format_bytes(record.bytes)} moved",
                ]
            ),
            "Launches": joined(map(partial(tag, "code"), launched), Markup("<br>")),
        }
    )


def metrics(view: View, shown: KernelPage) -> None:
    result, units = shown.result, view.query(details.metric_units)
    kernel = KernelKey(shown.problem, result["backend"], result["variant"])
    values, histories = result["metrics"], history_charts.load_metrics(view, result["run"], kernel)
    if not (values or histories):
        return
    section("Metrics", "What this result records besides its time.")
    texts = {name: format_value(own, units.get(name, "")) for name, own in values.items()}
    if COMPILE_TIME.name in texts and result[["cached"]].isin([True]).any():
        texts[COMPILE_TIME.name] += ", from an earlier job's build"
    facts({_metric_heading(name): text for name, text in texts.items()})
    for name in charts.in_grid(list(histories)):
        show(tag("b", _metric_heading(name)))
        marked = result["commit"], result["commit"]
        history_charts.metric_chart(view, name, histories[name], kernel.backend, marked)


def _metric_heading(name: str) -> str:
    """A backend's own name stays as it is spelt."""
    return name if (label := metric_label(name)) == name else label.capitalize()


def samples(view: View, shown: KernelPage) -> None:
    if len(sampled := shown.own[shown.own["samples_us"].map(len) > 0]):
        section("Samples", "In the order taken. A run's time is their median.")
        charts.chart(view, "The samples of each run", lambda: samples_figure(sampled))


def reproduce(view: View, shown: KernelPage) -> None:
    result = shown.result
    if result["kind"] == "measured":
        on_cpu = bool((shown.runs["target"] == "cpu").any())
        kernel = shown.problem, result["backend"], result["variant"]
        command = reproduce_command(*kernel, on_cpu=on_cpu, file=shown.record.file)
        section("Reproduce")
        show(commands([command]))
