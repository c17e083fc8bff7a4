"""Every test gets a store of its own. Builds and toolchains are shared, and kept between runs."""

import contextlib
import functools
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer.main
from hypothesis import settings

import brief_measuring
import forked_workers
from kernwatch.runner.worker import _BOOTSTRAP as USUAL_BOOTSTRAP

CHECKOUT = Path(__file__).resolve().parents[1]

# These run last, so that no core waits at the end while another works through a long file.
SHORT_FILES = ("alerts", "store", "analysis", "measure", "formats", "model")

# Idle threads of OpenMP and OpenBLAS would spin on the core that another test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Toolchains come without bytecode, which each worker would otherwise compile again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

gc.set_threshold(50_000)
# Stores sync every write, which a file system in memory does at once.
with contextlib.suppress(OSError):
    memory = os.statvfs("/dev/shm")
    if memory.f_bavail * memory.f_frsize > 4e9 and not memory.f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    places = {folder: place for place, folder in enumerate(SHORT_FILES)}
    items.sort(key=lambda item: places.get(item.path.parent.name, -1))
    gc.freeze()  # Or each full collection would go through all that the tests have imported.


def pytest_sessionfinish():
    gc.unfreeze()  # Or IREE's bindings would report leaks.


@pytest.fixture(scope="session", autouse=True)
def isolated_from_the_user(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "kernwatch.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("KERNWATCH_", "GITHUB_"))]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(CHECKOUT / ".test_cache"))
        patch.setenv("KERNWATCH_CONFIG", str(home / "kernwatch.toml"))
        patch.setenv("KERNWATCH_DB", str(home / "unused.duckdb"))
        # Or each test process would wait for the others' turns on the CPU.
        patch.setenv("KERNWATCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture(scope="session", autouse=True)
def brief_commands():
    """Commands in this process fork workers, take fewer samples, and measure the same peaks once.

    Those in a fresh process, such as `cli_process` starts, do everything in full.
    """
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv(forked_workers.FOLDER_VARIABLE, folder)
        for name, shorten in brief_measuring.BY_MODULE.items():
            shorten(importlib.import_module(name), patch.setattr)
        yield


@pytest.fixture
def brief_processes(monkeypatch):
    """The same for commands in a fresh process."""
    monkeypatch.setenv("PYTHONPATH", brief_measuring.FOLDER, prepend=os.pathsep)


@pytest.fixture
def usual_workers(monkeypatch):
    """For a test that needs workers to be their collector's children, or to measure in full."""
    monkeypatch.setattr("kernwatch.runner.worker._BOOTSTRAP", USUAL_BOOTSTRAP)
    monkeypatch.delenv(forked_workers.FOLDER_VARIABLE)


_empty_store = []


@pytest.fixture(autouse=True)
def copied_empty_stores():
    """A new store starts as a copy of the first that this process made."""
    from kernwatch.store import database

    write = database._write_empty_store

    def copy(path):
        if _empty_store:
            path.write_bytes(*_empty_store)
        else:
            write(path)
            _empty_store.append(path.read_bytes())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "_write_empty_store", copy)
        yield


@pytest.fixture
def short_blocks(monkeypatch):
    """So that a few dozen nights have edges between the blocks in which changes are found."""
    for name, nights in {"BLOCK_NIGHTS": 8, "BEFORE_NIGHTS": 10, "AFTER_NIGHTS": 6}.items():
        monkeypatch.setattr(f"kernwatch.alerts.timeline.{name}", nights)


@pytest.fixture
def db(tmp_path, monkeypatch):
    path = tmp_path / "store.duckdb"
    monkeypatch.setenv("KERNWATCH_DB", str(path))
    return path


@dataclass
class Done:
    status: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def _checked(done, status):
    assert "Traceback" not in done.err, done.err
    assert status is None or done.status == status, done.err
    return done


# Typer would read the signature of every command again for each call.
_command_of = functools.cache(typer.main.get_command)


@pytest.fixture
def cli(db, capsys, monkeypatch):
    """Runs `kernwatch ARGUMENTS` in this process, and requires the exit status `status`."""
    from kernwatch.cli.main import main

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(typer.main, "get_command", _command_of)

    def run(*arguments, status=0):
        capsys.readouterr()
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stopped:
            code = stopped.code or 0
        return _checked(Done(code, *capsys.readouterr()), status)

    return run


@pytest.fixture
def lazy_alerts(monkeypatch):
    """Commands that store leave the alerts to the next reader."""
    monkeypatch.setattr("kernwatch.workflows.context.Context.refresh_alerts", lambda *_: None)


@pytest.fixture
def cli_process(db):
    """The same in a fresh process."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "kernwatch", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        return _checked(Done(done.returncode, done.stdout, done.stderr), status)

    return run


@pytest.fixture
def faulty(monkeypatch):
    """Installs the backend `faulty`, for this process and its children."""
    from kernwatch.backends.registry import backend_classes

    plugins = str(CHECKOUT / "tests/plugins")
    monkeypatch.syspath_prepend(plugins)
    monkeypatch.setenv("PYTHONPATH", plugins, prepend=os.pathsep)
    monkeypatch.setenv("KERNWATCH_PASS_ENV", "FAULTY_*")
    backend_classes.cache_clear()
    yield
    backend_classes.cache_clear()


def pytest_addoption(parser):
    parser.addoption(
        "--fuzz-rounds",
        type=int,
        default=150,
        help="Damaged copies of each import format's example.",
    )
