"""`kernwatch triage`"""

from operator import itemgetter
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.options import Db, Format, open_store
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.errors import InputError
from kernwatch.model.alert import TRIAGE_STATES

_COLUMNS: Columns = {
    "time (UTC)": lambda row: row["time"][:19].replace("T", " "),
    **{name: itemgetter(name) for name in ("state", "note", "link")},
}


def triage(
    alert_id: Annotated[str, Argument(metavar="ID", help="An alert's id, or the start of it.")],
    state: Annotated[
        str | None, Argument(metavar="[STATE]", help=f"One of {', '.join(TRIAGE_STATES)}.")
    ] = None,
    note: Annotated[str, Option(metavar="TEXT", help="Why.")] = "",
    link: Annotated[str, Option(metavar="URL", help="The issue or the pull request.")] = "",
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Record a decision about an alert, and show all that were made about it."""
    from kernwatch.alerts.listing import get_alert, set_triage, triage_history

    if state is None and (note or link):
        raise InputError(f"A note or link goes with a state: {', '.join(TRIAGE_STATES)}.")
    store = open_store(db, for_reading=True)
    if state is None:
        alert = get_alert(store, alert_id)
    else:
        alert = set_triage(store, alert_id, state, note, link)
    print_records([vars(item) for item in triage_history(store, alert)], output_format, _COLUMNS)
    say(f"{alert.id} is {alert.state}: {alert.title}")
