"""`kernwatch check`"""

from operator import itemgetter

from kernwatch.cli.options import Db, Format
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.errors import InputError, JobError
from kernwatch.model.metric import count_of
from kernwatch.settings import load_settings

_COLUMNS: Columns = {name: itemgetter(name) for name in ("severity", "subject", "problem", "fix")}


def check(db: Db = None, output_format: Format = "table") -> None:
    """Read the whole store and its run files, and list what is wrong, each with its fix.

    The exit status is 3 if there is an error, and 0 if there are only warnings, or nothing.
    """
    from kernwatch.store.check import check_store
    from kernwatch.store.database import Store

    store = Store(load_settings().store_path(db), may_be_damaged=True)
    if not (store.exists or store.journal_folder.is_dir()):
        raise InputError(f"There is no store at {store.path}. Give --db the store to check.")
    checked = check_store(store)
    print_records([vars(finding) for finding in checked.findings], output_format, _COLUMNS)
    if errors := [finding for finding in checked.findings if finding.severity == "error"]:
        raise JobError(
            f"The check of {store.path} found {count_of(len(errors), 'error')}. The first is of "
            f"{errors[0].subject}: {errors[0].problem} {errors[0].fix}"
        )
    say(
        f"{store.path} is sound: {count_of(checked.results, 'result')} in "
        f"{count_of(checked.runs, 'run')}, and {count_of(checked.run_files, 'run file')}."
    )
