"""What this machine can build and measure, in enough detail to diagnose a failure remotely."""

import os
import platform
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata

from kernwatch import paths
from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.errors import InputError, JobError
from kernwatch.model.device import Card, listed_peaks
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import format_bytes, format_time
from kernwatch.model.run import Measurement
from kernwatch.ops import example_problem, plugin_faults
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.measure import host
from kernwatch.runner.measure.cards import choose_cards, lock_cards, visible_gpus
from kernwatch.runner.measure.lane import CardLost, Lane, LaneContext
from kernwatch.runner.measure.spares import TORCH_TRACER, card_environment, profiles
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains, list_toolchains
from kernwatch.runner.worker import Worker, WorkerError
from kernwatch.secrecy import redact
from kernwatch.workflows.context import Context
from kernwatch.workflows.jobs import choose_clock, open_toolchains
from kernwatch.workflows.options import WorkerOptions

_PACKAGES = ("kernwatch", "torch", "iree-base-compiler", "iree-base-runtime", "triton", "amdsmi")
# Variables that change which GPU, runtime or kernel is used. None of them holds a secret.
_VARIABLES = (
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCM_PATH"),
    *("HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK", "IREE_HIP_DYLIB_PATH", "TRITON_LIBHIP_PATH"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "MIOPEN_FIND_MODE", "TORCH_BLAS_PREFER_HIPBLASLT"),
    "KERNWATCH_TRACER",
)
_OTHER_RELEASE = "try another release with --toolchain {backend}=NAME"
_FIXES = {
    "unsupported": "Fix what the reason names, or leave {backend} out of --backend.",
    "build_failed": f"Fix what the reason names, or {_OTHER_RELEASE}.",
    "run_failed": f"Fix what the reason names, or {_OTHER_RELEASE}.",
    "timeout": "Raise --timeout: a library may search and compile in its first call.",
    "wrong": f"Do not use {{backend}}'s results on this card. Report it, or {_OTHER_RELEASE}.",
}
SPINS_US = (50, 1000)
# What each clock may add to a kernel's time, and how far the card's clock rate may wander.
_OVERHEAD_US = {"profiler": 5, "events": 15, "host": 200}
_RATE_TOLERANCE = 0.05
# A read that misses the cache must take this much longer, or the test shows nothing.
_MIN_MISS_RATIO, _CPU_MIN_MISS_RATIO = 1.1, 1.5
# The share of that extra time that a read after the flush must take.
_MIN_FLUSHED_SHARE = 0.7
_SECONDS = 120

_PROFILER_FIX = (
    "Runs fall back by themselves, to torch's profiler and then to another clock. "
    "KERNWATCH_TRACER=torch skips the first attempt, and --clock events both. On ROCm, "
    "try another torch: its wheel brings the profiler, which loses events before ROCm 7.2.2."
)
_REPORT = "report it with the output of `kernwatch doctor --measure --format json`"


@dataclass(frozen=True)
class Diagnose:
    # Those that are named get their toolchain installed; with none, all installed ones are tried.
    backends: Sequence[str] = ()
    device: str | None = None
    gpus: str | None = None
    clock: str | None = None
    # Whether to test the clocks and the cache flush, and whether the flush is on for that.
    measure: bool = False
    flush: bool = True
    workers: WorkerOptions = field(default_factory=WorkerOptions)


@dataclass(frozen=True)
class DoctorCheck:
    subject: str
    # ok, warning, failed, or info for a plain fact.
    state: str
    detail: str
    log: str | None = None
    # What to do about a warning or a failure.
    fix: str | None = None
    # The numbers in `detail`, where it gives a measurement.
    values: dict[str, float] | None = None


def diagnose(request: Diagnose, context: Context) -> Iterator[DoctorCheck]:
    """Each check as soon as it is done, so that a hang shows where it is."""
    if not (request.flush or request.measure):
        raise InputError("--no-flush changes only a test of --measure; add that.")
    for name in request.backends:
        get_backend(name)
    checks = _checks(request, open_toolchains(request.workers, context), context)
    return (replace(check, detail=redact(check.detail)) for check in checks)


def _checks(request: Diagnose, toolchains: Toolchains, context: Context) -> Iterator[DoctorCheck]:
    yield from _describe_machine()
    for fault in plugin_faults():
        yield DoctorCheck("op plug-in", "failed", fault, fix="Fix its package, or uninstall it.")
    try:
        cards = choose_cards(request.device, request.gpus, toolchains.pass_env)
    except JobError as error:
        cards = []
        fix = "Follow that advice, or give --device cpu. `kernwatch build` needs no GPU."
        yield DoctorCheck("device", "failed", str(error), fix=fix)
    clock = choose_clock(request.clock, cards[0] if cards else None, context.settings)
    yield from _Trials(request, toolchains, clock, context.say).run(cards)


