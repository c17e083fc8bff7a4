"""What rocblas-bench and hipblaslt-bench print: a banner, then lines of names and of values."""

import re
from dataclasses import dataclass, replace

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import column_major_gemm, optional_number
from kernwatch.formats.foreign.devices import ceilings, usual_device
from kernwatch.formats.foreign.sheet import Format, Row, Sheet, TableReader
from kernwatch.formats.table import Cells, Columns, Table
from kernwatch.model.dtypes import parse_dtype
from kernwatch.model.kernel import variant_name

_LIBRARIES = ("rocblas", "hipblaslt")
_HEADERS = [(f"{library}_gflops", "us", "transb", "m", "n", "k") for library in _LIBRARIES]
_SOLUTION = re.compile(r"(\d{1,9})_(transa|function)")
_DEVICE = re.compile(r"Device ID \d+ ?: *([^,;\t\r\n\"]*)", re.I)
_OPTION = re.compile(r"(?<!\S)(-[rf]|--precision|--function|--\w+_type)[ =]+(\w+)")
_OPTION_NAMES = {"r": "precision", "f": "function"}
_TYPES = {"h": "f16", "s": "f32", "f8_fnuz": "f8E4M3FNUZ", "bf8_fnuz": "f8E5M2FNUZ"}
_FP8 = {"f8": "f8E4M3FN", "bf8": "f8E5M2"}


@dataclass(frozen=True)
class _Call:
    sheet: Sheet
    library: str
    # From the command line, where the log shows it.
    options: dict[str, str]
    solution: int


def _read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.used.add("backend")
    _read_banner(sheet, tables[0].above)
    options: dict[str, str] = {}
    for table in tables:
        library = next(name for name in _LIBRARIES if f"{name}_gflops" in table.columns)
        sheet.written_by(f"{library}-bench")
        for line in table.above:
            if f"{library}-bench" in line and (found := _OPTION.findall(line)):
                options = {_OPTION_NAMES.get(k[1:], k[2:]): value for k, value in found}
        solution = _SOLUTION.fullmatch(table.columns[0])
        columns = (solution[2], *table.columns[1:]) if solution else table.columns
        # Other lines of the log come between the results.
        rows = [row for row in table.rows if _holds_values(row[1], columns)]
        call = _Call(sheet, library, options, int(solution[1]) if solution else 0)
        _read_table(replace(table, columns=columns, rows=rows), call)
    sheet.assume("The library is column-major, so M and N, and transA and transB, change places.")


def _read_banner(sheet: Sheet, lines: list[str]) -> None:
    if found := _DEVICE.search("".join(lines)):
        name = re.sub(r"\bgfx\w+.*", "", found[1]).strip()
        if name and name != "AMD Radeon Graphics":  # What ROCm calls a card it has no name for.
            sheet.stated = sheet.stated._replace(device=name)


def _holds_values(cells: list[str], columns: Columns) -> bool:
    starts = cells[0].strip().upper() in ("N", "T", "C")
    return starts or len(cells) == len(columns)


def _read_table(table: Table, call: _Call) -> None:
    sheet = call.sheet
    if not table.rows:
        sheet.read += 1
        sheet.refuse(table.line, "No values follow these names, so that call failed.")
    before = len(sheet.rows)
    sheet.read_rows(table, lambda line, cells: [_row(line, cells, call)])
    is_winner = any("Winner" in line for line in table.above[-2:])
    if is_winner and len(sheet.rows) == before + 1:
        winner = sheet.rows[-1]
        tried = sheet.rows[max(0, before - 5000) : before]
        if any(row[1:4] == winner[1:4] for row in reversed(tried)):
            sheet.rows.pop()
            sheet.summaries += 1


def _row(line: int, cells: Cells, call: _Call) -> Row:
    if "grouped_gemm" in cells and cells.whole("grouped_gemm"):
        raise InputError("A grouped GEMM is several problems with one time.")
    function = cells.get("function") or call.options.get("function", "gemm")
    if not re.fullmatch(r"(rocblas_)?(gemm|matmul)(_strided)?(_batched)?(_ex\d?)?", function):
        raise InputError(f"{function[:40]} is not a GEMM.")
    batch = cells.whole("batch_count") if "batch_count" in cells else 1
    problem = column_major_gemm(cells, ("transa", "transb"), batch=batch, **_types(cells, call))
    backend = call.sheet.hints.backend or call.library
    row = Row(line, problem, backend, None, variant=_variant(cells, call))
    if "failed" in (cells.get("atol", "").lower(), cells.get("rtol", "").lower()):
        return row._replace(status="wrong", reason="the tool's own check failed")
    gflops = optional_number(cells, f"{call.library}_gflops")
    return row._replace(time_us=optional_number(cells, "us"), tflops=gflops and gflops / 1000)


def _types(cells: Cells, call: _Call) -> dict[str, str | None]:
    sheet, given = call.sheet, call.options | cells
    inputs = given.get("a_type") or given.get("precision")
    if inputs is None and "d_type" in given and not sheet.hints.dtype:
        inputs = given["d_type"]
        sheet.assume("The inputs have the result's type; --dtype names another.")
    dtype = _dtype(inputs, sheet) if inputs else sheet.dtype("f32")
    if "b_type" in given and _dtype(given["b_type"], sheet) != dtype:
        raise InputError(f"A is {dtype} and B {given['b_type']}; a GEMM's inputs have one type.")
    compute = given.get("compute_type", "").lower().removeprefix("c_").removesuffix("_r")
    if not compute and "precision" in given and call.library == "rocblas":
        compute = dtype  # `-r h` is hgemm, which sums in f16.
    return {
        "dtype": dtype,
        "acc_dtype": "f16" if compute in ("f16", "h") else None,
        "out_dtype": _dtype(given["d_type"], sheet) if "d_type" in given else None,
    }


def _dtype(text: str, sheet: Sheet) -> str:
    name = text.lower().removesuffix("_r")
    if name not in _FP8:
        return parse_dtype(_TYPES.get(name, name))
    device = usual_device(sheet.hints.device or sheet.stated.device or "")
    dtype = _FP8[name] if "f8E4M3FN" in ceilings(device) else _TYPES[f"{name}_fnuz"]
    sheet.assume(f"{name}_r is {dtype}, by the device.")
    return dtype


def _variant(cells: Cells, call: _Call) -> str:
    """Work beyond the plain product makes another kernel, not a repeat."""
    settings: dict[str, object] = {"solution": call.solution} if call.solution else {}
    if (activation := cells.get("activation_type", "none").lower()) != "none":
        settings["activation"] = re.sub(r"\W+", "_", activation, flags=re.ASCII)
    for name, column in (("bias", "bias_vector"), ("add_c", "beta")):
        if optional_number(cells, column):
            settings[name] = 1
    if "xf32" in cells.get("compute_type", "").lower():
        settings["compute"] = "xf32"
    return variant_name(settings)


FORMATS = [
    Format(
        "rocblas-bench",
        about="""Column-major. The banner gives the device. Types come from the columns, a command
        line in the log or `--dtype`, and are otherwise f32. Later solutions become the variants
        `solution=1` and so on. An activation, a bias or a non-zero beta also makes a variant.""",
        table=TableReader.of([_HEADERS[0]], _read),
    ),
    Format(
        "hipblaslt-bench",
        about="""Column-major. The banner gives the device. Types come from the columns, a command
        line in the log or `--dtype`, and are otherwise f32. Later solutions become the variants
        `solution=1` and so on. An activation, a bias or a non-zero beta also makes a variant.""",
        table=TableReader.of([_HEADERS[1]], _read),
    ),
]
