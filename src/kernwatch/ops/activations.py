"""The activations that follow a GEMM."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu")
# gelu_tanh(x) is x · sigmoid(x · (LINEAR + CUBIC · x²)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# No activation's slope is above this.
STEEPEST = 1.13


def activated(x: Tensor, activation: str) -> Tensor:
    """For references, in plain arithmetic."""
    if activation == "relu":
        return x.clamp(min=0)
    if activation == "gelu":
        return x * (1 + (x / math.sqrt(2)).erf()) / 2
    if activation == "gelu_tanh":
        return x * (x * (GELU_LINEAR + GELU_CUBIC * x * x)).sigmoid()
    return x * x.sigmoid() if activation == "silu" else x


def torch_activated(x: Tensor, activation: str) -> Tensor:
    """In one kernel, as a model calls it."""
    from torch.nn import functional

    if activation == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    return x if activation == "none" else getattr(functional, activation)(x)
