"""The folders that `publish` writes, and sending them to a folder or a bucket.

Runs of one commit may share a folder, and so may other tools' files. So every file's name carries
a mark of its run and of how far that run had got. Two machines never write to one name unless they
hold the same results, and a listing alone shows an import what is new, or half uploaded.

A run that is hidden or amended later keeps its files, and gains one for each correction.
"""

import hashlib
import io
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.formats.records import from_record
from kernwatch.formats.sources import (
    DAMAGED,
    MAX_FILE_BYTES,
    File,
    list_objects,
    public_address,
    put_object,
    require_client,
    user_in,
)
from kernwatch.model.kernel import digest
from kernwatch.model.labels import labels_of
from kernwatch.model.run import RunData
from kernwatch.paths import require_writable
from kernwatch.secrecy import redact

FORMAT = 1
MANIFEST, RUN_FILE = "manifest.json", "run.jsonl.gz"
_MARKED = re.compile(
    r"(?P<what>.*?)\.(?P<mark>[\w-]*\.kw-[0-9a-f]{6}-(?P<state>[0-9a-f]{12}))\.(?P<end>.*)"
)
_CORRECTION = re.compile(r"correction\.kw-[0-9a-f]{6}\.(?P<id>[0-9a-f]+)\.json")
_MOST_CORRECTION_BYTES = 4 << 20
# Each request gets this long, and a second more for each so many bytes.
PATIENCE_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 50_000
_TRIES = 3
_KINDS = "Give a folder, s3://BUCKET/PATH or gs://BUCKET/PATH."

T = TypeVar("T")


class IncompleteUploadError(KernwatchError):
    """The upload is still going on, or was cut."""


@dataclass(frozen=True, order=True)
class UploadState:
    """How far a part of a run has got. A part only ever grows."""

    complete: bool
    results: int
    checkpoints: int


Parts = Mapping[str, UploadState]


@dataclass(frozen=True)
class Content:
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Content":
        return cls(len(data), hashlib.sha256(data).hexdigest())


@dataclass(frozen=True)
class Manifest:
    format: int
    parts: dict[str, UploadState]
    files: dict[str, Content]


def state_of(parts: Parts) -> str:
    return digest({name: vars(progress) for name, progress in parts.items()})[:12]


def covers(held: Parts, parts: Parts) -> bool:
    return all(name in held and held[name] >= progress for name, progress in parts.items())


def progress_of(parts: Iterable[RunData]) -> dict[str, UploadState]:
    return {
        part.run.id: UploadState(part.complete, len(part.measurements), len(part.checkpoints))
        for part in parts
    }


def run_mark(run: str) -> str:
    return f"kw-{digest(run)[:6]}"


