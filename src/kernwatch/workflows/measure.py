"""Measuring a built folder into a run file, with no compiler, DuckDB, pandas or Streamlit."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kernwatch.backends.registry import declared_metrics
from kernwatch.formats.runfile import RunWriter, existing_runs
from kernwatch.report.run_summary import RunSummary, summarise, summary_text
from kernwatch.report.timings import timings_text
from kernwatch.runner.job import Job, measure_run, read_folder, start_run, write_header
from kernwatch.runner.measure.cards import cards_for_target, lock_cards
from kernwatch.runner.measure.spares import Spares
from kernwatch.runner.site import Machine
from kernwatch.runner.timings import Part, switch_to, take
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import choose_clock, open_spares, open_toolchains, runs_to_measure
from kernwatch.workflows.options import MeasureOptions, WorkerOptions


@dataclass(frozen=True, kw_only=True)
class MeasureRequest:
    folder: Path
    output: Path
    measuring: MeasureOptions = field(default_factory=MeasureOptions)
    workers: WorkerOptions = field(default_factory=WorkerOptions)
    # The command line, for the runs' records.
    origin: str | None = None


def measure(request: MeasureRequest, context: Context) -> list[RunSummary]:
    """The runs that were added to the file. One in which nothing worked is the last."""
    job = read_folder(request.folder)
    backends = [entry.backend for entry in job.build.entries if entry.status == "built"]
    job = replace(job, metrics=declared_metrics(set(backends)), origin=request.origin)
    with open_spares(backends, request.measuring.gpus, request.workers, context) as spares:
        return _measure(job, spares, request, context)


def _measure(
    job: Job, spares: Spares, request: MeasureRequest, context: Context
) -> list[RunSummary]:
    output, measuring = request.output, request.measuring
    earlier = existing_runs(output)
    toolchains = open_toolchains(request.workers, context)
    cards = cards_for_target(job.build.target, measuring.gpus, toolchains.pass_env, spares.survey)
    clock = choose_clock(measuring.clock, cards[0], context.settings)
    machine = Machine(
        cards[0].target, toolchains, request.workers.timeout, cards, clock, spares=spares
    )
    machine.expect(entry.backend for entry in job.build.entries if entry.status == "built")
    switch_to(Part.OTHER)
    last = None
    if measuring.resume and earlier and job.continues(earlier[-1], machine, measuring.repeat):
        last = earlier[-1]
    elif measuring.resume:
        context.say(
            f"{output} ends in no unfinished run of this folder and clock, so a new run starts."
        )
    start, runs = partial(start_run, job, machine), []
    with lock_cards(cards, context.say):
        for data, resumed in runs_to_measure(start, measuring.repeat, last, context):
            with RunWriter(output, job.problems) as writer:
                write_header(data, job, writer, resumed=resumed)
                try:
                    measure_run(data, job, machine, writer, context.progress)
                finally:
                    runs.append(summarise(data))
                    context.say(summary_text(runs[-1], clock))
            if runs[-1].failed:
                break
    if measuring.timings:
        context.say(timings_text(take(), runs))
    return runs
