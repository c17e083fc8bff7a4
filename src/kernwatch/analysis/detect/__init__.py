"""Finds the nights on which kernels changed speed. docs/reference/thresholds.md states the rule."""

import math
from collections.abc import Iterator

import numpy as np

from kernwatch.analysis.arrays import Array, Packing, members
from kernwatch.analysis.detect.drifts import Move, added_up, leaning, with_drifts, with_landings
from kernwatch.analysis.detect.evidence import Fit, SeriesBlock, Steps, is_confirmed
from kernwatch.analysis.detect.large import by_family, latest_moves, split_at_gaps
from kernwatch.analysis.detect.noise import Noise, arrange, pool_offsets
from kernwatch.analysis.detect.priors import required_alone
from kernwatch.analysis.detect.rounds import Rounds
from kernwatch.analysis.detect.shifts import (
    apart_from,
    describe_shifts,
    describe_swaps,
    take_out_shifts,
)
from kernwatch.analysis.detect.types import Change, Detection, Timings, prepare
from kernwatch.model.alert_settings import AlertSettings

STAIRS_NOISE = 1.3
"""Noise around the levels of over this many times that between nights may be a drift's stairs."""


def detect(history: Timings, min_change: float | Array = AlertSettings.min_change) -> Detection:
    """Finds the changes in a history. The answer depends on nothing but the arguments.

    `min_change` may have an entry for each series.
    """
    inputs = prepare(history)
    logs = inputs.logs
    if not logs.size:
        return Detection((), (), np.full(len(logs), np.nan), logs, np.zeros(len(logs), bool))
    smallest = np.broadcast_to(np.log1p(min_change), len(logs))
    machines = arrange(inputs)
    if len(pooled := machines.pooled):
        logs[pooled] -= pool_offsets(logs[pooled], inputs.machine[pooled], None)
    estimator = Noise(inputs)
    cohorts = [
        take_out_shifts(inputs, rows, machines.swaps, estimator.first_guess)
        for rows in machines.cohorts
    ]
    rounds = Rounds(inputs, machines, estimator, cohorts)
    rounds.learn()
    rounds.learn(fold=True)
    unstable = np.ptp(rounds.folds, axis=1) > smallest
    logs -= rounds.folds
    noise = np.maximum(estimator.around(logs, rounds.levels), rounds.noise)

    changes: list[Change] = []
    # Large moves are judged without the bad spells. Fast nights stay, to show how low times go.
    for cohort in cohorts:
        logs[cohort.rows] -= cohort.offsets.clip(0)
    rare_code = 2 * inputs.new_code.sum(axis=1) < estimator.count
    blamed = inputs.canaries_held | inputs.rebuilds(np.arange(len(logs)))
    for rows, packing, block, fit in rounds.fit():
        raw = packing.pack(logs[rows])
        rebuilt = packing.pack(inputs.new_code[rows] & blamed, False)
        own = np.minimum(noise[rows], estimator.first_guess[rows])
        split = split_at_gaps(raw, block, fit, rebuilt, own, smallest[rows])
        noise[rows][split] = own[split]
        block.weights[:] *= np.maximum(noise[rows] / own / STAIRS_NOISE, 1)[:, None]
        moves = _moves(raw, block, fit, required_alone(len(logs)), rare_code[rows], smallest[rows])
        _add_latest(moves, raw, block, fit, noise[rows], smallest[rows])
        rounds.levels[rows] = packing.unpack(fit.levels)
        changes += _changes(moves, rows.start, packing, inputs.centre, noise)
    levels = rounds.levels
    del rounds

    shifts = [
        shift
        for cohort in cohorts
        for shift in describe_shifts(cohort, levels, inputs, noise, smallest)
    ]
    shifts += describe_swaps(machines.swaps, levels, inputs, noise)
    levels += inputs.centre[:, None]
    with np.errstate(over="ignore"):
        np.exp(levels, out=levels)
    return Detection(
        changes=tuple(apart_from(cohorts, by_family(changes, inputs), smallest)),
        shifts=tuple(sorted(shifts, key=lambda shift: shift.position)),
        noise=np.where(estimator.count > 0, noise, np.nan),
        levels=levels,
        unstable=unstable,
    )


def _moves(
    raw: Array, block: SeriesBlock, fit: Fit, alone: float, rare_code: Array, smallest: Array
) -> dict[int, list[Move]]:
    """The steps and drifts to report, by row."""
    steps = Steps.of(fit.starts, block.count, block.swaps)
    row, at = steps.row, steps.at
    numbers = fit.levels[row, at - 1], fit.levels[row, at], fit.evidence[row, at]
    leans = leaning(steps, block, fit.levels)
    confirmed = is_confirmed(block, fit, steps, alone, rare_code)
    spans = steps.left, at, steps.right
    columns = (column.tolist() for column in (*spans, *numbers, confirmed, leans))
    every = [Move(*fields) for fields in zip(*columns, strict=True)]
    moves = {}
    for own in members(row):
        index = int(row[own[0]])
        kept = [every[step] for step in own]
        values, weights, levels = block.values[index], block.weights[index], fit.levels[index]
        kept = with_drifts(kept, np.stack([values, raw[index]]), weights, levels)
        kept = with_landings(kept, values, weights, levels)
        moves[index] = added_up(kept, smallest[index])
    return moves


def _add_latest(
    moves: dict[int, list[Move]],
    raw: Array,
    block: SeriesBlock,
    fit: Fit,
    noise: Array,
    smallest: Array,
) -> None:
    """Adds the unconfirmed moves. They are judged on raw times, as the night may be an event."""
    settled = raw.shape[1] - 1 - fit.starts[:, ::-1].argmax(axis=1)
    for row, move in latest_moves(raw, block.count, settled, noise, smallest).items():
        moves.setdefault(row, []).append(move)
        if np.ptp(fit.levels[row, move.left : move.at]) == 0:
            fit.levels[row, move.left : move.at] = move.before
        fit.levels[row, move.at :] = move.after


def _changes(
    moves: dict[int, list[Move]], first_row: int, packing: Packing, centre: Array, noise: Array
) -> Iterator[Change]:
    nights = packing.nights()
    for row in sorted(moves):
        series = first_row + row
        for move in moves[row]:
            yield Change(
                series=series,
                position=int(nights[row, move.at]),
                previous=int(nights[row, move.at - 1]),
                end=None if move.end is None else int(nights[row, move.end]),
                before=math.exp(centre[series] + move.before),
                after=math.exp(centre[series] + move.after),
                noise=float(noise[series]),
                evidence=move.evidence,
                confirmed=move.confirmed,
            )
