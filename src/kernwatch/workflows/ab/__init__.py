"""Comparing two set-ups here and now: build both, check both, and time them in turns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.backends.registry import declared_metrics
from kernwatch.errors import InputError
from kernwatch.formats.runfile import RunWriter
from kernwatch.history.projects import load_placer
from kernwatch.history.runs import Scope
from kernwatch.model.kernel import digest
from kernwatch.model.metric import TIME
from kernwatch.model.run import (
    DEFAULT_PROJECT,
    DIRTY,
    Measurement,
    Revision,
    RunData,
    new_run_id,
    now,
)
from kernwatch.model.selection import Selection
from kernwatch.report.comparison import ComparisonReport
from kernwatch.runner.build.cache import cache_root, cold_root
from kernwatch.runner.build.pool import Build
from kernwatch.runner.job import Job
from kernwatch.runner.measure.interleave import Binary
from kernwatch.runner.site import Machine
from kernwatch.store.ab import AbSides
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.journal import close_journal, open_journal
from kernwatch.workflows.ab.building import build_side
from kernwatch.workflows.ab.pairing import Pairing, pair_kernels
from kernwatch.workflows.ab.sides import Side, SideToolchains, parse_side, shown_value
from kernwatch.workflows.ab.timing import BuiltPair, Results, time_pairs
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.context import Context
from kernwatch.workflows.importing import scratch_store
from kernwatch.workflows.jobs import choose_machine, chosen_toolchains, lock_cpu, lock_gpus
from kernwatch.workflows.options import WorkerOptions, require_range

BRANCH = f"ab{DIRTY}"


@dataclass(frozen=True, kw_only=True)
class Ab:
    """Each field is named as its flag."""

    selection: Selection = field(default_factory=Selection)
    # Each is KEY=VALUE.
    base: Sequence[str] = ()
    head: Sequence[str] = ()
    target: str | None = None
    device: str | None = None
    gpus: str | None = None
    clock: str | None = None
    time_identical: bool = False
    metric: str = TIME.name
    save: bool = False
    project: str | None = None
    find_links: Sequence[str] = ()
    jobs: int | None = None
    workers: WorkerOptions = field(default_factory=WorkerOptions)


def ab(request: Ab, context: Context) -> ComparisonReport:
    settings = context.settings
    sides = [parse_side(name, getattr(request, name), settings) for name in ("base", "head")]
    _require_sensible(request, sides)
    with ExitStack() as held:
        if request.save:
            context.require_lasting_store()
            (store := context.open_store()).require_writable()
        else:
            store = held.enter_context(scratch_store())
        machines = _machines(request, sides, context)
        pairing = pair_kernels(request.selection, sides, machines, context)
        results, notes = _measure(request, sides, machines, pairing, context)
        project = _project(request, store, context) if request.save else DEFAULT_PROJECT
        runs = list(_runs(sides, machines[0], pairing, results, notes, project))
        if request.save:
            _save(store, runs)
        else:
            ingest(store, runs)
        base, head = (data.run.id for data in runs)
        report = compare_commits(
            store, Scope(), Selection(), base, head, settings=settings, metric=request.metric
        )
    url = report.url if request.save else ""
    return replace(report, base=report.base_label, head=report.head_label, url=url)


def _require_sensible(request: Ab, sides: Sequence[Side]) -> None:
    require_range("--jobs", request.jobs, 1)
    if request.target and request.time_identical:
        raise InputError("--target only builds, so it does not go with --time-identical.")
    if request.project and not request.save:
        raise InputError(
            "--project says where --save puts the result. Add --save, or leave it out."
        )


def _machines(request: Ab, sides: Sequence[Side], context: Context) -> list[Machine]:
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
    more = shared, request.find_links, context.say, machine.toolchains.pass_env
    return [replace(machine, toolchains=SideToolchains(side, *more)) for side in sides]


def _measure(
    request: Ab,
    sides: Sequence[Side],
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
            env = {f"${name}": shown_value(name, side.env) for name in variables}
            built.append({kernel: _with_versions(one, env) for kernel, one in own.items()})
            notes += said
        pairs = [
            BuiltPair(base and built[0][base], head and built[1][head])
            for base, head in pairing.pairs
        ]
        if not machine.cards:
            return [(base and base.entry, head and head.entry) for base, head in pairs], notes
        held.enter_context(lock_gpus(machine, context))
        every = request.time_identical or sides[0].env != sides[1].env
        return time_pairs(pairs, machines, context.progress, every=every), notes


def _with_versions(binary: Binary, versions: dict[str, str]) -> Binary:
    return replace(binary, entry=replace(binary.entry, toolchain=binary.entry.toolchain | versions))


def _runs(
    sides: Sequence[Side],
    machine: Machine,
    pairing: Pairing,
    results: Sequence[Results],
    notes: list[str],
    project: str,
) -> Iterator[RunData]:
    """Like those of uncommitted changes, they have made-up SHAs and are in no branch's history."""
    names = [f"{name}-{side.name}" for name in [new_run_id()] for side in sides]
    partners = [[*a.key, *b.key] for a, b in results if a and b and a.key != b.key]
    described = AbSides(names[0], sides[0].label, sides[1].label, partners, notes)
    for place, (side, plan) in enumerate(zip(sides, pairing.plans, strict=True)):
        own: list[Measurement] = [one for pair in results if (one := pair[place])]
        revision = Revision(
            project=project,
            branch=BRANCH,
            commit=digest(names[place]),
            commit_date=now(),
            order_source="measured",
            pull_request=0,
            base_line=[digest(names[0])] * place,
        )
        metrics = declared_metrics(result.backend for result in own)
        job = Job(Build(machine.target, own, Path()), revision, plan.hash, metrics=metrics)
        run = replace(
            job.new_run(machine),
            id=names[place],
            origin=f"kernwatch ab, the {side.name}: {side.label}",
            attributes=described.attributes() if place else {},
        )
        yield RunData(run, own, finished=now(), complete=True, problems=plan.file_problems)


def _project(request: Ab, store: Store, context: Context) -> str:
    placer = load_placer(store, context.settings)
    known = [name for name, project in placer.projects.items() if project.branches]
    return placer.named_project(request.project) or min(known, default=DEFAULT_PROJECT)


def _save(store: Store, runs: Sequence[RunData]) -> None:
    for data in runs:
        with RunWriter(open_journal(store, data.run.id), data.problems) as writer:
            writer.write(data.run, *data.measurements)
            writer.end(complete=True)
            close_journal(store, writer.path)
