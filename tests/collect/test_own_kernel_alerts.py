"""`confirm`, `diff`, `bisect` and `backfill` for users' kernel files and tuning specs, on the CPU.

The builds and their timing are real. The stored nights around them are made up.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from fake_github import Repository
from kernwatch.formats.kernel_files import read_spec
from kernwatch.model.selection import Selection
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.interleave import Binary, Interleaver
from kernwatch.runner.plan import Additions, make_plan
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.workflows.bisect.own_files import content_of
from made_up import run
from nights import alerts

CARD, TOOLS = cpu_card(), Toolchains({}, print)
INSTALLED = metadata.version("iree-base-compiler")
PRODUCT = """\
func.func @product(%a: tensor<128x128xf32>, %b: tensor<128x128xf32>, %start: tensor<f32>)
    -> tensor<128x128xf32> {
  %value = tensor.extract %start[] : tensor<f32>
  %empty = tensor.empty() : tensor<128x128xf32>
  %filled = linalg.fill ins(%value : f32) outs(%empty : tensor<128x128xf32>) -> tensor<128x128xf32>
  %c = linalg.matmul ins(%a, %b : tensor<128x128xf32>, tensor<128x128xf32>)
      outs(%filled : tensor<128x128xf32>) -> tensor<128x128xf32>
  return %c : tensor<128x128xf32>
}
"""
TILES = """\
module attributes {transform.with_named_sequence} {
  transform.named_sequence @main(%root: !transform.any_op {transform.readonly})
      -> !transform.any_op attributes {iree_codegen.tuning_spec_entrypoint} {
    %op = transform.structured.match ops{["linalg.matmul"]} in %root
        : (!transform.any_op) -> !transform.any_op
    %tiles = transform.param.constant #iree_codegen.compilation_info<
        lowering_config = #iree_cpu.lowering_config<distribution = [128, 128, 0],
            vector_common_parallel = [SIZE, SIZE, 0], vector_reduction = [0, 0, 1]>,
        translation_info = #iree_codegen.translation_info<
            pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>> -> !transform.any_param
    transform.annotate %op "compilation_info" = %tiles : !transform.any_op, !transform.any_param
    transform.yield %root : !transform.any_op
  }
}
"""
SCALE = """\
import torch
from steps import COUNT

SHAPES = [{"size": 4096, "dtype": torch.float32}, {"size": 8, "dtype": torch.float32}]

def inputs(size, dtype):
    return [torch.randn(size, dtype=dtype)]

def reference(x):
    return x * 2

def run_twice(x):
    return [x + x for _ in range(COUNT)][-1]
