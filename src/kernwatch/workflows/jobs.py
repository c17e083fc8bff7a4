"""The steps from a request to a built job: choose the machine, plan, name the commit, build.

None of them needs a store.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch import git
from kernwatch.backends.registry import declared_metrics
from kernwatch.errors import InputError, unknown
from kernwatch.formats.kernel_files import read_spec, spec_name_of
from kernwatch.formats.suites import Problems, other_suites
from kernwatch.github import current_event
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import count_of
from kernwatch.model.run import Revision, RunData, parse_new_commit, parse_new_date
from kernwatch.model.selection import Selection
from kernwatch.runner.build.backlog import Backlog, Batch
from kernwatch.runner.build.cache import cache_root, cold_root
from kernwatch.runner.build.pool import (
    Build,
    build_kernels,
    compiler_versions,
    has_source,
    require_target,
)
from kernwatch.runner.job import Job, Pause, repeat_of
from kernwatch.runner.measure import host
from kernwatch.runner.measure.cards import choose_cards, idle_survey, likely_gpus, lock_cards
from kernwatch.runner.measure.spares import Spares, profiles
from kernwatch.runner.measure.tracers import may_read_directly
from kernwatch.runner.placing import Placer
from kernwatch.runner.plan import (
    Additions,
    Plan,
    default_backends,
    list_problems,
    make_plan,
    parse_shard,
)
from kernwatch.runner.progress import NO_LIMIT, Budget
from kernwatch.runner.revision import RevisionFlags, resolve_revision
from kernwatch.runner.site import HERE, Machine
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.variables import withheld_tool_names
from kernwatch.settings import CLOCKS, Settings
from kernwatch.workflows.context import Context
from kernwatch.workflows.options import BuildOptions, WorkerOptions

_NAMED_KERNELS = 8
# For a card's worker, with its driver's threads, and for the collector.
_CORES_PER_CARD = 3


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """What `collect`, `build` and `backfill` are all asked: which kernels, of which commit."""

    selection: Selection = field(default_factory=Selection)
    # Each of these four that is left out comes from the settings, the checkout or the compiler.
    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    building: BuildOptions = field(default_factory=BuildOptions)
    workers: WorkerOptions = field(default_factory=WorkerOptions)
    # The command line, for the runs' records.
    origin: str | None = None

    def revision_flags(self, settings: Settings) -> RevisionFlags:
        """Refuses what is wrong with them whatever the machine and the store are."""
        for name in ("project", "branch"):
            if (value := getattr(self, name)) and not value.strip():
                raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
        repo = self.building.repo
        if self.date:
            parse_new_date(self.date)
        if repo:
            git.require_checkout(repo)
        elif self.commit and not (settings.checkout or current_event()):
            parse_new_commit(self.commit)
        named = self.project, self.commit, self.branch, self.date
        return RevisionFlags(*named, repo, settings.checkout)


def chosen_toolchains(workers: WorkerOptions, settings: Settings) -> dict[str, str]:
    """Each backend's toolchain, as a name or a path."""
    chosen = dict(settings.toolchains)
    for text in workers.toolchain or ():
        backend, _, reference = text.partition("=")
        if not reference:
            raise InputError(f"--toolchain {text!r} is not BACKEND=NAME, such as iree=iree-3.9.")
        chosen[backend] = reference
    return chosen


def open_toolchains(workers: WorkerOptions, context: Context) -> Toolchains:
    """Also names the variables that workers do not get, since a time may depend on them."""
    pass_env = context.settings.passed_names
    if names := withheld_tool_names(pass_env):
        context.say(
            f"Workers do not get {', '.join(names)}. Add to pass_env those that a tool should read."
        )
    return Toolchains(chosen_toolchains(workers, context.settings), context.say, pass_env)


def choose_clock(
    flag: str | None, card: Card | None, settings: Settings, series: str | None = None
) -> str | None:
    """The flag, else the clock of the `series` under test, else the setting; None is automatic.

    `card` is None for a cluster's GPUs, which are not known yet.
    """
    if flag is not None and flag not in CLOCKS:
        raise unknown("clock", flag, CLOCKS)
    may_read_directly()  # A bad value is refused here, and not by each worker.
    if card is None or card.vendor != "cpu":
        return flag or (series if series in CLOCKS else settings.clock) or None
    if flag not in (None, "host"):
        raise InputError(
            f"--clock {flag} needs a GPU, and this would measure the CPU, which has only the host "
            "clock. Leave --clock out."
        )
    return flag


