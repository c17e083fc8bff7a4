"""Stored results that are another reading of a file's rows.

An earlier release, or an import with other flags, may have made other kernels, times or statuses
of the same numbers. A store keeps no file, so such results are known by those numbers.
"""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from kernwatch.formats.foreign.sheet import Row
from kernwatch.model.kernel import KernelKey
from kernwatch.model.metric import format_time
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Measurement, RunData, key_of
from kernwatch.store.database import Connection
from kernwatch.store.joining import SAME_TIME
from kernwatch.store.queries import runs_in


@dataclass(frozen=True)
class FileReading:
    """One run's worth of another tool's file, as it is read now."""

    data: RunData
    file: str
    rows: Sequence[Row]
    # Whether it has rows that are refused or omitted, of which no kernel is known.
    has_other_rows: bool = False
    # Whether a person named the backend, and so may store one file for several backends.
    backend_given: bool = False


class Misread(NamedTuple):
    stored: Measurement
    # None for a row that is no longer stored at all.
    row: Row | None

    def __str__(self) -> str:
        now = _described(self.row) if self.row else "nothing"
        return f"{_described(self.stored)} is stored, where the file now gives {now}"


def _described(result: Measurement | Row) -> str:
    outcome = format_time(result.time_us) if result.time_us else result.status
    return f"{KernelKey(*result.key)} ({outcome}{', suspect' * bool(result.suspect)})"


def same_file(one: str, other: str) -> bool:
    """The same path, as it is written from one folder or from another above it."""
    shorter, longer = sorted((f"/{os.path.normpath(n).lstrip('/')}" for n in (one, other)), key=len)
    return longer.endswith(shorter)


def doubtful_runs(connection: Connection, near: Mapping[int, Sequence[FileReading]]) -> set[int]:
    """Of run keys, each with the files of its night: those with a time that none of them gives.

    So importing a whole folder again reads no run back.
    """
    query = f"""SELECT run_key, problem, backend, variant, time_us, suspect IS NOT NULL
                FROM results JOIN kernels USING (kernel_key)
                WHERE {runs_in(near)} AND time_us > 0"""
    given = {
        key: {
            (*key_of(r), r.time_us, bool(r.suspect)) for new in own for r in new.data.measurements
        }
        for key, own in near.items()
    }
    return {row[0] for row in connection.execute(query).fetchall() if row[1:] not in given[row[0]]}


def other_reading(stored: RunData, new: FileReading) -> Misread | None:
    """For a stored part of the same commit and device: one difference, if it is of this file."""
    fresh = {key_of(result): result for result in new.data.measurements}
    changed = [r for r in stored.measurements if not _agrees(r, fresh.get(key_of(r)))]
    timed = [result for result in stored.measurements if result.time_us]
    if not (changed := [result for result in changed if result.time_us]):
        return None
    rows: dict[object, list[Row]] = defaultdict(list)
    for row in new.rows:
        record = row.problem if isinstance(row.problem, ProblemRecord) else row.problem.record()
        rows[_outline(record)].append(row)
    origin = stored.run.origin or ""
    is_named = same_file(origin, new.file) or _are_twins(origin, new.file)
    differences = []
    for result in changed:
        problem = stored.problems[result.problem]
        sources = _sources(result, problem, rows[_outline(problem)])
        if key_of(result) in fresh:
            # Another kernel's time may equal this one's by chance.
            joined = len(result.samples_us) > 1 and len({row.key for row in sources}) > 1
            sources = [row for row in sources if joined or row.key == key_of(result)]
        if not sources and (key_of(result) in fresh or not (new.has_other_rows and is_named)):
            return None
        differences.append(Misread(result, next(iter(sources), None)))
    if sum(one.row is None for one in differences) == len(timed):
        return None
    if not is_named and not _are_telling({result.time_us for result in timed}):
        return None
    if new.backend_given:
        backends = {row.backend for row in new.rows}
        differences = [one for one in differences if one.stored.backend in backends]
    if not is_named:
        differences = [one for one in differences if not _is_only_backend(one)]
    return next(iter(differences), None)


def _agrees(stored: Measurement, fresh: Measurement | None) -> bool:
    return (
        fresh is not None
        and (stored.status, bool(stored.suspect)) == (fresh.status, bool(fresh.suspect))
        and math.isclose(stored.time_us or 0, fresh.time_us or 0, rel_tol=SAME_TIME)
    )


def _outline(problem: ProblemRecord) -> object:
    """What any reading of a row gets right."""
    sizes = problem.params
    if problem.family == "gemm":
        return sizes.get("k"), frozenset((sizes.get("m"), sizes.get("n")))
    names = {"attention": ("batch", "heads_q"), "conv": ("n", "c", "f")}.get(problem.family)
    return tuple(map(sizes.get, names)) if names else problem.id


def _sources(result: Measurement, problem: ProblemRecord, rows: Iterable[Row]) -> list[Row]:
    """The rows whose numbers give its time, or one of its repeats'."""
    stored = [(result.time_us or 0, SAME_TIME), *((time, 1e-6) for time in result.samples_us)]
    return [
        row
        for row in rows
        if any(
            math.isclose(time, own, rel_tol=tolerance)
            for own in _times_of(row, problem)
            for time, tolerance in stored
        )
    ]


def _times_of(row: Row, problem: ProblemRecord) -> list[float]:
    """Every time that its number could have been taken for."""
    times = [row.time_us] if row.time_us else []
    if row.printed:
        rates = (count / row.printed / 1e6 for count in _flop_counts(problem))
        times += [*(row.printed * scale for scale in (1e-3, 1, 1e3, 1e6)), *rates]
    return times


def _flop_counts(problem: ProblemRecord) -> list[float]:
    """Tools count all of attention's pairs, half of them, or those under the mask."""
    names = ("batch", "heads_q", "seq_q", "seq_kv", "head_dim_qk")
    dense = 4 * math.prod(int(problem.params.get(name, 0)) for name in names)
    return [count for count in (problem.flops, dense, dense / 2) if count]


def _are_telling(times: Collection[float | None]) -> bool:
    """Whether no other file would have the same by chance."""
    digits = sum(len(f"{time:.9e}".partition("e")[0].rstrip("0")) - 1 for time in times)
    return digits >= max(10, 3 * len(times))


def _are_twins(one: str, other: str) -> bool:
    """Such as a run's CSV and its JSON."""
    first, second = PurePath(one), PurePath(other)
    return first.stem == second.stem and first.suffix != second.suffix


def _is_only_backend(difference: Misread) -> bool:
    stored, row = difference
    if row is None or stored.backend == row.backend:
        return False
    return (stored.problem, stored.variant) == (row.problem.id, row.variant)
