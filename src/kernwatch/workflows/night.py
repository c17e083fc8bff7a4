"""What makes a collection a nightly job: the steps before and after it, and its time budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal

from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.history.runs import Scope
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel, KernelKey
from kernwatch.model.run import Revision
from kernwatch.model.workload import problem_ids
from kernwatch.runner import toolchains
from kernwatch.runner.job import Job
from kernwatch.runner.measure.lane import card_for
from kernwatch.runner.progress import NO_LIMIT, Budget, raise_if_interrupted
from kernwatch.runner.releases import NIGHTLY_LINKS, NIGHTLY_TOOLCHAIN, Releases
from kernwatch.runner.revision import IREE
from kernwatch.runner.site import Machine, ToolchainUpdates
from kernwatch.store.database import Store
from kernwatch.store.queries import add_attempts, read_attempts
from kernwatch.workflows.context import Context
from kernwatch.workflows.options import NightOptions, WorkerOptions

StepName = Literal["update", "measure", "alerts", "confirm", "output", "publish", "notify"]

# The other steps' errors name their step by themselves.
_TITLES = {"update": "Updating IREE", "publish": "Publishing", "notify": "Notifying"}


@dataclass(frozen=True)
class FailedStep:
    step: StepName
    error: str

    def __str__(self) -> str:
        return f"{_TITLES[self.step]} failed: {self.error}" if self.step in _TITLES else self.error


class Night:
    """With the default options it adds no step and no limit.

    Publishing and notifying are slow to import, so they load only where they are asked for.
    """

    def __init__(self, options: NightOptions, context: Context) -> None:
        """Refuses a mistake now. A place that is only out of reach may be back by morning."""
        if options.find_links and not options.update_iree:
            raise InputError("--find-links goes with --update-iree; add that, or leave it out.")
        if options.publish is not None:
            from kernwatch.workflows.publish import require_publishable

            try:
                require_publishable(options.publish)
            except JobError as error:
                context.say(f"{error} Measuring goes ahead, and publishing is tried at the end.")
        if options.notify:
            from kernwatch.workflows.notify import require_webhook

            require_webhook(context.settings)
        limit = options.time_budget
        self.budget = NO_LIMIT if limit is None else Budget.parse(limit)
        self.failures: list[FailedStep] = []
        # What a cluster's workers must install too.
        self.updates: ToolchainUpdates = {}
        self._options, self._context = options, context
        self._rotation: Rotation | None = None

    @contextmanager
    def step(self, name: StepName) -> Iterator[None]:
        """A step that fails is noted in `failures`, and stops no other."""
        try:
            yield
        except (KernwatchError, OSError) as error:
            self.failures.append(FailedStep(name, str(error)))

    def update_toolchain(self, workers: WorkerOptions) -> WorkerOptions:
        """If the update fails, the night goes on with the compiler that is there."""
        if not self._options.update_iree:
            return workers
        if workers.names_toolchain(IREE):
            raise InputError("--update-iree has its own toolchain; leave out --toolchain iree=….")
        say, links = self._context.say, self._options.find_links or [NIGHTLY_LINKS]
        say(f"Updating the toolchain {NIGHTLY_TOOLCHAIN}.")
        with self.step("update"):
            say(f"The newest nightly is {Releases(links, say).install_nightly()}.")
        if not (nightly := toolchains.find(NIGHTLY_TOOLCHAIN)):
            return workers
        self.updates = {IREE: (nightly.requirements, links)}
        return replace(workers, toolchain=[*(workers.toolchain or ()), f"{IREE}={nightly.name}"])

    def order_kernels(self, job: Job, machine: Machine, store: Store) -> None:
        """A night that may be cut short starts with the least recently measured kernels.

        A workload's come before all, since its cost needs every one of them.
        """
        if self._options.time_budget:
            self._rotation = Rotation(store, machine.device, partial(card_for, cards=machine.cards))
            job.unbuilt[:] = self._rotation.order(job.revision, job.unbuilt)
            first = problem_ids(job.workloads)
            job.unbuilt.sort(key=lambda kernel: kernel.problem.id not in first)

    def time_is_up(self) -> None:
        self.budget = Budget(0)
        if self._rotation:
            with suppress(JobError, OSError):  # The night must still be published.
                self._rotation.record_unfinished()

    def note_unpublished(self, store: Store, run: str) -> None:
        """If this process is ended before it publishes the run, a later night does."""
        if self._options.publish:
            from kernwatch.workflows.publish import note_unsent

            with suppress(KernwatchError, OSError):
                note_unsent(store, self._options.publish, run)

    def deliver(self, store: Store, scope: Scope, runs: list[str]) -> None:
        if self._options.publish:
            from kernwatch.workflows.publish import publish_runs

            with self.step("publish"):
                publish_runs(store, self._options.publish, runs, self._context)
        if self._options.notify:
            from kernwatch.workflows.notify import send_digest

            with self.step("notify"):
                send_digest(store, scope, self._context)


def notify_of_failure(error: str, options: NightOptions, context: Context) -> None:
    """Nobody reads cron's log, so a failed night is reported where its alerts go."""
    if options.notify:
        from kernwatch.workflows.notify import send_failure

        send_failure(error, context)


