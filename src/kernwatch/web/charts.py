"""The charts that several pages draw."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from kernwatch.history.trends import Times, comparable, load_times
from kernwatch.ops import sort_ops
from kernwatch.report.figures import trend_figure
from kernwatch.report.style import op_name
from kernwatch.web import controls
from kernwatch.web.markup import show, tag
from kernwatch.web.view import View

_WINDOWS = ("14", "30", "90", "365")
_USUAL_WINDOW = "30"
_CHARTS_IN_A_ROW = 3
_CONFIG = {
    "displaylogo": False,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
}


def chart(view: View, description: str, draw: Callable[[], go.Figure]) -> None:
    """`description` names the chart on its page, and is what a screen reader says."""
    st.plotly_chart(
        view.remember((description, view.address), draw), config=_CONFIG, alt=description
    )


def window(view: View) -> int:
    """How many commits the trends cover."""
    return int(view.one_of("last", _WINDOWS, _USUAL_WINDOW))


def load_trend_times(view: View, last: pd.DataFrame) -> Times:
    """The history that leads to `last`, the runs of one commit on one device."""
    runs = comparable(view.line_of(last), last)
    times = view.query(load_times, runs, window(view))
    dates = runs.set_index("run")["commit_date"]
    return replace(times, points=times.points.assign(commit_date=times.points["run"].map(dates)))


def choose_window(view: View) -> None:
    if view.runs["commit"].nunique() > int(_WINDOWS[0]):
        options = {count: f"{count} commits" for count in _WINDOWS}
        controls.choose("Last", "last", options, str(window(view)))


def trend_charts(
    view: View,
    trend: pd.DataFrame,
    points: pd.DataFrame,
    against: str,
    link: Callable[[int, str, str], str],
) -> None:
    """`link` takes a point's night, op and backend, and gives where a click on it leads."""

    def draw(op: str) -> go.Figure:
        hrefs = [link(r.point, op, r.backend) if r.op == op else "" for r in trend.itertuples()]
        return trend_figure(trend.assign(href=hrefs), op, points, against)

    for op in in_grid(sort_ops(trend["op"])):
        show(tag("b", op_name(op)))
        chart(view, f"{op_name(op)} along history, against {against}", partial(draw, op))


def in_grid(names: Sequence[str]) -> Iterator[str]:
    """What the loop draws for each name goes into a cell of its own."""
    width = min(len(names), _CHARTS_IN_A_ROW)
    for first in range(0, len(names), _CHARTS_IN_A_ROW):
        row = names[first : first + width]
        for name, column in zip(row, st.columns(width, gap="medium"), strict=False):
            with column, st.container(gap=None):
                yield name
