"""The torch calls for each op. Imported in workers only.

torch gets the same tensors as every backend and must give the same result type. Where it needs a
copy or a conversion for that, the time includes it and the result's note says so.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernwatch.backends.base import Launch, Unsupported
from kernwatch.model.device import Card
from kernwatch.model.dtypes import DTYPES, FP8
from kernwatch.model.problem import Problem
from kernwatch.ops import Attention, Conv, Gemm

# The values of the variant key `sdpa`.
FUSED_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def torch_dtype(dtype: str) -> torch.dtype:
    found: torch.dtype = getattr(torch, DTYPES[dtype].torch_name)
    return found


def library_versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)}
    if torch.version.hip:
        versions["hip"] = torch.version.hip
        versions["miopen-find-mode"] = os.environ.get("MIOPEN_FIND_MODE", "DYNAMIC_HYBRID")
    elif torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    if convolutions := torch.backends.cudnn.version():
        versions["miopen" if torch.version.hip else "cudnn"] = str(convolutions)
    return versions


def launch(
    problem: Problem, inputs: Sequence[Tensor], card: Card, sdpa: str | None = None
) -> Launch:
    if sdpa and not isinstance(problem, Attention):
        raise Unsupported("the variant key sdpa is for attention only")
    # A problem's types are binding: no tf32 for f32, and no 16-bit partial sums for an f32 sum.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if isinstance(problem, Gemm):
        return _gemm(problem, inputs, card)
    if isinstance(problem, Conv):
        return _conv(problem, inputs)
    assert isinstance(problem, Attention)
    return _attention(problem, inputs, card, sdpa)


def _gemm(problem: Gemm, inputs: Sequence[Tensor], card: Card) -> Launch:
    a = inputs[0].mT if problem.trans_a else inputs[0]
    b = inputs[1].mT if problem.trans_b else inputs[1]
    if problem.batch == 1:
        a, b = a[0], b[0]
    elif problem.dtype in ("i8", *FP8):
        raise Unsupported(f"torch has no batched {problem.dtype} GEMM")
    if problem.dtype == "i8":
        return _int_gemm(problem, a, b, card)
    if problem.dtype in FP8:
        return _fp8_gemm(problem, a, b, card)
    multiply = torch.mm if problem.batch == 1 else torch.bmm
    widens = problem.dtype != "f32" and problem.out_dtype == "f32"
    first_release = {"nvidia": "2.8", "amd": "2.10"}.get(card.vendor)
    if widens and first_release and torch.__version__ >= first_release:
        return Launch(lambda: multiply(a, b, out_dtype=torch.float32))
    notes = ["torch sums in f32"] if problem.acc_dtype == "f16" else []
    return _converted(partial(multiply, a, b), problem.dtype, problem.out_dtype, notes)


def _int_gemm(problem: Gemm, a: Tensor, b: Tensor, card: Card) -> Launch:
    if card.vendor != "cpu" and (problem.m <= 16 or problem.k % 8 or problem.n % 8):
        raise Unsupported("torch's i8 GEMM needs m above 16, and k and n multiples of 8")
    if card.vendor == "nvidia" and problem.trans_a:
        raise Unsupported("cuBLASLt's i8 GEMM needs a row-major A")
    return _converted(partial(torch._int_mm, a, b), "i32", problem.out_dtype)


def _fp8_gemm(problem: Gemm, a: Tensor, b: Tensor, card: Card) -> Launch:
    if card.vendor == "cpu":
        raise Unsupported("torch only emulates fp8 GEMM on a CPU")
    if problem.trans_a or not problem.trans_b or problem.k % 16 or problem.n % 16:
        raise Unsupported("torch's fp8 GEMM needs the nt layout, and k and n multiples of 16")
    if card.vendor == "nvidia" and problem.dtype == "f8E5M2":
        raise Unsupported("cuBLASLt does not multiply two f8E5M2 matrices")
    one = torch.ones((), dtype=torch.float32, device=a.device)
    out_dtype = torch_dtype(problem.out_dtype)
    return Launch(partial(torch._scaled_mm, a, b, one, one, out_dtype=out_dtype))


def _conv(problem: Conv, inputs: Sequence[Tensor]) -> Launch:
    if problem.dtype in ("i8", *FP8):
        raise Unsupported(f"torch has no {problem.dtype} convolution")
    image, filters = inputs
    notes = []
    if problem.channels_last:
        image, filters = image.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1)
        notes.append("includes repacking the hwcf filter")

    def call() -> Tensor:
        result = functional.conv2d(image, filters, stride=problem.stride, padding=problem.pad)
        return result.permute(0, 2, 3, 1).contiguous() if problem.channels_last else result

    return _converted(call, problem.dtype, problem.out_dtype, notes)


def _attention(
    problem: Attention, inputs: Sequence[Tensor], card: Card, sdpa: str | None
) -> Launch:
    """The math path is never allowed, or an odd shape would silently time it."""
    if sdpa and sdpa not in FUSED_ATTENTION:
        raise Unsupported(f"there is no sdpa={sdpa}; give one of {', '.join(FUSED_ATTENTION)}")
    if problem.dtype in FP8:
        raise Unsupported("torch has no fp8 attention")
    allowed = [FUSED_ATTENTION[sdpa]] if sdpa else list(FUSED_ATTENTION.values())
    note = None
    query, key, value = inputs
    attend = partial(
        functional.scaled_dot_product_attention,
        query,
        key,
        value,
        enable_gqa=problem.heads_q != problem.heads_kv,
    )
    if problem.causal and problem.seq_q == problem.seq_kv:
        attend = partial(attend, is_causal=True)
    elif problem.causal and problem.seq_q > 1:
        attend = partial(attend, attn_mask=_bottom_right_mask(problem, card))
        # torch hands this mask to flash or the memory-efficient kernel, and builds it for others.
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


def _bottom_right_mask(problem: Attention, card: Card) -> Tensor:
    """`is_causal` aligns at the top left, which is another problem when the lengths differ."""
    if problem.seq_q > problem.seq_kv:
        raise Unsupported("torch's causal attention needs seq_q of at most seq_kv")
    if card.vendor == "cpu":
        everything = torch.ones(problem.seq_q, problem.seq_kv, dtype=torch.bool)
        return everything.tril(problem.seq_kv - problem.seq_q)
    from torch.nn.attention.bias import causal_lower_right  # Slow to import.

    return causal_lower_right(problem.seq_q, problem.seq_kv)


def _converted(
    call: Callable[[], Tensor], native: str, wanted: str, notes: Sequence[str] = ()
) -> Launch:
    if native == wanted:
        return Launch(call, note="; ".join(notes) or None)
    dtype = torch_dtype(wanted)
    conversion = f"includes converting torch's {native} result to {wanted}"
    return Launch(lambda: call().to(dtype), note="; ".join([*notes, conversion]))
