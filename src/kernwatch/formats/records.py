"""The model's dataclasses as JSON objects, checked against their annotations on the way in."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import lru_cache
from operator import methodcaller
from typing import Any, TypeVar

import msgspec

from kernwatch.errors import InputError
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.ops import Problem, parse_problem

T = TypeVar("T")


def to_record(value: Any) -> dict[str, Any]:
    return without_empty(asdict(value))


def without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    """Empty values are the defaults."""
    return {key: item for key, item in fields.items() if item not in (None, [], {})}


def from_record(cls: type[T], record: Any) -> T:
    """Unknown keys are ignored, since a later release may add some. Raises ValueError."""
    # Python reads more than JSON can hold. This way NaN is null, and broken text is refused.
    return from_json(cls, to_json(record))


def from_json(cls: type[T], text: bytes | str) -> T:
    try:
        return msgspec.json.decode(text, type=cls)
    except msgspec.DecodeError as error:
        raise ValueError(str(error).replace("`$.", "`").replace(" - at ", " at ")) from None


def to_json(value: Any) -> bytes:
    """Without spaces. numpy's scalars are written as Python's."""
    return msgspec.json.encode(value, enc_hook=methodcaller("item"))


# The problems and metrics that results name. One name never has two definitions.

TIME = "time_us"


def describe(problem_id: str, known: Mapping[str, ProblemRecord]) -> ProblemRecord:
    """One that is not among `known` needs its op's code."""
    return known.get(problem_id) or _record_of(parse_problem(problem_id))


@lru_cache(maxsize=65536)
def _record_of(problem: Problem) -> ProblemRecord:
    return problem.record()


def problem_json(problem: ProblemRecord) -> dict[str, Any]:
    return {key: value for key, value in vars(problem).items() if value or key != "file"}


def read_problem(record: Any) -> ProblemRecord:
    """From a JSON object. Raises ValueError."""
    problem = from_record(ProblemRecord, record)
    if not (problem.id and problem.op and problem.family):
        raise ValueError("a problem needs an id, an op and a family")
    if not (0 <= (problem.flops or 0) < 1e300 and 0 <= (problem.bytes or 0) < 2**63):
        raise ValueError("flops or bytes is out of range")
    return problem


def add_problem(known: dict[str, ProblemRecord], problem: ProblemRecord) -> None:
    """Parameters are its identity. An op may gain one, and correct its family, FLOPs and bytes.

    A kernel file's id spells all of its shape, so whatever else an edit changes is a correction.
    """
    first = known.setdefault(problem.id, problem)
    if first is problem or first == problem:
        return
    if problem.file and (first.op, first.family) == (problem.op, problem.family):
        known[problem.id] = problem
        return
    fewer, more = sorted((first.params, problem.params), key=len)
    counts = {name: getattr(problem, name) or getattr(first, name) for name in ("flops", "bytes")}
    newer = replace(problem, params=more, file=problem.file or first.file, **counts)
    alike = replace(newer, op=first.op, dtype=first.dtype)
    if not fewer.items() <= more.items() or alike != newer:
        stored = replace(alike, params=first.params)
        raise InputError(
            f"The problem {problem.id} has two definitions: "
            f"{_differences(stored, replace(newer, params=problem.params))}. Their results cannot "
            "share a series. Restore a default that was changed, or give the op another name."
        )
    known[problem.id] = newer


def add_metrics(known: dict[str, Metric], metrics: Iterable[Metric]) -> None:
    for metric in metrics:
        if metric.name == TIME:
            raise InputError(f"{TIME} is a result's own time. Give the metric another name.")
        if (first := known.setdefault(metric.name, metric)) != metric:
            raise InputError(
                f"The metric {metric.name} has two definitions: {_differences(first, metric)}. "
                "Their values cannot share a series; give the changed metric another name."
            )


def _differences(first: ProblemRecord | Metric, second: ProblemRecord | Metric) -> str:
    return "; ".join(
        f"{name} is {json.dumps(old):.200} in one and {json.dumps(new):.200} in the other"
        for (name, old), new in zip(asdict(first).items(), asdict(second).values(), strict=True)
        if old != new
    )
