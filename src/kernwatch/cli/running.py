"""What `build`, `measure` and `collect` share: their options, and the job that those ask for."""

import functools
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from kernwatch.cli.options import Names, Naming, Selecting
from kernwatch.cli.output import say
from kernwatch.cli.progress import ConsoleProgress
from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.metric import count_of
from kernwatch.model.run import Revision, RunData, parse_date
from kernwatch.model.selection import Selection
from kernwatch.runner.build.cache import cold_root
from kernwatch.runner.build.pool import (
    Backlog,
    Build,
    build_kernels,
    compiler_versions,
    require_target,
)
from kernwatch.runner.job import Job, repeat_of
from kernwatch.runner.plan import Plan, Request, make_plan, parse_shard
from kernwatch.runner.progress import Budget
from kernwatch.runner.revision import RevisionFlags, resolve_revision
from kernwatch.runner.site import HERE, Site
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import withheld_tool_names
from kernwatch.secrecy import redact
from kernwatch.settings import CLOCKS, ClockName, load_settings

Device = Annotated[
    Literal["cpu", "gpu"] | None,
    Option(help="What to measure on. [default: the GPU, if the machine has one]"),
]
Gpus = Annotated[
    str | None, Option(metavar="LIST", help="The GPUs to use, such as 3-7. [default: 0]")
]
Clock = Annotated[
    ClockName | None,
    Option(help="What times a GPU's kernels. [default: the profiler, else a fallback]"),
]
SeriesClock = Annotated[
    ClockName | None, Option(help="What times a GPU's kernels. [default: the alert's clock]")
]


def choose_clock(flag: str | None, card: Card | None, series: str | None = None) -> str | None:
    """The flag, else the clock of the `series` under test, else the setting; None is automatic.

    `card` is None for a cluster's GPUs, which are not known yet.
    """
    if card is None or card.vendor != "cpu":
        return flag or (series if series in CLOCKS else load_settings().clock) or None
    if flag not in (None, "host"):
        raise InputError(
            f"--clock {flag} needs a GPU, and this would measure the CPU, which has only the host "
            "clock. Leave --clock out."
        )
    return flag


@functools.cache
def _name_withheld(*names: str) -> None:
    """Once, so that nobody takes a time for one that was measured with these."""
    if names:
        say(
            f"Workers do not get {', '.join(names)}. Add to pass_env those that a tool should read."
        )


@dataclass(frozen=True)
class Working:
    toolchain: Annotated[
        Names,
        Option(metavar="BACKEND=NAME", help="Run a backend in a toolchain: its name or its path."),
    ] = None
    timeout: Annotated[
        float,
        Option(metavar="SECONDS", min=0.001, help="For each build, first call and timing."),
    ] = 300

    def toolchains(self) -> Toolchains:
        _name_withheld(*withheld_tool_names(load_settings().passed_names))
        return Toolchains(self.chosen(), say)

    def target(self, text: str, selecting: Selecting) -> str:
        backends = Selection.parse(backend=selecting.backend).backend
        return require_target(text, backends, self.toolchains(), self.timeout)

    def chosen(self) -> dict[str, str]:
        chosen = dict(load_settings().toolchains)
        for text in self.toolchain or ():
            backend, _, reference = text.partition("=")
            if not reference:
                raise InputError(
                    f"--toolchain {text!r} is not BACKEND=NAME, such as iree=iree-3.9."
                )
            chosen[backend] = reference
        return chosen


@dataclass(frozen=True)
class Building:
    repo: Annotated[
        Path | None,
        Option(metavar="DIR", help="A checkout of the project, for its HEAD and its ancestry."),
    ] = None
    sweep: Annotated[bool, Option("--sweep", help="Add the listed tuning variants.")] = False
    compiler_flag: Annotated[
        Names, Option(metavar="FLAG", help="An extra compiler flag; the flags make a variant.")
    ] = None
    shard: Annotated[str, Option(metavar="I/N", help="Do part I of N; the parts join.")] = "1/1"
    cold: Annotated[bool, Option("--cold", help="Compile everything, with no cache.")] = False
    jobs: Annotated[
        int | None, Option(metavar="N", min=1, help="Builds at once. [default: one a core]")
    ] = None


