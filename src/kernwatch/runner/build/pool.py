"""Building kernels in parallel."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from kernwatch.backends import Backend
from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.errors import JobError
from kernwatch.model.device import (
    KNOWN_TARGETS,
    missing_type,
    parse_target,
    unknown_target,
    vendor_of,
)
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import count_of, format_duration
from kernwatch.model.run import Measurement
from kernwatch.ops import parse_problem
from kernwatch.ops.files import FileProblem, with_place
from kernwatch.runner.build import cache
from kernwatch.runner.measure import host
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import (
    Stopped,
    Worker,
    WorkerError,
    WorkerJobError,
    WorkerTimeout,
    run_parallel,
)


@dataclass(frozen=True)
class Build:
    """One entry for each kernel. Those with status `built` are ready to measure."""

    target: str
    entries: list[Measurement]
    # Holds a folder for each entry's `artifact`.
    root: Path


def why_unsupported(kernel: Kernel, target: str) -> str | None:
    """What is known without asking the backend's worker."""
    backend, problem = get_backend(kernel.backend), kernel.problem
    if vendor_of(target) not in backend.vendors:
        return f"{kernel.backend} does not run on {target}"
    if isinstance(problem, FileProblem):
        tensors = (*problem.inputs, *problem.outputs)
        return next(filter(None, (missing_type(spec.dtype, target) for spec in tensors)), None)
    if not backend.has_op(problem.op):
        return f"{kernel.backend} has no {problem.op}"
    if unhandled := backend.unhandled_params(problem):
        return f"{kernel.backend} does not handle the {problem.op} parameter {', '.join(unhandled)}"
    dtypes = [problem.dtype, *(spec.dtype for spec in (*problem.outputs, *problem.inputs))]
    reasons = [problem.why_undefined(), *(missing_type(dtype, target) for dtype in dtypes)]
    return next(filter(None, reasons), None)


def has_source(backend: str) -> bool:
    """False for a library, which has nothing to build ahead of time."""
    return type(get_backend(backend)).source is not Backend.source


def is_built(kernel: Kernel) -> bool:
    """A kernel file's build is at least a copy of it."""
    return has_source(kernel.backend) or isinstance(kernel.problem, FileProblem)


def builder_of(kernel: Kernel) -> tuple[str, str]:
    """Kernels that differ in this never share a builder. Only Triton's runs a user's Python."""
    problem = kernel.problem
    runs_it = kernel.backend == "triton" and isinstance(problem, FileProblem)
    return kernel.backend, problem.file.isolation if runs_it else ""  # type: ignore[attr-defined]


def build_kernels(
    kernels: Sequence[Kernel],
    target: str,
    toolchains: Toolchains,
    progress: Progress,
    *,
    timeout: float,
    jobs: int | None = None,
    root: Path | None = None,
    make_pool: "Callable[[PoolConfig], Pool] | None" = None,
    deadline: float = math.inf,
    stop: threading.Event | None = None,
) -> Build:
    """`root` replaces the shared cache; an empty folder there makes every build cold.

    After `deadline`, on `time.monotonic`, it stops as soon as it has built anything, and leaves
    the other kernels out. `stop` does so at once.
    """
    root = root or cache.cache_root()
    pool = (make_pool or Pool)(
        PoolConfig(
            target, root, toolchains, progress, timeout, jobs, deadline, stop or threading.Event()
        )
    )
    waiting = []
    for kernel in kernels:
        if isinstance(kernel.problem, FileProblem) and kernel.problem.fault:
            pool.done[kernel] = Measurement.of(kernel, "build_failed", reason=kernel.problem.fault)
        elif reason := why_unsupported(kernel, target):
            pool.done[kernel] = Measurement.of(kernel, "unsupported", reason=reason)
        elif not is_built(kernel):
            pool.done[kernel] = Measurement.of(kernel, "built")
        else:
            toolchains.ensure(kernel.backend)
            waiting.append(kernel)
    if waiting:
        root.mkdir(parents=True, exist_ok=True)
        pool.run(waiting)
        cache.prune(root)
    # Equal kernels may differ in their tags, which are labels.
    entries = [replace(pool.done[k], tags=list(k.tags)) for k in kernels if k in pool.done]
    return Build(target, entries, root)


def compiler_versions(backend: str, target: str, toolchains: Toolchains) -> dict[str, str]:
    with start_builder(backend, target, toolchains) as worker:
        return dict(worker.call("versions", timeout=60))


