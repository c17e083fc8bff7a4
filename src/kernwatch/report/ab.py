"""An A/B comparison in words. It has settings in place of commits."""

from collections.abc import Sequence
from dataclasses import replace

from kernwatch.analysis.cause import ChangeGroup
from kernwatch.history.as_of import AsOf
from kernwatch.history.compare import Comparison
from kernwatch.model.workload import Workload
from kernwatch.report.comparison import COLLECT_AGAIN, ComparisonReport, describe_comparison
from kernwatch.settings import Settings
from kernwatch.store.ab import AbSides

IDENTICAL_CODE, SAME_DEVICE_CODE = "identical code", "same device code"
_SEE_REASONS = "Each one's `reason` says why."


def describe_ab(
    comparison: Comparison,
    sides: AbSides,
    settings: Settings,
    workloads: Sequence[Workload],
    as_of: AsOf | None = None,
) -> ComparisonReport:
    noise = comparison.rows.groupby("finding")["noise"].median().fillna(0)
    groups = [
        replace(_without_commits(group), noise=float(noise[number]), short_history=False)
        for number, group in enumerate(comparison.groups)
    ]
    beside = [(_without_commits(group), fails) for group, fails in comparison.metric_groups]
    comparison = replace(comparison, groups=groups, metric_groups=beside)
    report = describe_comparison(comparison, settings, workloads, sides.notes, as_of=as_of)
    rows = report.rows
    same = rows["code"] == "same"
    words = rows["explanation"].mask(same, SAME_DEVICE_CODE)
    identical = same & (rows["identical"] | (rows["head_status"] == "built"))
    rows = rows.assign(explanation=words.mask(identical, IDENTICAL_CODE))
    fixes = [_SEE_REASONS if fix == COLLECT_AGAIN else fix for fix in report.fixes]
    labels = sides.base_label, sides.head_label
    return replace(report, base_label=labels[0], head_label=labels[1], rows=rows, fixes=fixes)


def _without_commits(group: ChangeGroup) -> ChangeGroup:
    """The labels name any flags. A Python file's variant passes for one, and is none."""
    differences = [part for part in group.differences if part.kind != "flags"]
    return replace(group, differences=differences, suspects=[], new_commit=True)
