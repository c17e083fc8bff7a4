"""How far the machine moved between two sides, measured by canaries and unchanged kernels."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from kernwatch.analysis import overhead
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import Grid
from kernwatch.analysis.pairs import Pairs

MIN_CONTROLS = 3
AGREE = 0.75
"""The share of kernels that must have moved the same way."""
MOST_STILL = 0.1
"""If more of them held still, the times alone do not excuse a slowdown at the gate."""
SMALLEST = 0.01
CANARY_NOISE, HOST_CANARY_NOISE, LAUNCH_CANARY_NOISE = 0.02, 0.15, 0.1
LONE_CANARY = float(np.log(1.25))
"""The most that one canary excuses when gating, if the other does not follow."""
# Wave compiles with IREE, so one commit can move both.
_COMPILER_OF = {"wave": "iree"}


@dataclass(frozen=True)
class MachineEvidence:
    """Why the machine is taken to have moved, or to have held still."""

    kind: Literal["launch_overhead", "unchanged_kernels", "canaries", "other_backends"]
    ratio: float = 1.0
    overhead_us: float = 0.0
    kernel_count: int = 0
    # Whether some canaries moved further than `ratio`.
    at_least: bool = False
    backends: tuple[str, ...] = ()


@dataclass(frozen=True)
class MachineMove:
    expected: Array
    """For each series, the log ratio that the machine accounts for."""
    evidence: dict[str, MachineEvidence] = field(default_factory=dict)
    """For each backend that it moved."""
    held: MachineEvidence | None = None
    """What shows that the machine held still, if anything does."""
    canary: float = 0.0
    launch_canary: float = 0.0
    """The log ratios of the canaries that work and of the one that only launches, where known."""

    @property
    def overheads(self) -> dict[str, float]:
        """For each backend whose small kernels gained the same microseconds, how many."""
        return {name: own.overhead_us for name, own in self.evidence.items() if own.overhead_us}

    def taken_out_of(self, pairs: Pairs) -> Pairs:
        """As if the machine had held still. A kernel that did not follow it stays as it is."""
        followed = np.abs(pairs.move - self.expected) < np.abs(pairs.move)
        return replace(pairs, head_us=pairs.head_us / np.exp(self.expected * followed))


def canary_ratios(grid: Grid) -> pd.DataFrame:
    """Each run and card of the head over each of the base; NaN across clocks or torch versions."""
    times = grid.card_canaries.dropna(axis=1, how="all")
    point, setup = (times.index.get_level_values(name).to_numpy() for name in ("point", "setup"))
    head, base = np.nonzero((point[:, None] == 1) & (point == 0))
    ratios = times.to_numpy(float)[head] / times.to_numpy(float)[base]
    ratios[setup[head] != setup[base]] = np.nan
    return pd.DataFrame(ratios, columns=times.columns)


def machine_move(pairs: Pairs, canaries: pd.DataFrame, *, gating: bool = False) -> MachineMove:
    """`canaries` are the ratios of the canaries' times. Of several rows, the least moved counts.

    When `gating`, a new runtime is under test and no part of the machine. Nor is anything guessed
    from the moves of kernels that may have changed, if there are canaries.
    """
    backends = pairs.grid.backends
    controls = pairs.timed & (pairs.unchanged if gating else pairs.same_code)
    on_cpu = pairs.grid.on_cpu
    # The launch canary does not predict large kernels.
    working = canaries.drop(columns="launch", errors="ignore")
    largest = _canary_move(working.median(), on_cpu)
    canary = _proven_move(working, on_cpu) if gating else largest
    launch = _shared_move(canaries.filter(["launch"]), 0)
    launch = np.nan if launch is None else launch
    names = np.unique(backends[pairs.timed]).tolist()
    moves = {name: _common_move(pairs, backends == name) for name in names}
    may_guess = {
        name: not gating
        or (canary is None and not pairs.new_runtime[pairs.timed & (backends == name)].any())
        for name in names
    }
    overheads = _overheads(pairs, controls, launch, may_guess)
    expected, evidence = np.zeros(len(backends)), {}
    for name in names:
        own = pairs.timed & (backends == name)
        unchanged = _controls_of(controls, own)
        if added_us := overheads.get(name):
            expected[own] = overhead.added(added_us, pairs.base_us[own])
            evidence[name] = MachineEvidence("launch_overhead", overhead_us=added_us)
            continue
        if unchanged.sum() >= MIN_CONTROLS:
            move = _common_move(pairs, unchanged)
            why = MachineEvidence("unchanged_kernels", kernel_count=int(unchanged.sum()))
        elif canary:
            further = abs(largest or 0) - abs(canary) > CANARY_NOISE
            move, why = canary, MachineEvidence("canaries", at_least=further)
        else:
            move = _with_others(pairs, name, moves) if may_guess[name] else 0.0
            move *= not (gating and _held_still(pairs, move) > MOST_STILL)
            together = tuple(other for other in names if moves[other] * move > 0)
            why = MachineEvidence("other_backends", backends=together)
        if move:
            shown = np.median([moves[other] for other in why.backends] or [move])
            expected[own], evidence[name] = move, replace(why, ratio=float(np.exp(shown)))
    held = None
    if controls.sum() >= MIN_CONTROLS and not _common_move(pairs, controls):
        held = MachineEvidence("unchanged_kernels", kernel_count=int(controls.sum()))
    elif canary == largest == 0:
        held = MachineEvidence("canaries")
    return MachineMove(expected, evidence, held, canary or 0.0, np.nan_to_num(launch))


def _common_move(pairs: Pairs, rows: Array) -> float:
    """The median move, if most of `rows` took part and chance would not give it, else 0."""
    moves, noise = pairs.move[rows & pairs.timed], pairs.noise[rows & pairs.timed]
    if len(moves) < MIN_CONTROLS:
        return 0.0
    middle = float(np.median(moves))
    chance = 3 * np.median(noise) / np.sqrt(len(moves))
    took_part = moves * np.sign(middle) > np.maximum(_least_part(middle, noise), 0)
    return middle if abs(middle) >= max(SMALLEST, chance) and took_part.mean() >= AGREE else 0.0


def _least_part(move: float, noise: Array) -> Array:
    """How far a kernel of this noise goes, at least, if it takes part in a common move."""
    return np.asarray(abs(move) / 3 - 2 * noise)


def _held_still(pairs: Pairs, move: float) -> float:
    """The share of kernels that clearly took no part in a move."""
    still = pairs.move * np.sign(move) < _least_part(move, pairs.noise)
    return float(still[pairs.timed].mean())


def _proven_move(ratios: pd.DataFrame, on_cpu: bool) -> float | None:
    """Which canary a kernel resembles is not known, so a large move takes both."""
    both = _shared_move(ratios, HOST_CANARY_NOISE if on_cpu else CANARY_NOISE)
    if both is None or on_cpu:
        return both
    alone = [_shared_move(ratios[[name]], CANARY_NOISE) or 0.0 for name in ratios]
    return float(max(both, *np.clip(alone, -LONE_CANARY, LONE_CANARY), key=abs))


def _shared_move(ratios: pd.DataFrame, noise: float) -> float | None:
    """As far as every canary moved on every card. None if that depends on one that is missing."""
    moves = np.log(ratios.to_numpy(float))
    known = moves[np.isfinite(moves)]
    if not len(known):
        return None
    move = float(np.clip(0, known.min(), known.max()))
    if abs(move) <= noise:
        return 0.0
    return move if len(known) == moves.size else None


def _canary_move(ratios: pd.Series, on_cpu: bool) -> float | None:
    """None without canaries."""
    moves = np.log(ratios.dropna().to_numpy(float))
    if not len(moves):
        return None
    limit = HOST_CANARY_NOISE if on_cpu else CANARY_NOISE
    # On a GPU a lower clock slows only the canary that computes. On a CPU one alone is noise.
    move = float(moves[(np.argmin if on_cpu else np.argmax)(np.abs(moves))])
    return move if abs(move) >= limit else 0.0


def _with_others(pairs: Pairs, backend: str, moves: dict[str, float]) -> float:
    """The move of the unrelated backends, if all went this one's way that have enough kernels."""
    compiler = _COMPILER_OF.get(backend, backend)
    others = [name for name in moves if _COMPILER_OF.get(name, name) != compiler]
    along = [name for name in others if moves[name] * moves[backend] > 0]
    rebuilt = (pairs.new_code[pairs.grid.backends == name].mean() for name in (backend, *along))
    counts = (np.sum(pairs.timed & (pairs.grid.backends == name)) for name in {*others} - {*along})
    if not along or max(counts, default=0) >= MIN_CONTROLS or min(rebuilt) > 0.5:
        return 0.0
    return float(np.median([moves[name] for name in along]))


