"""The gradients of attention's three inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops.attention_base import (
    DenseAttention,
    ScoreBlock,
    require_whole_groups,
    require_wide_float,
)
from kernwatch.ops.base import Launch
from kernwatch.ops.checking import Block

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(DenseAttention):
    """The backward pass of `attention`, with grouped queries and a causal mask.

    It gives dQ, dK and dV from Q, K, V, the forward pass's output O, each query's log-sum-exp of
    its scaled scores (in f32), and dO. FLOPs are 2 · batch · heads_q · pairs · (3 · head_dim_qk +
    2 · head_dim_v), counting only unmasked pairs. That includes computing the scores again.

    - `batch`, `heads_q`: the batch, and the query's heads.
    - `seq_q`, `head_dim_qk`: the query's length and head size.
    - `heads_kv`, `seq_kv`, `head_dim_v`: the key and value heads, their length, and the value's
      head size. By default, as the query's.
    - `causal`: 1 for a causal mask, aligned at the bottom right. `seq_q` is then at most `seq_kv`.
    - `dtype`: f16, bf16 or f32, for the inputs and the gradients.

    torch runs the backward pass of a fused kernel of `scaled_dot_product_attention`, never the math
    path. Its O and log-sum-exp come from its own forward pass, which runs once and is not timed.
    """

    op = "attention_backward"
    display_name = "backward attention"
    display_heading = "Backward attention"
    example: ClassVar[Mapping[str, Param]] = {"batch": 2, "seq_q": 128, "head_dim_qk": 64}
    input_names = ("Q", "K", "V", "O", "LSE", "dO")
    is_linear = True
    negated_input = 5

    def validate(self) -> None:
        require_wide_float(self)
        require_whole_groups(self.heads_q, self.heads_kv)
        if self.causal and self.seq_q > self.seq_kv:
            raise InputError(
                f"With a causal mask, seq_q ({self.seq_q}) must be at most seq_kv ({self.seq_kv}): "
                "a query that sees no key has no gradient."
            )

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        out = self.forward_tensors[3]
        return (*self.forward_tensors, TensorSpec(out.shape[:3], "f32"), out)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.forward_tensors[:3]

    @property
    def flops(self) -> int:
        return 2 * self.pairs() * (3 * self.head_dim_qk + 2 * self.head_dim_v)

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        inputs = super().make_inputs(device, seed)
        out, lse = map(self.grouped, inputs[3:5])
        for block in self._scores(inputs):
            out[block.place] = block.by_member(block.scores.softmax(dim=2) @ block.values)
            lse[block.place] = block.by_member(block.scores.logsumexp(dim=2))
        return inputs

    def _scores(self, inputs: Sequence[Tensor]) -> Iterator[ScoreBlock]:
        q, k, v = inputs[:3]
        return self.score_blocks(self.grouped(q), k.flatten(0, 1), v.flatten(0, 1), self.causal)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """Each gradient is a weighted sum, so its error follows the norm of its weights."""
        saved = [self.grouped(tensor) for tensor in inputs[3:]]
        got_q = self.grouped(outputs[0], 1)
        got_k, got_v = (tensor.flatten(1, 2) for tensor in outputs[1:])
        # The terms of dQ and dK are this much larger than those of dV.
        gain = self.scale * math.sqrt(self.head_dim_v)
        # A kernel may round its running sums after each tile, as torch's does on a CPU.
        queries = self.group * self.seq_q
        over_keys, over_queries = (
            self.tolerance * math.sqrt(1 + terms / 8192) for terms in (self.seq_kv, queries)
        )
        # A key's weights can be below f16's normal range, where each is off by up to 2⁻²⁵.
        floor = 2**-22 * math.sqrt(queries) if self.dtype == "f16" else 0
        sizes = self.head_dim_qk, self.head_dim_v, 1
        for heads, blocks in groupby(self._scores(inputs), lambda block: block.place[0]):
            sums: list[Tensor] = []
            for block in blocks:
                out, lse, d_out = (x[block.place].flatten(1, 2).to(block.scores) for x in saved)
                weights = block.scores.sub_(lse[..., None]).exp_()
                d_scores = d_out @ block.values.mT
                d_scores.sub_((d_out * out).sum(2, keepdim=True)).mul_(weights)
                d_q = block.by_member(d_scores @ block.keys * self.scale)
                typical = block.by_member(weights.norm(dim=2, keepdim=True))
                yield Block(got_q[:, *block.place], d_q, over_keys * gain * typical)
                sums = sums or [out.new_zeros(len(out), self.seq_kv, size) for size in sizes]
                d_k, d_v, squares = (total[:, block.seen] for total in sums)
                d_k += d_scores.mT @ block.queries
                d_v += weights.mT @ d_out
                squares += weights.square_().sum(1)[..., None]
            slack = sums[2].sqrt_().mul_(over_queries)
            yield Block(got_k[:, heads], sums[0], gain * slack + floor, output=1)
            yield Block(got_v[:, heads], sums[1], slack + floor, output=2)

    def torch_call(self, inputs: Sequence[Tensor], card: Card, sdpa: str | None = None) -> Launch:
        import torch

        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        with torch.enable_grad():
            out = self.torch_forward(leaves, card, sdpa).call()

        def call() -> tuple[Tensor, ...]:
            # On this thread, so that no hand-over to autograd's own is timed.
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(out, leaves, inputs[5], retain_graph=True)

        return Launch(call)