@dataclass(frozen=True)
class Place:
    """Where a run's files go."""

    folder: str
    mark: str
    parts: dict[str, UploadState]

    @classmethod
    def of(cls, run: str, parts: list[RunData]) -> "Place":
        first = parts[0].run
        return cls.at(run, labels_of(first), first.revision.pull_request, progress_of(parts))

    @classmethod
    def at(cls, run: str, labels: Mapping[str, str], number: int | None, parts: Parts) -> "Place":
        """`number` is that of the run's pull request."""
        date = datetime.fromisoformat(labels["date"])
        folder = f"{date:%Y-%m-%d}.sha_{labels['commit']}.timestamp_{int(date.timestamp())}"
        label = re.sub(r"[^A-Za-z0-9]+", "-", labels["device"])[:40].strip("-")
        if number is not None:  # Scripts take each folder at the top for a night of main's.
            folder, label = f"pull-requests/{number}/{folder}", f"pr-{number}-{label}"
        return cls(folder, f"{label}.{run_mark(run)}-{state_of(parts)}", dict(parts))

    def name(self, plain: str) -> str:
        return plain.replace(".", f".{self.mark}.", 1)

    def with_manifest(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Under their marked names, in the order to send them."""
        named = {self.name(plain): data for plain, data in files.items()}
        manifest = Manifest(FORMAT, self.parts, {name: Content.of(named[name]) for name in named})
        return named | {self.name(MANIFEST): json.dumps(asdict(manifest), indent=1).encode()}

    def is_of_same_run(self, upload: "Upload") -> bool:
        return upload.mark.rpartition("-")[0] == self.mark.rpartition("-")[0]


@dataclass
class Upload:
    """The files in one folder that have one mark, by their plain names."""

    folder: str
    mark: str
    state: str
    files: dict[str, File] = field(default_factory=dict)

    @property
    def run_mark(self) -> str:
        return _run_mark_in(self.mark)

    def manifest(self) -> Manifest:
        try:
            record = json.loads(self._read(MANIFEST))
            if isinstance(record, dict) and record.get("format", FORMAT) != FORMAT:
                raise InputError("A newer kernwatch published it. Upgrade this one.")
            return from_record(Manifest, record)
        except (ValueError, RecursionError):
            raise IncompleteUploadError("its manifest is cut short or damaged") from None

    def run_file(self, manifest: Manifest) -> bytes:
        """Only if the upload is whole. The other files are not fetched: their sizes must do."""
        sizes = {_base_name(file): file.size for file in self.files.values()}
        lacking = [name for name, own in manifest.files.items() if sizes.get(name) != own.size]
        if lacking:
            raise IncompleteUploadError(f"{lacking[0]} is missing or cut short")
        data = self._read(RUN_FILE)
        if Content.of(data) != manifest.files.get(_base_name(self.files[RUN_FILE])):
            raise IncompleteUploadError("its run file is not the one in its manifest")
        return data

    def _read(self, plain: str) -> bytes:
        try:
            with self.files[plain].open() as stream:
                return stream.read(MAX_FILE_BYTES + 1)
        except (KeyError, FileNotFoundError, InputError):
            raise IncompleteUploadError(f"it has no {plain.partition('.')[0]} file") from None
        except (OSError, *DAMAGED) as error:
            raise InputError(f"Cannot read it: {error}.") from None


def split_uploads(files: Iterable[File]) -> tuple[list[Upload], list[File]]:
    """What `publish` wrote, and the other files. One that the user named counts as another."""
    uploads: dict[tuple[str, str], Upload] = {}
    others = []
    for file in files:
        folder, _, name = file.name.rpartition("/")
        if not file.named and (match := _MARKED.fullmatch(name)):
            key = folder, match["mark"]
            upload = uploads.setdefault(key, Upload(folder or ".", match["mark"], match["state"]))
            upload.files[f"{match['what']}.{match['end']}"] = file
        else:
            others.append(file)
    return list(uploads.values()), others


class CorrectionFile(NamedTuple):
    # The id of its event, so that a listing alone shows whether it is new.
    id: str
    file: File

    def read(self) -> bytes:
        try:
            with self.file.open() as stream:
                return stream.read(_MOST_CORRECTION_BYTES)
        except (OSError, *DAMAGED) as error:
            raise InputError(f"Cannot read it: {error}.") from None


def split_corrections(files: Iterable[File]) -> tuple[list[CorrectionFile], list[File]]:
    matches = [(_CORRECTION.fullmatch(_base_name(file)), file) for file in files]
    corrections = [CorrectionFile(match["id"], file) for match, file in matches if match]
    return corrections, [file for match, file in matches if not match]


def _run_mark_in(mark: str) -> str:
    return mark.rpartition(".")[2].rpartition("-")[0]


def _base_name(file: File) -> str:
    return file.name.rpartition("/")[2]


class Destination:
    """Making one checks the URL, and sends nothing."""

    def __init__(self, url: str) -> None:
        if re.match(r"https?://", url):
            raise InputError(
                f"Cannot publish to a web address. {_KINDS} AWS_ENDPOINT_URL names an S3 server "
                "of your own."
            )
        if "://" in url:
            require_client(url)
            self._url, self.shown = url, public_address(url)
            if "://" not in self.shown:
                raise InputError(f"The URL names no bucket or folder. {_KINDS}")
        elif not url.strip() or re.match(r"\w{2,}:", url):
            raise InputError(f"That is neither a folder nor a URL. {_KINDS}")
        else:
            self._url = self.shown = str(Path(url).expanduser().resolve())
        # The same place has the same key, whatever its password is today.
        self.key = digest(self.shown.removeprefix("file://"), user_in(url))

    def require_writable(self) -> None:
        """Only a folder can be checked without the network."""
        if "://" not in self._url:
            try:
                require_writable(Path(self._url, MANIFEST))
            except JobError:
                raise JobError(
                    f"Cannot write into {self.shown}. Give a folder that you may write to."
                ) from None

    def has(self, place: Place) -> bool:
        """Whether a whole upload there has all that the run has."""
        for upload in filter(place.is_of_same_run, self._uploads(place)):
            with suppress(IncompleteUploadError):
                if covers((manifest := upload.manifest()).parts, place.parts):
                    upload.run_file(manifest)
                    return True
        return False

    def send(self, place: Place, files: Mapping[str, bytes]) -> None:
        """Reads the upload back, since another machine may have been sending the same run.

        If one of its files is missing or truncated, all are sent again.
        """
        for _ in range(_TRIES):
            self._put(place, place.with_manifest(files))
            if self.has(place):
                with suppress(JobError):  # The login may not be allowed to delete.
                    self._remove_earlier(place)
                return
        raise JobError(f"The files at {self.shown} do not read back as they were sent.")

    def corrections_at(self, place: Place) -> dict[str, int] | None:
        """Each one's size, by its id. None if nothing of the run was uploaded there."""
        uploads, others = split_uploads(self._files(place))
        if not any(map(place.is_of_same_run, uploads)):
            return None
        return {found.id: found.file.size for found in split_corrections(others)[0]}

    def send_corrections(self, place: Place, files: Mapping[str, bytes]) -> None:
        """`files` are by the events' ids."""
        mark = _run_mark_in(place.mark)
        self._put(place, {f"correction.{mark}.{name}.json": files[name] for name in files})

    def _put(self, place: Place, files: Mapping[str, bytes]) -> None:
        system, folder = self._system, self._path(place)
        if not system.async_impl:  # A bucket has no folders, and s3fs would make a missing bucket.
            self._request(partial(system.makedirs, folder, exist_ok=True))
        for name, data in files.items():
            self._request(partial(put_object, system, f"{folder}/{name}", data), len(data))

    def _remove_earlier(self, place: Place) -> None:
        """What was sent of the run before it was resumed, or got its other shards."""
        for upload in filter(place.is_of_same_run, self._uploads(place)):
            try:
                earlier = covers(place.parts, upload.manifest().parts)
            except IncompleteUploadError:
                earlier = True
            if earlier and upload.mark != place.mark:
                for file in upload.files.values():
                    self._request(partial(self._system.rm_file, file.path))

    def _uploads(self, place: Place) -> list[Upload]:
        return split_uploads(self._files(place))[0]

    def _files(self, place: Place) -> list[File]:
        system, folder = self._system, self._path(place)
        system.invalidate_cache()
        found = self._request(partial(list_objects, system, folder))
        sizes = {path: info.get("size") or 0 for path, info in found.items()}
        return [File(p, p, size, partial(self._fetch, p, size)) for p, size in sizes.items()]

    def _fetch(self, path: str, size: int) -> io.BytesIO:
        return io.BytesIO(self._request(partial(self._system.cat_file, path), size))

    def _path(self, place: Place) -> str:
        return f"{self._opened[1].rstrip('/')}/{place.folder}"

    @property
    def _system(self) -> Any:
        return self._opened[0]

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        system, root = self._request(partial(url_to_fs, self._url, skip_instance_cache=True))
        return system, root

    def _request(self, call: Callable[[], T], size: int = 0) -> T:
        """In a thread that can be left behind: not every client, or mount, has a time limit."""
        answer: Future[T] = Future()

        def work() -> None:
            try:
                answer.set_result(call())
            except Exception as error:  # Each bucket's client has errors of its own.
                answer.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        seconds = PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        if not wait([answer], seconds).done:
            raise JobError(f"{self.shown} did not answer in {seconds:.0f} s. Check the network.")
        if error := answer.exception():
            why = redact(str(error) or type(error).__name__).rstrip(".")
            raise JobError(
                f"Cannot write to {self.shown}: {why}. Check the address, the login and the free "
                "space."
            )
        return answer.result()
