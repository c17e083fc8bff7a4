"""Running the threads that wait on workers, so that a signal or an error stops them all."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context

from kernwatch.measure.worker import Stopped

Jobs = Sequence[Callable[[], None]]

# Threads are made only as jobs need them.
_MAX_THREADS = 4096
_SECONDS_BETWEEN_ASKING = 0.2


def run_together(jobs: Jobs, stop: threading.Event) -> None:
    """Returns when every job has ended. Jobs watch `stop`, and raise `Stopped` once it is set."""
    run_as_they_come(iter([jobs, None]).__next__, stop)


def run_as_they_come(more: Callable[[], Jobs | None], stop: threading.Event) -> None:
    """The same for jobs that turn up over time. `more` is asked for them until it gives None."""
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        futures = []
        try:
            while (jobs := more()) is not None:
                futures += [pool.submit(copy_context().run, job) for job in jobs]
                if not jobs:
                    time.sleep(_SECONDS_BETWEEN_ASKING)
                if any(future.done() and future.exception() for future in futures):
                    break
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    for future in futures:
        if not isinstance(future.exception(), Stopped):
            future.result()
