"""A comparison's rows, summed up."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from kernwatch.analysis.skipped import IDENTICAL
from kernwatch.model.run import FAILURES
from kernwatch.model.units import count_of, format_ratio

NO_BASELINE = "No baseline"


def geomean(rows: pd.DataFrame) -> float | None:
    """Over the kernels that have a time on both sides."""
    ratios = rows["ratio"].dropna().to_numpy(float)
    return float(np.exp(np.log(ratios).mean())) if len(ratios) else None


def left_out(rows: pd.DataFrame) -> Iterator[str]:
    """Why each of the other kernels has no ratio."""
    rest = rows.loc[rows["ratio"].isna(), ["verdict", "base_status", "head_status"]]
    for verdict, base, head in rest.itertuples(index=False):
        if verdict in ("added", "removed", "broken", "fixed"):
            yield verdict
        elif head == IDENTICAL:
            yield "skipped as identical"
        elif base in FAILURES and head in FAILURES:
            yield "failing on both sides"
        else:
            doubted = (status for status in (base, head) if status in ("suspect", "invalid"))
            other = "on different clocks" if head == "ok" else "unsupported"
            other = "only built" if "built" in (base, head) else other
            yield next(doubted, other)


def summary(rows: pd.DataFrame, kind: str, base: str, head: str, *, has_baseline: bool) -> str:
    """It says "No regression" only where something was compared."""
    if not has_baseline:
        return f"{NO_BASELINE}: nothing can be said of {head}."
    counts, mean = rows["verdict"].value_counts(), geomean(rows)
    compared, broken = int(rows["ratio"].notna().sum()), int(counts.get("broken", 0))
    change = format_ratio(mean or 1).replace("no change", "unchanged")
    overall = f"geomean {change} over {count_of(compared, 'kernel')}" if mean else ""
    if kind in ("devices", "variants"):
        return f"{head} against {base}: {overall or 'no kernel has a time on both'}."
    slower, removed = rows["verdict"] == "slower", rows["verdict"] == "removed"
    real = int((slower & rows["regression"]).sum())
    only_built = (rows["base_status"] == "built") & (rows["head_status"] == "built")
    built, unclear = int(only_built.sum()), rows["verdict"] == "unclear"
    identical = int((rows["head_status"] == IDENTICAL).sum())
    if rows["regression"].any():
        worse = {"slower": real, "with worse code": int(counts.get("worse", 0)), "broken": broken}
        lead = "Regression: " + " and ".join(
            f"{count_of(count, 'kernel')} {word}" for word, count in worse.items() if count
        )
    elif compared or (identical and not unclear.any()):
        lead = "No regression"
    elif built:
        return (
            f"No kernel stopped building or got worse code; {built:,} built on both sides, and "
            "none was timed."
        )
    else:
        return f"{NO_BASELINE}: no kernel has a time on both sides."
    rest = {
        "slower by the machine": (slower & (rows["cause"] == "machine")).sum(),
        "slower by noise": (slower & (rows["cause"] == "noise")).sum(),
        **{word: counts.get(word, 0) for word in ("faster", "fixed")},
        "unclear": (unclear & ~only_built).sum(),
        "with other new code": (unclear & only_built).sum(),
        "skipped as identical": identical,
        "with no baseline": counts.get("added", 0),
        "no longer supported": (removed & (rows["head_status"] == "unsupported")).sum(),
        "not run": (removed & (rows["head_status"] != "unsupported")).sum(),
    }
    others = ", ".join(f"{count:,} {words}" for words, count in rest.items() if count)
    return "; ".join(part for part in (lead, others, overall) if part) + "."
