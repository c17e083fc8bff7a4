"""Putting a job's runs into the store, and looking again at what seems slower."""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.alerts.pending import new_suspects
from kernwatch.cli.confirming import confirm_suspects
from kernwatch.cli.output import say
from kernwatch.cli.progress import ConsoleProgress
from kernwatch.cli.run_summary import summarise
from kernwatch.errors import InputError, JobError
from kernwatch.formats.runfile import RunWriter, read_runs
from kernwatch.history.compare import compare_commits
from kernwatch.history.runs import Scope
from kernwatch.model.device import Card
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import Measurement, RunData
from kernwatch.model.selection import Selection
from kernwatch.runner.build.pool import Build
from kernwatch.runner.job import Job, measure_run
from kernwatch.runner.progress import Budget, OutOfTime
from kernwatch.runner.signals import raise_if_interrupted
from kernwatch.runner.site import HERE, Site
from kernwatch.runner.toolchains import Toolchains
from kernwatch.store.database import Store
from kernwatch.store.journal import close_journal, open_journal, partial_runs

# With the first, three times: their median passes over one that is wild.
_RETIMINGS = 2


@dataclass
class Collection:
    store: Store
    job: Job
    cards: list[Card]
    toolchains: Toolchains
    timeout: float
    # Also gets each run.
    run_file: Path | None
    site: Site = HERE
    # Those of a build's entries that need no timing.
    unchanged: Callable[[Build], list[Measurement]] = lambda _: []
    skipped: list[Measurement] = field(default_factory=list)
    stored: list[str] = field(default_factory=list)

    @property
    def scope(self) -> Scope:
        return Scope(self.job.revision.project, self.job.revision.branch, self.cards[0].device)

    def left_off(self, repeats: int) -> RunData | None:
        """The job's unfinished run, or its last finished one if repeats were still to come."""
        for data in partial_runs(self.store, self.job.revision.commit):
            if self.job.continues(data, self.cards):
                return data
        last = self._last_finished() if repeats > 1 else None
        if last and self.job.continues(last, self.cards, repeats):
            return last
        say("No unfinished run has this commit, device, selection and clock, so a new run starts.")
        return None

    def _last_finished(self) -> RunData | None:
        """Without its results: only the first line of each journal is read."""
        for path in sorted(self.store.journal_folder.glob("*.jsonl"), reverse=True):
            with contextlib.suppress(InputError, OSError), path.open("rb") as file:
                (data,) = read_runs(io.BytesIO(file.readline()), str(path))
                if self.job.made(data.run, self.cards):
                    return replace(data, complete=True)
        return None

    def measure(self, data: RunData, budget: Budget, *, resumed: bool = False) -> None:
        """Stores the run however it ends, unless its time ran out before its first kernel."""
        with RunWriter(open_journal(self.store, data.run.id)) as writer:
            writer.write(*[data.run] * (not resumed))
            empty = False
            try:
                with budget.enforced():
                    measure_run(
                        data,
                        self.job,
                        self.cards,
                        writer,
                        self.toolchains,
                        ConsoleProgress(),
                        self.timeout,
                        self.site,
                        self._batches(data, writer),
                    )
            except OutOfTime:
                empty = not (resumed or data.measurements)
                raise
            finally:
                if empty:
                    writer.path.unlink()
                else:
                    summarise(data, self.job.clock)
                    self.stored.append(_keep(self.store, writer.path, self.run_file))

    def _batches(self, data: RunData, writer: RunWriter) -> Iterator[Build]:
        build = self.job.build
        while True:
            done = {result.key for result in data.measurements}
            skipped = [result for result in self.skipped if result.key not in done]
            writer.write(*skipped)
            data.measurements += skipped
            yield build
            if all(kernel.key in done for kernel in self.job.unbuilt):
                return
            say(f"There is time left for the {count_of(len(self.job.unbuilt), 'unbuilt kernel')}.")
            build = self.job.build_more()
            self.skipped += self.unchanged(build)

    def confirm(self, budget: Budget) -> None:
        """Whatever goes wrong here is a `JobError`, so that the night's other steps follow."""
        try:
            if self.job.revision.pull_request:
                self._retime(budget)
            elif self.site is not HERE:
                if new_suspects(self.store, self.scope, self.stored):
                    say("A cluster confirms no slowdown; `kernwatch confirm ALERT` does.")
            else:
                suspects = new_suspects(self.store, self.scope, self.stored)
                root = self.job.build.root
                confirm_suspects(
                    self.store, suspects, self.cards, self.toolchains, root, budget.left
                )
        except OutOfTime:
            say("There is no time left for confirming; --confirm-seconds gives it more.")
        except Exception as error:
            raise_if_interrupted()
            raise JobError(f"Confirming stopped: {error}.") from error

    def _retime(self, budget: Budget) -> None:
        """A pull request has no next night to tell a spike from a slowdown, so it gets repeats."""
        job, revision = self.job, self.job.revision
        base = next(iter(revision.base_line), None)
        rows = compare_commits(self.store, self.scope, Selection(), base, revision.commit).rows
        failing = rows["regression"] | (rows["unchecked"].notna() & ~rows["muted"])
        keys = rows.loc[failing, ["problem", "backend", "variant"]]
        worse = set(keys.itertuples(index=False, name=None))
        ready = (entry for entry in job.build.entries if entry.status == "built")
        entries = [e for e in ready if (e.problem, e.backend, e.variant) in worse]
        if not entries:
            return
        say(f"{count_of(len(entries), 'kernel')} would fail the gate; timing again, to be sure.")
        build = replace(job.build, entries=entries)
        plan_hash = digest(job.plan_hash, "again")
        again = replace(job, build=build, plan_hash=plan_hash, shard=(1, 1), backlog=None)
        for _ in range(_RETIMINGS):
            if budget.left <= 0:
                raise OutOfTime
            replace(self, job=again, skipped=[]).measure(RunData(again.new_run(self.cards)), budget)


def store_built(store: Store, data: RunData, run_file: Path | None = None) -> None:
    with RunWriter(open_journal(store, data.run.id)) as writer:
        writer.write(data.run, *data.measurements)
        writer.end(complete=True)
        _keep(store, writer.path, run_file)
    summarise(data)


def _keep(store: Store, journal: Path, run_file: Path | None) -> str:
    """Gives the stored run's id. Trouble with one destination does not cost the other."""
    try:
        if run_file:
            with RunWriter(run_file) as writer:
                writer.copy(journal)
    finally:
        try:
            run = close_journal(store, journal)[0].run
        except JobError as error:
            raise JobError(
                f"{error} The run is safe in {journal}, and the next command stores it."
            ) from error
    return run
