"""Who may change the store over HTTP. Everyone who can reach the pages may read them."""

import hmac
import os
from collections.abc import Collection, Mapping

import streamlit as st
from streamlit import net_util

from kernwatch.settings import load_settings
from kernwatch.web.hosts import host_name, is_loopback
from kernwatch.web.markup import muted, show

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
# Microsoft Entra has a claim of its own for it.
_VERIFIED_CLAIMS = ("email_verified", "xms_edov")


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


def may_write() -> bool:
    """Where the answer is no, it shows how to get in."""
    token = server_token()
    if token and st.session_state.get("token") == token:
        return True
    has_login = "is_logged_in" in st.user
    if st.user.get("is_logged_in"):
        refusal = why_not_listed(st.user, load_settings().triagers)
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
