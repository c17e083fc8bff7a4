"""`kernwatch ab`, with real torch and IREE."""

import re
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import kernwatch

EXAMPLES = Path(__file__).parents[2] / "examples"
SPEC = EXAMPLES / "specs/square_tiles.mlir"
TUNED, SMALL = "gemm-2048x1024x1280-nt-f16-f32-f32", "gemm-256x256x256-nn-f32-f32-f32"
KERNEL = """\
import os, time, torch
SHAPES = [{"n": 256}]
calls = []
def inputs(n): return [torch.randn(n, n)]
def reference(x): return x * 2
def run(x):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return x + x
"""


def write(folder, **files):
    folder.mkdir()
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return f"kernels={folder}"


def by_name(done):
    return {(row["op"], row["variant"]): row for row in done.json()["rows"]}


def test_two_folders_pair_by_stem_and_each_fault_costs_only_itself(cli, db, tmp_path):
    stable = "def run_{}(x): return x + x\n"
    base = write(
        tmp_path / "old",
        edited=KERNEL + "".join(map(stable.format, ["wrong", "late", "gone"])),
        kept=KERNEL,
        unreadable=KERNEL,
    )
    head = write(
        tmp_path / "new",
        edited=KERNEL.replace('"PAUSE", 0', '"PAUSE", 0.02')
        + "def run_wrong(x): return x\n"
        + "def run_late(x):\n    calls.append(1)\n    return x * (2 if len(calls) < 9 else 3)\n"
        + stable.format("new"),
        kept=KERNEL,
        unreadable=KERNEL + "def (",
    )
    arguments = "--base", base, "--head", head, "--format", "json", "--fail-on-regression"
    done = cli("ab", *arguments, status=1)
    rows, report = by_name(done), done.json()
    slower = rows["edited", "default"]
    assert (slower["verdict"], slower["cause"]) == ("slower", "code")
    assert 2 < slower["ratio_low"] < slower["ratio"] < slower["ratio_high"]
    for variant in ("wrong", "late"):
        assert rows["edited", variant]["verdict"] == "broken"
        assert rows["edited", variant]["base_us"] > 0
        assert f"`run_{variant}` is wrong" in rows["edited", variant]["reason"]
    assert [rows["edited", name]["verdict"] for name in ("gone", "new")] == ["removed", "added"]
    kept = rows["kept", "default"]
    assert (kept["explanation"], kept["head_us"], kept["gate"]) == (
        "identical code",
        None,
        "passed",
    )
    (unreadable,) = (row for row in report["rows"] if row["problem"] == "unreadable-n=256")
    assert unreadable["verdict"] == "broken"
    assert unreadable["reason"].startswith("unreadable.py:9: SyntaxError")
    assert (report["base"], report["head"], report["url"]) == (base, head, "")
    assert not db.exists()


def test_a_variable_reaches_one_side_and_a_secret_one_is_not_kept(cli, db, tmp_path):
    write(tmp_path / "kernels", pausing=KERNEL.replace("PAUSE", "MY_TOKEN"))
    sides = "--base", "env=MY_TOKEN=0", "--head", "env=MY_TOKEN=0.02000"
    done = cli("ab", "--kernels", tmp_path / "kernels", *sides, "--save", "--format", "json")
    (row,) = done.json()["rows"]
    assert (row["verdict"], row["gate"], row["head_us"] > 20_000) == ("slower", "regression", True)
    assert done.json()["head"] == "env=MY_TOKEN=***"
    journal = "".join(path.read_text() for path in db.parent.rglob("*.jsonl"))
    assert "MY_TOKEN" in journal
    assert not re.search(r'[=" ]0\.02000\b', journal + done.out + done.err)


def test_a_saved_result_has_a_link_and_enters_no_history(cli, tmp_path):
    table = tmp_path / "night.csv"
    table.write_text(f"problem,backend,time_us\n{SMALL},torch,100\n")
    cli("import", table, "--commit", "abc1234", "--project", "mine", "--device", "H100-SXM")
    sides = "--base", "backend=iree", "--head", "backend=torch"
    saved = cli("ab", "--problem", SMALL, *sides, "--save", "--format", "json").json()
    link = {key: own for key, (own,) in parse_qs(urlsplit(saved["url"]).query).items()}
    again = cli("compare", link["base"], link["head"], "--format", "json").json()
    assert again["rows"] == saved["rows"]
    assert [row["ratio_low"] > 0 for row in saved["rows"]] == [True]
    assert {run["project"] for run in cli("runs", "--format", "json").json()} == {"mine"}
    assert [row["commit"] for row in cli("results", "--format", "json").json()] == ["abc1234"]
    assert cli("alerts", "--format", "json").json() == []
    cli("check")


def test_identical_binaries_are_timed_only_on_request(cli):
    arguments = "ab", "--problem", SMALL, "--backend", "iree"
    skipped = cli(*arguments, "--head", "flags=--mlir-timing=false", "--fail-on-regression").out
    assert "1 skipped as identical" in skipped
    assert "µs" not in skipped
    (row,) = cli(*arguments, "--time-identical", "--format", "json").json()["rows"]
    assert (row["explanation"], row["gate"]) == ("identical code", "passed")
    assert row["ratio_low"] < row["ratio"] < row["ratio_high"]


