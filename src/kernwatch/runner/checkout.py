"""What a git checkout says of a commit's place: its date, ancestors, authors and branches."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from kernwatch import git
from kernwatch.errors import KernwatchError
from kernwatch.model.commit import REPEATED, Commit
from kernwatch.model.kernel import digest
from kernwatch.model.run import COMMIT_DIGITS, Revision, parse_new_date

_OWN_REMOTES = ("origin", "upstream")


class Checkout:
    """Remembers what git has answered, since an import asks about thousands of commits."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lines: dict[str, set[str]] = {}
        self._log: dict[str, Commit] = {}

    def find(self, commit: str) -> str:
        """The full SHA; empty if the checkout lacks it, or cannot be read."""
        with suppress(KernwatchError):
            name = f"{commit}^{{commit}}"
            found = git.run_git(self.folder, "rev-parse", "--verify", name, variables=git.OFFLINE)
            return found if found.startswith(commit) else ""
        return ""

    def has_any(self, commits: Iterable[str]) -> bool:
        return any(
            own.startswith(commit)
            for commit in commits
            for own in self._commits.get(commit[:COMMIT_DIGITS], ())
        )

    @cached_property
    def _commits(self) -> dict[str, list[str]]:
        commits = defaultdict(list)
        for commit in git.run_git(self.folder, "rev-list", "--all").split():
            commits[commit[:COMMIT_DIGITS]].append(commit)
        return commits

    def with_history(self, revision: Revision, described: Collection[str] = ()) -> Revision:
        """With all that git says of its commit, which is a full SHA of this checkout.

        `described` are the commits whose subjects the store has.
        """
        commit = revision.commit
        line, date = git.first_parents(self.folder, commit), git.commit_date(self.folder, commit)
        return replace(
            revision,
            commit_date=parse_new_date(date, f"The date of {commit[:12]} in {self.folder}"),
            order_source="git",
            ancestors=line[1:],
            git_tags=git.tags_on(self.folder, line),
            log=self.log(line, {*line[REPEATED:]}.intersection(described)),
            repository=self.repository,
        )

    def log(self, line: list[str], but: Collection[str] = ()) -> list[Commit]:
        """`line` is a commit and its first parents."""
        wanted = {name: place for place, name in enumerate(line) if name not in but}
        if new := [name for name in wanted if name not in self._log]:
            top = self._depth(line)
            for one in git.describe_commits(self.folder, new):
                self._log[one.commit] = replace(one, depth=top and top - wanted[one.commit])
        return [self._log[name] for name in wanted if name in self._log]

    def _depth(self, line: list[str]) -> int | None:
        for place, name in enumerate(line):
            if known := self._log.get(name):
                return known.depth and known.depth + place
        folder = self.folder
        return None if git.is_shallow(folder) else git.count_first_parents(folder, line[0])

    @cached_property
    def repository(self) -> str | None:
        return git.repository_address(self.folder)

    @cached_property
    def _refs(self) -> list[tuple[str, str, str]]:
        """Each local and remote branch: its ref, its tip, and the ref that it is an alias of."""
        form = "--format=%(refname) %(objectname) %(symref)"
        listed = git.run_git(self.folder, "for-each-ref", form, "refs/heads", "refs/remotes")
        rows = (f"{row} ".split(" ") for row in git.as_text(listed).split("\n") if row)
        return [(row[0], row[1], row[2]) for row in rows]

    @cached_property
    def _own_remotes(self) -> set[str]:
        remotes = {ref.split("/")[2] for ref, *_ in self._refs if ref.startswith("refs/remotes/")}
        return remotes.intersection(_OWN_REMOTES) or remotes

    def _name(self, ref: str) -> str:
        """Another person's remote keeps its name in front, as a fork's pull request does."""
        if ref.startswith("refs/heads/"):
            return ref.removeprefix("refs/heads/")
        remote, _, name = ref.removeprefix("refs/remotes/").partition("/")
        return name if remote in self._own_remotes else f"{remote}:{name}"

    @cached_property
    def branches(self) -> dict[str, set[str]]:
        """Each branch's tips: the local one and those of the remotes may differ."""
        tips = defaultdict(set)
        for ref, tip, alias_of in self._refs:
            if not alias_of:
                tips[self._name(ref)].add(tip)
        return dict(tips)

    @property
    def default_branch(self) -> str:
        """The one that `origin/HEAD` names, if any."""
        heads = (target for ref, _, target in self._refs if ref == "refs/remotes/origin/HEAD")
        return next(map(self._name, filter(None, heads)), "")

    def is_on(self, branch: str, commit: str) -> bool:
        """By first parents: a merged branch's commits were never this branch's tip."""
        return any(commit in self._line(tip) for tip in self.branches.get(branch, ()))

    def branches_with(self, commit: str) -> list[str]:
        arguments = f"--contains={commit}", "--format=%(refname)", "refs/heads", "refs/remotes"
        refs = git.as_text(git.run_git(self.folder, "for-each-ref", *arguments)).split("\n")
        names = sorted({self._name(ref) for ref in refs if ref})
        return [name for name in names if self.is_on(name, commit)]

    def _line(self, tip: str) -> set[str]:
        if tip not in self._lines:
            listed = git.run_git(self.folder, "rev-list", "--first-parent", tip, "--")
            self._lines[tip] = set(listed.split())
        return self._lines[tip]

    def changes(self) -> str:
        """A hash of the changes to tracked files and submodules; empty if there are none."""
        index = git.run_git(self.folder, "rev-parse", "--git-path", "index")
        if not (self.folder / index).exists():  # A bare clone, or one with nothing checked out.
            return ""
        flags = "--patch", "--binary", "--submodule=diff", "--ignore-submodules=untracked"
        patch = git.run_git(self.folder, "diff-index", *flags, "HEAD", "--")
        return patch and digest(git.as_text(patch))
