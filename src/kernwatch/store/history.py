"""Reading many runs as arrays: a year of nights must not become millions of Python objects."""

import json
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import STATES, GridCells
from kernwatch.model.metric import IDLE_TIME, Metric
from kernwatch.store.database import Connection
from kernwatch.store.queries import PROVEN_HASH, USABLE, known_metrics, runs_in

_STATE = f"""CASE WHEN {USABLE} THEN 'ok' WHEN status <> 'ok' THEN status
             WHEN suspect IS NULL THEN 'invalid' ELSE 'suspect' END"""
_STATE_INDEX = " ".join(f"WHEN '{state}' THEN {index}" for index, state in enumerate(STATES))
_NAMED = {"clock": "clock", "card": "card", "reason": "coalesce(reason, suspect)"}
_HASHED = {"source": "source_hash", "flags": "flags_hash"}
_SETUP = "(hash(toolchain, driver) >> 32 | 1)::UINTEGER"
# The standard deviation that the middle four fifths of the samples suggest, over their median.
_SCATTER = """(list_aggregate(samples_us, 'quantile_cont', 0.9)
    - list_aggregate(samples_us, 'quantile_cont', 0.1)) / 2.56 / time_us"""


def read_cells(
    connection: Connection,
    run_keys: Iterable[int],
    problem: str | Collection[str] | None = None,
    *,
    scatter: bool = False,
) -> GridCells:
    """`scatter` reads the samples too, which is too slow for many runs."""
    keys = list(run_keys)
    where = runs_in(keys)
    if problem is not None:
        query = "SELECT kernel_key FROM kernels WHERE problem IN (SELECT unnest(?))"
        names = [problem] if isinstance(problem, str) else sorted(problem)
        own = [str(key) for (key,) in connection.execute(query, [names]).fetchall()]
        where += f" AND kernel_key IN ({', '.join(own) or 0})"
    texts = _NAMED | _HASHED | {"code": PROVEN_HASH}
    coded = ", ".join(f"{_code(text)} AS {name}" for name, text in texts.items())
    metrics = tuple(known_metrics(connection).values())
    values = ", ".join(f"{_value(own)} AS metric_{at}" for at, own in enumerate(metrics))
    fetched = connection.execute(
        f"""SELECT run_key, kernel_key,
                (CASE {_STATE} {_STATE_INDEX} ELSE 0 END)::TINYINT AS status,
                CASE WHEN {USABLE} THEN time_us ELSE 'NaN' END AS time,
                coalesce(noise, 'NaN')::FLOAT AS noise, {_SETUP} AS setup, {coded},
                coalesce({_SCATTER if scatter else "NULL"}, 'NaN')::FLOAT AS scatter,
                coalesce(checked::TINYINT + 1, 0)::TINYINT AS checked,
                coalesce(cached, false) AS cached, {values}
            FROM results WHERE {where}"""
    ).fetchnumpy()
    columns = {name: np.asarray(values) for name, values in fetched.items()}
    columns["values"] = np.column_stack([columns.pop(f"metric_{n}") for n in range(len(metrics))])
    columns["stats"], codegen = _read_codegen(connection, columns, where)
    return GridCells(
        columns,
        _read_kernels(connection, columns, keys, where),
        _read_names(connection, where),
        _read_canaries(connection, keys),
        codegen,
        metrics,
    )


def _value(metric: Metric) -> str:
    name = metric.name.replace("'", "''")
    value = f"metrics['{name}']"
    if metric == IDLE_TIME:
        of_span = "CASE WHEN span_us < time_us THEN 0 ELSE round(span_us - time_us, 3) END"
        value = f"CASE WHEN {USABLE} THEN coalesce({value}, {of_span}) END"
    return f"coalesce({value}, 'NaN')"


def _code(text: str) -> str:
    return f"(CASE WHEN {text} <> '' THEN hash({text}) >> 32 | 1 ELSE 0 END)::UINTEGER"


def _read_kernels(
    connection: Connection, columns: dict[str, Array], keys: list[int], where: str
) -> pd.DataFrame:
    """Tags are labels that may change, so each kernel has those of its last run among `keys`."""
    order = np.zeros(max(keys, default=0) + 1, np.int64)
    order[keys] = np.arange(len(keys))
    newest = np.zeros(columns["kernel_key"].max(initial=0) + 1, np.int64)
    np.maximum.at(newest, columns["kernel_key"], order[columns["run_key"]])
    last = [keys[at] for at in np.unique(newest)] if keys else []
    kernels = connection.execute(
        f"""SELECT kernel_key, problem, op, dtype, backend, variant, tags
            FROM (SELECT kernel_key, arg_max(tags, list_position({last}, run_key)) AS tags
                  FROM results WHERE {where} AND {runs_in(last)} GROUP BY kernel_key)
            JOIN kernels USING (kernel_key) JOIN problems USING (problem)"""
    ).df()
    return kernels.assign(tags=kernels["tags"].map(list)).set_index("kernel_key")


def _read_names(connection: Connection, where: str) -> dict[int, Any]:
    texts = ", ".join(f"{text} AS {name}" for name, text in _NAMED.items())
    codes = ", ".join(f"{_code(name)}, {name}" for name in _NAMED)
    rows = connection.execute(
        f"""SELECT {_SETUP}, toolchain, driver, {codes}
            FROM (SELECT DISTINCT toolchain, driver, {texts} FROM results WHERE {where})"""
    ).fetchall()
    names: dict[int, Any] = {}
    for setup, toolchain, driver, *named in rows:
        if setup not in names:
            names[setup] = json.loads(toolchain) | ({"driver": driver} if driver else {})
        names |= {code: text for code, text in zip(named[::2], named[1::2], strict=True) if code}
    return names


def _read_codegen(
    connection: Connection, columns: dict[str, Array], where: str
) -> tuple[Array, pd.Series]:
    """Once for each kernel and code hash. Returns each result's place among them, from 1."""
    known = connection.execute(
        f"""SELECT (kernel_key::BIGINT << 32) + {_code("code_hash")} AS key,
                max(codegen) AS codegen
            FROM results WHERE {where} AND codegen IS NOT NULL GROUP BY ALL"""
    ).df()
    keys = columns["kernel_key"].astype(np.int64) << 32 | columns["code"]
    return (pd.Index(known["key"]).get_indexer(keys) + 1).astype(np.int32), known["codegen"]


def _read_canaries(connection: Connection, keys: list[int]) -> pd.DataFrame:
    """Shards share a run and may share a card, so each `start` begins a new part."""
    found = connection.execute(
        f"""SELECT run_key, {_code("card")} AS card, canaries_us,
                concat(telemetry ->> 'canary_clock', ' ', telemetry ->> 'torch') AS setup,
                count(*) FILTER (phase = 'start') OVER (
                    PARTITION BY run_key, checkpoints.card ORDER BY time, rowid) AS part
            FROM checkpoints WHERE {runs_in(keys)}"""
    ).df()
    index = pd.MultiIndex.from_frame(found[["run_key", "card", "part", "setup"]])
    times = pd.DataFrame([json.loads(text) for text in found["canaries_us"]], dtype=float)
    return times.where(times > 0).dropna(axis=1, how="all").set_axis(index)
