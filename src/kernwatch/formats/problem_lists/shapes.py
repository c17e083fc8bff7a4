"""Shapes in a CSV with the suites' columns, and in Wave's `test_param.json`."""

import json
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from kernwatch.errors import InputError, InputWarning, unknown
from kernwatch.formats.problem_lists.listed import Listed, ProblemList
from kernwatch.formats.table import Cells, Columns, mark_among_whole, read_tables, unguarded
from kernwatch.model.dtypes import parse_dtype
from kernwatch.model.problem import Param
from kernwatch.ops import Problem, built_in_ops, get_op, make_problem, parse_problem
from kernwatch.ops.base import ParamRule, param_rules
from kernwatch.ops.registry import working_ops

SHAPES = "list of shapes"
_TAG_COLUMNS = ("tags", "tag")
_READ = ("suite", "op", "problem", "calls", *_TAG_COLUMNS)
# Any other column may be a misspelt size, or one that would change the problem, and is refused.
_LABELS = (
    *(*_READ, "flops", "bytes", "index", "id", "name", "label", "model", "layer", "source"),
    *("description", "note", "notes", "comment", "comments", "remark", "remarks"),
    "family",
)
_OFF = ("0", "false", "none")
_WAVE_GEMM = {"trans_b": 1, "out_dtype": "f32"}
_WAVE_TESTS: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {
    "test_gemm": ("gemm", ("m", "n", "k"), _WAVE_GEMM),
    "test_batched_gemm": ("gemm", ("batch", "m", "n", "k"), _WAVE_GEMM),
    "test_attention": ("attention", ("batch", "seq_q", "head_dim_v", "head_dim_qk", "seq_kv"), {}),
}


def shape_columns() -> set[str]:
    """The parameters of every installed op."""
    return {name for op in working_ops().values() for name in param_rules(op)}


def names_problems(columns: Columns) -> bool:
    """Not by words such as `tokens` and `window` alone, which a whole model's time may have."""
    plugins = (op for name, op in working_ops().items() if name not in built_in_ops())
    telling = {*_built_in_rules(), *(name for op in plugins for name in param_rules(op))}
    if "problem" in columns or len(telling.intersection(columns)) > 1:
        return True
    return any({*columns} >= _required(op) > set() for op in working_ops().values())


def problem_of(cells: Cells) -> Problem:
    """From an id, from its columns, or from both if they agree. Other columns are ignored."""
    op = _op(cells)
    rules = _built_in_rules() | param_rules(op)
    given = {name: _value(cells, rules[name]) for name in cells if name in rules}
    if "problem" in cells:
        problem = parse_problem(cells["problem"])
        stated_op = {"op": cells["op"].lower()} if "op" in cells else {}
        for name, value in (given | stated_op).items():
            if getattr(problem, name, None) != value:
                raise InputError(f"{name} is {value}, which does not fit the id {problem.id}.")
        return problem
    require_params(op, given)
    return make_problem(op.op, given)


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


@cache
def _built_in_rules() -> dict[str, ParamRule]:
    """These are refused in a row of another op. A new op must not change how a file is read."""
    keyed = (op for op in built_in_ops().values() if op.key_param)
    return {name: param_rules(op)[name] for op in keyed for name in op.stem_params}


def _required(op: type[Problem]) -> set[str]:
    return {name for name, rule in param_rules(op).items() if rule.required}


def require_params(op: type[Problem], names: Iterable[str]) -> None:
    if strange := [name for name in names if name not in param_rules(op)]:
        raise unknown(f"{op.op} column", strange[0], param_rules(op))


def _op(cells: Cells) -> type[Problem]:
    if "problem" in cells:
        return type(parse_problem(cells["problem"]))
    if "op" in cells:
        return get_op(cells["op"].lower())
    keyed = [op for op in built_in_ops().values() if op.key_param in cells]
    if keyed and _required(keyed[0]).issubset(cells):
        return keyed[0]
    fitting = [op for op in working_ops().values() if {*cells} >= _required(op) > set()]
    if len(fitting) > 1:
        names = " and ".join(op.op for op in fitting)
        raise InputError(f"These columns fit the ops {names}. Add a column op that names one.")
    if not fitting + keyed:
        raise InputError(which_op())
    return (fitting + keyed)[0]


def name_the_op(cells: Cells) -> None:
    """A row with m, n and k is no plain GEMM if it has an activation, scaling or experts."""
    plain, stated = _op(cells), shape_columns().intersection(cells)
    fitting = (
        op for op in built_in_ops().values() if _required(op) <= stated <= {*param_rules(op)}
    )
    more = stated - param_rules(plain).keys()
    if any(cells[name].lower() not in _OFF for name in more):
        cells["op"] = next(fitting, plain).op
    else:
        for name in more:
            del cells[name]


def which_op() -> str:
    needs: dict[str, str] = {}
    for op in working_ops().values():
        required = ", ".join(name for name, rule in param_rules(op).items() if rule.required)
        needs.setdefault(required, op.op)
    listed = "; ".join(f"{required} for {op}" for required, op in needs.items() if required)
    return f"Give the columns {listed}. A column op names any other op."


