"""Damage is noticed, and the copy that is proved right is the one that is taken."""

import gzip
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest

from kernwatch.formats.runfile import encoded, read_run_file, write_packed
from kernwatch.model.metric import Metric
from kernwatch.store.check import check_store
from kernwatch.store.database import Store
from kernwatch.store.events import read_triage
from kernwatch.store.ingest import ingest
from kernwatch.store.rebuild import rebuild_store
from made_up import gemm, result, run, sha
from released import FIXTURES


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lines_of(path):
    return gzip.decompress(path.read_bytes()).splitlines(keepends=True)


def edit(path, change):
    before = b"".join(lines_of(path))
    after = change(before)
    assert after != before
    path.write_bytes(gzip.compress(after))


def replacing(pattern, new):
    return lambda text: re.sub(pattern, new, text, count=1)


def update(store, statement):
    with duckdb.connect(store.path) as connection:
        connection.execute(statement)


def faulted(store):
    return {(one.check, one.subject) for one in check_store(store).errors}


def times(store, name):
    with store.read() as connection:
        query = "SELECT time_us FROM all_measurements WHERE run = ? ORDER BY problem"
        return [time for (time,) in connection.execute(query, [name]).fetchall()]


def night(day):
    return run(f"c{day}", [result(gemm(n), 100.0 * day + n, code_hash="ab") for n in (1, 2)], day)


def filled(db, days):
    store = Store(db)
    for day in days:
        write_packed(store.journal_folder / f"run-c{day}-{day}.jsonl.gz", night(day))
    ingest(store, map(night, days))
    return store


def file_of(store, day):
    return store.journal_folder / f"run-c{day}-{day}.jsonl.gz"


DIGIT = replacing(rb'("time_us": ?)\d', rb"\g<1>9")
NO_CHECKSUM = replacing(rb'("result".*),"crc":"\w+"', rb"\1")
NO_LINE = replacing(rb'\{"kernwatch": ?"result".*\n', b"")
FOREIGN_LINE = replacing(rb'\{"kernwatch":"result".*\n', encoded([night(99)]).splitlines(True)[3])


def test_each_kind_of_damage_to_a_run_file_is_found_and_loses(db, contents):
    changes = [
        DIGIT,
        lambda text: DIGIT(NO_CHECKSUM(text)),
        replacing(rb'("result".*)"crc"', rb'\1"crd"'),
        lambda text: re.sub(rb',"crc":"\w+"', b"", text).replace(b'"main"', b'"mein"'),
        NO_LINE,
        FOREIGN_LINE,
        lambda _: encoded([night(1)]),
    ]
    store = filled(db, range(1, len(changes) + 2))
    before = contents(store)
    for day, change in enumerate(changes, 2):
        edit(file_of(store, day), change)
    found = check_store(store).errors
    assert sorted(int(re.search(r"run-c(\d)", one.subject)[1]) for one in found) == [*range(2, 9)]
    assert all("kernwatch rebuild" in one.fix and "--trust" not in one.fix for one in found)
    assert rebuild_store(store).losses == []
    assert contents(store) == before and not faulted(store)
    assert len([*store.journal_folder.glob("*.damaged")]) == len(changes)


def test_each_kind_of_edit_of_the_store_is_found_and_loses(db, contents):
    store = filled(db, range(1, 7))
    before = contents(store)
    update(
        store,
        """UPDATE results SET time_us = 1 WHERE run_key = 1;
           UPDATE results SET status = 'wrong' WHERE run_key = 2;
           UPDATE results SET code_hash = 'ac' WHERE run_key = 3;
           UPDATE stated_labels SET device = 'other' WHERE run_key = 4;
           UPDATE runs SET branch = 'other' WHERE run_key = 5""",
    )
    runs = {("run_files", f"run-c{day}-{day}") for day in (1, 2, 3, 4)}
    assert faulted(store) == {*runs, ("checksums", "runs")}
    rebuild_store(store)
    assert contents(store) == before and not faulted(store)


def test_two_copies_that_each_prove_themselves_are_a_conflict(db):
    store = filled(db, [1])
    write_packed(file_of(store, 1), replace(night(1), measurements=night(2).measurements))
    (found,) = check_store(store).errors
    assert "101.0" in found.problem and "201.0" in found.problem and "--trust" in found.fix


def test_check_names_a_dead_collectors_file_that_the_store_refuses(db, cli):
    store = filled(db, [1])
    for unit in ("B", "kB"):
        data = run(unit, [result(gemm(1), metrics={"size": 1})], 2, metrics=[Metric("size", unit)])
        (path := store.journal_folder / f"{data.run.id}.open").write_bytes(encoded([data]))
    (found,) = cli("check", "--format", "json", status=3).json()
    assert found["subject"] == str(path) and "two definitions" in found["problem"]
    path.unlink()
    cli("check")


def test_a_later_write_does_not_hide_an_edit(db):
    store = filled(db, [1])
    update(store, "UPDATE metrics SET unit = ''; INSERT INTO metrics VALUES ('m', '', true, true)")
    filled(db, [2])
    assert faulted(store) == {("checksums", "metrics")}


