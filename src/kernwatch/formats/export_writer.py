"""What `kernwatch export` writes: its own columns, and iree-kernel-benchmark's.

They are the keys of `kernwatch results`, and all else that an import needs to restore a run.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import chain, count, groupby
from operator import itemgetter
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from kernwatch.formats import format1, store_data
from kernwatch.formats.foreign.kernel_benchmark.rows import ATTENTION, GROUPED_ATTENTION
from kernwatch.formats.table import write_rows
from kernwatch.model.run import iso
from kernwatch.ops import Attention, Conv, Gemm, Problem, parse_problem

_SHAPE = format1.COLUMNS
_NAMES = (
    *("problem", "op", *_SHAPE),
    *("run", "date", "project", "branch", "commit", "device", "clock", "toolchain", "backend"),
    *("variant", "tags", "status", "reason", "time_us", "tflops", "suspect", "code_hash"),
    *("codegen", "note", "noise", "settled", "samples_us", "device_kernels", "card"),
    *("check_error", "events", "span_us", "driver", "source_hash", "flags_hash", "artifact", "log"),
    *("kind", "method", "state", "target", "host", "commit_date", "order_source"),
    *("pull_request", "merge_base", format1.NAMING_KEY),
    *("code_hash_kind", "metrics", "metric_definitions", "problem_definition"),
    *("checked", "cached"),
    store_data.COLUMN,
)
# As JSON text. A problem has a definition only where the other columns cannot say all of it.
_JSON = ("toolchain", "codegen", "metrics", "metric_definitions", "problem_definition")
_DATES = ("date", "commit_date")
_TYPES = {
    **{name: pa.int64() for name in _SHAPE if name not in format1.TEXT_COLUMNS},
    **dict.fromkeys(("events", "method", "pull_request", format1.NAMING_KEY), pa.int64()),
    **dict.fromkeys(("time_us", "tflops", "noise", "check_error", "span_us"), pa.float64()),
    **dict.fromkeys(("tags", "device_kernels"), pa.list_(pa.string())),
    **dict.fromkeys(_DATES, pa.timestamp("us", "UTC")),
    "samples_us": pa.list_(pa.float32()),
    **dict.fromkeys(("settled", "checked", "cached"), pa.bool_()),
}
SCHEMA = pa.schema([(name, _TYPES.get(name, pa.string())) for name in _NAMES])


def records_of(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    """As JSON values. Each has the columns of its own op only."""
    for table in tables:
        for batch in table.to_batches(5000):
            for record in batch.to_pylist():
                for name in _SHAPE:
                    if record[name] is None:
                        del record[name]
                record |= {name: iso(record[name]) for name in _DATES}
                record |= {name: json.loads(record[name]) for name in _JSON if record[name]}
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


# iree-kernel-benchmark's columns, for the scripts that were written for that tool.


Spelling = tuple[str, dict[str, Any]]


def tool_row(problem: Problem, time_us: float, tag: str, code_hash: str) -> Spelling | None:
    """The tool's file for the row, and the row. None if its columns cannot express the problem."""
    spelled = None
    if isinstance(problem, Gemm):
        spelled = _gemm(problem, code_hash)
    elif isinstance(problem, Conv):
        spelled = _conv(problem)
    elif isinstance(problem, Attention):
        spelled = _attention(problem)
    if spelled is None or problem.named_params or problem.flops is None:
        return None
    return spelled[0], {
        "tag": tag,
        **spelled[1],
        "mean_microseconds": time_us,
        "arithmetic_intensity": round(problem.flops / problem.bytes, 4),
        "tflops": round(problem.flops / time_us / 1e6, 4),
        "ok": True,
    }


