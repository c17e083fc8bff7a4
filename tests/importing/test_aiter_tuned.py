"""The tables of aiter's tuners."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError, UnknownFormatError
from reading import results_of, sheet_of

BF16 = "bf16_tuned_gemm.csv"
GEMM = {"M": 500, "N": 1000, "K": 256, "kernelId": 3, "splitK": 0, "us": 8, "kernelName": "auto"}
MOE = {"cu_num": 304, "token": 50, "model_dim": 400, "inter_dim": 200, "expert": 8, "topk": 2}
MOE |= {"act_type": "ActivationType.Gelu", "use_g1u1": 1, "us": 12, "tflops": 4.0}
SCALED = "scaled_gemm-500x1000x256-"
FP8 = {"q_dtype_w": "torch.float8_e4m3fnuz"}


def table(*rows, base=GEMM):
    return ",".join(base | rows[0]), *(",".join(map(str, (base | row).values())) for row in rows)


@pytest.mark.parametrize(
    ("name", "columns", "problem"),
    [
        (BF16, {}, "gemm-500x1000x256-nt-bf16-f32-bf16"),
        ("bf16_tuned_batched_gemm.csv", {"B": 4}, "gemm-b4-500x1000x256-nt-bf16-f32-bf16"),
        ("x.csv", {"dtype": "torch.half", "bias": True}, "fused_gemm-500x1000x256-nt-none-f16"),
        ("a8w8_tuned_gemm.csv", {}, f"{SCALED}row-i8-bf16"),
        ("a8w8_tuned_gemm.csv", FP8, f"{SCALED}row-f8E4M3FNUZ-bf16"),
        ("a8w8_bpreshuffle_tuned_gemm.csv", FP8, f"{SCALED}row-f8E4M3FNUZ-bf16-preshuffled=1"),
        ("a8w8_blockscale_tuned_gemm.csv", {}, f"{SCALED}block-f8E4M3FNUZ-bf16"),
        ("x.csv", {"kernelName": "a8w8_blockscale_1x128"}, f"{SCALED}block-f8E4M3FNUZ-bf16"),
        ("a4w4_blockscale_tuned_gemm.csv", {}, f"{SCALED}mx-f4E2M1FN-bf16"),
    ],
)
def test_the_columns_or_the_names_give_the_problem(name, columns, problem):
    (result,) = results_of(name, *table(columns), device="MI300X")
    assert (result.problem, result.backend, result.variant) == (problem, "aiter", "default")
    assert (result.time_us, result.suspect) == (8, None)


def test_a_type_that_nothing_gives_is_asked_for():
    with pytest.raises(MissingFlagError, match="--dtype"):
        sheet_of("x.csv", *table({}))
    assert results_of("x.csv", *table({}), dtype="i8")[0].problem == f"{SCALED}row-i8-bf16"


@pytest.mark.parametrize(("device", "time"), [("MI300X", 1), ("MI308X", 2), ("MI350X", 3)])
def test_only_the_devices_rows_are_kept(device, time):
    lines = table(*({"cu_num": cus, "us": us} for us, cus in enumerate((304, 80, 256), 1)))
    sheet = sheet_of(BF16, *lines, device=device)
    assert ([row.time_us for row in sheet.rows], len(sheet.omitted)) == ([time], 2)
    with pytest.raises(MissingFlagError, match="several cards"):
        sheet_of(BF16, *lines, device="Prototype")


@pytest.mark.parametrize(
    ("columns", "status", "is_suspect"),
    [
        ({"tflops": 32.0, "errRatio": 0.04}, "ok", False),
        ({"tflops": 64.0}, "ok", True),
        ({"tflops": 0}, "ok", False),
        ({"errRatio": 0.3}, "wrong", False),
        ({"us": -1, "errRatio": 1.0}, "run_failed", False),
        ({"us": "", "kernelId": -1}, "run_failed", False),
        ({"us": "inf"}, "run_failed", False),
    ],
)
def test_verdicts(columns, status, is_suspect):
    (result,) = results_of(BF16, *table(columns))
    assert (result.status, bool(result.suspect)) == (status, is_suspect)


def test_a_profile_gives_its_best_right_kernel():
    tried = ((1, 9, 0), (2, 4, 0.9), (3, 7, 0), (4, -1, 1))
    lines = table(*({"kernelId": at, "us": us, "errRatio": off} for at, us, off in tried))
    sheet = sheet_of(BF16, *lines)
    assert ([row.time_us for row in sheet.rows], len(sheet.omitted)) == ([7], 3)


def test_moe_layers():
    rows = {"err2": "6.1%", "_tag": ""}, {"err2": "80.0%", "_tag": "fallback"}
    results = results_of("tuned_fmoe.csv", *table(*rows, base=MOE))
    assert {r.problem for r in results} == {"moe-e8top2-50x400x200-even-bf16-activation=gelu"}
    assert [(r.variant, r.status, r.suspect) for r in results] == [
        *(("default", "ok", None), ("tag=fallback", "wrong", None))
    ]


@pytest.mark.parametrize(
    ("name", "lines", "why"),
    [
        (BF16, table({"us": 0}), "not timed"),
        (BF16, table({"gfx": "gfx950"}), "gfx950"),
        ("a8w8.csv", table({"q_dtype_w": "torch.float8_e4m3fn"}), "another card's"),
        ("a6w6_blockscale_tuned_gemm.csv", table({}), "a6w6"),
        ("a8w8_mxscale_tuned_gemm.csv", table({}), "mxscale"),
        ("profile.csv", table({"stage": "stage1"}, base=MOE), "two stages"),
    ],
)
def test_what_is_left_out(name, lines, why):
    sheet = sheet_of(name, *lines, device="MI300X")
    assert [why in reason for _, reason in sheet.omitted] == [True]


def test_what_is_not_understood_is_refused():
    with pytest.raises(InputError, match="'w_scale_block'"):
        sheet_of(BF16, *table({"w_scale_block": 32}))
    header, row = table({"dtype": "torch.bfloot16"})
    assert len(sheet_of(BF16, header, row, row[:18]).refused) == 2
    sheet = sheet_of(BF16, "M,N,K,kernelId,us", "8,8,8,1,13.85", "9,8,8,1,13")
    assert [line for line, _ in sheet.refused] == [3]


def test_an_untuned_table_has_no_results():
    with pytest.raises(UnknownFormatError):
        sheet_of("a8w8_untuned_gemm.csv", "cu_num,M,N,K", "304,1,2,3")
