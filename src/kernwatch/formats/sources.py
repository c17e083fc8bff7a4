"""The files behind a path or a URL. Archives are read in memory, and never unpacked to disk."""

import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.model.metric import format_bytes
from kernwatch.secrecy import hide, redact

MAX_FILE_BYTES = 512 << 20
MAX_UNPACKED_BYTES = 4 << 30
MAX_MEMBERS = 100_000
_NESTED_ARCHIVES = 2
# In a folder or an archive, files with other endings are not opened.
_ENDINGS = (
    *("", ".csv", ".tsv", ".txt", ".log", ".out", ".json", ".jsonl", ".open", ".parquet"),
    *(".gz", ".zip"),
)
DAMAGED = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


@dataclass(frozen=True)
class File:
    name: str
    # The whole path, whose folders may name a night.
    path: str
    size: int
    open: Callable[[], IO[bytes]]
    # Whether the user named this very file, and not a folder or an archive that holds it.
    named: bool = False
    # The run file of a whole upload of `publish`.
    published: bool = False

    @classmethod
    def in_memory(cls, name: str, data: bytes) -> "File":
        return cls(name, name, len(data), partial(io.BytesIO, data), named=True)

    @property
    def may_hold_results(self) -> bool:
        path = PurePosixPath(self.name)
        hidden = path.name.startswith((".", "~$")) or "__MACOSX" in path.parts
        return self.named or (path.suffix.lower() in _ENDINGS and not hidden)


Chooser = Callable[[list[File]], Iterable[File]]


def list_files(source: str) -> list[File]:
    """A file, or everything under a folder, in order of name."""
    if "://" in source:
        return _bucket_files(source)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder {source}.")
    if not path.is_dir():
        return [replace(_local(path), named=True)]
    return [_local(file) for file in sorted(_walk(path)) if file.is_file()]


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names)


def _local(path: Path) -> File:
    whole = os.path.normpath(path.absolute())
    return File(_printable(str(path)), whole, path.stat().st_size, lambda: path.open("rb"))


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()


def _bucket_files(url: str) -> list[File]:
    from fsspec.core import url_to_fs

    require_client(url)
    shown = public_address(url)
    with _reaching(shown):
        system, root = url_to_fs(url, skip_instance_cache=True)
        info = None
        with suppress(PermissionError):  # A login that is limited to ROOT/* may not ask for ROOT.
            info = system.info(root)
        if info and info["type"] != "directory":
            opener = partial(_open_remote, system, root, shown)
            return [File(shown, shown, info.get("size") or 0, opener, named=True)]
        found = list_objects(system, root)
    if not (info or found):
        raise InputError(f"There is nothing at {shown} that this login may read.")
    names = {path: f"{shown}/{path.removeprefix(root).lstrip('/')}" for path in sorted(found)}
    return [
        File(name, name, found[path].get("size") or 0, partial(_open_remote, system, path, name))
        for path, name in names.items()
    ]


def _open_remote(system: Any, path: str, shown: str) -> IO[bytes]:
    with _reaching(shown), system.open(path, "rb") as file:
        return io.BytesIO(file.read(MAX_FILE_BYTES + 1))


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is nothing at {url}.") from None
    except ImportError as error:
        raise JobError(f"Cannot open {url}: {error}.") from None
    except ValueError as error:
        raise InputError(redact(f"Cannot open {url}: {error}.")) from None
    except Exception as error:  # Each bucket's client has errors of its own.
        why = redact(str(error))
        raise JobError(f"Cannot read {url}: {why}. Check the address and the login.") from None


def contents(
    file: File, choose: Chooser, depth: int = _NESTED_ARCHIVES, allowance: list[int] | None = None
) -> Iterator[tuple[File, bytes | KernwatchError | None]]:
    """The file's bytes, or each chosen member's. A file that is not worth opening has None."""
    allowance = allowance or [MAX_UNPACKED_BYTES]  # Shared by an archive and those inside it.
    if not file.may_hold_results:
        yield file, None
        return
    try:
        data = _read(file)
        members = _members(file, data, depth, allowance) if data[:4] == b"PK\x03\x04" else None
    except KernwatchError as error:
        yield file, error
        return
    except OSError as error:
        yield file, InputError(f"Cannot read it: {error.strerror or error}.")
        return
    except DAMAGED as error:
        yield file, InputError(f"Cannot unpack it: {error}. Copy it again, with no password.")
        return
    if members is None:
        yield file, data
    for member in choose(members or []):
        yield from contents(member, choose, depth - 1, allowance)


def _read(file: File) -> bytes:
    too_large = InputError(f"It is over the limit of {format_bytes(MAX_FILE_BYTES)}; split it.")
    if file.size > MAX_FILE_BYTES:
        raise too_large
    with file.open() as stream:
        data = _up_to_limit(stream)
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_FILE_BYTES:
        data = _up_to_limit(gzip.GzipFile(fileobj=io.BytesIO(data)))
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    if data[257:262] == b"ustar":
        raise InputError("It is a tar archive. Unpack it and import the folder, or use zip.")
    return data


