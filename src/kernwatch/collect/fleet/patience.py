"""Waiting for workers, which a batch system starts when it pleases."""

import time
from collections.abc import Callable

from kernwatch.errors import JobError
from kernwatch.model.units import format_duration


class Patience:
    """Bounds each spell in which there is no worker to go on with."""

    def __init__(
        self,
        wanted: str,
        seconds: float,
        explain: Callable[[], tuple[bool, str]],
        say: Callable[[str], None],
    ) -> None:
        self._wanted, self._seconds, self._explain, self._say = wanted, seconds, explain, say
        self._deadline: float | None = None

    def is_met(self, found: bool) -> bool:
        """Gives `found`, or raises if it has been false for too long."""
        if found:
            self._deadline = None
            return True
        hopeless, advice = self._explain()
        limit = format_duration(self._seconds)
        if hopeless:
            raise JobError(f"No worker is fit for this run. {advice}")
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
            self._say(f"Waiting up to {limit} for {self._wanted}.")
        elif time.monotonic() > self._deadline:
            raise JobError(f"Waited {limit} in vain for {self._wanted}. {advice}")
        return False
