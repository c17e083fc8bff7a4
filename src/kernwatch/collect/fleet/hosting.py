"""On a Dask worker: sessions, each of which keeps one service alive between calls.

A session is one long task. So it holds its share of the GPU resource, its processes have a thread
that outlives each call, and Dask cancels it when the collector goes away, however that happens.
"""

import asyncio
import contextlib
import os
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import dask.config
from distributed import get_worker, secede

from kernwatch.collect.fleet.services import Service, Settings
from kernwatch.measure.worker import Guest, Stopped, guest

# An exception or None, and the value. Dask would log a raised one with all its arguments.
Answer = tuple[Exception | None, Any]


@dataclass
class _Mailbox:
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...], Future[Answer]]] = field(
        default_factory=queue.SimpleQueue
    )
    started: threading.Event = field(default_factory=threading.Event)
    closing: threading.Event = field(default_factory=threading.Event)
    closed: threading.Event = field(default_factory=threading.Event)


_mailboxes: dict[str, _Mailbox] = {}


def session(settings: Settings) -> None:
    """The task. Calls find it by its key."""
    worker = get_worker()
    key = worker.get_current_task()
    mailbox = _mailboxes.setdefault(key, _Mailbox())
    secede()  # A worker with one thread may have eight cards.

    def abandoned() -> bool:
        task = worker.state.tasks.get(key)
        dropped = task is None or task.state == "cancelled"
        return dropped or mailbox.closing.is_set() or worker.status.name in ("closing", "closed")

    guest.set(Guest(abandoned, _set_by_nanny(), settings.pass_env))
    mailbox.started.set()
    try:
        with contextlib.closing(Service(settings)) as served:
            while not abandoned():
                with contextlib.suppress(queue.Empty):
                    method, arguments, answer = mailbox.calls.get(timeout=0.2)
                    answer.set_result(_answer(served, method, arguments))
    finally:
        mailbox.closed.set()
        _mailboxes.pop(key, None)


def _answer(served: Service, method: str, arguments: tuple[Any, ...]) -> Answer:
    try:
        return None, getattr(served, method)(*arguments)
    except Exception as error:
        return error, None


def _set_by_nanny() -> list[str]:
    """Such as OMP_NUM_THREADS=1 and a malloc setting, which would change times."""
    given = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    return [name for name, value in given.items() if os.environ.get(name) == str(value)]


async def call(key: str, method: str, arguments: tuple[Any, ...]) -> Answer:
    mailbox = _mailboxes.setdefault(key, _Mailbox())
    answer: Future[Answer] = Future()
    mailbox.calls.put((method, arguments, answer))
    answered = asyncio.wrap_future(answer)
    while not answered.done():
        if mailbox.closed.is_set() or mailbox.closing.is_set():
            return Stopped(), None
        await asyncio.wait([answered], timeout=1)
    return answered.result()


async def close(key: str) -> None:
    """Returns once the session's processes have ended."""
    if mailbox := _mailboxes.pop(key, None):
        mailbox.closing.set()
        while mailbox.started.is_set() and not mailbox.closed.is_set():
            await asyncio.sleep(0.02)
