"""aiter's CSVs, and call counts in kernwatch's own."""

import pytest

from kernwatch.backends import Kernel
from kernwatch.errors import InputError
from kernwatch.ops import parse_problem
from kernwatch.runner.build.pool import why_unsupported

FULL = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n4,8,256"
MOE = (
    "token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,"
    "doweight_stage1\n4,64,32,8,2"
)
BF16, FP4 = "torch.bfloat16", "torch.float4_e2m1fn_x2"


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("x.csv", "m,n,k\n4,8,256", "gemm-4x8x256-nn-f16-f32-f16"),
        ("x.csv", "M,N,K,dtype\n4,8,256,f16", "gemm-4x8x256-nn-f16-f32-f16"),
        ("x.csv", "M,N,K\n# tuned\n4, 8,\t256", "gemm-4x8x256-nt-bf16-f32-bf16"),
        ("x.csv", "B,M,N,K\n3,4,8,256", "gemm-b3-4x8x256-nt-bf16-f32-bf16"),
        ("a8w8.csv", "B,M,N,K\n3,4,8,256", "scaled_gemm-4x8x256-row-i8-bf16-batch=3"),
        ("a8w8_blockscale.csv", "M,N,K\n4,8,256", "scaled_gemm-4x8x256-block-f8E4M3FN-bf16"),
        ("a4w4.csv", "cu_num,M,N,K,us\n304,4,8,256,1.5", "scaled_gemm-4x8x256-mx-f4E2M1FN-bf16"),
        ("x.csv", "M,N,K,q_dtype_w\n4,8,256,torch.int8", "scaled_gemm-4x8x256-row-i8-bf16"),
        ("x.csv", f"{FULL},False,{BF16},torch.float32,False,False", "gemm-4x8x256-nt-bf16-f32-f32"),
        (
            "x.csv",
            f"{FULL},False,{BF16},{BF16},False,True",
            "fused_gemm-4x8x256-nt-none-bf16-bias=0-preshuffled=1",
        ),
        (
            "x.csv",
            f"{FULL},True,torch.float8_e4m3fnuz,{BF16},True,False",
            "scaled_gemm-4x8x256-row-f8E4M3FNUZ-bf16-bias=1",
        ),
        (
            "x.csv",
            f"{MOE},ActivationType.Gelu,{BF16},{BF16},{BF16},QuantType.No,0,0",
            "moe-e8top2-4x64x32-even-bf16-gated=0-activation=gelu",
        ),
        (
            "x.csv",
            f"{MOE},ActivationType.Silu,{BF16},{BF16},{FP4},QuantType.per_1x32,1,1",
            "moe-e8top2-4x64x32-even-bf16-weight_dtype=f4E2M1FN-scaling=mx-weighted_first=1",
        ),
    ],
)
def test_a_row_gives_its_problem(name, text, problem, calls, read):
    assert calls(text, name) == calls(text.encode("utf-16"), name) == {problem: 1}
    assert read(text, name).rows[0].problem == parse_problem(problem)
    assert not read(text, name).counted


def test_an_assumed_type_is_said(read):
    assert "bf16 with B transposed is assumed" in read("M,N,K\n4,8,16").notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("M,N,K\n4,8", "cut short"),
        ("B,M,N,K\n,4,8,16", "b is empty"),
        ("M,N,K\n#REF!,4,8", "m must be a number"),
        ("M,N,K\n4,0,8", "n must be at least 1"),
        (f"{FULL},2,{BF16},{BF16},False,False", "bias must be True or False"),
        ("m,n,k,calls\n4,8,16,0", "calls must be at least 1"),
        ("m,n,k,calls\n4,8,16,1.5", "calls must be a whole number"),
    ],
)
def test_a_bad_row_stops_the_list(text, words, read):
    with pytest.raises(InputError, match=f"line 2: .*{words}"):
        read(text)


def test_a_column_of_calls_makes_a_list_counted(read):
    listed = read('m,n,k,family,calls\n4,8,16,gemm,"1,200"\n4,8,32,gemm,\n')
    assert ([row.calls for row in listed.rows], listed.counted) == ([1200, 1], True)
    assert listed.notes == ("calls is empty in 1 of the rows; 1 is assumed.",)


@pytest.mark.parametrize(
    "problem",
    [
        "scaled_gemm-16x16x256-row-f8E4M3FN-bf16-batch=3",
        "scaled_gemm-16x16x256-row-f8E4M3FN-bf16-trans_b=0",
        "scaled_gemm-16x16x256-row-f8E4M3FN-f8E4M3FN",
        "fused_gemm-4x8x256-nt-none-bf16-preshuffled=1",
        "fused_gemm-4x8x256-nt-none-f8E4M3FN",
        "grouped_gemm-e2-8x8x8-even-bf16-split=k",
        "moe-e8top2-4x64x32-even-bf16-activation=swiglu",
        "moe-e8top2-4x64x32-even-bf16-weight_dtype=i4",
    ],
)
@pytest.mark.parametrize("backend", ["torch", "iree", "triton"])
def test_no_backend_times_what_is_only_listed(problem, backend):
    assert why_unsupported(Kernel(parse_problem(problem), backend), "sm_90")


def test_counts_added_to_aiters_file_leave_its_problems(calls, read):
    (problem,) = calls("M,N,K\n16,32,64\n")
    assert calls(text := "M,N,K,calls\n16,32,64,80\n") == {problem: 80} and read(text).counted
    assert calls(text.lower()) == {"gemm-16x32x64-nn-f16-f32-f16": 80}
