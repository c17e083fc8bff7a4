"""The JSON of the commands and of /api/. A missing number is null; a date is ISO 8601 in UTC."""

import json
from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.model.run import iso
from kernwatch.report.comparison import ComparisonReport

RESULT_KEYS = (
    *("run", "date", "project", "branch", "commit", "device", "clock", "toolchain", "backend"),
    *("variant", "tags", "status", "reason", "time_us", "tflops", "suspect", "code_hash"),
    *("codegen", "note", "noise", "settled", "samples_us", "device_kernels", "card"),
    *("family", "params", "flops", "metrics", "code_hash_kind", "checked", "cached"),
)
ROW_KEYS = (
    *("device", "clock", "backend", "variant", "base_us", "head_us", "ratio", "verdict", "cause"),
    *("noise", "threshold", "reason", "explanation", "worse_code", "short_history"),
)
# Only some rows have these.
_METRIC_KEYS = ("metric", "unit", "base_value", "head_value", "threshold_value")
_OPTIONAL_KEYS = ("checked", "ratio_low", "ratio_high", "metric_changes")
_COMPARISON_KEYS = (
    *("base", "head", "geomean_ratio", "compared", "left_out", "verdict", "notes", "url"),
    *("has_baseline", "gate", "unchecked", "unfinished"),
)
_OF_COMPARED_ROWS = (
    *("gate", "muted", "alert", "decision", "standing"),
    *("outcome", "unchecked", "beyond"),
)
_FINDING_KEYS = ("title", "device", "cause", "ratio", "kernel_count", "explanation", "evidence")


def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return [{key: _plain(value) for key, value in row.items()} for row in frame.to_dict("records")]


def result_records(results: pd.DataFrame) -> list[dict[str, Any]]:
    """From rows that were loaded with `detail`."""
    of_sweeps = ("default_us",) if "default_us" in results else ()
    # As objects, since a column with gaps would make floats of the FLOPs.
    described = {
        key: pd.Series([getattr(own, key) for own in results["record"]], results.index, object)
        for key in ("family", "params", "flops")
    }
    records = _with_problem_keys(results.assign(**described), (*RESULT_KEYS, *of_sweeps))
    for record in records:
        record["toolchain"] = json.loads(record["toolchain"])
        record["codegen"] = json.loads(record["codegen"] or "null")
        record["samples_us"] = [round(sample, 3) for sample in record["samples_us"]]
    return records


def row_records(rows: pd.DataFrame, *more_keys: str) -> list[dict[str, Any]]:
    """The kernels of a comparison or of an alert."""
    own = [key for key in _OPTIONAL_KEYS if key in rows]
    of_metric = _METRIC_KEYS * bool("unit" in rows and rows["unit"].notna().any())
    return _with_problem_keys(rows, (*ROW_KEYS, *more_keys, *own, *of_metric))


def comparison_record(comparison: ComparisonReport) -> dict[str, Any]:
    return {key: getattr(comparison, key) for key in _COMPARISON_KEYS} | {
        "regression": comparison.has_regression,
        "findings": [
            {key: getattr(finding, key) for key in _FINDING_KEYS} for finding in comparison.findings
        ],
        "metric": comparison.metric.name,
        "metric_findings": [
            {key: getattr(finding, key) for key in _FINDING_KEYS}
            | {"metric": finding.metric_name, "regression": fails}
            for finding, fails in comparison.metric_findings
        ],
        "workloads": list(map(vars, comparison.workloads)),
        "standings": list(map(vars, comparison.standings)),
        "rows": row_records(comparison.rows, *_OF_COMPARED_ROWS),
    }


def _with_problem_keys(rows: pd.DataFrame, keys: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each row as the keys of its problem, followed by `keys`."""
    own = zip(rows["record"], to_records(rows[list(keys)]), strict=True)
    return [problem.columns() | record for problem, record in own]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, pd.Timestamp):
        return iso(value.to_pydatetime().replace(tzinfo=UTC, microsecond=0))
    return value if isinstance(value, list | dict) or not pd.isna(value) else None
