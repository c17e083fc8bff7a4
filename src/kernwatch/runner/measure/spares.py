"""Starting measuring workers, and spare ones ahead of need.

Importing torch takes seconds. A spare does that while kernels are planned and built, and does not
touch a card until its turn.
"""

import os
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.model.device import Card
from kernwatch.runner.measure import host
from kernwatch.runner.toolchains import Toolchain, Toolchains
from kernwatch.runner.worker import Worker

_BENCH = "kernwatch.runner.measure.tracers.services:Bench"
# After a cache flush, torch's idle threads would spin on the cores that the kernel needs.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE"}
TORCH_TRACER = {"KERNWATCH_TRACER": "torch"}

# The Python and the variables that a process is started with.
_Kind = tuple[Path, dict[str, str]]


def card_environment(card: Card) -> dict[str, str]:
    """For a worker that times. It sees `card` alone, with the index 0."""
    tracer = TORCH_TRACER if card.vendor == "cpu" else {}
    return _ENVIRONMENT | tracer | host.mask_for(card, os.environ)


def profiles(card: Card, clock: str | None) -> bool:
    """Whether a worker on `clock` opens the profiler."""
    return card.vendor != "cpu" and clock in (None, "profiler")


def with_torch_tracer(toolchain: Toolchain) -> Toolchain:
    return replace(toolchain, variables=(*toolchain.variables, *TORCH_TRACER.items()))


def for_clock(toolchain: Toolchain, card: Card, clock: str | None, fault: str | None) -> Toolchain:
    """On ROCm the direct tracer is set up as torch is imported, unless the worker is told."""
    unused = card.vendor == "amd" and (fault or not profiles(card, clock))
    return with_torch_tracer(toolchain) if unused else toolchain


def _kind(backend: str, card: Card, toolchain: Toolchain) -> _Kind:
    own = get_backend(backend).environment(card.target)
    return toolchain.python, card_environment(card) | own | dict(toolchain.variables)


def _idle_bench(kind: _Kind, pass_env: Collection[str], ahead: Sequence[str] = ()) -> Worker:
    python, environment = kind
    return Worker(
        _BENCH, pass_env=pass_env, python=python, environment=environment, idle=True, ahead=ahead
    )


def start_bench(
    backend: str,
    card: Card,
    toolchain: Toolchain,
    pass_env: Collection[str],
    clock: str | None = None,
    stop: threading.Event | None = None,
    profiler_fault: str | None = None,
    spare: Worker | None = None,
) -> Worker:
    toolchain = for_clock(toolchain, card, clock, profiler_fault)
    worker = spare or _idle_bench(_kind(backend, card, toolchain), pass_env)
    arguments = backend_classes()[backend], replace(card, index=0), clock, profiler_fault
    worker.start(*arguments, stop=stop)
    return worker


class Spares:
    """Add to it in a thread that outlives its workers, and close it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[_Kind, Worker]] = []
        self._lock = threading.Lock()
        # An idle worker that is to find the cards.
        self.survey: Worker | None = None

    def keep(self, backends: Iterable[str], cards: Sequence[Card], toolchains: Toolchains) -> None:
        """From now on there is one for each card and each of the first `backends`, and no other."""
        others, self._waiting = self._waiting, []
        # On a CPU a second one's imports could disturb the first one's times.
        count = 1 if cards[0].vendor == "cpu" else host.affordable_jobs() // len(cards)
        for place, backend in enumerate(list(dict.fromkeys(backends))[:count]):
            toolchain = toolchains.installed(backend)
            # The first is needed as soon as it can be had.
            ahead = get_backend(backend).slow_imports if place else ()
            for kind in [_kind(backend, card, toolchain) for card in cards] if toolchain else ():
                worker = _pop(others, kind) or _idle_bench(kind, toolchains.pass_env, ahead)
                self._waiting.append((kind, worker))
        for _, worker in others:
            worker.close()

    def take(self, backend: str, card: Card, toolchain: Toolchain) -> Worker | None:
        with self._lock:
            return _pop(self._waiting, _kind(backend, card, toolchain))

    def close(self) -> None:
        if self.survey:
            self.survey.close()
        while self._waiting:
            self._waiting.pop()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pop(waiting: list[tuple[_Kind, Worker]], kind: _Kind) -> Worker | None:
    kinds = [own for own, _ in waiting]
    return waiting.pop(kinds.index(kind))[1] if kind in kinds else None
