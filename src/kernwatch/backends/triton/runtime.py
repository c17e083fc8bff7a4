"""Launching a build's own binaries through Triton's launcher. Imported in workers only."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from kernwatch.backends import Launch
from kernwatch.backends.hip_library import require_one_hip_library
from kernwatch.backends.triton import TritonBackend
from kernwatch.backends.triton.compiler import PLAN_FILE, VERSION_FILE, pointer_types, step_files
from kernwatch.backends.triton.plan import TritonLaunch, TritonPlan
from kernwatch.errors import JobError
from kernwatch.model.device import Card
from kernwatch.model.problem import TensorSpec
from kernwatch.ops.checking import torch_dtype


def load_build(folder: Path, inputs: Sequence[Tensor], card: Card) -> Launch:
    if (built_with := (folder / VERSION_FILE).read_text()) != triton.__version__:
        raise JobError(
            f"This kernel was built with Triton {built_with}, and Triton {triton.__version__} is "
            f"installed. Build it again, or use a toolchain with triton=={built_with}."
        )
    plan = TritonPlan.from_json((folder / PLAN_FILE).read_text())
    if plan.target != card.target:
        raise JobError(f"This kernel was built for {plan.target}. Build it for {card.target}.")
    torch.cuda.set_device(card.index)
    # Without this variable Triton takes the HIP library that is already loaded, which is torch's.
    os.environ.pop("TRITON_LIBHIP_PATH", None)
    tensors = all_tensors(plan, inputs)
    try:
        launches = [_bind(folder, plan, step, tensors) for step in plan.steps]
    except Exception as error:  # With its stubs in its cache, Triton needs no tools.
        if missing := TritonBackend.missing_tools():
            raise JobError(missing) from error
        raise
    if card.vendor == "amd":
        require_one_hip_library()

    def call() -> Tensor:
        for launch in launches:
            launch()
        return tensors[-1]

    return Launch(call, note=plan.note)


def all_tensors(plan: TritonPlan, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs, with a new workspace and output."""
    for tensor, (shape, dtype) in zip(inputs, plan.tensors, strict=False):
        fits = tensor.shape == shape and tensor.dtype == torch_dtype(dtype)
        if not fits or not tensor.is_contiguous() or tensor.data_ptr() % 16:
            raise JobError(f"This kernel needs a dense {dtype} {list(shape)} aligned to 16 bytes.")
    return [*inputs, *(_poisoned(spec, inputs[0].device) for spec in plan.tensors[len(inputs) :])]


def _poisoned(spec: TensorSpec, device: torch.device) -> Tensor:
    """Reused memory may hold another variant's right answer, and hide a tile that is missed."""
    raw = torch.full((spec.bytes,), 0xFF, dtype=torch.uint8, device=device)
    return raw.view(torch_dtype(spec.dtype)).view(spec.shape)


def _bind(
    folder: Path, plan: TritonPlan, step: TritonLaunch, tensors: Sequence[Tensor]
) -> Callable[[], None]:
    # The launcher reads only the argument types from a source, and the binary takes no constants.
    # Given no function, Triton has nothing that it could compile again.
    source = SimpleNamespace(signature=dict(enumerate(pointer_types(plan, step))), constants={})
    files = {file.name: str(file) for file in step_files(folder, step, plan.target)}
    run = CompiledKernel(source, files, step.function)[step.programs, 1, 1]
    return partial(run, *(tensors[index] for index in step.tensors))
