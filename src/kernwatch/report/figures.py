"""Plotly figures of many kernels: their ratios and their trends."""

import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import NDArray

from kernwatch.model.metric import count_of, format_ratio, format_time
from kernwatch.report.style import FASTER, NEUTRAL, SLOWER, backend_mark, implementation, plain

# SVG is sharper and starts sooner; WebGL stays quick with more points than this.
_MOST_SVG_POINTS = 1500
_FONT = {"size": 13}
_LEVEL = {"color": NEUTRAL, "width": 1}


def new_figure(height: int, left: int = 84, bottom: int = 64, right: int = 36) -> go.Figure:
    """The margins have room for the usual labels: Plotly draws a figure again to widen one."""
    return go.Figure(
        layout={
            "height": height,
            "margin": {"l": left, "r": right, "t": 44, "b": bottom},
            "font": _FONT,
            "legend": {
                "traceorder": "normal",
                "orientation": "h",
                "x": 0,
                "y": 1.06,
                "yanchor": "bottom",
                "font": _FONT,
            },
            "hovermode": "closest",
            # In the right margin, where it covers nothing.
            "modebar": {"orientation": "v"},
            "showlegend": True,
            "xaxis": {"automargin": True, "tickfont": _FONT},
            "yaxis": {"automargin": True, "tickfont": _FONT},
        }
    )


def scatter(points_in_figure: int, **values: Any) -> go.Scatter:
    return (go.Scattergl if points_in_figure > _MOST_SVG_POINTS else go.Scatter)(**values)


def links(rows: pd.DataFrame) -> NDArray[np.object_] | None:
    """A trace's custom data: where a click on each point leads, if the rows have an `href`."""
    return rows["href"].to_numpy(object) if "href" in rows else None


def segments(starts: pd.Series, ends: pd.Series) -> NDArray[np.float64]:
    """One coordinate of many separate lines in one trace."""
    return np.column_stack([starts, ends, np.full(len(starts), np.nan)]).ravel()


def round_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1 else np.format_float_positional(value, 10, trim="-")


def log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 2, 5) if high / low < 200 else (1,)
    ticks = (step * 10.0**power for power in powers for step in steps)
    return [tick for tick in ticks if low <= tick <= high]


def log_axis(
    title: str, low: float, high: float, label: Callable[[float], str] = round_number
) -> dict[str, Any]:
    ticks = log_ticks(low, high)
    return {
        "title": title,
        "type": "log",
        "range": [math.log10(low), math.log10(high)],
        "tickvals": ticks,
        "ticktext": [label(tick) for tick in ticks],
        "showgrid": True,
    }


def commit_axis(points: pd.DataFrame, most_ticks: int = 6) -> dict[str, Any]:
    """For x values that count the rows of `points`, which has `commit` and `commit_date`.

    The date is the commit's own, since a backfill measures years of commits in one day. Upright
    labels would be cut off, so the page hides those that it has no room for, from the oldest.
    """
    shown = range(len(points) - 1, -1, -math.ceil(len(points) / most_ticks))
    rows = points.iloc[list(shown)]
    margin = max(0.4, len(points) * 0.02)
    return {
        "tickvals": list(shown),
        "ticktext": [f"{r.commit[:8]}<br>{r.commit_date:%Y-%m-%d}" for r in rows.itertuples()],
        "tickangle": 0,
        "range": [-margin, len(points) - 1 + margin],
        "showgrid": False,
        "zeroline": False,
    }


def point_names(points: pd.DataFrame) -> list[str]:
    return [f"{row.commit[:8]} · run {row.date:%Y-%m-%d %H:%M} UTC" for row in points.itertuples()]


