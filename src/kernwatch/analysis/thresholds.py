"""How far a kernel must move between two runs to count as slower or faster.

docs/reference/thresholds.md states the rule. Thresholds are of the log of the ratio, and a score is
a move over its noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import bdtrc, betaincinv, stdtr, stdtrit

from kernwatch.analysis.arrays import Array, filled, median, members
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.run_noise import (
    BAND,
    JUMP_US,
    MAX_REPEATS,
    SHORT_US,
    Past,
    between_processes,
    reach,
)

FALSE_ALARMS = 0.004
"""The chance that noise takes any one kernel past its threshold; and again, any group."""
IMPORTED_FALSE_ALARMS, FALSE_ALARMS_WITHOUT_HISTORY = 0.01, 0.02
"""The first of those under heavy tails: in other tools' files, and in any runs with no history."""
HOST_THRESHOLD, HOST_THRESHOLD_WITH_HISTORY, HOST_CAP = np.log([1.5, 1.15, 1.8])
SPIKE_CAP, SPIKE_CAP_WITH_HISTORY = np.log([1.5, 2.5])
OTHER_LEVEL = float(np.log(1.06))
"""One kernel in a few hundred settles up to this much slower in a fresh process."""
LARGEST_JUMP_US = 1.1
GROUP_MARGIN = 2
MIN_GROUP_SCORE, MIN_GROUP_MOVE = 1.5, 0.03
_COUNTS = np.array([3, 5, 8, 12, 18, 30, 50, 80, 130, 200, 400, 800, 1600, 3200])
_SPIKE_SCORE, _CAP_SCORE, _HEAVY = 3, 11, 8
_RULES_TRIED = 100
_MISSES_PER_FALSE_MEMBER, _GAP, _CLEAR_SCORE = 3, 1.5, 4
_PLAUSIBLE = 1
_UNMIRRORED = np.array([1, 2, 2, 1, 0])
_SCORE_BINS = np.array([0, 2, 3, 4.5, 7, np.inf])


@dataclass(frozen=True)
class Tail:
    """The scores that noise gives: Student's t, with about the middle of a standard bell curve."""

    degrees: float
    seen: Array = field(default_factory=lambda: np.empty(0))
    """The sizes of earlier nights' scores, in order. Spikes are commoner than any t allows."""

    @property
    def _scale(self) -> float:
        return 1 - 0.5 / self.degrees

    def chance(self, score: Array) -> Array:
        """Of a score at least this high."""
        as_high = len(self.seen) - np.searchsorted(self.seen, score)
        seen = as_high / max(len(self.seen), 1) * (score > _SPIKE_SCORE)
        return np.asarray(np.maximum(stdtr(self.degrees, -score / self._scale), seen))

    def score(self, chance: Array) -> Array:
        return np.asarray(-stdtrit(self.degrees, chance) * self._scale)


_TAILS = [Tail(degrees) for degrees in (30, 12, 8, 6, 5, 4, 3.5, 3)]


def thresholds(pairs: Pairs, past: Past, smallest: Array) -> Array:
    """Each kernel's threshold, on the side to which it moved."""
    jittery, way = pairs.grid.jittery, np.where(pairs.move < 0, -1, 1)
    # A series that often visits another level answers for that itself.
    steady = (np.abs(past.scores) > 3).sum(axis=1) < max(3, past.scores.shape[1] / 8)
    tail, heaviest = _tails_of(pairs, past, steady)
    least = np.where(np.isnan(past.noise), HOST_THRESHOLD, HOST_THRESHOLD_WITH_HISTORY)
    threshold = _alone(pairs, past, heaviest, steady)
    threshold = np.where(
        jittery, np.minimum(threshold, np.maximum(HOST_CAP, 3 * pairs.noise)), threshold
    )
    # Where times often jump, undoing the base's own jump is no slowdown.
    dip = filled(past.dip) * (tail.degrees <= _HEAVY) * (way > 0) * (past.dip > 2 * pairs.noise)
    rest = pairs.move - np.minimum(dip, np.abs(pairs.move))
    for rows, score in _moved_groups(pairs, rest, past, tail, steady, smallest):
        threshold[rows] = np.minimum(threshold[rows], score * pairs.noise[rows])
    threshold = np.maximum(threshold, np.maximum(least * jittery, smallest))
    return np.asarray(np.fmax(threshold + dip, _beyond_usual_range(pairs, past, way)))


