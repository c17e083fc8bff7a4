"""Bringing files into a store."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch import git, paths
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.formats.foreign import read_sheet
from kernwatch.formats.foreign.devices import device_in
from kernwatch.formats.foreign.labels import Labelled, label, night_in
from kernwatch.formats.foreign.registry import TOOLS
from kernwatch.formats.foreign.sheet import Hints, UnknownFormatError
from kernwatch.formats.runfile import packed_name, read_run_file, write_packed
from kernwatch.formats.sources import File, contents, list_files, public_address
from kernwatch.formats.store_data import Contents, StoreData
from kernwatch.history.export import stored_parts
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import Triage
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import RunData, is_future
from kernwatch.store.connecting import copy_database
from kernwatch.store.database import Connection, Store
from kernwatch.store.events import add_triage, adopt_decisions, read_triage
from kernwatch.store.ingest import Ingested, add_runs, ingest
from kernwatch.store.joining import Joiner, Placed
from kernwatch.store.replacing import Arriving, Replacer
from kernwatch.store.rereading import FileReading
from kernwatch.store.transfer import add_contents
from kernwatch.store.upgrade import SCHEMA
from kernwatch.workflows.context import Context
from kernwatch.workflows.corrections import Incoming, say_if_unpublished
from kernwatch.workflows.import_labels import Labeller
from kernwatch.workflows.import_reports import Imported, Refusal, Report, account
from kernwatch.workflows.import_uploads import NewUploads

# Files are stored together up to this many rows, which bounds memory and the readers' wait.
_BATCH_ROWS = 100_000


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
    if adopted or any(
        f.stored or f.results or f.replaced or f.correction == "new" for f in imported.files
    ):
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
            if gained["pin"]:
                context.say(f"Took {count_of(gained['pin'], 'change')} to the pins from {folder}.")
            if changes := gained["workload"]:
                context.say(f"Took {count_of(changes, 'change')} to the workloads from {folder}.")
            if gained["triage"] or gained["hiding"] or gained["amend"]:
                adopted, notes = True, count_of(gained["triage"], "triage note")
                marks = count_of(gained["hiding"], "hiding mark")
                if gained["amend"]:
                    notes += f", {count_of(gained['amend'], 'amendment')}"
                context.say(f"Took {notes} and {marks} from {folder}.")
    return adopted, damaged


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
        uploads, rows = NewUploads(None if self.hints.lenient else self.store), 0
        # A file in memory is an upload to the dashboard, whose sender may only add runs.
        if not self.hints.lenient and all(isinstance(one, str) for one in sources):
            uploads.corrections = Incoming(self.store)
        for source, files in listed:
            for file in uploads.choose(files):
                for member, content in contents(file, uploads.choose):
                    if not member.published:
                        _require_one_night(self.hints, member, nights)
                    corrects = bool(uploads.corrections and uploads.corrections.trusts(member))
                    batch.append(self._read(member, content, _near(member, source), corrects))
                    if (rows := rows + batch[-1].report.read) >= _BATCH_ROWS:
                        yield from self._store(self._labelled(batch))
                        batch, rows = [], 0
        yield from self._store(self._labelled(batch))
        yield from uploads.finish()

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
            sheet = read_sheet(file.name, content, hints, device_in(near))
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
        elif sheet.whole and not hints.lenient:
            sheet.assume(
                "Only its rows are taken. A plain `kernwatch import`, with no flag that relabels "
                "or replaces, also takes the store's hidden runs, decisions and git ancestry."
            )
        report.omitted_rows = Counter(why for _, why in sheet.omitted)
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
        if not self.hints.lenient:
            self._refuse_second_readings(connection, batch)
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

    def _refuse_second_readings(self, connection: Connection, batch: list[_Pending]) -> None:
        parts = [(pending, part) for pending in batch for part in pending.parts if part.rows]
        if not parts:
            return
        replacer = Replacer(connection, [_arriving(*pair, self.hints) for pair in parts])
        for (pending, _), others in zip(parts, replacer.other_readings(), strict=True):
            for run, difference in others.items():
                error = InputError(
                    f"The run {run} has its rows as an earlier release or other flags read them: "
                    f"{difference}. Give --replace to store this reading and hide that one."
                )
                report, pending.parts = pending.report, []
                pending.report = Report(report.file, report.format, error=error)

    def _replace(self, connection: Connection, batch: list[_Pending]) -> None:
        """A published run is its publisher's to correct, so it is only added."""
        own = [pending for pending in batch if pending.file and not pending.file.published]
        parts = [(pending, part) for pending in own for part in pending.parts]
        replacer = Replacer(connection, [_arriving(*pair, self.hints) for pair in parts])
        plans, copies = replacer.plan(), replacer.copies()
        for report in (pending.report for pending in own):
            if left := replacer.left_behind(report.file):
                report.assumptions.append(
                    f"A file of this name also gave {count_of(len(left), 'run')} of other commits, "
                    f"such as {', '.join(left[:5])}. They stay until you `kernwatch hide` them."
                )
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
            account(pending.report, part, place, stored, pending.is_run_file)
            runs.append(stored.run)
            if place.part and stored.changed and self.journal and not pending.journaled:
                write_packed(self.store.journal_folder / packed_name(place.part.run.id), place.part)
        return runs


def _arriving(pending: _Pending, part: Labelled, hints: Hints) -> Arriving:
    named = bool(pending.file and pending.file.named)
    report, reading = pending.report, None
    if part.rows:
        has_other_rows = bool(report.refused or report.omitted)
        backend_given = bool(hints.backend) or report.format not in TOOLS
        reading = FileReading(part.data, report.file, part.rows, has_other_rows, backend_given)
    return Arriving(
        part.data, report.file, not part.rows, part.dated, not hints.date, named, reading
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


@contextmanager
def scratch_store(like: Store | None = None) -> Iterator[Store]:
    """A store that is thrown away, and starts as a copy of `like`."""
    with tempfile.TemporaryDirectory(prefix="kernwatch-") as folder:
        path = Path(folder) / "scratch.duckdb"
        if like is not None and like.exists:
            with like.read_unmigrated():
                copy_database(like.path, path)
        yield Store(path)


def sample_store() -> Store:
    """The real runs that ship with kernwatch, in a cached store for these files and schema."""
    files = sorted((paths.DATA / "sample").glob("*.jsonl.gz"))
    edition = digest([(file.name, file.stat().st_size) for file in (SCHEMA, *files)])[:8]
    store = Store(paths.cache_folder() / "sample" / edition / "sample.duckdb")
    if list_runs(store, Scope()).empty:
        ingest(store, [run for file in files for run in read_run_file(file)])
    return store
