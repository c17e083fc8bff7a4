"""Checking the time that a row states."""

from kernwatch.formats.foreign.devices import above_peak, computes_in
from kernwatch.formats.foreign.sheet import Row
from kernwatch.model.problem import ProblemRecord
from kernwatch.ops import Problem

# Times are often printed with three digits, which alone can be 0.5% off.
TOLERANCE = 0.01
SHORTEST_US, LONGEST_US = 1e-6, 1e15


def why_suspect(
    problem: Problem, time_us: float, stated: float | None, device: str, rounding: float = 0.0
) -> str | None:
    """Why a time should not be trusted, if there is a reason."""
    if (flops := problem.flops) is None:
        return None
    tflops, why = flops / 1e6 / time_us, None
    if stated is not None and not abs(stated - tflops) <= TOLERANCE * tflops + rounding:
        why = f"the file says {stated:.4g} TFLOP/s, but its shape and time give {tflops:.4g}"
    above = above_peak(tflops, computes_in(problem.params, problem.dtype), device)
    return f"{why}; {above}" if why and above else why or above


def why_no_time(time_us: float | None) -> str | None:
    if time_us is None:
        return "the row has no time"
    return None if SHORTEST_US < time_us < LONGEST_US else f"{time_us:g} µs cannot be a time"


def checked(row: Row, device: str) -> Row:
    if row.status != "ok":
        return row
    if (why := why_no_time(row.time_us)) or row.time_us is None:
        return row._replace(status="invalid", reason=why, time_us=None)
    if isinstance(row.problem, ProblemRecord):
        return row
    why = why_suspect(row.problem, row.time_us, row.tflops, device, row.rounding)
    return row._replace(suspect=why) if why and not row.suspect else row
