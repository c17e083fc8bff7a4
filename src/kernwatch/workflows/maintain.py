"""Backing up, checking and rebuilding the store."""

from pathlib import Path

from kernwatch.errors import InputError
from kernwatch.model.metric import count_of
from kernwatch.store.check import Backup, Checked, back_up, check_store
from kernwatch.store.database import Store
from kernwatch.store.rebuild import Rebuilt, rebuild_store
from kernwatch.workflows.context import Context

_MOST_LOSSES = 20


def backup(destination: str, context: Context) -> Backup:
    """A destination that ends in a slash is a folder, even if it does not exist yet."""
    return back_up(context.open_store(), Path(destination), as_folder=destination.endswith("/"))


def check(context: Context) -> Checked:
    store = Store(context.store_path, may_be_damaged=True)
    if not (store.exists or store.journal_folder.is_dir()):
        raise InputError(f"There is no store at {store.path}. Give --db the store to check.")
    return check_store(store)


def rebuild(context: Context) -> Rebuilt:
    """Says what it did before it updates the alerts, which may take long or fail."""
    done = rebuild_store(Store(context.store_path, may_be_damaged=True))
    if done.salvaged:
        runs = count_of(len(done.salvaged), "run")
        context.say(f"Wrote the lost run files of {runs} from the old store.")
    context.say(
        f"Rebuilt {context.store_path}: {count_of(done.results, 'result')} in "
        f"{count_of(done.runs, 'run')}, and {count_of(done.notes, 'triage note')}."
    )
    for file in done.overruling:
        context.say(
            f"Warning: the times in {file} differ from the old store's, and were taken. If the "
            "file is wrong, move it away, put the old store back, and rebuild again."
        )
    if done.without_decisions:
        context.say(
            "Warning: the journal has no .logbook folder, so notes and hidden runs are not known."
        )
    if done.old_file:
        context.say(f"The old file is kept as {done.old_file}; delete it when you are content.")
    for loss in done.losses[:_MOST_LOSSES]:
        context.say(loss)
    context.refresh_alerts(context.open_store())
    return done
