"""Every lock under NFS's rules, where an exclusive one needs a file that is open for writing."""

import errno
import fcntl
import os
import struct
from pathlib import Path

import pytest

from kernwatch.errors import JobError
from kernwatch.formats.runfile import RunWriter
from kernwatch.runner import toolchains
from kernwatch.runner.measure.cards import lock_cards, lock_job
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.releases import Releases, parse_release
from kernwatch.store.database import Store, fair_lock
from kernwatch.store.ingest import ingest
from kernwatch.store.journal import open_journal, recover
from kernwatch.workflows.bisect.revisions import ReleaseLine
from kernwatch.workflows.bisect.state import Bisection
from made_up import gemm, result, run

F_OFD_SETLK, F_OFD_SETLKW = 37, 38


@pytest.fixture(autouse=True)
def nfs(monkeypatch, tmp_path):
    """As Linux's client does it: a lock on all bytes, which belongs to the open file."""

    def flock(file, mode):
        kind = fcntl.F_WRLCK if mode & fcntl.LOCK_EX else fcntl.F_RDLCK
        command = F_OFD_SETLK if mode & fcntl.LOCK_NB else F_OFD_SETLKW
        fcntl.fcntl(file, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def store(db):
    ingest(store := Store(db), [run("a", [result(gemm(8))])])
    return store


@pytest.fixture
def only_readable(monkeypatch, store):
    """The files that are there are another user's. Their modes would not stop root."""
    real = os.open

    def refusing(path, flags, *rest, **options):
        is_there = Path(path).is_relative_to(store.path.parent) and Path(path).is_file()
        if flags & os.O_ACCMODE != os.O_RDONLY and is_there:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return real(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)


def collecting(store):
    data = run("b", [result(gemm(8))])
    writer = RunWriter(open_journal(store, data.run.id))
    writer.write(data.run, *data.measurements)
    return writer


def bisection():
    line = ReleaseLine(Releases((), print), [parse_release(f"3.{minor}") for minor in range(3)])
    return Bisection(line, "kernel", "cpu", None, 1, print)


def test_a_store_is_read_written_checked_and_rebuilt(cli, store, tmp_path):
    for command in (["rebuild"], ["check"], ["backup", tmp_path / "backup.duckdb"]):
        cli(*command)
    assert len(cli("runs", "--format", "json").json()) == 1


def test_a_journal_is_stored_once_its_collector_is_gone(store):
    with collecting(store):
        assert recover(store) == []
    assert recover(store) == ["Stored 1 result from the journal of run-b-1."]


def test_another_users_journal_is_too(store, request):
    with collecting(store):
        request.getfixturevalue("only_readable")
        assert recover(store) == []
    (message,) = recover(store)
    assert "is not stored yet" in message and f"Cannot lock {store.path}.gate" in message


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_writer_is_alone(store, first, second):
    with (
        fair_lock(store.path, write=first, seconds=0),
        pytest.raises(JobError, match="busy"),
        fair_lock(store.path, write=second, seconds=0),
    ):
        pytest.fail("Both were inside.")


def test_a_user_who_may_only_read_reads_and_waits_for_a_writer(cli, store, request):
    with fair_lock(store.path, write=True, seconds=0):
        request.getfixturevalue("only_readable")
        with pytest.raises(JobError, match="busy"), fair_lock(store.path, write=False, seconds=0):
            pytest.fail("It read beside a writer.")
    assert len(cli("runs", "--format", "json").json()) == 1


def test_a_lock_file_that_may_not_be_written_is_named(store, only_readable):
    with pytest.raises(JobError, match=r"\.gate: .*NFS.*Let this user write"):
        ingest(store, [run("b", [])])
    with pytest.raises(JobError, match=r"\.job-\w+: .*NFS"), lock_job(store.path, "night"):
        pytest.fail("It went on without the lock.")


@pytest.mark.parametrize(
    "lock", [lambda store: lock_job(store.path, "night"), lambda _: bisection(), collecting]
)
def test_nothing_runs_twice(store, lock):
    with lock(store), pytest.raises(JobError, match=r"already running|is writing"), lock(store):
        pytest.fail("Both were inside.")


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
@pytest.mark.parametrize(
    "lock",
    [
        Store.read,
        collecting,
        lambda store: lock_job(store.path, "night"),
        lambda _: lock_cards([cpu_card()], print),
        lambda _: bisection(),
        lambda _: toolchains.create("any", ["any"]),
    ],
)
def test_a_mount_without_locks_is_named(store, monkeypatch, lock, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(JobError, match="file system gives no locks"), lock(store):
        pytest.fail("It went on without the lock.")
