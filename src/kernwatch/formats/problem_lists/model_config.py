"""The problems of one step of a language model, from its Hugging Face `config.json`."""

from pathlib import Path
from typing import Any

from kernwatch.errors import InputError, unknown
from kernwatch.formats.problem_lists.calls import gemm_problem, stated
from kernwatch.formats.problem_lists.listed import CallTally, Listed, ProblemList
from kernwatch.formats.problem_lists.quantization import read_quantization
from kernwatch.model.dtypes import FP8, WIDE_FLOATS, parse_dtype
from kernwatch.model.workload import Step
from kernwatch.ops import Problem

_GEMMAS = ("gemma", "gemma2", "gemma3_text")
_QWENS = ("qwen2", "qwen3", "qwen2_moe", "qwen3_moe")
_DEEPSEEKS = ("deepseek_v2", "deepseek_v3")
MODEL_TYPES = ("llama", "mistral", "mixtral", "phi3", *_GEMMAS, *_QWENS, *_DEEPSEEKS)
_DEFAULT_STEP: dict[str, Any] = {"phase": "decode", "batch": 1, "seq": 2048, "tp": 1}
_MOST_LAYERS = 10_000
# Those of transformers, for the released configs that leave them out.
_CLASS_DEFAULTS = {
    "gemma3_text": {
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
        **{"vocab_size": 262_208, "sliding_window": 4096},
    }
}


def is_config(data: dict[str, Any]) -> bool:
    return not {"model_type", "architectures", "text_config", "hidden_size"}.isdisjoint(data)


def read_config(data: dict[str, Any], path: Path, step: Step) -> ProblemList:
    tally = CallTally()
    if isinstance(nested := data.get("text_config"), dict):
        shared = ("dtype", "torch_dtype", "quantization_config")
        data = nested | {key: nested.get(key) or data.get(key) for key in shared}
        tally.assume("Only the language model in text_config is read.")
    given = {name: value for name, value in vars(step).items() if value is not None}
    if left := [f"--{name} {value}" for name, value in _DEFAULT_STEP.items() if name not in given]:
        tally.assume(f"Assumed {' '.join(left)}.")
    try:
        _Model(data, tally, **_DEFAULT_STEP | given).add_problems()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return ProblemList(tally.rows, "model config", counted=True, notes=tally.notes)


