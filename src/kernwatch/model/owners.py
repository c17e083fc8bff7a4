"""Whose kernels are whose."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernwatch.model.alert_settings import matches

# In a filter, an assignment or the settings, the name that stands for no one.
NOBODY = "none"


@dataclass(frozen=True)
class Owner:
    """One `[[owners]]` table of kernwatch.toml. The last that matches a kernel owns it."""

    name: str
    # As for `alert_settings.matches`.
    kernels: tuple[str, ...]
    # The variable that holds their webhook.
    webhook_env: str = ""


def owner_of(owners: Sequence[Owner], problem: str, backend: str) -> str:
    """Empty if it has none."""
    for owner in reversed(owners):
        if any(matches(pattern, problem, backend) for pattern in owner.kernels):
            return "" if owner.name == NOBODY else owner.name
    return ""
