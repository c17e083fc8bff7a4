"""What `confirm` and `collect` share: from an alert to its binaries, and the verdict back to it."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from kernwatch.alerts import listing
from kernwatch.alerts.listing import outcome
from kernwatch.alerts.pending import record_confirmation
from kernwatch.cli.output import say
from kernwatch.cli.running import choose_clock
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.history.code import alert_change
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import Alert
from kernwatch.model.device import Card
from kernwatch.model.metric import count_of
from kernwatch.model.run import Measurement
from kernwatch.model.selection import Selection
from kernwatch.runner import toolchains as installed
from kernwatch.runner.build.artifacts import rebuild_command
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.measure.cards import choose_cards, visible_gpus
from kernwatch.runner.measure.interleave import Binary, Interleaver
from kernwatch.runner.releases import Releases, read_release
from kernwatch.runner.toolchains import Toolchain, Toolchains
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from kernwatch.workflows.confirm import USUAL_KERNELS, ConfirmVerdict, Judge, Suspect, overall

# How many more kernels than were asked for are looked at, in search of binaries.
_SPARE_KERNELS = 7


@dataclass(frozen=True)
class Case:
    """An alert, and those of its kernels that can be run again, the worst first."""

    alert: Alert
    suspects: list[Suspect]


def cards_here(store: Store, alert: Alert, gpus: str | None) -> list[Card]:
    """This machine's cards of the alert's model: at least one, or an error that says why not."""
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
    there = "Confirm it on the device that measured it."
    try:
        if run["target"] == "cpu" or gpus:
            cards = choose_cards("cpu" if run["target"] == "cpu" else "gpu", gpus)
        else:
            cards = visible_gpus()
    except JobError as error:
        why = str(error).partition(". ")[0]
        raise JobError(f"The alert is about {alert.device}. {why}. {there}") from error
    if alike := [card for card in cards if card.device == alert.device]:
        return alike
    raise JobError(
        f"The alert is about {alert.device}, and this machine has {cards[0].device}. {there}"
    )


def find_case(
    store: Store,
    alert: Alert,
    selection: Selection,
    count: int,
    toolchains: Toolchains,
    *,
    old_toolchain: Toolchain | None = None,
    built: Path | None = None,
) -> Case:
    """`built` is a folder of builds to search beside the cache."""
    roots, suspects, errors = [cache_root(), *filter(None, [built])], [], []
    rows = listing.selected_kernels(store, alert, selection)
    for row in rows.head(count + _SPARE_KERNELS).itertuples():
        change = alert_change(store, alert, row)
        toolchain = toolchains.ensure(row.backend)
        base = Binary(change.base.result, roots[0], old_toolchain or toolchain)
        head = Binary(change.head.result, roots[0], toolchain)
        try:
            suspect = Suspect(base, head, row.base_us, row.head_us)
            suspects.append(_located(suspect, str(change.head.target), roots))
        except JobError as error:
            errors.append(error)
        if len(suspects) == count:
            break
    if not suspects:
        raise errors[0]
    if errors:
        say(f"Passing over {count_of(len(errors), 'kernel')} whose binaries are gone.")
    return Case(alert, suspects)


def _located(suspect: Suspect, target: str, roots: list[Path]) -> Suspect:
    """With each binary where it lies. Of two that are the same, either will do."""
    if suspect.head.entry.artifact is None:
        return suspect
    base, head = (_find(binary, roots) for binary in (suspect.base, suspect.head))
    if suspect.same_binary and base and not head:
        entry = replace(suspect.head.entry, artifact=base.entry.artifact)
        head = replace(suspect.head, entry=entry, root=base.root)
    if head and (base or suspect.same_binary):
        return replace(suspect, base=base or suspect.base, head=head)
    sides = {"old": (base, suspect.base), "new": (head, suspect.head)}
    gone = {name: wanted.entry for name, (found, wanted) in sides.items() if not found}
    commands = dict.fromkeys(rebuild_command(entry, target) for entry in gone.values())
    lacking = (
        f"This machine's cache lacks the {' and the '.join(gone)} binary of "
        f"{suspect.head.entry.key}: evicted, or built on another machine. To build again:"
    )
    raise JobError("\n  ".join([lacking, *commands]))


def _find(binary: Binary, roots: list[Path]) -> Binary | None:
    name = binary.entry.artifact or ""  # An imported run file may name anything.
    holding = (root for root in roots if name.isalnum() and (root / name).is_dir())
    return next((replace(binary, root=root) for root in holding), None)


def card_for(case: Case, cards: Sequence[Card]) -> Card:
    """The card that measured the worst kernel, if it is among them."""
    return next((card for card in cards if card.uuid == case.suspects[0].head.entry.card), cards[0])


def make_judge(
    timer: Interleaver, card: Card, releases: Releases | None, deadline: float = math.inf
) -> Judge:
    """Without `releases`, no toolchain is installed."""
    smallest = load_settings().alerts.min_change
    return Judge(timer, card, smallest, partial(_own_toolchain, releases), deadline)


@dataclass
class Judges:
    """Gives each kernel a judge with its series' clock, unless `clock` names another."""

    timeout: float
    releases: Releases | None = None
    deadline: float = math.inf
    clock: str | None = None
    turn: Callable[[], AbstractContextManager[None]] = nullcontext
    # Kept for as long as the card and the clock stay the same, since it holds workers.
    _timer: Interleaver | None = None
    _timer_for: tuple[Card, str | None] | None = None

    def judge(self, suspect: Suspect, card: Card) -> Judge:
        clock = choose_clock(self.clock, card, suspect.head.entry.clock)
        if self._timer is None or self._timer_for != (card, clock):
            self.close()
            self._timer = Interleaver(card, self.timeout, self.turn, clock=clock)
            self._timer_for = card, clock
        return make_judge(self._timer, card, self.releases, self.deadline)

    def close(self) -> None:
        if self._timer:
            self._timer.close()


