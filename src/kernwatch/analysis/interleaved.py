"""Verdicts for two sides that were timed in turns on one card.

What the machine did, it did to both. So each kernel is judged by the interval of its own ratio, and
history, canaries and other kernels have no say. docs/reference/ab.md states the rule.
"""

from dataclasses import replace

import numpy as np

from kernwatch.analysis.compare import Judged
from kernwatch.analysis.gate import PASSED, REGRESSION, UNCHECKED, Unchecked
from kernwatch.analysis.machine import MachineMove
from kernwatch.analysis.metrics import untouched

SMALLEST_CHANGE = 0.01
MARGIN = 1.5
"""In half-widths of the 95% interval, which one unchanged kernel in twenty may leave."""
HIDDEN, HIDDEN_ON_HOST = (0.05, 1), (0.25, 100)
"""A kernel is unchecked if its interval leaves room for such a share and so many microseconds."""
NEVER_SAME = 0.1


def by_intervals(judged: Judged) -> Judged:
    """The two sides' `noise` together give the half-width of the log ratio's interval."""
    pairs, rows = judged.pairs, judged.rows
    grid, at = pairs.grid, rows.index.to_numpy()
    half_width = np.hypot(pairs.base(grid.noise), pairs.head(grid.noise)).astype(float)[at]
    move, timed = pairs.move[at], pairs.timed[at]
    threshold = np.maximum(np.log1p(SMALLEST_CHANGE), MARGIN * half_width)
    moved = np.abs(move) >= threshold
    share, extra_us = np.where(grid.jittery[at, None], HIDDEN_ON_HOST, HIDDEN).T
    hidden = np.log1p(np.fmax(share, extra_us / pairs.base_us[at]))
    too_noisy = ~moved & ~(move + half_width < hidden)  # Also with no interval.
    doubtful = too_noisy | (
        np.abs(move) > half_width.clip(*np.log1p([SMALLEST_CHANGE, NEVER_SAME]))
    )
    verdict = np.select(
        [moved & (move > 0), moved, doubtful], ["slower", "faster", "unclear"], "same"
    )
    # An edit or a flag may change the host's code, and leave the device's as it was.
    identical = untouched(pairs)[at]
    cause = np.select([~moved | identical, pairs.new_code[at]], ["noise", "code"], "unknown")
    too_noisy &= ~identical
    regressed = (verdict == "slower") & ~identical
    own = {
        "verdict": verdict,
        "cause": cause,
        "gate": np.select([regressed, too_noisy], [REGRESSION, UNCHECKED], PASSED),
        "unchecked": np.where(too_noisy, np.array(Unchecked.WIDE_INTERVAL), np.array(None)),
        "regression": regressed & ~rows["muted"].to_numpy(bool),
        "noise": half_width / 2,
        "threshold": np.expm1(threshold),
        "short_history": False,
    }
    rows = rows.assign(
        **{name: rows[name].mask(timed, values) for name, values in own.items()},
        identical=identical,
        ratio_low=np.exp(move - half_width),
        ratio_high=np.exp(move + half_width),
    )
    notes = [note for note in judged.notes if note.kind in ("only_built", "new_code", "clocks")]
    return replace(judged, rows=rows, notes=notes, machine=MachineMove(np.zeros(len(pairs.move))))
