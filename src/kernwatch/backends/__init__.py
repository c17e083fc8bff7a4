"""The public interface for backends. See docs/extending.md."""

from kernwatch.backends.base import Backend, BuildError, Code, Source
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import Metric
from kernwatch.ops import Attention, Conv, Gemm, Launch, Unsupported

__all__ = [
    "Attention",
    "Backend",
    "BuildError",
    "Card",
    "Code",
    "Conv",
    "Gemm",
    "Kernel",
    "Launch",
    "Metric",
    "Source",
    "Unsupported",
]
