"""Every copy of each run in some stores, and which of them is right.

A part of a run has a copy in each run file and each DuckDB file that holds it. A copy is proved
right by its own checksums, or because a file and a store once agreed on it: the logbook's
checksums.jsonl records that, so a file of format 1 need not be rewritten, and no pair is compared
twice. Nothing here changes a store.
"""

import gzip
import hashlib
import math
import shlex
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations, islice
from pathlib import Path

import duckdb

from kernwatch.errors import InputError
from kernwatch.formats.runfile import DamagedLineError, read_run_file
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import RunData
from kernwatch.store import checksums, journal, logbook
from kernwatch.store.connecting import DamagedError
from kernwatch.store.database import Connection, Store
from kernwatch.store.differences import Mismatch, differences
from kernwatch.store.logbook import Agreement, Extent
from kernwatch.store.queries import INTO
from kernwatch.store.stored_runs import read_run

UNREADABLE = (DamagedError, duckdb.Error)
_MOST_DIFFERENCES = 3
_PARTS = f"""
    SELECT part, run, results, checkpoints, complete,
        stated.rowid = min(stated.rowid) OVER (PARTITION BY run_key),
        starts_with(part, run || '.') OR starts_with(run_group, '{INTO}'),
        count(*) OVER (PARTITION BY stated.project, stated.commit) = 1,
        stated.device <> runs.device
    FROM parts JOIN runs USING (run_key) JOIN stated_labels AS stated USING (part, run_key)
    ORDER BY run_key, stated.rowid"""
_TOTALS = """
    SELECT run, stated = coalesce(found, 0), coalesce(total, 0) FROM runs
    JOIN (SELECT run_key, sum(results) AS stated FROM parts GROUP BY ALL) USING (run_key)
    LEFT JOIN (
        SELECT run_key, count(*) AS found, sum(time_us) AS total FROM results GROUP BY ALL
    ) USING (run_key)"""


@dataclass(eq=False)
class Copy:
    part: str
    store: Store
    # A run file, or the store's own.
    path: Path
    extent: Extent
    # Of the whole file, or of the run's rows. Empty if it is not known.
    checksum: str
    # True if it is proved right, and False if it is proved changed.
    verified: bool | None
    # For rows: their run, and the fields that they do not have as the run file had them.
    run: str | None = None
    inexact: Collection[str] = ()
    # The sum of the times in the file or in the whole run, where they were read.
    total_us: float = math.nan

    @property
    def is_file(self) -> bool:
        return self.run is None


@dataclass
class Verdict:
    part: str
    run: str
    copies: list[Copy]
    # The one to take. None if the copies are in conflict, or each is proved changed.
    best: Copy | None = None
    # Each pair that differs, with its first differences.
    disputes: dict[tuple[Copy, Copy], list[Mismatch]] = field(default_factory=dict)

    def is_wrong(self, copy: Copy) -> bool:
        pairs = (copy, self.best), (self.best, copy)
        return copy.verified is False or any(pair in self.disputes for pair in pairs)

    def describe(self) -> str:
        """The values on which the first two copies that differ do so."""
        for (one, other), found in self.disputes.items():
            return " ".join(
                f"In {one.path}, {what} is {ours!r:.100}; in {other.path} it is {theirs!r:.100}."
                for what, ours, theirs in found
            )
        return " ".join(f"It was changed in {c.path}." for c in self.copies if c.verified is False)


