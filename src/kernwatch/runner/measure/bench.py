"""The measuring worker: checks and times one backend's kernels on one card."""

import gc
import statistics
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kernwatch.backends import Code, Launch, Unsupported
from kernwatch.backends.base import BadMetric, checked_metrics
from kernwatch.backends.files import PythonKernel, backend_of
from kernwatch.backends.hip_library import mapped_hip_libraries
from kernwatch.backends.registry import instantiate
from kernwatch.backends.torch import torch_launch
from kernwatch.errors import JobError, KernwatchError
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel, digest
from kernwatch.model.metric import BINARY_SIZE, IDLE_TIME, format_bytes
from kernwatch.model.run import Checkpoint, Measurement, now
from kernwatch.ops import Gemm, Problem, kernel_of
from kernwatch.ops.checking import Check, as_tensors
from kernwatch.ops.files import FileFault, FileProblem, saved_problem
from kernwatch.ops.files.script import blaming
from kernwatch.runner.measure import gpus, host, sampling
from kernwatch.runner.measure.check import Checker, bytes_needed, is_poisoned, poison
from kernwatch.runner.measure.clocks import After, Call, open_card
from kernwatch.runner.measure.file_check import FileChecker, load_file
from kernwatch.runner.measure.sampling import LostEvents, NoEvents
from kernwatch.runner.timings import Part, timed
from kernwatch.runner.worker import describe, shorten, shorten_reason

# Fixed torch kernels that are bound by arithmetic, by memory and by launching. Changing them
# needs a new model.run.METHOD.
_CANARIES = {
    "cpu": {"compute": (512, 512, 512), "memory": (1, 2048, 2048), "launch": (16, 16, 16)},
    "gpu": {"compute": (2048, 2048, 2048), "memory": (1, 8192, 8192), "launch": (64, 64, 64)},
}
# How the BLAS libraries say, through torch, that they have no kernel for a problem.
_LIBRARY_REFUSALS = ("STATUS_NOT_SUPPORTED", "not supported for ROCm")
_STATIC_INPUTS = "it copies an input when it is loaded, which is not in its time"
_UNCHECKABLE = (
    "its calls cannot be told from ones that do nothing, since it copies both an input and its "
    "output. Have `call` read the given inputs, or return its output buffer"
)
_UNCHECKABLE_OP = (
    "its calls cannot be told from ones that do nothing, since it copies its output and its op has "
    "no input that changes sign"
)


class _Failed(Exception):
    """The kernel cannot run, but the worker is still usable."""

    def __init__(self, status: str, reason: str, log: str | None = None) -> None:
        self.status, self.reason, self.log = status, reason, log


