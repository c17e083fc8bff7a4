"""One card, one timer: the lock itself, and real commands that compete for the CPU."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import metadata
from itertools import groupby
from pathlib import Path

import pytest

from kernwatch.errors import JobError
from kernwatch.model.device import Card
from kernwatch.runner.measure.cards import lock_cards, lock_folders
from kernwatch.runner.measure.host import cpu_card

A, B = (Card("MI300X", "gfx942", index, uuid) for index, uuid in enumerate("ab"))
CPU = cpu_card()
SMALL = ["--commit", "abcd1234", "--problem", "gemm-8x8x8-nn-f32-f32-f32"]
COLLECT = ["collect", "--device", "cpu", *SMALL]
PRELUDE = """
import os, subprocess, sys
from kernwatch.runner.measure.cards import lock_cards
from kernwatch.model.device import Card
def cards(uuids):
    return [Card("MI300X", "gfx942", uuid=uuid) for uuid in uuids]
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """Not under `tmp_path`, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o1777)
        monkeypatch.setenv("KERNWATCH_LOCK_DIR", name)
        yield Path(name)


@contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, words):
    lines = []
    for line in process.stderr:
        if words in line:
            return line
        lines.append(line)
    pytest.fail(f"No {words!r} in: {''.join(lines)}")


def is_free(card):
    def refuse(_message):
        raise BlockingIOError

    try:
        with lock_cards([card], refuse):
            return True
    except JobError:
        return False


def file_of(card, folder):
    with lock_cards([card], pytest.fail):
        (path,) = folder.iterdir()
    return path


@pytest.mark.parametrize(
    ("held", "wanted", "free"),
    [
        (A, B, True),
        (A, CPU, True),
        (A, replace(A, index=5), False),
        (A, replace(B, index=A.index), True),
        (CPU, replace(CPU, uuid="a container's host name", device="fewer threads"), False),
        (replace(A, uuid=""), replace(B, uuid=""), False),
        (replace(A, uuid="", pci="0:1"), replace(B, uuid="", pci="0:1"), False),
        (replace(A, uuid="", pci="0:1"), replace(A, uuid="", pci="0:2"), True),
    ],
)
def test_which_cards_share_a_lock(held, wanted, free):
    with lock_cards([held], pytest.fail):
        assert is_free(wanted) == free
    assert is_free(wanted)


def test_partitions_with_one_uuid_do_not_wait_for_each_other(folder):
    with lock_cards([A, replace(A, index=1)], pytest.fail):
        assert not is_free(A)
    assert not list(folder.iterdir())


def test_the_folder_does_not_follow_the_users_variables(monkeypatch, tmp_path):
    monkeypatch.delenv("KERNWATCH_LOCK_DIR")
    for name in ("TMPDIR", "HOME", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert [str(path) for path in lock_folders()] in (["/dev/shm"], ["/dev/shm", "/run/lock"])


def test_a_killed_holder_frees_the_card_although_its_child_lives():
    program = """
with lock_cards(cards("a"), print):
    subprocess.Popen(["cat"], close_fds=False)
    print("locked", file=sys.stderr)
    os.wait()
"""
    with started("-c", PRELUDE + program) as holder:
        read_until(holder, "locked")
        assert not is_free(A)
        holder.kill()
        holder.wait()
        assert is_free(A)
        holder.stdin.write("the child lives\n")
        assert holder.communicate()[0] == "the child lives\n"


def test_overlapping_sets_of_cards_exclude_each_other_and_do_not_deadlock(tmp_path):
    program = """
input()
for _ in range(300):
    with lock_cards(cards(sys.argv[1]), len):
        for change in (os.mkdir, os.rmdir):
            for uuid in sys.argv[1]:
                change(f"{sys.argv[2]}/{uuid}")
                os.sched_yield()
"""
    with ExitStack() as stack:
        rivals = [
            stack.enter_context(started("-c", PRELUDE + program, uuids, tmp_path))
            for uuids in ("ab", "ba", "bc", "ca")
        ]
        for rival in rivals:
            print(file=rival.stdin, flush=True)
        assert [(rival.stderr.read(), rival.wait()) for rival in rivals] == [("", 0)] * 4


def test_the_file_is_open_to_all_whatever_the_umask(folder):
    before = os.umask(0o077)
    try:
        with lock_cards([A], pytest.fail):
            assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o666]
    finally:
        os.umask(before)


@pytest.mark.parametrize("mode", [0o666, 0o444])
def test_a_file_that_another_user_left_is_used(folder, mode):
    """Only root can be another user. For anyone else, the read-only file stands for one's."""
    path = file_of(A, folder)
    path.touch()
    path.chmod(mode)
    program = """
if os.getuid() == 0:
    os.setuid(65534)
with lock_cards(cards("a"), print):
    print("locked", file=sys.stderr)
    input()
"""
    with started("-c", PRELUDE + program) as other:
        read_until(other, "locked")
        assert not is_free(A)
        assert (other.communicate("\n")[1], other.returncode) == ("", 0)
    assert is_free(A)


