"""Recording corrections to runs' labels, and reading what the labels were."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernwatch.model.labels import LABELS, Amendment
from kernwatch.model.run import ORDER_SOURCES, now, same_commit
from kernwatch.store.commits import GitParents, from_timestamp
from kernwatch.store.database import Connection
from kernwatch.store.labels import read_corrections, read_stated
from kernwatch.store.logbook import add_events, after, event_of

Record = dict[str, Any]


@dataclass(frozen=True)
class RunLabels:
    run: str
    kind: str
    target: str | None
    # The fields of `Labels`, as the run itself has them: now, and before each correction in turn.
    own: Record
    earlier: list[Record]
    # As readers see them, with the full SHA and the date that all the commit's runs give.
    shown: Record
    # The labels that any correction has set.
    amended: set[str]


def read_run_labels(connection: Connection, run: str) -> RunLabels:
    names = (*LABELS, "commit_date", "order_source")
    query = f"""SELECT run_key, kind, target, attributes, started, {", ".join(names)} FROM all_runs
                WHERE run = ?"""
    ((key, kind, target, attributes, started, *values),) = connection.execute(
        query, [run]
    ).fetchall()
    shown = dict(zip(names, values, strict=True))
    shown |= {name: from_timestamp(shown[name]) for name in ("date", "commit_date")}
    corrections = read_corrections(connection).get(key, {})
    parts = [part.amended(corrections) for part in read_stated(connection, key)]
    best = min(parts, key=lambda part: ORDER_SOURCES.index(part.order_source))
    own = best.record(GitParents(connection)) | {name: shown[name] for name in LABELS}
    own |= {"commit": parts[0].commit, "git_tags": json.loads(attributes).get("git_tags", {})}
    own["started"] = from_timestamp(started)
    states = [own]
    query = "SELECT was FROM amendments WHERE run = ? ORDER BY time DESC, id DESC"
    for (was,) in connection.execute(query, [run]).fetchall():
        states.append(states[-1] | _given(was))
    return RunLabels(run, kind, target, own, states[1:], shown, set(corrections))


def add_amendment(connection: Connection, run: str, labels: Record, was: Record) -> None:
    query = "SELECT max(time) FROM amendments WHERE run = ?"
    ((last,),) = connection.execute(query, [run]).fetchall()
    time = after(now(), last and from_timestamp(last))
    add_events(connection, [event_of(Amendment(run, time, labels, was))])


def read_amended_from(connection: Connection) -> dict[str, Record]:
    """By run, the first value of each label that has another now."""
    first: dict[str, Record] = {}
    last: dict[str, Record] = {}
    query = "SELECT run, labels, was FROM amendments ORDER BY time, id"
    for run, labels, was in connection.execute(query).fetchall():
        first[run] = _given(was) | first.get(run, {})
        last[run] = last.get(run, {}) | _given(labels)
    changed = {
        run: {
            name: was[name] for name in LABELS if was.get(name) not in (None, last[run].get(name))
        }
        for run, was in first.items()
    }
    return {run: was for run, was in changed.items() if was}


def _given(text: str) -> Record:
    return {name: value for name, value in json.loads(text).items() if value is not None}


def read_commit_dates(
    connection: Connection, project: str, commit: str, but: str
) -> dict[str, str]:
    """Of the commits that a SHA fits, among the visible runs other than `but`."""
    query = "SELECT DISTINCT commit, commit_date FROM run_summary WHERE project = ? AND run <> ?"
    rows = connection.execute(query, [project, but]).fetchall()
    return {name: from_timestamp(date) for name, date in rows if same_commit(name, commit)}


def read_device_targets(connection: Connection, device: str) -> set[str]:
    query = "SELECT DISTINCT target FROM run_summary WHERE device = ? AND target IS NOT NULL"
    return {target for (target,) in connection.execute(query, [device]).fetchall()}


def read_corrected_ids(connection: Connection) -> set[str]:
    """Of the runs that were hidden or amended, here or in the store that they are to come from."""
    return {run for (run,) in connection.execute("SELECT run FROM run_events").fetchall()}


class Known(NamedTuple):
    # The run's id, and its parts'.
    names: list[str]
    pull_request: int | None


def read_known_runs(connection: Connection) -> dict[str, Known]:
    """By each id that means the run, hidden or not."""
    query = """SELECT list_prepend(run, list(part)), pull_request
               FROM runs JOIN parts USING (run_key) GROUP BY run, pull_request"""
    runs = map(Known._make, connection.execute(query).fetchall())
    return {name: run for run in runs for name in run.names}
