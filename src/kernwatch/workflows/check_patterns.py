"""The settings' patterns that match no stored kernel, and so do nothing."""

from collections.abc import Iterator

from kernwatch.model.alert_settings import matches
from kernwatch.settings import Settings
from kernwatch.store.check import StoreProblem
from kernwatch.store.database import Store
from kernwatch.store.queries import read_kernel_names

_FIX = "Correct it in kernwatch.toml. It is a shell pattern for PROBLEM or BACKEND:PROBLEM."


def check_patterns(store: Store, settings: Settings) -> Iterator[StoreProblem]:
    patterns = [(f"owner {own.name}", name) for own in settings.owners for name in own.kernels]
    patterns += [("mute", name) for name in settings.alerts.muted_patterns]
    patterns += [("min_change", name) for name, _ in settings.alerts.min_changes]
    if not (patterns and store.exists):
        return
    with store.read() as connection:
        kernels = read_kernel_names(connection)
    for subject, pattern in dict.fromkeys(patterns) if kernels else ():
        if not any(matches(pattern, *kernel) for kernel in kernels):
            problem = f"The pattern {pattern!r} matches no stored kernel."
            yield StoreProblem("warning", "settings", subject, problem, _FIX)


def owner_warnings(store: Store, settings: Settings) -> Iterator[str]:
    """For a list by owner, which such a pattern would leave empty."""
    for one in check_patterns(store, settings):
        if one.subject.startswith("owner "):
            yield f"Warning: {one.subject}: {one.problem} {one.fix}"
