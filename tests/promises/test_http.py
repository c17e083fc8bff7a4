"""The released manual's HTTP routes work, on a real server. tests/web opens the pages."""

import gzip
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from promises.manual import BASE, HEAD, LATER_RELEASE, PAGES, PROBLEM

TOKEN = "a-made-up-token-for-tests"
FILTERS = (
    "project=iree&branch=main&device=H100-SXM&suite=nightly&op=gemm&op=conv&dtype=f16,bf16"
    f"&backend=iree&variant=default&problem={PROBLEM}"
)


@pytest.fixture(scope="module")
def ask(two_releases, tmp_path_factory):
    folder = shutil.copytree(two_releases, tmp_path_factory.mktemp("served"), dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def request(path, body=None, token=None, status=200):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            connection.request("POST" if body else "GET", path, body, headers)
            response = connection.getresponse()
            answer = json.load(response)
        assert response.status == status, answer
        return answer

    def listens():
        with suppress(ConnectionRefusedError):
            return request("/api/health")

    command = [sys.executable, "-m", "kernwatch", "dashboard", "--port", str(port)]
    variables = {"KERNWATCH_DB": str(folder / "store.duckdb"), "KERNWATCH_TOKEN": TOKEN}
    with subprocess.Popen(command, env=os.environ | variables, cwd=folder) as server:
        try:
            while not listens():
                assert server.poll() is None
                time.sleep(0.1)
            yield request
        finally:
            server.kill()


def test_the_examples(ask):
    paths = re.findall(r"'http://127.0.0.1:8501(.*)'", PAGES["docs/reference/api.md"])
    results, comparison, alerts, health = map(ask, paths)
    assert {(row["op"], row["backend"]) for row in results} == {("gemm", "iree")}
    assert {row["verdict"] for row in comparison["rows"]} == {"slower"}
    assert {alert["kind"] for alert in alerts} == {"regression"}
    assert (health["status"], health["overdue"]) == ("ok", []) and health["runs"] >= 2
    assert health["newest"].keys() >= {"run", "commit", "device", "started", "age_seconds"}


def test_the_parameters(ask):
    (result,) = ask(f"/api/results?commit={BASE}&{FILTERS}")
    assert ask(f"/api/results?commit={BASE}&best&{FILTERS}") == []  # It was in no sweep.
    filters = f"{FILTERS}&tag={result['tags'][0]}"
    (row,) = ask(f"/api/compare?base={BASE}&head={HEAD}&{filters}")["rows"]
    assert (row["base_us"], row["verdict"]) == (pytest.approx(result["time_us"]), "broken")
    (alert,) = ask(f"/api/alerts?all=true&kind=failure&state=open&{filters}")
    assert [found["id"] for found in ask(f"/api/alerts?id={alert['id']}")] == [alert["id"]]


def test_two_variants_or_devices_at_one_commit(ask):
    start = f"/api/compare?commit={HEAD}"
    assert HEAD in ask(f"{start}&base_variant=default&head_variant=sdpa%3Dflash")["url"]
    refusal = ask(f"{start}&base_device=H100-SXM&head_device=MI300X", status=404)
    assert "MI300X" in refusal["error"]


def test_errors(ask):
    for path, status in ("results?colour=red", 400), ("results?commit=0000000", 404), ("runs", 405):
        assert ask(f"/api/{path}", status=status)["error"]


def test_uploading(ask):
    body = gzip.decompress(LATER_RELEASE.read_bytes())
    assert ask("/api/runs", body, status=401)["error"]
    first, again = (ask("/api/runs", body, TOKEN) for _ in range(2))
    counts = ("read", "stored", "known", "refused", "refusals")
    assert [first[key] for key in counts] == [208, 208, 0, 0, []] and len(first["runs"]) == 1
    assert [again[key] for key in counts] == [208, 0, 208, 0, []]
