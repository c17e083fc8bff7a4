"""What a period's runs cover: the commits at its two ends, and the nights that are missing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta

import pandas as pd

from kernwatch.history.runs import Scope

SCHEDULE_DAYS, LEAST_DAYS = 28, 3
"""A device's schedule is learnt from so many days, if it ran on at least so many of them."""


@dataclass(frozen=True)
class DeviceNights:
    scope: Scope
    # Commits, or the ids of two runs of one commit. None if the period has nothing to compare.
    sides: tuple[str, str] | None
    run_count: int
    newest_run: datetime
    # The whole UTC days on which it was due and gave no results, and those with only partial runs.
    missing: list[date]
    partial: list[date]
    # False if it has run too seldom for any night to be due.
    has_schedule: bool


def device_nights(
    runs: pd.DataFrame, since: datetime, until: datetime, inherited: Collection[str] = ()
) -> Iterator[DeviceNights]:
    """`runs` are in the order of history. Dates are in UTC, with no zone.

    The runs that a branch has `inherited` may be its base, but do not set its schedule.
    """
    period = [since.date() + timedelta(day) for day in range((until.date() - since.date()).days)]
    for place, own in runs[runs["date"] < until].groupby(["project", "branch", "device"]):
        usable = own[((own["ok"] > 0) | (own["kind"] == "built")) & ~own["run"].isin(inherited)]
        # A backfill measures old commits today; an import brings old measurements today.
        days = usable["date"].where(usable["kind"] == "imported", usable["started"]).dt.date
        complete = set(days[usable["state"] == "complete"])
        due = _due(set(days[days <= until.date()]), period)
        yield DeviceNights(
            Scope(*place),
            _sides(own, since),
            int((own["date"] >= since).sum()),
            own["date"].max().to_pydatetime(),
            missing=sorted(set(due or ()) - set(days)),
            partial=sorted(set(period) & set(days) - complete),
            has_schedule=due is not None,
        )


def _sides(runs: pd.DataFrame, since: datetime) -> tuple[str, str] | None:
    """From the last commit before the period, or else its first, to its last."""
    before, head = runs[runs["date"] < since], runs.iloc[-1]
    base = before.iloc[-1] if len(before) else runs.iloc[0]
    if base["run"] == head["run"]:
        return None
    key = "run" if base["commit"] == head["commit"] else "commit"
    return base[key], head[key]


def _due(ran: set[date], period: list[date]) -> list[date] | None:
    """Every day after the first run, but for weekdays that it skipped twice and never ran on."""
    if not period:
        return []
    if not ran:
        return None
    last = min(max(ran), max(period[0], min(ran) + timedelta(SCHEDULE_DAYS)))
    recent = pd.date_range(max(min(ran), last - timedelta(SCHEDULE_DAYS)), last).date.tolist()
    if len(ran.intersection([*recent, *period])) < LEAST_DAYS:
        return None
    weekdays = [day.weekday() for day in recent]
    used = {day.weekday() for day in ran.intersection(recent)}
    off = {weekday for weekday in set(weekdays) - used if weekdays.count(weekday) > 1}
    return [day for day in period if day > min(ran) and day.weekday() not in off]
