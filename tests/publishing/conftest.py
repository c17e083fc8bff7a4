"""An S3 server on loopback, behind a relay that can cut an upload. Every time here is made up."""

import os
import re
import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import unquote

import pytest

from kernwatch.store.database import Store


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.target, self.requests = target, []
        # The line goes dead in the middle of the body of the first file that is named so.
        self.cut_at, self.dead = None, False
        # The login's rights, by a request's verb, path and query.
        self.allows = lambda *_: True

    def fetched(self):
        """The objects asked for since the last call."""
        asked, self.requests = self.requests, []
        return [path.rpartition("/")[2] for verb, path in asked if verb == "GET" and ".kw-" in path]


class _Passing(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, allowance = self.server, self.request, None
        with suppress(OSError), socket.create_connection(relay.target) as server:
            while not relay.dead:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1024)):
                    return
                if source is client:
                    if request := re.match(r"(\w+) (/[^ ?]*)(\S*) HTTP", data.decode("latin-1")):
                        relay.requests.append(request.groups()[:2])
                        if not relay.allows(*map(unquote, request.groups())):
                            self.refuse(request[1])
                            return
                        if request[1] == "PUT" and relay.cut_at and relay.cut_at in request[2]:
                            allowance = 8000
                    if allowance is not None and (allowance := allowance - len(data)) < 0:
                        relay.dead = True
                (server if source is client else client).sendall(data)

    def refuse(self, verb):
        body = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        head = f"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: {len(body)}"
        self.request.sendall(f"{head}\r\n\r\n{body * (verb != 'HEAD')}".encode())
        self.request.shutdown(socket.SHUT_WR)
        while self.request.recv(1024):
            pass


@pytest.fixture(scope="session")
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """Clients get a dummy login and this endpoint, and have nowhere else to look."""
    import fsspec
    import s3fs

    with Relay(s3_server) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{relay.server_address[1]}"
        for name in [name for name in os.environ if re.match("AWS_|.*_PROXY$", name.upper())]:
            monkeypatch.delenv(name)
        settings = {
            "ACCESS_KEY_ID": "dummy-key-id",
            "SECRET_ACCESS_KEY": "dummy-secret-key",
            "DEFAULT_REGION": "us-east-1",
            "ENDPOINT_URL": endpoint,
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
            "MAX_ATTEMPTS": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        relay.system = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        relay.system.makedirs("team", exist_ok=True)
        yield relay
        relay.shutdown()


@pytest.fixture
def runner(db):
    """The store of the machine that measures, which commands use by default."""
    return Store(db)


@pytest.fixture
def host(tmp_path):
    """The store of the dashboard's host."""
    return Store(tmp_path / "host.duckdb")
