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
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from kernwatch import paths, secrecy
from kernwatch.errors import JobError
from kernwatch.model.run import Measurement
from kernwatch.ops.registry import place_in_plugin
from kernwatch.runner import timings
from kernwatch.runner.variables import (
    added_to_this_worker,
    added_variables,
    bytecode_variables,
    worker_variables,
)

_LOG_LIMIT = 4000
_REASON_LIMIT = 400
_READ_LIMIT = 1 << 20
_STACK_SECONDS = 2
_START_SECONDS = 300
_PR_SET_PDEATHSIG = 1

_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("kernwatch", sys.argv[1])
sys.modules["kernwatch"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from kernwatch.runner.worker import serve
serve(int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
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


class WorkerJobError(WorkerError):
    """The call raised a `JobError`, whose message names the cause and the fix."""


class Stopped(Exception):
    """The job was asked to stop."""


@dataclass(frozen=True)
class ParentTask:
    """For the workers of a thread that runs inside another program, such as Dask."""

    # Once true, every call raises `Stopped`.
    abandoned: Callable[[], bool]
    # Variables that the other program set for itself.
    withheld: Collection[str]


parent_task: ContextVar[ParentTask | None] = ContextVar("parent_task", default=None)


class Worker:
    """Use and close it in the thread that made it: Linux ends it when that thread ends.

    `pass_env` is the caller's `Settings.passed_names`, which `Toolchains` carries. An `idle` worker
    only imports its service, and nobody waits for that until `start` gives it its arguments. If
    there is time, it also imports the modules in `ahead`.
    """

    def __init__(
        self,
        service: str,
        *arguments: Any,
        pass_env: Collection[str],
        python: Path | None = None,
        environment: Mapping[str, str] | None = None,
        stop: threading.Event | None = None,
        idle: bool = False,
        ahead: Sequence[str] = (),
    ) -> None:
        self._stop = threading.Event()
        self._parent_task = parent_task.get() or ParentTask(lambda: False, ())
        self._added = added_variables(pass_env)
        inherited = worker_variables(self._added) | bytecode_variables()
        for name in self._parent_task.withheld:
            inherited.pop(name, None)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        package = paths.PACKAGE / "__init__.py"
        command = [python or sys.executable, "-P", "-c", _BOOTSTRAP, package]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid()), service, *ahead],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**inherited, **(environment or {})},
                process_group=0,
            )
        if not idle:
            self.start(*arguments, stop=stop)

    def start(self, *arguments: Any, stop: threading.Event | None = None) -> None:
        self._stop = stop or self._stop
        self.call("__init__", *arguments, timeout=_START_SECONDS)

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        started = time.monotonic()
        deadline = started + timeout
        try:
            self._connection.send((method, arguments))
            while not self._connection.poll(0.2):
                if self._stop.is_set() or self._parent_task.abandoned():
                    raise Stopped
                if time.monotonic() > deadline:
                    self._log_stack()
                    timings.add({timings.Part.LOST: time.monotonic() - started})
                    raise WorkerTimeout(f"no answer in {timeout:g} s", self._read_log())
            failure, answer, seconds = self._connection.recv()
            timings.add(seconds)
            if failure:
                raise failure(self._redact(answer), self._read_log())
        except (EOFError, OSError):
            error = WorkerCrash(self._describe_exit(), self._read_log())
            timings.add({timings.Part.LOST: time.monotonic() - started})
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

    def _log_stack(self) -> None:
        """So that the log says where it hangs."""
        self._process.send_signal(signal.SIGUSR1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STACK_SECONDS)

    def _describe_exit(self) -> str:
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
        """A backend's messages come back in a result, as well as in a log."""
        if type(answer) is tuple:
            return tuple(map(self._redact_results, answer))
        if not isinstance(answer, Measurement):
            return answer
        texts = answer.reason, answer.note, answer.log
        reason, note, log = (text and self._redact(text) for text in texts)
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
    reason = shorten_reason(f"{type(error).__name__}: {first_line}".removesuffix(": "))
    return reason + place_in_plugin(error)


def serve(descriptor: int, parent: int, service_name: str, *ahead: str) -> None:
    """The worker's side. The first request has the arguments that the service is made with.

    Each answer is None and the value, or the class of `WorkerError` to raise and its reason. Then
    comes where the call's time went.
    """
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, chain=True)  # It then ends.
    secrecy.hide_variables(added_to_this_worker())
    _die_with_parent(parent)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    gc.disable()  # Collecting garbage would take a third of the time that importing torch does.
    make, service = _imported(service_name), None
    for module in ahead:
        if not connection.poll():
            _imported(module)
    while True:
        try:
            name, arguments = connection.recv()
        except EOFError:
            return
        try:
            if service is None:
                service, answer = make(*arguments), None
                gc.freeze()
                gc.enable()
            else:
                answer = getattr(service, name)(*arguments)
            connection.send((None, answer, timings.take()))
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, JobError):
                connection.send((WorkerJobError, shorten_reason(str(error)), timings.take()))
            else:
                connection.send((WorkerError, describe(error), timings.take()))


def _imported(name: str) -> Callable[..., Any]:
    """An error waits for the first request, which it answers."""

    def fail(error: Exception, *_: object) -> None:
        raise error

    try:
        found: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:
        return partial(fail, error)
    return found


def _die_with_parent(parent: int) -> None:
    """End with the collector, even one that is killed, and go first when memory runs out."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getppid() != parent:
        sys.exit("the collector is gone")


Tasks = Sequence[Callable[[], None]]

# Threads are made only as tasks need them.
_MAX_THREADS = 4096
_POLL_SECONDS = 0.2


def run_parallel(tasks: Tasks, stop: threading.Event) -> None:
    """Runs each task in a thread, until all have ended. A signal or an error in one stops them all.

    Tasks watch `stop`, and raise `Stopped` once it is set.
    """
    run_parallel_polling(iter([tasks, None]).__next__, stop)


def run_parallel_polling(more: Callable[[], Tasks | None], stop: threading.Event) -> None:
    """The same for tasks that arrive over time. `more` is asked for them until it gives None."""
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        futures = []
        try:
            while (tasks := more()) is not None:
                futures += [pool.submit(copy_context().run, task) for task in tasks]
                if not tasks:
                    time.sleep(_POLL_SECONDS)
                if any(future.done() and future.exception() for future in futures):
                    break
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        if not isinstance(future.exception(), Stopped):
            future.result()