def choose_machine(
    workers: WorkerOptions,
    context: Context,
    *,
    target: str | None = None,
    backends: Sequence[str] = (),
    device: str | None = None,
    gpus: str | None = None,
    clock: str | None = None,
    series_clock: str | None = None,
) -> Machine:
    """This machine's cards, or none if a `target` is given, for which `backends` then build."""
    if target is not None and (device or gpus or clock):
        raise InputError(
            "--target only builds, so it does not go with --device, --gpus or --clock."
        )
    toolchains = open_toolchains(workers, context)
    if target is not None:
        target = require_target(target, backends, toolchains, workers.timeout)
        return Machine(target, toolchains, workers.timeout)
    cards = choose_cards(device, gpus, toolchains.pass_env)
    clock = choose_clock(clock, cards[0], context.settings, series_clock)
    return Machine(cards[0].target, toolchains, workers.timeout, cards, clock)


def open_spares(
    backends: Sequence[str], gpus: str | None, workers: WorkerOptions, context: Context
) -> Spares:
    """Begins with those that a GPU will most likely need, since finding it takes seconds too.

    With no `backends`, these are the default ones.
    """
    spares, own = Spares(), Toolchains({}, context.say, context.settings.passed_names)
    with suppress(InputError):  # The job reports it.
        if cards := likely_gpus(gpus):
            chosen = chosen_toolchains(workers, context.settings)
            likely = backends or default_backends(cards[0].target, own)
            spares.survey = idle_survey(own.pass_env)
            spares.keep((name for name in likely if name not in chosen), cards, own)
    return spares


def lock_cpu(machine: Machine, context: Context) -> AbstractContextManager[None]:
    """Taken before building, which would disturb another job's times on the CPU."""
    local = machine.site is HERE and machine.target == "cpu"
    return lock_cards(machine.cards if local else (), context.say)


@contextmanager
def lock_gpus(machine: Machine, context: Context) -> Iterator[Pause]:
    """Taken after building, which leaves the cards to others. A cluster locks its own."""
    cards = machine.cards if machine.site is HERE and machine.target != "cpu" else ()

    @contextmanager
    def unlocked() -> Iterator[None]:
        held.close()
        yield
        held.enter_context(lock_cards(cards, context.say))

    with ExitStack() as held:
        held.enter_context(lock_cards(cards, context.say))
        yield unlocked


def spare_cores(machine: Machine) -> int:
    """Those that may build while kernels are timed. Only the profiler leaves the host out."""
    cards = machine.cards
    if not (cards and machine.site is HERE and profiles(cards[0], machine.clock)):
        return 0
    spare = host.affordable_jobs() - _CORES_PER_CARD * len(cards)
    return spare if spare >= _CORES_PER_CARD * len(cards) else 0


def additions_of(context: Context, building: BuildOptions, timeout: float) -> Additions:
    """Those that need no store."""
    settings = context.settings
    specs = {}
    for name, path in settings.specs.items():
        if Path(path).exists():
            specs[spec_name_of(name)] = read_spec(path, name)
        else:
            context.say(f"Left out the tuning spec {name}: there is no {path}.")
    given = [read_spec(text) for text in building.spec or ()]
    if len({spec.name for spec in given}) < len(given):
        raise InputError("Two tuning specs have one name. Write each as --spec NAME=FILE.")
    specs |= {spec.name: spec for spec in given}
    kernels = list(map(Path, settings.kernels))
    return Additions(kernels, list(specs.values()), timeout=timeout, say=context.say)


def selected_problems(selection: Selection, context: Context) -> Problems:
    toolchains = Toolchains(context.settings.toolchains, context.say, context.settings.passed_names)
    additions = Additions(list(map(Path, context.settings.kernels)), say=context.say)
    problems = list_problems(selection, toolchains, additions)
    in_nightly = not (selection.names_lists or selection.kernels or selection.backend)
    if (
        in_nightly
        and (selection.op or selection.tag)
        and (more := other_suites(problems, selection))
    ):
        context.say(f"These are of the suite nightly. --suite {more} has more.")
    return problems


def plan_kernels(
    selection: Selection,
    building: BuildOptions,
    machine: Machine,
    additions: Additions,
) -> Plan:
    flags = [flag for text in building.compiler_flag or () for flag in text.split()]
    sweep, shard = building.sweep, parse_shard(building.shard)
    return make_plan(
        selection,
        machine.target,
        machine.toolchains,
        sweep=sweep,
        compiler_flags=flags,
        shard=shard,
        additions=additions,
    )


