"""Finding ops: those in this folder and those of the `kernwatch.ops` entry point.

A plug-in is imported only when it is asked for, so a broken one stops nothing else.
"""

import importlib
import inspect
import pkgutil
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from kernwatch.errors import InputError, JobError, KernwatchError, unknown
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement, Revision, Run
from kernwatch.ops.base import FAMILIES, Problem, param_rules

NAME_PATTERN = r"[a-z][a-z0-9_]*"
# A parameter stands beside these in JSON, CSV files and tables.
_RESERVED = {
    *(item.name for record in (Measurement, Revision, Run) for item in fields(record)),
    *("run", "suite", "tag", "tflops", "intensity", "efficiency", "position", "metric", "value"),
    *("base_us", "head_us", "ratio", "verdict", "cause", "url", "calls", "workload"),
    *dir(Problem),
    "op",
}


@cache
def built_in_ops() -> dict[str, type[Problem]]:
    """In the order in which they are shown."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}.")
    found: set[type[Problem]] = {
        member
        for module in modules
        for member in vars(importlib.import_module(module.name)).values()
        if isinstance(member, type) and Problem in member.__mro__ and "op" in vars(member)
    }
    places = {op: (FAMILIES.index(op.family), op.op != op.family, op.op) for op in found}
    return {op.op: op for op in sorted(found, key=places.__getitem__)}


@cache
def _plugins() -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for point in sorted(entry_points(group="kernwatch.ops"), key=lambda p: (p.name, p.value)):
        found.setdefault(point.name, []).append(point)
    return found


def op_names() -> list[str]:
    """Imports no plug-in, so a broken one is among them."""
    return list(dict.fromkeys([*built_in_ops(), *_plugins()]))


def get_op(name: str) -> type[Problem]:
    if name in built_in_ops():
        return built_in_ops()[name]
    if name not in _plugins():
        raise unknown("op", name, op_names())
    if isinstance(loaded := _load(name), str):
        raise JobError(loaded)
    return loaded


def working_ops() -> dict[str, type[Problem]]:
    loaded = {name: _load(name) for name in _plugins()}
    return built_in_ops() | {name: op for name, op in loaded.items() if not isinstance(op, str)}


def plugin_faults() -> list[str]:
    """Why each plug-in that is left out cannot be used."""
    return [fault for fault in map(_load, _plugins()) if isinstance(fault, str)]


@cache
def _load(name: str) -> type[Problem] | str:
    """The plug-in's op, or why it cannot be used."""
    point, *others = _plugins()[name]
    where = " and ".join(p.value for p in (point, *others))
    if name in built_in_ops():
        return f"The op {where} is not used, as {name} is a built-in op. Give it another name."
    if others:
        return f"The ops {where} are both called {name}. Rename or uninstall one."
    try:
        op: type[Problem] = point.load()
        fault = next(_faults(name, op), None)
    except (Exception, SystemExit) as error:
        fault = f"{type(error).__name__}: {str(error).rstrip('.')}"
    return f"Cannot load the op {name} from {where}: {fault}. Repair its package." if fault else op


def _faults(name: str, op: Any) -> Iterator[str]:
    """Only the first counts, since each test relies on those before it."""
    if not (isinstance(op, type) and issubclass(op, Problem)):
        yield "it is no subclass of kernwatch.ops.Problem"
    if not getattr(vars(op).get("__dataclass_params__"), "frozen", False):
        yield "it needs the decorator @dataclass(frozen=True, kw_only=True)"
    if not re.fullmatch(NAME_PATTERN, name):
        yield "its name must be of lower-case letters, digits and _"
    for param, spec in param_rules(op).items():
        if param in _RESERVED:
            yield f"its parameter {param} needs another name, as results or ops use that one"
        if not re.fullmatch(NAME_PATTERN, param):
            yield f"its parameter {param} needs a name of lower-case letters, digits and _"
        if spec.kind is None:
            yield f"its parameter {param} must be an int, a float or a str; a switch is 0 or 1"
    if vars(op).get("op") != name:
        yield f"it needs `op = {name!r}`, the name of its entry point"
    if op.family not in FAMILIES:
        yield f"its family must be one of {', '.join(FAMILIES)}"
    if inspect.isabstract(op):
        yield f"it lacks {', '.join(sorted(op.__abstractmethods__))}"
    for member in ("inputs", "output", "outputs", "flops", "bytes", "tolerance", "negated_input"):
        if inspect.isfunction(getattr(op, member)):
            yield f"its {member} needs the decorator @property"
    if op.__post_init__ is not Problem.__post_init__:
        yield "its own checks belong in `validate`, and not in `__post_init__`"
    for members in (("output", "outputs"), ("reference", "reference_blocks", "check")):
        if not any(map(op.defines, members)):
            yield f"it lacks {members[0]}"


