"""What to compare when a visitor names no side, or only one."""

import pandas as pd

from kernwatch.query.lines import ancestors, trunk_of, without_orphans
from kernwatch.query.runs import LATEST, Scope, find_runs, list_runs
from kernwatch.store import browse
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Store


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
        return browse.read_variants(connection, runs["run_key"])
