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
_LONGEST_WAIT_SECONDS = 30 * 86400


def require_range(flag: str, value: float | None, low: float, high: float = math.inf) -> None:
    """None is an option that was left out. NaN is in no range."""
    if value is not None and not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{flag} must be {wanted}, not {value}.")


@dataclass(frozen=True)
class WorkerOptions:
    # Each is BACKEND=NAME, and wins over the settings.
    toolchain: list[str] | None = None
    # In seconds, for each build, first call and timing.
    timeout: float = 300

    def __post_init__(self) -> None:
        require_range("--timeout", self.timeout, 0.001)

    def names_toolchain(self, backend: str) -> bool:
        return any(text.partition("=")[0].strip() == backend for text in self.toolchain or ())


@dataclass(frozen=True)
class BuildOptions:
    repo: Path | None = None
    sweep: bool = False
    compiler_flag: list[str] | None = None
    # Each is FILE or NAME=FILE, and joins the settings' tuning specs.
    spec: list[str] | None = None
    shard: str = "1/1"
    cold: bool = False
    jobs: int | None = None

    def __post_init__(self) -> None:
        require_range("--jobs", self.jobs, 1)


@dataclass(frozen=True)
class MeasureOptions:
    gpus: str | None = None
    clock: ClockName | None = None
    repeat: int = 1
    resume: bool = False
    timings: bool = False

    def __post_init__(self) -> None:
        require_range("--repeat", self.repeat, 1, 1000)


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

    def __post_init__(self) -> None:
        require_range("--wait", self.wait, 1, _LONGEST_WAIT_SECONDS)

    def check(self, gpus: str | None) -> None:
        if self.scheduler is None:
            if self.model is not None or self.wait is not None:
                raise InputError("--model and --wait go with --scheduler ADDRESS.")
            return
        if not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address, like tls://head:8786.")
        if gpus:
            raise InputError(
                "--gpus does not go with --scheduler. Choose a worker's cards where it starts, "
                "with ROCR_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES."
            )
        if importlib.util.find_spec("distributed") is None:
            raise JobError("--scheduler needs Dask. Install it with `pip install distributed`.")
