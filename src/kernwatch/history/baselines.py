"""Which runs are the two sides of a comparison, and which give their noise."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.runs import (
    LATEST,
    Parents,
    Scope,
    ancestors,
    find_runs,
    in_scope,
    load_ancestry,
    load_parents,
    main_line,
    tracked,
    without_orphans,
)
from kernwatch.store import queries
from kernwatch.store.commits import ambiguous
from kernwatch.store.database import Connection, Store

PAST_NIGHTS = 40
ALIKE = ["device", "kind", "method"]


@dataclass(frozen=True)
class BaseCaveat:
    """How the base that was used falls short of the one that was asked for."""

    kind: Literal[
        "unknown_ancestors", "merge_base", "no_run", "ancestor", "partial", "earlier_results"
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
    kind: Literal["commits", "files", "devices", "variants"]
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


def match_runs(connection: Connection, scope: Scope, base: str | None, head: str) -> Matched:
    """With no `base`, that is the head's merge base, or else its parent."""
    every = queries.read_runs(connection)
    ancestry = load_parents(connection, every)
    runs = in_scope(every, scope)
    # `latest~N` does not count the commits that a force-push dropped.
    counted = any(side.startswith(LATEST) for side in (base or "", head))
    reachable = without_orphans(runs, ancestry) if counted else runs
    head_runs = find_runs(reachable if head.startswith(LATEST) else runs, head)
    project, head_commit = head_runs.iloc[-1][["project", "commit"]]
    head_runs, reachable = (rows[rows["project"] == project] for rows in (head_runs, reachable))
    # A pull request's base is on another branch, and may have run only on another device.
    everywhere, parents = every[every["project"] == project], ancestry[project]
    others = everywhere[~everywhere["run"].isin(head_runs["run"])]
    trunk = _trunk(everywhere, ancestry)
    proposed = not head_runs["run"].isin(trunk["run"]).all()
    merge_base = next(reversed(head_runs["merge_base"].dropna().tolist()), None)
    base, notes = _base_to_use(base, merge_base, everywhere, parents)
    if not (base := base or parents.get(head_commit)):
        matches = [Match(own[:0], own, own[:0], own[:0]) for _, own in head_runs.groupby(ALIKE)]
        sides = ComparedSides("commits", None, head_commit, ("", head_commit), scope)
        return Matched(sides, matches, [BaseCaveat("unknown_ancestors")], proposed=proposed)
    if base.startswith(LATEST) or (everywhere["run"] == base).any():
        named = find_runs(reachable if base.startswith(LATEST) else everywhere, base)
        asked = named["commit"].iloc[0]
    else:
        asked = base if base == merge_base else known_commit(everywhere, parents, base)
        named = everywhere[everywhere["commit"] == asked]
    base_reference = base if (named["run"] == base).any() else asked
    head_reference = head if (head_runs["run"] == head).any() else head_commit
    if base_reference == head_reference:
        raise InputError(
            f"Both sides are {head_reference[:24]}. Give two commits, or the ids of two runs of "
            "this one; `kernwatch runs` lists them."
        )
    if base_reference == base and base != asked:
        head_runs, others = head_runs[head_runs["run"] != base], everywhere
    named = named[named["run"].isin(others["run"])]
    lineage = [] if base_reference != asked else list(ancestors(asked, parents))

    matches, history = [], without_orphans(tracked(others), ancestry)
    for _, own in head_runs.groupby(ALIKE):
        found, note = _baseline(own, named, others, lineage, trunk, asked)
        past = _past(own, found, trunk)
        earlier = _earlier(own, found, history, trunk, parents)
        matches.append(
            Match(found, own, past[:0] if own["kind"].iloc[0] == "built" else past, earlier)
        )
        notes += [*note, *_partial(found)]
    if not matches:
        raise InputError(f"{base} is the only run of {head_commit[:12]}. Give two different runs.")
    used = [match.base["commit"].iloc[0] for match in matches if len(match.base)]
    of_base = pd.concat([named, others[others["commit"].isin(used if named.empty else [])]])
    only = [] if scope.device else _devices_lacking(of_base, head_runs)
    base_commit = asked if asked in used else next(iter(used), None)
    if base_reference == asked and len(set(used)) == 1:
        base_reference = used[0]
    names = base_reference, head_reference
    sides = ComparedSides("commits", base_commit, head_commit, names, scope)
    return Matched(sides, matches, notes, only, asked, proposed)


def _devices_lacking(base: pd.DataFrame, head: pd.DataFrame) -> list[str]:
    """A target that the base was only built for is no device that a timed head lacks."""
    alike = base[base["kind"].isin(head["kind"])]
    return sorted(set(alike["device"]) - set(head["device"]))


def _trunk(runs: pd.DataFrame, ancestry: Parents) -> pd.DataFrame:
    """The history that comparisons take their noise from."""
    return without_orphans(main_line(tracked(runs)), ancestry)


def _base_to_use(
    base: str | None, merge_base: str | None, runs: pd.DataFrame, parents: Mapping[str, str]
) -> tuple[str | None, list[BaseCaveat]]:
    """What the base branch gained after a pull request forked is not the pull request's doing."""
    if merge_base is None or (runs["run"] == base).any():
        return base, []
    if base is None or base in set(tracked(runs)["branch"]):
        return merge_base, []
    try:
        counted = base.startswith(LATEST)
        asked = (
            find_runs(runs, base)["commit"].iloc[0]
            if counted
            else known_commit(runs, parents, base)
        )
    except InputError:
        if not re.fullmatch("[0-9a-f]{40,64}", base):
            raise
        asked = base
    else:
        before = set(ancestors(merge_base, parents))
        of_a_pull_request = runs.loc[runs["commit"] == asked, "pull_request"].notna().any()
        if asked in before or of_a_pull_request or before.isdisjoint(runs["commit"]):
            return base, []
    note = BaseCaveat("merge_base", asked=asked, used=merge_base)
    return merge_base, [note] * (asked != merge_base)