def _own_toolchain(releases: Releases | None, entry: Measurement) -> Toolchain | None:
    """A release's compiler carries the version of its last nightly, so either may be meant."""
    nightly = read_release(entry.toolchain.get("iree-compiler", ""))
    if nightly is None or entry.backend != "iree":
        return None
    final = nightly._replace(final=True, day="")
    for name in (f"iree-{nightly}", f"iree-{final}"):
        if installed.find(name):
            return installed.resolve(name)
    if releases is None:
        return None
    try:
        listed = releases.find_links and nightly in releases.listed(nightlies=True)
        return releases.toolchain(nightly if listed else final)
    except JobError as error:
        say(f"{error}\n--find-links or --old-toolchain says where its runtime is.")
        return None


def settle(
    store: Store, case: Case, card: Card, judges: Judges
) -> tuple[str, list[dict[str, Any]]]:
    """Runs the kernels that fit before the deadline, and writes the cause on the alert."""
    verdicts: list[ConfirmVerdict] = []
    rows, evidence = [], []
    for suspect in case.suspects:
        if verdicts and time.monotonic() + suspect.seconds > judges.deadline:
            break
        entry = suspect.head.entry
        say(f"Timing {entry.key} on {card.label}.")
        verdicts.append(verdict := judges.judge(suspect, card).settle(suspect))
        evidence.append(f"{entry.key}: {verdict.why}.")
        say(f"  {verdict.cause}: {verdict.why}.")
        kernel = {"problem": entry.problem, "backend": entry.backend, "variant": entry.variant}
        levels = {"stored_base_us": suspect.base_us, "stored_head_us": suspect.head_us}
        rows.append(kernel | levels | vars(verdict))
    if len(rows) < case.alert.kernel_count:
        evidence.append(f"That is {len(rows):,} of its {case.alert.kernel_count:,} kernels.")
    cause = overall(verdicts)
    record_confirmation(store, case.alert, cause, evidence)
    return cause, rows


def confirm_suspects(
    store: Store,
    suspects: Collection[Alert],
    cards: Sequence[Card],
    toolchains: Toolchains,
    built: Path,
    seconds: float,
) -> None:
    """For `collect`: the worst alerts first, for as long as `seconds` last."""
    deadline = time.monotonic() + seconds
    with closing(Judges(seconds, deadline=deadline)) as judges:
        for alert in suspects:
            later = f"`kernwatch confirm {alert.id}` settles it."
            try:
                case = find_case(store, alert, Selection(), USUAL_KERNELS, toolchains, built=built)
                if time.monotonic() + case.suspects[0].seconds > deadline:
                    say(f"--confirm-seconds leaves no time for {alert.title}; {later}")
                    continue
                say(f"Confirming {alert.id}: {alert.title}.")
                cause, _ = settle(store, case, card_for(case, cards), judges)
                say(f"{alert.id}: {outcome(cause)}.")
            except KernwatchError as error:
                say(f"Could not confirm {alert.id}. {error}")
