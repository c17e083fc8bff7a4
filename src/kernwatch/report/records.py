"""Frames as JSON values: a missing number is null, and a date is ISO 8601 in UTC."""

from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.model.run import iso


def to_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    return [{key: _plain(value) for key, value in row.items()} for row in frame.to_dict("records")]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, pd.Timestamp):
        return iso(value.to_pydatetime().replace(tzinfo=UTC, microsecond=0))
    return value if isinstance(value, list | dict) or not pd.isna(value) else None


def result_records(results: pd.DataFrame) -> list[dict[str, Any]]:
    from kernwatch.history import results as source

    return source.result_records(results)


def row_records(rows: pd.DataFrame, *more_keys: str) -> list[dict[str, Any]]:
    from kernwatch.history import compare

    return compare.row_records(rows, *more_keys)


def comparison_record(comparison: Any) -> dict[str, Any]:
    from kernwatch.history import compare

    return compare.comparison_record(comparison)


def alert_records(store: Any, alerts: Any, *, settings: Any) -> list[dict[str, Any]]:
    from kernwatch.alerts import listing

    return listing.alert_records(store, alerts, settings=settings)
