"""The harness's verdict on what a function, torch or IREE makes of a problem's inputs."""

from kernwatch.backends import Kernel
from kernwatch.backends.iree import IreeBackend
from kernwatch.model.device import Card
from kernwatch.ops import parse_problem
from kernwatch.ops.checking import torch_dtype
from kernwatch.runner.build.pool import why_unsupported
from kernwatch.runner.measure.check import Checker

CPU = Card("cpu", "cpu", compute_units=1)
# With CPU tensors, it makes an op take the path that it takes on a GPU.
HOPPER = Card("H100-SXM", "sm_90")
IREE = IreeBackend()


def _reason(checker, call):
    for _ in range(2):  # The second has an input negated.
        checker.record(call())
    return checker.verdict().reason


def fault_of(problem_id, compute, seed=1):
    """`compute` takes the problem and its inputs. None if its result is right."""
    problem = parse_problem(problem_id)
    checker, dtype = Checker(problem, "cpu", seed), torch_dtype(problem.output.dtype)
    return _reason(checker, lambda: compute(problem, *checker.inputs).to(dtype))


def torch_fault(problem_id, card=CPU):
    problem = parse_problem(problem_id)
    checker = Checker(problem, "cpu", seed=1)
    launch = problem.torch_call(checker.inputs, card)
    return _reason(checker, lambda: launch.output(launch.call()))


def iree_fault(problem_id, folder, variant="default"):
    kernel = Kernel(parse_problem(problem_id), "iree", variant)
    _build(kernel, "cpu", folder)
    checker = Checker(kernel.problem, "cpu", seed=1)
    launch = IREE.load(kernel, checker.inputs, CPU, folder)
    return _reason(checker, lambda: launch.output(launch.call()))


def iree_statistics(problem_id, target, folder):
    return _build(Kernel(parse_problem(problem_id), "iree"), target, folder).stats


def _build(kernel, target, folder):
    assert why_unsupported(kernel, target) is None
    return IREE.compile(kernel, IREE.source(kernel, target), target, folder)
