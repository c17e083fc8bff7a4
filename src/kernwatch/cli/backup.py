"""`kernwatch backup`"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from kernwatch.cli.options import Db, open_store
from kernwatch.cli.output import printable, say
from kernwatch.model.metric import count_of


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
    from kernwatch.store.check import back_up

    made = back_up(open_store(db), Path(destination), as_folder=destination.endswith("/"))
    say(
        f"Backed up {count_of(made.results, 'result')} in {count_of(made.runs, 'run')}, with "
        f"{count_of(made.run_files, 'run file')} in {made.journal_folder}."
    )
    print(printable(str(made.path)))
