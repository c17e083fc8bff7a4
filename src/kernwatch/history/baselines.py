"""Which runs are the two sides of a comparison, and which give their noise."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.branches import Project, ancestors
from kernwatch.history.references import BRANCH, References, Side, known_commit, known_commits
from kernwatch.history.runs import ALIKE, LATEST, Scope, find_runs, is_latest, tracked
from kernwatch.model.run import MAIN_BRANCHES
from kernwatch.store import queries
from kernwatch.store.database import Store

PAST_NIGHTS = 40


@dataclass(frozen=True)
class BaseCaveat:
    """How the base that was used falls short of the one that was asked for."""

    kind: Literal[
        "unknown_ancestors",
        "merge_base",
        "no_run",
        "ancestor",
        "partial",
        "earlier_results",
        "other_branches",
    ]
    device: str = ""
    asked: str = ""
    used: str = ""
    # The kind of run that the base lacks, and whether it has another kind or method on the device.
    run_kind: str = ""
    has_other_runs: bool = False
    # How many commits back `used` is, or how many kernels the caveat is about.
    count: int = 0
    planned: int = 0
    # Those whose runs of the head were left out.
    branches: tuple[str, ...] = ()


@dataclass(frozen=True)
class Match:
    """The runs of one device, kind and method. `past` ends with the base."""

    base: pd.DataFrame
    head: pd.DataFrame
    past: pd.DataFrame
    # The runs before the base on its branch, whose results are used where it has none.
    earlier: pd.DataFrame

    @property
    def device(self) -> str:
        return str(self.head["device"].iloc[0])


@dataclass(frozen=True)
class ComparedSides:
    kind: Literal["commits", "files", "devices", "variants", "ab"]
    # Full SHAs, or the files' names. `base` is the commit that was used, and None with no baseline.
    base: str | None
    head: str
    # What picks each side: a full SHA, a run's id, a file, a device or a variant.
    names: tuple[str, str]
    scope: Scope = field(default_factory=Scope)


@dataclass(frozen=True)
class Matched:
    sides: ComparedSides
    matches: list[Match]
    caveats: list[BaseCaveat]
    # The devices on which the base ran and the head did not.
    only_base: Sequence[str] = ()
    # The commit that was asked for as the base, measured or not.
    asked: str = ""
    # Whether the head is off the main branch.
    proposed: bool = False


def match_files(base: pd.DataFrame, head: pd.DataFrame, names: tuple[str, str]) -> Matched:
    """The runs of two result files, which have no history."""
    matches = [
        Match(_runs_like(base, own), own, own[:0], own[:0]) for _, own in head.groupby(ALIKE)
    ]
    caveats = [
        BaseCaveat("no_run", match.device, run_kind=match.head["kind"].iloc[0])
        for match in matches
        if match.base.empty
    ]
    sides = ComparedSides("files", *names, names)
    return Matched(sides, matches, caveats, _devices_lacking(base, head))


def match_runs(references: References, scope: Scope, base: str | None, head: str) -> Matched:
    """With no `base`, that is the head's merge base, or else its parent."""
    within = references.narrowed(scope, head, base)
    head_side = references.side(within, head)
    head_runs = references.runs_of(head_side)
    project = references.history.projects[head_runs["project"].iloc[-1]]
    # A pull request's base is on another branch, and may have run only on another device.
    everywhere, trunk, head_commit = project.runs, project.trunk, head_runs["commit"].iloc[-1]
    scope = replace(scope, branch=head_side.scope.branch)
    head_runs, notes = _on_one_branch(head_runs, trunk)
    proposed = not head_runs["run"].isin(trunk["run"]).all()
    merge_base = next(reversed(head_runs["merge_base"].dropna().tolist()), None)
    side = references.side(within, base) if base else None
    if merge_base:
        side, of_merge_base = _base_to_use(side, Side(within, merge_base), project)
        notes += of_merge_base
    elif side is None and head_commit in project.parents:
        side = Side(within, project.parents[head_commit])
    if side is None:
        matches = [Match(own[:0], own, own[:0], own[:0]) for _, own in head_runs.groupby(ALIKE)]
        sides = ComparedSides("commits", None, head_commit, ("", head_commit), scope)
        return Matched(sides, matches, [BaseCaveat("unknown_ancestors")], proposed=proposed)

    named, asked = _base_runs(references, project, side, merge_base)
    by_id = bool((named["run"] == side.reference).any())
    base_reference = side.reference if by_id else _pinned(side, named, asked, project, head_commit)
    head_reference = head if (head_runs["run"] == head).any() else head_commit
    if base_reference == head_reference or (
        side.branch and side.branch == scope.branch and asked == head_commit
    ):
        raise InputError(
            f"Both sides are {head_reference[:24]}. Give two commits, or the ids of two runs of "
            "this one; `kernwatch runs` lists them."
        )
    if by_id or side.branch:
        head_runs = head_runs[~head_runs["run"].isin(named["run"])]
    if head_runs.empty:
        raise InputError(f"{base} is the only run of {head_commit[:12]}. Give two different runs.")
    others = everywhere[~everywhere["run"].isin(head_runs["run"])]
    named = named[named["run"].isin(others["run"])]
    lineage = [] if by_id else list(ancestors(asked, project.parents))
    # The branch under test is no baseline for itself, unless the question is about that branch.
    under_test = set() if scope.branch else set(head_runs["branch"]) - set(trunk["branch"])
    spare = tracked(others[~others["branch"].isin(under_test) & (others["commit"] != head_commit)])

    matches = []
    for _, own in head_runs.groupby(ALIKE):
        found, note = _baseline(own, named, spare, lineage, asked)
        found = nearest_branch(found, project, set(tracked(own)["branch"]))
        matches.append(_match(project, found, own))
        notes += [*note, *_partial(found)]
    used = [match.base["commit"].iloc[0] for match in matches if len(match.base)]
    of_base = pd.concat([named, others[others["commit"].isin(used if named.empty else [])]])
    only = [] if scope.device else _devices_lacking(of_base, head_runs)
    base_commit = asked if asked in used else next(iter(used), None)
    if base_reference == asked and len(set(used)) == 1:
        base_reference = used[0]
    names = base_reference, head_reference
    sides = ComparedSides("commits", base_commit, head_commit, names, scope)
    return Matched(sides, matches, notes, only, asked, proposed)


