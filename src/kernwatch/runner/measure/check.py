"""Checking every value of every call of a kernel against a reference.

The reference is made from plain matrix products in a wider type, one block at a time.

Each value's lowest and highest result over all calls are kept, and all calls are right if those two
are. Between calls the output is overwritten and an input negated, so a stale result is wrong.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kernwatch.backends.torch.ops import torch_dtype
from kernwatch.model.dtypes import DTYPES, FP8, is_integer
from kernwatch.model.problem import Problem, TensorSpec
from kernwatch.ops import Attention, Conv, Gemm

# Random inputs, and the check of every value of a kernel's output against a reference.


# The most elements in one temporary.
_CHUNK = 1 << 24
WORKSPACE_BYTES = 8 * 8 * _CHUNK
# Split-K may add this many partial sums into a 16-bit output, each of at least so many terms.
_MAX_SPLITS = 16
_MIN_SPLIT_TERMS = 32


@dataclass(frozen=True)
class Check:
    # The largest error as a share of what is allowed; None if it is not a number.
    error: float | None
    # Why the output is wrong; None if it is right.
    reason: str | None


@dataclass(frozen=True)
class _Block:
    # A view of the outputs, with one more axis in front than `expected`.
    got: Tensor
    expected: Tensor
    # The error allowed on top of rounding the result.
    slack: Tensor
    # More of it, as a share of each value.
    relative_slack: float = 0


def make_inputs(problem: Problem, device: str, seed: int) -> list[Tensor]:
    """Random, because zeros draw less power and run faster than real data."""
    generator = torch.Generator(device).manual_seed(seed)
    inputs = [_random(spec, _input_spread(problem), generator) for spec in problem.inputs]
    if is_integer(problem.dtype):
        inputs[linear_input(problem)].clamp_(min=-127)  # -128 has no negative.
    return inputs


def linear_input(problem: Problem) -> int:
    """The input whose negation negates the output: A, the image, or attention's values."""
    return 2 if isinstance(problem, Attention) else 0


def _input_spread(problem: Problem) -> float:
    """1, unless the sums would overflow an fp8 result."""
    if problem.output.dtype not in FP8:
        return 1.0
    terms = problem.flops / 2 / math.prod(problem.output.shape)
    return float(terms**-0.25)


def _random(spec: TensorSpec, spread: float, generator: torch.Generator) -> Tensor:
    tensor = torch.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=generator.device)
    if is_integer(spec.dtype):
        return tensor.random_(-128, 128, generator=generator)
    for part in tensor.view(-1).split(_CHUNK):
        part.copy_(
            torch.empty_like(part, dtype=torch.float32).normal_(0, spread, generator=generator)
        )
    return tensor


def wrong_type_or_size(problem: Problem, output: Tensor) -> str | None:
    shape, dtype = problem.output
    if output.dtype == torch_dtype(dtype) and output.numel() == math.prod(shape):
        return None
    return f"the output is {output.dtype} {list(output.shape)}, not {dtype} {list(shape)}"


def check_output(problem: Problem, inputs: Sequence[Tensor], output: Tensor) -> Check:
    if reason := wrong_type_or_size(problem, output):
        return Check(None, reason)
    return check_values(problem, inputs, output.reshape(1, *problem.output.shape).contiguous())


def check_values(problem: Problem, inputs: Sequence[Tensor], outputs: Tensor) -> Check:
    """Check each of `outputs`, which are stacked and contiguous, against one reference."""
    shape, dtype = problem.output
    worst, off, example = 0.0, 0, ""
    for block in _reference(problem, inputs, outputs):
        expected = block.expected
        if is_integer(dtype):
            expected = expected.long().to(outputs.dtype).double()  # Wraps, as the kernels do.
        relative = 2 * _result_roundoff(problem) + block.relative_slack
        allowed = expected.abs().mul_(relative).add_(block.slack)
        errors = block.got.to(expected.dtype, copy=True).sub_(expected).abs_().div_(allowed)
        largest = errors.max().item()
        if not math.isfinite(largest):
            return Check(None, "the output holds NaN or infinity")
        if largest > 1:
            off += int((errors.amax(dim=0) > 1).sum())
        if largest > max(worst, 1):
            at = _unravel(int(errors.argmax()), errors.shape)
            got = block.got[at]
            place = list(_unravel(int(got.storage_offset() - outputs.storage_offset()), shape))
            example = f"{got.item():.6g} at {place} where {expected[at[1:]].item():.6g} is right"
        worst = max(worst, largest)
    if off:
        return Check(worst, f"{off:,} of {math.prod(shape):,} values are off, the worst {example}")
    return Check(worst, None)


