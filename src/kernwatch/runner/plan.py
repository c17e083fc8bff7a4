"""From a selection to the list of kernels that a run builds and measures."""

import re
import shlex
import tomllib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from kernwatch import paths
from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.errors import InputError, KernwatchError, unknown
from kernwatch.formats.kernel_files import find_kernel_files, read_kernel_file
from kernwatch.formats.suites import (
    NIGHTLY,
    Problems,
    select_problems,
    suite_problems,
    workload_problems,
)
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import (
    DEFAULT_VARIANT,
    Kernel,
    KernelKey,
    TuningSpec,
    digest,
    parse_variant,
    usual_name,
    variant_name,
)
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Revision
from kernwatch.model.selection import Selection
from kernwatch.model.workload import Workload
from kernwatch.ops import Problem, op_names
from kernwatch.ops.files import FileProblem
from kernwatch.runner.kernel_files import Listing, list_files
from kernwatch.runner.toolchains import Toolchains

_MLIR_KEYS = ("spec", "flags")
# For listing a Triton file's problems with no card in mind.
_ANY_GPU = "gfx942"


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
    listings: Sequence[Listing] = ()
    # Those that it has kernels of.
    workloads: Sequence[Workload] = ()

    @property
    def file_problems(self) -> dict[str, ProblemRecord]:
        problems = (kernel.problem for kernel in self.kernels)
        return {own.id: own.record() for own in problems if isinstance(own, FileProblem)}


@dataclass(frozen=True)
class Additions:
    """What a plan takes from the settings and the store, and what listing kernel files needs."""

    # Kernel files and folders that join a selection which names no file of its own.
    kernels: Sequence[Path] = ()
    # Each is tried on every IREE kernel, beside its default.
    specs: Sequence[TuningSpec] = ()
    # Tracked beside their problems' defaults.
    pinned: Collection[KernelKey] = ()
    # They join a night: a selection of the default suite or of `nightly`.
    workloads: Sequence[Workload] = ()
    # An op's kernels as they were last stored. They fail if its file no longer lists any.
    earlier: Callable[[str], Sequence[tuple[ProblemRecord, KernelKey]]] = lambda _: ()
    timeout: float = 300
    say: Callable[[str], None] = lambda _: None
    # These two are known after a first plan, which names the commit. Its files are not run again.
    revision: Revision | None = None
    listings: Sequence[Listing] | None = None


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
    additions: Additions | None = None,
) -> Plan:
    additions = additions or Additions()
    listings = _listings(selection, target, toolchains, additions)
    default = _default_suite(target, selection.tag)
    standing = additions.workloads if is_a_night(selection) else ()
    problems = _built_in_problems(selection, default, listings, target)
    problems |= _of_workloads(standing, problems, selection, target, additions)
    flags = {"flags": shlex.join(compiler_flags)} if compiler_flags else {}
    variants = _Variants(selection, flags, listings, additions)
    backends = selection.backend or default_backends(target, toolchains)
    variants.require_takers([*backends] * bool(problems), listings)
    kernels = [
        kernel
        for backend in backends
        for problem, tags in problems.items()
        # A backend that was asked for by name answers for every problem, if only `unsupported`.
        if selection.backend or get_backend(backend).has_op(problem.op)
        for kernel in variants.of(
            Kernel(problem, backend, tags=tags),
            _listed_variants(backend, problem, tags, target, sweep),
        )
    ]
    for listing in listings:
        kernels += _file_kernels(listing, selection, variants, additions)
    if listings and not kernels:
        raise _nothing_selected(listings)
    # A change of backend costs a new worker.
    order = list(dict.fromkeys(kernel.backend for kernel in kernels))
    kernels = sorted(dict.fromkeys(kernels), key=lambda kernel: order.index(kernel.backend))
    index, count = shard
    named = selection.names_lists or selection.problem
    planned = {kernel.problem.id for kernel in kernels}
    workloads = [own for own in (*selection.workloads, *standing) if own.ids & planned]
    default_suite = default if problems and not named else None
    return Plan(
        [kernel for kernel in kernels if int(digest(kernel.problem.id), 16) % count == index - 1],
        digest(sorted(map(str, kernels))),
        default_suite,
        _options_in_use(selection, default_suite, sweep, compiler_flags)
        | _tracked(kernels, additions, workloads),
        listings,
        workloads,
    )


def is_a_night(selection: Selection) -> bool:
    others = selection.problems or selection.problem or selection.workload
    return not others and (NIGHTLY in selection.suite or not (selection.suite or selection.kernels))


def _of_workloads(
    workloads: Sequence[Workload],
    planned: Problems,
    selection: Selection,
    target: str,
    additions: Additions,
) -> Problems:
    """One whose op is not installed here must not cost the night."""
    problems: Problems = {}
    for workload in workloads:
        try:
            problems |= workload_problems([workload], target)
        except KernwatchError as error:
            additions.say(f"Left out the workload {workload.name}: {error}")
    return {
        problem: tags
        for problem, tags in problems.items()
        if problem not in planned and selection.admits(problem.record(), tags)
    }


