"""A job that cannot end well is refused before it starts, and one that is partly done fails."""

import gzip
import shutil
import zipfile

import duckdb
import pytest

from kernwatch import paths
from kernwatch.model.device import KNOWN_TARGETS
from kernwatch.runner.progress import Budget, OutOfTime
from made_up import gemm

WHERE = ["--commit", "abc1234", "--device", "MI300X", "--backend", "iree"]
ONE_KERNEL = ["--problem", gemm(64), "--backend", "iree"]


@pytest.fixture
def times(tmp_path):
    (folder := tmp_path / "night").mkdir()
    (folder / "times.csv").write_text(f"problem,time_us\n{gemm(64)},10\n{gemm(128)},20\n")
    return folder / "times.csv"


@pytest.fixture
def spoilt(times):
    times.write_text(times.read_text().replace(",20", ",twenty"))
    return times


@pytest.mark.parametrize("form", ["file", "url", "zip"])
def test_an_import_that_refused_a_row_stores_the_rest_and_is_2(form, cli, spoilt, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "night.zip", "w") as file:
        file.write(spoilt, spoilt.name)
    forms = {"file": spoilt, "url": spoilt.parent.as_uri(), "zip": archive}
    for more in (["--dry-run"], [], []):
        assert "line 3" in cli("import", forms[form], *WHERE, *more, status=2).err
    assert [row["time_us"] for row in cli("results", "--format", "json").json()] == [10]


def test_a_mended_file_imports_with_0(cli, spoilt):
    cli("import", spoilt, *WHERE, status=2)
    spoilt.write_text(spoilt.read_text().replace("twenty", "20"))
    cli("import", spoilt, *WHERE)
    assert {row["time_us"] for row in cli("results", "--format", "json").json()} == {10, 20}


def test_a_damaged_decision_in_an_imported_journal_is_2(cli, db, times, tmp_path):
    cli("import", times, *WHERE)
    cli("hide", "latest")
    journal, other = db.with_suffix(".runs"), ["--db", tmp_path / "other.duckdb"]
    with (journal / ".logbook/events.jsonl").open("a") as file:
        file.write("{damaged\n")
    assert "events.jsonl, line 2" in cli("import", journal, *other, status=2).err
    assert len(cli("runs", "--hidden", "--format", "json", *other).json()) == 1


def test_a_run_file_that_is_cut_short_is_stored_as_partial(cli, db, times, tmp_path):
    cli("import", times, *WHERE)
    whole = gzip.decompress(next(db.with_suffix(".runs").glob("*.gz")).read_bytes())
    (cut := tmp_path / "cut.jsonl").write_bytes(whole[:-10])
    assert "is partial" in cli("import", cut, "--db", tmp_path / "other.duckdb").err


def test_a_roofline_that_lacks_a_refused_row_is_drawn_and_is_2(cli, spoilt, tmp_path):
    done = cli("roofline", spoilt, "--backend", "iree", "--plot", tmp_path / "r.html", status=2)
    assert "1 refused row" in done.err and (tmp_path / "r.html").exists()


def test_alerts_that_cannot_be_updated_are_3(cli, times, monkeypatch):
    monkeypatch.setattr("kernwatch.alerts.update.update_alerts", lambda *_, **__: 1 / 0)
    assert "alerts could not be updated" in cli("import", times, *WHERE, status=3).err
    assert len(cli("results", "--format", "json").json()) == 2


def test_a_lost_store_does_not_pass_for_one_without_alerts(cli, db, times):
    cli("import", times, *WHERE)
    db.unlink()
    for command in (["alerts"], ["notify", "--dry-run"]):
        assert "kernwatch rebuild" in cli(*command, status=3).err
    cli("rebuild")
    cli("alerts")


def test_a_budget_that_ends_inside_a_query_is_out_of_time():
    connection = duckdb.connect()
    with pytest.raises(OutOfTime), Budget(0.05).enforced():
        while True:
            connection.execute(
                "CREATE OR REPLACE TABLE t AS SELECT sum(range) FROM range(1e8::INT)"
            )
    with pytest.raises(RuntimeError), Budget(600).enforced():
        raise RuntimeError


@pytest.mark.parametrize(
    "command",
    [
        "build --target gfx9999",
        "build --target mi300",
        "backfill 3.9 --target gfx9999",
        "bisect 3.9 3.10 --codegen spills --target gfx9999",
    ],
)
def test_an_unknown_target_is_refused_with_the_known_ones(command, cli, db):
    error = cli(*command.split(), *ONE_KERNEL, status=2).err
    assert "Unknown target" in error and ", ".join(KNOWN_TARGETS) in error
    assert not list(db.parent.iterdir())


def test_iree_is_no_judge_of_an_nvidia_target(cli, monkeypatch):
    monkeypatch.setattr(
        "kernwatch.runner.toolchains.Toolchains.installed", lambda _, b: b == "iree"
    )
    assert "Unknown target" in cli("build", "--target", "sm_999", *ONE_KERNEL, status=2).err


def test_an_unlisted_target_that_the_compiler_knows_is_built(cli, monkeypatch):
    monkeypatch.setattr("kernwatch.runner.build.pool.KNOWN_TARGETS", ())
    cli("build", "--target", "gfx1100", *ONE_KERNEL)
    (row,) = cli("results", "--format", "json").json()
    assert (row["device"], row["status"]) == ("gfx1100", "built")


@pytest.fixture
def workspace(cli, tmp_path, monkeypatch):
    """kernwatch's checkout lies in a workflow's workspace, and no store is named."""
    (folder := tmp_path / "workspace").mkdir()
    monkeypatch.setattr(paths, "default_store", lambda: folder / "data/kernwatch.duckdb")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(folder))
    monkeypatch.delenv("KERNWATCH_DB")
    return folder


@pytest.mark.parametrize(
    "command", ["collect", "build --target gfx942", "backfill 3.9 --out built", "import times.csv"]
)
def test_the_default_store_in_a_workspace_is_refused_before_any_work(command, cli, workspace):
    assert "--db FILE" in cli(*command.split(), status=2).err
    assert not list(workspace.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "collect --db {}/store.duckdb",
        "collect --output {}/run.jsonl",
        "collect --publish {}/bucket",
        "build --target gfx942 --out {}/built",
        "backfill 3.9 --target gfx942 --out {}/built",
        "backfill 3.9 --output {}/run.jsonl",
    ],
)
def test_a_store_an_output_or_a_bucket_will_do(command, cli, workspace):
    """Each gets as far as its selection."""
    arguments = [word.format(workspace) for word in command.split()]
    device = [] if "--target" in arguments else ["--device", "cpu"]
    assert "Unknown suite" in cli(*arguments, *device, "--suite", "slow", status=2).err


def test_a_default_store_outside_the_workspace_is_used(cli, workspace, times, monkeypatch):
    shutil.rmtree(workspace)
    monkeypatch.setenv("GITHUB_WORKSPACE", f"{workspace}-of-iree")
    cli("import", times, *WHERE)
    assert paths.default_store().exists()
