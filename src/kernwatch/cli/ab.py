"""`kernwatch ab`"""

from typing import Annotated

from typer import Option

from kernwatch.cli.compare import (
    ComparisonFormat,
    Every,
    FailOnRegression,
    MetricName,
    print_comparison,
    require_checked,
)
from kernwatch.cli.flags import Clock, Device, FindLinks, Gpus, Jobs, Target, WorkerFlags
from kernwatch.cli.options import Db, Names, Selecting, make_context
from kernwatch.errors import JobError
from kernwatch.model.metric import TIME

# Up to so many kernels, the table lists those that did not change too.
_FEW_ROWS = 40


def ab(
    selecting: Selecting,
    workers: WorkerFlags,
    base: Annotated[
        Names, Option(metavar="KEY=VALUE", help="A setting of the base. [default: as installed]")
    ] = None,
    head: Annotated[
        Names, Option(metavar="KEY=VALUE", help="A setting of the side under test.")
    ] = None,
    target: Target = None,
    device: Device = None,
    gpus: Gpus = None,
    clock: Clock = None,
    time_identical: Annotated[
        bool, Option("--time-identical", help="Time identical binaries too.")
    ] = False,
    metric: MetricName = TIME.name,
    fail_on_regression: FailOnRegression = False,
    save: Annotated[
        bool, Option("--save", help="Store the result, in no branch's history, and print its link.")
    ] = False,
    project: Annotated[
        str | None, Option(metavar="NAME", help="For --save. [default: the store's]")
    ] = None,
    find_links: FindLinks = None,
    jobs: Jobs = None,
    db: Db = None,
    every: Every = False,
    output_format: ComparisonFormat = "table",
) -> None:
    """Build and check two set-ups, time them in turns on one card, and compare them.

    \b
    A side's keys:
      iree, triton, torch          A release; for iree also a build folder or an iree-compile
      toolchain, backend, variant  A name
      flags                        Compiler flags
      spec                         A tuning spec
      kernels                      A kernel file or folder; they pair by stem and shape
      env                          NAME=VALUE

    With --target it needs no GPU, and compares the code.
    """
    from kernwatch.workflows import ab as workflow

    context = make_context(db)
    request = workflow.Ab(
        selection=selecting.parse(context),
        base=base,
        head=head,
        target=target,
        device=device,
        gpus=gpus,
        clock=clock,
        time_identical=time_identical,
        metric=metric,
        save=save,
        project=project,
        find_links=find_links,
        jobs=jobs,
        workers=workers,
    )
    comparison = workflow.ab(request, context)
    print_comparison(comparison, output_format, every or len(comparison.rows) <= _FEW_ROWS)
    if fail_on_regression:
        require_checked(comparison)
    if not comparison.has_baseline:
        raise JobError("Nothing could be compared, since no kernel works on the base.")
