"""`confirm_suspects` with the command line's context."""

from typing import Any

from kernwatch.cli.options import make_context
from kernwatch.workflows import confirm


def confirm_suspects(*arguments: Any) -> None:
    confirm.confirm_suspects(*arguments, context=make_context())  # type: ignore[misc]
