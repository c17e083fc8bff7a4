"""Times that have a name and no shape, such as a whole model's, and the table that lists them."""

import re
import unicodedata
from functools import lru_cache

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign.cells import MICROSECONDS, optional_number
from kernwatch.formats.foreign.headings import COUNTERS
from kernwatch.formats.foreign.sheet import (
    Format,
    Row,
    Sheet,
    TableReader,
    UnknownFormatError,
)
from kernwatch.formats.foreign.sizes import CLOCK, require_true_repeats, stated_by
from kernwatch.formats.problem_lists.shapes import names_problems, tags_of
from kernwatch.formats.table import ALIGNED, Cells, Columns, Table, unguarded
from kernwatch.model.kernel import DEFAULT_VARIANT, digest
from kernwatch.model.problem import MODEL, ProblemRecord
from kernwatch.model.run import STATUSES
from kernwatch.ops.base import param_rules
from kernwatch.ops.registry import working_ops

NAME = "named times"
BACKEND = "imported"
LONGEST_IN_ID = 80
_TIMES = {f"time_{unit}": MICROSECONDS[unit] for unit in ("us", "ms", "s")}
_READ = {
    *("name", *_TIMES, "backend", "variant", "tag", "tags", "status", "reason"),
    *("project", "commit", "branch", "date", "device"),
}


@lru_cache(maxsize=65536)
def named_problem(text: str) -> ProblemRecord:
    """Its id needs no quotes in a shell or a URL. One that is not the whole name ends in a hash.

    Changing how an id is made would end every stored series.
    """
    if not (name := clean_text(text)):
        raise InputError("name is empty.")
    words = re.findall(r"[\w.:/-]+", name)
    stem = "_".join(words)[:LONGEST_IN_ID]
    if stem != name or re.search(r"(^|-)[0-9a-f]{8}$", name):
        stem = f"{stem}-{digest(name)[:8]}".lstrip("-")
    return ProblemRecord(id=f"{MODEL}-{stem}", op=MODEL, family="other", params={"name": name})


def clean_text(value: object) -> str:
    """As a user would type it. JSON can spell half a surrogate pair, which no store can hold."""
    text = str(value).encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def backend_of(sheet: Sheet) -> str:
    """Never by the file's name, which for a model often has a framework's in it."""
    sheet.used.add("backend")
    return sheet.hints.backend or BACKEND


def fits(columns: Columns) -> bool:
    return "name" in columns and not _TIMES.keys().isdisjoint(columns) and not _has_shapes(columns)


def _has_shapes(columns: Columns) -> bool:
    """A model has a batch and a type too, so those count only where they complete a problem."""
    if names_problems(tuple(name for name in columns if name not in ("batch", "dtype"))):
        return True
    needs = ({n for n, p in param_rules(op).items() if p.required} for op in working_ops().values())
    return names_problems(columns) and (
        "op" in columns or any({*columns} >= n > set() for n in needs)
    )


def read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.format = NAME
    for table in tables:
        if table.delimiter == ALIGNED:
            raise UnknownFormatError(
                "Only spaces are between its columns, and a name may hold spaces. Save it as CSV."
            )
        if len(times := [name for name in table.columns if name in _TIMES]) > 1:
            raise InputError(f"Line {table.line} has the columns {' and '.join(times)}. Keep one.")
        table.rows = [(line, list(map(unguarded, cells))) for line, cells in table.rows]
        sheet.read_rows(table, lambda line, cells: [_row(sheet, line, cells)])
    columns = dict.fromkeys(name for table in tables for name in table.columns)
    if unread := [name for name in columns if name and name not in _READ]:
        sheet.assume(f"These columns are not read: {', '.join(unread[:20])}.")
        telling = [name for name in unread if name not in COUNTERS]
        require_true_repeats(sheet, tables, sheet.rows, telling, "name")


def _row(sheet: Sheet, line: int, cells: Cells) -> Row:
    if (status := cells.get("status", "ok").lower()) not in STATUSES:
        raise unknown("status", status[:40], STATUSES)
    if cells["name"].lower() in ("total", "sum"):
        sheet.assume(f"The row {cells['name']} is stored as a benchmark, like the others.")
    column = next((name for name in _TIMES if name in cells), "time_us")
    time = optional_number(cells, column) if status == "ok" else None
    return Row(
        line,
        named_problem(cells["name"]),
        cells.get("backend") or backend_of(sheet),
        time and time * _TIMES[column],
        variant=cells.get("variant", DEFAULT_VARIANT),
        tags=tags_of(cells),
        status=status,
        reason=cells.get("reason"),
        stated=stated_by(cells, CLOCK),
    )


FORMATS = [
    Format(
        NAME,
        about="""A table with `name` and one of `time_us`, `time_ms` and `time_s`, as CSV, JSON or
        Parquet. It may have `backend`, `variant`, `tags`, `status`, `reason`, `commit`, `date`,
        `device`, `project` and `branch`. With `problem` or an op's sizes, it is a table of
        kernels.""",
        table=TableReader(fits, read),
        is_tool=False,
    ),
]