def _up_to_limit(stream: IO[bytes] | gzip.GzipFile) -> bytes:
    whole = io.BytesIO()
    while whole.tell() <= MAX_FILE_BYTES and (chunk := stream.read(1 << 20)):
        whole.write(chunk)
    return whole.getvalue()


def _members(file: File, data: bytes, depth: int, allowance: list[int]) -> list[File]:
    """zipfile gives no more of a member than its stated size, so the sizes can be trusted."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
    if any(info.filename in ("xl/workbook.xml", "content.xml") for info in infos):
        raise InputError("It is a spreadsheet's own file. Save the sheet as CSV, and import that.")
    allowance[0] -= sum(info.file_size for info in infos)
    if not depth or allowance[0] < 0 or len(infos) > MAX_MEMBERS:
        raise InputError(
            f"It is over an archive's limits: {format_bytes(MAX_UNPACKED_BYTES)} unpacked, "
            f"{MAX_MEMBERS:,} files, and one archive deep within another. Unpack it yourself."
        )
    members = []
    for info in sorted(infos, key=lambda info: info.filename):
        inner = info.filename.replace("\\", "/")
        opener = partial(archive.open, info)
        members.append(File(f"{file.name}/{inner}", f"{file.path}/{inner}", info.file_size, opener))
    return members


# Buckets. A password or a signature in a URL must reach neither the screen nor the store.

# A key may hold a slash. Digits between the colon and a slash are a port.
_LOGIN = re.compile(
    r"(?<=://)(?:(?P<user>[^/:]*):(?!\d+/)(?P<password>[^@]*(?:@[^/]*)?)|(?P<alone>[^/]*))@"
)
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_CONTENT_TYPES = {
    ".csv": "text/csv; charset=utf-8",
    ".gz": "application/gzip",
    ".html": "text/html; charset=utf-8",
    ".json": "application/json",
    ".png": "image/png",
}
# What each protocol's client calls a content type.
_TYPE_KEYWORDS = {"s3": "ContentType", "gs": "content_type"}


def public_address(url: str) -> str:
    return _LOGIN.sub("", url).partition("?")[0].rstrip("/")


def user_in(url: str) -> str:
    login = _LOGIN.search(url)
    return (login["user"] or login["alone"] or "") if login else ""


def require_client(url: str) -> None:
    """Checks that fsspec can open such a URL here. Nothing is sent."""
    from fsspec import get_filesystem_class

    login, shown = _LOGIN.search(url), public_address(url)
    password = (login and login["password"]) or ""
    for secret in (password, unquote(password), url.partition("?")[2]):
        hide(secret)
    for protocol in url.partition("://")[0].split("::"):
        if login and protocol in _PACKAGES:
            raise InputError(
                f"{shown} takes no login in its URL. Leave it out, and set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY for S3, or GOOGLE_APPLICATION_CREDENTIALS for GCS."
            )
        try:
            get_filesystem_class(protocol)
        except ValueError:
            raise InputError(
                f"Cannot open {shown}: the protocol is not known. Give a folder, s3://BUCKET/PATH, "
                "gs://BUCKET/PATH or another URL of fsspec's."
            ) from None
        except ImportError as error:
            package = _PACKAGES.get(protocol)
            fix = f"Run `pip install {package}`" if package else str(error).rstrip(".")
            raise JobError(f"Cannot open {shown}: a package is missing. {fix}.") from None
    if re.search("[/?#]", password):
        raise InputError(f"In the password for {shown}, write / as %2F, ? as %3F and # as %23.")


def list_objects(system: Any, folder: str) -> dict[str, dict[str, Any]]:
    """Everything under a folder, also with a login that is limited to FOLDER/*."""
    try:
        return dict(system.find(folder, detail=True))
    except PermissionError:
        parent, _, name = folder.rstrip("/").rpartition("/")
        if not (parent and "s3" in _protocols(system)):
            raise
    # After an empty listing s3fs asks for the key FOLDER, unless it is given a prefix.
    return dict(system.find(parent, prefix=f"{name}/", detail=True))


def put_object(system: Any, path: str, data: bytes) -> None:
    """With a content type, without which a browser downloads a report and does not show it."""
    kind = _CONTENT_TYPES.get(PurePosixPath(path).suffix, "application/octet-stream")
    keywords = (_TYPE_KEYWORDS[name] for name in _protocols(system) if name in _TYPE_KEYWORDS)
    system.pipe_file(path, data, **dict.fromkeys(keywords, kind))


def _protocols(system: Any) -> tuple[str, ...]:
    return (system.protocol,) if isinstance(system.protocol, str) else tuple(system.protocol)
