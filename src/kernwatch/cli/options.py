"""Options that several commands share.

A group is a dataclass whose fields are options. A command takes the group as one parameter.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from kernwatch.model.selection import Selection
from kernwatch.model.workload import Step
from kernwatch.settings import Settings, load_settings
from kernwatch.workflows.context import Context

if TYPE_CHECKING:
    from kernwatch.history.runs import Scope

Format = Annotated[
    Literal["table", "json", "csv"], Option("--format", help="How to print the data.")
]
Db = Annotated[
    Path | None,
    Option(
        "--db",
        metavar="FILE",
        help="The store; also KERNWATCH_DB. [default: data/kernwatch.duckdb]",
    ),
]
Names = list[str] | None


def make_context(db: Path | None = None) -> Context:
    """A workflow's context on the command line: the settings file, and progress on stderr."""
    from kernwatch.cli.progress import ConsoleProgress

    return Context(load_settings(), db, ConsoleProgress())


@dataclass(frozen=True, kw_only=True)
class Stepping:
    """For a model's `config.json`."""

    phase: Annotated[
        Literal["prefill", "decode"] | None, Option(help="A config's step. [default: decode]")
    ] = None
    batch: Annotated[
        int | None, Option(metavar="N", help="A config's sequences at once. [default: 1]")
    ] = None
    seq: Annotated[
        int | None, Option(metavar="N", help="A config's tokens in each. [default: 2048]")
    ] = None
    tp: Annotated[
        int | None, Option(metavar="N", help="A config's tensor parallelism. [default: 1]")
    ] = None

    @property
    def step(self) -> Step:
        return Step(self.phase, self.batch, self.seq, self.tp)


@dataclass(frozen=True)
class Selecting(Stepping):
    """Each may be repeated or comma-separated."""

    suite: Annotated[Names, Option(metavar="NAME", help="Only these suites.")] = None
    op: Annotated[Names, Option(metavar="NAME", help="Only these ops, such as gemm.")] = None
    dtype: Annotated[Names, Option(metavar="TYPE", help="Only these input types.")] = None
    tag: Annotated[Names, Option(metavar="NAME", help="Only problems with these tags.")] = None
    backend: Annotated[Names, Option(metavar="NAME", help="Only these backends.")] = None
    variant: Annotated[Names, Option(metavar="NAME", help="Only these variants.")] = None
    problem: Annotated[Names, Option(metavar="ID", help="Only these problems.")] = None
    workload: Annotated[Names, Option(metavar="NAME", help="Only these workloads.")] = None
    problems: Annotated[
        Path | None,
        Option(metavar="FILE", help="In place of a suite: a CSV, trace, log or config.json."),
    ] = None
    kernels: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Your own kernels: a Python or MLIR file, or a folder."),
    ] = None

    def parse(self, context: Context) -> Selection:
        own = {name: value for name, value in vars(self).items() if not hasattr(Stepping, name)}
        return context.resolved(Selection.parse(step=self.step, **own))


@dataclass(frozen=True)
class Reading:
    db: Db = None
    project: Annotated[str | None, Option(metavar="NAME", help="Only this project.")] = None
    branch: Annotated[str | None, Option(metavar="NAME", help="Only this branch.")] = None
    device: Annotated[str | None, Option(metavar="NAME", help="Only this device.")] = None

    def scope(self, settings: Settings) -> "Scope":
        from kernwatch.history.runs import Scope

        return Scope(self.project, self.branch, self.device).with_default_project(settings.project)


@dataclass(frozen=True)
class Naming:
    """What a stored run is keyed by."""

    project: Annotated[
        str | None,
        Option(metavar="NAME", help="The project under test. [default: the store's, or iree]"),
    ] = None
    commit: Annotated[str | None, Option(metavar="SHA", help="Its commit.")] = None
    branch: Annotated[
        str | None, Option(metavar="NAME", help="Its branch. [default: by git, or the main one]")
    ] = None
    date: Annotated[
        str | None,
        Option("--date", metavar="DATE", help="The commit's place in history: ISO 8601, or now."),
    ] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each group's fields as options of the command."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in parameters
        for member in members.get(parameter.name, {"": parameter}).values()
    ]

    @functools.wraps(command)
    def regrouped(**values: Any) -> None:
        made = {
            name: group(**{member: values.pop(member) for member in members[name]})
            for name, group in groups.items()
        }
        command(**values, **made)

    regrouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regrouped
