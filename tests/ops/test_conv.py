"""Convolution and its gradients: parameters, references and torch's kernels."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.nn import functional, grad
from torch.utils._python_dispatch import TorchDispatchMode

from checks import torch_fault
from conv_problems import OPS, random_problem
from kernwatch.backends import Card, Kernel, Unsupported
from kernwatch.backends.torch import torch_launch
from kernwatch.errors import InputError
from kernwatch.formats.suites import suite_problems
from kernwatch.ops import checking, make_problem, parse_problem
from kernwatch.ops.checking import torch_dtype
from kernwatch.ops.conv_backward import ConvBackwardData
from kernwatch.runner.build.pool import why_unsupported
from kernwatch.runner.measure.check import Checker

CPU = Card("cpu", "cpu", compute_units=1)
SIZES = {"n": 2, "h_in": 9, "c": 8, "kh": 3, "f": 12}


def spelled(problem):
    """The layouts of its inputs and output, and then the same in torch's order."""
    image, filters = problem.layout.split("_")
    own = {
        "conv": [image, filters, problem.out_layout],
        "conv_backward_data": [problem.out_layout, filters, image],
        "conv_backward_weights": [problem.out_layout, image, filters],
    }[problem.op]
    usual = ["fchw" if "f" in layout else "nchw" for layout in own]
    return [[x.replace("h", "dh") if problem.d_in else x for x in side] for side in (own, usual)]


