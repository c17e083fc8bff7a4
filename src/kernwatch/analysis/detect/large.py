"""Large moves with too few nights on one side to fit a level. They are judged on raw times."""

import math
import statistics
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np

from kernwatch.analysis.arrays import Array, filled, median, median_of_three, quantile, window
from kernwatch.analysis.detect.drifts import Move
from kernwatch.analysis.detect.evidence import LONG_RUN, REACH, Fit, SeriesBlock
from kernwatch.analysis.detect.levels import MIN_RUN, NEW_CODE_RUN, cost
from kernwatch.analysis.detect.noise import LARGE_MOVE
from kernwatch.analysis.detect.types import Change, Inputs

MAX_NIGHTS = 5
MIN_SIBLINGS = 3
BASELINE = 30
MIN_LATEST_SCORE = 5.0
MIN_SIZE = float(np.log(1.05))
LASTING_SCORE = 3.5
"""In units of noise, how far one night must move, and how far several must."""
BEYOND = 2.0
"""By how many times its noise a series must pass the far end of where it has often been."""


def latest_moves(
    logs: Array, count: Array, settled: Array, noise: Array, smallest: Array
) -> dict[int, Move]:
    """By row, the longest run of latest measurements that all left the level begun at `settled`."""
    moves = {}
    for length in range(1, MAX_NIGHTS + 1):
        at = count - length
        score = MIN_LATEST_SCORE if length == 1 else LASTING_SCORE
        limit = np.maximum(score * noise, np.maximum(MIN_SIZE, smallest))
        earlier = window(logs, np.maximum(settled, at - BASELINE), at, BASELINE)
        recent = window(logs, at, count, length)
        before, after = median(earlier), median(recent)
        low, high = -quantile(-earlier, 0.9, lower=True), quantile(earlier, 0.9, lower=True)
        slower = recent.min(axis=1) > np.maximum(before + limit, high + BEYOND * noise)
        faster = recent.max(axis=1) < np.minimum(before - limit, low - BEYOND * noise)
        # A return from one bad night is no improvement, even if little else came before.
        seen = at - settled
        faster &= (seen >= MAX_NIGHTS) | (recent.max(axis=1) < quantile(earlier, 0) - limit)
        faster &= (seen > 1) | (length == 1)
        slower &= (seen >= 3) | (recent.min(axis=1) > quantile(earlier, 1) + limit)
        evidence = cost((recent - before[:, None]) / noise[:, None]).sum(axis=1)
        for row in np.flatnonzero(slower | faster).tolist():
            span = int(settled[row]), int(at[row]), int(count[row])
            levels = float(before[row]), float(after[row])
            moves[row] = Move(*span, *levels, float(evidence[row]), confirmed=False)
    return moves


def by_family(changes: list[Change], inputs: Inputs) -> list[Change]:
    """Revises which changes are confirmed by what the other series did on their night.

    A large move with new code that siblings share needs no more than to last. A step after the
    first night, in several families and with no new code, may only show that night to be odd.
    A large slowdown of one family then is real, though its first night counts among the outliers.
    """
    measured = ~np.isnan(inputs.logs)
    first, families, openings = measured.argmax(axis=1), defaultdict(list), defaultdict(list)
    for index, change in enumerate(changes):
        row, night = change.series, change.position
        if not inputs.new_code[row, night]:
            if change.previous == first[row] and change.end is None:
                openings[night].append(index)
        elif not inputs.canaries_moved[night] and abs(math.log(change.ratio)) >= MIN_SIZE:
            families[inputs.group[row], night, change.ratio > 1].append(index)
    result = list(changes)
    for index in (i for family in families.values() if len(family) >= MIN_SIBLINGS for i in family):
        if measured[changes[index].series, changes[index].position :].sum() >= NEW_CODE_RUN:
            result[index] = replace(changes[index], confirmed=True)
    for opening in openings.values():
        if len({inputs.group[changes[index].series] for index in opening}) > 1:
            for index in opening:
                result[index] = replace(changes[index], confirmed=False)
        elif len(opening) >= MIN_SIBLINGS and _others_held(inputs, changes[opening[0]]):
            for index in (i for i in opening if math.log(changes[i].ratio) >= LARGE_MOVE):
                if measured[changes[index].series, changes[index].position :].sum() >= MIN_RUN:
                    result[index] = replace(changes[index], confirmed=True)
    return result


