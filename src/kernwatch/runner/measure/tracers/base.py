"""What a tracer is, and what those that call a vendor's library have in common."""

import ctypes
from functools import cache
from typing import Protocol

import torch

from kernwatch.backends.hip_library import mapped_libraries
from kernwatch.runner.measure.sampling import DeviceEvent


class Tracer(Protocol):
    """The device is idle at each `start` and `stop`. A process has one window open at a time."""

    name: str

    def start(self) -> None: ...

    def stop(self) -> list[DeviceEvent]:
        """The kernels, fills and copies since `start`, named as torch's profiler names them.

        A library kernel's code hash is made from those names.
        """


class TracerFault(RuntimeError):
    """This tracer cannot be used in this process, or not any more."""


def loaded_library(name: str) -> ctypes.CDLL:
    """The copy that torch has loaded. Another would not see its runtime."""
    if len(paths := mapped_libraries(name)) != 1:
        raise TracerFault(f"{len(paths)} copies of {name} are loaded")
    return ctypes.CDLL(paths[0])


@cache
def demangled(symbol: bytes) -> str:
    return str(torch._C._demangle(symbol.decode(errors="replace")))
