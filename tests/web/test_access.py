"""The names that a real server answers to, and who may triage after a real login."""

import re
import shutil
import socket

import httpx
import pytest
from playwright.sync_api import expect

from kernwatch import paths
from kernwatch.alerts.listing import list_alerts
from kernwatch.alerts.update import update_alerts
from kernwatch.history.runs import Scope
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.web import access
from kernwatch.web.access import is_local, why_not_listed
from web.oidc_provider import CLIENT, oidc_provider

WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}
SETTINGS = """
url = "https://perf.example.com/"
allowed_hosts = ["gpu-1", "*.lab.example.com"]
"""
SERVED = [
    "localhost:1",
    "LOCALHOST.",
    "[::1]:1",
    "perf.example.com",
    "gpu-1:1",
    "a.lab.example.com",
]
FOREIGN = ["example.org", "localhost.example.org", "127.0.0.1.example.org:1", "gpu-1.example.org"]


def statuses(client, **headers):
    """Of a page, the API and the websocket."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    plain = [client.get(route, headers=headers).status_code for route in ("/runs", "/api/health")]
    with client.stream("GET", "/_stcore/stream", headers=headers | WEBSOCKET) as upgrade:
        return [*plain, upgrade.status_code]


@pytest.mark.parametrize(
    "command",
    [
        ("kernwatch", "dashboard", "--port"),
        ("streamlit", "run", paths.ROOT / "app.py", "--server.port"),
    ],
    ids=["dashboard", "streamlit"],
)
def test_only_the_names_that_it_is_served_under(serve, story_store, tmp_path, command):
    (settings := tmp_path / "kernwatch.toml").write_text(SETTINGS)
    variables = {"KERNWATCH_CONFIG": str(settings), "STREAMLIT_SERVER_ALLOWED_HOSTS": "theirs"}
    with (
        serve(story_store, command, **variables) as address,
        httpx.Client(base_url=address, timeout=120, trust_env=False) as client,
    ):
        for name in [*SERVED, "theirs"]:
            assert statuses(client, Host=name) == [200, 200, 101], name
            assert statuses(client, X_Forwarded_Host=name) == [200, 200, 101], name
        for name in FOREIGN:
            assert statuses(client, Host=name, Origin=f"http://{name}") == [403] * 3, name
            assert statuses(client, X_Forwarded_Host=f"gpu-1, {name}") == [403] * 3, name
        for name in ("", "example.org@localhost", "[", "localhost:x"):
            assert statuses(client, Host=name) == [400, 400, 403], name
        refusal = client.get("/api/results", headers={"Host": "example.org:1"}).json()
        assert re.search(r"example\.org\. .* allowed_hosts in kernwatch\.toml", refusal["error"])

        settings.write_text("allowed_hosts = [")
        assert statuses(client, Host="gpu-1") == [503, 503, 403]


@pytest.mark.parametrize(
    ("address", "configured", "served"),
    [
        ("127.0.0.1", [], []),
        ("192.0.2.1", [], ["192.0.2.1"]),
        ("Other", [], ["other"]),
        ("0.0.0.0", [], ["192.0.2.1", "2001:db8::1", "gpu", "gpu.example.com"]),
        ("::", [], ["192.0.2.1", "2001:db8::1", "gpu", "gpu.example.com"]),
        ("127.0.0.1", ["http://Other:8501/", "2001:db8::1", ""], ["2001:db8::1", "other"]),
        ("127.0.0.1", ["[2001:db8::1]:8501", "*.example.com"], ["2001:db8::1", "gpu.example.com"]),
    ],
)
def test_the_address_listened_on_brings_its_own_names(monkeypatch, address, configured, served):
    monkeypatch.setattr(socket, "gethostname", lambda: "GPU")
    monkeypatch.setattr(socket, "getfqdn", lambda: "gpu.example.com")
    access._machine_names.cache_clear()
    names = ["192.0.2.1", "2001:db8::1", "gpu", "gpu.example.com", "other", "example.org"]
    assert [name for name in names if access.is_served(name, address, configured)] == served


def test_a_proxy_that_adds_no_header_does_not_make_its_visitors_local():
    host = {"Host": "127.0.0.1:8501"}
    assert is_local("127.0.0.1", host | {"Origin": "http://127.0.0.1:8501"})
    assert not is_local("127.0.0.1", host | {"Origin": "https://perf.example.com"})


@pytest.mark.parametrize(
    ("email", "claims", "allowed"),
    [
        ("Kim@Example.org", {"email_verified": True}, True),
        ("anyone@example.com", {"email_verified": "true"}, True),
        ("anyone@example.net", {"xms_edov": True}, True),
        ("other@example.org", {"email_verified": True}, False),
        ("kim@example.org", {"email_verified": False}, False),
        ("kim@example.org", {"email_verified": "false"}, False),
        ("kim@example.org", {}, False),
        ("\N{KELVIN SIGN}im@example.org", {"email_verified": True}, False),
        ("anyone@not-example.com", {"email_verified": True}, False),
        ("anyone@sub.example.com", {"email_verified": True}, False),
        ("anyone@example.com@example.org", {"email_verified": True}, False),
        ("example.net", {"email_verified": True}, False),
        (None, {"email_verified": True}, False),
    ],
)
def test_only_verified_addresses_that_are_listed(email, claims, allowed):
    user = {"email": email, **claims}
    listed = ["kim@example.org", "@example.com", "example.net"]
    assert (why_not_listed(user, listed) is None) == allowed
    assert why_not_listed(user, [])


def documented_secrets(dashboard, provider):
    text = (paths.ROOT / "examples/secrets.toml").read_text()
    text = text.replace("https://perf.example.com/kernwatch", dashboard)
    return text.replace("https://accounts.google.com", provider).replace("CLIENT_ID", CLIENT)


@pytest.mark.slow
def test_the_documented_login(serve, story_store, browser, tmp_path):
    store = Store(shutil.copyfile(story_store.path, tmp_path / "login.duckdb"))
    update_alerts(store, settings=Settings())
    alert = list_alerts(store, Scope(), settings=Settings())[0]
    (tmp_path / ".streamlit").mkdir()
    with (
        oidc_provider() as provider,
        serve(store, KERNWATCH_TRIAGE_USERS="@example.com") as address,
        browser.new_context() as context,
    ):
        secrets = documented_secrets(address, provider.address)
        (tmp_path / ".streamlit/secrets.toml").write_text(secrets)
        context.set_default_timeout(120_000)
        page = context.new_page()
        save = page.get_by_role("button", name="Save", exact=True)

        def log_in(email):
            provider.claims = {"email": email, "email_verified": True}
            page.goto(f"{address}/alerts?id={alert.id}")
            page.get_by_role("button", name="Log in to triage").click()
            page.wait_for_url(f"{address}/")
            page.goto(f"{address}/alerts?id={alert.id}")

        log_in("stranger@example.org")
        expect(page.get_by_text("stranger@example.org may not triage")).to_be_visible()
        expect(save).to_have_count(0)
        page.get_by_role("button", name="Log out").click()
        page.wait_for_url(f"{address}/")

        log_in("member@example.com")
        page.get_by_label("Note").fill("Seen after a login")
        save.click()
        expect(page.get_by_role("paragraph").get_by_text("Seen after a login")).to_be_visible()
        expect(page.get_by_text("Open by member@example.com")).to_be_visible()
        expect(page.get_by_label("Your name")).to_have_count(0)
