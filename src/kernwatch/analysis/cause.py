"""Why kernels moved, alone and in groups. Comparisons and alerts share it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.differences import Difference, Stats
from kernwatch.analysis.grid import BUILT, NOT_RUN, OK, STATES
from kernwatch.analysis.machine import MachineEvidence, MachineMove
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.run_noise import has_short_history, stated_noise
from kernwatch.analysis.traits import Subject
from kernwatch.model.alert import VERDICTS
from kernwatch.model.metric import TIME, Metric

CARDS_DIFFER = float(np.log(1.25))
"""How far one kernel's time may differ between two cards of a model, beyond the common move."""
EXCUSES = ("machine", "noise")


@dataclass(frozen=True)
class MetricMove:
    """What the median kernel of a group did, in the metric's unit."""

    metric: Metric
    base: float
    head: float
    threshold: float
    # Its time at the head, or 0.
    time_us: float
    # Whether the cause `machine` rests only on a change of host.
    on_other_host: bool


@dataclass(frozen=True, kw_only=True)
class ChangeGroup:
    """Kernels that moved the same way, or broke the same way, for one cause."""

    verdict: str
    cause: str
    subject: Subject
    kernel_count: int
    same_code_count: int
    # The statistics on both sides of each kernel with new code, where that is the cause.
    code_stats: list[tuple[Stats, Stats]]
    differences: list[Difference]
    # Those of the differences that may be the cause, other than through the commits.
    suspects: list[Difference]
    new_commit: bool
    device: str = ""
    # Of kernels that the head ran with no reference.
    no_reference_count: int = 0
    # Where another metric than the time moved. Of the rest, it has only `ratio` and the time lost.
    metric: MetricMove | None = None

    # Of `slower` and `faster`: the median ratio and the furthest, the usual noise, and the sums.
    ratio: float | None = None
    furthest_ratio: float = 1.0
    noise: float = 0.0
    short_history: bool = False
    base_us: float = 0.0
    time_lost_us: float = 0.0
    machine_moved: list[MachineEvidence] = field(default_factory=list)
    machine_held: MachineEvidence | None = None
    # The microseconds that every launch gained, where that is all that happened.
    overhead_us: float = 0.0
    # Of `worse`: see `differences.fault_of`.
    fault: str = ""
    # Of `broken` and `fixed`: the failure's status, and how many kernels gave each reason.
    status: str = ""
    reasons: Counter[str] = field(default_factory=Counter)

    @property
    def metric_name(self) -> str:
        return (self.metric.metric if self.metric else TIME).name

    @property
    def blames_commits(self) -> bool:
        own = any(difference.own for difference in self.differences)
        return self.new_commit and not is_excused(self.cause) and (own or not self.suspects)

    @property
    def rank(self) -> tuple[int, bool, float]:
        return VERDICTS.index(self.verdict), is_excused(self.cause), -abs(self.time_lost_us)


def is_excused(cause: str) -> bool:
    return cause in EXCUSES


def causes_of(
    pairs: Pairs, moved: Array, lasting: Array, threshold: Array, machine: MachineMove
) -> Array:
    """A cause for each series. `lasting` marks the moves that more than one run has shown."""
    grid, expected = pairs.grid, machine.expected
    beyond = np.abs(pairs.move) - np.abs(expected)
    explained = (pairs.move * expected > 0) & (
        beyond <= np.maximum(np.abs(expected) / 2, threshold)
    )
    new_card = pairs.differs(grid.card)
    explained |= new_card & ~pairs.new_code & (beyond <= CARDS_DIFFER)
    family = grid.families * 2 + (pairs.move > 0)
    siblings = np.bincount(family, moved & pairs.same_code, minlength=1)[family]
    outside = lasting | (~grid.jittery & ((siblings >= 3) | new_card | pairs.differs(grid.setup)))
    return np.select(
        [~moved, explained, pairs.new_code, ~pairs.same_code, outside],
        ["noise", "machine", "code", "unknown", "machine"],
        "noise",
    )


def failure_causes(pairs: Pairs) -> Array:
    """A kernel that did not build has no hash, so its toolchain, source and flags decide."""
    grid = pairs.grid
    edited = pairs.differs(grid.source) | pairs.differs(grid.flags)
    statuses = pairs.base(grid.status), pairs.head(grid.status)
    unbuilt = np.any([status == STATES.index("build_failed") for status in statuses], axis=0)
    code = pairs.new_code | (~pairs.same_code & (edited | (unbuilt & pairs.differs(grid.setup))))
    return np.where(code, "code", "unknown")


def groups_of(pairs: Pairs, rows: Array, verdicts: Array, causes: Array) -> Iterator[Array]:
    """One group for each verdict and cause. Only the machine and noise span backends."""
    status = pairs.head(pairs.grid.status)
    groups: dict[tuple[object, ...], list[int]] = {}
    for row in rows.tolist():
        backend = None if is_excused(causes[row]) else pairs.grid.backends[row]
        failure = status[row] if verdicts[row] == "broken" else pairs.faults[row]
        groups.setdefault((verdicts[row], causes[row], backend, failure), []).append(row)
    return (np.array(group) for group in groups.values())


