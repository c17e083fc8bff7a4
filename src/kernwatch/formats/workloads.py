"""Making a workload of a list of problems, and carrying workloads in run files."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from kernwatch.errors import InputError, InputWarning
from kernwatch.formats.problem_lists import read_problem_list
from kernwatch.formats.problem_lists.listed import ProblemList
from kernwatch.formats.records import from_record
from kernwatch.model.device import missing_type
from kernwatch.model.dtypes import FP8
from kernwatch.model.metric import count_of
from kernwatch.model.run import Run, now, parse_date
from kernwatch.model.workload import Call, Step, Workload
from kernwatch.ops import Problem, make_problem

MOST_PROBLEMS = 10_000
_KEY = "workloads"
_OTHER_FP8 = {own: own.removesuffix("UZ") for own in FP8 if own.endswith("E4M3FNUZ")}
_OTHER_FP8 |= {own: own.removesuffix("FNUZ") for own in FP8 if own.endswith("E5M2FNUZ")}
_OTHER_FP8 |= {other: own for own, other in _OTHER_FP8.items()}


def load_problem_list(path: Path, step: Step) -> ProblemList:
    """A command asks several times, and a trace may take a minute to read."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    edition = (status.st_mtime_ns, status.st_size) if path.is_file() else None
    listed = _read(path, step, status.st_ino, edition)
    for note in listed.notes:
        warnings.warn(f"{path}: {note}", InputWarning, stacklevel=1)
    return listed


@lru_cache(maxsize=4)
def _read(path: Path, step: Step, *_edition: object) -> ProblemList:
    return read_problem_list(path, step)


def about_list(path: Path, listed: ProblemList) -> str:
    problems = count_of(len({row.problem for row in listed.rows}), "problem")
    text = f"Read {path} as a {listed.source}: {problems}"
    if not listed.counted:
        return f"{text}. It lists shapes, and not how often each ran, so each row counts once."
    text += f", {count_of(sum(row.calls for row in listed.rows), 'call')}"
    text += f" in {listed.steps} steps" * (listed.steps > 1)
    if listed.device_share is not None:
        text += f". They took {listed.device_share:.0%} of its device time"
    return f"{text}."


def other_fp8(problem: Problem) -> Problem | None:
    """The same in the other family: FNUZ for OCP, or OCP for FNUZ."""
    params = problem.record().params
    swapped = {name: _OTHER_FP8[own] for name, own in params.items() if own in _OTHER_FP8}
    try:
        return make_problem(problem.op, params | swapped) if swapped else None
    except InputError:
        return None


def for_target(problem: Problem, target: str | None) -> Problem:
    """In the target's own fp8 family."""
    twin = other_fp8(problem)
    if twin and target and missing_type(problem.dtype, target):
        return problem if missing_type(twin.dtype, target) else twin
    return problem


def make_workload(name: str, listed: ProblemList, per: str, steps: int | None = None) -> Workload:
    """`steps` says how many of `per` the list's calls cover, in place of what it says itself."""
    calls = Counter[Problem]()
    for row in listed.rows:
        calls[row.problem] += row.calls
    if len(calls) > MOST_PROBLEMS:
        raise InputError(
            f"A workload holds {MOST_PROBLEMS:,} problems, and this has {len(calls):,}. Record "
            "fewer steps, or one sequence length."
        )
    steps = (steps or listed.steps) if listed.counted else 1
    twins = {problem: twin.id for problem in calls if (twin := other_fp8(problem))}
    workload = Workload(
        name=name,
        time=now(),
        problems=tuple(
            Call(problem.id, count / steps if count % steps else count // steps, twins.get(problem))
            for problem, count in calls.items()
        ),
        per=per if listed.counted else None,
        source=listed.source,
        device_share=listed.device_share,
        notes=listed.notes,
    )
    try:
        workload.require_sound()
    except ValueError as error:
        raise InputError(f"Cannot make a workload of these calls: {error}.") from error
    return workload


def as_attributes(workloads: Sequence[Workload]) -> dict[str, Any]:
    return {_KEY: from_record(Any, list(map(asdict, workloads)))} if workloads else {}


def workloads_of(run: Run) -> list[Workload]:
    try:
        workloads = from_record(list[Workload], run.attributes.get(_KEY, []))
        for workload in workloads:
            workload.require_sound()
            parse_date(workload.time)
    except (ValueError, InputError) as error:
        raise InputError(f"Cannot read the workloads of the run {run.id}: {error}.") from error
    # Removing one is for the store's own users.
    return [workload for workload in workloads if workload.problems]
