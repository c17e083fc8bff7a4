"""Each op's launches. A module here that has a tuple `PLANNERS` gives Triton those ops."""

from kernwatch.backends.base import declared_in
from kernwatch.backends.triton import tuning
from kernwatch.backends.triton.plan import TYPES, Planner, TritonPlan
from kernwatch.model.device import missing_type, vendor_of
from kernwatch.model.kernel import Kernel
from kernwatch.ops import Unsupported

BY_OP: dict[str, Planner] = {own.op: own for own in declared_in(__name__, "PLANNERS")}


def make_plan(kernel: Kernel, target: str) -> TritonPlan:
    problem = kernel.problem
    if target == "cpu":
        raise Unsupported("triton runs on NVIDIA and AMD GPUs only")
    if problem.op not in BY_OP:
        raise Unsupported(f"triton has no {problem.op}")
    for _, dtype in (*problem.inputs, *problem.outputs):
        if dtype not in TYPES:
            raise Unsupported(f"triton has no {dtype}")
        if reason := missing_type(dtype, target):
            raise Unsupported(reason)
    plan = BY_OP[problem.op].plan(problem, kernel.params, target)
    for step in plan.steps:
        # CUDA counts a grid in programs, HIP in threads.
        threads = step.options["num_warps"] * tuning.warp_size(target)
        if step.programs >= (2**32 // threads if vendor_of(target) == "amd" else 2**31):
            raise Unsupported(f"{step.programs:,} tiles are too many for one launch")
    return plan
