"""Tuning specs, with real IREE builds for gfx942."""

import shutil

import pytest

from kernel_project import EXAMPLES, Project, at, place, write

SPEC = (EXAMPLES / "specs/square_tiles.mlir").read_text()
MATCHED, OTHER = "gemm-2048x1024x1280-nt-f16-f32-f32", "gemm-64x64x64-nt-f16-f32-f32"
BUILD = ("build", "--target", "gfx942", "--backend", "iree", "--problem")
TUNED = ("gemm", "spec=tuned")


@pytest.fixture
def project(tmp_path):
    return Project(write(tmp_path, {"specs/tuned.mlir": SPEC}))


def test_a_spec_says_which_kernels_it_applied_to(project):
    project.run(*BUILD, f"{MATCHED},{OTHER}", "--spec", "specs/tuned.mlir", *at(1))
    assert f"The tuning spec tuned applied to 1 of 2 IREE kernels: {MATCHED}." in project.said
    matched, other = (project.results(1, "--problem", name) for name in (MATCHED, OTHER))
    assert matched[TUNED]["codegen"]["tile"] == "128x128"
    assert matched["gemm", "default"]["codegen"]["tile"] != "128x128"
    assert other[TUNED]["status"] == "unsupported"
    assert other[TUNED]["reason"] == "the tuning spec tuned does not apply to it"

    project.run(*BUILD, f"{MATCHED},{OTHER}", *at(2))
    assert project.json("alerts") == [], "A spec that is left out is no missing kernel."


def test_an_edit_stays_in_the_series_and_one_that_stops_applying_is_an_alert(project, monkeypatch):
    write(project.folder, {"conf/kernwatch.toml": 'specs = { tuned = "any name.mlir" }'})
    monkeypatch.setenv("KERNWATCH_CONFIG", str(project.folder / "conf/kernwatch.toml"))
    wider = SPEC.replace("[128, 128, 0], subgroup = [4, 4", "[128, 256, 0], subgroup = [4, 8")
    for day, spec in enumerate((SPEC, wider, SPEC.replace("[2048]", "[2047]")), 1):
        write(project.folder, {"conf/any name.mlir": spec})
        project.run(*BUILD, MATCHED, *at(day))
    assert "applied to none of 1 IREE kernel" in project.said
    tiles = [project.results(day)[TUNED]["codegen"]["tile"] for day in (1, 2)]
    assert tiles == ["128x128", "128x256"]
    (alert,) = (alert for alert in project.json("alerts") if alert["kind"] == "codegen")
    (kernel,) = alert["kernels"]
    assert kernel["variant"] == "spec=tuned" and "does not apply" in kernel["reason"]
    assert "the tuning spec" in alert["title"]


def test_a_built_folder_holds_its_spec(project):
    named = "--spec", "fast=specs/tuned.mlir", "--variant", "spec=fast"
    project.run(*BUILD, MATCHED, *named, "--out", "out", *at(1))
    shutil.rmtree(project.folder / "specs")
    assert list(project.results(1)) == [("gemm", "spec=fast")]
    copies = project.folder.glob("out/kernels/*/tuning-spec.mlir")
    assert [copy.read_text() for copy in copies] == [SPEC]


def test_a_compiler_flag_may_name_a_spec_by_a_relative_path(project):
    flag = "--compiler-flag=--iree-codegen-tuning-spec-path=specs/tuned.mlir"
    project.run(*BUILD, MATCHED, flag, *at(1))
    assert [row["codegen"]["tile"] for row in project.results(1).values()] == ["128x128"]


def test_a_faulty_spec_is_named_with_its_line_and_costs_only_its_series(project):
    write(project.folder, {"specs/tuned.mlir": SPEC.replace("annotate", "anotate")})
    project.run(*BUILD, MATCHED, "--spec", "specs/tuned.mlir", *at(1))
    rows, line = project.results(1), place(project.folder / "specs/tuned.mlir", "anotate")
    assert (rows["gemm", "default"]["status"], rows[TUNED]["status"]) == ("built", "build_failed")
    assert rows[TUNED]["reason"].startswith(line)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--spec absent.mlir", "There is no tuning spec absent.mlir"),
        ("--spec specs/tuned.mlir --spec tuned=specs/tuned.mlir", "NAME=FILE"),
        ("--variant spec=tuned", "--spec FILE adds one"),
    ],
)
def test_a_mistake_names_its_fix(project, arguments, words):
    project.run(*BUILD, MATCHED, *arguments.split(), *at(1), status=2)
    assert words in project.said


def test_a_spec_of_the_settings_that_is_gone_costs_only_itself(project, monkeypatch):
    write(project.folder, {"kernwatch.toml": 'specs = { old-one = "gone.mlir" }'})
    monkeypatch.setenv("KERNWATCH_CONFIG", str(project.folder / "kernwatch.toml"))
    project.run(*BUILD, MATCHED, *at(1))
    assert "Left out the tuning spec old-one: there is no" in project.said
    assert list(project.results(1)) == [("gemm", "default")]
