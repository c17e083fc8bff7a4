"""Decode attention over a paged cache of keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from kernwatch.errors import InputError
from kernwatch.model.problem import Param, TensorSpec
from kernwatch.ops import checking
from kernwatch.ops.attention_base import AttentionBase, require_whole_groups, require_wide_float
from kernwatch.ops.base import param
from kernwatch.ops.checking import Block, tiles

if TYPE_CHECKING:
    from torch import Tensor

# Every sequence's length is listed when a problem is made.
_MAX_BATCH = 1 << 16
# In V's unused slots. It is finite, since a right kernel may multiply it by a weight of zero.
_UNUSED_VALUE = 2.0**14


@dataclass(frozen=True, kw_only=True)
class PagedAttention(AttentionBase):
    """Decode attention over a paged cache: one query for each sequence and head.

    K and V are pools of pages × heads_kv × page_size × head size. The other inputs are Q, a table
    of each sequence's pages, which are shuffled in the pool, and the sequences' lengths. Sequence
    i, from 0, has seq_kv − ⌊i · seq_kv / (2 · batch)⌋ keys. The last sequence, and every second one
    before it, has half a page less if its last page would be full. FLOPs are 2 · heads_q · keys ·
    (head_dim_qk + head_dim_v), over the keys of all sequences. Bytes count only the slots and table
    entries in use; the other slots hold values that spoil the result if they are read.

    - `batch`: the number of sequences.
    - `heads_q`, `head_dim_qk`: the query's heads and head size.
    - `heads_kv`, `head_dim_v`: the key and value heads, and the value's head size. By default, as
      the query's.
    - `seq_kv`: the most keys in a sequence.
    - `page_size`: the keys in a page, at least 2.
    - `dtype`: f16, bf16 or f32, for Q, the cache and the result.

    torch does not run it: a gather and then dense attention would be no vendor's paged kernel.
    """

    op = "paged_attention"
    display_name = "paged attention"
    display_heading = "Paged attention"
    example: ClassVar[Mapping[str, Param]] = {
        **{"batch": 2, "heads_q": 16, "heads_kv": 1},
        **{"seq_kv": 128, "head_dim_qk": 64, "page_size": 32},
    }
    stem_pattern = (
        "b<batch>-h<heads_q>x<heads_kv>-s<seq_kv>-d<head_dim_qk>x<head_dim_v>-p<page_size>-[dtype]"
    )
    input_names = ("Q", "K", "V", "page table", "lengths")
    is_linear = True
    negated_input = 2

    batch: int = 1
    heads_q: int = 1
    heads_kv: int = param(lambda attention: attention.heads_q)
    seq_kv: int = param(tiled=True)
    head_dim_qk: int
    head_dim_v: int = param(lambda attention: attention.head_dim_qk)
    page_size: int = param(minimum=2)
    dtype: str = "f16"

    def validate(self) -> None:
        require_wide_float(self)
        require_whole_groups(self.heads_q, self.heads_kv)
        if self.batch > _MAX_BATCH:
            raise InputError(f"batch must be at most {_MAX_BATCH}, not {self.batch}.")

    @property
    def group(self) -> int:
        return self.heads_q // self.heads_kv

    @cached_property
    def lengths(self) -> list[int]:
        lengths = [self.seq_kv - at * self.seq_kv // (2 * self.batch) for at in range(self.batch)]
        for at in range(self.batch - 1, -1, -2):
            if lengths[at] % self.page_size == 0:
                lengths[at] -= self.page_size // 2
        return lengths

    def pages_for(self, keys: int) -> int:
        return -(-keys // self.page_size)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        width = self.pages_for(self.seq_kv)
        pool = (self.batch * width * 9 // 8 + 1, self.heads_kv, self.page_size)
        return (
            TensorSpec((self.batch, self.heads_q, self.head_dim_qk), self.dtype),
            TensorSpec((*pool, self.head_dim_qk), self.dtype),
            TensorSpec((*pool, self.head_dim_v), self.dtype),
            TensorSpec((self.batch, width), "i32"),
            TensorSpec((self.batch,), "i32"),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec((self.batch, self.heads_q, self.head_dim_v), self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.heads_q * sum(self.lengths) * (self.head_dim_qk + self.head_dim_v)

    @property
    def bytes(self) -> int:
        q, *_, lengths = self.inputs
        width = self.head_dim_qk + self.head_dim_v
        cache = TensorSpec((sum(self.lengths), self.heads_kv, width), self.dtype)
        table = TensorSpec((sum(map(self.pages_for, self.lengths)),), "i32")
        return sum(spec.bytes for spec in (q, cache, table, lengths, self.output))

    def make_inputs(self, device: str, seed: int) -> list[Tensor]:
        import torch

        q, k, v, table, lengths = inputs = super().make_inputs(device, seed)
        order = torch.randperm(len(k), generator=torch.Generator().manual_seed(seed))
        table.copy_(order[: table.numel()].view_as(table))
        lengths.copy_(torch.tensor(self.lengths))
        size, pages = self.page_size, table.long()
        positions = torch.arange(table.shape[1] * size, device=q.device).view(-1, size)
        unused = torch.ones(len(k), size, dtype=torch.bool, device=q.device)
        unused[pages] = positions >= lengths[:, None, None]
        v.masked_fill_(unused[:, None, :, None], _UNUSED_VALUE)
        # Each sequence's first and last key, so that a kernel which misses either is wrong.
        last = lengths.long() - 1
        last_pages = pages.gather(1, last[:, None] // size)[:, 0]
        heavy = self.heavy_key(q[:, :: self.group], self.seq_kv)
        k[pages[:, 0], :, 0] = k[last_pages, :, last % size] = heavy
        return inputs

    def reference_blocks(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterator[Block]:
        q, k, v, table, lengths = inputs
        groups = (self.heads_kv, self.group, 1)
        q, got = q.unflatten(1, groups), outputs[0].unflatten(2, groups)
        depth = max(self.head_dim_qk, self.head_dim_v)
        for at, length in enumerate(lengths.tolist()):
            pages = table[at, : self.pages_for(length)].long()
            for (heads,) in tiles([self.heads_kv], checking.CHUNK // (length * depth)):
                keys, values = (
                    pool[pages, heads].transpose(0, 1).flatten(1, 2)[:, :length] for pool in (k, v)
                )
                yield from self.output_blocks(q[at, heads], keys, values, got[:, at, heads])
