"""Forward attention, with grouped queries, a causal mask and a sliding window."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import FP8, is_integer
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops.attention_base import DenseAttention, fused_sdpa, require_whole_groups
from kernwatch.ops.base import Launch, Unsupported, require_input_type
from kernwatch.ops.checking import Block

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Attention(DenseAttention):
    """Forward attention, with grouped queries, a causal mask and a sliding window.

    It is softmax(Q Kᵀ / √head_dim_qk) V, on tensors of batch × heads × length × head size. FLOPs
    are 2 · batch · heads_q · pairs · (head_dim_qk + head_dim_v), counting only unmasked pairs.
    Bytes leave out the keys and values that are before every query's window. MLA prefill is this
    op with head sizes of 192 and 128.

    - `batch`, `heads_q`: the batch, and the query's heads.
    - `seq_q`, `head_dim_qk`: the query's length and head size.
    - `heads_kv`, `seq_kv`, `head_dim_v`: the key and value heads, their length, and the value's
      head size. By default, as the query's.
    - `causal`: 1 for a causal mask, aligned at the bottom right.
    - `window`: the most keys that a query sees, its own included, or 0 for no limit. It needs
      `causal`, and must be less than `seq_kv`.
    - `dtype`: the type of the inputs and the result. fp8 gives f16, and i8 is `unsupported`.

    torch runs a fused kernel of `scaled_dot_product_attention`, never the math path. A window goes
    to flash attention where that takes it; elsewhere it is a mask, and the result's note says so.
    """

    op = "attention"
    display_heading = "Attention"
    example: ClassVar[Mapping[str, Param]] = {"batch": 2, "seq_q": 128, "head_dim_qk": 64}
    key_param = "seq_q"
    input_names = ("Q", "K", "V")
    is_linear = True
    negated_input = 2

    window: int = 0

    def validate(self) -> None:
        require_input_type(self.dtype)
        require_whole_groups(self.heads_q, self.heads_kv)
        if self.window and not self.causal:
            raise InputError("A window ends at the query's own key, so it needs causal 1.")
        if self.window >= self.seq_kv:
            raise InputError(
                f"A window of {self.window} hides none of {self.seq_kv} keys; leave it out."
            )

    def why_undefined(self) -> str | None:
        return "softmax has no integer form" if is_integer(self.dtype) else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.forward_tensors[:3]

    @property
    def output(self) -> TensorSpec:
        return self.forward_tensors[3]

    @property
    def flops(self) -> int:
        return 2 * self.pairs(self.window) * (self.head_dim_qk + self.head_dim_v)

    @property
    def bytes(self) -> int:
        q, k, v, out = self.forward_tensors
        seen = min(self.seq_kv, self.window + self.seq_q - 1) if self.window else self.seq_kv
        return q.bytes + (k.bytes + v.bytes) * seen // self.seq_kv + out.bytes

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        q, k, _ = inputs = super().make_inputs(device, seed)
        if self.window:
            # On both sides of the far edge of the last query's window.
            edge = self.seq_kv - self.window
            k[:, :, edge - 1 : edge + 1] = self.heavy_key(q[:, :: self.group, -1:], self.window)
        return inputs

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        # A query that sees no key has no defined result.
        queries = min(self.seq_q, self.seq_kv) if self.causal else self.seq_q
        q = self.grouped(inputs[0])[:, :, -queries:]
        k, v = (tensor.flatten(0, 1) for tensor in inputs[1:])
        got = self.grouped(outputs[0], 1)[:, :, :, -queries:]
        return self.output_blocks(q, k, v, got, self.causal, self.window)

    def torch_call(self, inputs: Sequence[Tensor], card: Card, sdpa: str | None = None) -> Launch:
        if self.dtype in FP8:
            raise Unsupported("torch has no fp8 attention")
        if self.causal and self.seq_q > self.seq_kv:
            raise Unsupported("torch's causal attention needs seq_q of at most seq_kv")
        if not self.window:
            return self.torch_forward(inputs, card, sdpa)
        if sdpa in (None, "flash") and self._flash_takes_window(inputs, card):
            return self._flash_window(inputs)
        # In the query's type, since torch would convert a mask of booleans in every call.
        hidden = inputs[0].new_full((self.seq_q, self.seq_kv), -math.inf)
        own = self.seq_kv - self.seq_q
        mask = hidden.triu(own + 1).add_(hidden.tril_(own - self.window))
        note = "the window is given as a mask, so the keys outside it are not skipped"
        return Launch(fused_sdpa(inputs, sdpa, attn_mask=mask), note=note)

    def _flash_takes_window(self, inputs: Sequence[Tensor], card: Card) -> bool:
        from torch.backends import cuda

        # ROCm's adapter passes a window on without aligning it at the bottom right.
        if card.vendor == "cpu" or (card.vendor == "amd" and self.seq_q != self.seq_kv):
            return False
        q, k, v = inputs
        params = cuda.SDPAParams(q, k, v, None, 0.0, False, self.group > 1)
        return self.head_dim_qk % 8 == 0 and cuda.can_use_flash_attention(params)

    def _flash_window(self, inputs: Sequence[Tensor]) -> Launch:
        """The kernel behind `sdpa=flash`, whose public function has no window."""
        import torch

        q, k, v = (tensor.transpose(1, 2) for tensor in inputs)

        def call() -> Any:
            return torch.ops.aten._flash_attention_forward(
                *(q, k, v, None, None, self.seq_q, self.seq_kv),
                dropout_p=0.0,
                is_causal=True,
                return_debug_mask=False,
                window_size_left=self.window - 1,
                window_size_right=0,
            )

        return Launch(call, lambda results: results[0].transpose(1, 2))