def list_problems(
    selection: Selection, toolchains: Toolchains, additions: Additions
) -> dict[Problem, tuple[str, ...]]:
    """With their tags. The selection's backends leave only the ops that one of them has."""
    backends = [get_backend(name) for name in selection.backend]
    listings = _listings(selection, _ANY_GPU, toolchains, additions)
    listed = {
        problem: tags
        for problem, tags in _built_in_problems(selection, NIGHTLY, listings, None).items()
        if not backends or any(backend.has_op(problem.op) for backend in backends)
    }
    own = [problem for listing in listings if not listing.fault for problem in listing.problems]
    listed |= {problem: () for problem in own if selection.admits(problem.record(), ())}
    if listings and not listed:
        raise _nothing_selected(listings)
    return listed


def _listings(
    selection: Selection, target: str, toolchains: Toolchains, additions: Additions
) -> list[Listing]:
    """Of the kernel files that the selection may admit, and that run on the target."""
    if additions.listings is not None:
        return list(additions.listings)
    only_workloads = selection.workload and not selection.suite
    given = selection.kernels or (
        () if selection.problems or only_workloads else _standing_files(additions)
    )
    read, left_out = [], []
    for one in map(read_kernel_file, find_kernel_files(given)):
        file = one.file
        named = [name for name in selection.problem if f"{name}-".startswith(f"{file.op}-")]
        if (selection.op and file.op not in selection.op) or (selection.problem and not named):
            left_out.append(f"{file.path} is the op {file.op}")
        elif selection.backend and file.backend not in selection.backend:
            left_out.append(f"{file.path} is on the backend {file.backend}")
        elif vendor_of(target) not in get_backend(file.backend).vendors:
            left_out.append(why := f"{file.path} imports Triton, which needs a GPU or --target")
            additions.say(f"Left out: {why}.")
        else:
            read.append(one)
    if selection.kernels and not (read or selection.names_lists):
        raise InputError(f"No kernel is left: {'; '.join(left_out[:8])}.")
    listings = list_files(read, target, toolchains, additions.timeout) if read else []
    for fault in filter(None, (listing.fault for listing in listings)):
        additions.say(f"Cannot use {fault}")
    return listings


def _standing_files(additions: Additions) -> list[Path]:
    """Those of the settings. A pull request may delete a file that its base's settings name."""
    files = []
    for path in additions.kernels:
        try:
            files += find_kernel_files([path])
        except InputError as error:
            additions.say(f"Left out of `kernels` in the settings: {error}")
    return files


def _built_in_problems(
    selection: Selection, default: str, listings: Sequence[Listing], target: str | None
) -> Problems:
    """--kernels replaces the default suite. A name that only a file has selects nothing here."""
    if selection.kernels and not selection.names_lists:
        return {}
    files = {listing.file.op for listing in listings}
    ids = {problem.id for listing in listings for problem in listing.problems}
    strays = tuple(f"{op}-" for op in files - set(op_names()))
    rest = replace(
        selection,
        op=tuple(op for op in selection.op if op not in files or op in op_names()),
        problem=tuple(
            name for name in selection.problem if not (name in ids or name.startswith(strays))
        ),
    )
    if (selection.op and not rest.op) or (selection.problem and not rest.problem):
        return {}
    return select_problems(rest, default, target)


def _nothing_selected(listings: Sequence[Listing]) -> InputError:
    if all(listing.fault for listing in listings):
        return InputError(" ".join(str(listing.fault) for listing in listings))
    some = (f"{one.problems[0].id} ({', '.join(one.variants)})" for one in listings[:5])
    return InputError(
        f"No kernel fits every filter. The files have {'; '.join(some)}, and the like."
    )


