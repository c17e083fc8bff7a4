"""Completing and checking the labels of what is imported, by the store and by the repository."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.formats.foreign.labels import Labelled
from kernwatch.formats.foreign.sheet import Hints
from kernwatch.history.export import run_names
from kernwatch.history.projects import load_placer
from kernwatch.model.run import (
    MAIN_BRANCHES,
    Revision,
    Run,
    is_future,
    is_now,
    parse_new_commit,
    parse_new_date,
    same_commit,
)
from kernwatch.runner.checkout import Checkout
from kernwatch.runner.placing import KnownProject
from kernwatch.settings import Settings
from kernwatch.store.amendments import read_corrected_ids
from kernwatch.store.database import Store

# Each commit repeats this many ancestors that an earlier one gave, in case that one is hidden.
_REPEATED_ANCESTORS = 100


class Completed(NamedTuple):
    part: Labelled
    assumptions: list[str]


class Labeller:
    """For one import. It counts what it has labelled as stored."""

    def __init__(self, store: Store, hints: Hints, repo: Path | None, settings: Settings) -> None:
        self._store, self._hints = store, hints
        self._before = load_placer(store, settings)
        self._placer = deepcopy(self._before)
        folder = repo or settings.checkout
        self._checkout, self._repo_is_named = Checkout(folder) if folder else None, bool(repo)
        self._histories: dict[str, Revision] = {}
        self._linked: set[str] = set()
        # By project, the commits that this import has given a place in history.
        self._dated: dict[str, KnownProject] = defaultdict(KnownProject)
        # Whether it is copying another store, which may hold what a new run must not.
        self.is_copying = False

    def complete(self, parts: Sequence[Labelled]) -> list[Completed | InputError]:
        """The order of the files does not matter: those that say the most go first."""
        outcomes: dict[int, Completed | InputError] = {}
        for index, part in sorted(enumerate(parts), key=lambda pair: _lacks(pair[1])):
            try:
                outcomes[index] = self._of_tool(part) if part.rows else self._of_run(part)
            except InputError as error:
                outcomes[index] = error
        return [self._with_date(outcomes[index]) for index in range(len(parts))]

    def _of_run(self, part: Labelled) -> Completed:
        """A run of kernwatch's has its labels. It takes only the store's spelling of them."""
        run, before = part.data.run, self._before
        revision, notes = run.revision, []
        if part.copied_from == "journal" or (part.copied_from and not before.projects):
            self.is_copying = True
        else:
            revision = self._spelled(revision)
            if self._repo_is_named and revision.pull_request is None:
                revision = self._with_history(revision, self._find(revision.commit))
            self._require_past(replace(run, revision=revision))
        if (revision.project, revision.branch) != (run.revision.project, run.revision.branch):
            notes.append(_joins(run.revision, revision))
        self._learn(revision, dated=True)
        return Completed(_with(part, replace(run, revision=revision)), notes)

    def _spelled(self, revision: Revision) -> Revision:
        project = self._before.spelled_project(revision.project)
        by_flag = bool(self._hints.branch)
        branch = self._before.spelled_branch(project, revision.branch, by_flag=by_flag)
        return replace(revision, project=project, branch=branch)

    def _of_tool(self, part: Labelled) -> Completed:
        run, placer, notes = part.data.run, self._placer, []
        stated = revision = run.revision
        full = self._find(stated.commit) if self._needs_git(stated) else ""
        checkout = self._checkout if full else None
        if full:
            revision = self._with_history(revision, full)
            if not (part.dated or is_now(self._hints.date)):
                run = replace(run, date=revision.commit_date, started=revision.commit_date)
                notes.append("The date is its commit's, from git.")
        commit = parse_new_commit(revision.commit, "Its commit")
        project = placer.project(stated.project, commit, checkout)
        if stated.branch:
            by_flag = bool(self._hints.branch)
            branch = placer.spelled_branch(project, stated.branch, by_flag=by_flag)
        else:
            branch = placer.branch(project, commit, checkout)
            notes.append(f"The branch is {branch}; --branch names another.")
        revision = replace(revision, project=project, branch=branch)
        if not stated.project:
            notes.insert(0, f"The project is taken to be {project}; --project sets it.")
        if stated.project not in ("", project) or stated.branch not in ("", branch):
            notes.append(_joins(stated, revision))
        self._require_past(run := replace(run, revision=revision))
        self._learn(revision, dated=bool(part.dated or full or is_now(self._hints.date)))
        return Completed(_with(part, run), notes)

    def _needs_git(self, stated: Revision) -> bool:
        """The settings' checkout is not asked about a commit that is in its usual place already."""
        before = self._before
        if self._repo_is_named or not (self._checkout and before.is_usual(stated.project)):
            return self._repo_is_named
        project = before.named_project(stated.project)
        for name in [project] if project else before.projects_with(stated.commit):
            known = before.known(name)
            branch = stated.branch or before.usual_branch or known.main_branch or ""
            if before.spelled_branch(name, branch) in known.places_of(stated.commit):
                return False
        return True

    def _find(self, commit: str) -> str:
        """The full SHA; empty if the settings' checkout lacks it."""
        assert self._checkout
        full = commit if commit in self._histories else self._checkout.find(commit)
        if self._repo_is_named and not full:
            raise InputError(
                f"{self._checkout.folder} has no one commit {commit}. Fetch it, or leave --repo "
                "out."
            )
        return full

    def _with_history(self, revision: Revision, commit: str) -> Revision:
        assert self._checkout
        if commit not in self._histories:
            described = self._placer.described
            found = self._checkout.with_history(replace(revision, commit=commit), described)
            described.update(one.commit for one in found.log)
            line = found.ancestors
            ends = (n for n in range(_REPEATED_ANCESTORS, len(line)) if line[n] in self._linked)
            line = line[: next(ends, len(line)) + 1]
            self._linked.update([commit, *line[:-1]])
            self._histories[commit] = replace(found, ancestors=line)
        names = "commit", "commit_date", "order_source", "ancestors", "git_tags", "log"
        revision = replace(revision, repository=self._checkout.repository or revision.repository)
        return replace(revision, **{name: getattr(self._histories[commit], name) for name in names})

    def _require_past(self, run: Run) -> None:
        dates = {"date": run.date, "start": run.started, "commit's date": run.revision.commit_date}
        for name, date in dates.items():
            if is_future(date) and not {run.id, run.id.rpartition(".")[0]} & self._stored_ids:
                try:
                    parse_new_date(date, f"Its {name}")
                except InputError as error:
                    raise InputError(f"{error} `import --date DATE` gives another.") from None

    @cached_property
    def _stored_ids(self) -> set[str]:
        """A published run's corrections are stored before it."""
        with self._store.read() as connection:
            corrected = read_corrected_ids(connection)
        return corrected.union(run_names(self._store))

    def _learn(self, revision: Revision, *, dated: bool) -> None:
        """One file's side branch must not become the only, and so the main, branch of the next."""
        is_main = revision.branch in MAIN_BRANCHES and revision.pull_request is None
        known = self._placer.projects.setdefault(revision.project, KnownProject())
        known.add(revision.commit, revision.branch if is_main else None)
        if dated:
            self._dated[revision.project].add(revision.commit, None)

    def _with_date(self, outcome: Completed | InputError) -> Completed | InputError:
        """A commit with no date would become the latest, so it has to be the only one."""
        if isinstance(outcome, InputError):
            return outcome
        revision = outcome.part.data.run.revision
        project, commit = revision.project, revision.commit
        if self._dated[project].places_of(commit) or self._before.known(project).places_of(commit):
            return outcome
        commits = self._placer.known(project).commits
        if not all(same_commit(one, commit) for one in commits):
            return InputError(
                f"Nothing says where {commit[:12]} stands among the other commits of {project}. "
                "Give --date DATE, or --date now if it is the newest, or --repo DIR."
            )
        self._dated[project].add(commit, None)
        outcome.assumptions.append(
            "A new commit takes its place in history as of now; --date gives another."
        )
        return outcome


def _lacks(part: Labelled) -> tuple[bool, bool]:
    revision = part.data.run.revision
    return not revision.project, not revision.branch


def _with(part: Labelled, run: Run) -> Labelled:
    return replace(part, data=replace(part.data, run=run))


def _joins(stated: Revision, stored: Revision) -> str:
    names = (stated.project, stored.project), (stated.branch, stored.branch)
    changes = (f"{given} is {used}" for given, used in names if given not in ("", used))
    return f"In this store, {' and '.join(changes)}."
