"""Confirming an alert: finding its binaries, timing them again, and recording the cause."""

import math
import shlex
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernwatch.alerts.listing import get_alert, selected_kernels
from kernwatch.alerts.pending import record_confirmation
from kernwatch.alerts.wording import outcome
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.history.code import CodeChange, alert_change
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import Alert
from kernwatch.model.device import Card
from kernwatch.model.metric import TIME, count_of, metric_label
from kernwatch.model.run import Measurement
from kernwatch.model.selection import Selection
from kernwatch.report.links import alert_url
from kernwatch.runner.build.artifacts import own_file_caveats, rebuild_command
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.measure.cards import choose_cards, parse_gpus, pick_gpus, visible_gpus
from kernwatch.runner.measure.interleave import Binary, Interleaver
from kernwatch.runner.releases import (
    Releases,
    installed_toolchain,
    possible_releases,
    release_of,
)
from kernwatch.runner.revision import IREE
from kernwatch.runner.toolchains import Toolchain, Toolchains, resolve
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.workflows.confirm.judge import (
    ConfirmVerdict,
    Judge,
    Suspect,
    explain,
    overall,
    verdict_record,
)
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import choose_clock, open_toolchains
from kernwatch.workflows.options import WorkerOptions

# How many more kernels than were asked for are looked at, in search of binaries.
_SPARE_KERNELS = 7


@dataclass(frozen=True)
class Confirm:
    # The alert's id, or the start of it.
    alert: str
    selection: Selection = field(default_factory=Selection)
    # How many of the selected kernels are timed, the worst first.
    worst: int = 3
    # The GPUs to choose among, such as `3-7`; None is all.
    gpus: str | None = None
    # None is the clock that measured each kernel.
    clock: str | None = None
    workers: WorkerOptions = field(default_factory=WorkerOptions)
    # The name, release or path of the toolchain that runs the old binary.
    old_toolchain: str | None = None
    # Where pip finds the nightly that an old binary needs.
    find_links: Sequence[str] = ()


@dataclass(frozen=True)
class Confirmed:
    # With the confirmation applied.
    alert: Alert
    # `code`, `machine`, `noise` or `unknown`.
    cause: str
    verdicts: list[ConfirmVerdict]

    def summary(self) -> str:
        alert = self.alert
        return f"{self.cause}: {outcome(self.cause)}. The alert {alert.id} is {alert.state}."

    def record(self, settings: Settings) -> dict[str, Any]:
        keys = "id", "kind", "state", "confirmed", "title"
        return {key: getattr(self.alert, key) for key in keys} | {
            "cause": self.cause,
            "url": alert_url(self.alert, settings=settings),
            "kernels": list(map(verdict_record, self.verdicts)),
        }


def confirm(request: Confirm, context: Context) -> Confirmed:
    """On the card that measured the alert, or else another of its model."""
    store, settings = context.open_store(for_reading=True), context.settings
    store.require_writable()
    alert = get_alert(store, request.alert, settings=settings)
    if count := next(
        (p for p in request.selection.kernels if str(p).isdigit() and not p.exists()), None
    ):
        raise InputError(f"--kernels takes a kernel file. For a count, write --worst {count}.")
    if alert.found_in:
        raise InputError(
            f"The alert {alert.id} is of slowdowns that no one kernel shows, so timing a few "
            "settles nothing. `kernwatch ab --workload NAME` times them all with two compilers."
        )
    cards = _cards_for(store, alert, request.gpus, context)
    toolchains = open_toolchains(request.workers, context)
    choose_clock(request.clock, cards[0], settings)  # Refuses a clock that the card lacks.
    with closing(Confirmer(request, store, cards, toolchains, context)) as confirmer:
        suspects = confirmer.find_suspects(alert, [cache_root()])
        cause, verdicts = confirmer.settle(alert, suspects)
    return Confirmed(get_alert(store, alert.id, settings=settings), cause, verdicts)


