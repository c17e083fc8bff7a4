"""The parts of the Compare page."""

import re
import time
from functools import partial
from itertools import compress
from typing import Any

import pandas as pd
import streamlit as st

from kernwatch.alerts.wording import DescribedGroup
from kernwatch.errors import InputError
from kernwatch.history.baselines import usual_sides
from kernwatch.history.references import BRANCH
from kernwatch.history.runs import LATEST, Scope, in_scope
from kernwatch.model.alert import VERDICTS
from kernwatch.model.metric import TIME, count_of, format_ratio, metric_label
from kernwatch.report.cells import gate_words
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.documents import standing_sections
from kernwatch.report.figures import change_by_size, spread_figure
from kernwatch.report.markdown import comparison_markdown
from kernwatch.report.records import comparison_record
from kernwatch.web.charts import chart
from kernwatch.web.documents import show_sections
from kernwatch.web.headline import headline
from kernwatch.web.markup import (
    Tile,
    cards,
    joined,
    jump_to,
    link,
    muted,
    notice,
    section,
    show,
    tabs,
    tag,
)
from kernwatch.web.tables import (
    CHANGE_COLUMNS,
    METRIC_COLUMNS,
    VERDICT_NAMES,
    Column,
    Row,
    commit_link,
    table,
    verdict_label,
    workload_changes,
)
from kernwatch.web.view import SCOPE_KEYS, View
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.dashboard import compare_at_commit

_MOST_FINDINGS = 4
SIDES = {
    "commits": ("base", "head"),
    "devices": ("base_device", "head_device"),
    "variants": ("base_variant", "head_variant"),
}
# In place of the names of verdicts, for another metric than the time.
_METRIC_VERDICTS = {"slower": "▲ Worse", "faster": "▼ Better"}
_FIRST_TABS = {"unchecked": "Unchecked", "metric": "▲ Worse in a metric"}
PICKERS = "Change the comparison"
PARAMETERS = ("commit", "metric", "outcome", *(name for names in SIDES.values() for name in names))


def load(view: View) -> ComparisonReport | None:
    """None if there is nothing before the head."""
    asked = [kind for kind, names in SIDES.items() if any(map(view.get, names))]
    if len(asked) > 1:
        raise InputError(f"The link compares both {' and '.join(asked)}. Keep one of them.")
    if asked in ([], ["commits"]):
        return _load_commits(view)
    if _metric(view) != TIME.name:
        raise InputError(f"Only commits are compared by a metric, not {asked[0]}. Leave it out.")
    names = SIDES[asked[0]]
    base, head = map(view.get, names)
    if not (base and head):
        raise InputError(f"The link needs both {' and '.join(names)}.")
    commit = view.get("commit") or LATEST
    question = view.scope_of(commit), view.selection, commit, asked[0], (base, head)
    comparison = view.remember(
        question, lambda: compare_at_commit(view.store, *question, settings=view.settings)
    )
    view.pin("commit", commit, comparison.head)
    return comparison


def moment(view: View) -> float | None:
    """Git's tip of a branch moves without the store changing, so its verdict lasts a minute."""
    is_named = not re.fullmatch("[0-9a-f]*", view.get("head") or "")
    return time.time() // 60 if view.settings.repo and is_named else None


def _metric(view: View) -> str:
    return view.get("metric") or TIME.name


def _load_commits(view: View) -> ComparisonReport | None:
    base, head = view.get("base"), view.get("head") or view.get("commit")
    scope = view.scope_of(head, base)
    if not base:
        base, head = view.remember(
            ("sides", scope, head), lambda: usual_sides(view.references, scope, head)
        )
        if not base:
            view.pins["head"] = head
            return None
    question, metric = (scope, view.selection, base, head or LATEST), _metric(view)
    comparison = view.remember(
        (question, metric, moment(view)),
        lambda: compare_commits(view.store, *question, settings=view.settings, metric=metric),
    )
    view.pins |= {
        key: own for key, own in comparison.pins.items() if key in ("base", "head", *view.defaults)
    }
    if (branch := comparison.pins.get("branch")) != scope.branch:
        view.narrow(branch=branch)
    return comparison


def runs_at_head(view: View, comparison: ComparisonReport) -> pd.DataFrame:
    runs = in_scope(view.all_runs, Scope(comparison.pins.get("project")))
    return runs[runs["commit"] == comparison.head]


