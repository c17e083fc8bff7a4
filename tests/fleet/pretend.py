"""Preloaded into a Dask worker, so that one machine can stand for several."""

import os
import platform
from dataclasses import replace

from kernwatch.runner.fleet import services
from kernwatch.runner.measure import host

CARD = replace(host.cpu_card(), uuid=os.environ["PRETEND_HOST"], compute_units=1)
platform.node = lambda: CARD.uuid
host.cpu_card = lambda: replace(CARD, device=os.environ["PRETEND_DEVICE"])
services.RELEASE = os.environ.get("PRETEND_RELEASE", services.RELEASE)
