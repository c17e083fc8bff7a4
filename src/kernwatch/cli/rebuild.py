"""`kernwatch rebuild`"""

from kernwatch.cli.options import Db, open_store, refresh_alerts
from kernwatch.cli.output import say
from kernwatch.errors import JobError
from kernwatch.model.metric import count_of
from kernwatch.settings import load_settings

_MOST_LOSSES = 20


def rebuild(db: Db = None) -> None:
    """Make the store again from its run files, with its triage notes, alert ids and hidden runs.

    It works when the file is damaged or gone. The old file is kept under another name.
    """
    from kernwatch.store.database import Store
    from kernwatch.store.rebuild import rebuild_store

    path = load_settings().store_path(db)
    done = rebuild_store(Store(path, may_be_damaged=True))
    if done.salvaged:
        say(
            f"Wrote the lost run files of {count_of(len(done.salvaged), 'run')} from the old store."
        )
    say(
        f"Rebuilt {path}: {count_of(done.results, 'result')} in {count_of(done.runs, 'run')}, and "
        f"{count_of(done.notes, 'triage note')}."
    )
    for file in done.overruling:
        say(
            f"Warning: the times in {file} differ from the old store's, and were taken. If the "
            "file is wrong, move it away, put the old store back, and rebuild again."
        )
    if done.without_decisions:
        say("Warning: the journal has no .logbook folder, so notes and hidden runs are not known.")
    if done.old_file:
        say(f"The old file is kept as {done.old_file}; delete it when you are content.")
    for loss in done.losses[:_MOST_LOSSES]:
        say(loss)
    refresh_alerts(open_store(db))
    if done.losses:
        raise JobError(
            f"The store works, but lacks what is in {count_of(len(done.losses), 'file')}. Mend or "
            "restore what is named above, and run `kernwatch rebuild` again."
        )