def _on_one_branch(
    head: pd.DataFrame, trunk: pd.DataFrame
) -> tuple[pd.DataFrame, list[BaseCaveat]]:
    """Where the main branch and others have measured the head alike, its runs count."""
    on_trunk = head["run"].isin(trunk["run"])
    covered = on_trunk.groupby([head[name] for name in ALIKE]).transform("any")
    left_out = covered & ~on_trunk & head["pull_request"].isna()
    branches = tuple(sorted(set(head.loc[left_out, "branch"]) - set(head.loc[on_trunk, "branch"])))
    if not branches:
        return head, []
    return head[~left_out], [BaseCaveat("other_branches", branches=branches)]


def _base_runs(
    references: References, project: Project, side: Side, merge_base: str | None
) -> tuple[pd.DataFrame, str]:
    """With the commit that was asked for, which may have none."""
    runs, reference = project.runs, side.reference
    if is_latest(reference):
        named = references.runs_of(side)
    elif (named := runs[runs["run"] == reference]).empty:
        if side.tag and not known_commits(project, reference):
            references.runs_of(side)  # Says that it has no run.
        asked = reference if reference == merge_base else known_commit(project, reference)
        return runs[runs["commit"] == asked], asked
    # As they are stored, since an inherited run has taken its branch's name.
    return runs.loc[named.index], named["commit"].iloc[0]


def _pinned(side: Side, named: pd.DataFrame, asked: str, project: Project, head: str) -> str:
    """What picks the base for good: its SHA, unless that may pick another branch's runs."""
    if not side.branch or (project.runs["commit"] == asked).sum() == len(named):
        return asked
    if len(named) == 1:
        return str(named["run"].iloc[0])
    return BRANCH + side.branch if asked == head else asked


def _devices_lacking(base: pd.DataFrame, head: pd.DataFrame) -> list[str]:
    """A target that the base was only built for is no device that a timed head lacks."""
    alike = base[base["kind"].eq("built").isin(head["kind"].eq("built"))]
    return sorted(set(alike["device"]) - set(head["device"]))


def _base_to_use(
    base: Side | None, merge_base: Side, project: Project
) -> tuple[Side, list[BaseCaveat]]:
    """What the base branch gained after a pull request forked is not the pull request's doing."""
    if base is None or base.branch in project.branch_names:
        return merge_base, []
    runs, reference, fork = project.runs, base.reference, merge_base.reference
    if base.branch or (runs["run"] == reference).any():
        return base, []
    try:
        asked = (
            find_runs(project.trunk, reference)["commit"].iloc[0]
            if is_latest(reference)
            else known_commit(project, reference)
        )
    except InputError:
        if not re.fullmatch("[0-9a-f]{40,64}", reference):
            raise
        asked = reference
    else:
        before = set(ancestors(fork, project.parents))
        of_a_pull_request = runs.loc[runs["commit"] == asked, "pull_request"].notna().any()
        if asked in before or of_a_pull_request or before.isdisjoint(runs["commit"]):
            return base, []
    return merge_base, [BaseCaveat("merge_base", asked=asked, used=fork)] * (asked != fork)


