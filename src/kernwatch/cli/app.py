"""The list of commands. A command's module is imported only when that command is asked for."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup


class Command(NamedTuple):
    # `module:name` under `kernwatch.cli`: a function, or a `Typer` of subcommands.
    source: str
    summary: str


COMMANDS: dict[str, dict[str, Command]] = {
    "Measure": {
        "problems": Command("collect:problems", "List the problems that a selection holds."),
        "collect": Command("collect:collect", "Build, check and time kernels, and store them."),
        "build": Command("collect:build", "Build kernels without a GPU."),
        "measure": Command("collect:measure", "Check and time a built folder into a run file."),
        "backfill": Command(
            "collect:backfill", "Collect with other releases of IREE, Triton or torch."
        ),
        "workload": Command("workloads:workload", "Track a model, and see what it costs."),
        "pin": Command("pins:pin", "Track a sweep's winners beside the default."),
        "toolchain": Command("doctor:toolchain", "Manage the environments that backends run in."),
        "doctor": Command("doctor:doctor", "Say what this machine can build and measure."),
    },
    "Inspect": {
        "runs": Command("inspect:runs", "List the stored runs."),
        "results": Command("inspect:results", "Show the results of a commit."),
        "compare": Command("compare:compare", "Compare two commits, or two result files."),
        "ab": Command("ab:ab", "Compare two set-ups here and now, with no store."),
        "alerts": Command("alerts:alerts", "List the alerts, or show one."),
        "report": Command("report:report", "Report on the week, or another period."),
        "roofline": Command("inspect:roofline", "Draw a roofline."),
        "detect": Command("inspect:detect", "Find the changes in a history of times."),
        "dashboard": Command("share:dashboard", "Serve the pages and their JSON."),
    },
    "Investigate": {
        "confirm": Command("investigate:confirm", "Time an alert's old and new binary in turns."),
        "diff": Command("investigate:diff", "Show how a kernel's assembly changed."),
        "bisect": Command(
            "investigate:bisect", "Find the release or commit that changed a kernel."
        ),
        "triage": Command("alerts:triage", "Record a decision about an alert."),
    },
    "Share": {
        "import": Command("share:import_", "Store run files and other tools' results."),
        "export": Command("share:export", "Write the stored results out."),
        "publish": Command("share:publish", "Upload a run and its report to a folder or bucket."),
        "notify": Command("share:notify", "Post the new alerts to Slack or another webhook."),
        "comment": Command("share:comment", "Put a comparison on its pull request."),
    },
    "Maintain": {
        "backup": Command("maintain:backup", "Copy the store and its run files."),
        "check": Command("maintain:check", "List what is wrong with the store and its run files."),
        "rebuild": Command("maintain:rebuild", "Make the store again from its run files."),
        "restore": Command("maintain:restore", "Put a backup back, with what came after it."),
        "amend": Command("amend:amend", "Correct a run's commit, date or other labels."),
        "hide": Command("maintain:hide", "Take a bad run out of results, alerts and pages."),
        "unhide": Command("maintain:unhide", "Bring a hidden run back."),
    },
}
_BY_NAME = {name: command for group in COMMANDS.values() for name, command in group.items()}


class _LazyCommands(Mapping[str, Any]):
    def __iter__(self) -> Iterator[str]:
        return iter(_BY_NAME)

    def __len__(self) -> int:
        return len(_BY_NAME)

    def get(self, name: str, default: Any = None) -> Any:
        """`Mapping.get` would take a KeyError inside the module for a missing command."""
        return self[name] if name in _BY_NAME else default

    def __getitem__(self, name: str) -> Any:
        from kernwatch.cli.options import with_groups

        source = pkgutil.resolve_name(f"kernwatch.cli.{_BY_NAME[name].source}")
        parent = typer.Typer(rich_markup_mode=None)
        if isinstance(source, typer.Typer):
            parent.add_typer(source, name=name)
        else:
            parent.command(name)(with_groups(source))
        return typer.main.get_group(parent).commands[name]


class _Root(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = _LazyCommands()  # type: ignore[assignment]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _BY_NAME))
        for heading, commands in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(n.ljust(width), c.summary) for n, c in commands.items()])


app = typer.Typer(
    name="kernwatch",
    cls=_Root,
    help="Track GPU kernel performance by commit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"kernwatch {metadata.version('kernwatch')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
