"""Triton's sliding window and paged decode, in its interpreter and as real builds."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from kernwatch.backends import Kernel, Unsupported
from kernwatch.backends.triton.planners import make_plan
from kernwatch.ops import parse_problem
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains

WINDOW = "attention-b1-h8x2-s2048x2048-d64x64-causal-bf16-window=128"
PAGED = "paged_attention-b{}-h32x8-s8192-d128x128-p16-bf16"
# Problem, variant, the target whose defaults apply, and whether to force 64-bit offsets.
INTERPRETED = [
    "attention-b1-h2x1-s128x128-d32x32-causal-f16-window=40 tile=32x16 sm_90",
    "attention-b1-h1x1-s128x128-d32x32-causal-f16-window=65 tile=16x16 sm_90",
    "attention-b2-h2x2-s70x150-d24x40-causal-bf16-window=64 default gfx942",
    "attention-b1-h4x2-s1x320-d32x32-causal-bf16-window=20 split_k=5+tile=16x32 sm_90",
    "attention-b1-h1x1-s100x64-d32x32-causal-f16-window=1 split_k=3+tile=32x16 sm_90 wide",
    "paged_attention-b3-h8x2-s300-d64x32-p16-bf16 default sm_90",
    "paged_attention-b2-h2x2-s100-d32x32-p64-f16 tile=16x16 gfx950",
    "paged_attention-b2-h20x1-s40-d24x24-p7-f32 split_k=3+tile=16x16 gfx942 wide",
]


@pytest.fixture(scope="module")
def toolchains():
    return Toolchains({}, print)


def interpreted(toolchains, *arguments):
    command = [toolchains.ensure("triton").python, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def verdicts(toolchains):
    return interpreted(toolchains, "triton_interpret.py", *INTERPRETED)


@pytest.mark.parametrize("case", INTERPRETED)
def test_the_kernel_passes_the_output_check(verdicts, case):
    assert verdicts[case]["reason"] is None


def test_tiles_outside_the_window_are_not_read(toolchains):
    """Infinity in V spoils the result even with a weight of zero."""
    script = """if True:
        import triton_interpret as run
        from kernwatch.ops import Attention

        def spoiled(*arguments, make=Attention.make_inputs):
            q, k, v = make(*arguments)
            v[:, :, :96] = float("inf")
            return [q, k, v]

        Attention.make_inputs = spoiled
        run.mend_interpreter()
        problem = "attention-b1-h1x1-s32x160-d16x16-causal-f16-window=33"
        print(run.json.dumps(run.verdict(problem, "tile=16x32", "sm_90")))
    """
    assert interpreted(toolchains, "-c", script)["reason"] is None


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_builds_use_matrix_units_and_do_not_spill(toolchains, tmp_path, target):
    kernels = [Kernel(parse_problem(problem), "triton") for problem in (WINDOW, PAGED.format(1))]
    built = build_kernels(
        kernels, target, toolchains, Progress(), timeout=120, jobs=1, root=tmp_path
    )
    for entry in built.entries:
        assert entry.status == "built", entry.reason
        assert entry.codegen["matrix_instructions"] > 0
        assert entry.codegen["spills"] == 0


def test_only_a_small_batch_is_split_over_its_keys():
    small, large = (
        make_plan(Kernel(parse_problem(PAGED.format(batch)), "triton"), "sm_90").steps
        for batch in (1, 128)
    )
    assert small[0].programs > 2 * 132
    assert (len(small), len(large)) == (2, 1)


def test_a_head_too_large_for_a_tile_is_unsupported():
    problem = parse_problem(PAGED.format(1).replace("d128", "d576"))
    with pytest.raises(Unsupported, match="up to 256"):
        make_plan(Kernel(problem, "triton"), "sm_90")