def _overheads(
    pairs: Pairs, controls: Array, launch: float, may_guess: dict[str, bool]
) -> dict[str, float]:
    """The microseconds that launches gained, for each backend that has evidence of it."""
    owns = {name: pairs.timed & (pairs.grid.backends == name) for name in may_guess}
    found = {name: overhead.overhead_of(pairs, own) for name, own in owns.items()}
    # It may have ended during one backend's kernels, and left too few of them to show it alone.
    shared = max(found.values(), key=abs, default=0.0)
    if not shared and len(owns) > 1:
        shared = overhead.overhead_of(pairs, pairs.timed)
    overheads = {}
    for name, own in owns.items():
        added_us = found[name] or (shared if overhead.fits(pairs, own, shared) else 0.0)
        unchanged = _controls_of(controls, own)
        if not added_us or _may_be_code(pairs, added_us, own, unchanged, launch):
            continue
        if may_guess[name] or _is_confirmed(pairs, added_us, own, unchanged, launch):
            overheads[name] = added_us
    return overheads


def _controls_of(controls: Array, own: Array) -> Array:
    """A backend's own unchanged kernels, if it has enough."""
    return controls & own if (controls & own).sum() >= MIN_CONTROLS else controls


def _may_be_code(
    pairs: Pairs, added_us: float, own: Array, unchanged: Array, launch: float
) -> bool:
    """A compiler that adds a dispatch looks the same, but spares the kernels that it left alone."""
    gained = overhead.gained(pairs, added_us)
    if 2 * pairs.new_code[own & gained].sum() <= (own & gained).sum():
        return False
    shows = unchanged & overhead.shown_by(pairs, added_us)
    if (shows & ~gained).sum() >= max(MIN_CONTROLS, shows.sum() / 2):
        return True
    if (shows & gained).sum() >= MIN_CONTROLS or abs(launch) >= LAUNCH_CANARY_NOISE:
        return False
    # With only changed kernels timed, the canary alone can say that launches cost the same.
    launches_held = np.isfinite(launch) and not unchanged.any() and pairs.new_code[own].all()
    return bool(launches_held) or overhead.is_partial(pairs, own, added_us)


def _is_confirmed(
    pairs: Pairs, added_us: float, own: Array, unchanged: Array, launch: float
) -> bool:
    """Whether the launch canary gained as much, or the unchanged kernels that could show it did."""
    if (
        np.sign(added_us) * launch
        >= np.abs(overhead.added(added_us, pairs.base_us[own])).max() * 2 / 3
    ):
        return True
    shows = unchanged & overhead.shown_by(pairs, added_us)
    gained = shows & overhead.gained(pairs, added_us)
    return bool(gained.sum() >= max(MIN_CONTROLS, overhead.MIN_SHARE * shows.sum()))
