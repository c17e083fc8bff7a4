import pytest
from tests.reading import results_of, sheet_of

from kernwatch.errors import InputError

KERNEL = "cutlass_tensorop_bf16_s16816gemm_bf16_64x64_32x6_tn_align8"
HEAD = {"Problem": 1, "Provider": "CUTLASS", "OperationKind": "gemm", "Operation": KERNEL}
HEAD |= {"Disposition": "passed", "Status": "success"}
GEMM = {"gemm_kind": "universal", "m": 640, "n": 1280, "k": 32, "A": "bf16:row"}
GEMM |= {"B": "bf16:column", "C": "bf16:column", "D": "bf16:column", "alpha": 1, "beta": 0}
GEMM |= {"split_k_slices": 1, "batch_count": 1, "raster_order": "heuristic", "accum": "f32"}
FLOPS = 2 * 640 * 1280 * 33
ID = "gemm-1280x640x32-nt-bf16-f32-bf16"
FP8 = {"A": "fe4m3:row", "B": "fe4m3:column", "D": "bf16:row"}


def record(arguments=GEMM, flops=FLOPS, **changes):
    times = {"Bytes": 9, "Flops": flops, "Runtime": 0.025, "GFLOPs": f"{flops / 25e3:g}"}
    values = HEAD | arguments | changes
    return {name: value for name, value in values.items() if name not in times} | {
        name: values.get(name, value) for name, value in times.items()
    }


def table(*records):
    return [",".join(records[0]), *(",".join(map(str, own.values())) for own in records)]


def block(own):
    arguments = [f"--{name}={own[name]}" for name in GEMM]
    return [
        *("=============================", "  Problem ID: 1", ""),
        *(f"   {name}: \x1b[1;37m{own[name]}\x1b[0m" for name in list(HEAD)[1:]),
        *("          cuBLAS: Not run", ""),
        f"       Arguments: {' '.join(arguments[:5])}  \\",
        f"                  {' '.join(arguments[5:])}",
        *("           Bytes: 9  bytes", f"           FLOPs: {FLOPS}  flops"),
        *(f"         Runtime: {own['Runtime']}  ms", f"            Math: {own['GFLOPs']} GFLOP/s"),
    ]


def one(own):
    (result,) = results_of("report.csv", *table(own), device="H100-SXM")
    assert result.suspect is None
    return result


def test_a_row():
    result = one(record())
    assert (result.problem, result.backend, result.variant) == (ID, "cutlass", f"kernel={KERNEL}")
    assert (result.time_us, result.clock) == (25, "cutlass_profiler")


def test_a_rate_that_does_not_fit_is_suspect():
    assert "TFLOP/s" in results_of("report.csv", *table(record(flops=2 * FLOPS)))[0].suspect


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"D": "f32:row"}, "gemm-640x1280x32-nt-bf16-f32-f32"),
        ({"A": "bf16:column"}, "gemm-1280x640x32-nn-bf16-f32-bf16"),
        ({"batch_count": 3, "flops": 3 * FLOPS}, "gemm-b3-1280x640x32-nt-bf16-f32-bf16"),
        ({"A": "tf32:row", "B": "tf32:row", "D": "f32:row"}, "gemm-640x1280x32-nn-f32-f32-f32"),
        (FP8, "gemm-640x1280x32-nt-f8E4M3FN-f32-bf16"),
        (
            FP8 | {"OperationKind": "block_scaled_gemm", "Operation": "g_ue8m0xe4m3_ue8m0xe4m3"},
            "scaled_gemm-640x1280x32-mx-f8E4M3FN-bf16",
        ),
        (
            {"OperationKind": "blockwise_gemm", "k": 128, "flops": 2 * 640 * 1280 * 129, **FP8}
            | {"scale_vec_size_m": 1, "scale_vec_size_n": 128, "scale_vec_size_k": 128},
            "scaled_gemm-640x1280x128-block-f8E4M3FN-bf16",
        ),
        (
            {"OperationKind": "grouped_gemm", "D": "bf16:row", "flops": 2 * FLOPS}
            | {"problem-sizes": "'[640x1280x32][640x1280x32]'"},
            "grouped_gemm-e2-1280x1280x32-even-bf16",
        ),
    ],
)
def test_problems(changes, problem):
    assert one(record(**changes)).problem == problem


