"""Whether the head of a comparison did all that it set out to do."""

import pandas as pd

from kernwatch.store.database import Store
from kernwatch.store.ingest import INTO
from kernwatch.store.queries import runs_in


def unfinished_jobs(store: Store, base: pd.DataFrame, head: pd.DataFrame) -> list[str]:
    """A sentence for each job of `head` that fell short, and that no other has made good.

    A job is a run, or the runs that are shards of one selection, a shard's second try included.
    """
    if ((head["state"] == "complete") & (head["kernels"] >= head["planned"])).all():
        return []
    parts = _read_parts(store, pd.concat([base, head]))
    of_base, of_head = (parts[parts["run_key"].isin(side["run_key"])] for side in (base, head))
    jobs = [(own, _missing_shards(own, of_base)) for _, own in of_head.groupby("job")]
    finished = [own for own, missing in jobs if not missing and _unfinished_parts(own).empty]
    sentences = []
    for own, missing in jobs:
        if not any(other is own or _makes_good(store, other, own, missing) for other in finished):
            sentences.append(_shortfall(own, missing, head["device"].iloc[0]))
    return sentences + _refusals(store, of_base, of_head, head["device"].iloc[0])


def _refusals(store: Store, base: pd.DataFrame, head: pd.DataFrame, device: str) -> list[str]:
    """A refused row names no kernel, so it may be any that the base has and the head lacks."""
    totals = head[head["joined"] & head["finished"]].groupby("run")[["planned", "results"]].sum()
    short = totals.index[totals["planned"] > totals["results"]]
    if short.empty or base.empty or _kernels(store, base) <= _kernels(store, head):
        return []
    return [
        f"The head's run {run} on {device} lacks kernels of the base, and its import refused rows. "
        "Mend those, and import the whole file again."
        for run in short
    ]


def _read_parts(store: Store, runs: pd.DataFrame) -> pd.DataFrame:
    """Files that were imported into one run are its shards, in their order of arrival."""
    query = f"""SELECT run_key, run, coalesce(run_group, run) AS job, shards, planned, results,
                    coalesce(starts_with(run_group, '{INTO}'), false) AS joined,
                    complete AND (joined OR results >= planned) AS finished,
                    CASE WHEN coalesce(starts_with(run_group, '{INTO}'), true)
                              AND count(*) OVER (PARTITION BY run_key) = shards
                         THEN row_number() OVER (PARTITION BY run_key ORDER BY parts.rowid)
                         ELSE shard END AS shard
                FROM parts JOIN runs USING (run_key) WHERE {runs_in(runs["run_key"])}"""
    with store.read() as connection:
        return connection.execute(query).df()


def _missing_shards(job: pd.DataFrame, base: pd.DataFrame) -> set[int]:
    """All are expected, unless the base was split alike and has only some of them."""
    count = int(job["shards"].max())
    expected = set(range(1, count + 1))
    if len(base):
        largest = base.groupby("job")["results"].sum().idxmax()
        if base.loc[base["job"] == largest, "shards"].max() == count:
            expected = set(base.loc[base["shards"] == count, "shard"])
    return expected - set(job["shard"])


def _unfinished_parts(job: pd.DataFrame) -> pd.DataFrame:
    return job[~job["shard"].isin(job.loc[job["finished"], "shard"])]


def _planned(job: pd.DataFrame) -> int:
    return int(job.groupby("shard")["planned"].max().sum())


def _makes_good(store: Store, finished: pd.DataFrame, job: pd.DataFrame, missing: set[int]) -> bool:
    """A plan's kernels are not stored, so this goes by their number and by those that ran."""
    more, ran = _planned(finished) - _planned(job), _kernels(store, job)
    if more < (1 if missing else 0):
        return False
    return ran <= _kernels(store, finished) if ran else more == 0


def _kernels(store: Store, job: pd.DataFrame) -> set[tuple[int]]:
    query = f"SELECT DISTINCT kernel_key FROM results WHERE {runs_in(job['run_key'])}"
    with store.read() as connection:
        return set(connection.execute(query).fetchall())


def _shortfall(job: pd.DataFrame, missing: set[int], device: str) -> str:
    run = f"The head's run {job['run'].iloc[0]} on {device}"
    if missing:
        shards = ", ".join(f"{shard}/{job['shards'].max()}" for shard in sorted(missing)[:8])
        more = f" and {len(missing) - 8:,} more" * (len(missing) > 8)
        return f"{run} lacks the shards {shards}{more}. Collect or import them."
    done = int(job.groupby("shard")["results"].max().sum())
    return (
        f"{run} is partial: {done:,} of {_planned(job):,} kernels. Run its command again, with "
        "--resume."
    )
