"""Bringing files into a store, and accounting for every row of them."""

import io
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kernwatch import git, paths
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.formats.foreign import read_sheet
from kernwatch.formats.foreign.labels import Labelled, label, night_in
from kernwatch.formats.foreign.sheet import Hints, UnknownFormatError
from kernwatch.formats.published import (
    RUN_FILE,
    IncompleteUploadError,
    Parts,
    Upload,
    covers,
    split_corrections,
    split_uploads,
    state_of,
)
from kernwatch.formats.runfile import packed_name, read_run_file, write_packed
from kernwatch.formats.sources import File, contents, list_files, public_address
from kernwatch.formats.store_data import Contents, StoreData
from kernwatch.history.export import stored_parts
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import Triage
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import FAILURES, RunData, is_future
from kernwatch.store.connecting import copy_database
from kernwatch.store.database import Connection, Store
from kernwatch.store.events import add_triage, adopt_decisions, read_triage
from kernwatch.store.ingest import Ingested, add_runs, ingest
from kernwatch.store.joining import Joiner, Placed
from kernwatch.store.replacing import Arriving, Replacer
from kernwatch.store.transfer import add_contents
from kernwatch.store.upgrade import FORMAT
from kernwatch.workflows.context import Context
from kernwatch.workflows.corrections import Incoming, say_if_unpublished
from kernwatch.workflows.import_labels import Labeller

# Files are stored together up to this many rows, which bounds memory and the readers' wait.
_BATCH_ROWS = 100_000
_FAILED = {*FAILURES, "invalid"}
_RECORD_KEYS = (
    *("file", "format", "read", "stored", "known", "summaries", "refused", "results", "suspect"),
    *("failed", "runs", "assumptions", "refusals", "replaced"),
)
_SOME_REFUSED = (
    "The rows named above were refused, and only those. Fix them and import again; no row is "
    "stored twice."
)


class Refusal(NamedTuple):
    # Such as "line 4".
    where: str
    reason: str


class SuspectResult(NamedTuple):
    """A time that was stored, but is left out of means and alerts."""

    run: str
    problem: str
    backend: str
    variant: str
    time_us: float | None
    reason: str


@dataclass
class Report:
    """What became of one file. Each row read is stored, known, a summary or refused."""

    file: str
    format: str | None = None
    read: int = 0
    stored: int = 0
    known: int = 0
    summaries: int = 0
    refused: int = 0
    # Repeats of a kernel make one result, and a row with two backends makes two.
    results: int = 0
    failed: int = 0
    runs: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    refused_rows: list[Refusal] = field(default_factory=list)
    suspects: list[SuspectResult] = field(default_factory=list)
    error: KernwatchError | None = None
    # Why it was not read: a file in a folder holds no results, or a published run is already in
    # the store, or only half uploaded.
    skipped: Literal["no_results", "known", "incomplete", "correction"] | None = None
    why_incomplete: str = ""
    # What became of it, if it hides or amends a published run.
    correction: Literal["new", "known", "foreign"] | None = None
    # The runs that --replace hid for it.
    replaced: list[str] = field(default_factory=list)

    @property
    def suspect(self) -> int:
        return len(self.suspects)

    @property
    def refusals(self) -> list[str]:
        return [f"{where}: {reason}" for where, reason in self.refused_rows]

    @property
    def is_skipped_upload(self) -> bool:
        return self.skipped in ("known", "incomplete", "correction")

    def record(self) -> dict[str, Any]:
        """As in JSON output."""
        values = {key: getattr(self, key) for key in _RECORD_KEYS}
        return values | {"error": self.error and str(self.error)}


@dataclass(frozen=True)
class Import:
    # Files, folders, archives or bucket URLs; or files in memory.
    sources: Sequence[str | File]
    hints: Hints = field(default_factory=Hints)
    dry_run: bool = False
    # Whether to hide what the files gave before.
    replace: bool = False
    # A checkout that gives each file's commit its full SHA, date, ancestry and branch.
    repo: Path | None = None


