"""`kernwatch backup`, `check`, `rebuild`, `restore`, `hide` and `unhide`"""

from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.options import Db, Format, make_context
from kernwatch.cli.output import Columns, print_records, printable, say
from kernwatch.errors import JobError
from kernwatch.model.metric import count_of

if TYPE_CHECKING:
    from kernwatch.store.check import StoreProblem

_CHECK_COLUMNS: Columns = {
    name: itemgetter(name) for name in ("severity", "subject", "problem", "fix")
}
RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's id, the start of it, or a commit with one run.")
]
Trust = Annotated[
    list[Path] | None,
    Option(
        metavar="PATH",
        help="Where no copy of a run is proved right, take the one in this file or folder.",
    ),
]


def backup(
    destination: Annotated[
        str, Argument(metavar="PATH", help="A new file, or a folder to put a dated one in.")
    ],
    db: Db = None,
) -> None:
    """Copy the store and its run files, even while they are in use, and print the copy's path.

    The copy is a store like any other, which --db opens. It is read back before it gets its name,
    and nothing is overwritten. If the store is damaged, it saves what it can and exits with 3.
    """
    from kernwatch.workflows.maintain import backup

    made = backup(destination, make_context(db))
    say(
        f"Backed up {count_of(made.results, 'result')} in {count_of(made.runs, 'run')}, with "
        f"{count_of(made.run_files, 'run file')} in {made.journal_folder}."
    )
    print(printable(str(made.path)))
    if made.damage:
        state = "has damage too" if made.unmended else "was mended, and is intact"
        raise JobError(f"The store is damaged: {_errors(made.damage)} The backup {state}.")


def _errors(errors: list["StoreProblem"]) -> str:
    first = errors[0]
    return (
        f"{count_of(len(errors), 'error')}. The first is of {first.subject}: {first.problem} "
        f"{first.fix}"
    )


def check(db: Db = None, output_format: Format = "table") -> None:
    """Read the whole store and its run files, and list what is wrong, each with its fix.

    The exit status is 3 if there is an error, and 0 if there are only warnings, or nothing.
    """
    from kernwatch.workflows.maintain import check

    context = make_context(db)
    checked, path = check(context), context.store_path
    print_records([vars(finding) for finding in checked.findings], output_format, _CHECK_COLUMNS)
    if checked.errors:
        raise JobError(f"The check of {path} found {_errors(checked.errors)}")
    say(
        f"{path} is intact: {count_of(checked.results, 'result')} in "
        f"{count_of(checked.runs, 'run')}, and {count_of(checked.run_files, 'run file')}."
    )


def rebuild(
    trust: Trust = None,
    give_up: Annotated[
        bool, Option("--give-up", help="Go on without the runs and decisions that no copy has.")
    ] = False,
    db: Db = None,
) -> None:
    """Make the store again from its run files, with its triage notes, alert ids and hidden runs.

    It works when the file is damaged, gone or older than its journal. Of two copies of a run that
    differ it takes the one that is proved right, or else stops. The old file is kept under another
    name.
    """
    from kernwatch.workflows.maintain import rebuild

    done = rebuild(make_context(db), trust or (), give_up=give_up)
    if not give_up:
        _require_no_loss(done.losses)


def restore(
    backup: Annotated[
        Path, Argument(metavar="BACKUP", help="A backup's file, or a folder for its newest.")
    ],
    trust: Trust = None,
    merge: Annotated[
        bool, Option("--merge", help="Take it even if it seems to be another store's.")
    ] = False,
    db: Db = None,
) -> None:
    """Put a backup back as the store, with the runs and decisions that came after it.

    It checks the backup first and the store afterwards, and keeps whatever it replaces. If it is
    stopped, run it again.
    """
    from kernwatch.workflows.maintain import Restore, restore

    done, checked = restore(Restore(backup, trust or (), merge), make_context(db))
    _require_no_loss(done.losses)
    if checked.errors:
        raise JobError(f"The check of the restored store found {_errors(checked.errors)}")
    say("The check of the restored store found no error.")


def _require_no_loss(losses: list[str]) -> None:
    if losses:
        raise JobError(
            f"No copy has what was in {count_of(len(losses), 'file')}, named above. Fix that and "
            "run this again, or restore a backup that has it. `kernwatch rebuild --give-up` goes "
            "on without it."
        )


def hide(
    run: RunName,
    reason: Annotated[str, Option(metavar="TEXT", help="Why.")] = "",
    db: Db = None,
) -> None:
    """Take a bad run out of results, comparisons, alerts and pages. Nothing is deleted."""
    from kernwatch.workflows.maintain import hide

    name, changed = hide(run, reason, make_context(db))
    say(f"The run {name} is {'' if changed else 'already '}hidden; `kernwatch unhide` undoes that.")


def unhide(run: RunName, db: Db = None) -> None:
    """Bring a hidden run back."""
    from kernwatch.workflows.maintain import unhide

    name, changed = unhide(run, make_context(db))
    say(f"The run {name} {'is back' if changed else 'was not hidden'}.")
