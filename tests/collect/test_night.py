"""A night with nobody watching."""

import json
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from fake_github import Repository, serving
from kernwatch.errors import InputError
from kernwatch.runner.progress import parse_duration

SMALL = "gemm-8x8x8-nn-f32-f32-f32"
COLLECT = ["collect", "--device", "cpu", "--commit", "abcd1234", "--problem", SMALL]


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_a_second_start_exits_and_the_budget_ends_the_first(cli, faulty, tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    gate.touch()
    monkeypatch.setenv("FAULTY_GATE", str(gate))
    night = [*COLLECT, "--backend", "faulty", "--variant", "default,fault=stall"]
    command = [sys.executable, "-m", "kernwatch", *night, "--time-budget", "1h"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        try:
            while not gate.read_text():
                assert first.poll() is None, first.stderr.read()
                time.sleep(0.05)
            assert f"already running (process {first.pid}," in cli(*night, status=3).err
        finally:
            first.send_signal(signal.SIGALRM)  # The alarm that the hour's end would ring.
        assert "--time-budget has run out" in first.stderr.read()
    assert first.returncode == 0 and not psutil.pid_exists(int(gate.read_text()))
    (run,) = cli("runs", "--format", "json").json()
    assert (run["state"], run["ok"], run["planned"]) == ("partial", 1, 2)


def test_a_budget_that_ends_while_building_stores_nothing_and_says_so(cli_process, faulty):
    night = [*COLLECT, "--backend", "faulty", "--variant", "fault=build_hang"]
    done = cli_process(*night, "--time-budget", "1.5s", status=3, timeout=120)
    assert "before anything was measured" in done.err


def test_a_failed_update_and_upload_lose_nothing_and_are_reported(cli, tmp_path, monkeypatch):
    bucket, hook = tmp_path / "bucket", HTTPServer(("127.0.0.1", 0), Hook)
    hook.received = []
    monkeypatch.setenv("KERNWATCH_WEBHOOK", f"http://127.0.0.1:{hook.server_port}/made-up-secret")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    bucket.touch()
    night = ["--update-iree", "--find-links", tmp_path, "--publish", bucket / "a", "--notify"]
    with serving(hook):
        done = cli(*COLLECT, "--backend", "torch", *night, status=3)
        cli(*COLLECT, "--op", "gemn", "--notify", status=2)
    assert ["Unknown op" in message["error"] for message in hook.received] == [False, True]
    for text in (done.err, str(hook.received)):
        assert "Updating IREE failed" in text and "Publishing failed" in text
        assert "made-up-secret" not in text
    assert [row["status"] for row in cli("results", "--format", "json").json()] == ["ok"]
    again = cli(
        *COLLECT[:4], "ef567890", *COLLECT[5:], "--backend", "torch", "--changed-since", "abcd"
    )
    assert "Skipped 1 kernel as identical to abcd1234; 0 left" in again.err


def test_lengths_of_time():
    assert [parse_duration(text) for text in ("6h", "1h30m", "1.5s", "90")] == [
        21600,
        5400,
        1.5,
        90,
    ]
    for text in ("", "0", "h", "6 hours", "-1", "1d", "999999999h"):
        with pytest.raises(InputError, match="like 6h"):
            parse_duration(text)


def test_a_night_on_a_dirty_checkout_says_that_it_joins_no_history(cli, tmp_path, monkeypatch):
    hook, repo = HTTPServer(("127.0.0.1", 0), Hook), Repository(tmp_path / "repo")
    hook.received = []
    monkeypatch.setenv("KERNWATCH_WEBHOOK", f"http://127.0.0.1:{hook.server_port}/hook")
    (repo.folder / "source").write_text("clean")
    clean = repo.commit()
    (repo.folder / "source").write_text("patched")
    night = [*COLLECT[:3], *COLLECT[5:], "--backend", "torch", "--repo", repo.folder]
    with serving(hook):
        said = cli(*night, "--changed-since", "main", "--notify", status=3).err
    assert "Confirming stopped" not in said
    (message,) = hook.received
    assert "uncommitted changes" in json.dumps(message)
    (run,) = cli("runs", "--format", "json").json()
    assert (run["branch"], run["merge_base"], run["ok"]) == ("main+dirty", clean, 1)