def confirm_suspects(
    store: Store,
    alerts: Collection[Alert],
    cards: Sequence[Card],
    toolchains: Toolchains,
    built: Path,
    seconds: float,
    context: Context,
) -> None:
    """For `collect`, which holds the cards' locks. `built` is searched beside the build cache.

    Starting workers, and the last kernel's fewest rounds, can overrun `seconds`.
    """
    deadline = time.monotonic() + seconds
    request = Confirm("", workers=WorkerOptions(timeout=seconds))
    confirmer = Confirmer(request, store, cards, toolchains, context, deadline, in_collect=True)
    with closing(confirmer):
        for alert in alerts:
            try:
                suspects = confirmer.find_suspects(alert, [cache_root(), built])
                if time.monotonic() + suspects[0].seconds > deadline:
                    context.say(
                        f"--confirm-seconds leaves no time for {alert.title}; "
                        f"`kernwatch confirm {alert.id}` settles it."
                    )
                    continue
                context.say(f"Confirming {alert.id}: {alert.title}.")
                cause, _ = confirmer.settle(alert, suspects)
                context.say(f"{alert.id}: {outcome(cause)}.")
            except KernwatchError as error:
                context.say(f"Could not confirm {alert.id}. {error}")


@dataclass
class Confirmer:
    """Keeps its workers for as long as the card and the clock stay the same, so close it."""

    request: Confirm
    store: Store
    cards: Sequence[Card]
    toolchains: Toolchains
    context: Context
    # On `time.monotonic`.
    deadline: float = math.inf
    # Then the cards are locked already, and no old runtime is installed.
    in_collect: bool = False
    _timer: tuple[Card, str | None, Interleaver] | None = None

    def find_suspects(self, alert: Alert, roots: list[Path]) -> list[Suspect]:
        """The worst kernels whose binaries are under `roots`: at least one, or an error."""
        store, request, suspects, errors = self.store, self.request, [], []
        rows = selected_kernels(store, alert, request.selection, settings=self.context.settings)
        for row in rows.head(request.worst + _SPARE_KERNELS).itertuples():
            change = alert_change(store, alert, row)
            toolchain = self.toolchains.ensure(row.backend)
            base, head = (Binary(s.result, roots[0], toolchain) for s in (change.base, change.head))
            is_python = bool(change.file) and row.backend != IREE
            try:
                suspect = _located(
                    Suspect(base, head, row.base_us, row.head_us, is_python), change, roots
                )
            except JobError as error:
                errors.append(error)
                continue
            suspects.append(self.with_toolchains(suspect))
            if len(suspects) == request.worst:
                break
        if not suspects:
            raise errors[0]
        if errors:
            skipped = count_of(len(errors), "kernel")
            self.context.say(f"Skipped {skipped}: their binaries are not in the build cache.")
        return suspects

    def settle(self, alert: Alert, suspects: list[Suspect]) -> tuple[str, list[ConfirmVerdict]]:
        """Times the kernels that fit before the deadline, and records the cause on the alert."""
        measured_on = suspects[0].head.entry.card
        card = next((card for card in self.cards if card.uuid == measured_on), self.cards[0])
        verdicts: list[ConfirmVerdict] = []
        for suspect in suspects:
            if verdicts and time.monotonic() + suspect.seconds > self.deadline:
                break
            self.context.say(f"Timing {suspect.head.entry.key} on {card.label}.")
            verdicts.append(verdict := self.judge(card, suspect.head.entry.clock).settle(suspect))
            self.context.say(f"  {verdict.cause}: {explain(verdict)}.")
        evidence = [f"{one.suspect.head.entry.key}: {explain(one)}." for one in verdicts]
        if len(verdicts) < alert.kernel_count:
            evidence.append(f"That is {len(verdicts):,} of its {alert.kernel_count:,} kernels.")
        cause = overall([verdict.cause for verdict in verdicts])
        record_confirmation(self.store, alert, cause, evidence, settings=self.context.settings)
        return cause, verdicts

    def judge(self, card: Card, series_clock: str | None) -> Judge:
        request, settings = self.request, self.context.settings
        clock = choose_clock(request.clock, card, settings, series_clock)
        if self._timer is None or self._timer[:2] != (card, clock):
            self.close()
            timer = Interleaver(
                card,
                request.workers.timeout,
                clock=clock,
                pass_env=self.toolchains.pass_env,
                say=self.context.say,
                locked=self.in_collect,
            )
            self._timer = card, clock, timer
        return Judge(self._timer[2], settings.alerts, self._own_toolchain, self.deadline)

    def close(self) -> None:
        if self._timer:
            self._timer[2].close()

    def with_toolchains(self, suspect: Suspect) -> Suspect:
        """A binary fails on a wrong runtime, but Python runs on any release, with other code."""
        request, base, head = self.request, suspect.base, suspect.head
        backend = head.entry.backend
        old, new = (release_of(side.entry.toolchain, backend) for side in (base, head))
        differ = old != new and (suspect.is_python or suspect.is_library)
        if name := request.old_toolchain:
            base = replace(
                base, toolchain=resolve(name, backend, self.context.say, request.find_links)
            )
        elif differ and old:
            base = self._in_own_toolchain(base)
        if differ and new and not request.workers.names_toolchain(backend):
            head = self._in_own_toolchain(head)
        return replace(suspect, base=base, head=head)

    def _in_own_toolchain(self, binary: Binary) -> Binary:
        return replace(binary, toolchain=self._own_toolchain(binary.entry) or binary.toolchain)

    def _own_toolchain(self, entry: Measurement) -> Toolchain | None:
        if not (candidates := possible_releases(entry)):
            return None
        if (installed := installed_toolchain(candidates)) or self.in_collect:
            return installed
        releases, (nightly, final) = Releases(self.request.find_links, self.context.say), candidates
        try:
            linked = releases.find_links and nightly != final
            listed = linked and nightly in releases.listed(nightlies=True)
            return releases.toolchain(nightly if listed else final)
        except KernwatchError as error:
            self.context.say(f"{error}\n--find-links or --old-toolchain says where its runtime is.")
            return None