def ratio_axis(ratios: pd.Series) -> dict[str, Any]:
    """A log axis of time ratios that always holds 1, so that twice and half look alike."""
    low, high = math.log10(min(ratios.min(), 0.98)), math.log10(max(ratios.max(), 1.02))
    margin = (high - low) * 0.08
    if high - low > 0.25:
        steps = (0.3, 0.7, 1.5, 3) if high - low < 1 else ()
        ticks = sorted({*steps, *log_ticks(10 ** (low - margin), 10 ** (high + margin))})
        texts = [f"{round_number(tick) if tick % 1 == 0 else f'{tick:g}'}×" for tick in ticks]
    else:
        step = next(s for s in (0.01, 0.02, 0.05, 0.1, 0.2) if (10**high - 10**low) / s <= 7)
        ticks = [1 + step * count for count in range(-4 - int(0.05 / step), 8)]
        texts = [f"{tick - 1:+.0%}".replace("+0%", "0").replace("-", "−") for tick in ticks]
    limits = [low - margin, high + margin]
    return {"type": "log", "range": limits, "tickvals": ticks, "ticktext": texts}


def level_line(figure: go.Figure) -> None:
    """The line of no change."""
    figure.add_shape(type="line", xref="paper", x0=0, x1=1, y0=1, y1=1, layer="below", line=_LEVEL)


def time_axis(title: str, low_us: float, high_us: float) -> dict[str, Any]:
    def label(time_us: float) -> str:
        number, unit = format_time(time_us).split()
        return f"{number.rstrip('0').rstrip('.') if '.' in number else number} {unit}"

    return log_axis(title, low_us, high_us, label)


# Charts of many kernels' ratios: between two sides, or between backends.


_BINS = 41
_VERDICTS = {
    "same": ("No change", NEUTRAL, "circle"),
    "unclear": ("Too noisy", "#B8A56A", "diamond"),
    "faster": ("▼ Faster", FASTER, "triangle-down"),
    "slower": ("▲ Slower", SLOWER, "triangle-up"),
}


def _by_verdict(rows: pd.DataFrame) -> Iterator[tuple[str, str, str, pd.DataFrame]]:
    for verdict, (name, colour, symbol) in _VERDICTS.items():
        if len(own := rows[rows["verdict"] == verdict]):
            yield name, colour, symbol, own


def spread_figure(rows: pd.DataFrame) -> go.Figure:
    """How many kernels have each ratio. `rows` are those of a comparison that have one."""
    figure, axis = new_figure(height=320), ratio_axis(rows["ratio"])
    low, high = axis["range"]
    # One bar is centred on no change, or noise would seem to lean to a side.
    width = (high - low) / _BINS
    edges = (np.arange(round(low / width), round(high / width) + 2) - 0.5) * width
    for name, colour, _, own in _by_verdict(rows):
        figure.add_bar(
            x=(edges[:-1] + edges[1:]) / 2,
            y=np.histogram(np.log10(own["ratio"]), edges)[0],
            name=name,
            marker={"color": colour},
            hovertemplate="%{y}",
        )
    most = np.histogram(np.log10(rows["ratio"]), edges)[0].max()
    # Bars are of one width only on a linear axis, so this one holds the logarithms.
    logarithms = {"type": "linear", "tickvals": np.log10(axis["tickvals"]).tolist()}
    figure.update_layout(
        barmode="stack",
        bargap=0.08,
        xaxis=axis | logarithms | {"title": "Change in time"},
        yaxis={"title": "Kernels", "tickformat": ",d", "dtick": 1 if most < 6 else None},
    )
    return figure


def change_by_size(rows: pd.DataFrame) -> go.Figure:
    figure = new_figure(height=320)
    for name, colour, symbol, own in _by_verdict(rows):
        marker = {"color": colour, "symbol": symbol, "opacity": 0.5 if colour == NEUTRAL else 0.85}
        marker["size"] = 10 if colour in (SLOWER, FASTER) else 7
        figure.add_trace(_ratios(own, "base_us", len(rows), name.strip("▲▼ "), marker))
    return _framed(figure, rows, "base_us", "Time of the base", "Change in time")


