"""How much evidence a step needs: much if it is alone, little with new code or with its family.

The evidence required is about the log of the odds against a step, before the series' own times
are looked at. A family is the series of one `Timings.group`.
"""

import numpy as np

from kernwatch.analysis.arrays import Array, Packing, median, members
from kernwatch.analysis.detect.types import Inputs

ALONE = 4.0
FEWEST = 200
RAREST = 0.01
"""A series' code counts as changing on at least this share of nights."""
FIRST_ROUND = 0.8
FIRST_WITH_CODE = 1.5
"""The first round asks for less, so that weak steps which a family shares are found."""
CHANCE = 1


class Priors:
    """The evidence required in each cell. It starts low, and then learns from each fit."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        count = np.count_nonzero(~np.isnan(inputs.logs), axis=1)
        rate = inputs.new_code.sum(axis=1) / np.maximum(count - 1, 1)
        # A step is one of so many a night that might be. Code that is always new says nothing.
        alone = ALONE + np.log(max(len(count), FEWEST))
        rebuilt = max(np.count_nonzero(rate), FEWEST) * np.maximum(rate, RAREST)
        with_code = np.where(2 * rate > 1, alone + np.log(rate.clip(0.5)), ALONE + np.log(rebuilt))
        self._settled = np.full(len(count), alone), with_code
        first = np.where(2 * rate > 1, FIRST_ROUND * with_code, FIRST_WITH_CODE)
        self._alone = FIRST_ROUND * self._settled[0], first
        self._families = [np.empty((3, 0))] * 2

    def learn(self, steps: Array, noise: Array) -> None:
        """`steps` has the size of each fitted step, and 0 in the other cells."""
        self._alone = self._settled
        self._families = [self._with_family(way * steps, noise) for way in (1, -1)]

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

    def _with_family(self, sizes: Array, noise: Array) -> Array:
        """The row, the night and the evidence required, of each cell whose family stepped.

        What new code did says nothing about code that is not new.
        """
        found, stepped = [np.empty((3, 0))], sizes > 0
        for rows in members(self._inputs.group):
            nights = np.flatnonzero(stepped[rows].sum(axis=0) > CHANCE)
            cells = np.ix_(rows, nights)
            own, new = stepped[cells], self._inputs.new_code[cells]
            measured = ~np.isnan(self._inputs.logs[cells])
            steps, size = (
                np.where(new, (part & new).sum(axis=0), (part & ~new).sum(axis=0))
                for part in (own, measured)
            )
            # A series is not its own sibling, and one other step on a night is chance.
            others = steps - own - CHANCE
            row, night = np.nonzero(others > 0)
            share = others[row, night] / size[row, night]
            # Where the family moved far, a move that the noise could hide is not likely.
            typical = median(np.where(own, sizes[cells], np.nan).T)[night] / noise[rows[row]]
            required = np.log(np.maximum(typical, 1) / share)
            found.append(np.stack([rows[row], nights[night], required]))
        return np.hstack(found)
