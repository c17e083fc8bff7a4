"""What a file gave before, for `import --replace`.

Hiding is of whole runs. So a run that loses some of its parts is hidden, and its other parts are
stored again as a new run.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.devices import usual_device
from kernwatch.model.kernel import digest
from kernwatch.model.run import Measurement, RunData, key_of, same_commit
from kernwatch.store.commits import GitParents, from_timestamp, timestamp
from kernwatch.store.database import Connection
from kernwatch.store.events import read_hidden_names, replaced_event
from kernwatch.store.ingest import ONE_NIGHT
from kernwatch.store.joining import SAME_TIME, UNDATED
from kernwatch.store.labels import StatedLabels, read_corrections, read_stated
from kernwatch.store.logbook import add_events
from kernwatch.store.queries import INTO
from kernwatch.store.rereading import FileReading, Misread, doubtful_runs, other_reading, same_file
from kernwatch.store.stored_runs import read_run

_OUTCOME = attrgetter(
    "status", "time_us", "reason", "suspect", "clock", "tags", "code_hash", "note"
)
# Enough to find the runs that have a file's times under another commit.
_SAMPLED_TIMES = 5


@dataclass(frozen=True)
class Arriving:
    """One run's worth of a file."""

    data: RunData
    file: str
    # Whether it names its run, as a run file and an export do. Other tools' results do not.
    has_id: bool
    dated: bool = True
    # Whether the user gave no --date, not even `now`.
    keeps_date: bool = False
    # Whether the user named this very file.
    named: bool = True
    # Of another tool's results.
    reading: FileReading | None = None


class Replacement(NamedTuple):
    # What to store, unless `kept` names a run that has just that.
    data: RunData
    dated: bool
    kept: str | None = None
    # The runs that are hidden for it.
    hides: tuple[str, ...] = ()


@dataclass(eq=False)
class _Part:
    run: str
    kind: str
    origin: str
    count: int
    started: datetime
    first: StatedLabels
    # As amended.
    labels: StatedLabels


class _Match(NamedTuple):
    """How a stored part resembles what arrives."""

    part: _Part
    name: bool
    commit: bool
    # The same project, branch and device.
    line: bool
    project: bool
    device: bool
    night: bool
    # The share of its times that the file has too.
    times: float


