"""Lasting settings, from `kernwatch.toml`. Flags and environment variables win over them."""

import os
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec

from kernwatch import paths, secrecy
from kernwatch.errors import InputError, unknown
from kernwatch.github import Proposal, of_checkout, of_workflow
from kernwatch.model.alert_settings import AlertSettings, Mute
from kernwatch.model.owners import Owner

ClockName = Literal["profiler", "events", "host"]
CLOCKS = get_args(ClockName)

_FILE_NAME = "kernwatch.toml"
_Entry = TypeVar("_Entry")


def _about(description: str, example: str, variable: str = "", **limits: Any) -> dict[str, Any]:
    """For the manual's reference and for errors. `variable` overrides the file."""
    return {"description": description, "example": example, "variable": variable, "limits": limits}


@dataclass(frozen=True)
class Settings:
    db: str = field(
        default="", metadata=_about("The store's file.", '"/srv/store.duckdb"', "KERNWATCH_DB")
    )
    project: str = field(default="", metadata=_about("The project under test.", '"iree"'))
    branch: str = field(default="", metadata=_about("The branch of new runs.", '"main"'))
    repo: str = field(default="", metadata=_about("A checkout of the project.", '"/srv/iree"'))
    clock: Literal[ClockName, ""] = field(
        default="", metadata=_about(f"The clock for GPUs: {', '.join(CLOCKS)}.", '"events"')
    )
    url: str = field(
        default="http://localhost:8501",
        metadata=_about("How printed links start.", '"https://perf.example.com"', "KERNWATCH_URL"),
    )
    webhook: str = field(
        default="",
        repr=False,
        metadata=_about("Where `notify` posts.", '"https://example.com/hook"', "KERNWATCH_WEBHOOK"),
    )
    pass_env: list[str] = field(
        default_factory=list,
        metadata=_about(
            "More variables for workers and compilers: names or patterns.",
            '["MY_TOOL_*"]',
            "KERNWATCH_PASS_ENV",
        ),
    )
    allowed_hosts: list[str] = field(
        default_factory=list,
        metadata=_about(
            "More host names for the dashboard.", '["*.lab.example.com"]', "KERNWATCH_ALLOWED_HOSTS"
        ),
    )
    triage_users: list[str] = field(
        default_factory=list,
        metadata=_about(
            "The logins that may triage: addresses or domains.",
            '["@example.com"]',
            "KERNWATCH_TRIAGE_USERS",
        ),
    )
    toolchains: dict[str, str] = field(
        default_factory=dict,
        metadata=_about("Each backend's toolchain, by name or path.", '{ iree = "iree-3.9" }'),
    )
    kernels: list[str] = field(
        default_factory=list,
        metadata=_about("Kernel files and folders that join every suite.", '["bench/"]'),
    )
    specs: dict[str, str] = field(
        default_factory=dict,
        metadata=_about("Tuning specs to track, by name.", '{ llama = "specs/llama.mlir" }'),
    )
    alerts: AlertSettings = field(
        default_factory=AlertSettings,
        metadata=_about("What counts as a change.", "{ min_change = 0.02 }"),
    )
    owners: list[Owner] = field(
        default_factory=list,
        metadata=_about(
            "Whose kernels are whose.", '[{ name = "attention-team", kernels = ["attention-*"] }]'
        ),
    )

    # Whether they come from `load_settings`.
    loaded: bool = field(default=False, compare=False)
    # Says so if the checked-out file is not the one that counts.
    notes: tuple[str, ...] = field(default=(), compare=False)

    def reviewing(self, proposal: Proposal) -> "Settings":
        """The settings that judge `proposal`. Those that were made by hand stay as they are."""
        return load_settings(proposal) if self.loaded else self

    def store_path(self, flag: Path | None = None) -> Path:
        chosen = flag or _variable("db") or self.db or paths.default_store()
        return Path(chosen).expanduser().absolute()

    @property
    def checkout(self) -> Path | None:
        return Path(self.repo) if self.repo else None

    @property
    def base_url(self) -> str:
        return (_variable("url") or self.url).rstrip("/")

    @property
    def webhook_url(self) -> str:
        return (_variable("webhook") or self.webhook).strip()

    @property
    def passed_names(self) -> list[str]:
        return _listed("pass_env") or self.pass_env

    @property
    def host_names(self) -> list[str]:
        return _listed("allowed_hosts") or self.allowed_hosts

    @property
    def triagers(self) -> list[str]:
        return _listed("triage_users") or self.triage_users


