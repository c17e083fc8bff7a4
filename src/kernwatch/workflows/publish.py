"""Publishing runs to a folder or a bucket."""

import io
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwatch.errors import InputError, JobError, unknown
from kernwatch.formats.export_writer import SCHEMA, write_as_csv
from kernwatch.formats.published import RUN_FILE, Destination, Parts, Place, progress_of
from kernwatch.formats.runfile import packed
from kernwatch.formats.table import write_csv
from kernwatch.github import current_event
from kernwatch.history.baselines import usual_sides
from kernwatch.history.export import export_tables, run_names, stored_parts, whole_run
from kernwatch.history.references import load_references
from kernwatch.history.runs import Scope, list_runs
from kernwatch.history.trends import load_roofline
from kernwatch.model.kernel import digest
from kernwatch.model.metric import count_of, format_bytes
from kernwatch.model.run import DIRTY, RunData
from kernwatch.model.selection import Selection
from kernwatch.ops import op_words, sort_ops
from kernwatch.report.comparison import ComparisonReport
from kernwatch.report.records import row_records
from kernwatch.report.roofline import lay_out, roofline_png
from kernwatch.report.run_page import Chart, run_page
from kernwatch.settings import Settings
from kernwatch.store.amendments import read_known_runs, read_run_labels
from kernwatch.store.database import Store
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.context import Context
from kernwatch.workflows.corrections import UNSENT, as_files, corrections_by_run, replacements
from kernwatch.workflows.maintain import list_hidden

_MOST_NAMED_OPS = 3


@dataclass(frozen=True)
class Publish:
    """With neither `commit` nor `runs`, the run that ended last."""

    url: str
    scope: Scope = field(default_factory=Scope)
    commit: str | None = None
    runs: Sequence[str] = ()


@dataclass(frozen=True)
class PublishedRun:
    run: str
    folder: str
    # False if the folder already held it.
    uploaded: bool


def publish(request: Publish, context: Context) -> list[PublishedRun]:
    Destination(request.url)  # A bad URL is refused before the store is opened.
    if request.commit is not None and request.runs:
        raise InputError("Give --commit or --run, not both.")
    store = context.open_store(for_reading=True)
    chosen = _choose_runs(store, request, context)
    return publish_runs(store, request.url, chosen, context)


def require_publishable(url: str) -> None:
    """Needs no network, so a long job can check it before it starts."""
    Destination(url).require_writable()


def note_unsent(store: Store, url: str, run: str) -> None:
    """Makes the next publish to this URL send the run too."""
    _Unsent(store, Destination(url).key).add([run])


def publish_runs(
    store: Store, url: str, run_ids: Sequence[str], context: Context
) -> list[PublishedRun]:
    """These runs, those that did not reach this URL before, and the corrections that it lacks.

    A shard's id names its run.
    """
    destination = Destination(url)
    unsent = _Unsent(store, destination.key)
    # Noted first, so that they are sent later even if the store is busy or this process is killed.
    try:
        unsent.add(run_ids)
        next_time = "the next publish to this URL sends what is left"
    except OSError:
        next_time = "publish again"
    names = run_names(store)
    if missing := [name for name in run_ids if name not in names]:
        raise unknown("run", missing[0], names)
    waiting = dict.fromkeys(names[name] for name in run_ids)
    noted = unsent.among(names)
    if earlier := {names[name] for name in noted}.difference(waiting):
        visible = [run for run in list_runs(store, Scope())["run"] if run in earlier]
        waiting |= dict.fromkeys(visible)
        if visible:
            context.say(
                f"Also sending {count_of(len(visible), 'run')} that did not arrive earlier."
            )
    publisher = _Publisher(store, destination, context)
    published: list[PublishedRun] = []
    for run in waiting:
        try:
            published.append(publisher.send_run(run))
        except JobError as error:
            left = count_of(len(waiting) - len(published), "run")
            raise JobError(
                f"{error}\n{left} not published. Nothing is lost from the store; {next_time}."
            ) from None
        with suppress(OSError):
            unsent.remove(name for name in noted if names[name] == run)
    try:
        return published + publisher.send_corrections(waiting)
    except JobError as error:
        raise JobError(
            f"{error}\nThe corrections to earlier runs are not all published; the next publish to "
            "this URL sends what is left."
        ) from None


