"""Where the clients of S3 and GCS need more than fsspec's plain calls."""

from pathlib import PurePosixPath
from typing import Any

_CONTENT_TYPES = {
    ".csv": "text/csv; charset=utf-8",
    ".gz": "application/gzip",
    ".html": "text/html; charset=utf-8",
    ".json": "application/json",
    ".png": "image/png",
}
# What each protocol's client calls a content type.
_TYPE_KEYWORDS = {"s3": "ContentType", "gs": "content_type"}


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
