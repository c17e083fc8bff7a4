"""`kernwatch workload`"""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from kernwatch.cli.options import Db, Format, Reading, Stepping, make_context, with_groups
from kernwatch.cli.output import Columns, Record, as_they_are, print_records, say, variant_cell
from kernwatch.model.metric import count_of, format_time
from kernwatch.model.workload import ONLY_TRACKED, Workload, format_calls, per_words

workload = Typer(help="Track a model's kernels, each with its calls.", no_args_is_help=True)
_NAMED_PROBLEMS = 3
Name = Annotated[str, Argument(metavar="NAME", help="A workload's name.")]


def _collecting(name: str) -> str:
    from kernwatch.report.links import collect_workload

    return f"`{collect_workload(name)}`"


@workload.command()
@with_groups
def add(
    name: Name,
    stepping: Stepping,
    file: Annotated[
        Path | None,
        Argument(
            metavar="[FILE]", help="A trace, log, CSV or config.json; none for a built-in workload."
        ),
    ] = None,
    per: Annotated[
        str | None,
        Option(metavar="UNIT", help="What the file's calls make, such as token. [default: step]"),
    ] = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", help="How many of those the file holds. [default: a trace's, or 1]"),
    ] = None,
    db: Db = None,
) -> None:
    """Store a file's problems and calls. Every night then measures them.

    Another file under the same name makes a new version.
    """
    from kernwatch.workflows.workloads import AddWorkload, add_workload

    request = AddWorkload(name, file, per, steps, stepping.step)
    new, old = add_workload(request, make_context(db))
    for note in () if file else new.notes:
        say(note)
    calls = f", {format_calls(new.calls)} calls {per_words(new.per)}" * bool(new.per)
    say(f"{new.name} has {count_of(len(new.problems), 'problem')}{calls}.")
    if old and old.version != new.version:
        say(f"This is the version {new.version}; the one before is {old.name}@{old.version}.")
    say(f"Every night measures it, and {_collecting(new.name)} does so now.")


_LIST_COLUMNS: Columns = {
    **as_they_are("name", "version"),
    "state": lambda row: None if row["current"] else "replaced or removed",
    ">problems": lambda row: f"{row['problems']:,}",
    ">calls": lambda row: format_calls(row["calls"]),
    "per": lambda row: row["per"] or "(no counts)",
    ">of device time": lambda row: row["device_share"] and f"{row['device_share']:.0%}",
    "from": lambda row: row["source"],
    "added (UTC)": lambda row: row["time"][:16].replace("T", " "),
}


def _record(own: Workload) -> dict[str, Any]:
    keys = ("name", "version", "per", "calls", "source", "device_share", "time")
    record = {key: getattr(own, key) for key in keys}
    return record | {"workload": own.name, "problems": len(own.problems), "notes": list(own.notes)}


@workload.command("list")
def list_(
    every: Annotated[bool, Option("--all", help="Add earlier and removed versions.")] = False,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """List the stored workloads. `kernwatch problems --workload NAME` shows one's problems."""
    from kernwatch.formats.problem_lists.built_in import built_in_names
    from kernwatch.store.workloads import applying, load_versions

    versions = load_versions(make_context(db).open_store(for_reading=True))
    stored = {own.name: own for own in applying(versions)}
    shown = [own for own in versions if own.problems] if every else stored.values()
    records = [_record(own) | {"current": stored.get(own.name) == own} for own in shown]
    print_records(records, output_format, _LIST_COLUMNS)
    if others := [name for name in built_in_names() if name not in stored]:
        say(f"`kernwatch workload add NAME` adds a built-in one: {', '.join(others)}.")


@workload.command()
def remove(name: Name, db: Db = None) -> None:
    """Stop tracking a workload. Its kernels' results stay."""
    from kernwatch.workflows.workloads import remove_workload

    gone = remove_workload(name, make_context(db))
    again = shlex.quote(f"{gone.name}@{gone.version}")
    say(f"Removed {gone.name}; `kernwatch workload add {again}` brings it back.")


def _calls(row: Record) -> str:
    measured, calls = format_calls(row["calls_measured"]), format_calls(row["calls"])
    return calls if measured == calls else f"only {measured} of {calls}"


_COST_COLUMNS: Columns = {
    **as_they_are("workload", "device"),
    "commit": lambda row: row["commit"][:12],
    **as_they_are("backend"),
    "variant": variant_cell,
    ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
    "": lambda row: row["time_us"] and per_words(row["per"]),
    ">calls": _calls,
}


@workload.command()
@with_groups
def cost(
    name: Name,
    reading: Reading,
    commit: Annotated[
        str | None,
        Option(metavar="SHA", help="A commit, tag or branch. [default: the last that ran it]"),
    ] = None,
    output_format: Format = "table",
) -> None:
    """Show what a workload's kernels cost on each device and backend."""
    from kernwatch.history.runs import Scope
    from kernwatch.workflows.workloads import workload_cost

    scope = Scope(reading.project, reading.branch, reading.device)
    costs = workload_cost(name, scope, commit, make_context(reading.db))
    print_records(list(map(vars, costs)), output_format, _COST_COLUMNS)
    if not costs:
        say(f"None of its kernels has run here. {_collecting(name)} measures them.")
        return
    say(ONLY_TRACKED)
    for own in (own for own in costs if own.missing):
        more = len(own.missing) - _NAMED_PROBLEMS
        names = ", ".join(own.missing[:_NAMED_PROBLEMS]) + f" and {more:,} more" * (more > 0)
        say(f"{own.backend} on {own.device} has no time for {names}.")
