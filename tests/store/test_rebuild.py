import gzip
import shutil

import duckdb

from kernwatch.alerts.listing import get_alert
from kernwatch.settings import load_settings
from kernwatch.store.database import Store
from made_up import sha
from nights import alerts


def test_a_destroyed_store_comes_back_whole_and_the_old_file_is_kept(history, cli, contents):
    before, (alert,) = contents(history), alerts(history)
    assert (alert.state, alert.commit) == ("acknowledged", sha("c9"))
    assert all(before.values())
    history.path.write_bytes(b"\0" * 5000)
    assert "kernwatch rebuild" in cli("runs", status=3).err
    assert cli("check", "--format", "json", status=3).json()[0]["check"] == "readable"

    assert "1 triage note" in cli("rebuild").err
    assert contents(history) == before
    assert get_alert(history, alert.id, settings=load_settings()) == alert
    (kept,) = history.path.parent.glob("store.before-rebuild-*")
    assert kept.read_bytes() == b"\0" * 5000


def test_notes_outlive_a_new_store_that_took_the_lost_ones_place(history, cli):
    (alert,) = alerts(history)
    history.path.unlink()
    assert "kernwatch rebuild" in cli("import", history.journal_folder).err
    # Run files alone give the alert another id, which is why the logbook keeps its anchor.
    (other,) = alerts(history)
    assert other.id != alert.id and other.state == "open"
    assert "took a lost store's place" in cli("runs").err

    cli("rebuild")
    assert "lost store" not in cli("runs").err
    assert [(found.id, found.state) for found in alerts(history)] == [(alert.id, "acknowledged")]
    assert get_alert(history, other.id, settings=load_settings()).id == alert.id


def test_what_only_the_store_has_is_found_by_check_and_saved_by_rebuild(history, cli, contents):
    before, folder = contents(history), history.journal_folder
    shutil.rmtree(history.logbook_folder)
    (folder / "a-second.jsonl.gz").unlink()
    (folder / "run-c2-2.jsonl.gz").write_bytes(b"rot")
    cut = folder / "run-c3-3.jsonl.gz"
    cut.write_bytes(gzip.compress(gzip.decompress(cut.read_bytes())[:-20]))
    with duckdb.connect(history.path) as connection:
        connection.execute("INSERT INTO results FROM results WHERE run_key = 4 LIMIT 2")
        connection.execute("UPDATE results SET time_us = time_us + 0.01 WHERE run_key = 6")
        connection.execute("DELETE FROM commits WHERE commit = ?", [sha("c5")])

    findings = cli("check", "--format", "json", status=3).json()
    assert {(f["check"], f["subject"]) for f in findings if f["severity"] == "error"} == {
        ("run_files", "z-first"),
        ("run_files", str(folder / "run-c2-2.jsonl.gz")),
        ("run_files", "run-c3-3"),
        ("run_files", "run-c6-6"),
        ("run_files", "run-c4-4"),
        ("checksums", "commits"),
        ("counts", "run-c4-4"),
        ("doubled", "run-c4-4"),
        ("references", "runs"),
    }
    said = cli("rebuild").err
    assert "lost run files of 3 runs" in said and "run-c6-6.jsonl.gz was taken" in said
    assert contents(history) == before
    assert (folder / "run-c2-2.jsonl.gz.damaged").read_bytes() == b"rot"
    assert cli("check", "--format", "json").json() == []


def test_rows_that_the_store_has_lost_are_errors(history, cli):
    with duckdb.connect(history.path) as connection:
        connection.execute("DELETE FROM events WHERE kind = 'triage'")
        for table in ("results", "parts", "runs"):
            connection.execute(f"DELETE FROM {table} WHERE run_key = 1")
    findings = cli("check", "--format", "json", status=3).json()
    lost_file = str(history.journal_folder / "run-c1-1.jsonl.gz")
    assert [finding["subject"] for finding in findings] == ["runs", "triage", lost_file]


def test_what_is_lost_for_good_is_named(history, cli):
    history.path.unlink()
    (history.journal_folder / "run-c1-1.jsonl.gz").unlink()
    events = history.logbook_folder / "events.jsonl"
    events.write_text(events.read_text().replace('"hidden":true', '"hidden":"so"'))
    done = cli("rebuild", status=3)
    assert "run-c1-1 is missing" in done.err and "events.jsonl has a damaged line 8" in done.err
    assert [alert.state for alert in alerts(history)] == ["acknowledged"]
    assert "run-c1-1" in [f["subject"] for f in cli("check", "--format", "json", status=3).json()]
    cli("rebuild", "--give-up")
    assert cli("check", "--format", "json").json() == []
    assert '"hidden":"so"' in events.with_name("events.jsonl.damaged").read_text()


def test_a_restored_backup_gains_the_decisions_made_since(history, cli, tmp_path):
    (alert,), backup = alerts(history), tmp_path / "backup.duckdb"
    cli("backup", backup)
    cli("triage", alert.id, "accepted", "--note", "since")
    cli("hide", "run-c2-2")
    for _ in range(2):
        cli("import", history.journal_folder, "--db", backup)
    notes = cli("triage", alert.id, "--db", backup, "--format", "json").json()
    assert [note["state"] for note in notes] == ["acknowledged", "accepted"]
    hidden = cli("runs", "--hidden", "--db", backup, "--format", "json").json()
    assert {row["run"] for row in hidden} == {"spare", "run-c2-2"}


def test_another_file_is_not_replaced(cli, db):
    assert "no store" in cli("rebuild", status=2).err
    db.write_text("my only copy")
    cli("rebuild", status=2)
    assert [*db.parent.iterdir()] == [db] and db.read_text() == "my only copy"


def test_a_backup_is_a_whole_store_and_overwrites_nothing(history, cli, contents, tmp_path):
    (history.journal_folder / "running.open").touch()
    with history.read():
        copy = Store(tmp_path / cli("backup", f"{tmp_path}/far/").out.strip())
    assert sorted(copy.path.parent.iterdir()) == [copy.path, copy.journal_folder]
    assert contents(copy) == contents(history)
    assert cli("check", "--db", copy.path, "--format", "json").json() == []
    for taken in (copy.path, history.path, history.path.with_suffix("")):
        assert "overwrites nothing" in cli("backup", taken, status=2).err


def test_a_damaged_file_fails_the_backup_which_is_made_of_the_journal(
    history, cli, contents, tmp_path
):
    before = contents(history)
    with duckdb.connect(history.path, read_only=True) as connection:
        query = "SELECT max(block_id) FROM pragma_storage_info('results')"
        (block,) = connection.execute(query).fetchone()
    with history.path.open("r+b") as file:
        file.seek(3 * 4096 + block * 256 * 1024 + 100)
        file.write(b"rot")
    assert "kernwatch rebuild" in cli("backup", tmp_path / "far/copy.duckdb", status=3).err
    assert {path.name for path in tmp_path.glob("far/*")} == {"copy.duckdb", "copy.runs"}
    assert contents(Store(tmp_path / "far/copy.duckdb")) == before
    assert cli("check", "--format", "json", status=3).json()[0]["check"] == "readable"


def test_check_names_a_changed_line_of_a_run_file_and_gives_its_own_fix(history, cli):
    path = history.journal_folder / "run-c1-1.jsonl.gz"
    path.write_bytes(gzip.decompress(path.read_bytes()).replace(b"profiler", b"profi1er", 1))
    (finding,) = cli("check", "--format", "json", status=3).json()
    assert finding["problem"].endswith('checksum (to keep an edit, delete its "crc").')
    assert "kernwatch rebuild" in finding["fix"]
