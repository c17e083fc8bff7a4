"""The parts of the Compare page."""

import pandas as pd
import streamlit as st

from kernwatch.analysis.cause import Finding
from kernwatch.model.units import count_of, format_ratio
from kernwatch.query.compare import Comparison
from kernwatch.report.markdown import comparison_markdown
from kernwatch.report.ratio_figures import change_by_size, spread_figure
from kernwatch.web.cache import remembered
from kernwatch.web.cells import CHANGE_COLUMNS, VERDICT_NAMES, source_link, verdict_label
from kernwatch.web.charts import chart
from kernwatch.web.markup import Card, cards, joined, muted, notice, section, show, tabs, tag
from kernwatch.web.shell import headline
from kernwatch.web.tables import table, text
from kernwatch.web.view import View

_MOST_FINDINGS = 4


def no_baseline(view: View) -> None:
    headline(view, "No baseline yet", "There is no earlier commit to compare with.")
    show("Collect or import another commit, or run this one again, and it shows here.")


def summary(view: View, comparison: Comparison) -> None:
    runs, rows = view.all_runs, comparison.rows
    project = runs.loc[runs["commit"] == comparison.head, "project"].iloc[0]
    sides = f"{comparison.base_label} → {comparison.head_label}"
    if comparison.kind == "commits":
        sides = f"Two runs: {sides}" if comparison.base else comparison.head_label
    two_commits = comparison.base not in (None, comparison.head)
    headline(
        view,
        comparison.verdict.partition("; geomean")[0].removesuffix("."),
        None if two_commits else sides,
        source_link(project, comparison.head, comparison.base),
        ", ".join(rows["device"].unique()) if comparison.kind != "devices" else None,
        markdown=remembered(view.store, view.here(), lambda: comparison_markdown(comparison)),
    )
    if comparison.notes:
        notice(joined(comparison.notes, " "))
    if comparison.geomean_ratio:
        mean = format_ratio(comparison.geomean_ratio).capitalize()
        left_out = ", ".join(f"{count:,} {why}" for why, count in comparison.left_out.items())
        cards(
            [
                _moved(rows, "slower"),
                _moved(rows, "faster"),
                Card("Geometric mean", mean, f"of {count_of(comparison.compared, 'kernel')}"),
                Card("Left out of the mean", f"{sum(comparison.left_out.values()):,}", left_out),
            ]
        )


def _moved(rows: pd.DataFrame, verdict: str) -> Card:
    ratios = rows.loc[rows["verdict"] == verdict, "ratio"]
    if ratios.empty:
        return Card(VERDICT_NAMES[verdict], "None", "beyond their noise")
    most = format_ratio(ratios.max() if verdict == "slower" else ratios.min())
    count = tag("span", f"{len(ratios):,}", css=f"kw-{verdict}")
    return Card(VERDICT_NAMES[verdict], count, f"up to {most}")


def findings(comparison: Comparison) -> None:
    if not comparison.findings or comparison.kind != "commits":
        return
    lines = [
        tag(
            "details",
            tag("summary", joined([verdict_label(finding.verdict), finding.title, _why(finding)])),
            tag("p", muted(" ".join(finding.evidence))),
        )
        for finding in comparison.findings[:_MOST_FINDINGS]
    ]
    if (rest := len(comparison.findings) - _MOST_FINDINGS) > 0:
        lines.append(
            tag("p", muted(f"{count_of(rest, 'more group')} of kernels are in the table."))
        )
    show(*lines)


def _why(finding: Finding) -> object:
    return finding.explanation and muted(finding.explanation)


def _linked(view: View, comparison: Comparison) -> pd.DataFrame:
    return remembered(
        view.store,
        ("rows", view.here(sort=None, more=None, verdict=None)),
        lambda: view.with_kernel_links(comparison.rows, commit=comparison.head),
    )


def charts(view: View, comparison: Comparison) -> None:
    if not comparison.compared:
        return
    rows = _linked(view, comparison).dropna(subset="ratio")
    left, right = st.columns([2, 3], gap="medium")
    with left:
        section("Spread of changes")
        chart(view, "How many kernels changed by how much", lambda: spread_figure(rows))
    with right:
        section("Change against kernel size")
        chart(view, "Each kernel's change against its time", lambda: change_by_size(rows))


def kernels(view: View, comparison: Comparison) -> None:
    """Kernels that did not change are a click away, unless there are no others."""
    rows = _linked(view, comparison)
    if rows.empty:
        return
    group = rows["verdict"].mask((rows["verdict"] == "same") & rows["ratio"].isna(), "untimed")
    only_built = rows["clock"].isna() & rows["explanation"].notna()
    group = group.mask((group == "unclear") & only_built, "rebuilt")
    group = group.mask(rows["gate"] == "unchecked", "unchecked")
    differ = ~group.isin(["same", "untimed"])
    groups = {
        "": ("All that differ", differ),
        "unchecked": ("Unchecked", group == "unchecked"),
        **{key: (name, group == key) for key, name in VERDICT_NAMES.items()},
        "all": ("All", group.notna()),
    }
    shown = view.one_of("verdict", groups, "") or ("" if differ.any() else "all")
    judged = "against its own noise" if comparison.compared else "without a time"
    section("Kernels", f"Each is judged {judged}. The worst come first.")
    tabs(
        (f"{name} {own.sum():,}", view.here(**view.pins, verdict=key), key == shown)
        for key, (name, own) in groups.items()
        if own.any() or key == shown
    )
    rows = rows[groups[shown][1]]
    device = [text("Device", "device")] if comparison.rows["device"].nunique() > 1 else []
    table(view, "compare", rows, [*CHANGE_COLUMNS[:2], *device, *CHANGE_COLUMNS[2:]], first=15)