@dataclass(frozen=True)
class _Trials:
    """One tiny kernel on each card and backend."""

    request: Diagnose
    toolchains: Toolchains
    clock: str | None
    say: Callable[[str], None]

    def run(self, cards: Sequence[Card]) -> Iterator[DoctorCheck]:
        on_gpu, named = bool(cards) and cards[0].vendor != "cpu", self.request.backends
        for card in visible_gpus(self.toolchains.pass_env) if on_gpu else cards:
            yield _describe(card)
        kernels = []
        for name in named or backend_classes():
            if not (named or self.toolchains.installed(name)):
                fix = f"`kernwatch doctor --backend {name}` installs it into a toolchain"
                yield DoctorCheck(name, "info", f"not installed; {fix} and tries it")
                continue
            if named and cards and cards[0].vendor not in get_backend(name).vendors:
                fix = "Leave it out of --backend, or try it on a card that it is made for."
                yield DoctorCheck(name, "warning", f"does not run on {cards[0].target}", fix=fix)
            if isinstance(kernel := _example_kernel(name), Kernel):
                kernels.append(kernel)
            else:
                yield kernel
        for card in cards:
            with lock_cards([card], self.say):
                yield from self._try_card(card, kernels)
        for kernel in () if on_gpu else kernels:
            if "amd" in get_backend(kernel.backend).vendors:
                result = self._build(kernel, "gfx942")
                if result.artifact or result.status != "built":
                    yield self._outcome(f"{kernel.backend} for gfx942", result, on_gpu=False)

    def _try_card(self, card: Card, kernels: Sequence[Kernel]) -> Iterator[DoctorCheck]:
        timeout = self.request.workers.timeout
        shared = LaneContext(self.toolchains, cache_root(), timeout, clock=self.clock)
        with closing(Lane(card, shared)) as lane:
            try:
                yield from _card_state(lane, self.clock)
                # torch goes first, since its worker is running.
                for kernel in sorted(kernels, key=lambda kernel: kernel.backend != "torch"):
                    if card.vendor in get_backend(kernel.backend).vendors:
                        yield from self._try_backend(lane, kernel)
            except CardLost as error:
                fix = "Check the driver with amd-smi or nvidia-smi, or choose another with --gpus."
                detail = f"torch cannot open it: {error}"
                yield DoctorCheck(card.label, "failed", detail, error.log, fix)
                return
        if self.request.measure:
            flush, pass_env = self.request.flush, self.toolchains.pass_env
            yield from _check_timing(card, self.clock, flush, pass_env)

    def _try_backend(self, lane: Lane, kernel: Kernel) -> Iterator[DoctorCheck]:
        card, name = lane.card, kernel.backend
        subject, result = f"{name} on {card.label}", self._build(kernel, card.target)
        if result.status != "built":
            yield self._outcome(subject, result, on_gpu=False)
            return
        yield self._outcome(subject, lane.measure(result), card.vendor != "cpu")
        with suppress(WorkerError):  # The outcome says why its worker does not start.
            if name == "triton":
                yield from _triton_tools(self.toolchains)
            if card.vendor == "amd" and (loaded := lane.ask(name, "hip_libraries")) is not None:
                yield judge_hip_runtimes(f"{name} HIP runtime", loaded)

    def _build(self, kernel: Kernel, target: str) -> Measurement:
        try:
            self.toolchains.ensure(kernel.backend)
            build = build_kernels(
                [kernel], target, self.toolchains, Progress(), timeout=self.request.workers.timeout
            )
        except (InputError, JobError) as error:
            return Measurement.of(kernel, "build_failed", reason=str(error))
        return build.entries[0]

    def _outcome(self, subject: str, result: Measurement, on_gpu: bool) -> DoctorCheck:
        versions = ", ".join(f"{name} {version}" for name, version in result.toolchain.items())
        if result.status == "built":
            return DoctorCheck(subject, "ok", f"{result.problem} builds; {versions}")
        if result.time_us is None:
            state = "warning" if result.status == "unsupported" else "failed"
            detail = "; ".join(filter(None, [f"{result.status}: {result.reason}", versions]))
            fix = _FIXES[result.status].format(backend=result.backend)
            return DoctorCheck(subject, state, detail, result.log, fix)
        took = format_time(result.time_us)
        facts = [
            f"{result.problem} is correct, {took} by the {result.clock} clock",
            result.suspect,
            ", ".join(name[:80] for name in result.device_kernels),
            versions,
        ]
        detail, values = "; ".join(filter(None, facts)), {"time_us": result.time_us}
        if result.suspect or (on_gpu and not self.clock and result.clock != "profiler"):
            return DoctorCheck(subject, "warning", detail, fix=_PROFILER_FIX, values=values)
        return DoctorCheck(subject, "ok", detail, values=values)


