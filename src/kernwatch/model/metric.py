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
# What alerts and comparisons are about unless they name another. It is not among `metrics`.
TIME = Metric("time_us", "µs")
_LABELS = {
    TIME.name: "time",
    COMPILE_TIME.name: "compile time",
    BINARY_SIZE.name: "binary size",
    IDLE_TIME.name: "idle time",
}
NO_REFERENCE = "no reference, output unchecked"
"""How a result is marked whose `checked` is false."""


def metric_label(name: str) -> str:
    return _LABELS.get(name, name)


def format_value(value: float, unit: str) -> str:
    if unit in ("µs", "s") and value > 0:
        return format_time(value * (1e6 if unit == "s" else 1))
    if unit == "bytes" and value >= 1024:
        return format_bytes(value)
    number = f"{value:,.0f}" if value % 1 == 0 or abs(value) >= 1000 else f"{value:.3g}"
    return f"{number} {unit}".rstrip()


def format_change(base: float, head: float, unit: str) -> str:
    """Such as "+12.0%" or "3.10×"; in the unit, where a ratio says nothing."""
    if base > 0 and head > 0:
        return format_growth(head / base)
    sign = "+" if head > base else "−"
    return sign + format_value(abs(head - base), unit) if head != base else format_growth(1)


def format_growth(ratio: float) -> str:
    if abs(ratio - 1) < 0.0005:
        return "no change"
    return f"{three_digits(ratio)}×" if ratio >= 2 else f"{ratio - 1:+.1%}".replace("-", "−")


def format_move(name: str, base: float, head: float, unit: str) -> str:
    """Such as "idle time 2.00 µs → 901 µs"."""
    return f"{metric_label(name)} {format_value(base, unit)} → {format_value(head, unit)}"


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


def format_interval(low: float, high: float) -> str:
    """Of a ratio. A far one is in factors, as `format_ratio` has it."""
    if low >= 1.25:
        return f"{three_digits(low)}× to {three_digits(high)}× slower"
    if high <= 1 / 1.25:
        return f"{three_digits(1 / high)}× to {three_digits(1 / low)}× faster"
    return f"{low - 1:+.1%} to {high - 1:+.1%}".replace("-", "−")


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
