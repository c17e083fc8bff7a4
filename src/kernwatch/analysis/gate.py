"""What the gate makes of each kernel, and of a whole comparison.

docs/ci.md states the rule.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.cause import CARDS_DIFFER, EXCUSES
from kernwatch.analysis.grid import (
    BUILT,
    FAILED,
    IDENTICAL,
    INVALID,
    NOT_RUN,
    OK,
    SUSPECT,
    UNSUPPORTED,
)
from kernwatch.analysis.machine import MachineMove
from kernwatch.analysis.pairs import Pairs
from kernwatch.model.metric import count_of, format_ratio
from kernwatch.model.run import FAILURES

# What the gate makes of each kernel. One passes only on evidence; without any it is unchecked.


PASSED, REGRESSION, UNCHECKED, NO_BASELINE = "passed", "regression", "unchecked", "no_baseline"
OTHER_CLOCK = "timed on another clock"

INFERRED_LIMIT = float(np.log(1.75))
"""The largest slowdown that the machine may excuse on any evidence but the canaries'."""
_LEEWAY, _MOST_LEEWAY = np.log([1.1, 1.2])


def unexcused(pairs: Pairs, machine: MachineMove, threshold: Array) -> Array:
    """The kernels that may have changed, and slowed by more than the machine accounts for."""
    grid, expected = pairs.grid, machine.expected.clip(min=0)
    overhead = np.isin(grid.backends, list(machine.overheads))
    leeway = np.maximum(threshold, np.maximum(_LEEWAY, overhead * expected / 2))
    allowed = np.where(expected > 0, expected + leeway, 0)
    new_card = pairs.differs(grid.card) & ~pairs.new_code & ~pairs.new_runtime
    allowed = np.maximum(allowed, new_card * (expected + CARDS_DIFFER))
    shown = np.where(overhead, machine.launch_canary, machine.canary)
    limit = np.maximum(INFERRED_LIMIT, shown + threshold.clip(_LEEWAY, _MOST_LEEWAY))
    # Other tools time no canaries, and their clocks take in microseconds of launching.
    limit[overhead & grid.imported] = np.inf
    return np.asarray(~pairs.unchanged & (pairs.move > np.minimum(allowed, limit)))


def clock_rows(pairs: Pairs) -> tuple[Array, Array]:
    """A kernel has a series for each clock.

    Gives the head's series whose base is on another clock, and the series that add nothing.
    """
    grid = pairs.grid
    kernel = grid.kernels.groupby(["problem", "backend", "variant"]).ngroup().to_numpy(int)
    base, head = pairs.base(grid.status), pairs.head(grid.status)

    def on_any_clock(marks: Array) -> Array:
        return np.asarray(np.bincount(kernel, marks)[kernel] > 0)

    spare = (head == NOT_RUN) & on_any_clock(head != NOT_RUN)
    spare |= (head == OK) & ~pairs.timed & on_any_clock(pairs.timed)
    return (head != NOT_RUN) & (base != OK) & on_any_clock(base == OK), spare


