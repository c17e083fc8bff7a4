"""The experts of a mixture-of-experts layer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, WIDE_FLOATS
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import checking, routing
from kernwatch.ops.activations import ACTIVATIONS, activated, torch_activated
from kernwatch.ops.base import MAX_SIZE, Launch, Problem, param
from kernwatch.ops.checking import Block, random_tensor, tiles
from kernwatch.ops.routing import ROUTINGS
from kernwatch.ops.scaled_gemm import SCALED_TYPES, SCALINGS

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Moe(Problem):
    """Each token goes through the MLPs of its experts, whose results are weighted and added.

    The routing is an input, already sorted by expert, so the router and the sort are not in the
    time. FLOPs are 2 · tokens · topk · model_dim · inter_dim · (2 + gated). The bytes leave out the
    weights of an expert that has no tokens.

    - `tokens`, `model_dim`: the size of the input and the result.
    - `inter_dim`: the width inside an expert.
    - `experts`, `topk`: their number, at most 4,096, and how many each token goes to.
    - `gated`: 1 for activation(gate) · up, whose weights lie in that order; 0 for activation(up).
    - `activation`: `silu`, `relu`, `gelu` or `gelu_tanh`.
    - `routing`: as for `grouped_gemm`.
    - `dtype`: the type of the tokens, the weights and the result.

    A list may also state these, which every backend answers with `unsupported`: the clamped
    activation `swiglu`; the types `in_dtype` and `weight_dtype` that tokens and weights are
    quantised to, with their `scaling`; and `weighted_first`, 1 if the routing weights apply to the
    first product.

    torch has no fused kernel. It runs `grouped_mm` twice, with other kernels around, as its eager
    MoE layers do; the result's `note` says so.
    """

    op = "moe"
    family = "grouped_gemm"
    display_name = display_heading = "MoE"
    example: ClassVar[Mapping[str, Param]] = {
        **{"tokens": 50, "model_dim": 64, "inter_dim": 64, "experts": 4, "topk": 2}
    }
    stem_pattern = "e<experts>top<topk>-<tokens>x<model_dim>x<inter_dim>-[routing]-[dtype]"
    input_names = (
        *("tokens", "up weights", "down weights", "routing weights"),
        *("ends", "token of each row", "rows of each token"),
    )
    listed_only = ("in_dtype", "weight_dtype", "scaling", "weighted_first")

    tokens: int = param(tiled=True)
    model_dim: int = param(tiled=True)
    inter_dim: int = param(tiled=True)
    experts: int
    topk: int
    gated: int = param(1, words=("no gate", "a gate"))
    activation: str = param("silu", choices=(*ACTIVATIONS[1:], "swiglu"))
    routing: str = param("even", choices=ROUTINGS)
    dtype: str = param("bf16", choices=WIDE_FLOATS)
    in_dtype: str = param(lambda moe: moe.dtype, choices=(*WIDE_FLOATS, *SCALED_TYPES))
    weight_dtype: str = param(lambda moe: moe.dtype, choices=(*WIDE_FLOATS, *SCALED_TYPES, "i4"))
    scaling: str = param("none", choices=("none", *SCALINGS, "block128x128"))
    weighted_first: int = param(0, words=("weighted last", "weighted first"))

    def validate(self) -> None:
        routing.require_routing(self.routing, self.experts, self.topk)
        if self.rows > MAX_SIZE:
            raise InputError(f"tokens times topk must be at most {MAX_SIZE}, not {self.rows}.")

    def why_undefined(self) -> str | None:
        is_clamped = self.activation == "swiglu"
        return self._not_run("activation") if is_clamped else super().why_undefined()

    @property
    def rows(self) -> int:
        """One for each choice of each token."""
        return self.tokens * self.topk

    @property
    def loads(self) -> tuple[int, ...]:
        return routing.expert_loads(self.routing, self.rows, self.experts, self.tokens)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        up = (1 + self.gated) * self.inter_dim
        return (
            TensorSpec((self.tokens, self.model_dim), self.dtype),
            self._weights(up, self.model_dim),
            self._weights(self.model_dim, self.inter_dim),
            TensorSpec((self.tokens, self.topk), "f32"),
            TensorSpec((self.experts,), "i32"),
            TensorSpec((self.rows,), "i32"),
            TensorSpec((self.tokens, self.topk), "i32"),
        )

    def _weights(self, n: int, k: int) -> TensorSpec:
        if self.weight_dtype in DTYPES:
            return TensorSpec((self.experts, n, k), self.weight_dtype)
        return TensorSpec((self.experts, n, -(-k // 2)), "i8")  # Two values to a byte.

    @property
    def output(self) -> TensorSpec:
        return self.inputs[0]

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.model_dim * self.inter_dim * (2 + self.gated)

    @property
    def bytes(self) -> int:
        of_expert = sum(spec.bytes for spec in self.inputs[1:3]) // self.experts
        return super().bytes - of_expert * self.loads.count(0)

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        import torch

        generator = torch.Generator(device).manual_seed(seed)
        spreads = (1, self.model_dim**-0.5, self.inter_dim**-0.5)
        matrices = [random_tensor(self.inputs[at], generator, spreads[at]) for at in range(3)]
        # No weight is so small that its expert's result would not matter.
        weights = 0.5 + torch.rand(self.inputs[3].shape, generator=generator, device=device)
        ends = routing.shuffled_ends(self.loads, generator)
        # No expert has more rows than there are tokens, so none gets a token twice.
        token_of_row = torch.randperm(self.tokens, generator=generator, device=device)
        token_of_row = token_of_row.repeat(self.topk)
        rows_of_token = token_of_row.argsort(stable=True).view(self.tokens, self.topk)
        return [*matrices, weights / self.topk, ends, token_of_row.int(), rows_of_token.int()]

    @property
    def tolerance(self) -> float:
        """A kernel may round five results on the way, and add up the experts' in the same type."""
        return max((16 + self.topk / 2) * DTYPES[self.dtype].roundoff, 1e-4)

    @property
    def workspace_bytes(self) -> int:
        """In f64: an expert's weights, a few copies of the result, and some chunks."""
        of_expert = sum(math.prod(spec.shape[1:]) for spec in self.inputs[1:3])
        return 8 * (of_expert + 5 * math.prod(self.output.shape)) + checking.chunked_workspace(self)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        x, up, down, weights, ends, token_of_row, rows_of_token = inputs
        weight_of_row = weights.flatten()[rows_of_token.flatten().argsort()].double()
        expected = weight_of_row.new_zeros(x.shape)
        for expert, own in routing.expert_rows(ends):
            first, second = up[expert].double(), down[expert].double()
            for (part,) in tiles([own.stop - own.start], checking.CHUNK // max(first.shape)):
                tokens = token_of_row[own][part]
                hidden = x[tokens].double() @ first.T
                inner = activated(hidden[:, : self.inter_dim], self.activation)
                inner = inner * hidden[:, self.inter_dim :] if self.gated else inner
                expected.index_add_(0, tokens, inner @ second.T * weight_of_row[own][part, None])
        # A short row may be small by chance, while the terms that it sums are not.
        typical = (expected * expected).mean(dim=1, keepdim=True)
        slack = self.tolerance * typical.maximum(typical.mean()).sqrt() + 1e-7
        yield Block(outputs[0], expected, slack)

    def torch_call(self, inputs: Sequence[Tensor], card: Card) -> Launch:
        import torch

        x, up, down, weights, ends, token_of_row, rows_of_token = inputs

        def call() -> Tensor:
            hidden = torch._grouped_mm(x.index_select(0, token_of_row), up.mT, ends)
            inner = torch_activated(hidden[:, : self.inter_dim], self.activation)
            inner = inner * hidden[:, self.inter_dim :] if self.gated else inner
            results = torch._grouped_mm(inner, down.mT, ends).index_select(
                0, rows_of_token.view(-1)
            )
            chosen = results.view(self.tokens, self.topk, self.model_dim)
            return torch.bmm(weights.to(x.dtype)[:, None], chosen)[:, 0]

        depths = [size * x.element_size() for size in (self.model_dim, self.inter_dim)]
        routing.require_grouped_kernel(call, depths, card)
        return Launch(call, note="two grouped GEMMs with other kernels around; torch fuses none")
