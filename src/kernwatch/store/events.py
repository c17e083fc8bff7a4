"""All that is not a result: decisions, confirmations, notifications and hidden runs."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import pandas as pd

from kernwatch.errors import JobError
from kernwatch.files import sync
from kernwatch.formats.records import from_record
from kernwatch.model.alert import Anchor, Assignment, Bisected, Confirmation, Triage
from kernwatch.model.kernel import digest
from kernwatch.model.run import now
from kernwatch.store import format1_alerts, logbook
from kernwatch.store.commits import from_timestamp
from kernwatch.store.database import Connection, Store, fair_lock
from kernwatch.store.logbook import Event, Fact, Hiding, Notification, add_events, event_of

REPLACED_BY = "replaced_by"
_SENDING_LOCK_SECONDS = 300.0
_OPEN, _SENT = ".open", ".sent"
_Said = TypeVar("_Said", Assignment, Bisected)


def _record(store: Store, facts: Iterable[Fact]) -> int:
    with store.write() as connection:
        return sum(event.kind != "anchor" for event in add_events(connection, map(event_of, facts)))


def adopt_decisions(store: Store, folder: Path) -> tuple[Counter[str], list[str]]:
    """From another store's logbook. Returns how many of each kind were new, and damaged lines."""
    found = logbook.read_events(folder)
    # Format 1's findings of noise count from a run's key, which means another run in this store.
    events = (
        e
        for e in found.rows
        if e.kind != "confirmation" or e.body["cause"] != "noise" or "last_part" in e.body
    )
    with store.write() as connection:
        gained = Counter(event.kind for event in add_events(connection, events))
        format1_alerts.add_from_logbook(connection, folder)
    return gained, found.damaged


def read_triage(connection: Connection) -> list[Triage]:
    """The oldest first."""
    rows = connection.execute("FROM triage").fetchall()
    return [Triage(alert, from_timestamp(time), *rest) for alert, time, *rest in rows]


def add_triage(store: Store, decisions: Iterable[Triage], anchors: Iterable[Anchor] = ()) -> int:
    """Returns how many were new, so that restoring a backup twice changes nothing."""
    return _record(store, [*decisions, *anchors])


def add_fact(store: Store, fact: Assignment | Bisected, anchor: Anchor) -> None:
    _record(store, [fact, anchor])


def read_assignments(connection: Connection) -> list[Assignment]:
    return _read_facts(connection, "assignment", Assignment)


def read_bisections(connection: Connection) -> list[Bisected]:
    return _read_facts(connection, "bisection", Bisected)


def _read_facts(connection: Connection, kind: str, cls: type[_Said]) -> list[_Said]:
    """In the order of the view `triage`."""
    query = """SELECT subject, time, body FROM events WHERE kind = ?
               ORDER BY epoch(time) <= epoch(now()) + 86400, time, id"""
    return [
        from_record(cls, json.loads(body) | {"alert": alert, "time": from_timestamp(time)})
        for alert, time, body in connection.execute(query, [kind]).fetchall()
    ]


def read_confirmations(connection: Connection) -> list[Confirmation]:
    """The oldest first."""
    return [Confirmation(*row) for row in connection.execute("FROM confirmations").fetchall()]


def add_confirmation(store: Store, confirmation: Confirmation, anchor: Anchor) -> None:
    with store.write() as connection:
        event = portable(event_of(confirmation), read_first_parts(connection))
        add_events(connection, [event, event_of(anchor)])


def read_first_parts(connection: Connection) -> dict[int, str]:
    """By each run's key."""
    query = "SELECT run_key, arg_min(part, rowid) FROM stated_labels GROUP BY run_key"
    return dict(connection.execute(query).fetchall())


def portable(confirmation: Event, first_parts: Mapping[int, str]) -> Event:
    """It names its last run too, whose key means nothing in another store."""
    if part := first_parts.get(confirmation.body["last_run_key"]):
        return replace(confirmation, body={"last_part": part} | confirmation.body).sealed()
    return confirmation


def read_hidden_runs(connection: Connection) -> pd.DataFrame:
    """As `read_runs`, with `hidden_at` and `hidden_reason`."""
    query = "FROM all_runs WHERE hidden_at IS NOT NULL ORDER BY project, position, date, run_key"
    return connection.execute(query).df()


def read_hidden_names(connection: Connection) -> set[str]:
    return {run for (run,) in connection.execute("SELECT run FROM hidden_runs").fetchall()}


def set_hidden(store: Store, run: str, *, hidden: bool, reason: str = "") -> None:
    with store.write() as connection:
        add_events(connection, [event_of(_hiding(connection, run, hidden, reason))])


def replaced_event(connection: Connection, run: str, reason: str, by: list[str]) -> Event:
    """It hides the run, and names those that have its rows now."""
    event = event_of(_hiding(connection, run, True, reason))
    body = event.body | {REPLACED_BY: by}
    return replace(event, id=digest(event.time, event.kind, run, body), body=body)


def _hiding(connection: Connection, run: str, hidden: bool, reason: str) -> Hiding:
    query = "SELECT max(time) FROM hiding WHERE run = ?"
    ((last,),) = connection.execute(query, [run]).fetchall()
    return Hiding(run, logbook.after(now(), last and from_timestamp(last)), hidden, reason)


def lock_sending(store: Store) -> AbstractContextManager[None]:
    """Not the store's own lock: a slow webhook must hold up no reader and no collector."""
    return fair_lock(Path(f"{store.path}.notify"), write=True, seconds=_SENDING_LOCK_SECONDS)


@contextmanager
def sending(store: Store, channel: str, alerts: Iterable[str]) -> Iterator[None]:
    """The alerts count as sent unless the block raises.

    A message that has gone out must be recorded even if the disk is full. So each alert first gets
    a receipt, an empty file that is made before the sending and only renamed after it. Receipts
    count as sent until the store has them.
    """
    folder = _receipt_folder(store)
    receipts = [folder / f"{channel}.{alert}{_OPEN}" for alert in alerts]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for receipt in receipts:
                receipt.touch()
        except OSError as error:
            raise JobError(
                f"Cannot record a message in {folder}: {error.strerror}. So it was not sent."
            ) from error
        yield
        for receipt in receipts:
            receipt.rename(receipt.with_suffix(_SENT))
        sync(folder)
    finally:
        for receipt in folder.glob(f"{channel}.*{_OPEN}"):
            receipt.unlink()


def read_receipts(store: Store, channel: str) -> set[str]:
    """The alerts that were sent, though the store does not say so yet."""
    return set(_receipts(store, channel))


def _receipt_folder(store: Store) -> Path:
    return store.journal_folder / ".receipts"


def _receipts(store: Store, channel: str) -> dict[str, Path]:
    files = _receipt_folder(store).glob(f"{channel}.*{_SENT}")
    return {file.stem.removeprefix(f"{channel}."): file for file in files}


def read_notifications(connection: Connection) -> list[Notification]:
    rows = connection.execute("FROM notifications").fetchall()
    return [Notification(channel, alert, from_timestamp(time)) for channel, alert, time in rows]


def add_sent(store: Store, channel: str, anchors: Sequence[Anchor]) -> None:
    """It takes the place of their receipts."""
    sent = (Notification(channel, anchor.alert, anchor.time) for anchor in anchors)
    _record(store, [*sent, *anchors])
    for receipt in _receipts(store, channel).values():
        receipt.unlink()
