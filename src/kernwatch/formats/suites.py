"""Lists of problems: the built-in suites, and users' own files."""

import json
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernwatch import paths
from kernwatch.errors import InputError, InputWarning, unknown
from kernwatch.formats.csv_writer import unguarded
from kernwatch.formats.table import Cells, Columns, decode, mark_among_whole, read_tables
from kernwatch.model.dtypes import parse_dtype
from kernwatch.model.problem import Problem
from kernwatch.model.selection import Selection
from kernwatch.ops import OP_COLUMNS, TEXT_COLUMNS, make_problem, parse_problem

# Lists of problems: a CSV with the suites' columns, or Wave's `test_param.json`.


MAX_BYTES = 16 << 20
_TAG_COLUMNS = ("tags", "tag")
_READ = ("suite", "op", "problem", *_TAG_COLUMNS)
# Any other column may be a misspelt size, or one that would change the problem, and is refused.
_LABELS = (
    *(*_READ, "flops", "bytes", "index", "id", "name", "label", "model", "layer", "source"),
    *("description", "note", "notes", "comment", "comments", "remark", "remarks"),
)
_TELLING_COLUMN = {"k": "gemm", "h_in": "conv", "seq_q": "attention"}
SHAPE_COLUMNS = {name for names in OP_COLUMNS.values() for name in names}
_WHICH_OP = "Give m, n and k for a GEMM, h_in for a conv, or seq_q for attention."
_WAVE_GEMM = {"trans_b": 1, "out_dtype": "f32"}
_WAVE_TESTS: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {
    "test_gemm": ("gemm", ("m", "n", "k"), _WAVE_GEMM),
    "test_batched_gemm": ("gemm", ("batch", "m", "n", "k"), _WAVE_GEMM),
    "test_attention": ("attention", ("batch", "seq_q", "head_dim_v", "head_dim_qk", "seq_kv"), {}),
}


class Listed(NamedTuple):
    problem: Problem
    suite: str
    tags: tuple[str, ...]


def read_problem_list(path: Path) -> list[Listed]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of 16 MiB for a list of problems.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    text = decode(data)
    rows = _read_wave(text, path) if text.lstrip().startswith("{") else _read_csv(text, path)
    if not rows:
        raise InputError(f"{path} lists no GEMM, conv or attention problem.")
    return rows


def names_problems(columns: Columns) -> bool:
    return "problem" in columns or len(SHAPE_COLUMNS.intersection(columns)) > 1


def problem_of(cells: Cells) -> Problem:
    """From an id, from its columns, or from both if they agree. Other columns are passed over."""
    given = {name: _value(cells, name) for name in cells if name in SHAPE_COLUMNS}
    if "problem" in cells:
        problem = parse_problem(cells["problem"])
        stated_op = {"op": cells["op"].lower()} if "op" in cells else {}
        for name, value in (given | stated_op).items():
            if getattr(problem, name, None) != value:
                raise InputError(f"{name} is {value}, which does not fit the id {problem.id}.")
        return problem
    op = _op(cells)
    if strange := [name for name in given if name not in OP_COLUMNS[op]]:
        raise unknown(f"{op} column", strange[0], OP_COLUMNS[op])
    return make_problem(op, given)


def tags_of(cells: Cells) -> tuple[str, ...]:
    """From both columns: names with commas between them, or the JSON list that kernwatch writes."""
    tags: list[object] = []
    for name in _TAG_COLUMNS:
        text = unguarded(cells.get(name, ""))
        is_list = text.startswith("[" if name == "tags" else '["')
        try:
            tags += json.loads(text) if is_list else text.split(",")
        except (ValueError, RecursionError):
            raise InputError(
                f'{name} must be names with commas, or JSON such as ["a", "b"], not {text[:40]!r}.'
            ) from None
    return tuple(dict.fromkeys(filter(None, map(_as_typed, tags))))


def _as_typed(tag: object) -> str:
    """So that --tag matches it. JSON can spell half a surrogate pair, which no store can hold."""
    text = str(tag).encode(errors="replace").decode()
    return unicodedata.normalize("NFC", text).replace("\0", "").strip()


def _op(cells: Cells) -> str:
    told = (op for column, op in _TELLING_COLUMN.items() if column in cells)
    op = cells.get("op", "").lower() or next(told, None)
    if op not in OP_COLUMNS:
        raise InputError(_WHICH_OP)
    return op


def _value(cells: Cells, name: str) -> int | str:
    text = cells[name].lower()
    if name in TEXT_COLUMNS:
        return text if name == "layout" else parse_dtype(text)
    return int(text == "true") if text in ("true", "false") else cells.whole(name)


def _read_csv(text: str, path: Path) -> list[Listed]:
    """One bad row stops the list: a suite that silently lacks a shape would be worse."""
    rows, place = [], str(path)
    unread: dict[str, None] = {}
    try:
        tables = read_tables(text, _is_header)
        if not tables and text.strip():
            raise InputError(f"No line is a header. {_WHICH_OP}")
        for table in tables:
            table.mark = table.mark or mark_among_whole(c for _, row in table.rows for c in row)
            for line, cells in table.rows:
                place = f"{path}, line {line}"
                table.require_width(cells)
                rows.append(_listed(table.named(cells)))
                unread |= dict.fromkeys(_unread(table.columns, cells, rows[-1].problem))
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    if unread:
        told = f"{path}: These columns are not read: {', '.join(unread)}. Labels go into `tags`."
        warnings.warn(told, InputWarning, stacklevel=1)
    return rows


