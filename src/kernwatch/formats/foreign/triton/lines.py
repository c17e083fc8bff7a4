"""A report's columns of values, each of which is one line of its plot."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import MICROSECONDS, backend_in, optional_number, rounding_of
from kernwatch.formats.foreign.devices import above_peak, peak_of
from kernwatch.formats.foreign.sheet import MissingFlagError, OmittedError, Row, Sheet
from kernwatch.formats.foreign.triton.captions import TELLING_WORDS
from kernwatch.formats.table import Cells, Columns, Table
from kernwatch.model.device import listed_peaks
from kernwatch.model.kernel import variant_name
from kernwatch.ops import Problem

TFLOPS, BANDWIDTH = "tflops", "gb"
_UNITS = {
    **{unit: unit for unit in (TFLOPS, BANDWIDTH, "ms", "us", "ns")},
    **{"tflop": TFLOPS, "tops": TFLOPS, "gbs": BANDWIDTH, "gbps": BANDWIDTH, "gflops": "gflops"},
}
_FILLERS = ("time", "throughput", "bandwidth", "s")
_TYPES = {
    **{name: name for name in ("fp16", "bf16", "fp32", "fp8", "int8", "int32")},
    **{"fp8e4": "fp8", "fp8e5": "bf8"},
}
_PARTS = ("fwd", "bwd", "fused", "onekernel", "fc1", "fc2")
_BACKENDS = {"pytorch": "torch", "sdpa": "torch", "torch_sdpa": "torch", "gluon": "gluon"}
_FLASH = re.compile(r"flash(?:_?attn|_?attention)?(?:_?v?(\d))?")
_METRICS = {"time": "ms", "throughput": TFLOPS, "bandwidth": BANDWIDTH}
# A reading is implausible if it is this many times as slow as the roofline, or as a launch.
_SLOWEST, _LAUNCH_US = 100, 10
# The roofline of a card with no data sheet.
_USUAL_TFLOPS, _USUAL_GBS = 600, 2000
_ROWS_JUDGED = 200


@dataclass(frozen=True)
class PlotLine:
    """What a heading says, such as `Triton [FP16] (TFLOPS)` or `BF16-fused-bwd(ms)`."""

    column: str
    backend: str | None
    unit: str | None
    dtypes: tuple[str, ...]
    parts: frozenset[str]
    # Of flash-attn, unless it is the usual one.
    version: str | None = None

    @property
    def is_triton(self) -> bool:
        return self.backend is None or self.backend.startswith(("triton", "gluon"))


class TimedCall(NamedTuple):
    """What one cell measured."""

    problem: Problem
    # As the script counts them. Bytes are None where its versions differ.
    flops: float
    bytes: float | None = None
    variant: Mapping[str, object] = {}
    suspect: str | None = None
    backend: str | None = None


Describe = Callable[[Cells, PlotLine], TimedCall]


@lru_cache(maxsize=1024)
def line_in(column: str) -> PlotLine | None:
    """Newer Tritons add the plot's y label, which may be wrong, so the first unit counts."""
    words = column.split("_")
    unit = next((_UNITS[word] for word in words if word in _UNITS), None)
    dtypes = tuple(_TYPES[word] for word in words if word in _TYPES)
    parts = frozenset(words).intersection(_PARTS)
    rest = [word for word in words if word not in (*_UNITS, *_TYPES, *_PARTS, *_FILLERS)]
    name = "_".join(rest)
    if flash := _FLASH.fullmatch(name):
        version = None if flash[1] == "2" else flash[1]
        return PlotLine(column, "flash_attn", unit, dtypes, parts, version)
    if not name:
        return (
            PlotLine(column, None, unit, dtypes, parts) if unit or parts & {"fc1", "fc2"} else None
        )
    if name in _BACKENDS or (backend_in(name) and not is_spread(column)):
        is_plain = TELLING_WORDS.isdisjoint(rest) and not {"speedup", "vs", "ratio"} & {*rest}
        return (
            PlotLine(column, _BACKENDS.get(name, name), unit, dtypes, parts) if is_plain else None
        )
    return None


def is_spread(column: str) -> bool:
    """Whether it is one of those that perf_report can add to its lines."""
    return column == "diff" or not {"min", "max"}.isdisjoint(column.split("_")[1:])


def lines_in(columns: Columns) -> list[PlotLine]:
    return list(filter(None, map(line_in, columns)))


