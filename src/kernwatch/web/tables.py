"""Tables whose rows are links, and their cells. Their order and length are in the URL."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from numbers import Real
from typing import Any

import pandas as pd
import streamlit as st
from markupsafe import Markup, escape

from kernwatch.formats.table import write_csv
from kernwatch.model.metric import NO_REFERENCE, format_duration, format_ratio, format_time
from kernwatch.model.workload import ONLY_TRACKED, WorkloadChange, format_calls
from kernwatch.report import cells
from kernwatch.report.links import source_url
from kernwatch.report.records import to_records
from kernwatch.report.style import implementation, op_name
from kernwatch.web.markup import joined, link, muted, outside_link, section, show, tag
from kernwatch.web.view import View

Row = Mapping[str, Any]
_MOST_ROWS = 500


@dataclass(frozen=True)
class Column:
    heading: str
    cell: Callable[[Row], object]
    # The columns of the frame behind it: they go into the CSV, and the first names its order.
    keys: tuple[str, ...] = ()
    css: str | None = None
    # The column with the number or the date that it shows, if that is not the first of `keys`.
    value: str | None = None


def text(heading: str, key: str, *, prose: bool = False) -> Column:
    return Column(heading, lambda row: row[key], (key,), "kw-prose" if prose else None)


def number(heading: str, key: str, spell: Callable[[Any], object] = "{:,}".format) -> Column:
    return Column(
        heading, lambda row: None if row[key] is None else spell(row[key]), (key,), "kw-number"
    )


def table(
    view: View, name: str, rows: pd.DataFrame, columns: Sequence[Column], first: int = 12
) -> None:
    """Shows the `first` rows, and says how many more there are. A column with no text is hidden."""
    if rows.empty:
        return
    order = view.get("sort") or ""
    key = order.removeprefix("-")
    if key in rows and (by := next((c for c in columns if c.keys[:1] == (key,)), None)):
        rows = _sorted(rows, by, descending=order.startswith("-"))
    shown = rows.head(_MOST_ROWS if view.get("more") == name else first)
    records = _records(shown)
    drawn = [(column, [column.cell(record) for record in records]) for column in columns]
    drawn = [(column, own) for column, own in drawn if any(own)]
    head = tag("tr", *(tag("th", _heading(view, c, order), css=c.css) for c, _ in drawn))
    body = (
        tag("tr", *(tag("td", own[index], css=c.css, data_label=c.heading) for c, own in drawn))
        for index in range(len(records))
    )
    with st.container(gap=None):
        whole = tag("table", tag("thead", head), tag("tbody", *body), data_name=name)
        show(tag("div", whole, css="kw-table"))
        download(name, rows, columns, _rest(view, name, len(shown), len(rows)))


def _records(rows: pd.DataFrame) -> list[Row]:
    return list(rows.astype(object).where(rows.notna(), None).to_dict("records"))


def _sorted(rows: pd.DataFrame, column: Column, *, descending: bool) -> pd.DataFrame:
    """By what the cells show: numbers and dates first, then words, and the empty ones last."""
    values, words, empty = dict[int, Any](), dict[int, Any](), []
    for place, row in enumerate(_records(rows)):
        value, cell = row[column.value or column.keys[0]], column.cell(row)
        if not cell:
            empty.append(place)
        elif isinstance(value, Real | datetime):
            values[place] = value
        else:
            words[place] = _alphabetical(escape(cell).striptags())
    ordered = (sorted(own, key=own.__getitem__, reverse=descending) for own in (values, words))
    return rows.iloc[list(chain(*ordered, empty))]


def _alphabetical(words: str) -> list[object]:
    """Without a sign in front, and with 512 before 1024."""
    pieces = re.split(r"([0-9]+)", re.sub(r"^\W+", "", words.casefold()))
    return [(len(own), own) if place % 2 else own for place, own in enumerate(pieces)]


def _heading(view: View, column: Column, order: str) -> object:
    if not column.keys:
        return column.heading
    key = column.keys[0]
    arrow = {key: " ↑", f"-{key}": " ↓"}.get(order, "")
    return link(column.heading + arrow, view.here(sort=key if order == f"-{key}" else f"-{key}"))


def _rest(view: View, name: str, shown: int, count: int) -> object:
    more = shown < _MOST_ROWS and link("Show more", view.here(more=name), data_stay="")
    return joined([muted(f"{shown:,} of {count:,}"), more]) if shown < count else None


def download(name: str, rows: pd.DataFrame, columns: Sequence[Column], remark: object) -> None:
    """All rows, with numbers unrounded and under the names that the JSON has."""

    def as_csv() -> str:
        keys = dict.fromkeys(key for column in columns for key in column.keys if key in rows)
        file = io.StringIO()
        write_csv(to_records(rows[list(keys)]), file)
        return file.getvalue()

    with st.container(horizontal=True, vertical_alignment="center"):
        show(remark)
        st.download_button(
            "Download CSV",
            as_csv,
            f"{name}.csv",
            "text/csv",
            key=f"download-{name}",
            on_click="ignore",
            type="tertiary",
        )


VERDICT_NAMES = {
    "broken": "✕ Broken",
    "worse": "◆ Worse code",
    "slower": "▲ Slower",
    "faster": "▼ Faster",
    "fixed": "✓ Fixed",
    "unclear": "Too noisy to tell",
    # Not a verdict of its own: `unclear`, where the kernel was only built.
    "rebuilt": "New code",
    "removed": "Removed",
    "added": "Added",
    "same": "No change",
    # Not a verdict of its own: `same`, where neither side has a time.
    "untimed": "No time on either side",
}
CAUSE_NAMES = {"code": "Code", "machine": "Machine", "noise": "Noise", "unknown": "Not known"}


def _problem(row: Row) -> object:
    mark = tag("div", muted(NO_REFERENCE)) if row.get("checked") is False else ""
    return link(row["problem"], row["href"]) + mark


PROBLEM = Column("Problem", _problem, ("problem", "checked"), "kw-id")
OP = Column("Op", lambda row: op_name(row["op"]), ("op",))
CALLS = number("Calls", "calls", format_calls)
BACKEND = Column(
    "Backend", lambda row: implementation(row["backend"], row["variant"]), ("backend", "variant")
)


def time_column(heading: str, key: str) -> Column:
    return number(heading, key, format_time)


def signed_time(time_us: float) -> str | None:
    return ("−" if time_us < 0 else "") + format_time(abs(time_us)) if time_us else None


def sha(commit: str) -> Markup:
    return tag("code", commit[:8])


def moment(time: pd.Timestamp) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def age(time: pd.Timestamp) -> str:
    seconds = (datetime.now(UTC).replace(tzinfo=None) - time).total_seconds()
    return f"{format_duration(seconds)} ago" if seconds >= 0 else moment(time)


def is_level(ratio: float) -> bool:
    """Whether the change is too small to print."""
    return format_ratio(ratio) == format_ratio(1)


def change(ratio: float) -> Markup:
    """A word and a shape as well as a colour."""
    words = format_ratio(ratio)
    if is_level(ratio):
        return muted(words)
    sign, css = ("▲ ", "kw-slower") if ratio > 1 else ("▼ ", "kw-faster")
    return tag("span", sign, words, css=css)


def workload_changes(view: View, changes: Sequence[WorkloadChange], commit: str) -> None:
    """What a comparison or an alert costs each workload."""

    def name(row: Row) -> object:
        place = {"device": row["device"], "backend": row["backend"], "commit": commit}
        return link(row["workload"], view.to("workloads", name=row["workload"], **place))

    def size(row: Row) -> object:
        return (
            change(row["ratio"])
            if row["verdict"] in ("slower", "faster")
            else verdict_label(row["verdict"])
        )

    if changes:
        section("Workloads", ONLY_TRACKED)
        rows = pd.DataFrame([vars(own) | {"words": own.words} for own in changes])
        columns = [
            Column("Workload", name, ("workload",)),
            text("Backend", "backend"),
            *([text("Device", "device")] if rows["device"].nunique() > 1 else []),
            Column(
                "Cost",
                lambda row: row["words"],
                ("base_us", "head_us", "calls_measured"),
                "kw-prose",
            ),
            Column("Change", size, ("ratio", "verdict")),
        ]
        table(view, "workloads", rows, columns, first=4)


def plus_minus(noise: float) -> str:
    return f"±{noise:.1%}" if noise >= 0.0005 else "under ±0.1%"


def commit_link(view: View, project: str, commit: str, base: str | None = None) -> Markup:
    """`source_link`, into the repository that is stored with the runs."""
    return source_link(project, commit, base, view.repository_of(project, commit))


def source_link(project: str, commit: str, base: str | None, repository: str) -> Markup:
    """A commit or a range, which leads to the source host where that is known."""
    words = sha(commit) if base in (None, commit) else sha(base or "") + " → " + sha(commit)
    url = source_url(project, commit, base, repository)
    return outside_link(words, url) if url else words


def verdict_label(verdict: str) -> Markup:
    tone = dict.fromkeys(("broken", "worse", "slower"), "slower")
    tone |= dict.fromkeys(("fixed", "faster"), "faster")
    return tag("span", VERDICT_NAMES[verdict], css=f"kw-{tone.get(verdict, 'muted')}")


def _verdict(row: Row) -> object:
    verdict, ratio = row["verdict"], row["ratio"]
    size = f" ({ratio - 1:+.1%})".replace("-", "−") if ratio else ""
    if row.get("outcome") == "unchecked":
        return muted(f"Unchecked: {row['unchecked']}{size}")
    if cells.is_of_metric(row) and (words := cells.change_text(row)) and verdict != "broken":
        if verdict not in ("slower", "faster"):
            return verdict_label(verdict) + muted(f" ({words})" * (ratio != 1))
        sign = "▲ " if row["head_value"] > row["base_value"] else "▼ "
        return tag("span", sign, words, css=f"kw-{verdict}")
    if words := cells.metric_verdict(row):
        return tag("span", f"▲ {words.capitalize()}", css="kw-slower")
    if verdict in ("slower", "faster") and ratio:
        return change(ratio)
    if verdict == "same" and not ratio:
        return verdict_label("untimed")
    if verdict == "unclear" and row["explanation"] and not row["clock"]:
        return verdict_label("rebuilt")
    return verdict_label(verdict) + muted(size)


def _noise(row: Row) -> object:
    if cells.interval_text(row):
        return None
    if row["noise"] and row["short_history"]:
        return plus_minus(row["noise"]) + muted(" (short history)")
    return row["noise"] and plus_minus(row["noise"])


def _cause(row: Row) -> str | None:
    return CAUSE_NAMES.get(row["cause"]) if row["verdict"] in ("slower", "faster") else None


def _details(row: Row) -> object:
    return joined([row["reason"], row["explanation"], *cells.metric_moves(row)], Markup("<br>"))


_CHANGE = Column("Change", _verdict, ("ratio", "verdict", "outcome", "unchecked", "gate"))
# For the rows of a comparison and of an alert.
CHANGE_COLUMNS = (
    PROBLEM,
    BACKEND,
    time_column("Base", "base_us"),
    time_column("Head", "head_us"),
    _CHANGE,
    Column("Usual noise", _noise, ("noise", "short_history"), "kw-number"),
    Column("95% interval", cells.interval_text, ("ratio_low", "ratio_high"), "kw-number"),
    Column("Cause", _cause, ("cause",)),
    Column("Details", _details, ("reason", "explanation", "metric_changes"), "kw-prose"),
)
# The same, of another metric than the time.
METRIC_COLUMNS = (
    *CHANGE_COLUMNS[:2],
    Column(
        "Base",
        lambda row: cells.side_text(row, "base"),
        ("base_value", "metric", "unit"),
        "kw-number",
    ),
    Column("Head", lambda row: cells.side_text(row, "head"), ("head_value",), "kw-number"),
    _CHANGE,
    Column("Threshold", cells.threshold_text, ("threshold_value",), "kw-number"),
    *CHANGE_COLUMNS[-2:],
)
