"""Hiding and amendments on their way through a bucket, where each is a file beside its run."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from kernwatch.errors import InputError, KernwatchError
from kernwatch.formats.published import CorrectionFile, Upload, run_mark
from kernwatch.formats.records import from_json, to_json
from kernwatch.formats.sources import File
from kernwatch.model.run import is_future, parse_new_commit, parse_new_date
from kernwatch.store.amendments import Known, read_known_runs
from kernwatch.store.database import Connection, Store
from kernwatch.store.events import REPLACED_BY
from kernwatch.store.logbook import CORRECTIONS, Event, add_events, parse_event, stored_events
from kernwatch.workflows.context import Context

# Beside the run files. It has a folder for each place that the store has published to.
UNSENT = ".unsent"


def say_if_unpublished(store: Store, context: Context) -> None:
    if (store.journal_folder / UNSENT).is_dir():
        context.say(
            "This correction is not published yet. The next `kernwatch publish URL`, or night with "
            "--publish, sends it to the stores that import the run from there."
        )


def corrections_by_run(connection: Connection, runs: Mapping[str, Known]) -> dict[str, list[Event]]:
    events = defaultdict(list)
    for event in stored_events(connection):
        if event.kind in CORRECTIONS and event.subject in runs:
            events[runs[event.subject].names[0]].append(event)
    return dict(events)


def replacements(run: str, corrections: Mapping[str, list[Event]]) -> list[str]:
    """The runs that `import --replace` put in its place, and then in theirs."""
    runs = [run]
    for name in runs:
        for event in corrections.get(name, ()):
            if isinstance(named := event.body.get(REPLACED_BY), list):
                runs += [other for other in map(str, named) if other not in runs]
    return runs[1:]


def as_files(events: Iterable[Event]) -> dict[str, bytes]:
    """By each event's id."""
    return {event.id: to_json(vars(event)) for event in events}


class Incoming:
    """The corrections among the files of an import. Only those that the store lacks are fetched.

    Whoever may write to a bucket may correct the runs in it, and none that the store has from
    elsewhere. Whoever may write to a pull request's folder may correct only that one's runs.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        # By each file's name. A `foreign` one is of a run that it may not correct.
        self.outcomes: dict[str, Literal["new", "known", "foreign"] | KernwatchError] = {}
        self._waiting: list[tuple[File, Event]] = []
        # The marks of the runs that are uploaded: all, and those outside pull requests' folders.
        self._uploaded: set[str] = set()
        self._nights: set[str] = set()

    def add(self, files: Sequence[CorrectionFile], uploads: Iterable[Upload]) -> None:
        """A run that is not stored yet gets its corrections first, and so never lacks them."""
        for upload in uploads:
            self._uploaded.add(upload.run_mark)
            if not _pull_requests(next(iter(upload.files.values())).path):
                self._nights.add(upload.run_mark)
        if not files:
            return
        with self._store.read() as connection:
            known = {event.id for event in stored_events(connection)}
        for found in files:
            self.outcomes[found.file.name] = "known" if found.id in known else "foreign"
            try:
                self._waiting += [] if found.id in known else [(found.file, _checked(found))]
            except KernwatchError as error:
                self.outcomes[found.file.name] = error
        self._take(lambda file, run: run is None and not _pull_requests(file.path))

    def trusts(self, file: File) -> bool:
        """Whether an export may bring its events. One that merely lies in a bucket may not."""
        return file.named or not (self._uploaded or "://" in file.path or _pull_requests(file.path))

    def finish(self) -> None:
        """Call it once the runs are stored."""
        self._take(self._may_correct)

    def _may_correct(self, file: File, run: Known | None) -> bool:
        if run is None:
            return False
        if pulls := _pull_requests(file.path):
            return run.pull_request is not None and pulls == {str(run.pull_request)}
        marks = self._nights if run.pull_request is None else self._uploaded
        return not marks.isdisjoint(map(run_mark, run.names))

    def _take(self, allowed: Callable[[File, Known | None], bool]) -> None:
        if not self._waiting:
            return
        with self._store.read() as connection:
            runs = read_known_runs(connection)
        taken = {f.name: event for f, event in self._waiting if allowed(f, runs.get(event.subject))}
        if taken:
            with self._store.write() as connection:
                add_events(connection, taken.values())
            self.outcomes |= dict.fromkeys(taken, "new")
            self._waiting = [pair for pair in self._waiting if pair[0].name not in taken]


def _pull_requests(path: str) -> set[str]:
    return set(re.findall(r"(?:^|/)pull-requests/([^/]*)", path))


def _checked(found: CorrectionFile) -> Event:
    """A correction from a bucket must pass what one on this machine must."""
    try:
        event = parse_event(from_json(dict, found.read()))
        if found.id != event.id:
            raise ValueError("it does not match its name")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"The correction is damaged ({error}). Delete the file; the next `kernwatch publish` "
            "from the store that made it sends it again."
        ) from None
    if event.kind not in CORRECTIONS:
        raise InputError("It neither hides nor amends a run, so it is not taken. Delete the file.")
    if is_future(event.time):
        raise InputError(f"It is dated {event.time}, over a day ahead. Correct the wrong clock.")
    labels = event.body["labels"] if event.kind == "amend" else {}
    for name in ("date", "started", "commit_date"):
        if labels.get(name):
            parse_new_date(labels[name], f"Its {name}")
    if labels.get("commit"):
        parse_new_commit(labels["commit"], "Its commit")
    return event
