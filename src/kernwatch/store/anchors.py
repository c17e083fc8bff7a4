"""Anchors: each alert as it was first shown, and as it was when a person or a webhook saw it.

An anchor is an event of its own, with the id and the time of the decision, confirmation or
notification that it belongs to. So that one is the same event with or without it.
"""

import base64
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from kernwatch.errors import InputError
from kernwatch.formats.records import from_json, to_json
from kernwatch.model.alert import CAUSES, KINDS, VERDICTS, Alert, Anchor, AnchorKernel
from kernwatch.model.run import parse_date
from kernwatch.store.commits import from_timestamp
from kernwatch.store.connecting import Connection
from kernwatch.store.logbook import add_events, event_of

_MAX_BYTES = 1 << 26
_ID = re.compile("[0-9a-f]+")


@dataclass
class _Body:
    shown: Alert
    last_run: str
    kernels: str


def pack(kernels: Iterable[AnchorKernel]) -> str:
    """Every command reads the events, so years of kernels must take little room in them."""
    return base64.b64encode(zlib.compress(to_json(list(kernels)))).decode()


def unpack(anchor: Anchor) -> list[AnchorKernel]:
    """Unreadable kernels count as none, which covers nothing."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(anchor.kernels), _MAX_BYTES)
        kernels = from_json(list[AnchorKernel], text)
    except (ValueError, zlib.error):
        return []
    return [one for one in kernels if _is_positive(one.base_us) and _is_positive(one.head_us)]


def _is_positive(value: float | None) -> bool:
    """And of a size whose ratios are finite."""
    return value is None or 1e-100 < value < 1e100


def read_anchors(connection: Connection) -> list[Anchor]:
    """The oldest first. An import may bring any, so one that kernwatch cannot show is left out."""
    query = "SELECT subject, time, body FROM events WHERE kind = 'anchor' ORDER BY time, id"
    anchors = []
    for name, time, text in connection.execute(query).fetchall():
        with suppress(ValueError, RecursionError, InputError):
            body = from_json(_Body, text)
            shown = _checked(body.shown, name)
            anchors.append(Anchor(name, from_timestamp(time), shown, body.last_run, body.kernels))
    return anchors


def _checked(alert: Alert, name: str) -> Alert:
    """Its state, note and link are only ever a decision's."""
    is_known = alert.kind in KINDS and alert.cause in CAUSES and alert.verdict in ("", *VERDICTS)
    if not (is_known and _ID.fullmatch(name) and _is_positive(alert.ratio)):
        raise ValueError("it is not an alert")
    return replace(alert, date=parse_date(alert.date), state="open", note="", link="")


def add_anchors(connection: Connection, anchors: Iterable[Anchor]) -> None:
    add_events(connection, map(event_of, anchors))


def read_unanchored(connection: Connection) -> list[tuple[str, datetime]]:
    """The id and time of each fact about an alert that came without its anchor."""
    return connection.execute(
        """SELECT subject, time FROM events WHERE kind IN ('triage', 'confirmation', 'notification')
           EXCEPT SELECT subject, time FROM events WHERE kind = 'anchor' ORDER BY ALL"""
    ).fetchall()
