"""Names a group of kernels by what sets them apart from those that did not move."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.metric import count_of, format_ratio, format_time
from kernwatch.ops import OPS, parse_problem

MAX_CONDITIONS = 2
MIN_KERNELS = 3
MIN_GAIN = 0.04
"""How much a condition must add to the rule's F1 score to be worth its words."""
MIN_SHARE = 0.6
"""Of the kernels that moved, and of the kernels under the rule, this share must be both."""
FAR_BEYOND = float(np.log(2))

_NAMES = {
    "iree": "IREE",
    "triton": "Triton",
    "wave": "Wave",
    "rocblas": "rocBLAS",
    "hipblaslt": "hipBLASLt",
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
    "gemm": "GEMM",
}
_SWITCHES = {
    "trans_a": ("A not transposed", "A transposed"),
    "trans_b": ("B not transposed", "B transposed"),
    "causal": ("no mask", "a causal mask"),
}
_TILED = ("m", "n", "k", "c", "f", "seq_q", "seq_kv")
_TILES = (16, 64, 128)


@dataclass(frozen=True)
class Rule:
    conditions: list[str]
    kernels: Array
    """Whether each kernel meets the conditions."""


@dataclass(frozen=True)
class _Trait:
    """`codes` index `words` or `sizes`; a kernel without the trait has the code after the last."""

    name: str
    codes: Array
    words: list[str | None]
    sizes: list[int]


class Traits:
    """What kernels can be told apart by: types, layouts, sizes, variant and tags."""

    def __init__(self, kernels: pd.DataFrame) -> None:
        self.ops, self.backends = (np.asarray(kernels[name], str) for name in ("op", "backend"))
        self._kernels = kernels
        self._traits = list(_traits(kernels)) if len(kernels) else []

    def rule(self, moved: Array, among: Array) -> Rule:
        """The few conditions that best pick `moved` out of `among`. It may have none."""
        rule, count = Rule([], among), int(moved.sum())
        while len(rule.conditions) < MAX_CONDITIONS and count >= MIN_KERNELS:
            rows = np.flatnonzero(rule.kernels)
            best = float(_f1(moved[rows].sum(), len(rows), count)) + MIN_GAIN
            chosen = None
            for trait in self._traits:
                for score, words, low, high in _conditions(trait, rows, moved, count):
                    if score > best + 1e-9:
                        best, chosen = score, (words, (trait.codes >= low) & (trait.codes <= high))
            if chosen is None:
                break
            rule = Rule([*rule.conditions, chosen[0]], rule.kernels & chosen[1])
        hits = (moved & rule.kernels).sum()
        return rule if hits >= MIN_SHARE * max(count, rule.kernels.sum()) else Rule([], among)

    def subject(self, moved: Array, measured: Array) -> str:
        """Such as "Triton attention with seq_kv ≥ 8192: 31 of 34 kernels"."""
        count, backends = int(moved.sum()), np.unique(self.backends[moved]).tolist()
        if count == 1:
            kernel = self._kernels.iloc[int(moved.argmax())]
            variant = "" if kernel["variant"] == DEFAULT_VARIANT else f" ({kernel['variant']})"
            return f"{listing(backends)} {kernel['problem']}{variant}: 1 kernel"
        shares = {op: np.mean(self.ops[moved] == op) for op in OPS}
        ops = [op for op in OPS if shares[op] >= 0.1]
        among = (measured | moved) & np.isin(self.backends, backends) & np.isin(self.ops, ops)
        rule = self.rule(moved & among, among)
        hits = int((moved & rule.kernels).sum())
        conditions = f" with {' and '.join(rule.conditions)}" if rule.conditions else ""
        others = f" and {count - hits:,} more" if count > hits else ""
        share = f"{hits:,} of {rule.kernels.sum():,} kernels{others}"
        what = listing(ops) if len(backends) == 1 or len(ops) == 1 else "kernels"
        return f"{listing(backends)} {what}{conditions}: {share}"