# The keys of the file, and of its `[alerts]` table.
KEYS = {item.name: item.metadata for item in fields(Settings) if item.metadata}
ALERT_KEYS = {
    "min_change": _about(
        "The smallest change to report, as a share, or a table of those by pattern.",
        "0.02",
        ge=0,
        lt=1,
    ),
    "mute": _about(
        "Kernels that raise no alert and fail no gate: patterns, or tables with a reason.",
        '["torch:conv-*"]',
    ),
    "overdue_hours": _about(
        "How long a device may go without a run.", "36", ge=0, le=sys.float_info.max
    ),
    "own_tools": _about("Patterns for tools that the project's commits change.", '["iree-*"]'),
    "gate_metrics": _about(
        "Metrics that fail the gate, besides time and idle time.", '["binary_bytes"]'
    ),
}
_KERNELS = _about("Patterns for PROBLEM or BACKEND:PROBLEM.", '["attention-*"]', min_length=1)
MUTE_KEYS = {
    "kernels": _KERNELS,
    "reason": _about("Why they are muted.", '"flaky on the new driver"'),
    "until": _about("The mute's last day.", "2030-01-31"),
}
OWNER_KEYS = {
    "name": _about("A team or a person.", '"attention-team"', pattern=r"\S"),
    "kernels": _KERNELS,
    "webhook_env": _about(
        "The name of the variable that holds their webhook, not its address.",
        '"ATTENTION_HOOK"',
        pattern=r"^[A-Za-z_]\w*$",
    ),
}


def _variable(key: str) -> str:
    return os.environ.get(KEYS[key]["variable"], "")


def _listed(key: str) -> list[str]:
    return _variable(key).replace(",", " ").split()


def load_settings(proposal: Proposal | None = None) -> Settings:
    """A change under review does not set its own gate: its file counts as at the merge base.

    In a pull request's workflow, that pull request is the change, whatever `proposal` is.
    """
    path, content, notes = _find_file(of_workflow() or proposal)
    return replace(_read(path, content) if path else Settings(), loaded=True, notes=notes)


def checkout_proposal(base: str, head: str) -> Proposal | None:
    """For comparing these sides: the checked-out branch, if it may have changed the settings.

    It asks git alone, since the settings also say which store knows the merge base.
    """
    return of_checkout(_local_file(), base, head)


def _read(path: Path, content: bytes | None) -> Settings:
    try:
        table = tomllib.loads(
            (path.read_bytes() if content is None else content).decode("utf-8-sig")
        )
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from error
    secrecy.hide(str(table.get("webhook", "")))
    if isinstance(alerts := table.get("alerts"), dict):
        table["alerts"] = _alert_settings(alerts, f"{path}, in [alerts]")
    if isinstance(owners := table.get("owners"), list):
        table["owners"] = _entries(owners, Owner, OWNER_KEYS, f"{path}, in [[owners]]")
    values = _converted(table, Settings, KEYS, str(path))
    for owner in values.get("owners", ()):
        secrecy.hide(os.environ.get(owner.webhook_env, ""))

    def beside(name: str) -> str:
        return str(path.parent / Path(name).expanduser())

    values |= {key: beside(values[key]) for key in ("db", "repo") if key in values}
    values["kernels"] = list(map(beside, values.get("kernels", ())))
    values["specs"] = {name: beside(file) for name, file in values.get("specs", {}).items()}
    named = values.get("toolchains", {})
    named |= {backend: beside(name) for backend, name in named.items() if "/" in name}
    return Settings(**values)