def by_torch(problem, inputs, change=lambda *tensors: tensors, **wrong):
    """From torch's own convolutions. `change` sees the inputs in torch's order."""
    own, usual = spelled(problem)
    a, b = change(*(torch.einsum(f"{own[at]}->{usual[at]}", inputs[at]) for at in range(2)))
    p, first = problem, int(not problem.d_in)
    settings = {
        "stride": (p.stride_d, p.stride, p.stride_w)[first:],
        "padding": (p.pad_d, p.pad, p.pad_w)[first:],
        "dilation": (p.dilation_d, p.dilation, p.dilation_w)[first:],
        "groups": p.groups,
    } | wrong
    name = "conv3d" if p.d_in else "conv2d"
    if p.op == "conv":
        result = getattr(functional, name)(a, b, **settings)
    elif p.op == "conv_backward_data":
        shape = (p.n, p.c, *(p.d_in, p.h_in, p.w_in)[first:])
        result = getattr(grad, f"{name}_input")(shape, b, a, **settings)
    else:
        shape = (p.f, p.c // p.groups, *(p.kd, p.kh, p.kw)[first:])
        result = getattr(grad, f"{name}_weight")(b, shape, a, **settings)
    return torch.einsum(f"{usual[2]}->{own[2]}", result)


def verdict(problem, kernel):
    checker = Checker(problem, "cpu", seed=1)
    output = kernel([tensor.float() for tensor in checker.inputs])
    checker.record(output.to(torch_dtype(problem.out_dtype)).contiguous())
    return checker.verdict()


@pytest.mark.parametrize("chunk", [checking.CHUNK, 300])
@pytest.mark.parametrize("op", OPS)
def test_the_reference_is_what_torch_computes_and_covers_each_value_once(op, chunk, monkeypatch):
    monkeypatch.setattr(checking, "CHUNK", chunk)
    chooser = random.Random(chunk)
    for _ in range(80 if chunk > 300 else 20):
        problem = random_problem(op, chooser, dtype=chooser.choice(["f32", "i8", "f8E4M3FNUZ"]))
        inputs = problem.make_inputs("cpu", seed=1)
        right = by_torch(problem, [tensor.double() for tensor in inputs])
        assert right.shape == problem.output.shape, problem.id
        found = torch.zeros(1, *right.shape, dtype=torch.float64)
        for block in problem.reference_blocks(inputs, [found]):
            block.got.add_(block.expected)
        assert torch.allclose(found[0], right, rtol=0, atol=1e-9), problem.id


@pytest.mark.parametrize("op", OPS)
def test_torchs_kernels_are_right(op):
    chooser = random.Random(2)
    for _ in range(60):
        dtype = chooser.choice(["f32", "f16", "bf16"])
        problem = random_problem(op, chooser, dtype=dtype, out_dtype=chooser.choice([dtype, "f32"]))
        checker = Checker(problem, "cpu", seed=1)
        launch = torch_launch(problem, checker.inputs, CPU)
        for _ in range(2):
            output = launch.call()
            assert output.is_contiguous() and output.shape == problem.output.shape, problem.id
            checker.record(output)
        assert checker.verdict().reason is None, problem.id


FAULTS = {
    "flipped": {"change": lambda a, b: (a, b.flip(2, 3))},
    "swapped groups": {"change": lambda a, b: (a.roll(a.shape[1] // 2, 1), b)},
    "dropped image": {"change": lambda a, b: (a.index_fill(0, torch.tensor(5), 0), b)},
    "no dilation": {"dilation": 1, "padding": 1},
}


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("op", OPS)
def test_planted_faults_are_caught(op, dtype):
    problem = parse_problem(f"{op}-8x12x12x8-3x3x8-s2p2-nhwc-{dtype}-{dtype}-groups=2-dilation=2")
    assert verdict(problem, lambda inputs: by_torch(problem, inputs)).reason is None
    for name, fault in FAULTS.items():
        found = verdict(problem, lambda inputs, fault=fault: by_torch(problem, inputs, **fault))
        assert "values are off" in (found.reason or ""), name
    # Both paddings give the same size of result.
    problem = parse_problem(f"{op}-2x13x13x8-3x3x8-s3p1-nchw-{dtype}-{dtype}")
    assert "values are off" in verdict(problem, lambda x: by_torch(problem, x, padding=2)).reason


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_long_sum_may_be_split_in_16_bits_but_may_not_lose_an_image(dtype):
    """As many terms as the first layer of ResNet-50 has at batch 128."""
    problem = parse_problem(f"conv_backward_weights-128x112x112x2-3x3x8-s1p1-nchw-{dtype}-{dtype}")
    inputs = problem.make_inputs("cpu", seed=1)
    images = zip(*(tensor.split(1) for tensor in inputs), strict=True)
    parts = [by_torch(replace(problem, n=1), [a.float(), b.float()]) for a, b in images]
    rounded = sum(part.to(torch_dtype(dtype)) for part in parts)
    assert problem.check(inputs, [rounded[None]]).reason is None
    assert "values are off" in problem.check(inputs, [sum(parts[1:])[None]]).reason


def test_inputs_keep_the_longest_sums_within_f16():
    problem = parse_problem("conv_backward_weights-32x1024x1024x1-1x1x1-s1p0-nchw-f16-f16")
    spreads = [tensor.std().item() for tensor in problem.make_inputs("cpu", seed=1)]
    assert math.sqrt(32 * 1024 * 1024) * math.prod(spreads) < torch.finfo(torch.float16).max / 15


@pytest.mark.parametrize("image", [0, 2047])
def test_a_large_batch_may_not_lose_its_first_or_last_image(image):
    problem = parse_problem("conv_backward_weights-2048x7x7x8-1x1x8-s1p0-nchw-bf16-f32")
    fault = {"change": lambda a, b: (a.index_fill(0, torch.tensor(image), 0), b)}
    assert verdict(problem, lambda inputs: by_torch(problem, inputs)).reason is None
    assert verdict(problem, lambda inputs: by_torch(problem, inputs, **fault)).reason


@pytest.mark.parametrize("side", [2, 14])
@pytest.mark.parametrize("op", OPS[:2])
def test_a_filter_that_is_mostly_on_the_padding_excuses_no_error(op, side):
    problem = parse_problem(f"{op}-2x{side}x{side}x8-31x31x8-s1p15-nchw-bf16-f32-groups=8")
    assert torch_fault(problem.id) is None
    assert verdict(problem, lambda inputs: 0.85 * by_torch(problem, inputs)).reason


def test_an_fft_may_leave_noise_where_the_gradient_is_exactly_zero_but_no_more():
    problem = parse_problem("conv_backward_data-2x16x16x8-1x1x64-s2p0-nchw-f32-f32")

    def through_fft(inputs):
        spectrum = torch.fft.rfft2(by_torch(problem, inputs), s=(19, 19))
        noisy = torch.fft.irfft2(spectrum, s=(19, 19))[..., :16, :16]
        assert noisy[:, :, 1::2].abs().max() > 1e-6
        return noisy

    def unwritten(inputs):
        return by_torch(problem, inputs).index_fill(2, torch.tensor(1), 0.01)

    assert verdict(problem, through_fft).reason is None
    assert "values are off" in verdict(problem, unwritten).reason


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.made[function.__name__.partition(".")[0]] = arguments
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("more", [{}, {"kh": 1}, {"groups": 8, "f": 8}, {"d_in": 4}])
@pytest.mark.parametrize("op", OPS)
def test_channels_last_reaches_the_library_with_no_copy(op, more):
    problem = make_problem(op, SIZES | {"layout": "nhwc_fhwc", "dtype": "f32", "n": 16} | more)
    launch = torch_launch(problem, problem.make_inputs("cpu", seed=1), CPU)
    with Calls() as calls:
        launch.call()
    name = "convolution" if op == "conv" else "convolution_backward"
    assert (set(calls.made), launch.note) == ({name, "permute"}, None)
    tensors = filter(torch.is_tensor, calls.made[name])
    assert all(tensor.movedim(1, -1).is_contiguous() for tensor in tensors)


@pytest.mark.parametrize(
    ("op", "more", "note"),
    [
        ("conv", {}, "includes repacking the hwcf filter"),
        ("conv", {"layout": "nchw_fchw"}, None),
        ("conv", {"layout": "nhwc_fchw"}, "includes repacking the fchw filter"),
        ("conv", {"layout": "nhwc_fhwc", "out_layout": "nchw"}, "repacking the nchw result"),
        ("conv_backward_data", {"layout": "nhwc_fhwc", "out_layout": "nchw"}, "nchw gradient"),
        ("conv_backward_weights", {}, "includes repacking the hwcf result"),
    ],
)
def test_the_note_names_each_repack(op, more, note):
    problem = make_problem(op, SIZES | {"dtype": "f32"} | more)
    found = torch_launch(problem, problem.make_inputs("cpu", seed=1), CPU).note
    assert found == note or (found.endswith(note) and ";" not in found)


@pytest.mark.parametrize("op", OPS)
def test_a_slow_fallback_is_refused_on_a_gpu_and_noted_on_a_cpu(op, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    problem = make_problem(op, SIZES)
    inputs = problem.make_inputs("cpu", seed=1)
    assert "own kernel Slow2d" in torch_launch(problem, inputs, CPU).note
    with pytest.raises(Unsupported, match="slow fallback"):
        torch_launch(problem, inputs, Card("MI300X", "gfx942"))


@pytest.mark.parametrize(
    ("op", "size"),
    # Of 2·5·9·11·8 = 7,920 in the image, 12·2·3·3·2 = 432 in the filter and 2·4·4·10·12 = 3,840.
    # The stride and the dilation reach only 2·2·4·11·8 = 1,408 of the image.
    list(zip(OPS, [2 * 1840 + 4 * 3840, 2 * 4272 + 4 * 7920, 2 * 5248 + 4 * 432], strict=True)),
)
def test_flops_and_bytes(op, size):
    problem = parse_problem(
        f"{op}-2x9x11x8-3x2x12-s2p1-nhwc-f16-f32-groups=4-dilation=2-stride_w=1-pad_w=0"
        "-dilation_w=1-d_in=5-pad_d=3"
    )
    assert (problem.flops, problem.bytes) == (2 * 3840 * 2 * 18, size)


@pytest.mark.parametrize("op", OPS)
def test_ids_give_their_problems_back(op):
    chooser = random.Random(3)
    for problem in (random_problem(op, chooser) for _ in range(200)):
        assert parse_problem(problem.id) == problem


@pytest.mark.parametrize(
    ("more", "ending"),
    [
        ({"groups": 1, "stride_w": 1, "out_layout": "nhwc", "kd": 1}, ""),
        ({"layout": "nhwc_fhwc", "dilation": 2, "dilation_w": 2}, "-layout=nhwc_fhwc-dilation=2"),
        ({"d_in": 4, "kd": 3}, "-d_in=4"),
    ],
)
def test_an_id_names_only_what_is_unusual(more, ending):
    stem = "conv-2x9x9x8-3x3x12-s1p0-nhwc-f16-f32"
    assert make_problem("conv", SIZES | more).id == stem + ending
    for other in ("-layout=nhwc_hwcf", "-layout=nchw_fhwc", "-groups=1"):
        with pytest.raises(InputError, match="The nearest is"):
            parse_problem(stem + other)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"groups": 8}, "must divide both"),
        ({"groups": 3}, "must divide both"),
        *(({name: 2}, "give d_in too") for name in ("kd", "stride_d", "pad_d", "dilation_d")),
        ({"d_in": 1, "kd": 1}, "is a 2-D convolution"),
        ({"kh": 1, "kw": 3, "dilation": 2}, "dilation has no effect where kh is 1"),
        ({"kw": 1, "dilation_w": 2}, "dilation_w has no effect"),
        ({"dilation": 5}, "11x11 dilated filter does not fit a 9x9 image"),
        ({"d_in": 2}, "3x3x3 filter does not fit a 2x9x9 image"),
        ({"pad_w": -1}, "pad_w must be a whole number from 0"),
        ({"out_layout": "fchw"}, "Unknown out_layout"),
    ],
)
def test_bad_parameters_are_refused(more, message):
    for op in OPS:
        with pytest.raises(InputError, match=message):
            make_problem(op, SIZES | more)


def test_a_backend_that_knows_only_two_layouts_is_not_given_a_third():
    problem = make_problem("conv", SIZES | {"layout": "nhwc_fhwc"})
    assert "parameter layout" in why_unsupported(Kernel(problem, "wave"), "gfx942")


def test_training_has_the_gradients_of_each_layer_except_of_the_models_input():
    problems = suite_problems(["training"])
    forward, data, weights = ([p.params for p in problems if p.op == op] for op in OPS)
    assert forward == weights != []
    assert data == [params for params in forward if params["c"] != 3]


@pytest.mark.parametrize("op", OPS)
def test_bytes_count_only_the_pixels_that_are_read(op):
    chooser = random.Random(3)
    for _ in range(60):
        problem = random_problem(op, chooser, dtype="f32", layout="nhwc_fhwc")
        backward = ConvBackwardData(**problem.params)
        ones = [torch.ones(shape) for shape, _ in backward.inputs]
        unread = 0 if op == backward.op else 4 * int((by_torch(backward, ones) == 0).sum())
        tensors = sum(spec.bytes for spec in (*problem.inputs, problem.output))
        assert problem.bytes == tensors - unread, problem.id


def test_a_plain_convolution_counts_its_whole_image():
    plain = "conv-1x8x8x4-1x1x2-s2p0-nhwc-f32-f32"
    sizes = [parse_problem(own).bytes for own in (plain, f"{plain}-layout=nhwc_fhwc")]
    assert sizes == [4 * (256 + 8 + 32), 4 * (64 + 8 + 32)]
