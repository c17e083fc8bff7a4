"""Which run an import belongs to, and which of its results are new.

It goes by the results themselves, and not by the file. So a file that is renamed, saved by a
spreadsheet or corrected adds nothing twice. Results join a run of their commit, device and night
unless it has another time for one of their kernels: then they were measured anew.

An amended run still knows its own results under the labels that they came with.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from kernwatch.model.kernel import digest
from kernwatch.model.run import Measurement, RunData, key_of, same_commit
from kernwatch.store.commits import ambiguous, from_timestamp, timestamp
from kernwatch.store.database import Connection
from kernwatch.store.events import read_hidden_names
from kernwatch.store.ingest import ONE_NIGHT
from kernwatch.store.labels import read_corrections, read_stated
from kernwatch.store.queries import INTO

UNDATED = "import"
# A spreadsheet keeps some ten digits; a new measurement differs far sooner.
SAME_TIME = 1e-7
Key = tuple[str, str, str]
Outcome = tuple[str, float | None]


@dataclass(frozen=True)
class Placed:
    run: str
    # What is left to store, if anything.
    part: RunData | None
    # Results that the named run holds with another outcome.
    differing: int = 0
    # A run of the same night that has other times for the same kernels.
    repeats: str | None = None


@dataclass
class _Known:
    name: str
    date: datetime
    # None for a run that is not stored yet.
    key: int | None = None
    outcomes: dict[Key, Outcome] | None = None
    # How many more results it planned than it has, as when rows were refused.
    missing: int = 0


class _Entry(NamedTuple):
    """A run under one set of its labels."""

    known: _Known
    commit: str
    date: datetime
    # The run was amended, and has other labels now.
    former: bool = False


class Joiner:
    """For one transaction. It counts what it has placed as stored."""

    def __init__(
        self, connection: Connection, closed: Collection[str] = (), *, anew: bool = False
    ) -> None:
        """`closed` names runs that take no more of other tools' results.

        With `anew`, results are new even if a hidden run has them, or one that was amended away.
        """
        self._connection = connection
        self._hidden = read_hidden_names(connection)
        self._named: dict[str, _Known] = {}
        self._commits: dict[tuple[str, str], set[str]] = {}
        self._imported: dict[tuple[str, str, str, str], list[_Entry]] = {}
        query = "SELECT run_key, greatest(sum(planned - results), 0) FROM parts GROUP BY run_key"
        missing = dict(connection.execute(query).fetchall())
        amended, former = () if anew else read_corrections(connection), {}
        query = "SELECT run, commit, date, run_key, kind, project, branch, device FROM runs"
        for name, commit, date, key, kind, project, branch, device in connection.execute(
            query
        ).fetchall():
            known = self._named[name] = _Known(name, date, key, missing=missing.get(key, 0))
            if name not in self._hidden:
                self._commits.setdefault((project, commit[:4]), set()).add(commit)
            if kind == "imported" and name not in closed and not (anew and name in self._hidden):
                self._entries(project, branch, device, commit).append(_Entry(known, commit, date))
                if key in amended:
                    former[key] = known
        for row in read_stated(connection) if former else ():
            if row.run_key in former:
                entry = _Entry(former[row.run_key], row.commit, row.date, former=True)
                self._entries(row.project, row.branch, row.device, row.commit).append(entry)
        query = "SELECT part, run_key, results, complete FROM parts"
        self._parts = {row[0]: row[1:] for row in connection.execute(query).fetchall()}

    def _entries(self, project: str, branch: str, device: str, commit: str) -> list[_Entry]:
        return self._imported.setdefault((project, branch, device, commit[:4]), [])

    def is_plain(self, data: RunData) -> bool:
        """Whether `ingest` alone can find what is new in a run file's run."""
        run = data.run
        joins_by_name = (run.group or "").startswith(INTO) or run.id in self._named
        return run.id in self._parts or not joins_by_name

    def place_plain(self, data: RunData) -> Placed:
        """`ingest` takes what a run file has gained, and ignores the rest, changed or not."""
        if data.run.id not in self._parts:
            return Placed(data.run.id, data)
        key, count, complete = self._parts[data.run.id]
        stored: dict[Key, list[Outcome]] = {}
        for kernel, outcome in self._stored(key):
            stored.setdefault(kernel, []).append(outcome)
        differing = sum(
            not any(_agrees(one, r) for one in stored.get(key_of(r), ()))
            for r in data.measurements[: None if complete else count]
        )
        return Placed(data.run.id, data, differing)

    def place_named(self, data: RunData) -> Placed:
        """Results that say which run they are of."""
        group = data.run.group or ""
        name = group.removeprefix(INTO) if group.startswith(INTO) else data.run.id
        known = self._named.get(name) or self._begin(name, data)
        same, differing = self._overlap(known, data.measurements)
        return Placed(name, self._rest(known, data, same + differing), differing)

    def place(self, data: RunData, *, dated: bool) -> Placed:
        """Another tool's results."""
        run, revision = data.run, data.run.revision
        similar = self._commits.get((revision.project, revision.commit[:4]), ())
        if len(fitting := [name for name in similar if name.startswith(revision.commit)]) > 1:
            raise ambiguous(revision.commit, fitting)
        entries = self._entries(revision.project, revision.branch, run.device, revision.commit)
        date, best, most, repeats = timestamp(run.date), None, -1, None
        for entry in sorted(
            entries, key=lambda e: (e.known.name in self._hidden, abs(e.date - date))
        ):
            known, undated = entry.known, entry.known.name.startswith(UNDATED)
            apart = dated and not undated and abs(entry.date - date) >= ONE_NIGHT
            if apart or not same_commit(entry.commit, revision.commit):
                continue
            same, differing = self._overlap(known, data.measurements)
            if known.name in self._hidden and same < len(data.measurements):
                continue  # New results must not vanish into it.
            if entry.former and (differing or not same):
                continue  # They really have these labels.
            if differing:
                repeats = repeats or known.name
            elif same > most and (same or not (dated and undated)):
                best, most = known, same
        if best is not None:
            return Placed(best.name, self._rest(best, data, most))
        best = self._begin(self._new_name(data, dated), data)
        entries.append(_Entry(best, revision.commit, date))
        return Placed(best.name, self._rest(best, data, 0), repeats=repeats)

    def _new_name(self, data: RunData, dated: bool) -> str:
        """The same files give the same names in any store."""
        run, revision = data.run, data.run.revision
        start = f"{timestamp(run.date):%Y%m%dT%H%M%S}" if dated else UNDATED
        mark = digest(
            revision.project, revision.branch, revision.commit, run.device, _signature(data)
        )
        while (name := f"{start}-{mark[: 6 if dated else 12]}") in self._named:
            mark = digest(mark)
        return name

    def _begin(self, name: str, data: RunData) -> _Known:
        known = _Known(name, timestamp(data.run.date), outcomes={})
        self._named[name] = known
        return known

    def _outcomes(self, known: _Known) -> dict[Key, Outcome]:
        if known.outcomes is None:
            known.outcomes = dict(self._stored(known.key))
        return known.outcomes

    def _stored(self, run_key: int | None) -> list[tuple[Key, Outcome]]:
        rows = self._connection.execute(
            f"""SELECT problem, backend, variant, status, time_us
                FROM results JOIN kernels USING (kernel_key) WHERE run_key = {run_key}"""
        ).fetchall()
        return [(row[:3], row[3:]) for row in rows]

    def _overlap(self, known: _Known, results: Sequence[Measurement]) -> tuple[int, int]:
        """How many of the results the run has with the same outcome, and with another."""
        outcomes = self._outcomes(known)
        same = differing = 0
        for result in results if outcomes else ():
            if stored := outcomes.get(key_of(result)):
                if _agrees(stored, result):
                    same += 1
                else:
                    differing += 1
        return same, differing

    def _rest(self, known: _Known, data: RunData, held: int) -> RunData | None:
        """The results that the run lacks, as a part of it. `held` counts the others."""
        outcomes, new = self._outcomes(known), data.measurements
        if held:
            new = [r for r in new if key_of(r) not in outcomes]
        if not new:
            return None
        outcomes.update({key_of(r): (r.status, r.time_us) for r in new})
        # A file that the run has in part is a corrected one, whose new rows were planned before.
        planned = max(data.run.planned - held - known.missing, 0) if held else data.run.planned
        known.missing = max(known.missing + planned - len(new), 0)
        part = replace(data, measurements=new)
        run = replace(
            data.run,
            id=f"{known.name}.{digest(len(new), _signature(part))[:8]}",
            group=INTO + known.name,
            date=from_timestamp(known.date),
            planned=planned,
            shard=1,
            shards=1,
        )
        return replace(part, run=run)


def _agrees(stored: Outcome, result: Measurement) -> bool:
    return stored[0] == result.status and math.isclose(
        stored[1] or 0, result.time_us or 0, rel_tol=SAME_TIME
    )


def _signature(data: RunData) -> list[object]:
    return [(r.problem, r.backend, r.variant, r.time_us) for r in data.measurements[:20]]
