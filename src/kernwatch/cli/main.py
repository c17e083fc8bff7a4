"""The entry point, and the one place where errors are printed and become an exit status.

Python and typer end with 1 for many reasons, and here 1 means a regression. So this module needs
only the standard library, and loads the commands where their failure to load is caught too.
"""

import gc
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from kernwatch.cli.output import flush_stdout, replace_streams, say
from kernwatch.errors import InputError, InputWarning, JobError, KernwatchError
from kernwatch.runner import timings
from kernwatch.runner.progress import (
    Interrupted,
    catch_signals,
    raise_if_interrupted,
    release_signals,
)


def main(arguments: Sequence[str] | None = None, *, command: Sequence[str] = ()) -> NoReturn:
    """With no `arguments` this process is the command, and its own arguments follow `command`."""
    # At the default of 700, collecting garbage takes a quarter of a short command's time.
    gc.set_threshold(50_000)
    timings.restart()
    status = JobError.exit_status
    try:
        catch_signals()
        status = _outcome(arguments, command)
    except Interrupted as error:
        say(f"Stopped by {error}.")
    finally:
        sys.exit(status)  # Also if reporting an error fails in its turn.


def _outcome(arguments: Sequence[str] | None, command: Sequence[str]) -> int:
    try:
        if arguments is None:
            _leave_ascii_locale()
            replace_streams()
        status = _run([*command, *(sys.argv[1:] if arguments is None else arguments)])
    except BaseException as error:
        raise_if_interrupted()
        status = _report(error)
    if lost := flush_stdout():
        say(f"Error: Cannot write to stdout: {lost.strerror}. The output is not whole.")
        status = status or JobError.exit_status
    release_signals()
    raise_if_interrupted()
    return status


def _leave_ascii_locale() -> None:
    """Python would garble accented arguments and file names. It fixes their encoding at start."""
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})


def _run(arguments: list[str]) -> int:
    import typer

    from kernwatch.cli.app import app

    try:
        with _printing_input_warnings():
            app(args=arguments, prog_name="kernwatch")
    except SystemExit as stopped:
        # Typer exits while it handles a command's own `Exit`, a usage error, or something else.
        cause = stopped.__context__
        if isinstance(cause, typer.Exit) and cause.__cause__ is None:
            return cause.exit_code
        if getattr(cause, "exit_code", None) == InputError.exit_status:
            return InputError.exit_status
        raise (cause or stopped) from None
    return 0


@contextmanager
def _printing_input_warnings() -> Iterator[None]:
    say_once, usual = cache(say), warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, InputWarning):
            say_once(str(message))
        else:
            usual(message, *details, **more)

    with warnings.catch_warnings(action="always", category=InputWarning):
        warnings.showwarning = show
        yield


def _report(error: BaseException) -> int:
    if isinstance(error, KernwatchError):
        say(f"Error: {error}")
        return error.exit_status
    if isinstance(error, OSError):
        say(f"Error: {error}. Check the path, its permissions and the free space.")
    elif isinstance(error, ImportError):
        say(f"Error: {error}. Install kernwatch again: with pip, or `make install` in a checkout.")
    elif isinstance(error, MemoryError):
        say("Error: Out of memory. Select less, or give the command more.")
    else:
        say("".join(traceback.format_exception(error)).rstrip())
        say("Error: kernwatch did not expect this. Please report it, with the lines above.")
    return JobError.exit_status
