"""`kernwatch collect`"""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kernwatch.cli import changed
from kernwatch.cli.fleet import FleetOptions
from kernwatch.cli.night import Night, NightOptions
from kernwatch.cli.options import (
    Db,
    Naming,
    Selecting,
    open_store,
    refresh_alerts,
    require_lasting_store,
)
from kernwatch.cli.output import say
from kernwatch.cli.run_summary import require_results
from kernwatch.cli.running import (
    Building,
    Device,
    Measuring,
    Working,
    build_job,
    choose_clock,
    runs_to_measure,
)
from kernwatch.errors import JobError
from kernwatch.formats.csv_writer import write_csv
from kernwatch.formats.runfile import existing_runs
from kernwatch.github import current_event
from kernwatch.model.run import Measurement, RunData
from kernwatch.model.selection import Selection
from kernwatch.paths import require_writable
from kernwatch.runner.build.pool import Build
from kernwatch.runner.job import start_run
from kernwatch.runner.measure.cards import choose_cards, lock_cards, lock_job
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.lane import card_for
from kernwatch.runner.progress import Budget, OutOfTime
from kernwatch.runner.site import HERE
from kernwatch.settings import load_settings

if TYPE_CHECKING:
    from kernwatch.cli.collecting import Collection
    from kernwatch.history.rotation import Rotation
    from kernwatch.store.database import Store

_NO_TIME = (
    "--time-budget ran out before anything was measured. The builds so far are cached; give it "
    "more time, select fewer kernels, or start it when the card is free."
)


def collect(
    selecting: Selecting,
    naming: Naming,
    building: Building,
    measuring: Measuring,
    working: Working,
    night_options: NightOptions,
    fleet: FleetOptions,
    device: Device = None,
    changed_since: Annotated[
        str | None,
        Option(metavar="BASE", help="Time only the kernels whose code or runtime has changed."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also add the run to this run file, or write it as a .csv."),
    ] = None,
    confirm_seconds: Annotated[
        float,
        Option(metavar="SECONDS", min=0, help="For confirming new slowdowns; 0 turns that off."),
    ] = 120,
    db: Db = None,
) -> None:
    """Build, check and time kernels, store the results, and confirm new slowdowns.

    With --update-iree, --time-budget, --publish and --notify it is a whole night. In GitHub
    Actions it takes the commit, branch and pull request from the event.
    """
    from kernwatch.cli.collecting import Collection
    from kernwatch.history.rotation import Rotation

    night = Night(night_options)
    fleet.check(measuring.gpus)
    with night.watched(), ExitStack() as cleanup:
        if not (output or night_options.publish):
            require_lasting_store(db, "--output FILE", "--publish URL")
        store = open_store(db)
        store.require_writable()
        as_csv = output is not None and output.suffix.lower() == ".csv"
        run_file = None if as_csv else output
        if run_file:
            existing_runs(run_file)
        if output:
            require_writable(output)
        site, event = HERE, current_event()
        cards = [] if fleet.scheduler else choose_cards(device, measuring.gpus)
        card = cards[0] if cards else cpu_card() if device == "cpu" else None
        clock = choose_clock(measuring.clock, card)
        where = cards or (fleet.scheduler, fleet.model, device), clock
        asked = selecting, naming, building, working.toolchain, where, event and event.pull_request
        cleanup.enter_context(lock_job(store.path, repr(asked)))
        turn, rotation = cleanup.enter_context(ExitStack()), None
        try:
            working = night.with_nightly(working)
            toolchains, timeout = working.toolchains(), working.timeout
            with night.budget.enforced():
                if fleet.scheduler:
                    site, cards = fleet.open(
                        turn, device, clock, working, building.cold, night_options
                    )
                target = cards[0].target
                if site is HERE and target == "cpu":  # A build would disturb another job's times.
                    turn.enter_context(lock_cards(cards, say))
                if night_options.time_budget:
                    rotation = Rotation(store, cards[0].device, partial(card_for, cards=cards))
                job = build_job(
                    target, selecting, naming, building, toolchains, timeout, cleanup,
                    site=site, budget=night.budget, order=rotation.order if rotation else None,
                )  # fmt: skip
                if site is HERE and target != "cpu":
                    turn.enter_context(lock_cards(cards, say))
        except OutOfTime:
            _record_unfinished(rotation)
            raise JobError(_NO_TIME) from None
        job = replace(job, clock=clock)
        collection = Collection(store, job, cards, toolchains, timeout, run_file, site)
        if changed_since is not None:
            repo = building.repo or load_settings().checkout
            line = changed.base_line(store, job.revision, changed_since, repo)
            collection.unchanged = partial(_unchanged, collection, line)
            collection.skipped = collection.unchanged(job.build)
        _measure(collection, measuring, night, rotation)
        say(f"Stored in {store.path}; `kernwatch results` and `kernwatch dashboard` show it.")
        if building.sweep:
            say("`kernwatch results --best` shows the winner of each sweep.")
        refreshed = night.attempt(partial(refresh_alerts, store))
        if refreshed and confirm_seconds and night.budget.left > 0:
            night.attempt(partial(collection.confirm, night.budget.at_most(confirm_seconds)))
        turn.close()
        if output and as_csv:
            night.attempt(partial(_write_table, store, collection.stored, output))
        night.deliver(store, collection.scope, collection.stored)


def _unchanged(collection: "Collection", line: list[str], build: Build) -> list[Measurement]:
    versions_of = partial(
        collection.site.runtime, target=build.target, toolchains=collection.toolchains
    )
    run = collection.job.new_run(collection.cards)
    return changed.unchanged(collection.store, run, build, line, versions_of)


def _measure(
    collection: "Collection", measuring: Measuring, night: Night, rotation: "Rotation | None"
) -> None:
    def start(repeat: int) -> RunData:
        if collection.skipped:  # The base's run has measured the device's peaks.
            return RunData(collection.job.new_run(collection.cards, repeat))
        with night.budget.enforced():  # On a cluster, measuring the peaks may wait for a card.
            return start_run(collection.job, collection.cards, repeat, collection.site)

    def has_results(data: RunData) -> bool:
        """A run in which nothing worked is still published, and its alerts are sent."""
        return bool(collection.skipped) or night.attempt(partial(require_results, data, "ok"))

    earlier = collection.left_off(measuring.repeat) if measuring.resume else None
    first = None
    try:
        for data, resumed in runs_to_measure(start, measuring.repeat, earlier):
            first = first or data
            night.expect(collection.store, data.run.id)
            collection.measure(data, night.budget, resumed=resumed)
            if not has_results(data):
                return
    except OutOfTime:
        _record_unfinished(rotation)
        if not (first and collection.stored):
            raise JobError(_NO_TIME) from None
        say("--time-budget has run out, so measuring ends here.")
        night.budget = Budget(0)
        has_results(first)


def _record_unfinished(rotation: "Rotation | None") -> None:
    if rotation:
        with suppress(JobError, OSError):  # The night must still be published.
            rotation.record_unfinished()


def _write_table(store: "Store", run_ids: list[str], path: Path) -> None:
    from kernwatch.history.results import load_results, result_records
    from kernwatch.history.runs import Scope, list_runs

    runs = list_runs(store, Scope())
    results = load_results(store, runs[runs["run"].isin(run_ids)], Selection(), detail=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        write_csv(result_records(results), file)