def _tails_of(pairs: Pairs, past: Past, steady: Array) -> tuple[Tail, Tail]:
    """The tail that fits best, and the heaviest that may be: rare scores are an extrapolation.

    They are fitted to the earlier nights, or else to the moves that have a mirror image.
    """
    has_history = np.isfinite(past.noise[pairs.timed]).sum() > pairs.timed.sum() / 2
    scores = past.scores[steady]
    outlying = (np.abs(scores) > _SPIKE_SCORE).sum(axis=0)
    # One bad night widens no threshold.
    scores = scores[:, outlying <= 2 * reach(outlying[None])[0] + 2]
    if has_history:
        counts = np.histogram(np.abs(np.diff(scores)), _SCORE_BINS)[0]
    else:
        moves = pairs.move / pairs.noise
        moves -= median(moves[None])
        # A new compiler can move kernels far, both ways.
        moves[(pairs.new_code | pairs.new_runtime) & (np.abs(moves) > _SCORE_BINS[-2])] = np.nan
        up, down = (np.histogram(way * moves, _SCORE_BINS)[0] for way in (1, -1))
        counts = np.minimum(up + down, 2 * np.minimum(up, down) + _UNMIRRORED)
    fits = np.log([-2 * np.diff(tail.chance(_SCORE_BINS)) for tail in _TAILS]) @ counts
    best = int(fits.argmax())
    heaviest = np.flatnonzero(fits >= fits.max() - _PLAUSIBLE)[-1] if counts.sum() >= BAND else best
    seen = np.sort(np.abs(scores[np.isfinite(scores)]))
    return replace(_TAILS[best], seen=seen), _TAILS[heaviest]


def _alone(pairs: Pairs, past: Past, tail: Tail, steady: Array) -> Array:
    """The threshold of a kernel that moves by itself."""
    # An unchanged kernel cannot fail the gate, so it does not raise the bar for the others.
    tested = pairs.timed & ~pairs.unchanged
    count = np.where(tested, tested.sum(), pairs.timed.sum()).clip(1)
    with_history = IMPORTED_FALSE_ALARMS if pairs.grid.imported else FALSE_ALARMS
    rate = np.where(np.isnan(past.noise), FALSE_ALARMS_WITHOUT_HISTORY, with_history)
    bell, heavy = _TAILS[0].score(FALSE_ALARMS / count), tail.score(rate / count)
    # Spikes may scale with a kernel's noise, or be of one size for all.
    spike = np.minimum(
        _beyond_spikes(past.scores[tested & steady]) * pairs.noise,
        _beyond_spikes(past.residuals[tested & steady]),
    )
    cap = np.maximum(SPIKE_CAP_WITH_HISTORY, _CAP_SCORE * pairs.noise)
    cap = np.where(np.isnan(past.noise), SPIKE_CAP, cap)
    once = np.minimum(pairs.base(pairs.grid.repeats), pairs.head(pairs.grid.repeats)) < 2
    least = OTHER_LEVEL * (np.isnan(past.noise) & once & (not pairs.grid.imported))
    rare = np.minimum(np.fmax(heavy * pairs.noise, spike), cap)
    threshold = np.maximum(np.maximum(bell * pairs.noise, least), rare)
    return np.asarray(np.minimum(threshold, np.maximum(_beyond_jumps(pairs), least)))


def _beyond_jumps(pairs: Pairs) -> Array:
    """Where the noise is only an allowance for a short kernel's jump, which has a largest size.

    The median of repeats in fresh processes hardly ever jumps.
    """
    grid, slower = pairs.grid, pairs.move > 0
    repeats, spread = (
        np.where(slower, pairs.head(own), pairs.base(own)) for own in (grid.repeats, grid.spread)
    )
    jump_us = np.where(repeats >= MAX_REPEATS, 1.5 * JUMP_US, LARGEST_JUMP_US)
    time_us = np.fmin(pairs.base_us, pairs.head_us)
    shown = np.fmax(_CLEAR_SCORE * spread, 2 * pairs.usual_range)
    is_allowance = (time_us < SHORT_US) & (pairs.noise <= 1.01 * between_processes(grid, time_us))
    return np.where(is_allowance, np.fmax(np.log1p(jump_us / time_us), shown), np.inf)


def _beyond_spikes(cells: Array) -> float:
    """Past the furthest kernel of a bad night: the more so, the more such nights differ."""
    furthest = np.fmax.reduce(np.abs(cells), axis=0, initial=0)
    if not len(furthest):
        return 0.0
    bad = min(furthest.max(), 1.25 * reach(furthest[None])[0])
    return float(1.4 * bad + (bad - np.median(furthest)))


def _beyond_usual_range(pairs: Pairs, past: Past, way: Array) -> Array:
    """The move that takes a kernel past where it has often been, such as its other level."""
    base_off = np.nan_to_num(np.log(pairs.base_us / past.level))
    usual = reach(past.residuals * way[:, None])
    other = np.fmax(usual, reach(-past.residuals * way[:, None])) > 3 * past.noise
    return np.where(other, usual + 3 * pairs.noise - way * base_off, 0)