@dataclass(frozen=True)
class _Unsent:
    """The runs still to be published: a file for each, so that several publishers need no lock."""

    store: Store
    # A hash of the address, which may hold a password.
    key: str

    @property
    def _folder(self) -> Path:
        return self.store.journal_folder / UNSENT / self.key

    def add(self, runs: Iterable[str]) -> None:
        for run in runs:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / digest(run)).touch()

    def among(self, runs: Iterable[str]) -> list[str]:
        noted = {note.name for note in self._folder.glob("*")}
        return [run for run in runs if digest(run) in noted] if noted else []

    def remove(self, runs: Iterable[str]) -> None:
        for run in runs:
            (self._folder / digest(run)).unlink(missing_ok=True)


def _choose_runs(store: Store, request: Publish, context: Context) -> list[str]:
    runs = list_runs(store, request.scope)
    hidden = set(list_hidden(store, request.scope)["run"])
    if runs.empty and not hidden:
        raise InputError("There is no run to publish. `kernwatch collect` or `import` adds some.")
    if request.commit is not None:
        return list(
            load_references(store, context.settings).find(request.scope, request.commit)["run"]
        )
    if request.runs:
        known = set(runs["run"]) | hidden
        if missing := [name for name in request.runs if name not in known]:
            raise unknown("run", missing[0], known)
        return list(request.runs)
    if runs.empty:
        context.say("Every run is hidden, so there are only corrections to publish.")
        return []
    ended = runs.assign(ended=runs["finished"].fillna(runs["started"]))
    last = ended.sort_values(["ended", "run_key"]).iloc[-1]
    if others := int((runs["commit"] == last["commit"]).sum()) - 1:
        context.say(
            f"The latest run's commit has {count_of(others, 'other run')}; "
            f"--commit {last['commit'][:12]} publishes all."
        )
    return [last["run"]]


class _Publisher:
    def __init__(self, store: Store, destination: Destination, context: Context) -> None:
        self._store, self._destination, self._context = store, destination, context
        with store.read() as connection:
            self._known = read_known_runs(connection)
            self._corrections = corrections_by_run(connection, self._known)

    def send_run(self, run: str) -> PublishedRun:
        destination, parts = self._destination, whole_run(self._store, run)
        place, held = self._find(run, progress_of(parts))
        folder = f"{destination.shown}/{place.folder}"
        if destination.has(place):
            self._context.say(f"Run {run} is already in {folder}/.")
            return PublishedRun(run, folder, uploaded=False)
        files = _run_files(self._store, run, parts, self._context.settings)
        if held is None and run in self._corrections:  # First, or an import might miss them.
            destination.send_corrections(place, as_files(self._corrections[run]))
        destination.send(place, files)
        size = format_bytes(sum(map(len, files.values())))
        report = f"{folder}/{place.name('report.html')}"
        self._context.say(f"Published run {run} ({size}). Its report: {report}")
        return PublishedRun(run, folder, uploaded=True)

    def send_corrections(self, chosen: Collection[str]) -> list[PublishedRun]:
        """Of the runs that are there. Returns the runs that it sent in place of replaced ones.

        A pull request's job, and a job that publishes a pull request, correct no other run.
        """
        runs, event = list(self._corrections), current_event()
        pulls = [self._known[run].pull_request for run in chosen]
        if (event and event.pull_request) or (pulls and all(pulls)):
            runs = [run for run in runs if run in chosen]
        if not runs:
            return []
        published: list[PublishedRun] = []
        parts, count = stored_parts(self._store), 0
        visible = set(list_runs(self._store, Scope())["run"])
        for run in runs:
            place, held = self._find(run, parts[run])
            files = as_files(self._corrections[run])
            if held is None or not (files := _lacking(files, held)):
                continue
            # First, or an import would hide the run's rows and lack those that replace them.
            for other in replacements(run, self._corrections):
                if other in visible and other not in (*chosen, *(one.run for one in published)):
                    published.append(self.send_run(other))
            self._destination.send_corrections(place, files)
            count += len(files)
        if count:
            self._context.say(f"Published {count_of(count, 'correction')}: hidden or amended runs.")
        return published

    def _find(self, run: str, parts: Parts) -> tuple[Place, dict[str, int] | None]:
        """A run stays in the folder that it was first sent to. Also gives its corrections there."""
        with self._store.read() as connection:
            labels = read_run_labels(connection, run)
        number = self._known[run].pull_request
        places = [Place.at(run, own, number, parts) for own in (labels.own, *labels.earlier)]
        if run in self._corrections:
            for place in {(place.folder, place.mark): place for place in places}.values():
                if (held := self._destination.corrections_at(place)) is not None:
                    return place, held
        return places[0], None


