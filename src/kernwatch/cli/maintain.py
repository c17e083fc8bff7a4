"""`kernwatch backup`, `check`, `rebuild`, `hide` and `unhide`"""

from operator import itemgetter
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.options import Db, Format, make_context
from kernwatch.cli.output import Columns, print_records, printable, say
from kernwatch.errors import JobError
from kernwatch.model.metric import count_of

_CHECK_COLUMNS: Columns = {
    name: itemgetter(name) for name in ("severity", "subject", "problem", "fix")
}
RunName = Annotated[
    str, Argument(metavar="RUN", help="A run's id, the start of it, or a commit with one run.")
]


def backup(
    destination: Annotated[
        str, Argument(metavar="PATH", help="A new file, or a folder to put a dated one in.")
    ],
    db: Db = None,
) -> None:
    """Copy the store and its run files, even while they are in use, and print the copy's path.

    The copy is a store like any other, which --db opens. It is read back before it gets its name,
    and nothing is overwritten.
    """
    from kernwatch.workflows.maintain import backup

    made = backup(destination, make_context(db))
    say(
        f"Backed up {count_of(made.results, 'result')} in {count_of(made.runs, 'run')}, with "
        f"{count_of(made.run_files, 'run file')} in {made.journal_folder}."
    )
    print(printable(str(made.path)))


def check(db: Db = None, output_format: Format = "table") -> None:
    """Read the whole store and its run files, and list what is wrong, each with its fix.

    The exit status is 3 if there is an error, and 0 if there are only warnings, or nothing.
    """
    from kernwatch.workflows.maintain import check

    context = make_context(db)
    checked, path = check(context), context.store_path
    print_records([vars(finding) for finding in checked.findings], output_format, _CHECK_COLUMNS)
    if errors := [finding for finding in checked.findings if finding.severity == "error"]:
        raise JobError(
            f"The check of {path} found {count_of(len(errors), 'error')}. The first is of "
            f"{errors[0].subject}: {errors[0].problem} {errors[0].fix}"
        )
    say(
        f"{path} is intact: {count_of(checked.results, 'result')} in "
        f"{count_of(checked.runs, 'run')}, and {count_of(checked.run_files, 'run file')}."
    )


def rebuild(db: Db = None) -> None:
    """Make the store again from its run files, with its triage notes, alert ids and hidden runs.

    It works when the file is damaged or gone. The old file is kept under another name.
    """
    from kernwatch.workflows.maintain import rebuild

    if losses := rebuild(make_context(db)).losses:
        raise JobError(
            f"The store works, but lacks what is in {count_of(len(losses), 'file')}. Fix or "
            "restore what is named above, and run `kernwatch rebuild` again."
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
