"""GEMM in the forms that front ends emit, through real IREE compilers."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from checks import IREE, iree_fault
from kernwatch import paths
from kernwatch.backends import Kernel, Unsupported
from kernwatch.backends.iree import compiler
from kernwatch.backends.iree.lowerings import lower
from kernwatch.model.selection import Selection
from kernwatch.ops import parse_problem
from kernwatch.runner.build.artifacts import benchmark_command, find_artifacts
from kernwatch.runner.build.pool import build_kernels
from kernwatch.runner.plan import make_plan
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains

FORMS = ("form=named", "form=contract", "form=torch")
# From iree-org/iree issue 20446.
MATVEC = "gemm-32000x1x4096-nt-f16-f32-f16"


def kernel_of(problem, form):
    return Kernel(parse_problem(f"gemm-{problem}"), "iree", f"form={form}")


@pytest.mark.parametrize(
    ("problem", "form"),
    [
        # A square operand would also compile if its transpose were left out.
        ("24x24x24-nt-f16-f32-f16", "named"),
        ("b3-17x24x40-tn-i8-i32-i8", "named"),
        ("b2-4x8x12-nn-f16-f16-f16", "named"),
        ("33x20x48-tt-f8E4M3FN-f32-f32", "contract"),
        ("b2-24x24x24-tn-f32-f32-f32", "contract"),
        ("24x24x24-nt-f16-f32-f16", "torch"),
        ("b2-8x16x24-tt-bf16-f32-bf16", "torch"),
    ],
)
def test_a_form_computes_the_product(problem, form, tmp_path):
    assert iree_fault(f"gemm-{problem}", tmp_path, f"form={form}") is None


@pytest.mark.parametrize("problem", ["64x32x16-nt-f16-f32-f16", "b2-64x32x16-nn-bf16-f32-bf16"])
def test_the_torch_dialect_sums_in_f32(problem):
    text = IREE.source(kernel_of(problem, "torch"), "cpu").text
    command = [Path(sys.executable).with_name("iree-compile"), "-", "--compile-to=input"]
    lowered = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert re.search(r"linalg\.\w*matmul .* -> tensor<(2x)?64x32xf32>", lowered.stdout)


@pytest.mark.parametrize(
    ("problem", "form", "reason"),
    [
        ("8x8x8-nn-f16-f16-f16", "torch", "sum in f32, not f16"),
        ("8x8x8-nn-f16-f32-f32", "torch", "their inputs' type, not f32"),
        ("8x8x8-nt-i8-i32-i32", "torch", "no mm or bmm for i8"),
        ("8x8x8-nn-f16-f32-f16", "onnx", "give named or contract or torch"),
        ("8x8x8-nn-f16-f32-f16", "named+split_k=2", "tune the default form"),
    ],
)
def test_what_a_form_cannot_express_is_refused(problem, form, reason):
    with pytest.raises(Unsupported, match=reason):
        IREE.source(kernel_of(problem, form), "gfx942")


def test_only_a_missing_op_makes_a_form_unsupported():
    text = lower(kernel_of("2x3x4-nn-f32-f32-f32", "named")).text
    assert not compiler.parses(text.replace("linalg.matmul", "linalg.no_such_op"))
    assert not compiler.parses(text.replace("linalg.matmul", "no_such_dialect.matmul"))
    assert compiler.parses(text.replace("4x3", "5x3")), "The build reports any other fault."


def test_a_release_that_is_older_than_an_op_has_not_failed(cli):
    problems = "grouped_gemm-e2-8x8x8-even-f16,scaled_gemm-8x8x32-mx-f4E2M1FN-bf16"
    cli("backfill", "3.1.0", "--target", "gfx942", "--problem", problems, status=None)
    assert {
        (row["status"], row["reason"]) for row in cli("results", "--format", "json").json()
    } == {
        ("unsupported", "this IREE compiler has no iree_linalg_ext.gather"),
        ("unsupported", "this IREE compiler has no iree_tensor_ext.bitcast"),
    }


def test_a_benchmark_command_runs_and_needs_no_compiler(tmp_path, monkeypatch):
    kernels = [kernel_of("16x24x8-tn-f32-f32-f32", "torch")]
    built = build_kernels(kernels, "cpu", Toolchains({}, print), Progress(), timeout=300)
    (entry,) = built.entries
    kept = find_artifacts(entry, "cpu")
    (tmp_path / "source.mlir").write_text(kept.source)
    monkeypatch.setattr(compiler, "parses", lambda _: pytest.fail("The compiler was asked."))
    benchmark = f"{benchmark_command(entry, 'cpu')} --benchmark_min_time=1x"
    for tool, *words in map(shlex.split, (kept.compile_command, benchmark)):
        subprocess.run([Path(sys.executable).with_name(tool), *words], cwd=tmp_path, check=True)


def test_a_regression_of_the_named_op_shows_in_its_form_alone(cli):
    selection = "--problem", MATVEC, "--variant", "default,form=named,form=contract"
    cli("backfill", "3.1.0", "3.2.0", "--target", "gfx942", "--backend", "iree", *selection)
    rows = cli("results", "--format", "json").json()
    assert {row["variant"]: row["status"] for row in rows} == {
        "default": "built",
        "form=named": "build_failed",
        "form=contract": "unsupported",
    }
    (alert,) = (one for one in cli("alerts", "--format", "json").json() if one["kind"] == "codegen")
    assert "failed to build" in alert["title"] and "form=named" in alert["reproduce"]
    # The release that is installed has no matmul_transpose_b, and the series goes on.
    cli("build", "--target", "gfx942", "--backend", "iree", *selection)
    assert {row["status"] for row in cli("results", "--format", "json").json()} == {"built"}


def planned_forms(target, **selection):
    chosen = Selection.parse(backend=["iree"], **selection)
    kernels = make_plan(chosen, target, Toolchains({}, print)).kernels
    return [kernel for kernel in kernels if "form" in kernel.params]


def test_the_listed_forms_run_each_night_and_can_express_their_problems():
    sweeps = tomllib.loads((paths.KERNELS / "variants" / "iree.toml").read_text())["sweep"]
    listed = {
        (problem, variant)
        for sweep in sweeps
        for problem in sweep.get("problems", ())
        for variant in sweep["variants"]
    }
    kernels = planned_forms("gfx942")
    assert {(kernel.problem.id, kernel.variant) for kernel in kernels} == listed
    assert {kernel.variant for kernel in kernels} == {*FORMS, "form=generic"}
    for kernel in kernels:
        tensors = (*kernel.problem.inputs, kernel.problem.output)
        assert [own.bytes for own in lower(kernel).signature] == [own.bytes for own in tensors]
    assert not planned_forms("cpu") and not planned_forms("gfx942", suite=["quick"])
