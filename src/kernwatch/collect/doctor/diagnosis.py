"""Describing the machine, and trying one kernel on each card and backend."""

import os
import platform
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from kernwatch import paths
from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.collect.build import build_kernels
from kernwatch.collect.cache import cache_root
from kernwatch.collect.cards import visible_gpus
from kernwatch.collect.doctor import DoctorCheck
from kernwatch.collect.doctor.timing import PROFILER_FIX, check_timing
from kernwatch.collect.lane import CardLost, Lane, Shared, profiles
from kernwatch.collect.locks import lock_cards
from kernwatch.collect.progress import Progress
from kernwatch.collect.toolchains import Toolchains, list_toolchains
from kernwatch.errors import InputError, JobError
from kernwatch.measure import host
from kernwatch.measure.worker import Worker, WorkerError
from kernwatch.model.catalog import listed_peaks
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.problem import parse_problem
from kernwatch.model.run import Measurement
from kernwatch.model.units import format_bytes, format_time

# One that every backend can express.
_TINY = {
    "gemm": "gemm-128x128x128-nt-f16-f32-f16",
    "conv": "conv-1x18x18x32-3x3x32-s1p0-nhwc-f16-f32",
    "attention": "attention-b2-h1x1-s128x128-d64x64-f16",
}
_PACKAGES = ("kernwatch", "torch", "iree-base-compiler", "iree-base-runtime", "triton", "amdsmi")
# Variables that change which GPU, runtime or kernel is used. None of them holds a secret.
_VARIABLES = (
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCM_PATH"),
    *("HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK", "IREE_HIP_DYLIB_PATH", "TRITON_LIBHIP_PATH"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "MIOPEN_FIND_MODE", "TORCH_BLAS_PREFER_HIPBLASLT"),
)
_OTHER_RELEASE = "try another release with --toolchain {backend}=NAME"
_FIXES = {
    "unsupported": "Mend what the reason names, or leave {backend} out of --backend.",
    "build_failed": f"Mend what the reason names, or {_OTHER_RELEASE}.",
    "run_failed": f"Mend what the reason names, or {_OTHER_RELEASE}.",
    "timeout": "Raise --timeout: a library may search and compile in its first call.",
    "wrong": f"Trust no result of {{backend}} on this card. Tell its makers, or {_OTHER_RELEASE}.",
}


@dataclass(frozen=True)
class Doctor:
    # Those that are asked for by name get their toolchain; with none, all installed ones are tried.
    backends: Sequence[str]
    toolchains: Toolchains
    timeout: float
    say: Callable[[str], None]
    clock: str | None = None
    # Whether to try the clocks and the flush, and whether the flush is on for that.
    measure: bool = False
    flush: bool = True

    def diagnose(self, cards: Sequence[Card]) -> Iterator[DoctorCheck]:
        on_gpu = bool(cards) and cards[0].vendor != "cpu"
        for card in visible_gpus() if on_gpu else cards:
            yield _describe(card)
        chosen = self.backends or list(filter(self.toolchains.installed, backend_classes()))
        for name in () if self.backends else backend_classes():
            if name not in chosen:
                fix = (
                    f"`kernwatch doctor --backend {name}` installs it into a toolchain and tries it"
                )
                yield DoctorCheck(name, "info", f"not installed; {fix}")
        for name in self.backends if cards else ():
            if cards[0].vendor not in get_backend(name).vendors:
                fix = "Leave it out of --backend, or try it on a card that it is made for."
                yield DoctorCheck(name, "warning", f"does not run on {cards[0].target}", fix=fix)
        for card in cards:
            with lock_cards([card], self.say):
                yield from self._try_card(card, chosen)
        for name in chosen if not on_gpu else ():
            if "amd" in get_backend(name).vendors:
                result = self._build(name, "gfx942")
                if result.artifact or result.status != "built":
                    yield self._outcome(f"{name} for gfx942", result, on_gpu=False)

    def _try_card(self, card: Card, backends: Sequence[str]) -> Iterator[DoctorCheck]:
        shared = Shared(self.toolchains, cache_root(), self.timeout, clock=self.clock)
        with closing(Lane(card, shared)) as lane:
            try:
                yield from _state_of(lane, self.clock)
                # torch goes first, since its worker is running.
                for name in sorted(backends, key=lambda name: name != "torch"):
                    if card.vendor in get_backend(name).vendors:
                        yield from self._try_backend(lane, name)
            except CardLost as error:
                fix = "Check the driver with amd-smi or nvidia-smi, or choose another with --gpus."
                detail = f"torch cannot open it: {error}"
                yield DoctorCheck(card.label, "failed", detail, error.log, fix)
                return
        if self.measure:
            yield from check_timing(card, self.clock, self.flush)

    def _try_backend(self, lane: Lane, name: str) -> Iterator[DoctorCheck]:
        card, subject = lane.card, f"{name} on {lane.card.label}"
        result = self._build(name, card.target)
        if result.status != "built":
            yield self._outcome(subject, result, on_gpu=False)
            return
        yield self._outcome(subject, lane.measure(result), card.vendor != "cpu")
        with suppress(WorkerError):  # The outcome says why its worker does not start.
            if name == "triton":
                yield from _triton_tools(self.toolchains.ensure(name).python)
            if card.vendor == "amd" and (loaded := lane.ask(name, "hip_libraries")) is not None:
                yield judge_hip_runtimes(f"{name} HIP runtime", loaded)

    def _build(self, name: str, target: str) -> Measurement:
        kernel = Kernel(parse_problem(_TINY[get_backend(name).ops[0]]), name)
        try:
            self.toolchains.ensure(name)
            build = build_kernels(
                [kernel], target, self.toolchains, Progress(), timeout=self.timeout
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
        facts = [
            f"{result.problem} is right, {format_time(result.time_us)} by the {result.clock} clock",
            result.suspect,
            ", ".join(name[:80] for name in result.device_kernels),
            versions,
        ]
        detail, values = "; ".join(filter(None, facts)), {"time_us": result.time_us}
        if result.suspect or (on_gpu and not self.clock and result.clock != "profiler"):
            return DoctorCheck(subject, "warning", detail, fix=PROFILER_FIX, values=values)
        return DoctorCheck(subject, "ok", detail, values=values)


def describe_machine() -> Iterator[DoctorCheck]:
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


def _state_of(lane: Lane, clock: str | None) -> Iterator[DoctorCheck]:
    name = lane.card.label
    if (checkpoint := lane.checkpoint("start", "torch")) is None:
        fix = "Check torch's installation, the driver and the card's free memory."
        yield DoctorCheck(f"{name} state", "failed", "the canary kernels did not run", fix=fix)
        return
    if profiles(lane.card, clock):
        if fault := lane.ask("torch", "profiler_fault"):
            yield DoctorCheck(f"{name} clock", "warning", fault, fix=PROFILER_FIX)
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


def _no_telemetry(card: Card, answers: bool) -> DoctorCheck:
    subject, pip = f"{card.label} use", f"{shlex.quote(sys.executable)} -m pip install"
    if answers:
        return DoctorCheck(subject, "info", "the driver does not say who else uses this card")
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


def _triton_tools(python: Path) -> Iterator[DoctorCheck]:
    with Worker("kernwatch.backends.triton:TritonBackend", python=python) as worker:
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
