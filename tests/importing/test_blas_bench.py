"""The logs of rocblas-bench and hipblaslt-bench, and hipBLASLt's tuning files."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError
from kernwatch.formats.problem_lists.blas import bench_call
from kernwatch.formats.problem_lists.listed import CallTally
from reading import results_of, sheet_of

NAMES = "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us"
VALUES = "T,N,32,64,16,1,16,0,16,32, 6.5536, 10"
COMMAND = "./rocblas-bench --transposeA T -m 32 -n 64 -k 16"
BANNER = "Device ID 0 : AMD Instinct MI300X gfx942:sramecc+:xnack-"
F32, F16 = "gemm-64x32x16-nt-f32-f32-f32", "gemm-64x32x16-nt-f16-f32-f16"
FP8 = {"a_type": "f8_r", "b_type": "f8_r"}
TUNED = {"solution_index": 77, "gcnArchName": "gfx942:xnack-", "CUs": 304}


def lt(index="[0]:", us=10, **others):
    cells = {"transA": "T", "transB": "N", "grouped_gemm": 0, "batch_count": 1}
    cells |= {"m": 32, "n": 64, "k": 16, "a_type": "f16_r", "b_type": "f16_r", "d_type": "f16_r"}
    cells |= {"hipblaslt-Gflops": 65.536 / us, "us": us} | others
    return index + ",".join(cells), "    " + ",".join(map(str, cells.values()))


def kernels(*lines, **hints):
    return [(r.problem, r.variant, r.time_us) for r in results_of("bench.log", *lines, **hints)]


@pytest.mark.parametrize(
    ("flags", "problem", "variant"),
    [
        ("", F32, "default"),
        ("-r h", "gemm-64x32x16-nt-f16-f16-f16", "default"),
        ("-f gemm_ex -r h --compute_type f32_r", F16, "default"),
        ("-f gemm_ex --a_type bf16_r --b_type bf16_r", "gemm-64x32x16-nt-bf16-f32-f32", "default"),
        ("--math_mode 1", F32, "compute=xf32"),
        ("--algo 1 --solution_index 12 --batch_count 3 -i 50", F32, "default"),
    ],
)
def test_a_command_gives_what_the_row_lacks(flags, problem, variant):
    assert kernels(f"{COMMAND} \\", f" {flags}", BANNER, NAMES, VALUES) == [(problem, variant, 10)]


def test_commands_go_with_their_own_results():
    half, slower = f"{COMMAND} -r bf16_r", VALUES.replace("6.5536, 10", "3.2768, 20")
    expected = [("gemm-64x32x16-nt-bf16-f32-bf16", "default", 10), (F32, "default", 20)]
    assert kernels(half, NAMES, VALUES, COMMAND, NAMES, slower) == expected
    assert kernels(half, COMMAND, NAMES, VALUES, NAMES, slower) == expected
    assert kernels(half, "Segmentation fault", COMMAND, NAMES, slower) == expected[1:]


@pytest.mark.parametrize(
    "line", ["{}", "\x1b[1m{}\x1b[0m", "[rank3]: {}", "2026-01-02 03:04:05,678 INFO {}", "> {}"]
)
def test_a_loggers_marks_change_nothing(line):
    lines = (BANNER, *lt(), "Is supported 2", *lt("[1]:", 5))
    assert kernels(*map(line.format, lines)) == [(F16, "default", 10), (F16, "solution=1", 5)]


@pytest.mark.parametrize(
    ("flags", "values", "why"),
    [
        ("--alpha 1 --beta 0", VALUES, None),
        ("--alpha 1 --beta 0", VALUES.replace(",1,16,0,", ",-0.002,16,-0.003,"), "alpha 1"),
        ("-r i8_r --d_type i32_r --alpha 1.1", VALUES, None),
        ("-k 48", VALUES, "k 48"),
        ("-k $K", VALUES, None),
        ("--transposeB T", VALUES, "transB T"),
        ("", VALUES.replace("6.5536", "13.1"), "the file says"),
        ("", VALUES.replace("16,1,16", "16,0,16"), "alpha is 0"),
    ],
)
def test_a_row_that_contradicts_its_command_or_itself_is_suspect(flags, values, why):
    (result,) = results_of("bench.log", f"{COMMAND} {flags}", NAMES, values)
    assert result.variant == "default"
    assert why in result.suspect if why else not result.suspect


@pytest.mark.parametrize(
    ("flags", "error", "status"),
    [
        ("", "3e-5", "ok"),
        ("", "0.004", "wrong"),
        ("--math_mode 1", "0.004", "ok"),
        ("-r bf16_r", "0.04", "ok"),
        ("-r bf16_r", "0.4", "wrong"),
        ("", "-nan", "wrong"),
        ("--initialization zero", "-nan", "ok"),
    ],
)
def test_the_checks_error_is_judged_by_type(flags, error, status):
    lines = f"{COMMAND} {flags}", f"{NAMES},norm_error_1,norm_error_2", f"{VALUES},0,{error}"
    (row,) = sheet_of("bench.log", *lines).rows
    assert (row.status, row.time_us or row.printed) == (status, 10)


def test_padding_makes_a_variant_and_so_does_a_solution_beside_another():
    padded = VALUES.replace("16,1,16", "16,1,24")
    assert kernels(NAMES, padded) == [(F32, "lda=24", 10)]
    lines = COMMAND, NAMES, VALUES, padded, f"{COMMAND} --solution_index -7", NAMES, VALUES
    assert [variant for _, variant, _ in kernels(*lines)] == [
        *("default", "lda=24", "solution_index=_7")
    ]
    assert kernels(*lt(splitK=4, **{"num_cu's": 304}))[0][1] == "default"
    assert [one[1] for one in kernels(*lt(), *lt(splitK=4))] == ["default", "splitk=4"]


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        ({**FP8, "scaleA": 2, "scaleB": 1}, "-r f8_r --d_type f16_r --scaleA 2 --scaleB 1"),
        ({"bias_vector": 1, "activation_type": "relu"}, "--bias_vector --activation_type relu"),
        ({"swizzle_a": 1}, "--swizzleA"),
    ],
)
def test_a_row_has_the_problem_that_its_command_has_in_a_list(columns, flags):
    listed = bench_call(f"hipblaslt-bench --transA T -m 32 -n 64 -k 16 {flags}", CallTally())
    assert listed.problem.op != "gemm"
    assert kernels(*lt(**columns), device="MI355X") == [(listed.problem.id, "default", 10)]


def test_an_activations_flops_are_not_the_products():
    (result,) = results_of("a.log", *lt(activation_type="gelu", **{"hipblaslt-Gflops": 8.3968}))
    assert not result.suspect


@pytest.mark.parametrize(
    ("command", "columns", "variant"),
    [
        ("", {"beta": 1}, "add_c=1"),
        ("", {"bias_vector": "0.0", "scaleD": "0.0"}, "default"),
        ("", {"scaleD": 1, "amaxD": 1}, "amax_d=1+scale_d=1"),
        ("", {"compute_type": "f32_bf16_r"}, "compute=f32_bf16"),
        ("hipblaslt-bench --scaleAlpha_vector --use_e", {}, "alpha_vector=1+aux=1"),
        ("", {"lowest-avg-freq": 1200, "avg_MCLK": 900, "efficiency": 3, "batch": 8}, "default"),
    ],
)
def test_other_work_is_a_variant(command, columns, variant):
    assert kernels(command, *lt(**columns)) == [(F16, variant, 10)]


def test_the_banner_decides_the_fp8_family():
    banner = "Device ID 0 : AMD Radeon Graphics gfx950"
    assert "-f8E4M3FN-" in kernels(banner, *lt(**FP8))[0][0]
    assert "-f8E4M3FNUZ-" in kernels(BANNER, *lt(**FP8))[0][0]
    with pytest.raises(MissingFlagError, match="gfx950"):
        kernels(banner, *lt(), device="MI300X")
    with pytest.raises(InputError, match="split it"):
        kernels(BANNER, *lt(), BANNER.replace("MI300X", "MI325X"), *lt())


def test_the_device_is_the_one_that_the_command_chose():
    lines = f"{COMMAND} --device 1", "Device ID 0 : Other gfx1036", BANNER.replace("D 0", "D 1")
    assert sheet_of("bench.log", *lines, NAMES, VALUES).device == "MI300X"


def test_a_winner_is_a_summary_or_else_the_default():
    winner = "Winner: ", *lt("[1]:", 5)
    sheet = sheet_of("a.log", *lt(), *lt("[1]:", 5), *lt("[2]:", atol="failed"), *winner)
    assert [(row.variant, row.status) for row in sheet.rows] == [
        *(("default", "ok"), ("solution=1", "ok"), ("solution=2", "wrong"))
    ]
    assert kernels(*winner) == [(F16, "default", 5)]


def test_a_tuning_file_has_only_the_devices_winners():
    lines = *lt("", **TUNED), *lt("", 20, **TUNED | {"CUs": 80})
    assert kernels(*lines, device="MI300X") == [(F16, "default", 10)]
    assert kernels(*lines, device="MI308X") == [(F16, "default", 20)]
    with pytest.raises(MissingFlagError, match="several cards"):
        kernels(*lines)


def test_a_tuning_file_with_no_names():
    row = "T,N,0,1,32,64,16,1,16,512,0,16,1024,32,2048,32,2048,f16_r,f16_r,f16_r,f16_r,f32_r,"
    row += "0,0,0,0,0,none,0,f32_r,512,6.5536,0.7,10,77,gfx942:xnack-,304"
    assert kernels("Git Version: 1a2b", row) == [(F16, "rotating=512", 10)]


def test_no_solution_is_a_failure_of_its_command():
    lines = "hipblaslt-bench -m 8 -n 4 -k 2 -r bf16_r", "error: NO solution found!"
    results = results_of("a.log", *lines, "hipblaslt-bench -m 32", *lt())
    assert [(r.problem, r.status) for r in results] == [
        *(("gemm-4x8x2-nn-bf16-f32-bf16", "run_failed"), (F16, "ok"))
    ]


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (lt(grouped_gemm=2, m="(32,48)"), "grouped"),
        (lt(a_type="f64_r"), "f64"),
        (lt(activation_type="clamp"), "clamp"),
        (("hipblaslt-bench --gradient", *lt()), "gradient"),
        ((NAMES, VALUES, "transA,M,N,lda,incx,rocblas-Gflops,us", "N,8,8,8,1,2,3"), "not a GEMM"),
    ],
)
def test_a_call_that_no_op_states_is_left_out(lines, why):
    sheet = sheet_of("bench.log", *lines)
    assert not sheet.refused
    assert [why in reason for _, reason in sheet.omitted] == [True]


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (lt(a_type="f1x_r"), "f1x"),
        (lt(a_type=""), "a_type is empty"),
        (("hipblaslt-bench --sparse_b", *lt()), "sparse_b"),
        ((NAMES,), "No values"),
        ((NAMES, VALUES[:20]), "cut short"),
        ((NAMES, "T,N,32,64,16,1,16,0,16,32, 0.283705, 23"), "cut short"),
        ((f"{NAMES},norm_error_1", f"{VALUES},2.5"), "cut short"),
    ],
)
def test_a_row_that_is_not_understood_is_refused(lines, why):
    sheet = sheet_of("bench.log", *lines)
    assert not sheet.rows
    assert [why in reason for _, reason in sheet.refused] == [True]


def test_an_unknown_column_is_named():
    with pytest.raises(InputError, match="'sparsity'"):
        sheet_of("bench.log", *lt(sparsity=2))