LOOP = """
func.func @main(%a: tensor<64x64xf32>) -> tensor<64x64xf32> {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant {} : index  // {}
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%x = %a) -> tensor<64x64xf32> {{
    %y = math.tanh %x : tensor<64x64xf32>
    scf.yield %y : tensor<64x64xf32>
  }}
  return %r : tensor<64x64xf32>
}}
"""


def test_the_trips_of_a_loop_on_the_host_are_code_and_a_comment_is_not(cli, tmp_path):
    def explanation(trips, comment):
        (tmp_path / "old.mlir").write_text(LOOP.format(20, ""))
        (tmp_path / "new.mlir").write_text(LOOP.format(trips, comment))
        sides = "--base", f"kernels={tmp_path}/old.mlir", "--head", f"kernels={tmp_path}/new.mlir"
        (row,) = cli("ab", *sides, "--target", "cpu", "--format", "json").json()["rows"]
        return row["explanation"]

    assert explanation(20, "A remark") == "identical code"
    assert explanation(2000, "") == "the code changed"


def test_a_flag_that_changes_only_the_hosts_code_is_timed(cli):
    flag = "flags=--iree-hal-indirect-command-buffers=false"
    (row,) = cli("ab", "--problem", SMALL, "--head", flag, "--format", "json").json()["rows"]
    assert (row["explanation"], row["ratio"] > 0) == ("same device code", True)


def test_python_compares_a_metric_of_a_kernel_file():
    file, flag = EXAMPLES / "kernels/linear_relu.mlir", "--iree-llvmcpu-debug-symbols=true"
    rows = kernwatch.ab(kernels=file, head={"flags": flag}, target="cpu", metric="binary_bytes")
    assert (rows["head_value"] > rows["base_value"]).tolist() == [True]
    assert (rows.attrs["head"], "ratio_low" in rows) == (f"flags={flag}", False)


def test_a_tuning_spec_changes_the_tiles_of_the_gemm_that_it_matches(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SPEC, "mine.mlir")
    arguments = "ab", "--target", "gfx942", "--head", "spec=mine.mlir"
    report = cli(*arguments, "--problem", f"{TUNED},{SMALL}", "--format", "json").json()
    words = {row["problem"]: row["explanation"] for row in report["rows"]}
    assert "→ 128x128" in words[TUNED].split("tile ")[1].split(";")[0]
    assert words[SMALL] == "identical code"
    assert f"The tuning spec mine applied to 1 of 2 IREE kernels: {TUNED}." in report["notes"]
    assert "matches none of the 1" in cli(*arguments, "--problem", SMALL, status=2).err
    Path("mine.mlir").write_text("module {\n  nonsense\n")
    assert "mine.mlir:2" in cli(*arguments, "--problem", SMALL, status=2).err


def test_two_files_of_other_names_pair_by_shape(cli, tmp_path):
    text = (EXAMPLES / "kernels/linear_relu.mlir").read_text()
    (tmp_path / "old.mlir").write_text(text)
    (tmp_path / "new.mlir").write_text(text.replace("arith.maximumf", "arith.mulf"))
    sides = "--base", f"kernels={tmp_path}/old.mlir", "--head", f"kernels={tmp_path}/new.mlir"
    (row,) = cli("ab", *sides, "--target", "gfx942", "--format", "json").json()["rows"]
    assert (row["op"], row["gate"]) == ("new", "passed")
    assert row["explanation"] not in (None, "identical code")


def test_a_flag_that_the_compiler_refuses_breaks_the_head(cli):
    arguments = "--problem", SMALL, "--target", "gfx942", "--fail-on-regression"
    assert "1 kernel broken" in cli("ab", *arguments, "--head", "flags=--nonsense", status=1).out
    both = "--base", "flags=--nonsense", "--head", "flags=--nonsense"
    assert "no kernel works" in cli("ab", *arguments[:-1], *both, status=3).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--head 3.11.0", "is not KEY=VALUE"),
        ("--head ire=3.11.0", "iree"),
        ("--head iree=", "iree= is empty"),
        ("--head iree=3.1 --head iree=3.2", "iree= twice"),
        ("--head iree=newest", "names no release and no path"),
        ("--head iree=./nowhere", "is no toolchain"),
        ("--head toolchain=a --head iree=3.1", "Keep one"),
        ("--head toolchain=nowhere", "There is no toolchain"),
        ("--head backend=cuda", "backend"),
        ("--head spec=nowhere.mlir", "There is no tuning spec"),
        ("--head kernels=nowhere", "There is no kernel file"),
        (f"--head kernels={EXAMPLES}/kernels", "--base kernels=PATH"),
        ("--head env=1", "NAME=VALUE"),
        ("--head env=CUDA_VISIBLE_DEVICES=1", "one card"),
        ("--head flags='", "Cannot split"),
        ("--base backend=iree --head backend=torch --backend iree", "leave out --backend"),
        ("--backend torch --head flags=--a", "No chosen backend"),
        ("--backend torch --target gfx942 --suite quick", "nothing to compile"),
        ("--target gfx942 --time-identical", "only builds"),
        ("--project mine", "--save"),
        ("--metric compile", "compile_s"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(cli, arguments, words):
    done = cli("ab", *arguments.split(), status=2)
    assert words in done.err
    assert "Building" not in done.err
