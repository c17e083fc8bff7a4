"""The run files beside a store.

A collector writes `ID.open`, and renames it `ID.jsonl` once the store has its content. An `.open`
file that nobody holds a lock on was left by a collector that died, or that could not store it.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernwatch import files
from kernwatch.errors import KernwatchError
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.metric import count_of
from kernwatch.model.run import RunData
from kernwatch.store.database import Connection, Store
from kernwatch.store.ingest import Ingested, ingest
from kernwatch.store.queries import read_partial_parts

_OPEN, _STORED = ".open", ".jsonl"
_ENDINGS = (_STORED, f"{_STORED}.gz", _OPEN)


def open_journal(store: Store, run_id: str) -> Path:
    """The file to append a run to, new or resumed."""
    path = store.journal_folder / f"{run_id}{_OPEN}"
    with contextlib.suppress(FileNotFoundError):
        path.with_suffix(_STORED).rename(path)
    return path


def close_journal(store: Store, path: Path) -> list[Ingested]:
    stored = ingest(store, read_run_file(path))
    path.rename(path.with_suffix(_STORED))
    return stored


def partial_runs(store: Store, commit: str) -> Iterator[RunData]:
    """A commit's unfinished runs whose journals are here, the newest first."""
    with store.read() as connection:
        run_ids = read_partial_parts(connection, commit)
    for run_id in run_ids:
        if (path := store.journal_folder / f"{run_id}{_STORED}").is_file():
            yield from read_run_file(path)


def recover(store: Store) -> list[str]:
    """Store what dead collectors left. Returns a message for each."""
    messages = []
    for path, outcome in store_abandoned(store):
        if isinstance(outcome, Ingested):
            results = count_of(outcome.added, "result")
            messages.append(f"Stored {results} from the journal of {outcome.run}.")
        else:
            messages.append(f"The journal {path} is not stored yet. {outcome}")
    return messages


def store_abandoned(store: Store) -> Iterator[tuple[Path, Ingested | KernwatchError | OSError]]:
    if not os.access(store.journal_folder, os.W_OK):
        return
    for path in sorted(store.journal_folder.glob(f"*{_OPEN}")):
        try:
            with os.fdopen(descriptor := files.open_to_lock(path), "rb") as file:
                shared = not files.is_writable(descriptor)
                # An empty file is new, and its collector is about to lock it.
                if file.read(1) and files.lock(descriptor, path, shared=shared):
                    yield from ((path, run) for run in close_journal(store, path))
        except FileNotFoundError:
            continue
        except (KernwatchError, OSError) as error:
            yield path, error


class StoredPart(NamedTuple):
    part: str
    run: str
    results: int
    complete: bool
    checkpoints: int


def run_files(folder: Path) -> list[Path]:
    """Listed twice, since one listing can miss a file that a collector renames just then."""
    paths = {*folder.glob("[!.]*"), *folder.glob("[!.]*")}
    return sorted({current_name(path) for path in paths if path.name.endswith(_ENDINGS)})


def current_name(path: Path) -> Path:
    """A collector renames its file as it ends, and back as it resumes."""
    other = path.with_suffix({_OPEN: _STORED, _STORED: _OPEN}.get(path.suffix, path.suffix))
    return other if not path.exists() and other.exists() else path


def marker_folders(store: Store) -> list[Path]:
    """Those of the empty files that stand for uploads still owed, and for notifications sent."""
    return [store.journal_folder / name for name in (".unsent", ".receipts")]


def is_open(path: Path) -> bool:
    return path.suffix == _OPEN


def part_id_of(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(_STORED).removesuffix(_OPEN)


def read_stored_parts(connection: Connection) -> list[StoredPart]:
    query = """SELECT part, run, results, complete, checkpoints FROM parts JOIN runs USING (run_key)
               ORDER BY parts.rowid"""
    return [StoredPart(*row) for row in connection.execute(query).fetchall()]
