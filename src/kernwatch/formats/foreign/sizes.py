"""Tables of problems and times that people write, in a spreadsheet or in a pull request."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign import headings
from kernwatch.formats.foreign.cells import (
    MICROSECONDS,
    backend_named,
    is_absent,
    optional_number,
    read_date,
    rounding_of,
)
from kernwatch.formats.foreign.described import SIZE, Described
from kernwatch.formats.foreign.devices import above_peak
from kernwatch.formats.foreign.headings import SHAPES, ValueColumn
from kernwatch.formats.foreign.sheet import (
    Format,
    MissingFlagError,
    Row,
    Sheet,
    Stated,
    TableReader,
    UnknownFormatError,
    is_any_fp8,
    refuse_columns,
)
from kernwatch.formats.foreign.titles import Title
from kernwatch.formats.problem_lists.shapes import (
    name_the_op,
    names_problems,
    problem_of,
    shape_columns,
    tags_of,
)
from kernwatch.formats.table import Cells, Columns, Table, read_number, unguarded
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.run import STATUSES, parse_commit
from kernwatch.ops import Problem

NAME = "sizes and times"
CLOCK = "imported"
_READ = {
    *(*Stated._fields, *SHAPES, "problem", "op", "backend", "variant", "tag", "tags"),
    *("status", "reason", "suspect", "code_hash", "pull_request"),
}
_SUMMARY = re.compile(r"total|sum|(geo)?[ .-]*mean|geometric mean|average|avg|median", re.I)
_FAILURE = re.compile(r"(cuda |hip )?oom|fail(ed|s|ure)?|error|crash(ed)?|timeout|❌", re.I)
# A spread or a change may follow a time.
_TIME = re.compile(
    r"([^a-zµμ±(]*+(?:e[+-]?\d+ *)?)([nuµμm]?s)? *(?:±[\d., ]++([nuµμm]?s\b)?.*|[±(].*)?",
    re.I | re.S,
)
_BY = re.compile(r"[x×*]|, ", re.I)
# A table with these is a tool's that has lost a column, and is told so.
_OF_TOOLS = {"mean_microseconds", "lhs", "rocblas_gflops", "hipblaslt_gflops"}
_OFF = ("0", "false", "none", "no")
_SHORTEST_KERNEL_US = 0.5

# A column of times, the backend that it is named after, and its column of rates.
_Series = tuple[ValueColumn | None, str | None, ValueColumn | None]


@dataclass(frozen=True)
class _Layout:
    sheet: Sheet
    table: Table
    series: Sequence[_Series]
    described: Described
    # Of each op, the last filled cell of each column.
    above: dict[tuple[str, str], str] = field(default_factory=dict)

    @cached_property
    def is_programs(self) -> bool:
        """A person would not call a column `time_us`."""
        return "time_us" in (
            self.table.heading(at).lower() for at in range(len(self.table.columns))
        )

    @cached_property
    def filled(self) -> set[str]:
        return {name for _, row in self.table.rows for name in self.table.named(row)}


def fits(columns: Columns) -> bool:
    usual = headings.usual_columns(columns)
    if not _names_sizes(usual) and (usual[:1] != ("",) or {*"mnk"}.isdisjoint(usual)):
        return False
    # A log's sentence may have an M, an N and a unit too.
    if not _OF_TOOLS.isdisjoint(usual) or any(name[:1].isdecimal() for name in usual):
        return False
    rates = (headings.rate_in(name) for name in usual)
    return any(map(headings.time_in, usual)) or any(rate and not rate.label for rate in rates)


def _names_sizes(usual: Columns) -> bool:
    return not SHAPES.keys().isdisjoint(usual) or names_problems(usual)


def _claims(_sheet: Sheet, table: Table) -> bool:
    """A Markdown table's title may have sizes. tritonbench's columns read like KERNEL-latency."""
    if not _names_sizes(headings.usual_columns(table.columns)):
        return table.delimiter == "|" and any(SIZE.search(line[:1000]) for line in table.above)
    return not any(heading.strip().lower().endswith("-latency") for heading in table.headings)


def _read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.format = NAME
    for table in tables:
        read_table(sheet, table)


def read_table(sheet: Sheet, table: Table) -> None:
    rows = [(line, list(map(unguarded, cells))) for line, cells in table.rows]
    kept = [row for row in rows if not _SUMMARY.fullmatch(_first_cell(row[1]))]
    sheet.read += len(rows) - len(kept)
    sheet.summaries += len(rows) - len(kept)
    table = replace(table, columns=headings.usual_columns(table.columns), rows=kept)
    described = Described(sheet, sheet.titles.get(table.line, Title(0, ())))
    layout = _Layout(sheet, table, _series(table), described)
    described.require_stated(table.columns)
    unread = _unread_columns(layout)
    before = len(sheet.rows)
    sheet.read_rows(table, lambda line, cells: _rows(line, cells, layout))
    if unread:
        sheet.assume(f"These columns are not read: {', '.join(unread[:20])}.")
        telling = [n for n in unread if not (headings.may_differ_in_repeats(n) or _is_number(n))]
        require_true_repeats(sheet, [table], sheet.rows[before:], telling, "variant")


def _first_cell(cells: list[str]) -> str:
    return next(filter(None, map(str.strip, cells)), "")


def _is_number(column: str) -> bool:
    return bool(headings.is_measure(column) or headings.time_in(column) or headings.rate_in(column))


def _series(table: Table) -> Sequence[_Series]:
    """One column of times, or one for each backend."""
    times = sorted(filter(None, map(headings.time_in, table.columns)), key=lambda own: own.rank)
    found = filter(None, map(headings.rate_in, reversed(table.columns)))
    rates = {backend_named(rate.label) or rate.label: rate for rate in found}
    plain = [own for own in times if not own.label]
    if plain or not times:
        exact = [own for own in plain if own.column == "time_us"]
        return [(next(iter(exact + plain), None), None, rates.get(""))]
    by_label = {own.label: own for own in reversed(times)}
    backends = {label: backend_named(label) for label in by_label}
    if not all(backends.values()) or len({*backends.values()}) < len(backends):
        unclear = [own for own in times if not backends[own.label]] or times
        names = " and ".join(
            repr(table.heading(table.columns.index(t.column))) for t in unclear[:9]
        )
        raise UnknownFormatError(
            f"It is not clear what ran for {names}. Keep one such column and call it Time, with "
            "its unit, and give --backend. Columns that are named after a library that kernwatch "
            "knows, such as Triton (us), may stand together. Import two commits one at a time."
        )
    alone = rates.get("") if len(by_label) == 1 else None
    in_order = sorted(by_label.values(), key=lambda own: table.columns.index(own.column))
    return [(own, (name := backends[own.label]), rates.get(name or "", alone)) for own in in_order]


def _unread_columns(layout: _Layout) -> list[str]:
    """A program that writes `time_us` may add columns of its own, if they are not a problem's."""
    table = layout.table
    values = {own.column for time, _, rate in layout.series for own in (time, rate) if own}
    read = {"", *_READ, *values, *shape_columns()}
    unread = {
        name: table.heading(at)
        for at, name in enumerate(table.columns)
        if name not in read and any("".join(row[at : at + 1]).strip() for _, row in table.rows)
    }
    refuse_columns(
        heading
        for name, heading in unread.items()
        if headings.may_change_problem(name)
        or not (layout.is_programs or headings.is_remark(name) or _is_number(name))
    )
    return list(unread)