def _value(cells: Cells, rule: ParamRule) -> Param:
    text = cells[rule.name]
    if rule.is_dtype:
        return parse_dtype(text.lower())
    if rule.kind is str:
        return next((word for word in rule.choices if word.lower() == text.lower()), text)
    if rule.kind is float:
        return cells.number(rule.name)
    switch = {"true": 1, "false": 0}.get(text.lower())
    return cells.whole(rule.name) if switch is None else switch


def read_csv(text: str, path: Path, op: type[Problem]) -> list[Listed]:
    """An op's own shapes."""
    shapes = read_shapes(text, path, op)
    warn(f"{path}: {note}" for note in shapes.notes)
    return shapes.rows


def read_shapes(text: str, path: Path, op: type[Problem] | None = None) -> ProblemList:
    """One bad row stops the list: a suite that silently lacks a shape would be worse."""
    rows, place, with_calls = [], str(path), 0
    unread: dict[str, None] = {}
    inferred: Counter[str] = Counter()
    try:
        tables = read_tables(text, is_header)
        if not tables and text.strip():
            raise InputError(f"No line is a header. {which_op()}")
        for table in tables:
            table.mark = table.mark or mark_among_whole(c for _, row in table.rows for c in row)
            for line, cells in table.rows:
                place = f"{path}, line {line}"
                table.require_width(cells)
                named = table.named(cells)
                if op:
                    named.setdefault("op", op.op)
                is_inferred = not {"op", "problem"} & named.keys()
                rows.append(_listed(named))
                problem = rows[-1].problem
                with_calls += "calls" in named
                unread |= dict.fromkeys(_unread(table.columns, cells, problem))
                if is_inferred:
                    inferred[problem.op] += 1
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    notes = []
    if unread:
        notes.append(f"These columns are not read: {', '.join(unread)}. Labels go into `tags`.")
    if "gemm" in inferred and any(op.endswith("_gemm") for op in inferred):
        ops = ", ".join(f"{count:,} {op}" for op, count in inferred.items())
        notes.append(f"By their filled cells, the rows are {ops}. A column op names each row's.")
    if 0 < with_calls < len(rows):
        notes.append(f"calls is empty in {len(rows) - with_calls:,} of the rows; 1 is assumed.")
    return ProblemList(rows, SHAPES, counted=with_calls > 0, notes=tuple(notes))


def is_header(columns: Columns) -> bool:
    """Stricter than `names_problems`, so that a title such as `Problem list` is not taken."""
    known = sum(map({*shape_columns(), *_LABELS}.__contains__, columns))
    return names_problems(columns) and 2 * known > sum(map(bool, columns))


def _listed(cells: Cells) -> Listed:
    if next(iter(cells.values()), "").lower() in ("total", "sum"):
        raise InputError("This row adds up the others, and is no problem. Delete it.")
    if not {"op", "problem"} & cells.keys():
        name_the_op(cells)
    # Beside an id, another op's column may repeat what the id implies, such as conv's acc_dtype.
    implied = {"dtype", *_built_in_rules()} if "problem" in cells else set()
    require_params(_op(cells), (name for name in cells if name not in {"", *_LABELS, *implied}))
    if (calls := cells.whole("calls") if "calls" in cells else 1) < 1:
        raise InputError(f"calls must be at least 1, not {calls}. Delete a row that never runs.")
    return Listed(problem_of(cells), cells.get("suite", ""), tags_of(cells), calls)


def _unread(columns: Columns, cells: list[str], problem: Problem) -> Iterator[str]:
    """The columns in which a row says more than its problem, suite and tags do."""
    derived = {"flops": str(problem.flops), "bytes": str(problem.bytes), "family": problem.family}
    read = {*_built_in_rules(), *problem.params, *_READ}
    first: dict[str, str] = {}
    for number, (name, text) in enumerate(zip(columns, map(str.strip, cells), strict=True), 1):
        if text and name in read:
            if first.setdefault(name, text) != text:
                raise InputError(
                    f"There are two columns {name}, with {first[name]!r} and {text!r}. Keep one."
                )
        elif text.lower() in _OFF and name in shape_columns():
            continue
        elif text and text != derived.get(name):
            yield name or f"column {number}, which has no name"


def read_wave(tests: dict[str, Any], path: Path) -> ProblemList:
    """Its other tests (copies, transposes, reductions) are not our ops."""
    rows, others = [], []
    try:
        for test, shapes in tests.items():
            if test not in _WAVE_TESTS:
                others.append(test)
                continue
            op, names, fixed = _WAVE_TESTS[test]
            for shape in shapes if isinstance(shapes, list) else [shapes]:
                if not isinstance(shape, list) or len(shape) != len(names):
                    raise InputError(f"{test} takes [{', '.join(names)}], not {shape!r:.60}.")
                problem = make_problem(op, fixed | dict(zip(names, shape, strict=True)))
                rows.append(Listed(problem, "", (test,)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    note = f"These are no GEMM or attention tests, and are not read: {', '.join(others):.300}."
    return ProblemList(rows, SHAPES, counted=False, notes=(note,) if others else ())


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, InputWarning, stacklevel=1)
