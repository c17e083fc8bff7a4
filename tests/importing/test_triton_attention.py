"""perf_report's tables of attention: Triton's tutorial, flash-attention.py and bench_mha.py."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError, UnknownFormatError
from kernwatch.ops import kernel_of
from printing import printed
from reading import results_of, sheet_of

SIZES, SHAPE = "BATCH,HQ,HK,N_CTX_Q,N_CTX_K", "2.0,20.0,10.0,2000.0,5000.0"
STEM = "attention-b2-h20x10-s2000x5000-d125x125"
REPORT = "fused-attention-fwd-d125-layoutbhsd"
# At 400 TFLOP/s: all pairs, and those under a causal mask.
ALL_US, MASKED_US = 500, 400.05
TUTORIAL = "fused-attention-batch2-head25-d100"
SQUARE = "b2-h25x25-s4000x4000-d100x100"
COLUMNS = f"model,{SIZES},D_HEAD,D_HEAD_V,causal,function,dtype,impl,fused,window_left,window_right"


def timed(name, *lines, **hints):
    results = results_of(name, *lines, **{"device": "MI300X"} | hints)
    return {str(kernel_of(r)): r.time_us and round(r.time_us, 2) for r in results}


@pytest.mark.parametrize(
    ("column", "value", "hints", "kernel", "time_us"),
    [
        ("TFLOPS", 400, {}, "f16 on triton", ALL_US),
        ("TFLOPS (ms)", 400, {"dtype": "bf16"}, "bf16 on triton", ALL_US),
        ("TFLOPS", 400, {"causal": True}, "causal-f16 on triton", ALL_US / 2),
        ("triton", 400, {"causal": True}, "causal-f16 on triton", MASKED_US),
        ("torch (TFLOPS)", 400, {}, "f16 on torch", ALL_US),
        ("Time (ms)", 0.25, {"unit": "tflops"}, "f16 on triton", 250),
        ("Time (ms) (ms)", 0.25, {"backend": "mine"}, "f16 on mine", 250),
        ("triton (ms)", 400, {}, "f16 on triton", ALL_US),
        ("triton (ms)", 0.25, {}, "f16 on triton", 250),
        ("triton (Time (ms))", 40, {}, "f16 on triton", 40_000),
        ("triton", 0.42, {}, "f16 on triton", 420),
        ("triton", 14, {"unit": "ms"}, "f16 on triton", 14_000),
        ("triton_new", 400, {}, "f16 on triton_new", ALL_US),
    ],
)
def test_flash_attention(column, value, hints, kernel, time_us):
    wanted = {f"{STEM}-{kernel}": time_us}
    lines = f"{SIZES},{column}", f"{SHAPE},{value:f}"
    assert timed(f"{REPORT}.csv", *lines, **hints) == wanted
    assert timed("run.log", "Running", *printed(REPORT, *lines), "Done", **hints) == wanted


def test_a_unit_is_asked_for_only_where_both_fit():
    header, large = f"{SIZES},triton", "2,200,200,10000,10000,400.5"
    with pytest.raises(MissingFlagError, match="--unit tflops or --unit ms"):
        timed(f"{REPORT}.csv", header, large)
    assert len(timed(f"{REPORT}.csv", header, large, lenient=True)) == 1
    assert timed(f"{REPORT}.csv", header, large, f"{SHAPE},400.0")[f"{STEM}-f16 on triton"] == 500


@pytest.mark.parametrize(("rate", "is_suspect"), [(400, False), (200, True)])
def test_a_rate_checks_the_time_beside_it(rate, is_suspect):
    lines = f"{SIZES},TFLOPS,Time (ms),TFLOPS-min", f"{SHAPE},{rate},0.25,1.5"
    (result,) = results_of(f"{REPORT}.csv", *lines, causal=True)
    assert (result.time_us, bool(result.suspect)) == (250, is_suspect)


def test_thd_has_the_length_of_all_sequences():
    name, lines = (
        "fused-attention-fwd-d125-layoutthd.csv",
        (f"{SIZES},triton,torch", f"{SHAPE},400.0,50.0"),
    )
    assert all(result.suspect for result in results_of(name, *lines))
    assert not any(result.suspect for result in results_of(name, *lines, equal_seqlens=True))
    assert timed(name, *lines, equal_seqlens=True) == {
        "attention-b2-h20x10-s1000x2500-d125x125-f16 on triton layout=thd": 125,
        "attention-b1-h20x10-s2000x5000-d125x125-f16 on torch layout=thd": 1000,
    }


def test_a_model_run_is_causal_and_packed():
    lines = f"model,{SIZES},D_HEAD,triton,torch", "tiny 1B,1,20,10,2000,5000,125,400.0,90.0"
    log = printed("fused-attention-fwd-layoutbhsd", *lines)
    triton, torch = results_of("a.log", *log, equal_seqlens=True)
    assert triton.problem == "attention-b1-h20x10-s2000x5000-d125x125-causal-f16"
    assert (triton.variant, triton.tags, triton.suspect) == ("layout=thd", ["tiny 1B"], None)
    assert "another problem" in torch.suspect


@pytest.mark.parametrize(
    ("title", "column", "hints", "kernel", "time_us"),
    [
        ("bench_mha", "fwd(TFLOPS)", {"head_dim": 125}, f"{STEM}-f16 on triton", ALL_US),
        ("bench_mha", "BF16-fwd(ms) (ms)", {"head_dim": 125}, f"{STEM}-bf16 on triton", 400_000),
        ("bench_mha", "fwd(GB/s)", {"head_dim": 125}, f"{STEM}-f16 on triton", 225),
        (
            "fused-attention-fwd-D_HEAD-125-layout-thd-fp8-True-causal-True",
            "fwd(TFLOPS)",
            {"equal_seqlens": True, "device": "MI355X", "head_dim": 64},
            f"{STEM}-causal-f8E4M3FN on triton layout=thd",
            MASKED_US,
        ),
        (
            "fused-attention-bwd-D_HEAD-125-layout-bshd-dtype-bf16,fp8-causal-False",
            "fused-bwd(TFLOPS)",
            {"causal": True},
            f"{STEM.replace('n-b', 'n_backward-b')}-bf16 on triton form=fused",
            2.5 * ALL_US,
        ),
    ],
)
def test_bench_mha(title, column, hints, kernel, time_us):
    log = printed(title, f"{SIZES},{column}", f"{SHAPE},400.0")
    assert timed("a.log", *log, **hints) == {kernel: time_us}


def test_bench_mhas_torch_column_is_suspect():
    lines = f"{SIZES},D_HEAD,Triton(TFLOPS),Torch(TFLOPS)", f"{SHAPE},64,400.0,401.0"
    results = results_of("a.csv", *lines)
    assert [(r.backend, bool(r.suspect)) for r in results] == [("triton", False), ("torch", True)]


def mha_row(settings, value="400.0"):
    return f"{COLUMNS},TFLOPS", f"m,{SHAPE},150,100,{settings},{value}"


@pytest.mark.parametrize(
    ("settings", "ending", "time_us"),
    [
        ("False,fwd,bf16,default,True,-1,-1", "d150x100-bf16 on triton", ALL_US),
        ("True,fwd,fp8,dao_ai,False,-1,-1", "causal-f8E4M3FNUZ on triton impl=dao_ai", MASKED_US),
        ("True,fwd_kvcache,fp16,default,False,-1,-1", "causal-f16 on triton form=kvcache", ALL_US),
        ("True,bwd,fp16,default,True,-1,-1", "causal-f16 on triton form=fused", 1000.12),
        ("True,fwd,fp16,default,False,99,-1", "causal-f16-window=100 on triton", 10),
        ("False,fwd,fp16,default,False,99,0", "causal-f16-window=100 on triton", 10),
        ("True,fwd,fp16,default,False,4999,0", "causal-f16 on triton", MASKED_US),
        ("False,fwd_varlen,fp16,default,False,-1,-1", "f16 on triton layout=thd", ALL_US),
    ],
)
def test_bench_mhas_columns(settings, ending, time_us):
    (result,) = results_of("a.log", *printed("bench_mha", *mha_row(settings)), device="MI300X")
    assert str(kernel_of(result)).endswith(ending)
    assert result.problem.startswith("attention_backward") == ("bwd" in settings)
    assert result.time_us == pytest.approx(time_us, rel=1e-4)
    assert bool(result.suspect) == ("varlen" in settings)


@pytest.mark.parametrize(
    ("settings", "value", "why"),
    [
        ("True,bwd,fp8,default,False,-1,-1", "9.0", "backward pass in f8"),
        ("True,bwd,bf16,default,False,64,0", "9.0", "with a window"),
        ("False,fwd,bf16,default,False,64,64", "9.0", "past the query"),
        ("False,fwd,bf16,default,False,-1,-1", "0.0", "skips"),
    ],
)
def test_rows_that_are_left_out(settings, value, why):
    sheet = sheet_of("a.csv", *mha_row(settings, value), device="MI300X")
    assert not sheet.rows
    assert why in sheet.omitted[0][1]


def test_a_row_with_no_value_failed_and_a_bad_one_is_refused():
    (result,) = results_of("a.csv", *mha_row("False,fwd,bf16,default,False,-1,-1", "NaN"))
    assert result.status == "run_failed"
    sheet = sheet_of("a.csv", *mha_row("False,sideways,bf16,default,False,-1,-1"))
    assert "sideways" in sheet.refused[0][1]


def test_a_command_above_the_title_is_read():
    log = printed("bench_mha", f"{SIZES},fwd(TFLOPS)", f"{SHAPE},400.0")
    command = (
        "$ python3 op_tests/bench_mha.py -b 2 -d 125 \\",
        "  -causal true --dtype=bf16 | tee a",
    )
    assert timed("a.log", *command, *log) == {f"{STEM}-causal-bf16 on triton": MASKED_US}
    with pytest.raises(InputError, match="flag sink of bench_mha"):
        timed("a.log", "python bench_mha.py -d 125 -sink", *log)
    with pytest.raises(InputError, match="Several commands"):
        timed("a.log", "python bench_mha.py -d 125", "python bench_mha.py -d 64", *log)
    with pytest.raises(MissingFlagError, match="--head-dim"):
        timed("a.log", "python flash-attention.py -d 125", *log)


def test_the_tutorial():
    header = "N_CTX,Triton [FP16] (TFLOPS),Triton [FP8] (TFLOPS),Flash-2 (TFLOPS)"
    lines = header, "4000.0,400.0,800.0,200.0"
    log = [
        *printed(f"{TUTORIAL}-fwd-causal=False-warp_specialize=True", *lines),
        *printed(f"{TUTORIAL}-bwd-causal=True-warp_specialize=False", *lines),
    ]
    assert timed("a.log", *log) == {
        f"attention-{SQUARE}-f16 on triton warp_specialize=1": 800,
        f"attention-{SQUARE}-f8E5M2 on triton warp_specialize=1": 400,
        f"attention-{SQUARE}-f16 on flash_attn": 1600,
        f"attention_backward-{SQUARE}-causal-f16 on triton": 1000,
        f"attention_backward-{SQUARE}-causal-f16 on flash_attn": 2000,
    }


@pytest.mark.parametrize(
    ("ending", "column", "value", "time_us"),
    [
        ("fwd", "Triton", 0.75, 750),
        ("fwd-causal=True", "Triton", 0.75, 750),
        ("fwd-causal=True", "Triton (ms)", 400.0, 400),
        ("fwd-causal=True-dropout=0.0", "Triton [FP16]", 14.0, 11428.57),
    ],
)
def test_the_tutorials_units(ending, column, value, time_us):
    lines = f"N_CTX,{column}", f"4000.0,{value}"
    wanted = {f"attention-{SQUARE}-causal-f16 on triton": time_us}
    assert timed(f"{TUTORIAL}-{ending}.csv", *lines) == wanted


def test_joined_csvs_keep_their_titles():
    lines = "BATCH,H,N_CTX,Triton", "2,25,4000,400.0"
    titles = (f"fused-attention-fwd-d100-causal={mask}" for mask in (False, True))
    assert timed("all.csv", *(line for title in titles for line in (title, *lines))) == {
        f"attention-{SQUARE}-f16 on triton": 800,
        f"attention-{SQUARE}-causal-f16 on triton": 400,
    }


@pytest.mark.parametrize(
    ("log", "why"),
    [
        (printed(f"{TUTORIAL}-fwd-dropout=0.1", "N_CTX,Triton", "64.0,1.0"), "measured: dropout"),
        (printed(f"{TUTORIAL}-fwd", "N_CTX,Triton,Mine", "64.0,1.0,2.0"), "column 'Mine'"),
        (printed(f"{TUTORIAL}-fwd", "N_CTX,Triton,Triton (mask)", "64.0,1.0,2.0"), "mask"),
        (printed(f"{TUTORIAL}-fwd", "N_CTX,Triton", "4000.0,400.0") * 2, "comes twice"),
        (printed(REPORT, f"{SIZES},fused,TFLOPS", f"{SHAPE},True,1.0"), "lacks the column"),
        (printed("", "N_CTX,Triton", "64.0,1.0"), "Put its title back"),
        (printed(REPORT, "BATCH,HQ,...,torch", "2.0,8.0,...,1.0"), "left out columns"),
        (printed(REPORT, f"{SIZES},sink,TFLOPS", f"{SHAPE},True,1.0"), "column 'sink'"),
        (
            printed(REPORT, f"{SIZES},TFLOPS", f"{SHAPE},1.0")
            + printed("bench_mha", f"{SIZES},D_HEAD,fwd(ms)", f"{SHAPE},125,1.0"),
            "kernels of their own",
        ),
    ],
)
def test_what_is_not_understood_is_named(log, why):
    with pytest.raises(InputError, match=why):
        timed("a.log", *log)


def test_a_files_name_may_hold_labels_but_no_other_kernel():
    lines = f"{SIZES},TFLOPS", f"{SHAPE},400.0"
    assert timed(f"{REPORT}-monday (2).csv", *lines) == {f"{STEM}-f16 on triton": ALL_US}
    with pytest.raises(InputError, match="alibi"):
        timed(f"{REPORT}-alibi.csv", *lines)


def test_sizes_alone_are_no_report():
    with pytest.raises(UnknownFormatError):
        timed(f"{REPORT}.csv", SIZES, SHAPE)


@pytest.mark.parametrize(("last", "is_cut"), [("39", True), ("391.2", True), ("391.250000", False)])
def test_a_last_number_that_is_cut_off_is_refused(last, is_cut):
    sheet = sheet_of(f"{REPORT}.csv", f"{SIZES},TFLOPS", f"{SHAPE},400.123456", f"{SHAPE},{last}")
    assert (len(sheet.rows), len(sheet.refused)) == (2 - is_cut, is_cut)
