"""Charts of one problem: its series along history, and the samples of a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from kernwatch.alerts.wording import event
from kernwatch.history.series import Series
from kernwatch.history.window import drawn_points
from kernwatch.model.metric import format_ratio, format_time, format_value
from kernwatch.report.figures import commit_axis, new_figure, point_names, time_axis
from kernwatch.report.style import (
    FASTER,
    NEUTRAL,
    SLOWER,
    STATUS_NAMES,
    backend_mark,
    implementation,
    plain,
)

# Times that differ by more than this factor get a log axis.
_LINEAR_RANGE = 5
_MOST_LABELS = 6
_UNIT_SIZES = {"ms": 1e3, "s": 1e6, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def history_figure(
    focus: Series,
    others: Sequence[Series],
    runs: pd.DataFrame,
    link: Callable[[Series, str], str],
    marked: tuple[str, str] | None = None,
) -> go.Figure:
    """`focus` gets its noise band, changes, gaps and events. `link` takes a series and a commit.

    `runs` has every run, in the order of history. The commits `marked` are shaded.
    """
    every = [*others, focus]
    drawn = pd.concat([series.points["run"] for series in every])
    points = runs[runs["run"].isin(drawn)].set_index("run")
    times = pd.concat([s.points[name] for s in every for name in ("time_us", "low_us", "high_us")])
    figure = new_figure(height=380)
    unit = _set_time_axis(figure, times.dropna())
    x = points.index.get_indexer(focus.points["run"])
    _add_band(figure, focus.points.iloc[shown := _drawn(focus)], x[shown], unit)
    for series in every:
        thinned = replace(series, points=series.points.iloc[_drawn(series)])
        own = points.index.get_indexer(thinned.points["run"])
        clock = f" ({series.clock})" if series.clock != focus.clock else ""
        trace = _line(thinned, own, unit, implementation(series.backend, series.variant) + clock)
        hrefs = [link(series, commit) for commit in thinned.points["commit"]]
        figure.add_trace(trace.update(customdata=hrefs, opacity=1 if series is focus else 0.55))
    _add_changes(figure, focus, x, unit)
    _add_strip(figure, focus, x)
    if marked:
        _shade(figure, points["commit"].to_numpy(), *marked)
    figure.update_xaxes(commit_axis(points, 6))
    return figure


def _drawn(series: Series) -> np.ndarray:
    steps = series.changes[["point", "base_point"]].to_numpy(int).ravel().tolist()
    return drawn_points(series.points["time_us"].to_numpy(float), steps)


def _set_time_axis(figure: go.Figure, times_us: pd.Series) -> float:
    """Gives the microseconds in one unit of the axis."""
    if times_us.empty:
        figure.update_yaxes(visible=False)
        return 1
    low, high = times_us.min(), times_us.max()
    if high / low > _LINEAR_RANGE:
        figure.update_yaxes(time_axis("Time", low / 1.6, high * 1.6))
        return 1
    name = format_time(high).split()[1]
    unit = {"s": 1e6, "ms": 1e3}.get(name, 1)
    margin = max((high - low) * 0.25, high * 0.02)
    limits = [max(0, low - margin) / unit, (high + margin) / unit]
    figure.update_yaxes(title="Time", ticksuffix=f" {name}", range=limits, zeroline=False)
    return unit


def _line(series: Series, x: np.ndarray, unit: float, name: str) -> go.Scatter:
    mark, times = backend_mark(series.backend), series.points["time_us"]
    return go.Scatter(
        x=x,
        y=times.to_numpy() / unit,
        name=plain(name),
        mode="lines+markers",
        line={"color": mark.colour, "width": 1.4},
        marker={"symbol": mark.symbol, "size": 8 if len(x) < 50 else 4},
        text=[
            f"{point}<br>{plain(name)}: {format_time(time_us)}"
            for point, time_us in zip(point_names(series.points), times.fillna(0), strict=True)
        ],
        hoverinfo="text",
    )


def _add_band(figure: go.Figure, points: pd.DataFrame, x: np.ndarray, unit: float) -> None:
    known = points["low_us"].notna().to_numpy()
    if known.sum() < 2:
        return
    for name, fill in (("low_us", None), ("high_us", "tonexty")):
        figure.add_scatter(
            x=x[known],
            y=points[name].to_numpy()[known] / unit,
            name="2× usual noise",
            mode="lines",
            line={"width": 0, "shape": "hvh"},
            fill=fill,
            fillcolor="rgba(138,143,152,0.2)",
            hoverinfo="skip",
            showlegend=bool(fill),
        )


def _add_changes(figure: go.Figure, series: Series, x: np.ndarray, unit: float) -> None:
    kinds = ((True, "Slower", SLOWER, "triangle-up"), (False, "Faster", FASTER, "triangle-down"))
    for slower, name, colour, symbol in kinds:
        rows = series.changes[(series.changes["ratio"] > 1) == slower]
        if len(rows):
            figure.add_scatter(
                x=x[rows["point"].to_numpy(int)],
                y=rows["after_us"].to_numpy(float) / unit,
                name=name,
                mode="markers+text" if len(series.changes) <= _MOST_LABELS else "markers",
                marker={"color": colour, "symbol": symbol, "size": 14},
                text=[
                    format_ratio(row.ratio) + ("" if row.confirmed else ", unconfirmed")
                    for row in rows.itertuples()
                ],
                cliponaxis=False,
                textposition=[
                    ("top " if slower else "bottom ") + ("left" if at > len(x) / 2 else "right")
                    for at in rows["point"]
                ],
                hoverinfo="text",
                customdata=[f"./alerts?id={a}" if pd.notna(a) else "" for a in rows["alert"]],
            )


def _add_strip(figure: go.Figure, series: Series, x: np.ndarray) -> None:
    """Gaps along the bottom edge and events along the top: neither is a time."""
    points, events = series.points, series.events
    gaps = np.flatnonzero(points["time_us"].isna() & (points["status"] != "not_run"))
    why = [
        STATUS_NAMES[row.status] + (f": {row.reason[:100]}" if pd.notna(row.reason) else "")
        for row in points.iloc[gaps].itertuples()
    ]
    changed = events["point"].to_numpy(int)
    what = ["; ".join(map(event, parts)) for parts in events["differences"]]
    strips = (
        ("No valid time", gaps, why, "y3", 0.5, "x", SLOWER),
        ("Setup changed", changed, what, "y2", 0.97, "bowtie", NEUTRAL),
    )
    for name, at, texts, axis, height, symbol, colour in strips:
        if len(at):
            figure.add_scatter(
                x=x[at],
                y=[height] * len(at),
                yaxis=axis,
                name=name,
                mode="markers",
                marker={"symbol": symbol, "color": colour, "size": 10},
                text=[plain(text) for text in texts],
                hoverinfo="text",
            )
    edge = {"range": [0, 1], "visible": False, "fixedrange": True}
    figure.update_layout(yaxis2=edge | {"overlaying": "y"})
    if len(gaps):
        # Below the axis of times, so that a failure cannot be read as a fast run.
        figure.update_layout(
            xaxis={"anchor": "y3"}, yaxis={"domain": [0.12, 1]}, yaxis3=edge | {"domain": [0, 0.08]}
        )


def _shade(figure: go.Figure, commits: np.ndarray, first: str, last: str) -> None:
    starts, ends = np.flatnonzero(commits == first), np.flatnonzero(commits == last)
    if len(starts) and len(ends):
        left, right = (starts[0], ends[-1]) if first == last else (starts[-1], ends[0])
        figure.add_vrect(
            left,
            right,
            layer="below",
            fillcolor="rgba(138,143,152,0.12)",
            line={"color": NEUTRAL, "width": 1, "dash": "dot"},
        )


def metric_figure(
    points: pd.DataFrame, unit: str, backend: str, marked: tuple[str, str]
) -> go.Figure:
    """`points` has a row a night: commit, commit_date, date, value, and the `href` of a click."""
    drawn = points.iloc[x := drawn_points(points["value"].to_numpy(float))]
    figure, mark, values = new_figure(height=240), backend_mark(backend), drawn["value"]
    # In the unit in which its largest value is written.
    shown = format_value(float(values.abs().max()), unit).partition(" ")[2]
    size = _UNIT_SIZES.get(shown, 1) / _UNIT_SIZES.get(unit, 1)
    figure.add_scatter(
        x=x,
        y=values.to_numpy() / size,
        mode="lines+markers",
        line={"color": mark.colour, "width": 1.4},
        marker={"symbol": mark.symbol, "size": 8 if len(points) < 50 else 4},
        text=[
            f"{point}<br>{plain(format_value(value, unit))}"
            for point, value in zip(point_names(drawn), values.fillna(0), strict=True)
        ],
        hoverinfo="text",
        customdata=drawn["href"].tolist(),
        cliponaxis=False,
    )
    _shade(figure, points["commit"].to_numpy(), *marked)
    figure.update_layout(showlegend=False, margin_t=12)
    figure.update_yaxes(ticksuffix=f" {plain(shown)}", rangemode="tozero")
    figure.update_xaxes(commit_axis(points, 3))
    return figure


def samples_figure(results: pd.DataFrame) -> go.Figure:
    """One kernel's samples in the order taken, a trace for each run."""
    # On a phone, each run takes a line of the legend.
    figure = new_figure(height=220 + 20 * min(len(results), 8))
    unit = _set_time_axis(figure, pd.Series(np.concatenate(results["samples_us"].tolist())))
    for index, row in enumerate(results.itertuples()):
        mark = backend_mark(row.backend)
        figure.add_scatter(
            x=np.arange(len(row.samples_us)) + 1,
            y=np.asarray(row.samples_us) / unit,
            name=f"{row.date:%Y-%m-%d %H:%M:%S} UTC",
            mode="markers",
            marker={"color": mark.colour, "symbol": ("circle", "x", "square-open")[index % 3]},
            text=[format_time(sample) for sample in row.samples_us],
            hoverinfo="text",
        )
    most = max(map(len, results["samples_us"]))
    figure.update_xaxes(title="Sample", zeroline=False, dtick=1 if most < 12 else None)
    return figure
