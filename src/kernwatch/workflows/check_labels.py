"""What `check` says of wrong labels: for each, the `amend` that mends it."""

import gzip
import io
import shlex
from contextlib import suppress
from functools import partial

from kernwatch import git
from kernwatch.errors import InputError
from kernwatch.formats.runfile import packed_name, read_runs
from kernwatch.formats.sources import DAMAGED
from kernwatch.model.run import is_future
from kernwatch.runner.checkout import Checkout
from kernwatch.store.check import StoreProblem
from kernwatch.store.database import Store
from kernwatch.store.mislabelled import Mislabelled, find_mislabelled
from kernwatch.workflows.context import Context

_PROBLEMS = {
    "commit": "Its commit is {value}, which is too short to tell commits apart.",
    "date": "It is dated {value}, in the future, so its commit stays the latest.",
    "branch": "It is on {value}, but the nights of {project} are on {likely}.",
}


def check_labels(store: Store, context: Context) -> list[StoreProblem]:
    settings = context.settings
    with store.read() as connection:
        found = find_mislabelled(
            connection, settings.project, settings.branch, partial(_commit_in_file, store)
        )
    return [
        StoreProblem(
            "warning",
            "labels",
            one.run,
            _PROBLEMS[one.label].format(**one._asdict()),
            _fix(one, context),
        )
        for one in found
    ]


def _fix(one: Mislabelled, context: Context) -> str:
    def command(value: str) -> str:
        flags = [f"--{one.label}", value, *(("--db", str(context.db)) if context.db else ())]
        words = [*flags, "--", one.run] if one.run.startswith("-") else [one.run, *flags]
        return f"`kernwatch amend {shlex.join(words)}`"

    if one.label == "branch":
        return (
            f"Run {command(one.likely or '')}. If {one.value} is right, make it the `branch` in "
            "kernwatch.toml."
        )
    if known := _from_git(one, context):
        return f"Run {command(known)}, as the settings' repo has it."
    ask_git = "" if context.settings.repo else ", or set `repo` in kernwatch.toml and check again"
    if one.label == "date" and one.likely:
        return f"Run {command(one.likely)}, or give its true date if that is another."
    if one.label == "date":  # When it was imported says nothing of when it was measured.
        return f"Run {command('DATE')} with its true date{ask_git}."
    fix = f"Run {command('SHA')} with its full SHA{ask_git}."
    return fix + f" It is now taken for {one.commit}." * (one.commit != one.value)


def _from_git(one: Mislabelled, context: Context) -> str | None:
    name = one.value if one.label == "commit" else one.commit
    repo = context.settings.checkout
    if not (repo and (commit := Checkout(repo).find(name))):
        return None
    if one.label == "commit":
        return commit
    return None if is_future(date := git.commit_date(repo, commit)) else date


def _commit_in_file(store: Store, part: str) -> str | None:
    """Only the first line is read."""
    path = store.journal_folder / packed_name(part)
    with (
        suppress(OSError, InputError, *DAMAGED),
        gzip.GzipFile(path) if path.exists() else path.with_suffix("").open("rb") as file,
    ):
        for data in read_runs(io.BytesIO(file.readline()), part):
            return data.run.revision.commit
    return None
