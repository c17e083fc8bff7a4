"""The profiler's clock against work whose length is known without any profiler.

    python benchmarks/gpu_anchors.py

A spin counts the GPU's cycles, whose rate the host's clock gives over a spin of 50 ms. A copy's
time is known from the host's clock over a long queue of copies, through buffers that no cache can
hold together. The exit status is 1 if a spin is off by more than 1 µs and 1%.
"""

import sys
import time
from functools import partial

import torch

from kernwatch.runner.measure import sampling
from kernwatch.runner.measure.clocks import Calibration, open_card
from kernwatch.runner.measure.gpus import list_gpus

SPINS_US = (5, 10, 20, 50, 100, 200, 500, 1000)
COPIES_MIB = (256, 1024, 4096)
QUEUED_MIB = 64 << 10


def queued_us(source: torch.Tensor, target: torch.Tensor) -> float:
    count = (QUEUED_MIB << 20) // source.nbytes
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(count):
        target.copy_(source)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / count * 1e6


def main() -> None:
    card = list_gpus()[0]
    calibration, clocks = Calibration(card), open_card(card)
    if fault := calibration.start_profiler() or clocks.start_profiler():
        sys.exit(fault)
    missed = False
    for known, read in zip(SPINS_US, calibration.spin_us("profiler", SPINS_US), strict=True):
        missed |= abs(read - known) > max(1, known / 100)
        print(f"{card.device}: a spin of {known:,} µs reads {read:,.2f}")
    for size in COPIES_MIB:
        source = torch.randint(256, (size << 20,), dtype=torch.uint8, device=card.torch_device)
        target = torch.empty_like(source)
        read = sampling.sample(partial(clocks.profiler, partial(target.copy_, source))).time_us
        known = queued_us(source, target)
        print(
            f"{card.device}: a copy of {size:,} MiB reads {read:,.1f} µs, or "
            f"{2 * source.nbytes / read / 1e3:,.0f} GB/s; {read / known:.3f} of its time in a queue"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
