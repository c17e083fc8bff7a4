"""What GEMM and convolution share: each value of their output is a sum of products.

Their reference is made from plain matrix products in f64, one block at a time.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from kernwatch.errors import InputError
from kernwatch.model.dtypes import DTYPES, FP8, is_integer, result_of
from kernwatch.ops import checking
from kernwatch.ops.base import Launch, Problem
from kernwatch.ops.checking import Block, tiles, torch_dtype

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Split-K may add this many partial sums into a 16-bit output, each of at least so many terms.
_MAX_SPLITS = 16
_MIN_SPLIT_TERMS = 32
# What their roundings may add up to, as a multiple of a typical sum's.
SPLIT_ERROR = 2.25


def matrix_tiles(m: int, n: int, depth: int = 1) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of blocks that fit a chunk, as their operands of that `depth` do."""
    side = max(1, min(math.isqrt(checking.CHUNK), checking.CHUNK // depth))
    return ((rows, columns) for (columns,) in tiles([n], side) for (rows,) in tiles([m], side))


def widens_products(device: torch.device) -> bool:
    """Whether `torch.mm` and `torch.bmm` take an `out_dtype` there."""
    import torch

    return device.type == "cuda" and (not torch.version.hip or torch.__version__ >= "2.10")


def batched(batch: int, *shape: int) -> tuple[int, ...]:
    return (batch, *shape) if batch > 1 else shape


class SumOfProducts(Problem):
    is_linear = True
    negated_input = 0
    workspace_bytes = property(checking.chunked_workspace)

    acc_dtype: str
    out_dtype: str

    @property
    @abstractmethod
    def terms(self) -> int:
        """The products in each sum."""

    @cached_property
    def flops(self) -> int:
        return 2 * math.prod(self.output.shape) * self.terms

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        return checking.random_inputs(self, device, seed, self._spread)

    @property
    def _spread(self) -> float:
        """1, unless the sums would overflow an fp8 result."""
        return float(self.terms**-0.25) if self.out_dtype in FP8 else 1.0

    @property
    def _transform_error(self) -> float:
        """What a fast algorithm may add to `tolerance`."""
        return 0.0

    @property
    def tolerance(self) -> float:
        """The error allowed in a sum, as a share of its typical value."""
        # Rounding errors grow with the root of the sum's length. Matrix units also truncate, which
        # adds up linearly, and hold fewer bits still for fp8.
        terms = self.terms
        roundoff = DTYPES[self.acc_dtype].roundoff or 2**-24  # Integer sums are scaled in f32.
        share = 4 * roundoff * math.sqrt(terms) + 2**-24 * terms / 2
        share += 2**-7 if self.dtype in FP8 else 1e-5
        share += self._transform_error
        if self.out_dtype in FP8:
            share += 2**-5  # Its subnormal numbers may be flushed to zero.
        return share

    def _product(self, left: Tensor, right: Tensor, got: Tensor) -> Block:
        """`left` and `right` are batches of matrices."""
        import torch

        (count, rows, terms), columns = left.shape, right.shape[2]
        expected = torch.zeros(count, rows, columns, dtype=torch.float64, device=left.device)
        norms = expected.new_zeros(count, rows)
        for (part,) in tiles([terms], checking.CHUNK // (count * max(rows, columns))):
            wide = left[:, :, part].double()
            expected.baddbmm_(wide, right[:, part].double())
            norms = norms.hypot(torch.linalg.vector_norm(wide, dim=2))
        expected = expected.view(got.shape[1:])
        if is_integer(self.dtype):
            return Block(got, expected, expected.new_tensor(0.5))
        return self._block(got, expected, norms.view(*expected.shape[:-1], 1) * self._spread)

    def _block(self, got: Tensor, expected: Tensor, typical: Tensor) -> Block:
        """`typical` is the size that each sum would have on average."""
        slack = self.tolerance * typical + 1e-7
        if self.out_dtype not in ("f16", "bf16"):
            return Block(got, expected, slack)
        # Split-K with atomics, as in Composable Kernel, rounds the output once for each split. A
        # sum of some thousand terms that is kept in 16 bits throughout is still caught.
        splits = min(_MAX_SPLITS, self.terms // _MIN_SPLIT_TERMS)
        roundoff = DTYPES[self.out_dtype].roundoff * math.sqrt(splits)
        return Block(got, expected, slack + SPLIT_ERROR * roundoff * typical, roundoff / 2)

    def _require_same_kind(self) -> None:
        if is_integer(self.dtype) != is_integer(self.out_dtype):
            raise InputError(
                f"{self.dtype} inputs cannot give a {self.out_dtype} result; try out_dtype "
                f"{result_of(self.dtype)}."
            )

    def _converted(
        self, call: Callable[[], Tensor], native: str, notes: Sequence[str] = ()
    ) -> Launch:
        """torch must give the same result type as every backend, and its time includes that."""
        if native == self.out_dtype:
            return Launch(call, note="; ".join(notes) or None)
        dtype = torch_dtype(self.out_dtype)
        conversion = f"includes converting torch's {native} result to {self.out_dtype}"
        return Launch(lambda: call().to(dtype), note="; ".join([*notes, conversion]))
