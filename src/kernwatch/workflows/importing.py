"""Bringing files into a store, and accounting for every row of them."""

import gc
import io
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import duckdb

from kernwatch import paths
from kernwatch.errors import InputError, KernwatchError
from kernwatch.formats.foreign import read_sheet
from kernwatch.formats.foreign.labels import Defaults, Labelled, label
from kernwatch.formats.foreign.sheet import Hints, UnknownFormatError, night_in
from kernwatch.formats.published import (
    RUN_FILE,
    NotWholeError,
    Parts,
    Upload,
    covers,
    split_uploads,
    state_of,
)
from kernwatch.formats.runfile import packed_name, read_run_file, write_packed
from kernwatch.formats.sources import File, contents, list_files
from kernwatch.history.export import stored_parts
from kernwatch.model.alert import Triage
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import FAILURES, RunData
from kernwatch.store.database import Connection, Store
from kernwatch.store.events import add_triage
from kernwatch.store.files import copy_database
from kernwatch.store.ingest import Ingested, add_runs, ingest
from kernwatch.store.joining import Joiner, Placed

# Which of the files that `publish` wrote an import needs.


@dataclass
class News:
    """The store's own parts say what is known, so no list of imported folders can go stale."""

    # None takes every whole upload.
    store: Store | None
    # Each upload that was not taken, and why: None if the store has it.
    left: list[tuple[Upload, KernwatchError | None]] = field(default_factory=list)

    def choose(self, files: list[File]) -> Iterator[File]:
        """The run file of each new and whole upload, and all files of other origin."""
        uploads, others = split_uploads(files)
        for upload in uploads:
            try:
                if file := self._run_file(upload):
                    yield file
                else:
                    self.left.append((upload, None))
            except KernwatchError as error:
                self.left.append((upload, error))
        yield from others

    def _run_file(self, upload: Upload) -> File | None:
        parts, states = self._known
        if upload.state in states:
            return None
        manifest = upload.manifest()
        if not manifest.parts:
            raise NotWholeError("its manifest names no run")
        if covers(parts, manifest.parts):
            return None
        opener = partial(io.BytesIO, upload.run_file(manifest))
        return replace(upload.files[RUN_FILE], open=opener, named=True, published=True)

    @cached_property
    def _known(self) -> tuple[Parts, set[str]]:
        """A run is published whole, or shard by shard. Any other mix costs a look at a manifest."""
        runs = stored_parts(self.store).values() if self.store else ()
        parts = {name: progress for run in runs for name, progress in run.items()}
        return parts, {*map(state_of, runs), *(state_of({name: parts[name]}) for name in parts)}


# Files are stored together up to this many rows, which bounds memory and the readers' wait.
_BATCH_ROWS = 100_000
_FAILED = {*FAILURES, "invalid"}


@dataclass
class Report:
    """What became of one file. Its rows read are stored, known, summaries or refused."""

    file: str
    format: str | None = None
    read: int = 0
    stored: int = 0
    known: int = 0
    summaries: int = 0
    refused: int = 0
    # Repeats of a kernel make one result, and a row with two backends makes two.
    results: int = 0
    suspect: int = 0
    failed: int = 0
    runs: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    error: KernwatchError | None = None
    # A file in a folder or an archive that holds no results.
    passed_over: bool = False
    # An upload of `publish` that was not read: the store has it, or it is not whole.
    left: bool = False
    why_not_whole: str | None = None


@dataclass
class _Pending:
    report: Report
    parts: list[Labelled]
    # A run file in the store's own journal needs no copy there.
    journaled: bool
    notes: list[Triage] = field(default_factory=list)