def _cards_for(store: Store, alert: Alert, gpus: str | None, context: Context) -> list[Card]:
    """This machine's cards of the alert's model: at least one, or an error that says why not."""
    if alert.metric != TIME.name:
        raise InputError(
            f"{alert.id} is about {metric_label(alert.metric)}, and `confirm` tests only a change "
            f"in time. `kernwatch compare {alert.base_run} {alert.run} --metric "
            f"{shlex.quote(alert.metric)}` shows it."
        )
    if alert.ratio is None:
        raise InputError(
            f"{alert.id} is a {alert.kind} alert, with no change in time to confirm. "
            f"`kernwatch alerts {alert.id}` says what to do next."
        )
    run = list_runs(store, Scope()).set_index("run").loc[alert.run]
    if run["kind"] == "imported":
        raise InputError(
            f"The times of {alert.id} were imported, so kernwatch has no binary to run. Measure "
            "them again with the tool that made them."
        )
    elsewhere = f"The alert is about {alert.device}: confirm it on the device that measured it."
    if run["target"] == "cpu":
        cards = choose_cards("cpu", gpus)
    else:
        wanted = parse_gpus(gpus) if gpus else None
        cards = visible_gpus(context.settings.passed_names, elsewhere)
        cards = pick_gpus(cards, wanted) if wanted else cards
    if alike := [card for card in cards if card.device == alert.device]:
        return alike
    raise JobError(f"This machine has {cards[0].device}. {elsewhere}")


def _located(suspect: Suspect, change: CodeChange, roots: list[Path]) -> Suspect:
    """With each binary's root set to where it is. Of two that are the same, either will do."""
    if suspect.is_library:
        return suspect
    base, head = (_find(binary, roots) for binary in (suspect.base, suspect.head))
    # Equal device code may come from other Python, which is not the new side's to run.
    if suspect.same_binary and base and not (head or suspect.is_python):
        entry = replace(suspect.head.entry, artifact=base.entry.artifact)
        head = replace(suspect.head, entry=entry, root=base.root)
    if head and (base or suspect.same_binary):
        return replace(suspect, base=base or suspect.base, head=head)
    sides = {"old": (base, suspect.base), "new": (head, suspect.head)}
    gone = {name: wanted.entry for name, (found, wanted) in sides.items() if not found}
    target, file = str(change.head.target), change.file
    commands = dict.fromkeys(rebuild_command(entry, target, file) for entry in gone.values())
    caveats = "".join(f" {text}" for text in own_file_caveats(change.head.result, file))
    lacking = (
        f"This machine's cache lacks the {' and the '.join(gone)} binary of "
        f"{suspect.head.entry.key}: evicted, or built on another machine.{caveats} To build again:"
    )
    raise JobError("\n  ".join([lacking, *commands]))


def _find(binary: Binary, roots: list[Path]) -> Binary | None:
    name = binary.entry.artifact or ""  # An imported run file may name anything.
    holding = (root for root in roots if name.isalnum() and (root / name).is_dir())
    return next((replace(binary, root=root) for root in holding), None)
