"""Checking every value of every call of a kernel, the timed ones too. Imported in workers only.

Each value's lowest and highest result over all calls are kept, and all calls are right if those two
are. Between calls the outputs are overwritten and an input negated, so a stale result is wrong.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernwatch.errors import JobError
from kernwatch.model.dtypes import FP8
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import Problem
from kernwatch.ops.checking import Check, as_tensors, output_name, torch_dtype

# Integers have no NaN.
_INTEGER_POISON = 0x5A


def poison(output: Tensor) -> None:
    is_float = output.is_floating_point() or output.is_complex()
    output.fill_(math.nan if is_float else _INTEGER_POISON)


def is_poisoned(output: Tensor) -> bool:
    some = output.flatten()[:64].float()
    return bool((some.isnan() | (some == _INTEGER_POISON)).all())


def bytes_needed(problem: Problem) -> int:
    """The inputs twice, and each output with a backend's copy of it and its two bounds."""
    bounds = 2 * sum(spec.bytes for spec in problem.outputs)
    # More than `problem.bytes`, where that leaves out what is not read.
    tensors = sum(spec.bytes for spec in (*problem.inputs, *problem.outputs))
    for_other_sign = 0 if problem.is_linear else bounds + tensors
    return 2 * tensors + bounds + for_other_sign + problem.workspace_bytes


class Checker:
    """Give the kernel `inputs`, and `record` the output of each of its calls."""

    def __init__(self, problem: Problem, device: str, seed: int) -> None:
        self._problem, self._specs, self._signed = problem, problem.outputs, problem.negated_input
        self.inputs = _made_inputs(problem, device, seed)
        count = len(self.inputs)  # An op may name an input that only some problems have.
        self._names = problem.input_names[:count] or [str(at + 1) for at in range(count)]
        self._originals = [tensor.clone() for tensor in self.inputs]
        self._negated = False
        self.reset(alternate=True)

    def reset(self, *, alternate: bool) -> None:
        """Forget all calls. Without `alternate`, the inputs stay as they were made."""
        if self._negated:
            self.negate()
        self.alternates = alternate and self._signed is not None
        self._calls = 0
        # The bounds of each output, by whether the input was negated. A linear op's are all False.
        self._bounds: dict[bool, list[Tensor]] = {}
        self._first: Check | None = None
        self._misfit: str | None = None

    @torch.inference_mode()
    def negate(self) -> None:
        if self._signed is not None:
            self._problem.negate(self.inputs[self._signed])
            self._negated = not self._negated

    @torch.inference_mode()
    def record(self, output: Any) -> None:
        """Takes a tensor, or a tuple of several. Does not wait for the device."""
        self._calls += 1
        outputs = as_tensors(output)
        if misfit := self._wrong_type_or_size(outputs):
            self._misfit = misfit
            return
        results = list(map(self._values, outputs, self._specs))
        negated = self._negated and not self._problem.is_linear
        if negated not in self._bounds:
            self._bounds[negated] = [x.new_empty(2, *x.shape).copy_(x) for x in results]
        else:
            for (low, high), values in zip(self._bounds[negated], results, strict=True):
                torch.minimum(low, values, out=low)
                torch.maximum(high, values, out=high)
        for tensor in outputs:
            poison(tensor)
        # The Thue-Morse sequence has no period, so a result that is any number of calls old shows.
        # From its fourth term it goes + - + +, and so tests the most in a long kernel's few calls.
        if self.alternates and (self._calls + 3).bit_count() % 2 != self._negated:
            self.negate()

    @torch.inference_mode()
    def overall_verdict(self) -> Check:
        """Of all calls so far, with one reference. It cannot say whether the first was right."""
        if reason := self._misfit or self._changed_input():
            return Check(None, reason)
        checks = []
        for negated, bounds in self._bounds.items():
            alike = all(torch.equal(*pair) for pair in bounds)
            checks.append(self._check(negated, [pair[:1] for pair in bounds] if alike else bounds))
        verdict = max(checks, key=lambda check: (bool(check.reason), check.error or 0))
        reason = verdict.reason and f"wrong in some of its {self._calls} calls: {verdict.reason}"
        return Check(verdict.error, reason)

    @torch.inference_mode()
    def verdict(self) -> Check:
        """Of all calls so far. Ask for it after the first call, and then whenever."""
        if reason := self._misfit or self._changed_input():
            return Check(None, reason)
        (negated, bounds), *other_sign = self._bounds.items()
        if self._first is None:
            self._first = self._check(negated, [pair[:1] for pair in bounds])
        if self._calls == 1 or self._first.reason:
            return self._first
        if not other_sign and all(torch.equal(*pair) for pair in bounds):
            return self._first
        checks = [self._check(*item) for item in self._bounds.items()]
        verdict = max(checks, key=lambda check: (bool(check.reason), check.error or 0))
        if verdict.reason is None:
            return verdict
        later = "its second" if self._calls == 2 else f"some of the next {self._calls - 1}"
        reason = f"right in its first call, but not in {later}: {verdict.reason}"
        if verdict.error is None:
            reason += ". It is filled with NaN between calls, so each call must overwrite all of it"
        elif self._calls == 2 and self.alternates and self._signed is not None:
            name = self._names[self._signed]
            reason += f". Its input {name} changes sign between calls, so each call must read it"
        return Check(verdict.error, reason)

    def _values(self, output: Tensor, spec: TensorSpec) -> Tensor:
        values = (output.half() if spec.dtype in FP8 else output).reshape(spec.shape)
        if 0 in values.stride():  # A broadcast tensor cannot be changed in place.
            values = values.clone()
        return values.neg_() if self._negated and self._problem.is_linear else values

    def _check(self, negated: bool, results: Sequence[Tensor]) -> Check:
        inputs = list(self._originals)
        if negated and self._signed is not None:
            inputs[self._signed] = self._problem.negate(inputs[self._signed].clone())
        return self._problem.check(inputs, results)

    def _wrong_type_or_size(self, outputs: Sequence[Tensor]) -> str | None:
        if len(outputs) != len(self._specs):
            return f"the number of outputs is {len(outputs)}, not {len(self._specs)}"
        for at, (output, (shape, dtype)) in enumerate(zip(outputs, self._specs, strict=True)):
            if output.dtype != torch_dtype(dtype) or output.numel() != math.prod(shape):
                found = f"{output.dtype} {list(output.shape)}"
                return f"{output_name(self._problem, at)} is {found}, not {dtype} {list(shape)}"
        return None

    def _changed_input(self) -> str | None:
        if negated := self._negated:
            self.negate()
        pairs = zip(self._names, self.inputs, self._originals, strict=True)
        changed = [name for name, *pair in pairs if not torch.equal(*map(_comparable, pair))]
        if negated:
            self.negate()
        return f"it writes to its input {' and '.join(changed)}" if changed else None


def _made_inputs(problem: Problem, device: str, seed: int) -> list[Tensor]:
    """A compiled kernel takes them as bytes, so any other type or size would go unseen."""
    inputs = [tensor.to(device).contiguous() for tensor in problem.make_inputs(device, seed)]
    found = [(list(tensor.shape), tensor.dtype) for tensor in inputs]
    declared = [(list(shape), torch_dtype(dtype)) for shape, dtype in problem.inputs]
    if found != declared:
        raise JobError(f"`make_inputs` of {problem.op} gives {found}, not {declared}.")
    return inputs


def _comparable(tensor: Tensor) -> Tensor:
    """torch cannot compare fp8 tensors on every device."""
    return (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).flatten()
