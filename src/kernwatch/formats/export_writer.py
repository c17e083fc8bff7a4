"""The columns of `kernwatch export`, and writing them as CSV, JSON and Parquet.

They are the keys of `kernwatch results`, and all else that an import needs to restore a run.
"""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kernwatch.formats.csv_writer import write_rows
from kernwatch.model import sdpa_rename
from kernwatch.model.problem import OP_COLUMNS, TEXT_COLUMNS
from kernwatch.model.run import iso

_SHAPE = list(dict.fromkeys(name for names in OP_COLUMNS.values() for name in names))
_NAMES = (
    *("problem", "op", *_SHAPE),
    *("run", "date", "project", "branch", "commit", "device", "clock", "toolchain", "backend"),
    *("variant", "tags", "status", "reason", "time_us", "tflops", "suspect", "code_hash"),
    *("codegen", "note", "noise", "settled", "samples_us", "device_kernels", "card"),
    *("check_error", "events", "span_us", "driver", "source_hash", "flags_hash", "artifact", "log"),
    *("kind", "method", "state", "target", "host", "commit_date", "order_source"),
    *("pull_request", "merge_base", sdpa_rename.KEY),
)
_DATES = ("date", "commit_date")
_TYPES = {
    **{name: pa.int64() for name in (*_SHAPE, "events", "method") if name not in TEXT_COLUMNS},
    **dict.fromkeys(("pull_request", sdpa_rename.KEY), pa.int64()),
    **dict.fromkeys(("time_us", "tflops", "noise", "check_error", "span_us"), pa.float64()),
    **dict.fromkeys(("tags", "device_kernels"), pa.list_(pa.string())),
    **dict.fromkeys(_DATES, pa.timestamp("us", "UTC")),
    "samples_us": pa.list_(pa.float32()),
    "settled": pa.bool_(),
}
# `toolchain` and `codegen` are JSON text.
SCHEMA = pa.schema([(name, _TYPES.get(name, pa.string())) for name in _NAMES])


def records_of(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    """As JSON values. Each has the columns of its own op only."""
    others = {op: set(_SHAPE).difference(own) for op, own in OP_COLUMNS.items()}
    for table in tables:
        for batch in table.to_batches(5000):
            for record in batch.to_pylist():
                for name in others[record["op"]]:
                    del record[name]
                record |= {name: iso(record[name]) for name in _DATES}
                record["toolchain"] = json.loads(record["toolchain"])
                record["codegen"] = record["codegen"] and json.loads(record["codegen"])
                yield record


def write_as_csv(tables: Iterable[pa.Table], file: IO[str]) -> None:
    write_rows(_NAMES, records_of(tables), file)


def write_as_json(tables: Iterable[pa.Table], file: IO[str]) -> None:
    """One list, with a line for each result."""
    file.write("[")
    for number, record in enumerate(records_of(tables)):
        file.write(f"{',' if number else ''}\n{json.dumps(record)}")
    file.write("\n]\n")


def write_as_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    with pq.ParquetWriter(file, SCHEMA, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)
