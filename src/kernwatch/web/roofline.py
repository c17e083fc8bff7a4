"""The parts of the Roofline page."""

from dataclasses import replace

import pandas as pd
import plotly.graph_objects as go

from kernwatch.analysis.roofline import ceilings, moves
from kernwatch.history.runs import Scope, is_latest
from kernwatch.history.trends import Roofline, load_roofline
from kernwatch.model.metric import count_of, three_digits
from kernwatch.report.roofline import about_moves, about_peaks, lay_out, roofline_figure
from kernwatch.web import controls
from kernwatch.web.charts import chart
from kernwatch.web.headline import headline
from kernwatch.web.markup import muted, section, show, tabs
from kernwatch.web.tables import BACKEND, PROBLEM, number, sha, table, text, time_column
from kernwatch.web.view import View, timed_runs

# A smaller move would be an arrow shorter than its own head.
_SMALLEST_ARROW = 1.05
_COLUMNS = (
    PROBLEM,
    BACKEND,
    time_column("Time", "time_us"),
    number("TFLOP/s", "tflops", three_digits),
    number("FLOP per byte", "intensity", three_digits),
    text("Limit", "bound"),
    number("Of peak", "share", "{:.1%}".format),
    time_column("To gain", "gain_us"),
)


def load(view: View, runs: pd.DataFrame, dtypes: tuple[str, ...] | None = None) -> Roofline:
    """`dtypes` replace the type filter."""
    selection = view.selection if dtypes is None else replace(view.selection, dtype=dtypes)
    return view.query(load_roofline, runs, selection)


def base_runs(view: View, runs: pd.DataFrame) -> pd.DataFrame | None:
    """Where the arrows start."""
    if not (base := view.get("base")):
        return None
    last = runs.iloc[-1]
    scope = Scope(last["project"], view.scope.branch if is_latest(base) else None, last["device"])
    side = view.references.side(scope, base)
    found = view.find(timed_runs(view.history.in_scope(side.scope)), side.reference)
    view.pin("base", base, found["commit"].iloc[0])
    return found


def summary(view: View, runs: pd.DataFrame, roofline: Roofline) -> None:
    count = count_of(len(roofline.points), "kernel")
    if roofline.points.empty:
        verdict = "No timed kernel with a FLOP count fits these filters"
    elif not (shares := roofline.median_shares):
        verdict = f"{count}, with no known peak"
    else:
        parts = (f"{name} {share:.{0 if share > 0.1 else 1}%}" for name, share in shares.items())
        verdict = f"Median share of the ceiling: {', '.join(parts)}"
    headline(
        view,
        verdict,
        f"{count} on {roofline.device}",
        sha(runs["commit"].iloc[0]),
        about_peaks(roofline) if len(roofline.points) else None,
        roofline.left_out
        and f"{roofline.left_out:,} left out, with no usable time or no FLOP count",
    )


def choices(view: View, runs: pd.DataFrame) -> None:
    timed, shown = timed_runs(view.all_runs), runs.iloc[-1]
    bases = timed[(timed["device"] == shown["device"]) & (timed["project"] == shown["project"])]
    with controls.bar():
        controls.choose_scope(view, shown, ["commit", "base"], timed)
        controls.choose_commit(view, controls.on_this_device(view, timed, runs))
        bases = bases[bases["commit"] != shown["commit"]]
        controls.choose_commit(view, bases, "Arrows from", "base", blank="No arrows")
        controls.choose_filters(view)
    if len(groups := load(view, runs, ()).type_groups) > 1:
        chosen = set(view.selection.dtype)
        tabs(
            (", ".join(group) or "All types", view.here(dtype=group), chosen == set(group))
            for group in [(), *groups]
        )


def picture(view: View, roofline: Roofline, base: pd.DataFrame | None) -> None:
    arrows = None
    if base is not None:
        arrows = moves(load(view, base).points, roofline.points, _SMALLEST_ARROW)

    def draw() -> go.Figure:
        points = view.with_kernel_links(roofline.points, **_place(view, roofline))
        return roofline_figure(lay_out(replace(roofline, points=points), ""), arrows)

    chart(view, "Roofline: throughput against arithmetic intensity", draw)
    notes = [
        f"The ridge of {', '.join(line.dtypes)} is at {three_digits(line.ridge)} FLOP per byte."
        for line in ceilings(roofline.peaks)
    ]
    if arrows is not None:
        notes.append(about_moves(arrows, _SMALLEST_ARROW))
    show(muted(" ".join([*notes, "Click a point to open its kernel."])))


def _place(view: View, roofline: Roofline) -> dict[str, str]:
    """The Overview pins no device, and its commit may have been timed on none."""
    own = {"device": roofline.device, "commit": roofline.points["commit"].iloc[0]}
    return view.place if "device" in view.pins else own


def most_to_gain(view: View, runs: pd.DataFrame, roofline: Roofline) -> None:
    if roofline.peaks:
        achievable = any(peak.achievable_tflops for peak in roofline.peaks)
        ceiling = "its achievable ceiling, where one is known" if achievable else "its ceiling"
        section("Most time to gain", f"What one call would save if it ran at {ceiling}.")
    else:
        section("Kernels")

    def ranked() -> pd.DataFrame:
        rows = roofline.points.sort_values(["gain_us", "time_us"], ascending=False)
        return view.with_kernel_links(view.with_checked(rows, runs), **view.place)

    table(view, "roofline", view.remember(("to gain", view.address), ranked), _COLUMNS)