@dataclass
class Imported:
    """What could be read is stored, whatever else was refused."""

    sources: list[str]
    files: list[Report] = field(default_factory=list)
    # Where a journal's decisions could not be read.
    damaged_lines: list[str] = field(default_factory=list)
    # The results are stored even so, and the next reader updates the alerts.
    alerts_error: JobError | None = None

    def require_success(self) -> None:
        """Raises if anything was refused, or if there was nothing to read."""
        if self.alerts_error:
            raise self.alerts_error
        _require_no_refusal(self.files)
        if not any(f.runs or f.stored or f.known or f.is_skipped_upload for f in self.files):
            raise InputError(f"There are no results in {_list_of(self.sources, 3)}.")
        if damaged := self.damaged_lines:
            raise InputError(
                f"{damaged[0]} is damaged, so the store lacks {count_of(len(damaged), 'decision')}"
                "; all else is stored. Fix or delete such lines, and import again."
            )


def import_files(
    request: Import, context: Context, on_read: Callable[[list[Report]], None] = lambda _: None
) -> Imported:
    """`on_read` gets the reports so far when reading ends, also by an error or a signal."""
    hints, repo = request.hints, request.repo
    if repo:
        git.require_checkout(repo)
        hints = replace(hints, commit=hints.commit and git.new_commit(repo, hints.commit))
    hints = hints.parsed()
    imported = Imported([_shown(source) for source in request.sources])
    with ExitStack() as cleanup:
        if request.dry_run:
            store = cleanup.enter_context(scratch_store(Store(context.store_path)))
        else:
            context.require_lasting_store()
            store = context.open_store()
        cleanup.callback(on_read, imported.files)
        labeller = Labeller(store, hints, repo, context.settings)
        importer = Importer(
            store, hints, labeller, journal=not request.dry_run, replaces=request.replace
        )
        for count, report in enumerate(importer.run(request.sources), 1):
            imported.files.append(report)
            if count % 500 == 0 and not report.is_skipped_upload:
                context.say(f"{count:,} files so far.")
    if request.dry_run:
        return imported
    adopted, imported.damaged_lines = _adopt_decisions(store, request.sources, context)
    if any(report.replaced for report in imported.files):
        say_if_unpublished(store, context)
    if adopted or any(f.results or f.replaced or f.correction == "new" for f in imported.files):
        try:
            context.refresh_alerts(store)
        except JobError as error:
            imported.alerts_error = error
    return imported


def _shown(source: str | File) -> str:
    if isinstance(source, File):
        return source.name
    return public_address(source) if "://" in source else source


def _adopt_decisions(
    store: Store, sources: Sequence[str | File], context: Context
) -> tuple[bool, list[str]]:
    """A store's journal folder brings its decisions. Returns whether any did, and damaged lines."""
    adopted, damaged = False, []
    for folder in (Path(one, store.logbook_folder.name) for one in sources if isinstance(one, str)):
        if os.path.isdir(folder) and folder.resolve() != store.logbook_folder:  # noqa: PTH112
            gained, lines = adopt_decisions(store, folder)
            damaged += lines
            if gained["triage"] or gained["hiding"] or gained["amend"]:
                adopted, notes = True, count_of(gained["triage"], "triage note")
                marks = count_of(gained["hiding"], "hiding mark")
                if gained["amend"]:
                    notes += f", {count_of(gained['amend'], 'amendment')}"
                context.say(f"Took {notes} and {marks} from {folder}.")
    return adopted, damaged


def _require_no_refusal(reports: list[Report]) -> None:
    errors: dict[str, list[str]] = {}
    for report in reports:
        if report.error:
            errors.setdefault(str(report.error), []).append(report.file)
        elif report.refused:
            why = _SOME_REFUSED if report.stored + report.known else "Every row was refused."
            errors.setdefault(why, []).append(report.file)
    if errors:
        kinds = (type(r.error) for r in reports if r.error and not isinstance(r.error, InputError))
        kind: type[KernwatchError] = next(kinds, InputError)
        raise kind("\n".join(f"{_list_of(files, 3)}: {why}" for why, files in errors.items()))


