"""The results of PyTorch's TunableOp: an operator, its sizes, the best solution and its time."""

import csv
import math
import re
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.aligned import without_colours
from kernwatch.formats.foreign.cells import is_absent
from kernwatch.formats.foreign.sheet import Format, LogReader, OmittedError, Row, Sheet
from kernwatch.formats.foreign.tuned import (
    Settings,
    named_variant,
    padding,
    require_whole_time,
)
from kernwatch.formats.problem_lists.calls import UnknownWord, library_dtype
from kernwatch.formats.problem_lists.tunable_op import SIZES, tunable_call
from kernwatch.formats.table import decimal_mark, read_number, split_lines

NAME = "TunableOp"
_OPERATOR = re.compile(r"(?<![a-z])[a-z]{0,40}TunableOp_[\w:<>]{0,120}+", re.I)
_OTHER_OPERATOR = re.compile(r"[^,;\t]*+(?=[,;\t][nt]{2}_\d++_\d++_\d)")
_TIMED = re.compile(
    r'TunableOp_[\w:<>]{1,120}+[ \t",;|(]++[ntc]{2}_\w{1,200}+(?:\) ->)?[ \t",;|]++'
    r'[\w.:=+-]{1,200}+[ \t",;|]++(?:\d|inf|nan)',
    re.I,
)
# As PYTORCH_TUNABLEOP_VERBOSE prints a result.
_LOGGED = re.compile(r"\((\w+)\) -> ")
# What it prints of a search.
_REMARK = re.compile(r"(?:\bfor|\bfrom|\bid=\d+,) $", re.I)
_TARGET = re.compile(r'Validator\W{1,9}GCN_ARCH_NAME\W{1,9}(gfx\w+)[:",;|\s]', re.I)
_PARAMETER = re.compile(r"\b(activation|beta|c_type|d_type): *([\w.+-]+)", re.I)
_ACTIVATIONS = {"none": "none", "relu": "relu", "gelu": "gelu_tanh"}
_LONGEST_LINE = 1 << 13


class _Entry(NamedTuple):
    line: int
    operator: str
    sizes: str
    solution: str
    time: str
    rest: str


def _fits(text: str) -> bool:
    return "tunableop_" in text and bool(_TIMED.search(without_colours(text)))


def _read(sheet: Sheet, text: str) -> None:
    sheet.written_by(NAME)
    sheet.used.add("backend")
    lines = split_lines(text := without_colours(text))
    for target in (targets := dict.fromkeys(_TARGET.findall(text))):
        sheet.ran_on(target)
    entries = [entry for at, line in enumerate(lines, 1) if (entry := _entry(at, line))]
    mark = decimal_mark(entry.time for entry in entries)
    for entry in entries:
        with sheet.reading(entry.line):
            if entry.line == len(lines) and lines[-1][-1:].strip() and not entry.rest:
                # torch writes six digits, less the zeros at their end.
                require_whole_time([one.time for one in entries], usual=5 * bool(targets))
            sheet.rows.append(_row(sheet, entry, mark))
    sheet.assume("TunableOp is column-major, so M and N, and the transposes, change places.")


def _entry(number: int, line: str) -> _Entry | None:
    line = line[:_LONGEST_LINE].rstrip()
    found = _OPERATOR.search(line) or _OTHER_OPERATOR.match(line)
    if not found or line.lstrip().startswith("#"):
        return None
    rest = line[found.end() :]
    if logged := _LOGGED.match(rest):
        rest = f",{logged[1]},{rest[logged.end() :]}"
    elif rest.startswith("(") or _REMARK.search(line[: found.start()]):
        return None
    rest = rest.lstrip('"` ')
    if rest[:1] in (",", ";", "\t", "|"):
        cells = next(csv.reader([rest], delimiter=rest[0], skipinitialspace=True))[1:]
    else:
        cells = rest.split()
    sizes, solution, time, *others = (cell.strip("` \t") for cell in [*cells, "", "", ""])
    if solution.upper().startswith("BLAS_PARAMS"):  # It was not tuned.
        return _Entry(number, found[0], sizes, "", "", "")
    return _Entry(number, found[0], sizes, solution, time, " ".join(others).strip())


def _row(sheet: Sheet, entry: _Entry, mark: str | None) -> Row:
    if entry.rest and not entry.rest.upper().startswith("BLAS_PARAMS"):
        raise InputError(f"Only BLAS_PARAMS may follow the time, not {entry.rest[:40]!r}.")
    if entry.rest and not entry.rest.endswith("}"):
        raise InputError("Its BLAS_PARAMS do not end in }; the row may be cut short.")
    params = dict(_PARAMETER.findall(entry.rest.lower()))
    call = tunable_call(f"{entry.operator},{entry.sizes}", sheet, **_beyond_signature(params))
    if entry.operator[-2:].lower() != (layout := entry.sizes[:2].lower()):
        raise InputError(f"The operator ends in {entry.operator[-2:]}, but its sizes are {layout}.")
    settings = dict(_padding(entry.sizes))
    if "_tf32_" in entry.operator.lower():
        settings["compute"] = "tf32"
    if read_number(params.get("beta", "0"), "beta"):
        settings["add_c"] = 1
    # A time is never written with a thousands separator.
    mark = mark or ("," if "," in entry.time else ".")
    if is_absent(entry.time) or not (time_ms := read_number(entry.time, "The time", mark)):
        raise OmittedError("it was not timed")
    backend = sheet.hints.backend or "torch"
    row = Row(entry.line, call.problem, backend, time_ms * 1000, variant=named_variant(settings))
    if time_ms == math.inf:
        row = row._replace(status="run_failed", reason="no solution ran", time_us=None)
    return row


def _beyond_signature(params: dict[str, str]) -> dict[str, str]:
    """What only BLAS_PARAMS say of the problem."""
    if (activation := params.get("activation", "none")) not in _ACTIVATIONS:
        raise UnknownWord(f"no problem has the activation {activation[:40]}")
    others = {"activation": _ACTIVATIONS[activation]}
    # Of a batch with a wider result, torch gives the result's type only as C's.
    if params.get("c_type") != params.get("d_type") and "c_type" in params:
        others["out_dtype"] = library_dtype(params["c_type"].removesuffix("_r"))
    return others


def _padding(text: str) -> Settings:
    if not (sizes := SIZES.fullmatch(text.lower())) or not sizes["ld"]:
        return {}
    leading = dict(zip(("lda", "ldb", "ldc"), map(int, sizes["ld"].split("_")), strict=True))
    m, n, k = map(int, sizes.group(3, 4, 5))
    return padding((m, n, k), sizes[1] != "n", sizes[2] != "n", leading)


FORMATS = [
    Format(
        NAME,
        about="""PyTorch's `tunableop_results0.csv`, or the results in its verbose log. It is
        column-major, and in milliseconds. The backend is `torch`, and the winning solution is the
        variant `default`. tf32 and padding make a variant. An activation or a beta shows only in
        `BLAS_PARAMS`. Rows with no time or a time of 0 are left out.""",
        log=LogReader(_fits, _read),
    )
]
