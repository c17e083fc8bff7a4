"""Correcting a run's labels, so that it stands where it would have with the right ones."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kernwatch import git
from kernwatch.errors import InputError
from kernwatch.formats.foreign.devices import usual_device
from kernwatch.history.projects import load_placer
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.device import listed_target
from kernwatch.model.labels import LABELS
from kernwatch.model.run import (
    DEFAULT_BRANCH,
    is_future,
    parse_new_commit,
    parse_new_date,
    same_commit,
)
from kernwatch.runner.checkout import Checkout
from kernwatch.runner.placing import Placer
from kernwatch.settings import Settings
from kernwatch.store.amendments import (
    Record,
    RunLabels,
    add_amendment,
    read_amended_from,
    read_commit_dates,
    read_device_targets,
    read_run_labels,
)
from kernwatch.store.commits import ambiguous
from kernwatch.store.database import Connection, Store
from kernwatch.workflows.context import Context
from kernwatch.workflows.corrections import say_if_unpublished
from kernwatch.workflows.maintain import list_hidden, one_run

# What a run says of its commit.
_OF_THE_COMMIT = ("commit_date", "order_source", "ancestors", "git_tags")
# Dates that belong to a commit, and not to the run that gave them.
_FROM_THE_COMMIT = ("git", "wheel")


@dataclass(frozen=True)
class Amend:
    """Each field but the first is named as its flag."""

    run: str
    project: str | None = None
    commit: str | None = None
    branch: str | None = None
    date: str | None = None
    device: str | None = None
    repo: Path | None = None


@dataclass(frozen=True)
class Amended:
    run: str
    # False if the run already had those labels.
    changed: bool
    before: Record
    after: Record

    def records(self) -> list[Record]:
        """As in JSON output."""
        return [
            {"run": self.run, "label": name, "before": self.before[name], "after": value}
            for name, value in self.after.items()
        ]


def amend(request: Amend, context: Context) -> Amended:
    given = _given(request)
    store = context.open_store(for_reading=True)
    runs = list_runs(store, Scope()), list_hidden(store, Scope())
    name = one_run(request.run, *runs, context.settings.project)
    with store.read() as connection:
        own = read_run_labels(connection, name).own
    placer = load_placer(store, context.settings)
    given |= _spelled(given, own, placer)
    if request.commit or request.repo:
        given |= _commit(given.get("commit"), own | given, request.repo, context.settings)
    if request.commit and given.get("order_source") == "git" and "branch" not in given:
        _require_on_branch(
            request.repo or context.settings.checkout, given["commit"], own["branch"]
        )
    from_git = _descriptions(request.repo or context.settings.checkout, given, placer)
    context.record_alert_ids(store)
    with store.write() as connection:
        before = read_run_labels(connection, name)
        wanted = before.own | given | _placed(connection, before, given)
        wanted["started"] = _start(before, wanted["date"], is_dated="date" in given)
        if "device" in given:
            _require_same_target(connection, before, given["device"])
        changes = _changes(before.own, wanted)
        if request.commit and _may_be_merged(connection, before):
            changes.setdefault("commit", wanted["commit"])
        was = {key: before.own[key] for key in changes}
        if changes := changes | from_git:
            add_amendment(connection, name, changes, was)
        after = read_run_labels(connection, name).shown
    if request.date and after["commit_date"] != given["date"]:
        context.say(_why_commit_stays(after))
    if (
        given.get("branch") == DEFAULT_BRANCH
        and "master" in placer.known(after["project"]).branches
    ):
        context.say("The project has runs on master too, but its main branch is now main.")
    if changes:
        say_if_unpublished(store, context)
        context.refresh_alerts(store)
    return Amended(name, wanted != before.own or bool(from_git), before.shown, after)


def _given(request: Amend) -> Record:
    """The labels that need neither the store nor git."""
    given = {name: text.strip() for name in LABELS if (text := getattr(request, name)) is not None}
    if not (given or request.repo):
        flags = ", ".join(f"--{name}" for name in LABELS)
        raise InputError(f"Say what to correct: give {flags} or --repo.")
    for name, text in given.items():
        if not text:
            raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
        if not text.isprintable():
            raise InputError(f"--{name} has a character that cannot be printed. Leave it out.")
    if "date" in given:
        given["date"] = parse_new_date(given["date"])
    if "device" in given:
        given["device"] = usual_device(given["device"])
    return given


def _spelled(given: Record, own: Record, placer: Placer) -> Record:
    """As the store spells those names, unless their spelling is the very thing to correct."""
    project = placer.spelled_project((own | given)["project"])
    branch = placer.spelled_branch(project, (own | given)["branch"], by_flag=True)
    names = {"project": project, "branch": branch}
    return {key: name for key, name in names.items() if key in given and name != own[key]}


def _commit(name: str | None, labels: Record, repo: Path | None, settings: Settings) -> Record:
    """With no name, the run's own commit is looked up. The settings' checkout need not have it."""
    if repo:
        git.require_checkout(repo)
        commit = git.new_commit(repo, name) if name else git.checkout_commit(repo, labels["commit"])
        return _from_git(repo, commit)
    is_usual = settings.project.lower() in ("", labels["project"].lower())
    repo = settings.checkout if is_usual else None
    if repo and not re.fullmatch("[0-9a-fA-F]+", labels["commit"]):
        return _from_git(repo, git.checkout_commit(repo, labels["commit"]))
    commit = parse_new_commit(labels["commit"])
    full = repo and Checkout(repo).find(commit)
    return _from_git(repo, full) if repo and full else {"commit": commit}


def _require_on_branch(repo: Path | None, commit: str, branch: str) -> None:
    if not repo or git.is_shallow(repo):
        return
    checkout = Checkout(repo)
    if branch in checkout.branches and not checkout.is_on(branch, commit):
        others = ", ".join(checkout.branches_with(commit)[:8]) or "no branch"
        raise InputError(
            f"The run is on {branch}, but git has {commit[:12]} on {others}. Give --branch too."
        )


def _from_git(repo: Path, commit: str) -> Record:
    line = git.first_parents(repo, commit)
    return {
        "commit": line[0],
        "commit_date": git.commit_date(repo, line[0]),
        "order_source": "git",
        "ancestors": line[1:],
        "git_tags": git.tags_on(repo, line),
    }


def _descriptions(repo: Path | None, given: Record, placer: Placer) -> Record:
    """Of the commits that the store lacks. With none of those, it is no correction."""
    if not repo or "ancestors" not in given:
        return {}
    checkout = Checkout(repo)
    log = checkout.log([given["commit"], *given["ancestors"]], placer.described)
    return {"log": [*map(vars, log)], "repository": checkout.repository} if log else {}


def _placed(connection: Connection, run: RunLabels, given: Record) -> Record:
    """What the run now says of its commit, and its own date if that was the old commit's."""
    own, wanted = run.own, run.own | given
    moves = not same_commit(own["commit"], wanted["commit"])
    known = read_commit_dates(connection, wanted["project"], wanted["commit"], run.run)
    if "commit" in given and len([name for name in known if name.startswith(given["commit"])]) > 1:
        raise ambiguous(given["commit"], list(known))
    if moves and "order_source" not in given:
        wanted |= _without_git(run, wanted)
    elif not moves:
        wanted["commit"] = max(own["commit"], wanted["commit"], key=len)
    # An import that has no date takes its commit's.
    borrowed = run.kind == "imported" and own["order_source"] == "git"
    if moves and borrowed and own["date"] == own["commit_date"] and "date" not in given:
        if wanted["order_source"] != "git":
            if not known:
                raise InputError(
                    f"The run has the date of its old commit, and that of {wanted['commit']} is "
                    "not known. Give --date too, or --repo DIR with a checkout that has the commit."
                )
            wanted["commit_date"] = min(known.values())
        wanted["date"] = wanted["commit_date"]
    if "date" in given and (wanted["order_source"] != "git" or is_future(wanted["commit_date"])):
        wanted |= {"commit_date": given["date"], "order_source": "date"}
    if "order_source" in given:
        parse_new_date(wanted["commit_date"], "With no --date, the commit's date in git")
        return wanted
    return wanted | _taken_back(run, wanted)


