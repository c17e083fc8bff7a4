import pytest
from tests.reading import results_of, sheet_of

from kernwatch.formats.foreign.sheet import MissingFlagError, UnknownFormatError

M, N, K = 640, 1280, 896
ID = "gemm-640x1280x896-nt-f16-f32-f16"
TENSORS = (
    "a_m_k: dim 2, lengths {640, 896}, strides {896, 1}",
    "b_k_n: dim 2, lengths {896, 1280}, strides {1, 896}",
    "c_m_n: dim 2, lengths {640, 1280}, strides {1280, 1}",
)
ERROR = "Error: Incorrect results!      out[3] != ref[3]: 7 != 9"
UNIVERSAL = "DeviceGemmXdlUniversal<Default, RCR> BlkSize: 256"


def rates(ms, widths=(2, 2, 2), batch=1):
    size = batch * (widths[0] * M * K + widths[1] * K * N + widths[2] * M * N)
    return f"{ms:g} ms, {2 * batch * M * N * K / ms / 1e9:g} TFlops, {size / ms / 1e6:g} GB/s"


def perf(ms, split=None):
    return f"Perf: {rates(ms)}, DeviceGemmXdl<256>" + f", KBatch {split}" * bool(split)


def best(ms=0.02, out="f16", more="", name="DeviceGemmXdl<256>", widths=(2, 2, 2), c="C"):
    return (
        f"Best Perf for datatype = {out} ALayout =  RowMajor BLayout =  ColumnMajor M = {M} "
        f"N = {N} K = {K} StrideA = {K} StrideB = {K} Stride{c} = {N}{more} : "
        f"{rates(ms, widths)}, {name}"
    )


def command(op="gemm", types=1, more=""):
    return f"+ ./bin/ckProfiler {op} {types} 1 1 2 0 1 {M} {N} {K} -1 -1 -1 {more}"


def one(*lines, **hints):
    (result,) = results_of("ck.log", *lines, **{"device": "MI300X"} | hints)
    assert result.suspect is None
    return result


@pytest.mark.parametrize("above", [(), TENSORS, (command(), *TENSORS, perf(0.03), perf(0.02))])
def test_a_call_is_its_fastest_instance(above):
    result = one(*above, best())
    assert (result.problem, result.backend, result.variant) == (ID, "ck", "default")
    assert (result.time_us, result.clock) == (20, "ckProfiler")


def test_prefixes_colours_and_a_missing_space_change_nothing():
    lines = (command(), *TENSORS, best().replace("Major M", "MajorM"))
    assert one(*(f"12:00:01 [0] \x1b[36m{line}\x1b[0m\r" for line in lines)).problem == ID


def test_a_rate_that_does_not_fit_is_suspect():
    (result,) = results_of("ck.log", best().replace(f"K = {K}", "K = 448"))
    assert "TFLOP/s" in result.suspect


@pytest.mark.parametrize("echo", [True, False])
@pytest.mark.parametrize(
    ("types", "out", "widths", "problem"),
    [
        (2, "bf16", (2, 2, 2), "gemm-640x1280x896-nt-bf16-f32-bf16"),
        (7, "bf16", (1, 1, 2), "gemm-640x1280x896-nt-f8E4M3FNUZ-f32-bf16"),
        (5, "f16", (2, 1, 2), "fused_gemm-640x1280x896-nt-none-f16-bias=0-dtype_b=f8E4M3FNUZ"),
    ],
)
def test_the_printed_type_is_only_the_results(echo, types, out, widths, problem):
    line = best(out=out, more=" KBatch = 1", name=UNIVERSAL, widths=widths)
    result = one(*[command("gemm_universal", types, "1")] * echo, line)
    assert (result.problem, result.variant) == (problem, "op=gemm_universal")


def test_a_fixed_split_is_a_variant_and_a_winning_one_is_not():
    line = best(more=" KBatch = 4", name=UNIVERSAL)
    fixed, searched = "op=gemm_universal+split_k=4", "op=gemm_universal"
    assert one(command("gemm_universal", 1, "4"), line).variant == fixed
    assert one(perf(0.03, 4), perf(0.02, 4), line).variant == fixed
    assert one(command("gemm_universal", 1, "-1"), line).variant == searched
    assert one(perf(0.03, 1), perf(0.02, 4), line).variant == searched
    assert one(line).variant == searched
    assert len(results_of("ck.log", line, line.replace("KBatch = 4", "KBatch = 2"))) == 2


def test_other_searches_and_padded_rows_are_other_variants():
    lines = (
        best(),
        best().replace(f"StrideA = {K}", "StrideA = 960"),
        best(more=" KBatch = 1", name="DeviceGemmXdlSplitKCShuffle<256>"),
        best(more=" Grid_size = 304 Stream-K selection strategy = 1", name=UNIVERSAL),
    )
    assert [result.variant for result in results_of("ck.log", *lines)] == [
        *("default", "ld=960x896x1280", "op=gemm_splitk", "op=gemm_universal_streamk"),
    ]


