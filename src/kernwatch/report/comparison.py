"""A comparison in words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from kernwatch.alerts.known import KnownAlert
from kernwatch.alerts.wording import (
    DescribedGroup,
    describe,
    machine_moved,
    title_with_cause,
    with_explanations,
)
from kernwatch.analysis import gate
from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.compare import JudgingNote
from kernwatch.analysis.gate import Coverage, GateCounts, Unchecked, UnfinishedJob
from kernwatch.analysis.workloads import changes_of
from kernwatch.history.as_of import AsOf
from kernwatch.history.baselines import BaseCaveat, ComparedSides
from kernwatch.history.compare import Comparison
from kernwatch.model.metric import (
    NO_REFERENCE,
    TIME,
    Metric,
    count_of,
    format_growth,
    format_ratio,
    metric_label,
)
from kernwatch.model.workload import Workload, WorkloadChange
from kernwatch.report.links import page_url, pinned
from kernwatch.report.release import STANDING_NAMES, Standing, mute_notes, standings_of
from kernwatch.settings import Settings

_MOST_SHARDS = 8
_UNCHECKED = {
    Unchecked.OTHER_CLOCK: "timed on another clock",
    Unchecked.FLAKY: "failing in most runs",
    Unchecked.INVALID: "with an invalid time",
    Unchecked.SUSPECT: "with a suspect time",
    Unchecked.NO_STATISTICS: "with no code statistics",
    Unchecked.NOT_TIMED: "never timed",
    Unchecked.TOO_NOISY: "much slower but too noisy to tell",
    Unchecked.MAYBE_OVERHEAD: "much slower by what may be launch overhead",
    Unchecked.NO_RUNTIME: "much slower with the same code and no runtime version",
    Unchecked.OMITTED: "missing from the head's files",
    Unchecked.NO_BASE_TIME: "with no usable time on the base",
    Unchecked.NO_VALUE: "with no value on the head",
    Unchecked.WIDE_INTERVAL: "too noisy to tell",
    Unchecked.OTHER_HOST: "with a metric that is worse on another host",
}
COLLECT_AGAIN = (
    "Collect the head again, on the base's clock and without --changed-since; if the base lacks "
    "the time, collect that."
)
_FIXES = {
    Unchecked.WIDE_INTERVAL: "Some intervals are wide. Run it again when the machine is quiet.",
    Unchecked.NO_VALUE: "The head lacks a metric that the base has. Collect it as the base was.",
    Unchecked.OTHER_HOST: (
        "The sides ran on different hosts, and no unchanged kernel shows how their speeds differ. "
        "Run both on one host; a build needs --cold for that."
    ),
    Unchecked.NO_RUNTIME: (
        "These runs record no runtime version, so equal code hashes do not rule out a slower "
        "runtime. Run the head again, or record the versions in a `toolchain` column."
    ),
    Unchecked.OMITTED: (
        "Other tools leave out a kernel that fails, so one that the head's files lack is "
        "unchecked. If that was meant, select what ran with --op, --backend, --tag or --problem, "
        "or add the rest to the `mute` setting."
    ),
}
_LEFT_OUT = {
    gate.IDENTICAL: "skipped as identical",
    "failing": "failing on both sides",
    "other_clock": "on different clocks",
    "built": "only built",
    "zero": "with a value of 0 or less",
    "no_value": "with no value",
}
_NOTES = {
    "only_built": "Kernels that were only built have no times.",
    "new_code": "The code of {kernels} changed.",
    "short_history": (
        "With too little history, the noise of {kernels} is judged from kernels of like size in "
        "these runs."
    ),
    "host_clock": "Times on a host's clock move a lot between runs, so only large changes show.",
    "repeats": "Repeats count once, as the median of the runs that have the newest fingerprint.",
    "clocks": "Some kernels were timed on different clocks; such times are never compared.",
}


@dataclass(frozen=True)
class ComparisonReport:
    """`rows` are those of `Comparison`, with `unchecked` in words, `explanation` and `outcome`."""

    # "commits", "files", "devices" or "variants".
    kind: str
    # Full SHAs. `base` is the commit that was really used, and None with no baseline.
    base: str | None
    head: str
    base_label: str
    head_label: str
    # Over the `compared` kernels that have a time on both sides; None if there is none.
    geomean_ratio: float | None
    compared: int
    # How many other kernels there are, by why they have no ratio.
    left_out: dict[str, int]
    # The answer in one sentence, and what else a reader should know.
    verdict: str
    notes: list[str]
    # The verdict without its full stop, and for a gate without the geomean.
    headline: str
    # Those of the notes that limit what the verdict covers.
    caveats: list[str]
    # False if some device's runs have no base.
    has_baseline: bool
    # "passed", "regression", "unchecked" or "no_baseline"; None between devices or variants.
    gate: str | None
    # How many kernels keep the gate from passing, by why.
    unchecked: dict[str, int]
    # A sentence for each of the head's runs that did not finish.
    unfinished: list[str]
    # What to do about the unchecked kernels.
    fixes: list[str]
    url: str
    # What picks these two sides for good, as a link's parameters.
    pins: dict[str, str]
    rows: pd.DataFrame = field(repr=False)
    # The kernels that moved or broke, grouped and titled as alerts are, the worst first.
    findings: list[DescribedGroup] = field(repr=False)
    # What `rows`, `findings` and the gate are about.
    metric: Metric = TIME
    # The kernels whose other metrics moved, each group with whether it fails the gate.
    metric_findings: Sequence[tuple[DescribedGroup, bool]] = field(default=(), repr=False)
    # What it costs each workload, the worst first.
    workloads: Sequence[WorkloadChange] = ()
    # The regressions as new, known and accepted. Empty if no alert bears on any.
    standings: Sequence[Standing] = ()
    # Of commits: their project, and the tag or branch that each side was given by, if any.
    project: str = ""
    given_names: tuple[str, str] = ("", "")
    # Whether the head is a branch on which git has newer commits.
    is_behind_tip: bool = False

    @property
    def notable(self) -> pd.Series:
        """Which rows a report lists unasked."""
        return (self.rows["verdict"] != "same") | self.rows["standing"].notna()

    def standing_of(self, number: int) -> str:
        """Of one of `findings`, in words. Empty if no alert bears on any."""
        counts = self.rows.loc[self.rows["finding"] == number, "standing"].value_counts()
        return ", ".join(
            f"{counts[key]:,} " * (len(counts) > 1) + name.lower()
            for key, name in STANDING_NAMES.items()
            if key in counts and self.standings
        )

    def cause_words(self, number: int) -> str:
        words = f"cause: {self.findings[number].cause}", self.standing_of(number)
        return "; ".join(filter(None, words))

    @property
    def has_regression(self) -> bool:
        """A real slowdown, worse code or a newly broken kernel, that nobody has accepted."""
        return bool(self.rows["regression"].any())


def describe_comparison(
    comparison: Comparison,
    settings: Settings,
    workloads: Sequence[Workload],
    remarks: Sequence[str] = (),
    alerts: Mapping[str, KnownAlert] | None = None,
    as_of: AsOf | None = None,
) -> ComparisonReport:
    """`remarks` are further caveats, about the files or the settings that were read."""
    sides, rows, coverage = comparison.sides, comparison.rows, comparison.coverage
    base, head = (_short(name) if sides.kind == "commits" else name for name in sides.names)
    mean, compared, metric = gate.geomean(rows), int((rows["ratio"] > 0).sum()), comparison.metric
    overall = mean and f"geomean {_change(mean, metric)} over {count_of(compared, 'kernel')}"
    costs = changes_of(rows, comparison.selection.workloads or workloads) if metric == TIME else []
    if coverage:
        headline = _headline(rows, coverage, costs, metric)
        verdict = f"{headline}; {overall}." if overall else f"{headline}."
        unfinished = [_unfinished(job, base) for job in coverage.unfinished]
        caveats = [*unfinished, *(_caveat(own, sides) for own in comparison.caveats), *remarks]
        caveats += [_FIXES[why] for why in gate.unchecked_counts(rows) if why in _FIXES]
        caveats += mute_notes(rows, comparison.mutes)
        if coverage.only_base:
            caveats.append(f"Only the base ran on {', '.join(coverage.only_base)}.")
    else:
        headline = f"{head} against {base}: {overall or 'no kernel has a time on both'}"
        for verdict, side in (("broken", head), ("fixed", base)):
            if count := int((rows["verdict"] == verdict).sum()):
                headline += f"; {count_of(count, 'kernel')} failing only on {side}"
        verdict, unfinished = f"{headline}.", []
        caveats = [f"This compares two {sides.kind} at {sides.head[:12]}, not two commits."]
    left_out = Counter((gate.left_out if metric == TIME else gate.left_out_of_metric)(rows))
    return ComparisonReport(
        kind=sides.kind,
        base=sides.base,
        head=sides.head,
        base_label=base,
        head_label=head,
        geomean_ratio=mean,
        compared=compared,
        left_out={_LEFT_OUT.get(why, why): count for why, count in left_out.most_common()},
        verdict=verdict,
        notes=list(dict.fromkeys([*caveats, *_notes(comparison.notes)])),
        headline=headline,
        caveats=list(dict.fromkeys(caveats)),
        has_baseline=gate.has_baseline(rows, coverage or Coverage()),
        gate=gate.gate_of(rows, coverage) if coverage else None,
        unchecked={_UNCHECKED[why]: count for why, count in gate.unchecked_counts(rows).items()},
        unfinished=unfinished,
        fixes=list(
            dict.fromkeys(_FIXES.get(why, COLLECT_AGAIN) for why in gate.unchecked_counts(rows))
        ),
        url=_url(comparison, settings, as_of),
        pins=_pins(sides),
        rows=_rows_in_words(rows),
        findings=list(map(_finding, comparison.groups)),
        metric=metric,
        metric_findings=[(_finding(group), fails) for group, fails in comparison.metric_groups],
        workloads=costs,
        standings=standings_of(rows, alerts or {}, settings, as_of),
    )


def _finding(group: ChangeGroup) -> DescribedGroup:
    own = describe(group)
    return replace(own, title=title_with_cause(own.title, own.cause))


def _short(reference: str) -> str:
    """A run's id stays whole."""
    return reference[:12] if reference.isalnum() else reference


