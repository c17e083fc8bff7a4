"""Putting a comparison on its pull request, or else into the GitHub workflow's step summary."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.github import current_event
from kernwatch.history.code import descends_from, head_facts
from kernwatch.history.runs import Scope, list_runs
from kernwatch.report.github import Head, PullRequestComment, ReadOnlyToken
from kernwatch.report.markdown import comparison_markdown, unmeasured_markdown
from kernwatch.store.database import Store
from kernwatch.workflows.compare import Compare, compare
from kernwatch.workflows.context import Context

_API = "https://api.github.com"
# Before any report's, so that it displaces one only where GitHub says that its head is the newer.
_NO_DATE = "1970-01-01T00:00:00Z"


@dataclass(frozen=True)
class Comment:
    sides: Compare = field(default_factory=Compare)
    # None means GITHUB_REPOSITORY.
    repository: str | None = None
    key: str = "default"
    dry_run: bool = False


def comment(request: Comment, context: Context) -> str | None:
    """Returns the report only if it went nowhere, as in a dry run."""
    key, sides = request.key, request.sides
    if not re.fullmatch(r"\w+([.-]\w+){0,9}", key, re.ASCII) or len(key) > 60:
        raise InputError(f"--key {key[:60]!r} is not a name. Write it like mi300x or gfx942-code.")
    event = current_event()
    pull = event.pull_request if event else None
    own_number = pull.number if pull and not pull.queued else None
    try:
        comparison = compare(sides, context)
    except InputError:
        # An earlier head's "No regression" must not stand for one whose collection failed.
        if event and own_number and (sides.base, sides.pr) == (None, None) and not request.dry_run:
            store = context.open_store(for_reading=True)
            if event.commit not in set(list_runs(store, Scope())["commit"]):
                head, text = Head(event.commit, _NO_DATE), unmeasured_markdown(event.commit)
                _post(request, context, store, own_number, head, text)
        raise
    text = comparison_markdown(comparison)
    if request.dry_run:
        return text
    if comparison.kind != "commits":
        raise InputError("A comment is about commits. Store the files with `kernwatch import`.")
    if event and pull and pull.queued and comparison.head == event.commit:
        # The comment is about the pull request's own head, which the queue's commit is not.
        if not _add_to_summary(text):
            return text
        context.say("This is a merge queue's run, so the report is in the step summary.")
        return None
    store = context.open_store(for_reading=True)
    date, stored_number = head_facts(store, comparison.head)
    if not (number := sides.pr or own_number or stored_number):
        raise InputError(f"{comparison.head_label} is of no known pull request. Give --pr N.")
    _post(request, context, store, number, Head(comparison.head, date), text)
    return None


def _post(
    request: Comment, context: Context, store: Store, number: int, head: Head, text: str
) -> None:
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
    where = _api(), _repository(request.repository), number, request.key
    try:
        if not re.fullmatch(r"[!-~]+", token):
            raise JobError("GITHUB_TOKEN holds no token. Give it one that may write pull requests.")
        sticky = PullRequestComment(*where, token, context.say, partial(descends_from, store))
        action, detail = sticky.put(head, text)
    except JobError as error:
        if not _add_to_summary(text):
            raise
        if isinstance(error, ReadOnlyToken) or not token:
            context.say(f"{error} The report is in the step summary instead.")
            return
        raise JobError(f"{error} The report is in the step summary.") from error
    if action == "outdated":
        _add_to_summary(text)
        context.say(f"Not posted: #{number} has moved on to {detail[:12]}, whose report is kept.")
    else:
        context.say(f"The comment on #{number} is {action}. {detail}".rstrip())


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


def _add_to_summary(text: str) -> bool:
    """A comment is far smaller than the 1 MiB that a step's summary holds."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(f"\n{text}")
    return bool(path)