def _others_held(inputs: Inputs, change: Change) -> bool:
    jumps = np.abs(inputs.logs[:, change.position] - inputs.logs[:, change.previous])
    others = inputs.group != inputs.group[change.series]
    return bool(np.count_nonzero(jumps[others] >= LARGE_MOVE) < MIN_SIBLINGS)


def split_at_gaps(
    logs: Array, block: SeriesBlock, fit: Fit, rebuilt: Array, noise: Array, smallest: Array
) -> list[int]:
    """Adds to `fit` the large steps that all nights on both sides show, and returns their rows.

    The fit misses them if a level is too brief, as in a young series or on a flight of stairs.
    """
    limit = np.maximum(LASTING_SCORE * noise, np.maximum(LARGE_MOVE, smallest))
    gaps = _gaps(logs, fit.starts)
    rows = np.flatnonzero((gaps > limit[:, None] / 2).any(axis=1)).tolist()
    split = []
    for row in rows:
        own = row, slice(block.count[row])
        series = Fit(fit.starts[own], fit.levels[own], fit.evidence[own], fit.margin[own])
        if _split(
            logs[own], series, gaps[own], block.swaps[own], rebuilt[own], noise[row], limit[row]
        ):
            block.values[own] = logs[own]
            split.append(row)
    return split


def _gaps(logs: Array, starts: Array) -> Array:
    """How far the rest of each cell's level stays clear of all its earlier nights."""
    # Each level is lifted over those before it, so that one pass restarts at each.
    lift = starts.cumsum(axis=1, dtype=np.float32) * np.ptp(filled(logs), axis=1, keepdims=True)
    gaps = np.zeros_like(logs)
    for lifted in (lift + logs, lift - logs):
        lowest = np.fmin.accumulate(lifted[:, :0:-1], axis=1)[:, ::-1]
        np.fmax(gaps[:, 1:], lowest - np.fmax.accumulate(lifted[:, :-1], axis=1), out=gaps[:, 1:])
    return gaps * ~starts


def _split(
    logs: Array, fit: Fit, gaps: Array, swaps: Array, rebuilt: Array, noise: float, limit: float
) -> bool:
    """For one series. A level of a night or two must be unlike the series' spikes."""
    bounds = [*np.flatnonzero(fit.starts | (gaps > limit / 2)).tolist(), len(logs)]
    spikes = logs[1:-1] - median_of_three(logs[:-2], logs[1:-1], logs[2:])
    old, times = fit.starts.copy(), logs.tolist()
    for left, at, right in zip(bounds, bounds[1:], bounds[2:], strict=False):
        if old[at]:
            continue
        before, after = (statistics.median(own) for own in (times[left:at], times[at:right]))
        size = after - before
        least = max(limit, MIN_LATEST_SCORE * noise) if at == len(logs) - 1 else limit
        if not least < abs(size) < 2 * gaps[at]:
            continue
        brief_before, brief_after = at - left < MIN_RUN, right - at < MIN_RUN
        like = (spikes / size > REACH) & brief_after | (spikes / size < -REACH) & brief_before
        # Bad first nights are no improvement.
        doubted = like.any() or (size < 0 and at < MIN_RUN)
        undoes = (
            brief_before and old[left] and left and (fit.levels[left - 1] - before) / size > 0.5
        )
        undone = brief_after and old[right:][:1].any() and (after - fit.levels[right]) / size > 0.5
        if (doubted and not rebuilt[at]) or undoes or undone:
            continue
        # The fit turned it down, so only time can confirm it where outliers are common.
        fit.starts[at] = True
        fit.margin[at] = np.inf if at > 1 and len(logs) - at >= LONG_RUN else 0
        fit.evidence[at] = cost(np.array([size / noise]))[0] * min(at - left, right - at)
    if (fit.starts == old).all():
        return False
    added = fit.starts & ~old
    bounds = [*np.flatnonzero(fit.starts).tolist(), len(logs)]
    for left, right in pairwise(bounds):
        if added[left : right + 1].any():
            fit.levels[left:right] = np.median(logs[left:right])
    # A step that the fit had put a night off is now left with nothing to show.
    for left, at, right in zip(bounds, bounds[1:], bounds[2:], strict=False):
        beside = added[max(at - 2, 0) : at + 3].any() and old[at] and not swaps[at]
        if beside and abs(fit.levels[at] - fit.levels[at - 1]) < limit:
            fit.starts[at] = False
            fit.levels[left:right] = fit.levels[at - 1 if at - left > right - at else at]
    return True
