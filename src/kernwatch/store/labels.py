"""The labels in effect: what each run's files say, with its corrections on top.

The labels in `runs`, and all of `commits` and `ancestry`, follow from `stated_labels` and the
events. So it does not matter whether a run or an event about it comes first, and a run that is
hidden or amended leaves nothing behind.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa

from kernwatch.formats.foreign.devices import above_peak, computes_in
from kernwatch.formats.records import from_json
from kernwatch.model.commit import Commit, web_address
from kernwatch.model.labels import LABELS
from kernwatch.model.run import Revision, Run, same_commit
from kernwatch.store.commits import (
    Ancestry,
    Dated,
    GitParents,
    append_commit,
    from_timestamp,
    full_forms,
    in_order,
    timestamp,
)
from kernwatch.store.connecting import Connection, insert
from kernwatch.store.git_log import add_logs

_Row = tuple[Any, ...]


class StatedLabels(NamedTuple):
    """A row of `stated_labels`."""

    part: str
    run_key: int
    project: str
    branch: str
    commit: str
    date: datetime
    device: str
    commit_date: datetime
    order_source: str
    ancestors: list[str]
    ancestor_count: int
    base_line: list[str]
    base_count: int

    @classmethod
    def of(cls, part: Run, run_key: int, git: GitParents) -> "StatedLabels":
        own = part.revision
        return cls(
            *(part.id, run_key, own.project, own.branch, own.commit, timestamp(part.date)),
            *(part.device, timestamp(own.commit_date), own.order_source),
            *(git.start_of(own.ancestors), len(own.ancestors)),
            *(git.start_of(own.base_line), len(own.base_line)),
        )

    @property
    def labels(self) -> _Row:
        """In the order of `LABELS`."""
        return self[2:7]

    def amended(self, labels: dict[str, Any]) -> "StatedLabels":
        changes = {name: value for name, value in labels.items() if name in _AMENDABLE}
        changes |= {name: timestamp(changes[name]) for name in _DATES if name in changes}
        if "ancestors" in changes:
            changes["ancestor_count"] = len(changes["ancestors"])
        return self._replace(**changes)

    def record(self, git: GitParents) -> dict[str, Any]:
        """As the fields of `Labels`."""
        return (
            {name: getattr(self, name) for name in _AMENDABLE}
            | {name: from_timestamp(getattr(self, name)) for name in _DATES}
            | {"ancestors": git.line(self.ancestors, self.ancestor_count)}
        )

    def header(self, git: GitParents, **rest: Any) -> dict[str, Any]:
        """As the fields of `Run`. `rest` are the other fields of `Revision`."""
        own, base_line = self.record(git), git.line(self.base_line, self.base_count)
        header = {name: own.pop(name) for name in ("date", "device")}
        own["base_line"] = base_line
        return header | {"revision": Revision(**rest | own)}


_DATES = ("date", "commit_date")
_AMENDABLE = (*LABELS, "commit_date", "order_source", "ancestors")


def add_labels(
    connection: Connection, parts: Sequence[tuple[int, Run]], grown: Collection[int]
) -> None:
    """Of new parts, each with its run's key. `grown` has every run that has gained anything."""
    is_placed = _is_plain_night(connection, parts, grown)
    is_placed = is_placed and all(append_commit(connection, part.revision) for _, part in parts)
    lines = (line for _, p in parts for line in (p.revision.ancestors, p.revision.base_line))
    git = GitParents(connection, set().union(*lines))
    stated = [StatedLabels.of(part, key, git) for key, part in parts]
    _insert(connection, "git_parents", ("commit", "parent"), [*git.known.items()][git.stored :])
    _insert(connection, "stated_labels", StatedLabels._fields, stated)
    if not is_placed:
        apply_labels(connection, grown)


def _is_plain_night(
    connection: Connection, parts: Sequence[tuple[int, Run]], grown: Collection[int]
) -> bool:
    """Whether only the newest run has grown, under its own labels, and no event is about it."""
    query = """SELECT run_key, project, commit, device, run IN (SELECT run FROM run_events)
               FROM runs ORDER BY run_key DESC LIMIT 1"""
    ((key, *labels, has_events),) = connection.execute(query).fetchall()
    own = ([part.revision.project, part.revision.commit, part.device] for _, part in parts)
    return {*grown} == {key} and len(parts) < 2 and not has_events and all(o == labels for o in own)


