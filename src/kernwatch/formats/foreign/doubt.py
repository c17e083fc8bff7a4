"""From stated timings to results: checking each row, and joining the rows of one kernel."""

import math
import statistics
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from kernwatch.formats.foreign.sheet import Row
from kernwatch.model.device import listed_peaks
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.run import Measurement
from kernwatch.ops import Problem

# Times are often printed with three digits, which alone can be 0.5% off.
TOLERANCE = 0.01
SHORTEST_US, LONGEST_US = 1e-6, 1e15


@lru_cache(maxsize=64)
def ceilings(device: str) -> dict[str, float]:
    """The most TFLOP/s that the device can do in each type. f32 may have been run as tf32."""
    peaks = {peak.dtype: peak.tflops for peak in listed_peaks(device)}
    if "tf32" in peaks:
        peaks["f32"] = peaks["tf32"]
    for dtype in [dtype for dtype in peaks if dtype.startswith("f8")]:
        peaks["f8"] = peaks[dtype]
    return peaks


def doubt_of(
    problem: Problem, time_us: float, stated: float | None, device: str, rounding: float = 0.0
) -> str | None:
    """Why a time should not be trusted, if there is a reason."""
    if (flops := problem.flops) is None:
        return None
    tflops, peaks = flops / 1e6 / time_us, ceilings(device)
    peak = peaks.get(problem.dtype) or peaks.get(problem.dtype[:2], math.inf)
    doubt = None
    if stated is not None and not abs(stated - tflops) <= TOLERANCE * tflops + rounding:
        doubt = f"the file says {stated:.4g} TFLOP/s, but its shape and time give {tflops:.4g}"
    if tflops > peak:
        above = f"{tflops:.5g} TFLOP/s is above {device}'s peak of {peak:.5g} for {problem.dtype}"
        return f"{doubt}; {above}" if doubt else above
    return doubt


def why_no_time(time_us: float | None) -> str | None:
    if time_us is None:
        return "the row has no time"
    return None if SHORTEST_US < time_us < LONGEST_US else f"{time_us:g} µs cannot be a time"


def checked(row: Row, device: str) -> Row:
    if row.status != "ok":
        return row
    if (why := why_no_time(row.time_us)) or row.time_us is None:
        return row._replace(status="invalid", reason=why, time_us=None)
    doubt = doubt_of(row.problem, row.time_us, row.tflops, device, row.rounding)
    return row._replace(suspect=doubt) if doubt and not row.suspect else row


class _Sparse(Measurement):
    """A result that holds only the fields that are set, and reads the others from its class.

    An imported row sets a third of them. Setting, storing and journaling all would double the
    time of an import.
    """

    samples_us: list[float] = []  # noqa: RUF012
    device_kernels: list[str] = []  # noqa: RUF012
    toolchain: dict[str, str] = {}  # noqa: RUF012
    metrics: dict[str, float] = {}  # noqa: RUF012

    def __init__(self, values: dict[str, Any]) -> None:
        object.__setattr__(self, "__dict__", values)


def to_results(rows: Sequence[Row], clock: str) -> list[Measurement]:
    """One result for each kernel, from checked rows."""
    keys = [(row.problem.id, row.backend, row.variant) for row in rows]
    if len(set(keys)) == len(keys):
        return [_result(row, clock) for row in rows]
    kernels: dict[tuple[str, str, str], list[Row]] = {}
    for key, row in zip(keys, rows, strict=True):
        kernels.setdefault(key, []).append(row)
    return [
        _result(repeats[0], clock) if len(repeats) == 1 else _joined(repeats, clock)
        for repeats in kernels.values()
    ]


def _result(row: Row, clock: str) -> Measurement:
    values = {
        "problem": row.problem.id,
        "backend": row.backend,
        "tags": list(row.tags),
        "status": row.status,
        "clock": clock,
        "time_us": row.time_us,
    }
    if row.variant != DEFAULT_VARIANT:
        values["variant"] = row.variant
    if row.code_hash:
        values["code_hash"] = row.code_hash
    if row.reason or row.suspect:
        values |= {"reason": row.reason, "suspect": row.suspect}
    return _Sparse(values)


def _joined(repeats: list[Row], clock: str) -> Measurement:
    """The median, less suspect repeats. A wrong output in any repeat makes the kernel wrong."""
    timed = [row for row in repeats if row.status == "ok"]
    wrong = [row for row in repeats if row.status == "wrong"]
    counted = wrong or [row for row in timed if not row.suspect] or timed or repeats
    samples = [row.time_us for row in counted if row.time_us is not None]
    note = None
    if len(counted) < len(repeats):
        lines = {row.line for row in counted}
        other = next((row for row in repeats if row.line not in lines), repeats[0])
        why = other.suspect or other.reason or "another repeat's output was wrong"
        note = f"{len(repeats) - len(counted)} of {len(repeats)} repeats are left out: {why}"
    row = counted[0]._replace(
        tags=tuple(sorted({tag for row in repeats for tag in row.tags})),
        time_us=statistics.median(samples) if samples else None,
    )
    return _Sparse(vars(_result(row, clock)) | {"samples_us": samples, "note": note})
