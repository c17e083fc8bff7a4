"""GEMM with an epilogue: a bias and an activation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, WIDE_FLOATS
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops.activations import ACTIVATIONS, STEEPEST, activated, torch_activated
from kernwatch.ops.base import Launch, match_stem, param
from kernwatch.ops.checking import Block
from kernwatch.ops.gemm import layout_word, with_transposes
from kernwatch.ops.products import SumOfProducts, matrix_tiles

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class FusedGemm(SumOfProducts):
    """A linear layer: activation(A B + bias), for an m × k matrix A and a k × n matrix B.

    FLOPs are 2 · m · n · k. The bias and the activation add none.

    - `m`, `n`, `k`: the sizes.
    - `trans_a`, `trans_b`: 1 if A is stored k × m, or B is stored n × k, as a layer's weight is.
    - `bias`: 1 to add n values to each row.
    - `activation`: `none`, `relu`, `gelu`, its approximation `gelu_tanh`, or `silu`.
    - `dtype`: the type of the inputs and the result.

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

    m: int = param(tiled=True)
    n: int = param(tiled=True)
    k: int = param(tiled=True)
    trans_a: int = param(0, words=("A not transposed", "A transposed"))
    trans_b: int = param(0, words=("B not transposed", "B transposed"))
    bias: int = param(1, words=("no bias", "a bias"))
    activation: str = param("none", choices=ACTIVATIONS)
    dtype: str = param("f16", choices=WIDE_FLOATS)

    acc_dtype: ClassVar[str] = "f32"  # type: ignore[misc]

    def validate(self) -> None:
        if not self.bias and self.activation == "none":
            raise InputError("With no bias and no activation, this is the op gemm.")

    @property
    def id_stem(self) -> str:
        layout = layout_word(self.trans_a, self.trans_b)
        return f"{self.op}-{self.m}x{self.n}x{self.k}-{layout}-{self.activation}-{self.dtype}"

    @classmethod
    def parse_stem(cls, stem: str) -> dict[str, Any] | None:
        pattern = f"{cls.op}-<m>x<n>x<k>-[layout]-[activation]-[dtype]"
        return with_transposes(match_stem(pattern, stem))

    @property
    def out_dtype(self) -> str:  # type: ignore[override]
        return self.dtype

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        a = (self.k, self.m) if self.trans_a else (self.m, self.k)
        b = (self.n, self.k) if self.trans_b else (self.k, self.n)
        shapes = [a, b, *[(self.n,)] * self.bias]
        return tuple(TensorSpec(shape, self.dtype) for shape in shapes)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.m, self.n), self.dtype)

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
            return Launch(partial(torch._addmm_activation, *operands, use_gelu=use_gelu))
        multiply = partial(torch.addmm if bias else torch.mm, *operands)
        note = None if self.activation == "none" else f"includes a kernel for {self.activation}"
        return Launch(lambda: torch_activated(multiply(), self.activation), note=note)
