"""The text of a comparison's or an alert's row, which the table, Markdown and the pages share.

A missing value is None. Only some rows have a metric's keys, or an interval's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from kernwatch.model.metric import (
    NO_REFERENCE,
    format_change,
    format_interval,
    format_move,
    format_noise,
    format_ratio,
    format_time,
    format_value,
    metric_label,
)
from kernwatch.model.workload import WorkloadChange

Row = Mapping[str, Any]
_FEW_WORKLOADS, _MOST_WORKLOADS = 4, 10


def is_of_metric(row: Row) -> bool:
    """Whether it is about another metric than the time."""
    return row.get("unit") is not None


def side_text(row: Row, side: str) -> str:
    """`side` is "base" or "head"."""
    if is_of_metric(row):
        value = row[f"{side}_value"]
        return "" if value is None else format_value(value, row["unit"])
    return format_time(row[f"{side}_us"]) if row[f"{side}_us"] else ""


def change_text(row: Row) -> str:
    if is_of_metric(row):
        values = row["base_value"], row["head_value"]
        return "" if None in values else format_change(*values, row["unit"])
    return format_ratio(row["ratio"]) if row["ratio"] else ""


def interval_text(row: Row) -> str:
    low, high = row.get("ratio_low"), row.get("ratio_high")
    return format_interval(low, high) if low and high else ""


def noise_text(row: Row) -> str:
    """An interval takes its place."""
    has_noise = row["noise"] and not interval_text(row)
    return format_noise(row["noise"], row["short_history"]) if has_noise else ""


def threshold_text(row: Row) -> str:
    value = row.get("threshold_value")
    return "" if value is None else format_value(float(f"{value:.3g}"), row["unit"])


def metric_verdict(row: Row) -> str:
    """In place of the verdict, where that would be about a time that did not move; else ""."""
    if is_of_metric(row) and row["verdict"] in ("slower", "faster"):
        return "higher" if row["head_value"] > row["base_value"] else "lower"
    failed = [one["metric"] for one in row.get("metric_changes") or () if one["regression"]]
    if failed and row["verdict"] not in ("slower", "worse"):
        return f"worse {' and '.join(map(metric_label, failed))}"
    return ""


def verdict_text(row: Row) -> str:
    if row.get("recovered"):
        return "recovered"
    if row["verdict"] == "worse":
        return "worse code"
    if row.get("gate") == "unchecked":
        return "unchecked"
    if words := metric_verdict(row):
        return words
    only_built = not (row["clock"] or is_of_metric(row))
    if row["verdict"] == "unclear" and row["explanation"] and only_built:
        return "new code"
    return str(row["verdict"])


def metric_moves(row: Row) -> list[str]:
    return [
        format_move(one["metric"], one["base_value"], one["head_value"], one["unit"])
        for one in row.get("metric_changes") or ()
    ]


def decision_text(row: Row) -> str:
    """Of a comparison's row that an alert bears on."""
    if row.get("beyond"):
        return f"new, worse than in alert {row['beyond']}"
    return (
        f"alert {row['alert']}, {row['decision'].replace('_', ' ')}" if row.get("decision") else ""
    )


def remark_text(row: Row) -> str:
    remarks = [*metric_moves(row), NO_REFERENCE * (row.get("checked") is False), decision_text(row)]
    return "; ".join(filter(None, remarks))


def workload_sentences(changes: Sequence[WorkloadChange]) -> list[str]:
    """Those that moved, and as many of the rest as make a few. `ONLY_TRACKED` goes with them."""
    moved = [change for change in changes if change.verdict != "same"]
    shown = changes[: max(_FEW_WORKLOADS, min(len(moved), _MOST_WORKLOADS))]
    several = len({change.device for change in changes}) > 1
    lines = [f"{own.sentence}{f', on {own.device}' * several}." for own in shown]
    if rest := len(changes) - len(shown):
        smaller = "smaller changes" if len(moved) > len(shown) else "no clear change"
        lines.append(f"And {rest:,} more with {smaller}.")
    return lines


def gate_words(fails: bool) -> str:
    """For a group of kernels whose metric moved."""
    return "fails the gate" if fails else "does not fail the gate"
