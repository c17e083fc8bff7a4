"""Where the profiler clock gets its device events from.

torch's profiler reads the vendor's tracing library, and costs more to start and stop than most
kernels take to time. So that library is read directly where it can be. The events are the same.

Each tracer's module imports torch, which this one leaves to `import_torch`.
"""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from kernwatch.errors import InputError
from kernwatch.model.device import Card

if TYPE_CHECKING:
    from kernwatch.runner.measure.tracers.base import Tracer

_DIRECT = {"nvidia": "cupti:CuptiTracer", "amd": "rocprofiler:RocprofilerTracer"}


def tracers_for(card: Card) -> list[Callable[[], "Tracer"]]:
    """In the order in which to try them."""
    direct = [_DIRECT[card.vendor]] if card.vendor in _DIRECT and may_read_directly() else []
    return [pkgutil.resolve_name(f"{__name__}.{name}") for name in (*direct, "kineto:KinetoTracer")]


def import_torch() -> None:
    """On ROCm, a process that has imported torch in another way has only torch's profiler."""
    hook = _BeforeTorchLibraries()
    sys.meta_path.insert(0, hook)
    try:
        importlib.import_module("torch")
    finally:
        sys.meta_path.remove(hook)


class _BeforeTorchLibraries:
    """An import finder that finds nothing. It runs once torch has loaded what `torch._C` needs."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch._C" and may_read_directly():
            importlib.import_module(f"{__name__}.rocprofiler").register()


def may_read_directly() -> bool:
    if (wanted := os.environ.get("KERNWATCH_TRACER", "")) not in ("", "torch"):
        raise InputError(f"KERNWATCH_TRACER is {wanted!r}. Set it to torch, or unset it.")
    return not wanted
