"""What a run of tritonbench measured. Its table gives only sizes and the kernels' names."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError, OmittedError, Sheet
from kernwatch.formats.problem_lists.calls import gemm_problem, stated
from kernwatch.model.kernel import variant_name
from kernwatch.ops import Problem

_GEMMS = ("gemm", "addmm", "fp8_gemm", "fp8_gemm_rowwise")
_ATTENTIONS = ("flash_attention", "blackwell_attentions")
# In a file's name or a title. The longer of two that fit comes first.
_NAMED = re.compile(
    r"(?<![a-z0-9])(fp8_gemm_[a-z]+wise(?:_grouped)?|(?:grouped|int4|bf16xint16|mixed|nvfp4|fp8)_gemm"
    r"|flex_attention|fp8_attention|flash_attention|blackwell_attentions|addmm|gemm)(?![a-z0-9])"
)
_FUSED = re.compile("norm|gelu|silu|relu|softmax|fp4|fp8|int4|int16|scale")
_SIZES = {
    **{"m": "m", "n": "n", "k": "k", "batch": "batch", "heads": "heads_q", "heads_kv": "heads_kv"},
    **{"seqlen": "seq_q", "seqlen_kv": "seq_kv", "dhead": "head_dim_qk"},
}
_PRECISIONS = ("fp16", "bf16", "fp32", "tf32")
_SCALINGS = {
    "tensorwise,tensorwise": "tensor",
    "rowwise,rowwise": "row",
    "blockwise1x128,blockwise128x128": "block",
    "mxfp8,mxfp8": "mx",
}
# The FLOPs that it counts for each pass of attention, as a multiple of the forward pass's.
_PASSES = {"fwd": 1.0, "bwd": 2.5, "fwd_bwd": 3.5}
_UNDERSTOOD = {
    *("op", "mode", "bwd", "fwd_bwd", "precision", "dtype", "device", "d", "layout", "bias"),
    *("col_major", "bias_1d_y", "causal", "scaling_pair", "scaling_rowwise", "window_size"),
}
# These change how a kernel runs or is timed, and so go into its variant.
_SETTINGS = {
    *("cudagraph", "latency_measure_mode", "native_sdpa", "pt2_sdpa", "deterministic"),
    *("buffer_ops", "template_filter_regex", "no_fp8_fast_accum", "use_tma", "no_use_tma"),
    *("use_persistent", "no_use_persistent", "warp_specialization", "add_in_bias_dtype"),
}
# These pick sizes, kernels, metrics or outputs, which the table shows.
_HARMLESS = re.compile(
    r"[mnk]|batch|(seq_len|n_heads)(_kv|_q_per_kv)?|d_head|llama|prefill|splitk|non_square|config"
    r"|\w*shapes|(num_)?inputs?(_\w+)?|only\w*|skip\w*|baseline|force|metrics\w*|csv|plot|[ar]tol"
    r"|\w*output\w*|warmup|iter|rep|repcnt|sleep|keep_going|bypass_fail|isolate|ci|child|test_only"
    r"|exit_on_exception|gpu_lock\w*|dump_ir|tritonparse|benchmark_name|log\w*|export\w*|verbose\w*"
    r"|fwd|fwd_no_grad|op_collection|per_tensor_scale_[ab]|gen_cache_size_inputs|sm_scale|power\w*"
)
# The first that fits a kernel's name is its backend.
_BACKENDS = {
    "torch": r"^(aten|torch|pt2|sdpa|eager|flex_attention|inductor|compiled)|_pt2_",
    "cudnn": "cudnn",
    "cublas": "cublas",
    "cutlass": "cutlass|cutedsl",
    "ck": r"^ck(_|$)",
    "xformers": "xformers",
    "flash_attn": r"^flash_v\d",
    "tilelang": "tilelang",
    "triton": r"triton|tlx|gluon|proton|streamk|partition_k|persistent",
}
_DEFAULT_KERNELS = ("aten_matmul", "aten_addmm", "torch_fp8_gemm", "sdpa")


@dataclass
class OperatorSetup:
    """How one table's operator was run."""

    op: str
    # The command's flags, or what stands in for them, with `_` for `-`.
    flags: dict[str, str] = field(default_factory=dict)
    has_command: bool = False
    # Whether its FLOP counts have shown the pass and the mask.
    is_counted: bool = False

    @property
    def mode(self) -> str:
        named = next((name for name in ("fwd_bwd", "bwd") if name in self.flags), "fwd")
        return self.flags.get("mode", named).removesuffix("_no_grad")


