"""The harness's verdict on what a function, torch or IREE makes of a problem's inputs."""

from kernwatch.backends import Kernel
from kernwatch.backends.iree import IreeBackend
from kernwatch.model.device import Card
from kernwatch.ops import parse_problem
from kernwatch.ops.checking import torch_dtype
from kernwatch.runner.measure import host
from kernwatch.runner.measure.check import Checker

# With CPU tensors, it makes an op take the path that it takes on a GPU.
HOPPER = Card("H100-SXM", "sm_90")


def _reason(checker, call):
    for _ in range(2):  # The second has an input negated.
        checker.record(call())
    return checker.verdict().reason


def fault_of(problem_id, compute, seed=1):
    """`compute` takes the problem and its inputs. None if its result is right."""
    problem = parse_problem(problem_id)
    checker, dtype = Checker(problem, "cpu", seed), torch_dtype(problem.output.dtype)
    return _reason(checker, lambda: compute(problem, *checker.inputs).to(dtype))


def torch_fault(problem_id, card):
    problem = parse_problem(problem_id)
    checker = Checker(problem, "cpu", seed=1)
    return _reason(checker, problem.torch_call(checker.inputs, card).call)


def iree_fault(problem_id, folder, variant="default"):
    backend, kernel = IreeBackend(), Kernel(parse_problem(problem_id), "iree", variant)
    backend.compile(kernel, backend.source(kernel, "cpu"), "cpu", folder)
    checker = Checker(kernel.problem, "cpu", seed=1)
    launch = backend.load(kernel, checker.inputs, host.cpu_card(), folder)
    return _reason(checker, lambda: launch.output(launch.call()))


def iree_statistics(problem_id, target, folder):
    backend, kernel = IreeBackend(), Kernel(parse_problem(problem_id), "iree")
    return backend.compile(kernel, backend.source(kernel, target), target, folder).stats