def _change(ratio: float, metric: Metric = TIME) -> str:
    spell = format_ratio if metric == TIME else format_growth
    return "unchanged" if (words := spell(ratio)) == spell(1) else words


def _url(comparison: Comparison, settings: Settings, as_of: AsOf | None) -> str:
    sides = comparison.sides
    if sides.kind == "files":
        return ""
    parameters = {**_pins(sides), **comparison.selection.parameters()}
    if comparison.metric != TIME:
        parameters["metric"] = comparison.metric.name
    return page_url("compare", parameters | pinned(as_of), settings=settings)


def _pins(sides: ComparedSides) -> dict[str, str]:
    suffix = {"devices": "_device", "variants": "_variant"}.get(sides.kind, "")
    link = {"commit": suffix and sides.head}
    link |= {f"base{suffix}": sides.names[0], f"head{suffix}": sides.names[1]}
    return {name: value for name, value in {**link, **vars(sides.scope)}.items() if value}


def _rows_in_words(rows: pd.DataFrame) -> pd.DataFrame:
    words = pd.Series([_UNCHECKED.get(why) for why in rows["unchecked"]], rows.index, object)
    other_clock = (rows["unchecked"] == Unchecked.OTHER_CLOCK) & (rows["head_status"] == "ok")
    rows = rows.assign(unchecked=words, reason=rows["reason"].mask(other_clock, words))
    rows = with_explanations(rows)
    return rows.assign(outcome=_outcomes(rows))


