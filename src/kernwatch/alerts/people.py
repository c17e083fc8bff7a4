"""Whose an alert is: its kernels' owners, and the person that it is assigned to."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

from kernwatch.alerts.current import CurrentAlerts
from kernwatch.alerts.entries import NEVER
from kernwatch.errors import InputError, unknown
from kernwatch.history.compare import KernelFilter
from kernwatch.model.alert import Alert, Assignment, Bisected
from kernwatch.model.commit import MAX_TEXT
from kernwatch.model.owners import NOBODY, Owner, owner_of
from kernwatch.store.anchors import unpack

_Fact = TypeVar("_Fact", Assignment, Bisected)


def facts_about(current: CurrentAlerts, alert: Alert, facts: list[_Fact]) -> list[_Fact]:
    """Those about its kernels, or about an id that leads to it. They keep their order."""
    if not (found := facts and alert.kind != "stale" and current.find(alert.id, alert.line)):
        return [fact for fact in facts if fact.alert == alert.id]
    own, entry = found
    seen = {
        (placed.anchor.alert, placed.anchor.time)
        for placed, _ in own.anchors.touching(entry)
        if placed.own or placed.of_parent
    }
    return [f for f in facts if (f.alert, f.time) in seen or own.ids.leads.get(f.alert) is entry]


def with_people(
    current: CurrentAlerts, alerts: list[Alert], owners: Sequence[Owner]
) -> list[Alert]:
    find_owner = cache(partial(owner_of, owners))
    shown = []
    for alert in alerts:
        kernels = kernels_of(current, alert) if owners else []
        counts = Counter(find_owner(*own[:2]) for own in kernels)
        back = {find_owner(*own[:2]): own[2] for own in kernels}
        back = {} if alert.recovered_at or all(back.values()) else back
        recovered = {name: commit for name, commit in back.items() if commit}
        counts = Counter({name: counts[name] for name in counts.keys() - recovered})
        names = sorted(filter(None, counts), key=lambda name: (-counts[name], name))
        assignments = facts_about(current, alert, current.facts.assignments)
        shown.append(
            replace(
                alert,
                owner=next(iter(names), ""),
                owners=names,
                has_unowned_kernels="" in counts,
                recovered_owners={name: own for name, own in recovered.items() if name},
                assignee=assignments[-1].assignee if assignments else "",
            )
        )
    return shown


def kernels_of(current: CurrentAlerts, alert: Alert) -> list[tuple[str, str, str]]:
    """Each one's problem, backend, and the commit at which it was back, in the order of that.

    The commit is empty for one that has not recovered, and those come last.
    """
    if alert.kind == "stale":
        return []
    if found := current.find(alert.id, alert.line):
        series, rows = found[0].findings.series, found[1].rows
        rows, commits = rows[rows["back"].argsort()], found[0].timeline.commits
        columns = (series[name].to_numpy()[rows["series"]] for name in ("problem", "backend"))
        back = (commits[night] if night < NEVER else "" for night in rows["back"])
        return list(zip(*columns, back, strict=True))
    anchor = current.facts.by_id.get(alert.id)
    return [(one.problem, one.backend, "") for one in (unpack(anchor) if anchor else ())]


@dataclass(frozen=True)
class People:
    """A filter. An alert must fit one of the owners, and one of the assignees."""

    owner: tuple[str, ...] = ()
    assignee: tuple[str, ...] = ()

    def choose(
        self, alerts: list[Alert], owners: Sequence[Owner], *, include_closed: bool = False
    ) -> list[Alert]:
        """For an owner whose kernels have all recovered, an alert is as good as closed."""
        names = self._owner_names(owners)
        assignees = _split(self.assignee, {alert.assignee for alert in alerts})
        return [
            alert
            for alert in alerts
            if not names
            or names & _folded(alert.owners or [NOBODY])
            or (include_closed and names & _folded(alert.recovered_owners))
            if not assignees or assignees & _folded([alert.assignee or NOBODY])
        ]

    def recovered_in(self, alert: Alert, owners: Sequence[Owner]) -> list[str]:
        """The chosen owners, if all their kernels in an alert are back and others' are not."""
        names = self._owner_names(owners)
        if names & _folded(alert.owners or [NOBODY]):
            return []
        return [name for name in alert.recovered_owners if _folded([name]) <= names]

    def kernel_filter(self, owners: Sequence[Owner]) -> KernelFilter | None:
        """For the kernels of the chosen owners. None if none is chosen."""
        names = self._owner_names(owners)

        def is_theirs(problem: str, backend: str) -> bool:
            return _folded([owner_of(owners, problem, backend) or NOBODY]) <= names

        return is_theirs if names else None

    def _owner_names(self, owners: Sequence[Owner]) -> set[str]:
        known = {owner.name for owner in owners} | {NOBODY}
        names = _split(self.owner, known)
        if odd := names - _folded(known):
            if not owners:
                raise InputError("No kernel has an owner. Add [[owners]] to kernwatch.toml.")
            raise unknown("owner", min(odd), known)
        return names


def _folded(names: Collection[str]) -> set[str]:
    return {name.strip().casefold() for name in names}


def _split(given: Collection[str], known: Collection[str]) -> set[str]:
    """Commas part names, unless a name has one."""
    whole = _folded(known)
    parts = ([text] if text in whole else text.split(",") for text in _folded(given))
    return _folded([name for own in parts for name in own]) - {""}


def parse_name(text: str) -> str:
    if len(name := text.strip()) > MAX_TEXT or not name.isprintable():
        raise InputError(
            f"{name[:40]!r} is not a name. Give one line of at most {MAX_TEXT} characters."
        )
    return name
