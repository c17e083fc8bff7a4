"""Attention as the textbook has it, for the tests of the attention ops."""

import torch

from kernwatch.backends.iree import IreeBackend
from kernwatch.backends.torch import TorchBackend
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.ops import parse_problem
from kernwatch.ops.checking import as_tensors, torch_dtype
from kernwatch.runner.measure.check import Checker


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


def verdict_on_cpu(problem_id, name, folder):
    """Of two real calls, the second with an input negated."""
    kernel = Kernel(parse_problem(problem_id), name)
    backend = {"iree": IreeBackend, "torch": TorchBackend}[name]()
    if not backend.is_library:
        backend.compile(kernel, backend.source(kernel, "cpu"), "cpu", folder)
    checker = Checker(kernel.problem, "cpu", seed=1)
    launch = backend.load(kernel, checker.inputs, Card("cpu", "cpu"), folder)
    for _ in range(2):
        checker.record(launch.output(launch.call()))
    return checker.verdict()
