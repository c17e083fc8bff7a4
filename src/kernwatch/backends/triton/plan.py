"""What to compile and launch for a kernel, as plain data that travels with its build."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kernwatch.model.problem import TensorSpec

# The most elements that a kernel reaches past the end of a tensor, besides whole rows.
_OVERRUN = 512
# Triton's name for each type.
TYPES = {
    "f32": "fp32",
    "f16": "fp16",
    "bf16": "bf16",
    "f8E4M3FNUZ": "fp8e4b8",
    "f8E4M3FN": "fp8e4nv",
    "f8E5M2FNUZ": "fp8e5b16",
    "f8E5M2": "fp8e5",
    "i8": "i8",
    "i32": "i32",
}


@dataclass(frozen=True)
class TritonLaunch:
    """One launch of a function in `kernels/triton/`."""

    function: str
    # The pointer arguments, as places in the plan's tensors.
    tensors: list[int]
    constants: Mapping[str, float | str]
    options: dict[str, int]
    programs: int


@dataclass(frozen=True)
class TritonPlan:
    target: str
    # The problem's inputs, then any workspace, then the output.
    tensors: list[TensorSpec]
    steps: list[TritonLaunch]
    # For the result.
    note: str | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "TritonPlan":
        data = json.loads(text)
        tensors = [TensorSpec(tuple(shape), dtype) for shape, dtype in data["tensors"]]
        steps = [TritonLaunch(**step) for step in data["steps"]]
        return cls(**data | {"tensors": tensors, "steps": steps})


@dataclass(frozen=True)
class Planner:
    """How Triton runs an op."""

    op: str
    # The stem of the file in `kernels/triton/` that has its kernels.
    file: str
    # Takes a problem, a variant's settings and the target. It may raise `Unsupported`.
    plan: Callable[[Any, Mapping[str, str], str], TritonPlan]
    # The parameters outside the op's stem that it handles.
    params: Sequence[str] = ()


def needs_wide_offsets(tensors: list[TensorSpec], overhang: int) -> bool:
    """Whether an offset can pass 31 bits, counting the tiles that hang over an edge."""
    return any(
        math.prod(shape) + overhang * (shape[-1] + 1) + _OVERRUN >= 2**31 for shape, _ in tensors
    )
