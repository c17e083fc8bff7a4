"""Shortcuts for tests that need real results, but neither precise times nor a worker's start."""

import hashlib
import os
import pickle
from pathlib import Path

import forked_workers
from kernwatch.files import write_whole

FOLDER = str(Path(__file__).parent)

# Flushing a CPU's whole cache would leave time for only three samples, too few on a busy host.
_SHORTER = """
from kernwatch.runner.measure import sampling
sampling.SAMPLING_SECONDS, sampling.WARM_UP_SECONDS = 0.04, 0.005
if sys.argv[4].endswith(":Bench") and "kernwatch.runner.measure.clocks" in sys.modules:
    from kernwatch.runner.measure import clocks
    in_full = clocks.flush_bytes
    clocks.flush_bytes = lambda card: 1 << 16 if card.vendor == "cpu" else in_full(card)"""


def fork_and_sample_less(worker, replace=setattr):
    start, _, serve = forked_workers.forking(worker._BOOTSTRAP).rpartition("\nserve(")
    replace(worker, "_BOOTSTRAP", f"{start}{_SHORTER}\nserve({serve}")


def measure_peaks_once(cards, replace=setattr):
    measure, folder = cards._peaks, Path(os.environ[forked_workers.FOLDER_VARIABLE])

    def peaks(*arguments):
        file = folder / f"peaks-{hashlib.sha256(repr(arguments).encode()).hexdigest()}"
        if not file.exists():
            write_whole(file, pickle.dumps(measure(*arguments)))
        return pickle.loads(file.read_bytes())

    replace(cards, "_peaks", peaks)


BY_MODULE = {
    "kernwatch.runner.worker": fork_and_sample_less,
    "kernwatch.runner.measure.cards": measure_peaks_once,
}
