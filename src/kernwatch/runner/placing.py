"""Which project and branch a new run joins: by a flag, by evidence, or else by asking.

Every way of storing a run goes by these rules. They get the store as plain facts.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from kernwatch import git
from kernwatch.errors import InputError
from kernwatch.model.run import (
    COMMIT_DIGITS,
    DEFAULT_BRANCH,
    DEFAULT_PROJECT,
    MAIN_BRANCHES,
    same_commit,
)
from kernwatch.runner.checkout import Checkout


class UnknownBranchError(InputError):
    """Nothing says which branch a commit is on."""


@dataclass
class KnownProject:
    """What a store has of one project. Hidden runs are no part of it."""

    branches: set[str] = field(default_factory=set)
    # The commits that git has named, measured or not.
    from_git: set[str] = field(default_factory=set)
    # By the start of the SHA: each measured commit, and its branch unless it is a pull request's.
    _commits: dict[str, set[tuple[str, str | None]]] = field(
        default_factory=lambda: defaultdict(set)
    )

    def add(self, commit: str, branch: str | None) -> None:
        self._commits[commit[:COMMIT_DIGITS]].add((commit, branch))
        self.branches.update(filter(None, [branch]))

    @property
    def commits(self) -> set[str]:
        return {commit for alike in self._commits.values() for commit, _ in alike}

    def places_of(self, commit: str) -> set[str | None]:
        """Its branches, and None for a pull request. Empty if it has no run."""
        alike = self._commits.get(commit[:COMMIT_DIGITS], ())
        return {branch for own, branch in alike if same_commit(own, commit)}

    @property
    def main_branch(self) -> str | None:
        only = min(self.branches) if len(self.branches) == 1 else None
        return next((name for name in MAIN_BRANCHES if name in self.branches), only)


@dataclass(frozen=True)
class Placer:
    projects: dict[str, KnownProject] = field(default_factory=dict)
    # From the settings.
    usual_project: str = ""
    usual_branch: str = ""
    # The commits whose subjects and authors the store has.
    described: set[str] = field(default_factory=set)

    def known(self, project: str) -> KnownProject:
        return self.projects.get(project) or KnownProject()

    def spelled_project(self, name: str) -> str:
        return _spelled(name, self.projects)

    def spelled_branch(self, project: str, name: str, *, by_flag: bool = False) -> str:
        """`main` and `master` are one branch, unless a flag asks for the other."""
        known = self.known(project)
        name = _spelled(name, known.branches)
        if name in MAIN_BRANCHES and name not in known.branches and not by_flag:
            return next((main for main in MAIN_BRANCHES if main in known.branches), name)
        return name

    def is_usual(self, project: str | None) -> bool:
        """Whether the settings' `branch` and `repo` are about this project."""
        usual = self.usual_project
        return not (project and usual) or project.lower() == usual.lower()

    def named_project(self, flag: str | None) -> str:
        return self.spelled_project(flag or self.usual_project)

    def projects_with(self, commit: str) -> list[str]:
        return [
            name
            for name, known in self.projects.items()
            if known.places_of(commit) or commit in known.from_git
        ]

    def project(self, flag: str | None, commit: str, checkout: Checkout | None) -> str:
        """`checkout` has the commit."""
        if named := self.named_project(flag):
            return named
        if not self.projects:
            return DEFAULT_PROJECT
        fitting = self.projects_with(commit)
        if checkout and not fitting:
            fitting = [
                name
                for name, known in self.projects.items()
                if checkout.has_any(known.from_git) or checkout.has_any(known.commits)
            ]
            from_git = all(known.from_git for known in self.projects.values())
            if not fitting and from_git and not git.is_shallow(checkout.folder):
                raise InputError(
                    f"{checkout.folder} shares no commit with {_listed(self.projects)} in the "
                    "store. Say which project it is with --project NAME, which may be a new one."
                )
        if len(choices := fitting or list(self.projects)) > 1:
            raise InputError(
                f"Which project is {commit[:12]} a commit of? The store has {_listed(choices)}. "
                "Give --project NAME, or set `project` in kernwatch.toml."
            )
        return choices[0]

    def branch(
        self,
        project: str,
        commit: str,
        checkout: Checkout | None,
        *,
        checked_out: str = "",
        tag: str = "",
    ) -> str:
        """For a run that names none.

        `checkout` has the commit, and `checked_out` is its current branch if the commit is its
        HEAD. `tag` is the tag whose push started this workflow.
        """
        known = self.known(project)
        usual = self.usual_branch if self.is_usual(project) else ""
        in_git = _by_git(known, usual, commit, checkout, checked_out) if checkout else []
        if len(in_git) == 1:
            return self.spelled_branch(project, in_git[0])
        if usual and not (in_git or tag or (checkout and _would_show(checkout, usual))):
            return self.spelled_branch(project, usual)
        stored = sorted(name for name in known.places_of(commit) if name)
        if known.main_branch and known.main_branch in stored:
            return known.main_branch
        if len(stored) == 1:
            return stored[0]
        if choices := stored or in_git:
            why = f"It is on {_listed(choices)}."
        elif checkout:
            why = f"No branch of {checkout.folder} has it among its first parents."
        elif tag:
            why = f"The workflow names only its tag, {tag}."
        elif known.main_branch or not known.branches:
            return known.main_branch or DEFAULT_BRANCH
        else:
            why = f"{project} has {_listed(known.branches)}, and no main branch."
        raise UnknownBranchError(f"Which branch is {commit[:12]} on? {why} Give --branch NAME.")


def _by_git(
    known: KnownProject, usual: str, commit: str, checkout: Checkout, checked_out: str
) -> list[str]:
    """The branches that fit best."""
    if checkout.is_on(usual, commit):
        return [usual]
    mains = [name for name in MAIN_BRANCHES if name in checkout.branches]
    mains = [name for name in mains if name in known.branches] or mains[:1]
    if not mains and checkout.default_branch:
        mains = [checkout.default_branch]
    # A name that git does not know stands for the main branch.
    is_label = usual and usual not in (*checkout.branches, *MAIN_BRANCHES)
    if is_label and (any(checkout.is_on(m, commit) for m in mains) if mains else checked_out):
        return [usual]
    if checked_out:
        return [checked_out]
    # The store's only branch may be its main one, or a release branch that was stored first.
    followed = [known.main_branch] if known.main_branch not in (None, *MAIN_BRANCHES) else []
    on_main = [name for name in mains if checkout.is_on(name, commit)][:1]
    on_followed = [name for name in followed if name and checkout.is_on(name, commit)]
    if fitting := list(dict.fromkeys(on_followed + on_main)):
        return fitting
    names = checkout.branches_with(commit)
    return [name for name in names if name in known.branches] or names


def _would_show(checkout: Checkout, branch: str) -> bool:
    """Whether the checkout has enough history to say that a commit is not on the branch."""
    has_it = any(name in checkout.branches for name in (branch, *MAIN_BRANCHES))
    return has_it and not git.is_shallow(checkout.folder)


def _spelled(name: str, known: Collection[str]) -> str:
    """Reading ignores case, so two spellings would be one name with two histories."""
    alike = (one for one in sorted(known) if one.lower() == name.lower())
    return name if name in known else next(alike, name)


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:8]) + (f" and {len(ordered) - 8} more" if len(ordered) > 8 else "")
