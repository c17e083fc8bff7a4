"""Lasting settings, from `kernwatch.toml`. Flags and environment variables win over them."""

import math
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from kernwatch import paths, secrecy
from kernwatch.errors import InputError, unknown
from kernwatch.github import Proposal, of_checkout, of_workflow
from kernwatch.model.alert import AlertSettings

ClockName = Literal["profiler", "events", "host"]
CLOCKS = get_args(ClockName)

_FILE_NAME = "kernwatch.toml"
_reviewed = ContextVar[Proposal | None]("reviewed", default=None)
_PATH_KEYS = ("db", "repo")


@dataclass(frozen=True)
class Settings:
    db: str = ""
    project: str = ""
    branch: str = ""
    repo: str = ""
    # For GPUs. Empty means the profiler, or a fallback for a backend that it does not see.
    clock: str = ""
    url: str = "http://localhost:8501"
    webhook: str = field(default="", repr=False)
    # Further variables that workers and compilers get: names, or patterns such as MY_TOOL_*.
    pass_env: list[str] = field(default_factory=list)
    # Further names that the dashboard is served under.
    allowed_hosts: list[str] = field(default_factory=list)
    # With Streamlit's login, who may triage: addresses, or domains such as @example.com.
    triage_users: list[str] = field(default_factory=list)
    # Backend name to toolchain name or path.
    toolchains: dict[str, str] = field(default_factory=dict)
    alerts: AlertSettings = field(default_factory=AlertSettings)

    def store_path(self, flag: Path | None = None) -> Path:
        chosen = flag or os.environ.get("KERNWATCH_DB") or self.db or paths.default_store()
        return Path(chosen).expanduser().absolute()

    @property
    def checkout(self) -> Path | None:
        return Path(self.repo) if self.repo else None

    @property
    def base_url(self) -> str:
        return (os.environ.get("KERNWATCH_URL") or self.url).rstrip("/")

    @property
    def webhook_url(self) -> str:
        return (os.environ.get("KERNWATCH_WEBHOOK") or self.webhook).strip()

    @property
    def passed_names(self) -> list[str]:
        return _listed("KERNWATCH_PASS_ENV") or self.pass_env

    @property
    def host_names(self) -> list[str]:
        return _listed("KERNWATCH_ALLOWED_HOSTS") or self.allowed_hosts

    @property
    def triagers(self) -> list[str]:
        return _listed("KERNWATCH_TRIAGE_USERS") or self.triage_users


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def load_settings(proposal: Proposal | None = None) -> Settings:
    """A change under review does not set its own gate: its file counts as at the merge base."""
    path, content, _ = _find_file(proposal)
    if path is None:
        return Settings()
    try:
        text = (path.read_bytes() if content is None else content).decode("utf-8-sig")
        values: dict[str, Any] = tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from error
    secrecy.hide(str(values.get("webhook", "")))
    defaults = {item.name: getattr(Settings(), item.name) for item in fields(Settings)}
    for key, value in values.items():
        if key not in defaults:
            raise InputError(f"{path}: {unknown('setting', key, defaults)}")
        if key == "alerts":
            values[key] = _alert_settings(value, path)
        elif isinstance(defaults[key], list):
            if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
                raise InputError(f"{path}: {key} must be a list of texts in quotes, not {value!r}.")
        elif not isinstance(value, type(defaults[key])):
            kind = "a table" if isinstance(defaults[key], dict) else "text in quotes"
            raise InputError(f"{path}: {key} must be {kind}, not {value!r}.")
        if key == "clock" and value not in CLOCKS:
            raise InputError(f"{path}: {unknown('clock', value, CLOCKS)}")
        if key in _PATH_KEYS:
            values[key] = str(path.parent / Path(value).expanduser())
    for backend, name in values.get("toolchains", {}).items():
        if "/" in str(name):
            values["toolchains"][backend] = str(path.parent / Path(name).expanduser())
    return Settings(**values)


def unused_settings(proposal: Proposal | None = None) -> list[str]:
    """A sentence if the file that is there is not what counts."""
    return _find_file(proposal)[2]


def checkout_proposal(base: str, head: str) -> Proposal | None:
    """For comparing these sides: the checked-out branch, if it may have changed the settings.

    It asks git alone, since the settings also say which store knows the merge base.
    """
    return of_checkout(_local_file(), base, head)


@contextmanager
def reviewing_checkout(base: str, head: str) -> Iterator[None]:
    """For comparing these sides, since the settings also say which store names their merge base."""
    token = _reviewed.set(of_checkout(_local_file(), base, head))
    try:
        yield
    finally:
        _reviewed.reset(token)


def _alert_settings(table: Any, path: Path) -> AlertSettings:
    if not isinstance(table, dict):
        raise InputError(f"{path}: alerts must be a table, not {table!r}.")
    known = [item.name for item in fields(AlertSettings)]
    for key, value in table.items():
        if key not in known:
            raise InputError(f"{path}: {unknown('alerts setting', key, known)}")
        if key == "mute":
            sound = isinstance(value, list) and all(isinstance(item, str) for item in value)
            wanted = 'a list of patterns, such as ["torch:conv-*"]'
        else:
            limit = 1 if key == "min_change" else math.inf
            sound = type(value) in (int, float) and 0 <= value < limit
            wanted = "a share below 1, such as 0.02 for 2%" if limit == 1 else "a number of hours"
        if not sound:
            raise InputError(f"{path}: alerts.{key} must be {wanted}, not {value!r}.")
    values: dict[str, Any] = table | {"mute": tuple(table.get("mute", ()))}
    return AlertSettings(**values)


def _local_file() -> Path:
    return Path(os.environ.get("KERNWATCH_CONFIG") or _FILE_NAME).absolute()


def _find_file(proposal: Proposal | None) -> tuple[Path | None, bytes | None, list[str]]:
    """With its content if that comes from git, and the sentences of `unused_settings`."""
    local, named = _local_file(), bool(os.environ.get("KERNWATCH_CONFIG"))
    folders = [*([paths.ROOT] if paths.IN_CHECKOUT else []), paths.config_folder()]
    others = [] if named else [folder / _FILE_NAME for folder in folders]
    proposal = of_workflow() or proposal or _reviewed.get()
    if not (proposal and proposal.may_have_written(local, named=named)):
        return local if named else next(filter(Path.is_file, [local, *others]), None), None, []
    before, notes = proposal.read_before(local), []
    if before != (local.read_bytes() if local.is_file() else None):
        notes = [f"{local.name} counts as it stands at the merge base, not as it is checked out."]
        if not proposal.merge_base(local.parent):
            notes = [
                f"The working directory's {local.name} is ignored, since git cannot read it at the "
                "merge base. Fetch the base, or keep the file elsewhere, in KERNWATCH_CONFIG."
            ]
    if before is not None:
        return local, before, notes
    return next((file for file in others if file != local and file.is_file()), None), None, notes
