"""A file of any size, plain or gzipped, in pieces."""

import gzip
import os
import zlib
from collections.abc import Generator, Iterable
from pathlib import Path

from kernwatch.errors import InputError

CHUNK_BYTES = 1 << 20
# For traces and logs, which are streamed. A gzipped file counts as unpacked.
MAX_STREAMED_BYTES = 8 << 30
# For CSVs and configs, which are read whole.
MAX_BYTES = 16 << 20


def read_chunks(path: Path) -> Generator[bytes, None, None]:
    """It never seeks, so a pipe works too."""
    too_big = InputError(
        f"{path} is over the limit of {MAX_STREAMED_BYTES >> 30} GiB, unpacked, for a trace or "
        "log. Record fewer steps."
    )
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_STREAMED_BYTES:
                raise too_big
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            size = 0
            while chunk := stream.read(CHUNK_BYTES):
                if (size := size + len(chunk)) > MAX_STREAMED_BYTES:
                    raise too_big
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}. Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def whole(chunks: Iterable[bytes], path: Path) -> bytes:
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over the limit of 16 MiB for a list of problems.")
    return bytes(data)
