"""GEMM on 8- and 4-bit values that come with scales."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP4, FP8, accumulator_of, parse_dtype
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops.activations import ACTIVATIONS
from kernwatch.ops.base import Launch, Unsupported, param
from kernwatch.ops.checking import Block, random_tensor, torch_dtype
from kernwatch.ops.gemm import require_scaled_mm
from kernwatch.ops.products import SumOfProducts, batched, matrix_tiles

if TYPE_CHECKING:
    from torch import Tensor

MX_TYPES = ("f8E4M3FN", "f8E5M2", FP4)
# How the targets that have MX instructions begin.
MX_TARGETS = ("gfx95", "gfx125", "sm_10", "sm_11", "sm_12")
# The values of K that share a scale.
_BLOCKS = {"block": 128, "mx": 32}
SCALINGS = ("tensor", "row", *_BLOCKS)
SCALED_TYPES = (*FP8, FP4, "i8")
_E8M0_BIAS = 127
# By their three low bits. The fourth is the sign.
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True, kw_only=True)
class ScaledGemm(SumOfProducts):
    """A Bᵀ for an m × k matrix A and an n × k matrix B, whose values count times their scales.

    FLOPs are 2 · m · n · k, and the bytes include the scales.

    - `m`, `n`, `k`: the sizes, counted in values.
    - `scaling`: `tensor` has one f32 scale for each matrix, and `row` one for each row. `block`
      has one for each 1 × 128 values of A, stored k/128 × m, and for each 128 × 128 of B. `mx` has
      one E8M0 byte for each 32 values of a row, which makes MXFP8 or MXFP4.
    - `dtype`: the type of A and B. `mx` takes f8E4M3FN, f8E5M2 and f4E2M1FN, which is packed two
      to a byte. The others take fp8 and i8.
    - `acc_dtype`: the accumulator's type, which is i32 for i8 and otherwise f32.
    - `out_dtype`: the result's type.
    - `bias`: 1 to add n values of the result's type to each row.

    A list may also state these, which every backend answers with `unsupported`: a `batch`, other
    layouts by `trans_a` and `trans_b`, an `activation`, an fp8 result, another type `dtype_b` or
    scaling `scaling_b` for B, and `preshuffled`, 1 if B is in a library's own order.

    torch runs `_scaled_mm` or `scaled_mm`, without fast accumulation. It has `block` only on
    Hopper, `mx` only on gfx950 and Blackwell, and no i8.
    """

    op = "scaled_gemm"
    family = "gemm"
    display_name = "scaled GEMM"
    display_heading = "Scaled GEMM"
    example: ClassVar[Mapping[str, Param]] = {"m": 128, "n": 128, "k": 256, "dtype": "i8"}
    stem_pattern = "<m>x<n>x<k>-[scaling]-[dtype]-[out_dtype]"
    input_names = ("A", "B", "A's scales", "B's scales", "bias")
    listed_only = (
        *("batch", "trans_a", "trans_b", "activation"),
        *("dtype_b", "scaling_b", "preshuffled"),
    )

    m: int = param(tiled=True)
    n: int = param(tiled=True)
    k: int = param(tiled=True)
    scaling: str = param("tensor", choices=SCALINGS)
    dtype: str = param(choices=SCALED_TYPES)
    out_dtype: str = param("bf16", choices=("bf16", "f16", "f32", *FP8))
    bias: int = param(0, words=("no bias", "a bias"))
    batch: int = 1
    trans_a: int = param(0, words=("A not transposed", "A transposed"))
    trans_b: int = param(1, words=("B not transposed", "B transposed"))
    activation: str = param("none", choices=ACTIVATIONS)
    dtype_b: str = param(lambda gemm: gemm.dtype, choices=SCALED_TYPES)
    scaling_b: str = param(lambda gemm: gemm.scaling, choices=SCALINGS)
    preshuffled: int = param(0, words=("B in plain order", "B preshuffled"))
    acc_dtype: str = param(lambda gemm: accumulator_of(gemm.dtype), choices=("f32", "i32"))

    def validate(self) -> None:
        if self.acc_dtype != (own := accumulator_of(self.dtype)):
            raise InputError(f"acc_dtype must be {own} for {self.dtype}, not {self.acc_dtype}.")
        if self.scaling == "mx" and self.dtype not in MX_TYPES:
            alias = ", which is what `fp8` means in a file" * (self.dtype == parse_dtype("fp8"))
            raise InputError(f"mx scaling takes {', '.join(MX_TYPES)}, not {self.dtype}{alias}.")
        if self.scaling != "mx" and self.dtype == FP4:
            raise InputError(f"{FP4} needs scaling mx, not {self.scaling}.")
        if self.k % self.block:
            raise InputError(
                f"k must be a multiple of {self.block} for {self.scaling} scaling, not {self.k}."
            )

    def why_undefined(self) -> str | None:
        return self._not_run("out_dtype") if self.out_dtype in FP8 else super().why_undefined()

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return not self.bias

    @property
    def block(self) -> int:
        """The values of K that share a scale."""
        return _BLOCKS.get(self.scaling, self.k)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (
            self._values(self.m, self.dtype),
            self._values(self.n, self.dtype_b),
            self._scales(self.m, self.scaling, of_b=False),
            self._scales(self.n, self.scaling_b, of_b=True),
            *[TensorSpec((self.n,), self.out_dtype)] * self.bias,
        )

    def _values(self, rows: int, dtype: str) -> TensorSpec:
        width, stored = (self.k // 2, "i8") if dtype == FP4 else (self.k, dtype)
        return TensorSpec(batched(self.batch, rows, width), stored)

    def _scales(self, rows: int, scaling: str, *, of_b: bool) -> TensorSpec:
        block = _BLOCKS.get(scaling, self.k)
        blocks = -(-self.k // block)
        shape = {
            "tensor": (1,),
            "row": (rows,),
            "block": (-(-rows // block), blocks) if of_b else (blocks, rows),
            "mx": (rows, blocks),
        }[scaling]
        return TensorSpec(batched(self.batch, *shape), "i8" if scaling == "mx" else "f32")

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(batched(self.batch, self.m, self.n), self.out_dtype)

    @property
    def terms(self) -> int:
        return self.k

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        """The scales vary, and those in f32 are far from 1, so that one which is missed shows."""
        import torch

        generator = torch.Generator(device).manual_seed(seed)
        inputs = [random_tensor(spec, generator) for spec in self.inputs[:2]]
        if self.dtype == "i8":
            inputs[0].clamp_(min=-127)  # -128 has no negative.
        for shape, _ in self.inputs[2:4]:
            power = torch.rand(shape, generator=generator, device=device)
            if self.scaling == "mx":
                inputs.append((power * 4 + _E8M0_BIAS - 2).to(torch.uint8).view(torch.int8))
            else:
                inputs.append(2 ** (-2 * power - (7 if self.dtype == "i8" else 1)))
        # About as large as the sums, so that it shows too.
        spread = self.k**0.5 / (1 if self.scaling == "mx" else 8)
        return inputs + [random_tensor(spec, generator, spread) for spec in self.inputs[4:]]

    def negate(self, tensor: Tensor) -> Tensor:
        both_signs = 0x88 - 0x100
        return tensor.bitwise_xor_(both_signs) if self.dtype == FP4 else super().negate(tensor)

    @property
    def tolerance(self) -> float:
        # Matrix units sum fp4 products as they do fp8's, in fewer bits than f32 has.
        return super().tolerance + 2**-7 * (self.dtype == FP4)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        a, b = inputs[:2]
        of_a, of_b = self._scales_by_row(inputs)
        for rows, columns in matrix_tiles(self.m, self.n, self.k):
            left = self._dequantised(a[rows], of_a[rows])
            right = self._dequantised(b[columns], of_b[columns])
            typical = left.norm(dim=1).outer(right.norm(dim=1)) / self.k**0.5
            block = self._block(outputs[0][:, rows, columns], left @ right.T, typical)
            if self.bias:
                # A kernel may round before it adds the bias.
                slack = block.slack + DTYPES[self.out_dtype].roundoff * block.expected.abs()
                block = replace(block, expected=block.expected + inputs[4][columns], slack=slack)
            yield block

    def _scales_by_row(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """As rows × blocks, for A and for B."""
        of_a, of_b = inputs[2:4]
        if self.scaling == "block":
            return of_a.T, of_b.repeat_interleave(self.block, dim=0)[: self.n]
        if self.scaling == "mx":
            return of_a, of_b
        return of_a[:, None].expand(self.m, 1), of_b[:, None].expand(self.n, 1)

    def _dequantised(self, values: Tensor, scales: Tensor) -> Tensor:
        import torch

        if self.scaling == "mx":
            scales = 2 ** (scales.view(torch.uint8).double() - _E8M0_BIAS)
        if self.dtype == FP4:
            codes = torch.stack([values & 15, values >> 4 & 15], dim=2).flatten(1)
            values = scales.new_tensor([*_FP4_VALUES, *(-x for x in _FP4_VALUES)])[codes.int()]
        blocks: Tensor = values.double().unflatten(1, (-1, self.block))
        return (blocks * scales[:, :, None]).flatten(1)

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        if self.dtype == "i8":
            raise Unsupported("torch has no scaled i8 GEMM")
        require_scaled_mm(self.dtype, self.n, self.k, card)
        if self.bias and (self.out_dtype == "f32" or self.scaling == "block"):
            raise Unsupported("torch adds no bias to an f32 result, or with block scaling")
        if self.scaling == "block" and card.target != "sm_90":
            raise Unsupported("torch has block scaling on sm_90 only")
        if self.scaling == "mx" and not card.target.startswith(MX_TARGETS):
            raise Unsupported("torch has mx scaling on gfx950 and Blackwell only")
        call, note = self._torch_product(inputs, card)
        try:
            call()
        except (NotImplementedError, ValueError) as error:  # Its checks of sizes and versions.
            raise Unsupported(f"torch refuses it: {str(error).splitlines()[0]}") from error
        return Launch(call, note=note)

    def _torch_product(
        self, inputs: Sequence[Tensor], card: Card
    ) -> tuple[Callable[[], Tensor], str | None]:
        import torch
        from torch.nn import functional

        a, b, of_a, of_b = inputs[:4]
        bias: dict[str, Any] = {"bias": inputs[4]} if self.bias else {}
        out = torch_dtype(self.out_dtype)
        if self.scaling == "row":
            of_a, of_b = of_a[:, None], of_b[None, :]
        if self.scaling not in _BLOCKS:
            return partial(torch._scaled_mm, a, b.T, of_a, of_b, out_dtype=out, **bias), None
        if not hasattr(functional, "scaled_mm"):
            raise Unsupported(f"{self.scaling} scaling needs torch 2.10 or later")
        kinds = functional.ScalingType
        multiply = partial(functional.scaled_mm, output_dtype=out, **bias)
        if self.scaling == "block":
            missing = -of_b.shape[1] % 4
            of_b = functional.pad(of_b, (0, missing))
            scales = (of_a.T, kinds.BlockWise1x128, of_b.T, kinds.BlockWise128x128)
            note = "B's scales are padded when it is loaded, which is not in its time"
            return partial(multiply, a, b.T, *scales), note if missing else None
        if self.dtype == FP4:
            a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2)
        order, swizzles = functional.SwizzleType.NO_SWIZZLE, card.vendor == "nvidia"
        if swizzles:
            order, of_a, of_b = functional.SwizzleType.SWIZZLE_32_4_4, *map(swizzled, (of_a, of_b))
        of_a, of_b = of_a.view(torch.float8_e8m0fnu), of_b.view(torch.float8_e8m0fnu)
        scales = (of_a, kinds.BlockWise1x32, of_b, kinds.BlockWise1x32)
        note = "the scales are swizzled when it is loaded, which is not in its time"
        return partial(multiply, a, b.T, *scales, order, order), note if swizzles else None


def swizzled(scales: Tensor) -> Tensor:
    """cuBLAS's order: tiles of 128 rows × 4 blocks, in which rows 32 apart lie side by side."""
    from torch.nn import functional

    rows, blocks = scales.shape
    padded = functional.pad(scales, (0, -blocks % 4, 0, -rows % 128))
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()
