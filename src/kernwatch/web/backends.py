"""The parts of the Backends page."""

from dataclasses import dataclass

import pandas as pd

from kernwatch.analysis.trends import BEST, VENDOR, VENDOR_BACKENDS, standings
from kernwatch.history import trends
from kernwatch.history.baselines import variants_of
from kernwatch.history.results import load_results, sweep_winners
from kernwatch.model.metric import count_of, format_ratio
from kernwatch.ops import sort_ops
from kernwatch.report.figures import backends_by_size
from kernwatch.web import controls
from kernwatch.web.charts import chart, choose_window, load_trend_times, trend_charts
from kernwatch.web.headline import headline
from kernwatch.web.markup import link, muted, notice, section, tag
from kernwatch.web.tables import (
    BACKEND,
    OP,
    PROBLEM,
    Column,
    Row,
    change,
    is_level,
    number,
    sha,
    table,
    text,
    time_column,
)
from kernwatch.web.view import View, timed_runs

_REFERENCES = {VENDOR: "the vendor's library", BEST: "the best backend"}


@dataclass(frozen=True)
class Backends:
    """The backends of one commit on one device."""

    runs: pd.DataFrame
    times: trends.Times
    reference: str
    pairs: pd.DataFrame
    # Rows of `trends.coverage`.
    coverage: pd.DataFrame

    @property
    def reference_name(self) -> str:
        return _REFERENCES.get(self.reference, self.reference)


def load(view: View, runs: pd.DataFrame) -> Backends:
    def compute() -> Backends:
        times = view.query(trends.load_commit_times, trends.comparable(runs, runs))
        reference = view.get("reference") or trends.usual_reference(times)
        if reference in controls.stored_backends(view) - set(times.kernels["backend"]):
            reference = trends.usual_reference(times)
        pairs = trends.backend_pairs(times, view.selection, reference)
        counts = trends.coverage(load_results(view.store, runs, view.selection))
        return Backends(runs, times, reference, view.with_kernel_links(pairs, **view.place), counts)

    shown = view.remember(("backends", view.address), compute)
    view.pins["reference"] = shown.reference
    if (asked := view.get("reference")) not in (None, shown.reference):
        notice(f"{asked} has no time here, so the reference is {shown.reference_name}.")
    return shown


def summary(view: View, shown: Backends) -> None:
    if shown.pairs.empty:
        verdict = f"No kernel here can be held against {shown.reference_name}"
    else:
        means = standings(shown.pairs.assign(op="all")).sort_values("ratio")
        parts = [f"{row.backend} {_against(row.ratio)}" for row in means.itertuples()]
        verdict = f"Against {shown.reference_name}: {', '.join(parts)}"
    libraries = sorted(set(shown.times.kernels["backend"]) & set(VENDOR_BACKENDS))
    failed = int(shown.coverage["failed"].sum())
    headline(
        view,
        verdict,
        view.pins["device"],
        sha(shown.runs["commit"].iloc[0]),
        "geometric means over the problems that both ran on one clock",
        shown.reference == VENDOR
        and libraries
        and f"the vendor's library is {' or '.join(libraries)}"
        + ", whichever is faster" * (len(libraries) > 1),
        failed
        and tag("span", f"{count_of(failed, 'kernel')} failed, and in no mean", css="kw-slower"),
    )


def _against(ratio: float) -> str:
    return "on par" if is_level(ratio) else format_ratio(ratio)


def _gap(ratio: float) -> object:
    return muted("on par") if is_level(ratio) else change(ratio)


def _by_op(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("op", key=lambda ops: ops.map(sort_ops(ops).index), kind="stable")


def choices(view: View, shown: Backends) -> None:
    names = {VENDOR: "Vendor's library", BEST: "Best backend"}
    names |= {backend: backend for backend in shown.times.kernels["backend"].unique()}
    runs = timed_runs(view.all_runs)
    with controls.bar():
        controls.choose_scope(view, shown.runs.iloc[-1], ["commit"], runs)
        controls.choose_commit(view, controls.on_this_device(view, runs, shown.runs))
        controls.choose("Against", "reference", names, shown.reference)
        choose_window(view)
        controls.choose_filters(view)


def coverage(view: View, shown: Backends) -> None:
    def failed(count: int) -> object:
        why = view.to("runs", run=shown.runs["run"].iloc[-1])
        return link(tag("span", f"✕ {count:,}", css="kw-slower"), why) if count else None

    section(
        "What each backend ran",
        "A comparison needs both backends to have a time for the same problem, on the same clock.",
    )
    columns = [
        OP,
        text("Backend", "backend"),
        *([text("Clock", "clock")] if shown.coverage["clock"].nunique() > 1 else []),
        number("Timed", "timed"),
        number("Failed", "failed", failed),
        number("Unsupported", "unsupported", lambda count: (count and f"{count:,}") or None),
        text("What the times include", "notes", prose=True),
    ]
    rows = shown.coverage[shown.coverage[["timed", "failed"]].any(axis=1) | shown.pairs.empty]
    table(view, "coverage", _by_op(rows), columns, first=40)


def against_reference(view: View, shown: Backends) -> None:
    def backend(row: Row) -> object:
        return link(row["backend"], view.here(**view.pins, op=row["op"], backend=row["backend"]))

    columns = [
        OP,
        Column("Backend", backend, ("backend",)),
        number("Problems", "problems"),
        number(f"Against {shown.reference_name}", "ratio", _gap),
        *([number("Against the best", "to_best", _against)] if shown.reference != BEST else []),
        number("Fastest on", "wins", lambda count: count_of(count, "problem")),
    ]
    chart(
        view,
        "Each kernel's time against the reference",
        lambda: backends_by_size(shown.pairs, shown.reference_name),
    )
    table(view, "standings", _by_op(standings(shown.pairs)), columns, first=40)


def over_time(view: View, shown: Backends) -> None:
    times = load_trend_times(view, shown.runs)
    if len(times.points) < 2:
        return
    trend = view.remember(
        ("trends", view.address),
        lambda: trends.backend_trends(times, view.selection, shown.reference),
    )
    section("Over time", f"Mean time against {shown.reference_name}, over a fixed set of problems.")
    commits = times.points["commit"].tolist()

    def to_commit(night: int, op: str, backend: str) -> str:
        return view.here(**view.pins | {"commit": commits[night]}, op=op, backend=backend)

    trend_charts(view, trend, times.points, shown.reference_name, to_commit)


def losses(view: View, shown: Backends) -> None:
    if (behind := shown.pairs[shown.pairs["lost_us"] > 0]).empty:
        return
    section(
        "Problems with the most time lost",
        f"By the time that one call takes beyond {shown.reference_name}.",
    )
    columns = [
        PROBLEM,
        BACKEND,
        time_column("Time", "time_us"),
        time_column("Reference", "reference_us"),
        number("Against it", "ratio", _gap),
        time_column("Time lost", "lost_us"),
    ]
    table(view, "losses", view.with_checked(behind, shown.runs), columns, first=10)


def sweeps(view: View, runs: pd.DataFrame) -> None:
    if len(view.query(variants_of, runs)) < 2:
        return
    if (best := view.query(sweep_winners, runs, view.selection)).empty:
        return
    section("Best variant of each sweep", "The rest of this page uses each backend's default.")
    columns = [
        PROBLEM,
        BACKEND,
        time_column("Time", "time_us"),
        time_column("Default", "default_us"),
        number("Against the default", "ratio", _gap),
    ]
    rows = view.with_kernel_links(view.with_checked(best, runs), **view.place)
    table(view, "sweeps", rows, columns, first=10)
