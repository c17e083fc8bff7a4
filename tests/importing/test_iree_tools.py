"""What dispatch_profiler's and iree-benchmark-module's files must not hide."""

import pytest

from kernwatch.errors import InputError
from reading import results_of, sheet_of

HEADER = "Provider,op_kind,m,n,k,lhs,rhs,result,Verification,Runtime(ms)"
ROW = "IREE Codegen,matmul,64,32,16,f16t,f16n,f32t,SUCCESS,0.5"
GEMM = "gemm-64x32x16-nt-f16-f32-f16"


def test_only_a_leading_column_is_a_tag():
    assert results_of("x", f"bias,{HEADER}", f"on,{ROW}")[0].tags == ["on"]
    with pytest.raises(InputError, match="'bias'"):
        sheet_of("x", f"{HEADER},bias", f"{ROW},on")


@pytest.mark.parametrize(("old", "new"), [("IREE Codegen", "CUTLASS"), ("matmul", "matmul_relu")])
def test_another_provider_or_operation_is_refused(old, new):
    assert new in sheet_of("x", HEADER, ROW.replace(old, new)).refused[0][1]


def test_a_wrong_row_keeps_its_time():
    (row,) = sheet_of("x", HEADER.upper(), ROW.replace("SUCCESS", "FAILED").upper()).rows
    assert (row.status, row.time_us, row.printed) == ("wrong", None, 500)


@pytest.mark.parametrize(
    "line",
    [
        "[12:00:01] \x1b[0;32mBM_main/process_time/real_time \x1b[m  1.250 ms  2 ms  3",
        "| `BM_main/process_time/real_time` | 1,250 ms | 2 ms | 3 |",
        "BM_MAIN/PROCESS_TIME/REAL_TIME_MEDIAN\t1.250 MS\t2 MS\t3",
    ],
)
def test_console_rows_as_people_paste_them(line):
    assert [result.time_us for result in results_of("x", line, problem=GEMM)] == [1250]


def test_a_functions_arguments_keep_its_rows_apart():
    lines = (f"BM_f/{tile}/repeats:3/real_time {tile} us 1 us 3" for tile in (8, 16))
    assert [
        (result.variant, result.time_us) for result in results_of("x", *lines, problem=GEMM)
    ] == [
        ("function=f_8", 8),
        ("function=f_16", 16),
    ]
