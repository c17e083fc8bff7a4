"""rocm-gemm-benchmark's GEMM and attention CSVs."""

from kernwatch.formats.foreign.nightly import TIME, Spelled, read_nightly
from kernwatch.formats.foreign.sheet import Sheet, backend_in, column_major_gemm, is_transposed
from kernwatch.formats.table import Cells, Table
from kernwatch.model.dtypes import parse_dtype
from kernwatch.ops import make_problem

NAME = "rocm-gemm-benchmark"
_GEMM = (TIME, "m", "n", "k", "dtype", "a", "b")
HEADERS = [_GEMM, (TIME, "batch", "nh", "seq_q", "seq_kv", "d_head", "dtype")]


def read(sheet: Sheet, tables: list[Table]) -> None:
    sheet.written_by(NAME)
    sheet.used.add("backend")
    for table in tables:
        _read_table(sheet, table)


def _read_table(sheet: Sheet, table: Table) -> None:
    flag = sheet.hints.backend
    if not set(_GEMM).issubset(table.columns):
        # Torch's and Triton's files copy `name` from IREE's, so it tells nothing.
        backend = sheet.backend()
        read_nightly(sheet, table, lambda cells: _attention(cells, backend), (NAME, backend))
    elif "name" in table.columns:
        read_nightly(sheet, table, lambda cells: _gemm(cells, cells["name"], flag), (NAME, flag))
    else:
        backend = sheet.backend(likely="rocblas")
        ran = backend_in(backend) or backend_in(sheet.file_name) or backend
        read_nightly(sheet, table, lambda cells: _gemm(cells, ran, backend), (NAME, ran, backend))


def _gemm(cells: Cells, name: str, label: str | None) -> Spelled:
    """What ran decides how the flags are read, whatever the user calls it."""
    ran = name.lower() if name.isalpha() else name
    dtype = parse_dtype(cells["dtype"])
    if backend_in(ran) != "iree":
        problem = column_major_gemm(cells, ("a", "b"), dtype=dtype)
        swapped = f"{ran} is column-major, so M and N, and the flags A and B, change places."
        return Spelled(problem, label or ran, assumption=swapped)
    trans_a, trans_b = is_transposed(cells["a"], "A"), is_transposed(cells["b"], "B")
    columns = {name: cells.whole(name) for name in "mnk"}
    columns |= {"trans_a": int(trans_a and not trans_b), "trans_b": trans_b}
    assumption = "The tool's IREE backend runs TT as NT." if trans_a and trans_b else None
    problem = make_problem("gemm", {**columns, "dtype": dtype})
    return Spelled(problem, label or ran, assumption=assumption)


def _attention(cells: Cells, backend: str) -> Spelled:
    columns = {
        "batch": cells.whole("batch"),
        "heads_q": cells.whole("nh"),
        "seq_q": cells.whole("seq_q"),
        "seq_kv": cells.whole("seq_kv"),
        "head_dim_qk": cells.whole("d_head"),
        "dtype": parse_dtype(cells["dtype"]),
    }
    return Spelled(make_problem("attention", columns), backend)
