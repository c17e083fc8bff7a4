"""A link's `as_of`: which results the store had, and a trace of what a link cannot pin."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from kernwatch.errors import InputError, NotFoundError
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import digest
from kernwatch.settings import Settings
from kernwatch.store.database import Connection, Store
from kernwatch.store.past import EVENT_GROUPS, last_start, read_event_ids, read_mark, store_at

AS_OF = "as_of"
_UNPINNED = (*EVENT_GROUPS, "settings")
_DIGITS = 3
_FORM = re.compile("([0-9a-f]{8})(?:-([0-9a-f]{12})(?:-([0-9a-f]{8}))?)?")


@dataclass(frozen=True)
class AsOf:
    # As `store.past` has it.
    mark: str
    # A short hash for each of `_UNPINNED`.
    traces: str = ""
    # Only where the answer depends on the time, as an overdue collector does.
    time: datetime | None = None

    def __str__(self) -> str:
        time = f"{int(self.time.timestamp()):08x}" if self.time else ""
        return "-".join(filter(None, [self.mark, self.traces, time]))

    @classmethod
    def parse(cls, text: str) -> "AsOf":
        if not (found := _FORM.fullmatch(text)):
            raise InputError(
                f"{AS_OF}={text[:40]} is cut short or mistyped. Copy the whole link, or leave that "
                "part out for the present view."
            )
        time = datetime.fromtimestamp(int(found[3], 16), UTC) if found[3] else None
        return cls(found[1], found[2] or "", time)

    def with_time(self, store: Store, time: datetime | None = None) -> "AsOf":
        return replace(self, time=store.clock or time or datetime.now(UTC))

    def changed_in(self, now: "AsOf") -> list[str]:
        """Of `_UNPINNED`."""
        old, new = (re.findall("." * _DIGITS, own.traces) for own in (self, now))
        return [
            name for name, *sides in zip(_UNPINNED, old, new, strict=False) if len({*sides}) > 1
        ]


def read_as_of(connection: Connection, settings: Settings) -> AsOf:
    rules = vars(settings.alerts) | {"mute": settings.alerts.muted_patterns}
    traces = [*(digest(read_event_ids(connection, name)) for name in EVENT_GROUPS), digest(rules)]
    return AsOf(read_mark(connection), "".join(trace[:_DIGITS] for trace in traces))


def load_as_of(store: Store, settings: Settings) -> AsOf:
    with store.read() as connection:
        return read_as_of(connection, settings)


def as_of_alerts(
    store: Store, alerts: Iterable[Alert], settings: Settings, time: datetime | None = None
) -> AsOf:
    as_of = load_as_of(store, settings)
    return as_of.with_time(store, time) if any(alert.kind == "stale" for alert in alerts) else as_of


def open_as_of(store: Store, as_of: AsOf) -> Store:
    """With no time in the link, the clock stops at its last run."""
    if (past := store_at(Store(store.path), as_of.mark)) is None:
        raise NotFoundError(
            "This store never had exactly the runs that the link was made from: it is another "
            "store, or has lost or merged some."
        )
    past.clock = as_of.time or last_start(past)
    return past
