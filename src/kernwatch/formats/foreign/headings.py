"""What the headings mean in a table that a person wrote."""

from itertools import permutations
from typing import NamedTuple

from kernwatch.formats.foreign.cells import backend_named
from kernwatch.formats.foreign.sheet import REMARKS
from kernwatch.formats.table import Columns


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _spelled(spellings: dict[str, str]) -> dict[str, str]:
    return {word: name for name, words in spellings.items() for word in (name, *words.split())}


_UNITS = _spelled(
    {
        "ns": "nsec nanoseconds",
        "us": "usec usecs microseconds",
        "ms": "msec milliseconds",
        "s": "sec secs seconds",
    }
)
_ALIASES = _spelled(
    {
        "batch": "b bs batch_size batch_count batches",
        "dtype": "precision type data_type datatype",
        "heads_q": "heads num_heads nheads n_heads",
        "heads_kv": "kv_heads num_kv_heads",
        "seq_q": "seq seq_len seqlen",
        "head_dim_qk": "head_dim headdim head_size",
        "causal": "is_causal",
        "backend": "provider library",
        "device": "gpu",
    }
)
# One cell with a GEMM's sizes, and their order.
SHAPES = {
    f"{start}{by.join(order)}": tuple(_ALIASES.get(size, size) for size in order)
    for start in ("", "shape_", "size_", "problem_size_")
    for by in ("_", "x", "_x_", "")
    for sizes in permutations("mnk")
    for order in (sizes, ("b", *sizes))
}
# Of several times of one kernel, the first of these counts.
_TIMES = ("median", "p50", "time", "latency", "duration", "runtime", "mean", "avg", "average")
_FILLERS = ("gpu", "kernel", "device", "elapsed", "in", "per", "call")
# In TFLOP/s.
_RATES = {"tflops": 1.0, "tflop": 1.0, "tops": 1.0, "gflops": 1e-3, "gflop": 1e-3}
_MEASURES = _words(
    """min max std stddev stdev sd variance cv p10 p20 p25 p75 p80 p90 p95 p99 err error noise
    speedup ratio delta diff change gain improvement gb gbs gbps tb bw bandwidth bytes flops
    intensity utilization efficiency mfu peak throughput iterations iters reps samples"""
)
# The repeats of one benchmark may differ in these.
COUNTERS = ("", "index", "run", "repeat", "repetition", "iteration", "trial", "sample")
# One kernel may be listed for each of these.
_USES = ("model", "layer", "suite", "calls", "family", "tokens", "id", "no", "unnamed_0")
_LABELS = ("name", "label", "source")
_OF_A_PROBLEM = _words(
    """dtype type precision datatype layout layouts trans transa transb ta tb transpose transposed
    major order batch causal mask masked window bias activation epilogue scale scaled scaling quant
    quantization sparse sparsity dropout alibi varlen mode direction pass phase fwd bwd forward
    backward grad group groups grouped stride padding dilation alpha beta heads acc accumulator
    fused fp8 int8 tf32"""
)


class ValueColumn(NamedTuple):
    """A column of times or of rates."""

    column: str
    # The words that are left, such as a backend's name.
    label: str
    # Of a time, None if the heading has none. Of a rate, its size in TFLOP/s.
    unit: str | float | None
    rank: int = 0


def usual_columns(columns: Columns) -> Columns:
    """Under kernwatch's names. An alias stays as it is beside the column that it stands for."""
    usual: list[str] = []
    for name in columns:
        meant = _ALIASES.get(name, name)
        usual.append(name if meant in columns or meant in usual else meant)
    return tuple(usual)


def time_in(column: str) -> ValueColumn | None:
    words = column.split("_")
    if is_measure(column) or not _RATES.keys().isdisjoint(words):
        return None
    units = [_UNITS[word] for word in words if word in _UNITS]
    ranks = [_TIMES.index(word) for word in words if word in _TIMES]
    label = "_".join(w for w in words if w not in _UNITS and w not in _TIMES + _FILLERS)
    # A bare s is a stride, and tokens_s is a rate.
    is_plain = units == ["s"] and not ranks and not backend_named(label)
    if len(units) > 1 or is_plain or not (units or ranks):
        return None
    if not units and label and not backend_named(label):
        return None
    return ValueColumn(column, label, units[0] if units else None, min(ranks, default=2))


def rate_in(column: str) -> ValueColumn | None:
    words = column.split("_")
    if not (units := [word for word in words if word in _RATES]):
        return None
    if units[0].endswith("flop") and "s" not in words:  # A count.
        return None
    label = "_".join(word for word in words if word not in (*_RATES, "s", "throughput", "perf"))
    return ValueColumn(column, label, _RATES[units[0]])


def is_measure(column: str) -> bool:
    """Whether it says more of the time, and nothing of the problem."""
    return not _MEASURES.isdisjoint(column.split("_"))


def is_remark(column: str) -> bool:
    return column in REMARKS or column in _LABELS or may_differ_in_repeats(column)


def may_differ_in_repeats(column: str) -> bool:
    return column in COUNTERS or column in _USES


def may_change_problem(column: str) -> bool:
    return not _OF_A_PROBLEM.isdisjoint(column.split("_"))
