"""Comparing the two runs that `ab` stored."""

from dataclasses import dataclass, replace

from kernwatch.analysis.grid import KERNEL
from kernwatch.history.baselines import Match, Matched
from kernwatch.history.compare import (
    MatchData,
    load_matches,
    with_partners,
)
from kernwatch.model.selection import Selection
from kernwatch.store.ab import AbSides, read_ab_sides
from kernwatch.store.database import Connection


@dataclass(frozen=True)
class AbData:
    sides: AbSides
    matched: Matched
    data: MatchData


def load_ab(connection: Connection, matched: Matched, selection: Selection) -> AbData | None:
    """None unless the two sides are those of one A/B comparison."""
    base, head = matched.matches[0].base, matched.matches[0].head
    if head["pull_request"].isna().any():
        return None
    sides = read_ab_sides(connection, int(head["run_key"].iloc[0]))
    if sides is None or base["run"].tolist() != [sides.base_run]:
        return None
    names = sides.base_run, head["run"].iloc[0]
    compared = replace(matched.sides, kind="ab", names=names)
    matched = Matched(compared, [Match(base, head, head[:0], head[:0])], [])
    (data,) = load_matches(connection, matched, selection)
    kernels = data.sides.kernels[KERNEL]
    keys = dict(zip(kernels.itertuples(index=False, name=None), kernels.index, strict=True))
    pairs = [(keys.get(tuple(pair[:3])), keys.get(tuple(pair[3:]))) for pair in sides.partners]
    found = {old: new for old, new in pairs if old is not None and new is not None}
    return AbData(sides, matched, with_partners(data, list(found), list(found.values())))