def _example_kernel(backend: str) -> Kernel | DoctorCheck:
    """For the backend's first op that has an example, or else why there is none."""
    try:
        problem = next(filter(None, map(example_problem, get_backend(backend).ops)), None)
    except (InputError, JobError) as error:
        return DoctorCheck(backend, "failed", str(error), fix="Fix or install the op's package.")
    if problem is None:
        fix = "Give one of its ops an `example`."
        return DoctorCheck(backend, "warning", "not tried: no op of it has an example", fix=fix)
    return Kernel(problem, backend)


def _describe_machine() -> Iterator[DoctorCheck]:
    memory = format_bytes(host.free_memory())
    system = f"{platform.platform()}, {host.usable_cores()} cores, {memory} of memory free"
    yield DoctorCheck("system", "info", system)
    yield DoctorCheck("python", "info", f"{platform.python_version()} at {sys.executable}")
    yield DoctorCheck(
        "packages", "info", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    )
    if rocm := host.read_text("opt/rocm/.info/version"):
        yield DoctorCheck("system ROCm", "info", rocm)
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    yield DoctorCheck("environment", "info", " ".join(variables) or "no GPU variable is set")
    yield DoctorCheck("cache", "info", str(paths.cache_folder()))
    for toolchain in list_toolchains():
        yield DoctorCheck(f"toolchain {toolchain.name}", "info", " ".join(toolchain.requirements))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def _describe(card: Card) -> DoctorCheck:
    facts = [
        f"{card.device} (reported as {card.reported_name!r})",
        f"{card.target}, {card.compute_units} compute units, {format_bytes(card.memory_bytes)}",
        f"last-level cache {format_bytes(card.llc_bytes)}",
        "peaks from the data sheet" if listed_peaks(card.device) else "peaks will be measured",
    ]
    if card.vendor != "cpu":
        facts.append(f"driver {card.driver or 'unknown'}, PCI {card.pci or 'unknown'}, {card.uuid}")
    return DoctorCheck(card.label, "ok", "; ".join(facts))


def _card_state(lane: Lane, clock: str | None) -> Iterator[DoctorCheck]:
    name = lane.card.label
    if (checkpoint := lane.checkpoint("start", "torch")) is None:
        fix = "Check torch's installation, the driver and the card's free memory."
        yield DoctorCheck(f"{name} state", "failed", "the canary kernels did not run", fix=fix)
        return
    if profiles(lane.card, clock):
        if fault := lane.ask("torch", "profiler_fault"):
            yield DoctorCheck(f"{name} clock", "warning", fault, fix=_PROFILER_FIX)
        else:
            yield DoctorCheck(f"{name} clock", "ok", "the profiler records device events")
    facts = [f"{key} {'unknown' if v is None else v}" for key, v in checkpoint.telemetry.items()]
    facts += [f"{key} canary {format_time(time)}" for key, time in checkpoint.canaries_us.items()]
    yield DoctorCheck(f"{name} state", "info", ", ".join(facts))
    others = checkpoint.telemetry.get("other_processes", 0)
    if others is None:
        yield _no_telemetry(lane.card, checkpoint.telemetry.get("clock_mhz") is not None)
    elif others:
        fix = "They can slow the kernels. Choose a free card with --gpus."
        yield DoctorCheck(f"{name} use", "warning", f"other processes on it: {others}", fix=fix)


