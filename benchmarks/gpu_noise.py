"""Whether the noise that `compare` states is true, on runs of unchanged kernels in fresh processes.

    kernwatch collect --suite nightly --shard 41/64 --repeat 7 --output RUN_FILE
    python benchmarks/gpu_noise.py RUN_FILE... [--nights 1 3 10]

Each ordered pair of runs is a base and a head, with others as the nights before. Only kernels with
equal code count. The gate is also tried as if all code were new, since equal code always passes.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

from kernwatch.analysis.compare import judge_sides
from kernwatch.analysis.grid import Grid, GridCells, grid_of_nights, grid_of_sides
from kernwatch.formats.runfile import read_run_file
from kernwatch.history.results import load_cells
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest


def load(paths: list[Path]) -> tuple[GridCells, pd.DataFrame]:
    runs = [data for path in paths for data in read_run_file(path)]
    for data in runs:
        data.run = replace(data.run, group=None, shard=1, shards=1)
    with tempfile.TemporaryDirectory() as folder:
        ingest(store := Store(Path(folder) / "runs.duckdb"), runs)
        with store.read() as connection:
            table = connection.sql(
                "SELECT run_key, run, kind, target, host FROM run_summary ORDER BY 1"
            ).df()
            return load_cells(connection, table, scatter=True), table


def trials(cells: GridCells, runs: pd.DataFrame, nights: int) -> Iterator[tuple[Grid, Grid]]:
    """The sides and their past, whose last night is the base."""
    rng = np.random.default_rng(0)
    for pair in permutations(range(len(runs)), 2):
        before = rng.permutation([run for run in range(len(runs)) if run not in pair])[: nights - 1]
        line = runs.iloc[[*before, *pair]]
        line = line.assign(commit=line["run"], date=pd.date_range("2025", periods=len(line)))
        yield (
            grid_of_sides(cells.of_runs(line[-2:]), line[-2:], np.arange(2), 2),
            grid_of_nights(cells.of_runs(line[:-1]), line[:-1]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_files", type=Path, nargs="+")
    parser.add_argument("--nights", type=int, nargs="+", default=[1, 3, 10], help="with the base")
    given = parser.parse_args()
    cells, runs = load(given.run_files)
    for nights in sorted({min(nights, len(runs) - 1) for nights in given.nights}):
        tables, failed, failed_as_new = [], [], []
        for sides, past in trials(cells, runs, nights):
            rows = judge_sides(sides, past, AlertSettings()).rows.dropna(subset="ratio")
            tables.append(same := rows[rows["code"] == "same"])
            failed.append(same["regression"].any())
            new = replace(sides, code=sides.code + np.array([0, 2], sides.code.dtype))
            rows = judge_sides(new, past, AlertSettings()).rows
            failed_as_new.append(rows.loc[same.index, "regression"].any())
        moves = pd.concat(tables)
        scores = np.log(moves["ratio"]).abs() / moves["noise"]
        print(
            f"{nights:2} nights, {len(tables)} pairs, {len(moves):,} moves: "
            f"within 2x {(scores <= 2).mean():.1%}, beyond 4x {(scores > 4).mean():.2%}, "
            f"median noise {moves['noise'].median():.2%}; the gate fails {np.mean(failed):.1%}, "
            f"and {np.mean(failed_as_new):.1%} as new code"
        )


if __name__ == "__main__":
    main()
