"""The roofline chart, as a Plotly figure and as an image. matplotlib needs no browser."""

import io
import math
from dataclasses import dataclass
from math import log10
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from kernwatch.analysis.grid import SERIES
from kernwatch.analysis.roofline import Ceiling, ceilings, largest_moves
from kernwatch.analysis.trends import VENDOR_BACKENDS
from kernwatch.errors import InputError
from kernwatch.history.trends import Roofline
from kernwatch.model.device import listed_peaks
from kernwatch.model.metric import count_of, format_ratio, format_time, three_digits
from kernwatch.report.figures import (
    links,
    log_axis,
    log_ticks,
    new_figure,
    round_number,
    scatter,
    segments,
)
from kernwatch.report.style import (
    FASTER,
    NEUTRAL,
    SLOWER,
    Marker,
    backend_mark,
    implementation,
    nth_mark,
    plain,
    type_colour,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

X_TITLE = "Arithmetic intensity (FLOP per byte)"
Y_TITLE = "Throughput (TFLOP/s)"
# Labels of ceilings stay this share of the axis apart.
_LABEL_GAP = 0.042


@dataclass(frozen=True)
class Roof:
    """A level ceiling, from its ridge to the right edge."""

    ridge: float
    tflops: float
    label: str
    label_y: float
    colour: str
    achievable: bool


@dataclass(frozen=True)
class Slope:
    """The limit that memory sets, from the left edge to the highest ridge."""

    x: list[float]
    y: list[float]
    label: str
    label_at: tuple[float, float]


@dataclass(frozen=True)
class Group:
    label: str
    mark: Marker
    points: pd.DataFrame
    # Where colour is taken by the types, the vendor's libraries are drawn hollow.
    hollow: bool


@dataclass(frozen=True)
class Picture:
    """What the chart holds, whichever library then draws it."""

    title: str
    subtitle: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    roofs: list[Roof]
    groups: list[Group]
    slope: Slope | None


def lay_out(roofline: Roofline, source: str) -> Picture:
    """`source` says where the results are from. There must be at least one point."""
    points, peaks = roofline.points, ceilings(roofline.peaks)
    xs = [*points["intensity"], *(line.ridge for line in peaks)]
    ys = [*points["tflops"], *(line.tflops for line in peaks)]
    # Memory also limits a type that has no peak.
    listed = [] if peaks else listed_peaks(roofline.device)[:1]
    ys += [peak.bandwidth_gbs * min(xs) / 1e3 for peak in listed]
    x_range, y_range = (min(xs) / 2, max(xs) * 3), (min(ys) / 2, max(ys) * 2)
    highest = peaks or [Ceiling((), y_range[1], peak.bandwidth_gbs) for peak in listed]
    return Picture(
        title=f"Roofline of {roofline.device}: {_types(roofline.dtypes)}",
        subtitle=" · ".join([count_of(len(points), "kernel"), source, about_peaks(roofline)]),
        x_range=x_range,
        y_range=y_range,
        roofs=_roofs(roofline, y_range),
        groups=_groups(roofline),
        slope=_slope(highest[0], x_range[0], y_range[0]) if highest else None,
    )


def _types(dtypes: list[str]) -> str:
    return ", ".join(dtypes) if len(dtypes) <= 5 else f"{len(dtypes)} types"


def about_peaks(roofline: Roofline) -> str:
    if not roofline.peaks:
        return "no peak is known for this device and type"
    measured = roofline.peaks[0].source == "measured"
    origin = "ceilings measured: the best seen here" if measured else "peaks from the data sheet"
    missing = ", ".join(roofline.without_peak)
    return f"{origin}; none known for {missing}" if missing else origin


def _groups(roofline: Roofline) -> list[Group]:
    """Shape distinguishes backends, or files that hold the same kernels. Colour does too, except
    under several ceilings: then it ties the points to their ceiling."""
    points, combined = roofline.points, len(roofline.type_groups) > 1
    if points.duplicated(SERIES).any():
        by, files = "source", points["source"].unique().tolist()
        names = _short_names(files)
        marks = {file: nth_mark(index) for index, file in enumerate(files)}
    else:
        by, names = "backend", {}
        marks = {backend: backend_mark(backend) for backend in points["backend"].unique()}
    groups = []
    for (*_, key), rows in points.groupby(["dtype", by] if combined else [by]):
        name, mark = names.get(key, key), marks[key]
        if combined:
            dtype = rows["dtype"].iloc[0]
            name, mark = f"{name} {dtype}", mark._replace(colour=type_colour(dtype))
        groups.append(Group(name, mark, rows, hollow=combined and key in VENDOR_BACKENDS))
    return groups


def _short_names(files: list[str]) -> dict[str, str]:
    """Without the folders that all of them are in."""
    parts = [file.split("/") for file in files]
    levels = enumerate(zip(*parts, strict=False))
    shared = next((depth for depth, names in levels if len(set(names)) > 1), 0)
    return {file: "/".join(own[shared:]) for file, own in zip(files, parts, strict=True)}


def _roofs(roofline: Roofline, y_range: tuple[float, float]) -> list[Roof]:
    lines = [(line, False) for line in ceilings(roofline.peaks)]
    # Among several peaks, one type's achievable ceiling would be taken for another's peak.
    if len(lines) == 1:
        lines += [(line, True) for line in ceilings(roofline.peaks, achievable=True)]
    step = (y_range[1] / y_range[0]) ** _LABEL_GAP
    roofs, highest_free = [], math.inf
    for line, achievable in sorted(lines, key=lambda pair: -pair[0].tflops):
        label_y = min(line.tflops, highest_free)
        highest_free = label_y / step
        measured = roofline.peaks[0].source == "measured"
        kind = "achievable" if achievable else "measured" if measured else "peak"
        roofs.append(
            Roof(
                ridge=line.ridge,
                tflops=line.tflops,
                label=f"{', '.join(line.dtypes)} {kind} {three_digits(line.tflops)}",
                label_y=label_y,
                colour=type_colour(line.dtypes[0]) if len(roofline.type_groups) > 1 else NEUTRAL,
                achievable=achievable,
            )
        )
    return roofs


def _slope(line: Ceiling, left: float, bottom: float) -> Slope:
    per_flop = line.bandwidth_gbs / 1e3
    x = max(left, bottom / per_flop) ** 0.3 * line.ridge**0.7
    rate = (
        f"{three_digits(per_flop)} TB/s"
        if per_flop >= 1
        else f"{three_digits(line.bandwidth_gbs)} GB/s"
    )
    ends = [left, line.ridge]
    return Slope(ends, [end * per_flop for end in ends], f"memory {rate}", (x, x * per_flop))


def roofline_figure(picture: Picture, moves: pd.DataFrame | None = None) -> go.Figure:
    """`moves` are points with `base_tflops`. The largest get an arrow, and other points fade."""
    arrows = largest_moves(moves) if moves is not None and len(moves) else None
    figure = new_figure(height=540)
    for roof in picture.roofs:
        _add_roof(figure, roof, picture.x_range[1])
    many = sum(len(group.points) for group in picture.groups)
    for group in picture.groups:
        trace = _points(group, many)
        if arrows is not None:
            _mark_moves(trace, group.points, moves, arrows)
        figure.add_trace(trace)
    if picture.slope:
        _add_slope(figure, picture.slope)
    bottom, top = picture.y_range
    if arrows is not None:
        _add_arrows(figure, arrows)
        bottom = min(bottom, arrows["base_tflops"].min() / 2)
        top = max(top, arrows["base_tflops"].max() * 2)
    figure.update_xaxes(log_axis(X_TITLE, *picture.x_range))
    figure.update_yaxes(log_axis(Y_TITLE, bottom, top))
    return figure


def _add_roof(figure: go.Figure, roof: Roof, right: float) -> None:
    figure.add_scatter(
        x=[roof.ridge, right],
        y=[roof.tflops] * 2,
        mode="lines+markers",
        line={"color": roof.colour, "width": 1.6, "dash": "dash" if roof.achievable else "solid"},
        # A tick at the ridge: a dot would pass for a kernel.
        marker={
            "symbol": "line-ns-open",
            "size": [0 if roof.achievable else 10, 0],
            "opacity": 1,
            "line": {"width": 1.6},
        },
        hovertemplate=f"{roof.label} TFLOP/s<br>Ridge: {three_digits(roof.ridge)} FLOP per byte"
        "<extra></extra>",
        showlegend=False,
    )
    figure.add_annotation(
        text=roof.label,
        xref="paper",
        x=1,
        y=log10(roof.label_y),
        xanchor="right",
        yanchor="bottom",
        showarrow=False,
    )


def _add_slope(figure: go.Figure, slope: Slope) -> None:
    line = {"color": NEUTRAL, "width": 1.6}
    figure.add_scatter(
        x=slope.x, y=slope.y, mode="lines", line=line, hoverinfo="skip", showlegend=False
    )
    x, y = map(log10, slope.label_at)
    figure.add_annotation(
        text=slope.label, x=x, y=y, xanchor="right", yanchor="bottom", showarrow=False
    )


def _points(group: Group, count: int) -> go.Scatter:
    rows = group.points
    columns = ["problem", "backend", "variant", "time_us", "tflops", "share", "bound"]
    texts = [
        f"<b>{plain(problem)}</b><br>{plain(implementation(backend, variant))}<br>"
        f"{format_time(time_us)} · {three_digits(tflops)} TFLOP/s"
        + ("" if np.isnan(share) else f"<br>{share:.0%} of its {bound} ceiling")
        for problem, backend, variant, time_us, tflops, share, bound in zip(
            *(rows[name].tolist() for name in columns), strict=True
        )
    ]
    return scatter(
        count,
        x=rows["intensity"].to_numpy(),
        y=rows["tflops"].to_numpy(),
        name=plain(group.label),
        mode="markers",
        marker={
            "color": group.mark.colour,
            "symbol": group.mark.symbol + "-open" * group.hollow,
            "size": 9 if count < 200 else 7,
            "opacity": 1 if group.hollow else 0.8,
        },
        text=texts,
        customdata=links(rows),
        hoverinfo="text",
    )


def about_moves(moves: pd.DataFrame, factor: float) -> str:
    """Counts the kernels that moved by over `factor`, and those of them that have no arrow."""
    words = f"{count_of(len(moves), 'kernel')} moved over {factor - 1:.0%}"
    if moves.empty:
        return f"{words}."
    slower, drawn = (moves["tflops"] < moves["base_tflops"]).sum(), len(largest_moves(moves))
    words += f": {slower:,} slower and {len(moves) - slower:,} faster."
    if rest := len(moves) - drawn:
        words += f" Arrows show the largest that do not overlap: {drawn} drawn, {rest:,} not."
    return words


def _mark_moves(
    trace: go.Scatter, points: pd.DataFrame, moves: pd.DataFrame, arrows: pd.DataFrame
) -> None:
    """Each point that moved says by how much, whether or not it has an arrow."""
    kernels = pd.MultiIndex.from_frame(points[SERIES])
    base = moves.groupby(SERIES, dropna=False)["base_tflops"].first().reindex(kernels)
    trace.text = [
        text if np.isnan(ratio) else f"{text}<br>{format_ratio(ratio)} than the base"
        for text, ratio in zip(trace.text, base / points["tflops"].to_numpy(), strict=True)
    ]
    has_arrow = kernels.isin(pd.MultiIndex.from_frame(arrows[SERIES]))
    trace.update(
        selectedpoints=np.flatnonzero(has_arrow).tolist(), unselected={"marker": {"opacity": 0.22}}
    )


def _add_arrows(figure: go.Figure, moves: pd.DataFrame) -> None:
    slower = moves["tflops"] < moves["base_tflops"]
    kinds = (("got slower", slower, SLOWER, "down"), ("got faster", ~slower, FASTER, "up"))
    for name, chosen, colour, direction in kinds:
        if len(rows := moves[chosen]):
            figure.add_scatter(
                x=segments(rows["intensity"], rows["intensity"]),
                y=segments(rows["base_tflops"], rows["tflops"]),
                name=name,
                mode="lines+markers",
                line={"color": colour, "width": 2},
                marker={
                    "symbol": f"arrow-{direction}",
                    "size": [0, 10, 0] * len(rows),
                    "opacity": 1,
                    "line": {"width": 0},
                },
                hoverinfo="skip",
            )


_SUFFIXES = (".png", ".svg", ".html")
# A longer legend would run into the labels of the ceilings.
_MOST_BESIDE = 6
_INK, _MUTED, _GRID = "#1F2328", "#59636E", "#E6E8EB"


def require_drawable(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"Cannot draw {path.name!r}. End --plot with .png, .svg or .html.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Make it, or give another --plot.")


def save_roofline(picture: Picture, path: Path) -> None:
    require_drawable(path)
    (_save_page if path.suffix.lower() == ".html" else _save_image)(picture, path)


def roofline_png(picture: Picture) -> bytes:
    _save_image(picture, image := io.BytesIO())
    return image.getvalue()


def _save_page(picture: Picture, path: Path) -> None:
    figure = roofline_figure(picture)
    figure.update_layout(
        template="plotly_white",
        title={"text": plain(picture.title), "subtitle": {"text": plain(picture.subtitle)}},
        legend={"orientation": "v", "x": 1.01, "y": 1, "yanchor": "top"},
        margin={"t": 90},
        height=None,
    )
    figure.write_html(path, include_plotlyjs=True, config={"displaylogo": False})


def _save_image(picture: Picture, target: Path | io.BytesIO) -> None:
    """16:9, to fill a slide."""
    import matplotlib
    from matplotlib.figure import Figure

    # A `$` in a name must stay a `$`, and an SVG's text must stay text.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 12}):
        figure = Figure(figsize=(12.8, 7.2), dpi=150)
        figure.set_layout_engine("constrained", w_pad=0.3, h_pad=0.25)
        axes = figure.subplots()
        _frame(axes, picture)
        _draw_roofs(axes, picture)
        _draw_points(axes, picture)
        figure.savefig(target, format=None if isinstance(target, Path) else "png")


def _frame(axes: "Axes", picture: Picture) -> None:
    axes.set(xscale="log", yscale="log", xlim=picture.x_range, ylim=picture.y_range)
    sides = ((axes.xaxis, X_TITLE, picture.x_range), (axes.yaxis, Y_TITLE, picture.y_range))
    for axis, title, limits in sides:
        ticks = log_ticks(*limits)
        axis.set_ticks(ticks, [round_number(tick) for tick in ticks])
        axis.set_label_text(title, color=_MUTED)
    axes.minorticks_off()
    axes.tick_params(length=0, pad=6, colors=_MUTED)
    axes.grid(color=_GRID)
    axes.set_axisbelow(True)
    for spine in axes.spines.values():
        spine.set_visible(False)
    axes.set_title(picture.title, loc="left", pad=34, fontsize=20, weight="bold", color=_INK)
    axes.annotate(picture.subtitle, (0, 1), (0, 12), "axes fraction", "offset points", color=_MUTED)


def _draw_roofs(axes: "Axes", picture: Picture) -> None:
    for roof in picture.roofs:
        axes.plot(
            [roof.ridge, picture.x_range[1]],
            [roof.tflops] * 2,
            "--" if roof.achievable else "-o",
            markevery=[0],
            markersize=5,
            color=roof.colour,
            linewidth=1.3 if roof.achievable else 2,
        )
        edge = (picture.x_range[1], roof.label_y)
        axes.annotate(roof.label, edge, (6, 0), textcoords="offset points", va="center", color=_INK)
    if slope := picture.slope:
        axes.plot(slope.x, slope.y, color=NEUTRAL, linewidth=2, zorder=1.9)
        axes.annotate(
            slope.label, slope.label_at, (-6, 6), textcoords="offset points", ha="right", color=_INK
        )


def _draw_points(axes: "Axes", picture: Picture) -> None:
    handles = [
        axes.scatter(
            group.points["intensity"],
            group.points["tflops"],
            s=42,
            facecolors="none" if group.hollow else group.mark.colour,
            marker=group.mark.marker,
            alpha=0.8,
            edgecolors=group.mark.colour if group.hollow else "white",
            linewidths=1 if group.hollow else 0.4,
            zorder=3,
        )
        for group in picture.groups
    ]
    labels = [group.label for group in picture.groups]
    style: dict[str, Any] = {"frameon": False, "markerscale": 1.3}
    if len(labels) <= _MOST_BESIDE:
        axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(1, 0), **style)
    else:
        axes.figure.legend(handles, labels, loc="outside lower center", ncols=6, **style)
