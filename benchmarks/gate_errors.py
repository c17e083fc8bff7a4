"""How often the gate fails an unchanged pair, and how often it passes a slower one.

    python benchmarks/gate_errors.py [--trials 200] [--nights 10 0] [--measured]
    python benchmarks/gate_errors.py --history HISTORY.csv.gz LABELS.csv

Each trial judges a head against the last of some made-up nights of 165 kernels with no hashes, as
imported files have. With --measured they are runs of `collect` in which all code is new. A history
(series, position, value, group, machine) gives real noise instead: the trials are its stretches,
of the series with no labelled change at the head.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.compare import judge_sides
from kernwatch.analysis.gate import Coverage, gate_of
from kernwatch.analysis.grid import CODED, OK, Grid
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.ops import parse_problem

KERNELS = 165
Noise = Callable[[np.random.Generator, tuple[int, int]], Array]
Change = Callable[[np.random.Generator, Array], Array]


def spikes(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    return rng.normal(0, 0.01, shape) + (rng.random(shape) < 0.01) * rng.uniform(0.05, 0.4, shape)


def two_levels(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """A tenth of the series spend 10 to 50% of their nights 5 to 25% higher."""
    each = (shape[0], 1)
    gap = (rng.random(each) < 0.1) * rng.uniform(0.05, 0.25, each)
    return rng.normal(0, 0.01, shape) + gap * (rng.random(shape) < rng.uniform(0.1, 0.5, each))


def uneven(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Each series has its own noise, of 0.3 to 3%."""
    return rng.standard_t(4, shape) * 0.003 * 10 ** rng.random((shape[0], 1))


NOISES: dict[str, Noise] = {
    "normal 1%": lambda rng, shape: rng.normal(0, 0.01, shape),
    "normal 2%": lambda rng, shape: rng.normal(0, 0.02, shape),
    "normal 5%": lambda rng, shape: rng.normal(0, 0.05, shape),
    "t3 1%": lambda rng, shape: 0.01 * rng.standard_t(3, shape),
    "t3 2%": lambda rng, shape: 0.02 * rng.standard_t(3, shape),
    "t3 5%": lambda rng, shape: 0.05 * rng.standard_t(3, shape),
    "spikes": spikes,
    "two levels": two_levels,
    "uneven": uneven,
}


def scattered(count: int, ratio: float) -> Change:
    return lambda rng, us: np.where(rng.permutation(len(us)) < count, ratio, 1.0)


CHANGES: dict[str, Change] = {
    "none": scattered(0, 1),
    "20 by 1.1": scattered(20, 1.1),
    "1 by 1.2": scattered(1, 1.2),
    "1 by 1.5": scattered(1, 1.5),
    "1 by 2": scattered(1, 2),
    "1 by 3": scattered(1, 3),
    "family": lambda rng, us: np.where(np.arange(len(us)) < 60, rng.uniform(1.05, 1.9, len(us)), 1),
    "overhead": lambda rng, us: 1 + 20 / us * (rng.permutation(len(us)) < 0.75 * len(us)),
}


@cache
def _kernels(families: tuple[int, ...]) -> pd.DataFrame:
    dtypes = np.array(["f16", "bf16", "f32"])[np.array(families) % 3]
    problems = [f"gemm-{64 * n}x512x512-nt-{own}-f32-{own}" for n, own in enumerate(dtypes, 1)]
    records = [parse_problem(problem).record() for problem in problems]
    table = pd.DataFrame({"problem": problems, "dtype": dtypes, "record": records})
    tags = [[f"group{family}"] for family in families]
    return table.assign(op="gemm", backend="iree", variant="default", clock="", tags=tags)


def grid_of(times: Array, families: Array, first: int, measured: bool) -> Grid:
    """`first` numbers the commit of the first column."""
    shape, commits = times.shape, first + np.arange(times.shape[1])
    coded = dict.fromkeys(CODED, np.zeros(shape, np.uint32))
    coded["code"] = np.broadcast_to((commits + 1) * measured, shape)
    index = pd.MultiIndex.from_arrays([[], []], names=["point", "setup"])
    return Grid(
        kernels=_kernels(tuple(families.tolist())).assign(
            clock="profiler" if measured else "imported"
        ),
        points=pd.DataFrame({"commit": [f"c{commit}" for commit in commits]}),
        point_of_run={},
        imported=not measured,
        measured=measured,
        on_cpu=False,
        names={},
        canaries=pd.DataFrame(index=range(shape[1]), dtype=float),
        card_canaries=pd.DataFrame(index=index),
        codegen=pd.Series(),
        status=np.where(np.isfinite(times), OK, 0),
        time=times,
        noise=np.full(shape, np.nan),
        scatter=np.full(shape, np.nan),
        spread=np.full(shape, np.nan),
        repeats=np.isfinite(times).astype(int),
        flaky=np.zeros(shape, bool),
        own_tools=frozenset(),
        **coded,
    )


