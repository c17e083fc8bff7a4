"""One Chromium for all tests here, and real servers on loopback."""

import functools
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright
from streamlit.components.v2 import manifest_scanner

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from web.story import history

PATIENCE_SECONDS = 120
PROGRAMS = "chromium-headless-shell", "chromium", "chromium-browser"
ONE_RENDERER = "--renderer-process-limit=1"
QUIET = [
    f"--disable-{name}"
    for name in ("gpu", "quic", "background-networking", "component-update", "sync")
]


@pytest.fixture(scope="session")
def story_store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("story") / "story.duckdb")
    ingest(store, history())
    return store


@pytest.fixture(scope="session", autouse=True)
def components_found_once():
    """Each `AppTest` would read every installed package's metadata, to look for components."""
    scan = functools.cache(manifest_scanner.scan_component_manifests)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest_scanner, "scan_component_manifests", scan)
        yield


@contextmanager
def _serve(store, command=("kernwatch", "dashboard", "--port"), cwd=None, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen(
        [sys.executable, "-m", *map(str, command), str(port)],
        env=os.environ | {"KERNWATCH_DB": str(store.path), **environment},
        cwd=cwd or store.path.parent,
    )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not _listens(port):
            assert server.poll() is None and time.monotonic() < deadline, "no server came up"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@pytest.fixture(scope="session")
def serve():
    """`with serve(store) as address`. `command` is a module's, and ends with its port flag."""
    return _serve


@pytest.fixture(scope="module")
def site(story_store):
    with _serve(story_store) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    # With none on PATH, Playwright takes its own.
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, ONE_RENDERER])


@pytest.fixture(scope="module")
def context(browser):
    """Shared, so that Streamlit's scripts are fetched and compiled once."""
    shared = browser.new_context(
        viewport={"width": 1360, "height": 1000}, permissions=["clipboard-read", "clipboard-write"]
    )
    shared.set_default_timeout(PATIENCE_SECONDS * 1000)
    shared.new_page()  # It keeps the renderer alive between tests.
    return shared


@pytest.fixture
def page(context):
    """Fails a test whose page asked for anything but its own server."""
    page, asked = context.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    yield page
    page.close()
    assert not [url for url in asked if not url.startswith(("http://127.0.0.1:", "blob:", "data:"))]
