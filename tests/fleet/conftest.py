"""A real Dask scheduler and workers on loopback. Each worker has a cache of its own."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from distributed import Security, rpc

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Dask's watch on itself would take more of the CPU than the tests do.
IDLE = {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "2s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "1h",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "1h",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False",
}


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


class Cluster:
    # A device with listed peaks, which spares each run from measuring them.
    device = "MI300X"
    wait_until = staticmethod(wait_until)

    def __init__(self, folder):
        self.folder, self._processes, self._logs = folder, [], []

    def start(self, *options):
        file = self.folder / "scheduler.json"
        self.scheduler = self._spawn(
            "dask_scheduler", "--port", "0", "--scheduler-file", file, *options
        )
        wait_until(lambda: file.exists() and file.read_text().strip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        self.collect = ["collect", "--scheduler", self.address, "--device", "cpu"]
        self.collect += ["--commit", "abcd1234"]
        return self

    def add(self, host, *, gpus=1, device=device, nanny=False, **environment):
        """Gives the worker's process."""
        worker = self._spawn(
            "dask_worker",
            self.address,
            *("--nthreads", "1", "--nanny" if nanny else "--no-nanny"),
            *("--local-directory", self.folder, "--preload", Path(__file__).parent / "pretend.py"),
            *(["--resources", f"GPU={gpus}"] if gpus else []),
            XDG_CACHE_HOME=str(self.folder / host),
            PRETEND_HOST=host,
            PRETEND_DEVICE=device,
            **environment,
        )
        self._logs.append(self.folder / f"{len(self._processes) - 1}.log")
        return worker

    def ready(self):
        wait_until(lambda: all("Registered to" in log.read_text() for log in self._logs))

    def builds(self, host):
        return {path.name for path in (self.folder / host).glob("kernwatch/builds/[!.]*")}

    def _spawn(self, program, *arguments, **environment):
        with (self.folder / f"{len(self._processes)}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.{program}", *arguments, *LOOPBACK],
                env=os.environ | IDLE | environment,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._processes.append(process)
        return process

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def lets_in():
    """Which of three callers a scheduler or a worker answers."""

    async def answers(address, security, seconds=0.3):
        arguments = security.get_connection_args("client")
        with contextlib.suppress(OSError):  # A timeout is one too.
            async with rpc(address, connection_args=arguments, timeout=seconds) as server:
                return bool(await asyncio.wait_for(server.identity(), 30))
        return False

    def ask(address, security):
        # It trusts the server, so that a refusal can only be the server's.
        stranger.tls_ca_file = security.tls_ca_file
        callers = {
            "no TLS": (address.replace("tls:", "tcp:"), Security(require_encryption=False)),
            "another key": (address, stranger),
        }
        let_in = {name for name, caller in callers.items() if asyncio.run(answers(*caller))}
        return let_in | ({"the key"} if asyncio.run(answers(address, security, 120)) else set())

    stranger = Security.temporary()
    return ask


@pytest.fixture
def unstarted(tmp_path, monkeypatch, brief_processes):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "collector"))
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture
def cluster(unstarted):
    return unstarted.start()
