"""An A/B comparison is two runs. The head's says what the sides were."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from kernwatch.formats.records import from_record
from kernwatch.store.connecting import Connection

_ATTRIBUTE = "ab"


@dataclass(frozen=True)
class AbSides:
    base_run: str
    base_label: str
    head_label: str
    # Where a pair's kernels have different names: the base's key, and then the head's.
    partners: list[list[str]]
    notes: list[str]

    def attributes(self) -> dict[str, Any]:
        return {_ATTRIBUTE: asdict(self)}


def read_ab_sides(connection: Connection, run_key: int) -> AbSides | None:
    query = "SELECT attributes FROM run_summary WHERE run_key = ?"
    ((text,),) = connection.execute(query, [run_key]).fetchall()
    record = json.loads(text).get(_ATTRIBUTE)
    return from_record(AbSides, record) if record else None
