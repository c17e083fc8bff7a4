"""Runs with labels that a new run would be refused for, which an older store may hold."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from kernwatch.model.run import COMMIT_DIGITS, DEFAULT_BRANCH, is_future
from kernwatch.store.commits import from_timestamp
from kernwatch.store.database import Connection
from kernwatch.store.labels import read_corrections, read_stated

# Names that a main branch has, where it is not `main`.
_TRUNKS = ("master", "trunk", "develop")
# With this many runs, the oldest branch is the main one under any name.
_MANY = 5
# With this many commits from git since the other branch's last run, `main` is its new name.
_RENAMED_AFTER = 3


class Mislabelled(NamedTuple):
    run: str
    project: str
    commit: str
    label: Literal["commit", "date", "branch"]
    value: str
    # What the store suggests in its place, if anything.
    likely: str | None
    # The id of a run file of it.
    part: str


class _Run(NamedTuple):
    key: int
    run: str
    project: str
    branch: str
    commit: str
    commit_date: datetime
    order_source: str
    started: datetime
    pull_request: int | None


def find_mislabelled(
    connection: Connection, project: str, branch: str, in_file: Callable[[str], str | None]
) -> list[Mislabelled]:
    """Of the visible runs. `project` and `branch` are the settings', or empty.

    Format 1 kept only the longest of the SHAs that it merged. `in_file` gives a part's own.
    """
    query = f"SELECT run_key, {', '.join(_Run._fields[1:])} FROM run_summary ORDER BY run_key"
    runs = {row[0]: _Run(*row) for row in connection.execute(query).fetchall()}
    corrections, found = read_corrections(connection), {}
    sharing = Counter(run.commit for run in runs.values())
    for row in read_stated(connection):
        if run := runs.get(row.run_key):
            row = row.amended(corrections.get(run.key, {}))
            own = run.run, run.project, run.commit
            commit = row.commit
            if sharing[run.commit] > 1 and "commit" not in corrections.get(run.key, {}):
                commit = in_file(row.part) or commit
            if len(commit) < COMMIT_DIGITS:
                found[run.key, "commit"] = Mislabelled(*own, "commit", commit, None, row.part)
            if is_future(latest := from_timestamp(max(row.date, row.commit_date, run.started))):
                dates = map(
                    from_timestamp, (row.date, run.started, row.commit_date, run.commit_date)
                )
                likely = next((date for date in dates if not is_future(date)), None)
                found[run.key, "date"] = Mislabelled(*own, "date", latest, likely, row.part)
    nights = [run for run in runs.values() if run.pull_request is None]
    for name in dict.fromkeys(run.project for run in nights):
        named = branch if project in ("", name) else ""
        for run, trunk in _strays([run for run in nights if run.project == name], named):
            stray = Mislabelled(run.run, name, run.commit, "branch", run.branch, trunk, run.run)
            found[run.key, "branch"] = stray
    return list(found.values())


def _strays(runs: list[_Run], named: str) -> Iterator[tuple[_Run, str]]:
    """A run that named no branch was put on `main`, even where the nights are on another."""
    on_main = [run for run in runs if run.branch == DEFAULT_BRANCH]
    counts = Counter(run.branch for run in runs)
    oldest = runs[0].branch if counts[runs[0].branch] >= _MANY else None
    trunks = (name for name in (named, *_TRUNKS, oldest) if name != DEFAULT_BRANCH)
    trunk = next((name for name in trunks if name and counts[name]), None)
    if not (on_main and trunk) or named == DEFAULT_BRANCH:
        return
    last = max(run.key for run in runs if run.branch == trunk)
    since = {run.commit for run in on_main if run.key > last and run.order_source == "git"}
    if (trunk == named or counts[trunk] >= len(on_main)) and len(since) < _RENAMED_AFTER:
        yield from ((run, trunk) for run in on_main)