def read_stated(connection: Connection, run_key: int | None = None) -> list[StatedLabels]:
    """By run, in order of arrival. A run has the labels of its first part."""
    query = "FROM stated_labels WHERE run_key = coalesce(?, run_key) ORDER BY run_key, rowid"
    return [*map(StatedLabels._make, connection.execute(query, [run_key]).fetchall())]


def read_corrections(connection: Connection) -> dict[int, dict[str, Any]]:
    """By each amended run's key, the newest value of each label that was amended."""
    query = "SELECT run_key, labels FROM amendments JOIN runs USING (run) ORDER BY time, id"
    corrections: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, text in connection.execute(query).fetchall():
        corrections[key] |= {k: v for k, v in json.loads(text).items() if v is not None}
    return dict(corrections)


def place_commits(
    connection: Connection, stated: Sequence[StatedLabels]
) -> tuple[list[_Row], list[_Row], dict[int, StatedLabels]]:
    """What these parts give: the rows of `commits` and `ancestry`, and each run's labels."""
    corrections, git = read_corrections(connection), GitParents(connection)
    query = "SELECT run_key FROM runs JOIN hidden_runs USING (run)"
    hidden = {key for (key,) in connection.execute(query).fetchall()}
    projects = defaultdict(list)
    firsts: dict[int, StatedLabels] = {}
    for row in stated:
        row = row.amended(corrections[row.run_key]) if row.run_key in corrections else row
        first = firsts.setdefault(row.run_key, row)
        if row.project == first.project and same_commit(row.commit, first.commit):
            projects[row.project].append(row)

    commits: list[_Row] = []
    ancestry: list[_Row] = []
    for project, rows in projects.items():
        visible = [row for row in rows if row.run_key not in hidden]
        # A visible run's full SHA counts for the hidden runs, and not the other way round.
        full = full_forms(row.commit for row in visible)
        if len(visible) < len(rows):
            full = full_forms([*full, *(row.commit for row in rows)]) | full
        dates, parents = _dates(visible, full), _parents(visible, full, git)
        every = _dates(rows, full) | dates if len(visible) < len(rows) else dates
        ordered = _order(dates, every, parents)
        commits += [(project, name, *every[name], place) for place, name in enumerate(ordered)]
        ancestry += [(project, *edge) for edge in parents.items()]
        for row in rows:
            if full[row.commit] != row.commit and firsts[row.run_key] is row:
                firsts[row.run_key] = row._replace(commit=full[row.commit])
    return commits, ancestry, firsts


def apply_labels(connection: Connection, grown: Collection[int] = ()) -> None:
    """Call it when runs or events were added. `grown` are the runs that have gained results."""
    commits, ancestry, firsts = place_commits(connection, stated := read_stated(connection))
    _set_rows(connection, "commits", commits)
    _set_rows(connection, "ancestry", ancestry)
    devices = _set_labels(connection, firsts)
    _set_details(connection, read_corrections(connection))
    touched = {*grown, *devices}
    for row in stated:
        if row.run_key in touched and row.device != firsts[row.run_key].device:
            devices.setdefault(row.run_key, set()).add(row.device)
    for key, earlier in devices.items():
        _check_peaks(connection, key, firsts[key].device, earlier)


def _dates(rows: Iterable[StatedLabels], full: dict[str, str]) -> dict[str, Dated]:
    dates: dict[str, Dated] = {}
    for row in rows:
        commit, dated = full[row.commit], Dated(row.commit_date, row.order_source)
        if commit not in dates or dated.beats(dates[commit]):
            dates[commit] = dated
    return dates


def _order(
    visible: dict[str, Dated], every: dict[str, Dated], parents: dict[str, str]
) -> list[str]:
    """A commit whose runs are all hidden has a place too, but moves no other."""
    ordered = in_order({commit: dated.date for commit, dated in visible.items()}, parents)
    if len(every) == len(visible):
        return ordered
    rest = iter(ordered)
    places = in_order({commit: dated.date for commit, dated in every.items()}, parents)
    return [next(rest) if commit in visible else commit for commit in places]


def _parents(rows: Iterable[StatedLabels], full: dict[str, str], git: GitParents) -> dict[str, str]:
    ancestry = Ancestry(git)
    for row in rows:
        if row.ancestors:
            ancestry.add([full[row.commit], *row.ancestors], row.ancestor_count + 1)
        if row.base_line:
            ancestry.add(row.base_line, row.base_count)
    return ancestry.parents


