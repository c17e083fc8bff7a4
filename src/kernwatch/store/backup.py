"""Backing a store up. A backup is a store like any other: its file, with its journal beside it."""

import re
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.files import sync
from kernwatch.paths import require_writable
from kernwatch.store import journal
from kernwatch.store.check import MissingFile, StoreProblem, check_store, read_every_value
from kernwatch.store.connecting import (
    DamagedError,
    connect,
    copy_database,
    dated_name,
    explaining_errors,
    remove_database,
    wal_of,
)
from kernwatch.store.database import Store
from kernwatch.store.rebuild import rebuild_store

_DATED = re.compile(r"(?P<store>.*)\.backup-(?P<date>\d{8}T\d{6})(?:-(?P<number>\d+))?\.duckdb")


class Backup(NamedTuple):
    path: Path
    journal_folder: Path
    runs: int
    results: int
    run_files: int
    # What is wrong with the store, and what of that could not be mended in the backup.
    damage: list[StoreProblem]
    unmended: list[StoreProblem]


def back_up(store: Store, destination: Path, *, as_folder: bool = False) -> Backup:
    """To a new file, or to a dated one in a folder. The file appears last, and whole.

    The copy is read back, every block against its checksum, before it gets its name. The copy of
    a damaged store is rebuilt, where its sound parts allow that.
    """
    if not (store.exists or journal.run_files(store.journal_folder)):
        raise InputError(f"There is no store at {store.path}. Give --db the store to back up.")
    store.require_ours()
    if as_folder or destination.is_dir():
        destination = dated_name(destination / store.path.name, "backup")
    target = Store(destination, may_be_damaged=True)
    _require_free(store, target)
    require_writable(target.path)
    checked = check_store(store)
    # A file that was copied without its journal is not damaged.
    is_alone = not store.journal_folder.is_dir()
    damage = [one for one in checked.errors if not (is_alone and isinstance(one, MissingFile))]
    try:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".kernwatch-backup-", dir=target.path.parent) as folder:
            copy = Store(Path(folder, "copy.duckdb"))
            _copy(store, copy)
            if checked.errors:
                _mend(copy)
                checked = check_store(copy)
            else:
                _read_back(store, copy)
            for path in (*Path(folder).rglob("*"), Path(folder)):
                sync(path)
            _publish(store, copy, target)
    except OSError as error:
        raise JobError(
            f"Cannot back up to {target.path}: {error.strerror or error}. No backup was made. "
            "Check the permissions and the free space, or give another place."
        ) from error
    counts = checked.runs, checked.results, checked.run_files
    return Backup(target.path, target.journal_folder, *counts, damage, checked.errors)


def newest_backup(folder: Path, store: Store) -> Path:
    """Another store's dated backups count only where this one has none."""
    own: list[tuple[str, int, Path]] = []
    others: list[tuple[str, int, Path]] = []
    for path in folder.glob("[!.]*.duckdb"):
        if dated := _DATED.fullmatch(path.name):
            is_own = f"{dated['store']}.runs" == store.journal_folder.name
            (own if is_own else others).append((dated["date"], int(dated["number"] or 1), path))
        elif ".before-" not in path.name and path.resolve() != store.path:
            written = datetime.fromtimestamp(path.stat().st_mtime, UTC)
            others.append((f"{written:%Y%m%dT%H%M%S}", path.stat().st_mtime_ns, path))
    if not (own or others):
        raise InputError(
            f"There is no backup in {folder}. Give a file that `kernwatch backup` made."
        )
    return max(own or others)[-1]


def _require_free(store: Store, target: Store) -> None:
    for path in (target.path, target.journal_folder):
        if path.exists():
            raise InputError(
                f"{path} exists, and a backup overwrites nothing. Give a new name, or a folder."
            )
    if target.path.is_relative_to(store.journal_folder):
        raise InputError(f"{store.journal_folder} is itself backed up. Give a place outside it.")


def _copy(store: Store, copy: Store) -> None:
    """Writers wait only for the file and the logbook. Run files only grow, so they can follow."""
    failure = None
    copy.journal_folder.mkdir()
    with ExitStack() as held:
        try:
            held.enter_context(store.read_unmigrated() if store.exists else store.shared())
        except DamagedError:
            held.enter_context(store.shared())
        files = journal.run_files(store.journal_folder)
        try:
            for folder in (store.logbook_folder, *journal.marker_folders(store)):
                if folder.is_dir():
                    _copy_folder(folder, copy.journal_folder / folder.name)
            copy_database(store.path, copy.path) if store.exists else copy.path.touch()
        except OSError as error:
            failure = error  # Raised in here, it would be reported as the store's.
    if failure:
        raise failure
    for path in files:
        try:
            _copy_file(journal.current_name(path), copy.journal_folder / path.name)
        except FileNotFoundError:  # Renamed just now.
            _copy_file(journal.current_name(path), copy.journal_folder / path.name)


def _copy_folder(source: Path, target: Path) -> None:
    """A marker may go meanwhile, as its upload ends."""
    target.mkdir()
    for path in source.iterdir():
        with suppress(FileNotFoundError):
            (_copy_folder if path.is_dir() else _copy_file)(path, target / path.name)


def _read_back(store: Store, copy: Store) -> None:
    with (
        explaining_errors(store.path, "back up"),
        closing(connect(copy.path, read_only=False)) as copied,
    ):
        copied.execute("CHECKPOINT")
        read_every_value(copied)


def _mend(copy: Store) -> None:
    with suppress(KernwatchError):
        if replaced := rebuild_store(copy).old_file:
            remove_database(replaced)


def _copy_file(source: Path, target: Path) -> None:
    target.write_bytes(content := source.read_bytes())
    if target.read_bytes() != content:
        raise OSError(f"the copy of {source} differs from it")


def _publish(store: Store, copy: Store, target: Store) -> None:
    _require_free(store, target)
    # Of two backups to one name, the second fails here: a folder with files is not replaced.
    copy.journal_folder.rename(target.journal_folder)
    if wal_of(copy.path).exists():  # A damaged file's log could not be folded in.
        wal_of(copy.path).rename(wal_of(target.path))
    copy.path.rename(target.path)
    sync(target.path.parent)
