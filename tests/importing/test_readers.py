"""Each tool's file gives the right problem, backend, variant and time."""

# ruff: noqa: E501
# A row of another tool's file stands on one line, with what it must give.

import json

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import backend_in
from kernwatch.formats.foreign.checks import checked
from kernwatch.formats.foreign.devices import usual_device
from kernwatch.formats.foreign.labels import commit_in, night_in
from kernwatch.ops import kernel_of
from reading import results_of, sheet_of

END = "mean_microseconds,arithmetic_intensity,tflops,ok"
GEMM = "gemm-64x32x16-nt-f16-f32-f16"


@pytest.mark.parametrize(
    ("name", "columns", "cells", "kernel"),
    [
        ("iree_gemm.csv", "M,N,K,dtype,tA,tB", "x,64,32,16,f16,N,T", f"{GEMM} on iree"),
        ("gemm_wave.csv", "M,N,K,dtype,tA,tB", "x,64,32,16,fp16,T,N", "gemm-64x32x16-tn-f16-f32-f16 on wave"),
        ("iree_gemm.csv", "M,N,K,dtype,tA,tB", "gemm_64_32_16_f16_f16,64,32,16,f16,N,N", "gemm-64x32x16-nn-f16-f16-f16 on iree"),
        ("iree_gemm.csv", "M,N,K,dtype,tA,tB", "gemm_64_32_16_i8_i32_tB,64,32,16,i8,N,T", "gemm-64x32x16-nt-i8-i32-i8 on iree"),
        ("iree_gemm_tk.csv", "M,N,K,dtype,tA,tB", "x,64,32,16,f16,N,T", "gemm-64x32x16-nt-f16-f32-f32 on wave"),
        ("iree_gemm_raw_accumulators.csv", "M,N,K,dtype,tA,tB", "x,64,32,16,bf16,N,T", "gemm-64x32x16-nt-bf16-f32-f32 on iree"),
        ("gemm_iree.csv", "M,N,K,dtype,tA,tB,runtime_dim", "x,-9223372036854775808,32,16,f16,N,T,D=64", f"{GEMM} on iree dynamic=m"),
        ("gemm_iree.csv", "M,N,K,dtype,tA,tB,runtime_dim", "x,-9.22337E+18,32,16,f16,N,T,D=64", f"{GEMM} on iree dynamic=m"),
        ("iree_conv.csv", "B,H,W,C,P,Q,F,S,input_dtype,output_dtype", "conv_2d_nchw_fchw_1,2,14,7,8,3,1,4,2,f32,f32", "conv-2x30x14x8-3x1x4-s2p0-nchw-f32-f32 on iree"),
        ("iree_conv.csv", "B,H,W,C,P,Q,F,S,dtype,output_dtype", "conv_2d_nhwc_hwcf_q_1,1,7,7,8,3,3,4,1,i8,i32", "conv-1x9x9x8-3x3x4-s1p0-nhwc-i8-i32 on iree"),
        ("triton_attention.csv", "B,M,N,K1,K2,dtype", "x,6,100,32,64,200,f8E4M3FNUZ", "attention-b6-h1x1-s100x200-d64x32-f8E4M3FNUZ on triton"),
        ("attention_wavegqa.csv", "B,H,H_KV,N_Q,D_KV,D_Q,N_KV,dtype", "x,2,8,1,100,32,64,200,f16", "attention-b2-h8x1-s100x200-d64x32-f16 on wave"),
        ("any.csv", "M,N,K,dtype,A,B", "rocblas,32,64,16,fp16,T,N", f"{GEMM} on rocblas"),
        ("any.csv", "M,N,K,dtype,A,B", "iree,32,64,16,fp16,T,N", "gemm-32x64x16-tn-f16-f32-f16 on iree"),
        ("any.csv", "M,N,K,dtype,A,B", "iree,64,32,16,fp16,T,T", f"{GEMM} on iree"),
        ("torch_llama.csv", "BATCH,NH,SEQ_Q,SEQ_KV,D_HEAD,dtype", "sharkfa,1,4,100,200,64,fp16", "attention-b1-h4x4-s100x200-d64x64-f16 on torch"),
    ],
)  # fmt: skip
def test_nightly_rows_map_to_kernels(name, columns, cells, kernel):
    (result,) = results_of(name, f"index,tag,name,{columns},{END}", f"0,t,{cells},12.5,1,,True")
    assert (str(kernel_of(result)), result.time_us, result.tags) == (kernel, 12.5, ["t"])