class CountedProblem(NamedTuple):
    problem: Problem
    # As tritonbench counts them.
    flops: float
    settings: dict[str, str]


def command_flags(line: str) -> dict[str, str] | None:
    if not re.search(r"(?<!\S)--op[ =]+\w", line):
        return None
    start = re.search(r"run(?:_benchmark)?\.py|tritonbench\S*+(?= +--)|(?=--op[ =])", line)
    command = re.split(r"\s#|\s\d?>|[|;&]", line[start.end() if start else 0 :])[0]
    flags: dict[str, str] = {}
    name = ""
    for word in (word.strip("'\"`\\") for word in command.replace("=", " ").split()):
        if re.match("--?[a-z]", word):
            flags[name := word.lstrip("-").replace("-", "_")] = "1"
        elif name and word:
            flags[name], name = word, ""
    return flags if "op" in flags else None


def setup_of(
    sheet: Sheet,
    command: dict[str, str] | None,
    title: str,
    sizes: list[str],
    kernels: Collection[str],
) -> OperatorSetup:
    """The command comes first, then the kernels' names, then the title and the file's name."""
    names = re.sub(r"[\s-]+", "_", f"{title} {sheet.file_name}")
    op = (command or {}).get("op", ",")
    if "," in op:
        named = _NAMED.search(names)
        op = _likely_op(sizes, kernels, named[1] if named else "")
    if command is None:
        return OperatorSetup(op, _named_flags(names))
    if op in (*_GEMMS, *_ATTENTIONS):
        for name in command.keys() - _UNDERSTOOD - _SETTINGS:
            if not _HARMLESS.fullmatch(name):
                raise InputError(
                    f"kernwatch does not know tritonbench's flag --{name[:40].replace('_', '-')}, "
                    "which may change what was measured. If that is not so, delete it from the "
                    "command and import again."
                )
    return OperatorSetup(op, dict(command), has_command=True)


def _named_flags(names: str) -> dict[str, str]:
    words = set(re.findall(r"[a-z0-9]+", names))
    named = [name for name in _PRECISIONS if name in words]
    flags = {"precision": " or ".join(named)} if named else {}
    if "rowwise" in words:
        flags["scaling_rowwise"] = "1"
    if words & {"bwd", "backward"}:
        flags["mode"] = "fwd_bwd" if words & {"fwd", "forward"} else "bwd"
    if "causal" in words and not re.search(r"(non?|not)_causal|causal[_=:]+(false|0)", names):
        flags["causal"] = "1"
    return flags


def _likely_op(sizes: list[str], kernels: Collection[str], named: str) -> str:
    def has(pattern: str) -> bool:
        return any(re.search(pattern, kernel) for kernel in kernels)

    if "seqlen" in sizes and _SIZES.keys() >= set(sizes):
        if has("fp8|fp4"):
            return "attention in fp8 or fp4"
        if named.endswith(("attention", "attentions")) or has(
            "sdpa|flash|xformers|cudnn|blackwell"
        ):
            default = "blackwell_attentions" if "heads_kv" in sizes else "flash_attention"
            return named if "attention" in named else default
    elif sizes not in (["m", "n", "k"], ["x_val"]):
        return f"operator with the sizes {', '.join(sizes)[:80]}"
    elif has("addmm"):
        return "addmm"
    elif has("fp8_gemm"):
        return "fp8_gemm"
    elif has("^(?!pt2_triton_matmul$).*matmul") and not has(_FUSED.pattern):
        return "gemm"
    elif has("^_?(ck|cublas(_[0-9.]+)?)$"):
        return "fp8_gemm_rowwise"
    elif named and (named != "gemm" or not has(f"^_|^cutlass$|{_FUSED.pattern}")):
        return named
    elif sizes == ["x_val"]:
        return "operator with these kernels"
    raise MissingFlagError(
        "Several of tritonbench's operators print such a table. Put its command above it, or at "
        "least a line such as `--op fp8_gemm_rowwise`."
    )


