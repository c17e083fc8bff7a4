"""IREE's GEMM variants, through the installed compiler."""

import gzip
import re
import tempfile
import tomllib
from pathlib import Path

import pytest

from kernwatch import paths
from kernwatch.backends import Card, Kernel, Unsupported
from kernwatch.backends.assembly import ASSEMBLY_FILE
from kernwatch.backends.iree import IreeBackend
from kernwatch.model.kernel import parse_variant, variant_name
from kernwatch.ops import parse_problem
from kernwatch.runner.measure.check import Checker

HALF = "gemm-512x256x2048-nn-f16-f32-f32"
SINGLE = "gemm-512x256x256-nn-f32-f32-f32"
CPU = Card("cpu", "cpu", compute_units=1)
IREE = IreeBackend()


@pytest.fixture
def build(tmp_path):
    def build(problem, variant, target):
        kernel = Kernel(parse_problem(problem), "iree", variant)
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        return IREE.compile(kernel, IREE.source(kernel, target), target, folder), folder

    return build


def run(problem_id, variant, folder):
    problem = parse_problem(problem_id)
    checker = Checker(problem, "cpu", seed=1)
    inputs = checker.inputs
    launch = IREE.load(Kernel(problem, "iree", variant), inputs, CPU, folder)
    checker.record(launch.output(launch.call()))
    return checker.verdict()


def listing(folder):
    return gzip.decompress((folder / ASSEMBLY_FILE).read_bytes()).decode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "variants"),
    [
        ("gfx942", ["tile=64x64x32", "stages=3+tile=64x64x32", "split_k=2"]),
        ("gfx90a", ["tile=64x64x32", "stages=3", "dynamic=m"]),
        ("sm_90", ["tile=64x64x32", "tile=128x64x32", "split_k=2", "dynamic=m"]),
    ],
)
def test_each_setting_changes_the_code(build, target, variants):
    hashes = [build(HALF, variant, target)[0].hash for variant in ("default", *variants)]
    assert len(set(hashes)) == len(hashes)


def test_a_cuda_tile_sets_the_work_of_each_warp(build):
    code = listing(build(HALF, "tile=256x128x32", "sm_90")[1])
    assert re.search(r"\.maxntid 256\b", code)
    assert code.count("mma.sync") == (256 * 128 * 32) // (16 * 8 * 16) // 8


def test_a_tile_without_matrix_instructions_sets_the_work_of_each_thread(build):
    code = listing(build(SINGLE, "tile=64x32x16", "sm_90")[1])
    assert len(re.findall(r"\bst\.global\.v2\.", code)) * 2 == 64 * 32 // 256


def test_a_tile_joins_a_batch_and_slices(build):
    code, _ = build("gemm-b3-128x128x512-tn-f16-f32-f16", "split_k=2+tile=32x32x32", "gfx942")
    assert code.stats["dispatches"] == 2
    assert code.stats["matrix_instructions"] > 0
    assert 4096 <= code.stats["lds_bytes"] < 8192


@pytest.mark.parametrize(
    ("problem", "variant"),
    [
        ("gemm-33x20x96-nn-f32-f32-f32", "split_k=4"),
        ("gemm-b3-17x24x96-tn-f16-f32-f16", "split_k=3"),
        ("gemm-b2-16x24x64-nt-i8-i32-i32", "split_k=2"),
        ("gemm-b2-33x20x48-tt-f32-f32-f32", "dynamic=m"),
    ],
)
def test_a_variant_computes_the_product(build, problem, variant):
    _, folder = build(problem, variant, "cpu")
    assert run(problem, variant, folder).reason is None


def test_a_dynamic_build_serves_another_m(build):
    _, folder = build("gemm-32x20x48-nt-f32-f32-f32", "dynamic=m", "cpu")
    assert run("gemm-45x20x48-nt-f32-f32-f32", "dynamic=m", folder).reason is None


@pytest.mark.parametrize(
    ("problem", "variant", "target", "reason"),
    [
        (HALF, "tile=96x64x32", "gfx942", "does not divide 512x256x2048"),
        (HALF, "split_k=128+tile=64x64x32", "gfx942", "does not divide 512x256x16"),
        (HALF, "split_k=18", "cpu", "18 slices do not divide K"),
        (HALF, "split_k=1", "cpu", "splits nothing"),
        (HALF, "tile=64x64", "gfx942", "tile=MxNxK"),
        (HALF, "stages=0", "gfx942", "stages=N"),
        (HALF, "tile=64x64x8", "sm_90", "not a multiple of NV_MMA"),
        (HALF, "tile=256x256x256", "gfx942", "262,144 bytes of shared memory"),
        (HALF, "tile=512x256x16", "gfx942", "2,048 threads"),
        (HALF, "tile=64x64x32", "cpu", "GPU workgroups"),
        (HALF, "dynamic=k", "cpu", "only M"),
        (HALF, "dynamic=m+tile=64x64x32", "gfx942", "static shape"),
        (HALF, "stages=3", "sm_90", "same code as `stages=2`"),
        (HALF, "stages=5+tile=64x64x32", "gfx942", "same code as `stages=4"),
        ("gemm-256x256x256-nn-f16-f16-f16", "tile=64x64x32", "gfx942", "does not sum in f16"),
        ("conv-1x16x16x8-3x3x16-s1p0-nhwc-f16-f32", "split_k=2", "cpu", "for GEMM"),
    ],
)
def test_what_cannot_be_expressed_is_refused(build, problem, variant, target, reason):
    with pytest.raises(Unsupported, match=reason):
        build(problem, variant, target)


def test_a_refused_variant_does_not_share_the_source_of_its_twin():
    twins = (Kernel(parse_problem(HALF), "iree", f"{n}tile=64x64x32") for n in ("", "stages=2+"))
    assert len({IREE.source(kernel, "gfx942").text for kernel in twins}) == 2


def test_the_sweeps_use_known_keys_in_their_one_spelling():
    sweeps = tomllib.loads((paths.KERNELS / "variants" / "iree.toml").read_text())["sweep"]
    names = [name for sweep in sweeps for name in sweep["variants"]]
    assert [variant_name(parse_variant(name)) for name in names] == names
    assert {key for name in names for key in parse_variant(name)} <= set(IREE.variant_keys)
