"""Which runs stand on the two sides of a comparison, and which give their noise."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.lines import ancestors, trunk_of, without_orphans
from kernwatch.history.runs import LATEST, Scope, find_runs, list_runs, tracked
from kernwatch.model.metric import count_of
from kernwatch.store import queries
from kernwatch.store.commits import ambiguous, read_parents
from kernwatch.store.database import Store

# Which runs stand on the two sides of a comparison, and which tell their noise.


PAST_NIGHTS = 40
_ALIKE = ["device", "kind", "method"]


@dataclass(frozen=True)
class Match:
    """The runs of one device, kind and method. `past` ends with the base."""

    base: pd.DataFrame
    head: pd.DataFrame
    past: pd.DataFrame
    # The runs before the base on its branch, whose results stand in where it has none.
    earlier: pd.DataFrame


@dataclass(frozen=True)
class Matched:
    matches: list[Match]
    # The base commit that was used; None with no baseline.
    base_commit: str | None
    head_commit: str
    # What names the sides for good: a full SHA, or a run's id.
    base_reference: str
    head_reference: str
    notes: list[str]
    # The commit that the base stands for, measured or not.
    asked: str | None
    # Whether the head is off the main branch.
    proposed: bool
    # The devices on which the base ran and the head did not.
    only_base: Sequence[str] = ()


def match_runs(store: Store, scope: Scope, base: str | None, head: str) -> Matched:
    """With no `base`, that is the head's merge base, or else its parent."""
    runs = list_runs(store, scope)
    head_runs = _find(store, runs, head)
    project, head_commit = head_runs.iloc[-1][["project", "commit"]]
    head_runs, runs = (rows[rows["project"] == project] for rows in (head_runs, runs))
    with store.read() as connection:
        parents = read_parents(connection, project)
    # A pull request's base is on another branch, and may have run only on another device.
    everywhere = list_runs(store, Scope(project))
    others = everywhere[~everywhere["run"].isin(head_runs["run"])]
    trunk = trunk_of(store, everywhere)
    proposed = not head_runs["run"].isin(trunk["run"]).all()
    merge_base = next(reversed(head_runs["merge_base"].dropna().tolist()), None)
    base, notes = _base_to_use(base, merge_base, everywhere, parents)
    if not (base := base or parents.get(head_commit)):
        matches = [Match(own[:0], own, own[:0], own[:0]) for _, own in head_runs.groupby(_ALIKE)]
        notes = [
            "No baseline: the commit's ancestors are unknown. Collect it from a full checkout."
        ]
        return Matched(matches, None, head_commit, "", head_commit, notes, None, proposed)
    if base.startswith(LATEST) or (everywhere["run"] == base).any():
        named = _find(store, runs if base.startswith(LATEST) else everywhere, base)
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

    matches, history = [], without_orphans(store, tracked(others))
    for _, own in head_runs.groupby(_ALIKE):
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
    only = [] if scope.device else devices_lacking(of_base, head_runs)
    if only:
        notes.append(f"Only the base ran on {', '.join(only)}.")
    base_commit = asked if asked in used else next(iter(used), None)
    if base_reference == asked and len(set(used)) == 1:
        base_reference = used[0]
    return Matched(
        matches,
        base_commit,
        head_commit,
        base_reference,
        head_reference,
        notes,
        asked,
        proposed,
        only,
    )


def devices_lacking(base: pd.DataFrame, head: pd.DataFrame) -> list[str]:
    """A target that the base was only built for is no device that a timed head lacks."""
    alike = base[base["kind"].isin(head["kind"])]
    return sorted(set(alike["device"]) - set(head["device"]))


def _find(store: Store, runs: pd.DataFrame, reference: str) -> pd.DataFrame:
    counted = reference.startswith(LATEST)
    return find_runs(without_orphans(store, runs) if counted else runs, reference)


def _base_to_use(
    base: str | None, merge_base: str | None, runs: pd.DataFrame, parents: dict[str, str]
) -> tuple[str | None, list[str]]:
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
    note = f"The pull request lacks {asked[:12]}, so the base is its merge base, {merge_base[:12]}."
    return merge_base, [note] * (asked != merge_base)