@contextmanager
def notifying_of_failure(options: NightOptions, context: Context) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_interrupted()
        notify_of_failure(str(error), options, context)
        raise


# The order of a night that may be cut short: the least recently measured kernels first.

# Changing backend costs a new worker, so only this many of the oldest groups are kept apart.
MAX_AGES = 8


def oldest_first(kernels: Sequence[Kernel], attempts: Mapping[KernelKey, float]) -> list[Kernel]:
    """Kernels last measured in the same run have one age, and stay together by backend.

    A kernel that failed or timed out counts as measured.
    """
    times = [attempts.get(kernel.key, -math.inf) for kernel in kernels]
    ages = {time: age for age, time in enumerate(sorted(set(times))[:MAX_AGES])}
    groups: dict[int, dict[str, list[Kernel]]] = defaultdict(lambda: defaultdict(list))
    for kernel, time in zip(kernels, times, strict=True):
        groups[ages.get(time, MAX_AGES)][kernel.backend].append(kernel)
    ordered: list[Kernel] = []
    for _, backends in sorted(groups.items()):
        if ordered:  # The worker that is running goes on.
            ordered += backends.pop(ordered[-1].backend, [])
        ordered += chain.from_iterable(backends.values())
    return ordered


class Rotation:
    """One night's order. `card_of` gives the card that measures a problem."""

    def __init__(self, store: Store, device: str, card_of: Callable[[str], Card]) -> None:
        self._store, self._device, self._card_of = store, device, card_of
        self._revision: Revision | None = None
        # Each card's first kernel, and when it was last attempted before this night.
        self._firsts: dict[Kernel, float | None] = {}

    def order(self, revision: Revision, kernels: Sequence[Kernel]) -> list[Kernel]:
        attempts = read_attempts(self._store, revision, self._device)
        ordered = oldest_first(kernels, attempts)
        firsts = {self._card_of(kernel.problem.id): kernel for kernel in reversed(ordered)}
        self._firsts = {kernel: attempts.get(kernel.key) for kernel in firsts.values()}
        self._revision = revision
        return ordered

    def record_unfinished(self) -> None:
        """For when the budget has run out and the run, if there is one, is stored.

        A card's first kernel had the whole night. If it has no result even so, it counts as
        attempted, or it would take every night. Any other that was cut off comes first next time.
        """
        if self._revision:
            attempts = read_attempts(self._store, self._revision, self._device)
            stuck = [k for k, before in self._firsts.items() if attempts.get(k.key) == before]
            add_attempts(self._store, self._revision, self._device, stuck)
