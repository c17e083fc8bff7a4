"""Scaled GEMM and GEMM with an epilogue: their counts, their checks both ways, torch and IREE."""

import pytest
import torch
from torch.nn import functional

from checks import HOPPER, fault_of, iree_fault, iree_statistics, torch_fault
from kernwatch.errors import InputError
from kernwatch.model.device import Card
from kernwatch.ops import Unsupported, parse_problem
from kernwatch.ops.scaled_gemm import swizzled
from kernwatch.runner.measure import host

# With the longest sums of the suite, in which one block counts least.
BLOCK = "scaled_gemm-16x272x16384-block-f8E4M3FN-bf16"
MXFP8 = "scaled_gemm-16x256x8192-mx-f8E4M3FN-bf16"
MXFP4 = "scaled_gemm-16x256x8192-mx-f4E2M1FN-bf16"
ROW = "scaled_gemm-16x64x4096-row-f8E4M3FNUZ-bf16"
TENSOR = "scaled_gemm-16x64x4096-tensor-f8E5M2-f16"
INTEGER = "scaled_gemm-16x64x4096-row-i8-f16"


def e2m1(code):
    exponent, mantissa = code >> 1 & 3, code & 1
    return (-1) ** (code >> 3) * (
        (1 + mantissa / 2) * 2 ** (exponent - 1) if exponent else mantissa / 2
    )


def scaled(problem, a, b, of_a, of_b):
    """In f32, with each scale spread over the values that it covers."""
    if problem.dtype == "f4E2M1FN":
        pairs = torch.tensor([[e2m1(byte & 15), e2m1(byte >> 4)] for byte in range(256)])
        a, b = (pairs[x.view(torch.uint8).long()].flatten(1) for x in (a, b))
    if problem.scaling == "mx":
        of_a, of_b = (
            x.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1) for x in (of_a, of_b)
        )
    elif problem.scaling == "block":
        of_a = of_a.T.repeat_interleave(128, 1)
        of_b = torch.kron(of_b, torch.ones(128, 128))[: problem.n]
    else:
        of_a, of_b = of_a[:, None], of_b[:, None]
    return (a.float() * of_a) @ (b.float() * of_b).T


def with_input(at, change):
    def compute(problem, *inputs):
        return scaled(problem, *(change(x.clone()) if i == at else x for i, x in enumerate(inputs)))

    return compute


def one_block_from_its_neighbour(axis):
    def change(scales):
        scales.select(axis, 5).copy_(scales.select(axis, 4))
        return scales

    return change


@pytest.mark.parametrize("problem", [BLOCK, MXFP8, MXFP4, ROW, TENSOR, INTEGER])
def test_a_right_scaled_product_passes(problem):
    assert fault_of(problem, scaled) is None


@pytest.mark.parametrize(
    ("problem", "at", "change"),
    [
        (BLOCK, 2, one_block_from_its_neighbour(0)),
        (BLOCK, 3, lambda scales: scales.roll(1, 1)),
        (BLOCK, 3, lambda scales: scales[[0, 1, 1]]),
        (MXFP8, 2, one_block_from_its_neighbour(1)),
        (MXFP4, 3, one_block_from_its_neighbour(1)),
        (MXFP4, 2, lambda scales: scales - 1),
        (MXFP4, 0, lambda packed: packed << 4 | packed >> 4 & 15),
        (ROW, 3, one_block_from_its_neighbour(0)),
        (ROW, 0, lambda a: a.view(torch.float8_e4m3fn).float().nan_to_num()),
        (TENSOR, 3, torch.ones_like),
        (INTEGER, 2, lambda scales: scales.flip(0)),
    ],
)
def test_a_wrong_scale_or_encoding_is_caught(problem, at, change):
    assert "values are off" in fault_of(problem, with_input(at, change))


