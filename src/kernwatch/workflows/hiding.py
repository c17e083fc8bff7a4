"""Taking a bad run out of every answer, and bringing it back."""

from typing import NamedTuple

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.runs import LATEST, Scope, find_runs, list_runs
from kernwatch.store.database import Store
from kernwatch.store.events import read_hidden_runs, set_hidden
from kernwatch.workflows.context import Context

HIDDEN_KEYS = ("hidden_at", "hidden_reason")
MAX_REASON = 10_000
_MOST_NAMED = 12


class HidingResult(NamedTuple):
    run: str
    # False if the run was already in that state.
    changed: bool


def list_hidden(store: Store, scope: Scope) -> pd.DataFrame:
    """As `list_runs`, with `HIDDEN_KEYS`."""
    with store.read() as connection:
        runs = read_hidden_runs(connection)
    for column in ("project", "branch", "device"):
        if (wanted := getattr(scope, column)) and len(runs):
            runs = runs[runs[column].str.lower() == wanted.lower()]
    return runs


def hide(reference: str, reason: str, context: Context) -> HidingResult:
    store = context.open_store(for_reading=True)
    result = hide_run(store, reference, reason)
    context.refresh_alerts(store)
    return result


def hide_run(store: Store, reference: str, reason: str = "") -> HidingResult:
    """Leaves the alerts to the next reader. A new reason replaces the old."""
    if len(reason) > MAX_REASON:
        raise InputError(f"A reason holds {MAX_REASON:,} characters. Shorten it.")
    hidden = list_hidden(store, Scope())
    run = _one_run(reference, list_runs(store, Scope()), hidden)
    if changed := bool(reason) or run not in set(hidden["run"]):
        set_hidden(store, run, hidden=True, reason=reason.encode(errors="replace").decode())
    return HidingResult(run, changed)


def unhide(reference: str, context: Context) -> HidingResult:
    store = context.open_store(for_reading=True)
    hidden = list_hidden(store, Scope())
    run = _one_run(reference, hidden, list_runs(store, Scope()))
    if changed := run in set(hidden["run"]):
        set_hidden(store, run, hidden=False)
    context.refresh_alerts(store)
    return HidingResult(run, changed)


def _one_run(reference: str, likely: pd.DataFrame, others: pd.DataFrame) -> str:
    """By its id, a unique start of it, or a commit that has only one of the `likely` runs."""
    every = pd.concat([runs for runs in (likely, others) if len(runs)] or [likely])
    if reference in set(every["run"]):
        return reference
    names = [name for name in every["run"] if reference and name.startswith(reference)]
    if not names:
        try:
            runs = find_runs(likely if reference.startswith(LATEST) else every, reference)
        except InputError:
            raise InputError(
                f"Unknown run {reference[:80]!r}. `kernwatch runs` lists their ids, and `kernwatch "
                "runs --hidden` those of the hidden ones."
            ) from None
        names = runs["run"].tolist()
    names = [name for name in names if name in set(likely["run"])] or names
    if len(names) > 1:
        listing = ", ".join(names[-_MOST_NAMED:])
        raise InputError(f"{reference} fits {len(names):,} runs. Give one's id, such as {listing}.")
    return str(names[0])
