"""Random inputs, and comparing every value of a kernel's outputs with an op's reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kernwatch.errors import JobError
from kernwatch.model.dtypes import DTYPES, FP4, FP8, is_integer
from kernwatch.model.problem import TensorSpec

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from kernwatch.ops.base import Problem

# The most elements in one temporary of a reference that is made block by block.
CHUNK = 1 << 24


@dataclass(frozen=True)
class Check:
    # The largest error as a share of what is allowed; None if it is not a number.
    error: float | None
    # Why the output is wrong; None if it is right.
    reason: str | None


@dataclass(frozen=True)
class Block:
    """A part of one output, beside its reference."""

    # A view of the stacked output, so with one more axis in front than `expected`.
    got: Tensor
    expected: Tensor
    # The error allowed on top of rounding the result.
    slack: Tensor
    # More of it, as a share of each value.
    relative_slack: float = 0
    # Which of the op's outputs it is part of.
    output: int = 0


def torch_dtype(dtype: str) -> torch.dtype:
    import torch

    found: torch.dtype = getattr(torch, DTYPES[dtype].torch_name)
    return found


def as_tensors(result: Any) -> list[Tensor]:
    """From one tensor, or a tuple of several."""
    return list(result) if isinstance(result, tuple | list) else [result]


def random_inputs(problem: Problem, device: str, seed: int, spread: float = 1.0) -> list[Tensor]:
    import torch

    generator = torch.Generator(device).manual_seed(seed)
    inputs = [random_tensor(spec, generator, spread) for spec in problem.inputs]
    if (at := problem.negated_input) is not None and is_integer(problem.inputs[at].dtype):
        inputs[at].clamp_(min=-127)  # -128 has no negative.
    return inputs


def random_tensor(spec: TensorSpec, generator: torch.Generator, spread: float = 1.0) -> Tensor:
    """Floats are normal, and integers have the range of i8."""
    import torch

    tensor = torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=generator.device)
    if is_integer(spec.dtype):
        return tensor.random_(-128, 128, generator=generator)
    for part in tensor.view(-1).split(CHUNK):
        wide = torch.empty_like(part, dtype=torch.float32)
        part.copy_(wide.normal_(0, spread, generator=generator))
    return tensor


def tiles(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` in pieces of at most `limit` elements, or of one."""
    axes: list[list[slice]] = []
    for size in reversed(shape):
        step = max(1, limit)
        axes.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        limit //= size
    return itertools.product(*axes)


def chunked_workspace(problem: Problem) -> int:
    """The bytes that a reference needs whose temporaries hold up to `CHUNK` elements."""
    return min(8 * 8 * CHUNK, 16 * problem.bytes)


def whole_blocks(
    problem: Problem, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Iterator[Block]:
    """One block for each output, from the op's plain `reference`."""
    import torch

    wide = (x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for x in inputs)
    references = as_tensors(problem.reference(*wide))
    if not all(map(torch.is_tensor, references)):
        raise JobError(f"The reference of {problem.op} must return a tensor, or a tuple of them.")
    found, declared = ([list(x.shape) for x in side] for side in (references, problem.outputs))
    if found != declared:
        raise JobError(f"The reference of {problem.op} has the shapes {found}, not {declared}.")
    for at, (_, dtype) in enumerate(problem.outputs):
        expected = references[at].double()
        if not expected.isfinite().all():
            raise JobError(
                f"The reference of {problem.op} holds NaN or infinity. If an input must not be "
                "negative, give the op its own `make_inputs` and another `negated_input`, or None."
            )
        if is_integer(dtype):
            slack = expected.new_tensor(0.5)
        else:
            # It follows the size of the right values, so that zeros never pass for small ones.
            limits = torch.finfo(torch_dtype(dtype))
            slack = problem.tolerance * expected.square().mean().sqrt() + limits.tiny * limits.eps
        yield Block(outputs[at], expected, slack, output=at)


def result_roundoff(problem: Problem, output: TensorSpec) -> float:
    """A library may round to a 16-bit input type on the way to a wider result."""
    is_narrow = problem.dtype in (*FP8, FP4)
    through = [] if is_narrow or is_integer(output.dtype) else [problem.dtype]
    return max(DTYPES[dtype].roundoff for dtype in (output.dtype, *through))


def _errors(problem: Problem, block: Block) -> tuple[Tensor, Tensor]:
    """Each value's error as a share of what is allowed, and the right values."""
    spec, expected = problem.outputs[block.output], block.expected
    if is_integer(spec.dtype):
        expected = expected.long().to(torch_dtype(spec.dtype)).double()  # Wraps, as the kernels do.
    relative = 2 * result_roundoff(problem, spec) + block.relative_slack
    allowed = expected.abs().mul_(relative).add_(block.slack)
    return block.got.to(expected.dtype, copy=True).sub_(expected).abs_().div_(allowed), expected


def largest_error(problem: Problem, blocks: Iterable[Block]) -> float:
    """NaN if any is. Unlike `compare`, it does not wait for the device after each block."""
    import torch

    largest, unchecked = [], set(range(len(problem.outputs)))
    for block in blocks:
        unchecked.discard(block.output)
        largest.append(_errors(problem, block)[0].max())
    if unchecked:
        raise JobError(f"{problem.op} has no reference for {output_name(problem, min(unchecked))}.")
    return float(torch.stack(largest).max())


def compare(problem: Problem, blocks: Iterable[Block], outputs: Sequence[Tensor]) -> Check:
    """Says how many values are off, and where the worst is."""
    specs = problem.outputs
    worst, off, example = 0.0, 0, ""
    for block in blocks:
        spec, stacked = specs[block.output], outputs[block.output]
        errors, expected = _errors(problem, block)
        largest = errors.max().item()
        if not math.isfinite(largest):
            return Check(None, f"{output_name(problem, block.output)} holds NaN or infinity")
        if largest > 1:
            off += int((errors.amax(dim=0) > 1).sum())
        if largest > max(worst, 1):
            at = unravel(int(errors.argmax()), errors.shape)
            got = block.got[at]
            place = list(unravel(int(got.storage_offset() - stacked.storage_offset()), spec.shape))
            where = f"{place} of {output_name(problem, block.output)}" if specs[1:] else place
            example = f"{got.item():.6g} at {where} where {expected[at[1:]].item():.6g} is right"
        worst = max(worst, largest)
    if off:
        count = sum(math.prod(spec.shape) for spec in specs)
        return Check(worst, f"{off:,} of {count:,} values are off, the worst {example}")
    return Check(worst, None)


def output_name(problem: Problem, index: int) -> str:
    return "the output" if len(problem.outputs) == 1 else f"output {index + 1}"


def unravel(offset: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
