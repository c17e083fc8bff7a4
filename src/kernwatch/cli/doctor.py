"""`kernwatch doctor` and `kernwatch toolchain`"""

import textwrap
from dataclasses import asdict
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from kernwatch.cli.flags import Clock, Device, FindLinks, Gpus, WorkerFlags
from kernwatch.cli.options import Format, Names, make_context
from kernwatch.cli.output import Columns, print_records, printable, say
from kernwatch.errors import JobError
from kernwatch.model.selection import Selection
from kernwatch.runner import toolchains

if TYPE_CHECKING:
    from kernwatch.workflows.doctor import DoctorCheck

_INDENT = " " * 8


def doctor(
    workers: WorkerFlags,
    backend: Annotated[
        Names, Option(metavar="NAME", help="Try only these, installing them if need be.")
    ] = None,
    device: Device = None,
    gpus: Gpus = None,
    clock: Clock = None,
    measure: Annotated[
        bool, Option("--measure", help="Also test each clock and the cache flush.")
    ] = False,
    no_flush: Annotated[
        bool, Option("--no-flush", help="Switch the flush off for its test, which must then fail.")
    ] = False,
    output_format: Format = "table",
) -> None:
    """Say what this machine can build and measure, and how to fix what it cannot."""
    from kernwatch.workflows.doctor import Diagnose, diagnose

    backends = Selection.parse(backend=backend).backend
    request = Diagnose(backends, device, gpus, clock, measure, not no_flush, workers)
    checks = []
    for check in diagnose(request, make_context()):
        checks.append(check)
        if output_format == "table":
            _print(check)
    if output_format != "table":
        print_records([asdict(check) for check in checks], output_format, {})
    if failed := [check.subject for check in checks if check.state == "failed"]:
        raise JobError(f"These checks failed: {', '.join(failed)}.")


def _print(check: "DoctorCheck") -> None:
    lines = [f"{check.state:8}{check.subject:22} {check.detail}"]
    if check.log:
        lines.append(textwrap.indent(check.log.rstrip(), f"{_INDENT}| "))
    if check.fix:
        lines.append(f"{_INDENT}Fix: {check.fix}")
    print(printable("\n".join(lines)), flush=True)


toolchain = Typer(help="Manage the environments that backends can run in.", no_args_is_help=True)

_TOOLCHAIN_COLUMNS: Columns = {
    "name": itemgetter("name"),
    "requirements": lambda row: " ".join(row["requirements"]),
    "python": itemgetter("python"),
}


@toolchain.command()
def create(
    name: Annotated[str, Argument(metavar="NAME", help="Its name, such as iree-3.9.")],
    requirements: Annotated[list[str], Argument(metavar="REQUIREMENT...", help="As for pip.")],
    find_links: FindLinks = None,
) -> None:
    """Make a toolchain from pip requirements, or update one."""
    say(f"Installing {' '.join(requirements)} into the toolchain {name}.")
    toolchains.create(name, requirements, find_links or ())
    say(f"Use it with --toolchain BACKEND={name}.")


@toolchain.command("list")
def list_(output_format: Format = "table") -> None:
    """List the toolchains that kernwatch made."""
    records = [
        {"name": item.name, "requirements": list(item.requirements), "python": str(item.python)}
        for item in toolchains.list_toolchains()
    ]
    print_records(records, output_format, _TOOLCHAIN_COLUMNS)


@toolchain.command()
def remove(name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Delete a toolchain that kernwatch made."""
    toolchains.remove(name)