def outcomes(
    pairs: Pairs, verdicts: Array, causes: Array, too_noisy: Array, other_clock: Array
) -> pd.DataFrame:
    """Each series' `gate`, which is None if the head did not run it, and why it is `unchecked`."""
    grid = pairs.grid
    base, head = pairs.base(grid.status), pairs.head(grid.status)
    regressed = np.isin(verdicts, ("broken", "worse"))
    regressed |= (verdicts == "slower") & ~np.isin(causes, EXCUSES)
    only_built = (base == BUILT) & (head == BUILT) & (not grid.measured)
    lost_statistics = (pairs.base(grid.stats) > 0) & (pairs.head(grid.stats) == 0)
    # With no canary to ask, a large one may as well be the project's own runtime.
    seeming_overhead = grid.imported & (causes == "machine") & ~pairs.unchanged
    seeming_overhead &= pairs.move > INFERRED_LIMIT
    flaky = pairs.head(grid.flaky) & ~pairs.base(grid.flaky) & ~pairs.unchanged
    flaky &= np.isin(base, (OK, BUILT, SUSPECT))
    evidence = (
        pairs.timed & ~too_noisy & ~seeming_overhead,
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
    gate[head == NOT_RUN] = None
    whys = {
        OTHER_CLOCK: other_clock,
        "failing in most runs": flaky,
        "with an invalid time": head == INVALID,
        "with a suspect time": head == SUSPECT,
        "with no code statistics": only_built,
        "never timed": head == BUILT,
        "much slower but too noisy to tell": too_noisy,
        "much slower by what may be launch overhead": seeming_overhead,
    }
    why = np.select(list(whys.values()), list(whys), "with no usable time on the base")
    unchecked = why.astype(object)
    unchecked[gate != UNCHECKED] = None
    return pd.DataFrame({"gate": gate, "unchecked": unchecked}, dtype=object)


# A comparison's rows, summed up.


SLOWER_OVERALL = float(np.log(1.02))
_DOUBTED = ("suspect", "invalid")


@dataclass(frozen=True)
class Coverage:
    """What the runs themselves lack, whatever their rows show."""

    # A sentence for each of the head's jobs that did not finish.
    unfinished: Sequence[str] = ()
    # The devices on which the head has runs with nothing to be held against.
    no_baseline: Sequence[str] = ()
    # The devices on which the base ran and the head did not.
    only_base: Sequence[str] = ()


def geomean(rows: pd.DataFrame) -> float | None:
    """Over the kernels that have a time on both sides."""
    ratios = rows["ratio"].dropna().to_numpy(float)
    return float(np.exp(np.log(ratios).mean())) if len(ratios) else None


def left_out(rows: pd.DataFrame) -> Iterator[str]:
    """Why each of the other kernels has no ratio."""
    rest = rows.loc[rows["ratio"].isna(), ["verdict", "base_status", "head_status", "unchecked"]]
    for verdict, base, head, unchecked in rest.itertuples(index=False):
        if verdict in ("added", "removed", "broken", "fixed"):
            yield verdict
        elif head == IDENTICAL:
            yield "skipped as identical"
        elif base in FAILURES and head in FAILURES:
            yield "failing on both sides"
        else:
            doubted = (status for status in (base, head) if status in _DOUBTED)
            other = "on different clocks" if head == "ok" or unchecked == OTHER_CLOCK else None
            other = "only built" if "built" in (base, head) else other
            yield next(doubted, other or "unsupported")


def unchecked_counts(rows: pd.DataFrame) -> dict[str, int]:
    """The kernels that keep the gate from passing, by why. Muted ones do not."""
    return dict(Counter(rows.loc[~rows["muted"], "unchecked"].dropna()).most_common())


def has_baseline(rows: pd.DataFrame, coverage: Coverage) -> bool:
    """Whether every device has a base, and some kernel that the head ran worked on one side."""
    ran = rows[rows["head_status"] != "not_run"]
    held = ran["base_status"].isin(("ok", "built")) | ran["verdict"].isin(("fixed", "broken"))
    held |= ran["unchecked"].notna()
    return bool(held.any()) and not coverage.no_baseline


def gate_of(rows: pd.DataFrame, coverage: Coverage) -> str:
    if rows["regression"].any():
        return REGRESSION
    if coverage.unfinished or unchecked_counts(rows) or rows["gate"].isna().all():
        return UNCHECKED
    return PASSED if has_baseline(rows, coverage) else NO_BASELINE


def contrast(rows: pd.DataFrame, base: str, head: str) -> str:
    """The first line for two devices or variants, between which nothing is a regression."""
    return f"{head} against {base}: {_overall(rows) or 'no kernel has a time on both'}."


def summary(rows: pd.DataFrame, coverage: Coverage) -> str:
    """The first line. It says "No regression" only where there is nothing else to say."""
    only_built = (rows["base_status"] == "built") & (rows["head_status"] == "built")
    only_built &= rows["gate"] == PASSED
    leads = list(_leads(rows, coverage))
    failing = (rows["verdict"] == "added") & rows["head_status"].isin(FAILURES)
    failing &= not coverage.no_baseline
    gaps = [f"{count_of(int(failing.sum()), 'new kernel')} failing"] if failing.any() else []
    if coverage.only_base:
        gaps.append(f"not run on {', '.join(coverage.only_base)}")
    if not leads and only_built.any() and rows["ratio"].isna().all():
        built = f"{only_built.sum():,} built on both sides, and none was timed."
        return "; ".join(["No kernel stopped building or got worse code", *gaps, built])
    counts, slower = rows["verdict"].value_counts(), rows["verdict"] == "slower"
    unclear = (rows["verdict"] == "unclear") & (rows["gate"] == PASSED)
    new = (rows["verdict"] == "added") | (unclear & rows["base_status"].isin(_DOUBTED))
    rest = {
        "slower by the machine": (slower & (rows["cause"] == "machine")).sum(),
        "slower by noise": (slower & (rows["cause"] == "noise")).sum(),
        **{word: counts.get(word, 0) for word in ("faster", "fixed")},
        "unclear": (unclear & ~only_built & ~new).sum(),
        "with other new code": (unclear & only_built).sum(),
        "skipped as identical": (rows["head_status"] == IDENTICAL).sum(),
        "with no baseline": 0 if coverage.no_baseline else (new & ~failing).sum(),
        "not run": (rows["head_status"] == "not_run").sum(),
    }
    others = ", ".join(f"{count:,} {words}" for words, count in rest.items() if count)
    line = "; ".join(filter(None, [*(leads or ["no regression"]), *gaps, others, _overall(rows)]))
    return f"{line[0].upper()}{line[1:]}."


def _leads(rows: pd.DataFrame, coverage: Coverage) -> Iterator[str]:
    """All that stands in the way of "No regression", the gravest first."""
    failing = rows.loc[rows["regression"], "verdict"].value_counts()
    if len(failing):
        words = {"slower": "slower", "worse": "with worse code", "broken": "broken"}
        counted = (f"{count_of(failing[v], 'kernel')} {words[v]}" for v in words if v in failing)
        yield f"regression: {' and '.join(counted)}"
    gaps = [f"{count_of(n, 'kernel')} {why}" for why, n in unchecked_counts(rows).items()]
    if coverage.unfinished:
        gaps.insert(0, "the head's run did not finish")
    elif rows["gate"].isna().all():
        gaps.append("the head ran none of these kernels")
    if gaps:
        yield f"not fully checked: {', '.join(gaps)}"
    if coverage.no_baseline:
        yield f"no baseline on {', '.join(coverage.no_baseline)}"
    elif not gaps and not has_baseline(rows, coverage):
        yield "no baseline: no kernel that the head ran has worked on the base"
    muted = rows.loc[rows["muted"], "gate"].value_counts()
    if REGRESSION in muted:
        yield count_of(muted[REGRESSION], "muted regression")
    if UNCHECKED in muted:
        yield f"{count_of(muted[UNCHECKED], 'muted kernel')} unchecked"
    if not rows["gate"].eq(REGRESSION).any() and _is_slower_overall(rows):
        yield "slower overall, with no kernel to blame"


def _is_slower_overall(rows: pd.DataFrame) -> bool:
    """On any device, by more than its kernels' noise would give."""
    for _, own in rows.dropna(subset="ratio").groupby("device"):
        chance = 3 * np.sqrt(2 / len(own)) * own["noise"].median()
        if np.log(own["ratio"]).mean() >= np.clip(chance, SLOWER_OVERALL, np.log(1.25)):
            return True
    return False


def _overall(rows: pd.DataFrame) -> str:
    if not (mean := geomean(rows)):
        return ""
    change = format_ratio(mean).replace("no change", "unchanged")
    return f"geomean {change} over {count_of(int(rows['ratio'].notna().sum()), 'kernel')}"
