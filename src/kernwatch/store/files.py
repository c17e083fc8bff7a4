"""A database's files: copying them, removing them and keeping them under another name."""

import os
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from kernwatch.files import replacing
from kernwatch.store.connecting import copy_file


def wal_of(database: Path) -> Path:
    """DuckDB's write-ahead log. After a crash it holds transactions that the file lacks."""
    return Path(f"{database}.wal")


def copy_database(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copyfile(wal_of(source), wal_of(target))
    copy_file(source, target)


def remove_database(path: Path) -> None:
    path.unlink(missing_ok=True)
    wal_of(path).unlink(missing_ok=True)


def dated_name(store: Path, label: str) -> Path:
    """A free name beside `store`, such as kernwatch.LABEL-20250314T020000.duckdb."""
    stem = f"{store.name.removesuffix('.duckdb')}.{label}-{datetime.now(UTC):%Y%m%dT%H%M%S}"
    names = (store.with_name(f"{stem}{f'-{n}' * (n > 1)}.duckdb") for n in count(1))
    return next(name for name in names if not name.exists())


def keep(path: Path, label: str) -> Path:
    """A second, dated name for a store that is about to be replaced, so it never lacks its own."""
    kept = dated_name(path, label)
    with suppress(FileNotFoundError):
        shutil.copyfile(wal_of(path), wal_of(kept))
    try:
        os.link(path, kept)
    except OSError:  # Not every file system has links.
        with replacing(kept) as unfinished:
            copy_file(path, unfinished)
    return kept


def set_aside(path: Path) -> None:
    """Keeps a damaged file, under a name that nothing reads."""
    names = (Path(f"{path}{f'.{n}' * (n > 1)}.damaged") for n in count(1))
    path.rename(next(name for name in names if not name.exists()))