def lines_of(sheet: Sheet, table: Table, known: Collection[str]) -> list[PlotLine]:
    """Any column that is neither a line nor `known` is refused."""
    if any(table.heading(at) == "..." for at in range(len(table.headings))):
        raise InputError(
            f"pandas left out columns of the table at line {table.line}. Import the report's CSV, "
            "or print it in a wider terminal."
        )
    lines = lines_in(table.columns)
    names = [line.column for line in lines]
    spreads = [name for name in table.columns if is_spread(name) and line_in(_unspread(name))]
    sheet.require_known(table, {*known, *names, *spreads, "diff"})
    if twice := next(
        (name for name, count in Counter(table.columns).items() if name and count > 1), None
    ):
        raise InputError(f"Line {table.line} has the column {twice[:60]} twice. Keep one.")
    return lines


def _unspread(column: str) -> str:
    return re.sub(r"_m(in|ax)(?![a-z])", "", column)


def unit_in(settings: Mapping[str, str]) -> str | None:
    """That which a title states, or a command asks for."""
    if "unit" in settings:
        return _UNITS.get(settings["unit"], "gflops")
    return "ms" if "return_time" in settings else _METRICS.get(settings.get("metric", ""))


def with_units(
    sheet: Sheet,
    table: Table,
    lines: list[PlotLine],
    describe: Describe,
    stated: str | None,
    usual: str | None = None,
) -> list[PlotLine]:
    """For lines that name no unit. `usual` is that of a report with no flag for another."""
    if not (bare := [line for line in lines if not line.unit]):
        return lines
    if not stated:
        sheet.used.add("unit")
    judged = [line for line in bare if line.is_triton] or bare
    unit = stated or sheet.hints.unit or _likely_unit(sheet, table, judged, describe, usual)
    return [line if line.unit else replace(line, unit=unit) for line in lines]


def _likely_unit(
    sheet: Sheet, table: Table, lines: list[PlotLine], describe: Describe, usual: str | None
) -> str:
    values = list(islice(_values(table, lines, describe), _ROWS_JUDGED))
    times = {
        unit: [(call, _time_us(call, value, unit)) for call, value in values]
        for unit in (TFLOPS, "ms")
    }
    odd = {unit: sum(_is_odd(*one, sheet.device) for one in own) for unit, own in times.items()}
    best, other = sorted(odd, key=odd.__getitem__)
    names = {TFLOPS: "TFLOP/s", "ms": "milliseconds"}
    if 2 * odd[best] < odd[other] and 8 * odd[best] <= len(values) and best != usual:
        sheet.assume(
            f"The values are {names[best]}, since as {names[other]} they do not fit the device; "
            "--unit names another unit."
        )
        return best
    pairs = zip(times[TFLOPS], times["ms"], strict=True)
    is_usual = usual and odd[usual] == odd[best]
    if is_usual or sheet.hints.lenient or all(math.isclose(a[1], b[1]) for a, b in pairs):
        sheet.assume("The values are TFLOP/s, the tool's default; --unit ms says they are times.")
        return TFLOPS
    call, value = values[0]
    raise MissingFlagError(
        f"The table at line {table.line} names no unit, and its {value:g} may be TFLOP/s, which is "
        f"{_time_us(call, value, TFLOPS) / 1000:.3g} ms, or a time. Give --unit tflops or "
        "--unit ms."
    )


def _values(
    table: Table, lines: list[PlotLine], describe: Describe
) -> Iterator[tuple[TimedCall, float]]:
    for number, row in table.rows:
        cells = table.named(row)
        for line in lines:
            try:
                table.require_width(row)
                require_uncut(table, number, row)
                if 0 < (value := cells.number(line.column)) < math.inf:
                    yield describe(cells, line), value
            except MissingFlagError:
                raise
            except InputError:
                continue


def _is_odd(call: TimedCall, time_us: float, device: str) -> bool:
    dtype = call.problem.dtype or ""
    if time_us < 1 or above_peak(call.flops / 1e6 / time_us, dtype, device):
        return True
    peak, bandwidth = peak_of(dtype, device) or _USUAL_TFLOPS, _bandwidth(device)
    roofline_us = max(call.flops / 1e6 / peak, (call.problem.bytes or 0) / 1e3 / bandwidth)
    return time_us > _SLOWEST * max(roofline_us, _LAUNCH_US)


