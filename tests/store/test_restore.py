"""A backup, an export and an old file give back all that the store had."""

import csv
import io
import shutil
from dataclasses import replace

import pytest

import kernwatch
from kernwatch.errors import JobError
from kernwatch.formats.runfile import packed_name, write_packed
from kernwatch.model.alert import Confirmation, Triage
from kernwatch.store import events
from kernwatch.store.backup import back_up
from kernwatch.store.check import check_store
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.rebuild import rebuild_store, restore_store
from kernwatch.workflows.publish import note_unsent
from made_up import gemm, result, run
from nights import alerts, blank_anchor
from released import FIXTURES, require_rows


def add(store, *runs):
    for data in runs:
        write_packed(store.journal_folder / packed_name(data.run.id), data)
    ingest(store, runs)
    return store


def night(day, **header):
    return run(f"c{day}", [result(gemm(n), 100.0 + n) for n in (1, 2)], day, **header)


def names(cli, *flags):
    return [row["run"] for row in cli("runs", "--format", "json", *flags).json()]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("lost", ["nothing", "the file", "the journal", "one of each"])
def test_what_came_after_the_backup_is_kept(lost, db, cli, contents, tmp_path):
    store, folder = add(Store(db), night(1)), tmp_path / "backups"
    back_up(store, folder, as_folder=True)
    backup = back_up(add(store, night(2)), folder)
    add(store, night(3))
    events.add_triage(store, [Triage("a", "2025-01-05T00:00:00Z", "accepted")])
    events.set_hidden(store, "run-c2-2", hidden=True)
    before, backups = contents(store), files(folder)
    if lost == "the journal":
        shutil.rmtree(store.journal_folder)
    elif lost != "nothing":
        db.write_bytes(b"rot" * 5000)
    if lost == "one of each":
        (store.journal_folder / "run-c1-1.jsonl.gz").write_bytes(b"rot")
    replaced = db.read_bytes()

    assert str(backup.path) in cli("restore", folder).err
    assert contents(store) == before and files(folder) == backups
    assert [path.read_bytes() for path in db.parent.glob("*.before-restore-*")] == [replaced]


def test_a_backup_is_whole(history, cli, contents, tmp_path):
    bucket, before = tmp_path / "bucket", contents(history)
    note_unsent(history, str(bucket), "run-c1-1")
    with events.sending(history, "hook", ["late"]):
        pass
    cli("backup", backup := tmp_path / "backup.duckdb")
    new = Store(tmp_path / "new/store.duckdb")
    cli("restore", backup, "--db", new.path)
    assert contents(new) == before
    assert events.read_receipts(new, "hook") == {"late"}
    owed = [
        [p.relative_to(s.journal_folder) for p in s.journal_folder.glob(".unsent/*/*")]
        for s in (history, new)
    ]
    assert owed[0] == owed[1] != []


def test_a_backup_of_format_1_is_restored_and_left_as_it_is(db, tmp_path):
    shutil.unpack_archive(FIXTURES / "format1/store.zip", folder := tmp_path / "old")
    before = files(folder)
    assert restore_store(Store(db), folder / "store.duckdb").losses == []
    require_rows(Store(db), FIXTURES / "format1")
    (Store(db).journal_folder / "run-c1-1.jsonl.gz").unlink()
    (Store(db).logbook_folder / "checksums.jsonl").unlink()
    rebuild_store(Store(db))  # That run's file is now of format 2, and the backup's is no damage.
    assert check_store(Store(db)).findings == []
    assert restore_store(Store(db), folder / "store.duckdb").corrected == {}
    assert files(folder) == before


def test_another_stores_backup_needs_a_flag_unless_the_runs_go_on_from_it(db, cli, tmp_path):
    backup = back_up(add(Store(tmp_path / "a/a.duckdb"), night(1)), tmp_path / "backup.duckdb").path
    add(Store(db), night(2, project="triton"))
    assert "--merge" in cli("restore", backup, status=2).err
    assert names(cli) == ["run-c2-2"]
    cli("restore", backup, "--merge")
    assert sorted(names(cli)) == ["run-c1-1", "run-c2-2"]

    later = add(Store(tmp_path / "b/b.duckdb"), night(2))
    assert "no run in common" in cli("restore", backup, "--db", later.path).err


