"""What the gate makes of each kernel, and of a whole comparison.

A kernel passes only on evidence; without any it is unchecked. docs/regressions.md states the rule.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.cause import CARDS_DIFFER, EXCUSES
from kernwatch.analysis.grid import (
    BUILT,
    FAILED,
    INVALID,
    KERNEL,
    NOT_RUN,
    OK,
    SUSPECT,
    UNSUPPORTED,
)
from kernwatch.analysis.machine import MachineMove
from kernwatch.analysis.pairs import Pairs
from kernwatch.model.run import FAILURES

PASSED, REGRESSION, UNCHECKED, NO_BASELINE = "passed", "regression", "unchecked", "no_baseline"
STANDINGS = NEW, KNOWN, ACCEPTED = "new", "known", "accepted"
"""What a regression is, by the alerts between the two sides. Only an accepted one passes."""
IDENTICAL = "identical"
"""The status shown for a kernel that was not timed, because its code had not changed."""

INFERRED_LIMIT = float(np.log(1.75))
"""The largest slowdown that the machine may excuse on any evidence but the canaries'."""
_LEEWAY, _MOST_LEEWAY = np.log([1.1, 1.2])
SLOWER_OVERALL = float(np.log(1.02))
_UNUSABLE = ("suspect", "invalid")


class Unchecked(Enum):
    """Why there is no evidence that a kernel did not regress."""

    OTHER_CLOCK = auto()
    FLAKY = auto()
    INVALID = auto()
    SUSPECT = auto()
    NO_STATISTICS = auto()
    NOT_TIMED = auto()
    TOO_NOISY = auto()
    MAYBE_OVERHEAD = auto()
    NO_RUNTIME = auto()
    OMITTED = auto()
    NO_BASE_TIME = auto()
    NO_VALUE = auto()
    OTHER_HOST = auto()
    WIDE_INTERVAL = auto()


@dataclass(frozen=True)
class UnfinishedJob:
    """A job of the head that did less than it planned. Of a result file, `run` is its name."""

    kind: Literal["missing_shards", "partial", "refused_rows", "refused_file"]
    run: str
    device: str = ""
    missing_shards: Sequence[int] = ()
    # Of kernels; with `missing_shards`, `planned` is the number of shards.
    done: int = 0
    planned: int = 0


@dataclass(frozen=True)
class Coverage:
    """What the runs themselves lack, whatever their rows show."""

    unfinished: Sequence[UnfinishedJob] = ()
    # The devices on which the head has runs with no base.
    no_baseline: Sequence[str] = ()
    # The devices on which the base ran and the head did not.
    only_base: Sequence[str] = ()


def unexcused(pairs: Pairs, machine: MachineMove, threshold: Array) -> Array:
    """The kernels that may have changed, and slowed by more than the machine accounts for."""
    grid, expected = pairs.grid, machine.expected.clip(min=0)
    overhead = np.isin(grid.backends, list(machine.overheads))
    leeway = np.maximum(threshold, np.maximum(_LEEWAY, overhead * expected / 2))
    allowed = np.where(expected > 0, expected + leeway, 0)
    new_card = pairs.differs(grid.card) & ~pairs.new_code & ~pairs.new_runtime
    allowed = np.maximum(allowed, new_card * (expected + CARDS_DIFFER))
    limit = _most_excused(pairs, machine, threshold)
    # Other tools time no canaries, and their clocks take in microseconds of launching.
    limit[overhead & grid.imported] = np.inf
    return np.asarray(~pairs.unchanged & (pairs.move > np.minimum(allowed, limit)))


def lacks_runtime(pairs: Pairs, machine: MachineMove, threshold: Array) -> Array:
    """The same binaries that are much slower, where a new runtime would not have been recorded."""
    much_slower = pairs.move > _most_excused(pairs, machine, threshold)
    return np.asarray(much_slower & pairs.unchanged & ~pairs.known_runtime)


def _most_excused(pairs: Pairs, machine: MachineMove, threshold: Array) -> Array:
    overhead = np.isin(pairs.grid.backends, list(machine.overheads))
    shown = np.where(overhead, machine.launch_canary, machine.canary)
    return np.asarray(np.maximum(INFERRED_LIMIT, shown + threshold.clip(_LEEWAY, _MOST_LEEWAY)))


def clock_rows(pairs: Pairs) -> tuple[Array, Array]:
    """A kernel has a series for each clock.

    Gives the head's series whose base is on another clock, and the series that add nothing.
    """
    grid = pairs.grid
    kernel = grid.kernels.groupby(KERNEL).ngroup().to_numpy(int)
    base, head = pairs.base(grid.status), pairs.head(grid.status)

    def on_any_clock(marks: Array) -> Array:
        return np.asarray(np.bincount(kernel, marks)[kernel] > 0)

    spare = (head == NOT_RUN) & on_any_clock(head != NOT_RUN)
    spare |= (head == OK) & ~pairs.timed & on_any_clock(pairs.timed)
    return (head != NOT_RUN) & (base != OK) & on_any_clock(base == OK), spare