def _outcomes(rows: pd.DataFrame) -> pd.Series:
    """The verdict, or a finer word where that alone would mislead."""
    outcome = rows["verdict"]
    if "metric" not in rows:
        outcome = outcome.mask((outcome == "same") & rows["ratio"].isna(), "untimed")
        only_built = rows["clock"].isna() & rows["explanation"].notna()
        outcome = outcome.mask((outcome == "unclear") & only_built, "rebuilt")
    outcome = outcome.mask(rows["gate"] == gate.UNCHECKED, "unchecked")
    by_metric = rows["standing"].notna() & ~outcome.isin(["broken", "worse", "slower"])
    return outcome.mask(by_metric, "metric")


def _headline(
    rows: pd.DataFrame, coverage: Coverage, costs: list[WorkloadChange], metric: Metric
) -> str:
    """It says "No regression" only where there is nothing else to say."""
    counts = gate.gate_counts(rows, coverage)
    obstacles = list(_obstacles(rows, coverage, counts, metric))
    slowed = dict.fromkeys(own.workload for own in costs if own.per and own.verdict == "slower")
    if slowed and not (rows["verdict"].eq("slower").any() or counts.slower_overall):
        obstacles.append(f"small slowdowns add up in {', '.join(slowed)}, with no kernel to blame")
    gaps = [f"{count_of(counts.new_failing, 'new kernel')} failing"] * bool(counts.new_failing)
    if counts.no_reference:
        gaps.append(f"{count_of(counts.no_reference, 'kernel')} with {NO_REFERENCE}")
    if coverage.only_base:
        gaps.append(f"not run on {', '.join(coverage.only_base)}")
    if metric == TIME and not obstacles and counts.only_built and rows["ratio"].isna().all():
        built = f"{counts.only_built:,} built on both sides, and none was timed"
        return "; ".join(["No kernel stopped building or got worse code", *gaps, built])
    slower, faster = ("slower", "faster") if metric == TIME else ("worse", "better")
    rest = {
        f"{slower} by the machine": counts.slower_by_machine,
        f"{slower} by noise": counts.slower_by_noise,
        faster: counts.faster,
        "fixed": counts.fixed,
        "unclear": counts.unclear,
        "with other new code": counts.other_new_code,
        "skipped as identical": counts.identical,
        "with no baseline": counts.new,
        "not run": counts.not_run,
    }
    others = ", ".join(f"{count:,} {words}" for words, count in rest.items() if count)
    all_clear = "no regression" + f" in {metric_label(metric.name)}" * (metric != TIME)
    line = "; ".join(filter(None, [*(obstacles or [all_clear]), *gaps, others]))
    return line[0].upper() + line[1:]


