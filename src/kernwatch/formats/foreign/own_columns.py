"""Tables in kernwatch's own columns, as CSV, JSON or Parquet.

Rows that name their run, as those of `export` and `results` do, come back as that run, with its
clock. Other rows are imported like any tool's.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import partial
from typing import Any

from kernwatch.errors import InputError, unknown
from kernwatch.formats import format1, store_data
from kernwatch.formats.foreign import sizes
from kernwatch.formats.foreign.cells import optional_number, read_date, read_truth, rounding_of
from kernwatch.formats.foreign.checks import why_no_time, why_suspect
from kernwatch.formats.foreign.sheet import (
    Format,
    Sheet,
    TableReader,
)
from kernwatch.formats.problem_lists.shapes import (
    names_problems,
    problem_of,
)
from kernwatch.formats.records import add_metrics, add_problem, from_record, read_problem
from kernwatch.formats.table import MAX_LINES, Cells, Columns, Table, guarded, unguarded
from kernwatch.model.alert import TRIAGE_STATES, Triage
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import (
    CODE_HASH_KINDS,
    METHOD,
    ORDER_SOURCES,
    RUN_KINDS,
    STATUSES,
    Measurement,
    Revision,
    Run,
    RunData,
    parse_commit,
    parse_date,
)
from kernwatch.ops import built_in_ops, op_names

NAME = "kernwatch"
NOTES = "triage notes"
_RUN_COLUMNS = ("run", "date", "project", "branch", "commit", "device")
_OF_A_RUN = (*_RUN_COLUMNS, "clock", "backend", "status")
_NUMBERS = ("time_us", "noise", "check_error", "span_us")
_JSON = ("tags", "toolchain", "codegen", "samples_us", "device_kernels", "metrics")
_TRUTHS = ("settled", "checked", "cached")
_MAX_COLUMNS = 500
_FIELDS = [item.name for item in fields(Measurement)]


def fits(columns: Columns) -> bool:
    return "time_us" in columns and names_problems(columns)


def table_of(records: list[Any]) -> Table:
    """JSON objects or Parquet's rows, as the cells that a CSV would have."""
    objects = [record if isinstance(record, dict) else {} for record in records]
    columns = tuple(dict.fromkeys(key for record in objects for key in record))
    if len(columns) > _MAX_COLUMNS or len(objects) > MAX_LINES:
        raise InputError(f"It is over the limits of {MAX_LINES:,} rows and {_MAX_COLUMNS} columns.")
    rows = [[_as_cell(record.get(name)) for name in columns] for record in objects]
    return Table(columns, 0, rows=list(enumerate(rows, 1)))


def _as_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return guarded(_text(value)) if isinstance(value, str) else "" if value is None else str(value)


def _text(value: Any) -> str:
    """JSON can spell half a surrogate pair, which no store can hold."""
    return str(value).encode(errors="replace").decode()


def read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.format = NAME
    for table in tables:
        if set(_OF_A_RUN).issubset(table.columns):
            table.rows = [(line, list(map(unguarded, cells))) for line, cells in table.rows]
            sheet.runs += _restore(sheet, table)
            _read_store_data(sheet, table, alone=len(tables) == 1)
            sheet.is_export = "order_source" in table.columns
        else:
            sizes.read_table(sheet, table)


def _restore(sheet: Sheet, table: Table) -> list[RunData]:
    runs: dict[str, RunData] = {}
    first_rows: dict[str, dict[str, str]] = {}
    seen = set()

    def take(_line: int, row: list[str]) -> None:
        cells, exact = table.named(row), dict(zip(table.columns, row, strict=True))
        defined = _defined_problem(cells)
        result = _result(cells, exact, defined)
        name = exact["run"]
        if name not in runs:
            runs[name], first_rows[name] = _run(cells, exact), exact
        for column in _RUN_COLUMNS:
            if (first := first_rows[name][column]) != exact[column]:
                raise InputError(
                    f"{column} is {exact[column][:80]!r}, but {first[:80]!r} in the first row of "
                    f"the run {name}. Make them equal, or give one of them another run."
                )
        if format1.NAMING_KEY not in cells:
            result = format1.with_true_variant(result, runs[name].run)
        if (name, result.key) in seen:
            raise InputError(f"The run {name} has this kernel in an earlier row.")
        _add_definitions(runs[name], defined, cells)
        seen.add((name, result.key))
        runs[name].measurements.append(result)

    sheet.each_row(table, take)
    return [_with_kind(data, sheet) for data in runs.values()]