def size_of(moves: Array) -> str:
    """The median of the log ratios, and the furthest if the median alone would hide it."""
    middle, furthest = np.median(moves), moves[np.abs(moves).argmax()]
    words = format_ratio(float(np.exp(middle)))
    if abs(furthest) - abs(middle) < FAR_BEYOND:
        return words
    return f"{words} (up to {format_ratio(float(np.exp(furthest))).split()[0]})"


def overhead_title(backends: list[str], count: int, overhead_us: float) -> str:
    """No shape sets these kernels apart, and no one ratio describes them."""
    change = f"about {format_time(abs(overhead_us))} {'slower' if overhead_us > 0 else 'faster'}"
    kernels = count_of(count, "small kernel")
    return f"{listing(backends)} launch overhead: {kernels}, each {change}"


def listing(names: Iterable[str]) -> str:
    """Backends or ops, as their makers spell them."""
    *first, last = (_NAMES.get(name, name) for name in names)
    return f"{', '.join(first)} and {last}" if first else last


def _f1(hits: Array, picked: Array | int, count: int) -> Array:
    score: Array = 2 * hits / (picked + count)
    return score


def _conditions(
    trait: _Trait, rows: Array, moved: Array, count: int
) -> Iterator[tuple[float, str, int, int]]:
    """The trait's best condition of each form: its score, its words, and its range of codes."""
    size, codes = len(trait.words), trait.codes[rows]
    picked = np.bincount(codes, minlength=size + 1)[:size]
    hits = np.bincount(codes[moved[rows]], minlength=size + 1)[:size]
    scores = _f1(hits, picked, count) * np.array([word is not None for word in trait.words])
    at = int(scores.argmax())
    yield scores[at], trait.words[at] or "", at, at
    if trait.sizes:
        # A bound stands on a size that moved, not somewhere in the gap beside it.
        scores = _f1(hits[::-1].cumsum(), picked[::-1].cumsum(), count)[::-1] * (hits > 0)
        at = int(scores.argmax())
        yield scores[at], f"{trait.name} ≥ {trait.sizes[at]}", at, size - 1
        scores = _f1(hits.cumsum(), picked.cumsum(), count) * (hits > 0)
        at = int(scores.argmax())
        yield scores[at], f"{trait.name} ≤ {trait.sizes[at]}", 0, at


def _traits(kernels: pd.DataFrame) -> Iterator[_Trait]:
    """In order of preference: of two that fit equally well, the first is used."""
    table = pd.DataFrame([parse_problem(name).columns() for name in kernels["problem"]])
    table = table.drop(columns=["problem", "op"]).assign(variant=kernels["variant"].to_numpy())
    sized = [name for name in table.select_dtypes("number") if name not in _SWITCHES]
    for name in dict.fromkeys(["dtype", *table.columns.drop(sized), *sized]):
        codes, values = pd.factorize(table[name], sort=True)
        codes = np.where(codes < 0, len(values), codes)
        sizes = [int(value) for value in values] if name in sized else []
        words = [_words(name, value) for value in sizes or values]
        yield _Trait(name, codes, [*words], sizes)
    for name in (name for name in _TILED if name in table):
        for tile in _TILES:
            ragged = (table[name] % tile > 0).to_numpy(int)
            yield _Trait(name, ragged, [None, f"{name} not a multiple of {tile}"], [])
    tagged = kernels["tags"].reset_index(drop=True).explode().dropna()
    for tag, rows in tagged.groupby(tagged):
        codes = np.zeros(len(kernels), np.int8)
        codes[rows.index] = 1
        yield _Trait("tag", codes, [None, f"the tag {tag}"], [])


def _words(name: str, value: str | float) -> str:
    if name in _SWITCHES:
        return _SWITCHES[name][int(value)]
    if name == "dtype":
        return f"{value} inputs"
    return f"{name} {value}" if isinstance(value, str) else f"{name} = {value}"
