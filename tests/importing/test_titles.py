"""What titles, headings, banners and files' names say of the results below them."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import UnknownFormatError
from reading import results_of, sheet_of

FLAGS = {"backend": "own", "device": "MI300X"}
GEMM = "| M | N | K | Time (us) |", "|---|---|---|---|", "| 64 | 32 | 16 | 5.5 |", ""
ATTENTION = "batch,heads,seq_len,head_dim,Time (us)", "2,4,64,32,5.5"
ROCBLAS = "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us"
SMALL = ROCBLAS, "N,N,64,32,16,1,64,0,16,64,6.5536,10"
TRITON = "       M      N      K  Triton", "0  512.0  512.0  512.0   25.125"
TRITONBENCH = "(M, N, K);aten_matmul-latency", "(64, 32, 16);0.012345", ""
PRINTED = (
    "  (Batch, Heads, SeqLen, Dhead)    sdpa-latency",
    "-------------------------------  --------------",
    "                 (2, 4, 64, 32)        0.012345",
    "",
)


def problems(*lines, name="x.md", **hints):
    return [result.problem for result in results_of(name, *lines, **FLAGS | hints)]


def dtypes(*lines, name="x.md", **hints):
    sheet = sheet_of(name, *lines, **FLAGS | hints)
    assert not sheet.refused
    return [row.problem.dtype for row in sheet.rows]


@pytest.mark.parametrize(
    ("title", "dtype"),
    [
        *(("## BF16 GEMM", "bf16"), ("**Results (bfloat16)**", "bf16"), ("int8:", "i8")),
        *(("FP8 results", "f8E4M3FNUZ"), ("fp8 e5m2", "f8E5M2FNUZ"), ("Nightly", "f16")),
        ("torch.float8_e4m3fn", "f8E4M3FN"),
    ],
)
def test_a_title_gives_the_type(title, dtype):
    assert dtypes(title, "", *GEMM) == [dtype]


def test_the_nearest_title_counts_and_a_heading_ends_at_the_next():
    other = [line.replace("64", "128") for line in GEMM]
    lines = "# FP32", "## Small", *GEMM, "## Large, bf16", *other, "## Large", *other
    assert dtypes(*lines) == ["f32", "bf16", "f32"]


@pytest.mark.parametrize(
    "lines",
    [
        ("bf16", "M,N,K,us", "8,8,8,5", "", "fp32", "M,N,K,us", "8,8,8,9"),
        ("M,N,K,us", "BF16,,,", "8,8,8,5", "FP32,,,", "8,8,8,9"),
        (*GEMM[:2], "| **BF16** | | | |", GEMM[2], "| **FP32** | | | |", GEMM[2]),
        ("## bf16", *GEMM, "## fp32", *(line.replace("(us)", "(ms)") for line in GEMM)),
    ],
)
def test_each_part_of_a_file_has_its_own_type(lines):
    assert dtypes(*lines) == ["bf16", "f32"]


def test_a_column_comes_before_the_title_and_that_before_the_flag():
    assert dtypes("bf16", "M,N,K,dtype,us", "8,8,8,fp32,5") == ["f32"]
    assert dtypes("bf16", *GEMM, dtype="f32") == ["bf16"]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("x.md", ("fp32 in, bf16 out", *GEMM)),
        ("x.md", (*GEMM, "All of these are bf16.")),
        ("bf16_vs_fp32.md", GEMM),
        ("x.log", ("=== bf16 ===", *SMALL)),
        ("x.md", ("This is what I get with bfloat16:", "matmul-performance:", *TRITON)),
    ],
)
def test_a_type_that_may_be_the_rows_is_asked_about(name, lines):
    with pytest.raises(InputError, match=r"bf16.*--dtype"):
        dtypes(*lines, name=name)
    assert dtypes(*lines, name=name, dtype="bf16") == ["bf16"]


@pytest.mark.parametrize("lines", [GEMM, SMALL, ("matmul-performance:", *TRITON)])
def test_a_files_name_gives_the_type_unless_a_flag_does(lines):
    assert dtypes(*lines, name="run_bf16.log") == ["bf16"]
    assert dtypes(*lines, name="run_bf16.log", dtype="f32") == ["f32"]


@pytest.mark.parametrize(
    ("name", "title", "is_causal"),
    [
        *(("x.csv", "Causal attention", True), ("x.csv", "causal=False", False)),
        *(("x.csv", "Non-causal", False), ("fa_causal.csv", "", True)),
        *(("fa_noncausal.csv", "", False), ("fa_causal.csv", "no causal mask", False)),
    ],
)
def test_a_title_or_the_name_gives_the_mask(name, title, is_causal):
    assert ("causal" in problems(title, *ATTENTION, name=name)[0]) == is_causal


def test_a_logs_name_gives_what_its_title_does_not():
    lines = "fused-attention-fwd-d64-layoutbhsd:", "  BATCH  HQ  HK  N_CTX_Q  N_CTX_K  TFLOPS"
    found = problems(*lines, "0  2.0  4.0  4.0  64.0  64.0  0.5", name="flash_bf16_causal.log")
    assert found == ["attention-b2-h4x4-s64x64-d64x64-causal-bf16"]


def test_a_mask_that_is_mentioned_elsewhere_is_asked_about():
    with pytest.raises(InputError, match="Line 1 mentions a causal mask"):
        problems("Speeds up the causal path.", "", "## Results", *ATTENTION)


@pytest.mark.parametrize("word", ["backward", "blockscale", "bias", "GELU", "transposed", "sparse"])
def test_a_word_that_makes_another_problem_is_refused(word):
    for name, title in [("x.md", f"## GEMM, {word}"), (f"gemm_{word}.md", "")]:
        with pytest.raises(InputError, match=f"says {word.lower()}, and no column"):
            problems(title, *GEMM, name=name)
    assert problems(f"## GEMM, no {word}", *GEMM)


def test_a_column_may_state_that_word():
    found = problems("With bias", "M,N,K,bias,us", "8,8,8,1,5")
    assert found[0].startswith("fused_gemm")
    assert problems("Scaled dot product, grouped-query", *ATTENTION)


def test_a_title_gives_the_device():
    sheet = sheet_of("x.md", "## MI300X", *GEMM, "## MI355X", *GEMM, backend="own")
    assert [row.stated.device for row in sheet.rows] == ["MI300X", "MI355X"]


@pytest.mark.parametrize(
    ("first", "second", "table"),
    [
        *(("### Before", "### After", GEMM), ("main", "This PR", GEMM), ("", "After:", GEMM)),
        *(("H100", "B200", GEMM), ("ROCm 6.2", "ROCm 6.3", GEMM), ("Triton", "CK", ATTENTION)),
        ("Before", "After", ("name,time_us", "resnet,5")),
        *(("=== v1 ===", "=== v2 ===", SMALL), ("baseline", "with the patch", SMALL)),
        ("Before:", "After:", ("matmul-performance-fp16:", *TRITON)),
        ("# main", "# mine", TRITONBENCH),
        ("Before:", "After:", PRINTED),
    ],
)
def test_one_kernel_under_two_titles_is_never_a_median(first, second, table):
    with pytest.raises(InputError, match=f"under '{second.strip('#=: ')}'"):
        problems(first, *table, second, *table, name="x.log")


@pytest.mark.parametrize("table", [GEMM, SMALL, ("matmul-performance-fp16:", *TRITON)])
@pytest.mark.parametrize(
    ("first", "second"), [("", ""), ("After", ""), ("== Run 1 of 2 ==", "== Run 2 of 2 ==")]
)
def test_repeats_stay_repeats(first, second, table):
    (result,) = results_of("x.log", first, *table, second, *table, **FLAGS)
    assert len(result.samples_us) == 2


@pytest.mark.parametrize(
    ("remark", "time_us"),
    [(": (Time in us)", 25.125), (" (ms):", 25125), (": GFLOP/s, higher is better", 10684)],
)
def test_a_unit_after_a_reports_title_is_read(remark, time_us):
    (result,) = results_of("x.log", f"matmul-performance-fp16{remark}", *TRITON, **FLAGS)
    assert result.time_us == pytest.approx(time_us, 1e-4)


def test_other_words_after_a_reports_title_are_read_or_refused():
    assert dtypes("matmul-performance: (bf16)", *TRITON) == ["bf16"]
    for title in ("matmul-performance", "bench_gemm_a16w16"):
        with pytest.raises(InputError, match="may change what was measured: sparse"):
            dtypes(f"{title}: (sparse)", *TRITON)


def test_a_log_too_fast_for_the_default_type_is_asked_about():
    lines = ROCBLAS, "N,N,4096,4096,4096,1,4096,0,4096,4096,458130,300"
    with pytest.raises(InputError, match=r"458\.1 TFLOP/s.*--dtype"):
        dtypes(*lines)
    assert dtypes(*lines, dtype="bf16") == ["bf16"]
    assert dtypes(*SMALL) == ["f32"]


def test_a_log_with_no_gemm_holds_no_results():
    header = "transA,M,N,alpha,lda,incx,beta,incy,rocblas-Gflops,rocblas-GB/s,us"
    with pytest.raises(UnknownFormatError, match="other functions"):
        problems(header, "N,64,64,1,64,1,0,1,1.5,3.1,5.5")


@pytest.mark.parametrize(
    "table",
    [PRINTED, ("fused-attention-batch2-head4-d32:", "  N_CTX  Triton (TFLOPS)", "0  64.0  0.5")],
)
def test_a_pass_that_is_only_mentioned_is_asked_about(table):
    with pytest.raises(InputError, match="Line 1 mentions the backward pass"):
        problems("Here is the new backward kernel.", "", "Test:", *table)
    assert problems("This is backward compatible.", "", "Test:", *table)


@pytest.mark.parametrize(("word", "dtype"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_a_reports_title_may_spell_the_type_as_torch_does(word, dtype):
    assert dtypes(f"{word}-matmul-performance:", *TRITON) == [dtype]


def test_a_title_gives_sizes_that_no_column_does():
    table = "| M | Time (us) |", "|---|---|", "| 8 | 5.5 |"
    found = problems("## batch=4", "### N=512, K=4,096", *table, "### N=64, K=32", *table)
    assert found == ["gemm-b4-8x512x4096-nn-f16-f32-f16", "gemm-b4-8x64x32-nn-f16-f32-f16"]
    assert problems("From M=1 up", *GEMM) == ["gemm-64x32x16-nn-f16-f32-f16"]
    assert sheet_of("x.md", "N=1k, K=32", *table, **FLAGS).refused