@pytest.mark.parametrize(("choice", "wanted"), [(0, [7.0, 7.0]), (1, [901.0, 102.0])])
def test_two_changed_copies_stop_a_rebuild_until_one_is_chosen(choice, wanted, db, cli):
    store = filled(db, [1])
    edit(file_of(store, 1), lambda text: DIGIT(NO_CHECKSUM(text)))
    update(store, "UPDATE results SET time_us = 7")
    before = files(db.parent)
    said = cli("rebuild", status=3).err
    assert files(db.parent) == before
    assert all(word in said for word in ("run-c1-1", gemm(1), "7.0", "901.0"))
    cli(*shlex.split(re.findall("`kernwatch (rebuild --trust .*?)`", said)[choice]))
    assert times(store, "run-c1-1") == wanted and not faulted(store)


def test_a_changed_file_is_left_out_even_if_it_is_the_only_copy(db, cli):
    store = filled(db, [1, 2])
    edit(file_of(store, 2), lambda text: DIGIT(NO_CHECKSUM(text)))
    db.unlink()
    assert "run-c2-2 was changed" in cli("rebuild", status=3).err
    assert times(store, "run-c2-2") == []
    cli("rebuild", "--trust", file_of(store, 2))
    assert times(store, "run-c2-2") == [901.0, 202.0]
    assert len(cli("runs", "--format", "json").json()) == 2


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: edit(path, DIGIT)])
def test_no_gate_passes_without_a_lost_night_until_it_is_given_up(db, cli, damage):
    store = filled(db, [1, 2, 3])
    damage(file_of(store, 3))
    db.unlink()
    assert "--give-up" in cli("rebuild", status=3).err
    for command in ("compare", "latest~1", "latest"), ("alerts",), ("check",):
        assert "rebuild --give-up" in cli(*command, status=3).err
    assert "run-c3-3" in cli("rebuild", "--give-up").err
    assert cli("check", "--format", "json").json() == []
    assert len(cli("runs", "--format", "json").json()) == 2


def test_import_refuses_another_runs_line_and_notes_a_deleted_one(cli, tmp_path):
    (path := tmp_path / "run.jsonl").write_bytes(FOREIGN_LINE(encoded([night(1)])))
    assert "not its own" in cli("import", path, status=2).err
    path.write_bytes(NO_LINE(encoded([night(1)])))
    assert "cannot be verified" in cli("import", path).err
    path.write_bytes(encoded([night(2)]))
    assert "verified" not in cli("import", path).err and read_run_file(path)[0].verified


def test_a_backup_of_damage_fails_and_holds_the_right_time(db, cli, tmp_path):
    store, copy = filled(db, [1]), tmp_path / "copy.duckdb"
    edit(file_of(store, 1), DIGIT)
    assert "was mended" in cli("backup", copy, status=3).err
    assert times(Store(copy), "run-c1-1") == [101.0, 102.0] and not faulted(Store(copy))


def test_a_changed_event_is_found_in_either_copy(history, contents):
    before, path = contents(history), history.logbook_folder / "events.jsonl"
    path.write_text(path.read_text().replace("example.com/1", "example.com/2"))
    update(history, "UPDATE events SET body = replace(body, 'true', 'false') WHERE kind = 'hiding'")
    assert faulted(history) >= {("logbook", str(path)), ("logbook", str(history.path))}
    assert rebuild_store(history).losses == []
    assert contents(history) == before and not faulted(history)


@pytest.fixture(scope="module")
def first_upgraded(tmp_path_factory):
    shutil.unpack_archive(FIXTURES / "format1/store.zip", folder := tmp_path_factory.mktemp("old"))
    Store(folder / "store.duckdb").upgrade().unlink()
    return folder


@pytest.fixture
def old(first_upgraded, db):
    shutil.copytree(first_upgraded, db.parent, dirs_exist_ok=True)
    return Store(db)


def damage_old_files(store):
    changes = [
        DIGIT,
        replacing(rb'"ok"', b'"wrong"'),
        replacing(rb'"main"', b'"mein"'),
        replacing(sha("c4").encode(), sha("other").encode()),
        replacing(rb'("commit_date": ?"202)5', rb"\g<1>4"),
    ]
    for day, change in enumerate(changes, 1):
        edit(file_of(store, day), change)
    return {("run_files", f"run-c{day}-{day}") for day in range(1, len(changes) + 1)}


def test_a_changed_file_of_format_1_stops_a_rebuild(old, cli, contents):
    before, changed = contents(old), damage_old_files(old)
    found = check_store(old).errors
    assert {(one.check, one.subject) for one in found} == changed
    assert all("--trust" in one.fix for one in found)
    assert "5 conflicts" in cli("rebuild", status=3).err
    rebuild_store(old, [old.path])
    assert contents(old) == before and not faulted(old)


def test_a_file_of_format_1_that_once_agreed_is_provable(old, contents):
    before, kept = contents(old), files(old.journal_folder)
    assert not faulted(old)
    assert kept.items() <= files(old.journal_folder).items()
    damage_old_files(old)
    update(old, "UPDATE results SET time_us = 1 WHERE run_key = 7")
    assert len(rebuild_store(old).corrected) == 6
    assert contents(old) == before

    edit(file_of(old, 6), DIGIT)
    old.path.unlink()
    assert "run-c6-6 was changed" in "".join(rebuild_store(old).losses)


def test_a_changed_note_of_format_1_is_not_taken_for_another(old, cli):
    path = old.logbook_folder / "triage.jsonl"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"state": "accepted"}) + "\n")
    assert "accepted" in cli("rebuild", status=3).err
    rebuild_store(old, [old.path])
    with old.read() as connection:
        assert [note.state for note in read_triage(connection)] == ["acknowledged"]
