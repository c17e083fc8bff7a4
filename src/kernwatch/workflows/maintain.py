"""Backing up, checking, rebuilding and restoring the store, and hiding bad runs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.runs import Scope, find_runs, is_latest, list_runs, main_branches
from kernwatch.model.metric import count_of
from kernwatch.store.backup import Backup, back_up, newest_backup
from kernwatch.store.check import Checked, check_store, find_unstorable
from kernwatch.store.connecting import DamagedError
from kernwatch.store.database import Store
from kernwatch.store.events import read_hidden_runs, set_hidden
from kernwatch.store.rebuild import Rebuilt, rebuild_store, restore_store
from kernwatch.workflows.check_labels import check_labels
from kernwatch.workflows.check_patterns import check_patterns
from kernwatch.workflows.context import Context
from kernwatch.workflows.corrections import say_if_unpublished

_MOST_LOSSES = 20


def backup(destination: str, context: Context) -> Backup:
    """A destination that ends in a slash is a folder, even if it does not exist yet."""
    with suppress(DamagedError):
        context.open_store()
    store = Store(context.store_path, may_be_damaged=True)
    return back_up(store, Path(destination), as_folder=destination.endswith("/"))


def check(context: Context) -> Checked:
    store = Store(context.store_path, may_be_damaged=True)
    if not (store.exists or store.journal_folder.is_dir()):
        raise InputError(f"There is no store at {store.path}. Give --db the store to check.")
    checked = check_store(store)
    if not checked.errors:
        checked.findings.extend(find_unstorable(store))
    if not any(finding.check == "readable" for finding in checked.errors):
        checked.findings.extend(check_labels(store, context))
        checked.findings.extend(check_patterns(store, context.settings))
    return checked


def rebuild(context: Context, trusted: Sequence[Path] = (), *, give_up: bool = False) -> Rebuilt:
    """Where no copy of a run is proved right, one in `trusted` is taken."""
    store = Store(context.store_path, may_be_damaged=True)
    done = rebuild_store(store, _existing(trusted), give_up=give_up)
    if done.restored:
        runs = count_of(len(done.restored), "run")
        context.say(f"Wrote the lost run files of {runs} from the old store.")
    _finish("Rebuilt", done, context)
    return done


@dataclass(frozen=True)
class Restore:
    # A backup's file, or a folder of backups for its newest.
    backup: Path
    trusted: Sequence[Path] = ()
    # Whether to take a backup that seems to be another store's.
    merge: bool = False


class Restored(NamedTuple):
    rebuilt: Rebuilt
    checked: Checked


def restore(request: Restore, context: Context) -> Restored:
    store, path = Store(context.store_path, may_be_damaged=True), request.backup
    if path.is_dir():
        path = newest_backup(path, store)
        context.say(f"The newest backup there is {path}.")
    done = restore_store(store, path, _existing(request.trusted), merge=request.merge)
    if done.joined:
        context.say("The store had no run in common with the backup, and now has the runs of both.")
    _finish("Restored", done, context)
    return Restored(done, check_store(store))


def _existing(paths: Sequence[Path]) -> list[Path]:
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"There is no {missing[0]}. Give --trust a path that the conflict names.")
    return [path.resolve() for path in paths]


def _finish(verb: str, done: Rebuilt, context: Context) -> None:
    """Says what was done before it updates the alerts, which may take long or fail."""
    context.say(
        f"{verb} {context.store_path}: {count_of(done.results, 'result')} in "
        f"{count_of(done.runs, 'run')}, and {count_of(done.notes, 'triage note')}."
    )
    for run, path in [*done.corrected.items()][:_MOST_LOSSES]:
        context.say(f"A copy of the run {run} was wrong, so the one in {path} was taken.")
    if done.without_decisions:
        context.say(
            "Warning: the journal has no .logbook folder, so notes and hidden runs are not known."
        )
    if done.old_file:
        context.say(
            f"The old file is kept as {done.old_file}; delete it once you have checked the new one."
        )
    for loss in done.losses[:_MOST_LOSSES]:
        context.say(loss)
    context.refresh_alerts(context.open_store())


HIDDEN_KEYS = ("hidden_at", "hidden_reason")
MAX_REASON = 10_000
_MOST_NAMED = 12


class HidingResult(NamedTuple):
    run: str
    # False if the run was already in that state.
    changed: bool


def list_hidden(store: Store, scope: Scope) -> pd.DataFrame:
    """As `list_runs`, with `HIDDEN_KEYS`."""
    with store.read() as connection:
        runs = read_hidden_runs(connection)
    for column in ("project", "branch", "device"):
        if (wanted := getattr(scope, column)) and len(runs):
            runs = runs[runs[column].str.lower() == wanted.lower()]
    return runs


def hide(reference: str, reason: str, context: Context) -> HidingResult:
    store = context.open_store(for_reading=True)
    context.record_alert_ids(store)
    result = hide_run(store, reference, reason, context.settings.project)
    if result.changed:
        say_if_unpublished(store, context)
    context.refresh_alerts(store)
    return result


def hide_run(store: Store, reference: str, reason: str = "", project: str = "") -> HidingResult:
    """Leaves the alerts to the next reader. A new reason replaces the old."""
    if len(reason) > MAX_REASON:
        raise InputError(f"A reason holds {MAX_REASON:,} characters. Shorten it.")
    hidden = list_hidden(store, Scope())
    run = one_run(reference, list_runs(store, Scope()), hidden, project)
    if changed := bool(reason) or run not in set(hidden["run"]):
        set_hidden(store, run, hidden=True, reason=reason.encode(errors="replace").decode())
    return HidingResult(run, changed)


def unhide(reference: str, context: Context) -> HidingResult:
    store = context.open_store(for_reading=True)
    hidden = list_hidden(store, Scope())
    run = one_run(reference, hidden, list_runs(store, Scope()), context.settings.project)
    if changed := run in set(hidden["run"]):
        set_hidden(store, run, hidden=False)
        say_if_unpublished(store, context)
    context.refresh_alerts(store)
    return HidingResult(run, changed)


def one_run(reference: str, likely: pd.DataFrame, others: pd.DataFrame, project: str = "") -> str:
    """By its id, a unique start of it, or a commit that has only one of the `likely` runs."""
    every = pd.concat([runs for runs in (likely, others) if len(runs)] or [likely])
    if reference in set(every["run"]):
        return reference
    names = [name for name in every["run"] if reference and name.startswith(reference)]
    if not names and is_latest(reference):
        likely = likely[likely["project"].str.lower() == project.lower()] if project else likely
        if len(main_branches(likely).groupby(["project", "branch"])) > 1:
            raise InputError(
                f"Several projects or branches have a {reference}. Give the run's id, which "
                "`kernwatch runs` lists."
            )
    if not names:
        try:
            runs = find_runs(likely if is_latest(reference) else every, reference)
        except InputError:
            raise InputError(
                f"Unknown run {reference[:80]!r}. `kernwatch runs` lists their ids, and `kernwatch "
                "runs --hidden` those of the hidden ones."
            ) from None
        names = runs["run"].tolist()
    names = [name for name in names if name in set(likely["run"])] or names
    if len(names) > 1:
        listing = ", ".join(names[-_MOST_NAMED:])
        raise InputError(f"{reference} fits {len(names):,} runs. Give one's id, such as {listing}.")
    return str(names[0])
