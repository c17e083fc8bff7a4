"""`doctor --measure`'s verdicts, both ways. tests/amd has it on a stand-in card."""

import sysconfig

import pytest

from kernwatch.backends.registry import get_backend
from kernwatch.backends.triton import TritonBackend
from kernwatch.model.device import Card
from kernwatch.runner.measure import clocks
from kernwatch.settings import Settings
from kernwatch.workflows import doctor
from kernwatch.workflows.context import Context
from kernwatch.workflows.doctor import judge_clock, judge_flush, judge_hip_runtimes

GPU, CPU = Card("MI300X", "gfx942", llc_bytes=256 << 20), Card("Xeon", "cpu", compute_units=1)


def state_of(check):
    assert (check.fix is None) == (check.state == "ok")
    return check.state


@pytest.mark.parametrize(
    ("clock", "read_us", "state"),
    [
        ("profiler", [51, 1001], "ok"),
        ("profiler", [62, 1012], "failed"),
        ("events", [62, 1012], "ok"),
        ("events", [50, 1100], "failed"),
        ("profiler", [25, 500], "failed"),
        ("host", [400, 1350], "warning"),
        ("host", [10, 10], "failed"),
    ],
)
def test_a_clock_must_read_the_spins(clock, read_us, state):
    assert state_of(judge_clock(GPU, clock, read_us)) == state


@pytest.mark.parametrize(
    ("card", "times", "state"),
    [
        (GPU, [6, 8.9, 9], "ok"),
        (GPU, [6, 6, 9], "failed"),
        (GPU, [6, 7.5, 9], "failed"),
        (GPU, [9, 9.2, 9.2], "failed"),
        (CPU, [9, 11, 11], "warning"),
        (CPU, [3, 3, 9], "failed"),
    ],
    ids=["empties", "off", "half empties", "cannot tell", "cpu cannot tell", "cpu off"],
)
def test_a_flushed_read_must_be_as_slow_as_one_from_memory(card, times, state):
    read_us = dict(zip(("cached", "flushed", "uncached"), times, strict=True))
    assert state_of(judge_flush(card, read_us)) == state


@pytest.mark.parametrize(("flush", "state"), [(True, "ok"), (False, "failed")])
def test_the_flush_test_sees_the_flush_on_a_model_of_a_cache(monkeypatch, flush, state):
    """The cache holds whatever was among the last 8 MiB that were read."""
    card = Card("Xeon", "cpu", compute_units=clocks.torch.get_num_threads(), llc_bytes=8 << 20)
    now_ns, total, last_read = [0], [0], {}

    def read(rows, **_):
        total[0] += rows.untyped_storage().nbytes()
        cached = total[0] - last_read.get(rows.data_ptr(), -1e99) <= card.llc_bytes
        last_read[rows.data_ptr()] = total[0]
        now_ns[0] += 1000 if cached else 3000

    monkeypatch.setattr(clocks.torch, "amax", read)
    monkeypatch.setattr(clocks.time, "perf_counter_ns", lambda: now_ns[0])
    assert judge_flush(card, clocks.Calibration(card).read_us(flush)).state == state


@pytest.mark.parametrize(("count", "state"), [(0, "failed"), (1, "ok"), (2, "failed")])
def test_exactly_one_hip_runtime_must_be_loaded(count, state):
    assert state_of(judge_hip_runtimes("iree", ["/a/hip.so", "/b/hip.so"][:count])) == state


def test_what_triton_lacks_is_named(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    assert "needs Python.h to launch" in TritonBackend.missing_tools()
    (tmp_path / "Python.h").touch()
    assert TritonBackend.missing_tools() is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler to launch" in TritonBackend.missing_tools()
    assert "`apt-get install gcc`" in TritonBackend.missing_tools()


def test_on_a_cpu_the_report_has_its_numbers_and_no_secret(cli, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2hunter2")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/hunter2hunter2")
    arguments = "--measure", "--device", "cpu", "--backend", "torch", "--format", "json"
    done = cli("doctor", *arguments, status=None)  # A busy machine may fail the flush's test.
    checks = {check["subject"]: check for check in done.json()}
    assert checks["CPU host clock"]["values"]["spin_1000_us"] >= 950
    assert set(checks["CPU cache flush"]["values"]) == {"cached_us", "flushed_us", "uncached_us"}
    assert "LD_LIBRARY_PATH=/opt/***" in done.out and "hunter2" not in done.out


@pytest.mark.parametrize(("ops", "state"), [((), "warning"), (("absent",), "failed")])
def test_a_backend_with_no_example_is_not_skipped_silently(monkeypatch, ops, state):
    monkeypatch.setattr(type(get_backend("torch")), "ops", ops)
    monkeypatch.setattr(doctor, "choose_cards", lambda *_: [])
    checks = doctor.diagnose(doctor.Diagnose(["torch"]), Context(Settings()))
    assert [check.state for check in checks if check.subject == "torch"] == [state]


@pytest.mark.parametrize("backend", ["iree", "triton"])
def test_a_compiler_is_tried_on_its_simplest_op(backend):
    assert doctor._example_kernel(backend).problem.op == "gemm"


def test_the_flush_can_be_switched_off_only_for_its_test(cli):
    assert "--measure" in cli("doctor", "--no-flush", status=2).err


@pytest.mark.slow
def test_a_named_backend_that_does_not_run_here_is_not_passed_over(cli):
    done = cli("doctor", "--device", "cpu", "--backend", "cublas")
    assert any(
        line.startswith("warning") and "does not run on cpu" in line
        for line in done.out.splitlines()
    )
