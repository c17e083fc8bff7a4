"""Files with a call on each line, among any other output. They are read a line at a time."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.aligned import without_colours
from kernwatch.formats.problem_lists import blas, miopen, tunable_op
from kernwatch.formats.problem_lists.listed import CallTally, Listed, ProblemList, Unstated
from kernwatch.model.dtypes import FP8

_LONGEST_LINE = 1 << 16
# As `uniq -c` writes it.
_COUNT = re.compile(r"[ \t]*(\d{1,9})[ \t]")
_COMMAND_START = re.compile(
    r"(?:MIOpen\(\w+\): Command \[\w+\] )?(?:\.?/[\w./]{0,200})?"
    r"(?:(?:hipblaslt|rocblas)-bench -|MIOpenDriver \w)"
)
_Line = tuple[int, str, bool]
_SEARCH, _TUNABLE_OP = "MIOpen search", "TunableOp"
_PROFILES = ("hipBLASLt profile", "rocBLAS profile")
# How a library's own line starts, and what it has near its end.
_WHOLE_LINES = {
    "MIOpen": ("LogCmd", r" -t 1\b"),
    _SEARCH: ("LogCmd", r" -t 1\b"),
    "hipBLASLt": (r"bench --api", r"--activation_type +(none|relu|gelu|swish|clamp|sigmoid)"),
    "rocBLAS": (r"bench -f \w+( -r \w+)? --transposeA \w --tr", r"--flags \d|-r .*--ldc \d"),
}


class _Call(NamedTuple):
    tool: str
    # Without what differs between equal calls, such as a time before it.
    text: str


class _Log:
    def __init__(self) -> None:
        self.calls = CallTally()
        # These name shapes but no calls, and are read only if there is nothing else.
        self.shapes = {_TUNABLE_OP: CallTally("row"), _SEARCH: CallTally()}
        # Each tool's last line, and how many it has.
        self.last: dict[str, str] = {}
        self.lines: Counter[str] = Counter()
        self.rows_of = lru_cache(maxsize=1 << 14)(self._rows_of)

    def add(self, line: str, call: _Call) -> None:
        tally, times = self.shapes.get(call.tool, self.calls), 1
        if count := _COUNT.match(line):
            times = int(count[1])
            tally.assume("A number at the start of a line is taken as its count, from uniq -c.")
        if call.tool in _PROFILES:
            text, calls = blas.profile_entry(call.text)
            call, times = _Call(call.tool, text), times * calls
        if isinstance(rows := self.rows_of(call), str):
            tally.skip(rows, times)
        else:
            for row in rows:
                tally.add(row, times)
        self.last[call.tool] = line
        self.lines[call.tool] += 1

    def _rows_of(self, call: _Call) -> list[Listed] | str:
        """Or why there are none."""
        tally = self.shapes.get(call.tool, self.calls)
        try:
            if call.tool in ("MIOpen", _SEARCH):
                problems = miopen.command_problems(call.text, tally)
                return [Listed(problem, any_fp8=problem.dtype in FP8) for problem in problems]
            if call.tool == _TUNABLE_OP:
                return [tunable_op.tunable_call(call.text, tally)]
            read = blas.profile_call if call.tool in _PROFILES else blas.bench_call
            return [read(call.text, tally)]
        except Unstated as why:
            return str(why)

    def is_cut_off(self, line: str, call: _Call) -> bool:
        """For a last line with no end. What is left of one could read as another problem."""
        if not (before := self.last.get(call.tool)):
            return False
        if call.tool in _PROFILES:
            return not call.text.endswith("}")
        if call.tool == _TUNABLE_OP:
            is_whole = "_bias_[A-Z]\\w{3}" if "Scaled" in call.text else r"_ld(_\d+){3}"
            return "_ld_" in before and not re.search(is_whole, call.text)
        start, end = _WHOLE_LINES[call.tool]
        if not re.search(end, before) or not re.search(start, before):
            return False
        if call.tool != "MIOpen" and " -m " not in line and "--sizem" not in line:
            return True
        lacks_batch = "batched" in line and not re.search(r"--batch\w* \d", line)
        return bool(re.search(start, line)) and (lacks_batch or not re.search(end, line))

    def result(self) -> ProblemList:
        tools = [tool for tool in self.last if tool not in self.shapes]
        if not self.calls.calls:
            for tool, source in ((_TUNABLE_OP, "TunableOp file"), (_SEARCH, "MIOpen log")):
                if (own := self.shapes[tool]).calls or (own.skipped and not tools):
                    notes = (*own.notes, *self.calls.notes)
                    return ProblemList(own.rows, source, counted=False, notes=notes)
        for tool, what in ((_SEARCH, f"{miopen.SEARCH} lines"), (_TUNABLE_OP, "TunableOp rows")):
            if count := self.lines[tool]:
                self.calls.assume(f"Skipped its {count:,} {what}, which are no calls.")
        if len(tools) == 1:
            source = tools[0] if tools[0] in _PROFILES else f"{tools[0]} log"
        else:
            source = f"log of {' and '.join(dict.fromkeys(tool.split()[0] for tool in tools))}"
        return ProblemList(self.calls.rows, source, counted=True, notes=self.calls.notes)


def read_log(texts: Iterable[str], path: Path) -> ProblemList | None:
    """None if no line is a call. One bad call stops the list, as a bad row of a CSV does."""
    log, cut = _Log(), None
    for number, line, is_ended in _one_command_each(log_lines(texts)):
        if not (call := _call_in(line)):
            continue
        if not is_ended and log.is_cut_off(line, call):
            cut = f"Skipped line {number:,}, the last, which is cut off."
            continue
        try:
            log.add(line, call)
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    if cut:
        log.calls.assume(cut)
    return log.result() if log.last else None


def _one_command_each(lines: Iterable[_Line]) -> Iterator[_Line]:
    """Ranks that share a log may write two commands before either's line ends."""
    for number, line, is_ended in lines:
        if line.count("-bench ") + line.count("MIOpenDriver ") > 1 and "#" not in line:
            starts = [found.start() for found in _COMMAND_START.finditer(line)][1:]
            for start, end in pairwise([0, *starts]):
                yield number, line[start:end], True
            line = line[max(starts, default=0) :]
        yield number, line, is_ended


