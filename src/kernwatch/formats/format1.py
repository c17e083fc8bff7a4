"""What format 1 left implicit, for reading its run files, exports and stores."""

from dataclasses import replace

from kernwatch.model.dtypes import FP8
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Measurement, Run
from kernwatch.ops import parse_problem

# It knew these ops, and had a column for each parameter.
PARAMS = {
    "gemm": ("batch", "m", "n", "k", "trans_a", "trans_b", "dtype", "acc_dtype", "out_dtype"),
    "conv": (
        *("n", "h_in", "w_in", "c", "kh", "kw", "f", "stride", "pad", "layout"),
        *("dtype", "out_dtype"),
    ),
    "attention": (
        *("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "head_dim_qk", "head_dim_v"),
        *("causal", "dtype"),
    ),
}
COLUMNS = tuple(dict.fromkeys(name for names in PARAMS.values() for name in names))
TEXT_COLUMNS = ("layout", "dtype", "acc_dtype", "out_dtype")

# Any other backend's hash was made of names and versions, which an edit can leave as they are.
HASH_KINDS = {
    **dict.fromkeys(("iree", "triton", "wave"), "binary"),
    **dict.fromkeys(("torch", "rocblas", "hipblaslt", "cublas", "cublaslt"), "library"),
}


def fits_columns(problem: ProblemRecord) -> bool:
    """Whether format 1's columns say all of it. An id names any later parameter that is set."""
    is_built_in = problem.op in PARAMS and problem.family == problem.op
    return is_built_in and "=" not in problem.id


def code_hash_kind(result: Measurement) -> str | None:
    """A hash that came with a build, or with another tool's times, is its binary's."""
    if result.code_hash is None:
        return None
    clock = result.clock or ""
    if result.artifact is not None or clock == "imported" or clock.startswith("iree-"):
        return "binary"
    return HASH_KINDS.get(result.backend)


# Format 1's release pinned torch attention on NVIDIA to one kernel, and called it `default`. Its
# results are renamed as they are read, and in a store as it is upgraded. Where nothing else marks
# later results, as in an export's row, they have `naming` 2.

NAMING_KEY, NAMING = "naming", 2
PINNED = FLASH, EFFICIENT = "sdpa=flash", "sdpa=efficient"


def true_variant(problem_id: str) -> str:
    """What that release ran as torch's `default`. It ran no fp8 attention."""
    problem = parse_problem(problem_id).record()
    if problem.op != "attention" or problem.dtype in FP8:
        return DEFAULT_VARIANT
    qk, v = int(problem.params["head_dim_qk"]), int(problem.params["head_dim_v"])
    return FLASH if problem.dtype != "f32" and qk == v <= 256 else EFFICIENT


def with_true_variant(result: Measurement, run: Run) -> Measurement:
    """For a result of that release."""
    on_nvidia = run.kind == "measured" and (run.target or "").startswith("sm_")
    if on_nvidia and (result.backend, result.variant) == ("torch", DEFAULT_VARIANT):
        return replace(result, variant=true_variant(result.problem))
    return result


def variant_in_alert_id(variant: str) -> str:
    """So that the same run files give the same ids as in that release, which decisions name."""
    return DEFAULT_VARIANT if variant in PINNED else variant
