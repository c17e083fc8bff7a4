"""The suites, and the problems that a selection picks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from kernwatch import paths
from kernwatch.errors import InputError, JobError, KernwatchError, unknown
from kernwatch.formats.problem_lists import read_text
from kernwatch.formats.problem_lists.listed import Listed
from kernwatch.formats.problem_lists.shapes import read_csv, require_params, warn
from kernwatch.formats.workloads import for_target, load_problem_list, other_fp8
from kernwatch.model.problem import Param
from kernwatch.model.selection import Selection
from kernwatch.model.workload import Workload
from kernwatch.ops import Problem, built_in_ops, get_op, make_problem, parse_problem, plugin_faults
from kernwatch.ops.registry import working_ops

# Problems in their listed order, each once, with its tags.
Problems = dict[Problem, tuple[str, ...]]

NIGHTLY = "nightly"
# Sized for a CPU, and so no part of `nightly`.
QUICK = "quick"
# Public models' shapes. `nightly` takes only the rows that also name it.
MODEL_SUITES = ("training", "serving", "moe", "scaled")


@cache
def _own_problems(op: type[Problem]) -> list[Listed]:
    """A row may name several suites, with commas. With none, it is in one named after its op."""
    shapes = paths.KERNELS / "suites" / f"{op.op}.csv" if op.op in built_in_ops() else op.shapes
    try:
        if isinstance(shapes, Path):
            rows = read_csv(read_text(shapes), shapes, op)
        else:
            rows = [_own_problem(op, shape) for shape in shapes]
    except (InputError, TypeError, ValueError) as error:
        raise JobError(f"Cannot read the shapes of the op {op.op}: {error}") from error
    return [
        row._replace(suite=name.strip() or op.op) for row in rows for name in row.suite.split(",")
    ]


def _own_problem(op: type[Problem], shape: Mapping[str, Param]) -> Listed:
    params = dict(shape)
    suite, tag = (str(params.pop(label, "")) for label in ("suite", "tag"))
    require_params(op, params)
    return Listed(make_problem(op.op, params), suite, (tag,) if tag else ())


def _suite_rows() -> list[Listed]:
    """A plug-in that cannot give its problems is left out, with a warning."""
    rows, faults = [], plugin_faults()
    for name, op in working_ops().items():
        try:
            rows += _own_problems(op)
        except KernwatchError as error:
            if name in built_in_ops():
                raise
            faults.append(str(error))
    warn(faults)
    return rows


def suite_names() -> list[str]:
    return list(dict.fromkeys([*(row.suite for row in _suite_rows()), NIGHTLY]))


def suite_problems(names: Iterable[str]) -> Problems:
    wanted, known = set(names), suite_names()
    if missing := sorted(wanted.difference(known)):
        raise unknown("suite", missing[0], known)
    if NIGHTLY in wanted:
        wanted |= set(known) - {QUICK, *MODEL_SUITES}
    return _merge(row for row in _suite_rows() if row.suite in wanted)


def _file_rows(selection: Selection) -> list[Listed]:
    if selection.problems is None:
        return []
    rows = load_problem_list(selection.problems, selection.step).rows
    suites = {row.suite for row in rows} - {""}
    if selection.suite and not suites:
        raise InputError("--problems replaces --suite; leave one of them out.")
    if missing := [name for name in selection.suite if name not in suites]:
        raise unknown(f"suite in {selection.problems}:", missing[0], suites)
    return [row for row in rows if not selection.suite or row.suite in selection.suite]


def _own_suites(selection: Selection) -> Problems:
    return suite_problems(selection.suite) if selection.suite and not selection.problems else {}


def named_ids(selection: Selection) -> set[str]:
    """Those of the selection's file, suites and workloads, for any device."""
    rows = _file_rows(selection)
    twins = filter(None, (other_fp8(row.problem) for row in rows if row.any_fp8))
    problems = [*_own_suites(selection), *(row.problem for row in rows), *twins]
    return {problem.id for problem in problems}.union(*(own.ids for own in selection.workloads))


def workload_problems(workloads: Iterable[Workload], target: str | None) -> Problems:
    """With their tags in the suites."""
    calls = [call for workload in workloads for call in workload.problems]
    tags = _merge(_suite_rows()) if calls else {}
    problems = (for_target(parse_problem(call.problem), target) for call in calls)
    return {problem: tags.get(problem, ()) for problem in problems}


def named_calls(selection: Selection) -> Counter[str]:
    """By id, the calls in the selection's file and workloads."""
    calls = Counter[str]()
    for row in _file_rows(selection):
        calls[row.problem.id] += row.calls
    for workload in selection.workloads:
        calls.update({call.problem: call.calls for call in workload.problems})
    return calls


def _named_problems(selection: Selection, target: str | None) -> Problems:
    rows = (
        row._replace(problem=for_target(row.problem, target)) if row.any_fp8 else row
        for row in _file_rows(selection)
    )
    listed = _own_suites(selection) | _merge(rows)
    more = workload_problems(selection.workloads, target)
    return listed | {problem: tags for problem, tags in more.items() if problem not in listed}


def select_problems(
    selection: Selection, default_suite: str, target: str | None = None
) -> Problems:
    """At least one problem, or an error that says which filter left none."""
    ops = [get_op(name) for name in selection.op]
    named = [parse_problem(problem) for problem in selection.problem]
    problems = _named_problems(selection, target) if selection.names_lists else None
    if problems is None and named:
        # An id spells its problem, which need not be in any suite.
        tags = _merge(_suite_rows())
        problems = {problem: tags.get(problem, ()) for problem in named}
    elif problems is None:
        problems = suite_problems([default_suite])
        # An op that was asked for, and that this suite lacks, brings its own problems.
        for op in [op for op in ops if op not in map(type, problems)]:
            if not (own := _own_problems(op)):
                raise InputError(f"{op.op} lists no shapes. Give --problem ID or --problems FILE.")
            problems |= _merge(own)
    known_tags = {tag for tags in problems.values() for tag in tags}
    if missing := [tag for tag in selection.tag if tag not in known_tags]:
        if not selection.problems and (
            others := other_suites(problems, Selection(tag=(missing[0],)))
        ):
            raise InputError(f"The tag {missing[0]} is in other suites. Give --suite {others}.")
        raise unknown("tag", missing[0], known_tags)
    chosen = {p: tags for p, tags in problems.items() if selection.admits(p.record(), tags)}
    if not chosen:
        kinds = sorted({f"{problem.op} {problem.dtype}" for problem in problems})
        raise InputError(
            f"No problem fits every filter. There are {', '.join(kinds)}; loosen the selection or "
            f"{'name the op in a column op' if selection.problems else 'name another --suite'}."
        )
    return chosen


def other_suites(chosen: Problems, selection: Selection) -> str:
    """The models' suites that have more problems which its filters admit, as --suite takes them."""
    rows = (row for row in _suite_rows() if row.suite in MODEL_SUITES and row.problem not in chosen)
    suites = (row.suite for row in rows if selection.admits(row.problem.record(), row.tags))
    return ",".join(dict.fromkeys(suites))


def _merge(rows: Iterable[Listed]) -> Problems:
    problems: Problems = {}
    for row in rows:
        problems[row.problem] = tuple(dict.fromkeys((*problems.get(row.problem, ()), *row.tags)))
    return problems
