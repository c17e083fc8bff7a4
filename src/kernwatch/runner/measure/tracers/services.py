"""The workers' services that open a tracer. On ROCm it matters how torch is first imported."""

from kernwatch.runner.measure.tracers import import_torch

import_torch()

from kernwatch.runner.measure.bench import Bench  # noqa: E402
from kernwatch.runner.measure.clocks import Calibration  # noqa: E402

__all__ = ["Bench", "Calibration"]
