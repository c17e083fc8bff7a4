"""`kernwatch runs`"""

from typing import Annotated

from typer import Option

from kernwatch.cli.options import Format, Reading
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.model.metric import count_of

_COLUMNS: Columns = {
    "run": lambda row: row["run"],
    "date (UTC)": lambda row: row["date"][:16].replace("T", " "),
    "project": lambda row: row["project"],
    "branch": lambda row: row["branch"],
    "commit": lambda row: row["commit"][:12],
    "device": lambda row: row["device"],
    "kind": lambda row: row["kind"],
    "state": lambda row: row["state"],
    ">kernels": lambda row: row["kernels"],
    ">ok": lambda row: row["ok"] if row["kind"] != "built" else None,
    ">failed": lambda row: row["failed"],
    "hidden because": lambda row: row.get("hidden_reason"),
}


def runs(
    reading: Reading,
    hidden: Annotated[bool, Option("--hidden", help="List the hidden runs instead.")] = False,
    output_format: Format = "table",
) -> None:
    """List the stored runs, in the order of history."""
    from kernwatch.history.runs import RUN_KEYS, list_runs
    from kernwatch.report.records import to_records
    from kernwatch.workflows.hiding import HIDDEN_KEYS, list_hidden

    store, scope = reading.open()
    others = list_hidden(store, scope)
    listed = others[[*RUN_KEYS, *HIDDEN_KEYS]] if hidden else list_runs(store, scope)[[*RUN_KEYS]]
    print_records(to_records(listed), output_format, _COLUMNS)
    if hidden and others.empty:
        say("No run is hidden.")
    elif len(others) and not hidden:
        say(f"Left out: {count_of(len(others), 'hidden run')}, which --hidden lists.")
