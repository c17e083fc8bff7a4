"""Metrics, and formatting quantities for people."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    """A number besides the time that a result may carry."""

    name: str
    unit: str
    lower_is_better: bool = True
    # Whether it has no noise, as a binary's size has none.
    exact: bool = False


# The CPU time of a build, which builds that run beside it do not move.
COMPILE_TIME = Metric("compile_s", "s")
BINARY_SIZE = Metric("binary_bytes", "bytes", exact=True)
# From a call's first device event to its last, the time in which none ran.
IDLE_TIME = Metric("idle_us", "µs")
BUILT_IN_METRICS = (COMPILE_TIME, BINARY_SIZE, IDLE_TIME)


def format_time(time_us: float) -> str:
    for limit, unit in ((1e6, "s"), (1e3, "ms")):
        if time_us >= limit * 0.9995:
            return f"{three_digits(time_us / limit)} {unit}"
    return f"{three_digits(time_us)} µs"


def format_duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_bytes(count: float) -> str:
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB")):
        if count >= 1 << shift:
            return f"{three_digits(count / (1 << shift))} {unit}"
    return f"{three_digits(count / 1024)} KiB"


def format_ratio(ratio: float) -> str:
    """A ratio of head time over base time, in words."""
    factor, word = (ratio, "slower") if ratio >= 1 else (1 / ratio, "faster")
    if factor < 1.0005:
        return "no change"
    return f"{factor - 1:.1%} {word}" if factor < 1.25 else f"{three_digits(factor)}× {word}"


def format_noise(noise: float, short_history: bool) -> str:
    return f"±{noise:.1%}" + " (short history)" * bool(short_history)


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
