"""What `iree-benchmark-module` writes: Google Benchmark's JSON and console rows.

Wave's tests keep the console rows as a JSON list. None of these names its problem.
"""

import contextlib
import re
from typing import Any, NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError, Row, Sheet, problem_in
from kernwatch.formats.table import read_number, split_lines
from kernwatch.model.kernel import variant_name
from kernwatch.model.problem import Problem
from kernwatch.model.run import parse_date
from kernwatch.ops import parse_problem

NAME = "iree-benchmark-module"
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
_CONSOLE_ROW = re.compile(r"^BM_\S{1,500}/real_time\S{0,20} ", re.M)
_AGGREGATE = re.compile(r"_(mean|median|stddev|cv)$")


class _Entry(NamedTuple):
    line: int
    function: str
    aggregate: str | None
    time_us: float | None
    error: str | None = None


def fits_json(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("benchmarks"), list)
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, list) and bool(first) and str(first[0]).startswith("BM_")


def fits_console(text: str) -> bool:
    return _CONSOLE_ROW.search(text) is not None


def read_json(sheet: Sheet, value: Any) -> None:
    sheet.counting = "entry"
    if isinstance(value, dict):
        with contextlib.suppress(KeyError, TypeError, InputError):
            sheet.stated = sheet.stated._replace(date=parse_date(str(value["context"]["date"])))
        value = value["benchmarks"]
    _read(sheet, list(enumerate(value, 1)))


def read_console(sheet: Sheet, text: str) -> None:
    lines = enumerate(split_lines(text), 1)
    _read(sheet, [(n, line.split(None, 1)) for n, line in lines if _CONSOLE_ROW.match(line)])


def _read(sheet: Sheet, records: list[tuple[int, Any]]) -> None:
    sheet.written_by(NAME)
    problem, backend = _problem(sheet), sheet.backend("iree")
    sheet.read += len(records)
    functions: dict[str, list[_Entry]] = {}
    for line, record in records:
        try:
            entry = (_from_console if isinstance(record, list) else _from_json)(line, record)
            functions.setdefault(entry.function, []).append(entry)
        except InputError as error:
            sheet.refuse(line, error)
    if len(functions) > 1:
        sheet.assume(f"All {len(functions)} functions compute {problem.id}; each is a variant.")
    for function, entries in functions.items():
        variant = variant_name({"function": function} if len(functions) > 1 else {})
        samples = _samples(entries)
        sheet.summaries += len(entries) - len(samples)
        for entry in samples:
            row = Row(entry.line, problem, backend, entry.time_us, variant=variant)
            failed = row._replace(status="run_failed", reason=entry.error)
            sheet.rows.append(failed if entry.error else row)


def _samples(entries: list[_Entry]) -> list[_Entry]:
    """The repetitions; an aggregate only where the tool was told to report nothing else."""
    for aggregate in (None, "median", "mean"):
        if chosen := [entry for entry in entries if entry.aggregate == aggregate]:
            return chosen
    return []


def _problem(sheet: Sheet) -> Problem:
    sheet.used.add("problem")
    if sheet.hints.problem:
        return parse_problem(sheet.hints.problem)
    if named := problem_in(sheet.name.rpartition("/")[2]):
        sheet.assume("The problem is the one in the file's name.")
        return named
    raise MissingFlagError(
        f"{NAME} does not record what it ran. Give --problem ID, such as --problem "
        "gemm-4096x4096x4096-nt-f16-f32-f16, or name the file after that id."
    )


def _function(name: object) -> str:
    return re.sub(r"\W+", "_", str(name).split("/")[0].removeprefix("BM_"), flags=re.ASCII)


def _from_json(line: int, record: Any) -> _Entry:
    if not isinstance(record, dict) or "name" not in record:
        raise InputError("It is not a benchmark with a name.")
    function = _function(record.get("run_name") or record["name"])
    if record.get("error_occurred"):
        message = str(record.get("error_message") or "the benchmark failed")
        return _Entry(line, function, None, None, message.encode(errors="replace").decode())
    aggregate = str(record.get("aggregate_name")) if record.get("run_type") == "aggregate" else None
    if aggregate not in (None, "mean", "median"):
        return _Entry(line, function, aggregate, None)
    time_us = _time(str(record.get("real_time", "")), str(record.get("time_unit", "ms")))
    return _Entry(line, function, aggregate, time_us)


def _from_console(line: int, record: list[Any]) -> _Entry:
    name, rest = ([*map(str, record[:2]), "", ""])[:2]
    aggregate = found[1] if (found := _AGGREGATE.search(name)) else None
    if rest.startswith("ERROR OCCURRED"):
        return _Entry(
            line, _function(name), None, None, rest.encode(errors="replace").decode().strip()
        )
    if aggregate in ("stddev", "cv"):
        return _Entry(line, _function(name), aggregate, None)
    value, unit = [*rest.split(), "", ""][:2]
    return _Entry(line, _function(name), aggregate, _time(value, unit))


def _time(value: str, unit: str) -> float:
    if unit not in _MICROSECONDS:
        raise InputError(f"The time's unit must be ns, us, ms or s, not {unit[:20]!r}.")
    return read_number(value, "real_time") * _MICROSECONDS[unit]
