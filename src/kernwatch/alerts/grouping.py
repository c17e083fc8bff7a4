"""Groups the changes of single series by commit range.

Related kernels that change together share one alert.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kernwatch.alerts.followers import MIN_GROUP, drop_weak_changes, followers
from kernwatch.analysis.arrays import Array, median
from kernwatch.analysis.detect.shifts import LONGEST_SPELL
from kernwatch.analysis.detect.types import Change, Detection
from kernwatch.analysis.grid import Grid
from kernwatch.analysis.pairs import Pairs

SIDE_NIGHTS = 5
RAMP_NIGHTS = 8
"""A shorter ramp looks the same as two steps."""
MAX_KNOTS = 50
RAMP_SLACK = 9
"""By how many variances a ramp may fit worse than each step, which was free to choose its night."""


class _Ramp(NamedTuple):
    first: int
    last: int
    size: float


def steps_as_drifts(grid: Grid, detection: Detection) -> list[Change]:
    """The changes, with drifts for the steps that are only stairs of a ramp that siblings share.

    In one noisy series a slow ramp and a few steps look alike. In the median of several they don't.
    """
    changes = list(detection.changes)
    groups: dict[tuple[object, ...], list[Change]] = {}
    for change in (change for change in changes if change.confirmed):
        kind = grid.backends[change.series], change.ratio > 1
        groups.setdefault((*kind, None if change.end else change.position), []).append(change)
    pools = [group for group in groups.values() if len(group) >= MIN_GROUP]
    if not pools:
        return changes
    times, levels = _own_logs(grid, detection)
    for pool in sorted(pools, key=lambda pool: (pool[0].end is None, -len(pool))):
        if ramp := _shared_ramp(times, pool):
            replaced, drifts = set[Change](), []
            for row, own in _stairs(grid, changes, ramp, grid.backends[pool[0].series]).items():
                if drift := _on_ramp(times[row], levels[row], own, ramp):
                    replaced.update(own)
                    drifts.append(drift)
            changes = [change for change in changes if change not in replaced] + drifts
    return changes


def _own_logs(grid: Grid, detection: Detection) -> tuple[Array, Array]:
    """Log times and levels, less the machine's shifts and the noise that all shared on a night."""
    times, levels = np.log(grid.time), np.log(detection.levels)
    times -= np.nan_to_num(median((times - levels).T))
    for shift in detection.shifts:
        rows = [change.series for change in shift.changes]
        for logs in (times, levels):
            logs[rows, shift.position :] -= np.log(shift.ratio)
    return times, levels