def _gemm(gemm: Gemm, code_hash: str) -> Spelling | None:
    if gemm.batch > 1:
        return None
    words = ["gemm", gemm.m, gemm.n, gemm.k, gemm.dtype, gemm.acc_dtype]
    words += [gemm.out_dtype] * (gemm.out_dtype != gemm.dtype)
    words += ["tA"] * gemm.trans_a + ["tB"] * gemm.trans_b
    return "gemm", {
        "name": "_".join(map(str, words)),
        "vmfb_hash": code_hash,
        **{"M": gemm.m, "N": gemm.n, "K": gemm.k, "dtype": gemm.dtype},
        **{"tA": "NT"[gemm.trans_a], "tB": "NT"[gemm.trans_b]},
    }


def _conv(conv: Conv) -> Spelling | None:
    """The tool's input follows from its output: H·stride + kh − 1, with no padding."""
    if (
        conv.pad
        or (conv.h_in - conv.kh + 1) % conv.stride
        or (conv.w_in - conv.kw + 1) % conv.stride
    ):
        return None
    values = (conv.n, conv.h_out, conv.w_out, conv.c, conv.kh, conv.kw, conv.f)
    layout = conv.layout + "_q" * (conv.dtype == "i8" and conv.channels_last)
    types = f"{conv.dtype}x{conv.dtype}x{conv.out_dtype}"
    return "conv", {
        "name": f"conv_2d_{layout}_{'x'.join(map(str, values))}_{types}_stride{conv.stride}",
        **dict(zip("BHWCPQF", values, strict=True)),
        **{"S": conv.stride, "input_dtype": conv.dtype, "output_dtype": conv.out_dtype},
    }


def _attention(attention: Attention) -> Spelling | None:
    """The tool's B is the batch times the heads."""
    if attention.causal:
        return None
    grouped = attention.heads_kv < attention.heads_q
    names = GROUPED_ATTENTION if grouped else ATTENTION
    sizes = {theirs.upper(): getattr(attention, ours) for theirs, ours in names.items()}
    sizes["B"] *= 1 if grouped else attention.heads_q
    name = f"attention_{'x'.join(map(str, sizes.values()))}x{attention.dtype}"
    file = "attention_gqa" if grouped else "attention"
    return file, {"name": name, **sizes, "dtype": attention.dtype}


def tool_files(
    records: Iterable[Mapping[str, Any]], variant: str, left_out: Counter[str]
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each file's path, as `import` reads it, and its rows. `left_out` counts by reason."""
    folders: set[str] = set()
    for _, of_run in groupby(records, itemgetter("run")):
        files: dict[str, list[dict[str, Any]]] = {}
        for record in of_run:
            if spelled := _spelled(record, variant, left_out):
                rows = files.setdefault(f"{_safe(record['backend'])}_{spelled[0]}.csv", [])
                rows.append({"index": len(rows), **spelled[1]})
        folder = _folder(record, folders)
        yield from ((f"{folder}/{name}", rows) for name, rows in files.items())


def _spelled(record: Mapping[str, Any], variant: str, left_out: Counter[str]) -> Spelling | None:
    """The tool has no mark for a suspect time, and leaves a failed kernel out."""
    if record["status"] != "ok" or record["suspect"]:
        left_out["without a valid time"] += 1
    elif record["variant"] != variant:
        left_out["of other variants (--variant chooses one)"] += 1
    else:
        tag, code_hash = next(iter(record["tags"]), ""), record["code_hash"] or ""
        problem = None if record["problem_definition"] else parse_problem(record["problem"])
        if problem and (spelled := tool_row(problem, record["time_us"], tag, code_hash)):
            return spelled
        left_out["whose problem the tool's columns cannot express"] += 1
    return None


def _folder(record: Mapping[str, Any], taken: set[str]) -> str:
    epoch = int(datetime.fromisoformat(record["date"]).timestamp())
    night = f"{record['date'][:10]}.sha_{record['commit']}.timestamp_{epoch}"
    first = f"{_safe(record['device'])}/{night}"
    names = chain([first], (f"{first}.{number}" for number in count(2)))
    taken.add(folder := next(name for name in names if name not in taken))
    return folder


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]+", "_", name)[:100]
