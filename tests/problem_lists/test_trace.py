"""Profiler traces: real ones from the CPU, and made-up ones with a GPU's events."""

import gzip
import json
import random

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists import chunks

BF16, FP8 = "c10::BFloat16", "c10::Float8_e4m3fn"
MM = "gemm-8x32x16-nt-bf16-f32-bf16"


@pytest.fixture
def traced(tmp_path):
    def traced(step, record_shapes=True):
        with torch.profiler.profile(record_shapes=record_shapes) as profile:
            step()
        profile.export_chrome_trace(str(tmp_path / "trace"))
        return (tmp_path / "trace").read_bytes()

    return traced


def ones(*shape, **options):
    return torch.ones(shape, requires_grad=True, **options)


def test_products_count_once_with_their_transposes(traced, calls):
    def step():
        functional.linear(ones(2, 4, 16), ones(32, 16), ones(32)).sum().mul(1)
        (ones(8, 16) @ ones(32, 16).T).backward(torch.ones(8, 32))
        torch.baddbmm(ones(3, 40, 50), ones(3, 40, 60), ones(3, 60, 50))
        torch.addmm(ones(4, 5), ones(4, 6), ones(6, 5))
        torch._int_mm(torch.ones(32, 8, dtype=torch.int8), torch.ones(8, 16, dtype=torch.int8))
        torch.mm(torch.ones(2, 3), torch.ones(3, 7), out=torch.empty(2, 7))

    assert calls(traced(step)) == {
        "fused_gemm-8x32x16-nt-none-f32": 1,
        "gemm-8x32x16-nt-f32-f32-f32": 1,
        "gemm-32x16x8-tn-f32-f32-f32": 1,
        "gemm-8x16x32-nn-f32-f32-f32": 1,
        "gemm-b3-40x50x60-nn-f32-f32-f32": 1,
        "gemm-4x5x6-nn-f32-f32-f32": 1,
        "gemm-32x16x8-nn-i8-i32-i32": 1,
        "gemm-2x7x3-nn-f32-f32-f32": 1,
    }


def test_autocast_gives_the_type_that_ran(traced, calls):
    def step():
        with torch.autocast("cpu", torch.bfloat16):
            torch.mm(ones(8, 16), ones(32, 16).T)

    assert calls(traced(step)) == {MM: 1}


def test_scaled_and_grouped_products(traced, calls):
    a, b = (torch.ones(rows, 64).to(torch.float8_e4m3fn) for rows in (16, 32))
    x, weights = torch.ones(16, 64).bfloat16(), torch.ones(2, 32, 64).bfloat16()
    one, bias = torch.ones(()), torch.ones(32).bfloat16()

    def step():
        torch._scaled_mm(a, b.T, one, one, bias, out_dtype=torch.bfloat16)
        torch._scaled_mm(a, b.T, torch.ones(16, 1), torch.ones(1, 32), out_dtype=torch.float16)
        torch._grouped_mm(x, weights.mT, torch.tensor([8, 16], dtype=torch.int32))

    assert calls(traced(step)) == {
        "scaled_gemm-16x32x64-tensor-f8E4M3FN-bf16-bias=1": 1,
        "scaled_gemm-16x32x64-row-f8E4M3FN-f16": 1,
        "grouped_gemm-e2-16x32x64-even-bf16": 1,
    }


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolution_has_the_shapes_that_torch_gave(rank, transposed, traced, read):
    kind = getattr(torch.nn, f"Conv{'Transpose' * transposed}{rank}d")
    extra = {"output_padding": 1} if transposed else {}
    layer = kind(4, 6, 3, stride=2, padding=1, dilation=2, groups=2, **extra)
    x = ones(2, 4, *(9, 10, 11)[:rank])
    rows = read(traced(lambda: layer(x).sum().backward())).rows
    tensors = (layer(x), layer.weight, x) if transposed else (x, layer.weight, layer(x))
    assert len({row.problem.op for row in rows}) == len(rows) == 3
    assert rows[0].problem.op == ("conv_backward_data" if transposed else "conv")
    for role, tensor in enumerate(tensors):
        shape = tuple((tensor.unsqueeze(2) if rank == 1 else tensor).shape)
        assert {row.problem.torch_shape(role) for row in rows} == {shape}


