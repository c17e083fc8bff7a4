"""`kernwatch backfill`"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.backends.iree import why_not_timed
from kernwatch.cli import running
from kernwatch.cli.options import Db, Names, Naming, Selecting, open_store, require_lasting_store
from kernwatch.cli.output import say
from kernwatch.cli.run_summary import require_results
from kernwatch.cli.running import Building, Clock, Device, Gpus, Working
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.formats.runfile import existing_runs
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import count_of
from kernwatch.model.run import DEFAULT_BRANCH, Revision, RunData
from kernwatch.model.selection import Selection
from kernwatch.runner import job as folder
from kernwatch.runner.build.pool import compiler_versions, has_source
from kernwatch.runner.job import Job, built_run, start_run
from kernwatch.runner.measure.cards import choose_cards, lock_cards
from kernwatch.runner.progress import Budget
from kernwatch.runner.releases import Release, Releases, parse_release
from kernwatch.runner.revision import RevisionFlags
from kernwatch.runner.toolchains import Toolchains
from kernwatch.settings import load_settings

if TYPE_CHECKING:
    from kernwatch.store.database import Store

FindLinks = Annotated[Names, Option(metavar="URL", help="Where pip finds nightlies.")]
Target = Annotated[
    str | None, Option(metavar="ARCH", help="Only build, for this target, such as gfx942.")
]


def choose_target(
    target: str | None,
    device: str | None,
    gpus: str | None,
    clock: str | None,
    working: Working,
    selecting: Selecting,
) -> tuple[str, list[Card]]:
    """What to build for, and the cards to measure on: none if `--target` is given."""
    if target is None:
        cards = choose_cards(device, gpus)
        return cards[0].target, cards
    if device or gpus or clock:
        raise InputError(
            "--target only builds, so it does not go with --device, --gpus or --clock."
        )
    return working.target(target, selecting), []


def backfill(
    releases: Annotated[
        list[str], Argument(metavar="RELEASE...", help="Such as 3.9.0 or 3.10.0rc20251201.")
    ],
    selecting: Selecting,
    naming: Naming,
    building: Building,
    working: Working,
    target: Target = None,
    device: Device = None,
    gpus: Gpus = None,
    clock: Clock = None,
    find_links: FindLinks = None,
    again: Annotated[bool, Option("--again", help="Do not skip what is stored.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write DIR/RELEASE for `kernwatch measure`."),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Also add the runs to this run file.")
    ] = None,
    db: Db = None,
) -> None:
    """Collect with other IREE releases, each under its own commit and date."""
    wanted = list(dict.fromkeys(parse_release(n) for text in releases for n in text.split(",")))
    if len(wanted) > 1 and (naming.commit or naming.date):
        raise InputError("--commit and --date fit one release only: each names its own.")
    if any(choice.partition("=")[0].strip() == "iree" for choice in working.toolchain or ()):
        raise InputError("Each release has its own toolchain, so leave out --toolchain iree=.")
    if not (output or (out and target)):
        require_lasting_store(db, "--output FILE")
    selecting = replace(selecting, backend=selecting.backend or ["iree"])
    target, cards = choose_target(target, device, gpus, clock, working, selecting)
    store = open_store(db)
    store.require_writable()
    if out:
        folder.require_usable(out)
    if output:
        existing_runs(output)
    chosen_clock = running.choose_clock(clock, cards[0]) if cards else None
    kernels = running.plan_kernels(target, selecting, building, working.toolchains()).kernels
    if not any(kernel.backend == "iree" for kernel in kernels):
        raise InputError("No IREE kernel is selected. Add iree to --backend.")
    settings = load_settings()
    # The checkout in the settings may be of another project.
    repo = building.repo or (settings.checkout if settings.project in ("", "iree") else None)
    branch = naming.branch or settings.branch or DEFAULT_BRANCH
    flags = RevisionFlags(naming.project, naming.commit, branch, naming.date, repo)
    filler = _Filler(
        store, Releases(find_links or (), say), flags, selecting, building, working,
        target, cards, chosen_clock, [] if again else kernels, out, output,
    )  # fmt: skip
    failed = []
    for release in wanted:
        say(f"IREE {release}:")
        try:
            filler.fill(release)
        except KernwatchError as error:
            say(f"IREE {release} failed: {error}")
            failed.append(str(release))
    done = len(wanted) - len(failed)
    if done:
        say(f"Done with {count_of(done, 'release')}, in {store.path}; `kernwatch alerts` compares.")
    if failed:
        raise JobError(f"Could not collect with {', '.join(failed)}; the reasons stand above.")


@dataclass(frozen=True)
class _Filler:
    store: "Store"
    releases: Releases
    flags: RevisionFlags
    selecting: Selecting
    building: Building
    working: Working
    target: str
    cards: list[Card]
    clock: str | None
    # A release that has a result for all of these is skipped.
    needed: list[Kernel]
    out: Path | None
    output: Path | None

    def fill(self, release: Release) -> None:
        if self.cards and (reason := why_not_timed(str(release), self.cards[0])):
            raise JobError(f"{reason}. `--target {self.target}` builds it without timing.")
        chosen = [*(self.working.toolchain or ()), f"iree={self.releases.toolchain(release).name}"]
        toolchains = replace(self.working, toolchain=chosen).toolchains()
        versions = compiler_versions("iree", self.target, toolchains)
        named = self.releases.revision(release, versions, self.flags)
        if stored := self._has(named[0]):
            say(f"Commit {named[0].commit[:12]} has these kernels already; --again repeats them.")
            if not self.out:
                return
        with ExitStack() as cleanup:
            if self.target == "cpu":  # A build would disturb another job's times.
                cleanup.enter_context(lock_cards(self.cards, say))
            job = running.build_job(
                self.target, self.selecting, Naming(), self.building, toolchains,
                self.working.timeout, cleanup, named,
            )  # fmt: skip
            if self.out:
                folder.write_folder(self.out / str(release), job)
            if not stored:
                if self.target != "cpu":
                    cleanup.enter_context(lock_cards(self.cards, say))
                self._collect(replace(job, clock=self.clock), toolchains)

    def _has(self, revision: Revision) -> bool:
        from kernwatch.history.results import load_results
        from kernwatch.history.runs import Scope, list_runs

        runs = list_runs(self.store, Scope())
        runs = runs[
            (runs["project"] == revision.project)
            & (runs["branch"] == revision.branch)
            & (runs["commit"] == revision.commit)
            & (runs["device"] == (self.cards[0].device if self.cards else self.target))
            & (runs["kind"] == ("measured" if self.cards else "built"))
        ]
        results = load_results(self.store, runs, Selection())
        # A run in which nothing worked says more of the machine than of the release.
        working = results[results["status"].isin(["ok", "built"]) & (results["backend"] == "iree")]
        if self.clock:  # IREE is not on torch's stream, so `events` times it with `host`.
            working = working[(working["clock"] == "profiler") == (self.clock == "profiler")]
        results = results[results["run_key"].isin(working["run_key"])]
        have = set(results[["problem", "backend", "variant"]].itertuples(index=False, name=None))
        # A run that only builds leaves out the backends that have nothing to compile.
        needed = [kernel for kernel in self.needed if self.cards or has_source(kernel.backend)]
        return bool(needed) and all((k.problem.id, k.backend, k.variant) in have for k in needed)

    def _collect(self, job: Job, toolchains: Toolchains) -> None:
        from kernwatch.cli.collecting import Collection, store_built

        if self.cards:
            where = self.cards, toolchains, self.working.timeout, self.output
            data = start_run(job, self.cards)
            Collection(self.store, job, *where).measure(data, Budget(math.inf))
        else:
            store_built(self.store, data := built_run(job), self.output)
        # torch working beside it must not hide a release that ran nothing.
        own = [result for result in data.measurements if result.backend == "iree"]
        try:
            require_results(RunData(data.run, own), "ok" if self.cards else "built")
        except JobError as error:
            raise JobError(f"{error} The run is stored all the same.") from error
