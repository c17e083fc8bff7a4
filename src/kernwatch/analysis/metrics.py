"""Whether a metric besides the time has moved. Comparisons and alerts share the rule.

docs/reference/thresholds.md states it. Moves and thresholds are in the metric's own unit, since a
value may be 0.
"""

from dataclasses import dataclass, replace

import numpy as np

from kernwatch.analysis import cause
from kernwatch.analysis.arrays import MAD_TO_SIGMA, Array, median, members, pick
from kernwatch.analysis.cause import ChangeGroup, MetricMove
from kernwatch.analysis.grid import Grid
from kernwatch.analysis.machine import AGREE, MIN_CONTROLS
from kernwatch.analysis.pairs import Pairs
from kernwatch.model.metric import COMPILE_TIME, IDLE_TIME, Metric


@dataclass(frozen=True)
class Floor:
    """The least move that counts, however quiet the kernel has been."""

    # As a share of the base: with `MIN_MOVES` earlier moves, and with fewer.
    share: float
    short_history: float
    # In the metric's unit.
    amount: float = 0


EXACT_FLOOR, NOISY_FLOOR = Floor(0.03, 0.03), Floor(0.1, 0.5)
FLOORS = {COMPILE_TIME: Floor(0.25, 0.5, 0.05), IDLE_TIME: Floor(0.5, 1, 60)}
IDLE_SHARE_OF_CALL = 0.05
PAST_POINTS, MIN_MOVES = 30, 8
OWN_MARGIN, SHARED_MARGIN = 2.5, 5
"""In times a kernel's third largest earlier move, and in times the noise that kernels share."""
UNKNOWN_NOISE = float(np.log(2))
MIN_GROUP = 5
MACHINE_MOVE, OTHER_HOST_LIMIT = np.log([1.1, 2.5])
HOST_ADDS_US = 150
"""A slower host adds up to this to idle times, or `OTHER_HOST_LIMIT`. More is a shared stall."""
# Shorter gaps are the device's own, between launches that were already queued.
_HOST_GAP_US = 3


@dataclass(frozen=True)
class MetricMoves:
    """Every array has an entry for each series."""

    metric: Metric
    pairs: Pairs
    base: Array
    head: Array
    # On the side to which it moved.
    threshold: Array
    # Those that moved as unchanged kernels did, and as all did on another host.
    by_machine: Array
    on_other_host: Array
    # Moves that are no change: idle time that the kernel's time makes up for, and cached values.
    ignored: Array

    @property
    def worse_by(self) -> Array:
        return np.asarray(worse_way(self.metric) * (self.head - self.base))

    @property
    def moved(self) -> Array:
        return np.asarray(np.abs(self.worse_by) > self.threshold)

    @property
    def may_be_a_busy_host(self) -> Array:
        """In one run, any kernel's gaps may be this much longer for a moment."""
        return np.asarray((self.metric == IDLE_TIME) & (np.abs(self.worse_by) <= HOST_ADDS_US))

    @property
    def causes(self) -> Array:
        cases = [~self.moved, self.by_machine | self.on_other_host, self.pairs.new_code]
        return np.select(cases, ["noise", "machine", "code"], "unknown")


def worse_way(metric: Metric) -> int:
    return 1 if metric.lower_is_better else -1


def ratios(base: Array, head: Array) -> Array:
    """NaN from a base of 0, unless the head is 0 too, and for negative values."""
    with np.errstate(all="ignore"):
        ratio = np.where(base == head, 1, head / base)
    return np.where((base == head) | (base > 0) & (head >= 0) & np.isfinite(ratio), ratio, np.nan)


def latest_points(values: Array) -> Array:
    """For each cell, the last point up to it that has a value, or 0."""
    return np.maximum.accumulate(np.isfinite(values) * np.arange(values.shape[1]), axis=1)


def measurements(grid: Grid, metric: Metric) -> Array:
    """Its values, without the cached ones of a build that the point before had too.

    They show neither a change nor a lack of noise. A cached build that is new to the series counts
    once, since a pull request often builds it first.
    """
    values = grid.values_of(metric)
    if metric.exact or metric == IDLE_TIME:
        return values
    latest, repeats = latest_points(values), grid.cached.copy()

    def as_before(matrix: Array) -> Array:
        return np.asarray(matrix[:, 1:] == np.take_along_axis(matrix, latest, 1)[:, :-1])

    parts = grid.setup, grid.source, grid.flags, grid.code, np.isfinite(values)
    same_build = np.all([as_before(part) for part in parts], axis=0)
    repeats[:, 1:] &= as_before(values) | same_build
    repeats[:, :1] = False
    return np.where(repeats, np.nan, values)


