"""Attention as the textbook has it, for the tests of the attention ops."""

import torch

from kernwatch.ops.checking import as_tensors, torch_dtype


def visible(problem, window=0):
    behind = torch.arange(problem.seq_kv - problem.seq_q, problem.seq_kv)[:, None]
    behind = behind - torch.arange(problem.seq_kv)
    return ((behind >= 0) | (not problem.causal)) & ((behind < window) | (not window))


def attend(q, k, v, mask=None, scale=None):
    """In f64, on batch × heads × length × head size."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v


def check(problem, inputs, outputs):
    dtype = torch_dtype(problem.dtype)
    return problem.check(inputs, [x.to(dtype).contiguous()[None] for x in as_tensors(outputs)])
