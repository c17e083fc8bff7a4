"""Matrix multiplication."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8, accumulator_of, result_of
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.base import Launch, Unsupported, match_stem, param, require_input_type
from kernwatch.ops.checking import Block, tiles, torch_dtype
from kernwatch.ops.products import SumOfProducts, widens_products

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Gemm(SumOfProducts):
    """Products of an m × k matrix A and a k × n matrix B.

    FLOPs are 2 · batch · m · n · k.

    - `m`, `n`, `k`: the sizes.
    - `batch`: the number of products.
    - `trans_a`, `trans_b`: 1 if A is stored k × m, or B is stored n × k.
    - `dtype`: the inputs' type.
    - `acc_dtype`: the accumulator's type. By default f32, or i32 for i8.
    - `out_dtype`: the result's type. By default as `dtype`, but f16 for fp8 and i32 for i8.

    torch runs `mm`, `bmm`, `_int_mm` or `_scaled_mm`.
    """

    op = family = "gemm"
    display_name = display_heading = "GEMM"
    example: ClassVar[Mapping[str, Param]] = {"m": 128, "n": 128, "k": 128, "trans_b": 1}
    key_param = "k"
    stem_params = ("batch", "m", "n", "k", "trans_a", "trans_b", "dtype", "acc_dtype", "out_dtype")
    input_names = ("A", "B")

    batch: int = 1
    m: int = param(tiled=True)
    n: int = param(tiled=True)
    k: int = param(tiled=True)
    trans_a: int = param(0, words=("A not transposed", "A transposed"))
    trans_b: int = param(0, words=("B not transposed", "B transposed"))
    dtype: str = "f16"
    acc_dtype: str = param(lambda gemm: accumulator_of(gemm.dtype), choices=DTYPES)
    out_dtype: str = param(lambda gemm: result_of(gemm.dtype), choices=DTYPES)

    def validate(self) -> None:
        require_input_type(self.dtype)
        allowed = {accumulator_of(self.dtype), *(["f16"] if self.dtype == "f16" else [])}
        if self.acc_dtype not in allowed:
            choices = " or ".join(sorted(allowed))
            raise InputError(f"acc_dtype must be {choices} for {self.dtype}, not {self.acc_dtype}.")
        self._require_same_kind()

    @property
    def id_stem(self) -> str:
        batch = f"b{self.batch}-" if self.batch > 1 else ""
        layout = layout_word(self.trans_a, self.trans_b)
        types = f"{self.dtype}-{self.acc_dtype}-{self.out_dtype}"
        return f"{self.op}-{batch}{self.m}x{self.n}x{self.k}-{layout}-{types}"

    @classmethod
    def parse_stem(cls, stem: str) -> dict[str, Any] | None:
        pattern = f"{cls.op}-(?:b<batch>-)?<m>x<n>x<k>-[layout]-[dtype]-[acc_dtype]-[out_dtype]"
        return with_transposes(match_stem(pattern, stem))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        a = (self.k, self.m) if self.trans_a else (self.m, self.k)
        b = (self.n, self.k) if self.trans_b else (self.k, self.n)
        return TensorSpec((self.batch, *a), self.dtype), TensorSpec((self.batch, *b), self.dtype)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.batch, self.m, self.n), self.out_dtype)

    @property
    def terms(self) -> int:
        return self.k

    def _operands(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        a, b = inputs
        return a.mT if self.trans_a else a, b.mT if self.trans_b else b

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        a, b = self._operands(inputs)
        width = min(self.n, max(math.isqrt(checking.CHUNK), checking.CHUNK // self.m))
        for (columns,) in tiles([self.n], width):
            for batch, rows in tiles([self.batch, self.m], checking.CHUNK // width):
                got = outputs[0][:, batch, rows, columns]
                yield self._product(a[batch, rows], b[batch, :, columns], got)

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        import torch

        a, b = self._operands(inputs)
        if self.batch == 1:
            a, b = a[0], b[0]
        elif self.dtype in ("i8", *FP8):
            raise Unsupported(f"torch has no batched {self.dtype} GEMM")
        if self.dtype == "i8":
            return self._int_call(a, b, card)
        if self.dtype in FP8:
            return self._fp8_call(a, b, card)
        multiply = torch.mm if self.batch == 1 else torch.bmm
        widens = self.dtype != "f32" and self.out_dtype == "f32"
        if widens and widens_products(a.device):
            return Launch(lambda: multiply(a, b, out_dtype=torch.float32))
        notes = ["torch sums in f32"] if self.acc_dtype == "f16" else []
        return self._converted(partial(multiply, a, b), self.dtype, notes)

    def _int_call(self, a: Tensor, b: Tensor, card: Card) -> Launch:
        import torch

        if card.vendor != "cpu" and (self.m <= 16 or self.k % 8 or self.n % 8):
            raise Unsupported("torch's i8 GEMM needs m above 16, and k and n multiples of 8")
        if card.vendor == "nvidia" and self.trans_a:
            raise Unsupported("cuBLASLt's i8 GEMM needs a row-major A")
        return self._converted(partial(torch._int_mm, a, b), "i32")

    def _fp8_call(self, a: Tensor, b: Tensor, card: Card) -> Launch:
        import torch

        require_scaled_mm(self.dtype, self.n, self.k, card, is_nt=self.trans_b > self.trans_a)
        one = torch.ones((), dtype=torch.float32, device=a.device)
        out_dtype = torch_dtype(self.out_dtype)
        return Launch(partial(torch._scaled_mm, a, b, one, one, out_dtype=out_dtype))


def layout_word(trans_a: int, trans_b: int) -> str:
    return "nt"[trans_a] + "nt"[trans_b]


def with_transposes(values: dict[str, Any] | None) -> dict[str, Any] | None:
    """A stem's values, with those that its `layout_word` stands for."""
    if values:
        layout = values.pop("layout")
        values |= {"trans_a": int(layout[0] == "t"), "trans_b": int(layout[-1] == "t")}
    return values


def require_scaled_mm(dtype: str, n: int, k: int, card: Card, *, is_nt: bool = True) -> None:
    """Refuse what the vendors' libraries do not take in fp8."""
    if card.vendor == "cpu":
        raise Unsupported("torch only emulates fp8 GEMM on a CPU")
    if not is_nt or k % 16 or n % 16:
        raise Unsupported("torch's fp8 GEMM needs the nt layout, and k and n multiples of 16")
    if card.vendor == "nvidia" and dtype == "f8E5M2":
        raise Unsupported("cuBLASLt does not multiply two f8E5M2 matrices")
