"""A comparison's regressions by what is known of them: new, known and open, or accepted."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from kernwatch.alerts.known import KnownAlert
from kernwatch.alerts.notices import mute_sentence
from kernwatch.analysis.gate import ACCEPTED, KNOWN, NEW, REGRESSION, STANDINGS, UNCHECKED
from kernwatch.history.as_of import AsOf
from kernwatch.model.alert_settings import AlertSettings, Mute
from kernwatch.model.metric import count_of
from kernwatch.report.links import alert_url
from kernwatch.settings import Settings

if TYPE_CHECKING:
    from kernwatch.report.comparison import ComparisonReport

_CLEAR_NOISE = 3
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
    # Whether its kernels are counted under another of their alerts.
    also: bool = False

    @property
    def heading(self) -> str:
        name = STANDING_NAMES[self.standing]
        name = f"Of the {name.lower()}" if self.also else name
        return f"{name}: {count_of(self.kernel_count, 'kernel')}"

    @property
    def is_beyond(self) -> bool:
        return self.standing == NEW and self.alert is not None and not self.also

    @property
    def state_words(self) -> str:
        state = (self.decision or "").replace("_", " ").replace("fixed", "marked fixed")
        if state == "recovered":
            return "recovered after the head"
        return state + f" by {self.by}" * bool(self.by and state != "open")

    @property
    def lead(self) -> str:
        """What stands before the alert's id."""
        how = "also " if self.also else "worse than " * self.is_beyond
        return f"{how}in {'alert' if self.alert else 'no alert'}"

    @property
    def details(self) -> str:
        """What follows the id."""
        state = (
            "" if self.decision == "open" and self.standing == KNOWN else f", {self.state_words}"
        )
        note = f": {self.note}" if self.note else ""
        return f"({self.title}){state}{note}" if self.alert else ""


def standings_of(
    rows: pd.DataFrame, alerts: Mapping[str, KnownAlert], settings: Settings, as_of: AsOf | None
) -> list[Standing]:
    """Empty where all are new, since the findings then say it all."""
    rows, counts = rows.dropna(subset="standing"), Counter[tuple[str, str, bool]]()
    names = rows["alert"].fillna(rows["beyond"]).fillna("")
    for standing, name, every in zip(rows["standing"], names, rows["alerts"], strict=True):
        counts.update((standing, own, own != name) for own in {name, *(every or ())})
    found = []
    for (standing, name, also), count in sorted(counts.items()):
        if not name:
            found.append(Standing(standing, count))
            continue
        alert, decision = alerts[name].alert, alerts[name].decision
        said = (decision and decision.by) or None, alert.note or None, alert.link or None
        about = name, alert.state, alert.title, alert.device, *said
        url = alert_url(alert, as_of, settings=settings) or None
        found.append(Standing(standing, count, *about, url, also))
    found.sort(key=lambda one: (STANDINGS.index(one.standing), one.also, -one.kernel_count))
    return found if any(one.alert for one in found) else []


def side_labels(comparison: "ComparisonReport") -> list[str]:
    """The base and the head, each with the tag or branch that it was given by."""
    labels = comparison.base_label, comparison.head_label
    pairs = zip(comparison.given_names, labels, strict=True)
    return [f"{name} ({label})" if name and label else label for name, label in pairs]


def acceptance_notes(
    rows: pd.DataFrame, alerts: Mapping[str, KnownAlert], settings: AlertSettings
) -> Iterator[str]:
    """Where an acceptance reaches further than its alert suggests."""
    widened, inherited = defaultdict(list), defaultdict(list)
    accepted = rows[(rows["standing"] == ACCEPTED) & ("metric" not in rows)]
    for row in accepted.itertuples():
        over, allowed = row.over_accepted - 1, settings.min_change_of(row.problem, row.backend)
        if max(AlertSettings.min_change, _CLEAR_NOISE * row.noise) < over <= allowed:
            widened[allowed].append(over)
    for allowed, own in widened.items():
        yield (
            f"The setting min_change = {allowed:g} passes {count_of(len(own), 'kernel')} at up to "
            f"{max(own):.0%} slower than was accepted."
        )
    for name in dict.fromkeys(name for own in rows["alerts"].dropna() for name in own):
        if (known := alerts[name]).origin and known.alert.state != ACCEPTED:
            inherited[known.origin, known.alert.branch].append((name, known.own_id))
    for (origin, branch), pairs in inherited.items():
        theirs, ours = map(", ".join, zip(*pairs, strict=True))
        yield (f"Accepting {theirs} also counts on {origin}. For {branch} alone, accept {ours}.")


def mute_notes(rows: pd.DataFrame, mutes: tuple[Mute, ...]) -> Iterator[str]:
    """Of the mutes with a reason or an end, those on a kernel that would not pass without them."""
    failing = rows.loc[rows["gate"].isin((REGRESSION, UNCHECKED)), ["problem", "backend"]]
    for mute in (mute for mute in mutes if mute.reason or mute.until):
        if any(mute.covers(*kernel) for kernel in failing.itertuples(index=False)):
            yield mute_sentence(mute)
