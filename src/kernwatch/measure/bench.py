"""The measuring worker: checks and times one backend's kernels on one card."""

import gc
import statistics
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from kernwatch.backends.base import Launch, Unsupported
from kernwatch.backends.registry import instantiate
from kernwatch.backends.torch import ops
from kernwatch.measure import gpus, host, sampling
from kernwatch.measure.check import WORKSPACE_BYTES, check_output, make_inputs
from kernwatch.measure.clocks import Call, Clocks
from kernwatch.measure.trace import LostEvents, NoEvents
from kernwatch.measure.worker import describe, shorten
from kernwatch.model.device import Card
from kernwatch.model.hashing import digest
from kernwatch.model.problem import Problem, make_problem
from kernwatch.model.run import Checkpoint, Measurement, now
from kernwatch.model.units import format_bytes

# Fixed torch kernels that are bound by arithmetic, by memory and by launching. Changing them
# needs a new model.run.METHOD.
_CANARIES = {
    "cpu": {"compute": (512, 512, 512), "memory": (1, 2048, 2048), "launch": (16, 16, 16)},
    "gpu": {"compute": (2048, 2048, 2048), "memory": (1, 8192, 8192), "launch": (64, 64, 64)},
}
# How the BLAS libraries say, through torch, that they have no kernel for a problem.
_LIBRARY_REFUSALS = ("STATUS_NOT_SUPPORTED", "not supported for ROCm")


def open_card(card: Card) -> Clocks:
    if card.vendor == "cpu":
        torch.set_num_threads(card.compute_units)
    else:
        torch.cuda.set_device(card.index)
    return Clocks(card)


class Bench:
    """For each kernel call `check`, and then `time` if that gave `ok`.

    An exception ends the worker, since it may leave the device in any state.
    """

    def __init__(self, backend: str, card: Card, clock: str | None) -> None:
        self._backend, self._card = instantiate(backend), card
        self._clocks = open_card(card)
        self._versions = self._backend.runtime_versions()
        self._default_blas = torch.backends.cuda.preferred_blas_library()
        self._fallback = (
            "events" if self._backend.on_torch_stream and card.vendor != "cpu" else "host"
        )
        # None until the first kernel shows whether the profiler sees this backend.
        self._clock = clock or (self._fallback if self._clocks.profiler_fault else None)
        self._launch: Launch | None = None

    def check(self, planned: Measurement, folder: str | None) -> Measurement:
        self._release()
        kernel = planned.kernel
        result = replace(
            planned,
            card=self._card.uuid,
            driver=self._card.driver or None,
            toolchain=self._versions | planned.toolchain,
        )
        if shortage := self._memory_shortage(kernel.problem):
            return replace(result, status="run_failed", reason=shortage)
        # Each kernel has its own inputs, so that one which writes nothing cannot pass with the
        # output that another left in memory.
        seed = int(digest(str(kernel))[:8], 16)
        inputs = make_inputs(kernel.problem, self._card.torch_device, seed)
        self._clocks.synchronize()
        launch = None
        try:
            launch = self._backend.load(
                kernel, inputs, self._card, Path(folder) if folder else None
            )
            output = launch.output(launch.call())
        except Unsupported as error:
            return replace(result, status="unsupported", reason=str(error))
        except Exception as error:
            if any(refusal in str(error) for refusal in _LIBRARY_REFUSALS):
                return replace(result, status="unsupported", reason=describe(error))
            if launch is not None and not isinstance(error, torch.OutOfMemoryError):
                raise
            self._clocks.synchronize()  # Raises if the device did not survive.
            log = shorten(traceback.format_exc())
            return replace(result, status="run_failed", reason=describe(error), log=log)
        self._clocks.synchronize()
        verdict = check_output(kernel.problem, inputs, output)
        self._launch = launch
        return replace(
            result,
            status="wrong" if verdict.reason else "ok",
            reason=verdict.reason,
            check_error=verdict.error,
            note=launch.note,
        )

    def time(self, checked: Measurement) -> Measurement:
        assert self._launch is not None
        suspect = None
        try:
            timing = self._time(self._launch.call, self._clock or "profiler")
        except LostEvents as error:
            timing = self._time(self._launch.call, self._fallback)
            if self._clock is None and isinstance(error, NoEvents):
                self._clock = self._fallback
            else:
                suspect = f"{error}, so this time is from the {self._fallback} clock"
        self._clock = self._clock or "profiler"
        samples = timing.samples
        # A library's code cannot be hashed; its version and any kernel names stand in.
        known = samples.names or self._versions
        stand_in = digest(samples.names, self._versions) if known else None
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
            code_hash=checked.code_hash or stand_in,
        )

    def checkpoint(self, phase: str) -> Checkpoint:
        self._release()
        torch.backends.cuda.preferred_blas_library(self._default_blas)
        on_cpu = self._card.vendor == "cpu"
        clock = "host" if self._clocks.profiler_fault else "profiler"
        times = {}
        for name, (m, n, k) in _CANARIES["cpu" if on_cpu else "gpu"].items():
            dtype = "f32" if on_cpu else "f16"
            problem = make_problem("gemm", {"m": m, "n": n, "k": k, "dtype": dtype})
            inputs = make_inputs(problem, self._card.torch_device, seed=0)
            try:
                times[name] = self._time(
                    ops.launch(problem, inputs, self._card).call, clock
                ).time_us
            except LostEvents:
                continue
        facts = gpus.telemetry(self._card) | {
            "canary_clock": clock,
            "torch": str(torch.__version__),
        }
        return Checkpoint(
            card=self._card.uuid, phase=phase, time=now(), canaries_us=times, telemetry=facts
        )

    def profiler_fault(self) -> str | None:
        return self._clocks.profiler_fault

    def _time(self, call: Call, clock: str) -> sampling.Timing:
        gc.disable()
        try:
            expected_us = sampling.warm_up(partial(self._clocks.wall_us, call))
            return sampling.sample(partial(getattr(self._clocks, clock), call), expected_us)
        finally:
            gc.enable()

    def _release(self) -> None:
        if self._launch is not None:
            self._launch = None
            self._backend.release(self._card)
        # IREE allocates beside torch, and cannot use what torch keeps in reserve.
        if self._card.vendor != "cpu" and torch.cuda.memory_reserved() > 4 << 30:
            torch.cuda.empty_cache()

    def _memory_shortage(self, problem: Problem) -> str | None:
        """Refused ahead, because Linux grants any allocation and kills the process later."""
        # A second output stands beside the first while it is checked.
        needed = problem.bytes + problem.output.bytes + min(WORKSPACE_BYTES, 8 * problem.bytes)
        if self._card.vendor == "cpu":
            free = host.free_memory()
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
