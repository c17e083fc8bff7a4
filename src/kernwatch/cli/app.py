"""The list of commands."""

from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from kernwatch.cli import (
    alerts,
    backfill,
    backup,
    bisect,
    build,
    check,
    collect,
    comment,
    compare,
    confirm,
    dashboard,
    detect,
    diff,
    doctor,
    export,
    hide,
    import_,
    measure,
    notify,
    problems,
    publish,
    rebuild,
    results,
    roofline,
    runs,
    toolchain,
    triage,
)
from kernwatch.cli.options import with_groups

app = typer.Typer(
    name="kernwatch",
    help="Track GEMM, convolution and attention kernel performance by commit.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "problems": problems.problems,
    "collect": collect.collect,
    "build": build.build,
    "measure": measure.measure,
    "import": import_.import_,
    "runs": runs.runs,
    "results": results.results,
    "export": export.export,
    "compare": compare.compare,
    "alerts": alerts.alerts,
    "triage": triage.triage,
    "confirm": confirm.confirm,
    "diff": diff.diff,
    "detect": detect.detect,
    "roofline": roofline.roofline,
    "backfill": backfill.backfill,
    "bisect": bisect.bisect,
    "comment": comment.comment,
    "notify": notify.notify,
    "publish": publish.publish,
    "backup": backup.backup,
    "check": check.check,
    "rebuild": rebuild.rebuild,
    "hide": hide.hide,
    "unhide": hide.unhide,
    "dashboard": dashboard.dashboard,
    "doctor": doctor.doctor,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(with_groups(_command))
app.add_typer(toolchain.app, name="toolchain")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernwatch {metadata.version('kernwatch')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
