"""Run files that arrive over HTTP."""

import gzip
import io
import logging
import tempfile
import zlib
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import Hints
from kernwatch.formats.runfile import is_run_file
from kernwatch.query.alerts import update_alerts
from kernwatch.query.importing import Importer
from kernwatch.secrecy import redact
from kernwatch.store.database import Store
from kernwatch.web.access import is_token, server_token

MAX_BYTES = 64 << 20
_GZIP = b"\x1f\x8b"
_REPORT_KEYS = ("runs", "read", "stored", "known", "refused", "refusals")


class PartlyStored(Exception):
    """Some rows were refused. `answer` has the counts and the reasons."""

    def __init__(self, answer: dict[str, Any]) -> None:
        self.answer = {"error": "Some rows were refused, and the rest are stored.", **answer}


def require_token(request: Request) -> None:
    if not server_token():
        raise HTTPException(403, "Uploads are off. Start the server with KERNWATCH_TOKEN.")
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Headers are decoded as Latin-1, whatever was sent.
    if scheme.lower() != "bearer" or not is_token(given.strip().encode("latin-1")):
        message = "Send this server's token in the header `Authorization: Bearer TOKEN`."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def receive(request: Request) -> bytes:
    _require_within_limit(int(request.headers.get("content-length", 0)))
    body = io.BytesIO()
    try:
        async for chunk in request.stream():
            body.write(chunk)
            _require_within_limit(body.tell())
    except ClientDisconnect:
        raise InputError("The upload was cut short, and nothing of it was stored.") from None
    return body.getvalue()


def store_runs(store: Store, body: bytes) -> dict[str, Any]:
    """As `kernwatch import` would, but nothing other than a run file."""
    content = _unpacked(body) if body.startswith(_GZIP) else body
    # The importer would unpack a second gzip layer, past this limit.
    if content.startswith(_GZIP) or not is_run_file(content[:4096]):
        raise InputError(
            "The body is not a run file. Send one from `kernwatch collect --output` as it is, "
            "with `curl --data-binary @FILE`; other tools' files go through `kernwatch import`."
        )
    with tempfile.TemporaryDirectory(prefix="kernwatch-") as folder:
        path = Path(folder) / "upload.jsonl"
        path.write_bytes(content)
        try:
            (report,) = Importer(store, Hints()).run([str(path)])
        except InputError as error:
            raise InputError(str(error).replace(str(path), "Run file")) from None
    if report.error:
        raise report.error
    try:
        update_alerts(store)
    except Exception as error:  # The results are stored, and the next reader tries again.
        logging.getLogger(__name__).error(redact(f"The alerts could not be updated: {error}"))
    answer = {key: getattr(report, key) for key in _REPORT_KEYS}
    if report.refused:
        raise PartlyStored(answer)
    return answer


def _unpacked(body: bytes) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BYTES + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"The body is a damaged gzip file ({error}). Send it again.") from None
    _require_within_limit(len(content))
    return content


def _require_within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(
            413,
            f"An upload holds {MAX_BYTES >> 20} MiB, packed or unpacked. Send one run at a time, "
            "or use `kernwatch import` on the server.",
        )
