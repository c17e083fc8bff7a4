"""The public interface for backends. See docs/extending.md."""

from kernwatch.backends.base import Backend, BuildError, Code, Launch, Source, Unsupported
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.ops import Attention, Conv, Gemm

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
    "Source",
    "Unsupported",
]
