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
