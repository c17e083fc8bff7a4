"""A store's events, on their way into an export and out of one."""

import re

from kernwatch.errors import InputError
from kernwatch.formats.store_data import COLUMN, Contents
from kernwatch.store import logbook
from kernwatch.store.commits import from_timestamp
from kernwatch.store.connecting import Connection
from kernwatch.store.events import portable, read_first_parts
from kernwatch.store.logbook import Event


def read_contents(connection: Connection) -> Contents:
    order = (
        "SELECT part, run FROM stated_labels JOIN runs USING (run_key) ORDER BY stated_labels.rowid"
    )
    shown = "SELECT run, project, branch, commit, date, device FROM run_summary WHERE kernels > 0"
    return Contents(
        run_of=dict(connection.execute(order).fetchall()),
        labels={
            run: [*labels, from_timestamp(date), device]
            for run, *labels, date, device in connection.execute(shown).fetchall()
        },
        events=[vars(event) for event in logbook.stored_events(connection)],
        first_parts=read_first_parts(connection),
    )


def add_contents(connection: Connection, contents: Contents) -> None:
    """After its runs."""
    try:
        events = [*filter(_has_safe_link, map(logbook.parse_event, contents.events))]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"Its {COLUMN} has a damaged decision or alert ({error}). Run `kernwatch check` on the "
            "store that it is from, or delete the column."
        ) from None
    here = read_first_parts(connection)
    moved = {key: part for key, part in contents.first_parts.items() if here.get(key) != part}
    logbook.add_events(
        connection, (portable(e, moved) if e.kind == "confirmation" else e for e in events)
    )


def _has_safe_link(event: Event) -> bool:
    """As `triage` requires."""
    link = event.body["link"] if event.kind == "triage" else ""
    return not link or bool(re.fullmatch(r"https?://\S+", link, re.I) and link.isprintable())
