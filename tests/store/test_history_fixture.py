"""A store that a team has worked in, and built folders, as c90b2d2 wrote them."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from kernwatch.alerts.listing import get_alert
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.alert import TRIAGE_STATES
from kernwatch.runner.job import read_folder
from kernwatch.settings import load_settings
from kernwatch.store.check import check_store
from kernwatch.store.database import Store
from promises.recording import differences
from released import FIXTURES, HISTORY, IDS, TOLD, require_rows


@pytest.fixture
def built(tmp_path):
    shutil.unpack_archive(HISTORY / "built.zip", tmp_path)
    return tmp_path / "built"


@contextmanager
def read_only(folder):
    """Root may write anywhere, so its capabilities are switched off meanwhile."""
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    usual = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, usual) == 0
    lowered = (ctypes.c_uint32 * 6)(0, *usual[1:3], 0, *usual[4:])
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    assert libc.capset(header, lowered) == 0
    try:
        yield
    finally:
        libc.capset(header, usual)
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.parametrize("rebuilt", [None, "beside its file", "from the journal alone"])
def test_the_commands_answer_as_the_release_did(cli, released, rebuilt):
    if rebuilt == "from the journal alone":
        released.unlink()
    if rebuilt:
        cli("rebuild")
    require_the_releases_answers(cli, released)


def test_they_do_so_in_a_read_only_folder_too(cli, released):
    before = released.read_bytes()
    with read_only(released.parent):
        require_the_releases_answers(cli, released)
        assert "permissions" in cli("hide", "latest", status=3).err
    assert released.read_bytes() == before


def with_links_for_text(answer):
    """A notification's text repeats its alerts' titles, which may be reworded."""
    if isinstance(answer, dict) and "text" in answer:
        return answer | {
            "text": re.findall(r"(https?://\S+?)(?:&as_of=\S+)?(?!\S)", answer["text"])
        }
    return answer


def as_shown_now(answer):
    """The release gave the alert that split off its decision's state, but not its note."""
    if isinstance(answer, list):
        return [*map(as_shown_now, answer)]
    if answer.get("id") == IDS["split"]:
        (decision,) = TOLD["answers"][f"triage {IDS['split']} --format json"]
        return answer | {key: decision[key] for key in ("note", "link")}
    return answer


def tolerance(path):
    """Alerts are worked out anew: levels within the runs' wobble, and noise by today's rule."""
    if "/kernels/" in path and path.endswith("/noise"):
        return 0.9
    return 2e-3 if path.endswith(("/ratio", "/time_lost_us", "/base_us", "/head_us")) else 1e-6


def require_the_releases_answers(cli, released):
    for question, wanted in TOLD["answers"].items():
        answers = as_shown_now(wanted), cli(*shlex.split(question)).json()
        sides = ({"answer": with_links_for_text(answer)} for answer in answers)
        found = differences(*sides, tolerance=tolerance)
        assert [line for kind, line in found if kind == "facts"] == [], question
    store = Store(released)
    expected = require_rows(store, HISTORY)
    assert {row["state"] for row in expected["triage"]} == set(TRIAGE_STATES)
    assert get_alert(store, IDS["merged"], settings=load_settings()).id == IDS["heir"]
    split = get_alert(store, IDS["split"], settings=load_settings())
    assert (split.id, split.state) == (IDS["split"], "accepted")
    assert check_store(store).findings == []


def test_its_run_file_is_imported(cli, db):
    cli("import", HISTORY / "runs.jsonl.gz")
    require_rows(Store(db), HISTORY, ["all_measurements", "parts", "ancestry"])


def test_a_folder_built_for_gfx942_is_read(built):
    build = read_folder(built / "gfx942").build
    (entry,) = build.entries
    assert (build.target, entry.backend, entry.status) == ("gfx942", "iree", "built")
    assert entry.codegen["matrix_instructions"] > 0
    assert (build.root / entry.artifact / "module.vmfb").is_file()


def measured(cli, folder):
    output = folder / "measured.jsonl"
    cli("measure", folder, "--output", output, status=None)
    (data,) = read_run_file(output)
    return data.measurements


def test_a_folder_of_torch_kernels_is_measured(cli, built):
    assert [row.status for row in measured(cli, built / "cpu-torch")] == ["ok", "ok"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the module is for x86-64")
def test_a_folder_of_iree_kernels_is_measured(cli, built):
    import iree.runtime as rt

    (module,) = (built / "cpu-iree").rglob("module.vmfb")
    try:
        rt.VmModule.copy_buffer(rt.VmInstance(), module.read_bytes())
    except ValueError as error:
        if "version" not in str(error):
            raise
        pytest.skip("IREE's own runtime no longer loads that compiler's modules")
    assert [row.status for row in measured(cli, built / "cpu-iree")] == ["ok"]


def test_other_code_may_not_write_a_released_format(tmp_path):
    source = FIXTURES.parents[1] / "src"
    changed = shutil.copytree(source, tmp_path / "src", ignore=shutil.ignore_patterns("*.pyc"))
    with (changed / "kernwatch/store/upgrade.py").open("a") as file:
        file.write("FORMAT = 1\n")
    done = subprocess.run(
        [sys.executable, FIXTURES / "make_history.py"],
        env=os.environ | {"PYTHONPATH": str(changed)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Only the code of c90b2d2 may write format 1" in done.stderr