def floor_of(metric: Metric) -> Floor:
    return FLOORS.get(metric, EXACT_FLOOR if metric.exact else NOISY_FLOOR)


def may_have_moved(metric: Metric, base: Array, head: Array) -> bool:
    """A quick test that errs towards yes."""
    floor = floor_of(metric)
    least = np.maximum(floor.amount / 2, floor.share * np.minimum(np.abs(base), np.abs(head)))
    return bool((np.abs(head - base) > least).any())


def judge_metric(
    metric: Metric, pairs: Pairs, base: Array, head: Array, past: Array, min_change: Array
) -> MetricMoves:
    """`past` has each series' `measurements` before the head. A repeat is NaN in `head` too."""
    past = past[:, -PAST_POINTS:]
    threshold = _thresholds(metric, pairs, base, head, past, min_change)
    moves = MetricMoves(metric, pairs, base, head, threshold, *np.zeros((3, len(base)), bool))
    if metric.exact or not moves.moved.any():
        return moves
    known = np.isfinite(head) & (base > 0)
    same = pairs.unchanged if metric == IDLE_TIME else pairs.same_code & ~_new_tools(pairs)
    controls = known & same & ~_edited(pairs)
    if controls.sum() >= MIN_CONTROLS:
        moves = replace(moves, by_machine=_moved_like(moves, controls, np.inf))
    else:
        hosts = pairs.grid.points["host"].fillna("").to_numpy()
        known &= hosts[pairs.base_at] != hosts[pairs.head_at]
        moves = replace(moves, on_other_host=known & _moved_like(moves, known, OTHER_HOST_LIMIT))
    if metric == IDLE_TIME:
        # A kernel that gets faster waits that much longer for the host's next launch.
        whole_call = head - base + np.nan_to_num(pairs.head_us - pairs.base_us)
        traded = moves.moved & (np.sign(head - base) * whole_call < threshold)
        moves = replace(moves, ignored=traded)
    return moves


def _edited(pairs: Pairs) -> Array:
    return np.asarray(pairs.differs(pairs.grid.source) | pairs.differs(pairs.grid.flags))


def untouched(pairs: Pairs) -> Array:
    """Nothing that is recorded of them differs."""
    return np.asarray(pairs.unchanged & ~_edited(pairs) & ~_new_tools(pairs))


def _new_tools(pairs: Pairs) -> Array:
    return pairs.differs(pairs.grid.setup)


def _thresholds(
    metric: Metric, pairs: Pairs, base: Array, head: Array, past: Array, min_change: Array
) -> Array:
    floor = floor_of(metric)
    if metric.exact:
        return np.asarray(np.maximum(floor.share, min_change) * np.abs(base))
    before = np.take_along_axis(past, latest_points(past), axis=1)[:, :-1]
    own, count = _third_largest(past[:, 1:] - before)
    has_history, falls = count >= MIN_MOVES, head < base
    least = np.log1p(np.where(has_history, floor.share, floor.short_history).clip(min_change))

    def in_units(log_ratio: Array) -> Array:
        return np.asarray(np.abs(base * np.expm1(np.where(falls, -log_ratio, log_ratio))))

    if metric == IDLE_TIME:
        of_call = IDLE_SHARE_OF_CALL * (base + np.nan_to_num(pairs.base_us))
        threshold = np.max([OWN_MARGIN * own, in_units(least), of_call], axis=0)
        return np.asarray(np.maximum(threshold, floor.amount))
    moves, earlier = _log_ratios(base, head), _log_ratios(before, past[:, 1:])
    # Not from the base, which may be a level: a median lies too near its own values.
    latest = np.take_along_axis(past, latest_points(past)[:, -1:], axis=1)[:, 0]
    steps = np.c_[earlier, _log_ratios(np.where(np.isnan(latest), base, latest), head)]
    shared = np.zeros(len(base))
    for rows in members(np.unique(pairs.grid.backends, return_inverse=True)[1]):
        shared[rows] = _shared_threshold(steps[rows], has_history[rows])
    threshold = np.maximum(OWN_MARGIN * own, in_units(np.maximum(shared, least)))
    threshold = np.maximum(threshold, floor.amount)
    for rows in pairs.grid.op_groups:
        together = _move_together(moves[rows], earlier[rows], np.median(least[rows]), shared[rows])
        along = rows[(moves[rows] * together > 0)]
        half = np.maximum(in_units(np.full(len(base), abs(together) / 2)), floor.amount / 2)
        threshold[along] = np.minimum(threshold, half)[along]
    return np.asarray(threshold)


