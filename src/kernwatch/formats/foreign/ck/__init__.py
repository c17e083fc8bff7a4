"""What Composable Kernel's `ckProfiler` prints. A call's result is its fastest instance."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import rounding_of
from kernwatch.formats.foreign.ck.problems import CkCall, Search, Tensor, search_of
from kernwatch.formats.foreign.sheet import Format, LogReader, OmittedError, Row, Sheet
from kernwatch.formats.problem_lists.logs import log_lines
from kernwatch.formats.table import read_number
from kernwatch.model.kernel import variant_name

CK_PROFILER = "ckProfiler"
_LONGEST = 2000
_COMMAND = re.compile(r"ckprofiler(?:\.exe)? ([a-z]\w* \d[^|;&#>`'\"]*)")
_TENSOR = re.compile(r"\b(\w{1,30}) ?: dim \d+, lengths \{([\d, ]*)\}, strides \{([\d, ]*)\}")
_RATES = re.compile(r"([^\s:]{1,30}) ms, (\S{1,30}) tflops, (\S{1,30}) gb/s,? ?(.*)")
_BEST = re.compile(r"best perf(?: for|:)")
_PAIR = re.compile(r"\b(\w{1,40}) ?= ?([^\s:]+)")
_SPLIT = re.compile(r", (?:kbatch|splitk) (\d{1,9})")
_PARAMETER = re.compile(r"(?<!\S)(name|avg_time|tflops|gb/s): ?(.*)")
_ERRORS = ("incorrect results", "max err:", "fail info:")
# Whether an instance's errors come before its Perf line, or after it. Of the others, either may.
_CHECKS_BEFORE = ("gemm_universal", "gemm_streamk", "gemm_ab_scale")
_CHECKS_AFTER = ("gemm", "batched_gemm")


@dataclass
class _Output:
    call: CkCall
    # The line of its result, and that result's time, TFLOP/s and GB/s.
    end: int = 0
    rates: list[str] = field(default_factory=list)
    # Each instance's time, and how many had been timed at each failed check.
    times: list[float] = field(default_factory=list)
    errors: set[int] = field(default_factory=set)
    splits: set[int] = field(default_factory=set)
    has_unsupported: bool = False

    @property
    def has_run(self) -> bool:
        return bool(self.call.tensors or self.times)


class _Result(NamedTuple):
    row: Row
    search: Search
    # The winner's split of k, where it may or may not have been the only one tried.
    winning_split: int


def _fits(lower: str) -> bool:
    if "best perf for datatype" in lower or ("lengths {" in lower and " instances" in lower):
        return True
    has_best = "best perf:" in lower or "best configuration parameters:" in lower
    signs = ("ckprofiler", "lengths {", "gb/s, device", "name: device")
    return has_best and any(sign in lower for sign in signs)


def _outputs(text: str) -> Iterator[_Output]:
    output = _Output(CkCall(1))
    # Of a convolution's result, which takes several lines.
    parameters: dict[str, str] | None = None
    for number, written, _ in log_lines([text]):
        line = " ".join(written[:_LONGEST].lower().split())
        if parameters is not None and (found := _PARAMETER.search(line)):
            parameters[found[1]] = found[2]
            if found[1] == "gb/s":
                output.call.winner = parameters.get("name", "")
                rates = (parameters.get(name, "") for name in ("avg_time", "tflops", "gb/s"))
                output.rates = [rate.partition(", ")[0] for rate in rates]
                yield output
                output, parameters = _Output(CkCall(number + 1)), None
            continue
        command = _COMMAND.search(line)
        tensor = _TENSOR.search(line) if "lengths" in line else None
        is_again = tensor and (output.times or tensor[1] in output.call.tensors)
        if command or is_again:
            if output.has_run or output.end:
                yield output
            output, parameters = _Output(CkCall(number)), None
        if command:
            words = command[1].split()
            is_redirected = line[command.end() :].startswith(">") and command[1][-1] != " "
            output.call.command = words[:-1] if is_redirected else words
        elif tensor:
            if not output.call.command and not output.has_run:
                output.call.line = number
            sizes = (re.findall(r"\d{1,18}", part) for part in tensor.groups()[1:])
            output.call.tensors[tensor[1]] = Tensor(*([*map(int, own)] for own in sizes))
        elif "best configuration parameters" in line:
            output.end, parameters = number, {}
        elif best := _BEST.search(line):
            _end(output, number, line[best.end() :])
            yield output
            output, parameters = _Output(CkCall(number + 1)), None
        else:
            _note(output, line)
    if output.has_run or output.end:
        yield output


def _end(output: _Output, number: int, text: str) -> None:
    output.end = number
    if rates := _RATES.search(text):
        *output.rates, output.call.winner = rates.groups()
        # One release prints no space between the layout and M.
        pairs = text[: rates.start()].replace("majorm ", "major m ")
        output.call.fields = dict(_PAIR.findall(pairs))


def _note(output: _Output, line: str) -> None:
    if "perf:" in line and (rates := _RATES.search(line)):
        try:
            output.times.append(read_number(rates[1], "The time"))
        except InputError:
            output.times.append(math.inf)
        output.splits.update(map(int, _SPLIT.findall(rates[4])))
    elif any(error in line for error in _ERRORS):
        output.errors.add(len(output.times))
    elif "does not support this problem" in line or "found 0 instances" in line:
        output.has_unsupported = True


def _read(sheet: Sheet, text: str) -> None:
    sheet.written_by(CK_PROFILER)
    results = []
    for output in _outputs(text):
        with sheet.reading(output.end or output.call.line):
            results.append(_result(sheet, output))
    splits: dict[tuple[str, str], set[int]] = {}
    keys = [(row.problem.id, variant_name(search.settings)) for row, search, _ in results]
    for key, result in zip(keys, results, strict=True):
        splits.setdefault(key, set()).add(result.search.split or result.winning_split)
    for key, (row, search, winning) in zip(keys, results, strict=True):
        # Calls that differ only in their split are never repeats of one another.
        split = search.split or winning
        is_named = (search.split or 0) > 1 or (split and len(splits[key]) > 1)
        settings = search.settings | ({"split_k": split} if is_named else {})
        sheet.rows.append(row._replace(variant=variant_name(settings)))


def _result(sheet: Sheet, output: _Output) -> _Result:
    call = output.call
    if not output.rates:
        raise InputError(
            "The call has no whole result, so it crashed or the log is cut short. Run it again, "
            "or delete its lines."
        )
    ms = read_number(output.rates[0], "The time")
    if not ms and (output.times or not output.has_unsupported):
        raise OmittedError("no instance was timed")
    tflops, rate = (read_number(text, "A rate") for text in output.rates[1:])
    call.bytes = rate * ms * 1e6
    search = search_of(sheet, call)
    winning = 0
    if search.split is None and len(output.splits) == 1:
        search = search._replace(split=min(output.splits))
    elif search.split is None and not output.splits and "kbatch" in call.fields:
        winning = int(found[0]) if (found := re.match(r"\d{1,9}", call.fields["kbatch"])) else 0
    row = Row(output.end, search.problem, sheet.tools_backend("ck"), None)
    if not ms:
        row = row._replace(status="unsupported", reason="no instance supports the problem")
        return _Result(row, search, winning)
    row = row._replace(
        time_us=ms * 1e3,
        tflops=tflops,
        rounding=rounding_of(output.rates[1]),
        suspect=search.suspect,
    )
    if _winner_failed(output, search.op):
        row = row.as_wrong("the fastest instance's output failed ckProfiler's check")
    elif output.errors:
        sheet.assume("Some instances failed their check, but not the fastest, whose time is kept.")
    return _Result(row, search, winning)


def _winner_failed(output: _Output, op: str) -> bool:
    """ckProfiler picks the fastest instance, right or wrong."""
    if not output.errors or not output.times:
        return bool(output.errors)
    at = output.times.index(min(output.times))
    # Errors where the operation prints none were gathered apart from the times, and may be any's.
    if op in _CHECKS_BEFORE:
        return bool(output.errors & {at, len(output.times)})
    if op in _CHECKS_AFTER or "conv" in op:
        return bool(output.errors & {at + 1, 0})
    return bool(output.errors & {at, at + 1})


FORMATS = [
    Format(
        CK_PROFILER,
        about="""Each call's fastest instance, on the backend `ck`. It reads `gemm` with its
        universal, split-k, stream-k and batched forms, which are variants,
        `gemm_multiply_multiply`, `gemm_ab_scale` and `grouped_conv_*`; other operations are left
        out. A convolution needs its command above it, as `set -x` prints it. Keep stderr in the
        log, or failed checks are not seen.""",
        log=LogReader(_fits, _read),
    )
]
