"""The check passes a right kernel in every type, and catches the usual ways to be wrong."""

import random

import pytest
import torch
from torch.nn import functional

from kernwatch.ops import checking, parse_problem
from kernwatch.ops.checking import torch_dtype
from kernwatch.runner.measure.check import Checker


def gemm(problem, a, b):
    return (a.mT if problem.trans_a else a) @ (b.mT if problem.trans_b else b)


def conv(problem, image, filters):
    if problem.channels_last:
        image, filters = image.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1)
    result = functional.conv2d(image, filters, stride=problem.stride, padding=problem.pad)
    return result.permute(0, 2, 3, 1) if problem.channels_last else result


def attention(problem, q, k, v, diagonal=None):
    k, v = (t.repeat_interleave(problem.heads_q // problem.heads_kv, dim=1) for t in (k, v))
    scores = q @ k.mT * problem.scale
    if problem.causal:
        diagonal = problem.seq_kv - problem.seq_q if diagonal is None else diagonal
        scores = scores.masked_fill(torch.ones_like(scores).tril(diagonal) == 0, -torch.inf)
    return scores.softmax(-1) @ v


RIGHT = {"gemm": gemm, "conv": conv, "attention": attention}


def verdict(problem_id, kernel=None):
    problem = parse_problem(problem_id)
    checker = Checker(problem, "cpu", seed=1)
    wide = torch.float64 if problem.dtype == "i8" else torch.float32
    output = (kernel or RIGHT[problem.op])(problem, *(tensor.to(wide) for tensor in checker.inputs))
    output = output.long() if problem.dtype == "i8" else output
    checker.record(output.to(torch_dtype(problem.output.dtype)))
    return checker.verdict()


TYPES = ["f32-f32-f32", "f16-f32-f16", "bf16-f32-bf16", "i8-i32-i8", "f8E4M3FNUZ-f32-f16"]


@pytest.mark.parametrize(
    "problem",
    [
        *(f"gemm-b2-33x17x4096-tn-{types}" for types in TYPES),
        "gemm-16x16x512-nt-f8E4M3FN-f32-f8E4M3FN",
        "conv-2x9x11x8-3x2x4-s2p1-nhwc-f16-f32",
        "conv-2x9x11x8-3x2x4-s1p2-nchw-i8-i32",
        "attention-b2-h4x2-s5x40-d16x8-causal-bf16",
        "attention-b1-h2x2-s40x5-d16x16-causal-f32",
        "attention-b1-h1x1-s32x32-d16x16-f8E4M3FN",
    ],
)
def test_a_right_kernel_passes(problem):
    assert verdict(problem).reason is None


@pytest.mark.parametrize("types", TYPES)
def test_a_dropped_k_tile_is_caught_even_in_a_very_long_sum(types):
    def drops(problem, a, b):
        return a[..., :-16] @ b[:, :-16]

    assert "values are off" in verdict(f"gemm-32x32x65536-nn-{types}", drops).reason


@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        ("gemm-64x64x64-nt-f16-f32-f16", lambda p, a, b: a @ b),
        ("gemm-64x64x64-nn-f32-f32-f32", lambda p, a, b: a.half().float() @ b.half().float()),
        ("conv-1x9x9x8-3x3x4-s1p1-nhwc-f16-f32", lambda p, x, w: conv(p, x, w.transpose(0, 1))),
        ("attention-b1-h2x2-s64x64-d16x16-causal-bf16", lambda p, *x: attention(p, *x, 64)),
        ("attention-b1-h2x2-s64x64-d16x16-causal-f8E4M3FN", lambda p, *x: attention(p, *x, 64)),
        ("attention-b1-h2x2-s8x64-d16x16-causal-f16", lambda p, *x: attention(p, *x, 0)),
        (
            "attention-b1-h1x1-s32x8192-d64x64-bf16",
            lambda p, q, k, v: attention(p, q, k[:, :, :-32], v[:, :, :-32]),
        ),
        ("attention-b1-h4x2-s8x8-d16x16-f16", lambda p, q, k, v: attention(p, q, k.flip(1), v)),
    ],
    ids=[
        "swapped transpose",
        "lower precision",
        "swapped filter axes",
        "missing mask",
        "missing fp8 mask",
        "top-left mask",
        "dropped key tile",
        "wrong group",
    ],
)
def test_a_wrong_kernel_is_caught(problem, kernel):
    assert "values are off" in verdict(problem, kernel).reason