def no_baseline(view: View) -> None:
    headline(view, "No baseline yet", "There is no earlier commit to compare with.")
    show("Collect or import another commit, or run this one again, and it shows here.")
    head = view.references.find(view.scope_of(view.pins["head"]), view.pins["head"]).iloc[-1]
    project = view.history.projects[head["project"]]
    if project.fork(head["branch"]):
        main = project.trunk["branch"].iloc[-1]
        other = view.here(base=BRANCH + main, head=view.pins["head"])
        show(link(f"Compare with the latest run of {main}", other), ", which may be no ancestor.")


def summary(view: View, comparison: ComparisonReport) -> None:
    rows, project = comparison.rows, runs_at_head(view, comparison)["project"].iloc[0]
    sides = f"{comparison.base_label} → {comparison.head_label}"
    if comparison.kind == "commits":
        sides = f"Two runs: {sides}" if comparison.base else comparison.head_label
    is_ab = comparison.kind == "ab"
    two_commits = comparison.base not in (None, comparison.head) and not is_ab
    headline(
        view,
        comparison.headline,
        None if two_commits else "A/B: " * is_ab + sides,
        None if is_ab else commit_link(view, project, comparison.head, comparison.base),
        ", ".join(rows["device"].unique()) if comparison.kind != "devices" else None,
        markdown=view.remember(view.here(), lambda: comparison_markdown(comparison)),
    )
    jump_to(PICKERS)
    if comparison.notes:
        notice(joined(comparison.notes, " "))
    if comparison.geomean_ratio and comparison.metric == TIME:
        mean = format_ratio(comparison.geomean_ratio).capitalize()
        left_out = ", ".join(f"{count:,} {why}" for why, count in comparison.left_out.items())
        cards(
            [
                _moved(rows, "slower"),
                _moved(rows, "faster"),
                Tile("Geometric mean", mean, f"of {count_of(comparison.compared, 'kernel')}"),
                Tile("Left out of the mean", f"{sum(comparison.left_out.values()):,}", left_out),
            ]
        )


def _moved(rows: pd.DataFrame, verdict: str) -> Tile:
    """As many as its tab has."""
    ratios = rows.loc[rows["outcome"] == verdict, "ratio"]
    unchecked = ((rows["verdict"] == verdict) & (rows["outcome"] == "unchecked")).sum()
    doubt = f", besides {unchecked:,} unchecked" if unchecked else ""
    if ratios.empty:
        return Tile(VERDICT_NAMES[verdict], "None", f"beyond their noise{doubt}")
    most = format_ratio(ratios.max() if verdict == "slower" else ratios.min())
    count = tag("span", f"{len(ratios):,}", css=f"kw-{verdict}")
    return Tile(VERDICT_NAMES[verdict], count, f"up to {most}{doubt}")


def findings(view: View, comparison: ComparisonReport) -> None:
    show_sections(standing_sections(comparison))
    workload_changes(view, comparison.workloads, comparison.head)
    if comparison.findings and comparison.kind in ("commits", "ab"):
        _findings(comparison)
    if comparison.metric_findings:
        section("Other metrics")
        show(*(_metric_finding(view, comparison, *own) for own in comparison.metric_findings))


def _findings(comparison: ComparisonReport) -> None:
    if comparison.standings:
        section("What changed")
    lines = [
        tag(
            "details",
            tag("summary", joined([_label(finding), finding.title, _why(comparison, number)])),
            tag("p", muted(" ".join(finding.evidence))),
        )
        for number, finding in enumerate(comparison.findings[:_MOST_FINDINGS])
    ]
    if (rest := len(comparison.findings) - _MOST_FINDINGS) > 0:
        lines.append(
            tag("p", muted(f"{count_of(rest, 'more group')} of kernels are in the table."))
        )
    show(*lines)


def _label(finding: DescribedGroup) -> object:
    if finding.metric:
        return tag("span", _METRIC_VERDICTS[finding.verdict], css=f"kw-{finding.verdict}")
    return verdict_label(finding.verdict)


