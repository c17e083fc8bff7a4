"""What format 1 left unsaid, for reading its run files, exports and stores."""

from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Measurement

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
    """Whether format 1's columns say all of it."""
    return problem.op in PARAMS and problem.params.keys() == set(PARAMS[problem.op])


def code_hash_kind(result: Measurement) -> str | None:
    """A hash that came with a build, or with another tool's times, is its binary's."""
    if result.code_hash is None:
        return None
    clock = result.clock or ""
    if result.artifact is not None or clock == "imported" or clock.startswith("iree-"):
        return "binary"
    return HASH_KINDS.get(result.backend)