class Replacer:
    """For one transaction: `plan`, store `copies` and the plan's data, and then `hide`."""

    def __init__(self, connection: Connection, arriving: Sequence[Arriving]) -> None:
        self._connection, self._arriving = connection, arriving
        hidden, corrections = read_hidden_names(connection), read_corrections(connection)
        stated = {row.part: row for row in read_stated(connection)}
        query = """SELECT part, run, kind, coalesce(origin, ''), results, started
                   FROM parts JOIN runs USING (run_key) ORDER BY parts.rowid"""
        self._taken: set[str] = set()
        self._runs: dict[str, list[_Part]] = defaultdict(list)
        # By the start of a commit, a file's base name, a run's key, and an id without its marks.
        self._index: dict[object, list[_Part]] = defaultdict(list)
        for name, run, kind, origin, count, started in connection.execute(query).fetchall():
            self._taken |= {name, run}
            if run not in hidden:
                first = stated[name]
                labels = first.amended(corrections.get(first.run_key, {}))
                self._runs[run].append(
                    part := _Part(run, kind, origin, count, started, first, labels)
                )
                for key in {
                    *(first.commit[:4], labels.commit[:4], first.run_key),
                    *(os.path.basename(part.origin), _root(name), _root(run)),  # noqa: PTH119
                }:
                    self._index[key].append(part)
        self._read: dict[str, dict[str, RunData]] = {}
        self._gone: dict[str, set[_Part]] = defaultdict(set)
        self._marks: dict[str, str] = {}

    @property
    def hidden(self) -> Collection[str]:
        return self._gone.keys()

    def plan(self) -> list[Replacement]:
        earlier = [
            self._by_id(new) if new.has_id else self._by_likeness(new, [*misread])
            for new, misread in zip(self._arriving, self._misread, strict=True)
        ]
        arriving = [*map(self._with_date, self._arriving, earlier)]
        kept = [*map(self._unchanged, arriving, earlier)]
        staying = {part for parts in kept for part in parts}
        plans = []
        for new, parts, same in zip(arriving, earlier, kept, strict=True):
            gone = [part for part in parts if part not in staying]
            for part in gone:
                self._gone[part.run].add(part)
            data, runs = new.data, tuple(dict.fromkeys(part.run for part in gone))
            if new.has_id and not same and self._is_taken(new) and (gone or self._is_lost(new)):
                data = _renamed(data, self._mark(runs[0] if runs else _run_of(data)))
            is_whole = sum(part.count for part in same) >= len(data.measurements) > 0
            plans.append(Replacement(data, new.dated, same[0].run if is_whole else None, runs))
        return plans

    def left_behind(self, file: str) -> list[str]:
        """After `plan`: the runs that a file of several commits gave, and has no rows for now."""
        commits = {new.data.run.revision.commit for new in self._arriving if new.file == file}
        parts = self._index[os.path.basename(file)] if len(commits) > 1 else []  # noqa: PTH119
        return sorted(
            {
                part.run
                for part in parts
                if same_file(part.origin, file)
                and part not in self._gone.get(part.run, ())
                and not any(same_commit(part.first.commit, commit) for commit in commits)
            }
        )

    def copies(self) -> list[tuple[str, RunData]]:
        """What other files gave to the runs that are to be hidden, with each one's old run."""
        git, copies = GitParents(self._connection), []
        for run, gone in self._gone.items():
            for part in (part for part in self._runs[run] if part not in gone):
                data = self._data(part)
                header = part.labels.header(git, **vars(data.run.revision))
                data = replace(data, run=replace(data.run, **header))
                copies.append((run, _renamed(data, self._mark(run))))
        return copies

    def hide(self, files: dict[str, str], successors: Iterable[tuple[str, str]]) -> None:
        """`files` has the file that replaces each run. `successors` pairs old runs with new."""
        by: dict[str, set[str]] = defaultdict(set)
        for old, new in successors:
            by[old].add(new)
        events = [
            replaced_event(self._connection, run, f"replaced by {files[run]}", sorted(by[run]))
            for run in self._gone
        ]
        add_events(self._connection, events)

    def _by_id(self, new: Arriving) -> list[_Part]:
        """The same run, under these labels or others. A folder's known runs stay as they are."""
        data, kernels = new.data, set(map(key_of, new.data.measurements))
        if not new.named and self._is_taken(new):
            return []
        own, run = _root(data.run.id), _root(_run_of(data))
        return [
            part
            for part in dict.fromkeys(self._index[own] + self._index[run])
            if _root(part.first.part) == own
            or (_root(part.run) == run and kernels & set(map(key_of, self._results(part))))
        ]

    def other_readings(self) -> list[dict[str, Misread]]:
        """For each arrival, by run: what the store made of its rows, if they now give otherwise."""
        return [{part.run: one for part, one in own.items()} for own in self._misread]

    @cached_property
    def _misread(self) -> list[dict[_Part, Misread]]:
        near = [*map(self._of_its_night, self._arriving)]
        readings: dict[int, list[FileReading]] = defaultdict(list)
        for new, parts in zip(self._arriving, near, strict=True):
            for key in {part.first.run_key for part in parts}:
                readings[key] += filter(None, [new.reading])
        doubtful = doubtful_runs(self._connection, readings)
        return [
            {
                part: difference
                for part in parts
                if new.reading and part.first.run_key in doubtful
                if (difference := other_reading(self._data(part), new.reading))
            }
            for new, parts in zip(self._arriving, near, strict=True)
        ]

    def _of_its_night(self, new: Arriving) -> list[_Part]:
        run, revision = new.data.run, new.data.run.revision
        return [
            part
            for part in dict.fromkeys(self._index[revision.commit[:4]] if new.reading else ())
            if part.kind == "imported" and _same_night(part, new)
            if any(
                same_commit(one.commit, revision.commit)
                and (one.project, one.branch) == (revision.project, revision.branch)
                and usual_device(one.device) == run.device
                for one in (part.first, part.labels)
            )
        ]

    def _by_likeness(self, new: Arriving, misread: list[_Part]) -> list[_Part]:
        """A name alone proves nothing, since each night's file may have the same."""
        commit, name = new.data.run.revision.commit, os.path.basename(new.file)  # noqa: PTH119
        near = [part for part in self._index[name] if _same_night(part, new)]
        matches = self._matches(new, self._index[commit[:4]] + near)
        whole = _preferring(
            [m for m in matches if m.commit and m.times == 1], "name", "project", "device"
        )
        corrected = [m for m in matches if m.commit and m.line and m.night]
        if not any(m.name for m in (*whole, *corrected)):
            corrected = [m for m in corrected if m.times > 0.5]
        else:
            whole, corrected = ([m for m in own if m.name] for own in (whole, corrected))
        if (found := whole + corrected) or misread:
            moved = [m for m in matches if not m.commit and m.name and m.times == 1]
            found += moved if len({m.part.run for m in moved}) == 1 else []
            return list(dict.fromkeys([*misread, *(m.part for m in found)]))
        # It was imported under other labels, and may have been corrected too.
        found = [m for m in matches if m.name and (m.times > 0.5 or (m.commit and m.line))]
        if not any(m.commit for m in found):
            keys = {key for time in _sampled(new.data) for key in self._runs_with.get(time, ())}
            others = self._matches(new, [part for key in keys for part in self._index[key]])
            # A few rounded times may recur in another night's file.
            telling = (m for m in others if m.name or m.night or m.part.count >= _SAMPLED_TIMES)
            found += [m for m in telling if m.times == 1]
        found = _preferring(found, "commit", "name", "night")
        if len(runs := sorted({m.part.run for m in found})) > 1:
            raise InputError(
                f"It may be what gave any of {len(runs):,} runs, such as {', '.join(runs[-5:])}. "
                "Give the --date of the one to replace; or `kernwatch hide` that one, and import "
                "without --replace."
            )
        return list(dict.fromkeys(m.part for m in found))

    def _matches(self, new: Arriving, parts: Iterable[_Part]) -> list[_Match]:
        """Of those that share a kernel with the file; or, under its name, most of their times."""
        run, results = new.data.run, new.data.measurements
        line = run.revision.project, run.revision.branch, run.device
        by_kernel, times = {key_of(r): r for r in results}, {r.time_us for r in results}
        matches = []
        for part in dict.fromkeys(part for part in parts if part.kind == "imported"):
            own, name = self._results(part), same_file(part.origin, new.file)
            timed = [result for result in own if result.time_us]
            # A flag such as --backend or --dtype may have made other kernels of the same rows.
            same = sum(
                _same_time(result, by_kernel.get(key_of(result)))
                or (name and result.time_us in times)
                for result in timed
            )
            share, both = same / max(len(timed), 1), (part.first, part.labels)
            if share > 0.5 or any(key_of(result) in by_kernel for result in own):
                commit = any(same_commit(one.commit, run.revision.commit) for one in both)
                on_line = any((one.project, one.branch, one.device) == line for one in both)
                alike = part.labels.project == line[0], part.labels.device == line[2]
                night = _same_night(part, new)
                matches.append(_Match(part, name, commit, on_line, *alike, night, share))
        return matches

    @cached_property
    def _runs_with(self) -> dict[float, list[int]]:
        query = """SELECT time_us, list(DISTINCT run_key) FROM results
                   WHERE time_us IN (SELECT unnest(?::DOUBLE[])) GROUP BY time_us"""
        times = [time for new in self._arriving for time in _sampled(new.data)]
        return dict(self._connection.execute(query, [times]).fetchall())

    def _with_date(self, new: Arriving, earlier: list[_Part]) -> Arriving:
        """A file that gives no date keeps its place in history."""
        run = new.data.run
        own = [part for part in earlier if same_commit(part.labels.commit, run.revision.commit)]
        if new.dated or not (own and new.keeps_date) or run.revision.order_source == "git":
            return new
        labels = own[0].labels
        date, source = from_timestamp(labels.commit_date), labels.order_source
        revision = replace(run.revision, commit_date=date, order_source=source)
        run = replace(
            run,
            revision=revision,
            date=from_timestamp(labels.date),
            started=from_timestamp(own[0].started),
        )
        dated = not own[0].run.startswith(UNDATED)
        return replace(new, data=replace(new.data, run=run), dated=dated)

    def _unchanged(self, new: Arriving, earlier: list[_Part]) -> list[_Part]:
        """The parts of one run that already have the file's results under its labels."""
        given = {key_of(result): _OUTCOME(result) for result in new.data.measurements}
        for run in dict.fromkeys(part.run for part in earlier):
            parts = [part for part in earlier if part.run == run]
            stored = {key_of(r): _OUTCOME(r) for part in parts for r in self._results(part)}
            # Such a file may be a longer or shorter copy of the run.
            is_copy = new.has_id and not any(same_file(part.origin, new.file) for part in parts)
            agrees = all(stored[kernel] == given[kernel] for kernel in stored.keys() & given.keys())
            if all(_same_labels(part, new.data) for part in parts) and (
                agrees if is_copy else stored == given
            ):
                return parts
            if is_copy and stored.keys() - given.keys():
                raise InputError(
                    f"It has only some results of the run {run}, so it cannot replace it. "
                    "`kernwatch amend` corrects that run's labels, and `kernwatch hide` hides it."
                )
        return []

    def _is_taken(self, new: Arriving) -> bool:
        return new.data.run.id in self._taken or _run_of(new.data) in self._taken

    def _is_lost(self, new: Arriving) -> bool:
        """Whether the user names a file whose id is a hidden run's."""
        return new.named and _run_of(new.data) not in self._runs

    def _mark(self, run: str) -> str:
        """What the ids of the parts that succeed a run end in."""
        if run not in self._marks:
            roots = {_root(run), *(_root(part.first.part) for part in self._runs.get(run, ()))}
            mark = digest(run)
            while any(f"{root}-{mark[:4]}" in self._taken for root in roots):
                mark = digest(mark)
            self._marks[run] = mark[:4]
        return self._marks[run]

    def _results(self, part: _Part) -> list[Measurement]:
        return self._data(part).measurements

    def _data(self, part: _Part) -> RunData:
        if part.run not in self._read:
            parts = read_run(self._connection, part.run)
            self._read[part.run] = {data.run.id: data for data in parts}
        return self._read[part.run][part.first.part]


