"""Convolution and its gradients, through the installed IREE."""

import random

import pytest

from checks import iree_fault, iree_statistics
from conv_problems import OPS, random_problem
from kernwatch.backends import Kernel, Unsupported
from kernwatch.backends.iree.lowerings import lower
from kernwatch.ops import make_problem, parse_problem

UNEVEN = {"n": 2, "h_in": 7, "w_in": 8, "c": 4, "kh": 3, "kw": 2, "f": 8, "pad": 1, "stride": 2}
UNEVEN |= {"stride_w": 1, "pad_w": 2, "dilation_w": 2}


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"layout": "nhwc_fhwc"}, "conv_2d_nhwc_fhwc"),
        ({"d_in": 4}, "conv_3d_ndhwc_dhwcf"),
        ({"d_in": 4, "layout": "nchw_fchw"}, "conv_3d_ncdhw_fcdhw"),
        ({"groups": 2, "layout": "nhwc_fhwc"}, "conv_2d_nhwgc_gfhwc"),
        ({"groups": 4, "layout": "nchw_fchw"}, "conv_2d_ngchw_gfchw"),
        ({"groups": 4, "f": 4}, "depthwise_conv_2d_nhwc_hwc"),
        ({"groups": 4}, "depthwise_conv_2d_nhwc_hwcm"),
        ({"groups": 4, "f": 4, "layout": "nchw_fchw"}, "depthwise_conv_2d_nchw_chw"),
        ({"groups": 4, "f": 4, "d_in": 4}, "depthwise_conv_3d_ndhwc_dhwc"),
        ({"groups": 4, "d_in": 4}, "depthwise_conv_3d_ndhwc_dhwcm"),
        ({"groups": 4, "f": 4, "d_in": 4, "layout": "nchw_fchw"}, "depthwise_conv_3d_ncdhw_cdhw"),
    ],
)
def test_the_default_is_the_named_op(more, name, tmp_path):
    kernel = Kernel(make_problem("conv", UNEVEN | more), "iree")
    assert f"linalg.{name} " in lower(kernel).text
    assert iree_fault(kernel.problem.id, tmp_path, kernel.variant) is None


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(["f32", "bf16", "i8"])))
@pytest.mark.parametrize("op", OPS)
def test_any_convolution_is_right(op, seed, dtype, tmp_path):
    chooser = random.Random(seed)
    problems = (random_problem(op, chooser, dtype=dtype) for _ in range(100))
    # IREE fails to build a valid generic whose result is one pixel long while a stride skips some.
    problem = next(problem for problem in problems if 1 not in problem.per_axis("out"))
    assert iree_fault(problem.id, tmp_path) is None, problem.id


@pytest.mark.parametrize("sizes", ["6x6x4-2x2x4-s1p3", "6x6x4-2x2x4-s2p3", "1x1x4-1x1x4-s2p1"])
def test_gradients_of_pixels_that_saw_only_padding_are_dropped(sizes, tmp_path):
    problem = parse_problem(f"conv_backward_data-1x{sizes}-nhwc-f32-f32")
    assert iree_fault(problem.id, tmp_path) is None


@pytest.mark.parametrize("more", [{"groups": 2}, {"d_in": 4}])
@pytest.mark.parametrize(
    ("form", "op"), [("generic", "linalg.generic"), ("torch", "torch.aten.convolution")]
)
def test_a_form_is_another_way_to_the_same_result(form, op, more, tmp_path):
    layout = {"layout": "nhwc_fhwc" if "groups" in more else "nchw_fchw", "out_dtype": "f16"}
    kernel = Kernel(make_problem("conv", UNEVEN | layout | more), "iree", f"form={form}")
    assert op in lower(kernel).text and "linalg.conv" not in lower(kernel).text
    assert iree_fault(kernel.problem.id, tmp_path, kernel.variant) is None


@pytest.mark.parametrize(
    ("form", "more", "reason"),
    [
        ("generic", {"out_layout": "nchw"}, "its default is generic"),
        ("torch", {}, "gives f16, not f32"),
        ("torch", {"dtype": "i8"}, "no i8 convolution"),
    ],
)
def test_a_form_that_does_not_apply_says_why(form, more, reason):
    with pytest.raises(Unsupported, match=reason):
        lower(Kernel(make_problem("conv", UNEVEN | more), "iree", f"form={form}"))


@pytest.mark.parametrize("op", OPS)
def test_each_direction_gets_matrix_instructions(op, tmp_path):
    problem = parse_problem(f"{op}-2x32x32x64-3x3x64-s1p1-nhwc-f16-f16-layout=nhwc_fhwc")
    assert iree_statistics(problem.id, "gfx942", tmp_path)["matrix_instructions"]
