import json

import pytest
from tests.reading import results_of, sheet_of

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import MissingFlagError

SIZES = "(640, 1280, 896)"
FLOPS = 2 * 640 * 1280 * 896
ID = "gemm-640x1280x896-nt-f16-f32-f16"
HEADER = (
    *("(M, N, K)", "aten_matmul-latency", "aten_matmul-tflops", "tlx_matmul-speedup"),
    *("tlx_matmul-latency", "tlx_matmul-accuracy"),
)
ROW = (SIZES, "0.012500 (±1.50%)", f"{FLOPS / 12.5e6:g}", "0.5", "0.025000 (±0.75%)", "1")
MEAN = ("average", "", "117.4", "0.5", "", "1")
HEADS = "(Batch, Heads, SeqLen, SeqLen_KV, Dhead)"
DENSE = 4 * 2 * 6 * 768 * 768 * 64


def printed(*rows):
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = (zip(row, widths, strict=True) for row in (rows[0], rule, *rows[1:]))
    return [*("  ".join(cell.rjust(width) for cell, width in line).rstrip() for line in lines), ""]


def collapsed(*rows):
    return [" ".join(line.split()) for line in printed(*rows)]


LAYOUTS = [
    printed,
    collapsed,
    lambda *rows: [f"2031-05-06T07:08:09Z {line}" for line in printed(*rows)],
    lambda *rows: [f"(base) INFO: {line}" for line in printed(*rows)],
    lambda *rows: "\n".join(printed(*rows)).lstrip().split("\n"),
    lambda *rows: [*(";".join(row) for row in rows), ""],
    lambda *rows: [*("\t".join(row) for row in rows), ""],
    lambda *rows: [*(";".join((*row[1:], row[0])) for row in rows), ""],
    lambda *rows: [*(";".join(row).replace(".", ",").upper() for row in rows), ""],
    lambda *rows: [*(",".join(f'"{cell}"' for cell in row) for row in rows), ""],
    lambda *rows: [*(f"| {' | '.join(row)} |" for row in rows), ""],
]


def one(kernel, *above, label="(M, N, K)", sizes=SIZES, name="run.log", tflops=None, **hints):
    rows = [(label, f"{kernel}-latency"), (sizes, "0.125")]
    if tflops:
        rows = [(*rows[0], f"{kernel}-tflops"), (*rows[1], f"{tflops:g}")]
    (result,) = results_of(name, *above, *printed(*rows), device="H100-SXM", **hints)
    assert (result.time_us, result.suspect) == (125, None)
    return result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_each_kernels_time(layout):
    results = results_of("run.log", "Some title", *layout(HEADER, ROW, MEAN))
    assert [(r.problem, r.backend, r.variant, r.time_us, r.suspect) for r in results] == [
        (ID, "torch", "default", 12.5, None),
        (ID, "triton", "kernel=tlx_matmul", 25, None),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("CUDA OOM", "", "", ROW[4], ""), [("run_failed", None), ("ok", 25)]),
        ((*ROW[1:3], "not supported", "", ""), [("ok", 12.5), ("unsupported", None)]),
        ((*ROW[1:5], "0"), [("ok", 12.5), ("wrong", 25)]),
    ],
)
def test_failures(layout, cells, expected):
    rows = sheet_of("run.log", *layout(HEADER, (SIZES, *cells))).rows
    assert [(row.status, row.time_us or row.printed) for row in rows] == expected


def test_a_rate_gives_the_time_or_checks_it():
    (row,) = sheet_of("run.log", *printed((HEADER[0], HEADER[2]), (SIZES, "100"))).rows
    assert (row.time_us, row.printed) == (pytest.approx(FLOPS / 1e8), 100)
    assert results_of("run.log", *printed(HEADER[:3], (*ROW[:2], "100")))[0].suspect


@pytest.mark.parametrize(
    ("kernel", "command", "problem"),
    [
        ("aten_matmul", "gemm --precision bf16 --layout=nt", "gemm-{}-tn-bf16-f32-bf16"),
        ("aten_matmul", "gemm --m 640 --bias 1280", "fused_gemm-{}-nt-none-f16"),
        ("aten_addmm", "", "fused_gemm-{}-nn-none-f16"),
        ("pt2_triton_matmul", "addmm --col-major", "fused_gemm-{}-nt-none-f16"),
        ("torch_fp8_gemm", "", "scaled_gemm-{}-tensor-f8E4M3FN-f16"),
        ("a", "fp8_gemm --scaling-pair RowWise,RowWise", "scaled_gemm-{}-row-f8E4M3FN-bf16"),
        ("_triton", "fp8_gemm_rowwise", "scaled_gemm-{}-row-f8E4M3FN-bf16"),
    ],
)
def test_the_command_or_the_kernels_name_the_problem(kernel, command, problem):
    above = f"$ python run.py --op {command}" if command else ""
    assert one(kernel, above).problem == problem.format("640x1280x896")


def test_a_command_is_also_for_a_next_table_of_the_same_columns():
    table, other = printed(HEADER[:2], ROW[:2]), printed(HEADER[:3], ROW[:3])
    rows = sheet_of("run.log", "python run.py --op gemm --cudagraph", *table, *table, *other).rows
    assert [row.variant for row in rows] == ["cudagraph=1", "cudagraph=1", "default"]