def bare_group(pairs: Pairs, rows: Array, verdict: str, cause: str, among: Array) -> ChangeGroup:
    """`among` marks the kernels that could have done the same."""
    grid, moved = pairs.grid, np.zeros(len(among), bool)
    moved[rows] = True
    commits, differences = grid.points["commit"].to_numpy(), pairs.differences(rows)
    return ChangeGroup(
        verdict=verdict,
        cause=cause,
        subject=grid.traits.subject(moved, among),
        kernel_count=len(rows),
        same_code_count=int(pairs.same_code[rows].sum()),
        code_stats=pairs.code_stats(rows[pairs.new_code[rows]]) if cause == "code" else [],
        differences=differences,
        suspects=suspects_of(differences, cause),
        no_reference_count=pairs.checked[rows].tolist().count(False),
        new_commit=bool(
            np.mean(commits[pairs.base_at[rows]] != commits[pairs.head_at[rows]]) > 0.5
        ),
    )


def change_group(
    pairs: Pairs, rows: Array, verdict: str, cause: str, machine: MachineMove, among: Array
) -> ChangeGroup:
    grid, group = pairs.grid, bare_group(pairs, rows, verdict, cause, among)
    if verdict in ("slower", "faster"):
        return _with_times(group, pairs, rows, machine)
    if verdict == "worse":
        return replace(group, fault=pairs.faults[rows[0]])
    side = pairs.head if verdict == "broken" else pairs.base
    status = next((s for s in side(grid.status)[rows] if s not in (OK, BUILT, NOT_RUN)), NOT_RUN)
    reasons = Counter(grid.names[code] for code in side(grid.reason)[rows].tolist() if code)
    return replace(group, status=STATES[status], reasons=reasons)


def suspects_of(differences: list[Difference], cause: str) -> list[Difference]:
    """The machine cannot change the code, and the project's compiler may rename its flags."""
    new_own_tool = any(part.own and part.kind == "tool" for part in differences)
    return [
        part
        for part in differences
        if not part.own
        and not (part.of_machine and cause == "code")
        and not (part.kind == "flags" and new_own_tool)
    ]


def _with_times(group: ChangeGroup, pairs: Pairs, rows: Array, machine: MachineMove) -> ChangeGroup:
    moves, backends = pairs.move[rows], group.subject.backends
    added = np.array([machine.overheads.get(backend, 0) for backend in backends])
    only_overhead = group.cause == "machine" and (added * np.median(moves) > 0).all()
    return replace(
        group,
        ratio=float(np.exp(np.median(moves))),
        furthest_ratio=float(np.exp(moves[np.abs(moves).argmax()])),
        noise=float(np.median(stated_noise(pairs)[rows])),
        short_history=bool(has_short_history(pairs)[rows].mean() > 0.5),
        base_us=float(pairs.base_us[rows].sum()),
        time_lost_us=float((pairs.head_us - pairs.base_us)[rows].sum()),
        machine_moved=[machine.evidence[name] for name in backends if name in machine.evidence],
        machine_held=machine.held,
        overhead_us=float(np.median(added)) if only_overhead else 0.0,
    )


def row_table(
    pairs: Pairs, rows: Array, verdicts: Array | str, causes: Array | str, threshold: Array
) -> pd.DataFrame:
    """The columns that comparisons and alerts share, indexed by series."""
    grid, timed = pairs.grid, pairs.timed[rows]
    base, head = pairs.base(grid.reason)[rows], pairs.head(grid.reason)[rows]
    reasons = np.where(timed, 0, np.where(head > 0, head, base))
    kernels, changed, faults = grid.kernels.iloc[rows], rows[pairs.new_code[rows]], pairs.faults
    stats = dict(zip(changed.tolist(), pairs.code_stats(changed), strict=True))
    base_stats = pairs.base(grid.stats)
    columns = {
        "clock": _objects([clock or None for clock in kernels["clock"].tolist()], rows),
        "checked": _objects(pairs.checked[rows].tolist(), rows),
        "base_us": pairs.base_us[rows],
        "head_us": pairs.head_us[rows],
        "ratio": pairs.head_us[rows] / pairs.base_us[rows],
        "verdict": verdicts,
        "cause": causes,
        "noise": np.where(timed, stated_noise(pairs)[rows], np.nan),
        "short_history": timed & has_short_history(pairs)[rows],
        "threshold": np.where(timed, np.expm1(np.minimum(threshold[rows], 10)), np.nan),
        "reason": _objects([grid.names.get(code) for code in reasons.tolist()], rows),
        # Where the code changed, its statistics on both sides.
        "code_stats": _objects([stats.get(row) for row in rows.tolist()], rows),
        # Where it got worse, how, and the JSON of the statistics that it had before.
        "worse_code": _objects([fault or None for fault in faults[rows]], rows),
        "base_codegen": _objects(
            [grid.stats_text(base_stats[row]) if faults[row] else None for row in rows], rows
        ),
    }
    kept = {name: kernels[name] for name in kernels.columns}
    return pd.DataFrame(kept | columns, index=kernels.index)


def _objects(values: list[object], rows: Array) -> pd.Series:
    """With None where there is none, which pandas would otherwise turn into NaN."""
    return pd.Series(values, rows, object)
