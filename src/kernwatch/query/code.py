"""The stored results on the two sides of a change, from which its binaries can be found."""

import json
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd

from kernwatch.analysis.explain import explain
from kernwatch.backends.registry import hashes_are_proof
from kernwatch.errors import InputError
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import FAILURES, Measurement, Stored
from kernwatch.query.details import problem_results
from kernwatch.query.lines import without_orphans
from kernwatch.query.records import to_records
from kernwatch.query.runs import Scope, list_runs
from kernwatch.store.database import Store


@dataclass(frozen=True)
class Change:
    base: Stored
    head: Stored

    @property
    def explanation(self) -> str | None:
        """None unless the code is known to differ."""
        base, head = self.base.result, self.head.result
        differs = base.code_hash and head.code_hash and base.code_hash != head.code_hash
        return explain(base.codegen or {}, head.codegen or {}) if differs else None


def alert_change(store: Store, alert: Alert, row: Any) -> Change:
    """For a row of `alert_kernels`: its nearest results outside the alert's range."""
    runs = list_runs(store, Scope(alert.project, alert.branch, alert.device))
    first, last = (runs[runs["run"] == run].iloc[0] for run in (alert.base_run, alert.run))
    runs = runs[(runs["kind"] == last["kind"]) & (runs["method"] == last["method"])]
    kept = runs.index.isin([first.name, last.name, *without_orphans(store, runs).index])
    results = _results(store, runs[kept], row.problem, row.backend, row.variant)
    works = results["status"].isin(("ok", "built")) & results["suspect"].isna()
    if pd.notna(row.ratio):
        works &= results["clock"] == row.clock
    shows = results["status"].isin(FAILURES) if row.verdict == "broken" else works
    earlier = (results["order"] < last.name) & (results["position"] <= first["position"])
    before, after = results[works & earlier], results[shows & (results["order"] >= last.name)]
    if before.empty or after.empty:
        raise InputError(f"The store no longer has both sides of {row.problem} in this alert.")
    return Change(_stored(before.iloc[-1]), _stored(after.iloc[0]))


def run_change(
    store: Store, base: pd.DataFrame, head: pd.DataFrame, kernel: Kernel
) -> Change | None:
    """The kernel's newest result among the runs of each side, if both have one."""
    sides = []
    for runs in (base, head):
        results = _results(store, runs, kernel.problem.id, kernel.backend, kernel.variant)
        if results.empty:
            return None
        sides.append(_stored(results.iloc[-1]))
    return Change(*sides)


def last_change(store: Store, runs: pd.DataFrame, kernel: Kernel) -> Change | None:
    """The last time that the kernel's code changed along `runs`, which are of one device."""
    results = _results(store, runs, kernel.problem.id, kernel.backend, kernel.variant)
    results = results[results["artifact"].notna() & results["code_hash"].notna()]
    hashes = results["code_hash"].tolist()
    at = next((at for at in range(len(hashes) - 1, 0, -1) if hashes[at] != hashes[at - 1]), None)
    return Change(_stored(results.iloc[at - 1]), _stored(results.iloc[at])) if at else None


def _results(
    store: Store, runs: pd.DataFrame, problem: str, backend: str, variant: str
) -> pd.DataFrame:
    """In the order of history, which is that of the index of `runs`."""
    results = problem_results(store, runs, problem)
    results = results[(results["backend"] == backend) & (results["variant"] == variant)]
    places = runs[["run_key", "target", "position"]].assign(order=runs.index)
    return results.merge(places, on="run_key").sort_values("order")


def to_measurements(results: pd.DataFrame) -> list[Measurement]:
    """From rows that were loaded with `detail`. A code hash that proves nothing is dropped."""
    proven = results["artifact"].notna() | results["backend"].map(hashes_are_proof).astype(bool)
    results = results.assign(code_hash=results["code_hash"].where(proven))
    return [
        Measurement(
            **record | {key: json.loads(record[key] or "null") for key in ("toolchain", "codegen")}
        )
        for record in to_records(results[[item.name for item in fields(Measurement)]])
    ]


def _stored(row: pd.Series) -> Stored:
    (result,) = to_measurements(row.to_frame().T)
    target = row["target"] if pd.notna(row["target"]) else None
    return Stored(result, row["commit"], row["run"], target)
