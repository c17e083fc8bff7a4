"""The built-in suites, and the problems that a selection picks."""

from collections.abc import Iterable
from functools import cache

from kernwatch import paths
from kernwatch.errors import InputError, unknown
from kernwatch.formats.problem_list import Listed, read_problem_list
from kernwatch.model.problem import Problem, parse_problem
from kernwatch.model.selection import Selection

# Problems in their listed order, each once, with its tags.
Problems = dict[Problem, tuple[str, ...]]

NIGHTLY = "nightly"
# Sized for a CPU, and so no part of `nightly`.
QUICK = "quick"


@cache
def _listed() -> list[Listed]:
    files = [paths.KERNELS / "suites" / f"{op}.csv" for op in ("gemm", "conv", "attention")]
    return [row for file in files for row in read_problem_list(file)]


def suite_names() -> list[str]:
    return [*dict.fromkeys(row.suite for row in _listed()), NIGHTLY]


def suite_problems(names: Iterable[str]) -> Problems:
    wanted = set(names)
    if missing := sorted(wanted.difference(suite_names())):
        raise unknown("suite", missing[0], suite_names())
    if NIGHTLY in wanted:
        wanted |= set(suite_names()) - {QUICK}
    return _merge(row for row in _listed() if row.suite in wanted)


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
        tags = _merge(_listed())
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
