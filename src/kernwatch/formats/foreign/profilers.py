"""What the readers of kernel libraries' profilers share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from kernwatch.formats.foreign.sheet import OmittedError, Row, Sheet
from kernwatch.formats.problem_lists.listed import Unstated
from kernwatch.formats.table import split_lines

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def plain(text: str) -> str:
    return _COLOUR.sub("", text).replace("\N{NO-BREAK SPACE}", " ")


def plain_lines(text: str) -> list[tuple[int, str]]:
    return list(enumerate(split_lines(plain(text)), 1))


def own_backend(sheet: Sheet, library: str) -> str:
    """A profiler runs only its library, whatever the file's name says."""
    sheet.used.add("backend")
    return sheet.hints.backend or library


@contextmanager
def omitting_unstated() -> Iterator[None]:
    """A profiler sweeps every kernel that was built, also of types that no problem has."""
    try:
        yield
    except Unstated as error:
        raise OmittedError(str(error).rstrip(".")) from None


def as_wrong(row: Row, reason: str) -> Row:
    return row._replace(status="wrong", reason=reason, time_us=None, printed=row.time_us)
