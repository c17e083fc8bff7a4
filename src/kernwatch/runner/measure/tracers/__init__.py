"""Where the profiler clock gets its device events from. Imported in workers only.

torch's profiler reads the vendor's tracing library, and costs more to start and stop than most
kernels take to time. So that library is read directly where it can be. The events are the same.
"""

import os
from collections.abc import Callable

from kernwatch.model.device import Card
from kernwatch.runner.measure.tracers.base import Tracer
from kernwatch.runner.measure.tracers.cupti import CuptiTracer
from kernwatch.runner.measure.tracers.kineto import KinetoTracer

_DIRECT: dict[str, Callable[[], Tracer]] = {"nvidia": CuptiTracer}


def tracers_for(card: Card) -> list[Callable[[], Tracer]]:
    """In the order in which to try them."""
    if card.vendor not in _DIRECT or os.environ.get("KERNWATCH_TRACER") == "torch":
        return [KinetoTracer]
    return [_DIRECT[card.vendor], KinetoTracer]
