"""RMSNorm as `torch.compile` makes it, and as torch runs it operator by operator."""

import torch

SHAPES = [{"tokens": 16, "hidden": 4096}, {"tokens": 2048, "hidden": 4096}]


def inputs(tokens, hidden):
    return [torch.randn(size, dtype=torch.bfloat16) for size in ((tokens, hidden), (hidden,))]


def reference(x, weight):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), 1e-6)


def run_eager(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


run = torch.compile(run_eager)
