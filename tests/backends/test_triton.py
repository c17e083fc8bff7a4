"""Real Triton builds, its interpreter and its launcher, all in the backend's toolchain."""

import gzip
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from kernwatch import paths
from kernwatch.backends import Kernel
from kernwatch.backends.assembly import ASSEMBLY_FILE
from kernwatch.backends.triton.compiler import VERSION_FILE
from kernwatch.ops import parse_problem
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains

GEMM = "gemm-4096x4096x4096-nt-f16-f32-f16"
SMALL = "gemm-256x128x512-nn-f16-f32-f16"
ATTENTION = "attention-b2-h8x2-s1000x2000-d128x128-causal-f16"
DECODE = "attention-b1-h32x8-s1x8192-d128x128-f16"
SPLIT = "split_k=4+stages=2+tile=64x64x32+warps=2"
# Problem, variant, the target whose defaults apply, and whether to force 64-bit offsets.
INTERPRETED = [
    "gemm-128x128x128-nn-f16-f32-f16 default sm_90",
    "gemm-b3-65x33x127-tn-f16-f32-f16 default sm_90",
    "gemm-b2-150x20x40-tt-f32-f32-f32 tile=16x16x32 gfx942",
    "gemm-70x130x96-nt-bf16-f32-bf16 default gfx90a",
    "gemm-64x64x300-nt-i8-i32-i8 default sm_90",
    "gemm-b2-33x50x300-nn-i8-i32-i8 split_k=4+tile=32x32x32 sm_90",
    "gemm-64x48x256-nt-f8E4M3FN-f32-f16 default sm_90",
    "gemm-60x48x200-nn-f8E4M3FN-f32-f8E4M3FN default gfx950",
    "gemm-64x64x512-nn-f16-f16-f16 default sm_90",
    "gemm-1x100x4096-nt-f16-f32-f32 default sm_90",
    "gemm-b2-40x40x200-tn-f16-f32-f16 split_k=3+tile=32x32x32 sm_90 wide",
    "attention-b2-h2x2-s128x128-d64x64-f16 default sm_90",
    "attention-b2-h4x2-s70x150-d64x32-causal-f16 tile=32x16 sm_90",
    "attention-b1-h2x1-s100x37-d40x72-causal-bf16 tile=16x32 gfx942",
    "attention-b1-h2x2-s128x128-d32x32-causal-f16 tile=64x32 sm_90",
    "attention-b2-h4x2-s77x77-d24x24-f32 default gfx90a",
    "attention-b2-h8x2-s1x300-d128x128-causal-f16 default sm_90",
    "attention-b2-h4x2-s1x2100-d32x24-f16 default sm_90",
    "attention-b1-h2x1-s70x60-d32x32-causal-f16 split_k=3+tile=32x16 gfx942",
    "attention-b1-h1x1-s40x7-d192x256-bf16 default sm_90",
    "attention-b1-h2x2-s64x512-d64x64-f8E4M3FN default gfx950",
    "attention-b1-h2x2-s90x90-d64x64-causal-f8E4M3FN default sm_90",
    "attention-b2-h4x2-s50x70-d32x32-causal-f16 tile=16x16 sm_90 wide",
    "scaled_gemm-33x130x256-block-i8-f32 default gfx942",
    "scaled_gemm-70x260x384-block-f8E4M3FN-bf16 split_k=2+tile=32x64x64 sm_90",
    "scaled_gemm-33x64x100-row-f8E4M3FN-f16 default gfx950",
    "scaled_gemm-32x64x2300-tensor-f8E4M3FN-f32 tile=32x32x128 sm_90 wide",
    "scaled_gemm-20x40x2300-row-i8-bf16 default sm_90",
    "scaled_gemm-30x70x160-mx-f8E4M3FN-f32 default gfx950",
    "scaled_gemm-32x64x288-mx-f4E2M1FN-bf16 split_k=2+tile=32x32x64 gfx950",
    "scaled_gemm-33x70x100-row-f8E4M3FN-f16-bias=1 default gfx950",
    "scaled_gemm-70x260x384-block-f8E4M3FN-bf16-bias=1 split_k=2+tile=32x64x64 sm_90",
    "grouped_gemm-e6-300x128x128-skewed-f32 default gfx942",
    "grouped_gemm-e3-400x40x40-skewed-f16 tile=16x16x32 sm_90 wide",
    "grouped_gemm-e16-5x24x40-even-bf16 default sm_90",
    "moe-e6top2-48x128x64-skewed-f32 default sm_90",
    "moe-e6top3-17x40x24-even-bf16-gated=0-activation=gelu default gfx942",
    "moe-e5top4-30x40x24-skewed-f16-activation=gelu_tanh tile=16x32x16 sm_90 wide",
]


