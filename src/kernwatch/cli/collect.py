"""The commands that build and measure: `problems`, `collect`, `build`, `measure` and `backfill`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernwatch.cli.flags import (
    BuildFlags,
    Clock,
    ClusterFlags,
    Device,
    FindLinks,
    Gpus,
    MeasureFlags,
    NightFlags,
    Target,
    WorkerFlags,
)
from kernwatch.cli.options import Db, Format, Naming, Selecting, make_context
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.errors import JobError
from kernwatch.model.metric import count_of, format_bytes, three_digits
from kernwatch.model.selection import Selection
from kernwatch.model.workload import format_calls
from kernwatch.report.run_summary import failure_text
from kernwatch.secrecy import redact
from kernwatch.workflows.options import CONFIRM_SECONDS

_PROBLEM_COLUMNS: Columns = {
    "problem": lambda row: row["problem"],
    ">calls": lambda row: row.get("calls") and format_calls(row["calls"]),
    ">GFLOP": lambda row: row["flops"] and three_digits(row["flops"] / 1e9),
    ">data": lambda row: row["bytes"] and format_bytes(row["bytes"]),
    "tags": lambda row: ", ".join(row["tags"]),
}


def problems(selecting: Selecting, db: Db = None, output_format: Format = "table") -> None:
    """List problems; with no selection, those of the nightly suite."""
    from kernwatch.formats.problem_lists.shapes import SHAPES
    from kernwatch.formats.suites import named_calls, suite_names
    from kernwatch.formats.workloads import about_list, load_problem_list
    from kernwatch.workflows.jobs import selected_problems

    selection = selecting.parse(context := make_context(db))
    chosen, calls, records = selected_problems(selection, context), named_calls(selection), []
    listed = load_problem_list(selection.problems, selection.step) if selection.problems else None
    counted = all(own.per for own in selection.workloads) and (not listed or listed.counted)
    # In a CSV that is read back, the rows of a list of shapes would pass for counts.
    has_calls = calls and (counted or output_format == "json")
    for problem, tags in chosen.items():
        own = problem.record()
        record = own.columns() | {"tags": list(tags), "flops": own.flops, "bytes": own.bytes}
        if output_format == "json":
            record |= {"family": own.family, "params": own.params}
        records.append(record | ({"calls": calls.get(own.id)} if has_calls else {}))
    if selection.problems and listed and (listed.counted or listed.source != SHAPES):
        say(about_list(selection.problems, listed))
    print_records(records, output_format, _PROBLEM_COLUMNS)
    if output_format == "table" and not has_calls:
        say(f"{count_of(len(records), 'problem')}. The suites are {', '.join(suite_names())}.")


def collect(
    selecting: Selecting,
    naming: Naming,
    building: BuildFlags,
    measuring: MeasureFlags,
    workers: WorkerFlags,
    night: NightFlags,
    cluster: ClusterFlags,
    device: Device = None,
    changed_since: Annotated[
        str | None,
        Option(metavar="BASE", help="Time only the kernels whose code or runtime has changed."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also add the run to this run file, or write it as a .csv."),
    ] = None,
    confirm_seconds: Annotated[
        float,
        Option(metavar="SECONDS", help="For confirming new slowdowns; 0 turns that off."),
    ] = CONFIRM_SECONDS,
    db: Db = None,
) -> None:
    """Build, check and time kernels, store the results, and confirm new slowdowns.

    With --update-iree, --time-budget, --publish and --notify it is a complete nightly job. In
    GitHub Actions it takes the commit, branch and pull request from the event.
    """
    from kernwatch.runner.measure.spares import Spares
    from kernwatch.workflows.jobs import open_spares

    context, on_gpu_here = make_context(db), device != "cpu" and not cluster.scheduler
    backends = Selection.parse(backend=selecting.backend).backend
    with (
        open_spares(backends, measuring.gpus, workers, context)
        if on_gpu_here
        else Spares() as spares
    ):
        # These take a second, in which the spares import torch.
        from kernwatch.workflows import collect as workflow
        from kernwatch.workflows.night import notifying_of_failure

        with notifying_of_failure(night, context):
            selection = selecting.parse(context)
        request = workflow.Collect(
            selection=selection,
            **vars(naming),
            building=building,
            workers=workers,
            origin=_command_line(),
            device=device,
            measuring=measuring,
            night=night,
            cluster=cluster,
            changed_since=changed_since,
            output=output,
            confirm_seconds=confirm_seconds,
        )
        collected = workflow.collect(request, context, spares)
    if collected.error:
        raise JobError(collected.error)


def build(
    target: Annotated[
        str, Option(metavar="ARCH", help="What to build for: gfx942, gfx90a, sm_90, cpu.")
    ],
    selecting: Selecting,
    naming: Naming,
    building: BuildFlags,
    workers: WorkerFlags,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also write a folder for `kernwatch measure`.")
    ] = None,
    db: Db = None,
) -> None:
    """Build kernels without a GPU, and store their code's hash and statistics."""
    from kernwatch.workflows import build as workflow

    context = make_context(db)
    request = workflow.BuildRequest(
        selection=selecting.parse(context),
        **vars(naming),
        building=building,
        workers=workers,
        origin=_command_line(),
        target=target,
        out=out,
    )
    run = workflow.build(request, context)
    if run is None:
        say("These kernels have nothing to compile, so nothing was stored.")
        return
    say(f"Stored in {context.store_path}.")
    if run.failed:
        raise JobError(failure_text(run))


