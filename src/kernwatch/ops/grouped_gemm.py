"""One GEMM for each expert, on the rows that were routed to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kernwatch.model.device import Card
from kernwatch.model.dtypes import FP8, WIDE_FLOATS
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import routing
from kernwatch.ops.base import Launch, param
from kernwatch.ops.checking import Block, random_tensor
from kernwatch.ops.products import SumOfProducts, matrix_tiles
from kernwatch.ops.routing import ROUTINGS
from kernwatch.ops.scaled_gemm import SCALINGS

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class GroupedGemm(SumOfProducts):
    """Each row of an m × k matrix times its expert's n × k weights, transposed.

    The rows are sorted by expert, and an input gives the end of each expert's. FLOPs are
    2 · m · n · k. The bytes leave out the weights of an expert that has no rows.

    - `m`: the rows of all experts together, which is tokens times top-k.
    - `n`, `k`: the size of an expert's weights.
    - `experts`: their number, at most 4,096.
    - `routing`: `even` gives each expert as many rows. `skewed` gives shares of 1, 1/2, 1/3… and
      leaves one expert empty. The seed only picks which expert has which share.
    - `dtype`: the type of the inputs and the result.

    A list may also state these, which every backend answers with `unsupported`: `trans_b` 0 for
    weights stored k × n; a `split` of `n` or `k` among the experts in place of `m`, as a weight's
    gradient has; and 8-bit inputs of `in_dtype`, with a `scaling` as for `scaled_gemm`.

    torch runs `grouped_mm`. Where that would loop over the experts, as it does on a CPU and for
    f16 on Hopper, the result is `unsupported`.
    """

    op = family = "grouped_gemm"
    display_name = "grouped GEMM"
    display_heading = "Grouped GEMM"
    example: ClassVar[Mapping[str, Param]] = {"m": 200, "n": 64, "k": 64, "experts": 4}
    stem_pattern = "e<experts>-<m>x<n>x<k>-[routing]-[dtype]"
    input_names = ("rows", "weights", "ends")
    listed_only = ("trans_b", "split", "in_dtype", "scaling")

    m: int = param(tiled=True)
    n: int = param(tiled=True)
    k: int = param(tiled=True)
    experts: int
    routing: str = param("even", choices=ROUTINGS)
    dtype: str = param("bf16", choices=WIDE_FLOATS)
    trans_b: int = param(1, words=("B not transposed", "B transposed"))
    split: str = param("m", choices=("m", "n", "k"))
    in_dtype: str = param(lambda gemm: gemm.dtype, choices=(*WIDE_FLOATS, *FP8, "i8"))
    scaling: str = param("none", choices=("none", *SCALINGS))

    acc_dtype: ClassVar[str] = "f32"  # type: ignore[misc]

    def validate(self) -> None:
        routing.require_routing(self.routing, self.experts)

    @property
    def out_dtype(self) -> str:  # type: ignore[override]
        return self.dtype

    @property
    def loads(self) -> tuple[int, ...]:
        return routing.expert_loads(self.routing, self.m, self.experts, self.m)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(self._shape("m", "k"), self.in_dtype),
            TensorSpec(self._shape("n", "k"), self.in_dtype),
            TensorSpec((self.experts,), "i32"),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(self._shape("m", "n"), self.dtype)

    def _shape(self, *sizes: str) -> tuple[int, ...]:
        """Each expert has its own of the matrix that is not split."""
        return *[self.experts] * (self.split not in sizes), *(getattr(self, s) for s in sizes)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def terms(self) -> int:
        return self.k

    @property
    def bytes(self) -> int:
        idle = self.loads.count(0) if self.split == "m" else 0
        return super().bytes - self.inputs[1].bytes // self.experts * idle

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        import torch

        generator = torch.Generator(device).manual_seed(seed)
        matrices = [random_tensor(spec, generator) for spec in self.inputs[:2]]
        return [*matrices, routing.shuffled_ends(self.loads, generator)]

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        x, weights, ends = inputs
        for expert, own in routing.expert_rows(ends):
            left, got = x[None, own], outputs[0][:, own]
            for rows, columns in matrix_tiles(left.shape[1], self.n):
                right = weights[None, expert, columns].mT
                yield self._product(left[:, rows], right, got[:, rows, columns])

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        import torch

        x, weights, ends = inputs
        launch = Launch(lambda: torch._grouped_mm(x, weights.mT, ends))
        routing.require_grouped_kernel(launch.call, [self.k * x.element_size()], card)
        return launch
