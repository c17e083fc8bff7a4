"""The roofline as a file. Images come from matplotlib, which needs no browser."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from kernwatch.errors import InputError
from kernwatch.report.figures import log_ticks, round_number
from kernwatch.report.roofline import X_TITLE, Y_TITLE, Picture
from kernwatch.report.roofline_figure import roofline_figure
from kernwatch.report.style import NEUTRAL, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".html")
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
    axes.legend(
        handles, labels, loc="lower left", bbox_to_anchor=(1, 0), frameon=False, markerscale=1.3
    )
