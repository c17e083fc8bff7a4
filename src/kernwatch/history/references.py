"""What a user calls a commit: a SHA, a run's id, `latest~N`, a tag or a branch."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from kernwatch import git
from kernwatch.errors import InputError, KernwatchError, NotFoundError
from kernwatch.history.branches import History, Project, load_history, read_history
from kernwatch.history.runs import (
    LATEST,
    Scope,
    find_runs,
    in_scope,
    is_latest,
    main_line,
    matching_commits,
    one_project,
    tracked_if_any,
)
from kernwatch.settings import Settings
from kernwatch.store.commits import ambiguous
from kernwatch.store.database import Connection, Store
from kernwatch.store.queries import read_git_tag

TAG, BRANCH = "refs/tags/", "refs/heads/"


@dataclass(frozen=True)
class Side:
    """`reference` is a SHA, a run's id or `latest~N`, among the runs of `scope`."""

    scope: Scope
    reference: str
    # The name that it was given by, if that was a branch's or a tag's.
    branch: str | None = None
    tag: str | None = None


class References:
    """Nothing is guessed: a name that may mean two things is refused, with how to choose."""

    def __init__(
        self, history: History, settings: Settings, recorded_tag: Callable[[str], dict[str, str]]
    ) -> None:
        self.history, self._settings, self._recorded_tag = history, settings, recorded_tag
        self._tags: dict[str, dict[str, str]] = {}

    def find(self, scope: Scope, reference: str) -> pd.DataFrame:
        """The runs of one commit, or one run. A SHA may be of several projects."""
        return self.runs_of(self.side(scope, reference))

    def runs_of(self, side: Side) -> pd.DataFrame:
        runs = self.history.in_scope(side.scope)
        if side.branch and runs.empty:
            raise NotFoundError(f"The branch {side.branch} has no run on {side.scope.device}.")
        if side.tag and not matching_commits(runs, side.reference):
            fix = "here. `kernwatch collect` or `kernwatch import` adds one"
            if matching_commits(self.history.runs, side.reference):
                fix = "on this branch and device. Leave out --branch or --device"
            raise NotFoundError(
                f"The tag {side.tag} is the commit {side.reference[:12]}, which has no run {fix}."
            )
        if is_latest(side.reference):
            runs = self.history.reachable(main_line(runs, self._settings.branch))
        return find_runs(runs, side.reference)

    def projects(self, scope: Scope, *references: str | None) -> list[str]:
        """Those that the scope and the references leave. An unknown reference is no evidence."""
        runs = in_scope(self.history.runs, scope)
        given = [name for name in references if name and not is_latest(name)]
        names = (runs if given else tracked_if_any(runs))["project"].unique().tolist()
        for reference in given if len(names) > 1 else ():
            known = (name for name in names if self._meanings(Scope(name), reference))
            names = list(known) or names
        return list(names)

    def narrowed(self, scope: Scope, *references: str | None) -> Scope:
        """With the one project that these are about."""
        names = self.projects(scope, *references)
        given = [name for name in references if name and not is_latest(name)]
        if len(names) > 1 and given and not any(self.knows(scope, name) for name in given):
            find_runs(self.history.runs, given[0])  # Says that it is unknown.
        return replace(scope, project=one_project(names)) if names else scope

    def knows(self, scope: Scope, reference: str) -> bool:
        names = in_scope(self.history.runs, Scope(scope.project))["project"].unique()
        return any(self._meanings(Scope(name), reference) for name in names)

    def side(self, scope: Scope, reference: str) -> Side:
        if is_latest(reference):
            return Side(scope, reference)
        projects = self.projects(scope, reference)
        meant = [self._meanings(replace(scope, project=name), reference) for name in projects]
        if not any(side.branch or side.tag for own in meant for side in own.values()):
            return Side(scope, reference)
        one_project(projects)
        if len(sides := meant[0]) > 1:
            ways = (_how_to_name(commit, side) for commit, side in sides.items())
            raise InputError(f"{reference} is ambiguous. Give {', or '.join(ways)}.")
        return next(iter(sides.values()))

    def _meanings(self, scope: Scope, reference: str) -> dict[str, Side]:
        """By their commits. `scope` names a project exactly."""
        project, found = self.history.projects[str(scope.project)], {}
        if (project.runs["run"] == reference).any():
            return {reference: Side(scope, reference)}
        if commits := known_commits(project, reference):
            found[commits[0]] = Side(scope, reference)
            if len(reference) >= 40:
                return found
        tag, branch = reference.removeprefix(TAG), reference.removeprefix(BRANCH)
        if not reference.startswith(BRANCH) and (commit := self._tag(project, tag)):
            stored = next(iter(matching_commits(project.runs, commit)), commit)
            found[stored] = Side(scope, commit, tag=tag)
        if branch in project.branch_names:
            tip = project.history(branch)["commit"].iloc[-1]
            found[tip] = Side(replace(scope, branch=branch), LATEST, branch=branch)
        elif len(proposed := project.runs[project.runs["branch"] == branch]):
            # A pull request's newest head may have an older date.
            tip = proposed.sort_values(["started", "run_key"])["commit"].iloc[-1]
            found[tip] = Side(replace(scope, branch=branch), tip, branch=branch)
        return found

    def _tag(self, project: Project, name: str) -> str | None:
        """The settings' checkout knows of later tags, but it is of only one of the projects."""
        if name not in self._tags:
            tags = self._recorded_tag(name)
            if commit := self._tag_in_checkout(name):
                every = self.history.projects
                owners = [key for key, own in every.items() if known_commits(own, commit)]
                owners = owners or [key for key in every if self._is_of_checkout(key)]
                tags |= dict.fromkeys(owners, commit)
            self._tags[name] = tags
        return self._tags[name].get(project.name)

    def _tag_in_checkout(self, name: str) -> str:
        # Git would read some characters as a path from the tag. A checkout may be on another host.
        if self._settings.checkout and re.fullmatch(r"(?:(?!@\{|\.\.)[^\0- ~^:?*\[\\])+", name):
            with suppress(KernwatchError, OSError):
                return git.find_commit(self._settings.checkout, TAG + name)
        return ""

    def _is_of_checkout(self, project: str) -> bool:
        named = self._settings.project
        return project.lower() == named.lower() if named else len(self.history.projects) == 1


def load_references(store: Store, settings: Settings, history: History | None = None) -> References:
    def recorded_tag(name: str) -> dict[str, str]:
        with store.read() as connection:
            return read_git_tag(connection, name)

    return References(history or load_history(store), settings, recorded_tag)


def read_references(connection: Connection, settings: Settings) -> References:
    """For use while the connection is open."""
    return References(read_history(connection), settings, partial(read_git_tag, connection))


def _how_to_name(commit: str, side: Side) -> str:
    if side.branch:
        return f"{BRANCH}{side.branch} for the branch"
    return f"{TAG}{side.tag} for the tag" if side.tag else f"{commit} for the commit"


def known_commits(project: Project, reference: str) -> list[str]:
    """Those that start so and have a run, or else that are an ancestor of one that has."""
    wanted, parents = reference.strip().lower(), project.parents
    measured = matching_commits(project.runs, wanted)
    if measured or not re.fullmatch("[0-9a-f]+", wanted):
        return measured
    return sorted({c for c in (*parents, *parents.values()) if c.startswith(wanted)})


def known_commit(project: Project, reference: str) -> str:
    """The only one of `known_commits`."""
    commits = known_commits(project, reference)
    if len(commits) > 1:
        raise ambiguous(reference, commits[:12])
    return commits[0] if commits else str(find_runs(project.runs, reference)["commit"].iloc[0])
