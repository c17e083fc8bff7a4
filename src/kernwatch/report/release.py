"""A comparison's regressions by what is known of them: new, known and open, or accepted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from kernwatch.alerts.known import KnownAlert
from kernwatch.analysis.gate import ACCEPTED, KNOWN, NEW, REGRESSION, STANDINGS, UNCHECKED
from kernwatch.model.alert_settings import Mute
from kernwatch.model.metric import count_of
from kernwatch.report.links import alert_url
from kernwatch.settings import Settings

STANDING_NAMES = {NEW: "New", KNOWN: "Known and open", ACCEPTED: "Accepted"}


@dataclass(frozen=True)
class Standing:
    """The regressions of one standing and one alert. New ones may have one that they exceed."""

    standing: str
    kernel_count: int
    alert: str | None = None
    decision: str | None = None
    title: str | None = None
    device: str | None = None
    by: str | None = None
    note: str | None = None
    link: str | None = None
    url: str | None = None

    @property
    def heading(self) -> str:
        return f"{STANDING_NAMES[self.standing]}: {count_of(self.kernel_count, 'kernel')}"

    @property
    def is_beyond(self) -> bool:
        return self.standing == NEW and self.alert is not None

    @property
    def state_words(self) -> str:
        state = (self.decision or "").replace("_", " ").replace("fixed", "marked fixed")
        if state == "recovered":
            return "recovered after the head"
        return state + f" by {self.by}" * bool(self.by and state != "open")

    @property
    def lead(self) -> str:
        """What stands before the alert's id."""
        return f"{'worse than ' * self.is_beyond}in {'alert' if self.alert else 'no alert'}"

    @property
    def details(self) -> str:
        """What follows the id."""
        state = (
            "" if self.decision == "open" and self.standing == KNOWN else f", {self.state_words}"
        )
        note = f": {self.note}" if self.note else ""
        return f"({self.title}){state}{note}" if self.alert else ""


def standings_of(
    rows: pd.DataFrame, alerts: Mapping[str, KnownAlert], settings: Settings
) -> list[Standing]:
    """Empty where all are new, since the findings then say it all."""
    names = rows["alert"].fillna(rows["beyond"]).fillna("")
    found = []
    for (standing, name), count in names.groupby([rows["standing"], names]).size().items():
        if not name:
            found.append(Standing(standing, int(count)))
            continue
        alert, decision = alerts[name].alert, alerts[name].decision
        said = (decision and decision.by) or None, alert.note or None, alert.link or None
        about = name, alert.state, alert.title, alert.device, *said
        url = alert_url(alert, settings=settings) or None
        found.append(Standing(standing, int(count), *about, url))
    found.sort(key=lambda one: (STANDINGS.index(one.standing), -one.kernel_count))
    return found if any(one.alert for one in found) else []


def mute_sentence(mute: Mute) -> str:
    patterns, reason = ", ".join(mute.kernels), f": {mute.reason}" if mute.reason else "."
    if mute.has_ended:
        return f"The mute of {patterns} ended on {mute.until}{reason}"
    until = f" until {mute.until}" if mute.until else ""
    return f"Muted{until}, {patterns}{reason}"


def mute_notes(rows: pd.DataFrame, mutes: tuple[Mute, ...]) -> Iterator[str]:
    """Of the mutes with a reason or an end, those on a kernel that would not pass without them."""
    failing = rows.loc[rows["gate"].isin((REGRESSION, UNCHECKED)), ["problem", "backend"]]
    for mute in (mute for mute in mutes if mute.reason or mute.until):
        if any(mute.covers(*kernel) for kernel in failing.itertuples(index=False)):
            yield mute_sentence(mute)
