"""Buckets: their URLs, and where the clients of S3 and GCS need more than fsspec.

A password or a signature in a URL must reach neither the screen nor the store.
"""

import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from kernwatch.errors import InputError, JobError
from kernwatch.secrecy import hide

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
