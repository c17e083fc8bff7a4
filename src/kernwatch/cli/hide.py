"""`kernwatch hide` and `kernwatch unhide`"""

from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.options import Db, open_store, refresh_alerts
from kernwatch.cli.output import say

RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's id, the start of it, or a commit with one run.")
]


def hide(
    run: RunName,
    reason: Annotated[str, Option(metavar="TEXT", help="Why.")] = "",
    db: Db = None,
) -> None:
    """Take a bad run out of results, comparisons, alerts and pages. Nothing is deleted."""
    from kernwatch.workflows.hiding import hide_run

    store = open_store(db, for_reading=True)
    name, changed = hide_run(store, run, reason)
    say(f"The run {name} is {'' if changed else 'already '}hidden; `kernwatch unhide` undoes that.")
    refresh_alerts(store)


def unhide(run: RunName, db: Db = None) -> None:
    """Bring a hidden run back."""
    from kernwatch.workflows.hiding import unhide_run

    store = open_store(db, for_reading=True)
    name, changed = unhide_run(store, run)
    say(f"The run {name} {'is back' if changed else 'was not hidden'}.")
    refresh_alerts(store)
