"""An A/B comparison in words. It has settings in place of commits."""

from dataclasses import replace

from kernwatch.history.compare import Comparison
from kernwatch.report.comparison import ComparisonReport, describe_comparison
from kernwatch.settings import Settings
from kernwatch.store.ab import AbSides

IDENTICAL_CODE, SAME_DEVICE_CODE = "identical code", "same device code"


def describe_ab(comparison: Comparison, sides: AbSides, settings: Settings) -> ComparisonReport:
    no_commits = {"suspects": [], "new_commit": True, "short_history": False}
    noise = comparison.rows.groupby("finding")["noise"].median().fillna(0)
    groups = [
        replace(group, noise=float(noise[number]), **no_commits)  # type: ignore[arg-type]
        for number, group in enumerate(comparison.groups)
    ]
    beside = [(replace(own, **no_commits), fails) for own, fails in comparison.metric_groups]  # type: ignore[arg-type]
    comparison = replace(comparison, groups=groups, metric_groups=beside)
    report = describe_comparison(comparison, settings, sides.notes)
    rows = report.rows
    same = rows["code"] == "same"
    words = rows["explanation"].mask(same, SAME_DEVICE_CODE)
    identical = same & (rows["identical"] | (rows["head_status"] == "built"))
    rows = rows.assign(explanation=words.mask(identical, IDENTICAL_CODE))
    return replace(report, base_label=sides.base_label, head_label=sides.head_label, rows=rows)
