"""How far the machine moved between two sides, by the word of kernels that can vouch for it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import Grid
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.traits import listing
from kernwatch.model.metric import count_of, format_ratio, format_time

MIN_WITNESSES = 3
AGREE = 0.75
"""The share of witnesses that must have moved the same way."""
SMALLEST = 0.01
MAX_OVERHEAD_US = 50
MIN_SMALL_KERNELS = 6
CANARY_NOISE, HOST_CANARY_NOISE, LAUNCH_CANARY_NOISE = 0.02, 0.15, 0.1
LONE_CANARY = float(np.log(1.25))
"""The most that one canary excuses when gating, if the other does not follow."""
# Wave compiles with IREE, so one commit can move both.
_KIN = {"wave": "iree"}


@dataclass(frozen=True)
class MachineMove:
    expected: Array
    """For each series, the log ratio that the machine accounts for."""
    evidence: dict[str, str]
    """For each backend that it moved, why we think so."""
    held: str | None
    """What shows that the machine held still, if anything does."""
    overheads: dict[str, float] = field(default_factory=dict)
    """For each backend whose small kernels all gained the same microseconds, how many."""
    canary: float = 0.0
    launch_canary: float = 0.0
    """The log ratios of the canaries that work and of the one that only launches, where known."""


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
    from the moves of kernels that may have changed, if there are canaries to ask.
    """
    backends = pairs.grid.backends
    controls = pairs.timed & (pairs.unchanged if gating else pairs.same_code)
    on_cpu = pairs.grid.on_cpu
    # The one that only launches says nothing of large kernels.
    working = canaries.drop(columns="launch", errors="ignore")
    loudest = _canary_move(working.median(), on_cpu)
    canary = _proven_move(working, on_cpu) if gating else loudest
    launch = _shared_move(canaries.filter(["launch"]), 0)
    launch = np.nan if launch is None else launch
    launches_held = abs(launch) < LAUNCH_CANARY_NOISE
    names = np.unique(backends[pairs.timed]).tolist()
    moves = {name: _common_move(pairs, backends == name) for name in names}
    expected, evidence, overheads = np.zeros(len(backends)), {}, {}
    for name in names:
        own = pairs.timed & (backends == name)
        witnesses = controls & own if (controls & own).sum() >= MIN_WITNESSES else controls
        # With only changed kernels timed, the canary alone can say that launches cost the same.
        vouched = launches_held and not witnesses.any() and pairs.new_code[own].all()
        may_guess = not gating or (canary is None and not pairs.new_runtime[own].any())
        overhead = 0.0 if vouched else _overhead(pairs, own, witnesses)
        if overhead and (may_guess or _is_witnessed(pairs, overhead, own, witnesses, launch)):
            expected[own], overheads[name] = _added(overhead, pairs.base_us[own]), overhead
            evidence[name] = (
                f"Small kernels all take about {format_time(abs(overhead))} "
                f"{'more' if overhead > 0 else 'less'}, whatever their size: launch overhead."
            )
            continue
        if witnesses.sum() >= MIN_WITNESSES:
            move = _common_move(pairs, witnesses)
            who = f"{count_of(int(witnesses.sum()), 'kernel')} whose code did not change are"
        elif canary:
            move, who = canary, "The canaries, fixed kernels timed in every run, are"
            who += " at least" * (abs(loudest or 0) - abs(canary) > CANARY_NOISE)
        else:
            move = _with_others(pairs, name, moves) if may_guess else 0.0
            together = [other for other in names if moves[other] * move > 0]
            who = f"Unrelated backends moved together: {listing(together or names)} are"
        if move:
            expected[own], evidence[name] = move, f"{who} {format_ratio(np.exp(move))}."
    held = None
    if controls.sum() >= MIN_WITNESSES and not _common_move(pairs, controls):
        held = f"{count_of(int(controls.sum()), 'kernel')} whose code did not change held still."
    elif canary == loudest == 0:
        held = "The canaries held still."
    return MachineMove(expected, evidence, held, overheads, canary or 0.0, np.nan_to_num(launch))


