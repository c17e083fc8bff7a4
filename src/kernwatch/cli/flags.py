"""The flags of the commands that build or measure."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

from kernwatch.cli.options import Names
from kernwatch.settings import ClockName
from kernwatch.workflows import options

_Group = TypeVar("_Group", bound=type)

_GPUS = Option(metavar="LIST", help="The GPUs to use, such as 3-7. [default: 0]")
_CLOCK = Option(help="What times a GPU's kernels. [default: the profiler, else a fallback]")
_JOBS = Option(metavar="N", help="Builds at once. [default: one a core]")

Jobs = Annotated[int | None, _JOBS]
Gpus = Annotated[str | None, _GPUS]
Clock = Annotated[ClockName | None, _CLOCK]
SeriesClock = Annotated[
    ClockName | None, Option(help="What times a GPU's kernels. [default: the alert's clock]")
]
Device = Annotated[
    Literal["cpu", "gpu"] | None,
    Option(help="What to measure on. [default: the GPU, if the machine has one]"),
]
Target = Annotated[
    str | None, Option(metavar="ARCH", help="Only build, for this target, such as gfx942.")
]
FindLinks = Annotated[
    Names, Option(metavar="URL", help="Where pip finds nightlies and other wheels.")
]


def flags(**described: Any) -> Callable[[_Group], _Group]:
    """Makes a group of flags from a workflow's options, which give the types and defaults."""

    def describe(group: _Group) -> _Group:
        parameters = [
            parameter.replace(annotation=Annotated[parameter.annotation, described[name]])
            for name, parameter in inspect.signature(group).parameters.items()
        ]
        group.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return group

    return describe


@flags(
    toolchain=Option(
        metavar="BACKEND=NAME",
        help="A backend's toolchain: a name, a release, an environment, an IREE build or binary.",
    ),
    timeout=Option(metavar="SECONDS", help="For each build, first call and timing."),
)
class WorkerFlags(options.WorkerOptions): ...


@flags(
    repo=Option(metavar="DIR", help="A checkout of the project, for its HEAD and its ancestry."),
    sweep=Option("--sweep", help="Add the listed tuning variants."),
    compiler_flag=Option(metavar="FLAG", help="An extra compiler flag; the flags make a variant."),
    spec=Option(metavar="[NAME=]FILE", help="Add each IREE kernel with this tuning spec."),
    shard=Option(metavar="I/N", help="Do part I of N; the parts join."),
    cold=Option("--cold", help="Compile everything, with no cache."),
    jobs=_JOBS,
)
class BuildFlags(options.BuildOptions): ...


@flags(
    gpus=_GPUS,
    clock=_CLOCK,
    repeat=Option(metavar="N", help="Make N runs, each in fresh workers."),
    resume=Option("--resume", help="Finish an interrupted run."),
    timings=Option("--timings", help="At the end, say where the time went."),
)
class MeasureFlags(options.MeasureOptions): ...


@flags(
    update_iree=Option("--update-iree", help="First install IREE's newest nightly, and use it."),
    find_links=Option(metavar="URL", help="Where pip finds nightlies. [default: iree.dev]"),
    time_budget=Option(metavar="TIME", help="Stop measuring after this long, such as 6h."),
    publish=Option(metavar="URL", help="Then publish the run to this bucket or folder."),
    notify=Option("--notify", help="Then send new alerts, or a failure, to the webhook."),
)
class NightFlags(options.NightOptions): ...


@flags(
    scheduler=Option(metavar="ADDRESS", help="Build and measure on this Dask cluster."),
    model=Option(metavar="NAME", help="The cluster's device to use. [default: the commonest]"),
    wait=Option(
        metavar="SECONDS",
        help=f"For a worker, or a turn on the cluster. [default: {options.CLUSTER_WAIT_SECONDS}]",
    ),
)
class ClusterFlags(options.ClusterOptions): ...