def _obstacles(
    rows: pd.DataFrame, coverage: Coverage, counts: GateCounts, metric: Metric
) -> Iterator[str]:
    """All that rules out "No regression", the most serious first."""
    slower = "slower" if metric == TIME else _with_worse(metric.name)
    words = {"slower": slower, "worse": "with worse code", "broken": "broken"}
    failing = [(counts.regressions[verdict], words[verdict]) for verdict in words]
    failing += [(count, _with_worse(name)) for name, count in counts.metric_regressions.items()]
    if counted := [f"{count_of(count, 'kernel')} {what}" for count, what in failing if count]:
        new, known = counts.standings[gate.NEW], counts.standings[gate.KNOWN]
        split = f" ({new:,} new, {known:,} known and open)" * bool(new and known)
        yield f"regression: {' and '.join(counted)}{split}"
    unchecked = gate.unchecked_counts(rows).items()
    gaps = [f"{count_of(count, 'kernel')} {_UNCHECKED[why]}" for why, count in unchecked]
    if coverage.unfinished:
        gaps.insert(0, "the head's run did not finish")
    elif counts.none_ran:
        with_metric = f" with a value of {metric.name}" * (metric != TIME)
        gaps.append(f"the head ran none of these kernels{with_metric}")
    if gaps:
        yield f"not fully checked: {', '.join(gaps)}"
    if coverage.no_baseline:
        yield f"no baseline on {', '.join(coverage.no_baseline)}"
    elif not gaps and not gate.has_baseline(rows, coverage):
        had = "worked" if metric == TIME else f"a value of {metric.name}"
        yield f"no baseline: no kernel that the head ran has {had} on the base"
    if accepted := counts.standings[gate.ACCEPTED]:
        passes = gate.gate_of(rows, coverage) == gate.PASSED
        yield "passes with " * passes + count_of(accepted, "accepted regression")
    if counts.muted_regressions:
        yield count_of(counts.muted_regressions, "muted regression")
    if counts.muted_unchecked:
        yield f"{count_of(counts.muted_unchecked, 'muted kernel')} unchecked"
    if counts.slower_overall:
        yield "slower overall, with no kernel to blame"


