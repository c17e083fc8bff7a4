"""Statistics of real builds, against their assembly and against what the shapes imply."""

import os
import re
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from kernwatch.backends import Kernel
from kernwatch.backends.assembly import amd_stats, ptx_stats
from kernwatch.backends.iree import compiler
from kernwatch.model.kernel import digest
from kernwatch.ops import parse_problem
from kernwatch.runner.build import cache
from kernwatch.runner.build.artifacts import find_artifacts
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains

GEMM = "gemm-1024x1024x1024-nt-f16-f32-f32"
PADDED_CONV = "conv-1x56x56x64-3x3x64-s1p1-nhwc-f16-f32"


def build(problem, target, variant="default"):
    kernels = [Kernel(parse_problem(problem), "iree", variant)]
    return build_kernels(kernels, target, Toolchains({}, print), Progress(), timeout=300).entries[0]


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
def test_a_tile_that_was_asked_for_is_read_back(target):
    stats = build(GEMM, target, "tile=128x64x32").codegen
    assert (stats["pipeline"], stats["tile"]) == ("TileAndFuse", "128x64")
    assert stats["workgroups"] == (1024 // 128) * (1024 // 64)
    assert stats["lds_bytes"] >= (128 + 64) * 32 * 2
    assert stats["matrix_instructions"] > 0
    # PTX has not had its registers allocated.
    assert (stats["vgprs"] is None) == (stats["spills"] is None) == (target == "sm_90")
    assert ("occupancy" in stats) == (target == "gfx942")


def test_a_padded_conv_is_described_by_the_conv_and_not_by_the_pad():
    entry = build(PADDED_CONV, "gfx942")
    stats, listing = entry.codegen, find_artifacts(entry, "gfx942").assembly
    assert stats["dispatches"] == 2
    assert stats["pipeline"] != "Distribute"
    assert stats["reduction_tile"]
    assert stats["matrix_instructions"] == listing.count("\tv_mfma") > 0
    assert stats["vgprs"] == max(map(int, re.findall(r"vgpr_count: +(\d+)", listing)))


def test_the_kept_source_and_command_compile(tmp_path):
    kept = find_artifacts(build(PADDED_CONV, "gfx942"), "gfx942")
    (tmp_path / "source.mlir").write_text(kept.source)
    tool, *arguments = shlex.split(kept.compile_command)
    subprocess.run([Path(sys.executable).with_name(tool), *arguments], cwd=tmp_path, check=True)
    again = "".join(file.read_text() for file in (tmp_path / "dump").glob("*.rocmasm"))
    assert again.count("v_mfma") == kept.assembly.count("v_mfma") > 0
    assert not list(kept.folder.glob("*.vmfb")), "modules are kept compressed"


def test_a_failed_build_keeps_its_source():
    entry = build(GEMM, "gfx942", "flags=--no-such-flag")
    kept = find_artifacts(entry, "gfx942")
    assert (entry.status, kept.assembly) == ("build_failed", None)
    assert "1024x1024xf16" in kept.source
    assert "--no-such-flag" in kept.compile_command


def test_a_build_that_is_gone_can_be_made_again(cli, tmp_path, monkeypatch):
    entry = build(PADDED_CONV, "gfx942")
    kept = find_artifacts(replace(entry, artifact="0" * 32), "gfx942")
    assert kept.assembly is kept.source is None
    monkeypatch.chdir(tmp_path)
    cli(*shlex.split(kept.rebuild)[1:])
    (row,) = cli("results", "--db", "scratch.duckdb", "--format", "json").json()
    assert row["code_hash"] == entry.code_hash


def test_eviction_takes_the_least_recently_used_and_spares_todays(tmp_path):
    for name, days in {"today": 0, "this morning": 0.2, "recent": 2, "old": 9}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "module").write_bytes(bytes(100))
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)

    def left(max_bytes):
        (tmp_path / ".pruned").unlink(missing_ok=True)
        cache.prune(tmp_path, max_bytes)
        return {entry.name for entry in tmp_path.iterdir() if entry.is_dir()}

    assert left(300) == {"today", "this morning", "recent"}
    assert left(0) == {"today", "this morning"}


@pytest.mark.parametrize("at_launch", [False, True])
@pytest.mark.parametrize(
    ("target", "vgprs", "lds", "threads", "expected"),
    [
        ("gfx942", 123, 17664, 256, (3, "lds")),
        ("gfx942", 129, 0, 256, (3, "registers")),
        ("gfx942", 24, 0, 1024, (8, "hardware")),
        ("gfx942", 40, 65536, 64, (0.25, "lds")),
        ("gfx942", 40, 42 * 512, 256, (3, "lds")),
        ("gfx942", 40, 42 * 512 + 4, 256, (2, "lds")),
        ("gfx90a", 40, 42 * 512 + 4, 256, (2, "lds")),
        ("gfx950", 40, 42 * 1280, 256, (3, "lds")),
        ("gfx950", 40, 42 * 1280 + 4, 256, (2, "lds")),
    ],
)
def test_occupancy(target, vgprs, lds, threads, expected, at_launch):
    """Triton, and IREE up to 3.5, ask for their LDS at the launch."""
    listing = (
        f".amdgpu_metadata\n  - .group_segment_fixed_size: {0 if at_launch else lds}\n"
        f"    .max_flat_workgroup_size: {threads}\n    .symbol: main.kd\n"
        f"    .vgpr_count: {vgprs}\n.end_amdgpu_metadata\n"
    )
    stats = amd_stats(listing, target, {"main": lds} if at_launch else {})
    assert (stats["occupancy"], stats["occupancy_limit"]) == expected


def test_a_build_cached_with_unrounded_lds_is_not_reused():
    entry = build(GEMM, "gfx942")
    inputs = (entry.problem, entry.source_hash, entry.flags_hash, [])
    assert entry.artifact != digest(2, "iree", "gfx942", None, entry.toolchain, inputs)
    assert entry.codegen["lds_granularity"] == 512


def test_static_shared_memory_counts_for_the_ptx_function_that_uses_it():
    def module(name, size):
        return (
            f".version 7.6\n.shared .align 4 .b8 tile[{size}];\n.shared .b32 unused[999];\n"
            f".visible .entry {name}()\n.maxntid 32, 2, 1\n{{\n\tmov.u64 %rd1, tile;\n\tret;\n}}\n"
        )

    stats = ptx_stats(module("first", 512) + module("second", 128), {"second": 1000})
    assert (stats["lds_bytes"], stats["threads"], stats["instructions"]) == (1128, 64, 4)


def test_the_older_pipelines_and_their_tiles_are_read():
    text = (
        "#config = #iree_codegen.lowering_config<tile_sizes = [[1, 4, 0], [0, 0, 512]]>\n"
        "#translation = #iree_codegen.translation_info<pipeline = LLVMGPUWarpReduction>\n"
        "func.func @f() attributes {translation_info = #translation} {\n"
        '  linalg.generic {iterator_types = ["reduction"]} attrs = {lowering_config = #config}\n'
    )
    found = compiler.choices(text)
    assert (found["pipeline"], found["tile"]) == ("WarpReduction", "1x4")
