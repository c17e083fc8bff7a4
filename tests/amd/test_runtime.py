"""IREE's real HIP driver on the stand-in: its memory, its libraries and its old releases."""

import json
from importlib import metadata
from pathlib import Path

import pytest

from kernwatch.backends.iree import device, why_not_timed
from kernwatch.model.device import Card
from kernwatch.runner.releases import Releases, parse_release

LEAKING, MENDED, NEW = "3.1.0", "3.2.0", metadata.version("iree-base-compiler")
PROBLEM = "gemm-64x32x48-nt-f32-f32-f32"


def toolchain(release):
    return Releases((), print).toolchain(parse_release(release))


def bisect(machine, *releases, **options):
    arguments = "--device", "gpu", "--problem", PROBLEM, "--restart", "--format", "json"
    return machine.kernwatch("bisect", *releases, *arguments, **options)


@pytest.fixture
def call_often(machine, tmp_path):
    def call(calls, **options):
        script = Path(__file__).with_name("call_often.py")
        return json.loads(machine.python(script, tmp_path, calls, **options).stdout)

    return call


# Before 3.14, an output is fetched by way of the host's memory.
@pytest.mark.parametrize("release", [MENDED, NEW])
def test_calls_and_their_outputs_leave_nothing_behind(machine, call_often, release):
    left = call_often(200, python=toolchain(release).python)
    assert left["right"]
    assert 1 <= left["held_mib"] < 10
    assert 1 <= left["live_outputs"] < 10
    assert len(machine.logged("launch")) >= 200
    assert not machine.logged("race")


@pytest.mark.parametrize(
    ("version", "target", "timed"),
    [
        ("3.1.0rc20250107", "gfx942", False),
        ("3.0.0", "gfx90a", False),
        ("3.2.0rc20250120", "gfx942", False),
        ("3.2.0rc20250206", "gfx942", True),
        ("3.2.0", "gfx942", True),
        ("3.10.0rc20251201", "gfx942", True),
        ("unversioned", "gfx942", True),
        ("3.1.0rc20250107", "sm_90", True),
        ("3.1.0rc20250107", "cpu", True),
    ],
)
def test_which_runtimes_are_timed(version, target, timed):
    assert (why_not_timed(version, Card("any", target)) is None) == timed


@pytest.mark.usefixtures("forking")
def test_a_leaking_runtime_launches_nothing(machine):
    chosen = f"iree={toolchain(LEAKING).name}"
    data, _ = machine.night([PROBLEM], "iree", "--toolchain", chosen, status=3)
    (result,) = data.measurements
    assert result.status == "unsupported"
    assert "use IREE 3.2.0 or later" in result.reason
    assert not [launch for launch in machine.logged("launch") if "dispatch" in launch.detail]


@pytest.mark.usefixtures("forking")
def test_backfill_refuses_a_leaking_release_before_it_builds(machine):
    arguments = "backfill", LEAKING, MENDED, "--device", "gpu", "--problem", PROBLEM
    refused, _, rest = machine.kernwatch(*arguments, status=3).stderr.partition(f"IREE {MENDED}:")
    assert "use IREE 3.2.0 or later" in refused
    assert "Building" not in refused
    assert "1 ok" in rest


@pytest.mark.usefixtures("forking")
def test_bisect_skips_a_leaking_release(machine):
    found = json.loads(bisect(machine, LEAKING, MENDED, NEW).stdout)
    assert (found["outcome"], found["suspects"]) == ("not_reproduced", [])
    assert f"the same with {MENDED} and {NEW}" in found["summary"]
    assert [step["status"] for step in found["steps"]] == ["unsupported", "ok", "ok"]


@pytest.mark.usefixtures("forking")
def test_bisect_finds_a_change_after_a_leaking_release(machine):
    done = bisect(machine, LEAKING, MENDED, NEW, STAND_IN_IDLE=toolchain(MENDED).python)
    found = json.loads(done.stdout)
    assert (found["outcome"], found["suspects"]) == ("found", [NEW])
    assert "wrong → ok" in found["summary"]


@pytest.mark.usefixtures("forking")
def test_bisect_blames_nothing_if_only_its_newer_end_can_be_timed(machine):
    said = bisect(machine, LEAKING, MENDED, status=3).stderr
    assert f"No release before {MENDED} can be timed" in said


def test_left_alone_iree_loads_the_systems_rccl_and_its_hip(machine, system_rocm):
    program = (
        "import os, torch, iree.runtime as rt; from kernwatch.backends.hip_library import *;"
        "align_hip_library(os.environ); rt.get_driver('hip'); print(len(mapped_hip_libraries()))"
    )
    assert machine.python("-c", program, LD_LIBRARY_PATH=system_rocm).stdout == "2\n"


def test_the_systems_rccl_is_kept_out(call_often, system_rocm, hip_library):
    left = call_often(1, LD_LIBRARY_PATH=system_rocm)
    assert left["right"]
    assert left["hip_libraries"] == [str(hip_library)]


def test_a_torch_that_uses_the_systems_rocm_keeps_it(call_often, system_rocm):
    system = {"STAND_IN_LIBRARY": "libamdhip64.so.6", "LD_PRELOAD": "librccl.so"}
    left = call_often(1, LD_LIBRARY_PATH=system_rocm, **system)
    assert left["right"]
    assert left["hip_libraries"] == [str(system_rocm / "libamdhip64.so.6")]


def test_an_rccl_that_is_forced_in_is_named(call_often, system_rocm):
    error = call_often(1, LD_LIBRARY_PATH=system_rocm, LD_PRELOAD="librccl.so")["error"]
    assert "two HIP runtimes" in error
    assert f"RCCL that needs it ({system_rocm / 'librccl.so'}" in error


@pytest.mark.parametrize(("target", "driver"), [("gfx942", "HIP"), ("sm_90", "CUDA")])
def test_a_runtime_without_the_driver_names_its_build_option(monkeypatch, target, driver):
    monkeypatch.setattr(device.rt, "query_available_drivers", lambda: ["local-task"])
    with pytest.raises(RuntimeError, match=f"IREE_HAL_DRIVER_{driver}=ON"):
        device.open_device(Card("any", target))
