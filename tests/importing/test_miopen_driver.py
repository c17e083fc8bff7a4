"""Importing MIOpenDriver's output."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.foreign.sheet import UnknownFormatError
from kernwatch.formats.problem_lists import read_problem_list
from kernwatch.formats.problem_lists.miopen import command_problems
from reading import results_of, sheet_of

COMMAND = "MIOpenDriver convfp16 -n 4 -c 32 -H 20 -W 20 -k 64 -y 3 -x 3 -p 1 -q 1 -t 1"
FORWARD = f"{COMMAND} -F 1"
STEM = "4x20x20x32-3x3x64-s1p1-nchw-f16-f16"
FLOPS = 2 * 4 * 32 * 64 * 9 * 400
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/"
PASSES = {"fwd": "Forward", "bwdd": "Backward Data", "bwdw": "Backward Weights"}


def output(name="fwd", ms=0.02, flops=FLOPS, sizes="4, 32, 20, 20, 3, 3, 64,"):
    return [
        f"MIOpen {PASSES[name]} Conv. Algorithm: 5, Solution: 137/ConvSome<2-3>",
        f"GPU Kernel Time {PASSES[name]} Conv. Elapsed: {ms:f} ms (average)",
        "stats: name, n, c, ho, wo, x, y, k, flopCnt, bytesRead, bytesWritten, GFLOPs, GB/s, "
        "timeMs",
        f"stats: {name}-conv3x3u1, {sizes}  {flops}, 9, 9, {flops / ms / 1e6:.0f}, 1, {ms:f}",
    ]


def outcomes(*lines, **hints):
    return [(r.problem, r.status, r.time_us, r.suspect) for r in results_of("x", *lines, **hints)]


def test_each_direction_is_its_own_op_and_other_times_are_not_read():
    assert outcomes(
        f"$ ./bin/{COMMAND} -b 1 $MORE 2>&1 | tee log",
        f"{COMMAND} -b 1 -w 1 -& 3",
        f"{LOGGED}{FORWARD}",
        "Wall-clock Time Forward Conv. Elapsed: 0.9 ms, Auxiliary API calls: 3 ms",
        *output(),
        "GPU Kernel Time Forward Conv. Bias Elapsed: 0.700000 ms",
        *output("bwdd", 0.03),
        *output("bwdw", 0.04),
        "Backward Convolution Bias FAILED: 1 > 0.1",
    ) == [
        (f"conv-{STEM}", "ok", 20, None),
        (f"conv_backward_data-{STEM}", "ok", 30, None),
        (f"conv_backward_weights-{STEM}", "ok", 40, None),
    ]


@pytest.mark.parametrize(
    ("flags", "flops", "is_suspect"),
    [
        ("", FLOPS, False),
        ("-n 8", FLOPS, True),
        ("-g 4", FLOPS // 4, False),
        ("-m trans -u 2 -v 2 -Y 1 -X 1", FLOPS * 4, False),
        ("-m trans -u 2 -v 2 -Y 1 -X 1", FLOPS * 3, True),
        ("-_ 3 -! 7 -@ 3", FLOPS * 3 * 5, False),
        ("-_ 3 -! 7 -@ 3", FLOPS * 3 * 5 * 7, False),
        ("-_ 3 -! 7 -@ 3", FLOPS * 3 * 5 * 2, True),
    ],
)
def test_the_stats_line_checks_the_command(flags, flops, is_suspect):
    sizes = "4, 32, 5, 20, 20, 3, 3, 3, 64" if "-_" in flags else "4, 32, 20, 20, 3, 3, 64,"
    command = f"{FORWARD} {flags}"
    ((problem, _, _, suspect),) = outcomes(command, *output(flops=flops, sizes=sizes))
    assert (problem, bool(suspect)) == (command_problems(command)[0].id, is_suspect)


@pytest.mark.parametrize("is_echoed", [True, False])
def test_a_failed_check_is_wrong_and_keeps_its_time(is_echoed):
    sheet = sheet_of(
        "x",
        f"{COMMAND} -F 6" * is_echoed,
        *(f"{LOGGED}{COMMAND} -F 2 -S 137", *output("bwdd")),
        *(f"{LOGGED}{COMMAND} -F 4 -S 137", *output("bwdw")),
        "Backward Convolution Data FAILED: 0.3 > 0.08",
        "Backward Convolution Weights Verifies OK on GPU reference (0.001 < 0.08)",
    )
    assert [(r.problem.op, r.variant, r.status, r.time_us, r.printed) for r in sheet.rows] == [
        ("conv_backward_data", "default", "wrong", None, 20),
        ("conv_backward_weights", "default", "ok", 20, None),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["RunForwardGPU() FAILED, rc = 0x7", "Forward Convolution FAILED: 1.79769e+308 > 0.08"],
        ["Memory access fault by GPU node-2"],
    ],
)
def test_a_run_that_fails(lines):
    results = outcomes(FORWARD, *lines, f"{COMMAND} -F 2", *output("bwdd"))
    assert [status for _, status, _, _ in results] == ["run_failed", "ok"]


@pytest.mark.parametrize(
    ("lines", "variant"),
    [
        ([f"{FORWARD} -S -1 -s 1"], "default"),
        ([f"{FORWARD} -S 0"], "mode=immediate"),
        ([f"{FORWARD} -S 137"], "solution=137"),
        ([f"{FORWARD} --solution ConvSome"], "solution=137"),
        ([f"MIOPEN_DEBUG_FIND_ONLY_SOLVER=ConvSome ./{FORWARD}", FORWARD], "solution=137"),
        ([f"{FORWARD.replace('fp16', '')} -M 0 --use_hip_graph 1"], "launch=graph+math=tf32"),
    ],
)
def test_only_a_choice_of_the_users_is_a_variant(lines, variant):
    (result,) = results_of("x", *lines, *output())
    assert (result.backend, result.variant, result.clock) == ("miopen", variant, "MIOpenDriver")


def test_other_operators_and_untimed_runs_are_left_out():
    sheet = sheet_of(
        "x",
        "MIOpenDriver bnormfp16 -n 4 -c 32 -t 1",
        "GPU Kernel Min Time Forward Batch Normalization Elapsed: 0.01 ms",
        f"{COMMAND} -F 2 -t 0",
        "Backward Convolution Data Verifies OK on GPU reference (0.001 < 0.08)",
        FORWARD,
        *output(),
    )
    assert (len(sheet.rows), sheet.refused) == (1, [])
    assert ["bnorm" in sheet.omitted[0][1], "-t 1" in sheet.omitted[1][1]] == [True, True]


@pytest.mark.parametrize(
    ("lines", "kept", "why"),
    [
        (output(), 0, "No command"),
        ([FORWARD, *output(), *output(ms=0.5)], 1, "No command"),
        ([FORWARD, *output("bwdw")], 0, "does not run this direction"),
        ([f"{FORWARD} --fused 1", *output()], 0, "--fused"),
        ([FORWARD, output()[1][:-16]], 0, "cut off"),
        ([FORWARD, output()[3][:-2]], 0, "cut off"),
    ],
)
def test_a_time_that_cannot_be_placed_is_refused(lines, kept, why):
    sheet = sheet_of("x", *lines)
    assert len(sheet.rows) == kept
    assert [why in reason for _, reason in sheet.refused] == [True]


def test_runs_that_share_a_log_are_suspect():
    sheet = sheet_of("x", FORWARD, FORWARD.replace("fp16", "bfp16"), *output(), *output())
    assert "mixed" in sheet.rows[0].suspect


@pytest.mark.parametrize(
    "saved",
    [
        lambda line: f"2025-03-04T05:06:07Z [rank0]: \x1b[32m{line}\x1b[0m\r",
        lambda line: line.replace(" -k", " \\\n    -k").replace("MIOpenDriver", "MIOpenDriver:"),
        lambda line: line if "Driver" in line else line.upper().replace(" ", "  "),
        lambda line: line.replace("0.020000", "0,020000"),
        lambda line: "" if "GPU Kernel" in line else line,
        lambda line: "" if "stats" in line else line,
    ],
)
def test_as_people_paste_it(saved):
    lines = map(saved, [FORWARD, *output()])
    assert outcomes("```", *lines, "```") == [(f"conv-{STEM}", "ok", 20, None)]


@pytest.mark.parametrize(("card", "dtype"), [("MI300X", "f8E4M3FNUZ"), ("MI355X", "f8E4M3FN")])
def test_the_banner_names_the_device_which_decides_fp8(card, dtype, tmp_path):
    command = FORWARD.replace("fp16", "fp8")
    banner = f"Host Name: a; GPU Model: 8 x AMD Instinct {card}; AMDGPU Driver: 6"
    sheet = sheet_of("x", command, banner, *output())
    assert (sheet.device, sheet.rows[0].problem.dtype) == (card, dtype)
    (path := tmp_path / "list").write_text(command)
    assert read_problem_list(path).rows[0].any_fp8
    with pytest.raises(InputError, match="split it"):
        sheet_of("x", command, banner, *output(), banner.replace(card, "MI210"))


def test_a_list_of_commands_holds_no_results():
    with pytest.raises(UnknownFormatError):
        sheet_of("x", FORWARD, f"{LOGGED}{FORWARD}")
