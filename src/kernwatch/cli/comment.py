"""`kernwatch comment`"""

import os
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kernwatch.cli.options import Reading, Selecting
from kernwatch.cli.output import say
from kernwatch.cli.sides import SideOptions
from kernwatch.errors import InputError, JobError
from kernwatch.github import current_event

if TYPE_CHECKING:
    from kernwatch.report.github import Head
    from kernwatch.store.database import Store

_API = "https://api.github.com"
# Before any report's, so that it displaces one only where GitHub says that its head is the newer.
_NO_DATE = "1970-01-01T00:00:00Z"


def comment(
    sides: SideOptions,
    selecting: Selecting,
    reading: Reading,
    repository: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="[default: GITHUB_REPOSITORY]")
    ] = None,
    key: Annotated[
        str, Option(metavar="NAME", help="Each key has a comment of its own.")
    ] = "default",
    dry_run: Annotated[bool, Option("--dry-run", help="Print it, and post nothing.")] = False,
) -> None:
    """Put a comparison on its pull request, as one comment that is updated in place.

    It takes the sides as `compare` does, and its token from GITHUB_TOKEN. Where it may not post,
    as for a fork or in a merge queue, the report goes to the step summary.
    """
    if not re.fullmatch(r"\w+([.-]\w+){0,9}", key, re.ASCII) or len(key) > 60:
        raise InputError(f"--key {key[:60]!r} is not a name. Write it like mi300x or gfx942-code.")
    with sides.settings():
        _comment(sides, selecting, reading, repository, key, dry_run)


def _comment(
    sides: SideOptions,
    selecting: Selecting,
    reading: Reading,
    repository: str | None,
    key: str,
    dry_run: bool,
) -> None:
    from kernwatch.history.code import head_facts
    from kernwatch.report.github import Head
    from kernwatch.report.markdown import comparison_markdown, unmeasured_markdown

    event = current_event()
    pull = event.pull_request if event else None
    own_number = pull.number if pull and not pull.queued else None
    try:
        comparison = sides.compare(selecting.parse(), reading)
    except InputError:
        # An earlier head's "No regression" must not stand for one whose collection failed.
        if event and own_number and sides == SideOptions() and not dry_run:
            store, _ = reading.open()
            if not _has_run(store, event.commit):
                head, text = Head(event.commit, _NO_DATE), unmeasured_markdown(event.commit)
                _post(store, repository, own_number, key, head, text)
        raise
    text = comparison_markdown(comparison)
    if dry_run:
        print(text, end="")
        return
    if comparison.kind != "commits":
        raise InputError("A comment is about commits. Store the files with `kernwatch import`.")
    if event and pull and pull.queued and comparison.head == event.commit:
        # The comment is about the pull request's own head, which the queue's commit is not.
        if _add_to_summary(text):
            say("This is a merge queue's run, so the report is in the step summary.")
        else:
            print(text, end="")
        return
    store, _ = reading.open()
    date, stored_number = head_facts(store, comparison.head)
    if not (number := sides.pr or own_number or stored_number):
        raise InputError(f"{comparison.head_label} is of no known pull request. Give --pr N.")
    _post(store, repository, number, key, Head(comparison.head, date), text)


def _has_run(store: "Store", commit: str) -> bool:
    from kernwatch.history.runs import Scope, list_runs

    return commit in set(list_runs(store, Scope())["commit"])


def _post(
    store: "Store", repository: str | None, number: int, key: str, head: "Head", text: str
) -> None:
    from kernwatch.history.code import descends_from
    from kernwatch.report.github import PullRequestComment, ReadOnlyToken

    try:
        where = _api(), _repository(repository), number, key
        sticky = PullRequestComment(*where, _token(), say, partial(descends_from, store))
        action, detail = sticky.put(head, text)
    except JobError as error:
        if not _add_to_summary(text):
            raise
        if isinstance(error, ReadOnlyToken) or not _given_token():
            say(f"{error} The report is in the step summary instead.")
            return
        raise JobError(f"{error} The report is in the step summary.") from error
    if action == "outdated":
        _add_to_summary(text)
        say(f"Not posted: #{number} has moved on to {detail[:12]}, whose report stands.")
    else:
        say(f"The comment on #{number} is {action}. {detail}".rstrip())


def _api() -> str:
    api = os.environ.get("GITHUB_API_URL") or _API
    if not re.fullmatch(r"https?://[\w.\[\]:-]+(/[\w./-]*)?", api, re.ASCII):
        raise InputError(f"GITHUB_API_URL={api!r} is not an address like {_API}.")
    return api


def _repository(flag: str | None) -> str:
    name = flag or os.environ.get("GITHUB_REPOSITORY", "")
    if not re.fullmatch(r"\w[\w-]*/(?!\.+$)[\w.-]+", name, re.ASCII):
        raise InputError("Which repository is it? Give --repository OWNER/NAME.")
    return name


def _given_token() -> str:
    return (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()


def _token() -> str:
    if not re.fullmatch(r"[!-~]+", token := _given_token()):
        raise JobError("GITHUB_TOKEN holds no token. Give it one that may write pull requests.")
    return token


def _add_to_summary(text: str) -> bool:
    """A comment is far smaller than the 1 MiB that a step's summary holds."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"\n{text}")
    return bool(path)
