"""A bisection's result: its facts, then its summary and its JSON."""

from dataclasses import dataclass
from math import log
from typing import Any, Literal

from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import format_ratio, format_time
from kernwatch.model.run import Measurement
from kernwatch.runner.measure.interleave import Ratio
from kernwatch.workflows.bisect.revisions import Revisions

# Which end a revision is like. None if that is unknown, and the revision is skipped.
Side = Literal["old", "new"] | None
# `range` if skipped revisions may be the cause too.
Outcome = Literal["found", "range", "not_reproduced", "unclear"]

# For these statistics, None is a value and not a lack of one.
_MAY_BE_NONE = ("matrix_kind", "pipeline", "tile", "reduction_tile")
# A step with less than this share of the whole change is not its only cause.
_MOST = 0.8


@dataclass
class BisectStep:
    """One revision that was looked at."""

    # None if the revision gave no toolchain.
    entry: Measurement | None = None
    side: Side = None
    # Why it was skipped, or how it failed.
    remark: str | None = None
    # What came of running it; None if it was not run.
    status: str | None = None
    time_us: float | None = None

    @property
    def code(self) -> str | None:
        return self.entry.code_hash if self.entry else None

    def value(self, statistic: str) -> Any:
        """None if it is unknown for this revision."""
        entry = self.entry
        if statistic == "builds":
            # A compiler that ran out of time has given no verdict on the source.
            return entry.status == "built" if entry and entry.status != "timeout" else None
        if statistic == "code_hash":
            return self.code
        if not (entry and entry.codegen and statistic in entry.codegen):
            return None
        value = entry.codegen[statistic]
        return "none" if value is None and statistic in _MAY_BE_NONE else value


@dataclass(frozen=True)
class BisectResult:
    outcome: Outcome
    # Positions in `line.names`: the last revision before the change and the first after it, or
    # the two that showed no clear difference.
    places: tuple[int, int]
    line: Revisions
    kernel: Kernel
    target: str
    steps: dict[int, BisectStep]
    # None for a bisection on time.
    statistic: str | None = None
    # In time: between `places`, and over the whole range. None if one side does not run.
    ratio: Ratio | None = None
    overall: Ratio | None = None

    @property
    def blames(self) -> bool:
        return self.outcome in ("found", "range")


def summarize(result: BisectResult) -> str:
    line, kernel, (low, high) = result.line, result.kernel, result.places
    old, first_suspect, new = (line.label(line.names[place]) for place in (low, low + 1, high))
    if result.outcome == "found":
        return f"The {line.noun} {new} changed {kernel}: {_change(result)}."
    if result.outcome == "range":
        return (
            f"One of the {high - low:,} {line.noun}s from {first_suspect} to {new} changed "
            f"{kernel}: {_change(result)}. All but the last had to be skipped."
        )
    if result.outcome == "not_reproduced":
        return (
            f"Does not reproduce: {kernel} {_sameness(result)} with {old} and {new}. No "
            f"{line.noun} is blamed."
        )
    ratio = result.ratio
    seen = f" (their ratio lies between {ratio.low:.3f} and {ratio.high:.3f})" if ratio else ""
    return (
        f"Unclear: {old} and {new} do not differ beyond the noise{seen} on {kernel}. No "
        f"{line.noun} is blamed. Try again on a quiet machine."
    )


def _change(result: BisectResult) -> str:
    before, after = (result.steps[place] for place in result.places)
    ratio, overall = result.ratio, result.overall
    if statistic := result.statistic:
        ends = result.steps[0], result.steps[len(result.line.names) - 1]
        here, whole = ([step.value(statistic) for step in pair] for pair in ((before, after), ends))
        text = f"{statistic} {' → '.join(map(value_text, here))}"
        if here != whole:
            text += f" (over the whole range {' → '.join(map(value_text, whole))})"
        return text
    if ratio is None:
        text = f"{before.status} → {after.status} ({after.remark or before.remark})"
    else:
        times = " → ".join(format_time(step.time_us or 0) for step in (before, after))
        text = f"{format_ratio(ratio.value)}, {times}"
        if overall and log(ratio.value) / log(overall.value) < _MOST:
            text += f" (over the whole range {format_ratio(overall.value)})"
    if before.code == after.code:
        text += "; its code is the same, so look at the runtime"
    return text


def _sameness(result: BisectResult) -> str:
    if result.statistic is None:
        return "measures the same"
    value = result.steps[0].value(result.statistic)
    if result.statistic == "builds":
        return "builds both" if value else "fails to build both"
    return f"has {result.statistic} {value_text(value)} both"


def value_text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) else str(value)


def bisect_record(result: BisectResult) -> dict[str, Any]:
    line, kernel, (low, high) = result.line, result.kernel, result.places
    steps = {
        place: {
            "revision": line.names[place],
            "commit": line.commit(line.names[place], step.entry),
            "code_hash": step.code,
            "side": step.side,
            "value": step.value(result.statistic) if result.statistic and result.blames else None,
            "status": step.status or (step.entry.status if step.entry else "build_failed"),
            "time_us": step.time_us,
            "remark": step.remark,
        }
        for place, step in sorted(result.steps.items())
    }
    return {
        "outcome": result.outcome,
        "summary": summarize(result),
        "problem": kernel.problem.id,
        "backend": kernel.backend,
        "variant": kernel.variant,
        "target": result.target,
        "statistic": result.statistic if result.blames else None,
        "ratio": result.ratio.value if result.ratio else None,
        "base_commit": steps[low]["commit"] if result.blames else None,
        "commit": steps[high]["commit"] if result.blames else None,
        "suspects": line.names[low + 1 : high + 1] if result.blames else [],
        "revisions": len(line.names),
        "binaries_timed": len({step.code for step in result.steps.values() if step.status}),
        "steps": list(steps.values()),
    }
