"""Comparing two commits or two result files."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.alerts.known import KnownAlerts
from kernwatch.errors import InputError
from kernwatch.github import Proposal, current_event, is_checked_out
from kernwatch.history.ab import load_ab
from kernwatch.history.as_of import read_as_of
from kernwatch.history.baselines import Matched, match_runs
from kernwatch.history.code import latest_head
from kernwatch.history.compare import KernelFilter, compare_matches, load_matches
from kernwatch.history.references import BRANCH, TAG, load_references, read_references
from kernwatch.history.runs import Scope, is_latest
from kernwatch.model.metric import TIME
from kernwatch.model.run import same_commit
from kernwatch.model.selection import Selection
from kernwatch.report.ab import describe_ab
from kernwatch.report.comparison import ComparisonReport, describe_comparison
from kernwatch.report.release import acceptance_notes
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.workloads import read_workloads
from kernwatch.workflows.branch_tip import with_newer_commits
from kernwatch.workflows.context import Context

_FILE_SUFFIXES = (".csv", ".json", ".jsonl", ".gz", ".zip")


@dataclass(frozen=True)
class Compare:
    """Each side is a commit, a tag, a branch, a run's id, `latest~N` or a result file.

    With neither, the head is that of the pull request `pr`, or of the GitHub workflow, and the
    base is its merge base.
    """

    base: str | None = None
    head: str | None = None
    pr: int | None = None
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)
    metric: str = TIME.name


def compare(request: Compare, context: Context) -> ComparisonReport:
    try:
        return _compare(request, context)
    except InputError as error:
        # The cause may be a setting that does not count, such as the store's path.
        raise type(error)(" ".join([str(error), *context.settings.notes])) from error


def compare_commits(
    store: Store,
    scope: Scope,
    selection: Selection,
    base: str | None,
    head: str,
    *,
    settings: Settings,
    metric: str = TIME.name,
    only: KernelFilter | None = None,
) -> ComparisonReport:
    """`base` and `head` are as `References` takes them. `base` may be an unmeasured ancestor.

    With no `base`, that is the head's merge base, or else its parent.
    """
    with store.read() as connection:
        references = read_references(connection, settings)
        matched = match_runs(references, scope, base, head)
        workloads, as_of = read_workloads(connection), read_as_of(connection, settings)
        if ab := load_ab(connection, matched, selection):
            result = compare_matches(
                ab.matched, [ab.data], selection, settings.alerts, metric=metric, only=only
            )
            return describe_ab(result, ab.sides, settings, workloads, as_of)
        loaded = load_matches(connection, matched, selection)
    rules, commit = settings, matched.sides.head
    if matched.proposed or is_checked_out(Path.cwd(), commit):
        # A change under review does not set its own gate.
        is_pull_request = any(own.head["pull_request"].notna().any() for own in matched.matches)
        rules = settings.reviewing(Proposal(matched.asked, commit, is_pull_request))
    known = KnownAlerts(store, rules)
    comparison = compare_matches(
        matched, loaded, selection, rules.alerts, metric=metric, known_steps=known.steps, only=only
    )
    notes = [*rules.notes, *acceptance_notes(comparison.rows, known.alerts, rules.alerts)]
    report = describe_comparison(comparison, settings, workloads, notes, known.alerts, as_of)
    project = matched.matches[0].head["project"].iloc[-1]
    # A merge base or a measured ancestor may have taken the place of the base that was named.
    is_as_named = matched.sides.base == matched.asked and not any(
        len(own.head["merge_base"].dropna()) for own in matched.matches
    )
    names = _name(base, matched.asked, matched) * is_as_named, _name(head, commit, matched)
    report = replace(report, project=project, given_names=names)
    return with_newer_commits(report, matched, references, settings)


def _name(side: str | None, commit: str, matched: Matched) -> str:
    """Empty unless it is a tag or a branch."""
    if not side or is_latest(side) or side in matched.sides.names or same_commit(side, commit):
        return ""
    return side


def _compare(request: Compare, context: Context) -> ComparisonReport:
    base, head, settings = request.base, request.head, context.settings
    if base is not None:
        if head is None:
            raise InputError(f"Give a HEAD after {base}, or neither side for a pull request.")
        files = [side for side in (base, head) if _is_path(side, request.scope, context)]
        if len(files) == 2:
            # The readers of other tools' files take long to import.
            from kernwatch.workflows.result_files import compare_files

            device, metric = request.scope.device, request.metric
            return compare_files(base, head, request.selection, device, settings, metric)
        if files:
            raise InputError(
                f"{files[0]} names a file, and the other side does not. Give two files, or store "
                "it with `kernwatch import` and give two commits."
            )
    store = context.open_store(for_reading=True)
    scope = request.scope.with_default_project(settings.project)
    if head is None:
        head = _head_of_workflow(request.pr) or latest_head(store, scope, request.pr or 0)
    return compare_commits(
        store, scope, request.selection, base, head, settings=settings, metric=request.metric
    )


def _head_of_workflow(pr: int | None) -> str | None:
    event = current_event()
    pull_request = event and event.pull_request
    if event and pr in (None, pull_request and pull_request.number):
        return event.commit
    if pr is None:
        raise InputError("Give BASE and HEAD, or --pr N. Only GitHub Actions needs neither.")
    return None


def _is_path(side: str, scope: Scope, context: Context) -> bool:
    """A folder that is named after a commit takes `./` before it."""
    if side.startswith((BRANCH, TAG)):
        return False
    # No tag or branch may be spelt so.
    if re.search(r"^[./~]|/$|//|/.*[*?\[]|[*?\[].*/", side):
        return True
    exists = os.path.isfile(side) or ("/" in side and os.path.exists(side))  # noqa: PTH110, PTH113
    if side.endswith(_FILE_SUFFIXES) or not exists:
        return side.endswith(_FILE_SUFFIXES)
    if context.store_path.exists():
        references = load_references(context.open_store(for_reading=True), context.settings)
        if references.knows(Scope(scope.project), side):
            raise InputError(
                f"{side} is both a path and a name in the store. Give ./{side} for the path, or "
                f"else {BRANCH}{side}, {TAG}{side} or the full SHA."
            )
    return True
