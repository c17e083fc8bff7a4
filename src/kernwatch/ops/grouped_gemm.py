"""One GEMM for each expert, on the rows that were routed to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kernwatch.model.device import Card
from kernwatch.model.dtypes import WIDE_FLOATS
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import routing
from kernwatch.ops.base import Launch, param
from kernwatch.ops.checking import Block, random_tensor
from kernwatch.ops.products import SumOfProducts, matrix_tiles
from kernwatch.ops.routing import ROUTINGS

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

    torch runs `grouped_mm`. Where that would loop over the experts, as it does on a CPU and for
    f16 on Hopper, the result is `unsupported`.
    """

    op = family = "grouped_gemm"
    display_name = "grouped GEMM"
    display_heading = "Grouped GEMM"
    example: ClassVar[Mapping[str, Param]] = {"m": 200, "n": 64, "k": 64, "experts": 4}
    stem_pattern = "e<experts>-<m>x<n>x<k>-[routing]-[dtype]"
    input_names = ("rows", "weights", "ends")

    m: int = param(tiled=True)
    n: int = param(tiled=True)
    k: int = param(tiled=True)
    experts: int
    routing: str = param("even", choices=ROUTINGS)
    dtype: str = param("bf16", choices=WIDE_FLOATS)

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
            TensorSpec((self.m, self.k), self.dtype),
            TensorSpec((self.experts, self.n, self.k), self.dtype),
            TensorSpec((self.experts,), "i32"),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.m, self.n), self.dtype)

    @property
    def terms(self) -> int:
        return self.k

    @property
    def bytes(self) -> int:
        return super().bytes - self.inputs[1].bytes // self.experts * self.loads.count(0)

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
