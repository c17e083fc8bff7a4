"""From a selection to the list of kernels that a run builds and measures."""

import re
import shlex
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from kernwatch import paths
from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.errors import InputError
from kernwatch.formats.suites import NIGHTLY, select_problems, suite_problems
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import DEFAULT_VARIANT, Kernel, digest, parse_variant, variant_name
from kernwatch.model.selection import Selection
from kernwatch.ops import Problem
from kernwatch.runner.toolchains import Toolchains


@dataclass(frozen=True)
class Plan:
    # This shard's kernels.
    kernels: list[Kernel]
    # Equal for all shards of one selection.
    hash: str
    # The suite that stood in for a selection that named no problems.
    default_suite: str | None
    # The options that chose the kernels, as a run records them.
    selection: dict[str, Any]


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text.strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {text!r} is not I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


def make_plan(
    selection: Selection,
    target: str,
    toolchains: Toolchains,
    *,
    sweep: bool = False,
    compiler_flags: Sequence[str] = (),
    shard: tuple[int, int] = (1, 1),
) -> Plan:
    default = _default_suite(target, selection.tag)
    problems = select_problems(selection, default)
    backends = selection.backend or _default_backends(target, toolchains)
    variants = [parse_variant(name) for name in selection.variant]
    flags = {"flags": shlex.join(compiler_flags)} if compiler_flags else {}
    for wanted in [params | flags for params in variants or [{}]]:
        if not any(_takes(backend, wanted) for backend in backends):
            keys = "; ".join(
                f"{b} takes {', '.join(get_backend(b).variant_keys) or 'none'}" for b in backends
            )
            raise InputError(f"No chosen backend has the variant {variant_name(wanted)!r}: {keys}.")
    kernels = [
        Kernel(problem, backend, variant_name(params | flags), tags)
        for backend in backends
        for problem, tags in problems.items()
        # A backend that was asked for by name answers for every problem, if only `unsupported`.
        if selection.backend or get_backend(backend).has_op(problem.op)
        for params in variants or _listed_variants(backend, problem, tags, target, sweep)
        if _takes(backend, params | flags)
    ]
    kernels = list(dict.fromkeys(kernels))
    index, count = shard
    default_suite = None if selection.suite or selection.problems or selection.problem else default
    return Plan(
        [kernel for kernel in kernels if int(digest(kernel.problem.id), 16) % count == index - 1],
        digest(sorted(map(str, kernels))),
        default_suite,
        _options_in_use(selection, default_suite, sweep, compiler_flags),
    )


def list_problems(selection: Selection) -> dict[Problem, tuple[str, ...]]:
    """With their tags. The selection's backends leave only the ops that one of them has."""
    backends = [get_backend(name) for name in selection.backend]
    return {
        problem: tags
        for problem, tags in select_problems(selection, NIGHTLY).items()
        if not backends or any(backend.has_op(problem.op) for backend in backends)
    }


def _options_in_use(
    selection: Selection, default_suite: str | None, sweep: bool, compiler_flags: Sequence[str]
) -> dict[str, Any]:
    """By the names of their flags. The shard is left out, since shards join into one run."""
    options: dict[str, Any] = {name: list(value) for name, value in selection.parameters().items()}
    more = {
        "suite": default_suite and [default_suite],
        "problems": selection.problems and str(selection.problems),
        "sweep": sweep,
        "compiler_flag": list(compiler_flags),
    }
    return options | {name: value for name, value in more.items() if value}


def _default_suite(target: str, tags: Sequence[str]) -> str:
    """A CPU skips the big shapes, unless a tag asks for what only they have."""
    if target != "cpu":
        return NIGHTLY
    quick_tags = {tag for listed in suite_problems(["quick"]).values() for tag in listed}
    return "quick" if quick_tags.issuperset(tags) else NIGHTLY


def _default_backends(target: str, toolchains: Toolchains) -> tuple[str, ...]:
    """Every backend that is installed and runs on the target."""
    return tuple(
        name
        for name in backend_classes()
        if vendor_of(target) in get_backend(name).vendors and toolchains.installed(name)
    )


def _takes(backend: str, params: dict[str, str]) -> bool:
    return set(params) <= set(get_backend(backend).variant_keys)


def _listed_variants(
    backend: str, problem: Problem, tags: Sequence[str], target: str, sweep: bool
) -> list[dict[str, str]]:
    names = [DEFAULT_VARIANT]
    for entry in _sweeps(backend):
        if (
            (sweep or entry.get("always"))
            and entry.get("op", problem.op) == problem.op
            and problem.dtype in entry.get("dtypes", [problem.dtype])
            and vendor_of(target) in entry.get("vendors", [vendor_of(target)])
            and ("tags" not in entry or not set(entry["tags"]).isdisjoint(tags))
        ):
            names += entry["variants"]
    return [parse_variant(name) for name in names]


@cache
def _sweeps(backend: str) -> list[dict[str, Any]]:
    path = paths.KERNELS / "variants" / f"{backend}.toml"
    if not path.is_file():
        return []
    try:
        return list(tomllib.loads(path.read_text(encoding="utf-8")).get("sweep", []))
    except ValueError as error:
        raise InputError(f"Cannot read the variants in {path}: {error}") from error
