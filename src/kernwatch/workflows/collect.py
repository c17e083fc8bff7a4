"""Collecting: plan, build, measure, store, confirm, deliver."""

from contextlib import AbstractContextManager, ExitStack
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import pandas as pd

from kernwatch.alerts.pending import new_suspects
from kernwatch.errors import JobError
from kernwatch.formats.table import write_csv
from kernwatch.github import current_event
from kernwatch.history.projects import load_placer
from kernwatch.history.results import load_results
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.device import Card
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import RunData
from kernwatch.model.selection import Selection
from kernwatch.paths import require_writable
from kernwatch.report.records import result_records
from kernwatch.report.run_summary import RunSummary, failure_text
from kernwatch.report.timings import timings_text
from kernwatch.runner.job import Job, start_run
from kernwatch.runner.measure.cards import choose_cards, lock_job
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.spares import Spares
from kernwatch.runner.progress import Budget, OutOfTime, raise_if_interrupted
from kernwatch.runner.site import HERE, Machine
from kernwatch.runner.timings import Part, switch_to, take
from kernwatch.store.database import Store
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.confirm import confirm_suspects
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import (
    JobRequest,
    choose_clock,
    chosen_toolchains,
    lock_cpu,
    lock_gpus,
    open_toolchains,
    plan_job,
    runs_to_measure,
)
from kernwatch.workflows.night import FailedStep, Night, notify_of_failure, notifying_of_failure
from kernwatch.workflows.options import (
    CLUSTER_WAIT_SECONDS,
    CONFIRM_SECONDS,
    ClusterOptions,
    MeasureOptions,
    NightOptions,
    require_range,
)
from kernwatch.workflows.pins import with_stored
from kernwatch.workflows.recording import Recorder
from kernwatch.workflows.unchanged import skip_unchanged
from kernwatch.workflows.workloads import say_costs, start_with_built_ins

# With the first, three times: their median ignores one outlier.
_RETIMINGS = 2
# A night that joins no history raises no alerts, so its silence would pass for good news.
_KEPT_OUT = (
    "The checkout has uncommitted changes, or the compiler is not known to be of its commit, so "
    "tonight's run joins no history and raises no alerts. Clean the checkout, rebuild, and give "
    "--repo."
)
_NO_TIME = (
    "--time-budget ran out before anything was measured. The builds so far are cached; give it "
    "more time, select fewer kernels, or start it when the card is free."
)


