"""How much evidence a step needs: much if it is alone, little with new code or with its family.

The evidence required is about the log of the odds against a step, before the series' own times
are looked at. A family is the series of one `Timings.group`.
"""

import numpy as np

from kernwatch.analysis.arrays import Array, Packing
from kernwatch.analysis.detect.types import Inputs

ALONE = 3.5
FEWEST = 200
RAREST = 0.01
"""A series' code counts as changing on at least this share of nights."""
FIRST_ROUND = 0.8
FIRST_WITH_CODE = 1.5
"""The first round asks for less, so that weak steps which a family shares are found."""
CHANCE = 1
OPPOSITE = 0.2
"""What a sibling counts for that stepped the other way: one commit may do both."""


def required_alone(series: int) -> float:
    """What a step needs with nothing else for it. It is one of so many a night that might be."""
    return ALONE + float(np.log(max(series, FEWEST)))


class Priors:
    """The evidence required in each cell. It starts low, and then learns from each fit."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        count = np.count_nonzero(~np.isnan(inputs.logs), axis=1)
        rate = inputs.new_code.sum(axis=1) / np.maximum(count - 1, 1)
        alone = required_alone(len(count))
        # Code that is always new says nothing.
        rebuilt = max(np.count_nonzero(rate), FEWEST) * np.maximum(rate, RAREST)
        with_code = np.where(2 * rate > 1, alone + np.log(rate.clip(0.5)), ALONE + np.log(rebuilt))
        self._settled = np.full(len(count), alone), with_code
        first = np.where(2 * rate > 1, FIRST_ROUND * with_code, FIRST_WITH_CODE)
        self._alone = FIRST_ROUND * self._settled[0], first
        self._families = [np.empty((3, 0))] * 2

    def learn(self, steps: Array, noise: Array) -> None:
        """`steps` has the size of each fitted step, and 0 in the other cells."""
        self._alone, inputs = self._settled, self._inputs
        row, night = np.nonzero(steps)
        sizes, family = steps[row, night], np.unique(inputs.group, return_inverse=True)[1]
        # What new code did says nothing about code that is not new.
        shape = len(steps) + 1, steps.shape[1] + 1, 2
        kinds = np.ravel_multi_index((family[row], night, inputs.new_code[row, night]), shape)
        kinds, of_step, counts = np.unique(kinds, return_inverse=True, return_counts=True)
        families, nights, new = np.unravel_index(kinds, shape)
        ups = np.bincount(of_step[sizes > 0], minlength=len(kinds))
        typical = _medians(np.abs(sizes), of_step, counts)
        # One cell for each series of each family that stepped together.
        event, row = _members(family, families, np.flatnonzero(counts > CHANCE))
        alike = new[event] == inputs.new_code[row, nights[event]]
        event, row = event[alike], row[alike]
        night = nights[event]
        measured = np.bincount(event, np.isfinite(inputs.logs[row, night]))[event]
        # Where the family moved far, a move that the noise could hide is not likely.
        odds = np.maximum(typical[event] / noise[row], 1) * measured
        # A series is not its own sibling, and one other step on a night is chance.
        up = ups[event] - (steps[row, night] > 0)
        down = (counts - ups)[event] - (steps[row, night] < 0)
        self._families = []
        for others in (up + OPPOSITE * down - CHANCE, down + OPPOSITE * up - CHANCE):
            own = others > 1e-3
            self._families.append(np.stack([row[own], night[own], np.log(odds[own] / others[own])]))

    def required(self, rows: slice, packing: Packing) -> list[Array]:
        """For the packed cells of `rows`: what a step up needs, and a step down."""
        new_code = packing.pack(self._inputs.new_code[rows], False)
        plain, with_code = (part[rows, None].astype(np.float32) for part in self._alone)
        result = []
        for family in self._families:
            row, night, needed = family[:, (family[0] >= rows.start) & (family[0] < rows.stop)]
            row = row.astype(int) - rows.start
            required = np.where(new_code, with_code, plain)
            cell = packing.next_cell(row, night.astype(int)).clip(max=required.shape[1] - 1)
            np.minimum.at(required, (row, cell), needed.astype(np.float32))
            result.append(required)
        return result


def _medians(values: Array, label: Array, counts: Array) -> Array:
    """For each label from 0 on, which has `counts` of the values."""
    ordered, starts = values[np.lexsort((values, label))], counts.cumsum() - counts
    return np.asarray((ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2)


def _members(of_row: Array, of_event: Array, events: Array) -> tuple[Array, Array]:
    """Each pair of one of `events` and a row that has the same family."""
    sizes, families = np.bincount(of_row), of_event[events]
    counts, starts = sizes[families], (sizes.cumsum() - sizes)[families]
    places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.repeat(events, counts), np.argsort(of_row, kind="stable")[places]
