"""pytest-benchmark's JSON, from `--benchmark-json` or `--benchmark-save`, as named times."""

import contextlib
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import MICROSECONDS
from kernwatch.formats.foreign.named import backend_of, clean_text, named_problem
from kernwatch.formats.foreign.sheet import (
    Format,
    JsonReader,
    MissingFlagError,
    Row,
    Sheet,
    Stated,
)
from kernwatch.formats.table import read_number
from kernwatch.model.run import parse_commit, parse_date, same_commit

TOOL = "pytest-benchmark"


def fits(_sheet: Sheet, value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(entries := value.get("benchmarks"), list)):
        return False
    return "machine_info" in value or any(isinstance(e, dict) and "stats" in e for e in entries)


def read(sheet: Sheet, value: dict[str, Any]) -> None:
    sheet.written_by(TOOL)
    sheet.stated = sheet.stated._replace(date=_date(value.get("datetime")))
    sheet.counting, sheet.read = "entry", len(value["benchmarks"])
    info = value.get("commit_info")
    stated = _stated_commit(sheet, info) if isinstance(info, dict) else None
    for line, entry in enumerate(value["benchmarks"], 1):
        try:
            sheet.rows.append(_row(line, entry, backend_of(sheet))._replace(stated=stated))
        except InputError as error:
            sheet.refuse(line, error)


def _row(line: int, entry: Any, backend: str) -> Row:
    """`fullname` has the test's file and parameters. Its times are seconds for one call."""
    match entry:
        case {"fullname": str(name), "stats": {"median": median}}:
            time_us = read_number(str(median), "median") * MICROSECONDS["s"]
            tags = (clean_text(entry["group"]),) if entry.get("group") else ()
            return Row(line, named_problem(name), backend, time_us, tags=tags)
    raise InputError("It is not a benchmark with a fullname and a median among its stats.")


def _stated_commit(sheet: Sheet, info: dict[str, Any]) -> Stated | None:
    """Of the checkout that pytest ran in. Its `project` is only a folder's or a remote's name."""
    try:
        commit = parse_commit(str(info.get("id")))
    except InputError:  # "unversioned" or "unknown"
        return None
    flag = sheet.hints.commit
    if info.get("dirty") and not (flag or sheet.hints.lenient):
        raise MissingFlagError(
            f"It was measured with uncommitted changes to {commit[:12]}. To store it as that "
            f"commit's even so, give --commit {commit[:12]}."
        )
    if flag and not same_commit(flag, commit):
        # The tests are of another repository, whose branch and date say nothing of this commit.
        sheet.stated = sheet.stated._replace(commit=commit)
        return None
    branch = clean_text(info.get("branch") or "")
    is_named = branch not in ("", "(unknown)", "(detached head)")
    date = _date(info.get("time")) or sheet.stated.date
    return Stated(TOOL, commit=commit, branch=branch if is_named else None, date=date)


def _date(value: object) -> str | None:
    with contextlib.suppress(InputError):
        return parse_date(str(value))
    return None


FORMATS = [
    Format(
        TOOL,
        about="""JSON. The name is `fullname`, the time is the median, and the group is a tag.
        `commit_info` gives the commit, its date and its branch, unless `--commit` names another. A
        dirty checkout needs `--commit`. The file lacks a test whose timed call raised, but has one
        that failed afterwards.""",
        json=JsonReader(fits, read),
    ),
]