def require_true_repeats(
    sheet: Sheet, tables: list[Table], rows: list[Row], unread: list[str], column: str
) -> None:
    """Rows of one kernel become their median, which would be no time of either of two settings."""
    cells = {line: table.named(row) for table in tables for line, row in table.rows if unread}
    first_lines: dict[object, int] = {}
    for row in rows:
        first = first_lines.setdefault((row.key, row.stated), row.line)
        for name in unread:
            if cells[first].get(name) != cells[row.line].get(name):
                raise InputError(
                    f"{row.problem.id[:100]} is in {sheet.counting} {first} and {sheet.counting} "
                    f"{row.line}, which differ in {name}. Make {name} a part of the column "
                    f"{column}, or delete it if the rows are repeats."
                )


def _rows(line: int, cells: Cells, layout: _Layout) -> list[Row]:
    sheet = layout.sheet
    if "pull_request" in cells:
        raise InputError(
            "A pull request's row needs the columns run, date, project, branch, commit, device, "
            "clock, backend and status, or it would enter a branch's history."
        )
    if (status := cells.get("status", "ok").lower()) not in STATUSES:
        raise unknown("status", status[:40], STATUSES)
    clock = cells.get("clock", CLOCK)
    if "device" not in layout.table.columns and (device := layout.described.device):
        cells["device"] = device
    if "problem" not in cells:
        stated = {*layout.table.columns, *(size for name in cells for size in SHAPES.get(name, ()))}
        cells.update({n: size for n, size in layout.described.sizes.items() if n not in stated})
    given = dict(cells)
    problem = _problem(cells, layout)
    if not layout.is_programs:
        _require_unmerged(given, problem, layout)
    row = Row(
        line,
        problem,
        "",
        None,
        variant=cells.get("variant", DEFAULT_VARIANT),
        tags=tags_of(cells),
        code_hash=cells.get("code_hash"),
        status=status,
        reason=cells.get("reason"),
        suspect=cells.get("suspect"),
        stated=stated_by(cells, clock if is_imported(clock, sheet) else f"{CLOCK}-{clock}"),
    )
    rows = []
    for time, named, rate in layout.series:
        if len(layout.series) > 1 and time and is_absent(cells.get(time.column, "")):
            continue
        backend = named if len(layout.series) > 1 or not sheet.hints.backend else None
        own = row._replace(backend=backend or _backend(cells, sheet))
        rows.append(_timed(own, problem, cells, time, rate, layout) if status == "ok" else own)
    if not rows:
        raise InputError("The row has no time.")
    return rows