class Bench:
    """For each kernel call `check`, and then `time` if that gave `ok`.

    Most kernels are right, so `check` can be `quick`: it then makes one call, and `time` gives the
    verdict on all. If that is `wrong`, call `check_again`.

    An exception ends the worker, since it may leave the device in any state.
    """

    def __init__(
        self, backend: str, card: Card, clock: str | None, profiler_fault: str | None = None
    ) -> None:
        """No profile is opened with another `clock`, or with a known `profiler_fault`."""
        self._backend, self._card = instantiate(backend), card
        self._clocks = open_card(card)
        self._versions = self._backend.runtime_versions()
        self._default_blas = torch.backends.cuda.preferred_blas_library()
        # None until the first kernel shows whether the profiler sees this backend.
        self._clock = "host" if card.vendor == "cpu" else clock
        self._profiler_fault = profiler_fault
        if self._clock not in (None, "profiler"):
            self._profiler_fault = f"the {self._clock} clock is in use"
        self._profiler_fault = self._profiler_fault or self._clocks.start_profiler()
        self._loaded: tuple[Launch, Checker | FileChecker] | None = None
        # The loaded kernel, and its Python if it is a user's.
        self._kernel: Kernel | None = None
        self._python: PythonKernel | None = None
        # Why the calls of the loaded kernel cannot all be checked.
        self._uncheckable: str | None = None
        # Whether no call of it has been compared with the reference yet.
        self._quick = False

    def check(self, planned: Measurement, folder: str | None, quick: bool = False) -> Measurement:
        self._release()
        result = replace(
            planned,
            card=self._card.uuid,
            driver=self._card.driver or None,
            toolchain=self._versions | planned.toolchain,
        )
        if planned.code_hash and planned.artifact:  # An old built folder does not say so.
            result = replace(result, code_hash_kind="binary")
        build = Path(folder) if folder else None
        try:
            self._kernel = kernel = _kernel_in(build, planned)
        except KernwatchError as error:
            reason = f"in the backend's toolchain: {error}"
            return replace(result, status="run_failed", reason=reason)
        if shortage := self._memory_shortage(kernel.problem):
            return replace(result, status="run_failed", reason=shortage)
        try:
            if build and isinstance(kernel.problem, FileProblem):
                return self._check_file(result, kernel, build)
            verdict, note = self._first_calls(kernel, build, quick)
        except _Failed as failure:
            return replace(result, status=failure.status, reason=failure.reason, log=failure.log)
        return replace(_with_verdict(result, verdict), note=note, checked=True)

    def check_again(
        self, planned: Measurement, folder: str | None, wrong: Measurement
    ) -> Measurement:
        """Finds out why a quick check ended as `wrong`. Only static inputs excuse that."""
        if not self._quick:
            return wrong
        result = self.check(planned, folder)
        checker = self._loaded and self._loaded[1]
        excused = isinstance(checker, Checker) and not checker.alternates
        return result if excused or result.status != "ok" else wrong

    def time(
        self, checked: Measurement, clock: str | None = None, seconds: float | None = None
    ) -> Measurement:
        """Checks each call too. `clock` is this backend's, if another worker has settled that.

        `seconds` is for one round of many. It shortens the sampling, and leaves the verdict on
        its calls to `verify`.
        """
        try:
            with self._recoverable(FileFault) if self._python else nullcontext():
                return self._timed(checked, clock, seconds)
        except _Failed as failure:
            return _untimed(
                replace(checked, reason=failure.reason, log=failure.log), failure.status
            )

    @timed(Part.REFERENCE)
    def verify(self, result: Measurement) -> Measurement:
        """With the verdict on all calls so far."""
        assert self._loaded is not None
        checker = self._loaded[1]
        if not (self._quick and isinstance(checker, Checker)):
            return _with_verdict(result, checker.verdict())
        with self._recoverable(torch.OutOfMemoryError):
            return _with_verdict(result, checker.overall_verdict())

    def _timed(self, checked: Measurement, clock: str | None, seconds: float | None) -> Measurement:
        assert self._loaded is not None and self._kernel is not None
        launch, python = self._loaded[0], self._python
        fallback = "events" if self._backend.on_torch_stream else "host"
        clock, suspect = clock or self._clock, self._uncheckable
        clock = fallback if clock == "events" else clock
        self._clocks.other_streams = not (self._quick and self._backend.on_torch_stream)
        try:
            timing = self._time(launch.call, clock or "profiler", self._record, seconds)
        except LostEvents as error:
            if python and isinstance(error, NoEvents) and not self._profiler_fault:
                raise python.fault("runs nothing on the GPU. Are its tensors there?") from None
            timing = self._time(launch.call, fallback, self._record, seconds)
            if clock is None and isinstance(error, NoEvents):
                clock = fallback
            else:
                lost = f"{error}, so this time is from the {fallback} clock"
                suspect = "; ".join(filter(None, [suspect, lost]))
        checked = checked if seconds else self.verify(checked)
        if checked.status != "ok":
            return checked
        self._clock = clock or "profiler"
        try:
            metrics = checked.metrics | checked_metrics(self._backend, launch.metrics())
        except BadMetric as error:
            return _untimed(replace(checked, reason=str(error)), "run_failed")
        samples = timing.samples
        metrics.pop(IDLE_TIME.name, None)  # An earlier round of an interleaved comparison's.
        if samples.spans_us:
            metrics[IDLE_TIME.name] = round(samples.idle_us, 3)
        # A library's code cannot be hashed; its version and any kernel names stand in.
        problem = self._kernel.problem
        known = python or (self._versions and self._backend.versions_prove_code(problem))
        if known and not checked.code_hash:
            names = samples.names
            stand_in = python.stand_in(names) if python else digest(names, self._versions)
            checked = replace(checked, code_hash=stand_in, code_hash_kind="library")
        return replace(
            checked,
            clock=self._clock,
            time_us=round(timing.time_us, 3),
            samples_us=[round(time, 3) for time in samples.times_us],
            noise=round(timing.noise, 5),
            settled=timing.settled,
            suspect=suspect,
            events=len(samples.names) or None,
            span_us=round(statistics.median(samples.spans_us), 3) if samples.names else None,
            device_kernels=[name[:300] for name in dict.fromkeys(samples.names)],
            metrics=metrics,
        )

    @timed(Part.CANARIES, whole=True)
    def checkpoint(self, phase: str) -> Checkpoint:
        self._release()
        torch.backends.cuda.preferred_blas_library(self._default_blas)
        on_cpu = self._card.vendor == "cpu"
        clock = "host" if on_cpu else "events" if self._profiler_fault else "profiler"
        canaries = _CANARIES["cpu" if on_cpu else "gpu"]
        if clock == "events":
            # Canaries are compared by name, and this clock is too coarse for the smallest.
            canaries = {f"{name} (events)": canaries[name] for name in ("compute", "memory")}
        times = {}
        for name, (m, n, k) in canaries.items():
            problem = Gemm(m=m, n=n, k=k, dtype="f32" if on_cpu else "f16")
            inputs = problem.make_inputs(self._card.torch_device, seed=0)
            try:
                call = torch_launch(problem, inputs, self._card).call
                times[name] = self._time(call, clock, lambda _: None).time_us
            except LostEvents:
                continue
        facts = gpus.telemetry(self._card) | {
            "canary_clock": clock,
            "torch": str(torch.__version__),
        }
        if tracer := self._clocks.tracer:
            facts["tracer"] = tracer.name
        return Checkpoint(
            card=self._card.uuid, phase=phase, time=now(), canaries_us=times, telemetry=facts
        )

    def profiler_fault(self) -> str | None:
        return self._profiler_fault

    def hip_libraries(self) -> list[str]:
        return mapped_hip_libraries()

    def _check_file(self, result: Measurement, kernel: Kernel, folder: Path) -> Measurement:
        """A Python file's code is what it launches here, whatever its build expected."""
        with self._recoverable(Exception), timed(Part.LOAD):
            loaded = load_file(kernel, backend_of(kernel, self._backend), self._card, folder)
        self._loaded, self._python = (loaded.launch, loaded.checker), loaded.python
        self._uncheckable, built = None, Code(result.code_hash, result.codegen)
        result = replace(result, note=loaded.launch.note, checked=loaded.checker.checks)
        if python := loaded.python:
            result = replace(result, toolchain=python.versions, code_hash=None, code_hash_kind=None)
        verdict = self._check_call()
        if python and not verdict.reason and self._card.vendor != "cpu":
            call = partial(self._clocks.wall_us, after=self._record)
            with self._recoverable(FileFault):
                code = python.device_code(call, self._card.target, built)
            result = replace(result, codegen=code.stats if code else None)
            if code:
                size = {BINARY_SIZE.name: float(code.binary_bytes)} if code.binary_bytes else {}
                metrics = result.metrics | size
                result = replace(
                    result, code_hash=code.hash, code_hash_kind="binary", metrics=metrics
                )
        return _with_verdict(result, verdict if verdict.reason else self._check_call())

    def _first_calls(
        self, kernel: Kernel, folder: Path | None, quick: bool
    ) -> tuple[Check, str | None]:
        """Load the kernel and check two calls. Gives the verdict and the result's note."""
        # Each kernel has its own inputs, so that one which writes nothing cannot pass with the
        # output that another left in memory.
        seed = int(digest(str(kernel))[:8], 16)
        note = self._load(kernel, folder, seed).note
        if quick and kernel.problem.negated_input is not None:
            self._quick = True
            self._first_call()
            return Check(None, None), note
        if (first := self._check_call()).reason:
            return first, note
        if kernel.problem.negated_input is None:
            return self._check_call(partial(self._record_and_probe, _UNCHECKABLE_OP)), note
        if not (second := self._check_call()).reason:
            return second, note
        # The second call had a negated input, which a backend that repacks its inputs in `load`
        # cannot see. Such a backend misses it in a first call too; a broken kernel does not.
        self._release()
        self._load(kernel, folder, seed + 1)
        assert self._loaded is not None
        checker = self._loaded[1]
        assert isinstance(checker, Checker)
        checker.negate()
        if not self._check_call().reason:
            return second, note
        checker.reset(alternate=False)
        if self._check_call(partial(self._record_and_probe, _UNCHECKABLE)).reason:
            return second, note
        return checker.verdict(), "; ".join(filter(None, [note, _STATIC_INPUTS]))

    def _load(self, kernel: Kernel, folder: Path | None, seed: int) -> Launch:
        with timed(Part.INPUTS):
            checker = Checker(kernel.problem, self._card.torch_device, seed)
            self._clocks.synchronize()
        with self._recoverable(Exception), timed(Part.LOAD):
            launch = self._backend.load(kernel, list(checker.inputs), self._card, folder)
        if not isinstance(launch, Launch):
            raise _Failed("run_failed", "`load` or `torch_call` must return a Launch(call)")
        self._loaded, self._uncheckable = (launch, checker), None
        return launch

    @timed(Part.FIRST_CALLS)
    def _first_call(self, after: After | None = None) -> None:
        assert self._loaded is not None
        self._clocks.synchronize()
        with self._recoverable(torch.OutOfMemoryError, FileFault):
            self._clocks.wall_us(self._loaded[0].call, after or self._record)

    @timed(Part.REFERENCE)
    def _check_call(self, after: After | None = None) -> Check:
        assert self._loaded is not None
        self._first_call(after)
        with self._recoverable(torch.OutOfMemoryError, FileFault):
            return self._loaded[1].verdict()

    def _record(self, result: Any) -> None:
        assert self._loaded is not None
        launch, checker = self._loaded
        checker.record(launch.output(result))
        # With inputs that never change, only this shows a call that wrote nothing.
        if (
            isinstance(checker, Checker)
            and not checker.alternates
            and isinstance(result, torch.Tensor)
        ):
            with torch.inference_mode():
                poison(result)

    def _record_and_probe(self, reason: str, result: Any) -> None:
        """Finds out whether overwriting the outputs reaches the kernel's own buffers."""
        assert self._loaded is not None
        self._record(result)
        self._clocks.synchronize()
        reached = all(map(is_poisoned, as_tensors(self._loaded[0].output(result))))
        self._uncheckable = None if reached else reason

    @contextmanager
    def _recoverable(self, *harmless: type[Exception]) -> Iterator[None]:
        """Turns a refusal, or an error of a `harmless` kind, into `_Failed`."""
        try:
            with blaming(self._python.script.file) if self._python else nullcontext():
                yield
        except Unsupported as error:
            raise _Failed("unsupported", str(error)) from None
        except Exception as error:
            if any(refusal in str(error) for refusal in _LIBRARY_REFUSALS):
                raise _Failed("unsupported", describe(error)) from None
            if not isinstance(error, harmless):
                raise
            log = shorten(traceback.format_exc())
            reason = shorten_reason(str(error)) if isinstance(error, FileFault) else describe(error)
            try:
                self._clocks.synchronize()
            except RuntimeError as lost:  # The device did not survive, so the worker must end.
                raise (JobError(reason) if isinstance(error, FileFault) else lost) from error
            raise _Failed("run_failed", reason, log) from None

    def _time(
        self, call: Call, clock: str, after: After, seconds: float | None = None
    ) -> sampling.Timing:
        if clock == "profiler" and self._profiler_fault:
            raise NoEvents(self._profiler_fault)
        gc.disable()
        try:
            # What later calls warm up is on the host, which the profiler leaves out.
            if not (self._quick and clock == "profiler"):
                with timed(Part.WARM_UP):
                    sampling.warm_up(partial(self._clocks.wall_us, call, after))
            batch = partial(getattr(self._clocks, clock), call, after=after)
            return sampling.sample(batch, seconds)
        finally:
            gc.enable()

    @timed(Part.LOAD)
    def _release(self) -> None:
        self._quick = False
        if self._loaded is not None:
            self._loaded = self._python = None
            self._backend.release(self._card)
        # IREE allocates beside torch, and cannot use what torch keeps in reserve.
        if self._card.vendor != "cpu" and torch.cuda.memory_reserved() > 4 << 30:
            torch.cuda.empty_cache()

    def _memory_shortage(self, problem: Problem) -> str | None:
        """Refused ahead, because Linux grants any allocation and kills the process later."""
        # A kernel file has its inputs twice, and its outputs with their bounds and reference.
        needed = 4 * problem.bytes if isinstance(problem, FileProblem) else bytes_needed(problem)
        if self._card.vendor == "cpu":
            free = host.free_memory()
        elif not self._card.device.startswith("MI300A") and needed <= torch.cuda.mem_get_info()[0]:
            return None
        else:
            reserve = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            free = torch.cuda.mem_get_info()[0] + reserve
            if self._card.device.startswith("MI300A"):  # Its memory is the host's too.
                free = min(free, host.free_memory() + reserve)
        if needed <= free:
            return None
        return (
            f"too big for memory: needs {format_bytes(needed)}, and {format_bytes(free)} are free"
        )


def _kernel_in(folder: Path | None, planned: Measurement) -> Kernel:
    if problem := saved_problem(folder):
        return Kernel(problem, planned.backend, planned.variant)
    return kernel_of(planned)


def _with_verdict(result: Measurement, verdict: Check) -> Measurement:
    result = replace(result, reason=verdict.reason, check_error=verdict.error)
    return replace(result, status="ok") if verdict.reason is None else _untimed(result, "wrong")


def _untimed(result: Measurement, status: str) -> Measurement:
    """An earlier round of an interleaved comparison may have left a time."""
    return replace(result, status=status, time_us=None, samples_us=[])
