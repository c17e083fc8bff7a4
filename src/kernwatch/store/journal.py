"""The run files beside a store.

A collector writes `ID.open`, and renames it `ID.jsonl` once the store has its content. An `.open`
file that nobody holds a lock on was left by a collector that died, or that could not store it.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kernwatch import flock
from kernwatch.errors import KernwatchError
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.run import RunData
from kernwatch.model.units import count_of
from kernwatch.store.database import Store
from kernwatch.store.ingest import Stored, ingest
from kernwatch.store.queries import read_partial_parts

_OPEN, _STORED = ".open", ".jsonl"


def open_journal(store: Store, run_id: str) -> Path:
    """The file to append a run to, new or resumed."""
    path = store.journal_folder / f"{run_id}{_OPEN}"
    with contextlib.suppress(FileNotFoundError):
        path.with_suffix(_STORED).rename(path)
    return path


def close_journal(store: Store, path: Path) -> list[Stored]:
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
    """Store what dead collectors left. Gives a line to tell the user for each."""
    if not os.access(store.journal_folder, os.W_OK):
        return []
    messages = []
    for path in sorted(store.journal_folder.glob(f"*{_OPEN}")):
        try:
            with os.fdopen(descriptor := flock.open_to_lock(path), "rb") as file:
                shared = not flock.is_writable(descriptor)
                # An empty file is new, and its collector is about to lock it.
                if file.read(1) and flock.lock(descriptor, path, shared=shared):
                    messages += [
                        f"Stored {count_of(run.added, 'result')} from the journal of {run.run}."
                        for run in close_journal(store, path)
                    ]
        except FileNotFoundError:
            continue
        except (KernwatchError, OSError) as error:
            messages.append(f"The journal {path} is not stored yet. {error}")
    return messages