class Copies:
    """Each store is released before its run files are read, which takes far longer."""

    def __init__(self, stores: Sequence[Store], trusted: Collection[Path] = ()) -> None:
        """Of equal copies, the last store's is taken. `trusted` files and folders end conflicts."""
        self._trusted = trusted
        self._read_file = lru_cache(maxsize=8)(_read_file)
        self._read_rows = lru_cache(maxsize=2)(self._rows)
        self._copies: dict[str, list[Copy]] = defaultdict(list)
        self._parts: dict[tuple[Store, str | None], list[str]] = defaultdict(list)
        # Every part that was ever stored, in order of arrival, and how much of it.
        self.arrived: dict[str, Extent] = {}
        # The same, with each extent that a part had on the way. Links name such states.
        self._steps: list[tuple[str, Extent]] = []
        self.files: dict[Store, list[Path]] = {}
        self.unreadable: dict[Path, str] = {}
        self._by_part: dict[str, set[Agreement]] = defaultdict(set)
        self._by_file: dict[str, Agreement] = {}
        self._recorded: dict[tuple[Store, str], list[Extent]] = defaultdict(list)
        for store in stores:
            for agreement in logbook.read_agreements(store.logbook_folder):
                self._add_agreement(agreement)
                self._recorded[store, agreement.part].append(agreement.extent)
            self._list(store)
        self._ids = {name: part for part in self.arrived for name in (part, digest(part))}
        for store, paths in self.files.items():
            for path in paths:
                self._add_file(store, journal.current_name(path))
        for store, run in self._parts:
            self._match_proved(store, self._parts[store, run])

    @property
    def arrivals(self) -> list[tuple[str, Extent]]:
        """The steps that lead to `arrived`, which may have been cut back."""
        last = self.arrived
        steps = ((part, min(extent, last[part])) for part, extent in self._steps if part in last)
        return list(dict.fromkeys([*steps, *last.items()]))

    @property
    def agreements(self) -> list[Agreement]:
        return [one for own in self._by_part.values() for one in sorted(own)]

    def of(self, store: Store) -> list[Copy]:
        return [copy for own in self._copies.values() for copy in own if copy.store is store]

    def part_in(self, path: Path) -> str | None:
        """The stored part after which a run file is named."""
        return self._ids.get(journal.part_id_of(path))

    def read(self, copy: Copy) -> RunData:
        if copy.run is not None:
            return self._read_rows(copy.store, copy.run)[copy.part]
        return self._read_file(copy.path)[copy.part]

    def verdicts(self) -> Iterator[Verdict]:
        """In order of arrival, and then those that no store has had."""
        for part in dict.fromkeys((*self.arrived, *self._copies)):
            copies = self._copies.get(part, [])
            verdict = Verdict(part, next((c.run for c in copies if c.run), part), copies)
            if not self._are_known_to_agree(copies):
                verdict.copies = [*filter(self.is_readable, copies)]
                for pair in combinations(sorted(verdict.copies, key=lambda c: c.extent), 2):
                    if found := self._compare(*pair):
                        verdict.disputes[pair] = found
            verdict.best = self._best(verdict)
            yield verdict

    def _add_agreement(self, agreement: Agreement) -> None:
        self._by_part[agreement.part].add(agreement)
        self._by_file[agreement.file] = agreement

    def _list(self, store: Store) -> None:
        rows: list[Copy] = []
        arrivals = None
        with suppress(*UNREADABLE):
            store.require_duckdb_file()
            with store.read() as connection:
                arrivals = logbook.read_arrivals(store.logbook_folder)
                self.files[store] = journal.run_files(store.journal_folder)
                rows = [_in_tables(store, *row) for row in connection.execute(_PARTS).fetchall()]
                self._verify_rows(connection, rows)
        if arrivals is None:
            arrivals = logbook.read_arrivals(store.logbook_folder)
            self.files[store] = journal.run_files(store.journal_folder)
        stored = [(copy.part, copy.extent) for copy in rows]
        for part, extent in stored + arrivals.rows if arrivals.damaged else arrivals.rows + stored:
            if part not in self.arrived or self.arrived[part] < extent:
                self.arrived[part] = extent
                self._steps.append((part, extent))
        for copy in rows:
            self._copies[copy.part].append(copy)
            self._parts[store, copy.run].append(copy.part)

    def _verify_rows(self, connection: Connection, rows: list[Copy]) -> None:
        now, recorded = checksums.of_runs(connection), checksums.recorded(connection, "run")
        totals = {row[0]: row[1:] for row in connection.execute(_TOTALS).fetchall()}
        for copy in rows:
            assert copy.run is not None
            copy.checksum, (counts_fit, copy.total_us) = f"{now[copy.run]:x}", totals[copy.run]
            if any(one.rows == copy.checksum for one in self._by_part[copy.part]):
                copy.verified = True
            elif copy.run in recorded or not counts_fit:
                copy.verified = counts_fit and now[copy.run] == recorded[copy.run]

    def _add_file(self, store: Store, path: Path) -> None:
        try:
            if journal.is_open(path) and not path.stat().st_size:
                return
            checksum = _checksum_of(path)
            if known := self._by_file.get(checksum):
                copies = [Copy(known.part, store, path, known.extent, checksum, True)]
            else:
                runs = self._read_file(path).values()
                own = checksum if len(runs) == 1 else ""
                copies = [
                    Copy(
                        data.run.id, store, path, Extent.of(data), own, self._verified(store, data)
                    )
                    for data in runs
                ]
                for copy, data in zip(copies, runs, strict=True):
                    copy.total_us = sum(result.time_us or 0 for result in data.measurements)
        except FileNotFoundError:
            if (renamed := journal.current_name(path)) != path:
                self._add_file(store, renamed)
        except DamagedLineError as error:
            self.unreadable[path] = error.problem
        except (InputError, OSError) as error:
            self.unreadable[path] = str(error)
        else:
            if (part := self.part_in(path)) and all(copy.part != part for copy in copies):
                self.unreadable[path] = f"{path} holds the run {copies[0].part}, and not {part}."
                return
            for copy in copies:
                self._copies[copy.part].append(copy)

    def _verified(self, store: Store, data: RunData) -> bool | None:
        """For a file whose checksum is not recorded. One that is cut short may still be right."""
        extent, earlier = Extent.of(data), self._recorded[store, data.run.id]
        was_other = any(one == extent or (one.complete and extent.complete) for one in earlier)
        return False if data.verified is None and was_other else data.verified

    def _match_proved(self, store: Store, parts: list[str]) -> None:
        """Where both copies of a run prove themselves, the sum of its times stands for its rows."""
        pairs = [
            [c for c in self._copies[part] if c.store is store and c.verified] for part in parts
        ]
        if any([copy.is_file for copy in pair] != [False, True] for pair in pairs):
            return
        total = sum(file.total_us for _, file in pairs)
        if all(
            r.extent == f.extent and math.isclose(r.total_us, total, rel_tol=1e-11)
            for r, f in pairs
        ):
            for rows, file in pairs:
                self._agree(file, rows)

    def _agree(self, file: Copy, rows: Copy) -> None:
        file.verified = rows.verified = True
        if file.checksum and rows.checksum and not journal.is_open(file.path):
            self._add_agreement(Agreement(file.part, file.extent, file.checksum, rows.checksum))

    def _rows(self, store: Store, run: str) -> dict[str, RunData]:
        files = []
        for part in parts if len(parts := self._parts[store, run]) > 1 else ():
            if own := [copy for copy in self._copies[part] if copy.is_file]:
                files.append(self.read(max(own, key=lambda c: (c.verified is not False, c.extent))))
        with store.read() as connection:
            return {data.run.id: data for data in read_run(connection, run, files)}

    def is_readable(self, copy: Copy) -> bool:
        """Rows that were edited by hand may be anything."""
        try:
            self.read(copy)
        except (*UNREADABLE, InputError, ValueError, KeyError, TypeError):
            return False
        return True

    def _are_known_to_agree(self, copies: list[Copy]) -> bool:
        files = {copy.checksum for copy in copies if copy.is_file}
        if len(files) != 1 or (len(copies) > 1 and "" in files):
            return False
        agreed = {one.rows for one in self._by_part[copies[0].part] if one.file in files}
        return all(copy.is_file or copy.checksum in agreed for copy in copies)

    def _compare(self, short: Copy, long: Copy) -> list[Mismatch]:
        """A file and rows that are equal prove each other."""
        one, other = self.read(short), self.read(long)
        ignored = {*short.inexact, *long.inexact}
        if one.verified != other.verified:  # A file of format 1, and one written from its rows.
            ignored.update(*(copy.inexact for copy in self._copies[short.part]))
        # A collector may have added to either since it was listed.
        if Extent.of(one) > Extent.of(other):
            found = [d.swapped() for d in differences(other, one, ignored)]
        else:
            found = [*islice(differences(one, other, ignored), _MOST_DIFFERENCES)]
        if short.extent < long.extent and one.complete and (short.verified or not short.is_file):
            sizes = [count_of(len(d.measurements + d.checkpoints), "line") for d in (one, other)]
            found += [Mismatch("the finished run", *sizes)] * (sizes[0] != sizes[1])
        same = not found and short.extent == long.extent == Extent.of(one) == Extent.of(other)
        if same and short.is_file != long.is_file and False not in (short.verified, long.verified):
            self._agree(*((short, long) if short.is_file else (long, short)))
        return found[:_MOST_DIFFERENCES]

    def _best(self, verdict: Verdict) -> Copy | None:
        def agree(one: Copy, other: Copy) -> bool:
            return (one, other) not in verdict.disputes and (other, one) not in verdict.disputes

        trusted = [c for c in verdict.copies if is_trusted(c.path, self._trusted)]
        proved = [copy for copy in verdict.copies if copy.verified]
        # What is trusted counts only where no proof settles it.
        for anchors in (proved, trusted):
            left = [
                copy
                for copy in verdict.copies
                if all(agree(copy, anchor) for anchor in anchors)
                and (copy.verified is not False or copy in anchors)
            ]
            rivals = left if anchors else verdict.copies
            if left and {*anchors} <= {*left} and all(agree(*p) for p in combinations(rivals, 2)):
                return max(reversed(left), key=lambda copy: (copy.extent, copy.is_file))
        return None


