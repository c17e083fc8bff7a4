"""What checking costs: torch's kernels measured with the check and without, in turns.

    python benchmarks/check_cost.py [--suite nightly] [--every 8]

It uses the GPU if there is one. The ratio of the kernels' own times shows whether the check gets
into them.
"""

import argparse
import time
from collections import defaultdict
from statistics import median
from unittest import mock

from kernwatch.backends.registry import backend_classes
from kernwatch.formats.suites import suite_problems
from kernwatch.model.device import missing_type
from kernwatch.model.run import Measurement
from kernwatch.ops.checking import Check
from kernwatch.runner.measure import bench, gpus, host
from kernwatch.runner.measure.check import Checker


class NoChecker:
    alternates = True

    def __init__(self, problem, device, seed) -> None:
        self.inputs = problem.make_inputs(device, seed)

    def record(self, output) -> None:
        pass

    def verdict(self) -> Check:
        return Check(0, None)


def measure(worker: bench.Bench, entry: Measurement, checker: type) -> tuple[float, float | None]:
    """The seconds that measuring took, and the kernel's time."""
    start = time.perf_counter()
    with mock.patch.object(bench, "Checker", checker):
        result = worker.check(entry, None)
        result = worker.time(result) if result.status == "ok" else result
    return time.perf_counter() - start, result.time_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", default="nightly")
    parser.add_argument("--every", type=int, default=8, help="Take one problem in so many.")
    arguments = parser.parse_args()
    card = next(iter(gpus.list_gpus()), host.cpu_card())
    worker = bench.Bench(backend_classes()["torch"], card, None)
    rows = defaultdict(list)
    for number, problem in enumerate(list(suite_problems([arguments.suite]))[:: arguments.every]):
        entry = Measurement(problem=problem.id, backend="torch", status="built")
        # A library's first call on a shape is slow, and belongs to neither side.
        if missing_type(problem.dtype, card.target) or worker.check(entry, None).status != "ok":
            continue
        order = [NoChecker, Checker][:: -1 if number % 2 else 1]
        done = {checker: measure(worker, entry, checker) for checker in order}
        rows[problem.op].append((*done[NoChecker], *done[Checker]))
    rows["all"] = [row for listed in rows.values() for row in listed]
    for op, listed in rows.items():
        bare, bare_us, checked, checked_us = zip(*listed, strict=True)
        added = [1000 * (more - less) for less, more in zip(bare, checked, strict=True)]
        moved = median(new / old for old, new in zip(bare_us, checked_us, strict=True))
        print(
            f"{card.device}, {op}, {len(listed)} kernels: {sum(checked) / sum(bare):.2f} times as "
            f"long; {median(added):.1f} ms more at the median and {max(added):.0f} at most; "
            f"kernel times {moved:.4f} of those without"
        )


if __name__ == "__main__":
    main()