def backends_by_size(pairs: pd.DataFrame, reference: str) -> go.Figure:
    figure = new_figure(height=380)
    for backend, own in pairs.groupby("backend"):
        mark = backend_mark(backend)
        marker = {"color": mark.colour, "symbol": mark.symbol, "opacity": 0.7}
        figure.add_trace(_ratios(own, "reference_us", len(pairs), plain(backend), marker))
    title = f"Time of {plain(reference)}"
    return _framed(figure, pairs, "reference_us", title, "Time against it (lower is better)")


def _ratios(
    rows: pd.DataFrame, size: str, count: int, name: str, marker: dict[str, object]
) -> go.Scatter:
    columns = (rows[key].tolist() for key in ("problem", "backend", "variant", size, "ratio"))
    return scatter(
        count,
        x=rows[size].to_numpy(),
        y=rows["ratio"].to_numpy(),
        name=name,
        mode="markers",
        marker={"size": 7} | marker,
        text=[
            f"<b>{plain(problem)}</b><br>{plain(implementation(backend, variant))}: "
            f"{format_ratio(ratio)} against {format_time(time_us)}"
            for problem, backend, variant, time_us, ratio in zip(*columns, strict=True)
        ],
        hoverinfo="text",
        customdata=links(rows),
    )


def _framed(figure: go.Figure, rows: pd.DataFrame, size: str, x: str, y: str) -> go.Figure:
    level_line(figure)
    figure.update_layout(
        xaxis=time_axis(x, rows[size].min() / 1.5, rows[size].max() * 1.5),
        yaxis=ratio_axis(rows["ratio"]) | {"title": y},
    )
    return figure


# Charts of many kernels along history. `points` has each night's commit and dates.


# The change at which the heat map's colour is full, and from which a cell gets an arrow.
_FULL_COLOUR = 1.2
MARKED_RATIO = 1.02
_GREY = "rgba(138,143,152,0.16)"
# A cell too level for an arrow is grey, so that colour is never the only sign.
_GREY_BAND = float(np.log(MARKED_RATIO) / np.log(_FULL_COLOUR) / 2)
_SCALE = [
    (0, FASTER),
    (0.5 - _GREY_BAND, "rgba(0,114,178,0.6)"),
    (0.5 - _GREY_BAND, _GREY),
    (0.5 + _GREY_BAND, _GREY),
    (0.5 + _GREY_BAND, "rgba(213,94,0,0.6)"),
    (1, SLOWER),
]
# With no more nights than this, a cell has room for the size of its change.
_FEW_NIGHTS = 5
# A longer name takes more lines, to leave the cells half of a phone's width.
_NAME_WIDTH = 21


def trend_figure(trend: pd.DataFrame, op: str, points: pd.DataFrame, against: str) -> go.Figure:
    """One op of `analysis.trends.trends`, on the axis of all: ratios to `against`."""
    figure, names = new_figure(height=270, left=52, bottom=52), point_names(points)
    for backend, rows in trend[trend["op"] == op].groupby("backend"):
        mark, kernels = backend_mark(backend), int(rows["kernels"].iloc[0])
        figure.add_scatter(
            x=rows["point"].to_numpy(),
            y=rows["value"].to_numpy(),
            name=f"{plain(backend)} ({kernels:,})",
            mode="lines+markers",
            line={"color": mark.colour, "width": 1.6},
            marker={"symbol": mark.symbol, "size": 7 if len(points) < 30 else 4},
            text=[
                f"{name}<br>{plain(backend)}: {format_ratio(value)} against {plain(against)}"
                for name, value in zip(names, rows["value"].fillna(1), strict=True)
            ],
            hoverinfo="text",
            customdata=links(rows),
        )
    level_line(figure)
    figure.update_layout(xaxis=commit_axis(points, 3), yaxis=ratio_axis(trend["value"]))
    return figure


