"""Who may change the store over HTTP. Everyone who can reach the pages may read them."""

import hmac
import ipaddress
import os
from collections.abc import Mapping
from urllib.parse import urlsplit

import streamlit as st
from streamlit import net_util

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def stay_inside() -> None:
    """Streamlit asks an outside service for this machine's address when it sees a foreign origin,
    and has no option against it."""
    vars(net_util)["get_external_ip"] = lambda: None


def is_local(address: str | None, headers: Mapping[str, str]) -> bool:
    """Whether the server listens on loopback alone, and the visitor came by no proxy."""
    given = {name.lower(): value for name, value in headers.items()}
    if any(name in given for name in _PROXY_HEADERS):
        return False
    return _is_loopback(address) and _is_loopback(urlsplit(f"//{given.get('host', '')}").hostname)


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def server_token() -> str:
    return os.environ.get("KERNWATCH_TOKEN", "").strip()


def is_token(given: bytes) -> bool:
    """In constant time. With no token set, nothing fits."""
    return bool(given) and hmac.compare_digest(given, os.fsencode(server_token()))


def may_write() -> bool:
    """Where the answer is no, it shows how to get in."""
    token = server_token()
    if st.user.get("is_logged_in") or (token and st.session_state.get("token") == token):
        return True
    has_login = "is_logged_in" in st.user
    if has_login:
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
