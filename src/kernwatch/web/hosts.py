"""The names that the dashboard answers to.

By DNS rebinding, any web page can point its own name at this server and read the answers. Its
requests still carry that name.
"""

import functools
import ipaddress
import logging
import re
import socket
from collections.abc import Collection
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose
from streamlit import config

from kernwatch.errors import KernwatchError
from kernwatch.secrecy import redact
from kernwatch.settings import load_settings

_HOST = re.compile(r"(?:([\w.-]+?)\.?|\[([\da-f:.]+)\])(?::\d+)?", re.ASCII)
_EVERY_INTERFACE = (None, "", "0.0.0.0", "::")


class HostCheck:
    """Middleware, in front of the pages, their websocket and the API."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._address = config.get_option("server.address")
        self._listed = list(config.get_option("server.allowedHosts"))
        # Streamlit would hold the websocket to that list alone, and the page would stay blank.
        config.set_option("server.allowedHosts", [])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            if scope["type"] != "lifespan":
                self._check(Headers(scope=scope))
        except HTTPException as refusal:
            response = JSONResponse({"error": refusal.detail}, refusal.status_code)
            answer = response if scope["type"] == "http" else WebSocketClose()
        await answer(scope, receive, send)

    def _check(self, headers: Headers) -> None:
        # A proxy that replaces Host gives the visitor's in the second header.
        forwarded = ",".join(headers.getlist("x-forwarded-host")).replace(",", " ").split()
        for host in (headers.get("host", ""), *forwarded):
            name = host_name(host)
            if not name:
                raise HTTPException(400, "The request's Host is not a host name.")
            if not (is_loopback(name) or is_served(name, self._address, self._configured())):
                raise HTTPException(
                    403,
                    f"This dashboard is not served under the name {name}. If it should be, add "
                    "that name to allowed_hosts in kernwatch.toml, or to KERNWATCH_ALLOWED_HOSTS.",
                )

    def _configured(self) -> list[str]:
        try:
            settings = load_settings()
            own = urlsplit(settings.base_url).hostname or ""
        except (KernwatchError, ValueError) as error:
            logging.getLogger(__name__).error(redact(str(error)))
            message = "The settings cannot be read. The server's log says why."
            raise HTTPException(503, message) from None
        return [own, *settings.host_names, *self._listed]


def host_name(host: str) -> str:
    """A Host header's name or address. Empty if it has none."""
    match = _HOST.fullmatch(host.lower())
    return match[1] or match[2] if match else ""


def is_loopback(name: str | None) -> bool:
    address = _ip_address(name or "")
    return name == "localhost" or bool(address and address.is_loopback)


def is_served(name: str, address: str | None, configured: Collection[str]) -> bool:
    """`address` is the one listened on. `configured` may hold patterns, such as *.example.com."""
    own = [address or ""]
    if address in _EVERY_INTERFACE:
        # No web page can rebind an IP address, and in a container the outer ones are not known.
        if _ip_address(name):
            return True
        own = _machine_names()
    return any(fnmatchcase(name, _pattern(entry)) for entry in (*own, *configured))


def _pattern(entry: str) -> str:
    """People paste a name with its port, or a whole URL."""
    host = entry.lower().rpartition("://")[2].partition("/")[0].strip()
    if _ip_address(host):
        return host
    return re.sub(r":\d+$", "", host).strip("[]").rstrip(".")


@functools.cache
def _machine_names() -> list[str]:
    name = socket.gethostname()
    return [name, name.partition(".")[0], socket.getfqdn()]


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
