"""Answers that visitors share."""

import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast
from weakref import WeakValueDictionary

import anyio

Answer = TypeVar("Answer")
_MOST_KEPT, _RECENT_SECONDS = 8, 10


@dataclass
class _Slot:
    # Held while the answer is computed, so that others wait for it and do not compute it too.
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_filled: bool = False
    answer: Any = None


class AnswerCache:
    """The latest answers. All are dropped when what they were computed from has a new version."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._version: Hashable = None
        self._slots: OrderedDict[Hashable, _Slot] = OrderedDict()

    def get(self, version: Hashable, name: Hashable, compute: Callable[[], Answer]) -> Answer:
        with self._lock:
            if version != self._version:
                self._slots.clear()
                self._version = version
            slot = self._slots.setdefault(name, _Slot())
            self._slots.move_to_end(name)
            if len(self._slots) > self._size:
                self._slots.popitem(last=False)
        with slot.lock:
            if not slot.is_filled:
                slot.answer, slot.is_filled = compute(), True
        return cast(Answer, slot.answer)


@dataclass
class _Queue(Generic[Answer]):
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    # When the last answer was begun, and what it was.
    last: tuple[float, Answer] | None = None


class RequestQueues(Generic[Answer]):
    """Equal requests wait in one queue, where they hold no thread.

    One answer serves all that arrived before it was begun. So however often the store changes, a
    request waits for at most two answers, and never gets one from before it was sent.
    """

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[Hashable, _Queue[Answer]] = WeakValueDictionary()
        self._asked: dict[Hashable, tuple[float, Callable[[], Awaitable[Answer]]]] = {}
        self._turn = anyio.Lock()
        self._before_write: Callable[[Hashable], Answer | None] = lambda _: None

    async def answer(self, name: Hashable, compute: Callable[[], Awaitable[Answer]]) -> Answer:
        self._asked.pop(name, None)
        self._asked[name] = time.monotonic(), compute
        if len(self._asked) > _MOST_KEPT:
            del self._asked[next(iter(self._asked))]
        return self._before_write(name) or await self._queued(name, compute)

    async def _queued(self, name: Hashable, compute: Callable[[], Awaitable[Answer]]) -> Answer:
        arrived, queue = time.monotonic(), self._queues.setdefault(name, _Queue())
        async with queue.lock:
            if not queue.last or queue.last[0] <= arrived:
                queue.last = time.monotonic(), await compute()
            return queue.last[1]

    @asynccontextmanager
    async def writing(self, others_writes: Callable[[], Hashable]) -> AsyncIterator[None]:
        """Until a write is done, recent questions get their answers from just before it.

        Its sender has not heard back yet, so nobody can miss it. That ends as soon as
        `others_writes` changes.
        """
        async with self._turn:
            seen, kept = others_writes(), {}
            for name, (asked, compute) in list(self._asked.items()):
                if asked > time.monotonic() - _RECENT_SECONDS:
                    with suppress(Exception):  # Whoever asks it again gets the error.
                        kept[name] = await self._queued(name, compute)
            self._before_write = lambda name: kept.get(name) if others_writes() == seen else None
            try:
                yield
            finally:
                self._before_write = lambda _: None
