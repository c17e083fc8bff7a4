import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernwatch.runner.build.cache import prune
from made_up import sha

PROBLEMS = [
    "gemm-256x256x256-nt-f8E4M3FNUZ-f32-f16",
    "conv-1x18x18x32-3x3x32-s1p1-nhwc-i8-i32",
    "attention-b1-h4x2-s128x128-d64x64-causal-f16",
]


def build(cli, target, *more, problems=PROBLEMS):
    selection = ["--problem", ",".join(problems), "--backend", "iree"]
    done = cli("build", "--target", target, *selection, *more)
    last = cli("runs", "--format", "json").json()[-1]["run"]
    rows = cli("results", "--commit", last, "--format", "json").json()
    return done, {row["problem"]: row for row in rows}


def test_every_op_builds_for_the_mi300_without_a_gpu_and_then_comes_from_the_cache(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, rows = build(cli, "gfx942")
    assert "0 were cached" in first.err
    for row in rows.values():
        assert (row["status"], row["device"], row["time_us"]) == ("built", "gfx942", None)
        assert row["codegen"]["vgprs"] > 0
        assert row["codegen"]["matrix_instructions"] > 0
    hashes = {problem: row["code_hash"] for problem, row in rows.items()}
    assert len(set(hashes.values())) == 3

    for flags, cached in (([], 3), (["--cold"], 0)):
        again, rows = build(cli, "gfx942", *flags)
        assert f"{cached} were cached" in again.err
        assert {problem: row["code_hash"] for problem, row in rows.items()} == hashes


@pytest.mark.parametrize(
    ("target", "plugin", "switch"),
    [
        ("gfx942", "rocm|hip", "IREE_TARGET_BACKEND_ROCM=ON"),
        ("sm_90", "cuda", "IREE_TARGET_BACKEND_CUDA=ON"),
        ("cpu", "llvmcpu", "IREE_TARGET_BACKEND_LLVM_CPU=ON"),
    ],
)
def test_a_compiler_without_the_target_names_its_switch_once(
    cli, db, tmp_path, monkeypatch, target, plugin, switch
):
    real = Path(find_spec("iree.compiler").origin).parent / "_mlir_libs/iree-compile"
    tool = tmp_path / "iree-compile"
    tool.write_text(f'#!/bin/sh\n{real} "$@" | grep -vE -e "--iree-({plugin})-"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("IREE_TOOL_PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    selection = "--problem", ",".join(PROBLEMS[1:]), "--backend", "iree"
    done = cli("build", "--target", target, *selection, status=3)
    assert done.err.count(switch) == 1 and "CMakeCache.txt" in done.err
    assert not list(tmp_path.glob("cache/kernwatch/builds/*/"))
    assert cli("runs", "--format", "json").json() == []


SPEC = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @main(%op: !transform.any_op {transform.readonly})
      -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.yield %op : !transform.any_op  // NOTE
  }
}
"""


def test_a_relative_tuning_spec_builds_and_a_bundle_has_each_sides_own(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (spec := Path("specs/my.mlir")).parent.mkdir()
    flag = f"--compiler-flag=--iree-codegen-tuning-spec-path={spec}"
    for side in ("old", "new"):
        spec.write_text(SPEC.replace("NOTE", side))
        _, rows = build(cli, "gfx942", flag, "--commit", sha(side), problems=PROBLEMS[1:2])
        assert rows[PROBLEMS[1]]["status"] == "built"
    spec.unlink()
    cli("diff", sha("old"), sha("new"), "--bundle", "bug.zip")
    shutil.unpack_archive("bug.zip", "bug")
    commands = re.findall(r"^    (iree-compile .*)", Path("bug/README.md").read_text(), re.M)
    for side, command in zip(("old", "new"), commands, strict=True):
        assert f"// {side}" in next(Path("bug", side).glob("flag-*.mlir")).read_text()
        tools = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        subprocess.run(command, shell=True, cwd=f"bug/{side}", env=tools, check=True)


def test_a_type_that_the_target_lacks_is_unsupported(cli):
    _, rows = build(cli, "gfx90a")
    assert [rows[problem]["status"] for problem in PROBLEMS] == ["unsupported", "built", "built"]
    assert rows[PROBLEMS[0]]["reason"] == "gfx90a has no fp8 types"


@pytest.mark.slow
def test_the_users_flags_reach_the_compiler(cli):
    problem, flag = "gemm-1024x1024x1024-nt-f16-f32-f32", "--iree-llvmgpu-prefetch-num-stages=0"
    _, plain = build(cli, "gfx942", problems=[problem])
    _, flagged = build(cli, "gfx942", "--compiler-flag", flag, problems=[problem])
    assert flagged[problem]["variant"] == f"flags={flag}"
    assert flagged[problem]["code_hash"] != plain[problem]["code_hash"]
    selection = "--target", "gfx942", "--problem", problem
    done = cli("build", *selection, "--compiler-flag=--no-such", status=3)
    assert "Unknown command line argument '--no-such'" in done.err


@pytest.mark.parametrize(("cap", "kept"), [(250, ["new", "old"]), (0, ["new"])])
def test_pruning_drops_the_least_recently_used(tmp_path, cap, kept):
    for name, days in (("new", 0), ("old", 2), ("older", 3)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "module").write_bytes(bytes(100))
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    prune(tmp_path, cap)
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == kept


@pytest.mark.parametrize("damage", [{"shard": ["1", "2"]}, {"date": 5}, {"selection": []}])
def test_a_manifest_with_a_value_of_the_wrong_type_is_refused(cli, tmp_path, damage):
    folder = tmp_path / "built"
    kernel = ["--backend", "torch", "--problem", "gemm-8x8x8-nn-f32-f32-f32"]
    cli("build", "--target", "cpu", "--commit", "abcd1234", *kernel, "--out", folder)
    manifest = folder / "build.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | damage))
    done = cli("measure", folder, "--output", tmp_path / "run.jsonl", status=2)
    assert "Build the folder again" in done.err and next(iter(damage)) in done.err


@pytest.mark.parametrize("backends", ["iree", "iree,torch"])
def test_a_build_accounts_for_the_kernels_that_it_does_not_store(cli, backends):
    selection = ["--backend", backends, "--problem", "gemm-8x8x8-nn-f32-f32-f32"]
    said = cli("build", "--target", "cpu", "--commit", "abcd1234", *selection).err
    assert ("with no source to compile: 1 kernel." in said) == ("torch" in backends)
