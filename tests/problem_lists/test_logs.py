"""The logs of MIOpen, hipBLASLt and rocBLAS, and TunableOp's files."""

import gzip

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists import chunks

SIZES = "-m 64 -n 8 -k 320"
HIPBLASLT = (
    f"hipblaslt-bench --api_method c {SIZES} --lda 320 --beta -1 --transA T --transB N "
    "--bias_vector --a_type bf16_r --b_type bf16_r --d_type bf16_r --activation_type gelu"
)
ROCBLAS = f"./rocblas-bench -f gemm -r f32_r --transposeA N --transposeB T {SIZES} --ldc 64"
MIOPEN = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -k 64 -F 1 -t 1"
PROFILE = "- { function: matmul, M: 64, N: 8, K: 320, transA: T, transB: N, : , call_count: 70 }"
TUNABLE = "GemmTunableOp_Half_TN,tn_64_8_320_ld_320_320_64"
LOG = f"""{{'epochs': 1,
 'rate': 0.1}}
# {ROCBLAS}
Running hipblaslt-bench and MIOpenDriver later; convert --all
[rank0] 12:00:01 {HIPBLASLT}
 40%|██  | 2/5\r\x1b[32m{HIPBLASLT}\x1b[0m
      3 {ROCBLAS}
rocblas-bench -f axpy -n 5
{MIOPEN}
{PROFILE}
"""
SAVES = {
    "plain": str,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_one_log_may_mix_the_libraries_with_other_output(save, calls, read, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 101)
    assert calls(save(LOG)) == {
        "fused_gemm-8x64x320-nt-gelu_tanh-bf16": 2,
        "gemm-8x64x320-tn-f32-f32-f32": 3,
        "conv-2x32x32x3-3x3x64-s1p0-nchw-f32-f32": 1,
        "gemm-8x64x320-nt-f16-f32-f16": 70,
    }
    listed = read(save(LOG))
    assert (listed.counted, listed.notes[0]) == (True, "Skipped 1 call: axpy is not a GEMM.")


@pytest.mark.parametrize(
    ("line", "problem", "any_fp8"),
    [
        ("hipblaslt-bench --sizem=4", "gemm-128x4x128-nn-f16-f32-f16", False),
        (
            "rocblas-bench -f gemm_batched -r h --batch 3",
            "gemm-b3-128x128x128-nn-f16-f32-f16",
            False,
        ),
        (
            f"hipblaslt-bench {SIZES} -r f8_r --d_type f16_r --transA T --scaleA 2 --scaleB 2",
            "scaled_gemm-8x64x320-row-f8E4M3FN-f16",
            True,
        ),
        (
            f"hipblaslt-bench {SIZES} -r f4_r --d_type f16_r --transA T --scaleA 3 --scaleB 3",
            "scaled_gemm-8x64x320-mx-f4E2M1FN-f16",
            False,
        ),
        (
            f"hipblaslt-bench {SIZES} --a_type f8_fnuz_r --b_type bf8_fnuz_r --scaleA v --scaleB s",
            "scaled_gemm-8x64x320-tensor-f8E5M2FNUZ-f16-trans_b=0-dtype_b=f8E4M3FNUZ-scaling_b=row",
            False,
        ),
        (
            "- { rocblas_function: \"rocblas_sgemm\", transA: 'T', M: 4, N: 5, K: 6 }",
            "gemm-5x4x6-nt-f32-f32-f32",
            False,
        ),
        (f"{TUNABLE},BLAS_PARAMS: {PROFILE}", "gemm-8x64x320-nt-f16-f32-f16", False),
        (
            "GemmAndBiasTunableOp_float_NT,nt_4_5_6,Default,0.1",
            "fused_gemm-5x4x6-tn-none-f32",
            False,
        ),
        (
            "GemmStridedBatchedTunableOp_BFloat16_NN,nn_4_5_6_B_7_ld_4_6_4",
            "gemm-b7-5x4x6-nn-bf16-f32-bf16",
            False,
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_float_TN,tn_4_5_6_ld_6_6_4_rw_1_bias_Half",
            "scaled_gemm-5x4x6-row-f8E5M2-f32-bias=1-dtype_b=f8E4M3FN",
            False,
        ),
    ],
)
def test_a_column_major_call_becomes_a_row_major_problem(line, problem, any_fp8, read):
    (row,) = read(line).rows
    assert (row.problem.id, row.calls, row.any_fp8) == (problem, 1, any_fp8)


def test_tunable_op_lists_shapes_and_no_counts(read):
    listed = read(f"Validator,PT_VERSION,2.9.0\n{TUNABLE}\n{TUNABLE}0\n")
    assert ([row.calls for row in listed.rows], listed.counted) == ([2], False)


@pytest.mark.parametrize("line", [HIPBLASLT, ROCBLAS, MIOPEN, PROFILE, TUNABLE])
def test_a_last_line_that_is_cut_off_is_never_another_problem(line, read):
    (whole,) = read(line).rows
    for end in range(len(line)):
        (row,) = read(f"{line}\n{line[:end]}").rows
        assert row.problem == whole.problem
    assert "cut off" in read(f"{line}\n{line[:-9]}").notes[0]


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("rocblas-bench -f gemm -r f64_r", "no problem has the type f64"),
        ("hipblaslt-bench -m 0", "a size is 0"),
        ("hipblaslt-bench --grouped_gemm -m 4 -m 8", "grouped GEMM"),
        ("hipblaslt-bench --activation_type clamp", "activation_type clamp"),
        (TUNABLE, "TunableOp rows"),
    ],
)
def test_what_no_problem_states_is_counted(line, why, read):
    listed = read(f"{line}\n{line}\n{ROCBLAS}\n")
    (note,) = listed.notes
    assert (len(listed.rows), why in note, " 2 " in note) == (1, True, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("hipblaslt-bench -m $M", "m must be a whole number"),
        ("rocblas-bench -f gemm --transposeA X", "transA must be N, T or C"),
        (PROFILE.replace("70", "many"), "call_count must be"),
        (PROFILE[:-2], "does not end in }"),
        ("GemmTunableOp_Half_TN,tn_4_5", "second field"),
    ],
)
def test_a_bad_call_stops_the_list_and_its_line_is_named(line, words, read):
    with pytest.raises(InputError, match=f"file, line 2: .*{words}"):
        read(f"{ROCBLAS}\n{line}\n")


def test_a_log_with_no_problem_says_what_it_has(read):
    with pytest.raises(InputError, match=r"lists no problem.*gemv is not a GEMM"):
        read("rocblas-bench -f gemv -m 4\n")


@pytest.mark.parametrize("between", ["", " "])
def test_two_ranks_commands_on_one_line_are_two_calls(calls, between):
    commands = [HIPBLASLT, HIPBLASLT, MIOPEN, MIOPEN, ROCBLAS]
    assert calls(between.join(commands) + "\n") == calls("\n".join(commands) + "\n")
