"""Answers that visitors share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

Answer = TypeVar("Answer")


class AnswerCache:
    """The latest answers. All are dropped when what they were computed from has a new version."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._version: Hashable = None
        self._answers: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, version: Hashable, name: Hashable, compute: Callable[[], Answer]) -> Answer:
        key = version, name
        with self._lock:
            if version != self._version:
                self._answers.clear()
                self._version = version
            if key in self._answers:
                self._answers.move_to_end(key)
                return cast(Answer, self._answers[key])
        answer = compute()
        with self._lock:
            self._answers[key] = answer
            if len(self._answers) > self._size:
                self._answers.popitem(last=False)
        return answer
