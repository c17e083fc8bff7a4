"""A file that was misread before is never stored in two readings."""

from dataclasses import replace

import pytest

from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import result, run, sha

pytestmark = pytest.mark.usefixtures("lazy_alerts")

HEADER = "backend,M,N,K,tA,tB,dtype,mean_microseconds,ok\n"
WAVE = (
    HEADER + "wave_4wave,512,256,128,N,T,f16,12.345,True\nwave_4wave,64,256,128,N,T,f16,6.789,True"
)
LARGE, SMALL = (f"gemm-{m}x256x128-nt-f16-f32-f16" for m in (512, 64))
REPORT = """fused-attention-fwd-layout-bshd-dtype-fp16-causal-True:
   BATCH  HQ  HK  N_CTX_Q  N_CTX_K  D_HEAD  Triton(TFLOPS)
0      2  16  16     4096     4096     128      312.345678
"""
ATTENTION = "attention-b2-h16x16-s4096x4096-d128x128"
ROCBLAS = """rocblas-bench -f gemm -r f32_r --transposeA N --transposeB N -m 512 -n 512 -k 512 -v 1
transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,rocblas-Gflops,us,CPU-Gflops,CPU-us,norm_error_1
N,N,512,512,512,1,512,0,512,512, 11465.5, 23.4125,80,3355,0.91
"""
# Each file, with what the first release made of it and what it holds.
MISREAD = {
    "backend": (
        ("gemm_wave.csv", WAVE, "MI300X"),
        [(LARGE, "wave", 12.345), (SMALL, "wave", 6.789)],
        [(LARGE, "wave_4wave", "ok"), (SMALL, "wave_4wave", "ok")],
    ),
    "mask": (
        ("bench_mha.log", REPORT, "MI300X"),
        [(f"{ATTENTION}-f16", "triton_tflops", 4 * 2 * 16 * 4096**2 * 128 / 312.345678e6)],
        [(f"{ATTENTION}-causal-f16", "triton", "ok")],
    ),
    "fp8": (
        ("own.csv", "m,n,k,dtype,backend,time_us\n64,64,64,fp8,own,5", "H100-SXM"),
        [("gemm-64x64x64-nn-f8E4M3FNUZ-f32-f16", "own", 5)],
        [("gemm-64x64x64-nn-f8E4M3FN-f32-f16", "own", "ok")],
    ),
    "check": (
        ("rocblas.log", ROCBLAS, "MI300X"),
        [("gemm-512x512x512-nn-f32-f32-f32", "rocblas", 23.4125)],
        [("gemm-512x512x512-nn-f32-f32-f32", "rocblas", "wrong")],
    ),
}


@pytest.fixture
def earlier(db):
    def store(name, device, results):
        data = run("a", [result(p, time, backend=backend) for p, backend, time in results], 1)
        header = replace(data.run, kind="imported", device=device, origin=name)
        ingest(Store(db), [replace(data, run=header)])
        return "--commit", sha("a"), "--device", device, "--date", header.date

    return store


@pytest.fixture
def visible(cli):
    def read():
        rows = cli("results", "--format", "json").json()
        return sorted((row["problem"], row["backend"], row["status"]) for row in rows)

    return read


@pytest.mark.parametrize(("file", "before", "after"), MISREAD.values(), ids=MISREAD)
def test_it_is_refused_and_then_replaces(file, before, after, cli, write, earlier, visible):
    name, text, device = file
    command = "import", write(name, text), *earlier(name, device, before)
    stored = visible()
    assert "Give --replace" in cli(*command, status=2).err
    assert visible() == stored
    cli(*command, "--replace")
    assert visible() == sorted(after)
    assert cli(*command, "--format", "json").json()[0]["stored"] == 0


def test_a_renamed_file_is_known_by_its_numbers(cli, write, earlier):
    (name, text, device), before, _ = MISREAD["mask"]
    labels = earlier(name, device, before)
    assert "Give --replace" in cli("import", write("copy.txt", text), *labels, status=2).err


def test_other_flags_are_another_reading_but_another_backend_is_not(load, write, visible):
    file = write("t.csv", "m,n,k,time_us\n8,8,8,5\n16,8,8,6")
    load(file, "--backend", "one")
    load(file, "--backend", "two")
    assert len(visible()) == 4
    (report,) = load(file, "--backend", "one", "--dtype", "bf16", status=2)
    assert "now gives gemm-8x8x8-nn-bf16-f32-bf16 on one (5.00 µs)" in report["error"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("t.csv", "8,8,8,0,f16,6\n8,8,8,1,f16,5"),  # Measured again; the times changed places.
        ("t.csv", "8,8,8,0,f16,5"),
        ("t.csv", "8,8,8,0,f16,5\n8,8,8,1,f16,6\n8,8,8,1,bf16,6"),
        ("t.csv", "32,8,8,0,f16,5\n32,8,8,1,f16,6"),
        ("u.csv", "8,8,8,0,bf16,5\n8,8,8,1,bf16,6"),
    ],
)
def test_other_results_of_the_same_commit_are_stored(name, rows, load, write):
    header = "m,n,k,trans_b,dtype,time_us\n"
    load(write("t.csv", f"{header}8,8,8,0,f16,5\n8,8,8,1,f16,6"), "--backend", "own")
    (report,) = load(write(name, header + rows), "--backend", "own")
    assert report["stored"] + report["known"] == len(rows.splitlines())