def _set_rows(connection: Connection, table: str, rows: Sequence[_Row]) -> None:
    """Of a table whose key is a project and a commit. Only what differs is written."""
    names = [column[0] for column in connection.execute(f"FROM {table}").description]
    stored = set(connection.fetchall())
    if stale := stored.difference(rows):
        connection.register("stale", _table(names[:2], [row[:2] for row in stale]))
        connection.execute(f"DELETE FROM {table} WHERE (project, commit) IN (FROM stale)")
    _insert(connection, table, names, [row for row in rows if row not in stored])


def _set_labels(connection: Connection, firsts: dict[int, StatedLabels]) -> dict[int, set[str]]:
    """Returns the device that each run had, if it has another now."""
    stored = connection.execute(f"SELECT run_key, {', '.join(LABELS)} FROM runs").fetchall()
    changed = [row for row in stored if row[0] in firsts and row[1:] != firsts[row[0]].labels]
    if changed:
        rows = [(key, *firsts[key].labels) for key, *_ in changed]
        connection.register("new_labels", _table(("key", *LABELS), rows))
        values = ", ".join(f"{name} = new_labels.{name}" for name in LABELS)
        connection.execute(f"UPDATE runs SET {values} FROM new_labels WHERE run_key = key")
    return {key: {device} for key, *_, device in changed if device != firsts[key].device}


def _set_details(connection: Connection, corrections: dict[int, dict[str, Any]]) -> None:
    """The git tags, log and repository, and the start, which only an amendment changes."""
    logs = connection.execute("SELECT labels ->> 'log' FROM amendments ORDER BY time, id")
    texts = [text for (text,) in logs.fetchall() if text]
    add_logs(connection, ((None, from_json(list[Commit], text)) for text in texts))
    query = "SELECT run_key, attributes, amended_start FROM runs SEMI JOIN amendments USING (run)"
    for key, text, start in connection.execute(query).fetchall():
        own, attributes = corrections[key], json.loads(text)
        if address := web_address(own.get("repository", "")):
            connection.execute("UPDATE runs SET repository = ? WHERE run_key = ?", [address, key])
        tags = own.get("git_tags", stored_tags := attributes.pop("git_tags", {}))
        started = timestamp(own["started"]) if "started" in own else None
        if (tags, started) != (stored_tags, start):
            values = [json.dumps(attributes | ({"git_tags": tags} if tags else {})), started, key]
            query = "UPDATE runs SET attributes = ?, amended_start = ? WHERE run_key = ?"
            connection.execute(query, values)


def _check_peaks(connection: Connection, key: int, device: str, earlier: set[str]) -> None:
    """An imported time is suspect if it is above its device's peak, and the device has changed."""
    rows = connection.execute(
        f"""SELECT kernel_key, suspect, flops, dtype, params, time_us FROM results
            JOIN runs USING (run_key) JOIN kernels USING (kernel_key) JOIN problems USING (problem)
            WHERE run_key = {key} AND kind = 'imported' AND status = 'ok' AND time_us > 0
                AND flops IS NOT NULL AND dtype IS NOT NULL"""
    ).fetchall()
    changed = []
    for kernel, suspect, flops, own_dtype, params, time_us in rows:
        dtype = computes_in(json.loads(params), own_dtype)
        tflops, others = flops / 1e6 / time_us, suspect or ""
        for name in (device, *earlier):
            if above := above_peak(tflops, dtype, name):
                others = others.removesuffix(above).removesuffix("; ")
        why = "; ".join(filter(None, [others, above_peak(tflops, dtype, device)]))
        changed += [(kernel, why)] * (why != (suspect or ""))
    if changed:
        connection.register("checked", _table(("kernel", "why"), changed))
        connection.execute(
            f"""UPDATE results SET suspect = nullif(why, '') FROM checked
                WHERE run_key = {key} AND kernel_key = kernel"""
        )


def _table(names: Sequence[str], rows: Sequence[_Row]) -> pa.Table:
    return pa.table(dict(zip(names, zip(*rows, strict=True), strict=True)))


def _insert(connection: Connection, table: str, names: Sequence[str], rows: Sequence[_Row]) -> None:
    if rows:
        insert(connection, table, _table(names, rows))
