"""The last check: a kernel that stays well above every level that an alert has shown for it.

A block sees some months, and reports no change under `min_change`. Years of smaller ones add up.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from kernwatch.alerts.entries import NEVER, Entry, to_rows
from kernwatch.alerts.findings import Findings
from kernwatch.alerts.timeline import Timeline
from kernwatch.analysis.grid import min_changes
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import AlertSettings

CREEP, CREEP_NOISE = 0.1, 3
"""How far above it must stay: as a share, and in times its noise."""


def crept(
    shown: Iterable[Entry], timeline: Timeline, findings: Findings, settings: AlertSettings
) -> Iterator[Entry]:
    """Drafts for `Parts.describe`: one for each backend and night from which kernels crept."""
    series = findings.series
    level, since = (series[name].to_numpy().copy() for name in ("first_us", "first_night"))
    of_times = (entry for entry in shown if entry.way and not entry.is_of_metric)
    for entry in sorted(of_times, key=lambda entry: entry.head):
        rows, is_open = entry.rows["series"], entry.rows["back"] == NEVER
        since[rows] = np.maximum(since[rows], np.where(is_open, entry.head, entry.rows["back"]))
        if entry.alert.recovered_at is None:
            seen_us = entry.rows["head_us"] if entry.seen_us is None else entry.seen_us
            own = seen_us if entry.way > 0 else np.minimum(level[rows], entry.rows["head_us"])
            level[rows[is_open]] = own[is_open]
    share = min_changes(series, settings).clip(CREEP)
    least = np.fmax(np.log1p(share), CREEP_NOISE * series["noise"])
    table = pd.DataFrame(
        {
            "series": series.index,
            "base_us": level,
            "head_us": series["now_us"],
            "noise": np.sqrt(2) * series["noise"],
            "since": since.clip(max=timeline.last - 1),
        }
    )
    table = table[np.log(series["least_us"] / level) > least]
    kernels = series.loc[table.index]
    table = table[[not settings.mutes(*own) for own in kernels[["problem", "backend"]].to_numpy()]]
    for (_, base), own in table.groupby([series["backend"], "since"]) if len(table) else ():
        draft = Alert(verdict="slower", confirmed=True, drift=True)
        yield Entry(draft, int(base), timeline.last, to_rows(own))