def _common_move(pairs: Pairs, rows: Array) -> float:
    """The median move, if most of `rows` took part and chance would not give it, else 0."""
    moves, noise = pairs.move[rows & pairs.timed], pairs.noise[rows & pairs.timed]
    if len(moves) < MIN_WITNESSES:
        return 0.0
    middle = float(np.median(moves))
    chance = 3 * np.median(noise) / np.sqrt(len(moves))
    return (
        middle
        if abs(middle) >= max(SMALLEST, chance) and np.mean(moves * middle > 0) >= AGREE
        else 0.0
    )


def _proven_move(ratios: pd.DataFrame, on_cpu: bool) -> float | None:
    """Which canary speaks for a kernel is not known, so a large move takes both."""
    both = _shared_move(ratios, HOST_CANARY_NOISE if on_cpu else CANARY_NOISE)
    if both is None or on_cpu:
        return both
    alone = [_shared_move(ratios[[name]], CANARY_NOISE) or 0.0 for name in ratios]
    return float(max(both, *np.clip(alone, -LONE_CANARY, LONE_CANARY), key=abs))


def _shared_move(ratios: pd.DataFrame, noise: float) -> float | None:
    """As far as every canary moved on every card. None if that rests on one that is missing."""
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
    """The move of the unrelated backends, if most went this one's way."""
    kin = _KIN.get(backend, backend)
    others = [name for name in moves if _KIN.get(name, name) != kin]
    along = [name for name in others if moves[name] * moves[backend] > 0]
    rebuilt = (pairs.new_code[pairs.grid.backends == name].mean() for name in (backend, *along))
    if not along or 2 * len(along) < len(others) or min(rebuilt) > 0.5:
        return 0.0
    return float(np.median([moves[name] for name in along]))


def _added(overhead_us: float, base_us: Array) -> Array:
    move: Array = np.log(np.maximum(1 + overhead_us / base_us, 0.05))
    return move


def _is_witnessed(
    pairs: Pairs, overhead_us: float, own: Array, witnesses: Array, launch: float
) -> bool:
    """Whether the launch canary gained as much, or the unchanged kernels that could show it did."""
    way = np.sign(overhead_us)
    expected = np.abs(_added(overhead_us, pairs.base_us))
    if way * launch >= expected[own].max() * 2 / 3:
        return True
    shows = witnesses & (expected > np.maximum(1.5 * pairs.noise, SMALLEST))
    followed = shows & (way * pairs.move > expected / 2)
    return bool(followed.sum() >= max(MIN_WITNESSES, shows.sum() / 2))


def _overhead(pairs: Pairs, own: Array, witnesses: Array) -> float:
    """The microseconds added to each kernel that is small enough to show them, else 0."""
    rows = np.flatnonzero(own)
    if len(rows) < MIN_SMALL_KERNELS:
        return 0.0
    smallest = rows[np.argsort(pairs.base_us[rows])[: max(MIN_SMALL_KERNELS, len(rows) // 10)]]
    overhead = float(np.median((pairs.head_us - pairs.base_us)[smallest]))
    expected = _added(overhead, pairs.base_us)
    shows = pairs.timed & (np.abs(expected) > np.maximum(1.5 * pairs.noise, SMALLEST))
    misfit = np.abs(pairs.move - expected)
    fits = misfit <= 0.25 * np.abs(expected) + 2 * pairs.noise
    rows = np.flatnonzero(own & shows)
    if abs(overhead) > MAX_OVERHEAD_US or len(rows) < MIN_SMALL_KERNELS or fits[rows].mean() < 0.8:
        return 0.0
    # A compiler that adds a dispatch does the same, but spares the kernels that it left alone.
    spared = witnesses & shows & (np.abs(pairs.move) < misfit)
    if pairs.new_code[rows].mean() > 0.5 and spared.sum() >= max(
        MIN_WITNESSES, (witnesses & shows).sum() / 2
    ):
        return 0.0
    moves = pairs.move[rows]
    one_factor = np.abs(moves - np.median(moves))
    return overhead if misfit[rows].mean() < 0.85 * one_factor.mean() else 0.0
