"""IREE's tools: `iree-benchmark-module`, and the CSV of dispatch_profiler.

The first writes Google Benchmark's JSON or console rows, which Wave's tests keep as a JSON list.
None of those names its problem.
"""

import re
from itertools import takewhile
from typing import Any, NamedTuple

from kernwatch.errors import InputError, unknown
from kernwatch.formats.foreign import google_benchmark
from kernwatch.formats.foreign.cells import (
    is_absent,
    is_model,
    microseconds,
    optional_number,
    problem_in,
    rounding_of,
)
from kernwatch.formats.foreign.named import named_problem
from kernwatch.formats.foreign.sheet import (
    Format,
    JsonReader,
    LogReader,
    MissingFlagError,
    Row,
    Sheet,
    TableReader,
)
from kernwatch.formats.problem_lists.logs import log_lines
from kernwatch.formats.table import Cells, Table, read_headless
from kernwatch.model.dtypes import accumulator_of, parse_dtype
from kernwatch.model.kernel import variant_name
from kernwatch.model.problem import MODEL, ProblemRecord
from kernwatch.ops import Problem, make_problem, parse_problem

BENCHMARK_MODULE = "iree-benchmark-module"
DISPATCH_PROFILER = "dispatch_profiler"
_OWN_NAME = re.compile(r"BM_[^/]+/process_time/real_time\w*")
_CONSOLE_ROW = re.compile(r"(?<![^\s|`\]])BM_\S{1,500}/real_time[^\s|`]{0,20}+[\s|`]", re.I)
_AGGREGATE = re.compile(r"_(mean|median|stddev|cv)$", re.I)
# The parts of a name that say how it was timed. Any other is an argument, such as a size.
_TIMING = re.compile(r"(process|real|manual)_time|(iterations|repeats|min_\w*time):.*", re.I)


class _Entry(NamedTuple):
    line: int
    function: str
    aggregate: str | None
    time_us: float | None
    error: str | None = None


def fits_json(sheet: Sheet, value: Any) -> bool:
    """Another program's Google Benchmark JSON fits too, if the user says which kernel it ran."""
    if isinstance(value, dict):
        given = sheet.hints.problem
        kernel = not is_model(given) if given else problem_in(sheet.name.rpartition("/")[2])
        return isinstance(value.get("benchmarks"), list) and bool(kernel or _is_own(value))
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, list) and bool(first) and str(first[0]).startswith("BM_")


def _is_own(value: dict[str, Any]) -> bool:
    """Its names are only functions', such as `main`, which many modules share."""
    if executable := google_benchmark.context_of(value).get("executable"):
        return BENCHMARK_MODULE in str(executable)
    names = [entry.get("name") for entry in value["benchmarks"] if isinstance(entry, dict)]
    return all(_OWN_NAME.fullmatch(str(name)) for name in names)


def fits_console(text: str) -> bool:
    return "/real_time" in text and bool(_console_rows(text))


def _console_rows(text: str) -> list[tuple[int, Any]]:
    """Each one's name and the rest, without colours, a log's prefix or a Markdown table's bars."""
    found = ((number, _CONSOLE_ROW.search(line)) for number, line, _ in log_lines([text]))
    return [
        (number, re.sub(r"[|`]", " ", row.string[row.start() :]).split(None, 1))
        for number, row in found
        if row
    ]


def read_json(sheet: Sheet, value: Any) -> None:
    sheet.counting = "entry"
    if isinstance(value, dict):
        google_benchmark.take_date(sheet, value)
        value = value["benchmarks"]
    _read_benchmarks(sheet, list(enumerate(value, 1)))


def read_console(sheet: Sheet, text: str) -> None:
    _read_benchmarks(sheet, _console_rows(text))


def _read_benchmarks(sheet: Sheet, records: list[tuple[int, Any]]) -> None:
    sheet.written_by(BENCHMARK_MODULE)
    problem, backend = _benchmarked_problem(sheet), sheet.backend("iree")
    sheet.read += len(records)
    functions: dict[str, list[_Entry]] = {}
    for line, record in records:
        try:
            entry = (_from_console if isinstance(record, list) else _from_json)(line, record)
            functions.setdefault(entry.function, []).append(entry)
        except InputError as error:
            sheet.refuse(line, error)
    if len(functions) > 1:
        sheet.assume(f"All {len(functions)} functions compute {problem.id}; each is a variant.")
    for function, entries in functions.items():
        variant = variant_name({"function": function} if len(functions) > 1 else {})
        samples = _samples(entries)
        sheet.summaries += len(entries) - len(samples)
        for entry in samples:
            row = Row(entry.line, problem, backend, entry.time_us, variant=variant)
            failed = row._replace(status="run_failed", reason=entry.error)
            sheet.rows.append(failed if entry.error else row)


