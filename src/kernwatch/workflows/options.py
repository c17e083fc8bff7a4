"""The options that the workflows which build or measure share, each named as its flag.

The command line takes their types and defaults from here, so this module loads nothing heavy.
"""

import importlib.util
import math
from dataclasses import dataclass
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.settings import ClockName

CONFIRM_SECONDS = 120
CLUSTER_WAIT_SECONDS = 600


@dataclass(frozen=True)
class WorkerOptions:
    # Each is BACKEND=NAME, and wins over the settings.
    toolchain: list[str] | None = None
    # In seconds, for each build, first call and timing.
    timeout: float = 300

    def names_toolchain(self, backend: str) -> bool:
        return any(text.partition("=")[0].strip() == backend for text in self.toolchain or ())


@dataclass(frozen=True)
class BuildOptions:
    repo: Path | None = None
    sweep: bool = False
    compiler_flag: list[str] | None = None
    shard: str = "1/1"
    cold: bool = False
    jobs: int | None = None


@dataclass(frozen=True)
class MeasureOptions:
    gpus: str | None = None
    clock: ClockName | None = None
    repeat: int = 1
    resume: bool = False


@dataclass(frozen=True)
class NightOptions:
    update_iree: bool = False
    find_links: list[str] | None = None
    time_budget: str | None = None
    publish: str | None = None
    notify: bool = False


@dataclass(frozen=True)
class ClusterOptions:
    scheduler: str | None = None
    model: str | None = None
    wait: float | None = None

    def check(self, gpus: str | None) -> None:
        if self.scheduler is None:
            if self.model is not None or self.wait is not None:
                raise InputError("--model and --wait go with --scheduler ADDRESS.")
            return
        if not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address, like tls://head:8786.")
        if math.isnan(self.wait or 0):
            raise InputError("--wait takes a number of seconds.")
        if gpus:
            raise InputError(
                "--gpus does not go with --scheduler. Choose a worker's cards where it starts, "
                "with ROCR_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES."
            )
        if importlib.util.find_spec("distributed") is None:
            raise JobError("--scheduler needs Dask. Install it with `pip install distributed`.")
