"""The detector from end to end."""

import math
from collections.abc import Iterator

import numpy as np

from kernwatch.analysis.detect.arrays import Array, Packing, members
from kernwatch.analysis.detect.drifts import Move, added_up, leaning, with_drifts, with_landings
from kernwatch.analysis.detect.evidence import Block, Fit, Steps
from kernwatch.analysis.detect.inputs import prepare
from kernwatch.analysis.detect.latest import latest_moves
from kernwatch.analysis.detect.machines import arrange, pool_offsets
from kernwatch.analysis.detect.noise import Noise
from kernwatch.analysis.detect.rounds import Rounds
from kernwatch.analysis.detect.shift_reports import apart_from, describe_shift, describe_swaps
from kernwatch.analysis.detect.shifts import take_out_shifts
from kernwatch.analysis.detect.types import Change, Detection, History, Settings


def detect(history: History, settings: Settings | None = None) -> Detection:
    """Finds the changes in a history. The answer depends on nothing but the arguments."""
    inputs = prepare(history)
    logs = inputs.logs
    if not logs.size:
        return Detection((), (), np.full(len(logs), np.nan), logs, np.zeros(len(logs), bool))
    smallest = float(np.log1p((settings or Settings()).min_change))
    machines = arrange(inputs.machine, logs)
    if len(pooled := machines.pooled):
        logs[pooled] -= pool_offsets(logs[pooled], inputs.machine[pooled], None)
    estimator = Noise(logs, inputs.centre, inputs.hint)
    broad = [
        move
        for rows in machines.cohorts
        for move in take_out_shifts(inputs, rows, machines.swaps, estimator.first_guess)
    ]
    rounds = Rounds(inputs, machines, estimator)
    rounds.learn()
    rounds.learn(fold=True)
    unstable = np.ptp(rounds.folds, axis=1) > smallest
    logs -= rounds.folds
    noise = np.maximum(estimator.around(logs, rounds.levels), rounds.noise)

    changes: list[Change] = []
    for rows, packing, block, fit in rounds.fit():
        moves = _moves(block, fit, smallest)
        raw = packing.pack(logs[rows])
        _add_latest(moves, raw, block, fit, noise[rows], smallest)
        rounds.levels[rows] = packing.unpack(fit.levels)
        changes += _changes(moves, rows.start, packing, inputs.centre, noise)
    levels = rounds.levels
    del rounds

    alike = [move for move in broad if move.alike]
    for move in alike:
        levels[move.rows, move.night :] += move.size
    shifts = [
        describe_shift(move, alike, inputs, noise)
        for move in broad
        if (move.alike or move.undone) and abs(move.size) >= smallest
    ]
    shifts += describe_swaps(machines.swaps, levels, inputs, noise)
    levels += inputs.centre[:, None]
    with np.errstate(over="ignore"):
        np.exp(levels, out=levels)
    return Detection(
        changes=tuple(apart_from(broad, changes, smallest)),
        shifts=tuple(sorted(shifts, key=lambda shift: shift.position)),
        noise=np.where(estimator.count > 0, noise, np.nan),
        levels=levels,
        unstable=unstable,
    )


def _moves(block: Block, fit: Fit, smallest: float) -> dict[int, list[Move]]:
    """The steps and drifts worth telling, by row."""
    steps = Steps.of(fit.starts, block.count, block.swaps)
    row, at = steps.row, steps.at
    numbers = fit.levels[row, at - 1], fit.levels[row, at], fit.evidence[row, at]
    leans = leaning(steps, block, fit.levels)
    columns = (column.tolist() for column in (steps.left, at, steps.right, *numbers, leans))
    every = [Move(*fields) for fields in zip(*columns, strict=True)]
    moves = {}
    for own in members(row):
        index = int(row[own[0]])
        kept = [every[step] for step in own]
        for refine in (with_drifts, with_landings):
            kept = refine(kept, block.values[index], block.weights[index], fit.levels[index])
        moves[index] = added_up(kept, smallest)
    return moves


def _add_latest(
    moves: dict[int, list[Move]], raw: Array, block: Block, fit: Fit, noise: Array, smallest: float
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