class _Variants:
    """Those that were asked for, or else a kernel's default with what is tracked beside it."""

    def __init__(
        self,
        selection: Selection,
        flags: dict[str, str],
        listings: Sequence[Listing],
        additions: Additions,
    ) -> None:
        self.flags, self.names = flags, selection.variant
        self._specs = {spec.name: spec for spec in additions.specs}
        functions = {name for listing in listings for name in listing.variants} - {DEFAULT_VARIANT}
        if listings and (plain := [n for n in self.names if "=" not in n and n not in functions]):
            for name in set(plain) - {DEFAULT_VARIANT}:
                if not any(listing.fault for listing in listings):
                    raise unknown("variant", name, [DEFAULT_VARIANT, *functions])
                functions.add(name)
        self._asked = [parse_variant(name) for name in self.names if name not in functions]
        self._pinned = defaultdict(list)
        for key in additions.pinned:
            self._pinned[key.problem, key.backend].append(key.variant)
        for name in (params["spec"] for params in self._asked if "spec" in params):
            if name not in self._specs:
                raise InputError(
                    f"{unknown('tuning spec', name, self._specs)} --spec FILE adds one."
                )

    def require_takers(self, backends: list[str], listings: Sequence[Listing]) -> None:
        keys = {backend: get_backend(backend).variant_keys for backend in backends}
        keys |= {one.file.name: _MLIR_KEYS * one.file.is_mlir for one in listings}
        for wanted in [params | self.flags for params in self._asked or [{}]]:
            if not any(set(wanted) <= set(taken) for taken in keys.values()):
                takes = "; ".join(
                    f"{b} takes {', '.join(own) or 'none'}" for b, own in keys.items()
                )
                name = variant_name(wanted)
                raise InputError(f"No chosen backend has the variant {name!r}: {takes}.")

    def of(self, kernel: Kernel, listed: list[dict[str, str]]) -> list[Kernel]:
        """`listed` has the settings of its default, and those of any sweep."""
        pinned = (name for name in self._pinned.get(kernel.key[:2], ()) if "=" in name)
        usual = [*listed, *({"spec": name} for name in self._specs), *map(parse_variant, pinned)]
        is_file = isinstance(kernel.problem, FileProblem)
        keys = set(_MLIR_KEYS if is_file else get_backend(kernel.backend).variant_keys)
        chosen = [params | self.flags for params in (self._asked if self.names else usual)]
        return [
            replace(
                kernel, variant=variant_name(params), spec=self._specs.get(params.get("spec", ""))
            )
            for params in chosen
            # A pin may outlive its spec.
            if keys.issuperset(params) and params.get("spec") in (None, *self._specs)
        ]


def _file_kernels(
    listing: Listing, selection: Selection, variants: _Variants, additions: Additions
) -> list[Kernel]:
    file, wanted = listing.file, variants.names
    if listing.fault:
        known = [
            Kernel(FileProblem(replace(facts, file=file.path), file, fault=listing.fault), *key[1:])
            for facts, key in additions.earlier(file.op)
            if selection.admits(facts, ())
            and (not wanted or key.variant in map(usual_name, wanted))
        ]
        return known or [Kernel(listing.problems[0], file.backend)]
    problems = [problem for problem in listing.problems if selection.admits(problem.record(), ())]
    if file.is_mlir:
        return [own for one in problems for own in variants.of(Kernel(one, file.backend), [{}])]
    names = [name for name in listing.variants if not wanted or name in wanted]
    return [
        Kernel(one, file.backend, name) for one in problems for name in names if not variants.flags
    ]


def _options_in_use(
    selection: Selection, default_suite: str | None, sweep: bool, compiler_flags: Sequence[str]
) -> dict[str, Any]:
    """By the names of their flags. The shard is left out, since shards join into one run."""
    options: dict[str, Any] = {name: list(value) for name, value in selection.parameters().items()}
    more = {
        "suite": default_suite and [default_suite],
        "problems": selection.problems and str(selection.problems),
        "kernels": list(map(str, selection.kernels)),
        **vars(selection.step),
        "sweep": sweep,
        "compiler_flag": list(compiler_flags),
    }
    return options | {name: value for name, value in more.items() if value}


def _tracked(
    kernels: Sequence[Kernel], additions: Additions, workloads: Sequence[Workload]
) -> dict[str, Any]:
    """Part of the selection, or dropping a spec, pin or workload would leave missing kernels."""
    pins = sorted({kernel.key for kernel in kernels}.intersection(additions.pinned))
    specs = sorted({kernel.spec.name for kernel in kernels if kernel.spec})
    more = {"spec": specs, "pins": pins and digest(pins)[:12]}
    more["workloads"] = sorted(workload.version for workload in workloads)
    return {name: value for name, value in more.items() if value}


def _default_suite(target: str, tags: Sequence[str]) -> str:
    """A CPU skips the big shapes, unless a tag asks for what only they have."""
    if target != "cpu":
        return NIGHTLY
    quick_tags = {tag for listed in suite_problems(["quick"]).values() for tag in listed}
    return "quick" if quick_tags.issuperset(tags) else NIGHTLY


def default_backends(target: str, toolchains: Toolchains) -> tuple[str, ...]:
    """Every backend that is installed and runs on the target."""
    return tuple(
        name
        for name in backend_classes()
        if vendor_of(target) in get_backend(name).vendors and toolchains.installed(name)
    )


def _listed_variants(
    backend: str, problem: Problem, tags: Sequence[str], target: str, sweep: bool
) -> list[dict[str, str]]:
    names = [DEFAULT_VARIANT]
    for entry in _sweeps(backend):
        if (
            (sweep or entry.get("always"))
            and entry.get("op", problem.op) == problem.op
            and problem.id in entry.get("problems", [problem.id])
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
