"""`kernwatch amend`"""

from operator import itemgetter
from pathlib import Path
from typing import Annotated

from typer import Option

from kernwatch.cli.maintain import RunName
from kernwatch.cli.options import Db, Format, make_context
from kernwatch.cli.output import Columns, print_records, say

_COLUMNS: Columns = {name: itemgetter(name) for name in ("label", "before", "after")}


def amend(
    run: RunName,
    commit: Annotated[
        str | None, Option(metavar="SHA", help="The commit that it really is of.")
    ] = None,
    date: Annotated[
        str | None, Option("--date", metavar="DATE", help="Its date, in ISO 8601, or `now`.")
    ] = None,
    branch: Annotated[str | None, Option(metavar="NAME", help="Its branch.")] = None,
    project: Annotated[str | None, Option(metavar="NAME", help="Its project.")] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="Its device, of the same architecture.")
    ] = None,
    repo: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A checkout, for the commit's date and ancestors. [default: the settings' repo]",
        ),
    ] = None,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Correct a run's commit, date, branch, project or device, and show what changed.

    The run keeps its id, and its run file keeps the first labels. Amend it again to take a
    correction back.
    """
    from kernwatch.workflows.amend import Amend, amend

    done = amend(Amend(run, project, commit, branch, date, device, repo), make_context(db))
    records = done.records()
    if output_format == "table":
        records = [row for row in records if row["before"] != row["after"]]
    print_records(records, output_format, _COLUMNS)
    say(f"The run {done.run} {'is amended' if done.changed else 'already has those labels'}.")
