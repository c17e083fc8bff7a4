"""A stand-in for Slack on loopback, and a store with something to tell."""

import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kernwatch.alerts.update import update_alerts
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from nights import hashes, large_by, night


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.paths.append(self.path)
        self.server.messages.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        answer = self.server.answers.pop(0) if self.server.answers else (200, {}, "ok")
        status, headers, body = answer() if callable(answer) else answer
        with suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    """`answers` are given in turn, and then 200. Pauses are noted in `pauses`, and not made."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.messages, server.paths, server.answers, server.pauses = [], [], [], []
    server.origin = f"http://127.0.0.1:{server.server_port}"
    server.secret = "sEcReT0123456789"
    server.url = f"{server.origin}/services/T01/B02/{server.secret}"
    monkeypatch.setenv("KERNWATCH_WEBHOOK", server.url)
    monkeypatch.delenv("SLACK_WEBHOOK_URL", raising=False)
    monkeypatch.setattr("kernwatch.report.webhook.sleep", server.pauses.append)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def slowed_store(tmp_path_factory):
    """A confirmed regression. The nights lie in the past, so the collector is overdue too."""
    store = Store(tmp_path_factory.mktemp("slowed") / "slowed.duckdb")
    slower = {"factor": large_by(1.4), "fields": hashes(lambda kernel: kernel.large)}
    before = [night(day, fields=hashes()) for day in range(1, 9)]
    ingest(store, [*before, *(night(day, **slower) for day in range(9, 12))])
    update_alerts(store, settings=Settings())
    return store


@pytest.fixture
def store(db, slowed_store):
    shutil.copyfile(slowed_store.path, db)
    return Store(db)