def _without_git(run: RunLabels, wanted: Record) -> Record:
    """For another commit. It keeps nothing of the old one's."""
    for was in run.earlier:
        if was["commit"] == wanted["commit"] and was["order_source"] in _FROM_THE_COMMIT:
            return {name: was[name] for name in _OF_THE_COMMIT}
    sources = (state["order_source"] for state in (run.own, *run.earlier))
    source = next((name for name in sources if name not in _FROM_THE_COMMIT), "measured")
    return dict(zip(_OF_THE_COMMIT, (wanted["date"], source, [], {}), strict=True))


def _taken_back(run: RunLabels, wanted: Record) -> Record:
    """With a commit and date that it had before, it gets back all that it said then."""
    place = wanted["commit"], wanted["date"]
    for was in run.earlier if place != (run.own["commit"], run.own["date"]) else ():
        if (was["commit"], was["date"]) == place and not is_future(was["commit_date"]):
            return {name: was[name] for name in _OF_THE_COMMIT}
    return {}


def _may_be_merged(connection: Connection, run: RunLabels) -> bool:
    """Format 1 may have given it another run's SHA. To name that one is then a correction too."""
    project, commit = run.own["project"], run.own["commit"]
    is_shared = bool(read_commit_dates(connection, project, commit, run.run))
    return is_shared and "commit" not in run.amended


def _start(run: RunLabels, date: str, *, is_dated: bool) -> str:
    """Another tool's results start at their date, and a wrong clock gave both."""
    started: str = run.own["started"]
    follows = run.kind == "imported" and started == run.own["date"]
    return date if follows or (is_dated and is_future(started)) else started


def _changes(own: Record, wanted: Record) -> Record:
    """The run's parts may each say something else of the commit, so that is set as a whole."""
    changed = {name for name in wanted if wanted[name] != own[name]}
    if changed & {"commit", "commit_date", "order_source"}:
        changed |= set(_OF_THE_COMMIT if "commit" in changed else _OF_THE_COMMIT[:2])
    return {name: value for name, value in wanted.items() if name in changed}


def _require_same_target(connection: Connection, run: RunLabels, device: str) -> None:
    """The code that a run built or timed is for one architecture, whatever its card is called."""
    listed = listed_target(device)
    targets = {listed} if listed else read_device_targets(connection, device)
    if run.target and targets and run.target not in targets:
        raise InputError(
            f"The run {run.run} is of code for {run.target}, and {device} is "
            f"{', '.join(sorted(targets))}. Give a device of that architecture; if the run itself "
            "is wrong, `kernwatch hide` it."
        )


def _why_commit_stays(labels: Record) -> str:
    start = f"The commit {labels['commit'][:12]} keeps its date, {labels['commit_date']}, which"
    if labels["order_source"] == "git":
        return f"{start} is from git."
    return f"{start} another of its runs gave. If that is wrong, amend that run too."


def with_amendments(store: Store, runs: pd.DataFrame) -> pd.DataFrame:
    """Adds `amended_from`: the first value of each label that was amended, or None."""
    with store.read() as connection:
        was = read_amended_from(connection)
    return runs.assign(amended_from=[was.get(name) for name in runs["run"]])
