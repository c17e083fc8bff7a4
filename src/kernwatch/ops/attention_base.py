"""What the attention ops share: their sizes, the reference's softmax, and torch's fused kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8, WIDE_FLOATS, result_of
from kernwatch.model.problem import TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.base import Launch, Problem, Unsupported, match_stem, param
from kernwatch.ops.checking import Block, tiles
from kernwatch.ops.products import widens_products

if TYPE_CHECKING:
    from torch import Tensor

# Times this, a softmax weight of 1 fits f16, and those of a million keys are normal numbers.
_WEIGHT_GAIN = 2**14


class ScoreBlock(NamedTuple):
    """Some queries with the keys that they see. The scores are f32, or f64 for f32 inputs."""

    # The queries' key heads, members of the group, and rows.
    place: tuple[slice, slice, slice]
    seen: slice
    # Already scaled. Here and in `scores`, the members' rows are joined into one axis.
    queries: Tensor
    keys: Tensor
    values: Tensor
    # Minus infinity where masked.
    scores: Tensor

    def by_member(self, tensor: Tensor) -> Tensor:
        rows = self.place[2]
        return tensor.view(len(tensor), -1, rows.stop - rows.start, *tensor.shape[2:])


class AttentionBase(Problem):
    """An op that is built on softmax(Q Kᵀ · scale) V, with normally distributed inputs."""

    family = "attention"
    workspace_bytes = property(checking.chunked_workspace)
    head_dim_qk: int

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_dim_qk)

    @property
    def tolerance(self) -> float:
        # Kernels round the scores' inputs and the softmax weights to the input type. Among 10⁸
        # values of IREE's, the worst is off by 11 such roundings.
        roundoff = DTYPES[self.dtype].roundoff
        return 6 * roundoff if self.dtype in FP8 else max(24 * roundoff, 1e-4)

    def score_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, causal: int = 0, window: int = 0, f16: bool = False
    ) -> Iterator[ScoreBlock]:
        """`q` is key heads × group × rows × size, and `k` and `v` are key heads × keys × size.

        A block has them in the type of its scores, or in `f16`.
        """
        import torch

        (_, group, queries, _), length = q.shape, k.shape[1]
        wide = torch.float64 if self.dtype == "f32" else torch.float32
        operands, chunk = (torch.float16, 4 * checking.CHUNK) if f16 else (wide, checking.CHUNK)
        depth = max(k.shape[2], v.shape[2])
        width = max(length, depth)
        for (heads,) in tiles([len(k)], chunk // (width * max(depth, group * queries))):
            keys, values = k[heads].to(operands), v[heads].to(operands)
            for members, rows in tiles([group, queries], chunk // width):
                count, own = rows.stop - rows.start, length - queries + rows.start
                start = max(0, own - window + 1) if window else 0
                seen = slice(start, own + count if causal else length)
                scaled = (q[heads, members, rows].to(wide) * self.scale).flatten(1, 2).to(operands)
                scores = _product(scaled, keys[:, seen].mT)
                by_row = scores.unflatten(1, (-1, count))
                if causal:
                    corner = torch.ones(count, count, dtype=torch.bool, device=q.device)
                    by_row[..., -count:].masked_fill_(corner.triu(1), -math.inf)
                    if window:
                        by_row[..., :count].masked_fill_(
                            corner.tril(own - window - start), -math.inf
                        )
                place = heads, members, rows
                yield ScoreBlock(place, seen, scaled, keys[:, seen], values[:, seen], scores)

    def output_blocks(
        self, q: Tensor, k: Tensor, v: Tensor, got: Tensor, causal: int = 0, window: int = 0
    ) -> Iterator[Block]:
        """`got` stacks outputs that are laid out as `q`. The rest is as for `score_blocks`.

        In f32 a long reference would take far longer than timing its kernel. With f16 operands it
        runs on the matrix units, and is off by up to a fifth of the tolerance of an f16 problem.
        """
        import torch

        is_long = math.prod(q.shape[:3]) * k.shape[1] > 4 * checking.CHUNK
        f16 = is_long and self.dtype != "f32" and widens_products(q.device)
        for block in self.score_blocks(q, k, v, causal, window, f16):
            weights, gain = block.scores.softmax(dim=2), _WEIGHT_GAIN if f16 else 1
            if f16:
                weights = torch.mul(weights, gain, out=torch.empty_like(weights, dtype=torch.half))
            expected = block.by_member(_product(weights, block.values).div_(gain))
            norms = torch.linalg.vector_norm(weights, dim=2, keepdim=True, dtype=expected.dtype)
            slack = block.by_member(norms) * (self.tolerance / gain)
            yield Block(got[:, *block.place], expected, slack)

    def heavy_key(self, query: Tensor, among: int) -> Tensor:
        """A key that adds about as much to the query's result as `among` random keys together.

        Among thousands a random key weighs less than rounding, so one too many or few would pass.
        A still heavier one would magnify the error of a kernel that rounds its scale.
        """
        wide = query.float()
        score = math.log(2 * math.sqrt(among))
        # Not `square`, whose kernels take a GPU some 50 ms to load.
        norms = (wide * wide).sum(-1, keepdim=True).clamp_(min=1)
        return (wide * (score / self.scale) / norms).to(query.dtype)


@dataclass(frozen=True, kw_only=True)
class DenseAttention(AttentionBase):
    """Q, K and V are batch × heads × length × head size."""

    stem_params = (
        *("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "head_dim_qk", "head_dim_v"),
        *("causal", "dtype"),
    )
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
    def group(self) -> int:
        return self.heads_q // self.heads_kv

    @property
    def out_dtype(self) -> str:
        return result_of(self.dtype)

    @property
    def forward_tensors(self) -> tuple[TensorSpec, ...]:
        """Q, K, V and the result."""
        return (
            TensorSpec((self.batch, self.heads_q, self.seq_q, self.head_dim_qk), self.dtype),
            TensorSpec((self.batch, self.heads_kv, self.seq_kv, self.head_dim_qk), self.dtype),
            TensorSpec((self.batch, self.heads_kv, self.seq_kv, self.head_dim_v), self.dtype),
            TensorSpec((self.batch, self.heads_q, self.seq_q, self.head_dim_v), self.out_dtype),
        )

    def pairs(self, window: int = 0) -> int:
        """The unmasked pairs of a query and a key, in all heads."""

        def causal_pairs(keys: int) -> int:
            rows = min(self.seq_q, keys)
            return rows * keys - rows * (rows - 1) // 2

        pairs = causal_pairs(self.seq_kv) if self.causal else self.seq_q * self.seq_kv
        hidden = causal_pairs(self.seq_kv - window) if window else 0
        return self.batch * self.heads_q * (pairs - hidden)

    def grouped(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """With the key heads of all batches, and then the group, in place of batch and heads."""
        return tensor.view(*tensor.shape[:axis], -1, self.group, *tensor.shape[axis + 2 :])

    def torch_forward(self, inputs: Sequence[Tensor], card: Card, sdpa: str | None) -> Launch:
        options: dict[str, Any] = {}
        note = None
        if self.causal and self.seq_q == self.seq_kv:
            options = {"is_causal": True}
        elif self.causal and self.seq_q > 1:
            options = {"attn_mask": self._bottom_right_mask(card)}
            # torch gives this mask to flash or the efficient kernel, and builds it for others.
            note = "includes building the causal mask" if sdpa == "cudnn" else None
        return Launch(fused_sdpa(inputs, sdpa, **options), note=note)

    def _bottom_right_mask(self, card: Card) -> Tensor:
        """`is_causal` aligns at the top left, which is another problem when the lengths differ."""
        import torch

        if card.vendor == "cpu":
            everything = torch.ones(self.seq_q, self.seq_kv, dtype=torch.bool)
            return everything.tril(self.seq_kv - self.seq_q)
        from torch.nn.attention.bias import causal_lower_right  # Slow to import.

        return causal_lower_right(self.seq_q, self.seq_kv)


def _product(left: Tensor, right: Tensor) -> Tensor:
    import torch

    if left.dtype == torch.float16:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return left @ right


def fused_sdpa(inputs: Sequence[Tensor], sdpa: str | None, **options: Any) -> Callable[[], Tensor]:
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
    allowed = [fused[sdpa]] if sdpa else list(fused.values())
    query, key, value = inputs
    attend = partial(
        functional.scaled_dot_product_attention,
        query,
        key,
        value,
        enable_gqa=query.shape[1] != key.shape[1],
        **options,
    )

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

    return call


def require_whole_groups(heads_q: int, heads_kv: int) -> None:
    if heads_q % heads_kv:
        raise InputError(f"heads_q ({heads_q}) must be a multiple of heads_kv ({heads_kv}).")


def require_wide_float(problem: Problem) -> None:
    if problem.dtype not in WIDE_FLOATS:
        raise InputError(f"{problem.op} takes f16, bf16 or f32, not {problem.dtype}.")