def _lacking(files: dict[str, bytes], sizes: dict[str, int]) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if sizes.get(name) != len(data)}


def _run_files(
    store: Store, name: str, parts: list[RunData], settings: Settings
) -> dict[str, bytes]:
    """By their plain names. The run file comes first, as it matters most."""
    runs = list_runs(store, Scope())
    own = runs[runs["run"] == name]
    if own.empty:
        raise InputError(f"The run {name} is hidden. `kernwatch unhide` brings it back.")
    results = pa.concat_tables([SCHEMA.empty_table(), *export_tables(store, own, Selection())])
    files = {RUN_FILE: packed(parts)} | _by_op(results)
    comparison = _comparison(store, own.iloc[0], settings)
    if comparison:
        write_csv(row_records(comparison.rows), text := io.StringIO())
        files["compare.csv"] = text.getvalue().encode()
    charts = _rooflines(store, own) if own["ok"].any() else {}
    files |= {f"roofline_{subject}.png": chart.png for subject, chart in charts.items()}
    distinct = [*dict.fromkeys(charts.values())]
    page = run_page(store, own, results.to_pandas(), comparison, distinct, settings)
    return files | {"report.html": page.encode()}


def _by_op(results: pa.Table) -> dict[str, bytes]:
    files = {}
    for op in sort_ops(results["op"].unique().to_pylist()):
        write_as_csv([results.filter(pc.field("op") == op)], text := io.StringIO())
        files[f"results_{_file_label(op)}.csv"] = text.getvalue().encode()
    return files


def _file_label(name: str, taken: Collection[str] = ()) -> str:
    """A run file may give an op or a type any name, which must not become a path."""
    label = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60]
    return label if label == name and name not in taken else f"{label}-{digest(name)[:6]}"


def _comparison(store: Store, run: pd.Series, settings: Settings) -> ComparisonReport | None:
    scope = Scope(run["project"], device=run["device"])
    base, head = usual_sides(load_references(store, settings), scope, run["run"])
    return (
        compare_commits(store, scope, Selection(), base, head, settings=settings) if base else None
    )


def _rooflines(store: Store, own: pd.DataFrame) -> dict[str, Chart]:
    """Combined, by op and by type. Selections with the same kernels share one drawing."""
    whole = load_roofline(store, own, Selection())
    if whole.points.empty:
        return {}
    run = own.iloc[0]
    source = f"{run['project']} {run['commit'][:8]}"
    if run["branch"].endswith(DIRTY):
        source += f", on {run['branch']}"
    elif pd.notna(run["pull_request"]):
        source += f", pull request {int(run['pull_request'])}"
    every, taken = whole.points, {"combined", *whole.dtypes}
    subjects = [("combined", "All kernels", every)]
    for op in sort_ops(every["op"]):
        subjects.append((_file_label(op, taken), op_words(op).heading, every[every["op"] == op]))
    subjects += [(_file_label(name), name, every[every["dtype"] == name]) for name in whole.dtypes]
    drawn: dict[tuple[int, ...], Chart] = {}
    charts = {}
    for subject, heading, points in subjects:
        if (kernels := tuple(points.index)) and kernels not in drawn:
            peaks = [peak for peak in whole.peaks if peak.dtype in set(points["dtype"])]
            names = [op_words(op).heading for op in sort_ops(points["op"])]
            ops = ", ".join(names) if len(names) <= _MOST_NAMED_OPS else f"{len(names)} ops"
            picture = lay_out(replace(whole, points=points, peaks=peaks), f"{ops} · {source}")
            drawn[kernels] = Chart(heading, picture.title, roofline_png(picture))
        if kernels:
            charts[subject] = drawn[kernels]
    return charts
