"""Importing kernel-benchmark's CSV and JSON, and what its forerunners' files may not hold."""

import json

import pytest

from kernwatch.errors import InputError
from kernwatch.ops import kernel_of
from reading import results_of, sheet_of

END = "mean_microseconds,arithmetic_intensity,tflops,ok"
GEMM = {"M": 64, "N": 32, "K": 128, "transpose": "NT", "dtype": "f16"}
CONV = dict(zip("NHWCPQFS", (2, 7, 7, 8, 3, 3, 4, 1), strict=True))
CONV |= {"OP": "conv_2d_nchw_fchw", "dtype": "f16"}
BSHD = {"B": 2, "H": 8, "H_KV": 2, "N_Q": 1000, "D_KV": 64, "D_Q": 64, "N_KV": 1000, "dtype": "f16"}
ATTENTION = "attention-b2-h8x2-s1000x1000-d64x64"
MXFP4 = "scaled_gemm-64x32x128-mx-f4E2M1FN-f32"


def table(kind, backend, shape, name="x", machine="MI300X", end="12.5,1,,True"):
    return [
        f"index,machine,kernel_type,backend,tag,name,{','.join(shape)},{END}",
        f",{machine},{kind},{backend},t,{name},{','.join(map(str, shape.values()))},{end}",
    ]


def entry(kind, backend, shape, name="x", **others):
    labels = {"machine": "MI300X", "kernelType": kind, "backend": backend, "tag": "t", "name": name}
    numbers = {"tuningConfig": {"BLOCK_M": 64}, "meanMicroseconds": 12.5, "ok": True}
    return labels | {"dims": list(shape), "shape": shape} | numbers | others


@pytest.mark.parametrize(
    ("kind", "backend", "shape", "name", "problem"),
    [
        ("gemm", "torch", GEMM, "x", "gemm-64x32x128-nt-f16-f32-f16"),
        ("gemm", "hipblaslt", GEMM | {"transpose": "NN"}, "x", "gemm-64x32x128-nn-f16-f32-f16"),
        ("gemm", "iree", GEMM | {"transpose": "TN"}, "x", "gemm-64x32x128-tn-f16-f32-f32"),
        ("gemm", "wave_8wave", GEMM | {"dtype": "mxfp4"}, "x", MXFP4),
        ("conv", "iree", CONV, "c_f16xf16xf16_stride1", "conv-2x9x9x8-3x3x4-s1p0-nchw-f16-f16"),
        ("bshd_attention", "wave", BSHD, "x", f"{ATTENTION}-f16"),
        ("bshd_attention", "wave", BSHD | {"causal": False}, "x", f"{ATTENTION}-f16"),
        ("bshd_attention", "wave", BSHD | {"causal": True}, "x", f"{ATTENTION}-causal-f16"),
        ("bshd_attention", "wave", BSHD, "a_causal", f"{ATTENTION}-causal-f16"),
        ("bshd_attention", "wave", BSHD, "a_noncausal", f"{ATTENTION}-f16"),
    ],
)  # fmt: skip
def test_twins_read_alike_whatever_the_files_name(kind, backend, shape, name, problem):
    (result,) = results_of("triton.csv", *table(kind, backend, shape, name))
    (twin,) = results_of("triton.json", json.dumps([entry(kind, backend, shape, name)]))
    assert (str(kernel_of(result)), result.time_us) == (f"{problem} on {backend}", 12.5)
    assert vars(result) == vars(twin)


def test_json_of_several_kinds_with_failures():
    problem = {"b": 2, "hKv": 2, "nQ": 1000, "causal": True, "attributes": {"numSeqs": 2}}
    entries = [
        entry(
            "gemm", "torch", GEMM, ok=False, errorMsg="timed out", problem={"tA": "N", "tB": "T"}
        ),
        entry("bshd_attention", "wave", BSHD, problem=problem),
        entry("extend_attention", "wave", BSHD),
        entry("gemm", "torch", GEMM, problem={"tA": "T", "tB": "T"}),
        entry("batched_gemm", "torch", GEMM),
        7,
    ]
    sheet = sheet_of("x.json", json.dumps(entries))
    failed, causal = sheet.rows
    assert (failed.status, failed.reason, causal.problem.causal) == ("run_failed", "timed out", 1)
    assert [(line, "extend" in why) for line, why in sheet.omitted] == [(3, True)]
    assert sorted(line for line, _ in sheet.refused) == [4, 5, 6]


@pytest.mark.parametrize(("tflops", "is_suspect"), [(40.96, False), (20.48, False), (30, True)])
def test_a_causal_rate_may_count_all_pairs_or_half(tflops, is_suspect):
    lines = table("bshd_attention", "wave", BSHD | {"causal": True}, end=f"100,1,{tflops},True")
    assert bool(results_of("x.csv", *lines)[0].suspect) == is_suspect


def test_the_causal_flag_is_only_for_files_that_may_have_a_mask():
    old = f"{','.join(BSHD)},{END}", f"{','.join(map(str, BSHD.values()))},12.5,1,,True"
    files = table("bshd_attention", "wave", BSHD), old
    assert [sheet_of("wave.csv", *f, causal=True).rows[0].problem.causal for f in files] == [1, 0]


def test_each_machine_is_a_device_and_decides_fp8():
    shape = GEMM | {"dtype": "f8"}
    first, second = (table("gemm", "iree", shape, machine=card) for card in ("MI325X", "mi355x"))
    assert sheet_of("x.csv", *second).device == "MI355X"
    assert [(r.stated.device, r.problem.dtype) for r in sheet_of("x", *first, second[1]).rows] == [
        ("MI325X", "f8E4M3FNUZ"),
        ("MI355X", "f8E4M3FN"),
    ]


@pytest.mark.parametrize("flags", ["tA,tB", "A,B"])
def test_one_devices_fp8_is_not_remembered_for_another(flags):
    lines = f"name,M,N,K,dtype,{flags},{END}", "iree,64,32,16,fp8,N,T,5,1,,True"
    cards = "MI300X", "H100-SXM", "MI300X"
    types = [sheet_of("iree.csv", *lines, device=card).rows[0].problem.dtype for card in cards]
    assert types == ["f8E4M3FNUZ", "f8E4M3FN", "f8E4M3FNUZ"]


def test_a_backend_flag_renames_one_backend_but_does_not_join_two():
    lines = table("gemm", "wave_4wave", GEMM)
    assert sheet_of("x.csv", *lines, backend="wave").rows[0].backend == "wave"
    with pytest.raises(InputError, match="wave_4wave and wave_8wave"):
        sheet_of("x.csv", *lines, table("gemm", "wave_8wave", GEMM)[1], backend="wave")


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        (table("gemm", "iree", GEMM | {"Bias": 1}), "'Bias'"),
        (table("moe", "iree", {"tokens": 8, "experts": 2}), "tokens, experts"),
        ([f"name,M,N,K,dtype,A,B,batch,{END}", "rocblas,8,8,8,fp16,N,T,4,5,1,,True"], "'batch'"),
        ([json.dumps([entry("gemm", "iree", GEMM, problem={"splitK": 2})])], "'split_k'"),
    ],
)
def test_an_unknown_column_is_named(lines, named):
    with pytest.raises(InputError, match=named):
        sheet_of("x", *lines)