@pytest.mark.parametrize(
    ("problem", "size"),
    [
        ("scaled_gemm-4x130x256-tensor-f8E4M3FN-bf16", 134 * 256 + 8 + 1040),
        ("scaled_gemm-4x130x256-row-i8-f32", 134 * 256 + 134 * 4 + 2080),
        ("scaled_gemm-4x130x256-block-f8E4M3FN-bf16", 134 * 256 + (4 + 2) * 2 * 4 + 1040),
        ("scaled_gemm-4x130x256-mx-f4E2M1FN-bf16", 134 * 128 + 134 * 8 + 1040),
        ("fused_gemm-4x130x256-nt-gelu-f16", (134 * 256 + 130 + 520) * 2),
        ("fused_gemm-4x130x256-nt-relu-f32-bias=0", (134 * 256 + 520) * 4),
    ],
)
def test_scales_and_epilogues_add_bytes_but_no_flops(problem, size):
    problem = parse_problem(problem)
    assert (problem.family, problem.flops, problem.bytes) == ("gemm", 2 * 4 * 130 * 256, size)


@pytest.mark.parametrize(
    ("problem", "error"),
    [
        ("scaled_gemm-4x4x192-block-f8E4M3FN-bf16", "multiple of 128"),
        ("scaled_gemm-4x4x48-mx-f4E2M1FN-bf16", "multiple of 32"),
        ("scaled_gemm-4x4x64-mx-f8E4M3FNUZ-bf16", "mx scaling takes f8E4M3FN,"),
        ("scaled_gemm-4x4x64-row-f4E2M1FN-bf16", "needs scaling mx"),
        ("scaled_gemm-4x4x64-row-f16-bf16", "one of .*f8E4M3FN.* for this op"),
        ("gemm-4x4x64-nt-f4E2M1FN-f32-f32", "Only the inputs of scaled_gemm"),
        ("fused_gemm-4x4x4-nt-none-f16-bias=0", "this is the op gemm"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(problem, error):
    with pytest.raises(InputError, match=error):
        parse_problem(problem)


@pytest.mark.parametrize("bias", ["", "-bias=1"])
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_torch_is_given_the_scales_as_it_reads_them(scaling, bias):
    assert torch_fault(f"scaled_gemm-16x32x64-{scaling}-f8E4M3FN-bf16{bias}", HOPPER) is None


@pytest.mark.parametrize("problem", [BLOCK, MXFP8, ROW, TENSOR, INTEGER])
def test_a_scaled_product_needs_its_bias(problem):
    def adding(times):
        return lambda problem, *inputs: scaled(problem, *inputs[:4]) + times * inputs[4].float()

    assert fault_of(f"{problem}-bias=1", adding(1)) is None
    assert "values are off" in fault_of(f"{problem}-bias=1", adding(0))


def test_torch_widens_a_fused_result():
    assert torch_fault("fused_gemm-9x20x30-nt-relu-bf16-out_dtype=f32") is None


@pytest.mark.parametrize(
    ("problem", "target", "reason"),
    [
        (TENSOR, "cpu", "only emulates"),
        (INTEGER, "sm_90", "no scaled i8"),
        (BLOCK, "gfx950", "on sm_90 only"),
        (MXFP4, "gfx942", "gfx950 and Blackwell only"),
        (MXFP8, "sm_90", "gfx950 and Blackwell only"),
    ],
)
def test_torch_times_no_emulation(problem, target, reason):
    with pytest.raises(Unsupported, match=reason):
        torch_fault(problem, Card("", target))


@pytest.mark.parametrize(
    ("problem_id", "target"),
    [
        ("scaled_gemm-16x256x384-block-f8E4M3FN-bf16", "sm_90"),
        ("scaled_gemm-32x32x128-mx-f4E2M1FN-bf16", "gfx950"),
    ],
)
def test_torch_is_given_block_scales_in_the_layout_that_it_asks_for(
    problem_id, target, monkeypatch
):
    problem, kinds = parse_problem(problem_id), functional.ScalingType

    def scaled_mm(a, b, of_a, kind_a, of_b, kind_b, *swizzles, output_dtype):
        """In place of the GPU's, with the conditions that torch's source sets."""
        if kind_a == kinds.BlockWise1x128:
            assert kind_b == kinds.BlockWise128x128
            assert (of_a.stride(), of_b.shape, of_b.stride()) == ((1, 16), (4, 2), (1, 4))
            return scaled(problem, a, b.T, of_a.T, of_b.T[:, :3]).to(output_dtype)
        assert (kind_a, kind_b) == (kinds.BlockWise1x32,) * 2
        assert swizzles == (functional.SwizzleType.NO_SWIZZLE,) * 2
        assert (a.dtype, of_b.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
        return scaled(problem, a, b.T, of_a, of_b).to(output_dtype)

    monkeypatch.setattr(functional, "scaled_mm", scaled_mm)
    assert torch_fault(problem_id, Card("", target)) is None


def test_swizzled_scales_lie_where_cublas_documents_them():
    scales = torch.arange(1, 130 * 5 + 1).view(130, 5)
    laid_out = swizzled(scales)
    assert len(laid_out) == 256 * 8
    for row, block in torch.ones(130, 5).nonzero().tolist():
        tile = row // 128 * 2 + block // 4
        assert (
            laid_out[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]
            == scales[row, block]
        )


def linear(activation, bias=lambda values: values):
    return lambda _, a, b, given: activation(a.float() @ b.float().T + bias(given))


@pytest.mark.parametrize(
    "compute",
    [
        linear(functional.relu),
        linear(functional.silu),
        linear(lambda x: x),
        linear(functional.gelu, torch.zeros_like),
        linear(functional.gelu, lambda bias: bias.roll(1)),
        lambda _, a, b, bias: functional.gelu(a.float() @ b.float().T) + bias,
    ],
)
def test_a_wrong_epilogue_is_caught(compute):
    problem = "fused_gemm-32x64x4096-nt-gelu-bf16"
    assert fault_of(problem, linear(functional.gelu)) is None
    assert "values are off" in fault_of(problem, compute)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(
    "epilogue", ["nt-none-{}", "tt-relu-{}", "nt-gelu-{}", "nn-gelu_tanh-{}", "tn-silu-{}-bias=0"]
)
def test_torchs_epilogues_pass(epilogue, dtype):
    assert torch_fault(f"fused_gemm-70x90x300-{epilogue.format(dtype)}", host.cpu_card()) is None


def test_torch_says_when_the_activation_is_a_kernel_of_its_own():
    def note(activation):
        problem = parse_problem(f"fused_gemm-8x8x8-nt-{activation}-f32")
        return problem.torch_call(problem.make_inputs("cpu", 0), HOPPER).note

    assert [note("none"), note("relu"), note("gelu")] == [None, None, "includes a kernel for gelu"]
    assert torch_fault("fused_gemm-8x8x8-nt-relu-f32", HOPPER) is None


@pytest.mark.parametrize(
    "problem",
    [
        "scaled_gemm-9x130x256-block-f8E4M3FN-bf16",
        "scaled_gemm-9x20x100-row-i8-f16",
        "scaled_gemm-8x16x64-tensor-f8E4M3FNUZ-f32",
        "scaled_gemm-8x16x64-mx-f8E4M3FN-f32",
        "scaled_gemm-8x16x64-mx-f4E2M1FN-bf16",
        "scaled_gemm-9x20x100-row-i8-f16-bias=1",
        "scaled_gemm-9x130x256-block-f8E4M3FN-bf16-bias=1",
        "scaled_gemm-8x16x64-mx-f8E4M3FN-f32-bias=1",
        "fused_gemm-9x20x30-nt-none-bf16-out_dtype=f32",
        "fused_gemm-9x20x30-tn-gelu_tanh-f32",
        "fused_gemm-9x20x30-nt-silu-f16-bias=0",
        "fused_gemm-9x20x30-nt-relu-bf16",
    ],
)
def test_iree_computes_it(problem, tmp_path):
    assert iree_fault(problem, tmp_path) is None


@pytest.mark.parametrize(
    ("problem", "target", "instruction"),
    [
        ("scaled_gemm-256x256x512-block-f8E4M3FNUZ-bf16", "gfx942", "_fp8_fp8"),
        ("scaled_gemm-256x256x512-mx-f4E2M1FN-bf16", "gfx950", "v_mfma_scale_"),
    ],
)
def test_iree_gives_it_matrix_instructions(problem, target, instruction, tmp_path):
    assert instruction in iree_statistics(problem, target, tmp_path)["matrix_kind"]
