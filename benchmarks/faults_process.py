"""For faults.py: kernwatch commands in forked processes, which report when they are writing."""

import ctypes
import importlib
import itertools
import os
import pkgutil
import select
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kernwatch import cli, workflows
from kernwatch.cli.main import main
from kernwatch.formats.runfile import RunWriter
from kernwatch.store.database import Store
from kernwatch.workflows import maintain

# A command that takes longer counts as hanging.
TIMEOUT_SECONDS = 300
_STEPS = ("os.rename", "os.link", "os.remove", "shutil.copyfile")
# Loaded once here, and not in each forked command.
for _package in (cli, workflows):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
importlib.import_module("pyarrow.pandas_compat")
with suppress(ImportError):  # Some versions of typer parse flags with it.
    importlib.import_module("pydantic").TypeAdapter(int)


class Done(NamedTuple):
    # None for a command that hung, and below zero for one that a signal ended.
    status: int | None
    out: str
    err: str
    # For each write that ended: `journal`, `store` or `folder`, and its seconds.
    writes: list[tuple[str, float]]
    # The results that a run file had taken and synced.
    journaled: int
    mid_write: bool
    # How many times it renamed, linked, copied or removed a file.
    steps: int


class Command:
    def __init__(self, *arguments: object, prepare: Callable[[], None] | None = None) -> None:
        self._files = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self._pipe, theirs = os.pipe()
        self._marks = b""
        self._deadline = time.monotonic() + TIMEOUT_SECONDS
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            try:
                for number, file in enumerate(self._files, 1):
                    os.dup2(file.fileno(), number)
                os._exit(_as_child([*map(str, arguments)], theirs, prepare))
            finally:
                os._exit(99)
        os.close(theirs)

    def kill_in_write(self, index: int, after: float) -> Done:
        """`kill -9`, so many seconds after its write of that index has begun."""
        while self._marks.count(b"begin") <= index and self._read_marks():
            pass
        time.sleep(after)
        os.kill(self._pid, signal.SIGKILL)
        return self.wait()

    @property
    def running(self) -> bool:
        ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return ended is None and time.monotonic() < self._deadline

    def has_written_since_asked(self) -> bool:
        before = self._marks.count(b"begin") + self._marks.count(b"end")
        if select.select([self._pipe], [], [], 0)[0]:
            self._read_marks()
        return self._marks.count(b"begin") + self._marks.count(b"end") > before

    def wait(self) -> Done:
        while self._read_marks():
            pass
        if hung := time.monotonic() >= self._deadline:
            os.kill(self._pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        os.close(self._pipe)
        texts = []
        for file in self._files:
            with file:
                file.seek(0)
                texts.append(file.read())
        marks = [line.split() for line in self._marks.decode().splitlines()]
        ends = [mark[1:] for mark in marks if mark[0] == "end"]
        return Done(
            None if hung else status,
            *texts,
            [(kind, float(seconds)) for kind, seconds, _ in ends],
            sum(int(results) for *_, results in ends),
            marks.count(["begin"]) > len(ends),
            marks.count(["step"]),
        )

    def _read_marks(self) -> bool:
        ready, _, _ = select.select([self._pipe], [], [], max(0, self._deadline - time.monotonic()))
        marks = os.read(self._pipe, 1 << 16) if ready else b""
        self._marks += marks
        return bool(marks)


def run(*arguments: object, prepare: Callable[[], None] | None = None) -> Done:
    return Command(*arguments, prepare=prepare).wait()


def die_before_step(number: int) -> None:
    """`kill -9` between two changes to a folder, which a kill at a random time seldom hits."""
    steps = itertools.count()

    def hook(event: str, _: object) -> None:
        if event in _STEPS and next(steps) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def drop_privileges() -> None:
    """Root may write anywhere, until it gives its capabilities up."""
    if not os.getuid():
        version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        if ctypes.CDLL(None, use_errno=True).capset(version_3, none):
            raise OSError(ctypes.get_errno(), "capset failed")


def _as_child(arguments: list[str], pipe: int, prepare: Callable[[], None] | None) -> int:
    _mark_writes(pipe)
    try:
        if prepare:
            prepare()
        main(arguments)
    except SystemExit as stopped:
        return int(stopped.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _mark_writes(pipe: int) -> None:
    write, append, writing = Store.write, RunWriter._append, []
    sys.addaudithook(lambda event, _: event in _STEPS and os.write(pipe, b"step\n"))

    @contextmanager
    def marked(kind: str, results: int = 0) -> Iterator[None]:
        if writing:
            yield
            return
        os.write(pipe, b"begin\n")
        start = time.perf_counter()
        writing.append(kind)
        try:
            yield
        finally:
            writing.clear()
        os.write(pipe, f"end {kind} {time.perf_counter() - start} {results}\n".encode())

    @contextmanager
    def marked_write(store: Store) -> Iterator[object]:
        store.upgrade()  # The look that comes before a write is no part of it.
        with marked("store"), write(store) as connection:
            yield connection

    def marked_append(writer: RunWriter, data: bytes) -> None:
        with marked("journal", data.count(b'"kernwatch":"result"')):
            append(writer, data)

    Store.write, RunWriter._append = marked_write, marked_append
    for name in ("back_up", "rebuild_store", "restore_store"):
        setattr(maintain, name, marked("folder")(getattr(maintain, name)))