def _samples(entries: list[_Entry]) -> list[_Entry]:
    for aggregate in google_benchmark.PREFERRED:
        if chosen := [entry for entry in entries if entry.aggregate == aggregate]:
            return chosen
    return []


def _benchmarked_problem(sheet: Sheet) -> Problem | ProblemRecord:
    sheet.used.add("problem")
    if given := sheet.hints.problem:
        return named_problem(given.partition("-")[2]) if is_model(given) else parse_problem(given)
    if named := problem_in(sheet.name.rpartition("/")[2]):
        sheet.assume("The problem is the one in the file's name.")
        return named
    raise MissingFlagError(
        f"{BENCHMARK_MODULE} does not record what it ran. Give --problem ID, such as --problem "
        "gemm-4096x4096x4096-nt-f16-f32-f16, or name the file after that id. For a whole model, "
        f"give --problem {MODEL}-NAME."
    )


def _function(name: object) -> str:
    function, *parts = re.sub("(?i)^BM_", "", str(name)).split("/")
    arguments = (part for part in parts if not _TIMING.fullmatch(_AGGREGATE.sub("", part)))
    return re.sub(r"\W+", "_", "_".join([function, *arguments]), flags=re.ASCII)


def _from_json(line: int, record: Any) -> _Entry:
    if not isinstance(record, dict) or "name" not in record:
        raise InputError("It is not a benchmark with a name.")
    function = _function(record.get("run_name") or record["name"])
    if record.get("error_occurred"):
        message = str(record.get("error_message") or "the benchmark failed")
        return _Entry(line, function, None, None, message.encode(errors="replace").decode())
    aggregate = str(record.get("aggregate_name")) if record.get("run_type") == "aggregate" else None
    if aggregate not in (None, "mean", "median"):
        return _Entry(line, function, aggregate, None)
    time_us = microseconds(str(record.get("real_time", "")), str(record.get("time_unit", "ms")))
    return _Entry(line, function, aggregate, time_us)


def _from_console(line: int, record: list[Any]) -> _Entry:
    name, rest = ([*map(str, record[:2]), "", ""])[:2]
    aggregate = found[1].lower() if (found := _AGGREGATE.search(name)) else None
    if " ".join(rest.upper().split()).startswith("ERROR OCCURRED"):
        return _Entry(
            line, _function(name), None, None, rest.encode(errors="replace").decode().strip()
        )
    if aggregate in ("stddev", "cv"):
        return _Entry(line, _function(name), aggregate, None)
    # It prints no thousands separators, so a comma is a decimal mark.
    value, unit = [*rest.lower().replace(",", ".").split(), "", ""][:2]
    return _Entry(line, _function(name), aggregate, microseconds(value, unit))


_PROFILE_COLUMNS = (
    *("provider", "op_kind", "operation", "bytes", "flops", "batch_count", "m", "n", "k"),
    *("lhs", "rhs", "result", "split_k_mode", "split_k_slices", "tile_config", "core_class"),
    *("instruction_class", "verification", "runtime_ms", "gflops"),
)
_PROFILE_ROW = re.compile(
    r'^(.{0,1000}?)"?IREE Codegen"?([,;\t]) *"?(?:batch_)?matmul', re.I | re.M
)
_KINDS = ("matmul", "batch_matmul", "matmul_splitk")
# Settings that are no part of a variant's name while they have these values.
_USUAL = {"core_class": "tensorcore", "instruction_class": "mmasync", "split_k_mode": "parallel"}


def _fits_headless(text: str) -> bool:
    """`--append` writes no header, not even into a new file."""
    return "codegen" in text[:4096] and _PROFILE_ROW.search(text[:4096]) is not None


def _read_headless(sheet: Sheet, text: str) -> None:
    start = _PROFILE_ROW.search(text[:4096])
    assert start
    tags = tuple(f"tag{number}" for number in range(start[1].count(start[2])))
    title = re.sub(r"[^\r\n]", "", text[: start.start()])  # Its lines keep their numbers.
    rows = title + text[start.start() :]
    _read_profile(sheet, read_headless(rows, (*tags, *_PROFILE_COLUMNS), start[2]))


