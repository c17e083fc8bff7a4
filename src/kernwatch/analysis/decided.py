"""Sorting a comparison's regressions into new, known and accepted.

An accepted slowdown raises the kernel's base to the accepted level, and the sides are judged again.
So whatever comes on top of it meets the same thresholds as any other slowdown.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from kernwatch.analysis import gate
from kernwatch.analysis.cause import is_excused
from kernwatch.analysis.compare import Judged
from kernwatch.analysis.gate import ACCEPTED, KNOWN, NEW, STANDINGS
from kernwatch.analysis.grid import Grid
from kernwatch.analysis.metrics import worse_way
from kernwatch.model.metric import TIME

_OF_STANDING = ["standing", "alert", "decision", "beyond"]
COLUMNS = (*_OF_STANDING, "alerts", "over_accepted")
"""`alerts` has the id of each alert with a part in a regression, the oldest first.

`over_accepted` is the ratio of an accepted kernel's head to the level that was accepted.
"""


class Symptom(NamedTuple):
    """One way in which a series of the grid got worse: `slower`, `broken` or `worse`."""

    row: int
    metric: str
    verdict: str


class KnownStep(NamedTuple):
    """What an alert between the two sides shows of one series."""

    symptom: Symptom
    alert: str
    state: str
    # Whether the alert is about the machine, which excuses no code.
    by_machine: bool = False
    # Of `slower`: its levels. Of an accepted alert, only as far as its author saw it go.
    before: float = math.nan
    after: float = math.nan
    noise: float = 0.0
    # Of the others: whether the head fails in the same way, or its code is no worse than it was.
    is_alike: bool = True


# Takes the sides, and the factor by which each series' base time was raised.
Rejudge = Callable[[Grid, pd.Series], Judged]
_Steps = dict[Symptom, list[KnownStep]]
_Standing = tuple[str | None, str | None, str | None, str | None]


def may_be_known(rows: pd.DataFrame) -> bool:
    return bool((rows["regression"] | (rows["verdict"] == "slower")).any())


def with_standings(judged: Judged, steps: Sequence[KnownStep], rejudge: Rejudge) -> Judged:
    """Adds COLUMNS to the rows, and passes the accepted. `steps` are in the order of history."""
    failing = set(_symptoms(judged.rows))
    known = _by_symptom(step for step in steps if not step.by_machine and step.symptom in failing)
    accepted = _by_symptom(s for own in known.values() for s in own if s.state == ACCEPTED)
    at_accepted = _judged_at(accepted, judged, rejudge)
    at_known = at_accepted if known == accepted else _judged_at(known, judged, rejudge)
    # What was accepted is no evidence that the kernels beside it moved too.
    rows, others = judged.rows.copy(), at_accepted["regression"] != judged.rows["regression"]
    others &= ~rows.index.isin([symptom.row for symptom in known])
    rows.loc[others] = at_accepted.loc[others]

    passing, explained = _within(accepted, at_accepted), _within(known, at_known)
    found: dict[int, _Standing] = {}
    for symptom in _symptoms(rows):
        own = _standing(known.get(symptom, []), symptom in passing, symptom in explained)
        both = own, found.get(symptom.row, own)
        found[symptom.row] = min(both, key=lambda one: STANDINGS.index(str(one[0])))
    excused = set(rows.index[(rows["verdict"] == "slower") & ~rows["regression"]])
    shown = rows["metric"].iloc[0] if "metric" in rows and len(rows) else TIME.name
    for step in steps:
        if step.symptom.row in excused and step.symptom[1:] == (shown, "slower"):
            found[step.symptom.row] = None, step.alert, step.state, None
    table = [found.get(row, (None,) * len(_OF_STANDING)) for row in rows.index]
    rows[_OF_STANDING] = pd.DataFrame(table, rows.index, _OF_STANDING, object)
    parts = defaultdict[int, list[str]](list)
    for symptom in _symptoms(rows):
        parts[symptom.row] += [step.alert for step in known.get(symptom, [])]
    rows["alerts"] = [tuple(dict.fromkeys(parts[row])) for row in rows.index]
    rows["over_accepted"] = at_accepted["ratio"].where(rows["standing"] == ACCEPTED)

    waived = rows.index[rows["standing"] == ACCEPTED]
    rows.loc[waived, ["gate", "regression"]] = gate.PASSED, False
    for row in waived if "metric_changes" in rows else ():
        changes = rows.at[row, "metric_changes"]
        rows.at[row, "metric_changes"] = [own | {"regression": False} for own in changes]
    return replace(judged, rows=rows)


def _by_symptom(steps: Iterable[KnownStep]) -> _Steps:
    grouped: _Steps = defaultdict(list)
    for step in steps:
        grouped[step.symptom].append(step)
    return dict(grouped)


def _symptoms(rows: pd.DataFrame) -> list[Symptom]:
    """All that fails the gate."""
    rows, found = rows[rows["regression"]], []
    for row, metrics in zip(rows.itertuples(), gate.failed_metrics(rows), strict=True):
        own = [Symptom(row.Index, name, "slower") for name in metrics]
        if row.verdict in ("broken", "worse"):
            own.append(Symptom(row.Index, TIME.name, row.verdict))
        elif row.verdict == "slower" and not (own and is_excused(row.cause)):
            own.append(Symptom(row.Index, getattr(row, "metric", TIME.name), "slower"))
        found += own
    return found


def _judged_at(steps: _Steps, judged: Judged, rejudge: Rejudge) -> pd.DataFrame:
    """The rows, had the base made these steps already.

    A base rises by no more than their size, lest they cover a slowdown that came before them. Nor
    does it pass their last level, lest they count on top of a base that has them.
    """
    grid = judged.pairs.grid
    if not (slower := {key: own for key, own in steps.items() if key.verdict == "slower"}):
        return judged.rows
    time, values, factors = grid.time.copy(), grid.values.copy(), {}
    places = {metric.name: place for place, metric in enumerate(grid.metrics)}
    for (row, metric, _), own in slower.items():
        if metric == TIME.name:
            size = math.prod(step.after / step.before for step in own) * (1 + own[-1].noise)
            factors[row] = max(min(size, own[-1].after / time[row, 0]), 1)
            time[row, 0] *= factors[row]
        else:
            way, cell = worse_way(grid.metrics[places[metric]]), (row, 0, places[metric])
            size = way * sum(step.after - step.before for step in own)
            values[cell] += way * max(min(size, way * (own[-1].after - values[cell])), 0)
    return rejudge(replace(grid, time=time, values=values), pd.Series(factors, dtype=float)).rows


def _within(steps: _Steps, rows: pd.DataFrame) -> set[Symptom]:
    """The symptoms that go no further than their steps, by the rows of `_judged_at`."""
    left, unchecked = set(_symptoms(rows)), set(rows.index[rows["gate"] == gate.UNCHECKED])
    return {
        symptom
        for symptom, own in steps.items()
        if own[-1].is_alike
        and (symptom.verdict != "slower" or not (symptom in left or symptom.row in unchecked))
    }


def _standing(steps: list[KnownStep], passes: bool, is_explained: bool) -> _Standing:
    """One alert that is not accepted keeps a kernel from passing, whatever the others allow."""
    undecided = [step for step in steps if step.state != ACCEPTED]
    if passes and not undecided:
        return ACCEPTED, steps[-1].alert, ACCEPTED, None
    if is_explained and undecided:
        return KNOWN, undecided[-1].alert, undecided[-1].state, None
    return NEW, None, None, steps[-1].alert if steps else None