@dataclass(frozen=True)
class Measuring:
    gpus: Gpus = None
    clock: Clock = None
    repeat: Annotated[
        int, Option(metavar="N", min=1, max=1000, help="Make N runs, each in fresh workers.")
    ] = 1
    resume: Annotated[bool, Option("--resume", help="Finish an interrupted run.")] = False


def plan_kernels(
    target: str, selecting: Selecting, building: Building, toolchains: Toolchains
) -> Plan:
    flags = [flag for text in building.compiler_flag or () for flag in text.split()]
    request = Request(selecting.parse(), building.sweep, flags, parse_shard(building.shard))
    return make_plan(request, target, toolchains)


def build_job(
    target: str,
    selecting: Selecting,
    naming: Naming,
    building: Building,
    toolchains: Toolchains,
    timeout: float,
    cleanup: ExitStack,
    named: tuple[Revision, str] | None = None,
    site: Site = HERE,
    budget: Budget | None = None,
    order: Callable[[Revision, list[Kernel]], list[Kernel]] | None = None,
) -> Job:
    """Plan, name the commit unless it is `named`, and build. `cleanup` removes cold builds.

    With a `budget`, some kernels may be left in the job's backlog.
    """
    shard = parse_shard(building.shard)
    plan = plan_kernels(target, selecting, building, toolchains)
    settings = load_settings()
    revision, source = named or resolve_revision(
        RevisionFlags(
            project=naming.project or settings.project,
            commit=naming.commit,
            branch=naming.branch or settings.branch,
            date=naming.date,
            repo=building.repo or settings.checkout,
        ),
        lambda: compiler_versions("iree", target, toolchains),
    )
    if plan.default_suite:
        why = "this is a CPU" if plan.default_suite == "quick" else "no suite was named"
        say(f"Using the {plan.default_suite} suite, since {why}; --suite chooses another.")
    if building.sweep and len({kernel.variant for kernel in plan.kernels}) == 1:
        say(f"--sweep adds no variant to this selection for {target}.")
    say(f"Commit {revision.commit[:12]} of {revision.project} on {revision.branch}, {source}.")
    backends = ", ".join(dict.fromkeys(kernel.backend for kernel in plan.kernels))
    say(
        f"{count_of(len(plan.kernels), 'kernel')} for {target}: {backends or 'none in this shard'}."
    )
    root = Path(cleanup.enter_context(cold_root())) if building.cold else None

    def build_until(kernels: Sequence[Kernel], deadline: float) -> Build:
        return build_kernels(
            kernels,
            target,
            toolchains,
            ConsoleProgress(),
            timeout=timeout,
            jobs=building.jobs,
            root=root,
            make_pool=site.pool,
            deadline=deadline,
        )

    budget = budget or Budget()
    backlog = Backlog(order(revision, plan.kernels) if order else plan.kernels, build_until, budget)
    build = backlog.build_next()
    date = parse_date(naming.date) if naming.date else None
    return Job(
        build, revision, plan.hash, shard, date, command_line(), budget=budget, backlog=backlog
    )


def runs_to_measure(
    start: Callable[[int], RunData], repeats: int, earlier: RunData | None
) -> Iterator[tuple[RunData, bool]]:
    """Each with whether it is resumed. `earlier` is the job's run that --resume goes on from."""
    first = repeat_of(earlier.run) + 1 if earlier else 0
    if earlier and not earlier.complete:
        which = f", repeat {first} of {max(first, repeats)}," if max(first, repeats) > 1 else ""
        done = count_of(len(earlier.measurements), "kernel")
        say(f"Resuming the run {earlier.run.id}{which} after {done}.")
        yield earlier, True
    elif earlier:
        say(f"Resuming after repeat {first} of {repeats}.")
    for repeat in range(first, repeats):
        yield start(repeat), False


def command_line() -> str:
    program = Path(sys.argv[0]).name.replace("__main__.py", "kernwatch")
    return shlex.join(map(redact, [program, *sys.argv[1:]]))
