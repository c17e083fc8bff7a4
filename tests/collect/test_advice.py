"""A command that cannot do its job gives advice that fits that command and that cause."""

import re

import pytest

from kernwatch.runner.measure import cards

GEMM = "gemm-8x8x8-nn-f32-f32-f32"
FP8 = "gemm-64x64x64-nt-f8E4M3FNUZ-f32-f16"
BUILD = ["build", "--commit", "abcd1234"]


@pytest.mark.parametrize(
    ("target", "more", "status", "advice"),
    [
        ("gfx942", [], 3, "built for gfx942; measure them on a machine that has one"),
        ("cpu", ["--gpus", "0"], 2, "built for the CPU, so leave --gpus out"),
    ],
)
def test_measure_names_no_flag_that_it_lacks(
    cli, tmp_path, monkeypatch, target, more, status, advice
):
    monkeypatch.setattr(cards, "_survey", lambda *_: [])
    monkeypatch.setattr(cards.host, "gpu_evidence", dict)
    built = tmp_path / "built"
    cli(*BUILD, "--target", target, "--problem", GEMM, "--backend", "torch", "--out", built)
    done = cli("measure", built, "--output", tmp_path / "run.jsonl", *more, status=status)
    assert advice in done.err
    assert "--device" not in done.err


def test_an_unsupported_selection_is_not_blamed_on_the_machine(cli):
    done = cli(*BUILD, "--target", "gfx90a", "--problem", FP8, "--backend", "iree", status=3)
    assert "gfx90a has no fp8 types. Change the selection." in done.err


def test_a_mistyped_variant_beside_a_good_one_is_named(cli):
    variants = ["--backend", "iree", "--variant", "default,tile=3"]
    done = cli(*BUILD, "--target", "gfx942", "--problem", GEMM, *variants)
    assert "tile=3 is not of the form tile=MxNxK" in done.err


def test_unsupported_kernels_do_not_hide_why_the_rest_failed(cli, faulty):
    problems = ["--problem", f"{FP8},{FP8.replace('64', '32')},{GEMM}"]
    variant = ["--backend", "faulty", "--variant", "fault=build_error"]
    done = cli(*BUILD, "--target", "gfx90a", *problems, *variant, status=3)
    assert "1 build_failed" in done.err
    assert "2 unsupported" in done.err
    assert "The commonest reason: no such instruction" in done.err


def test_a_sweep_that_adds_nothing_says_so(cli):
    done = cli(*BUILD, "--target", "cpu", "--problem", GEMM, "--backend", "torch", "--sweep")
    assert "--sweep adds no variant" in done.err


def test_shards_complete_their_run_even_if_one_is_empty_and_print_no_other_id(cli):
    selection = ["--target", "gfx942", "--problem", GEMM, "--backend", "iree"]
    printed = "".join(cli(*BUILD, *selection, "--shard", f"{i}/2").err for i in (1, 2))
    (run,) = cli("runs", "--format", "json").json()
    assert run["state"] == "complete"
    assert set(re.findall(r"\d{8}T\d{6}-\w+", printed)) <= {run["run"]}
    assert "Shard 2/2 on gfx942" in printed
