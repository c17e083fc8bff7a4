"""Where `import` and uploads put a run, and when they ask."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

import kernwatch
from fake_github import Repository
from kernwatch.alerts.update import update_alerts
from kernwatch.errors import InputError
from kernwatch.formats.runfile import packed, write_packed
from kernwatch.model.alert import Triage
from kernwatch.model.run import iso
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import add_triage
from kernwatch.store.ingest import ingest
from kernwatch.workflows.context import Context
from kernwatch.workflows.dashboard import store_upload
from made_up import gemm, result, run, sha

FUTURE = "2136-01-01T00:00:00Z"
NEW = ("--commit", sha("new"), "--date", "2025-04-01")


def made(name="made", date=None, **labels):
    data = run(name, [result(gemm(64))], device="Card")
    revision = replace(data.run.revision, **labels)
    return replace(data, run=replace(data.run, revision=revision, date=date or data.run.date))


def labels(runs, *keys):
    return [tuple(row[key] for key in keys) for row in runs() if row["device"] == "Card"]


def regressions(cli):
    return [a["id"] for a in cli("alerts", "--format", "json").json() if a["kind"] == "regression"]


def test_a_file_with_no_branch_joins_master(cli, nights, table, runs):
    (alert,) = regressions(cli)
    assert "The branch is master" in cli("import", table(), *NEW).err
    assert labels(runs, "project", "branch") == [("iree", "master")]
    assert regressions(cli) == [alert]


def test_names_take_the_stores_spelling(cli, nights, table, runs, configure, tmp_path):
    cli("import", table(branch="main"), *NEW, "--project", "IREE")
    write_packed(tmp_path / "run.jsonl.gz", made(project="Iree"))
    assert "Iree is iree and main is master" in cli("import", tmp_path / "run.jsonl.gz").err
    configure(branch="main")
    cli("import", table(time_us=7), *NEW)
    assert labels(runs, "project", "branch") == [("iree", "master")] * 3
    cli("import", table(time_us=8), *NEW, "--branch", "main")
    assert ("main",) in labels(runs, "branch")


def test_the_project_is_the_only_one_or_the_one_with_evidence(cli, repo, table, runs, configure):
    cli("import", table(), "--commit", repo.nights[0], "--project", "triton")
    cli("import", table(), *NEW)
    cli("import", table(), "--commit", sha("iree"), "--project", "iree")
    other = "--commit", sha("other"), "--date", "now"
    assert "--project NAME" in cli("import", table(), *other, status=2).err
    cli("import", table(time_us=7), "--commit", sha("new")[:7])
    cli("import", table(), "--commit", repo.nights[5], "--repo", repo.folder)
    assert [row["project"] for row in runs()] == ["iree", *["triton"] * 4]
    configure(project="iree")
    cli("import", table(), *other)
    assert len(runs("--project", "iree")) == 2


def test_another_repository_is_not_taken_for_the_only_project(cli, nights, table, tmp_path):
    flags = "--repo", tmp_path / "other", "--commit", Repository(tmp_path / "other").commit()
    assert "--project NAME" in cli("import", table(), *flags, status=2).err
    cli("import", table(), *flags, "--project", "triton")


def test_a_stored_commit_keeps_its_branch_and_date(cli, nights, table, runs):
    cli("import", table(), *NEW, "--branch", "release/1.1")
    cli("import", table(time_us=7), "--commit", sha("new"))
    assert labels(runs, "branch", "commit_date") == [("release/1.1", "2025-04-01T00:00:00Z")] * 2


def test_several_branches_and_no_main_one_is_a_question(cli, table):
    for name in ("one", "two"):
        cli("import", table(), "--commit", sha(name), "--date", "now", "--branch", name)
    assert "--branch NAME" in cli("import", table(), *NEW, status=2).err


@pytest.mark.parametrize("source", ["flag", "settings", "python"])
def test_an_old_file_takes_its_date_from_git_or_asks(
    cli, repo, table, runs, configure, source, tmp_path
):
    old, new = repo.nights[2], repo.nights[9]
    cli("import", table(), "--commit", "master", "--repo", repo.folder)
    file = table(f"times@{old[:7]}.csv", 160)
    assert "--date" in cli("import", file, status=2).err
    assert len(runs()) == 1
    if source == "settings":
        configure(repo=repo.folder)
    for _ in range(2):
        if source == "python":
            kernwatch.import_files(file, repo=repo.folder)
        else:
            cli("import", file, *["--repo", repo.folder] * (source == "flag"))
    assert sorted(labels(runs, "date", "commit", "branch", "order_source")) == [
        ("2025-03-01T00:03:00Z", old, "master", "git"),
        ("2025-03-01T00:10:00Z", new, "master", "git"),
    ]
    assert cli("results", "--format", "json").json()[0]["commit"] == new


def test_the_repository_gives_each_files_branch(cli, nights, repo, table, runs, configure):
    repo.git("switch", "--quiet", "--create", "release/1.1", repo.nights[4])
    fix = repo.commit()
    files = [table(f"{name}.csv", commit=name[:8]) for name in (fix, repo.nights[3], sha("lost"))]
    assert "has no one commit" in cli("import", *files, "--repo", repo.folder, status=2).err
    placed = {(fix, "release/1.1"), (repo.nights[3], "master")}
    assert set(labels(runs, "commit", "branch")) == placed
    configure(repo=repo.folder, branch="master")
    assert ": 0 stored" in cli("import", *files[:2]).err
    configure(repo=repo.folder / "gone")
    cli("import", files[2], "--date", "now")


def test_only_a_projects_first_commit_needs_no_date(cli, table, runs):
    first, second = (table(f"{name}.csv", commit=sha(name)) for name in "ab")
    cli("import", first, second, status=2)
    assert not runs()
    cli("import", first, table(commit=sha("b"), date="2025-01-01"), second, status=2)
    assert labels(runs, "commit") == [(sha("b"),)]
    cli("import", first, "--project", "another")
    for _ in range(2):
        cli("import", first, "--project", "iree", "--date", "now")
    assert len(runs()) == 3
    assert cli("results", "--project", "iree", "--format", "json").json()[0]["commit"] == sha("a")


def test_a_date_over_a_day_ahead_is_refused_from_every_source(cli, db, repo, table, runs, tmp_path):
    write_packed(file := tmp_path / "run.jsonl.gz", made(date=FUTURE))
    write_packed(other := tmp_path / "other.jsonl.gz", made(commit_date=FUTURE))
    repo.git("commit", "--quiet", "--allow-empty", "--message", "x")
    text = repo.git("cat-file", "commit", "HEAD").replace("> 17", "> 37")
    (tmp_path / "commit").write_text(text)
    late = repo.git("hash-object", "-w", "-t", "commit", tmp_path / "commit")
    for arguments in (
        (table(), *NEW[:3], FUTURE),
        (table("times-2099-01-01.csv"), *NEW[:2]),
        (table("column.csv", date=FUTURE), *NEW[:2]),
        (table(), "--repo", repo.folder, "--commit", late, "--branch", "master"),
        (file,),
        (other,),
    ):
        assert "over a day ahead" in cli("import", *arguments, status=2).err
    with pytest.raises(InputError, match="over a day ahead"):
        store_upload(packed([made(date=FUTURE)]), 1 << 20, Context(Settings(), db))
    assert not runs()
    cli("import", table(), *NEW[:3], iso(datetime.now(UTC) + timedelta(hours=23)))
    cli("import", file, "--date", "now")
    assert len(runs()) == 2


def test_one_bad_date_costs_only_its_own_rows(cli, table, runs):
    file = table(commit=sha("good"), date="2025-01-01")
    bad = table("bad.csv", commit=sha("bad"), date=FUTURE).read_text().split("\n")[1]
    file.write_text(file.read_text() + bad)
    (report,) = cli("import", file, "--format", "json", status=2).json()
    assert (report["read"], report["stored"], report["refused"]) == (2, 1, 1)
    assert labels(runs, "commit") == [(sha("good"),)]


def test_a_future_decision_is_refused_and_a_stored_one_yields(cli, db, nights, tmp_path):
    (alert,) = regressions(cli)
    notes = tmp_path / "notes.csv"
    notes.write_text(f"alert,time,state,note,link\n{alert},{FUTURE},accepted,,\n")
    assert "over a day ahead" in cli("import", notes, status=2).err
    assert regressions(cli) == [alert]
    add_triage(Store(db), [Triage(alert, FUTURE, "accepted", "", "")])
    update_alerts(Store(db), settings=Settings())
    assert regressions(cli) == []
    cli("triage", alert, "open")
    assert regressions(cli) == [alert]
    cli("import", notes)


def test_fewer_than_seven_digits_are_refused(cli, repo, table, runs):
    for arguments in (
        (table(), "--commit", "1234"),
        (table(), "--commit", "123456"),
        (table(), "--commit", repo.nights[0][:6], "--repo", repo.folder),
        (table("column.csv", commit="12345"),),
        (table("2025-01-01.sha_12345.timestamp_1735689600/times.csv"),),
    ):
        assert "at least 7 digits" in cli("import", *arguments, status=2).err
    assert not runs()
    cli("import", table(), "--commit", "1234567")
    assert cli("results", "--commit", "1234", "--format", "json").json()[0]["commit"] == "1234567"


def test_a_store_that_holds_such_labels_is_copied_whole(cli, db, runs, tmp_path):
    odd = [made("late", FUTURE), made("short", commit="1234"), made("m", branch="master")]
    ingest(store := Store(db), odd)
    store.journal_folder.mkdir(exist_ok=True)
    for data in odd:
        write_packed(store.journal_folder / f"{data.run.id}.jsonl.gz", data)
    add_triage(store, [Triage("a1b2", FUTURE, "accepted", "", "")])
    update_alerts(Store(db), settings=Settings())
    files = tmp_path / "notes.csv", tmp_path / "all.csv"
    cli("export", "--notes", files[0], "--output", files[1])
    keys = "run", "commit", "branch", "date"
    for name, sources in {"exported": files, "journal": [store.journal_folder]}.items():
        cli("import", *sources, "--db", copy := tmp_path / f"{name}.duckdb")
        found = labels(lambda copy=copy: runs("--db", copy), *keys)
        assert sorted(found) == sorted(labels(runs, *keys))
        assert len(kernwatch.open_store(copy).decisions()) == 1
    assert ": 0 stored" in cli("import", *files).err


def test_an_upload_joins_master(db, nights, runs):
    store_upload(packed([made(project="IREE")]), 1 << 20, Context(Settings(), db))
    assert labels(runs, "run", "project", "branch") == [("run-made-1", "iree", "master")]


def test_a_release_branch_that_was_stored_first_does_not_take_masters_commits(
    cli, repo, table, runs
):
    repo.git("switch", "--quiet", "--create", "release/1.1", repo.nights[7])
    released = repo.commit()
    cli("import", table(commit=released), "--repo", repo.folder)
    shared, later = table("old.csv", commit=repo.nights[3]), table("new.csv", commit=repo.nights[9])
    assert "on master, release/1.1" in cli("import", shared, "--repo", repo.folder, status=2).err
    cli("import", later, "--repo", repo.folder)
    cli("import", shared, "--repo", repo.folder)
    assert {run["commit"]: run["branch"] for run in runs()} == {
        released: "release/1.1",
        repo.nights[3]: "master",
        repo.nights[9]: "master",
    }

    (name,) = (run["run"] for run in runs() if run["commit"] == released)
    moved = "amend", name, "--commit", repo.nights[8], "--repo", repo.folder
    assert "Give --branch too" in cli(*moved, status=2).err
    cli(*moved, "--branch", "master")
    assert {run["branch"] for run in runs()} == {"master"}


def test_a_mistyped_year_in_the_past_is_refused(cli, table):
    path = table(commit="a" * 40)
    assert "before 1970" in cli("import", path, "--date", "0226-12-13", status=2).err


def test_check_never_offers_today_as_the_date_of_an_old_import(cli, table, monkeypatch):
    with monkeypatch.context() as release:
        release.setattr("kernwatch.model.run.is_future", lambda _: False)
        cli("import", table(commit="a" * 40), "--date", "2062-01-01")
    (finding,) = cli("check", "--format", "json").json()
    assert "--date DATE` with its true date" in finding["fix"]
