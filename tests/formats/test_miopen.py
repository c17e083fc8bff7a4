"""Reading MIOpenDriver's commands."""

import pytest
import torch
from torch.nn import functional

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists import read_problem_list
from kernwatch.formats.problem_lists.listed import CallTally
from kernwatch.formats.problem_lists.miopen import command_problems

SMALL = "-n 2 -c 8 -H 10 -W 11 -k 12"
STEM = "2x10x11x8-3x3x12"


def ids(command):
    return [problem.id for problem in command_problems(command)]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("MIOpenDriver conv", "100x32x32x3-3x3x32-s1p0-nchw-f32-f32"),
        (f"  7\tconvint8 {SMALL} -t 1 -V 0 -S -1 -b 1", f"{STEM}-s1p0-nchw-i8-i32"),
        (f"convfp8 {SMALL} -g 0", f"{STEM}-s1p0-nchw-f8E4M3FNUZ-f8E4M3FNUZ"),
        (
            f"convbfp16 {SMALL} -I NHWC --fil_layout NHWC -g 4 -p 1 -u 2 -j 2",
            f"{STEM}-s2p1-nhwc-bf16-bf16-layout=nhwc_fhwc-groups=4-stride_w=1-pad_w=0-dilation_w=2"
            "-out_layout=nchw",
        ),
        (f"conv {SMALL} --conv_stride_d 0 --dilation_d 0", f"{STEM}-s1p0-nchw-f32-f32"),
        (f"conv {SMALL} -_ 3 -! 1 -@ 1 -# 2", f"{STEM}-s1p0-nchw-f32-f32"),
        (
            f"conv {SMALL} -_ 3 '-!' 6 -@ 2 -\\# 2 -$ 1 -^ 3",
            f"{STEM}-s1p0-nchw-f32-f32-d_in=6-kd=2-stride_d=2-pad_d=1-dilation_d=3",
        ),
        (f"conv {SMALL} -y 1 -x 1 -l 2 -j 2", "2x10x11x8-1x1x12-s1p0-nchw-f32-f32"),
        (f"conv {SMALL} -u 2 -v 2 -z same", f"{STEM}-s2p0-nchw-f32-f32-pad_w=1"),
        (f"conv {SMALL} -p 2 -q 2 --pad_mode valid", f"{STEM}-s1p0-nchw-f32-f32"),
        (f"conv {SMALL} -l 2 -j 2 -z same", f"{STEM}-s1p0-nchw-f32-f32-dilation=2"),
    ],
)
def test_a_command_gives_its_problem(command, problem):
    assert ids(f"{command} -F 1 2>&1 | tee log") == [f"conv-{problem}"]


@pytest.mark.parametrize(
    ("flags", "notes"), [("--in_d 5", 1), ("--fil_d 5", 1), ("--in_d 1", 0), ("-_ 3 --in_d 5", 0)]
)
def test_a_depth_that_is_not_read_is_reported(flags, notes):
    command_problems(f"conv {SMALL} {flags}", tally := CallTally())
    assert ["--spatial_dim 3" in note for note in tally.notes] == [True] * notes


def test_forw_is_a_mask_of_directions():
    forward, data, weights = ids("MIOpenDriver conv")
    assert (data.split("-")[0], weights.split("-")[0]) == (
        "conv_backward_data",
        "conv_backward_weights",
    )
    masks = [ids(f"conv -F {mask} # a layer") for mask in (2, 4, 5)]
    assert masks == [[data], [weights], [forward, weights]]


def test_a_transposed_convolution_is_the_three_ops_with_their_roles_swapped():
    problems = command_problems(f"conv {SMALL} -m trans -g 2 -u 2 -v 3 -p 1 -j 2 -Y 1 -X 2")
    image, filters = torch.randn(2, 8, 10, 11).requires_grad_(), torch.randn(8, 6, 3, 3)
    result = functional.conv_transpose2d(
        image, filters.requires_grad_(), None, (2, 3), (1, 0), (1, 2), 2, (1, 2)
    )
    gradient = torch.randn_like(result)
    result.backward(gradient)
    tensors = [
        (image, filters, result),
        (gradient, filters, image.grad),
        (image, gradient, filters.grad),
    ]
    for problem, own in zip(problems, tensors, strict=True):
        a, b, output = (tensor.detach() for tensor in own)
        assert [x.shape for x in own] == [x.shape for x in (*problem.inputs, problem.output)]
        assert problem.check([a, b], [output[None]]).reason is None
        assert problem.flops == 2 * image.numel() * 6 * 9
    (swapped,) = command_problems("conv -m trans -I NHWC -F 1")
    assert (swapped.layout, swapped.out_layout) == ("nchw_fchw", "nhwc")


