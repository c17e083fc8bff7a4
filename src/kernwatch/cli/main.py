"""The entry point: the list of commands, and the one place where errors are printed."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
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
from kernwatch.cli.output import say
from kernwatch.errors import JobError, KernwatchError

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


class _Interrupted(BaseException):
    """Not a KeyboardInterrupt, which typer would answer by itself."""


def _interrupt(number: int, _frame: object) -> None:
    # A second signal ends the process at once; the journal then holds what was measured.
    signal.signal(number, signal.SIG_DFL)
    raise _Interrupted(signal.Signals(number).name)


def main(arguments: Sequence[str] | None = None) -> None:
    # At the default of 700, collecting garbage takes a quarter of a short command's time.
    gc.set_threshold(50_000)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        app(args=arguments, prog_name="kernwatch")
    except KernwatchError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_status)
    except _Interrupted as error:
        say(f"Stopped by {error}.")
        sys.exit(JobError.exit_status)
    except BrokenPipeError:  # As in `kernwatch problems | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"Error: {error}. Check the path, its permissions and the free space.")
        sys.exit(JobError.exit_status)
