"""The steps from a request to a built job: choose the machine, plan, name the commit, build.

None of them needs a store.
"""

from collections.abc import Sequence

from kernwatch.errors import InputError, unknown
from kernwatch.model.device import Card
from kernwatch.model.selection import Selection
from kernwatch.runner.build.pool import require_target
from kernwatch.runner.measure.cards import choose_cards
from kernwatch.runner.plan import Plan, Request, make_plan, parse_shard
from kernwatch.runner.site import Machine
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import withheld_tool_names
from kernwatch.settings import CLOCKS, Settings
from kernwatch.workflows.context import Context
from kernwatch.workflows.options import BuildOptions, WorkerOptions


def chosen_toolchains(workers: WorkerOptions, settings: Settings) -> dict[str, str]:
    """Each backend's toolchain, as a name or a path."""
    chosen = dict(settings.toolchains)
    for text in workers.toolchain or ():
        backend, _, reference = text.partition("=")
        if not reference:
            raise InputError(f"--toolchain {text!r} is not BACKEND=NAME, such as iree=iree-3.9.")
        chosen[backend] = reference
    return chosen


def open_toolchains(workers: WorkerOptions, context: Context) -> Toolchains:
    """Also names the variables that workers do not get, since a time may depend on them."""
    if names := withheld_tool_names(context.settings.passed_names):
        context.say(
            f"Workers do not get {', '.join(names)}. Add to pass_env those that a tool should read."
        )
    return Toolchains(chosen_toolchains(workers, context.settings), context.say)


def choose_clock(
    flag: str | None, card: Card | None, settings: Settings, series: str | None = None
) -> str | None:
    """The flag, else the clock of the `series` under test, else the setting; None is automatic.

    `card` is None for a cluster's GPUs, which are not known yet.
    """
    if flag is not None and flag not in CLOCKS:
        raise unknown("clock", flag, CLOCKS)
    if card is None or card.vendor != "cpu":
        return flag or (series if series in CLOCKS else settings.clock) or None
    if flag not in (None, "host"):
        raise InputError(
            f"--clock {flag} needs a GPU, and this would measure the CPU, which has only the host "
            "clock. Leave --clock out."
        )
    return flag


def choose_machine(
    workers: WorkerOptions,
    context: Context,
    *,
    target: str | None = None,
    backends: Sequence[str] = (),
    device: str | None = None,
    gpus: str | None = None,
    clock: str | None = None,
    series_clock: str | None = None,
) -> Machine:
    """This machine's cards, or none if a `target` is given, for which `backends` then build."""
    if target is not None and (device or gpus or clock):
        raise InputError(
            "--target only builds, so it does not go with --device, --gpus or --clock."
        )
    toolchains = open_toolchains(workers, context)
    if target is not None:
        target = require_target(target, backends, toolchains, workers.timeout)
        return Machine(target, toolchains, workers.timeout)
    cards = choose_cards(device, gpus)
    clock = choose_clock(clock, cards[0], context.settings, series_clock)
    return Machine(cards[0].target, toolchains, workers.timeout, cards, clock)


def plan_kernels(selection: Selection, building: BuildOptions, machine: Machine) -> Plan:
    flags = [flag for text in building.compiler_flag or () for flag in text.split()]
    request = Request(selection, building.sweep, flags, parse_shard(building.shard))
    return make_plan(request, machine.target, machine.toolchains)
