"""`kernwatch confirm`, `diff` and `bisect`"""

from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.flags import Device, FindLinks, Gpus, SeriesClock, Target, WorkerFlags
from kernwatch.cli.options import Db, Format, Names, Reading, Selecting, make_context
from kernwatch.cli.output import Columns, print_json, print_records, printable, say
from kernwatch.errors import JobError
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import format_ratio, format_time

_CONFIRM_COLUMNS: Columns = {
    "problem": itemgetter("problem"),
    "backend": itemgetter("backend"),
    "variant": lambda row: row["variant"] if row["variant"] != DEFAULT_VARIANT else None,
    ">stored base": lambda row: format_time(row["stored_base_us"]),
    ">stored head": lambda row: format_time(row["stored_head_us"]),
    ">old now": lambda row: row["base_us"] and format_time(row["base_us"]),
    ">new now": lambda row: row["head_us"] and format_time(row["head_us"]),
    ">interleaved": lambda row: row["ratio"] and format_ratio(row["ratio"]),
    "cause": itemgetter("cause"),
}


def confirm(
    alert_id: Annotated[str, Argument(metavar="ALERT", help="Its id, or the start of it.")],
    selecting: Selecting,
    workers: WorkerFlags,
    worst: Annotated[
        int, Option(metavar="N", min=1, help="How many of its worst kernels to run.")
    ] = 3,
    gpus: Annotated[
        str | None, Option(metavar="LIST", help="The GPUs to choose among. [default: all]")
    ] = None,
    clock: SeriesClock = None,
    old_toolchain: Annotated[
        str | None,
        Option(metavar="NAME", help="The old side's toolchain: a name, a release or a path."),
    ] = None,
    find_links: Annotated[
        Names, Option(metavar="URL", help="Where pip finds the nightly that an old binary needs.")
    ] = None,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Interleave an alert's old and new binaries, to find its cause: code, machine or noise.

    It takes the card that measured the alert, or else another of its model.
    """
    from kernwatch.workflows import confirm as workflow

    context = make_context(db)
    request = workflow.Confirm(
        alert_id,
        selecting.parse(context),
        worst,
        gpus,
        clock,
        workers,
        old_toolchain,
        find_links or (),
    )
    result = workflow.confirm(request, context)
    record = result.record(context.settings)
    if output_format == "json":
        print_json(record)
    else:
        print_records(record["kernels"], output_format, _CONFIRM_COLUMNS)
    if output_format == "table":
        print(printable(f"\n{result.summary()}\n{record['url']}"))
    else:
        say(result.summary())
    if result.cause == "unknown":
        raise JobError("The alert's cause is still unknown; the lines above say why.")


def diff(
    first: Annotated[
        str, Argument(metavar="ALERT|BASE", help="An alert's id; or a commit, a run or latest~N.")
    ],
    selecting: Selecting,
    reading: Reading,
    head: Annotated[str | None, Argument(metavar="[HEAD]", help="The other commit.")] = None,
    bundle: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a zip to attach to a compiler bug, and print no diff."),
    ] = None,
) -> None:
    """Show how a kernel's assembly changed: in an alert, or between two commits.

    It takes the worst kernel in the selection. For one with no assembly, it shows its files' diff.
    """
    from kernwatch.workflows.diff import Diff, diff

    context = make_context(reading.db)
    request = Diff(first, head, reading.scope(context.settings), selecting.parse(context), bundle)
    print(printable(diff(request, context) or ""), end="")


@dataclass(frozen=True)
class BisectFlags:
    find_links: FindLinks = None
    repo: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Bisect this checkout's commits, each with its own kernel file."
        ),
    ] = None
    build_command: Annotated[
        str | None,
        Option(metavar="COMMAND", help="Builds a commit and installs it with pip; needs --repo."),
    ] = None
    build_timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.001, help="For the build command.")
    ] = 4 * 3600
    revisions: Annotated[
        list[str] | None,
        Argument(
            metavar="[OLD NEW]",
            help="Two releases or commits, or a list of releases; --backend says whose.",
        ),
    ] = None
    alert: Annotated[
        str | None,
        Option(metavar="ID", help="Take the range and kernel from it, and write the result on it."),
    ] = None
    codegen: Annotated[
        str | None,
        Option(metavar="STAT", help="Bisect on a statistic of the code, such as spills: no GPU."),
    ] = None
    spec: Annotated[
        Names, Option(metavar="[NAME=]FILE", help="Bisect the kernel with this tuning spec.")
    ] = None
    target: Target = None
    device: Device = None
    gpus: Gpus = None
    clock: SeriesClock = None
    fewest_builds: Annotated[
        bool, Option("--fewest-builds", help="Build fewer revisions, and time more of them.")
    ] = False
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.001, help="For each compile, first call and timing.")
    ] = 300
    restart: Annotated[bool, Option("--restart", help="Forget an unfinished attempt.")] = False


def bisect(
    selecting: Selecting, flags: BisectFlags, output_format: Format = "table", db: Db = None
) -> None:
    """Find the release or commit that changed one kernel. The same command again resumes it."""
    from kernwatch.workflows import bisect as workflow
    from kernwatch.workflows.bisect.state import bisect_record, value_text

    context = make_context(db)
    request = workflow.Bisect(selection=selecting.parse(context), **vars(flags))
    record = bisect_record(workflow.bisect(request, context))
    if output_format == "json":
        print_json(record)
        return
    columns: Columns = {
        "revision": lambda row: row["revision"][: 12 if row["revision"] == row["commit"] else None],
        "code": lambda row: (row["code_hash"] or "")[:8],
        "like": itemgetter("side"),
        ">value": lambda row: None if row["value"] is None else value_text(row["value"]),
        ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
        "remark": lambda row: (row["remark"] or "").partition("\n")[0][:100],
    }
    print_records(record["steps"], output_format, columns)
    if output_format == "csv":
        say(record["summary"])
        return
    print(f"\n{printable(record['summary'])}")
    timed = f", and timed {record['binaries_timed']:,} binaries" * bool(record["binaries_timed"])
    say(f"Built {len(record['steps']):,} of {record['revisions']:,} revisions{timed}.")
