"""The CSV of IREE's dispatch_profiler."""

import re

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import Row, Sheet, is_absent, optional_number, rounding_of
from kernwatch.formats.table import Cells, Table, read_headless
from kernwatch.model.dtypes import accumulator_of, parse_dtype
from kernwatch.model.kernel import variant_name
from kernwatch.model.problem import Problem
from kernwatch.ops import make_problem

NAME = "dispatch_profiler"
_COLUMNS = (
    *("provider", "op_kind", "operation", "bytes", "flops", "batch_count", "m", "n", "k"),
    *("lhs", "rhs", "result", "split_k_mode", "split_k_slices", "tile_config", "core_class"),
    *("instruction_class", "verification", "runtime_ms", "gflops"),
)
HEADERS = [("runtime_ms", "m", "n", "k", "lhs", "rhs", "result")]
_ROW_START = re.compile(r'^(.{0,1000}?)"?IREE Codegen"?([,;\t]) *"?(?:batch_)?matmul', re.I | re.M)
# Settings that are no part of a variant's name while they have these values.
_USUAL = {"core_class": "tensorcore", "instruction_class": "mmasync", "split_k_mode": "parallel"}


def headless_tables(text: str) -> list[Table]:
    """`--append` writes no header, not even into a new file."""
    if (start := _ROW_START.search(text[:4096])) is None:
        return []
    tags = tuple(f"tag{number}" for number in range(start[1].count(start[2])))
    return read_headless(text, (*tags, *_COLUMNS), start[2])


def read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(NAME)
    backend = sheet.backend("iree")
    for table in tables:
        sheet.read_rows(table, lambda line, cells: [_row(line, cells, backend)])


def _row(line: int, cells: Cells, backend: str) -> Row:
    tags = tuple(text for name, text in cells.items() if name and name not in _COLUMNS)
    row = Row(line, _problem(cells), backend, None, variant=_variant(cells), tags=tags)
    verdict = cells.get("verification", "success")
    if verdict.lower() not in ("success", "not verified", "not run"):
        return row._replace(status="wrong", reason=f"Verification says {verdict}")
    if cells.get("runtime_ms", "not run").lower() == "not run":
        return row._replace(status="built", reason="not profiled")
    row = row._replace(time_us=cells.number("runtime_ms") * 1000)
    gflops = optional_number(cells, "gflops")
    if gflops is None:
        return row
    return row._replace(tflops=gflops / 1000, rounding=rounding_of(cells["gflops"]) / 1000)


def _problem(cells: Cells) -> Problem:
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