def _call_in(line: str) -> _Call | None:
    """Each pattern is tried only after a quick test, since most lines may be other output."""
    if line.lstrip().startswith("#"):
        return None
    if "TunableOp_" in line and (found := tunable_op.ROW.match(line)):
        return _Call(_TUNABLE_OP, f"{found[1]},{found[4]}")
    if "-bench" in line and (found := blas.BENCH.search(line)):
        return _Call("rocBLAS" if found[1] == "rocblas" else "hipBLASLt", line[found.start() :])
    if "{" in line and "BLAS_PARAMS" not in line and (found := blas.PROFILE.search(line)):
        return _Call(_PROFILES["rocblas_function" in line], line[found.start() :].rstrip())
    if ("MIOpenDriver" in line or "conv" in line) and (command := miopen.command_in(line)):
        return _Call(_SEARCH if miopen.SEARCH in line else "MIOpen", command)
    return None


def log_lines(texts: Iterable[str]) -> Iterator[_Line]:
    """Each with its number, and whether it has an end. A progress bar's return ends a line too.

    A line that ends in a backslash goes on in the next, and has the number of its last.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, rest, begun = 0, "", ""
    for text in texts:
        text = rest + newlines.decode(text).replace("\ufeff", "")
        *lines, rest = without_colours(text).split("\n")
        rest = rest[-_LONGEST_LINE:]
        for line in lines:
            number += 1
            line, begun = (begun + line.rstrip())[-_LONGEST_LINE:], ""
            if line.endswith("\\"):
                begun = f"{line[:-1]} "
            else:
                yield number, line, True
    yield number + 1, (begun + rest).rstrip("\\\0\x1a \t"), bool(newlines.decode("", final=True))