@dataclass
class _NewUploads:
    """Picks the published runs to fetch. The store says what is known, so no list goes stale."""

    # None takes every whole upload.
    store: Store | None
    # None takes no corrections.
    corrections: Incoming | None = None
    # Each upload that was not taken, and why: None if the store has it.
    skipped: list[tuple[Upload, KernwatchError | None]] = field(default_factory=list)

    def choose(self, files: list[File]) -> Iterator[File]:
        """The run file of each new and whole upload, and all files of other origin."""
        uploads, others = split_uploads(files)
        corrections, others = split_corrections(others)
        if self.corrections:
            self.corrections.add(corrections, uploads)
        for upload in uploads:
            try:
                if file := self._run_file(upload):
                    yield file
                else:
                    self.skipped.append((upload, None))
            except KernwatchError as error:
                self.skipped.append((upload, error))
        yield from others

    def _run_file(self, upload: Upload) -> File | None:
        parts, states = self._known
        if upload.state in states:
            return None
        manifest = upload.manifest()
        if not manifest.parts:
            raise IncompleteUploadError("its manifest names no run")
        if covers(parts, manifest.parts):
            return None
        opener = partial(io.BytesIO, upload.run_file(manifest))
        return replace(upload.files[RUN_FILE], open=opener, named=True, published=True)

    @cached_property
    def _known(self) -> tuple[Parts, set[str]]:
        """A run is published whole, or shard by shard. Any other mix needs its manifest read."""
        runs = stored_parts(self.store).values() if self.store else ()
        parts = {name: progress for run in runs for name, progress in run.items()}
        return parts, {*map(state_of, runs), *(state_of({name: parts[name]}) for name in parts)}


@dataclass
class _Pending:
    report: Report
    parts: list[Labelled]
    # A run file in the store's own journal needs no copy there.
    journaled: bool
    is_run_file: bool = False
    notes: list[Triage] = field(default_factory=list)
    file: File | None = None
    # What a whole store's export has besides its runs.
    contents: Contents | None = None