def _shared_ramp(times: Array, pool: list[Change]) -> _Ramp | None:
    """The best ramp through the median of the pool's series, unless two steps fit as well."""
    logs = times[sorted({change.series for change in pool})]
    pooled = median((logs - np.nanmean(logs, axis=1, keepdims=True)).T)
    nights = np.flatnonzero(np.isfinite(pooled))
    knots = nights[:: 1 + len(nights) // MAX_KNOTS]
    first, last = (knots[at, None] for at in np.nonzero(knots - knots[:, None] >= RAMP_NIGHTS))
    if not len(first):
        return None
    climbed = np.clip((nights - first) / (last - first), 0, 1)
    climbed -= climbed.mean(axis=1, keepdims=True)
    values = pooled[nights] - pooled[nights].mean()
    sizes = climbed @ values / (climbed**2).sum(axis=1)
    misfits = ((values - sizes[:, None] * climbed) ** 2).sum(axis=1)
    best = misfits.argmin()
    if pool[0].end is None and misfits[best] >= _misfit_of_two_steps(values):
        return None
    ramp = _Ramp(int(first[best, 0]), int(last[best, 0]), float(sizes[best]))
    return ramp if ramp.size / np.median(np.log([c.ratio for c in pool])) >= 0.75 else None


def _misfit_of_two_steps(values: Array) -> float:
    """The least sum of squares that three flat levels leave of `values`, whose mean is 0."""
    count, sums = len(values), values.cumsum()
    one, two = np.triu_indices(count - 1, 1)
    explained = (
        sums[one] ** 2 / (one + 1)
        + (sums[two] - sums[one]) ** 2 / (two - one)
        + sums[two] ** 2 / (count - 1 - two)
    )
    return float((values**2).sum() - explained.max())


def _stairs(
    grid: Grid, changes: list[Change], ramp: _Ramp, backend: str
) -> dict[int, list[Change]]:
    """By series, the changes that go the ramp's way during its nights."""
    stairs: dict[int, list[Change]] = {}
    for change in changes:
        inside = ramp.first <= (change.end or change.position) and change.previous <= ramp.last
        along = (change.ratio > 1) == (ramp.size > 0)
        if inside and along and grid.backends[change.series] == backend:
            stairs.setdefault(change.series, []).append(change)
    # Code that changed just once cannot have crept.
    codes = {row: set(grid.code[row, ramp.first : ramp.last + 1].tolist()) - {0} for row in stairs}
    return {row: own for row, own in stairs.items() if len(codes[row]) != 2}


def _on_ramp(times: Array, levels: Array, own: list[Change], ramp: _Ramp) -> Change | None:
    """The series' drift over the ramp's nights, if that fits as well as its `own` changes do."""
    first, last = ramp.first, ramp.last
    timed = np.flatnonzero(np.isfinite(times))
    nights = timed[(timed > first - SIDE_NIGHTS) & (timed < last + SIDE_NIGHTS)]
    steps = sum(change.end is None for change in own)
    if not steps or len(nights) < 2 * SIDE_NIGHTS or not nights[0] <= first < last <= nights[-1]:
        return None
    climbed = np.clip((nights - first) / (last - first), 0, 1)
    size, start = np.polyfit(climbed, times[nights], 1)
    noise = own[0].noise
    on_ramp, on_steps = (
        np.minimum(((times[nights] - fit) / noise) ** 2, 25).sum()
        for fit in (start + size * climbed, levels[nights])
    )
    if size / ramp.size < 0.5 or on_ramp > on_steps + RAMP_SLACK * len(own):
        return None
    before = min(own, key=lambda change: change.position).before
    return replace(
        own[0],
        previous=int(nights[nights <= first][-1]),
        position=int(nights[nights > first][0]),
        end=int(nights[nights >= last][0]),
        before=before,
        after=before * float(np.exp(size)),
        confirmed=True,
    )


NEAR = 2
"""By how many nights the estimate of a small step may be off."""
SHARP = 5
"""The night of a step of this many times the noise is certain."""
SWAP_SCORE = 4
AS_SLOW = 0.8


@dataclass(frozen=True)
class RangeChanges:
    """`base` is the last point before it, and `head` the first after it."""

    base: int
    head: int
    changes: list[Change]
    drift: bool = False
    elsewhere: tuple[Change, ...] = ()
    """The steps of other events nearby, which say nothing about this one."""


def timing_events(grid: Grid, detection: Detection, smallest: Array) -> list[RangeChanges]:
    """In the order of history."""
    changes = _with_shifts(steps_as_drifts(grid, detection), detection, smallest)
    common = np.nan_to_num(median(np.log(grid.time / detection.levels).T))
    for shift in detection.shifts:
        common[shift.position :] += np.log(shift.ratio) * (2 * len(shift.changes) > len(grid.time))
    steps = [_at_new_code(grid, _at_onset(grid, c)) for c in changes if c.end is None]
    steps = [_since_first_slow(grid, step, common) for step in steps]
    drifts = [change for change in changes if change.end is not None]
    events = list(_drift_events(drifts))
    events += [replace(e, changes=drop_weak_changes(e.changes)) for e in _step_events(grid, steps)]
    changed = np.zeros(grid.time.shape, bool)
    for change in (change for event in events for change in event.changes):
        changed[change.series, change.position : (change.end or change.position) + 1] = True
    for index, event in enumerate(events):
        if not event.drift:
            found = followers(grid, event.changes, event.head, detection.noise, changed, smallest)
            events[index] = replace(event, changes=event.changes + found)
    events.sort(key=lambda event: event.head)
    return [replace(event, elsewhere=tuple(_steps_near(event, events))) for event in events]


def event_pairs(grid: Grid, event: RangeChanges, noise: Array) -> Pairs:
    """Every series around the event: those that did not change are the controls."""
    first = max(event.base + 1 - SIDE_NIGHTS, 0)
    times = grid.time[:, first : event.head + SIDE_NIGHTS].copy()
    for step in event.elsewhere:
        if step.position <= event.base:
            times[step.series, : step.position - first] *= step.ratio
        else:
            times[step.series, step.position - first :] /= step.ratio
    before, after = times[:, : event.base + 1 - first], times[:, event.head - first :]
    base_at = event.base - np.isfinite(before)[:, ::-1].argmax(axis=1)
    head_at = event.head + np.isfinite(after).argmax(axis=1)
    base_us, head_us = median(before), median(after)
    for change in event.changes:
        row = change.series
        base_us[row], head_us[row] = _rounded(change.before), _rounded(change.after)
        base_at[row], head_at[row] = change.previous, change.end or change.position
    return Pairs(grid, base_at, head_at, base_us, head_us, np.sqrt(2) * noise)


def _rounded(level: float) -> float:
    """The detector's levels are good to six digits."""
    return float(f"{level:.6g}")


def _steps_near(event: RangeChanges, events: list[RangeChanges]) -> Iterator[Change]:
    first, last = event.base + 1 - SIDE_NIGHTS, event.head + SIDE_NIGHTS
    for other in events:
        if other is not event and not other.drift and first < other.head < last:
            yield from other.changes


def _event(head: int, changes: list[Change]) -> RangeChanges:
    """The range is the narrowest that any kernel shows."""
    return RangeChanges(max(c.previous for c in changes if c.previous < head), head, changes)


def _with_shifts(changes: list[Change], detection: Detection, smallest: Array) -> list[Change]:
    """With the moves that whole machines made: their cause is for the evidence to say."""
    changes = [c for c in changes if c.end is None or abs(np.log(c.ratio)) >= smallest[c.series]]
    own = {(change.series, change.position) for change in detection.changes}
    for shift in detection.shifts:
        common = np.log(shift.ratio)
        for change in shift.changes:
            size, least = np.log(change.ratio), smallest[change.series]
            along = abs(common) >= least and size * common > 0
            apart = shift.swap and abs(size) >= SWAP_SCORE * np.sqrt(2) * change.noise
            if (along or apart) and abs(size) >= least:
                changes += [change] if (change.series, change.position) not in own else []
    return changes


def _is_sharp(change: Change) -> bool:
    return bool(abs(np.log(change.ratio)) >= SHARP * change.noise)


def _moved_to(grid: Grid, change: Change, point: int) -> Change | None:
    """The change as if it came with the series' first measurement from `point` on."""
    timed = np.flatnonzero(np.isfinite(grid.time[change.series]))
    at = int(np.searchsorted(timed, point))
    if not 0 < at < len(timed):
        return None
    return replace(change, position=int(timed[at]), previous=int(timed[at - 1]))


def _new_code(grid: Grid, change: Change) -> bool:
    before, after = grid.code[change.series, [change.previous, change.position]]
    return bool(before and after and before != after)


def _at_onset(grid: Grid, change: Change) -> Change:
    """An unconfirmed step may have begun on a night that fell just short of being reported."""
    while not change.confirmed and not _new_code(grid, change):
        so_far = np.log(grid.time[change.series, change.previous] / change.before)
        earlier = _moved_to(grid, change, change.previous)
        if earlier is None or so_far / np.log(change.ratio) <= 0.5:
            break
        change = earlier
    return change


def _since_first_slow(grid: Grid, change: Change, common: Array) -> Change:
    """A commit after which the kernel was no slower than the night before is not the one to blame.

    The fit passes over a night or two that overshot, as before a partial fix, and over a bad spell.
    The step then came with the overshoot, or on any night of the spell. `common` has the log of how
    slow most series were on each night.
    """
    size, first = np.log(change.ratio), change
    if size <= 0 or not _is_sharp(change):
        return change
    for _ in range(LONGEST_SPELL):
        is_slow = np.log(grid.time[change.series, first.previous] / change.before) > AS_SLOW * size
        if not (is_slow and (earlier := _moved_to(grid, first, first.previous))):
            break
        first = earlier
    if first is change or (_new_code(grid, change) and not _new_code(grid, first)):
        return change
    by_machine = common[first.position] - common[first.previous] > size / 2
    return replace(change, previous=first.previous) if by_machine else first


def _at_new_code(grid: Grid, change: Change) -> Change:
    """A small step beside the night on which the kernel's code changed belongs to that night."""
    if _is_sharp(change) or not grid.code[change.series, change.position]:
        return change
    shifts = sorted(range(-NEAR, NEAR + 1), key=abs)
    nearby = (_moved_to(grid, change, change.position + shift) for shift in shifts)
    return next((other for other in nearby if other and _new_code(grid, other)), change)


def _step_events(grid: Grid, steps: list[Change]) -> Iterator[RangeChanges]:
    """The busiest night first. It takes the steps that a gap or noise may have put beside it."""
    left: dict[int, list[Change]] = defaultdict(list)
    for change in steps:
        left[change.position].append(change)
    for night in sorted(left, key=lambda at: (-len(left[at]), at)):
        if not left[night]:
            continue
        changes, left[night] = left[night], []
        taken = {change.series for change in changes}
        kinds = {(grid.backends[change.series], change.ratio > 1) for change in changes}
        for other in sorted(left, key=lambda at: abs(at - night)):
            if not -NEAR <= other - night <= 4 * SIDE_NIGHTS:
                continue
            staying = []
            for change in left[other]:
                related = (grid.backends[change.series], change.ratio > 1) in kinds
                if (
                    related
                    and change.series not in taken
                    and (joined := _joined(grid, change, night))
                ):
                    changes.append(joined)
                    taken.add(change.series)
                else:
                    staying.append(change)
            left[other] = staying
        yield _event(night, changes)


def _joined(grid: Grid, change: Change, night: int) -> Change | None:
    if change.previous < night <= change.position:
        return change
    near = change.previous - NEAR < night <= change.position + NEAR
    if not near or _is_sharp(change):
        return None
    moved = _moved_to(grid, change, night)
    return None if moved and _new_code(grid, change) and not _new_code(grid, moved) else moved


def _drift_events(drifts: list[Change]) -> Iterator[RangeChanges]:
    """Drifts over mostly the same nights are one event."""
    while drifts:
        spans = np.array([(change.previous, change.end) for change in drifts])
        first, last = spans[np.argsort(spans.sum(axis=1))[len(spans) // 2]]
        shared = np.minimum(spans[:, 1], last) - np.maximum(spans[:, 0], first)
        along = 2 * shared >= np.minimum(spans[:, 1] - spans[:, 0], last - first)
        changes = {drifts[index].series: drifts[index] for index in np.flatnonzero(along)}
        base, head = np.median(spans[along], axis=0).astype(int).tolist()
        yield RangeChanges(base, head, list(changes.values()), drift=True)
        drifts = [change for change, joined in zip(drifts, along, strict=True) if not joined]