def _preferring(matches: list[_Match], *qualities: str) -> list[_Match]:
    for quality in qualities:
        matches = [match for match in matches if getattr(match, quality)] or matches
    return matches


def _root(name: str) -> str:
    """A run that is relabelled or stored anew has its first id, and a mark."""
    return re.sub(r"(?<=.)(-[0-9a-f]{4})+$", "", name)


def _run_of(data: RunData) -> str:
    group = data.run.group or ""
    return group.removeprefix(INTO) if group.startswith(INTO) else data.run.id


def _renamed(data: RunData, mark: str) -> RunData:
    run, name = data.run, f"{_root(_run_of(data))}-{mark}"
    if (run.group or "").startswith(INTO):
        run = replace(run, id=f"{name}.{digest(run.id)[:8]}", group=INTO + name)
    else:
        run = replace(run, id=name, group=run.group and f"{_root(run.group)}-{mark}")
    return replace(data, run=run)


def _same_night(part: _Part, new: Arriving) -> bool:
    if not new.dated or part.run.startswith(UNDATED):
        return same_commit(part.labels.commit, new.data.run.revision.commit)
    date = timestamp(new.data.run.date)
    return any(abs(one.date - date) < ONE_NIGHT for one in (part.first, part.labels))


def _same_time(stored: Measurement, given: Measurement | None) -> bool:
    time_us = given.time_us if given else None
    return math.isclose(stored.time_us or 0, time_us or 0, rel_tol=SAME_TIME)


def _same_labels(part: _Part, data: RunData) -> bool:
    """A part that joined a run has the run's date, and its own as its start."""
    labels, run, revision = part.labels, data.run, data.run.revision
    dates = {labels.date, part.started if labels.date == part.first.date else labels.date}
    return (
        (labels.project, labels.branch, labels.device, labels.order_source)
        == (revision.project, revision.branch, run.device, revision.order_source)
        and labels.commit.startswith(revision.commit)
        and labels.commit_date == timestamp(revision.commit_date)
        and timestamp(run.date) in dates
    )


def _sampled(data: RunData) -> list[float]:
    return list(islice(filter(None, (r.time_us for r in data.measurements)), _SAMPLED_TIMES))