def _backend(cells: Cells, sheet: Sheet) -> str:
    return cells.get("backend") or sheet.backend()


def stated_by(cells: Cells, clock: str) -> Stated:
    return Stated(
        clock=clock,
        commit=parse_commit(cells["commit"]) if "commit" in cells else None,
        date=read_date(cells["date"]) if "date" in cells else None,
        **{name: cells.get(name) for name in ("project", "branch", "device")},
    )


def is_imported(clock: str, sheet: Sheet) -> bool:
    return clock in sheet.tool_clocks or clock.startswith(CLOCK)


def _require_unmerged(given: Mapping[str, str], problem: Problem, layout: _Layout) -> None:
    """Of merged cells, a spreadsheet saves only the first, and people leave out what repeats."""
    for name in layout.table.columns:
        if name in given:
            layout.above[problem.op, name] = given[name]
        elif (above := layout.above.get((problem.op, name))) and (
            name in ("backend", *Stated._fields)
            or (name in problem.params and above.lower() != str(problem.params[name]).lower())
        ):
            raise InputError(
                f"{name} is empty, and may be its default or {above[:40]}. Fill it in."
            )


def _problem(cells: Cells, layout: _Layout) -> Problem:
    sheet = layout.sheet
    for name in cells.keys() & SHAPES:
        text = cells[name].strip("()[] ")
        sizes = _BY.split(text) if _BY.search(text) else text.split(",")
        if len(sizes) != len(SHAPES[name]) or cells.keys() & SHAPES[name]:
            example = "x".join(["64", "32", "16", "8"][: len(SHAPES[name])])
            raise InputError(f"{name} must read like {example}, not {cells[name][:40]!r}.")
        cells.update(zip(SHAPES[name], sizes, strict=True))
    if "problem" in cells:
        if is_any_fp8(cells.get("dtype", "")) and "-f8" in cells["problem"]:
            del cells["dtype"]
        return problem_of(cells)
    if "dtype" not in cells:
        if "dtype" in layout.table.columns and "dtype" in layout.filled and not sheet.hints.dtype:
            raise InputError("dtype is empty. Fill it in, or give --dtype for all such rows.")
        cells["dtype"] = layout.described.dtype
    for name, text in cells.items():
        if "dtype" in name and is_any_fp8(text):
            cells[name] = sheet.parse_dtype(text, cells.get("device"))
    if "topk" not in cells:
        cells.pop("tokens", None)
    if "op" not in cells:
        name_the_op(cells)
    problem = problem_of(cells)
    for name in cells.keys() & shape_columns() - problem.params.keys():
        if cells[name].lower() not in _OFF and not hasattr(problem, name):
            raise InputError(f"{name} is {cells[name][:40]}, but no {problem.op} has a {name}.")
    if "trans_b" in problem.params and not cells.keys() & {"trans_a", "trans_b"}:
        which = "only B" if problem.params["trans_b"] else "neither matrix"
        sheet.assume(f"In a {problem.op}, {which} is transposed; trans_a and trans_b say more.")
    if "causal" in problem.params and "causal" not in cells and layout.described.is_causal:
        cells["causal"] = "1"
        return problem_of(cells)
    return problem


