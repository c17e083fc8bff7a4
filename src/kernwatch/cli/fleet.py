"""`collect --scheduler`. Dask is imported only once that is given."""

import importlib.util
import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from kernwatch.cli.night import NIGHTLY_TOOLCHAIN, NightOptions
from kernwatch.cli.output import say
from kernwatch.cli.running import Working
from kernwatch.errors import InputError, JobError
from kernwatch.model.device import Card
from kernwatch.runner import toolchains
from kernwatch.runner.releases import NIGHTLY_LINKS
from kernwatch.runner.site import Site
from kernwatch.settings import load_settings

_WAIT_SECONDS = 600
_LONGEST_WAIT = 30 * 86400


@dataclass(frozen=True)
class FleetOptions:
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Build and measure on this Dask cluster.")
    ] = None
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="The cluster's device to use. [default: the commonest]"),
    ] = None
    wait: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            min=1,
            max=_LONGEST_WAIT,
            help=f"For a worker, or a turn on the cluster. [default: {_WAIT_SECONDS}]",
        ),
    ] = None

    def check(self, gpus: str | None) -> None:
        if self.scheduler is None:
            if self.model is not None or self.wait is not None:
                raise InputError("--model and --wait go with --scheduler ADDRESS.")
            return
        if not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address, like tls://head:8786.")
        if math.isnan(self.wait or 0):
            raise InputError("--wait takes a number of seconds.")
        if gpus:
            raise InputError(
                "--gpus does not go with --scheduler. Choose a worker's cards where it starts, "
                "with ROCR_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES."
            )
        if importlib.util.find_spec("distributed") is None:
            raise JobError("--scheduler needs Dask. Install it with `pip install distributed`.")

    def open(
        self,
        turn: ExitStack,
        device: str | None,
        clock: str | None,
        working: Working,
        cold: bool,
        night: NightOptions,
    ) -> tuple[Site, list[Card]]:
        """The cluster is this collector's until `turn` closes."""
        from kernwatch.runner.fleet.services import FleetSettings
        from kernwatch.runner.fleet.site import open_fleet

        nightly = toolchains.find(NIGHTLY_TOOLCHAIN) if night.update_iree else None
        links = night.find_links or [NIGHTLY_LINKS]
        updates = {"iree": (nightly.requirements, links)} if nightly else {}
        pass_env = load_settings().passed_names
        settings = FleetSettings(working.chosen(), working.timeout, cold, updates, clock, pass_env)
        address, wait = str(self.scheduler), self.wait or _WAIT_SECONDS
        opened = open_fleet(address, settings, on_cpu=device == "cpu", wait=wait, say=say)
        fleet = turn.enter_context(opened)
        return fleet, fleet.choose_cards(self.model)
