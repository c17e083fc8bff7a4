"""Comparing two set-ups here and now: build both, check both, and time them in turns."""

import importlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kernwatch.backends.registry import backend_classes, declared_metrics
from kernwatch.errors import InputError, KernwatchError, unknown
from kernwatch.model.metric import TIME
from kernwatch.model.run import now
from kernwatch.model.selection import Selection
from kernwatch.runner.build.cache import cache_root, cold_root
from kernwatch.runner.measure.interleave import Binary
from kernwatch.runner.site import Machine
from kernwatch.workflows.ab.building import build_side
from kernwatch.workflows.ab.pairing import Pairing, pair_kernels
from kernwatch.workflows.ab.sides import Setup, SetupToolchains, parse_side, shown_value
from kernwatch.workflows.ab.timing import BuiltPair, Results, time_pairs
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import choose_machine, chosen_toolchains, lock_cpu, lock_gpus
from kernwatch.workflows.options import WorkerOptions, require_range

if TYPE_CHECKING:
    from kernwatch.report.comparison import ComparisonReport


@dataclass(frozen=True, kw_only=True)
class Ab:
    """Each field is named as its flag."""

    selection: Selection = field(default_factory=Selection)
    # Each is KEY=VALUE.
    base: list[str] | None = None
    head: list[str] | None = None
    target: str | None = None
    device: Literal["cpu", "gpu"] | None = None
    gpus: str | None = None
    clock: str | None = None
    time_identical: bool = False
    metric: str = TIME.name
    save: bool = False
    project: str | None = None
    find_links: list[str] | None = None
    jobs: int | None = None
    workers: WorkerOptions = field(default_factory=WorkerOptions)


def ab(request: Ab, context: Context) -> "ComparisonReport":
    settings, started = context.settings, now()
    sides = [parse_side(name, getattr(request, name) or (), settings) for name in ("base", "head")]
    _require_sensible(request, sides)
    if request.save:
        context.require_lasting_store()
        context.open_store().require_writable()
    with ThreadPoolExecutor() as thread:
        # pandas and DuckDB load while a worker looks for the card.
        thread.submit(importlib.import_module, f"{__name__}.outcome")
        machines = _machines(request, sides, context)
    pairing = pair_kernels(request.selection, sides, machines, context)
    results, notes = _measure(request, sides, machines, pairing, context)

    from kernwatch.workflows.ab.outcome import Outcome

    workloads = request.selection.workloads
    with suppress(KernwatchError):  # It needs no store, so one that cannot be read costs nothing.
        workloads = workloads or tuple(context.workloads())
    outcome = Outcome(sides, machines[0], pairing.plans, results, notes, started, workloads)
    if request.save:
        return outcome.save(request.project, request.metric, context)
    return outcome.compare(request.metric, settings)


def _require_sensible(request: Ab, sides: Sequence[Setup]) -> None:
    require_range("--jobs", request.jobs, 1)
    if request.metric != TIME.name:
        metrics = [own.name for own in declared_metrics(backend_classes())]
        if request.metric not in metrics:
            raise unknown("metric", request.metric, metrics)
    if request.target and request.time_identical:
        raise InputError("--target only builds, so it does not go with --time-identical.")
    if request.project and not request.save:
        raise InputError(
            "--project says where --save puts the result. Add --save, or leave it out."
        )


def _machines(request: Ab, sides: Sequence[Setup], context: Context) -> list[Machine]:
    """One card, with each side's toolchains."""
    machine = choose_machine(
        request.workers,
        context,
        target=request.target,
        backends=request.selection.backend,
        device=request.device,
        gpus=request.gpus,
        clock=request.clock,
    )
    if len(machine.cards) > 1:
        raise InputError("Both sides are timed on one card. Give --gpus one number.")
    shared = chosen_toolchains(request.workers, context.settings)
    more = shared, request.find_links or (), context.say, machine.toolchains.pass_env
    return [replace(machine, toolchains=SetupToolchains(side, *more)) for side in sides]


def _measure(
    request: Ab,
    sides: Sequence[Setup],
    machines: Sequence[Machine],
    pairing: Pairing,
    context: Context,
) -> tuple[list[Results], list[str]]:
    """With sentences on what was left out, and where tuning specs applied."""
    built, notes, machine = [], list(pairing.notes), machines[0]
    if sides[0].label == sides[1].label and not (request.time_identical or sides[0].env):
        notes.append("The sides have the same settings; --base and --head say how they differ.")
    variables = dict.fromkeys(name for side in sides for name in side.env)
    with ExitStack() as held:
        held.enter_context(lock_cpu(machine, context))
        for place, side in enumerate(sides):
            # A compiler may read any variable, and the cache's keys have none.
            root = Path(held.enter_context(cold_root())) if side.env else cache_root()
            kernels = [kernel for pair in pairing.pairs if (kernel := pair[place])]
            own, said = build_side(
                side, kernels, machines[place], root, context.progress, request.jobs
            )
            env = {f"${name}": _told_apart(name, side, sides[1 - place]) for name in variables}
            built.append({kernel: _with_versions(one, env) for kernel, one in own.items()})
            notes += said
        pairs = [
            BuiltPair(built[0][base] if base else None, built[1][head] if head else None)
            for base, head in pairing.pairs
        ]
        if not machine.cards:
            return [(a.entry if a else None, b.entry if b else None) for a, b in pairs], notes
        held.enter_context(lock_gpus(machine, context))
        every = request.time_identical or sides[0].env != sides[1].env
        return time_pairs(pairs, machines, context.progress, every=every), notes


def _told_apart(variable: str, side: Setup, other: Setup) -> str:
    """Two secret values are shown alike, and must still not pass for one set-up."""
    shown = shown_value(variable, side.env)
    differs = side.env.get(variable) != other.env.get(variable)
    if differs and shown == shown_value(variable, other.env):
        return f"{shown} ({side.name})"
    return shown


def _with_versions(binary: Binary, versions: dict[str, str]) -> Binary:
    return replace(binary, entry=replace(binary.entry, toolchain=binary.entry.toolchain | versions))