@dataclass(frozen=True)
class Importer:
    store: Store
    hints: Hints
    defaults: Defaults = field(default_factory=Defaults)
    journal: bool = True
    # Runs that other tools' results must not join.
    closed: Collection[str] = ()

    def run(self, sources: Sequence[str]) -> Iterator[Report]:
        """Each file's report, once its rows are stored. One bad file stops no other."""
        listed = [(source, list_files(source)) for source in sources]
        with _without_collector():
            yield from self._run(listed)

    def _run(self, listed: list[tuple[str, list[File]]]) -> Iterator[Report]:
        batch: list[_Pending] = []
        nights: dict[str, set[str]] = {"commit": set(), "date": set()}
        # A look at files wants each one's runs, also those that an earlier file has given.
        news, rows = News(None if self.hints.lenient else self.store), 0
        for source, files in listed:
            for file in news.choose(files):
                for member, content in contents(file, news.choose):
                    if not member.published:
                        _require_one_night(self.hints, member, nights)
                    batch.append(self._read(member, content, _near(member, source)))
                    if (rows := rows + batch[-1].report.read) >= _BATCH_ROWS:
                        yield from self._store(batch)
                        batch, rows = [], 0
                        gc.collect(0)
        yield from self._store(batch)
        yield from (_left(upload, why) for upload, why in news.left)

    def _read(self, file: File, content: bytes | KernwatchError | None, near: str) -> _Pending:
        report = Report(file.name, passed_over=content is None)
        pending = _Pending(report, [], Path(file.path).parent == self.store.journal_folder)
        if not isinstance(content, bytes):
            report.error = content
            return pending
        hints = self.hints
        if file.published:  # The flags are for other tools' files in the same bucket.
            hints = Hints(lenient=hints.lenient)
        elif hints.lenient and not file.named:  # A backend then picks among a folder's files.
            hints = replace(hints, backend=None, likely_backend=hints.backend)
        try:
            sheet = read_sheet(file.name, content, hints)
            report.format, pending.notes = sheet.format, sheet.notes
            pending.parts = label(sheet, file.path, near, self.defaults)
        except InputError as error:
            report.passed_over = isinstance(error, UnknownFormatError) and not file.named
            report.error = None if report.passed_over else error
            return pending
        if sheet.format != "run file":
            refused = 0 if hints.lenient else len(sheet.refused)
            pending.parts = _with_plans(pending.parts, refused)
        report.read, report.summaries = sheet.read, sheet.summaries
        report.refused = len(sheet.refused)
        report.refusals = [f"{sheet.counting} {line}: {why}" for line, why in sheet.refused]
        report.assumptions = list(sheet.assumptions)
        if sheet.format == "run file" and not all(data.complete for data in sheet.runs):
            report.assumptions.append(
                "A run in it is partial: it was interrupted, or the file is cut short. A longer "
                "copy adds the rest."
            )
        if file.published and hints != self.hints and not hints.lenient:
            report.assumptions.append(
                "A published run keeps its own labels. To relabel it, name its run file."
            )
        return pending

    def _store(self, batch: list[_Pending]) -> list[Report]:
        if any(pending.parts for pending in batch):
            try:
                with self.store.write() as connection:
                    self._add_results(connection, batch)
            except duckdb.ConversionException as error:
                files = which_files([pending.report.file for pending in batch], 3)
                raise InputError(f"{files}: A number is too large to store. {error}") from None
        for pending in batch:
            if pending.notes:
                pending.report.stored = add_triage(self.store, pending.notes)
                pending.report.known = len(pending.notes) - pending.report.stored
        return [pending.report for pending in batch]

    def _add_results(self, connection: Connection, batch: list[_Pending]) -> None:
        joiner = Joiner(connection, self.closed)
        placed = [
            (pending, part, _place(joiner, part, pending.report))
            for pending in batch
            for part in pending.parts
        ]
        outcomes = iter(add_runs(connection, [place.part for *_, place in placed if place.part]))
        for pending, part, place in placed:
            stored = next(outcomes) if place.part else Ingested(place.run, 0)
            _account(pending.report, part, place, stored.run, stored.added)
            if place.part and stored.changed and self.journal and not pending.journaled:
                write_packed(self.store.journal_folder / packed_name(place.part.run.id), place.part)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Rows form no cycles, and searching them for some takes a third of an import's time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _with_plans(parts: list[Labelled], refused: int) -> list[Labelled]:
    """Refused rows count as planned, unless the file has several commits that they could be of."""
    missing = refused * (len({part.data.run.revision.commit for part in parts}) == 1)

    def planned(data: RunData) -> RunData:
        return replace(data, run=replace(data.run, planned=len(data.measurements) + missing))

    return [replace(part, data=planned(part.data)) for part in parts]


def _left(upload: Upload, why: KernwatchError | None) -> Report:
    name = f"{upload.folder}/*.{upload.mark}.*"
    if isinstance(why, NotWholeError):
        return Report(name, left=True, why_not_whole=str(why))
    return Report(name, left=why is None, error=why)


def _require_one_night(hints: Hints, file: File, seen: dict[str, set[str]]) -> None:
    """A flag may correct one folder's name, but it must not merge a bucket of nights."""
    for name, values in seen.items():
        if getattr(hints, name) and (night := night_in(file.path)):
            values.add(getattr(night, name))
            if len(values) > 1:
                raise InputError(f"The folders name several {name}s. Leave --{name} out.")