def _is_header(columns: Columns) -> bool:
    """Stricter than `names_problems`, so that a title such as `Problem list` is not taken."""
    known = sum(name in SHAPE_COLUMNS or name in _LABELS for name in columns)
    return names_problems(columns) and 2 * known > sum(map(bool, columns))


def _listed(cells: Cells) -> Listed:
    if next(iter(cells.values()), "").lower() in ("total", "sum"):
        raise InputError("This row adds up the others, and is no problem. Delete it.")
    for name in cells:
        if name and name not in _LABELS and name not in SHAPE_COLUMNS:
            raise unknown(f"{_op(cells)} column", name, OP_COLUMNS[_op(cells)])
    return Listed(problem_of(cells), cells.get("suite", ""), tags_of(cells))


def _unread(columns: Columns, cells: list[str], problem: Problem) -> Iterator[str]:
    """The columns in which a row says more than its problem, suite and tags do."""
    derived = {"flops": str(problem.flops), "bytes": str(problem.bytes)}
    first: dict[str, str] = {}
    for number, (name, text) in enumerate(zip(columns, map(str.strip, cells), strict=True), 1):
        if text and (name in SHAPE_COLUMNS or name in _READ):
            if first.setdefault(name, text) != text:
                raise InputError(
                    f"There are two columns {name}, with {first[name]!r} and {text!r}. Keep one."
                )
        elif text and text != derived.get(name):
            yield name or f"column {number}, which has no name"


def _read_wave(text: str, path: Path) -> list[Listed]:
    """Its other tests (copies, transposes, reductions) are not our ops."""
    rows, others = [], []
    try:
        for test, shapes in json.loads(text).items():
            if test not in _WAVE_TESTS:
                others.append(test)
                continue
            op, names, fixed = _WAVE_TESTS[test]
            for shape in shapes if isinstance(shapes, list) else [shapes]:
                if not isinstance(shape, list) or len(shape) != len(names):
                    raise InputError(f"{test} takes [{', '.join(names)}], not {shape!r:.60}.")
                problem = make_problem(op, fixed | dict(zip(names, shape, strict=True)))
                rows.append(Listed(problem, "", (test,)))
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(f"{path}: {error}") from error
    if others:
        told = f"{path}: These are no GEMM or attention tests, and are not read: "
        warnings.warn(f"{told}{', '.join(others)}.", InputWarning, stacklevel=1)
    return rows


# The built-in suites, and the problems that a selection picks.


# Problems in their listed order, each once, with its tags.
Problems = dict[Problem, tuple[str, ...]]

NIGHTLY = "nightly"
# Sized for a CPU, and so no part of `nightly`.
QUICK = "quick"


@cache
def _built_in() -> list[Listed]:
    files = [paths.KERNELS / "suites" / f"{op}.csv" for op in ("gemm", "conv", "attention")]
    return [row for file in files for row in read_problem_list(file)]


def suite_names() -> list[str]:
    return [*dict.fromkeys(row.suite for row in _built_in()), NIGHTLY]


def suite_problems(names: Iterable[str]) -> Problems:
    wanted = set(names)
    if missing := sorted(wanted.difference(suite_names())):
        raise unknown("suite", missing[0], suite_names())
    if NIGHTLY in wanted:
        wanted |= set(suite_names()) - {QUICK}
    return _merge(row for row in _built_in() if row.suite in wanted)


def named_problems(selection: Selection) -> Problems | None:
    """Those of the selection's file or suites; None if it names neither."""
    if selection.problems is None:
        return suite_problems(selection.suite) if selection.suite else None
    rows = read_problem_list(selection.problems)
    suites = {row.suite for row in rows} - {""}
    if selection.suite and not suites:
        raise InputError("--problems replaces --suite; leave one of them out.")
    if missing := [name for name in selection.suite if name not in suites]:
        raise unknown(f"suite in {selection.problems}:", missing[0], suites)
    return _merge(row for row in rows if not selection.suite or row.suite in selection.suite)


def select_problems(selection: Selection, default_suite: str) -> Problems:
    """At least one problem, or an error that says which filter left none."""
    problems = named_problems(selection)
    if problems is None and selection.problem:
        # An id spells its problem, which need not be in any suite.
        tags = _merge(_built_in())
        problems = {p: tags.get(p, ()) for p in map(parse_problem, selection.problem)}
    elif problems is None:
        problems = suite_problems([default_suite])
    known_tags = {tag for tags in problems.values() for tag in tags}
    if missing := [tag for tag in selection.tag if tag not in known_tags]:
        raise unknown("tag", missing[0], known_tags)
    chosen = {p: tags for p, tags in problems.items() if selection.admits(p, tags)}
    if not chosen:
        kinds = sorted({f"{problem.op} {problem.dtype}" for problem in problems})
        raise InputError(
            f"No problem fits every filter. There are {', '.join(kinds)}; loosen the selection or "
            "name another --suite."
        )
    return chosen


def _merge(rows: Iterable[Listed]) -> Problems:
    problems: Problems = {}
    for row in rows:
        problems[row.problem] = tuple(dict.fromkeys((*problems.get(row.problem, ()), *row.tags)))
    return problems
