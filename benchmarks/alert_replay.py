"""Replays unchanged kernels night by night through the alerts, and counts the false alarms.

The times are made up: each series has 1 to 3% noise and never changes. There are no code hashes,
so nothing excuses a move. An alert counts once it is confirmed, even if later nights withdraw it.
The exit status is 1 if more regressions are confirmed than the target allows.
"""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from kernwatch.alerts.candidates import Window
from kernwatch.alerts.entries import Entry
from kernwatch.alerts.findings import Findings, with_block
from kernwatch.alerts.timeline import NightBlock
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import CODED, OK, Grid, fit_grid
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.ops import parse_problem

TARGET = 2
BACKENDS = ("iree", "wave", "triton", "hipblaslt")
DTYPES = ("f16", "bf16")


def made_up_kernels(count: int) -> pd.DataFrame:
    families = [(backend, dtype) for backend in BACKENDS for dtype in DTYPES]
    rows = []
    for index in range(count):
        size, family = divmod(index, len(families))
        backend, dtype = families[family]
        problem = f"gemm-{16 * (size + 1)}x1024x1024-nt-{dtype}-f32-{dtype}"
        rows.append({"problem": problem, "dtype": dtype, "backend": backend, "tags": []})
        rows[-1]["record"] = parse_problem(problem).record()
    return pd.DataFrame(rows).assign(op="gemm", variant="default", clock="made-up")


def unchanged_times(series: int, nights: int, seed: int) -> Array:
    random = np.random.default_rng(seed)
    usual_us = np.exp(random.uniform(np.log(5), np.log(50_000), (series, 1)))
    noise = random.uniform(0.01, 0.03, (series, 1))
    times: Array = usual_us * np.exp(noise * random.standard_normal((series, nights)))
    return times


def window_of(kernels: pd.DataFrame, times: Array) -> Window:
    """Every night is judged anew, which gives a false alarm the most chances."""
    names = [f"night-{night}" for night in range(times.shape[1])]
    dates = pd.date_range("2025-01-01", periods=len(names))
    unknown = np.full(times.shape, np.nan)
    grid = Grid(
        kernels=kernels,
        points=pd.DataFrame({"commit": names, "run": names, "date": dates}),
        point_of_run={name: point for point, name in enumerate(names)},
        imported=True,
        measured=False,
        on_cpu=False,
        names={},
        canaries=pd.DataFrame(index=range(len(names))),
        card_canaries=pd.DataFrame(),
        own_tools=frozenset(),
        flaky=np.zeros(times.shape, bool),
        codegen=pd.Series(dtype=object),
        status=np.full(times.shape, OK),
        time=times,
        noise=unknown,
        scatter=unknown,
        spread=unknown,
        repeats=np.ones(times.shape, np.int32),
        **{name: np.zeros(times.shape, np.uint32) for name in CODED},
    )
    runs = pd.DataFrame({"run": names, "selection": "", "state": "complete"})
    block, nights = NightBlock(0, 0, len(names), len(names)), np.arange(len(names))
    return Window(block, runs, grid, nights, fit_grid(grid, AlertSettings()))


def replay(times: Array) -> Iterator[list[Entry]]:
    """The alerts of each morning, from the second on."""
    kernels = made_up_kernels(len(times))
    for nights in range(2, times.shape[1] + 1):
        window = window_of(kernels, times[:, :nights])
        yield with_block(Findings.empty(), window, AlertSettings()).entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=6000)
    parser.add_argument("--nights", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    raised: set[tuple[int, str]] = set()
    confirmed: dict[tuple[int, str], str] = {}
    for night, entries in enumerate(
        replay(unchanged_times(args.series, args.nights, args.seed)), 2
    ):
        for entry in entries:
            alert = entry.alert
            raised.add(name := (int(entry.rows["series"].min()), alert.verdict))
            if alert.confirmed and name not in confirmed:
                confirmed[name] = alert.kind
                print(f"night {night}: {alert.kind}: {alert.title}", flush=True)
    kinds = Counter(confirmed.values())
    print(f"{args.series:,} series, {args.nights} nights, {time.process_time():.0f} s of CPU")
    print(f"confirmed regression alerts: {kinds['regression']} (the target is at most {TARGET})")
    print(f"confirmed alerts of other kinds: {len(confirmed) - kinds['regression']}")
    print(f"alerts that were never confirmed: {len(raised) - len(confirmed)}")
    sys.exit(kinds["regression"] > TARGET)


if __name__ == "__main__":
    main()
