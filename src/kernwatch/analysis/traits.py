"""What sets a group of kernels apart from those that did not move."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from kernwatch.analysis.arrays import Array
from kernwatch.model.problem import Param
from kernwatch.ops import built_in_ops, op_words, sort_ops

MAX_CONDITIONS = 2
MIN_KERNELS = 3
MIN_GAIN = 0.04
"""How much a condition must add to the rule's F1 score to be kept."""
MIN_SHARE = 0.6
"""Of the kernels that moved, and of the kernels under the rule, this share must be both."""
_TILES = (16, 64, 128)


class Condition(NamedTuple):
    # A parameter, `dtype` or `variant`; empty for a tag.
    name: str
    relation: Literal["equal", "at_least", "at_most", "not_multiple", "tagged"]
    value: Param


@dataclass(frozen=True)
class Rule:
    conditions: list[Condition]
    kernels: Array
    """Whether each kernel meets the conditions."""


@dataclass(frozen=True)
class Subject:
    """`hits` of a group's kernels are among the `total` of its ops that meet the conditions."""

    backends: list[str]
    ops: list[str]
    hits: int
    total: int
    conditions: list[Condition] = field(default_factory=list)
    # The problem and variant of a group of one.
    kernel: tuple[str, str] | None = None


@dataclass(frozen=True)
class _Trait:
    """`codes` index `conditions`; a kernel without the trait has the code after the last."""

    codes: Array
    conditions: list[Condition | None]
    ordered: bool = False


class Traits:
    """What distinguishes kernels: their parameters, variant and tags."""

    def __init__(self, kernels: pd.DataFrame) -> None:
        self._ops, self._backends = (np.asarray(kernels[name], str) for name in ("op", "backend"))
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
                for score, condition, low, high in _conditions(trait, rows, moved, count):
                    if score > best + 1e-9:
                        meets = (trait.codes >= low) & (trait.codes <= high)
                        best, chosen = score, (condition, meets)
            if chosen is None:
                break
            rule = Rule([*rule.conditions, chosen[0]], rule.kernels & chosen[1])
        hits = (moved & rule.kernels).sum()
        return rule if hits >= MIN_SHARE * max(count, rule.kernels.sum()) else Rule([], among)

    def subject(self, moved: Array, measured: Array) -> Subject:
        backends, ops = (
            np.unique(self._backends[moved]).tolist(),
            sort_ops(self._ops[moved].tolist()),
        )
        if moved.sum() == 1:
            kernel = self._kernels.iloc[int(moved.argmax())]
            return Subject(backends, ops, 1, 1, kernel=(kernel["problem"], kernel["variant"]))
        ops = [op for op in ops if np.mean(self._ops[moved] == op) >= 0.1] or ops
        among = (measured | moved) & np.isin(self._backends, backends) & np.isin(self._ops, ops)
        rule = self.rule(moved & among, among)
        hits = int((moved & rule.kernels).sum())
        return Subject(backends, ops, hits, int(rule.kernels.sum()), rule.conditions)


def _f1(hits: Array, picked: Array | int, count: int) -> Array:
    score: Array = 2 * hits / (picked + count)
    return score


def _conditions(
    trait: _Trait, rows: Array, moved: Array, count: int
) -> Iterator[tuple[float, Condition, int, int]]:
    """The trait's best condition of each form, with its score and its range of codes."""
    conditions, size, codes = trait.conditions, len(trait.conditions), trait.codes[rows]
    picked = np.bincount(codes, minlength=size + 1)[:size]
    hits = np.bincount(codes[moved[rows]], minlength=size + 1)[:size]
    scores = _f1(hits, picked, count) * np.array([own is not None for own in conditions])
    if condition := conditions[at := int(scores.argmax())]:
        yield scores[at], condition, at, at
    if trait.ordered:
        # A bound is a size that moved, not somewhere in the gap beside it.
        scores = _f1(hits[::-1].cumsum(), picked[::-1].cumsum(), count)[::-1] * (hits > 0)
        if condition := conditions[at := int(scores.argmax())]:
            yield scores[at], condition._replace(relation="at_least"), at, size - 1
        scores = _f1(hits.cumsum(), picked.cumsum(), count) * (hits > 0)
        if condition := conditions[at := int(scores.argmax())]:
            yield scores[at], condition._replace(relation="at_most"), 0, at


def _traits(kernels: pd.DataFrame) -> Iterator[_Trait]:
    """In order of preference: of two that fit equally well, the first is used."""
    table = pd.DataFrame([record.params for record in kernels["record"]])
    table = table.assign(**{name: kernels[name].to_numpy() for name in ("dtype", "variant")})
    # Thresholds use these rules, and must not depend on which plug-ins are installed.
    ops = [op_words(op) for op in sort_ops(kernels["op"].unique()) if op in built_in_ops()]
    switches = {name for op in ops for name in op.values}
    sizes = {name: table[name] for name in table.select_dtypes("number") if name not in switches}
    labels = {name: table[name] for name in ("dtype", *table.columns.drop(list(sizes)))}
    for name, own in labels.items():
        # One op's size may have the name of another op's text.
        if infer_dtype(own).startswith("mixed") and name not in switches:
            sizes[name] = pd.to_numeric(own, errors="coerce")
    for columns, ordered in ((labels, False), (sizes, True)):
        for name, own in columns.items():
            codes, values = pd.factorize(own, sort=True)
            if len(values):
                equal = [Condition(name, "equal", value) for value in values.tolist()]
                yield _Trait(np.where(codes < 0, len(values), codes), [*equal], ordered)
    for name in dict.fromkeys(name for op in ops for name in op.tiled if name in sizes):
        for tile in _TILES:
            ragged = (sizes[name] % tile > 0).to_numpy(int)
            yield _Trait(ragged, [None, Condition(name, "not_multiple", tile)])
    tagged = kernels["tags"].reset_index(drop=True).explode().dropna()
    for tag, rows in tagged.groupby(tagged):
        codes = np.zeros(len(kernels), np.int8)
        codes[rows.index] = 1
        yield _Trait(codes, [None, Condition("", "tagged", tag)])
