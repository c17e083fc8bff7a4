"""Two spinning kernels in turn and side by side, against the span that they cover.

python benchmarks/gpu_overlap.py
"""

from statistics import median

import torch

from kernwatch.runner.measure.clocks import open_card
from kernwatch.runner.measure.gpus import list_gpus

# About 200 µs.
CYCLES = 400_000


def main() -> None:
    clocks = open_card(list_gpus()[0])
    clocks.start_profiler()
    one, other = torch.cuda.Stream(), torch.cuda.Stream()
    for name, streams in {"in turn": (one, one), "side by side": (one, other)}.items():

        def call(streams: tuple = streams) -> None:
            for stream in streams:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(CYCLES)

        call()
        samples = clocks.profiler(call, range(50))
        time, span = median(samples.times_us), median(samples.spans_us)
        print(f"{name}: {time:.1f} µs, {time / span:.3f} of its span of {span:.1f} µs")


if __name__ == "__main__":
    main()
