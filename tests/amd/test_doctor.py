"""`doctor --measure` on a card whose every launch takes 7 µs, spins and cold reads included."""

import json

import pytest

pytestmark = pytest.mark.usefixtures("forking")


def doctor(machine, *arguments, **variables):
    options = "--measure", "--device", "gpu", "--gpus", "3", "--format", "json", *arguments
    done = machine.kernwatch("doctor", *options, status=3, **variables)
    checks = {check["subject"]: check for check in json.loads(done.stdout)}
    assert all(check["fix"] for check in checks.values() if check["state"] in ("failed", "warning"))
    return checks


def test_clocks_and_a_flush_that_do_not_work_are_found_out(machine, hip_library):
    checks = doctor(machine, "--backend", "torch,iree", ROCM_PATH="/opt/rocm 7")
    for failed in ("profiler clock", "events clock", "cache flush"):
        assert checks[f"GPU 3 {failed}"]["state"] == "failed"
    assert checks["GPU 3 profiler clock"]["values"] == {"spin_50_us": 7, "spin_1000_us": 7}
    assert checks["torch on GPU 3"]["state"] == "ok"
    # The stand-in computes no f16 GEMM for IREE.
    assert checks["iree on GPU 3"]["detail"].startswith("wrong: ")
    assert checks["iree HIP runtime"]["detail"] == f"one is loaded: {hip_library}"
    assert "cp -rL '/opt/rocm 7/share/amd_smi'/. " in checks["GPU 3 use"]["fix"]


def test_a_profiler_that_crashes_costs_no_other_check(machine):
    checks = doctor(machine, "--backend", "torch", STAND_IN_CRASH="start")
    assert "SIGSEGV" in checks["GPU 3 profiler clock"]["detail"]
    assert "--clock events" in checks["GPU 3 profiler clock"]["fix"]
    assert "by the events clock" in checks["torch on GPU 3"]["detail"]
    assert checks["GPU 3 events clock"]["values"]