IN_MANY_BLOCKS = [
    "gemm-b5-70x90x130-tn-bf16-f32-bf16",
    "gemm-3x700x40-nt-i8-i32-i32",
    "gemm-b40-4x6x300-nn-f8E4M3FN-f32-f16",
    "conv-3x19x23x6-3x2x10-s2p1-nhwc-f16-f32",
    "conv-3x19x23x6-1x1x10-s1p0-nchw-bf16-f32",
    "attention-b2-h4x2-s50x70-d16x8-causal-f16",
    "attention-b2-h2x2-s50x50-d8x16-f32",
    "attention-b30-h4x1-s1x6-d4x4-causal-bf16",
]


@pytest.mark.parametrize("problem_id", IN_MANY_BLOCKS)
def test_one_wrong_value_is_found_wherever_it_is(problem_id, monkeypatch):
    monkeypatch.setattr(checking, "CHUNK", 1000)
    assert verdict(problem_id).reason is None
    shape, chooser = parse_problem(problem_id).output.shape, random.Random(0)
    places = [[0] * len(shape), [size - 1 for size in shape]]
    for place in places + [[chooser.randrange(size) for size in shape] for _ in range(6)]:

        def spoils(problem, *inputs, place=place):
            output = RIGHT[problem.op](problem, *inputs)
            output[tuple(place)] += output.std()
            return output

        reason = verdict(problem_id, spoils).reason
        assert reason.startswith("1 of ") and f" at {place} " in reason


@pytest.mark.parametrize(
    ("problem_id", "tile"),
    [
        ("gemm-4200x4200x32-nt-bf16-f32-bf16", (0, slice(4081, 4113), slice(2001, 2033))),
        ("conv-20x64x64x8-3x3x64-s1p1-nchw-f16-f32", (11, slice(7, 39), 40, slice(20, 52))),
        ("attention-b10-h4x4-s700x700-d32x32-causal-bf16", (6, 1, slice(333, 365))),
    ],
)
def test_one_tile_of_a_large_output_is_caught(problem_id, tile):
    def skips(problem, *inputs):
        output = RIGHT[problem.op](problem, *inputs)
        output[tile] = 0
        return output

    assert "values are off" in verdict(problem_id, skips).reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_split_k_may_add_up_in_a_16_bit_output_but_a_whole_long_sum_may_not(dtype):
    def in_parts(count):
        def kernel(problem, a, b):
            parts = zip(a.chunk(count, 2), b.chunk(count, 1), strict=True)
            return sum((left @ right).to(dtype) for left, right in parts)

        return kernel

    name = "f16" if dtype == torch.float16 else "bf16"
    problem = f"gemm-32x512x7168-nn-{name}-f32-{name}"
    assert verdict(problem, in_parts(16)).reason is None
    assert "values are off" in verdict(problem, in_parts(7168 // 16)).reason


@pytest.mark.parametrize(
    "problem_id",
    [
        "gemm-16x16x512-nt-f8E4M3FNUZ-f32-f8E4M3FNUZ",
        "gemm-16x16x512-nt-f8E5M2-f32-bf16",
        "conv-1x9x9x64-3x3x4-s1p1-nhwc-i8-i32",
        "attention-b1-h2x2-s40x5-d16x16-causal-f8E4M3FN",
    ],
)
def test_negating_an_input_between_calls_keeps_a_right_kernel_right(problem_id):
    problem = parse_problem(problem_id)
    checker = Checker(problem, "cpu", seed=1)
    for _ in range(4):
        output = RIGHT[problem.op](problem, *(tensor.double() for tensor in checker.inputs))
        checker.record(output.to(torch_dtype(problem.output.dtype)))
        assert checker.verdict().reason is None
    checker.record(output.to(torch_dtype(problem.output.dtype)))
    assert "values are off" in checker.verdict().reason


def test_one_nan_is_caught_wherever_it_is():
    def poisons(problem, a, b):
        output = a @ b
        output[0, 12345, 3] = torch.nan
        return output

    assert "NaN" in verdict("gemm-20000x16x16-nn-f32-f32-f32", poisons).reason


def test_inputs_are_random_and_follow_their_seed():
    problem = parse_problem("gemm-64x64x64-nn-f16-f32-f16")
    first, again, other = (problem.make_inputs("cpu", seed)[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert 0.9 < first.float().std() < 1.1
