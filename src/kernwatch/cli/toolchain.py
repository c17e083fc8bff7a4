"""`kernwatch toolchain`"""

from typing import Annotated

from typer import Argument, Option, Typer

from kernwatch.cli.options import Format, Names
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.runner import toolchains

app = Typer(help="Manage the environments that backends can run in.", no_args_is_help=True)

_COLUMNS: Columns = {
    "name": lambda row: row["name"],
    "requirements": lambda row: " ".join(row["requirements"]),
    "python": lambda row: row["python"],
}


@app.command()
def create(
    name: Annotated[str, Argument(metavar="NAME", help="Its name, such as iree-3.9.")],
    requirements: Annotated[list[str], Argument(metavar="REQUIREMENT...", help="As for pip.")],
    find_links: Annotated[Names, Option(metavar="URL", help="Where pip finds nightlies.")] = None,
) -> None:
    """Make a toolchain from pip requirements, or update one."""
    say(f"Installing {' '.join(requirements)} into the toolchain {name}.")
    toolchains.create(name, requirements, find_links or ())
    say(f"Use it with --toolchain BACKEND={name}.")


@app.command("list")
def list_(output_format: Format = "table") -> None:
    """List the toolchains that kernwatch made."""
    records = [
        {"name": item.name, "requirements": list(item.requirements), "python": str(item.python)}
        for item in toolchains.list_toolchains()
    ]
    print_records(records, output_format, _COLUMNS)


@app.command()
def remove(name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Delete a toolchain that kernwatch made."""
    toolchains.remove(name)