def _timed(
    row: Row,
    problem: Problem,
    cells: Cells,
    time: ValueColumn | None,
    rate: ValueColumn | None,
    layout: _Layout,
) -> Row:
    if _FAILURE.fullmatch(text := cells.get(next(own.column for own in (time, rate) if own), "")):
        return row._replace(status="run_failed", reason=row.reason or text)
    if rate and (stated := optional_number(cells, rate.column)) is not None:
        scale = float(rate.unit or 1)
        row = row._replace(tflops=stated * scale, rounding=rounding_of(cells[rate.column]) * scale)
    if time:
        return row if is_absent(text) else row._replace(time_us=_time_us(row, text, time, layout))
    if problem.family != "gemm":
        raise InputError("Tools count its FLOPs in different ways, so it needs a column of times.")
    time_us = row.tflops and (problem.flops or 0) / row.tflops / 1e6
    return row._replace(time_us=time_us, printed=row.tflops)


def _time_us(row: Row, text: str, time: ValueColumn, layout: _Layout) -> float:
    sheet, table = layout.sheet, layout.table
    found = _TIME.fullmatch(re.sub(r"\+/?-", "±", text[:200]))
    number, unit = (found[1], found[2] or found[3]) if found else (text, None)
    if not (unit := re.sub("[µμ]", "u", unit.lower()) if unit else time.unit):
        sheet.used.add("unit")
        if (unit := sheet.hints.unit) not in MICROSECONDS:
            heading = table.heading(table.columns.index(time.column))
            raise MissingFlagError(f"{heading[:60]!r} has no unit. Give --unit ns, us, ms or s.")
    scale = MICROSECONDS[str(unit)]
    if table.mark is None:
        readings = {read_number(number, time.column, mark) * scale for mark in ".,"}
        fitting = [time_us for time_us in readings if _is_possible(time_us, row, sheet)]
        if len(fitting) == 1:
            return fitting[0]
        if table.delimiter == "|" and _has_whole_numbers(table, time.column):
            return max(readings)
    return read_number(number, time.column, table.mark) * scale


def _is_possible(time_us: float, row: Row, sheet: Sheet) -> bool:
    """For `6,120` in a table whose other numbers do not show its decimal mark."""
    tflops = (row.problem.flops or 0) / 1e6 / time_us if time_us > 0 else 0
    if row.tflops and tflops:
        return 0.5 < tflops / row.tflops < 2
    return time_us > _SHORTEST_KERNEL_US and not above_peak(
        tflops, row.problem.dtype or "", sheet.device
    )


def _has_whole_numbers(table: Table, column: str) -> bool:
    """Beside 987, 1,234 is not a number with three decimals."""
    return any(table.named(row).get(column, "").isdecimal() for _, row in table.rows)


FORMATS = [
    Format(
        NAME,
        about="""A table that a person wrote, as CSV or as Markdown from a pull request. See [tables
        of your own](#tables-of-your-own).""",
        table=TableReader(fits, _read, _claims),
        is_tool=False,
    )
]
