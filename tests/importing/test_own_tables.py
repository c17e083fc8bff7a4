"""Tables of sizes and times that people write."""

# ruff: noqa: E501

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import UnknownFormatError
from reading import results_of, sheet_of

GEMM = "gemm-2048x1024x512-nn-f16-f32-f16"
FLAGS = {"backend": "own", "device": "MI300X"}


def markdown(header, *rows):
    return f"| {header} |", "|:--" * (header.count("|") + 1) + "|", *(f"| {r} |" for r in rows)


def times_of(*lines, **hints):
    return [(r.problem, r.backend, r.time_us) for r in results_of("x.md", *lines, **FLAGS | hints)]


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        *(("Time (us)", "12.5"), ("Time (µs)", "12.5"), ("us", "12.5"), ("latency_ms", "0.0125")),
        *(("Time [ns]", "12,500"), ("Median (s)", "1.25e-05"), ("GPU time, msec", "0,0125")),
        *(("Time", "12.5 µs"), ("Time", "0.0125ms"), ("Time (us)", "**12.5** ± 0.3")),
        *(("Time (ms)", "12.5 ± 0.2 us"), ("Time", "12.5 +/- 0.2 µs"), ("us", "12.5 ± 2%")),
        *(("Latency (us)", "12.5 (-3%)"), ("Time (ms)", "12.5 us"), ("Triton (us)", "`12.5`")),
    ],
)
def test_the_unit_is_the_cells_or_else_the_headings(heading, cell):
    lines = markdown(f"M | N | K | {heading}", f"2048 | 1024 | 512 | {cell}")
    assert times_of(*lines) == [(GEMM, "own", pytest.approx(12.5))]


def test_a_time_with_no_unit_is_asked_about():
    lines = "M,N,K,Latency", "2048,1024,512,0.5"
    with pytest.raises(InputError, match="'Latency' has no unit"):
        times_of(*lines)
    assert times_of(*lines, unit="ms") == [(GEMM, "own", 500)]


def test_a_table_is_found_in_a_pull_requests_text():
    table = markdown(
        "**Shape (M, N, K)** | Time (us)", "(2048, 1024, 512) | 20.5", "geomean | 20.5"
    )
    lines = "## Results", "", *(f"> {line}" for line in table), "", "Faster than before, by 3%."
    sheet = sheet_of("pr.md", *lines, **FLAGS)
    assert [(row.problem.id, row.time_us) for row in sheet.rows] == [(GEMM, 20.5)]
    assert (sheet.summaries, sheet.refused) == (1, [])


@pytest.mark.parametrize("shape", ["2048x1024x512", "2,048 × 1,024 × 512", "[2048,1024,512]"])
def test_three_sizes_in_one_cell(shape):
    assert times_of(*markdown("MxNxK | us", f"{shape} | 20.5")) == [(GEMM, "own", 20.5)]


@pytest.mark.parametrize("heading", ["Shape (M, K, N)", "MxKxN", "M x K x N", "MKN"])
def test_the_heading_gives_the_sizes_order(heading):
    assert times_of(*markdown(f"{heading} | us", "2048x512x1024 | 20.5")) == [(GEMM, "own", 20.5)]


@pytest.mark.parametrize(
    ("column", "cell"), [("dtype", "bf16"), ("batch", "4"), ("backend", "ck"), ("trans_b", "1")]
)
def test_an_empty_cell_may_be_a_merged_one(column, cell):
    sheet = sheet_of("x.csv", f"{column},M,N,K,us", f"{cell},8,8,8,5", ",9,9,9,5", **FLAGS)
    assert (len(sheet.rows), sheet.refused[0][0]) == (1, 3)
    assert sheet.refused[0][1].startswith(f"{column} is empty")


def test_an_empty_cell_is_the_default_where_it_can_be_nothing_else():
    assert len(times_of("batch,M,N,K,us", ",8,8,8,5", "1,9,9,9,5", ",7,7,7,5", "4,8,8,8,5")) == 4
    assert len(times_of("batch,dtype,m,n,k,time_us", "4,,8,8,8,5", ",,9,9,9,5")) == 2


@pytest.mark.parametrize("column", ["name", "label", "notes"])
def test_rows_of_one_kernel_with_two_names_are_no_repeats(column):
    with pytest.raises(InputError, match=f"differ in {column}"):
        times_of(f"{column},M,N,K,us", "old,8,8,8,5", "new,8,8,8,9")
    assert times_of("model,M,N,K,us", "7b,8,8,8,5", "70b,8,8,8,9")[0][2] == 7


@pytest.mark.parametrize(
    ("unit", "cells", "time_us"),
    [("ns", ["7,250"], 7.25), ("us", ["7,250", "980"], 7250), ("us", ["7,250", "9,5"], 7.25)],
)
def test_a_comma_is_read_by_what_is_possible_and_by_the_other_cells(unit, cells, time_us):
    rows = (f"2048 | 1024 | {512 << n} | {cell}" for n, cell in enumerate(cells))
    assert times_of(*markdown(f"M | N | K | Time ({unit})", *rows))[0][2] == time_us


def test_a_comma_that_fits_both_ways_is_refused():
    lines = markdown("M | N | K | Time (us)", "2048 | 1024 | 512 | 7,250")
    assert "7.25 or 7250" in sheet_of("x.md", *lines, **FLAGS).refused[0][1]


