"""`kernwatch results`"""

from operator import itemgetter
from typing import Annotated

from typer import Option

from kernwatch.cli.options import Format, Reading, Selecting
from kernwatch.cli.output import Columns, Record, print_records, say
from kernwatch.model.metric import count_of, format_ratio, format_time, three_digits


def _against_default(row: Record) -> str | None:
    return format_ratio(row["time_us"] / row["default_us"]) if row.get("default_us") else None


def _code(row: Record) -> str:
    stats = row["codegen"] or {}
    names = {"vgprs": "registers", "spills": "spills", "matrix_instructions": "matrix"}
    return ", ".join(
        f"{stats[key]} {name}" for key, name in names.items() if stats.get(key) is not None
    )


_COLUMNS: Columns = {
    "problem": lambda row: row["problem"],
    "backend": lambda row: row["backend"],
    "variant": lambda row: row["variant"] if row["variant"] != "default" else None,
    "status": lambda row: "suspect" if row["suspect"] else row["status"],
    ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
    ">noise": lambda row: None if row["noise"] is None else f"±{row['noise']:.1%}",
    ">TFLOP/s": lambda row: row["tflops"] and three_digits(row["tflops"]),
    "against default": _against_default,
    "code": _code,
    "remark": lambda row: row["reason"] or row["suspect"] or row["note"],
}


def results(
    selecting: Selecting,
    reading: Reading,
    commit: Annotated[
        str | None,
        Option(metavar="SHA", help="A commit, a run's id or latest~N. [default: latest]"),
    ] = None,
    best: Annotated[bool, Option("--best", help="Only the fastest variant of each sweep.")] = False,
    output_format: Format = "table",
) -> None:
    """Show the results of a commit: one row for each kernel and run."""
    from kernwatch.history.results import commit_results, result_records

    runs, rows = commit_results(*reading.open(), selecting.parse(), commit, best=best)
    columns = dict(_COLUMNS)
    for name in ("run", "device"):
        if rows[name].nunique() > 1:
            columns = {name: itemgetter(name)} | columns
    print_records(result_records(rows), output_format, columns)
    if output_format == "table" and not runs.empty:
        devices = ", ".join(runs["device"].unique())
        say(f"{count_of(len(rows), 'result')} of {runs['commit'].iloc[0][:12]} on {devices}.")