@dataclass(frozen=True)
class Importer:
    store: Store
    hints: Hints
    # None for files that are only looked at.
    labeller: Labeller | None = None
    journal: bool = True
    # Runs that other tools' results must not join.
    closed: Collection[str] = ()
    replaces: bool = False
    any_commit: str | None = None

    def run(self, sources: Sequence[str | File]) -> Iterator[Report]:
        """Each file's report, once its rows are stored. One bad file stops no other."""
        listed = [(s.name, [s]) if isinstance(s, File) else (s, list_files(s)) for s in sources]
        batch: list[_Pending] = []
        nights: dict[str, set[str]] = {"commit": set(), "date": set()}
        # When files are compared, each needs its runs, even those that an earlier file had.
        uploads, rows = _NewUploads(None if self.hints.lenient else self.store), 0
        # A file in memory is an upload to the dashboard, whose sender may only add runs.
        if corrects := not self.hints.lenient and all(isinstance(one, str) for one in sources):
            uploads.corrections = Incoming(self.store)
        for source, files in listed:
            for file in uploads.choose(files):
                for member, content in contents(file, uploads.choose):
                    if not member.published:
                        _require_one_night(self.hints, member, nights)
                    batch.append(self._read(member, content, _near(member, source), corrects))
                    if (rows := rows + batch[-1].report.read) >= _BATCH_ROWS:
                        yield from self._store(self._labelled(batch))
                        batch, rows = [], 0
        yield from self._store(self._labelled(batch))
        yield from (_skipped(upload, why) for upload, why in uploads.skipped)
        if uploads.corrections:
            uploads.corrections.finish()
            for name, outcome in uploads.corrections.outcomes.items():
                if isinstance(outcome, KernwatchError):
                    yield Report(name, error=outcome)
                else:
                    yield Report(name, skipped="correction", correction=outcome)

    def _read(
        self, file: File, content: bytes | KernwatchError | None, near: str, corrects: bool
    ) -> _Pending:
        report = Report(file.name, skipped="no_results" if content is None else None)
        pending = _Pending(
            report, [], Path(file.path).parent == self.store.journal_folder, file=file
        )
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
            pending.parts = label(sheet, file.path, near, self.any_commit)
        except InputError as error:
            if isinstance(error, UnknownFormatError) and not file.named:
                report.skipped = "no_results"
            else:
                report.error = error
            return pending
        pending.is_run_file = sheet.is_run_file
        if sheet.is_run_file and Path(file.path).parent.suffix == self.store.journal_folder.suffix:
            pending.parts = [replace(part, copied_from="journal") for part in pending.parts]
        if not sheet.is_run_file:
            refused = 0 if hints.lenient else len(sheet.refused)
            pending.parts = _with_plans(pending.parts, refused)
        report.read, report.summaries = sheet.read, sheet.summaries
        if (
            sheet.whole
            and corrects
            and not self.replaces
            and _are_as_read(pending.parts, sheet.runs)
        ):
            self._take_whole(pending, sheet.whole)
        report.refused = len(sheet.refused)
        report.refused_rows = [Refusal(f"{sheet.counting} {n}", why) for n, why in sheet.refused]
        report.assumptions = list(sheet.assumptions)
        if sheet.is_run_file and not all(data.complete for data in sheet.runs):
            report.assumptions.append(
                "A run in it is partial: it was interrupted, or the file is cut short. A longer "
                "copy adds the rest."
            )
        if file.published and hints != self.hints and not hints.lenient:
            report.assumptions.append(
                "A published run keeps its own labels. To relabel it, name its run file."
            )
        return pending

    def _take_whole(self, pending: _Pending, whole: StoreData) -> None:
        """A run that the store has from other rows, and so in other parts, takes only the rows."""
        stored, run_of = stored_parts(self.store), whole.contents.run_of
        known = {part for parts in stored.values() for part in parts}
        by_rows = stored.keys() - {run for part, run in run_of.items() if part in known}
        rows = sum(len(part.data.measurements) for part in pending.parts)
        pending.parts = [part for part in pending.parts if part.data.run.id in by_rows]
        pending.parts += [
            Labelled(d, copied_from="journal")
            for d in whole.parts
            if run_of[d.run.id] not in by_rows
        ]
        pending.report.read += sum(len(part.data.measurements) for part in pending.parts) - rows
        pending.is_run_file, pending.contents = True, whole.contents

    def _labelled(self, batch: list[_Pending]) -> list[_Pending]:
        """Without the runs and decisions that have no place in the store."""
        if not self.labeller:
            return batch
        outcomes = iter(self.labeller.complete([part for one in batch for part in one.parts]))
        for pending in batch:
            report, parts, pending.parts = pending.report, pending.parts, []
            errors = []
            for part, outcome in zip(parts, outcomes, strict=False):
                if isinstance(outcome, InputError):
                    errors.append(outcome)
                    rows = len({row.line for row in part.rows} or part.data.measurements)
                    where = f"{count_of(rows, 'row')} of {part.data.run.revision.commit[:12]}"
                    report.refused += rows
                    report.refused_rows.append(Refusal(where, str(outcome)))
                else:
                    pending.parts.append(outcome.part)
                    report.assumptions = [*dict.fromkeys(report.assumptions + outcome.assumptions)]
            if errors and not pending.parts:
                pending.report = Report(report.file, report.format, error=errors[0])
            if not self.labeller.is_copying:
                _refuse_future_notes(pending, self.store)
        return batch

    def _store(self, batch: list[_Pending]) -> list[Report]:
        if any(pending.parts for pending in batch):
            self.store.upgrade()  # A store that is refused is no fault of the files.
            try:
                with self.store.write() as connection:
                    (self._replace if self.replaces else self._add_results)(connection, batch)
            except InputError as error:  # Such as a metric that the store defines differently.
                if len(batch) > 1:
                    return [report for pending in batch for report in self._store([pending])]
                return [Report(batch[0].report.file, batch[0].report.format, error=error)]
        for pending in batch:
            if pending.notes:
                pending.report.stored = add_triage(self.store, pending.notes)
                pending.report.known = len(pending.notes) - pending.report.stored
        return [pending.report for pending in batch]

    def _add_results(self, connection: Connection, batch: list[_Pending]) -> None:
        joiner = Joiner(connection, self.closed)
        placed = [
            (pending, part, _place(joiner, part, pending.is_run_file))
            for pending in batch
            for part in pending.parts
        ]
        self._add_placed(connection, placed)
        for pending in batch:
            if pending.contents:
                add_contents(connection, pending.contents)

    def _replace(self, connection: Connection, batch: list[_Pending]) -> None:
        """A published run is its publisher's to correct, so it is only added."""
        own = [pending for pending in batch if pending.file and not pending.file.published]
        parts = [(pending, part) for pending in own for part in pending.parts]
        replacer = Replacer(connection, [_arriving(*pair, self.hints) for pair in parts])
        plans, copies = replacer.plan(), replacer.copies()
        copied = add_runs(connection, [data for _, data in copies])
        joiner, placed = Joiner(connection, replacer.hidden, anew=True), []
        for (pending, part), plan in zip(parts, plans, strict=True):
            new = replace(part, data=plan.data, dated=plan.dated)
            place = (
                Placed(plan.kept, None) if plan.kept else _place(joiner, new, pending.is_run_file)
            )
            placed.append(
                (replace(pending, journaled=False) if plan.hides else pending, new, place)
            )
        placed += [
            (pending, part, _place(joiner, part, is_run_file=True))
            for pending in batch
            if pending.file and pending.file.published
            for part in pending.parts
        ]
        runs = self._add_placed(connection, placed)
        for _, data in copies if self.journal else ():
            write_packed(self.store.journal_folder / packed_name(data.run.id), data)
        files: dict[str, str] = {}
        successors = [(old, new.run) for (old, _), new in zip(copies, copied, strict=True)]
        for (pending, _), plan, run in zip(parts, plans, runs, strict=False):
            pending.report.replaced = [*dict.fromkeys([*pending.report.replaced, *plan.hides])]
            files |= dict.fromkeys(plan.hides, pending.report.file)
            successors += [(old, run) for old in plan.hides]
        replacer.hide(files, successors)
        for report in (pending.report for pending in own if pending.report.results):
            if not report.replaced:
                report.assumptions.append("It replaces nothing: no visible run is known to be its.")

    def _add_placed(
        self, connection: Connection, placed: list[tuple[_Pending, Labelled, Placed]]
    ) -> list[str]:
        """Returns the run of each."""
        runs = []
        outcomes = iter(add_runs(connection, [place.part for *_, place in placed if place.part]))
        for pending, part, place in placed:
            stored = next(outcomes) if place.part else Ingested(place.run, 0)
            _account(pending, part, place, stored.run, stored.added)
            runs.append(stored.run)
            if place.part and stored.changed and self.journal and not pending.journaled:
                write_packed(self.store.journal_folder / packed_name(place.part.run.id), place.part)
        return runs


