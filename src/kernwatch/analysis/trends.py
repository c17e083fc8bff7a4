"""Means over many kernels: along history, and between backends.

A mean along history is over a fixed set of kernels, so one that drops out moves nothing.
Matrices hold a series in each row and a night in each column, with NaN in gaps.
"""

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.model.kernel import DEFAULT_VARIANT

TREND_COLUMNS = ["op", "backend", "point", "value", "kernels"]
STEP_COLUMNS = ["family", "backend", "op", "dtype", "point", "base_point", "ratio", "kernels"]


def fixed_mean(values: Array) -> tuple[Array, int]:
    """The geometric mean of each night, and of how many series.

    The set starts as that of the newest night that is not a fragment. Nights join, the fullest
    first, unless that would leave under half of a usual night; such a night is a gap.
    """
    present = np.isfinite(values)
    counts, means = present.sum(axis=0), np.full(values.shape[1], np.nan)
    if not counts.any():
        return means, 0
    least, nights = np.quantile(counts[counts > 0], 0.5, method="lower") / 2, []
    members = present[:, np.flatnonzero(counts >= least)[-1]]
    for night in np.argsort(-counts, kind="stable"):
        if (shared := members & present[:, night]).sum() >= least:
            members = shared
            nights.append(night)
    means[nights] = np.exp(np.log(values[members][:, nights]).mean(axis=0))
    return means, int(members.sum())


def trends(kernels: pd.DataFrame, values: Array, *, from_first: bool) -> pd.DataFrame:
    """A row for each night of each op and backend that has two nights or more.

    `from_first` divides by the first night's mean.
    """
    frames = []
    for (op, backend), rows in kernels.groupby(["op", "backend"]).indices.items():
        means, count = fixed_mean(values[rows])
        if np.isfinite(means).sum() > 1:
            means /= means[np.isfinite(means)][0] if from_first else 1
            columns = (op, backend, np.arange(len(means)), means, count)
            frames.append(pd.DataFrame(dict(zip(TREND_COLUMNS, columns, strict=True))))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=TREND_COLUMNS)


def family_steps(kernels: pd.DataFrame, times: Array) -> pd.DataFrame:
    """Each family's night against its night before, over the kernels timed on both."""
    steps = []
    for family, rows in kernels.groupby(["backend", "op", "dtype"], dropna=False).indices.items():
        name, logs = " ".join(filter(pd.notna, family)), np.log(times[rows])
        nights = np.flatnonzero(np.isfinite(logs).any(axis=0))
        moves = np.diff(logs[:, nights], axis=1)
        counts, sums = np.isfinite(moves).sum(axis=0), np.nansum(moves, axis=0)
        steps += [
            (name, *family, night, before, np.exp(total / count), count)
            for night, before, total, count in zip(nights[1:], nights, sums, counts, strict=False)
            if count
        ]
    return pd.DataFrame(steps, columns=STEP_COLUMNS)


# Backends against each other, on the same problems and the same clock.


VENDOR, BEST = "vendor", "best"
# torch stands for the libraries that it calls, such as MIOpen and cuDNN.
VENDOR_BACKENDS = ("hipblaslt", "rocblas", "cublaslt", "cublas", "torch")
_SAME = ["problem", "clock"]


def one_series_each(kernels: pd.DataFrame, times: Array) -> pd.DataFrame:
    """One series for each backend, problem and clock: the default variant, else the fastest.

    Like the other frames here, it keeps the index of `kernels`, which is the row in `times`.
    """
    own = pd.DataFrame(times[kernels.index]).min(axis=1).to_numpy()
    ranked = kernels.assign(tuned=kernels["variant"] != DEFAULT_VARIANT, least=own)
    ranked = ranked.dropna(subset="least").sort_values(["tuned", "least"])
    return ranked.drop_duplicates([*_SAME, "backend"])[kernels.columns].sort_index()


def in_reference(backends: pd.Series, reference: str) -> pd.Series:
    """`reference` is VENDOR, BEST or a backend."""
    if reference == BEST:
        return backends.notna()
    return backends.isin(VENDOR_BACKENDS if reference == VENDOR else [reference])


def reference_times(series: pd.DataFrame, times: Array, reference: str) -> Array:
    """For each series and night, the reference's fastest time on its problem and clock.

    NaN where a series would only be compared with itself.
    """
    own = pd.DataFrame(times[series.index], index=series.index)
    same, counts = series.groupby(_SAME).ngroup(), in_reference(series["backend"], reference)
    fastest = own.where(counts, axis=0).groupby(same).transform("min")
    if reference == BEST:
        return np.asarray(fastest.where(own.groupby(same).transform("count") > 1))
    return np.asarray(fastest.mask(counts, axis=0))


def standings(pairs: pd.DataFrame) -> pd.DataFrame:
    """For each op and backend, from rows with `ratio` to the reference and `to_best`."""
    logs = pairs.assign(
        ratio=np.log(pairs["ratio"]), to_best=np.log(pairs["to_best"]), wins=pairs["to_best"] == 1
    )
    means = logs.groupby(["op", "backend"], as_index=False).agg(
        problems=("ratio", "size"),
        ratio=("ratio", "mean"),
        to_best=("to_best", "mean"),
        wins=("wins", "sum"),
    )
    return means.assign(ratio=np.exp(means["ratio"]), to_best=np.exp(means["to_best"]))
