import json
import os
import subprocess
import sys

import duckdb
import pytest

from kernwatch.formats.runfile import read_run_file
from kernwatch.ops import parse_problem
from kernwatch.store import logbook, upgrade
from kernwatch.store.check import check_store
from kernwatch.store.database import Store
from kernwatch.store.events import read_hidden_names
from kernwatch.store.ingest import ingest
from kernwatch.store.queries import read_problem_records
from released import HISTORY, require_rows

# Each try is killed where none was before, and starts from what the last one left behind.
KILLED_AT_EACH_STEP = """
import os, signal, sys
import pandas  # Once, and not in each try.
from pathlib import Path
from kernwatch.store.database import Store

STEPS = {
    "upgrade.py": ("initialise", "_copy_problems", "_copy_results", "migrate"),
    "logbook.py": ("add_events", "stage", "mirroring"),
    "files.py": ("sync", "put_in_place"),
    "connecting.py": ("dated_name", "wal_of", "put_database"),
    "database.py": ("_copy_upgraded",),
}
path, tried = Path(sys.argv[1]), set()
reports, report = os.pipe()
before = path.read_bytes()

def kill_after_a_new_step(frame, event, _):
    code = frame.f_code
    if event == "return" and code.co_name in STEPS.get(os.path.basename(code.co_filename), ()):
        step = f"{code.co_name}:{frame.f_lineno}:{frame.f_back.f_lineno}".encode()
        if step not in tried:
            os.write(report, step)
            os.kill(os.getpid(), signal.SIGKILL)

while path.read_bytes() == before:
    if not (child := os.fork()):
        sys.setprofile(kill_after_a_new_step)
        Store(path).upgrade()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    tried.add(os.read(reports, 100))
print(len(tried))
"""


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(store, query):
    with store.read() as connection:
        return connection.execute(query).fetchall()


def change(path, statement):
    with duckdb.connect(path) as connection:
        connection.execute(statement)


@pytest.mark.slow
def test_a_migration_that_is_killed_at_any_step_leaves_the_old_store_or_the_new(released):
    before = released.read_bytes()
    command = [sys.executable, "-c", KILLED_AT_EACH_STEP, released]
    assert int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) > 12
    assert {path.read_bytes() for path in released.parent.glob("*.before-upgrade-*")} == {before}
    assert Store(released).upgrade() is None
    require_rows(Store(released), HISTORY)
    assert check_store(Store(released)).findings == []


def test_a_migrated_store_agrees_with_its_run_files_and_its_old_logbook(released):
    store, other = Store(released), Store(released.with_name("other.duckdb"))
    old_events = logbook.read_events(store.logbook_folder).rows
    ingest(other, read_run_file(HISTORY / "runs.jsonl.gz"))
    query = """SELECT run, problem, backend, variant, family, params, code_hash_kind
               FROM all_measurements ORDER BY ALL"""
    assert (migrated := rows(store, query)) == rows(other, query)
    assert {row[-1] for row in migrated} == {None, "library"}
    with store.read() as connection:
        events = logbook.stored_events(connection)
        assert [event for event in events if event.kind != "anchor"] == old_events
        for name, problem in read_problem_records(connection).items():
            assert json.dumps(vars(problem)) == json.dumps(vars(parse_problem(name).record()))


def test_a_plugins_hash_proves_nothing_unless_it_names_a_build(released):
    change(
        released,
        """UPDATE kernels SET backend = 'plugin' WHERE backend = 'iree' AND kernel_key % 2 = 0;
           UPDATE results SET code_hash = 'h', artifact = if(run_key % 2 = 0, 'build', NULL)""",
    )
    query = """SELECT DISTINCT backend, code_hash_kind, artifact IS NULL FROM measurements
               WHERE kind = 'measured' AND backend <> 'triton'"""
    assert set(rows(Store(released), query)) == {
        *((backend, "binary", False) for backend in ("iree", "torch", "plugin")),
        *(("iree", "binary", True), ("torch", "library", True), ("plugin", None, True)),
    }


def test_the_last_hiding_still_applies_where_a_clock_was_behind(released):
    change(
        released,
        """INSERT INTO hiding VALUES ('a', '2030-01-02', true, ''), ('a', '2030-01-01', false, ''),
               ('b', '2030-01-02', false, ''), ('b', '2030-01-01', true, '')""",
    )
    with Store(released).read() as connection:
        assert read_hidden_names(connection) & {"a", "b"} == {"b"}


def test_a_users_own_tables_and_views_come_along(released):
    change(
        released,
        """CREATE SCHEMA team; CREATE TABLE team."my ""x" AS SELECT 7 AS seven;
           CREATE VIEW mine AS SELECT DISTINCT seven FROM team."my ""x", run_summary""",
    )
    assert rows(Store(released), "FROM mine") == [(7,)]


def test_a_store_that_cannot_be_written_is_read_all_the_same(released, monkeypatch):
    monkeypatch.setattr("kernwatch.store.connecting.OUTSIDER_SECONDS", 0)
    code = "import duckdb, sys; c = duckdb.connect(sys.argv[1], True); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    before = files(released.parent)
    with subprocess.Popen([sys.executable, "-c", code, released], **pipes) as holder:
        holder.stdout.readline()
        require_rows(store := Store(released), HISTORY)
        assert check_store(store).findings == []
        holder.communicate(b"\n")
    after = files(released.parent)
    assert {path: after[path] for path in after if after[path] or path in before} == before


def test_a_store_that_cannot_be_migrated_is_kept_and_rebuilt(released, cli):
    change(released, "DROP TABLE notifications")
    before = released.read_bytes()
    assert "kernwatch rebuild" in cli("runs", status=3).err
    assert released.read_bytes() == before
    cli("rebuild")
    require_rows(Store(released), HISTORY)


def test_a_newer_store_is_left_exactly_as_it_is(history, cli, tmp_path):
    newer = f"UPDATE meta SET value = '{upgrade.FORMAT + 1}'"
    change(history.path, f"PRAGMA disable_checkpoint_on_shutdown; {newer}")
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


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")
@pytest.mark.parametrize("command", ["runs", "rebuild"])
def test_the_new_file_keeps_the_owner_group_and_mode_of_the_old(released, cli, command):
    os.chown(released, 1234, 5678)
    released.chmod(0o660)
    old = released.stat()
    cli(command)
    new = released.stat()
    assert new.st_ino != old.st_ino
    assert (new.st_uid, new.st_gid, new.st_mode) == (1234, 5678, old.st_mode)