def _moved_groups(
    pairs: Pairs, moves: Array, past: Past, tail: Tail, steady: Array, smallest: Array
) -> Iterator[tuple[Array, float]]:
    """Kernels that moved one way in greater numbers than noise gives, and the score they need."""
    scores = moves / pairs.noise
    least_move = np.where(np.isnan(past.noise), np.maximum(MIN_GROUP_MOVE, smallest), smallest)
    # Very short kernels tend to settle at their other level together.
    short = (pairs.base_us < SHORT_US) & (not pairs.grid.imported)
    least_move = np.maximum(least_move, short * np.log1p(1.5 * JUMP_US / pairs.base_us))
    large = np.where(np.abs(moves) >= least_move, scores, 0)
    apart = np.where(np.isnan(past.noise) & (large != 0), moves - median(moves[None]), 0)
    groups = sorted(_groups(pairs), key=lambda group: len(group[0]))
    for way in (1, -1):
        # The kernels of a smaller group that moved are no evidence about the rest.
        unexplained = steady.copy()
        for group, tries in groups:
            rows, chance = group[unexplained[group]], FALSE_ALARMS / tries
            if (
                _too_many(way * large[rows], past.scores[rows], tail, chance)
                or _lopsided(way * apart[rows] / pairs.noise[rows]) < chance
            ) and (own := way * scores[rows] > 0).any():
                unexplained[rows] = False
                yield rows[own], _member_score(way * scores[rows], tail)


def _too_many(scores: Array, past_scores: Array, tail: Tail, chance: float) -> bool:
    """Whether for some count, that many reach a score that neither chance nor a bad night gives."""
    counts = _COUNTS[len(scores) >= _COUNTS]
    reached = -np.sort(-scores)[counts - 1]
    rare = betaincinv(counts, len(scores) - counts + 1, chance / np.clip(len(counts), 1, 3))
    # Kernels share their bad nights, so they are not independent samples.
    nightly = np.fmax(*(-np.sort(way * past_scores, axis=0)[counts - 1] for way in (1, -1)))
    needed = np.fmax(MIN_GROUP_SCORE, GROUP_MARGIN * reach(nightly))
    return bool(((reached >= needed) & (tail.chance(reached) <= rare)).any())


def _lopsided(scores: Array) -> float:
    """The chance that so many of the furthest are above 0: noise of any shape goes both ways."""
    furthest = scores[np.abs(scores) >= MIN_GROUP_SCORE]
    above = np.cumsum(furthest[np.argsort(-np.abs(furthest))] > 0)
    return float(bdtrc(above - 1, np.arange(len(above)) + 1, 0.5).min(initial=1))


def _member_score(scores: Array, tail: Tail) -> float:
    """In a group that moved, the score from which a member has more likely moved than not.

    Those that did not move are counted by their mirror image, so where all moved, little is needed.
    """
    unmoved = min(2 * (scores <= 0).sum() + 1, len(scores))
    ordered = -np.sort(-scores[scores > 0])
    mirrored = np.searchsorted(np.sort(scores), -ordered)
    false = np.minimum(unmoved * tail.chance(ordered), mirrored + 1)
    gain = np.arange(len(ordered)) - (1 + _MISSES_PER_FALSE_MEMBER) * false
    last = int(gain.argmax())
    # One or two that moved far less than the rest, and no further than noise does, are noise.
    apart = (-np.diff(ordered) > _GAP) & (ordered[1:] < _CLEAR_SCORE)
    last = min([last, *np.flatnonzero(apart & (gain[:-1] > gain[last] - 2.5)).tolist()])
    return float(ordered[last] + np.append(ordered, 0)[last + 1]) / 2


def _groups(pairs: Pairs) -> Iterator[tuple[Array, int]]:
    """Each with the number of groups like it: all that may have changed; each backend's ops and
    types; and whatever rule fits the kernels that seem to have moved.
    """
    grid, timed, scores = pairs.grid, np.flatnonzero(pairs.timed), pairs.move / pairs.noise
    yield timed[~pairs.unchanged[timed]], 2
    families = members(grid.families[timed])
    ops = members(grid.kernels.groupby(["backend", "op"]).ngroup().to_numpy()[timed])
    tries = 2 * (len(families) + len(ops))
    yield from ((timed[rows], tries) for rows in (*families, *ops))
    for rows in ops:
        among = np.zeros(len(scores), bool)
        among[timed[rows]] = True
        for way in (1, -1):
            if (rule := grid.traits.rule(among & (way * scores > 2), among)).conditions:
                yield np.flatnonzero(rule.kernels), tries * _RULES_TRIED
