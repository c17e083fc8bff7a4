"""Anchors: each alert as it was first shown, and as it was when a person or a webhook saw it.

An anchor is an event of its own, with the id and the time of the decision, confirmation or
notification that it belongs to. So that one is the same event with or without it.
"""

import base64
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from kernwatch.formats.records import from_json, to_json
from kernwatch.model.alert import Anchor, AnchorKernel
from kernwatch.store.commits import from_timestamp
from kernwatch.store.connecting import Connection
from kernwatch.store.logbook import add_events, event_of
from kernwatch.store.queries import USABLE, runs_in

_MAX_BYTES = 1 << 26
_CONFIRMING_RUNS = 3
_LINE = ["project", "branch", "device", "kind", "method"]


def pack(kernels: Iterable[AnchorKernel]) -> str:
    """Every command reads the events, so years of kernels must take little room in them."""
    return base64.b64encode(zlib.compress(to_json(list(kernels)))).decode()


def unpack(anchor: Anchor) -> list[AnchorKernel]:
    """Unreadable kernels count as none, which covers nothing."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(anchor.kernels), _MAX_BYTES)
        return from_json(list[AnchorKernel], text)
    except (ValueError, zlib.error):
        return []


def read_anchors(connection: Connection) -> list[Anchor]:
    """The oldest first."""
    query = """SELECT json_merge_patch(
                   json_object('alert', subject, 'time', strftime(time, '%Y-%m-%dT%H:%M:%S.%fZ')),
                   body
               )::TEXT FROM events WHERE kind = 'anchor' ORDER BY time, id"""
    found = (from_json(Anchor, text) for (text,) in connection.execute(query).fetchall())
    return [replace(anchor, time=anchor.time.replace(".000000", "")) for anchor in found]


def add_anchors(connection: Connection, anchors: Iterable[Anchor]) -> None:
    add_events(connection, map(event_of, anchors))


def read_unanchored(connection: Connection) -> list[tuple[str, str]]:
    """The id and time of each fact about an alert that came without its anchor.

    Those of format 1 do, and notes that were imported from a table.
    """
    rows = connection.execute(
        """SELECT subject, time FROM events WHERE kind IN ('triage', 'confirmation', 'notification')
           EXCEPT SELECT subject, time FROM events WHERE kind = 'anchor' ORDER BY ALL"""
    ).fetchall()
    return [(alert, from_timestamp(time)) for alert, time in rows]


def add_missing_anchors(connection: Connection, known: Sequence[Anchor]) -> None:
    """Anchors facts at what had been measured by their time: their alert may have grown since."""
    by_id = defaultdict(list)
    for anchor in known:
        by_id[anchor.alert].append(anchor)
    query = "FROM all_runs ORDER BY position, date, run_key"
    runs = connection.execute(query).df().reset_index(drop=True)
    missing = [(one, time) for name, time in read_unanchored(connection) for one in by_id[name]]
    add_anchors(connection, [_as_it_was(connection, runs, *one) for one in missing])


def _as_it_was(connection: Connection, runs: pd.DataFrame, anchor: Anchor, time: str) -> Anchor:
    anchor, alert = replace(anchor, time=time), anchor.shown
    ends = runs[runs["run"].isin((alert.base_run, alert.run))]
    if len(ends) < 2:
        return anchor
    base, head = ends.iloc[0], ends.iloc[-1]
    line = runs[(runs[_LINE] == head[_LINE]).all(axis=1) & runs["hidden_at"].isna()]
    moment = pd.Timestamp(time).tz_localize(None)
    # An imported run starts when it is imported, which in a store made again is after the fact.
    seen = line[line["started" if base["started"] <= moment else "date"] <= moment]
    if len(seen) < 2:
        return anchor
    last, since = seen.iloc[-1], seen[seen.index >= head.name]
    if since.empty:
        base = base if base.name < last.name else seen.iloc[-2]
        ends = {"base_run": base["run"], "base_commit": base["commit"]}
        alert = replace(alert, **ends, run=last["run"], commit=last["commit"])
    kernels = unpack(anchor)
    if alert.ratio:
        if len(since) < _CONFIRMING_RUNS and last.name != line.index[-1]:
            alert = replace(alert, confirmed=False)
        shown = pd.concat([seen[seen.index < head.name][-1:], since[: 2 * _CONFIRMING_RUNS]])
        kernels = list(_no_further_than(connection, kernels, shown["run_key"]))
    return replace(anchor, shown=alert, last_run=last["run"], kernels=pack(kernels))


def _no_further_than(
    connection: Connection, kernels: list[AnchorKernel], run_keys: pd.Series
) -> Iterator[AnchorKernel]:
    """Without the kernels that had not moved in those runs."""
    rows = connection.execute(
        f"""SELECT problem, backend, variant, min(time_us), max(time_us)
            FROM results JOIN kernels USING (kernel_key)
            WHERE {runs_in(run_keys)} AND {USABLE} GROUP BY ALL"""
    ).fetchall()
    ranges = {row[:3]: row[3:] for row in rows}
    for kernel in kernels:
        if kernel.base_us and kernel.head_us and kernel[:3] in ranges:
            whole = math.log(kernel.head_us / kernel.base_us)
            furthest = math.log(ranges[kernel[:3]][whole > 0] / kernel.base_us) * np.sign(whole)
            if furthest >= abs(whole):
                yield kernel
            elif furthest >= min(abs(whole) / 2, max(4 * (kernel.noise or 0), 0.03)):
                yield kernel._replace(head_us=ranges[kernel[:3]][whole > 0])