def test_channels_last_and_only_the_gradients_that_were_computed(traced, calls):
    x = torch.ones(2, 4, 9, 9).to(memory_format=torch.channels_last)
    trace = traced(lambda: functional.conv2d(x, ones(6, 4, 1, 1)).sum().backward())
    stem = "2x9x9x4-1x1x6-s1p0-nhwc-f32-f32-layout=nhwc_fhwc"
    assert calls(trace) == {f"conv-{stem}": 1, f"conv_backward_weights-{stem}": 1}


def test_attention_in_both_directions_and_on_the_math_path(traced, calls):
    def attend():
        q, k = ones(2, 4, 16, 8), ones(2, 2, 16, 8)
        return functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    stem = "b2-h4x2-s16x16-d8x8-causal-f32"
    both = {f"attention-{stem}": 1, f"attention_backward-{stem}": 1}
    assert calls(traced(lambda: attend().sum().backward())) == both
    with sdpa_kernel(SDPBackend.MATH):
        assert calls(traced(attend)) == {f"attention-{stem}": 1}


def test_a_trace_without_shapes_names_the_option(traced, read):
    with pytest.raises(InputError, match="record_shapes=True"):
        read(traced(lambda: ones(2, 2) @ ones(2, 2), record_shapes=False))


def test_what_has_no_problem_is_counted(traced, read):
    wide = ones(2, 2, dtype=torch.float64)
    listed = read(traced(lambda: [wide @ wide, wide @ wide, ones(2, 2) @ ones(2, 2)]))
    assert listed.notes == ("Skipped 2 calls: aten::mm: no problem has the type double.",)
    assert (len(listed.rows), listed.device_share) == (1, None)


def event(name, ts, dur, own_id=0, cat="cpu_op", tid=1, **args):
    args = {"External id": own_id} | {key.replace("_", " "): value for key, value in args.items()}
    return {"ph": "X", "cat": cat, "name": name, "tid": tid, "ts": ts, "dur": dur, "args": args}


def mm(ts, own_id, tid=1):
    inputs = {"Input_Dims": [[8, 16], [16, 32]], "Input_Strides": [[16, 1], [1, 16]]}
    return event("aten::mm", ts, 10, own_id, tid=tid, Input_type=[BF16] * 2, **inputs)


def gpu_trace():
    events = [
        event("ProfilerStep#1", 0, 14, 1, "user_annotation"),
        event("ProfilerStep#1", 0, 50, 1, "gpu_user_annotation"),
        event("ProfilerStep#2", 14, 50, 2, "user_annotation"),
        event("ProfilerStep#3", 900, 1, 99, "user_annotation"),
        mm(10, 3),
        event("aten::copy_", 11, 2, 4),
        event("aten::mul", 12, 2, 5, tid=2),
        mm(15, 6, tid=2),
        event("hipLaunchKernel", 16, 1, 0, "cuda_runtime", tid=2, correlation=3),
        event('gemm}, {"x', 60, 40, 3, "kernel", nested=[{"a": 1}, {"b": 2}]),
        event("Memcpy", 60, 10, 4, "gpu_memcpy", rate=float("inf")),
        event("mul", 60, 25, 5, "kernel"),
        event("gemm", 60, 20, 0, "kernel", correlation=3),
        event("stray", 60, 5, 0, "kernel"),
    ]
    random.Random(0).shuffle(events)
    return {"devices": [{"id": 0}, {"id": 1}], "traceEvents": events, "more": [{"a": 1}, {"b": 2}]}


