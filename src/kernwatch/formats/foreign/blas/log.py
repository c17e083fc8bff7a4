"""The results in a log of rocblas-bench or hipblaslt-bench, each with the command that gave it."""

import re
from dataclasses import dataclass, field, replace

from kernwatch.formats.aligned import without_colours
from kernwatch.formats.foreign.cells import is_absent
from kernwatch.formats.foreign.sheet import Sheet
from kernwatch.formats.problem_lists.blas import bench_flags, names_problem
from kernwatch.formats.table import Table, column_name

Flags = dict[str, str]
# The first name, after whatever a logger put before it and the solution's number.
_FIRST = re.compile(r"(?:\[(\d{1,9})\]:?\s*)?(transa|function|a_type)\W*$", re.I)
_COMMAND = re.compile(r"(hipblaslt|rocblas)-bench\S{0,20}+\s++(?=--?\w)")
_CLOCK = re.compile(r"\d\d:\d\d:\d\d")
_FIRST_VALUE = re.compile(r"[ntc]|\w*(gemm|matmul)\w*|\w+_[rc]", re.I)
_DEVICE = re.compile(r"Device ID (\d{1,4}) ?: *([^,;\t\r\n\"]{0,200})", re.I)
_CHOSEN = re.compile(r"Target device ID is (\d{1,4})", re.I)
_SHAPE = {"m": "", "n": "", "k": "", "transa": "n", "transb": "n"}
_LONGEST_LINE = 1 << 14


@dataclass
class Result:
    """A line of values. With no table, a line that stands where one would."""

    line: int
    table: Table | None = None
    cells: list[str] = field(default_factory=list)
    solution: int = 0
    is_winner: bool = False
    # The solutions of one problem share it.
    call: int = 0
    command: Flags | None = None
    # Else the command is that of an earlier call, and only hints at this one's types.
    is_own_command: bool = False
    # Of a line with no table: the library found no solution, or the function is no GEMM.
    has_failed: bool = False

    @property
    def shape(self) -> tuple[str, ...]:
        named = self.table.named(self.cells) if self.table else {}
        return tuple(named.get(name, "").lower() for name in _SHAPE)


class _Log:
    def __init__(self, sheet: Sheet, library: str) -> None:
        self.sheet, self.library = sheet, library
        # Commands with nothing between them, and the results up to the next command.
        self.parts: list[tuple[list[Flags], list[Result]]] = [([], [])]
        self.devices: dict[int, str] = {}
        self.chosen = self.calls = 0
        self.begun = ""
        self.is_winner = self.is_other_function = False

    def see(self, number: int, line: str) -> None:
        """A line that is neither the names nor the values of a GEMM."""
        line, self.begun = (self.begun + without_colours(line).rstrip())[:_LONGEST_LINE], ""
        lower = line.lower()
        if "-BENCH" in line:
            line = lower
        if line.endswith("\\") and "-bench" in line:
            self.begun = f"{line[:-1]} "
        elif "-bench" in line and (found := _COMMAND.search(line)):
            if found[1] == self.library:
                self._command(bench_flags(line[found.start() :].rstrip("`")))
        elif found := _DEVICE.search(line):
            self.devices[int(found[1])] = found[2]
        elif found := _CHOSEN.search(line):
            self.chosen = int(found[1])
        elif "winner" in lower:
            self.is_winner = True
        elif "no solution found" in lower:
            self.add(Result(number, has_failed=True))
        elif "rocblas-gflops" in lower or "rocblas-gb/s" in lower:
            self.is_other_function = True
            self.add(Result(number))

    def _command(self, flags: Flags) -> None:
        if self.parts[-1][1]:
            self.parts.append(([], []))
        self.parts[-1][0].append(flags)
        self.chosen = int(own) if re.fullmatch("[0-9]{1,4}", own := flags.get("device", "")) else 0

    def add(self, result: Result) -> None:
        self.calls += not result.solution and not result.is_winner
        result.call = self.calls
        self.parts[-1][1].append(result)
        if self.devices:
            self._ran_on(self.devices.get(self.chosen) or next(iter(self.devices.values())))
            self.devices = {}

    def _ran_on(self, banner: str) -> None:
        name, *target = re.split(r"\b(gfx\w+)", banner, maxsplit=1, flags=re.I)
        # The second is what ROCm calls a card that it has no name for.
        if (name := name.strip()).lower() not in ("", "amd radeon graphics"):
            self.sheet.ran_on_device(name)
        if target:
            self.sheet.ran_on(target[0])

    def read(self, table: Table) -> None:
        named, skipped, solution = _without_prefix(table)
        is_winner, self.is_winner, self.is_other_function = self.is_winner, False, False
        has_values = False
        rows = dict(table.rows)
        for number, line in enumerate(table.below, table.line + 1):
            values = _values(rows.get(number, [])[skipped:], named)
            if values is None:
                self.see(number, line)
            elif not self.is_other_function:
                has_values = True
                self.add(Result(number, named, values, solution, is_winner or self.is_winner))
                is_winner = self.is_winner = False
        if not has_values:
            self.add(Result(table.line, named, solution=solution))