def failed_build(kernel: Kernel, error: WorkerError) -> Measurement:
    """A backend's `JobError` is about its toolchain and not this kernel, so it ends the job."""
    if isinstance(error, WorkerJobError):
        raise JobError(f"Cannot build with {kernel.backend}. {error}") from error
    status = "timeout" if isinstance(error, WorkerTimeout) else "build_failed"
    reason = with_place(f"while building, {error}", error.log)
    return Measurement.of(kernel, status, reason=reason, log=error.log)


def start_builder(
    backend: str, target: str, toolchains: Toolchains, stop: threading.Event | None = None
) -> Worker:
    toolchain = toolchains.ensure(backend)
    try:
        return Worker(
            "kernwatch.runner.build.cache:Builder",
            backend_classes()[backend],
            target,
            python=toolchain.python,
            environment=get_backend(backend).environment(target) | dict(toolchain.variables),
            pass_env=toolchains.pass_env,
            stop=stop,
        )
    except WorkerError as error:
        raise JobError(
            f"Cannot build with {backend} in the toolchain {toolchain.name}: {error}. Repair that, "
            "or name the other backends with --backend."
        ) from error


@dataclass(frozen=True)
class PoolConfig:
    target: str
    root: Path
    toolchains: Toolchains
    progress: Progress
    timeout: float
    jobs: int | None
    deadline: float = math.inf
    stop: threading.Event = field(default_factory=threading.Event)


class _StopWhen(threading.Event):
    def __init__(self, condition: Callable[[], bool]) -> None:
        super().__init__()
        self._condition = condition

    def is_set(self) -> bool:
        return super().is_set() or self._condition()


class Pool:
    """Builds on this machine."""

    def __init__(self, config: PoolConfig) -> None:
        self._config, self._progress = config, config.progress
        self._stop = _StopWhen(
            lambda: (
                config.stop.is_set() or (bool(self._cached) and time.monotonic() > config.deadline)
            )
        )
        self._queues: list[tuple[str, deque[Kernel]]] = []
        self._cached: list[bool] = []
        self.done: dict[Kernel, Measurement] = {}

    def run(self, kernels: Sequence[Kernel]) -> None:
        started = time.monotonic()
        with self._progress.stage(f"Building for {self._config.target}", len(kernels)):
            self._build(kernels)
        cached, built = sum(self._cached), sum(kernel in self.done for kernel in kernels)
        if self._config.stop.is_set():
            return
        self._progress.say(
            f"Building {count_of(built, 'kernel')} took "
            f"{format_duration(time.monotonic() - started)}; "
            f"{cached:,} {'was' if cached == 1 else 'were'} cached."
        )

    def _build(self, kernels: Sequence[Kernel]) -> None:
        self._queues = [(name, deque(run)) for (name, _), run in groupby(kernels, builder_of)]
        jobs = self._config.jobs or host.affordable_jobs()
        run_parallel([self._work] * min(jobs, len(kernels)), self._stop)

    def _work(self) -> None:
        config = self._config
        for backend, queue in self._queues:
            while queue:
                with start_builder(backend, config.target, config.toolchains, self._stop) as worker:
                    self._drain(queue, worker)

    def _drain(self, queue: deque[Kernel], worker: Worker) -> None:
        """Until the queue is empty or the worker is gone."""
        while not self._stop.is_set():
            try:
                kernel = queue.popleft()
            except IndexError:
                return
            try:
                result, cached = worker.call(
                    "build", kernel, str(self._config.root), timeout=self._config.timeout
                )
            except WorkerError as error:
                self._record(kernel, failed_build(kernel, error))
                return
            self._cached.append(cached)
            self._record(kernel, result)
        raise Stopped

    def _record(self, kernel: Kernel, result: Measurement) -> None:
        self.done[kernel] = result
        self._progress.advance(result)


_PROBE = "gemm-64x64x64-nn-f32-f32-f32"
# IREE builds for any NVIDIA name that it does not know as for sm_80, so it cannot validate those.
_COMPILERS = {"amd": ("iree", "triton"), "nvidia": ("triton",)}


def require_target(
    text: str, backends: Sequence[str], toolchains: Toolchains, timeout: float
) -> str:
    """One that is not listed counts if an installed compiler builds a small GEMM for it."""
    target = parse_target(text)
    if target in KNOWN_TARGETS:
        return target
    compilers = _COMPILERS[vendor_of(target)]
    probes = [
        Kernel(parse_problem(_PROBE), name)
        for name in [name for name in compilers if name in backends] or compilers
        if name in backends or toolchains.installed(name)
    ]
    build = build_kernels(probes, target, toolchains, Progress(), timeout=timeout)
    if any(entry.status == "built" for entry in build.entries):
        return target
    raise unknown_target(target, "".join(f" {e.backend}: {e.reason}." for e in build.entries))