def test_a_bad_backup_changes_nothing(db, cli, tmp_path):
    backup = back_up(add(Store(db), night(1)), tmp_path / "far/backup.duckdb").path
    backup.write_bytes(backup.read_bytes()[:20_000])
    (empty := tmp_path / "empty").mkdir()
    before = files(db.parent)
    assert "is damaged" in cli("restore", backup, status=3).err
    for wrong in (db, empty, empty / "none.duckdb"):
        cli("restore", wrong, status=2)
    assert files(db.parent) == before


@pytest.mark.parametrize("later", ["a run", "the rest of a run", "a decision", "a bare run file"])
def test_an_old_file_beside_a_newer_journal_is_refused(later, db, cli, contents):
    whole = night(2)
    store = add(Store(db), night(1), replace(whole, measurements=[], complete=False))
    old = db.read_bytes()
    if later == "a decision":
        events.set_hidden(store, "run-c1-1", hidden=True)
    else:
        add(store, whole if later == "the rest of a run" else night(3))
    before = contents(store)
    cli("runs")
    db.write_bytes(old)
    if later == "a bare run file":
        shutil.rmtree(store.logbook_folder)

    assert "kernwatch rebuild" in cli("runs", status=3).err
    for ask in (kernwatch.open_store(db).runs, Store(db).require_history):
        with pytest.raises(JobError, match="older than its journal"):
            ask()
    alone = shutil.copy(db, db.with_name("alone.duckdb"))
    assert len(names(cli, "--db", alone)) == 2
    cli("rebuild")
    assert contents(store) == before


@pytest.mark.parametrize("ending", ["csv", "json", "parquet"])
def test_an_export_is_whole(ending, history, cli, contents, tmp_path):
    described = {"selection": {"op": ["gemm"]}, "attributes": {"side": "b"}}
    add(history, night(15, ancestors=["c14", "c13"], **described))
    seen, file, new = alerts(history), tmp_path / f"all.{ending}", Store(tmp_path / "new.duckdb")
    cli("triage", seen[0].id, "accepted")
    cli("export", "--output", file)
    for _ in range(2):
        cli("import", file, "--db", new.path)
    assert contents(new) == contents(history)
    assert alerts(new) == alerts(history)
    with new.read() as connection:
        assert connection.execute("SELECT count(*) FROM ancestry").fetchall() == [(2,)]


def test_an_exports_rows_show_no_hidden_run_and_some_of_them_bring_none(db, cli, tmp_path):
    events.set_hidden(add(Store(db), night(1), night(2)), "run-c2-2", hidden=True)
    text, file = cli("export").out, tmp_path / "some.csv"
    assert [row["time_us"] for row in csv.DictReader(io.StringIO(text))] == ["101.0", "102.0"]
    assert "piece" not in cli("export", "--op", "gemm").out

    file.write_text("".join(text.splitlines(keepends=True)[:2]))
    other = tmp_path / "other.duckdb"
    assert "no longer" in cli("import", file, "--db", other).err
    assert names(cli, "--hidden", "--db", other) == []
    file.write_text(text.replace("piece 1 of 1 /Td6", "piece 1 of 1 /Td7"))
    assert "is damaged" in cli("import", file, "--db", other, status=2).err
    file.write_text(text)
    cli("import", file, "--db", other)
    assert names(cli, "--hidden", "--db", other) == ["run-c2-2"]
    assert [row["kernels"] for row in cli("runs", "--format", "json", "--db", other).json()] == [2]


def test_export_and_import_say_whether_they_are_whole(db, cli, tmp_path, monkeypatch):
    events.set_hidden(add(Store(db), night(1), night(2)), "run-c2-2", hidden=True)
    said = cli("export", "--output", file := tmp_path / "all.csv").err
    assert "1 hidden run and 0 triage notes" in said and "results only" not in said
    other = tmp_path / "other.duckdb"
    assert "Only its rows" in cli("import", file, "--device", "x", "--db", other).err
    monkeypatch.setattr("kernwatch.workflows.export.MAX_LINES", 2)
    assert "results only" in cli("export").err


def test_a_confirmation_counts_from_the_same_run_in_another_store(db, cli, tmp_path):
    store, other = add(Store(db), night(2)), add(Store(tmp_path / "other.duckdb"), night(1))
    confirmation = Confirmation("a", "r", "2025-01-03T00:00:00Z", "noise", [], 1)
    events.add_confirmation(store, confirmation, blank_anchor(confirmation))
    cli("export", "--output", file := tmp_path / "all.json")
    cli("import", file, store.journal_folder, "--db", other.path)
    with other.read() as connection:
        assert [one.last_run_key for one in events.read_confirmations(connection)] == [2]