"""
OF_SCALE = Selection(kernels=(Path("scale.py"),), problem=("scale-dtype=f32-size=4096",))
OF_PRODUCT = Selection(kernels=(Path("product.mlir"),), variant=("spec=tiles",))


@pytest.fixture
def repo(tmp_path, monkeypatch):
    repo = Repository(tmp_path / "my kernels")
    monkeypatch.chdir(repo.folder)
    Path("product.mlir").write_text(PRODUCT)
    Path("scale.py").write_text(SCALE)
    return repo


def write_tiles(size):
    Path("tiles.mlir").write_text(TILES.replace("SIZE", str(size)))


def planned(selection):
    specs = [read_spec("tiles.mlir")] if selection is OF_PRODUCT else []
    (kernel,) = make_plan(selection, "cpu", TOOLS, additions=Additions(specs=specs)).kernels
    return kernel


def built(kernel):
    return build_kernels([kernel], "cpu", TOOLS, Progress(), timeout=300).entries[0]


def alert_between(db, kernel, sides, commits=None, levels=(1e6, 1e7)):
    """Eight nights of the old side, and three of the new. The two at the step have `commits`."""
    nights = []
    for day in range(1, 12):
        values = {"status": "ok", "clock": "host", "noise": 0.002, "card": CARD.uuid, "metrics": {}}
        result = replace(sides[day > 8], time_us=levels[day > 8] + day / 100, **values)
        night = run(f"c{day}", [result], day, device=CARD.device, target="cpu")
        if commits and day in (8, 9):
            revision = replace(night.run.revision, commit=commits[day - 8])
            night.run = replace(night.run, revision=revision)
        nights.append(replace(night, problems={result.problem: kernel.problem.record()}))
    ingest(Store(db), nights)
    (alert,) = alerts(Store(db))
    return alert


def unpacked_bundle(cli, alert, folder):
    cli("diff", alert.id, "--bundle", archive := folder.with_suffix(".zip"))
    shutil.unpack_archive(archive, folder)
    return (folder / "README.md").read_text()


def run_block(readme, folder, containing):
    """The new side's, with the installed tools in place of a new environment."""
    blocks = re.findall(r"^    cd new\n.*?^    cd \.\.", readme, re.M | re.S)
    (block,) = [block for block in blocks if containing in block]
    steps = re.sub(r"(?m)^    (python3 -m venv|\. env|pip |deactivate).*", "", block)
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    done = subprocess.run(
        ["sh", "-ec", steps], cwd=folder, env=tools, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_an_edited_tuning_spec_is_confirmed_and_bundled_from_its_builds(cli, db, repo, tmp_path):
    sides = []
    for size in (8, 1):
        write_tiles(size)
        sides.append(built(kernel := planned(OF_PRODUCT)))
    alert = alert_between(db, kernel, sides)
    for name in ("product.mlir", "tiles.mlir"):
        Path(name).unlink()
    assert cli("confirm", alert.id, "--format", "json").json()["cause"] == "code"
    assert "Give --repo DIR" in cli("bisect", "--alert", alert.id, status=2).err

    readme = unpacked_bundle(cli, alert, folder := tmp_path / "bug")
    old, new = readme.split("## new")
    assert "10.0× slower" in old and "- time 1.00 s" in old and "- time 10.0 s" in new
    assert "[8, 8, 0]" in (folder / "old/tuning-spec.mlir").read_text()
    assert re.search(r"^\+.*\[1, 1, 0\]", (folder / "source.diff").read_text(), re.M)
    assert "BM_product" in run_block(readme, folder, "iree-benchmark-module")
    (again,) = (folder / "new/dump").glob("*.s")
    listings = again, folder / "new/assembly.s", folder / "old/assembly.s"
    rebuilt, new, old = (re.findall(r"^\t\w.*", path.read_text(), re.M) for path in listings)
    assert rebuilt == new != old
    assert "tiles applied to 1 of 1" in run_block(readme, folder, "kernwatch backfill")


def test_each_commit_gives_its_own_tuning_spec_and_file(cli, repo):
    commits = []
    for size, text in ((8, PRODUCT), (8, "broken"), (8, PRODUCT), (1, PRODUCT)):
        write_tiles(size)
        Path("product.mlir").write_text(text)
        commits.append(repo.commit())
    kernel = "--kernels", "product.mlir", "--spec", "tiles.mlir", "--target", "cpu"
    done = cli("bisect", commits[0], "main", "--repo", ".", *kernel, "--format", "json")
    assert (done.json()["outcome"], done.json()["commit"]) == ("found", commits[3])
    assert "its own product.mlir and tiles.mlir" in done.err
    assert "no public function" in done.json()["steps"][1]["remark"]
    shutil.copy("product.mlir", "untracked.mlir")
    other = "--kernels", "untracked.mlir", "--target", "cpu"
    done = cli("bisect", commits[0], "main", "--repo", ".", *other, status=2)
    assert "needs --build-command" in done.err


def test_a_bisection_narrows_the_alert_only_if_it_finds_a_commit(cli, db, repo):
    commits, sides = [], []
    for size in (8, 8, 1, 1):
        write_tiles(size)
        commits.append(repo.commit())
        sides.append(built(kernel := planned(OF_PRODUCT)))
    alert = alert_between(db, kernel, sides[::3], commits[::3])
    how = "--alert", alert.id, "--repo", ".", "--codegen", "code_hash"
    named = "--kernels", "product.mlir", "--spec", "tiles.mlir"

    def shown():
        (record,) = cli("alerts", alert.id, "--format", "json").json()
        return record["bisected"], [(one["commit"], one["author"]) for one in record["suspects"]]

    assert "Does not reproduce" in cli("bisect", *commits[:2], *how, *named, status=None).out
    assert shown() == (False, [])
    cli("triage", alert.id, "accepted", "--by", "Cy", "--note", "For accuracy.")
    assert "its own product.mlir and tiles.mlir" in cli("bisect", *how).err
    *_, last = cli("triage", alert.id, "--format", "json").json()
    assert (last["state"], last["by"]) == ("accepted", "Cy")
    assert last["note"].startswith(f"For accuracy. Bisected on cpu. The commit {commits[2][:12]}")
    cli("triage", alert.id, "acknowledged")
    assert shown() == (True, [(commits[2], "t")])
    assert "Bisected to 1 commit" in cli("alerts", alert.id).out


def test_an_edit_that_no_commit_has_gets_no_verdict(cli, db, repo):
    commits, sides = [], []
    for size in (8, 1):
        commits.append(repo.commit())
        write_tiles(size)
        sides.append(built(kernel := planned(OF_PRODUCT)))
        Path("tiles.mlir").unlink()
    alert = alert_between(db, kernel, sides, commits)
    done = cli("bisect", "--alert", alert.id, "--repo", ".", "--codegen", "code_hash", status=2)
    assert "that edit was not found" in done.err and "--spec tiles=FILE" in done.err
    assert cli("triage", alert.id, "--format", "json").json() == []


def test_an_edit_makes_another_bisection(repo):
    write_tiles(8)
    keys = [content_of(planned(OF_PRODUCT)) for _ in range(2)]
    write_tiles(1)
    keys.append(content_of(planned(OF_PRODUCT)))
    Path("product.mlir").write_text(PRODUCT.replace("%c", "%d"))
    keys.append(content_of(planned(OF_PRODUCT)))
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_a_backfill_repeats_a_kernel_only_after_an_edit(cli, repo):
    def runs_after(size):
        write_tiles(size)
        kernel = "--kernels", "product.mlir", "--spec", "tiles.mlir", "--variant", "spec=tiles"
        cli("backfill", INSTALLED, "--target", "cpu", *kernel)
        return len(cli("runs", "--format", "json").json())

    assert [runs_after(size) for size in (8, 8, 1)] == [1, 1, 2]


def test_a_build_that_is_gone_is_never_replaced_by_the_stored_path(cli, db, repo):
    write_tiles(8)
    old = built(kernel := planned(OF_PRODUCT))
    new = replace(old, artifact="evicted", code_hash="other", source_hash="other")
    alert = alert_between(db, kernel, (old, new))
    for command in ("confirm", "diff"):
        message = cli(command, alert.id, status=3).err
        assert "--kernels product.mlir" in message and "--spec tiles=FILE" in message
    ends = repo.commit(), repo.commit()
    done = cli("bisect", *ends, "--alert", alert.id, "--repo", ".", status=2)
    assert "give --kernels FILE and --spec tiles=FILE" in done.err
    assert "--worst 2" in cli("confirm", alert.id, "--kernels", 2, status=2).err


@pytest.mark.slow
def test_an_edited_python_file_is_confirmed_bundled_and_bisected(cli, db, repo, tmp_path):
    commits, binaries = [], []
    for count in (1, 1, 300):
        Path("steps.py").write_text(f"COUNT = {count}\n")
        commits.append(repo.commit())
        if len(commits) > 1:
            binaries.append(Binary(built(kernel := planned(OF_SCALE)), cache_root()))
    with Interleaver(CARD, 300) as timer:
        sides = [timed.result for timed in timer.time(binaries)]
    alert = alert_between(db, kernel, sides, commits[::2])
    Path("scale.py").write_text("raise SystemExit('not what was measured')")

    assert cli("confirm", alert.id, "--format", "json").json()["cause"] == "code"
    assert "-COUNT = 1\n+COUNT = 300\n" in cli("diff", alert.id).out
    readme = unpacked_bundle(cli, alert, folder := tmp_path / "bug")
    assert (folder / "new/kernel-files/scale.py").read_text() == SCALE
    assert f"pip install torch=={metadata.version('torch')} " in readme
    timing = run_block(readme, folder, "benchmark.py")
    assert re.findall(r"run_twice \{'size': (\d+).*: [\d.]+ us", timing) == ["4096"]

    found = cli("bisect", "--alert", alert.id, "--repo", ".", "--format", "json").json()
    assert (found["outcome"], found["commit"], found["binaries_timed"]) == ("found", commits[2], 2)