@pytest.fixture(scope="module")
def toolchains():
    return Toolchains({}, print)


@pytest.fixture
def build(toolchains, tmp_path):
    def build(target, *kernels, root="builds"):
        kernels = [Kernel(parse_problem(problem), "triton", *rest) for problem, *rest in kernels]
        options = {"timeout": 120, "jobs": 1, "root": tmp_path / root}
        return build_kernels(kernels, target, toolchains, Progress(), **options)

    return build


def assembly_of(built, entry):
    assert entry.status == "built", entry.reason
    return gzip.decompress((built.root / entry.artifact / ASSEMBLY_FILE).read_bytes()).decode()


def run_script(toolchains, name, *arguments, **variables):
    command = [toolchains.ensure("triton").python, Path(__file__).with_name(name), *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def verdicts(toolchains):
    done = run_script(toolchains, "triton_interpret.py", *INTERPRETED)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", INTERPRETED)
def test_the_kernel_passes_the_output_check(verdicts, case):
    assert verdicts[case]["reason"] is None


@pytest.mark.parametrize(
    ("target", "byte"), [("gfx942", "f8E4M3FNUZ-f32-f16"), ("gfx90a", "i8-i32-i8")]
)
def test_amd_builds_use_matrix_units_and_wide_loads(build, target, byte):
    built = build(target, [GEMM], [ATTENTION], [DECODE], [f"gemm-300x200x512-nt-{byte}"])
    for entry in built.entries:
        assert "_load_dwordx4" in assembly_of(built, entry)
        assert entry.codegen["matrix_instructions"] > 0
        assert 0 < entry.codegen["lds_bytes"] <= 65536
    assert built.entries[0].codegen["spills"] == 0


def test_hopper_builds_are_pipelined_and_keep_f32_exact(build):
    built = build("sm_90", [GEMM], [ATTENTION], ["gemm-64x64x64-nn-f32-f32-f32"])
    *halves, single = (assembly_of(built, entry) for entry in built.entries)
    for code in halves:
        assert "wgmma.mma_async" in code
        assert "cp.async.cg" in code
    assert "fma.rn.f32" in single
    assert "tf32" not in single


@pytest.mark.parametrize(("target", "matrix"), [("sm_90", "wgmma"), ("gfx950", "v_mfma")])
def test_scaled_and_grouped_builds_use_matrix_units_and_hardly_spill(build, target, matrix):
    kinds = ("row-f8E4M3FN", "block-f8E4M3FN", "mx-f4E2M1FN")
    problems = [[f"scaled_gemm-2048x2048x2048-{kind}-bf16"] for kind in kinds]
    built = build(target, *problems, ["moe-e8top2-2048x1024x1024-skewed-bf16"])
    for entry in built.entries:
        assert matrix in assembly_of(built, entry)
        assert entry.codegen["spills"] <= 4 * entry.problem.startswith("moe")
    assert built.entries[-1].codegen["dispatches"] == 3


def test_each_setting_changes_the_code(build):
    base = "stages=2+tile=64x64x32+warps=4"
    changes = [("stages=2", "stages=1"), ("x32", "x64"), ("warps=4", "warps=2")]
    variants = [base, *(base.replace(*change) for change in changes), f"split_k=2+{base}"]
    attention = [[ATTENTION, f"tile=128x64+waves_per_eu={waves}"] for waves in (1, 2)]
    built = build("gfx942", *([SMALL, variant] for variant in variants), *attention)
    assert {entry.status for entry in built.entries} == {"built"}
    assert len({entry.code_hash for entry in built.entries}) == 7


def test_a_split_kernel_has_the_occupancy_of_its_main_part(build):
    whole, split = build("gfx942", *([ATTENTION, f"split_k={n}"] for n in (1, 4))).entries
    assert split.codegen["dispatches"] == 2
    assert split.codegen["occupancy"] == whole.codegen["occupancy"]


def test_the_hash_covers_the_grid(build):
    built = build("sm_90", *([f"gemm-b{n}-64x64x64-nt-f16-f32-f16"] for n in (2, 3)))
    two, three = built.entries
    assert assembly_of(built, two) == assembly_of(built, three)
    assert two.code_hash != three.code_hash


def test_too_much_shared_memory_is_unsupported(build):
    (entry,) = build("gfx942", [GEMM, "stages=2+tile=128x128x256+warps=8"]).entries
    assert entry.status == "unsupported"
    assert "shared memory and gfx942 has 65,536" in entry.reason


def test_builds_repeat_name_no_path_and_leave_no_triton_cache(build, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_HOME", str(tmp_path / "home"))
    launchers = paths.cache_folder() / "triton-launchers"
    first, second = (build("gfx942", [SMALL], root=root) for root in ("first", "second"))
    assert first.entries[0].code_hash == second.entries[0].code_hash
    assert "gemm.py" not in assembly_of(first, first.entries[0])
    assert not [*(tmp_path / "home").rglob("*"), *launchers.rglob("*.hsaco")]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton's launcher needs a C compiler")
@pytest.mark.parametrize(
    ("target", "suffix", "threads"), [("sm_90", "cubin", 64), ("gfx942", "hsaco", 128)]
)
def test_a_moved_build_launches_its_own_binaries(
    build, toolchains, tmp_path, target, suffix, threads
):
    built = build(target, [SMALL, SPLIT])
    folder = (built.root / built.entries[0].artifact).rename(tmp_path / "moved")
    stubs = tmp_path / "stubs"
    # A stray path to another HIP library must not win over the one that is loaded.
    variables = {"TRITON_CACHE_DIR": str(stubs), "TRITON_LIBHIP_PATH": "/other/libamdhip64.so"}
    done = run_script(toolchains, "triton_launch.py", target, SMALL, folder, tmp_path, **variables)
    assert done.returncode == 0, done.stderr
    *events, result = map(json.loads, done.stdout.splitlines())

    for event, name in zip(events[:2], ("gemm", "sum_slices"), strict=True):
        assert (folder / f"{name}.{suffix}").read_bytes().hex().startswith(event["image"])
    assert not list(stubs.rglob(f"*.{suffix}"))
    product, total = events[2:4]
    assert events[4:] == [product, total]
    a, b, out = result["tensors"]
    workspace = product["pointers"][2]
    assert product == {
        "name": "gemm",
        "grid": 4 * 4 * 2,
        "threads": threads,
        "shared": json.loads((folder / "gemm.json").read_text())["shared"],
        "stream": 77,
        "pointers": [a, b, workspace],
    }
    assert (total["name"], total["pointers"]) == ("sum_slices", [workspace, out])
    assert result["unwritten"], "an output that no kernel wrote must not look right"


@pytest.mark.skipif(not shutil.which("gcc"), reason="the fake driver needs a C compiler")
def test_a_build_of_another_triton_is_refused(build, toolchains, tmp_path):
    built = build("sm_90", [SMALL])
    folder = built.root / built.entries[0].artifact
    (folder / VERSION_FILE).write_text("2.1.0")
    done = run_script(toolchains, "triton_launch.py", "sm_90", SMALL, folder, tmp_path)
    assert "built with Triton 2.1.0" in done.stderr
    assert done.stdout == ""
