"""Timing the built pairs of an A/B comparison, and the interval of each ratio."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from kernwatch.backends.iree.compiler import PACKED_MODULE_FILE
from kernwatch.model.kernel import digest, runtime_of
from kernwatch.model.metric import IDLE_TIME
from kernwatch.model.run import Measurement
from kernwatch.runner.measure.interleave import (
    MIN_ROUNDS,
    Binary,
    Interleaver,
    Timed,
    ratio_of,
)
from kernwatch.runner.measure.lane import LaneContext
from kernwatch.runner.progress import Progress
from kernwatch.runner.revision import IREE
from kernwatch.runner.site import Machine, preload, runtime_versions

ROUND_SECONDS = 0.1
BETWEEN_PROCESSES = {"profiler": 0.005, "events": 0.01, "host": 0.06}
"""By clock, how far one binary's times may differ in two processes, which no round averages out."""
BETWEEN_PROCESSES_US = {"profiler": 0.25, "events": 0.5, "host": 5}
"""And what launching and the timer's tick add to that."""
IREE_ON_HOST_US = 50
"""In its place, since IREE's threads take longer to wake in some processes than in others."""
# In half-widths of the interval. More rounds would not change the verdict.
_DECISIVE = 4


class BuiltPair(NamedTuple):
    base: Binary | None
    head: Binary | None


Results = tuple[Measurement | None, Measurement | None]


def time_pairs(
    pairs: Sequence[BuiltPair], machines: Sequence[Machine], progress: Progress, *, every: bool
) -> list[Results]:
    """The caller has locked the card. With `every`, identical pairs are timed too."""
    machine, done = machines[0], dict[int, Results]()
    card, pass_env = machine.cards[0], machine.toolchains.pass_env
    runtimes = [
        cache(partial(runtime_versions, target=own.target, toolchains=own.toolchains))
        for own in machines
    ]
    for place, (base, head) in enumerate(pairs):
        if base and head and not every and _same_code(base, head):
            old, new = base.toolchain, head.toolchain
            if old.python != new.python:
                versions = [runtime(base.entry.backend) for runtime in runtimes]
                if not (base.entry.code_hash and versions[0] and versions[0] == versions[1]):
                    continue
            done[place] = _untimed(base), _untimed(head)
    waiting = [place for place in range(len(pairs)) if place not in done]
    for side, own in enumerate(machines):
        if binaries := [one for place in waiting if (one := pairs[place][side])]:
            shared = LaneContext(own.toolchains, binaries[0].root, own.timeout)
            preload([binary.entry for binary in binaries], card, shared, progress, math.inf)
    timer = Interleaver(
        card,
        machine.timeout,
        clock=machine.clock,
        pass_env=pass_env,
        locked=True,
        round_seconds=ROUND_SECONDS,
    )
    with timer, progress.stage(f"Timing both sides on {card.device}", len(waiting)):
        for place in waiting:
            done[place] = results = _time_pair(pairs[place], timer)
            ran = [result for result in results if result]
            progress.advance(max(reversed(ran), key=lambda result: result.status != "ok"))
    return [done[place] for place in range(len(pairs))]


def _same_code(base: Binary, head: Binary) -> bool:
    """With the same Python around it, and no version that tells their runtimes apart."""
    old, new = base.entry, head.entry
    if not (old.status == new.status == "built" and old.backend == new.backend):
        return False
    if runtime_of(old.toolchain) != runtime_of(new.toolchain):
        return False
    isolation = base.worker_kind.isolation
    if old.code_hash != new.code_hash or isolation != head.worker_kind.isolation:
        return False
    if old.backend != IREE:
        # A Python file's variants may launch one kernel in different ways.
        return old.key == new.key or bool(old.code_hash and not isolation)
    if (old.flags_hash, old.toolchain) == (new.flags_hash, new.toolchain):
        return True
    # Other flags or another compiler may change the host's code alone, which the hash leaves out.
    first, second = (s.root / str(s.entry.artifact) / PACKED_MODULE_FILE for s in (base, head))
    return first.read_bytes() == second.read_bytes()


def _untimed(binary: Binary) -> Measurement:
    """A library's code has no hash, but one call of one installation is the same code."""
    entry = replace(binary.entry, reason="not timed")
    if entry.code_hash:
        return entry
    stand_in = digest(entry.key, entry.source_hash, str(binary.toolchain.python))
    return replace(entry, code_hash=stand_in, code_hash_kind="library")


def _time_pair(pair: BuiltPair, timer: Interleaver) -> Results:
    binaries = [binary for binary in pair if binary]
    timed = timer.time(binaries, _enough)
    if len(timed) > 1 and not all(one.ok for one in timed):
        sides = zip(binaries, timed, strict=True)
        timed = [timer.time([binary])[0] if one.ok else one for binary, one in sides]
    widths = _half_widths(timed)
    results = (_result(one, widths and math.hypot(*widths) / math.sqrt(2)) for one in timed)
    return next(results) if pair.base else None, next(results) if pair.head else None


def _enough(timed: Sequence[Timed]) -> bool:
    if widths := _half_widths(timed):
        (rounds, floor), move = widths, abs(_move(timed))
        # A small move may fall on either side of its threshold, so it gets a narrower interval.
        return rounds <= (floor / 2 if move > floor else floor) or (
            move >= _DECISIVE * math.hypot(rounds, floor)
        )
    # More rounds help only where the profiler lost some.
    return not 0 < len(set.intersection(*(set(one.times_us) for one in timed))) < MIN_ROUNDS


def _move(timed: Sequence[Timed]) -> float:
    base, head = (statistics.median(one.times_us.values()) for one in timed)
    return math.log(head / base)


def _half_widths(timed: Sequence[Timed]) -> tuple[float, float] | None:
    """Of the log ratio's interval: what the rounds show, and what they cannot."""
    if len(timed) < 2 or not (ratio := ratio_of(timed[1], timed[0])):
        return None
    rounds = max(abs(math.log(end) - _move(timed)) for end in (ratio.low, ratio.high))
    shortest = min(statistics.median(one.times_us.values()) for one in timed)
    clock, has_iree = str(timed[0].result.clock), any(one.result.backend == IREE for one in timed)
    extra_us = IREE_ON_HOST_US if clock == "host" and has_iree else BETWEEN_PROCESSES_US[clock]
    return rounds, math.hypot(BETWEEN_PROCESSES[clock], math.log1p(extra_us / shortest))


def _result(timed: Timed, noise: float | None) -> Measurement:
    """Its samples are its rounds, and its `noise` is its share of the ratio's."""
    result = timed.result
    if timed.time_us is None:
        return result
    if len(timed.times_us) < MIN_ROUNDS:
        return replace(result, suspect=result.suspect or "the profiler lost most of its rounds")
    idle = {IDLE_TIME.name: round(statistics.median(timed.idle_us), 3)} if timed.idle_us else {}
    return replace(
        result,
        time_us=round(timed.time_us, 3),
        samples_us=[round(time, 3) for time in timed.times_us.values()],
        noise=noise and round(noise, 5),
        suspect=None,
        metrics=result.metrics | idle,
    )
