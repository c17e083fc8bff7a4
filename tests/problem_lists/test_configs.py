"""Models' configs, and the built-in workloads."""

import json

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.built_in import built_in_names, read_built_in

LLAMA = {
    **{"model_type": "llama", "torch_dtype": "float16", "hidden_size": 256, "vocab_size": 1001},
    **{"intermediate_size": 768, "num_hidden_layers": 3, "num_attention_heads": 8},
    **{"num_key_value_heads": 2, "head_dim": None},
}
DEEPSEEK = {
    **{"model_type": "deepseek_v2", "q_lora_rank": None, "kv_lora_rank": 48, "v_head_dim": 20},
    **{"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "first_k_dense_replace": 1},
    **{"n_routed_experts": 6, "n_shared_experts": 2, "moe_intermediate_size": 40},
    "num_experts_per_tok": 2,
}


def config(**changes):
    return json.dumps(LLAMA | changes, indent=2)


def linear(m, n, k):
    return f"gemm-{m}x{n}x{k}-nt-f16-f32-f16"


def test_a_dense_model_in_both_phases(calls):
    assert calls(config(), phase="prefill", batch=2, seq=5) == {
        **{linear(10, 256, 256): 6, linear(10, 64, 256): 6, linear(10, 768, 256): 6},
        **{linear(10, 256, 768): 3, linear(2, 1001, 256): 1},
        "attention-b2-h8x2-s5x5-d32x32-causal-f16": 3,
    }
    assert calls(config().encode("utf-16"), seq=5, tp=4) == {
        **{linear(1, 64, 256): 3, linear(1, 32, 256): 6, linear(1, 256, 64): 3},
        **{linear(1, 192, 256): 6, linear(1, 256, 192): 3, linear(1, 251, 256): 1},
        "attention-b1-h2x1-s1x6-d32x32-f16": 3,
    }


def test_defaults_are_named(read):
    assert read(config(), batch=4).notes == ("Assumed --phase decode --seq 2048 --tp 1.",)


def test_a_nested_model_takes_the_outer_type(calls):
    nested = {
        "model_type": "llava",
        "dtype": "float16",
        "text_config": LLAMA | {"torch_dtype": None},
    }
    assert calls(json.dumps(nested)) == calls(config())


@pytest.mark.parametrize(
    ("changes", "some"),
    [
        ({"model_type": "qwen2"}, {"fused_gemm-9x64x256-nt-none-f16": 6, linear(9, 256, 256): 3}),
        ({"model_type": "qwen3", "head_dim": 48}, {linear(9, 384, 256): 3, linear(9, 256, 384): 3}),
        ({"model_type": "phi3"}, {linear(9, 384, 256): 3, linear(9, 1536, 256): 3}),
        (
            {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
            {"attention-b1-h8x2-s9x9-d32x32-causal-f16": 3},
        ),
        (
            {"model_type": "gemma2", "head_dim": 32, "sliding_window": 4},
            {"attention-b1-h8x2-s9x9-d32x32-causal-f16-window=4": 2},
        ),
        (
            {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
            {linear(9, 4, 256): 3, "grouped_gemm-e4-18x1536x256-even-f16": 3},
        ),
        (
            {"model_type": "qwen2_moe", "num_experts": 4, "num_experts_per_tok": 2}
            | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 72}
            | {"mlp_only_layers": [1]},
            {linear(9, 256, 768): 1, linear(9, 72, 256): 4, linear(9, 1, 256): 2},
        ),
        (
            DEEPSEEK,
            {linear(9, 56, 256): 3, linear(9, 352, 48): 3, linear(9, 80, 256): 4}
            | {"attention-b1-h8x8-s9x9-d32x20-causal-f16": 3, linear(9, 256, 768): 1}
            | {"grouped_gemm-e6-18x256x40-even-f16": 2},
        ),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            {"scaled_gemm-9x768x256-block-f8E4M3FN-f16": 6, linear(1, 1001, 256): 1},
        ),
    ],
)
def test_what_an_architecture_changes(changes, some, calls):
    assert calls(config(**changes), phase="prefill", seq=9).items() >= some.items()


def test_decode_sees_only_the_window_or_the_latent_cache(calls):
    windowed = calls(config(model_type="mistral", sliding_window=4), seq=9)
    assert windowed["attention-b1-h8x2-s1x4-d32x32-f16"] == 3
    absorbed = {
        "gemm-b4-1x48x24-nn-f16-f32-f16": 3,
        "mla_decode-b1-h4-s10-l48-r8-d32-f16": 3,
        "gemm-b4-1x20x48-nt-f16-f32-f16": 3,
    }
    assert calls(config(**DEEPSEEK), seq=9, tp=2).items() >= absorbed.items()


@pytest.mark.parametrize(
    ("text", "step", "words"),
    [
        (config(model_type="mamba"), {}, "'mamba' are not known"),
        (config(), {"tp": 3}, "--tp 3 does not divide num_attention_heads"),
        (config(num_attention_heads=12, num_key_value_heads=4), {"tp": 6}, "num_key_value_heads"),
        (config(), {"batch": 0}, "--batch must be at least 1"),
        (config(), {"phase": "train"}, "Unknown --phase"),
        (config(hidden_size="big"), {}, "hidden_size must be a whole number"),
        (config(vocab_size=None), {}, "vocab_size is missing"),
        (config(quantization_config={"quant_method": "awq"}), {}, "is awq"),
        (config(quantization_config=[1]), {}, "cannot be stated"),
        (config()[:-9], {}, "not valid JSON.*line"),
        ("m,n,k\n1,2,3", {"seq": 4}, "Leave out --seq"),
    ],
)
def test_what_cannot_be_stated_is_refused(text, step, words, read):
    with pytest.raises(InputError, match=f"file.*{words}"):
        read(text, **step)


@pytest.mark.parametrize("name", built_in_names())
def test_a_built_in_workload_can_be_measured_on_one_card(name):
    listed, unit = read_built_in(name)
    assert unit == {"decode": "token", "prefill": "prompt", "train": "step"}[name.split("-")[-1]]
    assert listed.counted
    for problem, *_ in listed.rows:
        assert problem.why_undefined() is None
        assert sum(spec.bytes for spec in problem.inputs) < 8e9


# Each model's published parameters that a token uses, less the embedding's; ResNet's multiply-adds.
@pytest.mark.parametrize(
    ("name", "times", "published"),
    [
        ("llama3-8b-decode", 1 / 8, 8.03e9 - 128256 * 4096),
        ("llama3-70b-decode", 8, 70.6e9 - 128256 * 8192),
        ("mixtral-decode", 1, 12.9e9 - 32000 * 4096),
        ("resnet50-train", 1 / 64 / 3, 4.09e9),
    ],
)
def test_a_built_in_workload_has_its_models_size(name, times, published):
    rows = [row for row in read_built_in(name)[0].rows if row.problem.family != "attention"]
    flops = sum(row.calls * row.problem.flops for row in rows)
    assert flops / 2 * times == pytest.approx(published, rel=0.015)
