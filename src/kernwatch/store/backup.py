"""A backup is a store like any other: its file, with its journal folder beside it."""

import shutil
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from kernwatch.errors import InputError, JobError
from kernwatch.paths import require_writable
from kernwatch.store.check import read_every_value
from kernwatch.store.connecting import connect, explained
from kernwatch.store.database import Store
from kernwatch.store.files import copy_database, dated_name, sync
from kernwatch.store.survey import StoredPart, present_name, read_stored_parts, run_files


class Backup(NamedTuple):
    path: Path
    journal_folder: Path
    runs: int
    results: int
    run_files: int


def back_up(store: Store, destination: Path, *, as_folder: bool = False) -> Backup:
    """To a new file, or to a dated one in a folder. The file appears last, and whole."""
    if not store.exists:
        raise InputError(f"There is no store at {store.path}. Give --db the store to back up.")
    with store.as_it_is():
        pass  # Refuses a newer store before anything is made.
    if as_folder or destination.is_dir():
        destination = dated_name(destination / store.path.name, "backup")
    target = Store(destination, may_be_damaged=True)
    _require_free(store, target)
    require_writable(target.path)
    try:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".kernwatch-backup-", dir=target.path.parent) as folder:
            copy = Store(Path(folder, "copy.duckdb"))
            parts, files = _copy(store, copy)
            for path in (*Path(folder).rglob("*"), Path(folder)):
                sync(path)
            _publish(store, copy, target)
    except OSError as error:
        raise JobError(
            f"Cannot back up to {target.path}: {error.strerror or error}. No backup was made. "
            "Check the permissions and the free space, or give another place."
        ) from error
    runs, results = {part.run for part in parts}, sum(part.results for part in parts)
    return Backup(target.path, target.journal_folder, len(runs), results, files)


def _require_free(store: Store, target: Store) -> None:
    for path in (target.path, target.journal_folder):
        if path.exists():
            raise InputError(
                f"{path} exists, and a backup overwrites nothing. Give a new name, or a folder."
            )
    if target.path.is_relative_to(store.journal_folder):
        raise InputError(f"{store.journal_folder} is itself backed up. Give a place outside it.")


def _copy(store: Store, copy: Store) -> tuple[list[StoredPart], int]:
    """Writers wait only for the file and the logbook. Run files only grow, so they can follow."""
    failure = None
    copy.journal_folder.mkdir()
    with store.as_it_is() as connection:
        parts, files = read_stored_parts(connection), run_files(store.journal_folder)
        try:
            if store.logbook_folder.is_dir():
                shutil.copytree(store.logbook_folder, copy.logbook_folder, copy_function=_copy_file)
                copy.logbook_folder.chmod(copy.journal_folder.stat().st_mode)
            copy_database(store.path, copy.path)
        except OSError as error:
            failure = error  # Raised in here, it would be laid at the store's door.
    if failure:
        raise failure
    for path in files:
        try:
            _copy_file(present_name(path), copy.journal_folder / path.name)
        except FileNotFoundError:  # Renamed just now.
            _copy_file(present_name(path), copy.journal_folder / path.name)
    with explained(store.path, "back up"), closing(connect(copy.path, read_only=False)) as copied:
        copied.execute("CHECKPOINT")
        read_every_value(copied)
        if read_stored_parts(copied) != parts:
            raise JobError("The copy differs from the store, so no backup was made. Try again.")
    return parts, len(files)


def _copy_file(source: str | Path, target: str | Path) -> None:
    Path(target).write_bytes(content := Path(source).read_bytes())
    if Path(target).read_bytes() != content:
        raise OSError(f"the copy of {source} differs from it")


def _publish(store: Store, copy: Store, target: Store) -> None:
    _require_free(store, target)
    # Of two backups to one name, the second fails here: a folder with files is not replaced.
    copy.journal_folder.rename(target.journal_folder)
    copy.path.rename(target.path)
    sync(target.path.parent)
