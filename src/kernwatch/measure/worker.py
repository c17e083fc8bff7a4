"""Long-lived worker processes, so that a crash or a hang costs one kernel and not the run.

A worker makes one object and serves calls of its methods. It may run in another Python
environment, where kernwatch is not installed: it loads this package from where the caller has it.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from kernwatch import paths, secrecy
from kernwatch.measure.environment import added_to_this_worker, added_variables, worker_variables
from kernwatch.model.run import Measurement
from kernwatch.settings import load_settings

_LOG_LIMIT = 4000
_REASON_LIMIT = 400
_READ_LIMIT = 1 << 20
_START_SECONDS = 300
_PR_SET_PDEATHSIG = 1

_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("kernwatch", sys.argv[1])
sys.modules["kernwatch"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from kernwatch.measure.worker import serve
serve(int(sys.argv[2]), int(sys.argv[3]))
"""


class WorkerError(Exception):
    """A call did not return. The worker is gone."""

    def __init__(self, reason: str, log: str = "") -> None:
        super().__init__(reason)
        self.log = log


class WorkerTimeout(WorkerError):
    pass


class WorkerCrash(WorkerError):
    """The process ended, where other errors are exceptions in it."""


class Stopped(Exception):
    """The job was asked to stop."""


@dataclass(frozen=True)
class Guest:
    """For the workers of a thread that runs inside another program, such as Dask."""

    # Once true, every call raises `Stopped`.
    abandoned: Callable[[], bool]
    # Variables that the other program set for itself.
    withheld: Collection[str]
    # The collector's setting.
    pass_env: Collection[str]


guest: ContextVar[Guest | None] = ContextVar("guest", default=None)


class Worker:
    """Use and close it in the thread that made it: Linux ends it when that thread ends."""

    def __init__(
        self,
        service: str,
        *arguments: Any,
        python: Path | None = None,
        environment: Mapping[str, str] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        self._stop = stop or threading.Event()
        self._guest = guest.get() or Guest(lambda: False, (), load_settings().passed_names)
        self._added = added_variables(self._guest.pass_env)
        inherited = worker_variables(self._added)
        for name in self._guest.withheld:
            inherited.pop(name, None)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        package = paths.PACKAGE / "__init__.py"
        command = [python or sys.executable, "-P", "-c", _BOOTSTRAP, package]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**inherited, **(environment or {})},
                process_group=0,
            )
        self.call(service, *arguments, timeout=_START_SECONDS)

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        try:
            self._connection.send((method, arguments))
            while not self._connection.poll(0.2):
                if self._stop.is_set() or self._guest.abandoned():
                    raise Stopped
                if time.monotonic() > deadline:
                    raise WorkerTimeout(f"no answer in {timeout:g} s", self._read_log())
            failure, answer = self._connection.recv()
            if failure:
                raise WorkerError(self._redact(failure), self._read_log())
        except (EOFError, OSError):
            error = WorkerCrash(self._describe_death(), self._read_log())
            self.close()
            raise error from None
        except BaseException:
            self.close()
            raise
        self._log.truncate(0)
        return self._redact_results(answer)

    def close(self) -> None:
        """End the worker and its children, which are all in a process group of their own."""
        if self._connection.closed:
            return
        self._connection.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        # A process that is stuck in a GPU driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe_death(self) -> str:
        try:
            status = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "the worker stopped answering"
        if status == -signal.SIGKILL:
            return "the worker was killed, most likely for lack of memory"
        if status < 0:
            return f"the worker crashed with {signal.Signals(-status).name}"
        last_line = self._read_log().strip().rpartition("\n")[2]
        return f"the worker exited with status {status}" + (f": {last_line}" if last_line else "")

    def _read_log(self) -> str:
        self._log.seek(0)
        log = self._log.read(_READ_LIMIT)
        if len(log) == _READ_LIMIT:
            log = log.rpartition(b"\n")[0]  # Half a secret would not be recognised.
        return shorten(self._redact(log.decode(errors="replace")))

    def _redact(self, text: str) -> str:
        return secrecy.redact(text, self._added)

    def _redact_results(self, answer: Any) -> Any:
        """A backend's own words come back in a result, as well as in a log."""
        if type(answer) is tuple:
            return tuple(map(self._redact_results, answer))
        if not isinstance(answer, Measurement):
            return answer
        reason, note, log = (
            t and self._redact(t) for t in (answer.reason, answer.note, answer.log)
        )
        return replace(answer, reason=reason, note=note, log=log)


def shorten(log: str) -> str:
    """Keep both ends: a compiler names the cause first, a traceback last."""
    log = secrecy.redact(log)
    if len(log) <= _LOG_LIMIT:
        return log
    return f"{log[: _LOG_LIMIT // 2]}\n[…]\n{log[-_LOG_LIMIT // 2 :]}"


def shorten_reason(reason: str) -> str:
    return secrecy.redact(reason)[:_REASON_LIMIT]


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return shorten_reason(f"{type(error).__name__}: {first_line}".removesuffix(": "))


def serve(descriptor: int, parent: int) -> None:
    """The worker's side. The first request names the class to make."""
    faulthandler.enable()
    secrecy.hide_variables(added_to_this_worker())
    _prepare_to_die(parent)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    service = None
    while True:
        try:
            name, arguments = connection.recv()
        except EOFError:
            return
        try:
            if service is None:
                service, answer = _make(name, arguments), None
            else:
                answer = getattr(service, name)(*arguments)
            connection.send((None, answer))
        except Exception as error:
            traceback.print_exc()
            connection.send((describe(error), None))


def _make(name: str, arguments: tuple[Any, ...]) -> Any:
    """Collecting garbage would take a third of the time that importing torch does."""
    gc.disable()
    try:
        return pkgutil.resolve_name(name)(*arguments)
    finally:
        gc.freeze()
        gc.enable()


def _prepare_to_die(parent: int) -> None:
    """End with the collector, even one that is killed, and go first when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        sys.exit("the collector is gone")
