"""Taking a bad run out of every answer, and bringing it back."""

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.runs import LATEST, Scope, find_runs, list_runs
from kernwatch.store.database import Store
from kernwatch.store.events import read_hidden_runs, set_hidden

HIDDEN_KEYS = ("hidden_at", "hidden_reason")
MAX_REASON = 10_000
_MOST_NAMED = 12


def list_hidden(store: Store, scope: Scope) -> pd.DataFrame:
    """As `list_runs`, with `HIDDEN_KEYS`."""
    with store.read() as connection:
        runs = read_hidden_runs(connection)
    for column in ("project", "branch", "device"):
        if (wanted := getattr(scope, column)) and len(runs):
            runs = runs[runs[column].str.lower() == wanted.lower()]
    return runs


def hide_run(store: Store, reference: str, reason: str = "") -> tuple[str, bool]:
    """Gives the run's id, and whether anything changed. A new reason replaces the old."""
    if len(reason) > MAX_REASON:
        raise InputError(f"A reason holds {MAX_REASON:,} characters. Shorten it.")
    shown, hidden = list_runs(store, Scope()), list_hidden(store, Scope())
    run = _one_run(reference, shown, hidden)
    is_news = bool(reason) or run not in set(hidden["run"])
    if is_news:
        set_hidden(store, run, hidden=True, reason=reason.encode(errors="replace").decode())
    return run, is_news


def unhide_run(store: Store, reference: str) -> tuple[str, bool]:
    """Gives the run's id, and whether it was hidden."""
    shown, hidden = list_runs(store, Scope()), list_hidden(store, Scope())
    run = _one_run(reference, hidden, shown)
    if was_hidden := run in set(hidden["run"]):
        set_hidden(store, run, hidden=False)
    return run, was_hidden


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