def known_commit(runs: pd.DataFrame, parents: dict[str, str], reference: str) -> str:
    """A commit that has a run, or that is an ancestor of one that has."""
    wanted = reference.strip().lower()
    unmeasured = {c for c in (*parents, *parents.values()) if wanted and c.startswith(wanted)}
    measured = {commit for commit in runs["commit"].unique() if commit.startswith(wanted)}
    if measured or not unmeasured:
        return str(find_runs(runs, reference)["commit"].iloc[0])
    if len(unmeasured) > 1:
        raise ambiguous(reference, sorted(unmeasured)[:12])
    return unmeasured.pop()


def _like(runs: pd.DataFrame, head: pd.DataFrame) -> pd.DataFrame:
    return runs[(runs[_ALIKE] == head[_ALIKE].iloc[0]).all(axis=1)]


def _baseline(
    head: pd.DataFrame,
    named: pd.DataFrame,
    others: pd.DataFrame,
    lineage: list[str],
    trunk: pd.DataFrame,
    asked: str,
) -> tuple[pd.DataFrame, list[str]]:
    """The base's runs, else those of its nearest measured ancestor, with a note that says so."""
    device, kind = head.iloc[0][["device", "kind"]]
    found, notes = _like(named, head), []
    if found.empty:
        candidates = _like(tracked(others), head)
        candidates = candidates[candidates["commit"] != head["commit"].iloc[0]]
        # The branch under test is no baseline for itself.
        under_test = set(head["branch"]) - set(trunk["branch"])
        candidates = candidates[~candidates["branch"].isin(under_test)]
        measured = set(candidates["commit"])
        back = next((n for n, commit in enumerate(lineage) if n and commit in measured), None)
        missing = f"{asked[:12]} has no {kind} run on {device}"
        if (named["device"] == device).any():
            missing += " by this method (imported, measured and built runs are never compared)"
        if back is None:
            return found, [f"No baseline: {missing}, and no known ancestor of it has one."]
        found = candidates[candidates["commit"] == lineage[back]]
        notes = [
            f"{missing}, so the baseline is its nearest measured ancestor, {lineage[back][:12]}, "
            f"{count_of(back, 'commit')} back."
        ]
    on_trunk = found[found["run"].isin(trunk["run"])]
    return (on_trunk if len(on_trunk) else found), notes


def _past(head: pd.DataFrame, base: pd.DataFrame, trunk: pd.DataFrame) -> pd.DataFrame:
    """The main branch's last nights up to the base, without the commit under test."""
    if base.empty:
        return base[:0]
    past = _like(trunk, head)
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
    parents: dict[str, str],
) -> pd.DataFrame:
    """The base's branch up to the base, with what it inherits. A pull request's is the main one."""
    if base.empty:
        return base
    commit, position = base.iloc[0][["commit", "position"]]
    runs = _like(history, head)
    runs = runs[~runs["run"].isin(base["run"]) & (runs["commit"] != head["commit"].iloc[0])]
    on_branch = runs["branch"].isin((trunk if tracked(base).empty else base)["branch"])
    inherited = runs["commit"].isin(set(ancestors(commit, parents))) & runs["run"].isin(
        trunk["run"]
    )
    return runs[(on_branch & (runs["position"] <= position)) | inherited]


def _partial(runs: pd.DataFrame) -> list[str]:
    if runs.empty or (runs["state"] == "complete").any():
        return []
    device, done, planned = runs.iloc[-1][["device", "kernels", "planned"]]
    what = f"{done:,} of {planned:,} kernels" if done < planned else "some shards are missing"
    return [f"The base's run on {device} is partial: {what}."]


# What to compare when a visitor names no side, or only one.


def usual_sides(store: Store, scope: Scope, head: str | None) -> tuple[str | None, str]:
    """The head, by default the latest commit, and the main branch's last commit before it.

    A pull request's base is its merge base. A first commit that ran twice gives its last two runs.
    With nothing before the head, there is no base.
    """
    runs = list_runs(store, scope)
    own = find_runs(runs, head) if head else find_runs(without_orphans(store, runs), LATEST)
    last = own.iloc[-1]
    if pd.notna(last["merge_base"]):
        return last["merge_base"], head or last["commit"]
    trunk = trunk_of(store, list_runs(store, Scope(last["project"])))
    trunk = trunk[trunk["device"].isin(own["device"]) & trunk["kind"].isin(own["kind"])]
    with store.read() as connection:
        parents = read_parents(connection, last["project"])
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