def _alert_settings(table: dict[str, Any], where: str) -> AlertSettings:
    def checked(values: dict[str, Any], place: str) -> dict[str, Any]:
        return _converted(values, AlertSettings, ALERT_KEYS, place)

    shares = {}
    if isinstance(table.get("min_change"), dict):
        for pattern, share in table.pop("min_change").items():
            place = f"{where}, for {pattern!r}"
            shares[pattern] = checked({"min_change": share}, place)["min_change"]
        # Wherever it stands, so that it cannot quietly undo a stricter pattern before it.
        table["min_change"] = shares.pop("*", AlertSettings.min_change)
    if isinstance(mutes := table.get("mute"), list):
        mutes = [{"kernels": [own]} if isinstance(own, str) else own for own in mutes]
        table["mute"] = _entries(mutes, Mute, MUTE_KEYS, f"{where}, in mute")
    return AlertSettings(**checked(table, where), min_changes=tuple(shares.items()))


def _entries(
    tables: list[Any], kind: type[_Entry], keys: Mapping[str, Mapping[str, Any]], where: str
) -> list[_Entry]:
    needed = [item.name for item in fields(kind) if item.default is MISSING]  # type: ignore[arg-type]
    example = ", ".join(f"{key} = {keys[key]['example']}" for key in needed)
    entries = []
    for number, table in enumerate(tables, 1):
        place = f"{where}, entry {number}"
        values = _converted(table, kind, keys, place) if isinstance(table, dict) else {}
        if missing := [key for key in needed if key not in values]:
            raise InputError(f"{place}: {missing[0]} is missing. Write it like {{ {example} }}.")
        entries.append(kind(**values))
    return entries


def _converted(
    table: dict[str, Any], kind: type, keys: Mapping[str, Mapping[str, Any]], where: str
) -> dict[str, Any]:
    """Each value as the type of its field in `kind`."""
    values = {}
    for key, value in table.items():
        if key not in keys:
            nearest = get_close_matches(key, keys) or keys
            raise InputError(f"{where}: {unknown('setting', key, nearest)}")
        about = keys[key]
        wanted = Annotated[kind.__annotations__[key], msgspec.Meta(**about["limits"])]  # type: ignore[name-defined]
        try:
            values[key] = msgspec.convert(value, wanted)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{where}: {key} is not valid: {error}. {about['description']} Write it like "
                f"{key} = {about['example']}."
            ) from error
    return values


def _local_file() -> Path:
    return Path(os.environ.get("KERNWATCH_CONFIG") or _FILE_NAME).absolute()


def _find_file(proposal: Proposal | None) -> tuple[Path | None, bytes | None, tuple[str, ...]]:
    """With its content if that comes from git, and the `notes` of the settings."""
    local, named = _local_file(), bool(os.environ.get("KERNWATCH_CONFIG"))
    folders = [*([paths.ROOT] if paths.IN_CHECKOUT else []), paths.config_folder()]
    others = [] if named else [folder / _FILE_NAME for folder in folders]
    if not (proposal and proposal.may_have_written(local, named=named)):
        return local if named else next(filter(Path.is_file, [local, *others]), None), None, ()
    before = proposal.read_before(local)
    if before == (local.read_bytes() if local.is_file() else None):
        notes: tuple[str, ...] = ()
    elif proposal.merge_base(local.parent):
        notes = (f"{local.name} counts as it stands at the merge base, not as it is checked out.",)
    else:
        notes = (
            f"The working directory's {local.name} is ignored, since git cannot read it at the "
            "merge base. Fetch the base, or keep the file elsewhere, in KERNWATCH_CONFIG.",
        )
    if before is not None:
        return local, before, notes
    return next((file for file in others if file != local and file.is_file()), None), None, notes
