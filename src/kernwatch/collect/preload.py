"""The last step of building IREE's kernels for NVIDIA, which needs the GPU's driver.

IREE emits PTX, and the driver compiles it when a module is loaded, which takes longer than checking
and timing the kernel. The driver keeps the result on disk, so loading all modules once, side by
side and before any timing, takes that wait out of the measuring worker.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernwatch.collect.progress import Progress
from kernwatch.collect.threads import run_together
from kernwatch.collect.toolchains import Toolchains
from kernwatch.measure import host
from kernwatch.measure.worker import Worker, WorkerError
from kernwatch.model.device import Card
from kernwatch.model.run import Measurement

# Each worker holds a context on the GPU, and is worth starting only for several modules.
_MAX_WORKERS = 8
_MODULES_FOR_A_WORKER = 4
_SECONDS_FOR_A_MODULE = 60


def needs_preloading(entry: Measurement, card: Card) -> bool:
    return card.vendor == "nvidia" and entry.backend == "iree" and bool(entry.artifact)


def preload(
    entries: Sequence[Measurement],
    root: Path,
    card: Card,
    toolchains: Toolchains,
    progress: Progress,
    seconds: float,
) -> None:
    """Modules that are not reached within `seconds` are compiled when they are first run."""
    deadline = time.monotonic() + seconds
    modules = [entry for entry in entries if needs_preloading(entry, card)]
    workers = min(_MAX_WORKERS, host.usable_cores(), len(modules) // _MODULES_FOR_A_WORKER)
    if workers < 2:
        return
    python, stop = toolchains.ensure("iree").python, threading.Event()

    def load(share: Sequence[Measurement]) -> None:
        # Whatever fails here fails again when it is measured, and is recorded then.
        service = "kernwatch.backends.iree.device:Preloader"
        with (
            contextlib.suppress(WorkerError),
            Worker(service, card, python=python, stop=stop) as worker,
        ):
            for entry in share:
                if time.monotonic() > deadline:
                    return
                worker.call("load", str(root / str(entry.artifact)), timeout=_SECONDS_FOR_A_MODULE)
                progress.advance(entry)

    progress.begin("Compiling PTX in the driver", len(modules))
    try:
        run_together([partial(load, modules[first::workers]) for first in range(workers)], stop)
    finally:
        progress.end()
