"""The metrics in a comparison: beside its times, or one of them in their place."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.cause import ChangeGroup
from kernwatch.analysis.compare import Judged
from kernwatch.analysis.gate import IDENTICAL, PASSED, REGRESSION, UNCHECKED, Unchecked
from kernwatch.analysis.grid import Grid, min_changes
from kernwatch.analysis.metrics import (
    MetricMoves,
    judge_metric,
    measurements,
    metric_group,
    past_of,
    ratios,
    untouched,
)
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.metric import IDLE_TIME, Metric

_CHANGE_KEYS = [
    *("metric", "unit", "base_value", "head_value", "ratio", "threshold_value"),
    *("verdict", "cause", "regression"),
]
_MOVED = ("slower", "faster")


def with_metrics(judged: Judged, past: Grid | None, settings: AlertSettings) -> Judged:
    """Adds `metric_changes` to the rows. Idle time, and any that the settings name, are gated."""
    rows, gated = judged.rows.copy(), (IDLE_TIME.name, *settings.gate_metrics)
    changes: dict[int, list[dict[str, Any]]] = {row: [] for row in rows.index}
    every = [_moves(judged, past, metric, settings) for metric in judged.pairs.grid.metrics]
    for moves in every:
        own = _metric_rows(judged.rows, moves)
        own = own.assign(regression=own["regression"] & (moves.metric.name in gated))
        clear = own.loc[own["verdict"].isin(_MOVED), _CHANGE_KEYS]
        for row, record in clear.astype(object).where(clear.notna(), None).iterrows():
            changes[row].append(record.to_dict())
        if moves.metric.name in gated:
            doubts = [Unchecked.OTHER_HOST]
            doubts += [Unchecked.NO_VALUE] * (moves.metric.name in settings.gate_metrics)
            doubted = own["unchecked"].isin(doubts) & (rows["gate"] == PASSED)
            worse = doubted | (own["gate"] == REGRESSION)
            rows.loc[worse, ["gate", "unchecked"]] = own.loc[worse, ["gate", "unchecked"]]
            rows["regression"] |= own["regression"]
    rows["metric_changes"] = pd.Series(changes, rows.index, object)
    return replace(judged, rows=rows, metrics=every)


def by_metric(judged: Judged, past: Grid | None, metric: Metric, settings: AlertSettings) -> Judged:
    """The kernels that have the metric on some side, judged by it alone."""
    moves = _moves(judged, past, metric, settings)
    rows = _metric_rows(judged.rows, moves)
    rows = rows[rows["base_value"].notna() | rows["head_value"].notna()]
    return replace(judged, rows=rows, notes=[], metrics=[moves])


def _moves(
    judged: Judged, past: Grid | None, metric: Metric, settings: AlertSettings
) -> MetricMoves:
    grid = judged.pairs.grid
    (base, head), fresh = grid.values_of(metric).T, measurements(grid, metric)[:, 1]
    earlier = past_of(grid, past, metric)
    least = min_changes(grid.kernels, settings)
    moves = judge_metric(metric, judged.pairs, base, fresh, earlier, least)
    once = (grid.repeats.min(axis=1) < 2) & untouched(judged.pairs) & moves.may_be_a_busy_host
    once &= ~moves.by_machine
    return replace(moves, head=head, ignored=moves.ignored | np.isnan(fresh) | once)


def _metric_rows(timed: pd.DataFrame, moves: MetricMoves) -> pd.DataFrame:
    """A kernel that broke, or that the head did not run, stays as its time's row has it."""
    at = timed.index.to_numpy()
    base, head, worse_by = moves.base[at], moves.head[at], moves.worse_by[at]
    known, moved = np.isfinite(worse_by), (moves.moved & ~moves.ignored)[at]
    not_run = (timed["head_status"] == "not_run").to_numpy()
    kept = (timed["verdict"] == "broken").to_numpy() | not_run
    skipped = (timed["head_status"] == IDENTICAL).to_numpy()
    lost = np.isfinite(base) & np.isnan(head) & ~skipped
    cases = {
        "slower": moved & (worse_by > 0),
        "faster": moved,
        "added": np.isnan(base),
        "unclear": lost | (np.abs(worse_by) > moves.threshold[at] / 2),
    }
    verdict = np.select(list(cases.values()), list(cases), "same")
    slower, causes = verdict == "slower", moves.causes[at]
    why = np.full(len(at), None)
    why[lost], why[slower & moves.on_other_host[at]] = Unchecked.NO_VALUE, Unchecked.OTHER_HOST
    outcome = np.select(
        [slower & (causes != "machine"), pd.notna(why)], [REGRESSION, UNCHECKED], PASSED
    )
    own = {"verdict": verdict, "cause": causes, "gate": outcome, "unchecked": why}
    rows = timed.drop(columns=["ratio_low", "ratio_high"], errors="ignore").assign(
        **{name: timed[name].where(kept, values) for name, values in own.items()},
        metric=moves.metric.name,
        unit=moves.metric.unit,
        base_value=base,
        head_value=head,
        ratio=ratios(base, head),
        threshold_value=np.where(known, moves.threshold[at], np.nan),
        noise=np.nan,
        threshold=np.nan,
        short_history=False,
        worse_code=None,
        # So that a base from before the metric was recorded is no baseline.
        base_status=timed["base_status"].mask(np.isnan(base) & ~kept, "not_run"),
    )
    return rows.assign(regression=(rows["gate"] == REGRESSION) & ~rows["muted"])


def metric_groups(
    judged: Judged, selected: pd.DataFrame, device: str
) -> Iterator[tuple[ChangeGroup, Array]]:
    """For each metric, the `selected` kernels that moved one way, apart from the machine's."""
    ran = selected[(selected["verdict"] != "broken") & (selected["head_status"] != "not_run")]
    rows = ran.index.to_numpy()
    for moves in judged.metrics:
        clear = rows[(moves.moved & ~moves.ignored)[rows]]
        causes, worse = moves.causes[clear], moves.worse_by[clear] > 0
        kinds = 2 * (causes == "machine") + ~worse
        for kind in np.unique(kinds):
            why = str(pd.Series(causes[kinds == kind]).mode()[0])
            group = metric_group(moves, clear[kinds == kind], why)
            yield replace(group, device=device), clear[kinds == kind]
