"""A machine with eight gfx942 cards, for processes that a test starts. See `stand_in/`."""

import os
import subprocess
import sys
import uuid
from collections import namedtuple
from pathlib import Path

import pytest

import brief_measuring
from kernwatch.formats.runfile import read_run_file

STAND_IN = Path(__file__).with_name("stand_in")
COLLECTOR = Path(__file__).parents[2] / "collector/run.py"

Logged = namedtuple("Logged", "pid card event detail")


def _compile(library, source, *flags):
    linking = f"-Wl,-Bsymbolic,-soname,{library.name}"
    command = ["cc", "-shared", "-fPIC", "-O1", linking, "-o", library, source, *flags]
    subprocess.run(command, check=True)
    return library


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    """As a torch wheel bundles it."""
    return _compile(tmp_path_factory.mktemp("torch") / "libamdhip64.so.7", STAND_IN / "hip.c")


@pytest.fixture(scope="session")
def system_rocm(tmp_path_factory):
    """A folder with another major version of HIP, and an RCCL that needs it."""
    folder = tmp_path_factory.mktemp("rocm")
    hip = _compile(folder / "libamdhip64.so.6", STAND_IN / "hip.c")
    (folder / "rccl.c").write_text("int hipInit(int); int start(void) { return hipInit(0); }")
    # IREE would close again an RCCL that lacks the real one's functions.
    _compile(folder / "librccl.so", folder / "rccl.c", hip, "-Wl,-z,nodelete")
    return folder


class Machine:
    uuids = tuple(str(uuid.UUID(bytes=b"57a2d1200000000%d" % card)) for card in range(8))

    def __init__(self, folder, library):
        self._folder = folder
        self.environment = {
            **{name: value for name, value in os.environ.items() if "VISIBLE_DEV" not in name},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(STAND_IN), os.getenv("PYTHONPATH")])),
            "KERNWATCH_PASS_ENV": "STAND_IN_*,KERNWATCH_DB,PYTEST_CURRENT_TEST",
            "STAND_IN_FOLDER": str(folder),
            "STAND_IN_LIBRARY": str(library),
        }

    def python(self, *arguments, python=sys.executable, status=0, **variables):
        done = subprocess.run(
            [python, *map(str, arguments)],
            env=self.environment | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def kernwatch(self, *arguments, **options):
        return self.python("-m", "kernwatch", *arguments, **options)

    def night(self, problems, backends, *arguments, **options):
        """The run that `collector/run.py` made, and what it said."""
        file = self._folder / "runs.jsonl"
        selection = "--problem", ",".join(problems), "--backend", backends
        rest = "--device", "gpu", "--commit", "abcdef1", "--output", file, *arguments
        done = self.python(COLLECTOR, *selection, *rest, **options)
        return read_run_file(file)[-1], done.stderr

    def logged(self, event):
        log = self._folder / "log"
        lines = map(str.split, log.read_text().splitlines() if log.exists() else ())
        entries = (Logged(int(pid), int(card), *rest) for pid, card, *rest in lines)
        return [entry for entry in entries if entry.event == event]


@pytest.fixture
def machine(db, hip_library):
    return Machine(db.parent, hip_library)


@pytest.fixture
def forking(machine):
    """As `brief_processes`. Most of the machine's workers then need not import torch."""
    folders = brief_measuring.FOLDER, machine.environment["PYTHONPATH"]
    machine.environment["PYTHONPATH"] = os.pathsep.join(folders)