def test_a_backend_flag_renames_but_does_not_change_the_layout():
    lines = f"name,M,N,K,dtype,A,B,{END}", "rocblas,32,64,16,fp16,T,N,5,1,,True"
    (result,) = results_of("x.csv", *lines, backend="iree")
    assert str(kernel_of(result)) == f"{GEMM} on iree"


@pytest.mark.parametrize(
    ("end", "status", "doubt"),
    [
        ("1000,1,2.0,True", "ok", None),
        ("1000,1,2.019,True", "ok", None),
        ("1000,1,2.021,True", "ok", "says 2.021 TFLOP/s"),
        ("1000,1,nan,True", "ok", "says nan"),
        ("1e9,1,0.0000,True", "ok", None),
        ("1,1,2000,True", "ok", "above MI300X's peak"),
        *((f"{time},1,0,True", "invalid", None) for time in ("0", "-3", "nan", "inf", "")),
        ("0,0,0,False", "run_failed", None),
    ],
)
def test_bad_numbers_are_doubted(end, status, doubt):
    (result,) = results_of("iree.csv", f"M,N,K,dtype,tA,tB,{END}", f"1000,1000,1000,f16,N,T,{end}")
    assert result.status == status
    assert (result.time_us is None) == (status != "ok")
    assert doubt in result.suspect if doubt else result.suspect is None


def test_repeats_make_one_result_of_the_sound_ones():
    ends = {"a": "100,1,20,True", "b": "400,1,5,True", "c": "200,1,10,True", "d": "9,1,1,True"}
    rows = [f"{tag},1000,1000,1000,f16,N,T,{end}" for tag, end in ends.items()]
    (result,) = results_of("iree.csv", f"tag,M,N,K,dtype,tA,tB,{END}", *rows)
    assert (result.time_us, result.samples_us, result.suspect) == (200, [100, 400, 200], None)
    assert result.tags == list("abcd")
    assert "1 of 4 repeats" in result.note


PROFILER = (
    "Provider,op_kind,Operation,bytes,flops,batch_count,m,n,k,lhs,rhs,result,split_k_mode,"
    "split_k_slices,Tile config,Core class,Instruction class,Verification,Runtime(ms),GFLOPs"
)
PROFILED = [
    "matmul,x,1,1,1,64,32,16,f16t,f16n,f32t,N/A,N/A,128x128_32x5,tensorcore,mmasync,SUCCESS,0.5,0.13",
    "matmul_splitk,x,1,1,1,64,32,16,f16t,f16t,f16t,parallel,4,Default,Default,Default,Not verified,,Not run",
    "batch_matmul,x,1,1,3,64,32,16,f32t,f32t,f32n,N/A,N/A,Default,Default,Default,FAILED,0.5,0.39",
]  # fmt: skip


@pytest.mark.parametrize("header", [[f"night,{PROFILER}"], []])
def test_dispatch_profiler(header):
    results = results_of("x.csv", *header, *(f"monday,IREE Codegen,{row}" for row in PROFILED))
    assert [(str(kernel_of(r)), r.status, r.time_us, r.suspect) for r in results] == [
        ("gemm-64x32x16-nt-f16-f32-f32 on iree stages=5+tile=128x128x32", "ok", 500, None),
        ("gemm-64x32x16-nn-f16-f16-f16 on iree split_k=4", "built", None, None),
        ("gemm-b3-32x64x16-tt-f32-f32-f32 on iree", "wrong", None, None),
    ]
    assert results[0].tags == ["monday"]


def entry(time, **others):
    name = "BM_main/process_time/real_time"
    return {"name": name, "run_name": name, "real_time": time, "time_unit": "ms"} | others


SUMS = [entry(9, run_type="aggregate", aggregate_name=name) for name in ("mean", "median", "cv")]