def _read_store_data(sheet: Sheet, table: Table, *, alone: bool) -> None:
    if store_data.COLUMN not in table.columns:
        return
    index = table.columns.index(store_data.COLUMN)
    if cells := {line: row[index] for line, row in table.rows if any(row[index : index + 1])}:
        try:
            sheet.whole = store_data.unpack(cells.values(), sheet.runs) if alone else None
        except InputError as error:
            sheet.refuse(min(cells), error)
        if sheet.whole is None:
            sheet.assume(
                "Its rows are no longer those of the whole export, so the store's hidden runs, "
                "decisions and git ancestry are not taken from it."
            )


def _defined_problem(cells: Cells) -> ProblemRecord | None:
    """A row that defines its problem needs no op's code. Its other cells must agree."""
    if "problem_definition" in cells:
        record = _json(cells["problem_definition"], "problem_definition")
    elif {"problem", "op", "family", "params"} <= cells.keys() and (
        cells["op"] not in op_names()
        or (cells["op"] in built_in_ops() and cells["family"] == "other")
    ):
        # The output of `results` has all but the bytes.
        record = {name: cells.get(name) for name in ("op", "family", "dtype")}
        record |= {"id": cells["problem"], "params": _json(cells["params"], "params")}
        record["flops"] = cells.whole("flops") if "flops" in cells else None
    else:
        return None
    try:
        problem = read_problem(record)
    except ValueError as error:
        raise InputError(f"problem_definition: {error}.") from None
    params = {name.lower(): value for name, value in problem.params.items()} | problem.params
    stated = {name: params.get(name) for name in format1.COLUMNS}
    stated |= {"problem": problem.id, "op": problem.op, "dtype": problem.dtype}
    for name in stated.keys() & cells.keys():
        value = stated[name]
        cell = cells.number(name) if isinstance(value, int | float) else cells[name]
        if cell != (value.strip() if isinstance(value, str) else value):
            raise InputError(
                f"{name} is {cells[name][:80]}, which does not fit problem_definition."
            )
    return problem


def _add_definitions(data: RunData, problem: ProblemRecord | None, cells: Cells) -> None:
    if problem:
        add_problem(data.problems, problem)
    if "metric_definitions" in cells:
        metrics: dict[str, Metric] = {}
        try:
            records = _json(cells["metric_definitions"], "metric_definitions")
            add_metrics(metrics, [*data.run.metrics, *(from_record(Metric, r) for r in records)])
        except (ValueError, TypeError) as error:
            raise InputError(f"metric_definitions: {error}.") from None
        data.run.metrics[:] = metrics.values()


def _result(cells: Cells, exact: dict[str, str], defined: ProblemRecord | None) -> Measurement:
    record: dict[str, Any] = {name: exact[name] for name in _FIELDS if exact.get(name)}
    record |= {name: optional_number(cells, name) for name in _NUMBERS if name in record}
    record |= {name: _json(record[name], name) for name in _JSON if name in record}
    record |= {name: read_truth(record[name], name) for name in _TRUTHS if name in record}
    if "events" in record:
        record["events"] = cells.whole("events")
        if not 0 <= record["events"] < 1 << 63:
            raise InputError("events is out of range.")
    if "code_hash_kind" in record:
        record["code_hash_kind"] = _choice(
            record["code_hash_kind"], "code_hash_kind", CODE_HASH_KINDS
        )
    problem = defined or problem_of(cells)
    record |= {"problem": problem.id, "status": _choice(cells["status"], "status", STATUSES)}
    if record["status"] == "ok":
        if why := why_no_time(record.get("time_us")):
            record |= {"status": "invalid", "reason": why, "time_us": None}
        elif "suspect" not in record and not isinstance(problem, ProblemRecord):
            stated = optional_number(cells, "tflops")
            rounding = rounding_of(cells.get("tflops", ""))
            record["suspect"] = why_suspect(problem, record["time_us"], stated, "", rounding)
    try:
        result = from_record(Measurement, record)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if "code_hash_kind" in exact:
        return result
    return replace(result, code_hash_kind=format1.code_hash_kind(result))