@pytest.mark.parametrize(
    ("kind", "op", "flops"),
    [
        ("fprop", "conv", 2 * 400 * 48 * (144 + 1)),
        ("dgrad", "conv_backward_data", 2 * 1600 * 16 * (432 // 4 + 1)),
        ("wgrad", "conv_backward_weights", 2 * 48 * 144 * (400 + 1)),
    ],
)
def test_convolutions(kind, op, flops):
    conv = {"OperationKind": "conv2d", "conv_kind": kind, "n": 4, "h": 20, "w": 20, "c": 16}
    conv |= {"k": 48, "r": 3, "s": 3, "p": 10, "q": 10, "pad_h": 1, "pad_w": 1, "stride_h": 2}
    conv |= {"stride_w": 2, "dilation_h": 1, "dilation_w": 1}
    conv |= dict.fromkeys(("Activation", "Filter", "Output"), "f16:nhwc")
    problem = f"{op}-4x20x20x16-3x3x48-s2p1-nhwc-f16-f16-layout=nhwc_fhwc"
    assert one(record(conv, flops)).problem == problem
    assert sheet_of("report.csv", *table(record(conv, p=9))).omitted


def test_launch_settings_make_variants():
    changes = ({}, {"split_k_slices": 4}, {"raster_order": "along_m"}, {"beta": 1}, {"alpha": 2})
    results = results_of("report.csv", *table(*(record(**own) for own in changes)))
    assert [result.variant.replace(f"kernel={KERNEL}", "k") for result in results] == [
        *("k", "k+split_k_slices=4", "k+raster_order=along_m", "beta=1+k"),
    ]
    cluster = {"cluster_m": 4, "cluster_n": 2, "cluster_k": 1}
    assert "cluster=4x2x1" in one(record(Operation="g_0x0x1_0", **cluster)).variant
    assert "cluster" not in one(record(Operation="g_4x2x1_0", **cluster)).variant


def test_a_library_has_no_variants():
    result = one(record(Provider="cuBLAS"))
    assert (result.backend, result.variant) == ("cublas", "default")


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"Disposition": "not_verified"}, "ok"),
        ({"Disposition": "incorrect"}, "wrong"),
        ({"Disposition": "failed"}, "run_failed"),
        ({"Status": "internal"}, "run_failed"),
        ({"Status": "misaligned_operand", "Runtime": 0, "GFLOPs": ""}, "unsupported"),
    ],
)
def test_verdicts(changes, status):
    (row,) = sheet_of("report.csv", *table(record(**changes))).rows
    assert (row.status, row.printed) == (status, 25 if status == "wrong" else None)


@pytest.mark.parametrize(
    "changes",
    [
        {"Runtime": 0, "GFLOPs": ""},
        {"A": "f64:row"},
        {"A": "s8:nk32"},
        {"OperationKind": "spgemm"},
        {"OperationKind": "block_scaled_gemm", "Operation": "g_ue4m3xe2m1_ue4m3xe2m1"},
        {"OperationKind": "grouped_gemm", "problem-sizes": "'[8x8x8][16x8x8]'"},
    ],
)
def test_omitted(changes):
    sheet = sheet_of("report.csv", *table(record(**changes)))
    assert (sheet.rows, len(sheet.omitted)) == ([], 1)


@pytest.mark.parametrize("changes", [{"A": "bf16"}, {"m": 0}, {"Disposition": "fine"}])
def test_refused(changes):
    assert sheet_of("report.csv", *table(record(**changes))).refused


def test_only_leading_columns_are_tags():
    assert one({"build": "Nightly"} | record()).tags == ["Nightly"]
    with pytest.raises(InputError, match="sparsity"):
        one(record(sparsity=2))


def test_the_console_reads_as_the_csv_and_counts_once():
    first, second = record(), record(split_k_slices=2)
    expected = [(r.problem, r.variant, 25) for r in results_of("a.csv", *table(first, second))]
    summary = ("", "CSV Results:", "", *table(first))
    for lines in ((*block(first), *block(second)), (*block(first), *summary, *block(second))):
        rows = sheet_of("run.log", *lines).rows
        assert [(row.problem.id, row.variant, row.time_us) for row in rows] == expected


def test_a_block_that_is_cut_short_is_refused():
    lines = block(record())
    for cut in ([*lines[:-2], "Runtime: 0.02"], lines[:-5]):
        sheet = sheet_of("run.log", *cut)
        assert (sheet.rows, "cut short" in sheet.refused[0][1]) == ([], True)
