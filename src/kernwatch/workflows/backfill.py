"""Collecting with other releases of IREE, Triton or torch, each under its own commit and date."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from kernwatch.backends.iree import why_not_timed
from kernwatch.backends.registry import get_backend
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.history.code import to_measurements
from kernwatch.history.projects import load_placer
from kernwatch.history.results import load_results
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.device import vendor_of
from kernwatch.model.kernel import Kernel, KernelKey
from kernwatch.model.run import Revision
from kernwatch.model.selection import Selection
from kernwatch.ops.files import FileProblem
from kernwatch.report.run_summary import RunSummary, failure_text, summarise
from kernwatch.runner.build.pool import compiler_versions, has_source
from kernwatch.runner.job import Job, built_run, prepare_folder, start_run, write_folder
from kernwatch.runner.release_revision import release_revision
from kernwatch.runner.releases import (
    TOOLS,
    TORCH,
    Release,
    Releases,
    parse_releases,
    require_supported,
    tool_of,
)
from kernwatch.runner.revision import IREE
from kernwatch.runner.site import Machine
from kernwatch.runner.toolchains import Toolchains
from kernwatch.store.database import Store
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import (
    JobRequest,
    additions_of,
    choose_machine,
    chosen_toolchains,
    lock_cpu,
    lock_gpus,
    plan_job,
    plan_kernels,
)
from kernwatch.workflows.own_kernels import selected_backends
from kernwatch.workflows.recording import Recorder


@dataclass(frozen=True, kw_only=True)
class Backfill(JobRequest):
    releases: Sequence[str]
    # With a target it only builds.
    target: str | None = None
    device: str | None = None
    gpus: str | None = None
    clock: str | None = None
    find_links: Sequence[str] = ()
    again: bool = False
    out: Path | None = None
    output: Path | None = None


@dataclass(frozen=True)
class Backfilled:
    runs: list[RunSummary]
    # Collected, or found in the store.
    done: list[str]
    # Each release that failed, and why. It stops no other.
    failed: dict[str, str]


def backfill(request: Backfill, context: Context) -> Backfilled:
    backends = selected_backends(request.selection, context.settings.kernels)
    wanted = list(dict.fromkeys(parse_releases(request.releases, backends)))
    tool = wanted[0].tool
    request.revision_flags(context.settings)
    if len(wanted) > 1 and (request.commit or request.date):
        raise InputError("--commit and --date fit one release only: each names its own.")
    for release in wanted:
        require_supported(release)
    for backend in (tool, *request.selection.backend):
        if tool_of(backend) == tool and request.workers.names_toolchain(backend):
            raise InputError(
                f"Each release has its own toolchain, so leave out --toolchain {backend}=."
            )
    if tool == TORCH and request.target:
        raise InputError(
            "torch has nothing to build, so its releases are timed. Leave out --target."
        )
    if not (request.output or (request.out and request.target)):
        context.require_lasting_store("--output FILE")
    selection = replace(request.selection, backend=request.selection.backend or (tool,))
    request = replace(request, selection=selection)
    machine = choose_machine(
        request.workers,
        context,
        target=request.target,
        backends=selection.backend,
        device=request.device,
        gpus=request.gpus,
        clock=request.clock,
    )
    recorder = Recorder.open(context, request.output)
    if request.out:
        prepare_folder(request.out)
    if vendor_of(machine.target) not in get_backend(tool).vendors:
        raise InputError(
            f"{tool} does not run on {machine.target}. With no GPU, `--target gfx942` only builds."
        )
    additions = additions_of(context, request.building, machine.timeout)
    kernels = plan_kernels(selection, request.building, machine, additions).kernels
    if not _own_backends(tool, kernels):
        raise InputError(f"No {TOOLS[tool].title} kernel is selected. Add {tool} to --backend.")
    failed = {}
    for release in wanted:
        context.say(f"{release.title}:")
        try:
            _collect_release(release, request, kernels, machine, recorder)
        except KernwatchError as error:
            context.say(f"{release.title} failed: {error}")
            failed[str(release)] = str(error)
    done = [name for name in map(str, wanted) if name not in failed]
    return Backfilled(recorder.runs, done, failed)


def _own_backends(tool: str, kernels: list[Kernel]) -> set[str]:
    return {
        backend for backend in {kernel.backend for kernel in kernels} if tool_of(backend) == tool
    }


def _collect_release(
    release: Release, request: Backfill, kernels: list[Kernel], machine: Machine, recorder: Recorder
) -> None:
    context = recorder.context
    releases = Releases(request.find_links, context.say)
    own, is_iree = _own_backends(release.tool, kernels), release.tool == IREE
    if is_iree and machine.cards and (reason := why_not_timed(str(release), machine.cards[0])):
        raise JobError(f"{reason}. `--target {machine.target}` builds it without timing.")
    chosen = chosen_toolchains(request.workers, context.settings) | dict.fromkeys(
        own, releases.toolchain(release)
    )
    toolchains = Toolchains(chosen, context.say, machine.toolchains.pass_env)
    machine = replace(machine, toolchains=toolchains)
    versions = compiler_versions(IREE, machine.target, toolchains) if is_iree else {}
    placer = load_placer(recorder.store, context.settings)
    flags = request.revision_flags(context.settings)
    revision, source = release_revision(release, versions, flags, placer, releases)
    have = {} if request.again else _stored_sources(recorder.store, revision, own, machine)
    # A run that only builds leaves out the backends that have nothing to compile.
    needed = [kernel for kernel in kernels if machine.cards or has_source(kernel.backend)]
    stored = bool(needed) and all(kernel.key in have for kernel in needed)
    # These may have been edited since, which their builds show.
    users = {one.key for one in needed if one.spec or isinstance(one.problem, FileProblem)}
    skipping = f"Commit {revision.commit[:12]} has these kernels already; --again repeats them."
    if stored and not (request.out or users):
        context.say(skipping)
        return
    with ExitStack() as held:
        held.enter_context(lock_cpu(machine, context))
        # Here --date dates the commit, and not the run.
        undated = replace(request, date=None)
        job = held.enter_context(
            plan_job(undated, machine, context, placer, named=(revision, source))
        )
        job.build_next()
        if request.out:
            write_folder(request.out / str(release), job)
        built = (entry for entry in job.build.entries if entry.key in users)
        if stored and all(entry.source_hash == have[entry.key] for entry in built):
            context.say(skipping)
        else:
            held.enter_context(lock_gpus(machine, context))
            _record(job, own, machine, recorder)


def _stored_sources(
    store: Store, revision: Revision, own: set[str], machine: Machine
) -> dict[KernelKey, str | None]:
    """The kernels of this commit, branch and device, each with its newest source's hash."""
    runs = list_runs(store, Scope())
    runs = runs[
        (runs["project"] == revision.project)
        & (runs["branch"] == revision.branch)
        & (runs["commit"] == revision.commit)
        & (runs["device"] == machine.device)
        & (runs["kind"] == ("measured" if machine.cards else "built"))
    ]
    results = load_results(store, runs, Selection(), detail=True)
    # A run in which none of the release's kernels worked may be the machine's fault.
    working = results[results["status"].isin(["ok", "built"]) & results["backend"].isin(own)]
    if machine.clock:  # A backend that is not on torch's stream gets `host` for `events`.
        working = working[(working["clock"] == "profiler") == (machine.clock == "profiler")]
    results = results[results["run_key"].isin(working["run_key"])]
    return {one.key: one.source_hash for one in to_measurements(results.sort_values("run_key"))}


def _record(job: Job, own: set[str], machine: Machine, recorder: Recorder) -> None:
    if machine.cards:
        recorder.measure(data := start_run(job, machine), job, machine)
    else:
        recorder.store_built(data := built_run(job, machine))
    # Another backend that works must not hide a release that ran nothing.
    summary = summarise(
        replace(data, measurements=[r for r in data.measurements if r.backend in own])
    )
    if summary.failed:
        raise JobError(f"{failure_text(summary)} The run is stored all the same.")