def how_to_choose(command: str, paths: Iterable[Path]) -> str:
    choices = " or ".join(
        f"`{command} --trust {shlex.quote(str(p))}`" for p in dict.fromkeys(paths)
    )
    return f"No copy is proved right. To take one, run {choices}."


def is_trusted(path: Path, trusted: Collection[Path]) -> bool:
    return any(path.is_relative_to(place) for place in trusted)


def _in_tables(store: Store, part: str, run: str, *row: bool) -> Copy:
    """Format 1 kept only the labels of a run's first part, and one date for each commit."""
    *extent, first, joined, is_commits_only_part, device_amended = row
    inexact = ["suspect"] * device_amended
    if not first:
        inexact += ["date", "kind", "target", "method"]
    if joined and not first:
        inexact += ["project", "branch", "commit", "device", "pull_request", "group"]
    if not is_commits_only_part:
        inexact += ["commit_date", "order_source"]
    return Copy(part, store, store.path, Extent(*extent), "", None, run, inexact)


def _read_file(path: Path) -> dict[str, RunData]:
    """The longest copy of each part in it."""
    runs = sorted(read_run_file(journal.current_name(path)), key=Extent.of)
    return {data.run.id: data for data in runs}


def _checksum_of(path: Path) -> str:
    """Of its lines, packed or not."""
    content = path.read_bytes()
    with suppress(EOFError, zlib.error, gzip.BadGzipFile):
        content = gzip.decompress(content)
    return hashlib.sha256(content).hexdigest()[:32]