def _metric_finding(
    view: View, comparison: ComparisonReport, finding: DescribedGroup, fails: bool
) -> object:
    address = view.filtered("compare", **comparison.pins, metric=finding.metric_name)
    return tag(
        "details",
        tag("summary", joined([_label(finding), finding.title, muted(gate_words(fails))])),
        tag("p", muted(" ".join(finding.evidence)), " ", link("See these kernels", address)),
    )


def _why(comparison: ComparisonReport, number: int) -> object:
    words = joined([comparison.standing_of(number), comparison.findings[number].explanation])
    return words and muted(words)


def _linked(view: View, comparison: ComparisonReport) -> pd.DataFrame:
    return view.remember(
        ("rows", view.here(sort=None, more=None, verdict=None, outcome=None)),
        lambda: view.with_kernel_links(comparison.rows, commit=comparison.head),
    )


def charts(view: View, comparison: ComparisonReport) -> None:
    if not comparison.compared or comparison.metric != TIME:
        return
    rows = _linked(view, comparison).dropna(subset="ratio")
    left, right = st.columns([2, 3], gap="medium")
    with left:
        section("Spread of changes")
        chart(view, "How many kernels changed by how much", lambda: spread_figure(rows))
    with right:
        section("Change against kernel size")
        chart(view, "Each kernel's change against its time", lambda: change_by_size(rows))


def _groups(rows: pd.DataFrame) -> dict[str, pd.Series]:
    """The rows of each tab."""
    outcome = rows["outcome"]
    own = {name: outcome == name for name in (*_FIRST_TABS, *VERDICT_NAMES)}
    return {"differ": ~outcome.isin(["same", "untimed"]), **own, "all": outcome.notna()}


def _asked_for(view: View, rows: pd.DataFrame) -> pd.Series:
    """The rows of the URL's `verdict` and `outcome`, for the page, its CSV and its JSON."""
    groups = _groups(rows)
    verdicts = groups | {name: rows["verdict"] == name for name in VERDICTS}
    by_verdict = verdicts[view.one_of("verdict", verdicts, "all")]
    return by_verdict & groups[view.one_of("outcome", groups, "all")]


def record(view: View, comparison: ComparisonReport) -> dict[str, Any]:
    whole = comparison_record(comparison)
    return whole | {"rows": list(compress(whole["rows"], _asked_for(view, comparison.rows)))}


def kernels(view: View, comparison: ComparisonReport) -> None:
    """Kernels that did not change are a click away, unless there are no others."""
    rows = _linked(view, comparison)
    if rows.empty:
        return
    groups, of_time = _groups(rows), comparison.metric == TIME
    names = {"differ": "All that differ", **_FIRST_TABS, **VERDICT_NAMES, "all": "All"}
    names |= {} if of_time else _METRIC_VERDICTS
    current, shown = view.get("outcome") or view.get("verdict"), _asked_for(view, rows)
    if not current:
        shown = groups[current := "differ" if groups["differ"].any() else "all"]
    judged = "by its own interval" if comparison.kind == "ab" else "against its own noise"
    judged = judged if comparison.compared else "without a time"
    judged = judged if of_time else f"by its {metric_label(comparison.metric.name)}"
    first = (
        "New regressions come before known ones" if comparison.standings else "The worst come first"
    )
    section("Kernels", f"Each is judged {judged}. {first}.")
    tabs(
        (
            f"{names[key]} {own.sum():,}",
            view.here(**view.pins, verdict=None, outcome=key),
            key == current and own.equals(shown),
        )
        for key, own in groups.items()
        if own.any() or key == current
    )
    # The CSV names the device even where the table need not.
    several = rows["device"].nunique() > 1
    device = Column("Device", lambda row: row["device"] * several, ("device",))
    columns = CHANGE_COLUMNS if of_time else METRIC_COLUMNS
    alert = Column("Alert", partial(_alert_cell, view), ("alert", "decision", "beyond", "standing"))
    known = [alert] * bool(comparison.standings)
    table(view, "compare", rows[shown], [*columns[:2], device, *columns[2:], *known], first=15)


def _alert_cell(view: View, row: Row) -> object:
    if name := row["alert"] or row["beyond"]:
        words = "new, worse than its alert" if row["beyond"] else row["decision"].replace("_", " ")
        return link(words.capitalize(), view.to("alerts", id=name, **dict.fromkeys(SCOPE_KEYS)))
    return row["standing"] and "New"