def _arriving(pending: _Pending, part: Labelled, hints: Hints) -> Arriving:
    named = bool(pending.file and pending.file.named)
    return Arriving(
        part.data, pending.report.file, not part.rows, part.dated, not hints.date, named
    )


def _are_as_read(parts: list[Labelled], runs: list[RunData]) -> bool:
    """Whether no flag has made other runs of them."""
    return [part.data.run.id for part in parts] == [data.run.id for data in runs]


def _refuse_future_notes(pending: _Pending, store: Store) -> None:
    if future := {note for note in pending.notes if is_future(note.time)}:
        with store.read() as connection:
            future -= set(read_triage(connection))
    for note in filter(future.__contains__, pending.notes):
        why = f"its time is {note.time}, which is over a day ahead. Correct it."
        pending.report.refused += 1
        pending.report.refused_rows.append(Refusal(f"the decision about {note.alert}", why))
    pending.notes = [note for note in pending.notes if note not in future]


def _with_plans(parts: list[Labelled], refused: int) -> list[Labelled]:
    """Refused rows count as planned, unless the file has several commits that they could be of."""
    missing = refused * (len({part.data.run.revision.commit for part in parts}) == 1)

    def planned(data: RunData) -> RunData:
        return replace(data, run=replace(data.run, planned=len(data.measurements) + missing))

    return [replace(part, data=planned(part.data)) for part in parts]


def _skipped(upload: Upload, why: KernwatchError | None) -> Report:
    name = f"{upload.folder}/*.{upload.mark}.*"
    if isinstance(why, IncompleteUploadError):
        return Report(name, skipped="incomplete", why_incomplete=str(why))
    return Report(name, error=why) if why else Report(name, skipped="known")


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