@pytest.mark.parametrize(
    ("op", "lines", "status"),
    [
        ("gemm", (perf(0.02), ERROR, perf(0.03)), "wrong"),
        ("gemm", (perf(0.03), ERROR, perf(0.02)), "ok"),
        ("gemm", (ERROR,), "wrong"),
        ("gemm_universal", (perf(0.02), ERROR, perf(0.03)), "ok"),
        ("gemm_universal", (perf(0.03), ERROR, perf(0.02)), "wrong"),
    ],
)
def test_only_the_winners_failed_check_makes_it_wrong(op, lines, status):
    (row,) = sheet_of("ck.log", command(op), *TENSORS, *lines, best()).rows
    assert (row.status, row.time_us or row.printed) == (status, 20)


def test_a_call_with_no_time():
    untimed = best().partition(" : ")[0] + " : 0 ms, 0 TFlops, 0 GB/s, "
    sheet = sheet_of("ck.log", "Perf: 0 ms, inf TFlops, inf GB/s, DeviceGemmXdl<256>", untimed)
    assert (sheet.rows, len(sheet.omitted)) == ([], 1)
    assert one("DeviceGemmXdl<256> does not support this problem", untimed).status == "unsupported"


def test_a_batch_needs_its_command_or_its_type():
    lines = (
        "a_g_m_k: dim 3, lengths {6, 640, 896}, strides {573440, 896, 1}",
        "b_g_k_n: dim 3, lengths {6, 896, 1280}, strides {1146880, 1280, 1}",
        f"Best Perf: {rates(0.1, batch=6)}, DeviceBatchedGemmXdl<256>",
    )
    echo = f"ckProfiler batched_gemm 2 0 0 1 0 1 {M} {N} {K} -1 -1 -1 -1 -1 -1 6 2>&1"
    problem = "gemm-b6-640x1280x896-nn-bf16-f32-bf16"
    assert one(echo, *lines).problem == one(*lines, dtype="bf16").problem == problem
    with pytest.raises(MissingFlagError, match="--dtype f16 or --dtype bf16"):
        one(*lines)


def test_scaled_gemms():
    line = best(out="bf16", more=" KBatch = 1", name=UNIVERSAL, widths=(1, 1, 2), c="E")
    by_row = one(command("gemm_multiply_multiply", 7, "0 0"), line, device="MI355X")
    assert by_row.problem == "scaled_gemm-640x1280x896-row-f8E4M3FN-bf16"
    echo = f"ckProfiler gemm_ab_scale 7 1 1 0 1 0 1 {M} {N} {K} -1 -1 -1"
    assert one(echo, line).problem == "scaled_gemm-640x1280x896-block-f8E4M3FNUZ-bf16"
    assert "command" in sheet_of("ck.log", line).refused[0][1]


CONV = "2 2 8 48 16 3 3 20 20 2 2 1 1 1 1 1 1"
CONV_RESULT = (
    "input: dim 5, lengths {2, 8, 16, 20, 20}, strides {16, 12800, 1, 640, 32}",
    "Best configuration parameters:",
    "name: DeviceGroupedConv<256>",
    "avg_time: 0.01",
    "tflops: 2.21184",
    "GB/s: 39.0, SplitK 1",
)


@pytest.mark.parametrize(
    ("arguments", "op", "variant"),
    [
        (f"fwd 1 1 0 1 0 1 {CONV}", "conv", "default"),
        (f"fwd 1 1 0 0 1 0 1 {CONV}", "conv", "default"),
        (f"fwd 1 0 0 0 1 0 1 {CONV}", "conv", "layout=gnhwc"),
        (f"bwd_data 1 1 0 1 0 1 {CONV}", "conv_backward_data", "default"),
        (f"bwd_weight 1 2 0 1 0 1 {CONV} 8", "conv_backward_weights", "split_k=8"),
        (f"bwd_weight 1 2 0 1 0 1 {CONV} all", "conv_backward_weights", "default"),
    ],
)
def test_a_convolution_comes_from_its_command(arguments, op, variant):
    result = one(f"ckProfiler grouped_conv_{arguments}", *CONV_RESULT)
    assert result.problem.startswith(f"{op}-8x20x20x32-3x3x96-s2p1-nhwc-f16-f16")
    assert "groups=2" in result.problem
    assert (result.variant, result.time_us) == (variant, 10)


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        (CONV_RESULT, "stride or padding"),
        ((command().replace(str(K), "64"), best()), "another problem"),
        ((command(types=2), best()), "another problem"),
        ((best(more=" Sparsity = 2"),), "sparsity"),
        ((*TENSORS, "found 2 instances", perf(0.02)), "cut short"),
        ((*TENSORS, "found 2 instances", best().partition(" ms")[0]), "cut short"),
    ],
)
def test_refused(lines, why):
    sheet = sheet_of("ck.log", *lines)
    assert not sheet.rows
    assert why in sheet.refused[0][1]


@pytest.mark.parametrize(
    "lines",
    [
        (command("gemm_add_relu"), best()),
        (*TENSORS, "d0_m_n: dim 2, lengths {640, 1280}, strides {0, 1}", best()),
        (best(more=" KBatch = 1", name=UNIVERSAL, widths=(2, 0.5, 2)),),
    ],
)
def test_what_no_problem_states_is_omitted(lines):
    sheet = sheet_of("ck.log", *lines)
    assert (sheet.rows, len(sheet.omitted)) == ([], 1)


def test_commands_alone_are_no_results():
    with pytest.raises(UnknownFormatError):
        sheet_of("run.sh", command(), command())
