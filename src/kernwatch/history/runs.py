"""Which runs a question is about."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import pandas as pd

from kernwatch.errors import InputError, NotFoundError, unknown
from kernwatch.model.run import MAIN_BRANCHES
from kernwatch.store import queries
from kernwatch.store.commits import ambiguous
from kernwatch.store.database import Store

# Only runs that agree in these are compared.
ALIKE = ["device", "kind", "method"]
LATEST = "latest"
RUN_KEYS = (
    *("run", "date", "project", "branch", "commit", "commit_date", "order_source", "device"),
    *("kind", "state", "host", "started", "finished", "shards", "planned", "kernels", "ok"),
    *("failed", "pull_request", "merge_base"),
)


@dataclass(frozen=True)
class Scope:
    """The filters that every reading command and page takes."""

    project: str | None = None
    branch: str | None = None
    device: str | None = None

    def with_default_project(self, project: str) -> "Scope":
        return replace(self, project=self.project or project or None)


def list_runs(store: Store, scope: Scope) -> pd.DataFrame:
    """Rows of the `run_summary` view, in the order of history."""
    with store.read() as connection:
        return in_scope(queries.read_runs(connection), scope)


def in_scope(runs: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    """`runs` are all that the store has, so a name that none has is a mistake."""
    chosen = runs
    for column in ("project", "branch", "device"):
        if (wanted := getattr(scope, column)) and not runs.empty:
            names = runs[column].unique().tolist()
            matches = [name for name in names if name.lower() == wanted.lower()]
            if not matches:
                raise unknown(column, wanted, names, error=NotFoundError)
            chosen = chosen[chosen[column].isin([wanted] if wanted in names else matches)]
    return chosen


def tracked(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs that are in a branch's history, which a pull request's are not."""
    return runs[runs["pull_request"].isna()]


def tracked_if_any(runs: pd.DataFrame) -> pd.DataFrame:
    """Runs that were narrowed to those of pull requests stay as they are."""
    return runs if runs["pull_request"].notna().all() else tracked(runs)


def one_project(names: Collection[str]) -> str:
    if len(names) > 1:
        raise InputError(
            f"Which project is meant: {_either(names)}? Give --project NAME, or set `project` in "
            "kernwatch.toml."
        )
    return next(iter(names))


def _either(names: Collection[str]) -> str:
    *others, last = sorted(names)
    return f"{', '.join(others[:12])} or {last}"


def main_branches(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs on each project's main branch; of a project that has none, on every branch."""
    return pd.concat([runs[:0], *(on_main(own) for _, own in tracked(runs).groupby("project"))])


def on_main(runs: pd.DataFrame, *other_names: str) -> pd.DataFrame:
    """Of one project. All of them, if it has no such branch."""
    names = (name for name in (*MAIN_BRANCHES, *other_names) if (runs["branch"] == name).any())
    return next((runs[runs["branch"] == name] for name in names), runs)


def main_line(runs: pd.DataFrame, usual_branch: str = "") -> pd.DataFrame:
    """Those of the only project, on its main branch, or else `usual_branch` or its only one."""
    if runs.empty:
        return runs
    runs = tracked_if_any(runs)
    one_project(runs["project"].unique().tolist())
    runs = on_main(runs, usual_branch)
    if len(names := runs["branch"].unique().tolist()) > 1:
        raise InputError(
            f"Which branch is meant: {_either(names)}? None is main or master, so give --branch "
            "NAME, or set `branch` in kernwatch.toml."
        )
    return runs


def is_latest(reference: str) -> bool:
    return bool(re.fullmatch(rf"{LATEST}(~\d{{1,9}})?", reference))


def matching_commits(runs: pd.DataFrame, start: str) -> list[str]:
    """A commit that was stored by a short SHA also matches a longer one."""
    if not re.fullmatch("[0-9a-f]+", wanted := start.strip().lower()):
        return []
    known = runs["commit"].unique().tolist()
    return [commit for commit in known if commit.startswith(wanted) or wanted.startswith(commit)]


def find_runs(runs: pd.DataFrame, reference: str) -> pd.DataFrame:
    """The runs of one commit, by a unique start of its SHA or `latest~N`; or one run, by its id.

    For what a user has typed, `references.References` adds tags, branches and inheritance.
    """
    if runs.empty:
        raise NotFoundError(
            f"Unknown commit {reference!r}: there are no runs here. `kernwatch collect` or "
            "`kernwatch import` adds some."
        )
    if (runs["run"] == reference).any():
        return runs[runs["run"] == reference]
    if is_latest(reference):
        line = main_line(runs)
        commits, steps = line["commit"].unique(), int(reference.partition("~")[2] or 0)
        if steps >= len(commits):
            raise NotFoundError(
                f"There is no {reference}: the branch {line['branch'].iloc[0]} has only "
                f"{len(commits)} measured."
            )
        return line[line["commit"] == commits[-1 - steps]]
    if len(matches := matching_commits(runs, reference)) > 1:
        raise ambiguous(reference, matches)
    if not matches:
        newest = ", ".join(commit[:12] for commit in reversed(runs["commit"].unique()[-3:]))
        names = (
            "" if re.fullmatch("[0-9a-fA-F]+", reference) else ", and it is no known tag or branch"
        )
        raise NotFoundError(
            f"Unknown commit {reference!r}: no run has it{names}. The newest are {newest}; "
            "`kernwatch runs` lists all, and with --hidden those that are hidden."
        )
    return runs[runs["commit"] == matches[0]]