def measure(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `kernwatch build --out` wrote.")],
    output: Annotated[
        Path, Option(metavar="FILE", help="The run file. One that exists is added to.")
    ],
    measuring: MeasureFlags,
    workers: WorkerFlags,
) -> None:
    """Check and time a built folder into a run file. Needs no compiler and no store."""
    from kernwatch.workflows import measure as workflow

    request = workflow.MeasureRequest(
        folder=folder, output=output, measuring=measuring, workers=workers, origin=_command_line()
    )
    last = workflow.measure(request, make_context())[-1]
    if last.failed:
        raise JobError(failure_text(last))
    say(f"Wrote {output}; store it with `kernwatch import {output}`.")


def backfill(
    releases: Annotated[
        list[str],
        Argument(metavar="RELEASE...", help="Such as 3.9.0, 3.10.0rc20251201 or triton=3.5.1."),
    ],
    selecting: Selecting,
    naming: Naming,
    building: BuildFlags,
    workers: WorkerFlags,
    target: Target = None,
    device: Device = None,
    gpus: Gpus = None,
    clock: Clock = None,
    find_links: FindLinks = None,
    again: Annotated[bool, Option("--again", help="Do not skip what is stored.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also write DIR/RELEASE for `kernwatch measure`."),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Also add the runs to this run file.")
    ] = None,
    db: Db = None,
) -> None:
    """Collect with other releases of IREE, Triton or torch, each as a commit of its own.

    They are IREE's, unless their names or --backend say otherwise.
    """
    from kernwatch.workflows import backfill as workflow

    context = make_context(db)
    request = workflow.Backfill(
        selection=selecting.parse(context),
        **vars(naming),
        building=building,
        workers=workers,
        origin=_command_line(),
        releases=[name for text in releases for name in text.split(",")],
        target=target,
        device=device,
        gpus=gpus,
        clock=clock,
        find_links=find_links or (),
        again=again,
        out=out,
        output=output,
    )
    result = workflow.backfill(request, context)
    if result.done:
        done = count_of(len(result.done), "release")
        say(f"Done with {done}, in {context.store_path}; `kernwatch alerts` compares.")
    if result.failed:
        names = ", ".join(result.failed)
        raise JobError(f"Could not collect with {names}; the reasons are printed above.")


def _command_line() -> str:
    program = Path(sys.argv[0]).name.replace("__main__.py", "kernwatch")
    return shlex.join(map(redact, [program, *sys.argv[1:]]))
