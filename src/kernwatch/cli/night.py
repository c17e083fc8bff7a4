"""What makes `collect` a whole night: the steps before and after it, and its time limit."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kernwatch.cli import notify as notifying
from kernwatch.cli import publish as publishing
from kernwatch.cli.options import Names
from kernwatch.cli.output import say
from kernwatch.cli.running import Working
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.runner import toolchains
from kernwatch.runner.progress import Budget, parse_duration
from kernwatch.runner.releases import NIGHTLY_LINKS, PACKAGES, Releases
from kernwatch.runner.signals import raise_if_interrupted

if TYPE_CHECKING:
    from kernwatch.history.runs import Scope
    from kernwatch.store.database import Store

NIGHTLY_TOOLCHAIN = "iree-nightly"


@dataclass(frozen=True)
class NightOptions:
    update_iree: Annotated[
        bool, Option("--update-iree", help="First install IREE's newest nightly, and use it.")
    ] = False
    find_links: Annotated[
        Names, Option(metavar="URL", help="Where pip finds nightlies. [default: iree.dev]")
    ] = None
    time_budget: Annotated[
        str | None, Option(metavar="TIME", help="Stop measuring after this long, such as 6h.")
    ] = None
    publish: Annotated[
        str | None, Option(metavar="URL", help="Then publish the run to this bucket or folder.")
    ] = None
    notify: Annotated[
        bool, Option("--notify", help="Then send new alerts, or a failure, to the webhook.")
    ] = False


class Night:
    """A step that fails stops no other. The command fails at the end, naming each."""

    def __init__(self, options: NightOptions) -> None:
        """Refuses a mistake now. A place that is only out of reach may be back by morning."""
        if options.find_links and not options.update_iree:
            raise InputError("--find-links goes with --update-iree; add that, or leave it out.")
        if options.publish is not None:
            try:
                publishing.require_publishable(options.publish)
            except JobError as error:
                say(f"{error} Measuring goes ahead, and publishing is tried at the end.")
        if options.notify:
            notifying.require_webhook()
        limit = options.time_budget
        self.budget = Budget(math.inf if limit is None else parse_duration(limit))
        self._options = options
        self._failures: list[str] = []

    def with_nightly(self, working: Working) -> Working:
        """If the update fails, the night goes on with the IREE that is there."""
        if not self._options.update_iree:
            return working
        if any(choice.startswith("iree=") for choice in working.toolchain or ()):
            raise InputError("--update-iree has its own toolchain; leave out --toolchain iree=….")
        say(f"Updating the toolchain {NIGHTLY_TOOLCHAIN}.")
        with self._step("Updating IREE"), self.budget.enforced():
            links = self._options.find_links or [NIGHTLY_LINKS]
            toolchains.create(NIGHTLY_TOOLCHAIN, PACKAGES, links)
            # pip only warns of a link that is dead, and keeps what is installed.
            say(f"The newest nightly is {Releases(links, say).newest_linked()}.")
        if toolchains.find(NIGHTLY_TOOLCHAIN) is None:
            return working
        return replace(working, toolchain=[*(working.toolchain or ()), f"iree={NIGHTLY_TOOLCHAIN}"])

    def expect(self, store: "Store", run: str) -> None:
        """If this process is ended before it publishes the run, a later night does."""
        if self._options.publish:
            with contextlib.suppress(KernwatchError, OSError):
                publishing.note_unsent(store, self._options.publish, run)

    def attempt(self, step: Callable[[], None]) -> bool:
        """Whether it worked."""
        before = len(self._failures)
        with self._step():
            step()
        return len(self._failures) == before

    def deliver(self, store: "Store", scope: "Scope", runs: list[str]) -> None:
        if self._options.publish:
            with self._step("Publishing"):
                publishing.publish_runs(store, self._options.publish, runs)
        if self._options.notify:
            with self._step("Notifying"):
                notifying.send_digest(store, scope)
        if self._failures:
            raise JobError("\n".join([*self._failures, f"The run is stored in {store.path}."]))

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Nobody reads cron's log, so a night that fails says so where alerts go."""
        try:
            yield
        except Exception as error:
            raise_if_interrupted()
            if self._options.notify:
                with contextlib.suppress(KernwatchError):
                    notifying.send_failure(str(error))
            raise

    @contextlib.contextmanager
    def _step(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except (KernwatchError, OSError) as error:
            self._failures.append(f"{name} failed: {error}" if name else str(error))
