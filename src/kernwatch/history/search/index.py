"""The stored problems, by everything that a search may name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import pandas as pd

from kernwatch.formats.problem_lists.built_in import built_in_names
from kernwatch.history.results import stored_problems
from kernwatch.history.search.names import OPS, SHAPES, spaced, traits
from kernwatch.history.workloads import built_in_workload
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.problem import MODEL, ProblemRecord
from kernwatch.model.workload import Workload
from kernwatch.ops import op_words
from kernwatch.store.database import Store
from kernwatch.store.queries import read_problem_records
from kernwatch.store.workloads import load_workloads

# For each problem's id, how well it matches. More is better.
Scores = dict[str, float]
Sizes = tuple[int, ...]

_TYPE = re.compile(r"(?<![a-z\d])(?:b?f|u?i)\d\w*")
_NUMBERS = re.compile(r"(\w+=)?[a-z]?\d+([a-z]{1,3}\d+)*")
_INPUT_TYPES = ("dtype_b", "in_dtype", "weight_dtype")


class SearchIndex:
    def __init__(
        self, problems: pd.DataFrame, records: dict[str, ProblemRecord], workloads: list[Workload]
    ) -> None:
        self.problems = problems
        self.records = {name: records[name] for name in problems["problem"].tolist()}
        # The runs of sizes in each id, such as (2, 64, 64, 320) and (3, 3, 320).
        self.sizes = {name: sizes_in(name) for name in self.records}
        self.parameters = {key.lower() for own in self.records.values() for key in own.params}
        names: dict[str, Scores] = defaultdict(dict)
        columns = (problems[key].tolist() for key in ("tags", "backends", "variants"))
        for record, *labels in zip(self.records.values(), *columns, strict=True):
            # Its family's names count for less. A grouped GEMM is also a GEMM.
            for name in (*_op_names(record.family), *_op_names(record.family.split("_")[-1])):
                names[name][record.id] = 0.5
            for name in _own_names(record, (name for own in labels for name in own)):
                names[name][record.id] = 1
        for workload in workloads:
            for name in _model_names(workload.name):
                names[name] |= dict.fromkeys(workload.ids & self.records.keys(), 1)
        self.names: dict[str, Scores] = defaultdict(dict)
        for name, scores in names.items():
            if scores:
                self.names[spaced(name)] |= scores


def load_index(store: Store) -> SearchIndex:
    problems, stored = stored_problems(store), load_workloads(store)
    with store.read() as connection:
        records = read_problem_records(connection)
    replaced = {own.name for own in stored}
    built_in = [own for own in _built_in_workloads() if own.name not in replaced]
    return SearchIndex(problems, records, [*stored, *built_in])


def sizes_in(problem: str) -> list[Sizes]:
    """The digits of a type or of an op's name are no size."""
    runs = re.findall(r"\d{1,18}(?:x\d{1,18})*", _TYPE.sub("", problem.partition("-")[2]))
    return [tuple(map(int, run.split("x"))) for run in runs]


def other_shapes(problem: ProblemRecord) -> list[tuple[object, ...]]:
    return [tuple(map(problem.params.get, keys.split())) for keys in SHAPES.get(problem.family, ())]


def input_types(problem: ProblemRecord) -> set[object]:
    return {problem.dtype, *map(problem.params.get, _INPUT_TYPES)}


def _own_names(problem: ProblemRecord, labels: Iterable[str]) -> Iterator[str]:
    yield from _op_names(problem.op)
    yield from traits(problem)
    for part in problem.id.split("-")[1:]:
        # Such as nhwc and causal; of bias=0, nothing.
        if not _NUMBERS.fullmatch(part) and not _TYPE.fullmatch(part):
            yield part.rpartition("=")[2]
    yield from _model_names(str(problem.params.get("name", ""))) if problem.op == MODEL else ()
    for label in labels:
        yield from _model_names(label) if label != DEFAULT_VARIANT else ()


@cache
def _op_names(op: str) -> list[str]:
    others = OPS[op].split(", ") if op in OPS else []
    return [op, op_words(op).name, *others]


def _model_names(name: str) -> set[str]:
    """People leave the generation out: llama3-70b is a Llama 70B."""
    return {name, re.sub(r"(?<=[a-z])\d(?=-\d+b)", "", name)}


@cache
def _built_in_workloads() -> list[Workload]:
    return [built_in_workload(name) for name in built_in_names()]
