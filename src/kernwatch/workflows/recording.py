"""Putting a job's runs into the store, by way of its journal."""

import contextlib
import io
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.formats.records import describe
from kernwatch.formats.runfile import RunWriter, existing_runs, read_runs
from kernwatch.model.metric import Metric
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import RunData
from kernwatch.report.run_summary import RunSummary, summarise, summary_text
from kernwatch.runner.job import Job, measure_run, write_header
from kernwatch.runner.progress import NO_LIMIT, Budget, OutOfTime
from kernwatch.runner.site import Machine
from kernwatch.runner.timings import Part, timed
from kernwatch.store.database import Store
from kernwatch.store.ingest import require_definitions
from kernwatch.store.journal import close_journal, open_journal, partial_runs
from kernwatch.workflows.context import Context


@dataclass(frozen=True)
class Recorder:
    store: Store
    context: Context
    # Also gets each run.
    run_file: Path | None = None
    # What it has stored so far, each under its id in the store.
    runs: list[RunSummary] = field(default_factory=list)

    @classmethod
    def open(cls, context: Context, run_file: Path | None = None) -> "Recorder":
        """Refuses a destination that cannot take a run before the long work, not after it."""
        store = context.open_store()
        store.require_writable()
        if run_file:
            existing_runs(run_file)
        return cls(store, context, run_file)

    @property
    def run_ids(self) -> list[str]:
        return [run.id for run in self.runs]

    def store_built(self, data: RunData) -> None:
        names = {result.problem for result in data.measurements}
        self._require_definitions(data.run.metrics, (describe(n, data.problems) for n in names))
        with RunWriter(open_journal(self.store, data.run.id), data.problems) as writer:
            writer.write(data.run, *data.measurements)
            writer.end(complete=True)
            self._store(data, writer.path, None)

    def measure(
        self,
        data: RunData,
        job: Job,
        machine: Machine,
        budget: Budget = NO_LIMIT,
        *,
        resumed: bool = False,
    ) -> None:
        """Stores the run however it ends, unless its time ran out before its first kernel."""
        self._require_definitions(job.metrics, job.problem_records())
        with RunWriter(open_journal(self.store, data.run.id), job.problems) as writer:
            write_header(data, job, writer, resumed=resumed)
            empty = False
            try:
                with budget.enforced():
                    measure_run(data, job, machine, writer, self.context.progress)
            except OutOfTime:
                empty = not (resumed or data.measurements)
                raise
            finally:
                if empty:
                    writer.path.unlink()
                else:
                    self._store(data, writer.path, machine.clock)

    def run_to_resume(self, job: Job, machine: Machine, repeats: int) -> RunData | None:
        """The job's unfinished run, or its last finished one if repeats were still to come."""
        for data in partial_runs(self.store, job.revision.commit):
            if job.continues(data, machine):
                return data
        last = self._last_finished(job, machine) if repeats > 1 else None
        if last and job.continues(last, machine, repeats):
            return last
        self.context.say(
            "No unfinished run has this commit, device, selection and clock, so a new run starts."
        )
        return None

    def _require_definitions(
        self, metrics: Iterable[Metric], problems: Iterable[ProblemRecord]
    ) -> None:
        """A busy store passes, since the run can wait in its journal."""
        with contextlib.suppress(JobError):
            require_definitions(self.store, problems, metrics)

    def _last_finished(self, job: Job, machine: Machine) -> RunData | None:
        """Without its results: only the first line of each journal is read."""
        for path in sorted(self.store.journal_folder.glob("*.jsonl"), reverse=True):
            with contextlib.suppress(InputError, OSError), path.open("rb") as file:
                (data,) = read_runs(io.BytesIO(file.readline()), str(path))
                if job.owns(data.run, machine):
                    return replace(data, complete=True)
        return None

    @timed(Part.STORE)
    def _store(self, data: RunData, journal: Path, chosen_clock: str | None) -> None:
        """Trouble with one destination does not cost the other."""
        summary = summarise(data)
        self.context.say(summary_text(summary, chosen_clock))
        try:
            if self.run_file:
                with RunWriter(self.run_file) as writer:
                    writer.copy(journal)
        finally:
            try:
                stored_id = close_journal(self.store, journal)[0].run
            except JobError as error:
                raise JobError(
                    f"{error} The run is safe in {journal}, and the next command stores it."
                ) from error
        self.runs.append(replace(summary, id=stored_id))
