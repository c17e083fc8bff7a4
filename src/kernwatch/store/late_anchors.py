"""Anchors for facts that came without one: those of format 1, and notes imported from a table.

Their alert may have grown since, so each is anchored at what had been measured by its time.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa

from kernwatch.model.alert import Anchor, AnchorKernel
from kernwatch.model.metric import TIME
from kernwatch.store.anchors import add_anchors, pack, read_unanchored, unpack
from kernwatch.store.commits import from_timestamp
from kernwatch.store.connecting import Connection
from kernwatch.store.queries import USABLE

# How many runs format 1 needed to confirm a move, and a failure.
_MOVE_RUNS, _FAILURE_RUNS = 3, 2
# A kernel had moved if it had gone four times its noise, within these bounds, or half its way.
_LEAST_MOVE, _CLEAR_MOVE = 0.03, 0.1
_RUNS = """SELECT row_number() OVER (ORDER BY position, date, run_key) AS place,
               (project, branch, device, kind, method)::TEXT, run_key, run, commit, started, date,
               hidden_at
           FROM all_runs ORDER BY place"""
_RANGES = f"""
    SELECT fact, problem, backend, variant, min(time_us), max(time_us)
    FROM (
        SELECT fact, run_key, kernel_key FROM seen_kernels
        JOIN kernels USING (problem, backend, variant) JOIN seen_runs USING (fact)
    ) JOIN results USING (run_key, kernel_key) JOIN kernels USING (kernel_key)
    WHERE {USABLE} GROUP BY ALL"""

_Ranges = dict[tuple[str, ...], tuple[float, float]]


class _Run(NamedTuple):
    place: int
    line: str
    key: int
    name: str
    commit: str
    started: datetime
    date: datetime
    hidden_at: datetime | None


class _Seen(NamedTuple):
    anchor: Anchor
    kernels: list[AnchorKernel]
    # The keys of the runs that showed its level.
    runs: list[int]


def add_missing_anchors(connection: Connection, known: Sequence[Anchor]) -> None:
    """`known` are the alerts as they are now. An id has several if its alert has been split."""
    by_id, runs, lines, tries = defaultdict(list), {}, defaultdict(list), defaultdict(list)
    for anchor in known:
        by_id[anchor.alert].append(anchor)
    for run in map(_Run._make, connection.execute(_RUNS).fetchall()):
        runs[run.name] = run
        lines[run.line].append(run)
    query = "SELECT alert, time::TIMESTAMP, cause FROM confirmations WHERE cause <> 'unknown'"
    for name, *found in connection.execute(query).fetchall():
        tries[name].append(found)
    seen = []
    for name, time in read_unanchored(connection):
        causes = [cause for when, cause in tries[name] if when <= time]
        for anchor in by_id[name]:
            anchor = replace(anchor, time=from_timestamp(time))
            base, head = (runs.get(run) for run in (anchor.shown.base_run, anchor.shown.run))
            one = _Seen(anchor, [], [])
            if base and head:
                one = _as_it_was(anchor, time, base, head, lines[head.line])
            seen.append(one._replace(anchor=_run_again(one.anchor, causes[-1])) if causes else one)
    ranges = _read_ranges(connection, seen)
    add_anchors(connection, (_no_further(one, ranges[fact]) for fact, one in enumerate(seen)))


def _as_it_was(anchor: Anchor, time: datetime, base: _Run, head: _Run, line: list[_Run]) -> _Seen:
    # An imported run starts when it is imported, which in a store made again is after the fact.
    by_start = base.started <= time
    line = [run for run in line if not run.hidden_at or run.hidden_at > time]
    seen = [run for run in line if (run.started if by_start else run.date) <= time]
    before = [run for run in seen if run.place < head.place]
    alert, since = anchor.shown, seen[len(before) :]
    if not since and len(seen) < 2:
        return _Seen(anchor, [], [])
    last = seen[-1]
    if not since:
        base = base if base.place < last.place else seen[-2]
        alert = replace(alert, base_run=base.name, base_commit=base.commit)
        alert = replace(alert, run=last.name, commit=last.commit)
    needed = _MOVE_RUNS if alert.ratio else _FAILURE_RUNS * (alert.cause != "code")
    if len(since) < needed and last != line[-1]:
        alert = replace(alert, confirmed=False)
    anchor = replace(anchor, shown=alert, last_run=last.name)
    runs = [run.key for run in (*before[-1:], *since[: 2 * _MOVE_RUNS])]
    return _Seen(anchor, unpack(anchor) if alert.ratio and alert.metric == TIME.name else [], runs)


def _run_again(anchor: Anchor, cause: str) -> Anchor:
    """As it was shown once `confirm` had found that cause."""
    if cause == "noise":
        return anchor
    moved = "improvement" if anchor.shown.verdict == "faster" else "regression"
    kind = "machine" if cause == "machine" else moved
    return replace(anchor, shown=replace(anchor.shown, kind=kind, cause=cause, confirmed=True))


def _read_ranges(connection: Connection, seen: list[_Seen]) -> dict[int, _Ranges]:
    """For each fact, the least and the most that its kernels took in its runs."""
    ranges = defaultdict[int, _Ranges](dict)
    timed = [(fact, one) for fact, one in enumerate(seen) if one.kernels]
    if not timed:
        return ranges
    kernels = [(fact, *kernel[:3]) for fact, one in timed for kernel in one.kernels]
    runs = [(fact, run) for fact, one in timed for run in one.runs]
    tables: dict[str, tuple[Sequence[tuple[object, ...]], list[str]]] = {
        "seen_kernels": (kernels, ["fact", "problem", "backend", "variant"]),
        "seen_runs": (runs, ["fact", "run_key"]),
    }
    for name, (rows, columns) in tables.items():
        connection.register(name, pa.table([*map(list, zip(*rows, strict=True))], columns))
    for fact, *kernel, least, most in connection.execute(_RANGES).fetchall():
        ranges[fact][tuple(kernel)] = least, most
    for name in tables:
        connection.unregister(name)
    return ranges


def _no_further(seen: _Seen, ranges: _Ranges) -> Anchor:
    """Without the kernels that had not moved yet."""

    def moved() -> Iterator[AnchorKernel]:
        for kernel in seen.kernels:
            if kernel.base_us and kernel.head_us and kernel[:3] in ranges:
                whole = math.log(kernel.head_us / kernel.base_us)
                level = ranges[kernel[:3]][whole > 0]
                furthest = math.log(level / kernel.base_us) * math.copysign(1, whole)
                # A drift passes for noise.
                noise = 0 if seen.anchor.shown.drift else kernel.noise or 0
                if furthest >= abs(whole):
                    yield kernel
                elif furthest >= min(abs(whole) / 2, max(4 * noise, _LEAST_MOVE), _CLEAR_MOVE):
                    yield kernel._replace(head_us=level)

    return replace(seen.anchor, kernels=pack(moved())) if seen.kernels else seen.anchor
