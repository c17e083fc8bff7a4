"""The names that the dashboard answers to, and who may change the store over HTTP.

By DNS rebinding, any web page can point its own name at this server and read the answers. Its
requests still carry that name. Everyone who can reach the pages may read them.
"""

import functools
import hmac
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import cast
from urllib.parse import urlsplit

import streamlit as st
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose
from streamlit import config, net_util

from kernwatch import git
from kernwatch.errors import KernwatchError
from kernwatch.secrecy import redact
from kernwatch.settings import Settings, load_settings
from kernwatch.web.markup import muted, show

_HOST = re.compile(r"(?:([\w.-]+?)\.?|\[([\da-f:.]+)\])(?::\d+)?", re.ASCII)
_EVERY_INTERFACE = (None, "", "0.0.0.0", "::")
_SETTINGS_KEY = "kernwatch.settings"
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
# Microsoft Entra has a claim of its own for it.
_VERIFIED_CLAIMS = ("email_verified", "xms_edov")
# Recorded for someone who has the token and gives no name.
TOKEN_USER = "token"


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
                self._check(scope)
        except HTTPException as refusal:
            response = JSONResponse({"error": refusal.detail}, refusal.status_code)
            answer = response if scope["type"] == "http" else WebSocketClose()
        await answer(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # A proxy that replaces Host gives the visitor's in the second header.
        forwarded = ",".join(headers.getlist("x-forwarded-host")).replace(",", " ").split()
        for host in (headers.get("host", ""), *forwarded):
            name = host_name(host)
            if not name:
                raise HTTPException(400, "The request's Host is not a host name.")
            if not (is_loopback(name) or is_served(name, self._address, self._configured(scope))):
                raise HTTPException(
                    403,
                    f"This dashboard is not served under the name {name}. If it should be, add "
                    "that name to allowed_hosts in kernwatch.toml, or to KERNWATCH_ALLOWED_HOSTS.",
                )

    def _configured(self, scope: Scope) -> list[str]:
        try:
            settings = request_settings(scope)
            own = urlsplit(settings.base_url).hostname or ""
        except (KernwatchError, ValueError) as error:
            logging.getLogger(__name__).error(redact(str(error)))
            message = "The settings cannot be read. The server's log says why."
            raise HTTPException(503, message) from None
        return [own, *settings.host_names, *self._listed]


def request_settings(scope: Scope) -> Settings:
    """Loaded once for each request, so an edit of the file needs no restart."""
    if _SETTINGS_KEY not in scope:
        scope[_SETTINGS_KEY] = load_settings()
    return cast(Settings, scope[_SETTINGS_KEY])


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


def stay_inside() -> None:
    """Streamlit asks an outside service for this machine's address when it sees a foreign origin,
    and has no option against it."""
    vars(net_util)["get_external_ip"] = lambda: None


def is_local(address: str | None, headers: Mapping[str, str]) -> bool:
    """Whether the server listens on loopback alone, and the visitor came by no proxy."""
    given = {name.lower(): value for name, value in headers.items()}
    if any(name in given for name in _PROXY_HEADERS):
        return False
    # A proxy may replace Host and add no header, but the browser's Origin still names it.
    host = given.get("host", "")
    origin = given.get("origin", host).rpartition("://")[2]
    return all(map(is_loopback, (address, host_name(host), host_name(origin))))


def why_not_listed(user: Mapping[str, object], listed: Collection[str]) -> str | None:
    """None for someone who may triage. `listed` holds addresses and domains."""
    email = str(user.get("email") or "")
    if not any(user.get(claim) in (True, "true") for claim in _VERIFIED_CLAIMS) or "@" not in email:
        return "Your login has no verified email address, so you cannot triage."
    # Lowering other letters would make unlike addresses equal: the Kelvin sign becomes a k.
    address = email.encode().lower()
    domain = address.rpartition(b"@")[2]
    if {address, domain, b"@" + domain} & {entry.strip().encode().lower() for entry in listed}:
        return None
    return f"{email} may not triage. To allow it, add it to triage_users in kernwatch.toml."


def server_token() -> str:
    return os.environ.get("KERNWATCH_TOKEN", "").strip()


def is_token(given: bytes) -> bool:
    """In constant time. With no token set, nothing fits."""
    return bool(given) and hmac.compare_digest(given, os.fsencode(server_token()))


def may_write(settings: Settings) -> bool:
    """Where the answer is no, it shows how to get in."""
    token = server_token()
    if token and st.session_state.get("token") == token:
        return True
    has_login = "is_logged_in" in st.user
    if st.user.get("is_logged_in"):
        refusal = why_not_listed(st.user, settings.triagers)
        if refusal is None:
            return True
        show(muted(refusal))
        st.button("Log out", on_click=st.logout)
    elif has_login:
        st.button("Log in to triage", on_click=st.login)
    if token:
        typed = st.text_input("Token, to triage", type="password", width=280)
        if is_token(typed.strip().encode()):
            st.session_state["token"] = token
            st.rerun()
        if typed:
            st.caption("That is not this server's token.")
    if token or has_login:
        return False
    if is_local(st.get_option("server.address"), st.context.headers):
        return True
    st.caption("Read-only here. To triage, start the server with `KERNWATCH_TOKEN` or a login.")
    return False


def login_name() -> str:
    """Of a visitor who is logged in, with a verified address."""
    is_verified = any(st.user.get(claim) in (True, "true") for claim in _VERIFIED_CLAIMS)
    return str(st.user.get("email") or "") if st.user.get("is_logged_in") and is_verified else ""


def usual_name() -> str:
    """Of a visitor who may write, and has no login. Only a local one is the server's user."""
    return TOKEN_USER if server_token() else git.user_name()
