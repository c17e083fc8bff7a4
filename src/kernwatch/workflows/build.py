"""Building kernels without a GPU, into the store and perhaps a folder for `measure`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernwatch.history.projects import load_placer
from kernwatch.model.metric import count_of
from kernwatch.report.run_summary import RunSummary
from kernwatch.runner.job import built_run, prepare_folder, write_folder
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import JobRequest, choose_machine, plan_job
from kernwatch.workflows.pins import with_stored
from kernwatch.workflows.recording import Recorder


@dataclass(frozen=True, kw_only=True)
class BuildRequest(JobRequest):
    target: str
    out: Path | None = None


def build(request: BuildRequest, context: Context) -> RunSummary | None:
    """The stored run, or None if the kernels have nothing to compile."""
    out, backends = request.out, request.selection.backend
    request.revision_flags(context.settings)
    if not out:
        context.require_lasting_store("--out DIR")
    machine = choose_machine(request.workers, context, target=request.target, backends=backends)
    recorder = Recorder.open(context)
    if out:
        prepare_folder(out)
    placer = load_placer(recorder.store, context.settings)
    stored = partial(with_stored, recorder.store, machine.device)
    with plan_job(request, machine, context, placer, stored=stored) as job:
        job.build_next()
        if out:
            write_folder(out, job)
            context.say(f"Wrote {out}; measure it with `kernwatch measure {out} --output FILE`.")
    data = built_run(job, machine)
    if data.measurements and (left := len(job.build.entries) - len(data.measurements)):
        context.say(f"Not stored, with no source to compile: {count_of(left, 'kernel')}.")
    # An empty shard is stored all the same, or its run would stay partial.
    if not data.measurements and data.run.shards == 1:
        return None
    recorder.store_built(data)
    return recorder.runs[0]
