"""A workload's kernels on each backend, and what a comparison of them costs it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.gate import IDENTICAL, SLOWER_OVERALL
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.workload import Workload, WorkloadChange

SMALLEST_CHANGE = 0.01
"""Of a workload's cost, where no one kernel has clearly moved."""
CLEAR_SCORE = 4


@dataclass(frozen=True)
class Members:
    """A workload's kernels on one backend, all of one variant and clock."""

    workload: Workload
    backend: str
    variant: str
    clock: str | None
    # Each kernel's place in the table that it was found in, and its calls.
    rows: Array
    calls: Array

    def total(self, times: Array) -> Array:
        """Over the kernels that have a time. `times` has a row for each of the table's."""
        return np.asarray(self.calls @ np.nan_to_num(times[self.rows]))

    def measured(self, times: Array) -> Array:
        return np.asarray(self.calls @ np.isfinite(times[self.rows]))


def last_timed(times: Array) -> Array:
    """For each series, its last point with a time, counted from 1; else 0."""
    return np.asarray((np.isfinite(times) * np.arange(1, times.shape[1] + 1)).max(1, initial=0))


def members(workload: Workload, kernels: pd.DataFrame, recency: Array) -> Iterator[Members]:
    """`kernels` has problem, backend, variant and clock; `recency` is as `last_timed` gives it.

    Another variant than the default counts only on a backend that ran no default. Of two clocks,
    and of two fp8 families, the one that was timed last counts.
    """
    listed = pd.DataFrame(
        [
            (place, name, call.calls)
            for place, call in enumerate(workload.problems)
            for name in filter(None, (call.problem, call.twin))
        ],
        columns=["place", "problem", "calls"],
    )
    table = kernels[["problem", "backend", "variant"]].assign(
        row=np.arange(len(kernels)), recency=recency, clock=kernels["clock"].fillna("")
    )
    for backend, own in table.merge(listed, on="problem").groupby("backend"):
        calls = own.groupby("variant")["calls"].sum()
        variant = DEFAULT_VARIANT if DEFAULT_VARIANT in calls else calls.idxmax()
        own = own[own["variant"] == variant]
        clocks = own.groupby("clock")["recency"].agg(["max", "sum"]).sort_values(["max", "sum"])
        clock = clocks.index[-1]
        own = own[(own["clock"] == clock) | (own["recency"] == 0)]
        own = own.sort_values("recency", kind="stable").drop_duplicates("place", keep="last")
        calls = own.groupby("row")["calls"].sum()
        yield Members(
            workload, backend, variant, clock or None, calls.index.to_numpy(), calls.to_numpy(float)
        )


def whole(calls: float) -> float:
    """An int where it is one, for JSON."""
    return round(calls) if np.isclose(calls, round(calls), rtol=1e-12) else float(calls)


def changes_of(rows: pd.DataFrame, workloads: Iterable[Workload]) -> list[WorkloadChange]:
    """`rows` are those of a comparison of times. The worst come first."""
    found = []
    for device, own in rows.groupby("device"):
        # What was skipped as identical takes as long as it did.
        head = own["head_us"].mask(own["head_status"] == IDENTICAL, own["base_us"])
        own = own.assign(head_us=head, timed=(head * own["base_us"]).notna())
        for workload in workloads:
            for group in members(workload, own, own["timed"].to_numpy(int)):
                kernels = own.iloc[group.rows].assign(calls=group.calls)
                if kernels["timed"].any() or kernels["verdict"].eq("broken").any():
                    found.append(_change(group, device, kernels))
    order = ("broken", "slower", "faster", "same")
    return sorted(found, key=lambda change: (order.index(change.verdict), -change.weight))


def _change(group: Members, device: str, kernels: pd.DataFrame) -> WorkloadChange:
    timed = kernels[kernels["timed"]]
    base, head = (float(timed["calls"] @ timed[side]) for side in ("base_us", "head_us"))
    broken = kernels.loc[kernels["verdict"] == "broken", "calls"].sum()
    return WorkloadChange(
        workload=group.workload.name,
        backend=group.backend,
        device=device,
        per=group.workload.per,
        base_us=base or None,
        head_us=head or None,
        ratio=head / base if base else None,
        verdict="broken" if broken else _verdict(timed, base, head),
        calls=whole(group.workload.calls),
        calls_measured=whole(timed["calls"].sum()),
        calls_broken=whole(broken),
        left_out_us=float((kernels["calls"] * kernels["base_us"])[~kernels["timed"]].sum()),
    )


def _verdict(timed: pd.DataFrame, base: float, head: float) -> str:
    """It moved if the kernels that clearly did, and small moves that add up, account for it."""
    added = timed["calls"] * (timed["head_us"] - timed["base_us"])
    clear = timed["verdict"].isin(("slower", "faster"))
    rest = timed[~clear & (timed["code"] != "same")]
    costs = rest["calls"] * rest["base_us"]
    # What moves all kernels of a run alike does not average out.
    shared = (
        rest["noise"] if timed["clock"].isin(("host", "events")).any() else rest["shared_noise"]
    )
    noise = np.hypot(np.linalg.norm(costs * rest["noise"].fillna(0)), (costs * shared).sum())
    least = SLOWER_OVERALL if timed["short_history"].any() else SMALLEST_CHANGE
    small = added[rest.index].sum()
    explained = added[clear].sum() + small * (abs(small) >= max(least * base, CLEAR_SCORE * noise))
    if explained / (head - base or np.inf) < 0.5:
        return "same"
    return "slower" if head > base else "faster"