def _third_largest(moves: Array) -> tuple[Array, Array]:
    """And each row's count. One regression and its fix are two moves, and are no noise."""
    sizes = np.sort(np.pad(np.nan_to_num(np.abs(moves)), ((0, 0), (3, 0))), axis=1)
    return sizes[:, -3], np.isfinite(moves).sum(axis=1)


def _log_ratios(base: Array, head: Array) -> Array:
    return np.asarray(np.log(np.where((base > 0) & (head > 0), ratios(base, head), np.nan)))


def _shared_threshold(steps: Array, has_history: Array) -> float:
    """From a backend's earlier moves; failing those, from how its kernels' moves differ.

    The last column of `steps` is the move to the head.
    """
    crowded = steps[:, np.isfinite(steps).sum(axis=0) >= MIN_MOVES]
    if has_history.any():
        sizes = np.abs(steps[has_history, :-1])
    elif crowded.size:
        sizes = np.abs(crowded - np.nanmedian(crowded, axis=0))
    else:
        return UNKNOWN_NOISE
    return float(np.nan_to_num(SHARED_MARGIN * MAD_TO_SIGMA * median(sizes.reshape(1, -1))[0]))


def _move_together(moves: Array, earlier: Array, least: float, shared: Array) -> float:
    """The median move of related kernels, if that is beyond its own noise; else 0."""
    if (count := np.isfinite(moves).sum()) < MIN_GROUP:
        return 0
    move = float(np.nanmedian(moves))
    if abs(move) <= max(least, 1.25 * shared.max() / np.sqrt(count)):
        return 0
    (usual,), _ = _third_largest(median(earlier.T)[None])
    return move if abs(move) > OWN_MARGIN * usual else 0


def _moved_like(moves: MetricMoves, controls: Array, most: float) -> Array:
    """The series that a common move of `controls`, of a log ratio up to `most`, accounts for."""
    base, change, is_idle = moves.base, moves.head - moves.base, moves.metric == IDLE_TIME
    if is_idle and (waiting := controls & (base >= _HOST_GAP_US)).sum() >= MIN_CONTROLS:
        controls = waiting
    if controls.sum() < MIN_CONTROLS:
        return np.zeros(len(base), bool)
    logs = np.log((moves.head[controls] / base[controls]).clip(1e-9))
    common = np.median(logs)
    if abs(common) > most or np.mean(np.sign(common) * logs > MACHINE_MOVE) < AGREE:
        return np.zeros(len(base), bool)
    expected = np.abs(base * np.expm1(common)) + moves.threshold * np.expm1(max(common, 0))
    if is_idle:
        # A slower host adds to every gap, and some kernels have several.
        added = abs(np.median(change[controls]))
        if added > HOST_ADDS_US and abs(common) > OTHER_HOST_LIMIT:
            return np.zeros(len(base), bool)
        expected = 2 * np.maximum(added, base * min(abs(np.expm1(common)), 2))
    return np.asarray((change * common > 0) & (np.abs(change) <= expected + moves.threshold))


def past_of(grid: Grid, past: Grid | None, metric: Metric) -> Array:
    """The `measurements` of `past`, in the rows of `grid`."""
    if past is None or past.kernels.empty:
        return np.full((len(grid.kernels), 1), np.nan)
    rows = past.rows_of(grid.kernels)
    return np.where(rows[:, None] >= 0, measurements(past, metric)[rows], np.nan)


def worst_first(moves: MetricMoves, rows: Array) -> Array:
    return np.asarray(rows[np.argsort(-np.abs(moves.worse_by[rows]), kind="stable")])


def metric_group(moves: MetricMoves, rows: Array, why: str) -> ChangeGroup:
    """`rows` moved the same way. The figures are those of the median one."""
    pairs, worse_by, ratio = moves.pairs, moves.worse_by[rows], ratios(moves.base, moves.head)[rows]
    order = np.lexsort((np.abs(worse_by), np.nan_to_num(np.abs(ratio - 1), nan=np.inf)))
    middle = order[len(rows) // 2]
    row, verdict = rows[middle], "slower" if worse_by[0] > 0 else "faster"
    is_idle, among = moves.metric == IDLE_TIME, np.isfinite(moves.worse_by)
    return replace(
        cause.bare_group(pairs, rows, verdict, why, among),
        ratio=float(ratio[middle]) if ratio[middle] > 0 else None,
        time_lost_us=float(worse_by.sum()) if is_idle else 0.0,
        metric=MetricMove(
            moves.metric,
            float(moves.base[row]),
            float(moves.head[row]),
            float(moves.threshold[row]),
            time_us=float(np.nan_to_num(pick(pairs.grid.time, pairs.head_at)[row])),
            on_other_host=bool(moves.on_other_host[rows].any()),
        ),
    )
