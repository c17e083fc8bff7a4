"""perf_report's tables of GEMMs, and tune_gemm."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import UnknownFormatError
from kernwatch.ops import kernel_of
from printing import printed
from reading import results_of, sheet_of

# 100 µs at 256 TFLOP/s.
SHAPE, SIZE = "2000.0,2500.0,2560.0", "2000x2500x2560"
PLAIN = f"gemm-{SIZE}-nt-bf16-f32-bf16"


def timed(name, *lines, **hints):
    results = results_of(name, *lines, **{"device": "MI300X"} | hints)
    return {str(kernel_of(r)): r.time_us and round(r.time_us, 2) for r in results}


def test_the_tutorial():
    log = [
        *printed("vector-add-performance", "size,Triton,Torch", "4096.0,9.5,9.6"),
        *printed("matmul-performance-fp16", "M,N,K,cuBLAS,Triton", f"{SHAPE},256.0,128.0"),
        *printed("matmul-performance-fp8", "M,N,K,Triton (TFLOPS)", f"{SHAPE},512.0"),
    ]
    assert timed("a.log", *log, device="H100-SXM") == {
        f"gemm-{SIZE}-nn-f16-f32-f16 on cublas": 100,
        f"gemm-{SIZE}-nn-f16-f32-f16 on triton": 200,
        f"gemm-{SIZE}-nt-f8E5M2-f32-f16 on triton": 50,
    }
    assert "vector-add" in sheet_of("a.log", *log).omitted[0][1]


def test_an_old_tutorial_prints_one_size():
    header = "M,Triton,Triton (+ LeakyReLU)"
    log = printed("matmul-performance", header, "1000.0,100.0,90.0")
    assert timed("a.log", *log) == {"gemm-1000x1000x1000-nn-f16-f32-f16 on triton": 20}


@pytest.mark.parametrize(
    ("title", "header"),
    [
        ("softmax-performance", "N,Triton,Torch (native)"),
        ("layer-norm-backward", "N,Triton (GB/s),Torch (GB/s)"),
        ("group-gemm-performance", "N,cuBLAS,Triton"),
    ],
)
def test_other_tutorials_are_named(title, header):
    with pytest.raises(UnknownFormatError, match=title):
        timed("a.log", *printed(title, header, "256.0,1.5,2.5"))


def test_rocms_gemm():
    header = "M,N,K,rocBLAS.Bf16,Triton.Fp8E4,Triton.Int8,Triton.Fp16.Fp8E5"
    log = printed("matmul-performance", header, f"{SHAPE},256.0,512.0,500.0,200.0")
    assert timed("a.log", *log) == {
        f"{PLAIN} on rocblas": 100,
        f"scaled_gemm-{SIZE}-tensor-f8E4M3FNUZ-f8E4M3FNUZ on triton": 50,
    }
    assert sum("left out" in note for note in sheet_of("a", *log, device="MI300X").assumptions) == 2
    assert f"gemm-{SIZE}-nn-bf16-f32-bf16 on rocblas" in timed("a", "./gemm.py -layout nn", *log)


@pytest.mark.parametrize(
    ("title", "problem"),
    [
        ("bench_gemm_a16w16", PLAIN),
        ("GEMM A16W16 Benchmark", PLAIN),
        ("bench_gemm_a8w8", f"scaled_gemm-{SIZE}-row-f8E4M3FN-bf16-bias=1"),
        ("bench_gemm_a8w8_blockscale", f"scaled_gemm-{SIZE}-block-f8E4M3FN-bf16"),
        ("bench_gemm_a8w8_per_token_scale", f"scaled_gemm-{SIZE}-row-f8E4M3FN-bf16"),
        ("GEMM MXFP4 x MXFP4 Benchmark", f"scaled_gemm-{SIZE}-mx-f4E2M1FN-bf16"),
        (
            "bench_gemm_a8wfp4",
            f"scaled_gemm-{SIZE}-row-f8E4M3FN-f16-dtype_b=f4E2M1FN-scaling_b=mx",
        ),
    ],
)
def test_aiters_title_gives_the_types(title, problem):
    lines, wanted = ("M,N,K,TFLOPS", f"{SHAPE},256.0"), {f"{problem} on triton": 100}
    assert timed("a.log", *printed(title, *lines), device="MI355X") == wanted
    assert timed(f"{title}.csv", *lines, device="MI355X") == wanted


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("TFLOPS (Throughput (TFLOPS))", 256),
        ("Time_(ms) (Time (ms))", 0.1),
        ("Bandwidth_(GB/s)", 330.4),
        ("Triton", 256),
        ("Triton", 0.1),
    ],
)
def test_aiters_metrics(column, value):
    log = printed("bench_gemm_a16w16", f"M,N,K,{column}", f"{SHAPE},{value:f}")
    assert timed("a.log", *log) == {f"{PLAIN} on triton": 100}


def test_bare_bandwidths_are_not_taken_for_a_rate():
    rows = (f"{m},4000,9000,tiny,{gbs}" for m, gbs in ((1, 3000.5), (2048, 500.5), (4096, 300.5)))
    with pytest.raises(InputError, match="names no unit"):
        timed("bench_gemm_a16w16.csv", "M,hidden_dim,intermediate_dim,model_name,fc1", *rows)


def test_aiters_batches():
    lines = "batch,M,N,K,TFLOPS", f"4,{SHAPE},256.0"
    assert timed("bench_batched_gemm_a8w8_monday.csv", *lines) == {
        f"scaled_gemm-{SIZE}-row-i8-bf16-bias=1-batch=4 on triton": 400
    }
    assert timed("bench_batched_gemm_bf16.csv", *lines) == {
        f"fused_gemm-{SIZE}-nt-none-bf16-batch=4 on triton": 400
    }


@pytest.mark.parametrize(
    ("above", "fc1", "fc2", "ending"),
    [
        ("", "10000x2560-nt", "2560x5000-nt", "triton"),
        ("Using backend: gluon", "10000x2560-nt", "2560x5000-nt", "gluon"),
        (
            "python bench_gemm_a16w16.py --model all -tp 2 -no-glu --layout TT --persistent",
            *("2500x2560-nn", "2560x2500-nn", "triton persistent=1"),
        ),
        ("python bench_gemm_a8w8.py -tp 2", "10000x2560-nt", "2560x5000-nt", "triton"),
    ],
)
def test_aiters_models(above, fc1, fc2, ending):
    lines = "M,hidden_dim,intermediate_dim,model_name,fc1,fc2", "2000,2560,5000,tiny,0.25,0.125"
    assert timed("a.log", above, *printed("bench_gemm_a16w16", *lines)) == {
        f"gemm-2000x{fc1}-bf16-f32-bf16 on {ending}": 250,
        f"gemm-2000x{fc2}-bf16-f32-bf16 on {ending}": 125,
    }


def test_a_size_that_no_op_takes_is_left_out_and_a_bad_one_refused():
    lines = "M,N,K,TFLOPS", "64,64,192,1.0", "64,-64,256,1.0"
    sheet = sheet_of("bench_gemm_a8w8_blockscale.csv", *lines, device="MI300X")
    assert ([line for line, _ in sheet.omitted], [line for line, _ in sheet.refused]) == ([2], [3])


@pytest.mark.parametrize(
    ("title", "header", "why"),
    [
        ("bench_gemm_a16w16_gated", "M,N,K,TFLOPS", "what bench_gemm_a16w16_gated computes"),
        ("bench_moe", "M,N,K,TFLOPS", "what bench_moe computes"),
        ("GEMM Benchmark", "M,N,K,Triton", "what gemm benchmark computes"),
        ("sparse-matmul", "M,N,K,Triton", "measured: sparse"),
        ("matmul-performance", "M,N,split_k,Triton", "column 'split_k'"),
        ("", "M,hidden_dim,intermediate_dim,fc1", "only in its title"),
    ],
)
def test_what_is_not_understood_is_named(title, header, why):
    with pytest.raises(InputError, match=why):
        timed("a.log", *printed(title, header, f"{SHAPE},256.0"))


@pytest.mark.parametrize("name", ["times.csv", "bench_gemm_bf16.csv", "matmul_performance.csv"])
def test_a_table_of_ones_own_is_no_report(name):
    lines = "GEMM benchmark", "M,N,K,Time (ms)", f"{SHAPE},0.1"
    assert sheet_of(name, *lines, backend="mine").format != "triton-perf-report"


def test_tune_gemms_csv():
    lines = "trans,M,N,K,TFLOPS,us", f"TN,{SHAPE},256.00,100.00", f"NT,{SHAPE},256.00,50.00"
    right, misfit = results_of("x.csv", *lines, dtype="bf16")
    assert (str(kernel_of(right)), right.time_us, right.suspect) == (
        f"{PLAIN} on triton",
        100,
        None,
    )
    assert "-tn-" in misfit.problem
    assert misfit.suspect


@pytest.mark.parametrize(("column", "value"), [("us", "100.00"), ("", "")])
def test_tune_gemms_printed_table(column, value):
    log = [
        "Benchmarking gemm with bf16 inputs",
        f"trans     M      N      K    TFLOPS   {column}",
        f"TN     2000   2500   2560    256.00     {value}",
        "correctness:  Correct",
        f"TT     2000   2500   2560    256.00     {value}",
        "correctness:  Incorrect",
    ]
    assert timed("a.log", *log) == {
        f"{PLAIN} on triton": 100,
        f"{PLAIN.replace('nt', 'nn')} on triton": None,
    }
    assert results_of("a.log", *log)[1].status == "wrong"


@pytest.mark.parametrize(
    "text",
    [
        "SIZE: 2000 2500 2560 TN nConfigs: 720 \nTFLOPS: 256.00; time(us): 100.00 \n",
        "SIZE: 2000 2500 2560 TN nConfigs: 720 TFLOPS: 256.00 time(us): 100.00 best_config: BM64",
        "- {'M': 2000, 'N': 2500, 'K': 2560, 'rowMajorA': 'T', 'rowMajorB': 'N', 'kpack': 2}"
        " # TFLOPS: 256.00 time(us): 100.00",
    ],
)
def test_tune_gemms_tuning(text):
    assert timed("a.txt", text, dtype="bf16") == {f"{PLAIN} on triton": 100}
    assert len(sheet_of("a.txt", text, "SIZE: 8 8 8 TN nConfigs: 720").refused) == 1