def _no_telemetry(card: Card, has_telemetry: bool) -> DoctorCheck:
    subject, pip = f"{card.label} use", f"{shlex.quote(sys.executable)} -m pip install"
    if has_telemetry:
        return DoctorCheck(
            subject, "info", "the driver does not report other processes on this card"
        )
    if card.vendor == "amd":
        # pip builds inside the folder, and ROCm's belongs to root.
        source = shlex.quote(f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/share/amd_smi")
        package, command = "amdsmi", f'd=$(mktemp -d) && cp -rL {source}/. "$d" && {pip} "$d"'
    else:
        package, command = "nvidia-ml-py", f"{pip} nvidia-ml-py"
    detail = (
        f"clocks, temperature and other users are unknown: {package} is missing, or cannot see it"
    )
    return DoctorCheck(subject, "warning", detail, fix=f"Run: {command}")


def _triton_tools(toolchains: Toolchains) -> Iterator[DoctorCheck]:
    service, python = "kernwatch.backends.triton:TritonBackend", toolchains.ensure("triton").python
    with Worker(service, python=python, pass_env=toolchains.pass_env) as worker:
        if missing := worker.call("missing_tools", timeout=60):
            yield DoctorCheck("triton launcher", "failed", "it cannot be compiled", fix=missing)


def judge_hip_runtimes(subject: str, loaded: Sequence[str]) -> DoctorCheck:
    if len(loaded) == 1:
        return DoctorCheck(subject, "ok", f"one is loaded: {loaded[0]}")
    if not loaded:
        fix = "Install a ROCm torch that loads libamdhip64.so, as the official wheels do."
        return DoctorCheck(subject, "failed", "none is loaded, so none can be shared", fix=fix)
    fix = "Take the one that torch does not use out of LD_PRELOAD and LD_LIBRARY_PATH."
    return DoctorCheck(subject, "failed", f"several are loaded: {', '.join(loaded)}", fix=fix)


def _check_timing(
    card: Card, clock: str | None, flush: bool, pass_env: Collection[str]
) -> Iterator[DoctorCheck]:
    """The profiler has a worker of its own, so that its crash costs no other check."""
    service = "kernwatch.runner.measure.tracers.services:Calibration"
    start = partial(Worker, service, replace(card, index=0), pass_env=pass_env)
    variables = card_environment(card)
    if profiles(card, clock):
        try:
            with start(environment=variables) as worker:
                if fault := worker.call("start_profiler", timeout=_SECONDS):
                    raise WorkerError(fault)
                yield _spin(worker, card, "profiler")
        except WorkerError as error:
            subject = f"{card.label} profiler clock"
            yield DoctorCheck(subject, "failed", str(error), error.log or None, _PROFILER_FIX)
    try:
        with start(environment=variables | TORCH_TRACER) as worker:
            for fallback in ("host",) if card.vendor == "cpu" else ("events", "host"):
                yield _spin(worker, card, fallback)
            check = judge_flush(card, worker.call("read_us", flush, timeout=_SECONDS))
            if not flush:
                fix = check.fix and "Leave out --no-flush."
                check = replace(check, detail=f"with --no-flush, {check.detail}", fix=fix)
            yield check
    except WorkerError as error:
        fix = f"Check the driver and the card's free memory. If it persists, {_REPORT}."
        yield DoctorCheck(f"{card.label} timing", "failed", str(error), error.log or None, fix)


def judge_clock(card: Card, clock: str, read_us: Sequence[float]) -> DoctorCheck:
    pairs = list(zip(SPINS_US, read_us, strict=True))
    short = any(read < known * (1 - _RATE_TOLERANCE) for known, read in pairs)
    long = any(read > known * (1 + _RATE_TOLERANCE) + _OVERHEAD_US[clock] for known, read in pairs)
    state, fix = "ok", None
    if long and not short and clock == "host":
        state = "warning"
        fix = "The host is busy or slow to launch. Stop other work before you use this clock."
    elif short or long:
        state = "failed"
        fix = (
            "Make sure that nothing else uses the card and that its clock rate is steady. If it "
            f"persists, choose another --clock, and {_REPORT}."
        )
    readings = (f"{format_time(read)} for a spin of {format_time(known)}" for known, read in pairs)
    values = {f"spin_{known}_us": round(read, 2) for known, read in pairs}
    detail = f"reads {' and '.join(readings)}"
    return DoctorCheck(f"{card.label} {clock} clock", state, detail, fix=fix, values=values)


def judge_flush(card: Card, read_us: Mapping[str, float]) -> DoctorCheck:
    cached, flushed, uncached = (read_us[name] for name in ("cached", "flushed", "uncached"))
    detail = (
        f"reading {format_bytes(card.llc_bytes // 4)} takes {format_time(flushed)} after the "
        f"flush, {format_time(cached)} from the cache and {format_time(uncached)} from memory"
    )
    state, fix = "ok", None
    if uncached < cached * (_CPU_MIN_MISS_RATIO if card.vendor == "cpu" else _MIN_MISS_RATIO):
        # A virtual machine's CPU may have little of the cache that it reports.
        state = "warning" if card.vendor == "cpu" else "failed"
        detail += ", which are too close to show whether the flush works"
        fix = f"Stop other work that uses this cache, and try again. If it persists, {_REPORT}."
    elif flushed - cached < _MIN_FLUSHED_SHARE * (uncached - cached):
        state = "failed"
        detail += ", so the flush leaves data in the cache"
        fix = f"Do not trust the times of memory-bound kernels on this card, and {_REPORT}."
    values = {f"{name}_us": round(time, 2) for name, time in read_us.items()}
    return DoctorCheck(f"{card.label} cache flush", state, detail, fix=fix, values=values)


def _spin(worker: Worker, card: Card, clock: str) -> DoctorCheck:
    return judge_clock(card, clock, worker.call("spin_us", clock, SPINS_US, timeout=_SECONDS))
