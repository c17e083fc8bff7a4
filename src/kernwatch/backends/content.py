"""Identifying a local build of a compiler by the content of its files."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kernwatch import files, paths
from kernwatch.errors import JobError
from kernwatch.model.kernel import digest

# The hash of a larger file is remembered, since every worker asks for it.
_LARGE_BYTES = 1 << 20


def content_hash(found: Iterable[Path]) -> str:
    """The same for a copy of the files, whatever their names and times."""
    return digest(sorted(set(map(_file_hash, found))))


def is_from_a_tree(wheel: metadata.Distribution) -> bool:
    """Whether pip built it from a folder, which may hold any patch."""
    return "dir_info" in (wheel.read_text("direct_url.json") or "")


def _file_hash(path: Path) -> str:
    stat = path.stat()
    if stat.st_size > _LARGE_BYTES:
        stamp = digest(stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
        with suppress(OSError, JobError):  # The cache may be read-only, or have no locks.
            return _remembered(path, stamp)
    return _sha256(path)


def _remembered(path: Path, stamp: str) -> str:
    note = paths.cache_folder() / "file-hashes" / digest(str(path.resolve()))
    note.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(note, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
        files.lock(file.fileno(), note, wait=True)
        # The stamp comes last, so that half a note matches nothing.
        known, _, stamped = file.read().partition(" ")
        if stamped != stamp:
            known = _sha256(path)
            file.seek(0)
            file.truncate()
            file.write(f"{known} {stamp}")
    return known


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
