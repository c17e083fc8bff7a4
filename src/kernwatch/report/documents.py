"""A comparison and an alert as documents, for readers who cannot reach the dashboard."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd

from kernwatch.analysis.gate import PASSED
from kernwatch.history.series import Series
from kernwatch.model.alert import ACTIVE_STATES, Alert, Triage
from kernwatch.model.metric import count_of, format_time
from kernwatch.model.workload import ONLY_TRACKED, WorkloadChange, format_calls
from kernwatch.report import cells, suspects
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.document import (
    Document,
    Line,
    Section,
    Words,
    cells_of,
    note_words,
    plain_lines,
)
from kernwatch.report.links import page_path, reproduce_alert
from kernwatch.report.markdown import left_out_sentence
from kernwatch.report.records import to_records
from kernwatch.report.release import STANDING_NAMES, side_labels
from kernwatch.report.style import FASTER, NEUTRAL, SLOWER, implementation, kind_words

MOST_ROWS = 500
_MOST_FINDINGS, _MOST_SUSPECTS, _MOST_POINTS = 20, 50, 60
_SIGNS = {"slower": "▲", "worse": "◆", "broken": "✕", "faster": "▼", "fixed": "✓"}


def comparison_document(comparison: ComparisonReport) -> Document:
    rows, several = comparison.rows, comparison.rows["device"].nunique() > 1
    findings: list[Line] = []
    described = [(own, comparison.cause_words(n)) for n, own in enumerate(comparison.findings)]
    described += [(own, cells.gate_words(fails)) for own, fails in comparison.metric_findings]
    for finding, remark in described[:_MOST_FINDINGS]:
        title = _signed(finding.verdict, finding.title + f" on {finding.device}" * several)
        findings += [[title, Words(f"({remark})")], *plain_lines(" ".join(finding.evidence))]
    rest = max(len(described) - _MOST_FINDINGS, 0)
    more = f"And {count_of(rest, 'more group')}." * bool(rest)
    count = int((~comparison.notable).sum())
    same = f"{count_of(count, 'kernel')} with no change left out." * bool(count)
    sections = [
        Section("", plain_lines(*comparison.caveats)),
        *standing_sections(comparison),
        _workloads(comparison.workloads),
        Section("What changed", findings, closing=more),
        _kernels(rows[comparison.notable], several, same),
        Section(
            "Notes",
            plain_lines(
                left_out_sentence(comparison),
                *(note for note in comparison.notes if note not in comparison.caveats),
                style="muted",
            ),
        ),
    ]
    base, head = side_labels(comparison)
    sides = head + f" against {base}" * bool(comparison.base)
    subject = [comparison.project, sides, ", ".join(rows["device"].unique())]
    is_clear = comparison.gate == PASSED and not comparison.is_behind_tip
    mood = "bad" if comparison.has_regression else ("unknown", "good")[is_clear]
    return Document(comparison.verdict, " · ".join(filter(None, subject)), mood, _filled(sections))


def standing_sections(comparison: ComparisonReport) -> list[Section]:
    several, sections = comparison.rows["device"].nunique() > 1, []
    for standing, name in STANDING_NAMES.items():
        every = [own for own in comparison.standings if own.standing == standing]
        rows = [
            {
                "<Alert": Words(
                    f"{own.lead.removesuffix(' alert').capitalize()}: "
                    * (own.is_beyond or own.also)
                    + (own.title or "In no alert"),
                    page_path("alerts", {"id": own.alert}) if own.alert else "",
                ),
                "Id": Words(own.alert or "", style="code"),
                "Device": own.device if several else "",
                ">Kernels": f"{own.kernel_count:,}",
                "State": own.state_words,
                "<Note": note_words(own.note, own.link),
            }
            for own in every
        ]
        if count := sum(own.kernel_count for own in every if not own.also):
            heading = f"{name}: {count_of(count, 'kernel')}"
            sections.append(Section(heading, rows=list(map(cells_of, rows))))
    return sections


def alert_document(
    alert: Alert, kernels: pd.DataFrame, decisions: Sequence[Triage], worst: Series | None
) -> Document:
    """`kernels` are its rows of `alert_kernels`, and `worst` is the series of the first."""
    state = alert.state.replace("_", " ") + ", unconfirmed" * (not alert.confirmed)
    facts = [kind_words(alert).name, state, f"cause: {alert.cause}", *suspects.people(alert)]
    ends = " → ".join(dict.fromkeys(commit[:12] for commit in suspects.ends(alert)))
    commits = Words(ends, url=suspects.range_url(alert) or "", style="code")
    lead = "Commits:" if alert.blames_commits else "First seen at:"
    when: list[Line] = [[Words(lead), commits, Words(f"on {alert.date[:10]}")]]
    said = [
        {
            "Time (UTC)": own.time[:16].replace("T", " "),
            "State": own.state.replace("_", " "),
            "By": own.by,
            "<Note": note_words(own.note, own.link),
        }
        for own in decisions
    ]
    sections = [
        Section("", plain_lines(" · ".join(facts)) + when * (alert.kind != "stale")),
        _workloads(alert.workloads),
        Section("Evidence", plain_lines(*alert.evidence)),
        _suspects(alert),
        Section("Decisions", rows=list(map(cells_of, said))),
        _history(alert, worst),
        _kernels(kernels, False),
        Section("To reproduce it", plain_lines(reproduce_alert(kernels), style="code")),
    ]
    subject = f"{alert.project} {alert.branch} · {alert.device} · alert {alert.id}"
    mood = "bad" if alert.state in ACTIVE_STATES else "unknown"
    mood = "good" if alert.kind == "improvement" else mood
    return Document(alert.title, subject, mood, _filled(sections))


def _filled(sections: list[Section]) -> list[Section]:
    return [own for own in sections if own.lines or own.rows or own.closing]


def _signed(verdict: str, text: str) -> Words:
    if verdict not in _SIGNS:
        return Words(text)
    style = "faster" if verdict in ("faster", "fixed") else "slower"
    return Words(f"{_SIGNS[verdict]} {text}", style=style)


def _workloads(changes: Sequence[WorkloadChange]) -> Section:
    lines = plain_lines(*cells.workload_sentences(changes))
    return Section("Workloads", lines, closing=ONLY_TRACKED * bool(lines))


def _kernels(kernels: pd.DataFrame, with_device: bool, closing: str = "") -> Section:
    rows = [
        {
            "Problem": Words(row["problem"], style="code"),
            "Backend": implementation(row["backend"], row["variant"]),
            "Device": row["device"] * with_device,
            ">Calls": row.get("calls") and format_calls(row["calls"]),
            ">Base": cells.side_text(row, "base"),
            ">Head": cells.side_text(row, "head"),
            ">Change": cells.change_text(row),
            ">Noise": cells.interval_text(row) or cells.noise_text(row),
            "Verdict": _signed(
                "" if row.get("recovered") else row["verdict"], cells.verdict_text(row)
            ),
            "<Details": "; ".join(
                filter(None, [row["reason"], row["explanation"], cells.remark_text(row)])
            ),
        }
        for row in to_records(kernels.head(MOST_ROWS))
    ]
    if rest := len(kernels) - len(rows):
        closing = f"{count_of(rest, 'milder row')} left out. {closing}"
    return Section("Kernels", rows=list(map(cells_of, rows)), closing=closing)


def _suspects(alert: Alert) -> Section:
    if not alert.suspects:
        return Section("")
    records = suspects.suspect_records(alert)[:_MOST_SUSPECTS]
    rows = [
        {
            "Commit": Words(commit.commit[:8], url=record["url"] or "", style="code"),
            "<Subject": suspects.bare_subject(commit),
            "Author": commit.author,
            "Pull request": Words(
                str(commit.pull_request or ""), url=record["pull_request_url"] or ""
            ),
        }
        for commit, record in zip(alert.suspects, records, strict=False)
    ]
    closing = suspects.left_out(alert, len(rows))
    return Section(suspects.heading(alert), rows=list(map(cells_of, rows)), closing=closing)


def _history(alert: Alert, series: Series | None) -> Section:
    if series is None or series.points["time_us"].count() < 2:
        return Section("")
    about = f"{series.problem} on {series.backend}. The alert's range is shaded."
    lines = plain_lines(about, style="muted")
    return Section("The worst kernel's time", lines, picture=_history_png(alert, series.points))


def shaded_range(alert: Alert, points: pd.DataFrame) -> tuple[int, int]:
    """The places of the alert's two nights. One commit may have many nights, and be both."""
    own = np.flatnonzero(points["commit"] == alert.commit)
    apart = (points["date"].iloc[own] - pd.Timestamp(alert.date).tz_localize(None)).abs()
    head = int(own[apart.argmin()])
    before = np.flatnonzero(points["commit"].iloc[:head] == alert.base_commit)
    return int(before[-1]) if len(before) else max(head - 1, 0), head


def _history_png(alert: Alert, points: pd.DataFrame) -> bytes:
    """By matplotlib, since Plotly's charts need a script."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    base, head = shaded_range(alert, points)
    shown = points.iloc[max(base - _MOST_POINTS // 2, 0) : head + _MOST_POINTS // 2]
    x, days = np.arange(len(points))[shown.index], points["date"].dt.strftime("%Y-%m-%d").tolist()
    figure = Figure(figsize=(5.6, 2.6), dpi=220, layout="constrained")
    axes = figure.subplots()
    axes.axvspan(
        base, head, color=FASTER if alert.verdict == "faster" else SLOWER, alpha=0.15, lw=0
    )
    axes.fill_between(x, shown["low_us"], shown["high_us"], color=NEUTRAL, alpha=0.25, lw=0)
    axes.plot(x, shown["time_us"], "o-", color="#1f2328", markersize=3, linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(lambda at, _: days[int(at)] if 0 <= at < len(days) else "")
    axes.yaxis.set_major_formatter(lambda time_us, _: format_time(time_us))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
