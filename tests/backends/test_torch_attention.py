"""Which of torch's attention kernels each variant allows, and where the variants run."""

import subprocess
import sys

import pytest
import torch
from torch.backends import cuda

from kernwatch import paths
from kernwatch.backends import Unsupported
from kernwatch.backends.torch import TorchBackend
from kernwatch.errors import InputError
from kernwatch.formats.runfile import RunWriter
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.selection import Selection
from kernwatch.ops import parse_problem
from kernwatch.runner.plan import make_plan
from kernwatch.runner.toolchains import Toolchains
from made_up import gemm, result, run

SMALL = "attention-b1-h2x2-s32x32-d16x16-f32"
HALF = SMALL.replace("f32", "f16")


def call(problem, variant):
    kernel = Kernel(parse_problem(problem), "torch", variant)
    inputs = [torch.ones(operand.shape) for operand in kernel.problem.inputs]
    return TorchBackend().load(kernel, inputs, Card("cpu", "cpu"), None).call()


def planned(target, **selection):
    chosen = Selection.parse(**selection)
    return make_plan(chosen, target, Toolchains({}, print)).kernels


@pytest.mark.parametrize(
    ("variant", "allowed"),
    [
        ("default", {"flash", "mem_efficient", "cudnn"}),
        ("sdpa=flash", {"flash"}),
        ("sdpa=efficient", {"mem_efficient"}),
        ("sdpa=cudnn", {"cudnn"}),
    ],
)
def test_a_variant_allows_its_fused_kernels_in_torchs_own_order(variant, allowed, monkeypatch):
    def state(*_, **__):
        names = ("flash", "mem_efficient", "cudnn", "math")
        enabled = {name for name in names if getattr(cuda, f"{name}_sdp_enabled")()}
        return enabled, torch._C._get_sdp_priority_order()

    _, order = state()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", state)
    assert call(SMALL, variant) == (allowed, order)


@pytest.mark.parametrize("variant", ["default", "sdpa=flash"])
def test_a_cpu_runs_flash(variant):
    with torch.profiler.profile() as profile:
        call(SMALL, variant)
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in {e.name for e in profile.events()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("problem", "variant", "reason"),
    [
        (SMALL.replace("d16x16", "d16x32"), "default", "no fused attention"),
        (SMALL, "sdpa=cudnn", "no cudnn attention"),
        (SMALL, "sdpa=math", "one of flash, efficient, cudnn"),
        (gemm(16, "f32"), "sdpa=flash", "is for attention"),
    ],
)
def test_what_has_no_such_kernel_is_unsupported(problem, variant, reason):
    with pytest.raises(Unsupported, match=reason):
        call(problem, variant)


@pytest.mark.parametrize(
    ("target", "problem", "variants"),
    [
        ("sm_90", HALF, ["default", "sdpa=flash"]),
        ("sm_90", SMALL, ["default", "sdpa=efficient"]),
        ("sm_90", gemm(16), ["default"]),
        ("gfx942", HALF, ["default"]),
        ("cpu", SMALL, ["default"]),
    ],
)
def test_only_nvidia_runs_a_pinned_kernel_beside_the_default(target, problem, variants):
    kernels = planned(target, backend=["torch"], problem=[problem])
    assert [kernel.variant for kernel in kernels] == variants


def test_the_blas_backends_have_no_such_variant():
    with pytest.raises(InputError, match="cublas takes none"):
        planned("sm_90", backend=["cublas"], variant=["sdpa=flash"])


def test_the_benchmark_keeps_the_two_baselines_apart(tmp_path):
    results = [
        result(HALF, 100, backend="triton"),
        result(HALF, 80, backend="torch"),
        result(HALF, 150, backend="torch", variant="sdpa=flash"),
    ]
    with RunWriter(tmp_path / "run.jsonl") as writer:
        writer.write(run("c1", results).run, *results)
    command = [sys.executable, paths.ROOT / "benchmarks/triton_speed.py", writer.path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "attention against torch default, our default: 80% over 1" in printed
    assert "attention against torch sdpa=flash, our default: 150% over 1" in printed
