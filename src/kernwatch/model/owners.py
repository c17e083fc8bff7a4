"""Whose kernels are whose."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Owner:
    """One `[[owners]]` table of kernwatch.toml. The last that matches a kernel owns it."""

    name: str
    # As for `alert_settings.matches`.
    kernels: tuple[str, ...]
    # The variable that holds their webhook.
    webhook_env: str = ""