@pytest.mark.parametrize(
    ("text", "status", "time_us"),
    [
        (json.dumps({"benchmarks": [entry(1), entry(2e6, time_unit="ns"), entry(7), *SUMS]}), "ok", 2000),
        (json.dumps({"benchmarks": SUMS}), "ok", 9000),
        (json.dumps({"benchmarks": [entry(0, error_occurred=True)]}), "run_failed", None),
        (json.dumps([["BM_main/process_time/real_time", "0.25 ms", "1 ms", "3", {}]]), "ok", 250),
        ("Run on\nBM_f/process_time/real_time  0.25 ms  1 ms 3\nBM_f/process_time/real_time_cv 1 % 2 %", "ok", 250),
    ],
)  # fmt: skip
def test_iree_benchmark_module(text, status, time_us):
    (result,) = results_of(f"{GEMM}.json", text)
    assert (result.problem, result.status, result.time_us) == (GEMM, status, time_us)


def test_rocblas_bench_takes_types_from_each_command():
    names = "transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us"
    values = "T,N,32,64,16,1,16,0,16,32, 6.5536, 1e+01"
    sheet = sheet_of(
        "bench.log",
        "+ rocblas-bench -f gemm -r h -m 32",
        "Device ID 0 : AMD Instinct MI300X gfx942:sramecc+:xnack-",
        "with 206.1 GB memory, max. SCLK 2100 MHz",
        *(names, values),
        "+ rocblas-bench -f gemm_ex --a_type bf16_r --d_type f32_r --compute_type f32_r",
        *(names, values, names),
    )
    assert [(row.problem.id, row.time_us, checked(row, "").suspect) for row in sheet.rows] == [
        ("gemm-64x32x16-nt-f16-f16-f16", 10, None),
        ("gemm-64x32x16-nt-bf16-f32-f32", 10, None),
    ]
    assert sheet.stated.device == "AMD Instinct MI300X"
    assert [line for line, _ in sheet.refused] == [9]


@pytest.mark.parametrize(("device", "fp8"), [("MI300X", "f8E4M3FNUZ"), ("MI355X", "f8E4M3FN")])
def test_hipblaslt_bench_solutions_are_variants(device, fp8):
    names = "transA,transB,batch_count,m,n,k,a_type,b_type,d_type,hipblaslt-Gflops,us,atol"
    values = "    T,N,2,32,64,16,f8_r,f8_r,bf16_r,"
    results = results_of(
        "bench.log",
        *(f"[0]:{names}", f"{values}13.1,10,1e-5", "    --Solution index: 12"),
        *(f"[1]:{names}", f"{values}26.2,5,1e-5", f"[2]:{names}", f"{values}65.5,2,failed"),
        *("Winner: ", f"[1]:{names}", f"{values}26.2,5,1e-5"),
        device=device,
    )
    assert {r.problem for r in results} == {f"gemm-b2-64x32x16-nt-{fp8}-f32-bf16"}
    assert [(r.variant, r.status, r.time_us, r.samples_us) for r in results] == [
        ("default", "ok", 10, []),
        ("solution=1", "ok", 5, []),
        ("solution=2", "wrong", None, []),
    ]


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        (f"M,N,K,dtype,tA,tB,{END}\n1,1,1,f16,N,N,1,1,,True", "--backend"),
        ("BATCH,HQ,HK,N_CTX_Q,N_CTX_K,TFLOPS\n2,8,4,1000,500,2.0", "--head-dim"),
        (json.dumps({"benchmarks": [entry(1)]}), "--problem"),
        ("m,n,k,time_us\n1,1,1,5", "--backend"),
    ],
)
def test_what_is_unknown_is_asked_for_by_name(text, flag):
    with pytest.raises(InputError, match=flag):
        sheet_of("results.txt", text)


def test_a_plain_table_says_which_columns_it_does_not_read():
    sheet = sheet_of("iree.csv", "m,n,k,host,time_us", "1,1,1,lab3,5")
    assert "These columns are not read: host." in sheet.assumptions


def test_names():
    assert usual_device("AMD Instinct MI300X OAM") == usual_device("mi300x") == "MI300X"
    assert usual_device("NVIDIA H100 80GB HBM3") == "H100-SXM"
    assert usual_device("MI300X CPX/NPS4 38/304CU") == "MI300X CPX/NPS4 38/304CU"
    assert backend_in("network.csv") is None
    assert commit_in("results_ref@709e3fdbf.csv") == "709e3fdbf"
    night = night_in("b/2024-10-15.sha_ABCDEF1.timestamp_1728957600/x.csv")
    assert (night.commit, night.date) == ("abcdef1", "2024-10-15T02:00:00Z")
