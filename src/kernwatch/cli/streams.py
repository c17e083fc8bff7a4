"""stdout and stderr as UTF-8 streams whose failure stops no command.

A gate whose reader has gone, as after `| head -1`, must still reach its verdict, and a night whose
log is on a full disk must still store its run.
"""

import io
import os
import select
import sys
from typing import Any, TextIO


class _Sink(io.FileIO):
    """After a failed write it keeps the error, and discards the rest."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                while (written := super().write(data)) is None:  # A full pipe that does not block.
                    select.select([], [self], [])
                return written
            except OSError as error:
                self.error = error
        return len(data)


def replace_streams() -> None:
    sys.stdout = _replacement(sys.stdout, "surrogateescape")
    sys.stderr = _replacement(sys.stderr, "backslashreplace")


def flush_stdout() -> OSError | None:
    """Why output was lost, if it was. A reader that closed its pipe wanted no more."""
    sys.stdout.flush()
    sink = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = sink.error if isinstance(sink, _Sink) else None
    return None if isinstance(error, BrokenPipeError) else error


def _replacement(stream: TextIO | None, errors: str) -> TextIO:
    """`stream` is None if the process was started with it closed."""
    descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
    by_line = any(getattr(stream, name, False) for name in ("line_buffering", "write_through"))
    buffer = io.BufferedWriter(_Sink(descriptor, "w", closefd=False))
    return io.TextIOWrapper(buffer, "utf-8", errors, line_buffering=by_line)
