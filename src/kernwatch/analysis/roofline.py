"""The roofline: how near each kernel comes to what its device could do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernwatch.analysis.grid import SERIES
from kernwatch.model.device import Peak
from kernwatch.model.dtypes import COMPUTE_TYPES

_MOST_ARROWS_EACH_WAY = 8
# Arrows whose intensities are within this factor look like one line.
_SAME_COLUMN = 1.2


@dataclass(frozen=True)
class Ceiling:
    """One line on the chart. Types with the same peak share it."""

    dtypes: tuple[str, ...]
    tflops: float
    bandwidth_gbs: float

    @property
    def ridge(self) -> float:
        """The intensity, in FLOP for each byte, above which memory is no longer the limit."""
        return self.tflops * 1e3 / self.bandwidth_gbs


def ceilings(peaks: Sequence[Peak], *, achievable: bool = False) -> list[Ceiling]:
    """The highest first."""
    sharing: dict[tuple[float, float], list[str]] = {}
    for peak in peaks:
        if tflops := peak.achievable_tflops if achievable else peak.tflops:
            sharing.setdefault((tflops, peak.bandwidth_gbs), []).append(peak.dtype)
    return [Ceiling(tuple(sharing[line]), *line) for line in sorted(sharing, reverse=True)]


def one_time_each(timed: pd.DataFrame) -> pd.DataFrame:
    """A kernel that one `source` measured several times counts once, with its median."""
    medians = timed.groupby([*SERIES, "source"], dropna=False)["time_us"].transform("median")
    kernels = timed.assign(time_us=medians, tflops=timed["flops"] / medians / 1e6)
    return kernels.drop_duplicates([*SERIES, "source"], keep="last")


def raise_to_best(measured: Sequence[Peak], timed: pd.DataFrame) -> list[Peak]:
    """A measured peak is only the best seen so far, so a faster kernel becomes the peak."""
    timed = timed.astype({"tflops": float, "bytes": float})
    best = timed.groupby("dtype")["tflops"].max().dropna()
    bandwidth = float(np.nanmax([0, *(timed["bytes"] / timed["time_us"])])) / 1e3
    return [
        replace(
            peak,
            tflops=max(peak.tflops, float(best.get(peak.dtype, 0))),
            bandwidth_gbs=max(peak.bandwidth_gbs, bandwidth),
        )
        for peak in measured
    ]


def place(kernels: pd.DataFrame, peaks: Sequence[Peak]) -> pd.DataFrame:
    """Adds `intensity` and, for a type that has a peak, `share` of the roof, `bound`, `gain_us`.

    The gain is the time saved at the achievable ceiling where one is known, else at the peak.
    """

    def by_type(values: dict[str, float]) -> pd.Series:
        return kernels["dtype"].map(values).astype(float)

    intensity = kernels["flops"] / kernels["bytes"]
    compute = by_type({peak.dtype: peak.tflops for peak in peaks})
    reachable = by_type({peak.dtype: peak.achievable_tflops or peak.tflops for peak in peaks})
    memory = by_type({peak.dtype: peak.bandwidth_gbs for peak in peaks}) * intensity / 1e3
    least_us = kernels["flops"] / np.minimum(reachable, memory) / 1e6
    bound = pd.Series(np.where(memory < compute, "memory", "compute"), index=kernels.index)
    return kernels.assign(
        intensity=intensity,
        share=kernels["tflops"] / np.minimum(compute, memory),
        bound=bound.where(compute.notna()),
        gain_us=(kernels["time_us"] - least_us).clip(lower=0),
    )


def types_of(points: pd.DataFrame) -> list[str]:
    present = set(points["dtype"])
    return [*(own for own in COMPUTE_TYPES if own in present), *sorted(present - {*COMPUTE_TYPES})]


def moves(before: pd.DataFrame, after: pd.DataFrame, factor: float) -> pd.DataFrame:
    """The points of `after` that moved by over `factor` either way, with `base_tflops`."""
    earlier = before[[*SERIES, "tflops"]].rename(columns={"tflops": "base_tflops"})
    both = after.merge(earlier, on=SERIES)
    return both[~(both["tflops"] / both["base_tflops"]).between(1 / factor, factor)]


def largest_moves(moved: pd.DataFrame) -> pd.DataFrame:
    """The few rows of `moves` to draw: the largest each way, but none on top of another.

    The two ways alternate, the slower first, so that speed-ups cannot crowd out a slowdown.
    """
    ends = moved[["tflops", "base_tflops"]]
    low, high = ends.min(axis=1).to_numpy(), ends.max(axis=1).to_numpy()
    x, slower = np.log(moved["intensity"].to_numpy(float)), moved["tflops"].to_numpy() == low
    free, chosen = np.ones(len(moved), bool), []
    for way in (slower, ~slower) * _MOST_ARROWS_EACH_WAY:
        if (free & way).any():
            chosen.append(at := np.argmax(high / low * (free & way)))
            free &= (abs(x - x[at]) > np.log(_SAME_COLUMN)) | (low > high[at]) | (high < low[at])
    return moved.iloc[chosen]
