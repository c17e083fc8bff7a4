"""Checking every call of a kernel, the timed ones too, for the price of one more reference.

Each value's lowest and highest result over all calls are kept, and all calls are right if those two
are. Between calls the output is overwritten and an input negated, so a stale result is wrong.
"""

import math

import torch
from torch import Tensor

from kernwatch.measure.check import (
    WORKSPACE_BYTES,
    Verdict,
    check_values,
    linear_input,
    make_inputs,
    wrong_type_or_size,
)
from kernwatch.model.dtypes import FP8
from kernwatch.model.problem import Attention, Conv, Gemm, Problem

_INPUT_NAMES = {Gemm.op: ("A", "B"), Conv.op: ("image", "filter"), Attention.op: ("Q", "K", "V")}
# Integers have no NaN.
_INTEGER_POISON = 0x5A


def poison(output: Tensor) -> None:
    output.fill_(math.nan if output.is_floating_point() else _INTEGER_POISON)


def is_poisoned(output: Tensor) -> bool:
    some = output.flatten()[:64].float()
    return bool((some.isnan() | (some == _INTEGER_POISON)).all())


def bytes_needed(problem: Problem) -> int:
    """The inputs twice, and the output with a backend's copy of it and its two bounds."""
    return 2 * problem.bytes + 2 * problem.output.bytes + min(WORKSPACE_BYTES, 16 * problem.bytes)


class Checker:
    """Give the kernel `inputs`, and `record` the output of each of its calls."""

    def __init__(self, problem: Problem, device: str, seed: int) -> None:
        self._problem = problem
        self.inputs = make_inputs(problem, device, seed)
        self._originals = [tensor.clone() for tensor in self.inputs]
        self._negated = False
        self.reset(alternate=True)

    def reset(self, *, alternate: bool) -> None:
        """Forget all calls. Without `alternate`, the inputs stay as they were made."""
        if self._negated:
            self.negate()
        self.alternates = alternate
        self._calls = 0
        self._bounds: Tensor | None = None
        self._first: Verdict | None = None
        self._misfit: str | None = None

    @torch.inference_mode()
    def negate(self) -> None:
        tensor = self.inputs[linear_input(self._problem)]
        if self._problem.dtype in FP8:
            tensor.copy_(tensor.half().neg_())
        else:
            tensor.neg_()
        self._negated = not self._negated

    @torch.inference_mode()
    def record(self, output: Tensor) -> None:
        """Does not wait for the device."""
        self._calls += 1
        if misfit := wrong_type_or_size(self._problem, output):
            self._misfit = misfit
            return
        shape, dtype = self._problem.output
        values = (output.half() if dtype in FP8 else output).reshape(shape)
        if 0 in values.stride():  # A broadcast tensor cannot be changed in place.
            values = values.clone()
        if self._negated:
            values.neg_()
        if self._bounds is None:
            self._bounds = values.new_empty(2, *shape).copy_(values)
        else:
            low, high = self._bounds
            torch.minimum(low, values, out=low)
            torch.maximum(high, values, out=high)
        poison(output)
        # The Thue-Morse sequence has no period, so a result that is any number of calls old shows.
        if self.alternates and self._calls.bit_count() % 2 != self._negated:
            self.negate()

    @torch.inference_mode()
    def verdict(self) -> Verdict:
        """Of all calls so far. Ask for it after the first call, and then whenever."""
        if reason := self._misfit or self._changed_input():
            return Verdict(None, reason)
        assert self._bounds is not None
        if self._first is None:
            self._first = check_values(self._problem, self._originals, self._bounds[:1])
        if self._calls == 1 or self._first.reason or torch.equal(*self._bounds):
            return self._first
        verdict = check_values(self._problem, self._originals, self._bounds)
        if verdict.reason is None:
            return verdict
        later = "its second" if self._calls == 2 else f"some of the next {self._calls - 1}"
        reason = f"right in its first call, but not in {later}: {verdict.reason}"
        if verdict.error is None:
            reason += ". It is filled with NaN between calls, so each call must overwrite all of it"
        elif self._calls == 2 and self.alternates:
            name = _INPUT_NAMES[self._problem.op][linear_input(self._problem)]
            reason += f". Its input {name} changes sign between calls, so each call must read it"
        return Verdict(verdict.error, reason)

    def _changed_input(self) -> str | None:
        if negated := self._negated:
            self.negate()
        pairs = zip(_INPUT_NAMES[self._problem.op], self.inputs, self._originals, strict=True)
        changed = [name for name, *pair in pairs if not torch.equal(*map(_comparable, pair))]
        if negated:
            self.negate()
        return f"it writes to its input {' and '.join(changed)}" if changed else None


def _comparable(tensor: Tensor) -> Tensor:
    """torch cannot compare fp8 tensors on every device."""
    return (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).flatten()