def test_a_logged_transposed_convolution_gives_its_channels_for_each_group():
    flags = "MIOpenDriver conv -c 8 -m trans -g 2 -u 2"
    logged = command_problems(f"[LogCmdConvolution] ./bin/{flags} -k 6", tally := CallTally())
    assert logged == command_problems(f"{flags} -k 12")
    assert "output padding" in tally.notes[0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convfp64 -n 1", "one of conv, convfp16"),
        ("conv --batch_size 1", "nearest are: --batchsize"),
        ("conv -n -c 8", "-n needs a value"),
        ("conv -n 1 -c", "-c needs a value"),
        ("conv -n $N", r"--batchsize \(-n\) must be a whole number"),
        ("conv -u 0 -z same", "--conv_stride_h"),
        ("conv -F 8", "--forw must be"),
        ("conv -g 2", "must divide"),
        ("conv -I HWCN", "--in_layout must be"),
        ("conv -Z 1 -L 4", "vectorized"),
        ("convfp16 --in_cast_type fp8", "no casts"),
        ("conv -m trans -Y 1", "less than the stride"),
        ("conv -m trans -p 17", "result empty"),
    ],
)
def test_a_bad_command_stops_the_list_and_its_line_is_named(tmp_path, command, message):
    (path := tmp_path / "list").write_text(f"conv -n 1\n\n{command}\n")
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        read_problem_list(path)


def test_a_log_gives_each_call_once_and_skips_the_rest(tmp_path, cli):
    logged = "MIOpen(HIP): Command [LogCmd{}] ./bin/MIOpenDriver {}"
    lines = [
        "{'epoch': 1}",
        "converting the weights - done",
        logged.format("FindConvolution", "convfp16 -n 64 -F 1"),
        *[logged.format("Convolution", f"convfp16 {SMALL} -F {bit}") for bit in (1, 4, 1)],
        logged.format("BNorm", "bnormfp16 -n 2 --forw 1"),
        "# MIOpenDriver conv -n 5",
        "stats: name, n, c, ho, wo, x, y, k, flopCnt, bytesRead, bytesWritten, GFLOPs, timeMs",
    ]
    (path := tmp_path / "train.csv").write_text("\r\n".join(lines))
    log = read_problem_list(path)
    assert "Skipped 1 call: bnormfp16 is not a convolution." in log.notes
    assert [row.calls for row in log.rows] == [2, 1]
    listed = [row.problem.id for row in log.rows]
    assert listed == [f"{op}-{STEM}-s1p0-nchw-f16-f16" for op in ("conv", "conv_backward_weights")]
    assert listed[1] in cli("problems", "--problems", path).out


@pytest.mark.parametrize("note", ["./bin/MIOpenDriver conv -n 5", "as in MIOpenDriver conv -n 5"])
def test_a_csv_that_quotes_a_command_is_a_csv(tmp_path, note):
    (path := tmp_path / "list").write_text(f"From {note}\nh_in,c,kh,f,tag\n9,8,3,4,{note}\n")
    assert [row.problem.n for row in read_problem_list(path).rows] == [1]


@pytest.mark.parametrize("ending", ["\\\n", " \\\r\n  "])
def test_a_command_may_go_on_in_the_next_line(tmp_path, ending):
    parts = "MIOpenDriver convfp16 -n 8 -c 8", "-H 56 -W 56 -k 64 -F 1"
    (path := tmp_path / "convs.sh").write_text(ending.join(parts))
    assert [row.problem.id for row in read_problem_list(path).rows] == ids(" ".join(parts))


def test_searches_are_counted_when_skipped_and_read_when_alone(tmp_path):
    search = "MIOpen(HIP): Command [LogCmdFindConvolution] ./bin/MIOpenDriver conv -n 2 -F 1\n"
    (path := tmp_path / "log").write_text(search)
    assert [row.problem.n for row in read_problem_list(path).rows] == [2]
    assert not read_problem_list(path).counted
    path.write_text(f"{search}conv -n 4 -F 1")
    log = read_problem_list(path)
    assert [row.problem.n for row in log.rows] == [4]
    assert "Skipped its 1 LogCmdFindConvolution" in log.notes[0]


def test_a_flag_in_the_wrong_case_is_named():
    with pytest.raises(InputError, match=r"no -K\. Did you mean -k"):
        ids("conv -K 16")
