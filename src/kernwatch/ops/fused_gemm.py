"""GEMM with an epilogue: a bias and an activation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8, WIDE_FLOATS, result_of
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops.activations import ACTIVATIONS, STEEPEST, activated, torch_activated
from kernwatch.ops.base import Launch, match_stem, param
from kernwatch.ops.checking import Block
from kernwatch.ops.gemm import layout_word, with_transposes
from kernwatch.ops.products import SumOfProducts, batched, matrix_tiles

if TYPE_CHECKING:
    from torch import Tensor

_INPUT_TYPES = (*WIDE_FLOATS, *FP8, "i8")


@dataclass(frozen=True, kw_only=True)
class FusedGemm(SumOfProducts):
    """A linear layer: activation(A B + bias), for an m × k matrix A and a k × n matrix B.

    FLOPs are 2 · m · n · k. The bias and the activation add none.

    - `m`, `n`, `k`: the sizes.
    - `trans_a`, `trans_b`: 1 if A is stored k × m, or B is stored n × k, as a layer's weight is.
    - `bias`: 1 to add n values to each row.
    - `activation`: `none`, `relu`, `gelu`, its approximation `gelu_tanh`, or `silu`.
    - `dtype`: the type of the inputs, and by default of the result.
    - `out_dtype`: the type of the result.

    A list may also state these, which every backend answers with `unsupported`: a `batch`, an 8-bit
    `dtype`, another type `dtype_b` for B, and `preshuffled`, 1 if B is in a library's own order.

    torch runs `addmm`. On a GPU, `relu` and `gelu_tanh` after a bias are fused into it. Any other
    activation is a second kernel, and the result's `note` says so.
    """

    op = "fused_gemm"
    family = "gemm"
    display_name = "fused GEMM"
    display_heading = "GEMM with bias and activation"
    example: ClassVar[Mapping[str, Param]] = {"m": 128, "n": 128, "k": 128, "activation": "relu"}
    stem_params = ("m", "n", "k", "trans_a", "trans_b", "activation", "dtype")
    input_names = ("A", "B", "bias")
    is_linear = False
    listed_only = ("batch", "dtype_b", "preshuffled")

    m: int = param(tiled=True)
    n: int = param(tiled=True)
    k: int = param(tiled=True)
    trans_a: int = param(0, words=("A not transposed", "A transposed"))
    trans_b: int = param(0, words=("B not transposed", "B transposed"))
    bias: int = param(1, words=("no bias", "a bias"))
    activation: str = param("none", choices=ACTIVATIONS)
    dtype: str = param("f16", choices=_INPUT_TYPES)
    out_dtype: str = param(lambda gemm: result_of(gemm.dtype), choices=DTYPES)
    batch: int = 1
    dtype_b: str = param(lambda gemm: gemm.dtype, choices=_INPUT_TYPES)
    preshuffled: int = param(0, words=("B in plain order", "B preshuffled"))

    acc_dtype: ClassVar[str] = "f32"  # type: ignore[misc]

    def validate(self) -> None:
        is_plain = self.dtype_b == self.dtype and not self.preshuffled
        if is_plain and not self.bias and self.activation == "none":
            raise InputError("With no bias and no activation, this is the op gemm.")

    def why_undefined(self) -> str | None:
        if self.dtype not in WIDE_FLOATS or self.out_dtype not in WIDE_FLOATS:
            return self._not_run("dtype", "out_dtype")
        return super().why_undefined()

    @property
    def id_stem(self) -> str:
        layout = layout_word(self.trans_a, self.trans_b)
        return f"{self.op}-{self.m}x{self.n}x{self.k}-{layout}-{self.activation}-{self.dtype}"

    @classmethod
    def parse_stem(cls, stem: str) -> dict[str, Any] | None:
        pattern = f"{cls.op}-<m>x<n>x<k>-[layout]-[activation]-[dtype]"
        return with_transposes(match_stem(pattern, stem))

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        a = (self.k, self.m) if self.trans_a else (self.m, self.k)
        b = (self.n, self.k) if self.trans_b else (self.k, self.n)
        bias = TensorSpec((self.n,), self.dtype if self.dtype in WIDE_FLOATS else self.out_dtype)
        return (
            TensorSpec(batched(self.batch, *a), self.dtype),
            TensorSpec(batched(self.batch, *b), self.dtype_b),
            *[bias] * self.bias,
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(batched(self.batch, self.m, self.n), self.out_dtype)

    @property
    def terms(self) -> int:
        return self.k

    @property
    def _spread(self) -> float:
        """The sums are then near 1, where the activations differ from each other."""
        return float(self.k**-0.25)

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        a, b, *bias = super().make_inputs(device, seed)
        return [a, b, *(values / self._spread for values in bias)]

    def _operands(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        a, b, *bias = inputs
        return [a.T if self.trans_a else a, b.T if self.trans_b else b, *bias]

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        a, b, *bias = self._operands(inputs)
        roundoff = DTYPES[self.dtype].roundoff
        for rows, columns in matrix_tiles(self.m, self.n):
            block = self._product(a[None, rows], b[None, :, columns], outputs[0][:, rows, columns])
            sums = block.expected + bias[0][columns] if bias else block.expected
            # A kernel may round before it adds the bias, and again before the activation.
            slack = STEEPEST * (block.slack + roundoff * (block.expected.abs() + sums.abs()))
            yield replace(block, expected=activated(sums, self.activation), slack=slack)

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        import torch

        a, b, *bias = self._operands(inputs)
        operands = (*bias, a, b)
        if bias and card.vendor != "cpu" and self.activation in ("relu", "gelu_tanh"):
            use_gelu = self.activation != "relu"
            fused = partial(torch._addmm_activation, *operands, use_gelu=use_gelu)
            return self._converted(fused, self.dtype)
        multiply = partial(torch.addmm if bias else torch.mm, *operands)
        notes = [f"includes a kernel for {self.activation}"] * (self.activation != "none")
        return self._converted(
            lambda: torch_activated(multiply(), self.activation), self.dtype, notes
        )
