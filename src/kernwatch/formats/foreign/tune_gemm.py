"""The CSV of Triton's tune_gemm."""

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import Row, Sheet, optional_number, rounding_of
from kernwatch.formats.table import Cells, Table
from kernwatch.ops import make_problem

NAME = "triton-tune-gemm"
HEADERS = [("us", "trans", "m", "n", "k")]


def read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(NAME)
    backend, dtype = sheet.backend("triton"), sheet.dtype("f16")
    for table in tables:
        sheet.read_rows(table, lambda line, cells: [_row(line, cells, backend, dtype)])


def _row(line: int, cells: Cells, backend: str, dtype: str) -> Row:
    """Here T is row-major, and N column-major."""
    trans = cells["trans"].upper()
    if trans not in ("NN", "NT", "TN", "TT"):
        raise InputError(f"trans must be NN, NT, TN or TT, not {cells['trans'][:40]!r}.")
    columns = {name: cells.whole(name) for name in "mnk"}
    columns |= {"trans_a": int(trans[0] == "N"), "trans_b": int(trans[1] == "N")}
    problem = make_problem("gemm", {**columns, "dtype": dtype})
    time_us, tflops = optional_number(cells, "us"), optional_number(cells, "tflops")
    rounding = rounding_of(cells.get("tflops", ""))
    return Row(line, problem, backend, time_us, tflops, rounding=rounding)