@contextmanager
def plan_job(
    request: JobRequest,
    machine: Machine,
    context: Context,
    placer: Placer,
    budget: Budget = NO_LIMIT,
    named: tuple[Revision, str] | None = None,
    stored: Callable[[Additions], Additions] | None = None,
    overlap: bool = False,
) -> Iterator[Job]:
    """A job whose kernels are all still to be built. A cold build lasts as long as the block.

    `named` is its revision and where that came from, if the caller knows them. `stored` adds
    what a store knows of the kernels. With `overlap`, builds may go on while kernels are timed.
    """
    building = request.building
    additions = additions_of(context, building, machine.timeout)
    plan = plan_kernels(request.selection, building, machine, additions)
    revision, source = named or resolve_revision(
        request.revision_flags(context.settings),
        placer,
        lambda backend: compiler_versions(backend, machine.target, machine.toolchains),
        sorted(filter(has_source, {kernel.backend for kernel in plan.kernels})),
    )
    if stored:
        additions = stored(replace(additions, revision=revision, listings=plan.listings))
        if (
            additions.pinned
            or additions.workloads
            or any(listing.fault for listing in plan.listings)
        ):
            plan = plan_kernels(request.selection, building, machine, additions)
    date = parse_new_date(request.date) if request.date else None
    if plan.default_suite:
        why = "this is a CPU" if plan.default_suite == "quick" else "no suite was named"
        context.say(f"Using the {plan.default_suite} suite, since {why}; --suite chooses another.")
    if plan.workloads and not request.selection.workload:
        context.say(f"With the workloads {', '.join(own.name for own in plan.workloads)}.")
    if building.sweep and len({kernel.variant for kernel in plan.kernels}) == 1:
        context.say(f"--sweep adds no variant to this selection for {machine.target}.")
    commit, kernels = revision.commit[:12], count_of(len(plan.kernels), "kernel")
    backends = ", ".join(dict.fromkeys(kernel.backend for kernel in plan.kernels))
    context.say(f"Commit {commit} of {revision.project} on {revision.branch}, {source}.")
    if revision.is_dirty:
        context.say(f"`kernwatch compare {revision.base_line[0][:12]} {commit}` judges it.")
    context.say(f"{kernels} for {machine.target}: {backends or 'none in this shard'}.")
    cores = spare_cores(machine) if overlap else 0
    with cold_root() if building.cold else nullcontext(cache_root()) as root:

        def build_batch(batch: Batch) -> Build:
            build = build_kernels(
                batch.kernels,
                machine.target,
                machine.toolchains,
                context.progress.beside() if batch.stop else context.progress,
                timeout=machine.timeout,
                jobs=building.jobs or (cores if batch.stop else None),
                root=Path(root),
                make_pool=machine.site.pool,
                deadline=batch.deadline,
                stop=batch.stop,
            )
            for spec in additions.specs:
                if not batch.stop or any(kernel.backend == "iree" for kernel in batch.kernels):
                    context.say(about_spec(spec.name, batch.kernels, build))
            return build

        backlog = Backlog(plan.kernels, build_batch, budget, overlap=cores > 0)
        job = Job(
            Build(machine.target, [], Path(root)),
            revision,
            plan.hash,
            shard=parse_shard(building.shard),
            date=date,
            selection=plan.selection,
            metrics=declared_metrics(kernel.backend for kernel in plan.kernels),
            problems=plan.file_problems,
            workloads=plan.workloads,
            origin=request.origin,
            budget=budget,
            backlog=backlog,
        )
        with closing(backlog):
            yield job


def about_spec(name: str, kernels: Sequence[Kernel], build: Build) -> str:
    """Which of the kernels the tuning spec applied to."""
    tried = {kernel.key for kernel in kernels if kernel.spec and kernel.spec.name == name}
    applied = [e.problem for e in build.entries if e.key in tried and e.status == "built"]
    more = f" and {len(applied) - _NAMED_KERNELS:,} more" * (len(applied) > _NAMED_KERNELS)
    which = f": {', '.join(applied[:_NAMED_KERNELS])}{more}" if applied else ""
    among = count_of(len(tried), "IREE kernel")
    return f"The tuning spec {name} applied to {len(applied) or 'none'} of {among}{which}."


def runs_to_measure(
    start: Callable[[int], RunData], repeats: int, earlier: RunData | None, context: Context
) -> Iterator[tuple[RunData, bool]]:
    """Each with whether it is resumed. `earlier` is the job's run that --resume goes on from."""
    first = repeat_of(earlier.run) + 1 if earlier else 0
    if earlier and not earlier.complete:
        which = f", repeat {first} of {max(first, repeats)}," if max(first, repeats) > 1 else ""
        done = count_of(len(earlier.measurements), "kernel")
        context.say(f"Resuming the run {earlier.run.id}{which} after {done}.")
        yield earlier, True
    elif earlier:
        context.say(f"Resuming after repeat {first} of {repeats}.")
    for repeat in range(first, repeats):
        yield start(repeat), False
