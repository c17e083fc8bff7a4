import subprocess
import sys
import threading
from dataclasses import replace
from datetime import datetime

import duckdb
import pytest

from kernwatch.errors import InputError, JobError
from kernwatch.history.runs import Scope, find_runs, list_runs
from kernwatch.model.run import Checkpoint
from kernwatch.store import connecting
from kernwatch.store.commits import in_order
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha


@pytest.fixture
def store(db):
    return Store(db)


def rows(store, query):
    with store.read() as connection:
        return connection.execute(query).fetchall()


def with_commit(data, commit):
    data.run = replace(data.run, revision=replace(data.run.revision, commit=commit))
    return data


def test_storing_a_run_again_adds_only_what_it_has_gained(store):
    results = [result(gemm(size)) for size in (8, 16, 32)]
    early, whole = run("a", results[:1], complete=False), run("a", results)
    early.checkpoints = whole.checkpoints = [Checkpoint(card="0", phase="start", time="2025-01-01")]
    added = [ingest(store, [data])[0].added for data in (early, early, whole, whole, early)]
    assert added == [1, 0, 2, 0, 0]
    assert rows(store, "SELECT state, kernels FROM run_summary") == [("complete", 3)]
    assert rows(store, "SELECT m FROM measurements ORDER BY m") == [(8,), (16,), (32,)]
    assert rows(store, "SELECT count(*) FROM checkpoints") == [(1,)]


def test_a_failed_ingest_stores_nothing(store):
    ingest(store, [run("a", [result(gemm(8))])])
    with pytest.raises(InputError):
        ingest(store, [run("b", [result(gemm(8))]), run("c", [result("no problem")])])
    assert rows(store, "SELECT commit FROM commits") == [(sha("a"),)]


def test_shards_of_two_nights_do_not_mix(store):
    def shard(index, day):
        values = {"id": f"{index}-{day}", "group": "g", "shard": index, "shards": 2}
        return run("a", [result(gemm(8 * index))], day, **values)

    ingest(store, [shard(1, day=1), shard(2, day=2), shard(1, day=2)])
    summary = rows(store, "SELECT state, kernels FROM run_summary ORDER BY date")
    assert summary == [("partial", 1), ("complete", 2)]


def test_a_late_backfill_lands_in_its_place(store):
    for name, day in (("b", 2), ("c", 3), ("a", 1), ("b", 4)):
        ingest(store, [run(name, [result(gemm(8))], day)])
    runs = list_runs(store, Scope())
    assert runs["commit"].tolist() == [sha(name) for name in "abbc"]
    assert find_runs(runs, "latest")["commit"].tolist() == [sha("c")]
    assert len(find_runs(runs, "latest~1")) == 2


def test_ancestry_wins_over_dates():
    dates = {"child": datetime(2025, 1, 1), "root": datetime(2025, 1, 5), "x": datetime(2025, 1, 3)}
    assert in_order(dates, {"child": "unmeasured", "unmeasured": "root"}) == ["x", "root", "child"]


def test_a_short_sha_and_its_full_form_are_one_commit(store):
    short = with_commit(run("a", [result(gemm(8))]), sha("a")[:7])
    ingest(store, [short, run("a", [result(gemm(8))], day=2)])
    assert rows(store, "SELECT commit FROM run_summary") == [(sha("a"),)] * 2


def test_a_prefix_of_two_commits_is_refused_with_both(store):
    ingest(store, [with_commit(run(name, []), f"abcd{name * 36}") for name in "ab"])
    with pytest.raises(InputError, match=r"abcdaaa.*abcdbbb"):
        find_runs(list_runs(store, Scope()), "abcd")
    assert len(find_runs(list_runs(store, Scope()), "ABCDA")) == 1


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("DROP TABLE meta", "not a kernwatch store"),
        ("UPDATE meta SET value = '99' WHERE key = 'kernwatch_format'", "Upgrade kernwatch"),
    ],
)
def test_another_database_or_a_newer_store_is_refused_untouched(store, statement, message):
    ingest(store, [run("a", [])])
    with duckdb.connect(store.path) as connection:
        connection.execute(statement)
    before = store.path.read_bytes()
    with pytest.raises(InputError, match=message):
        ingest(store, [run("b", [])])
    assert store.path.read_bytes() == before


def test_older_duckdb_releases_can_open_the_file(store):
    ingest(store, [run("a", [])])
    query = "SELECT tags['storage_version'] FROM duckdb_databases() WHERE path IS NOT NULL"
    assert rows(store, query) == [("v1.4.0+",)]


def test_a_user_who_holds_the_file_open_is_named(store, monkeypatch):
    monkeypatch.setattr(connecting, "OUTSIDER_SECONDS", 0.1)
    ingest(store, [run("a", [])])
    code = f"import duckdb; c = duckdb.connect({str(store.path)!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(JobError, match=f"PID {holder.pid}.*Close it"):
            ingest(store, [run("b", [])])
        holder.communicate(b"\n")


READER = """
import sys
from pathlib import Path
from kernwatch.store.database import Store
store, count = Store(Path(sys.argv[1])), 0
print(flush=True)
while count < 12:
    with store.read() as connection:
        (count,) = connection.execute("SELECT count(*) FROM results").fetchone()
        assert count % 2 == 0
"""


def test_writers_get_their_turn_among_steady_readers_who_see_whole_runs(store):
    def write(days):
        for day in days:
            ingest(store, [run(str(day), [result(gemm(8)), result(gemm(16))], day)])

    ingest(store, [run("a", [])])
    command = [sys.executable, "-c", READER, store.path]
    readers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        for reader in readers:
            reader.stdout.readline()
        writers = [threading.Thread(target=write, args=[days]) for days in ([1, 2, 3], [4, 5, 6])]
        for writer in writers:
            writer.start()
        assert [reader.wait(120) for reader in readers] == [0, 0, 0]
    finally:
        for reader in readers:
            reader.kill()
            reader.stdout.close()
