"""DuckDB's lock on the store's file, which this process loses by closing any descriptor of it."""

import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import duckdb
import pytest

import kernwatch
from kernwatch.errors import JobError
from kernwatch.store.backup import back_up
from kernwatch.store.connecting import DamagedError
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.rebuild import rebuild_store
from kernwatch.workflows.importing import scratch_store
from made_up import gemm, result, run

OUTSIDER = """
import sys, duckdb
for path in sys.stdin:
    try:
        duckdb.connect(path.strip()).close()
        print("opened", flush=True)
    except duckdb.IOException as error:
        print("locked" if "Could not set lock" in str(error) else repr(error), flush=True)
"""


@pytest.fixture(scope="module")
def outsider():
    """What plain DuckDB in another process meets when it opens a store for writing."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OUTSIDER], **pipes) as process:

        def ask(store):
            print(store.path, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield ask


@pytest.fixture
def store(db):
    ingest(store := Store(db), [run("a", [result(gemm(8))])])
    return store


@contextmanager
def reading_in_a_thread(store):
    inside, done = threading.Event(), threading.Event()

    def read():
        with store.read_unmigrated():
            inside.set()
            done.wait()

    (thread := threading.Thread(target=read)).start()
    try:
        assert inside.wait(60)
        yield
    finally:
        done.set()
        thread.join()


def count_results(store):
    with store.read() as connection:
        return connection.execute("SELECT count(*) FROM results").fetchall()[0][0]


def copy_for_a_dry_run(store):
    with scratch_store(store) as copy:
        assert count_results(copy) == 1


def fail_a_query(store):
    with pytest.raises(duckdb.CatalogException), store.read() as connection:
        connection.execute("FROM no_such_table")


def test_another_store_object_keeps_a_transactions_lock(store, outsider):
    with store.write():
        Store(store.path)
        assert outsider(store) == "locked"
    assert outsider(store) == "opened"


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda store: Store(store.path),
        count_results,
        fail_a_query,
        copy_for_a_dry_run,
        lambda store: back_up(store, store.path.with_name("backup.duckdb")),
    ],
)
def test_a_reader_keeps_its_lock_whatever_another_thread_does(store, outsider, meanwhile):
    with reading_in_a_thread(store):
        meanwhile(store)
        assert outsider(store) == "locked"
    assert outsider(store) == "opened"
    ingest(store, [run("b", [result(gemm(8))])])
    assert count_results(store) == 2


def test_the_first_reader_may_leave_before_the_second(store, outsider):
    with ExitStack() as first:
        first.enter_context(reading_in_a_thread(store))
        with store.read() as connection:
            first.close()
            assert outsider(store) == "locked"
            assert connection.execute("SELECT count(*) FROM results").fetchall() == [(1,)]


def test_a_file_that_replaced_the_one_being_read_is_read_anew(store, tmp_path):
    ingest(other := Store(tmp_path / "other.duckdb"), [run("b", [])])
    with reading_in_a_thread(store):
        other.path.replace(store.path)
        assert count_results(store) == 0


def test_a_notebooks_own_reader_keeps_its_lock_until_it_is_closed(store, outsider):
    with duckdb.connect(store.path, read_only=True):
        assert len(kernwatch.open_store(store.path).runs()) == 1
        assert outsider(store) == "locked"
    assert outsider(store) == "opened"


@pytest.mark.parametrize(
    ("read_only", "action"),
    [
        (False, lambda store: kernwatch.open_store(store.path).runs()),
        (False, rebuild_store),
        (True, lambda store: ingest(store, [run("b", [])])),
    ],
)
def test_a_notebooks_own_connection_is_named_and_no_damage(store, outsider, read_only, action):
    with duckdb.connect(store.path, read_only=read_only):
        with pytest.raises(JobError, match=r"this process.*Close that connection") as raised:
            action(store)
        assert not isinstance(raised.value, DamagedError)
        assert outsider(store) == "locked"
    action(store)
