"""Preloaded into a Dask worker, so that one machine can stand for several."""

import os
import platform
from dataclasses import replace

from kernwatch.runner import worker
from kernwatch.runner.fleet import services
from kernwatch.runner.measure import host

CARD = replace(host.cpu_card(), uuid=os.environ["PRETEND_HOST"], compute_units=1)
platform.node = lambda: CARD.uuid
host.cpu_card = lambda: replace(CARD, device=os.environ["PRETEND_DEVICE"])
services.RELEASE = os.environ.get("PRETEND_RELEASE", services.RELEASE)
# Fewer samples, as for the commands that run in the tests' own process.
worker._BOOTSTRAP = worker._BOOTSTRAP.replace(
    "\nserve(",
    "\nfrom kernwatch.runner.measure import sampling\nsampling.SAMPLING_SECONDS = 0.04\nserve(",
)