def cost_figure(costs: pd.DataFrame, points: pd.DataFrame, title: str) -> go.Figure:
    """`costs` has a row for each backend and point: `time_us`, NaN in a gap, and a `label`."""
    figure, names = new_figure(height=340), point_names(points)
    for backend, rows in costs.groupby("backend"):
        mark, label = backend_mark(backend), plain(rows["label"].iloc[0])
        figure.add_scatter(
            x=rows["point"].to_numpy(),
            y=rows["time_us"].to_numpy(),
            name=label,
            mode="lines+markers",
            line={"color": mark.colour, "width": 1.8},
            marker={"symbol": mark.symbol, "size": 8 if len(points) < 30 else 5},
            text=[
                f"{name}<br>{label}: {format_time(time_us)}"
                for name, time_us in zip(names, rows["time_us"].fillna(0), strict=True)
            ],
            hoverinfo="text",
            customdata=links(rows),
        )
    low, high = costs["time_us"].min() / 1.3, costs["time_us"].max() * 1.3
    axis = time_axis(plain(title), low, high)
    if high / low < 5:  # Too narrow for a log axis to have ticks.
        power = 10 ** math.floor(math.log10(high - low))
        step = next(own * power for own in (0.2, 0.5, 1, 2) if high - low <= 6 * own * power)
        ticks = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
        axis |= {"tickvals": ticks.tolist(), "ticktext": list(map(format_time, ticks))}
    figure.update_layout(xaxis=commit_axis(points), yaxis=axis)
    return figure


def heat_map(steps: pd.DataFrame, points: pd.DataFrame) -> go.Figure:
    """Rows of `analysis.trends.family_steps`, whose `point` counts the rows of `points`."""
    names = point_names(points)
    steps = steps.assign(
        shade=np.log(steps["ratio"]) / np.log(_FULL_COLOUR),
        arrow=np.select(
            [steps["ratio"] > MARKED_RATIO, steps["ratio"] < 1 / MARKED_RATIO], ["▲", "▼"], ""
        ),
        words=[
            f"{names[row.point]}<br>{plain(row.family)}: {format_ratio(row.ratio)} over "
            + count_of(row.kernels, "kernel")
            for row in steps.itertuples()
        ],
    )
    if len(points) <= _FEW_NIGHTS:
        marked = steps["arrow"] + " " + steps["ratio"].map(format_ratio).str.split().str[0]
        steps["arrow"] = marked.where(steps["arrow"] != "", "")
    wide = steps.pivot(index="family", columns="point")

    def cells(name: str) -> pd.DataFrame:
        return wide[name].reindex(columns=range(len(points)))

    families = [plain(family) for family in wide.index]
    wrapped = [textwrap.wrap(family, _NAME_WIDTH) for family in wide.index]
    left = 20 + 6 * max(len(line) for lines in wrapped for line in lines)
    rows_height = (10 + 16 * max(map(len, wrapped))) * len(wide)
    figure = new_figure(height=84 + rows_height, left=left, bottom=56)
    figure.add_heatmap(
        z=cells("shade").to_numpy(float),
        y=families,
        text=cells("arrow").fillna("").to_numpy(),
        texttemplate="%{text}",
        textfont={"color": "white", "size": 11, "weight": 600, "shadow": "0 0 2px black"},
        hovertext=cells("words").fillna("").to_numpy(),
        hoverinfo="text",
        hoverongaps=False,
        customdata=cells("href").fillna("").to_numpy() if "href" in steps else None,
        colorscale=_SCALE,
        zmin=-1,
        zmax=1,
        showscale=False,
        xgap=2,
        ygap=2,
    )
    figure.update_layout(
        # With few rows there is no room for an upright toolbar.
        margin={"t": 28},
        modebar={"orientation": "h"},
        minreducedheight=16,
        xaxis=commit_axis(points, 5) | {"range": [-0.5, len(points) - 0.5]},
        yaxis={
            "autorange": "reversed",
            "showgrid": False,
            "type": "category",
            "tickvals": families,
            "ticktext": ["<br>".join(map(plain, lines)) for lines in wrapped],
            "ticks": "",
        },
    )
    return figure
