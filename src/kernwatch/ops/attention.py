"""Forward attention, with grouped queries and a causal mask."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8, is_integer, result_of
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.base import Launch, Problem, Unsupported, match_stem, param, require_input_type
from kernwatch.ops.checking import Block, tiles

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Attention(Problem):
    """softmax(Q Kᵀ / √head_dim_qk) V, forward. A causal mask is aligned at the bottom right."""

    op = family = "attention"
    display_heading = "Attention"
    example: ClassVar[Mapping[str, Param]] = {"batch": 2, "seq_q": 128, "head_dim_qk": 64}
    key_param = "seq_q"
    stem_params = (
        *("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "head_dim_qk", "head_dim_v"),
        *("causal", "dtype"),
    )
    input_names = ("Q", "K", "V")
    is_linear = True
    negated_input = 2
    workspace_bytes = property(checking.chunked_workspace)
    torch_variant_keys = ("sdpa",)

    batch: int = 1
    heads_q: int = 1
    heads_kv: int = param(lambda attention: attention.heads_q)
    seq_q: int = param(tiled=True)
    seq_kv: int = param(lambda attention: attention.seq_q, tiled=True)
    head_dim_qk: int
    head_dim_v: int = param(lambda attention: attention.head_dim_qk)
    causal: int = param(0, words=("no mask", "a causal mask"))
    dtype: str = "f16"

    def validate(self) -> None:
        require_input_type(self.dtype)
        if self.heads_q % self.heads_kv:
            raise InputError(
                f"heads_q ({self.heads_q}) must be a multiple of heads_kv ({self.heads_kv})."
            )

    def why_undefined(self) -> str | None:
        return "softmax has no integer form" if is_integer(self.dtype) else None

    @property
    def id_stem(self) -> str:
        return (
            f"{self.op}-b{self.batch}-h{self.heads_q}x{self.heads_kv}-s{self.seq_q}x{self.seq_kv}"
            f"-d{self.head_dim_qk}x{self.head_dim_v}{'-causal' * self.causal}-{self.dtype}"
        )

    @classmethod
    def parse_stem(cls, stem: str) -> dict[str, Any] | None:
        sizes = "b<batch>-h<heads_q>x<heads_kv>-s<seq_q>x<seq_kv>-d<head_dim_qk>x<head_dim_v>"
        if values := match_stem(f"{cls.op}-{sizes}(?:-causal)?-[dtype]", stem):
            values["causal"] = int("-causal-" in stem)
        return values

    @property
    def out_dtype(self) -> str:
        return result_of(self.dtype)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_dim_qk)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec((self.batch, self.heads_q, self.seq_q, self.head_dim_qk), self.dtype),
            TensorSpec((self.batch, self.heads_kv, self.seq_kv, self.head_dim_qk), self.dtype),
            TensorSpec((self.batch, self.heads_kv, self.seq_kv, self.head_dim_v), self.dtype),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.batch, self.heads_q, self.seq_q, self.head_dim_v), self.out_dtype)

    @property
    def flops(self) -> int:
        pairs = self.seq_q * self.seq_kv
        if self.causal:
            rows = min(self.seq_q, self.seq_kv)
            pairs = rows * self.seq_kv - rows * (rows - 1) // 2
        return 2 * self.batch * self.heads_q * pairs * (self.head_dim_qk + self.head_dim_v)

    @property
    def tolerance(self) -> float:
        # Kernels round the scores' inputs and the softmax weights to the input type. Among 10⁸
        # values of IREE's, the worst is off by 11 such roundings.
        roundoff = DTYPES[self.dtype].roundoff
        return 6 * roundoff if self.dtype in FP8 else max(24 * roundoff, 1e-4)

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        """In f32, which is wide enough, or in f64 for f32 inputs."""
        import torch

        group, seq_kv = self.heads_q // self.heads_kv, self.seq_kv
        # A query that sees no key has no defined result.
        queries = min(self.seq_q, seq_kv) if self.causal else self.seq_q
        q, k, v = (tensor.flatten(0, 1) for tensor in inputs)
        q = q.unflatten(0, (-1, group))[:, :, -queries:]
        got = outputs[0].flatten(1, 2).unflatten(1, (-1, group))[:, :, :, -queries:]
        wide = torch.float64 if self.dtype == "f32" else torch.float32
        depth = max(self.head_dim_qk, self.head_dim_v)
        width = max(seq_kv, depth)
        for (heads,) in tiles([len(k)], checking.CHUNK // (width * max(depth, group * queries))):
            keys, values = k[heads].to(wide), v[heads].to(wide)
            for members, rows in tiles([group, queries], checking.CHUNK // width):
                scaled = q[heads, members, rows].to(wide) * self.scale
                seen = seq_kv - queries + rows.stop if self.causal else seq_kv
                scores = scaled.flatten(1, 2) @ keys[:, :seen].mT
                if self.causal:
                    count = scaled.shape[2]
                    hidden = torch.ones(count, count, dtype=torch.bool, device=q.device).triu_(1)
                    scores.unflatten(1, (-1, count))[..., -count:].masked_fill_(hidden, -math.inf)
                weights = scores.softmax(dim=2)
                expected = (weights @ values[:, :seen]).unflatten(1, scaled.shape[1:3])
                typical = torch.linalg.vector_norm(weights, dim=2).view(*scaled.shape[:3], 1)
                yield Block(got[:, heads, members, rows], expected, self.tolerance * typical)

    def torch_call(self, inputs: Sequence[Tensor], card: Card, sdpa: str | None = None) -> Launch:
        """The math path is never allowed, or an odd shape would silently time it."""
        from torch.nn import functional
        from torch.nn.attention import SDPBackend, sdpa_kernel

        fused = {
            "flash": SDPBackend.FLASH_ATTENTION,
            "efficient": SDPBackend.EFFICIENT_ATTENTION,
            "cudnn": SDPBackend.CUDNN_ATTENTION,
        }
        if sdpa and sdpa not in fused:
            raise Unsupported(f"there is no sdpa={sdpa}; give one of {', '.join(fused)}")
        if self.dtype in FP8:
            raise Unsupported("torch has no fp8 attention")
        allowed = [fused[sdpa]] if sdpa else list(fused.values())
        note = None
        query, key, value = inputs
        attend = partial(
            functional.scaled_dot_product_attention,
            query,
            key,
            value,
            enable_gqa=self.heads_q != self.heads_kv,
        )
        if self.causal and self.seq_q == self.seq_kv:
            attend = partial(attend, is_causal=True)
        elif self.causal and self.seq_q > 1:
            attend = partial(attend, attn_mask=self._bottom_right_mask(card))
            # torch gives this mask to flash or the efficient kernel, and builds it for others.
            note = "includes building the causal mask" if sdpa == "cudnn" else None

        def call() -> Tensor:
            try:
                # Without set_priority, torch chooses among these in its own order.
                with sdpa_kernel(allowed):
                    return attend()
            except RuntimeError as error:
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    kind = sdpa or "fused"
                    raise Unsupported(f"torch has no {kind} attention for this shape") from error
                raise

        return Launch(call, note=note)

    def _bottom_right_mask(self, card: Card) -> Tensor:
        """`is_causal` aligns at the top left, which is another problem when the lengths differ."""
        import torch

        if self.seq_q > self.seq_kv:
            raise Unsupported("torch's causal attention needs seq_q of at most seq_kv")
        if card.vendor == "cpu":
            everything = torch.ones(self.seq_q, self.seq_kv, dtype=torch.bool)
            return everything.tril(self.seq_kv - self.seq_q)
        from torch.nn.attention.bias import causal_lower_right  # Slow to import.

        return causal_lower_right(self.seq_q, self.seq_kv)