def _run(cells: Cells, exact: dict[str, str]) -> RunData:
    name, project, branch, device = (
        cells[column] and exact[column] for column in ("run", "project", "branch", "device")
    )
    date = read_date(cells["date"])
    revision = Revision(
        project=project,
        branch=branch,
        commit=parse_commit(cells["commit"]),
        commit_date=read_date(cells.get("commit_date", date)),
        order_source=_choice(cells.get("order_source", "measured"), "order_source", ORDER_SOURCES),
        pull_request=cells.whole("pull_request") if "pull_request" in cells else None,
        base_line=[parse_commit(cells["merge_base"])] if "merge_base" in cells else [],
    )
    if not 0 <= (revision.pull_request or 0) < 1 << 63:
        raise InputError(f"There is no pull request {revision.pull_request}.")
    method = cells.whole("method") if "method" in cells else METHOD
    if not 0 <= method < 1 << 31:
        raise InputError(f"There is no method {method}.")
    run = Run(
        id=name,
        kind=_choice(cells["kind"], "kind", RUN_KINDS) if "kind" in cells else "",
        revision=revision,
        device=device,
        date=date,
        started=date,
        target=exact.get("target") or None,
        host=exact.get("host") or None,
        method=method,
    )
    return RunData(run, finished=date, complete=cells.get("state") != "partial")


def _with_kind(data: RunData, sheet: Sheet) -> RunData:
    """`results` does not print a run's kind, so it is inferred from the clocks."""
    clocks = {result.clock for result in data.measurements if result.clock}
    if any(sizes.is_imported(clock, sheet) for clock in clocks):
        kind = "imported"
    else:
        statuses = {result.status for result in data.measurements}
        kind = "built" if "built" in statuses and "ok" not in statuses else "measured"
    run = replace(data.run, kind=data.run.kind or kind, planned=len(data.measurements))
    return replace(data, run=run)


def _choice(text: str, name: str, choices: Iterable[str]) -> str:
    if text.lower() not in choices:
        raise unknown(name, text[:40], choices)
    return text.lower()


def _json(text: str, name: str) -> Any:
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        raise InputError(f"{name} must be JSON, not {text[:40]!r}.") from None


def _finite(text: str) -> float:
    """Samples are stored as 32-bit floats."""
    if not abs(number := float(text)) < 1e38:
        raise ValueError(text)
    return number


# The decisions about alerts that `kernwatch export --notes` writes.

_NEEDED_IN_NOTES = ("alert", "time", "state", "note", "link")
NOTE_COLUMNS = (*_NEEDED_IN_NOTES, "by")


def fits_notes(columns: Columns) -> bool:
    return set(_NEEDED_IN_NOTES).issubset(columns)


def read_notes(sheet: Sheet, tables: list[Table]) -> None:
    sheet.format = NOTES
    for table in tables:
        sheet.each_row(table, partial(_add_note, sheet, table))


def _add_note(sheet: Sheet, table: Table, _line: int, row: list[str]) -> None:
    cells = table.named(row)
    state, link = cells["state"].lower(), cells.get("link", "")
    if state not in TRIAGE_STATES:
        raise unknown("state", state[:40], TRIAGE_STATES)
    if link and not (re.fullmatch(r"https?://\S+", link, re.I) and link.isprintable()):
        raise InputError(f"link must be an http or https address, not {link[:80]!r}.")
    note = unguarded(row[table.columns.index("note")])
    by = unguarded(row[table.columns.index("by")]) if cells.get("by") else ""
    sheet.notes.append(Triage(cells["alert"], parse_date(cells["time"]), state, note, link, by))


FORMATS = [
    Format(
        NAME,
        about="""The output of `export`, `results` and `collect --output`, or [a table of your
        own](#tables-of-your-own) with the column `time_us`, as CSV, JSON or Parquet.""",
        table=TableReader(fits, read),
        is_tool=False,
    ),
    Format(
        NOTES,
        about="""What `export --notes` writes. It lacks what each author saw and what was sent, so
        move a store with `backup` or a whole export.""",
        table=TableReader(fits_notes, read_notes),
        is_tool=False,
    ),
]
