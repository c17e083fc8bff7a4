"""The worker that looks at the machine before a run: its GPUs, and an unlisted device's peaks."""

import contextlib
from functools import partial

import torch

from kernwatch.backends.base import Unsupported
from kernwatch.backends.torch import ops
from kernwatch.measure import gpus
from kernwatch.measure.check import make_inputs
from kernwatch.measure.clocks import Clocks, flush_bytes, open_card
from kernwatch.model.device import Card, Peak, missing_type
from kernwatch.model.problem import make_problem

_LONG_ENOUGH_US = 5000


class Survey:
    def gpus(self) -> list[Card]:
        return gpus.list_gpus()

    def why_unusable(self, vendor: str) -> str:
        return gpus.why_unusable(vendor)

    def peaks(self, card: Card, dtypes: list[str]) -> list[Peak]:
        """The best that torch reaches here, which a better kernel may exceed."""
        clocks = open_card(card)
        bandwidth = _bandwidth_gbs(card, clocks)
        # Any type can be widened to f32, so none has a lower ceiling.
        floor = _best_tflops("f32", card, clocks)
        return [
            Peak(
                dtype,
                floor if dtype == "f32" else max(floor, _best_tflops(dtype, card, clocks)),
                bandwidth,
                "measured",
            )
            for dtype in dtypes
            if not missing_type(dtype, card.target)
        ]


def _bandwidth_gbs(card: Card, clocks: Clocks) -> float:
    source = torch.ones(flush_bytes(card) // 2, device=card.torch_device)
    target = torch.ones_like(source)
    read_us = min(clocks.host(source.sum, 5).times_us)
    copy_us = min(clocks.host(partial(target.copy_, source), 5).times_us)
    return source.nbytes / min(read_us, copy_us / 2) / 1e3


def _best_tflops(dtype: str, card: Card, clocks: Clocks) -> float:
    best = 0.0
    with contextlib.suppress(Unsupported, RuntimeError):
        for size in (2**power for power in range(7, 14)):
            columns = {"m": size, "n": size, "k": size, "trans_b": 1, "dtype": dtype}
            problem = make_problem("gemm", columns)
            call = ops.launch(problem, make_inputs(problem, card.torch_device, 0), card).call
            time_us = min(clocks.wall_us(call) for _ in range(8))
            best = max(best, problem.flops / time_us / 1e6)
            if time_us > _LONG_ENOUGH_US:
                break
    return best
