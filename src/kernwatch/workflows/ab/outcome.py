"""The results of an A/B comparison as two runs, which a store then compares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernwatch.backends.registry import declared_metrics
from kernwatch.formats.runfile import RunWriter
from kernwatch.formats.workloads import as_attributes
from kernwatch.history.projects import load_placer
from kernwatch.history.runs import Scope
from kernwatch.model.kernel import digest
from kernwatch.model.run import DEFAULT_PROJECT, DIRTY, Revision, RunData, new_run_id, now
from kernwatch.model.selection import Selection
from kernwatch.model.workload import Workload
from kernwatch.report.comparison import ComparisonReport
from kernwatch.runner.build.pool import Build
from kernwatch.runner.job import Job
from kernwatch.runner.plan import Plan
from kernwatch.runner.site import Machine
from kernwatch.settings import Settings
from kernwatch.store.ab import AbSides
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.journal import close_journal, open_journal
from kernwatch.workflows.ab.sides import Setup
from kernwatch.workflows.ab.timing import Results
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.context import Context
from kernwatch.workflows.importing import scratch_store

BRANCH = f"ab{DIRTY}"


@dataclass(frozen=True)
class Outcome:
    sides: Sequence[Setup]
    machine: Machine
    plans: Sequence[Plan]
    results: Sequence[Results]
    notes: list[str]
    started: str
    workloads: Sequence[Workload]

    def compare(self, metric: str, settings: Settings) -> ComparisonReport:
        runs = list(self._runs(DEFAULT_PROJECT))
        with scratch_store() as store:
            ingest(store, runs)
            return replace(_compared(store, runs, metric, settings), url="")

    def save(self, project: str | None, metric: str, context: Context) -> ComparisonReport:
        store = context.open_store()
        placer = load_placer(store, context.settings)
        known = [name for name, own in placer.projects.items() if own.branches]
        runs = list(
            self._runs(placer.named_project(project) or min(known, default=DEFAULT_PROJECT))
        )
        journals = [open_journal(store, data.run.id) for data in runs]
        for data, journal in zip(runs, journals, strict=True):
            with RunWriter(journal, data.problems) as writer:
                writer.write(data.run, *data.measurements)
                writer.end(complete=True)
        for journal in journals:
            close_journal(store, journal)
        context.say(f"Stored in {context.store_path}, as {runs[0].run.id} and {runs[1].run.id}.")
        return _compared(store, runs, metric, context.settings)

    def _runs(self, project: str) -> Iterator[RunData]:
        """Like runs of uncommitted changes, they have made-up SHAs and are in no history."""
        stem, (base, head) = new_run_id(), self.sides
        names = [f"{stem}-{side.name}" for side in self.sides]
        partners = [[*a.key, *b.key] for a, b in self.results if a and b and a.key != b.key]
        described = AbSides(names[0], base.label, head.label, partners, self.notes)
        for place, (side, plan) in enumerate(zip(self.sides, self.plans, strict=True)):
            own = [one for pair in self.results if (one := pair[place])]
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
            job = Job(Build(self.machine.target, own, Path()), revision, plan.hash, metrics=metrics)
            run = replace(
                job.new_run(self.machine),
                id=names[place],
                started=self.started,
                origin=f"kernwatch ab, the {side.name}: {side.label}",
                attributes=described.attributes() | as_attributes(self.workloads) if place else {},
            )
            yield RunData(run, own, finished=now(), complete=True, problems=plan.file_problems)


def _compared(
    store: Store, runs: Sequence[RunData], metric: str, settings: Settings
) -> ComparisonReport:
    base, head = (data.run.id for data in runs)
    report = compare_commits(
        store, Scope(), Selection(), base, head, settings=settings, metric=metric
    )
    return replace(report, base=report.base_label, head=report.head_label)