SAVES = {
    "one line": json.dumps,
    "indented": lambda trace: json.dumps(trace, indent=2).replace("\n", "\r\n"),
    "gzip": lambda trace: gzip.compress(json.dumps(trace).encode()),
    "BOM": lambda trace: json.dumps(trace).encode("utf-8-sig"),
    "UTF-16": lambda trace: json.dumps(trace).encode("utf-16"),
    "a bare list": lambda trace: json.dumps(trace["traceEvents"]),
    "Latin-1": lambda trace: json.dumps(trace).replace("stray", "stré").encode("latin-1"),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_device_time_goes_to_the_operator_that_launched_it(save, read, monkeypatch):
    for size in (*range(200, 500, 7), 1 << 20):
        monkeypatch.setattr(chunks, "CHUNK_BYTES", size)
        listed = read(save(gpu_trace()))
        ((problem, _, _, count, _),) = listed.rows
        assert (problem.id, count, listed.steps, listed.device_share) == (MM, 2, 2, 0.7)
        assert listed.device_us == {problem: 70}
        assert "aten::mul 25.0%, kernels outside any operator 5.0%" in listed.notes[0]


GPU_ATTENTIONS = ["flash", "efficient", "cudnn"]


@pytest.mark.parametrize("direction", ["", "_backward"])
@pytest.mark.parametrize("kernel", GPU_ATTENTIONS)
def test_a_gpus_attention_is_read_by_torchs_schema(kernel, direction, read):
    name = f"_scaled_dot_product_{kernel}_attention{direction}"
    arguments = getattr(torch.ops.aten, name).default._schema.arguments
    dims = {"query": [2, 8, 64, 32], "key": [2, 2, 64, 32], "value": [2, 2, 64, 16]}
    values = {"is_causal": "True", "dropout_p": "0."}
    call = event(
        *(f"aten::{name}", 0, 1),
        Input_Dims=[dims.get(own.name, []) for own in arguments],
        Input_type=[BF16 if "Tensor" in str(own.type) else "Scalar" for own in arguments],
        Concrete_Inputs=[values.get(own.name, "x") for own in arguments],
    )
    listed = read(json.dumps({"traceEvents": [call]}))
    assert listed.rows[0].problem.id == f"attention{direction}-b2-h8x2-s64x64-d32x16-causal-bf16"
    assert listed.notes == ()


@pytest.mark.parametrize(
    ("scales", "kind", "scaling"),
    [([[256, 4], [4, 2]], "float", "block"), ([[4096], [4096]], "c10::Float8_e8m0fnu", "mx")],
)
def test_scaling_comes_from_the_scales(scales, kind, scaling, calls):
    call = event(
        *("aten::_scaled_mm", 0, 1),
        Input_Dims=[[256, 512], [512, 256], *scales, [], [], [], []],
        Input_Strides=[[512, 1], [1, 512]],
        Input_type=[FP8, FP8, kind, kind, "", "", "Scalar", "Scalar"],
        Concrete_Inputs=[*[""] * 6, "15", "False"],
    )
    listed = calls(json.dumps({"traceEvents": [call]}))
    assert listed == {f"scaled_gemm-256x256x512-{scaling}-f8E4M3FN-bf16": 1}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-200], "cut short"),
        (lambda text: text.replace('"dur": 25', '"dur" 25'), "not valid JSON near"),
        (lambda text: text.replace('"dur": 25', '"dur": []'), "not as torch.profiler writes"),
        (lambda text: gzip.compress(text.encode())[:-20], "damaged gzip"),
    ],
)
def test_a_damaged_trace_is_refused(damage, words, read):
    with pytest.raises(InputError, match=f"file.*{words}"):
        read(damage(json.dumps(gpu_trace())))


@pytest.mark.parametrize("save", [str.encode, lambda text: gzip.compress(text.encode())])
def test_the_size_limit_holds_for_the_unpacked_file(save, read, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_STREAMED_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(save(json.dumps(gpu_trace())))


def test_a_step_is_only_for_a_config(read):
    with pytest.raises(InputError, match="Leave out --tp"):
        read(json.dumps(gpu_trace()), tp=2)