def test_each_backend_has_its_column_and_its_rate():
    header = "M | N | K | Triton (us) | Triton TFLOPS | PyTorch (us) | torch TFLOPS | Speedup"
    rows = "2048 | 1024 | 512 | 10.0 | 214.7 | 20.0 | 214.7 | 2x", "8 | 8 | 8 | OOM | - | - | - | -"
    found = results_of("x.md", *markdown(header, *rows))
    assert [(r.backend, r.status, r.time_us, bool(r.suspect)) for r in found] == [
        ("triton", "ok", 10, False),
        ("torch", "ok", 20, True),
        ("triton", "run_failed", None, False),
    ]


@pytest.mark.parametrize("columns", ["Before (us),After (us)", "bwd (ms),x", "triton_fp8_us,x"])
def test_times_of_something_else_are_refused(columns):
    with pytest.raises(UnknownFormatError, match="not clear what ran"):
        times_of(f"M,N,K,{columns}", "8,8,8,2.5,")


def test_the_median_counts_and_a_rate_alone_gives_a_gemms_time():
    assert times_of("M,N,K,min (us),mean (us),median (us)", "2048,1024,512,7,9,8")[0][2] == 8
    assert times_of("M,N,K,TFLOP/s", "2048,1024,512,100")[0][2] == pytest.approx(21.475, 1e-4)
    sheet = sheet_of("x.csv", "seq_q,head_dim_qk,TFLOPS", "64,64,5", **FLAGS)
    assert "needs a column of times" in sheet.refused[0][1]


@pytest.mark.parametrize("time", ["time_us", "Time (us)"])
@pytest.mark.parametrize("column", ["transA", "Layout A", "sparsity", "out type", "direction"])
def test_a_column_that_may_change_the_problem_is_refused_by_name(column, time):
    with pytest.raises(InputError, match=f"'{column}'"):
        times_of(f"m,n,k,{column},{time}", "8,8,8,x,5")
    assert times_of(f"m,n,k,{column},{time}", "8,8,8,,5")


def test_only_a_table_with_time_us_may_have_columns_of_its_own():
    assert times_of("m,n,k,tile,time_us", "8,8,8,64,5")
    with pytest.raises(InputError, match="'tile'"):
        times_of("m,n,k,tile,Time (us)", "8,8,8,64,5")
    with pytest.raises(InputError, match="line 2 and line 3, which differ in tile"):
        times_of("m,n,k,tile,time_us", "8,8,8,64,5", "8,8,8,128,9")
    assert times_of("m,n,k,run,std_us,time_us", "8,8,8,1,1,5", "8,8,8,2,2,9")[0][2] == 7


@pytest.mark.parametrize(
    ("columns", "cells", "problem"),
    [
        ("B,M,N,K,Precision", "4,8,8,8,BF16", "gemm-b4-8x8x8-nn-bf16-f32-bf16"),
        ("m,n,k,dtype,scaling", "8,8,64,fp8,row", "scaled_gemm-8x8x64-row-f8E4M3FNUZ-bf16"),
        ("batch_size,heads,seq_len,head_dim,causal", "2,4,64,32,True", "attention-b2-h4x4-s64x64-d32x32-causal-f16"),
    ],
)  # fmt: skip
def test_columns_that_change_the_problem_are_read(columns, cells, problem):
    assert times_of(f"{columns},Time (us)", f"{cells},5")[0][0] == problem


def test_another_ops_parameter_is_refused():
    sheet = sheet_of(
        "x.csv", "op,m,n,k,window,time_us", "gemm,8,8,8,4,5", "gemm,8,8,8,0,5", **FLAGS
    )
    assert (sheet.refused, len(sheet.rows)) == ([(2, "window is 4, but no gemm has a window.")], 1)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        *((name, "f8E4M3FNUZ") for name in ("MI300X", "MI308X", "MI300X CPX/NPS4 38/304CU")),
        *((name, "f8E4M3FN") for name in ("H100-SXM", "MI355X", "B200", "RTX 4090", "L40S")),
    ],
)
def test_the_device_decides_the_family_of_fp8(device, dtype):
    by_cell = times_of("m,n,k,dtype,time_us", "8,8,8,fp8,5", device=device)
    by_flag = times_of("m,n,k,time_us", "8,8,8,5", device=device, dtype="fp8")
    by_row = times_of("m,n,k,dtype,device,time_us", f"8,8,8,fp8,{device},5", device=None)
    assert by_cell == by_flag == by_row == [(f"gemm-8x8x8-nn-{dtype}-f32-f16", "own", 5)]


def test_the_fp8_of_an_unknown_device_is_asked_about():
    lines = "m,n,k,dtype,time_us", "8,8,8,fp8,5"
    with pytest.raises(InputError, match="--dtype f8E4M3FNUZ"):
        times_of(*lines, device="Lab card")
    assert "f8E4M3FN-" in times_of(*lines, device="Lab card", dtype="f8E4M3FN")[0][0]


@pytest.mark.parametrize(("time_us", "is_suspect"), [(0.01, True), (2, False)])
def test_a_card_with_no_data_sheet_has_a_ceiling_too(time_us, is_suspect):
    (result,) = results_of("iree.csv", "m,n,k,time_us", f"2048,1024,512,{time_us}", device="Lab")
    assert bool(result.suspect) == is_suspect


def test_a_dry_run_shows_what_it_understood(cli, write, db):
    rows = (f"2048 | 1024 | {512 * n} | {0.02 * n}" for n in range(1, 8))
    file = write("pr.md", "\n".join(markdown("M | N | K | Time (ms)", *rows)))
    command = "import", file, "--commit", "abc1234", "--device", "MI300X", "--backend", "own"
    shown = [line.split() for line in cli(*command, "--dry-run").out.splitlines()]
    assert shown[-6] == [GEMM, "own", "ok", "20.0", "µs", "107"]
    assert not db.exists()
    assert GEMM not in cli(*command).out