def _runs_like(runs: pd.DataFrame, head: pd.DataFrame) -> pd.DataFrame:
    return runs[(runs[ALIKE] == head[ALIKE].iloc[0]).all(axis=1)]


def _baseline(
    head: pd.DataFrame, named: pd.DataFrame, spare: pd.DataFrame, lineage: list[str], asked: str
) -> tuple[pd.DataFrame, list[BaseCaveat]]:
    """The base's runs, else those of its nearest ancestor among the `spare` runs."""
    if len(found := _runs_like(named, head)):
        return found, []
    device, kind = head.iloc[0][["device", "kind"]]
    spare = _runs_like(spare, head)
    measured = set(spare["commit"])
    back = next((n for n, commit in enumerate(lineage) if n and commit in measured), None)
    has_others = bool((named["device"] == device).any())
    note = BaseCaveat("no_run", device, asked, run_kind=kind, has_other_runs=has_others)
    if back is None:
        return found, [note]
    note = replace(note, kind="ancestor", used=lineage[back], count=back)
    return spare[spare["commit"] == lineage[back]], [note]


def nearest_branch(runs: pd.DataFrame, project: Project, branches: set[str]) -> pd.DataFrame:
    """Those in the history of the head's `branches`; else those on the main branch; else all."""
    own = [run for name in branches for run in project.history(name)["run"]]
    choices = (runs[runs["run"].isin(names)] for names in (own, project.trunk["run"]))
    return next(filter(len, choices), runs)


def _match(project: Project, base: pd.DataFrame, head: pd.DataFrame) -> Match:
    """Its past is the base's branch up to the base. A pull request's is the main one."""
    if base.empty:
        return Match(base, head, base, base)
    line = project.trunk
    if len(on_branch := tracked(base)):
        line = project.history(on_branch["branch"].iloc[-1])
    line = _runs_like(line, head)[base.columns]
    line = line[(line["position"] <= base["position"].iloc[0]) & ~line["run"].isin(head["run"])]
    past = line[:0] if head["kind"].iloc[0] == "built" else last_nights(line, PAST_NIGHTS)
    earlier = line[~line["run"].isin(base["run"]) & (line["commit"] != head["commit"].iloc[0])]
    return Match(base, head, past, earlier)


def last_nights(runs: pd.DataFrame, count: int) -> pd.DataFrame:
    night = runs.groupby(["position", runs["date"].dt.floor("D")]).ngroup()
    return runs[night > night.max() - count]


def _partial(runs: pd.DataFrame) -> list[BaseCaveat]:
    if runs.empty or (runs["state"] == "complete").any():
        return []
    device, done, planned = runs.iloc[-1][["device", "kernels", "planned"]]
    return [BaseCaveat("partial", device, count=done, planned=planned)]


def usual_sides(references: References, scope: Scope, head: str | None) -> tuple[str | None, str]:
    """The head, by default the latest commit, and the last commit before it on its branch.

    A pull request's base is its merge base, and that of a commit whose branch was not asked for is
    its fork. A first commit that ran twice gives its last two runs. Otherwise there is no base.
    """
    side = references.side(references.narrowed(scope, head), head or LATEST)
    own = references.runs_of(side)
    project = references.history.projects[own["project"].iloc[-1]]
    own, _ = _on_one_branch(own, project.trunk)
    last = own.iloc[-1]
    head = head or last["commit"]
    if pd.notna(last["merge_base"]):
        return last["merge_base"], head
    line = project.trunk if pd.notna(last["pull_request"]) else project.history(last["branch"])
    line = line[line["device"].isin(own["device"]) & line["kind"].isin(own["kind"])]
    line = line[line["position"] < last["position"]]
    parts = [line[line["inherited"]], line[~line["inherited"]]]
    if side.scope.branch or last["branch"] in MAIN_BRANCHES:
        parts.reverse()
    for earlier in filter(None, (part["commit"].tolist() for part in parts)):
        measured = set(earlier)
        known = (c for c in ancestors(last["commit"], project.parents) if c in measured)
        return next(known, earlier[-1]), head
    for _, alike in own.groupby(["device", "kind"]):
        if len(alike) > 1:
            return alike["run"].iloc[-2], alike["run"].iloc[-1]
    return None, head


def variants_of(store: Store, runs: pd.DataFrame) -> list[str]:
    """The most used first."""
    with store.read() as connection:
        return queries.read_variants(connection, runs["run_key"])


def variant_runs(store: Store, variant: str) -> list[int]:
    """The keys of the runs that have a kernel of this variant."""
    with store.read() as connection:
        return queries.read_variant_runs(connection, variant)
