"""The results of PyTorch's TunableOp."""

import pytest

from kernwatch.formats.foreign.sheet import MissingFlagError, UnknownFormatError
from reading import results_of, sheet_of

CALL = "GemmTunableOp_Half_TN,tn_32_64_16_ld_16_16_32"
ROW = f"{CALL},Gemm_Hipblaslt_7,0.0123456"
GEMM = "gemm-64x32x16-nt-f16-f32-f16"
TARGET = "Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-"
PARAMS = "BLAS_PARAMS: - {{ function: matmul, M: 32, {} }}"


@pytest.mark.parametrize(
    ("row", "problem", "variant"),
    [
        (ROW, GEMM, "default"),
        (ROW.upper(), GEMM, "default"),
        (ROW.replace(",", ";").replace(".", ","), GEMM, "default"),
        (ROW.replace(",", " "), GEMM, "default"),
        ('"' + ROW.replace(",", '","') + '"', GEMM, "default"),
        (f"[rank0] 12:00:01,5 \x1b[1m{ROW}\x1b[0m", GEMM, "default"),
        ("GemmTunableOp_Half_TN(tn_32_64_16) -> Default,0.0123456", GEMM, "default"),
        (ROW.replace("Half", "tf32"), "gemm-64x32x16-nt-f32-f32-f32", "compute=tf32"),
        (f"{ROW},{PARAMS.format('beta: 0.000000')}", GEMM, "default"),
        (f"{ROW},{PARAMS.format('beta: 1.000000')}", GEMM, "add_c=1"),
        (
            f"{ROW.replace('GemmT', 'GemmAndBiasT')},{PARAMS.format('activation: RELU')}",
            "fused_gemm-64x32x16-nt-relu-f16",
            "default",
        ),
        (
            "GemmStridedBatchedTunableOp_float_NT,nt_32_64_16_B_3,Default,0.0123456",
            "gemm-b3-64x32x16-tn-f32-f32-f32",
            "default",
        ),
        (
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,"
            "tn_32_64_16_ld_16_16_32_rw_1_bias_Half,Default,0.0123456",
            "scaled_gemm-64x32x16-row-f8E4M3FNUZ-f16-bias=1",
            "default",
        ),
    ],
)
def test_a_row_is_a_winner_in_milliseconds(row, problem, variant):
    (result,) = results_of("tuned.csv", TARGET, f"finding fastest for {CALL}", row)
    assert (result.problem, result.backend, result.variant) == (problem, "torch", variant)
    assert result.time_us == pytest.approx(12.3456)


def test_padding_tells_two_rows_apart():
    results = results_of("tuned.csv", ROW, ROW.replace("ld_16_16", "ld_16_48"))
    assert [result.variant for result in results] == ["default", "ldb=48"]


def test_rows_with_no_time_or_no_op():
    rows = CALL, f"{CALL},Default,0", ROW.replace("Half", "double"), f"{CALL},Default,inf"
    sheet = sheet_of("tuned.csv", *rows)
    assert [line for line, _ in sheet.omitted] == [1, 2, 3]
    assert [row.status for row in sheet.rows] == ["run_failed"]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        (ROW[:-4], "cut short"),
        (CALL[:-4], "cut short"),
        (ROW.replace("0.0", "0,0") + "\n", "Only BLAS_PARAMS"),
        (ROW.replace("_TN", "_NN"), "ends in NN"),
        (ROW.replace("Half", "Hulf"), "hulf"),
        (ROW.replace("_32,", "_32_x_1,"), "second field"),
    ],
)
def test_a_damaged_row_is_refused(row, why):
    sheet = sheet_of("tuned.csv", ROW, row)
    assert len(sheet.rows) == 1
    assert [why in reason for _, reason in sheet.refused] == [True]


def test_a_short_time_is_whole_if_its_line_ends():
    assert len(sheet_of("tuned.csv", ROW, ROW[:-4], "").rows) == 2


def test_an_untuned_file_has_no_results():
    with pytest.raises(UnknownFormatError):
        sheet_of("untuned.csv", TARGET, CALL, f"{CALL},{PARAMS.format('N: 64')}")


def test_the_validator_must_fit_the_device():
    with pytest.raises(MissingFlagError, match="gfx942"):
        sheet_of("tuned.csv", TARGET, ROW, device="MI355X")