@lru_cache(maxsize=16)
def _bandwidth(device: str) -> float:
    return next((peak.bandwidth_gbs for peak in listed_peaks(device)), _USUAL_GBS)


def _time_us(call: TimedCall, value: float, unit: str | None) -> float:
    if unit in MICROSECONDS:
        return value * MICROSECONDS[unit]
    if unit != BANDWIDTH:
        return value and call.flops / value / (1e3 if unit == "gflops" else 1e6)
    if call.bytes is None:
        raise InputError(
            "It is in GB/s, and the script's versions count its bytes in different ways. Run it "
            "with --metric time or --metric throughput."
        )
    return value and call.bytes / value / 1e3


def read_lines(
    sheet: Sheet,
    table: Table,
    lines: Sequence[PlotLine],
    describe: Describe,
    zero_is_skip: bool = False,
) -> None:
    def take(number: int, row: list[str]) -> None:
        if not "".join(row).strip(". "):
            raise OmittedError("pandas left out rows here, which the report's CSV has")
        require_uncut(table, number, row)
        cells = table.named(row)
        timed: dict[object, list[tuple[PlotLine, TimedCall]]] = {}
        left_out = []
        for line in lines:
            try:
                call = describe(cells, line)
                if zero_is_skip and optional_number(cells, line.column) == 0:
                    raise OmittedError("the script gives 0 for what it skips or only tests")
            except OmittedError as why:
                left_out.append((line, why))
                continue
            key = call.problem, line.backend, line.version, variant_name(call.variant)
            timed.setdefault(key, []).append((line, call))
        if not timed:
            raise left_out[0][1]
        rows = [_row(number, cells, own, _backend(sheet, own[0], lines)) for own in timed.values()]
        sheet.rows.extend(rows)
        for line, reason in left_out:
            heading = table.heading(table.columns.index(line.column))
            sheet.assume(f"Values under {heading[:60]} are left out: {reason}.")

    sheet.each_row(table, take)


def _backend(sheet: Sheet, timed: tuple[PlotLine, TimedCall], lines: Sequence[PlotLine]) -> str:
    named = timed[0].backend or timed[1].backend
    if not named or (sheet.hints.backend and len({line.backend for line in lines}) == 1):
        return sheet.backend("triton")
    return named


def _row(number: int, cells: Cells, timed: list[tuple[PlotLine, TimedCall]], backend: str) -> Row:
    """One kernel may have a column of times and one of rates."""
    line, call = min(
        timed, key=lambda own: (own[0].unit not in MICROSECONDS, own[0].unit != TFLOPS)
    )
    if len({own.unit for own, _ in timed}) < len(timed):
        raise InputError(f"Another column is of the same kernel as {line.column[:60]}. Keep one.")
    variant = variant_name({**call.variant, **({"version": line.version} if line.version else {})})
    tags = tuple(cells[name] for name in ("model", "model_name") if name in cells)
    row = Row(number, call.problem, backend, None, variant=variant, tags=tags)
    value = optional_number(cells, line.column)
    if value is None or math.isnan(value):
        return row._replace(status="run_failed", reason="the report has no value for it")
    row = row._replace(
        time_us=_time_us(call, value, line.unit), printed=value, suspect=call.suspect
    )
    for rate in (own.column for own, _ in timed if own.unit == TFLOPS and own is not line):
        with contextlib.suppress(InputError):
            ours = (call.problem.flops or 0) / call.flops
            row = row._replace(
                tflops=cells.number(rate) * ours, rounding=rounding_of(cells[rate]) * ours
            )
    return row


def require_uncut(table: Table, number: int, row: list[str], least_decimals: int = 4) -> None:
    """The tools end every line, and print a column's numbers with `least_decimals` or more."""
    if number != table.line + len(table.below) or table.below[-1].endswith(("\n", "\r")):
        return
    own = _decimals(row[-1])
    others = [_decimals(cells[-1]) for _, cells in table.rows[-4:-1]]
    if others:
        is_cut = own < least_decimals <= min(others)
    else:
        is_cut = own == 0 and max(map(_decimals, row)) > 0
    if is_cut and re.fullmatch(r"[\d.,]*", row[-1]):
        raise InputError("The file ends within this row's last number; it may be cut short.")


def _decimals(cell: str) -> int:
    found = re.search(r"[.,](\d*)$", cell.strip()[-40:])
    return len(found[1]) if found else 0
