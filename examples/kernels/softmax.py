"""A Triton softmax in two variants: `default` holds a row at once, and `online` walks along it."""

import torch
import triton
import triton.language as tl

SHAPES = [
    {"rows": 4096, "cols": 1024},
    {"rows": 16384, "cols": 4096},
    {"rows": 64, "cols": 32768},
]


def inputs(rows, cols):
    return [torch.randn(rows, cols, dtype=torch.float16)]


def reference(x):
    return torch.softmax(x.float(), -1)


def flops(rows, cols):
    return 5 * rows * cols


@triton.jit
def whole_row(x, out, cols, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    start = tl.program_id(0).to(tl.int64) * cols
    row = tl.load(x + start + at, at < cols, -float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + start + at, powers / tl.sum(powers), at < cols)


@triton.jit
def two_passes(x, out, cols, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * cols
    highest, total = -float("inf"), 0.0
    for first in range(0, cols, BLOCK):
        at = first + tl.arange(0, BLOCK)
        part = tl.load(x + start + at, at < cols, -float("inf")).to(tl.float32)
        higher = tl.maximum(highest, tl.max(part))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(part - higher))
        highest = higher
    for first in range(0, cols, BLOCK):
        at = first + tl.arange(0, BLOCK)
        part = tl.load(x + start + at, at < cols).to(tl.float32)
        tl.store(out + start + at, tl.exp(part - highest) / total, at < cols)


def run(x):
    (rows, cols), out = x.shape, torch.empty_like(x)
    whole_row[(rows,)](
        x, out, cols, triton.next_power_of_2(cols), num_warps=4 if cols <= 4096 else 16
    )
    return out


def run_online(x):
    (rows, cols), out = x.shape, torch.empty_like(x)
    two_passes[(rows,)](x, out, cols, BLOCK=1024)
    return out