def learn_from_flops(sheet: Sheet, setup: OperatorSetup, share: float) -> None:
    """`share` is attention's counted FLOPs over those of an unmasked forward pass."""
    for mode, multiple in _PASSES.items():
        for is_causal in (False, True):
            fits = abs(share * (1 + is_causal) / multiple - 1) < 0.02
            is_open = not setup.has_command and setup.mode == "fwd"
            if fits and (is_open or mode == setup.mode):
                setup.flags |= {"mode": mode} | ({"causal": "1"} if is_causal else {})
                setup.is_counted = True
                sheet.assume("Its FLOP counts show whether attention is causal, and its pass.")


def is_attention(setup: OperatorSetup) -> bool:
    return setup.op in _ATTENTIONS


def dense_flops(sizes: dict[str, int]) -> int:
    named = _named_sizes(sizes, "batch", "heads_q", "seq_q", "head_dim_qk")
    pairs = named["batch"] * named["heads_q"] * named["seq_q"] * named.get("seq_kv", named["seq_q"])
    return 4 * pairs * named["head_dim_qk"]


def _named_sizes(sizes: dict[str, int], *needed: str) -> dict[str, int]:
    named = {_SIZES.get(name, name): size for name, size in sizes.items()}
    if not set(needed) <= named.keys() or sizes.keys() - _SIZES.keys():
        raise InputError("The row does not start with the sizes of its operator.")
    if min(named.values()) < 1:
        raise InputError("A size is less than 1.")
    return named


def counted_problem(
    sheet: Sheet, setup: OperatorSetup, sizes: dict[str, int], mask: str
) -> CountedProblem:
    """`mask` is what follows the sizes in their cell."""
    if setup.op not in (*_GEMMS, *_ATTENTIONS):
        raise OmittedError(f"tritonbench's {setup.op[:120]} is not read")
    if setup.flags.get("device", setup.flags.get("d")) == "cpu":
        raise OmittedError("it ran on a CPU")
    if setup.mode not in _PASSES:
        raise InputError(f"kernwatch does not know tritonbench's --mode {setup.mode[:40]}.")
    if setup.mode == "fwd_bwd" or (setup.mode == "bwd" and not is_attention(setup)):
        raise OmittedError("its time is of several problems together")
    settings = {
        name: re.sub(r"[^\w.]", "_", value, flags=re.ASCII)
        for name, value in setup.flags.items()
        if name in _SETTINGS
    }
    if setup.flags.get("precision") == "tf32":
        settings["math"] = "tf32"
    if is_attention(setup):
        return CountedProblem(*_attention(sheet, setup, sizes, mask), settings)
    m, n, k = map(_named_sizes(sizes, *"mnk").__getitem__, "mnk")
    flags, has_bias = setup.flags, "bias" in setup.flags or setup.op == "addmm"
    if setup.op.startswith("fp8"):
        params = _scaled(sheet, setup)
    elif setup.op == "addmm":
        params = {"dtype": _dtype(sheet, setup, "f16"), "trans_b": int("col_major" in flags)}
        settings |= {} if "bias_1d_y" in flags else {"bias": "matrix"}
    else:
        # Its letters are BLAS's, where `t` is row-major.
        if not re.fullmatch("[nt]{2}", layout := flags.get("layout", "tn")):
            raise InputError(f"--layout must be tn, nt, nn or tt, not {layout[:40]!r}.")
        params = {"trans_a": int(layout[0] == "n"), "trans_b": int(layout[1] == "n")}
        params["dtype"] = _dtype(sheet, setup, "f16")
    if not setup.has_command:
        sheet.assume(
            f"It is a forward pass of --op {setup.op}, with that operator's default layout, bias "
            "and scaling. To say otherwise, put the command above the table."
        )
    problem = gemm_problem(m=m, n=n, k=k, bias=int(has_bias), **params)
    return CountedProblem(
        problem, m * n * (2 * k + has_bias * (1 if setup.op == "addmm" else 2)), settings
    )