def _unravel(offset: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _result_roundoff(problem: Problem) -> float:
    """A library may round to a 16-bit input type on the way to a wider result."""
    through = [] if problem.dtype in FP8 else [problem.dtype]
    return max(DTYPES[dtype].roundoff for dtype in (problem.output.dtype, *through))


def _reference(problem: Problem, inputs: Sequence[Tensor], outputs: Tensor) -> Iterator[_Block]:
    if isinstance(problem, Gemm):
        return _gemm_blocks(problem, inputs, outputs)
    if isinstance(problem, Conv):
        return _conv_blocks(problem, inputs, outputs)
    assert isinstance(problem, Attention)
    return _attention_blocks(problem, inputs, outputs)


def _tiles(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` in pieces of at most `limit` elements, or of one."""
    axes: list[list[slice]] = []
    for size in reversed(shape):
        step = max(1, limit)
        axes.insert(0, [slice(start, min(start + step, size)) for start in range(0, size, step)])
        limit //= size
    return itertools.product(*axes)


def _product(problem: Gemm | Conv, left: Tensor, right: Tensor, got: Tensor) -> _Block:
    """`left` and `right` are batches of matrices."""
    (count, rows, terms), columns = left.shape, right.shape[2]
    expected = torch.zeros(count, rows, columns, dtype=torch.float64, device=left.device)
    norms = expected.new_zeros(count, rows)
    for (part,) in _tiles([terms], _CHUNK // (count * max(rows, columns))):
        wide = left[:, :, part].double()
        expected.baddbmm_(wide, right[:, part].double())
        norms = norms.hypot(torch.linalg.vector_norm(wide, dim=2))
    expected = expected.view(got.shape[1:])
    if is_integer(problem.dtype):
        return _Block(got, expected, expected.new_tensor(0.5))
    typical = norms.view(*expected.shape[:-1], 1) * _input_spread(problem)
    slack = _sum_error(problem, terms) * typical + 1e-7
    if problem.out_dtype not in ("f16", "bf16"):
        return _Block(got, expected, slack)
    # Split-K with atomics, as in Composable Kernel, rounds the output once for each split.
    splits = min(_MAX_SPLITS, terms // _MIN_SPLIT_TERMS)
    roundoff = DTYPES[problem.out_dtype].roundoff * math.sqrt(splits)
    return _Block(got, expected, slack + 2.25 * roundoff * typical, roundoff / 2)


def _sum_error(problem: Gemm | Conv, terms: int) -> float:
    """The error allowed in a sum of `terms` products, as a share of its typical value."""
    # Rounding errors grow with the root of the sum's length. Matrix units also truncate, which
    # adds up linearly, and hold fewer bits still for fp8.
    share = 4 * DTYPES[problem.acc_dtype].roundoff * math.sqrt(terms) + 2**-24 * terms / 2
    share += 2**-7 if problem.dtype in FP8 else 1e-5
    if isinstance(problem, Conv) and problem.dtype not in FP8:
        # Winograd convolutions round their transformed inputs.
        share += max(4 * DTYPES[problem.dtype].roundoff, 1e-4)
    if problem.out_dtype in FP8:
        share += 2**-5  # Its subnormal numbers may be flushed to zero.
    return share


def _gemm_blocks(problem: Gemm, inputs: Sequence[Tensor], outputs: Tensor) -> Iterator[_Block]:
    a = inputs[0].mT if problem.trans_a else inputs[0]
    b = inputs[1].mT if problem.trans_b else inputs[1]
    width = min(problem.n, max(math.isqrt(_CHUNK), _CHUNK // problem.m))
    for (columns,) in _tiles([problem.n], width):
        for batch, rows in _tiles([problem.batch, problem.m], _CHUNK // width):
            got = outputs[:, batch, rows, columns]
            yield _product(problem, a[batch, rows], b[batch, :, columns], got)


def _conv_blocks(problem: Conv, inputs: Sequence[Tensor], outputs: Tensor) -> Iterator[_Block]:
    """Each pixel is its patch of the image times the filters. No library's conv is used."""
    image, filters = inputs
    if not problem.channels_last:
        image, outputs = image.permute(0, 2, 3, 1), outputs.permute(0, 1, 3, 4, 2)
        filters = filters.permute(2, 3, 1, 0)
    weights = filters.reshape(1, -1, problem.f)
    if problem.pad:
        image = functional.pad(image, (0, 0, *[problem.pad] * 4))
    windows = image.unfold(1, problem.kh, problem.stride).unfold(2, problem.kw, problem.stride)
    patches = windows.movedim(3, 5)
    for pixels in _tiles(patches.shape[:3], _CHUNK // max(weights.shape)):
        left = patches[pixels].reshape(1, -1, weights.shape[1])
        yield _product(problem, left, weights, outputs[:, *pixels])


def _attention_blocks(
    problem: Attention, inputs: Sequence[Tensor], outputs: Tensor
) -> Iterator[_Block]:
    group, seq_kv = problem.heads_q // problem.heads_kv, problem.seq_kv
    # A query that sees no key has no defined result.
    queries = min(problem.seq_q, seq_kv) if problem.causal else problem.seq_q
    q, k, v = (tensor.flatten(0, 1) for tensor in inputs)
    q = q.unflatten(0, (-1, group))[:, :, -queries:]
    outputs = outputs.flatten(1, 2).unflatten(1, (-1, group))[:, :, :, -queries:]
    # Kernels round the scores' inputs and the softmax weights to the input type. Among 10⁸ values
    # of IREE's, the worst is off by 11 such roundings.
    roundoff = DTYPES[problem.dtype].roundoff
    share = 6 * roundoff if problem.dtype in FP8 else max(24 * roundoff, 1e-4)
    wide = torch.float64 if problem.dtype == "f32" else torch.float32
    depth = max(problem.head_dim_qk, problem.head_dim_v)
    width = max(seq_kv, depth)
    for (heads,) in _tiles([len(k)], _CHUNK // (width * max(depth, group * queries))):
        keys, values = k[heads].to(wide), v[heads].to(wide)
        for members, rows in _tiles([group, queries], _CHUNK // width):
            scaled = q[heads, members, rows].to(wide) * problem.scale
            seen = seq_kv - queries + rows.stop if problem.causal else seq_kv
            scores = scaled.flatten(1, 2) @ keys[:, :seen].mT
            if problem.causal:
                count = scaled.shape[2]
                hidden = torch.ones(count, count, dtype=torch.bool, device=q.device).triu_(1)
                scores.unflatten(1, (-1, count))[..., -count:].masked_fill_(hidden, -math.inf)
            weights = functional.softmax(scores, dim=2)
            expected = (weights @ values[:, :seen]).unflatten(1, scaled.shape[1:3])
            typical = torch.linalg.vector_norm(weights, dim=2).view(*scaled.shape[:3], 1)
            yield _Block(outputs[:, heads, members, rows], expected, share * typical)


# Checking every call of a kernel, the timed ones too, for the price of one more reference.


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
        self._first: Check | None = None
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
    def verdict(self) -> Check:
        """Of all calls so far. Ask for it after the first call, and then whenever."""
        if reason := self._misfit or self._changed_input():
            return Check(None, reason)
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
        return Check(verdict.error, reason)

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
