"""kernel-benchmark's JSON, as the tables that its CSV twin would have."""

import re
from typing import Any

from kernwatch.formats.foreign.own_columns import table_of
from kernwatch.formats.foreign.sheet import Sheet
from kernwatch.formats.table import Table, column_name, unguarded

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# Both hold the problem. The second has what the CSV leaves out, and spells its keys in camelCase.
_NESTED = ("shape", "problem")
# These repeat the sizes, or say how a tuner set the kernel up.
_UNREAD = ("dims", "attributes", "inputs", "tuning_config")


def fits(_sheet: Sheet, value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return {"kernel_type", "mean_microseconds"} <= set(map(_column, first))


def tables_of(sheet: Sheet, value: Any) -> list[Table]:
    """One for each set of keys, since a file may join several kinds of kernel."""
    groups: dict[frozenset[str], dict[int, dict[str, Any]]] = {}
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        if isinstance(record, dict) and fits(sheet, record):
            flat = _flat(record)
            groups.setdefault(frozenset(flat), {})[number] = flat
        else:
            sheet.read += 1
            sheet.refuse(number, "It is not a result with kernelType and meanMicroseconds.")
    tables = []
    for records in groups.values():
        tables.append(table := table_of(list(records.values())))
        rows = zip(records, table.rows, strict=True)
        table.rows = [(number, list(map(unguarded, cells))) for number, (_, cells) in rows]
    return tables


def _column(key: object) -> str:
    return column_name(_WORD_START.sub("_", str(key)))


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    flat = {_column(key): value for key, value in record.items()}
    for name in _NESTED:
        if isinstance(flat.get(name), dict):
            flat = {_column(key): value for key, value in flat.pop(name).items()} | flat
    return {name: value for name, value in flat.items() if name not in _UNREAD}
