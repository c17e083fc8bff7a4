"""SIGINT, SIGTERM and SIGHUP unwind the command, so that workers end and runs are stored."""

import signal

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received: list[str] = []


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which typer would answer by itself."""


def catch_signals() -> None:
    _received.clear()
    _handle(_interrupt)


def release_signals() -> None:
    _handle(signal.SIG_DFL)


def raise_if_interrupted() -> None:
    """For code that catches any error: DuckDB turns a signal in a query into a RuntimeError."""
    if _received:
        raise Interrupted(_received[0])


def _handle(handler: "signal._HANDLER") -> None:
    for number in _STOPPING:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def _interrupt(number: int, _frame: object) -> None:
    # The same signal again ends the process at once; the journal then holds what was measured.
    signal.signal(number, signal.SIG_DFL)
    _received.append(signal.Signals(number).name)
    if len(_received) == 1:  # systemd sends SIGHUP right after SIGTERM.
        raise_if_interrupted()