def _dtype(sheet: Sheet, setup: OperatorSetup, default: str) -> str:
    name = setup.flags.get("precision", setup.flags.get("dtype", "bypass"))
    if name == "bypass" or (sheet.hints.dtype and not setup.has_command):
        return sheet.dtype(default)
    if " or " in name:
        raise MissingFlagError(f"Its title or name says {name}. Give the inputs' --dtype.")
    if name not in _PRECISIONS:
        raise OmittedError(f"the precision {name[:40]} does not say which types the kernels had")
    if not setup.has_command:
        sheet.assume(f"The type is {name}, by the title or the file's name.")
    return sheet.parse_dtype(name.replace("tf32", "f32"))


def _scaled(sheet: Sheet, setup: OperatorSetup) -> dict[str, object]:
    is_by_row = setup.op == "fp8_gemm_rowwise" or "scaling_rowwise" in setup.flags
    pair = setup.flags.get("scaling_pair", "rowwise,rowwise" if is_by_row else "")
    if not (scaling := _SCALINGS.get(pair) if pair else "tensor"):
        raise OmittedError(f"no problem has the scales {pair[:60]}")
    out = "f16" if scaling == "tensor" else "bf16"
    return {"dtype": sheet.parse_dtype("fp8"), "scaling": scaling, "out_dtype": out}


def _attention(
    sheet: Sheet, setup: OperatorSetup, sizes: dict[str, int], mask: str
) -> tuple[Problem, float]:
    flops, named = dense_flops(sizes) * _PASSES[setup.mode], _named_sizes(sizes)
    seq_kv = named.get("seq_kv", named["seq_q"])
    sheet.used.add("causal")
    is_causal = "causal" in mask or "causal" in setup.flags or sheet.hints.causal
    if not (setup.has_command or setup.is_counted or mask):
        is_causal = is_causal or sheet.is_causal()
        if "mode" not in setup.flags:
            sheet.require_forward("Put the command above the table, as in --op NAME --mode bwd")
    if local := re.search(r"local (-?\d{1,9}), ?(-?\d{1,9})", mask):
        if int(local[2]) or int(local[1]) < 0 or setup.mode == "bwd":
            raise OmittedError("no problem has such a window")
        is_causal, named["window"] = True, int(local[1]) + 1 if int(local[1]) + 1 < seq_kv else 0
    elif is_causal and seq_kv != named["seq_q"]:
        raise OmittedError("with unequal lengths, its kernels do not all apply one causal mask")
    if not setup.has_command and not setup.is_counted:
        unmasked = "" if is_causal else " with no mask"
        sheet.assume(
            f"It is the {setup.mode} pass of attention{unmasked}. To say otherwise, give --causal, "
            "or put the command above the table."
        )
    op = "attention_backward" if setup.mode == "bwd" else "attention"
    problem = stated(op, **named, causal=int(is_causal), dtype=_dtype(sheet, setup, "bf16"))
    return problem, (problem.flops or 0) if local else flops / (1 + is_causal)


def kernel_key(kernel: str, settings: dict[str, str]) -> tuple[str, str]:
    """The backend and the variant. A library's version in the name would start a new series."""
    name = re.sub(r"^(cudnn|cublas)[-_]([\d.]+|none)$", r"\1", kernel.strip("_"))
    name = re.sub(r"[^\w.]", "_", name, flags=re.ASCII)
    backend = next((own for own, pattern in _BACKENDS.items() if re.search(pattern, name)), name)
    is_default = name == backend or name in _DEFAULT_KERNELS
    return backend, variant_name(settings | ({} if is_default else {"kernel": name}))