def _read_profile(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(DISPATCH_PROFILER)
    backend = sheet.backend("iree")
    for table in tables:
        tags = takewhile(lambda name: name not in _PROFILE_COLUMNS, table.columns)
        sheet.require_known(table, {*tags, *_PROFILE_COLUMNS})
        sheet.read_rows(table, lambda line, cells: [_profile_row(line, cells, backend)])


def _profile_row(line: int, cells: Cells, backend: str) -> Row:
    if "iree" not in cells.get("provider", "iree").lower():
        raise InputError(f"Provider must be IREE Codegen, not {cells['provider'][:40]!r}.")
    if cells.get("op_kind", "matmul").lower() not in _KINDS:
        raise unknown("op_kind", cells["op_kind"], _KINDS)
    tags = tuple(text for name, text in cells.items() if name and name not in _PROFILE_COLUMNS)
    row = Row(line, _profiled_gemm(cells), backend, None, variant=_variant(cells), tags=tags)
    verdict = cells.get("verification", "success")
    is_timed = cells.get("runtime_ms", "not run").lower() != "not run"
    time_us = cells.number("runtime_ms") * 1000 if is_timed else None
    if verdict.lower() not in ("success", "not verified", "not run"):
        return row._replace(status="wrong", reason=f"Verification says {verdict}", printed=time_us)
    if time_us is None:
        return row._replace(status="built", reason="not profiled")
    row = row._replace(time_us=time_us)
    gflops = optional_number(cells, "gflops")
    if gflops is None:
        return row
    return row._replace(tflops=gflops / 1000, rounding=rounding_of(cells["gflops"]) / 1000)


def _profiled_gemm(cells: Cells) -> Problem:
    (dtype, trans_a), (other, trans_b), (result, trans_c) = (
        _operand(cells, name) for name in ("lhs", "rhs", "result")
    )
    if other != dtype:
        raise InputError(f"lhs is {dtype} and rhs {other}; a GEMM's inputs have one type.")
    m, n = cells.whole("m"), cells.whole("n")
    if trans_c:  # A column-major C is the row-major Cᵀ = Bᵀ·Aᵀ.
        m, n, trans_a, trans_b = n, m, 1 - trans_b, 1 - trans_a
    columns = {
        "batch": None if is_absent(cells.get("batch_count", "")) else cells.whole("batch_count"),
        **{"m": m, "n": n, "k": cells.whole("k"), "trans_a": trans_a, "trans_b": trans_b},
        "dtype": dtype,
        # It sums in the result's type.
        "acc_dtype": "f16" if dtype == result == "f16" else accumulator_of(dtype),
        "out_dtype": result,
    }
    return make_problem("gemm", columns)


def _operand(cells: Cells, name: str) -> tuple[str, int]:
    """The type, and whether it is transposed. `t` is row-major, and so it is not."""
    text = cells[name].lower()
    if text[-1] not in "tn":
        raise InputError(f"{name} must read like f16t or f16n, not {cells[name][:40]!r}.")
    return parse_dtype(text[:-1]), int(text[-1] == "n")


def _variant(cells: Cells) -> str:
    settings: dict[str, object] = {}
    tile = cells.get("tile_config", "default").lower()
    if match := re.fullmatch(r"(\d+x\d+)_(\d+)x(\d+)", tile, re.ASCII):
        settings |= {"tile": f"{match[1]}x{match[2]}", "stages": match[3]}
    elif tile != "default":
        raise InputError(f"Tile config must read like 128x128_32x5 or Default, not {tile[:40]!r}.")
    if not is_absent(cells.get("split_k_slices", "")) and cells.whole("split_k_slices") > 1:
        settings["split_k"] = cells.whole("split_k_slices")
    for name, usual in _USUAL.items():
        value = cells.get(name, usual).lower()
        if value not in (usual, "default") and not is_absent(value):
            settings[name] = re.sub(r"\W+", "_", value, flags=re.ASCII)
    return variant_name(settings)


FORMATS = [
    Format(
        DISPATCH_PROFILER,
        about="""With or without a header. Tiles become variants, and the columns before
        `Provider` become tags. A row that was not profiled is `built`, and one that failed
        verification is `wrong`.""",
        table=TableReader.of(
            [("runtime_ms", "m", "n", "k", "lhs", "rhs", "result")], _read_profile
        ),
        log=LogReader(_fits_headless, _read_headless),
    ),
    Format(
        BENCHMARK_MODULE,
        about="""JSON, console rows, and the lists that Wave's tests write. Give `--problem ID`, or
        name the file after the id. The time is the median of the repetitions. For a whole model,
        give `--problem model-NAME`.""",
        log=LogReader(fits_console, read_console),
        json=JsonReader(fits_json, read_json),
    ),
]
