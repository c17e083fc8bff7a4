"""The commits in an alert's range, from what runs have stored of git's log."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from kernwatch.alerts.current import CurrentAlerts
from kernwatch.alerts.people import facts_about
from kernwatch.history.branches import Parents
from kernwatch.model.alert import Alert
from kernwatch.model.commit import Commit
from kernwatch.model.run import same_commit
from kernwatch.store.database import Store
from kernwatch.store.git_log import read_commits, read_repositories

MAX_SUSPECTS = 200


class _Range(NamedTuple):
    base: str
    # By first parents, the newest first, as far as those are known.
    commits: list[str]
    is_whole: bool


class _Git(NamedTuple):
    # Each by project.
    parents: dict[str, Parents]
    positions: dict[str, dict[str, int]]
    repositories: dict[tuple[str, str], str]

    def between(self, project: str, base: str, head: str) -> _Range:
        """It stops at any older measured commit, in case `base` is not on the line."""
        parents, positions = self.parents.get(project, {}), self.positions.get(project, {})
        commits: dict[str, None] = {}
        step, start = head, positions.get(base, -1)
        while step and step not in commits and not same_commit(step, base):
            if positions.get(step, start) < start:
                break
            commits[step], step = None, parents.get(step, "")
        return _Range(base, [*commits], bool(step) and same_commit(step, base))


@lru_cache(maxsize=1)
def _read_git(current: CurrentAlerts) -> _Git:
    parents, positions = {}, {}
    for name, project in current.history.projects.items():
        commits, places = (project.runs[column].tolist() for column in ("commit", "position"))
        parents[name], positions[name] = project.parents, dict(zip(commits, places, strict=True))
    with current.cache.store.read() as connection:
        return _Git(parents, positions, read_repositories(connection))


def with_suspects(store: Store, current: CurrentAlerts, alerts: list[Alert]) -> list[Alert]:
    if not alerts:
        return []
    git = _read_git(current)
    tries = [facts_about(current, alert, current.facts.bisections)[-1:] for alert in alerts]
    ranges = []
    for alert, bisected in zip(alerts, tries, strict=True):
        ends = bisected[0] if bisected else alert
        head = ends.commit if bisected or alert.blames_commits else ""
        ranges.append(git.between(alert.project, ends.base_commit, head))
    wanted = {name for own in ranges for name in (own.base, *own.commits[:MAX_SUSPECTS])}
    with store.read() as connection:
        known = read_commits(connection, wanted)
    shown = []
    for alert, bisected, own in zip(alerts, tries, ranges, strict=True):
        suspects, count = _listed(own, known)
        for found in bisected:
            alert = replace(alert, bisected=(found.base_commit, found.commit))
            suspects, count = (found.log, found.count) if found.log else (suspects, count)
        repository = git.repositories.get((alert.project, alert.branch), "")
        shown.append(replace(alert, suspects=suspects, suspect_count=count, repository=repository))
    return shown


def _listed(own: _Range, known: dict[str, Commit]) -> tuple[list[Commit], int | None]:
    """With how many there are. Bare SHAs alone would say no more than the range does."""
    names = own.commits[:MAX_SUSPECTS]
    if known.keys().isdisjoint(names):
        return [], None
    suspects = [known.get(name) or Commit(name) for name in names]
    if own.is_whole:
        return suspects, len(own.commits)
    top, bottom = suspects[0].depth, known[own.base].depth if own.base in known else None
    # A run gives only so many ancestors, but their depths tell the rest.
    count = top - bottom if top and bottom else 0
    return suspects, count if count >= len(own.commits) else None