def results_in(sheet: Sheet, tables: list[Table], library: str) -> list[Result]:
    log = _Log(sheet, library)
    for number, line in enumerate(tables[0].above, tables[0].line - len(tables[0].above)):
        log.see(number, line)
    for table in tables:
        log.read(table)
    for commands, results in log.parts:
        if commands and names_problem(commands[-1]):
            _pair(commands, results)
    return [result for _, results in log.parts for result in results]


def _without_prefix(table: Table) -> tuple[Table, int, int]:
    """Its header alone, how many cells come before it, and the solution's number."""
    headings = [without_colours(table.heading(at)) for at in range(len(table.columns))]
    # Python's logging has a comma after the seconds.
    skipped = int(bool(_CLOCK.search(headings[0])) and not _FIRST.search(headings[0]))
    headings, solution = headings[skipped:], 0
    if first := _FIRST.search(headings[0]):
        headings[0], solution = first[2], int(first[1] or 0)
    columns = tuple(map(column_name, headings))
    return replace(table, columns=columns, headings=headings, rows=[]), skipped, solution


def _values(cells: list[str], table: Table) -> list[str] | None:
    """None for a line of other output."""
    if not cells:
        return None
    cells = [without_colours(cell).rstrip("` ") for cell in cells]
    if table.columns[0] in ("transa", "function", "a_type"):
        first = re.split(r"[\s:\]>]", cells[0].strip()[-200:])[-1]
        if _FIRST_VALUE.fullmatch(first) and (len(cells) > 1 or first == cells[0].strip()):
            is_prose = len(first) > 1 and len(cells) <= len(table.columns) // 2
            return None if is_prose and table.columns[0] == "transa" else [first, *cells[1:]]
    numbers = sum(not is_absent(cell) and cell.strip()[0].isdecimal() for cell in cells)
    is_row = len(cells) == len(table.columns) or numbers >= 6
    return cells if is_row and numbers else None


def _pair(commands: list[Flags], results: list[Result]) -> None:
    """Commands may all be listed first, or one may have printed nothing."""
    given: dict[tuple[str, ...], list[Flags]] = {}
    for flags in commands:
        given.setdefault(tuple(flags.get(*own) for own in _SHAPE.items()), []).append(flags)
    calls: dict[tuple[str, ...], dict[int, list[Result]]] = {}
    for result in results:
        calls.setdefault(result.shape, {}).setdefault(result.call, []).append(result)
    for shape, own in calls.items():
        fitting = given.get(shape, [])
        for at, (call, solutions) in enumerate(own.items()):
            for result in solutions:
                result.command = (fitting or commands)[at if len(fitting) == len(own) else -1]
                result.is_own_command = bool(fitting) or call == results[0].call
