"""What the gate makes of each kernel. One passes only on evidence; without any it is unchecked.

docs/ci.md states the rule.
"""

import numpy as np
import pandas as pd

from kernwatch.analysis.cause import CARDS_DIFFER, EXCUSES
from kernwatch.analysis.detect.arrays import Array
from kernwatch.analysis.grid import BUILT, FAILED, INVALID, NOT_RUN, OK, SUSPECT, UNSUPPORTED
from kernwatch.analysis.machine import MachineMove
from kernwatch.analysis.pairs import Pairs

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