def make_problem(op: str, columns: Mapping[str, Any]) -> Problem:
    """A problem from its columns, with defaults for those left out. Other columns are not read."""
    specs = param_rules(get_op(op))
    values = {name: columns[name] for name in specs if columns.get(name) is not None}
    if missing := [name for name, spec in specs.items() if spec.required and name not in values]:
        raise InputError(f"The {op} problem needs a value for {', '.join(missing)}.")
    try:
        problem = get_op(op)(**values)
        if (flops := problem.flops) is not None and (type(flops) is not int or flops < 1):
            raise TypeError(f"flops is {flops!r}, and not a positive int or None")
    except KernwatchError:
        raise
    except Exception as error:
        raise JobError(f"The op {op} fails on {values}: {error!r}. Repair its package.") from error
    return problem


@lru_cache(maxsize=65536)
def parse_problem(problem_id: str) -> Problem:
    name = problem_id.partition("-")[0]
    advice = (
        "Ids look like gemm-4096x4096x4096-nt-f16-f32-f16; `kernwatch problems` lists them. "
        "An op from a plug-in must be installed."
    )
    if name in built_in_ops() or name in _plugins():
        values = _id_values(get_op(name), problem_id)
        if values is not None:
            problem = make_problem(name, values)
            if problem.id == problem_id:
                return problem
            advice = f"The nearest is {problem.id}."
        elif example := example_problem(name):
            advice = f"Ids of {name} look like {example.id}; `kernwatch problems` lists them."
    raise InputError(f"{problem_id!r} is not a problem id. {advice}")


def _id_values(op: type[Problem], problem_id: str) -> dict[str, Any] | None:
    stem, *named = re.split(rf"-({NAME_PATTERN})=", problem_id)
    values, specs = op.parse_stem(stem), param_rules(op)
    for name, text in zip(named[::2], named[1::2], strict=True):
        if name not in specs:
            raise unknown(f"{op.op} parameter", name, specs)
        try:
            values = None if values is None else values | {name: (specs[name].kind or str)(text)}
        except ValueError:
            return None
    return values


def kernel_of(result: Measurement) -> Kernel:
    """Needs the code of the result's op, as building and measuring do."""
    return Kernel(parse_problem(result.problem), result.backend, result.variant, tuple(result.tags))


def place_in_plugin(error: BaseException) -> str:
    """The line of a plug-in's op at which it was raised, as the end of a reason; else empty."""
    modules = {point.module for points in _plugins().values() for point in points}
    places = [
        f" (in {frame.f_code.co_qualname}, at {Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in modules
    ]
    return places[-1] if places else ""


def example_problem(name: str) -> Problem | None:
    op = get_op(name)
    listed = () if isinstance(op.shapes, Path) else op.shapes
    columns = next(filter(None, [op.example, *listed]), None)
    return make_problem(name, columns) if columns else None


@dataclass(frozen=True)
class OpWords:
    """The display names of an op and its parameters."""

    # In a sentence.
    name: str
    heading: str
    # For each switch, the words for its values from 0 on.
    values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # The sizes that kernels cut into tiles.
    tiled: Sequence[str] = ()


def op_words(name: str) -> OpWords:
    """An op whose code is missing goes by its plain name."""
    try:
        op = get_op(name)
    except KernwatchError:
        return OpWords(name, name)
    specs = param_rules(op).values()
    return OpWords(
        op.display_name or name,
        op.display_heading or op.display_name or name,
        {spec.name: spec.words for spec in specs if spec.words},
        [spec.name for spec in specs if spec.tiled],
    )


def sort_ops(names: Iterable[str]) -> list[str]:
    """Each once: the built-in ops by family, and then the others by name."""
    distinct = set(names)
    built_in = [name for name in built_in_ops() if name in distinct]
    return built_in + sorted(distinct.difference(built_in))
