"""Sending a run's files to a folder or a bucket."""

import io
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from kernwatch.errors import InputError, JobError
from kernwatch.formats.addresses import public_address, require_client, user_in
from kernwatch.formats.buckets import list_objects, put_object
from kernwatch.formats.published import (
    MANIFEST,
    NotWholeError,
    Place,
    Upload,
    covers,
    split_uploads,
)
from kernwatch.formats.sources import File
from kernwatch.model.hashing import digest
from kernwatch.paths import require_writable
from kernwatch.secrecy import redact

T = TypeVar("T")

# Each request gets this long, and a second more for each so many bytes.
PATIENCE_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 50_000
_TRIES = 3
_KINDS = "Give a folder, s3://BUCKET/PATH or gs://BUCKET/PATH."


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
        """Only a folder can be asked without the network."""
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
            with suppress(NotWholeError):
                if covers((manifest := upload.manifest()).parts, place.parts):
                    upload.run_file(manifest)
                    return True
        return False

    def send(self, place: Place, files: Mapping[str, bytes]) -> None:
        """It looks at what arrived: another machine may have been sending the same run."""
        system, folder = self._system, self._path(place)
        if not system.async_impl:  # A bucket has no folders, and s3fs would make a missing bucket.
            self._ask(partial(system.makedirs, folder, exist_ok=True))
        for _ in range(_TRIES):
            for name, data in place.with_manifest(files).items():
                self._ask(partial(put_object, system, f"{folder}/{name}", data), len(data))
            if self.has(place):
                with suppress(JobError):  # The login may not be allowed to delete.
                    self._remove_earlier(place)
                return
        raise JobError(f"The files at {self.shown} do not read back as they were sent.")

    def _remove_earlier(self, place: Place) -> None:
        """What was sent of the run before it was resumed, or got its other shards."""
        for upload in filter(place.is_of_same_run, self._uploads(place)):
            try:
                earlier = covers(place.parts, upload.manifest().parts)
            except NotWholeError:
                earlier = True
            if earlier and upload.mark != place.mark:
                for file in upload.files.values():
                    self._ask(partial(self._system.rm_file, file.path))

    def _uploads(self, place: Place) -> list[Upload]:
        system, folder = self._system, self._path(place)
        system.invalidate_cache()
        found = self._ask(partial(list_objects, system, folder))
        sizes = {path: info.get("size") or 0 for path, info in found.items()}
        files = (File(p, p, size, partial(self._fetch, p, size)) for p, size in sizes.items())
        return split_uploads(files)[0]

    def _fetch(self, path: str, size: int) -> io.BytesIO:
        return io.BytesIO(self._ask(partial(self._system.cat_file, path), size))

    def _path(self, place: Place) -> str:
        return f"{self._opened[1].rstrip('/')}/{place.folder}"

    @property
    def _system(self) -> Any:
        return self._opened[0]

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        system, root = self._ask(partial(url_to_fs, self._url, skip_instance_cache=True))
        return system, root

    def _ask(self, request: Callable[[], T], size: int = 0) -> T:
        """In a thread that can be left behind: not every client, or mount, has a time limit."""
        answer: Future[T] = Future()

        def work() -> None:
            try:
                answer.set_result(request())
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
