"""These tests see only what a user sees, so they import no private module of kernwatch."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from promises.manual import TWO_RELEASES
from promises.recording import import_sample, in_process_of_its_own


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A store of the sample's runs. Only for reading."""
    return import_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="session")
def two_releases(tmp_path_factory):
    """Of the sample: enough for comparisons and alerts, and quick to copy."""
    store = tmp_path_factory.mktemp("two-releases") / "store.duckdb"
    in_process_of_its_own("import", *TWO_RELEASES, "--db", store)
    return store.parent


@pytest.fixture
def filled(two_releases, db, monkeypatch):
    """The test's own store holds those two, and its folder is the working directory."""
    shutil.copytree(two_releases, db.parent, dirs_exist_ok=True)
    monkeypatch.chdir(db.parent)
    return db


@pytest.fixture
def webhook():
    """A server on loopback, with its `url` and the JSON that it has `received`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.received = f"http://127.0.0.1:{server.server_port}/hook", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
