"""Decode with multi-head latent attention, in its absorbed form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from kernwatch.model.device import Card
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops.attention_base import AttentionBase, fused_sdpa, require_wide_float
from kernwatch.ops.base import Launch, param
from kernwatch.ops.checking import Block

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class MlaDecode(AttentionBase):
    """Decode with multi-head latent attention (MLA), as in DeepSeek-V3, in its absorbed form.

    Each sequence has one query for each head, and all heads share one cache C of seq_kv ×
    (latent_dim + rope_dim). The result is softmax(Q Cᵀ / √head_dim_qk) V, where V is the first
    latent_dim columns of C. FLOPs are 2 · batch · heads_q · seq_kv · (2 · latent_dim + rope_dim).
    Bytes count the cache once.

    - `batch`, `heads_q`: the number of sequences, and the query's heads.
    - `seq_kv`: the keys in each sequence.
    - `latent_dim`: the width of the compressed keys and values, a model's `kv_lora_rank`.
    - `rope_dim`: the width of a key's rotary part.
    - `head_dim_qk`: the head size before absorption, which sets only the scale.
    - `dtype`: f16, bf16 or f32, for the inputs and the result.

    torch runs a fused kernel of `scaled_dot_product_attention` with the heads as rows of one head,
    never the math path. If no fused kernel takes so wide a head, it is `unsupported`.
    """

    op = "mla_decode"
    display_name = display_heading = "MLA decode"
    example: ClassVar[Mapping[str, Param]] = {
        **{"batch": 2, "heads_q": 16, "seq_kv": 128},
        **{"latent_dim": 64, "head_dim_qk": 96},
    }
    stem_pattern = "b<batch>-h<heads_q>-s<seq_kv>-l<latent_dim>-r<rope_dim>-d<head_dim_qk>-[dtype]"
    input_names = ("Q", "cache")
    torch_variant_keys = ("sdpa",)

    batch: int = 1
    heads_q: int = 1
    seq_kv: int = param(tiled=True)
    latent_dim: int
    rope_dim: int = 64
    head_dim_qk: int = 192
    dtype: str = "f16"

    def validate(self) -> None:
        require_wide_float(self)

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec((self.batch, self.heads_q, self.width), self.dtype),
            TensorSpec((self.batch, self.seq_kv, self.width), self.dtype),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.batch, self.heads_q, self.latent_dim), self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.heads_q * self.seq_kv * (self.width + self.latent_dim)

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        q, cache = super().make_inputs(device, seed)
        # So that the scores have a variance of 1, which the tolerance assumes.
        q *= math.sqrt(self.head_dim_qk / self.width)
        cache[:, -1] = self.heavy_key(q[:, 0], self.seq_kv)
        return [q, cache]

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        q, cache = inputs
        values = cache[..., : self.latent_dim]
        return self.output_blocks(q[:, None], cache, values, outputs[0][:, :, None])

    def torch_call(self, inputs: Sequence[Tensor], card: Card, sdpa: str | None = None) -> Launch:
        q, cache = (tensor[:, None] for tensor in inputs)
        values, note = cache[..., : self.latent_dim], None
        if card.vendor == "cpu":
            values, note = cache, "includes the rotary columns in V, which must be as wide as K"
        call = fused_sdpa([q, cache, values], sdpa, scale=self.scale)
        return Launch(call, lambda out: out[..., : self.latent_dim], note)