@pytest.mark.parametrize("kind", ["symlink", "dangling symlink", "pipe", "folder"])
def test_anything_but_a_file_in_the_locks_place_is_an_error(folder, tmp_path, kind):
    path, other = file_of(A, folder), tmp_path / "other"
    other.write_text("mine")
    {
        "symlink": lambda: path.symlink_to(other),
        "dangling symlink": lambda: path.symlink_to(tmp_path / "new"),
        "pipe": lambda: os.mkfifo(path),
        "folder": path.mkdir,
    }[kind]()
    with pytest.raises(JobError, match=f"Cannot lock GPU 0 with {path}"), lock_cards([A], print):
        pytest.fail("It went on without the lock.")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("other", "mine")]


def test_a_hard_link_is_not_written_through(folder):
    path, other = file_of(A, folder), folder / "other"
    other.write_text("mine")
    path.hardlink_to(other)
    with lock_cards([A], pytest.fail):
        assert not is_free(A)
    assert other.read_text() == "mine"


@pytest.mark.parametrize("name", ["{}/missing", "relative"])
def test_without_the_lock_nothing_is_timed(cli, db, monkeypatch, folder, name):
    monkeypatch.setenv("KERNWATCH_LOCK_DIR", name.format(folder))
    assert "KERNWATCH_LOCK_DIR" in cli(*COLLECT, "--backend", "torch", status=3).err
    assert not db.exists()


@pytest.mark.parametrize("command", ["backfill", "bisect"])
def test_commands_on_other_releases_need_the_lock_too(cli, monkeypatch, folder, command):
    monkeypatch.setenv("KERNWATCH_LOCK_DIR", str(folder / "missing"))
    releases = ["3.1.0", metadata.version("iree-base-compiler")]
    done = cli(command, *releases, "--device", "cpu", *SMALL[2:], status=3)
    assert "Cannot lock CPU" in done.err


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGINT, "Stopped by SIGINT"),
        (signal.SIGTERM, "Stopped by SIGTERM"),
        (signal.SIGALRM, "--time-budget ran out"),  # The alarm that the hour's end would ring.
    ],
)
def test_a_waiter_names_the_holder_and_can_be_stopped(db, number, words):
    command = ["-m", "kernwatch", *COLLECT, "--backend", "torch", "--time-budget", "1h"]
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it.
    with lock_cards([CPU], pytest.fail), started(*command) as waiter:
        signal.signal(signal.SIGINT, before)
        holder = f"(process {os.getpid()}, user id {os.getuid()}, "
        assert holder in read_until(waiter, "Waiting for CPU")
        waiter.send_signal(number)
        assert words in waiter.stderr.read() and waiter.wait() == 3


LOGGING_BACKEND = """
import os
from kernwatch.backends import Backend, Launch

class Logging(Backend):
    ops = ("gemm",)

    def load(self, kernel, inputs, card, folder):
        def call():
            with open(os.environ["CALL_LOG"], "a") as log:
                print(os.getppid(), file=log)
            return inputs[0] @ inputs[1]

        return Launch(call)
"""


def test_the_calls_of_two_stores_and_of_measure_never_overlap(cli_process, tmp_path, monkeypatch):
    (tmp_path / "logging_backend.py").write_text(LOGGING_BACKEND)
    (info := tmp_path / "logging_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: logging-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kernwatch.backends]\nlog = logging_backend:Logging\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CALL_LOG", str(log := tmp_path / "calls"))
    monkeypatch.setenv("KERNWATCH_PASS_ENV", "CALL_LOG")
    cli_process("build", "--target", "cpu", *SMALL, "--backend", "log", "--out", tmp_path / "built")
    commands = [[*COLLECT, "--backend", "log", "--db", tmp_path / f"{n}.duckdb"] for n in "ab"]
    commands.append(["measure", tmp_path / "built", "--output", tmp_path / "run.jsonl"])
    with ExitStack() as stack:
        with lock_cards([CPU], pytest.fail):  # So that all three start at the same moment.
            rivals = [stack.enter_context(started("-m", "kernwatch", *c)) for c in commands]
            for rival in rivals:
                read_until(rival, "Waiting for CPU")
            assert not log.exists()
        for rival in rivals:
            output = rival.stderr.read()
            assert rival.wait() == 0 and "1 ok" in output, output
    callers = [int(pid) for pid, _ in groupby(log.read_text().split())]
    assert sorted(callers) == sorted(rival.pid for rival in rivals)