def outcomes(
    pairs: Pairs, verdicts: Array, causes: Array, doubts: dict[Unchecked, Array], other_clock: Array
) -> pd.DataFrame:
    """Each series' `gate`, which is None if the head did not set out to run it, and why it is
    `unchecked`. `doubts` marks the times that prove nothing.
    """
    grid = pairs.grid
    base, head = pairs.base(grid.status), pairs.head(grid.status)
    regressed = np.isin(verdicts, ("broken", "worse"))
    regressed |= (verdicts == "slower") & ~np.isin(causes, EXCUSES)
    only_built = (base == BUILT) & (head == BUILT) & (not grid.measured)
    lost_statistics = (pairs.base(grid.stats) > 0) & (pairs.head(grid.stats) == 0)
    # With no canary, a large one may as well be the project's own runtime.
    seeming_overhead = grid.imported & (causes == "machine") & ~pairs.unchanged
    seeming_overhead &= pairs.move > INFERRED_LIMIT
    flaky = pairs.head(grid.flaky) & ~pairs.base(grid.flaky) & ~pairs.unchanged
    flaky &= np.isin(base, (OK, BUILT, SUSPECT))
    doubts = doubts | {Unchecked.MAYBE_OVERHEAD: seeming_overhead}
    # Other tools leave out a kernel that fails, and their files do not say what was planned.
    omitted = grid.imported & (base == OK) & (head == NOT_RUN) & (head != NOT_RUN).any()
    evidence = (
        pairs.timed & ~np.any(list(doubts.values()), axis=0),
        only_built & ~lost_statistics,
        # One side skipped it, and the other has the same binary and runtime.
        pairs.unchanged & ((head == BUILT) | ((base == BUILT) & (head == OK))),
        # It gave no time before, so it cannot have got worse.
        np.isin(base, (NOT_RUN, UNSUPPORTED, *FAILED)) | ((base == INVALID) & (head == INVALID)),
        # Nor did it in another tool's files, which cannot be collected again.
        np.isin(base, (SUSPECT, INVALID)) & grid.imported,
    )
    passed = np.any(evidence, axis=0) & ~other_clock & ~flaky
    gate = np.select([regressed, passed], [REGRESSION, PASSED], UNCHECKED).astype(object)
    gate[(head == NOT_RUN) & ~omitted] = None
    whys = {
        Unchecked.OTHER_CLOCK: other_clock,
        Unchecked.FLAKY: flaky,
        Unchecked.INVALID: head == INVALID,
        Unchecked.SUSPECT: head == SUSPECT,
        Unchecked.NO_STATISTICS: only_built,
        Unchecked.NOT_TIMED: head == BUILT,
        **doubts,
        Unchecked.OMITTED: omitted,
        Unchecked.NO_BASE_TIME: np.ones(len(head), bool),
    }
    why = np.array(list(whys), object)[np.argmax(list(whys.values()), axis=0)]
    why[gate != UNCHECKED] = None
    return pd.DataFrame({"gate": gate, "unchecked": why}, dtype=object)


def geomean(rows: pd.DataFrame) -> float | None:
    """Over the kernels that have a time on both sides, or a metric above 0."""
    ratios = rows.loc[rows["ratio"] > 0, "ratio"].to_numpy(float)
    return float(np.exp(np.log(ratios).mean())) if len(ratios) else None


def left_out(rows: pd.DataFrame) -> Iterator[str]:
    """Why each other kernel has no ratio: a verdict, a status, `failing` or `other_clock`."""
    rest = rows.loc[rows["ratio"].isna(), ["verdict", "base_status", "head_status", "unchecked"]]
    for verdict, base, head, unchecked in rest.itertuples(index=False):
        if verdict in ("added", "removed", "broken", "fixed"):
            yield verdict
        elif head == IDENTICAL:
            yield IDENTICAL
        elif base in FAILURES and head in FAILURES:
            yield "failing"
        else:
            unusable = (status for status in (base, head) if status in _UNUSABLE)
            other = "other_clock" if head == "ok" or unchecked == Unchecked.OTHER_CLOCK else None
            other = "built" if "built" in (base, head) else other
            yield next(unusable, other or "unsupported")


def left_out_of_metric(rows: pd.DataFrame) -> Iterator[str]:
    """The same, for the rows of a metric: a verdict, `identical`, `zero` or `no_value`."""
    for row in rows[~(rows["ratio"] > 0)].itertuples():
        if pd.notna(row.threshold_value):
            yield "zero"
        elif row.verdict in ("added", "removed", "broken"):
            yield row.verdict
        else:
            yield IDENTICAL if row.head_status == IDENTICAL else "no_value"