def known_commit(runs: pd.DataFrame, parents: Mapping[str, str], reference: str) -> str:
    """A commit that has a run, or that is an ancestor of one that has."""
    wanted = reference.strip().lower()
    unmeasured = {c for c in (*parents, *parents.values()) if wanted and c.startswith(wanted)}
    measured = {commit for commit in runs["commit"].unique() if commit.startswith(wanted)}
    if measured or not unmeasured:
        return str(find_runs(runs, reference)["commit"].iloc[0])
    if len(unmeasured) > 1:
        raise ambiguous(reference, sorted(unmeasured)[:12])
    return unmeasured.pop()


def _runs_like(runs: pd.DataFrame, head: pd.DataFrame) -> pd.DataFrame:
    return runs[(runs[ALIKE] == head[ALIKE].iloc[0]).all(axis=1)]


def _baseline(
    head: pd.DataFrame,
    named: pd.DataFrame,
    others: pd.DataFrame,
    lineage: list[str],
    trunk: pd.DataFrame,
    asked: str,
) -> tuple[pd.DataFrame, list[BaseCaveat]]:
    """The base's runs, else those of its nearest measured ancestor."""
    device, kind = head.iloc[0][["device", "kind"]]
    found, notes = _runs_like(named, head), []
    if found.empty:
        candidates = _runs_like(tracked(others), head)
        candidates = candidates[candidates["commit"] != head["commit"].iloc[0]]
        # The branch under test is no baseline for itself.
        under_test = set(head["branch"]) - set(trunk["branch"])
        candidates = candidates[~candidates["branch"].isin(under_test)]
        measured = set(candidates["commit"])
        back = next((n for n, commit in enumerate(lineage) if n and commit in measured), None)
        has_others = bool((named["device"] == device).any())
        note = BaseCaveat("no_run", device, asked, run_kind=kind, has_other_runs=has_others)
        if back is None:
            return found, [note]
        found = candidates[candidates["commit"] == lineage[back]]
        notes = [replace(note, kind="ancestor", used=lineage[back], count=back)]
    on_trunk = found[found["run"].isin(trunk["run"])]
    return (on_trunk if len(on_trunk) else found), notes


def _past(head: pd.DataFrame, base: pd.DataFrame, trunk: pd.DataFrame) -> pd.DataFrame:
    """The main branch's last nights up to the base, without the commit under test."""
    if base.empty:
        return base[:0]
    past = _runs_like(trunk, head)
    past = past[(past["position"] <= base["position"].iloc[0]) & ~past["run"].isin(head["run"])]
    return last_nights(past, PAST_NIGHTS)


def last_nights(runs: pd.DataFrame, count: int) -> pd.DataFrame:
    night = runs.groupby(["position", runs["date"].dt.floor("D")]).ngroup()
    return runs[night > night.max() - count]


def _earlier(
    head: pd.DataFrame,
    base: pd.DataFrame,
    history: pd.DataFrame,
    trunk: pd.DataFrame,
    parents: Mapping[str, str],
) -> pd.DataFrame:
    """The base's branch up to the base, with what it inherits. A pull request's is the main one."""
    if base.empty:
        return base
    commit, position = base.iloc[0][["commit", "position"]]
    runs = _runs_like(history, head)
    runs = runs[~runs["run"].isin(base["run"]) & (runs["commit"] != head["commit"].iloc[0])]
    on_branch = runs["branch"].isin((trunk if tracked(base).empty else base)["branch"])
    inherited = runs["commit"].isin(set(ancestors(commit, parents))) & runs["run"].isin(
        trunk["run"]
    )
    return runs[(on_branch & (runs["position"] <= position)) | inherited]


def _partial(runs: pd.DataFrame) -> list[BaseCaveat]:
    if runs.empty or (runs["state"] == "complete").any():
        return []
    device, done, planned = runs.iloc[-1][["device", "kernels", "planned"]]
    return [BaseCaveat("partial", device, count=done, planned=planned)]


def usual_sides(store: Store, scope: Scope, head: str | None) -> tuple[str | None, str]:
    """The head, by default the latest commit, and the main branch's last commit before it.

    A pull request's base is its merge base. A first commit that ran twice gives its last two runs.
    With nothing before the head, there is no base.
    """
    every, ancestry = load_ancestry(store)
    runs = in_scope(every, scope)
    own = find_runs(runs, head) if head else find_runs(without_orphans(runs, ancestry), LATEST)
    last = own.iloc[-1]
    if pd.notna(last["merge_base"]):
        return last["merge_base"], head or last["commit"]
    trunk = _trunk(every[every["project"] == last["project"]], ancestry)
    trunk = trunk[trunk["device"].isin(own["device"]) & trunk["kind"].isin(own["kind"])]
    parents = ancestry[last["project"]]
    earlier = trunk.loc[trunk["position"] < last["position"], "commit"].tolist()
    measured = set(earlier)
    forks = (commit for commit in ancestors(last["commit"], parents) if commit in measured)
    if base := next(forks, None) or next(reversed(earlier), None):
        return base, head or last["commit"]
    for _, alike in own.groupby(["device", "kind"]):
        if len(alike) > 1:
            return alike["run"].iloc[-2], alike["run"].iloc[-1]
    return None, head or last["commit"]


def variants_of(store: Store, runs: pd.DataFrame) -> list[str]:
    """The most used first."""
    with store.read() as connection:
        return queries.read_variants(connection, runs["run_key"])
