"""Which of the alerts that were worked out afresh are old ones, and so keep their ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernwatch.analysis.detect.arrays import Array
from kernwatch.model.alert import Alert
from kernwatch.model.hashing import digest
from kernwatch.model.sdpa_rename import variant_in_alert_id

SAME_EVENT = 3
"""By how many nights an alert's range may move and still be the same alert."""
SERIES = ["problem", "backend", "variant", "clock"]
# No noise blurs these.
EXACT = ("broken", "worse")


@dataclass
class Entry:
    """An alert with its kernels, which are indexed by the window's series."""

    alert: Alert
    kernels: pd.DataFrame
    # Its range in the window's points; None if it lies before them, or on a commit that is gone.
    span: tuple[int, int] | None
    verdict: str
    back_at: Array | None = None
    carried: Array | None = None


def overlap(new: Entry, old: Entry) -> int:
    """How many kernels two alerts share, if they tell of the same move at about the same time."""
    if new.verdict != old.verdict or new.span is None or old.span is None:
        return 0
    # A slowdown soon after a bad night that has closed is news.
    passed = old.alert.state == "recovered" and not old.alert.confirmed
    near = 0 if passed or new.verdict in EXACT else SAME_EVENT
    if new.span[0] - near >= old.span[1] or old.span[0] - near >= new.span[1]:
        return 0
    return len(np.intersect1d(new.kernels.index, old.kernels.index))


def give_ids(fresh: list[Entry], earlier: list[Entry], taken: set[str]) -> None:
    """Each old id goes to the new alert that is most like its owner. The rest get new ids."""
    claims = sorted(_claims(fresh, earlier))
    heirs: dict[int, Entry] = {}
    for *_, i, j in claims:
        new, old = fresh[i], earlier[j].alert
        if not new.alert.id and j not in heirs:
            heirs[j] = new
            new.alert = replace(new.alert, id=old.id, split_from=old.split_from)
    for *_, shared, _, i, j in claims:
        new = fresh[i]
        # A second step of the same kernels is news, and must not inherit the first one's triage.
        again = j in heirs and len(np.intersect1d(heirs[j].kernels.index, new.kernels.index))
        if not (new.alert.id or new.alert.split_from or again) and -2 * shared > len(new.kernels):
            new.alert = replace(new.alert, split_from=earlier[j].alert.id)
    for entry in (entry for entry in fresh if not entry.alert.id):
        # From what it is about, so that a store made again from the same files has the same ids.
        alert, first = entry.alert, entry.kernels.sort_index().iloc[0]
        kernel = first["problem"], first["backend"], variant_in_alert_id(first["variant"])
        name = digest(alert.line, alert.commit, entry.verdict, *kernel, alert.date[:10])
        while name[:10] in taken:
            name = digest(name)
        taken.add(name[:10])
        entry.alert = replace(alert, id=name[:10])


def _claims(fresh: list[Entry], earlier: list[Entry]) -> Iterator[tuple[int, ...]]:
    """Which new alert `i` may have the id of which old one `j`. The better claims sort first."""
    shares = {old.alert.id: [overlap(new, old) for new in fresh] for old in earlier}
    for j, old in enumerate(earlier):
        heir, own = old.alert.merged_into, shares[old.alert.id]
        parted = np.count_nonzero(shares.get(heir or "", [])) > 1
        for i, shared in enumerate(own):
            distance = _distance(fresh[i], old)
            # A merged id leads to its heir, and must not pass to another event on a night nearby.
            if shared and not (heir and distance):
                # Where a merged alert falls apart again, each part has its own id back.
                back = parted and shared == len(old.kernels) == len(fresh[i].kernels)
                minor = 2 * shared < max(own)
                yield not back, bool(heir), minor, distance > 0, -shared, distance, i, j


def _distance(new: Entry, old: Entry) -> int:
    return abs(new.span[1] - old.span[1]) if new.span and old.span else 0