class _Model:
    """One rank's share of it."""

    def __init__(
        self, config: dict[str, Any], tally: CallTally, phase: str, batch: int, seq: int, tp: int
    ) -> None:
        if phase not in ("prefill", "decode"):
            raise unknown("--phase", phase, ("prefill", "decode"))
        for flag, value in (("batch", batch), ("seq", seq), ("tp", tp)):
            if value < 1:
                raise InputError(f"--{flag} must be at least 1, not {value}.")
        self.kind = str(config.get("model_type"))
        if self.kind not in MODEL_TYPES:
            raise InputError(
                f"The shapes of the model_type {self.kind!r:.60} are not known; those of "
                f"{', '.join(MODEL_TYPES)} are. Give a torch.profiler trace of the model instead."
            )
        self.config, self.tally = _CLASS_DEFAULTS.get(self.kind, {}) | config, tally
        self.is_decode, self.batch, self.seq, self.tp = phase == "decode", batch, seq, tp
        self.tokens = batch if self.is_decode else batch * seq
        self.hidden, self.layers = self.size("hidden_size"), self.size("num_hidden_layers")
        if self.layers > _MOST_LAYERS:
            raise InputError(f"num_hidden_layers must be at most {_MOST_LAYERS:,}.")
        self.dtype = self._dtype()
        self.quantized = read_quantization(config.get("quantization_config"), tally)

    def _dtype(self) -> str:
        if not (name := self.config.get("dtype") or self.config.get("torch_dtype")):
            self.tally.assume("The config names no dtype; bf16 is assumed.")
        if (dtype := parse_dtype(str(name or "bf16"))) not in WIDE_FLOATS:
            raise InputError(f"dtype must be bfloat16, float16 or float32, not {name}.")
        return dtype

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        if (value := default if self.config.get(key) is None else self.config[key]) is None:
            raise InputError(
                f"{key} is missing. Add it, or save every key with "
                "config.to_json_file(path, use_diff=False)."
            )
        if type(value) is not int or value < least:
            raise InputError(f"{key} must be a whole number from {least}, not {value!r:.40}.")
        return value

    def share(self, key: str, times: int = 1) -> int:
        if (size := self.size(key) * times) % self.tp:
            raise InputError(f"--tp {self.tp} does not divide {key}, which is {size}.")
        return size // self.tp

    def listed(self, key: str) -> list[Any]:
        if not isinstance(values := self.config.get(key) or [], list):
            raise InputError(f"{key} must be a list, not {values!r:.40}.")
        return values

    def add(self, problem: Problem, calls: int) -> None:
        if calls:
            any_fp8 = getattr(problem, "in_dtype", problem.dtype) in FP8
            self.tally.add(Listed(problem, any_fp8=any_fp8), calls)

    def linear(self, n: int, k: int, calls: int, bias: object = False, **own: Any) -> None:
        """One that names its `dtype` is never quantised."""
        params = {"m": self.tokens, "n": n, "k": k, "trans_b": 1, "bias": int(bool(bias))}
        if "dtype" not in own:
            own |= {"dtype": self.dtype, "out_dtype": self.dtype} | self.quantized
        if calls:
            self.add(gemm_problem(**params | own), calls)

    def add_problems(self) -> None:
        if self.kind in _DEEPSEEKS:
            self.latent_attention()
        else:
            self.attention()
        sparse = self.sparse_layers()
        if sparse < self.layers:
            self.mlp(self.share("intermediate_size"), self.layers - sparse)
        if sparse:
            self.experts(sparse)
        vocabulary = -(-self.size("vocab_size") // self.tp)
        self.linear(vocabulary, self.hidden, 1, m=self.batch, dtype=self.dtype)
        if self.tp > 1:
            self.tally.assume(f"These are one rank's problems of {self.tp}, without communication.")

    def attention(self) -> None:
        heads, q = self.size("num_attention_heads"), self.share("num_attention_heads")
        # Where a Gemma's config leaves these out, they do not follow from the others.
        is_gemma = self.kind in _GEMMAS
        kv = self.size("num_key_value_heads", None if is_gemma else heads)
        d = self.size("head_dim", None if is_gemma else self.hidden // heads)
        if max(kv, self.tp) % min(kv, self.tp):
            raise InputError(
                f"--tp {self.tp} neither divides num_key_value_heads, which is {kv}, nor is a "
                "multiple of it."
            )
        kv, bias = max(1, kv // self.tp), self.config.get("attention_bias")
        qkv_bias = self.config.get("qkv_bias", True) if self.kind.startswith("qwen2") else bias
        for width in [q + 2 * kv] if self.kind == "phi3" else [q, kv, kv]:
            self.linear(width * d, self.hidden, self.layers, qkv_bias)
        sliding = self.sliding_layers()
        self.attend(self.layers - sliding, 0, heads_q=q, heads_kv=kv, head_dim_qk=d)
        if sliding:
            window = self.size("sliding_window")
            self.attend(sliding, window, heads_q=q, heads_kv=kv, head_dim_qk=d)
        if self.config.get("attn_logit_softcapping"):
            self.tally.assume("Attention is listed without the soft cap on its scores.")
        self.linear(self.hidden, q * d, self.layers, bias)

    def sliding_layers(self) -> int:
        if not self.config.get("sliding_window") or self.kind in ("llama", "gemma"):
            return 0
        if kinds := self.listed("layer_types"):
            return kinds[: self.layers].count("sliding_attention")
        if self.kind in _GEMMAS:
            every = 2 if self.kind == "gemma2" else self.size("sliding_window_pattern", 6)
            return self.layers - self.layers // every
        if self.kind not in _QWENS:
            return self.layers
        if not self.config.get("use_sliding_window"):
            return 0
        if self.kind.endswith("moe"):
            raise InputError("With use_sliding_window, add layer_types to say which layers slide.")
        return max(0, self.layers - self.size("max_window_layers", least=0))

    def attend(self, calls: int, window: int, **heads: int) -> None:
        if self.is_decode:  # The cache holds no key from before the window.
            lengths = {"seq_q": 1, "seq_kv": min(self.seq + 1, window or self.seq + 1)}
        else:
            lengths = {"seq_q": self.seq, "causal": 1, "window": window * (window < self.seq)}
        self.add(stated("attention", batch=self.batch, dtype=self.dtype, **heads | lengths), calls)

    def latent_attention(self) -> None:
        heads, latent = self.share("num_attention_heads"), self.size("kv_lora_rank")
        plain, rope, v = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        layers, bias = self.layers, self.config.get("attention_bias")
        # null means no such projection, while a missing key stands for the model class's default.
        if rank := self.size("q_lora_rank", 0 if "q_lora_rank" in self.config else None, least=0):
            self.linear(rank, self.hidden, layers, bias)
        self.linear(heads * (plain + rope), rank or self.hidden, layers)
        self.linear(latent + rope, self.hidden, layers, bias)
        if self.is_decode:
            self.tally.assume(
                "Decode is in the absorbed form, as serving engines run it: two batched GEMMs "
                "around attention over the latent cache."
            )
            self.linear(latent, plain, layers, batch=heads, trans_b=0, dtype=self.dtype)
            problem = stated(
                "mla_decode",
                **{"batch": self.batch, "heads_q": heads, "seq_kv": self.seq + 1},
                **{"latent_dim": latent, "rope_dim": rope, "head_dim_qk": plain + rope},
                dtype=self.dtype,
            )
            self.add(problem, layers)
            self.linear(v, latent, layers, batch=heads, dtype=self.dtype)
        else:
            self.linear(heads * (plain + v), latent, layers)
            self.attend(layers, 0, heads_q=heads, head_dim_qk=plain + rope, head_dim_v=v)
        self.linear(self.hidden, heads * v, layers, bias)

    def mlp(self, width: int, calls: int) -> None:
        bias = self.config.get("mlp_bias")
        for n in [2 * width] if self.kind == "phi3" else [width, width]:
            self.linear(n, self.hidden, calls, bias)
        self.linear(self.hidden, width, calls, bias)

    def sparse_layers(self) -> int:
        if self.kind in _DEEPSEEKS:
            first, every = (
                self.size("first_k_dense_replace", least=0),
                self.size("moe_layer_freq", 1),
            )
            return sum(layer % every == 0 for layer in range(first, self.layers))
        if self.kind.endswith("moe"):
            dense, every = self.listed("mlp_only_layers"), self.size("decoder_sparse_step", 1)
            return sum(layer not in dense for layer in range(every - 1, self.layers, every))
        return self.layers * (self.kind == "mixtral")

    def experts(self, calls: int) -> None:
        keys = ("n_routed_experts", "num_experts", "num_local_experts")
        count = self.size(next(filter(self.config.get, keys), keys[-1]))
        if (chosen := self.size("num_experts_per_tok")) > count:
            raise InputError(f"num_experts_per_tok is {chosen}, but there are {count} experts.")
        router = "f32" if self.kind in _DEEPSEEKS else self.dtype
        self.linear(count, self.hidden, calls, dtype=router)
        width = self.share(f"{'moe_' * (self.kind != 'mixtral')}intermediate_size")
        params = {"m": self.tokens * chosen, "experts": count, "dtype": self.dtype}
        params |= {
            "in_dtype": self.quantized.get("dtype"),
            "scaling": self.quantized.get("scaling"),
        }
        for n, k in ((2 * width, self.hidden), (self.hidden, width)):
            self.add(stated("grouped_gemm", n=n, k=k, **params), calls)
        self.tally.assume("Tokens are assumed to be split evenly among the experts.")
        if self.kind == "qwen2_moe":
            self.mlp(self.share("shared_expert_intermediate_size"), calls)
            self.linear(1, self.hidden, calls, dtype=self.dtype)
        elif shared := self.size("n_shared_experts", 0, least=0):
            self.mlp(self.share("moe_intermediate_size", shared), calls)