def _near(file: File, source: str) -> str:
    """The path from the folder that holds the source. Names further up are not about the file."""
    depth = len(file.name.removeprefix(str(Path(source))).strip("/").split("/"))
    if "://" in source:
        return file.path.partition("://")[2]
    return "/".join(file.path.split("/")[-depth - 2 + file.named :])


def _place(joiner: Joiner, part: Labelled, report: Report) -> Placed:
    if part.rows:
        return joiner.place(part.data, dated=part.dated)
    if report.format == "run file" and joiner.is_plain(part.data):
        return joiner.place_plain(part.data)
    return joiner.place_named(part.data)


def _account(report: Report, part: Labelled, place: Placed, run: str, added: int) -> None:
    results = part.data.measurements
    rows, stored = len(results), added
    if part.rows:
        rows = stored = len({row.line for row in part.rows})
        if added < len(results):
            new = place.part.measurements if place.part else []
            kernels = {(result.problem, result.backend, result.variant) for result in new}
            stored = len(
                {
                    row.line
                    for row in part.rows
                    if (row.problem.id, row.backend, row.variant) in kernels
                }
            )
    report.stored += stored
    report.known += rows - stored - place.differing
    report.results += added
    report.suspect += len([result for result in results if result.suspect])
    report.failed += len([result for result in results if result.status in _FAILED])
    if run not in report.runs:
        report.runs.append(run)
    if place.differing:
        report.refused += place.differing
        fix = "Delete the run column to import them as a new run."
        if report.format == "run file":
            fix = "One copy was edited or damaged; `kernwatch check` tests the store's."
        report.refusals.append(
            f"{count_of(place.differing, 'row')} of the run {run}: the store has other results for "
            f"those kernels, and keeps them. {fix}"
        )
    if place.repeats:
        report.assumptions.append(
            "It has new times for kernels that its commit already has, so it is a further run."
        )


@contextmanager
def scratch_store(like: Store | None = None) -> Iterator[Store]:
    """A store that is thrown away, and starts as a copy of `like`."""
    with tempfile.TemporaryDirectory(prefix="kernwatch-") as folder:
        path = Path(folder) / "scratch.duckdb"
        if like is not None and like.exists:
            with like.as_it_is():
                copy_database(like.path, path)
        yield Store(path)


def remarks(reports: Sequence[Report], most_refusals: int = 20) -> list[str]:
    """The lines to tell the user. What holds for several files is said once."""
    sentences: dict[str, list[str]] = {}
    for report in reports:
        for sentence in report.assumptions:
            sentences.setdefault(sentence, []).append(report.file)
    lines = [f"{which_files(files)}: {sentence}" for sentence, files in sentences.items()]
    if others := [report.file for report in reports if report.passed_over]:
        others.sort(key=lambda name: not name.lower().endswith(".csv"))
        lines.append(f"Passed over, as not results: {which_files(others, 5)}.")
    if known := sum(report.left and not report.why_not_whole for report in reports):
        lines.append(f"Not read again, as the store has them: {count_of(known, 'published run')}.")
    for report in reports:
        if why := report.why_not_whole:
            lines.append(
                f"Skipped {report.file}: it is half uploaded ({why}). An import takes it once "
                "`kernwatch publish` has finished it."
            )
        lines += [f"Refused {report.file}, {why}" for why in report.refusals[:most_refusals]]
        if (more := len(report.refusals) - most_refusals) > 0:
            lines.append(f"Refused {count_of(more, 'more row')} of {report.file}.")
    return lines


def which_files(files: Sequence[str], shown: int = 1) -> str:
    more = f" and {count_of(len(files) - shown, 'more file')}" if len(files) > shown else ""
    return ", ".join(files[:shown]) + more


# The sample: real runs that ship with kernwatch, in a store apart from the user's.


def sample_store() -> Store:
    """Made in the cache on first use, and anew when the shipped files change."""
    files = sorted((paths.DATA / "sample").glob("*.jsonl.gz"))
    edition = digest([(file.name, file.stat().st_size) for file in files])[:8]
    store = Store(paths.cache_folder() / "sample" / edition / "sample.duckdb")
    with store.read() as connection:
        filled = connection.execute("FROM runs LIMIT 1").fetchone()
    if not filled:
        ingest(store, [run for file in files for run in read_run_file(file)])
    return store