def judge(times: Array, families: Array, *, measured: bool = False) -> pd.DataFrame:
    """The last column against the one before it, with all but the last as history."""
    sides = grid_of(times[:, -2:], families, times.shape[1] - 2, measured)
    past = grid_of(times[:, :-1], families, 0, measured)
    return judge_sides(sides, past, AlertSettings()).rows


def made_up(noise: str, nights: int, trials: int, seed: int = 0) -> Iterator[tuple[Array, Array]]:
    """The times and the families of each trial."""
    for trial in range(trials):
        rng = np.random.default_rng([seed, trial])
        usual_us = np.exp(rng.uniform(np.log(8), np.log(3000), (KERNELS, 1)))
        luck = NOISES[noise](rng, (KERNELS, max(nights, 1) + 1))
        yield usual_us * np.exp(luck), np.arange(KERNELS) // 60


def replayed(
    history: Path, labels: Path, nights: int, trials: int
) -> Iterator[tuple[Array, Array]]:
    """A head is on its base's machine, and has up to 165 of that machine's series."""
    cells, changes = pd.read_csv(history), pd.read_csv(labels)
    times = cells.pivot(index="series", columns="position", values="value")
    machines = cells.pivot(index="series", columns="position", values="machine")
    families = pd.factorize(cells.groupby("series")["group"].first())[0]
    ends = changes.get("end", changes["position"]).fillna(changes["position"])
    heads = cells.loc[cells["position"] >= max(nights, 1), ["position", "machine"]]
    heads = heads.drop_duplicates().sample(frac=1, random_state=0)[:trials]
    for head, machine in heads.itertuples(index=False):
        changed = changes.loc[(changes["position"] <= head) & (head <= ends), "series"]
        usable = (machines[[head - 1, head]] == machine).all(axis=1) & ~times.index.isin(changed)
        if len(rows := np.flatnonzero(usable)[:KERNELS]):
            yield times.loc[:, head - max(nights, 1) : head].to_numpy()[rows], families[rows]


def rates(trials: list[tuple[Array, Array]], change: str, *, measured: bool = False) -> pd.Series:
    """The shares of trials by exit status, and of the kernels that are blamed, rightly or not."""
    gates, blamed, slowed = Counter[str](), [], []
    for trial, (times, families) in enumerate(trials):
        factors = CHANGES[change](np.random.default_rng(trial), times[:, -1])
        slower = np.column_stack([times[:, :-1], times[:, -1] * factors])
        rows = judge(slower, families, measured=measured)
        gates[gate_of(rows, Coverage())] += 1
        blamed += rows["regression"].tolist()
        slowed += (factors > 1).tolist()
    shares = pd.Series(blamed).groupby(slowed).mean()
    return pd.Series(
        {
            "exit_1": gates["regression"] / len(trials),
            "exit_3": gates["unchecked"] / len(trials),
            "slowed_blamed": shares.get(True, np.nan),
            "others_blamed": shares.get(False, np.nan),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nights", type=int, nargs="+", default=[10, 0])
    parser.add_argument("--noise", nargs="*", choices=NOISES)
    parser.add_argument("--change", nargs="+", choices=CHANGES, default=["none", "20 by 1.1"])
    parser.add_argument("--history", type=Path, nargs=2, action="append", default=[])
    parser.add_argument("--measured", action="store_true")
    given = parser.parse_args()
    for nights in given.nights:
        noises = given.noise or ([] if given.history else NOISES)
        cases = {name: made_up(name, nights, given.trials, given.seed) for name in noises}
        cases |= {own[0].name: replayed(*own, nights, given.trials) for own in given.history}
        for name, own in cases.items():
            trials = list(own)
            for change in given.change:
                found = rates(trials, change, measured=given.measured).dropna()
                figures = "  ".join(f"{key} {share:6.1%}" for key, share in found.items())
                print(f"{nights:2} nights  {name:18}{change:10} {figures}", flush=True)


if __name__ == "__main__":
    main()
