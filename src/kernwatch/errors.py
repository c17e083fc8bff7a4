"""Errors that the user can act on. The CLI prints them without a traceback."""

import difflib
from collections.abc import Iterable


class KernwatchError(Exception):
    """An expected failure, whose message names the cause and the fix."""

    exit_status = 3


class InputError(KernwatchError):
    """Bad input or usage."""

    exit_status = 2


class NotFoundError(InputError):
    """A valid question about something that the store does not have."""


class JobError(KernwatchError):
    """The input was fine, but the job could not be done."""


class InputWarning(UserWarning):
    """Part of an input is not used, and no result depends on it. The CLI prints each once."""


def unknown(
    kind: str, name: str, known: Iterable[str], *, error: type[InputError] = InputError
) -> InputError:
    """The error for a name that is not among `known`, offering the nearest ones."""
    choices, name = sorted(set(known)), name[:200]
    if not choices:
        return error(f"Unknown {kind} {name!r}: there is none yet.")
    if len(choices) <= 20:
        return error(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    nearest = difflib.get_close_matches(name, choices, n=3, cutoff=0)
    return error(f"Unknown {kind} {name!r}. The nearest are: {', '.join(nearest)}.")
