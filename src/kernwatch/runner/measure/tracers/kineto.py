"""Device events from torch's own profiler, on either vendor's cards."""

import torch

from kernwatch.runner.measure.sampling import DeviceEvent
from kernwatch.runner.timings import Part, timed


class KinetoTracer:
    name = "torch"

    def start(self) -> None:
        # What torch.profiler wraps. The wrapper takes seconds to import torch's compiler.
        self._profile = torch.autograd.profiler.profile(
            use_device="cuda", use_cpu=False, use_kineto=True
        )
        self._window = self._profile.__enter__()

    def stop(self) -> list[DeviceEvent]:
        self._profile.__exit__(None, None, None)
        assert self._window.kineto_results is not None
        with timed(Part.PROFILER_PARSE):
            return [
                DeviceEvent(event.start_ns(), event.duration_ns(), event.name())
                for event in self._window.kineto_results.events()
                if event.device_type() == torch._C._autograd.DeviceType.CUDA
            ]
