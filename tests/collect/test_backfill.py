"""Backfill, and bisection over releases, with the installed IREE and one real old release."""

import os
import zipfile
from dataclasses import replace
from importlib import metadata

import pytest

from kernwatch.formats.runfile import read_run_file
from kernwatch.runner.job import read_folder
from kernwatch.runner.releases import Releases, parse_release
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import run
from nights import alerts

OLD, NEW = "3.1.0", metadata.version("iree-base-compiler")
OLD_COMMIT = "d2242207764230ad398585a5771f9d54ce91b4c8"
RAGGED = "gemm-2047x1281x1279-nt-f16-f32-f32"
SQUARE = "gemm-1024x1024x1024-nt-f16-f32-f32"
BROKEN_CONV = "conv-1x130x130x320-3x3x320-s2p0-nhwc-f16-f32"
FOR_MI300 = ("--target", "gfx942", "--problem")


@pytest.fixture(scope="module", autouse=True)
def old_release(isolated_from_the_user):
    Releases((), print).toolchain(parse_release(OLD))


@pytest.fixture(autouse=True)
def wheels(old_release, tmp_path, monkeypatch):
    """All that pip can find from here on: the old release and a nightly, as damaged wheels."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    for version in (OLD, "3.2.0rc20250120"):
        (folder / f"iree_base_compiler-{version}-py3-none-any.whl").touch()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


def test_each_release_lands_under_its_own_commit_and_date(cli, tmp_path):
    out, file = tmp_path / "built", tmp_path / "runs.jsonl"
    cli("backfill", NEW, "v3.1", *FOR_MI300, f"{RAGGED},{SQUARE}", "--out", out, "--output", file)
    old, new = cli("runs", "--format", "json").json()
    old, new = sorted((old, new), key=lambda run: run["commit_date"])
    assert (old["commit"], old["commit_date"][:10]) == (OLD_COMMIT, "2025-01-07")
    latest = {row["problem"]: row for row in cli("results", "--format", "json").json()}
    assert latest[RAGGED]["commit"] == new["commit"] != OLD_COMMIT
    assert latest[RAGGED]["codegen"]["matrix_instructions"] > 0
    before = {entry.problem: entry.codegen for entry in read_folder(out / OLD).build.entries}
    assert before[RAGGED]["matrix_instructions"] == 0
    # Its assembly says 0, since this release asks for its LDS at the launch.
    assert before[SQUARE]["lds_bytes"] == (64 + 128) * 68 * 2
    assert (before[SQUARE]["pipeline"], before[SQUARE]["tile"]) == ("VectorDistribute", "64x128")
    assert len(read_run_file(file)) == 2


def test_what_is_stored_is_skipped(cli):
    def runs_after(*arguments):
        cli("backfill", OLD, *FOR_MI300, *arguments)
        return len(cli("runs", "--format", "json").json())

    assert runs_after(RAGGED) == 1
    assert runs_after(RAGGED, "--backend", "iree,torch") == 1
    assert runs_after(f"{RAGGED},{SQUARE}") == 2
    assert runs_after(RAGGED, "--again") == 3


def test_a_release_that_cannot_be_installed_spares_the_rest(cli):
    done = cli("backfill", "3.2.0rc20250120", OLD, *FOR_MI300, RAGGED, status=3)
    assert "Could not collect with 3.2.0rc20250120;" in done.err
    assert [run["commit"] for run in cli("runs", "--format", "json").json()] == [OLD_COMMIT]


def test_an_old_release_is_measured_with_its_own_runtime(cli):
    cli("backfill", OLD, "--device", "cpu", "--problem", "gemm-64x32x64-nn-bf16-f32-bf16")
    (row,) = cli("results", "--format", "json").json()
    assert (row["status"], row["commit"]) == ("ok", OLD_COMMIT)
    assert row["toolchain"]["iree-runtime"].startswith(OLD)


def test_bisecting_releases_skips_one_that_does_not_install(cli, wheels):
    arguments = ("--codegen", "matrix_instructions", "--find-links", wheels, "--format", "json")
    found = cli("bisect", OLD, NEW, *FOR_MI300, RAGGED, *arguments).json()
    assert (found["outcome"], found["suspects"]) == ("range", ["3.2.0rc20250120", NEW])
    assert found["base_commit"] == OLD_COMMIT
    assert "matrix_instructions 0 → " in found["summary"]


def test_a_bundle_says_how_to_install_each_compiler(cli, tmp_path):
    cli("backfill", OLD, NEW, *FOR_MI300, RAGGED)
    cli("diff", "latest~1", "latest", "--bundle", tmp_path / "bug.zip")
    with zipfile.ZipFile(tmp_path / "bug.zip") as bundle:
        old, new = bundle.read("README.md").decode().split("## new")
    for text, release in ((old, OLD), (new, NEW)):
        assert f"pip install iree-base-compiler=={release} iree-base-runtime=={release}\n" in text
        assert "iree-benchmark-module --device=hip " in text


def alert_of_the_code(cli):
    """Compile time and binary size also differ between releases."""
    listed = cli("alerts", "--format", "json").json()
    (alert,) = [alert for alert in listed if alert["metric"] == "time_us"]
    return alert


def test_an_alert_that_goes_back_a_release_is_bisected_on_its_own_statistic(cli):
    cli("backfill", NEW, "--date", "2024-01-01", *FOR_MI300, RAGGED)
    cli("backfill", OLD, *FOR_MI300, RAGGED)
    alert = alert_of_the_code(cli)
    assert f"{OLD} {NEW}." in cli("bisect", "--alert", alert["id"], status=2).err
    done = cli("bisect", "--alert", alert["id"], OLD, NEW, "--format", "json")
    assert done.json()["statistic"] == "matrix_instructions"
    assert "--codegen chooses another" not in done.err


def test_the_finding_is_written_on_the_alert(cli):
    cli("backfill", OLD, NEW, *FOR_MI300, f"{RAGGED},{BROKEN_CONV}")
    alert = alert_of_the_code(cli)
    found = cli("bisect", "--alert", alert["id"], "--format", "json").json()
    assert (found["statistic"], found["commit"]) == ("builds", alert["commit"])
    after = alert_of_the_code(cli)
    assert found["summary"] in after["note"]
    assert after["state"] == alert["state"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("backfill", "latest"), "not an IREE release"),
        (("backfill", "3.1", "3.2", "--commit", "abcdef1"), "one release only"),
        (("backfill", "3.1", "--target", "gfx942", "--device", "cpu"), "only builds"),
        (("backfill", "iree=3.1", "--target", "gfx942", "--backend", "torch"), "No IREE kernel"),
        (("backfill", "3.1", "--toolchain", "iree=./env"), "its own toolchain"),
        (("bisect", "3.1", "3.99", *FOR_MI300, RAGGED), "finds no IREE 3.99.0. It lists: 3.1.0"),
        (("bisect", "3.9", "3.1", *FOR_MI300, RAGGED), "the oldest first"),
        (("bisect", "3.1", "3.2", "3.3", "--target", "gfx942"), "follows one kernel"),
        (("bisect", "3.1", "3.9", "--codegen", "spill"), "spills"),
        (("bisect", "3.1", "3.9", "--codegen", "spills"), "--target"),
        (("bisect", "a", "b", "--repo", "."), "--build-command"),
        (("bisect",), "two releases"),
    ],
)
def test_bad_input_is_refused(cli, arguments, cause):
    assert cause in cli(*arguments, status=2).err


def test_nightlies_come_before_their_release():
    names = ["3.9.0rc20251101", "3.9.0", "3.9.1", "3.10.0rc20251201", "3.10.0"]
    assert [str(release) for release in sorted(map(parse_release, reversed(names)))] == names


def test_a_failed_build_that_is_gone_is_said_to_fail_again(cli, tmp_path, monkeypatch):
    cli("backfill", OLD, *FOR_MI300, BROKEN_CONV)
    assert "stored all the same" in cli("backfill", NEW, *FOR_MI300, BROKEN_CONV, status=3).err
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "will fail again" in cli("diff", "latest~1", "latest", status=3).err


@pytest.mark.parametrize("metric", ["binary_bytes", "compile_s"])
def test_of_the_other_metrics_only_the_binary_size_is_bisected(cli, db, tmp_path, metric):
    file = tmp_path / "runs.jsonl"
    cli("backfill", OLD, NEW, *FOR_MI300, SQUARE, "--output", file, "--db", tmp_path / "other")
    nights = []
    for day in range(1, 13):
        data = read_run_file(file)[day > 8]
        result = replace(data.measurements[0], codegen=None, cached=False)
        result = replace(result, metrics={metric: 1e6 if day > 8 else 1e4})
        header = {"kind": "built", "device": "gfx942", "target": "gfx942"}
        nights.append(run(f"c{day}", [result], day, metrics=data.run.metrics, **header))
    ingest(Store(db), nights)
    (alert,) = alerts(Store(db))
    assert f"--metric {metric}" in cli("confirm", alert.id, status=2).err
    assert "+++ new/assembly.s" in cli("diff", alert.id).out
    bisecting = "bisect", "--alert", alert.id, OLD, NEW, "--format", "json"
    if metric == "compile_s":
        assert "--codegen code_hash" in cli(*bisecting, status=2).err
    else:
        found = cli(*bisecting).json()
        assert (found["outcome"], found["statistic"]) == ("found", metric)