def _with_worse(name: str) -> str:
    return f"with worse {metric_label(name)}"


def _unfinished(job: UnfinishedJob, base: str) -> str:
    run, missing = f"The head's run {job.run} on {job.device}", job.missing_shards
    match job.kind:
        case "missing_shards":
            shards = ", ".join(f"{shard}/{job.planned}" for shard in missing[:_MOST_SHARDS])
            more = f" and {len(missing) - _MOST_SHARDS:,} more" * (len(missing) > _MOST_SHARDS)
            return f"{run} lacks the shards {shards}{more}. Collect or import them."
        case "partial":
            return (
                f"{run} is partial: {job.done:,} of {job.planned:,} kernels. Run its command "
                "again, with --resume."
            )
        case "refused_rows":
            return (
                f"{run} lacks kernels of the base, and its import refused rows. Fix those, and "
                "import the whole file again."
            )
        case "refused_file":
            return f"{job.run} lacks kernels of {base}, and rows of it were refused. Fix those."


def _caveat(caveat: BaseCaveat, sides: ComparedSides) -> str:
    asked, used, device, count = caveat.asked[:12], caveat.used[:12], caveat.device, caveat.count
    missing = f"{asked} has no {caveat.run_kind} run on {device}"
    if caveat.has_other_runs:
        missing += " by this method (imported, measured and built runs are never compared)"
    match caveat.kind:
        case "unknown_ancestors":
            return (
                "No baseline: the commit's ancestors are unknown. Collect it from a full checkout."
            )
        case "merge_base":
            return f"The pull request lacks {asked}, so the base is its merge base, {used}."
        case "no_run" if sides.kind == "files":
            return f"{sides.base} has no {caveat.run_kind} run on {device} by this method."
        case "no_run":
            return f"No baseline: {missing}, and no known ancestor of it has one."
        case "ancestor":
            back = count_of(count, "commit")
            return (
                f"{missing}, so the baseline is its nearest measured ancestor, {used}, {back} back."
            )
        case "partial":
            what = f"{count:,} of {caveat.planned:,} kernels"
            what = what if count < caveat.planned else "some shards are missing"
            return f"The base's run on {device} is partial: {what}."
        case "other_branches":
            names = ", ".join(caveat.branches[:5])
            return f"The head also ran on {names}. Those runs are left out; --branch takes them."
        case "earlier_results":
            return (
                f"The base has no result for {count_of(count, 'kernel')} on {device}, or one from "
                "a bad night, so the last from an earlier night is used."
            )


def _notes(notes: list[JudgingNote]) -> Iterator[str]:
    """A count is of all devices together, as the rows are."""
    for note in notes:
        if note.machine:
            yield f"The machine moved. {machine_moved(note.machine)}"
        else:
            count = sum(own.kernel_count for own in notes if own.kind == note.kind)
            yield _NOTES[note.kind].format(kernels=count_of(count, "kernel"))