@dataclass(frozen=True, kw_only=True)
class Collect(JobRequest):
    # None is the GPU, if the machine has one.
    device: Literal["cpu", "gpu"] | None = None
    measuring: MeasureOptions = field(default_factory=MeasureOptions)
    night: NightOptions = field(default_factory=NightOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
    # Only the kernels whose code or runtime differs from this base's are timed.
    changed_since: str | None = None
    # A run file that also gets the runs, or a .csv for their results.
    output: Path | None = None
    confirm_seconds: float = CONFIRM_SECONDS

    def __post_init__(self) -> None:
        require_range("--confirm-seconds", self.confirm_seconds, 0)

    @property
    def csv_file(self) -> Path | None:
        return self.output if self.output and self.output.suffix.lower() == ".csv" else None


@dataclass(frozen=True)
class Collected:
    store: Path
    runs: list[RunSummary]
    # The runs are stored in spite of these. `measure` is among them if no kernel worked.
    failures: list[FailedStep]

    @property
    def error(self) -> str | None:
        lines = [*map(str, self.failures), f"The run is stored in {self.store}."]
        return "\n".join(lines) if self.failures else None


def collect(request: Collect, context: Context, spares: Spares | None = None) -> Collected:
    """Raises what keeps a run from being stored. Any other failure is in the result.

    It takes over `spares` that were opened before this module's slow imports.
    """
    night = Night(request.night, context)
    request.cluster.check(request.measuring.gpus)
    with notifying_of_failure(request.night, context), ExitStack() as job_lock:
        spares = job_lock.enter_context(spares or Spares())
        request.revision_flags(context.settings)
        recorder = _open_outputs(request, context)
        store = recorder.store
        cards, clock = _choose_cards(request, spares, context)
        job_lock.enter_context(_lock_job(request, cards, clock, store))
        switch_to(Part.PLAN)
        # The cards or the cluster, and a cold build's files. Delivering needs none of them.
        with ExitStack() as held:
            try:
                with night.budget.enforced():
                    machine = _open_machine(request, cards, clock, night, held, context)
                    machine = replace(machine, spares=spares)
                    held.enter_context(lock_cpu(machine, context))
                    placer = load_placer(store, context.settings)
                    start_with_built_ins(store, request.selection, machine.target, context)
                    stored = partial(with_stored, store, machine.device)
                    # What has changed is known only from the builds.
                    overlap = request.changed_since is None
                    job = held.enter_context(
                        plan_job(
                            request,
                            machine,
                            context,
                            placer,
                            night.budget,
                            stored=stored,
                            overlap=overlap,
                        )
                    )
                    if job.revision.is_dirty and request.night.notify:
                        night.failures.append(FailedStep("measure", _KEPT_OUT))
                    night.order_kernels(job, machine, store)
                    machine.expect(kernel.backend for kernel in job.unbuilt)
                    job.build_next()
                    job = replace(job, pause=held.enter_context(lock_gpus(machine, context)))
                if (base := request.changed_since) is not None:
                    job = skip_unchanged(job, machine, base, request.building.repo, store, context)
                switch_to(Part.OTHER)
                _measure(job, machine, request.measuring, night, recorder)
            except OutOfTime:
                night.time_is_up()
                if not recorder.runs:
                    raise JobError(_NO_TIME) from None
                context.say("--time-budget has run out, so measuring ends here.")
                _check_results(recorder.runs[0], job, night)
            spares.close()
            switch_to(Part.ALERTS)
            context.say(
                f"Stored in {store.path}; `kernwatch results` and `kernwatch dashboard` show it."
            )
            if request.building.sweep:
                context.say(_about_the_sweep(job))
            with night.step("alerts"):
                say_costs(store, job.workloads, recorder.run_ids, context)
                context.refresh_alerts(store)
                if request.confirm_seconds and night.budget.left > 0:
                    with night.step("confirm"):
                        budget = night.budget.at_most(request.confirm_seconds)
                        confirm_slowdowns(job, machine, recorder, budget)
        if request.csv_file:
            with night.step("output"):
                _write_csv(store, recorder.run_ids, request.csv_file)
        night.deliver(store, _scope(job, machine), recorder.run_ids)
    if request.measuring.timings:
        context.say(timings_text(take(), recorder.runs))
    collected = Collected(store.path, recorder.runs, night.failures)
    if collected.error:
        notify_of_failure(collected.error, request.night, context)
    return collected


def _open_outputs(request: Collect, context: Context) -> Recorder:
    if not (request.output or request.night.publish):
        context.require_lasting_store("--output FILE", "--publish URL")
    recorder = Recorder.open(context, None if request.csv_file else request.output)
    if request.output:
        require_writable(request.output)
    return recorder


def _choose_cards(
    request: Collect, spares: Spares, context: Context
) -> tuple[list[Card], str | None]:
    """With the clock. A cluster's cards are not known before it is opened."""
    settings, measuring = context.settings, request.measuring
    if request.cluster.scheduler:
        cards, card = [], cpu_card() if request.device == "cpu" else None
    else:
        cards = choose_cards(request.device, measuring.gpus, settings.passed_names, spares.survey)
        card = cards[0]
    return cards, choose_clock(measuring.clock, card, settings)


def _lock_job(
    request: Collect, cards: list[Card], clock: str | None, store: Store
) -> AbstractContextManager[None]:
    """Refuses a second start of the same job, as cron makes when a night overruns."""
    event, cluster = current_event(), request.cluster
    commit = request.project, request.commit, request.branch, request.date
    kernels = request.selection, astuple(request.building), request.workers.toolchain
    where = cards or (cluster.scheduler, cluster.model, request.device), clock
    return lock_job(store.path, repr((commit, event and event.pull_request, kernels, where)))


def _open_machine(
    request: Collect,
    cards: list[Card],
    clock: str | None,
    night: Night,
    held: ExitStack,
    context: Context,
) -> Machine:
    """With the night's compiler. A cluster is this collector's alone until `held` closes."""
    workers, cluster = night.update_toolchain(request.workers), request.cluster
    toolchains = open_toolchains(workers, context)
    if not cluster.scheduler:
        return Machine(cards[0].target, toolchains, workers.timeout, cards, clock)
    # Dask is optional, and slow to import.
    from kernwatch.runner.fleet.services import FleetSettings
    from kernwatch.runner.fleet.site import open_fleet

    chosen, cold = chosen_toolchains(workers, context.settings), request.building.cold
    shared = FleetSettings(chosen, workers.timeout, cold, night.updates, clock, toolchains.pass_env)
    on_cpu, wait = request.device == "cpu", cluster.wait or CLUSTER_WAIT_SECONDS
    fleet = held.enter_context(
        open_fleet(cluster.scheduler, shared, on_cpu=on_cpu, wait=wait, say=context.say)
    )
    cards = fleet.choose_cards(cluster.model)
    return Machine(cards[0].target, toolchains, workers.timeout, cards, clock, fleet)


def _measure(
    job: Job, machine: Machine, options: MeasureOptions, night: Night, recorder: Recorder
) -> None:
    """Measures and stores each repeat, up to one in which nothing worked."""

    def start(repeat: int) -> RunData:
        if job.skipped:  # The base's run has measured the device's peaks.
            return RunData(job.new_run(machine, repeat))
        with night.budget.enforced():  # On a cluster, measuring the peaks may wait for a card.
            return start_run(job, machine, repeat)

    earlier = recorder.run_to_resume(job, machine, options.repeat) if options.resume else None
    for data, resumed in runs_to_measure(start, options.repeat, earlier, recorder.context):
        night.note_unpublished(recorder.store, data.run.id)
        recorder.measure(data, job, machine, night.budget, resumed=resumed)
        if not _check_results(recorder.runs[-1], job, night):
            return


def _check_results(run: RunSummary, job: Job, night: Night) -> bool:
    """A run in which nothing worked is a failure, but is published, and its alerts are sent."""
    if failed := run.failed and not job.skipped:
        night.failures.append(FailedStep("measure", failure_text(run)))
    return not failed


def confirm_slowdowns(job: Job, machine: Machine, recorder: Recorder, budget: Budget) -> None:
    """Whatever goes wrong here is a `JobError`, so that the night's other steps follow."""
    store, context = recorder.store, recorder.context
    try:
        if job.revision.pull_request or job.revision.is_dirty:
            _time_again(job, machine, recorder, budget)
            return
        scope, settings = _scope(job, machine), context.settings
        suspects = new_suspects(store, scope, recorder.run_ids, settings=settings)
        if machine.site is HERE:
            cards, toolchains = machine.cards, machine.toolchains
            built = job.build.root
            confirm_suspects(store, suspects, cards, toolchains, built, budget.left, context)
        elif suspects:
            context.say("A cluster confirms no slowdown; `kernwatch confirm ALERT` does.")
    except OutOfTime:
        context.say("There is no time left for confirming; --confirm-seconds gives it more.")
    except Exception as error:
        raise_if_interrupted()
        raise JobError(f"Confirming stopped: {error}.") from error


def _about_the_sweep(job: Job) -> str:
    keys = [entry.key for entry in job.build.entries]
    if len({(key.problem, key.backend) for key in keys}) < len(keys) or job.shard[1] > 1:
        return "`kernwatch results --best` shows the winner of each sweep."
    return "--sweep lists no variants of these kernels for this device; --variant names your own."


def may_fail_the_gate(rows: pd.DataFrame) -> set[tuple[str, ...]]:
    """The kernels of a comparison that fail it, or that repeats might show to be slower."""
    unclear = (rows["verdict"] == "unclear") & (rows["ratio"] > 1) & (rows["code"] != "same")
    failing = rows["regression"] | ((rows["unchecked"].notna() | unclear) & ~rows["muted"])
    keys = rows.loc[failing, ["problem", "backend", "variant"]]
    return set(keys.itertuples(index=False, name=None))


def _time_again(job: Job, machine: Machine, recorder: Recorder, budget: Budget) -> None:
    """A pull request has no next night to separate a spike from a slowdown, so it gets repeats."""
    context, scope = recorder.context, _scope(job, machine)
    base, head = next(iter(job.revision.base_line), None), job.revision.commit
    rows = compare_commits(
        recorder.store, scope, Selection(), base, head, settings=context.settings
    ).rows
    worse = may_fail_the_gate(rows)
    entries = [e for e in job.build.entries if e.status == "built" and e.key in worse]
    if not entries:
        return
    context.say(f"{count_of(len(entries), 'kernel')} may fail the gate; timing again, to be sure.")
    again = replace(
        job,
        build=replace(job.build, entries=entries),
        plan_hash=digest(job.plan_hash, "again"),
        shard=(1, 1),
        selection=None,
        backlog=None,
        skipped=[],
    )
    for _ in range(_RETIMINGS):
        if budget.left <= 0:
            raise OutOfTime
        recorder.measure(RunData(again.new_run(machine)), again, machine, budget)


def _write_csv(store: Store, run_ids: list[str], path: Path) -> None:
    runs = list_runs(store, Scope())
    results = load_results(store, runs[runs["run"].isin(run_ids)], Selection(), detail=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        write_csv(result_records(results), file)


def _scope(job: Job, machine: Machine) -> Scope:
    return Scope(job.revision.project, job.revision.branch, machine.device)
