import subprocess
import sys

import duckdb
import pytest

from kernwatch.errors import InputError
from kernwatch.store import upgrade
from kernwatch.store.database import Store

# What the first stores of format 1 lack.
EARLY = """
    DROP VIEW measurements; DROP VIEW all_measurements; DROP VIEW run_summary; DROP VIEW all_runs;
    DROP VIEW hidden_runs; DROP TABLE hiding; DROP TABLE notifications;
    ALTER TABLE runs DROP pull_request; ALTER TABLE runs DROP merge_base"""
KILLED_HALF_WAY = """
import os, sys
from pathlib import Path
from kernwatch.store import database, upgrade

def step(connection):
    connection.execute("DELETE FROM results; CHECKPOINT")
    os.kill(os.getpid(), 9)

upgrade.FORMAT, upgrade.STEPS = 2, {1: step}
database.Store(Path(sys.argv[1])).upgrade()
"""


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(store, query):
    with store.read() as connection:
        return connection.execute(query).fetchall()


@pytest.fixture
def early(history):
    with duckdb.connect(history.path) as connection:
        connection.execute(EARLY)
    (history.logbook_folder / "triage.jsonl").unlink()
    return history


def test_an_early_store_is_backed_up_and_brought_up_to_date_once(early, cli):
    before = early.path.read_bytes()
    done = cli("runs", "--format", "json")
    (backup,) = early.path.parent.glob("*.before-upgrade-*")
    assert str(backup) in done.err and backup.read_bytes() == before
    assert len(done.json()) == 15
    assert "on it" in (early.logbook_folder / "triage.jsonl").read_text()
    assert early.upgrade() is None


def test_an_early_store_that_cannot_be_written_is_read_all_the_same(early, monkeypatch):
    monkeypatch.setattr("kernwatch.store.connecting.OUTSIDER_SECONDS", 0)
    code = "import duckdb, sys; c = duckdb.connect(sys.argv[1], True); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    before = files(early.path.parent)
    with subprocess.Popen([sys.executable, "-c", code, early.path], **pipes) as holder:
        holder.stdout.readline()
        assert rows(early, "SELECT count(*), max(pull_request) FROM run_summary") == [(15, None)]
        holder.communicate(b"\n")
    assert files(early.path.parent) == before


def test_a_migration_that_is_killed_leaves_the_old_store_and_can_be_run_again(history, monkeypatch):
    before = history.path.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED_HALF_WAY, history.path]).returncode == -9
    (backup,) = history.path.parent.glob("*.before-upgrade-*")
    assert history.path.read_bytes() == backup.read_bytes() == before

    def step(connection):
        connection.execute("UPDATE triage SET link = link || '#moved'")

    monkeypatch.setattr(upgrade, "FORMAT", 2)
    monkeypatch.setattr(upgrade, "STEPS", {1: step})
    query = """SELECT value, link, (SELECT count(*) FROM results) FROM meta, triage
               WHERE key = 'kernwatch_format'"""
    assert rows(history, query) == [("2", "https://example.com/1#moved", 180)]
    monkeypatch.undo()
    with pytest.raises(InputError, match="Upgrade kernwatch"):
        rows(Store(history.path), query)


def test_a_newer_store_is_left_exactly_as_it_is(history, cli, tmp_path):
    with duckdb.connect(history.path) as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown; UPDATE meta SET value = '2'")
    for ending in ("lock", "gate"):
        history.path.with_suffix(f".duckdb.{ending}").unlink()
    run_file = history.journal_folder / "run-c1-1.jsonl.gz"
    (history.journal_folder / "left.open").write_bytes(run_file.read_bytes())
    before = files(tmp_path)
    assert history.path.with_suffix(".duckdb.wal") in before
    for command in (
        *(["runs"], ["check"], ["rebuild"], ["hide", "spare"], ["import", run_file]),
        *(["backup", tmp_path / "copy.duckdb"], ["collect", "--device", "cpu"]),
    ):
        assert "Upgrade kernwatch" in cli(*command, status=2).err
    assert files(tmp_path) == before