def failed_metrics(rows: pd.DataFrame) -> pd.Series:
    """For each row, the names of the metrics besides its time that fail the gate."""
    changes = rows.get("metric_changes", [()] * len(rows))
    names = [[one["metric"] for one in own if one["regression"]] for own in changes]
    return pd.Series(names, rows.index, object)


def unchecked_counts(rows: pd.DataFrame) -> dict[Unchecked, int]:
    """The kernels that keep the gate from passing, by why. Muted ones do not."""
    return dict(Counter(rows.loc[~rows["muted"], "unchecked"].dropna()).most_common())


def has_baseline(rows: pd.DataFrame, coverage: Coverage) -> bool:
    """Whether every device has a base, and some kernel that the head ran worked on one side."""
    ran = rows[rows["head_status"] != "not_run"]
    compared = ran["base_status"].isin(("ok", "built")) | ran["verdict"].isin(("fixed", "broken"))
    compared |= ran["unchecked"].notna()
    return bool(compared.any()) and not coverage.no_baseline


def gate_of(rows: pd.DataFrame, coverage: Coverage) -> str:
    if rows["regression"].any():
        return REGRESSION
    if coverage.unfinished or unchecked_counts(rows) or rows["gate"].isna().all():
        return UNCHECKED
    return PASSED if has_baseline(rows, coverage) else NO_BASELINE


@dataclass(frozen=True)
class GateCounts:
    """How many kernels the first line of a comparison has to mention, for each reason."""

    # By verdict.
    regressions: Counter[str]
    # By metric.
    metric_regressions: Counter[str]
    # Those, and the accepted ones, by their standing.
    standings: Counter[str]
    muted_regressions: int
    muted_unchecked: int
    none_ran: bool
    slower_overall: bool
    # The rest do not keep the gate from passing.
    new_failing: int
    # Passed with no times on either side, and those of them that have other code.
    only_built: int
    other_new_code: int
    slower_by_machine: int
    slower_by_noise: int
    faster: int
    fixed: int
    unclear: int
    identical: int
    new: int
    not_run: int
    no_reference: int


def gate_counts(rows: pd.DataFrame, coverage: Coverage) -> GateCounts:
    verdict, gate, base, head = (rows[n] for n in ("verdict", "gate", "base_status", "head_status"))
    only_built = (base == "built") & (head == "built") & (gate == PASSED) & ("metric" not in rows)
    unclear = (verdict == "unclear") & (gate == PASSED)
    new = (verdict == "added") | (unclear & base.isin(_UNUSABLE))
    failing, has_base = (verdict == "added") & head.isin(FAILURES), not coverage.no_baseline
    # A file that cannot be read is counted by the kernels that it broke.
    counted = (rows["problem"] == rows["op"]) & rows["op"].isin(rows["op"][verdict == "broken"])
    new, failing = new & ~counted, failing & ~counted
    marks = {
        "muted_regressions": rows["muted"] & (gate == REGRESSION),
        "muted_unchecked": rows["muted"] & (gate == UNCHECKED),
        "new_failing": failing & has_base,
        "only_built": only_built,
        "other_new_code": unclear & only_built,
        "slower_by_machine": (verdict == "slower") & (rows["cause"] == "machine"),
        "slower_by_noise": (verdict == "slower") & (rows["cause"] == "noise"),
        "faster": verdict == "faster",
        "fixed": verdict == "fixed",
        "unclear": unclear & ~only_built & ~new,
        "identical": head == IDENTICAL,
        "new": new & ~failing & has_base,
        "not_run": gate.isna(),
        "no_reference": pd.Series(rows.get("checked"), rows.index, object).isin([False]),
    }
    by_verdict = verdict.isin(("broken", "worse"))
    by_verdict |= (verdict == "slower") & ~rows["cause"].isin(EXCUSES)
    return GateCounts(
        regressions=Counter(verdict[rows["regression"] & by_verdict]),
        metric_regressions=Counter(name for own in failed_metrics(rows) for name in own),
        standings=Counter(rows["standing"].dropna()),
        none_ran=bool(gate.isna().all()),
        slower_overall="metric" not in rows
        and not gate.eq(REGRESSION).any()
        and _is_slower_overall(rows[rows["standing"] != ACCEPTED]),
        **{name: int(own.sum()) for name, own in marks.items()},
    )


def _is_slower_overall(rows: pd.DataFrame) -> bool:
    """On any device, by more than its kernels' noise would give."""
    for _, own in rows.dropna(subset="ratio").groupby("device"):
        chance = 3 * np.sqrt(2 / len(own)) * own["noise"].median()
        if np.log(own["ratio"]).mean() >= np.clip(chance, SLOWER_OVERALL, np.log(1.25)):
            return True
    return False