def _place(joiner: Joiner, part: Labelled, is_run_file: bool) -> Placed:
    if part.rows:
        return joiner.place(part.data, dated=part.dated)
    if is_run_file and joiner.is_plain(part.data):
        return joiner.place_plain(part.data)
    return joiner.place_named(part.data)


def _account(pending: _Pending, part: Labelled, place: Placed, run: str, added: int) -> None:
    report, results = pending.report, part.data.measurements
    rows, stored = len(results), added
    if part.rows:
        rows = stored = len({row.line for row in part.rows})
        if added < len(results):
            new = place.part.measurements if place.part else []
            kernels = {result.key for result in new}
            stored = len({row.line for row in part.rows if row.key in kernels})
    report.stored += stored
    report.known += rows - stored - place.differing
    report.results += added
    report.suspects += [
        SuspectResult(run, one.problem, one.backend, one.variant, one.time_us, one.suspect)
        for one in results
        if one.suspect
    ]
    report.failed += len([result for result in results if result.status in _FAILED])
    if run not in report.runs:
        report.runs.append(run)
    if place.differing:
        report.refused += place.differing
        fix = "Delete the run column to import them as a new run."
        if pending.is_run_file:
            fix = "One copy was edited or damaged; `kernwatch check` tests the store's."
        where = f"{count_of(place.differing, 'row')} of the run {run}"
        why = f"the store has other results for those kernels, and keeps them. {fix}"
        report.refused_rows.append(Refusal(where, why))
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
            with like.read_unmigrated():
                copy_database(like.path, path)
        yield Store(path)


def remarks(reports: Sequence[Report], most_refusals: int = 20) -> list[str]:
    """What was assumed, skipped and refused. What holds for several files is said once."""
    sentences: dict[str, list[str]] = {}
    for report in reports:
        for sentence in report.assumptions:
            sentences.setdefault(sentence, []).append(report.file)
    lines = [f"{_list_of(files)}: {sentence}" for sentence, files in sentences.items()]
    if others := [report.file for report in reports if report.skipped == "no_results"]:
        others.sort(key=lambda name: not name.lower().endswith(".csv"))
        lines.append(f"Skipped, as not results: {_list_of(others, 5)}.")
    if known := sum(report.skipped == "known" for report in reports):
        lines.append(f"Not read again, as the store has them: {count_of(known, 'published run')}.")
    if new := sum(report.correction == "new" for report in reports):
        lines.append(f"Took {count_of(new, 'correction')}: runs that were hidden or amended.")
    if foreign := [report.file for report in reports if report.correction == "foreign"]:
        lines.append(f"Skipped, as the run to correct is not published there: {_list_of(foreign)}.")
    if replaced := [*dict.fromkeys(run for report in reports for run in report.replaced)]:
        rest = f" and {len(replaced) - 5:,} more" * (len(replaced) > 5)
        lines.append(
            f"Hidden, as replaced: {', '.join(replaced[:5])}{rest}. What other files gave them is "
            "kept, under new ids."
        )
    for report in reports:
        if why := report.why_incomplete:
            lines.append(
                f"Skipped {report.file}: it is half uploaded ({why}). An import takes it once "
                "`kernwatch publish` has finished it."
            )
        lines += [f"Refused {report.file}, {why}" for why in report.refusals[:most_refusals]]
        if (more := len(report.refusals) - most_refusals) > 0:
            lines.append(f"Refused {count_of(more, 'more row')} of {report.file}.")
    return lines


def _list_of(files: Sequence[str], shown: int = 1) -> str:
    more = f" and {count_of(len(files) - shown, 'more file')}" if len(files) > shown else ""
    return ", ".join(files[:shown]) + more


def sample_store() -> Store:
    """The real runs that ship with kernwatch, in a cached store for these files and format."""
    files = sorted((paths.DATA / "sample").glob("*.jsonl.gz"))
    edition = digest(FORMAT, [(file.name, file.stat().st_size) for file in files])[:8]
    store = Store(paths.cache_folder() / "sample" / edition / "sample.duckdb")
    if list_runs(store, Scope()).empty:
        ingest(store, [run for file in files for run in read_run_file(file)])
    return store
