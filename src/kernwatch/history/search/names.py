"""What people call ops, types and parameters."""

import re
from collections.abc import Iterator
from contextlib import suppress

from kernwatch.errors import InputError
from kernwatch.model.dtypes import FP8
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.selection import Selection

# A family's names also find its other ops.
OPS = {
    "gemm": "matmul, mm, matrix multiplication, matrix multiply, matrix product, linear",
    "fused_gemm": "fused matmul, addmm, epilogue",
    "scaled_gemm": "scaled matmul, scaled mm, quantized",
    "grouped_gemm": "grouped matmul, grouped mm, group gemm, gmm",
    "moe": "mixture of experts, fused moe",
    "conv": "convolution",
    "conv_backward_data": "dgrad, bwd data, backward input, transposed convolution, deconvolution",
    "conv_backward_weights": "wgrad, wrw, bwd weights, backward filter",
    "attention": "attn, sdpa, scaled dot product attention, flash attention, flash attn, fmha, mha",
    "attention_backward": "bwd",
    "paged_attention": "paged attn, decode, kv cache",
    "mla_decode": "multi head latent attention",
}
# Short names. One that is itself a parameter of a problem means only that.
PARAMETERS = {
    **dict.fromkeys(("b", "bs", "batch", "batch_size", "batchsize"), ("batch", "n")),
    **dict.fromkeys(("s", "seq", "seqlen", "seq_len"), ("seq_q", "seq_kv")),
    **dict.fromkeys(("d", "head_dim", "headdim"), ("head_dim_qk", "head_dim_v")),
    **dict.fromkeys(("heads", "num_heads", "hq"), ("heads_q",)),
    **dict.fromkeys(("kv_heads", "hkv"), ("heads_kv",)),
    **dict.fromkeys(("k", "out_channels"), ("f",)),
    **dict.fromkeys(("channels", "in_channels"), ("c",)),
    **dict.fromkeys(("top", "top_k"), ("topk",)),
    **{"h": ("heads_q", "h_in"), "w": ("w_in",), "g": ("groups",), "e": ("experts",)},
    "padding": ("pad",),
}
# For each family, the orders in which people write a shape, beside that of its id.
SHAPES = {
    "gemm": ["batch m n k"],
    "conv": ["n c h_in w_in", "f c kh kw", "f kh kw c"],
    "attention": ["batch heads_q seq_q head_dim_qk", "batch seq_q heads_q head_dim_qk"],
}
# Each pattern of a model's name, and what the tags have in its place.
MODELS = {
    # A link to a model's page on a hub.
    r"^https?://[^/ ]+/(?=[\w.-]+/[\w.-]+$)": "",
    r"\b(?:stable[ -]?diffusion[ -]?xl|stable[ -]?diffusion|sd[ -]xl)\b": "sdxl",
    r"llama[ _-]?2[ _-](?=\d+b)": "llama ",
    # These two have the shapes of Llama 3.
    r"(llama[ _-]?3)[._][13](?!\w)": r"\1",
}
# Skipped, unless something has that name.
FILLER = re.compile(
    r"an?|the|and|of|on|in|for|with|kernels?|problems?|shapes?|sizes?|models?"
    r"|meta|instruct|chat|base|it|hf|v[01]\.\d|a\d+b|\d+e"
)
_TYPES = {
    **{"float8": "fp8", "single": "f32", "bfloat": "bf16", "bfp16": "bf16", "s8": "i8"},
    **{"float4": "fp4", "e2m1": "fp4", "fp64": "f64", "float64": "f64", "double": "f64"},
    **{"bf8": "e5m2", "mxfp8": "fp8"},
}


def types_named(word: str) -> set[str]:
    """Empty if the word names no type."""
    word = re.sub(r"^(torch|tl|np|jnp)\.|_r$", "", word)
    if (word := _TYPES.get(word, word)) == "f64":
        return {word}
    with suppress(InputError):
        return set(Selection.parse(dtype=[word]).dtype)
    part = re.fullmatch(r"(?:fp?8|float8)?(e4m3|e5m2|e\dm\dfn\w*|fnuz)", re.sub("[_-]", "", word))
    return {name for name in FP8 if part and part[1] in name.lower()}


def traits(problem: ProblemRecord) -> Iterator[str]:
    """The names that only some problems of an op have."""
    own = problem.params.get
    if problem.family == "gemm":
        if own("batch", 1) != 1:
            yield from ("bmm", "batched gemm", "batched matmul", "batch matmul")
        if 1 in (own("m"), own("n")):
            yield from ("gemv", "matvec", "matrix vector")
        if letter := {"f32": "s", "f16": "h"}.get(str(problem.dtype)):
            yield f"{letter}gemm"
        yield from ["bias"] * bool(own("bias"))
    elif problem.family == "conv":
        yield "conv 3d" if own("d_in") else "conv 2d"
        if own("groups", 1) != 1:
            yield "depthwise" if own("groups") == own("c") else "grouped convolution"
        yield from ["pointwise"] * (own("kh") == own("kw") == 1)
        yield from ["dilated"] * (own("dilation", 1) != 1)
        yield from ["channels last"] * str(own("layout")).startswith("nhwc")
    elif own("heads_kv", own("heads_q")) != own("heads_q"):
        yield from ["mqa"] if own("heads_kv") == 1 else ["gqa", "grouped query attention"]
    yield from ["sliding window"] * bool(own("window"))
    if problem.family in ("conv", "attention") and "backward" not in problem.op:
        yield from ("forward", "fwd")


def spaced(name: str) -> str:
    """One spelling for Llama-3-70B, llama3_70b and the like: "llama 3 70 b"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+(?:\.\d+)?", name.lower()))
