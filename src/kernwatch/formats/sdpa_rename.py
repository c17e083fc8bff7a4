"""Giving the first release's torch attention on NVIDIA the name of the kernel that it ran.

That release pinned one kernel and called it `default`. Its results are renamed as they are read,
and in a store as it is upgraded. Where nothing else tells later results from those, as in an
export's row or the logbook's alerts, they say `naming` 2.
"""

from dataclasses import replace

from kernwatch.model.dtypes import FP8
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.run import Measurement, Run
from kernwatch.ops import parse_problem

KEY, NAMING = "naming", 2
PINNED = FLASH, EFFICIENT = "sdpa=flash", "sdpa=efficient"


def true_variant(problem_id: str) -> str:
    """What that release ran as torch's `default`. It ran no fp8 attention."""
    problem = parse_problem(problem_id).record()
    if problem.op != "attention" or problem.dtype in FP8:
        return DEFAULT_VARIANT
    qk, v = int(problem.params["head_dim_qk"]), int(problem.params["head_dim_v"])
    return FLASH if problem.dtype != "f32" and qk == v <= 256 else EFFICIENT


def renamed(result: Measurement, run: Run) -> Measurement:
    """For a result of that release."""
    on_nvidia = run.kind == "measured" and (run.target or "").startswith("sm_")
    if on_nvidia and (result.backend, result.variant) == ("torch", DEFAULT_VARIANT):
        return replace(result, variant=true_variant(result.problem))
    return result


def variant_in_alert_id(variant: str) -> str:
    """So that the same run files give the same ids as in that release, which decisions name."""
    return DEFAULT_VARIANT if variant in PINNED else variant
