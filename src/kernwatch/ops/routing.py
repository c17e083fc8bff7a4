"""How many rows each expert gets, and torch's grouped GEMM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.ops.base import Unsupported

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ROUTINGS = ("even", "skewed")
MAX_EXPERTS = 4096


def require_routing(routing: str, experts: int, topk: int = 1) -> None:
    if experts > MAX_EXPERTS:
        raise InputError(f"experts must be at most {MAX_EXPERTS:,}, not {experts:,}.")
    if topk > experts:
        raise InputError(f"topk ({topk}) must be at most experts ({experts}).")
    if routing == "skewed" and topk == experts:
        raise InputError(
            f"Skewed routing leaves an expert empty, so it needs more than {topk}. Use even."
        )


@lru_cache(maxsize=1024)
def expert_loads(routing: str, rows: int, experts: int, most: int) -> tuple[int, ...]:
    """The rows of each expert, from the busiest on. None has over `most`.

    They follow from the problem alone, so every backend has the same work on every night. Skewed
    loads fall as 1, 1/2, 1/3…, and the last is empty. Changing this would move every such series.
    """
    if routing == "even":
        return tuple(rows // experts + (rank < rows % experts) for rank in range(experts))
    shares = [2**40 // rank for rank in range(1, experts)]
    loads, left = [], sum(shares)
    for share in shares:
        # Rounding up spends the rows before the experts run out, even under the cap.
        loads.append(min(most, -(-rows * share // left)))
        rows, left = rows - loads[-1], left - share
    return (*sorted(loads, reverse=True), 0)


def most_tiles(rows: int, experts: int, height: int) -> int:
    """Under any routing, if each expert's rows are padded to whole tiles. Kernels know no more."""
    return (rows + min(rows, experts) * (height - 1)) // height


def shuffled_ends(loads: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The end of each expert's rows, with the loads dealt out at random."""
    import torch

    order = torch.randperm(len(loads), generator=generator, device=generator.device)
    if order[-1] == len(loads) - 1:
        order = order.roll(1)  # At the end, an empty expert would trip up no kernel.
    return order.new_tensor(loads)[order].cumsum(0, dtype=torch.int32)


def expert_rows(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows."""
    bounds = enumerate(pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, end)) for expert, (start, end) in bounds if end > start)


def require_grouped_kernel(call: Callable[[], Tensor], depths: list[int], card: Card) -> None:
    """Where torch has no grouped kernel, it reads the rows' ends on the host and loops over them.

    That depends on the type, the card and how torch was built, so a call is watched for the read.
    `depths` are the lengths, in bytes, of the rows that it multiplies.
    """
    import torch

    looping = Unsupported("torch has no grouped GEMM here, only a loop over the experts")
    if card.vendor == "cpu" or not hasattr(torch, "_grouped_mm"):
        raise looping
    if any(depth % 16 for depth in depths):
        raise Unsupported("torch's grouped GEMM needs rows that are multiples of 16 bytes")
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" in str(error) or "Expected mat_a to be BFloat16" in str(error):
            raise looping from error
        if "Can't process more than" in str(error):
            raise Unsupported(f"torch refuses it: {error}") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode("default")