def test_a_run_configs_name_stands_in_for_the_command():
    above = "TRITONBENCH_RUN_CONFIG=configs/fp8_gemm_rowwise_1.yaml python run.py"
    assert "-row-" in one("pt2_fp8_gemm", above, label="x_val").problem


def test_the_log_between_two_tables_is_skipped():
    table = printed(HEADER[:2], ROW[:2])
    log = (
        "WARNING: Running input ID 0:",
        "(M, N, K)",
        "---------",
        SIZES,
        f"Tuning {SIZES} took 2s",
    )
    (result,) = results_of("run.log", *table, *log, "Warning: no backward kernel", *table)
    assert result.samples_us == [12.5, 12.5]


def test_the_type_may_come_from_the_name_or_the_flag():
    assert "bf16" in one("aten_matmul", name="gemm_bf16.log").problem
    assert "bf16" in one("aten_matmul", dtype="bf16").problem


def test_a_table_that_several_operators_print_is_asked_about():
    with pytest.raises(MissingFlagError, match="--op"):
        one("_triton")
    assert "-row-" in one("_triton", name="op_fp8_gemm_rowwise_a1.csv").problem


def test_an_unknown_flag_or_column_is_refused():
    with pytest.raises(InputError, match="--sparse"):
        one("aten_matmul", "python run.py --op gemm --sparse")
    with pytest.raises(InputError, match="layout"):
        sheet_of("run.log", *printed((*HEADER, "layout"), (*ROW, "nn")))
    with pytest.raises(InputError, match="layout"):
        sheet_of("run.csv", ";".join(("layout", *HEADER)), ";".join(("nn", *ROW)))


@pytest.mark.parametrize("command", ["gemm --bwd", "fp8_gemm_blockwise", "gemm --precision amp"])
def test_omitted(command):
    sheet = sheet_of("run.log", f"python run.py --op {command}", *printed(HEADER, ROW, MEAN))
    assert (sheet.rows, len(sheet.omitted), sheet.summaries) == ([], 1, 1)


@pytest.mark.parametrize(
    ("given", "op", "mask"),
    [
        ({}, "attention", ""),
        ({"causal": True}, "attention", "-causal"),
        ({"name": "bwd_causal.log"}, "attention_backward", "-causal"),
        ({"tflops": DENSE / 125e6}, "attention", ""),
        ({"tflops": DENSE / 2 / 125e6}, "attention", "-causal"),
        ({"tflops": DENSE * 2.5 / 125e6}, "attention_backward", ""),
    ],
)
def test_attentions_pass_and_mask(given, op, mask):
    result = one("flash_v3", label=HEADS, sizes="(2, 6, 768, 768, 64)", **given)
    assert result.problem == f"{op}-b2-h6x6-s768x768-d64x64{mask}-bf16"
    assert (result.backend, result.variant) == ("flash_attn", "kernel=flash_v3")


def test_a_mask_after_the_sizes_and_a_version_after_the_kernel():
    label = HEADS.replace("Heads", "Heads, Heads_KV")
    result = one("cudnn-91002", label=label, sizes="(2, 6, 3, 768, 768, 64) Local 127,0")
    assert result.problem == "attention-b2-h6x3-s768x768-d64x64-causal-bf16-window=128"
    assert (result.backend, result.variant) == ("cudnn", "default")


def test_a_pass_after_the_sizes():
    result = one("sdpa", label=HEADS, sizes="(2, 6, 768, 768, 64) Causal bwd")
    assert result.problem == "attention_backward-b2-h6x6-s768x768-d64x64-causal-bf16"
    sheet = sheet_of("run.log", *printed(HEADER[:2], (f"{SIZES} sparse", "0.125")))
    assert "sparse" in sheet.refused[0][1]


def test_a_cut_line_gives_no_wrong_time():
    text = "\n".join(printed(HEADER[:2], (SIZES, "0.0123456"))).rstrip()
    for end in range(len(text) - 12, len(text) + 1):
        rows = sheet_of("run.log", text[:end]).rows
        assert [row.time_us for row in rows] in ([], [pytest.approx(12.3456, rel=1e-3)])
    assert rows


def test_json():
    metrics = {
        f"tritonbench_bf16_gemm_fwd[x_{SIZES}-aten_matmul]_latency": "0.0125",
        "tritonbench_bf16_gemm_fwd[x_average-aten_matmul]_latency": 0.0125,
        "tritonbench_bf16_gemm_fwd[aten_matmul]-latency-avg": 0.0125,
        "tritonbench_softmax_fwd[x_256-triton_softmax]_latency": 0.004,
    }
    sheet = sheet_of("a.json", json.dumps({"env": {"device": "NVIDIA L4"}, "metrics": metrics}))
    assert [(r.problem.id, r.time_us) for r in sheet.rows] == [(ID.replace("f16", "bf16"), 12.5)]
    assert (sheet.stated.device, len(sheet.omitted)) == ("NVIDIA L4", 1)
